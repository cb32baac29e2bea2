from functools import cache

import numpy as np
import optax
import pytensor
import pytensor.tensor as T
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import compute_finite_differences, compute_log_softmax, draw_normal, evaluate_graph

import nnlib
from nnlib import costs
from nnlib.costs import softmax_cross_entropy

LOGITS = draw_normal(2, 3, 4)
LABELS = np.array([[0, 3, 1], [2, 2, 0]])
MASK = np.array([[1, 1, 0], [1, 0, 0]])


@cache
def compile_loss_and_gradient():
    logits, labels, mask = T.ftensor3(), T.lmatrix(), T.matrix()
    cost = softmax_cross_entropy(logits, labels, mask)
    return nnlib.function([logits, labels, mask], [cost, T.grad(cost, logits)])


@given(
    arrays("float32", (2, 3, 4), elements=st.floats(-1e4, 1e4, width=32)),
    arrays("int64", (2, 3), elements=st.integers(0, 3)),
    arrays("bool", (2, 3)),
)
def test_cross_entropy_is_the_mean_over_unmasked_positions(logits, labels, mask):
    log_p = compute_log_softmax(logits)
    one_hot = np.eye(4)[labels]
    count = max(mask.sum(), 1)
    padded = np.where(mask[..., None], logits, np.nan), np.where(mask, labels, -100)
    loss, gradient = compile_loss_and_gradient()(*padded, mask)
    assert loss == pytest.approx(-(log_p * one_hot)[mask].sum() / count, rel=1e-5, abs=1e-5)
    np.testing.assert_allclose(gradient, (np.exp(log_p) - one_hot) * mask[..., None] / count, atol=1e-5)


@pytest.mark.parametrize("leading_shape", [(), (1,), (1, 1)])
def test_extreme_logits_have_the_exact_loss_and_gradient(leading_shape):
    logits = nnlib.shared(np.float32([1000, 0]).reshape(*leading_shape, 2))
    cost = softmax_cross_entropy(logits, np.ones(leading_shape, int))
    loss, gradient = evaluate_graph([cost, T.grad(cost, logits)])
    assert loss == 1000
    assert gradient.ravel().tolist() == [1, -1]


@pytest.mark.usefixtures("enable_x64")
def test_class_weights_and_smoothing_match_optax():
    class_weights = np.array([1, 2, 0.5, 3])
    losses = optax.softmax_cross_entropy(LOGITS, optax.smooth_labels(np.eye(4)[LABELS], 0.1)) * class_weights[LABELS]
    loss = softmax_cross_entropy(LOGITS, LABELS, MASK, class_weights=class_weights, label_smoothing=0.1)
    assert evaluate_graph(loss) == pytest.approx(float(losses[MASK == 1].mean()), rel=1e-5)


def test_min_probability_clips_each_loss():
    logits = nnlib.shared([[50.0, 0.0], [0.0, 0.0]])
    cost = softmax_cross_entropy(logits, [1, 1], min_probability=1e-3)
    loss, gradient = evaluate_graph([cost, T.grad(cost, logits)])
    assert loss == pytest.approx((np.log(1000) + np.log(2)) / 2)
    np.testing.assert_allclose(gradient, [[0, 0], [0.25, -0.25]])


def test_min_probability_above_uniform_raises_for_a_static_class_count():
    with pytest.raises(ValueError, match=r"0\.001.*1 / 5000"):
        softmax_cross_entropy(np.zeros((1, 5000)), [0], min_probability=1e-3)


def test_min_probability_above_uniform_raises_for_a_dynamic_class_count():
    logits = T.matrix()
    with pytest.raises(ValueError, match=r"0\.25.*1 / 4"):
        nnlib.function([logits], softmax_cross_entropy(logits, [0], min_probability=0.25))(np.zeros((1, 4)))


def test_saturated_probabilities_give_the_loss_of_their_logits():
    assert evaluate_graph(softmax_cross_entropy(nnlib.layers.softmax(T.as_tensor([[1000.0, 0]])), [1])) == 1000
    assert evaluate_graph(costs.binary_cross_entropy(T.sigmoid(T.as_tensor([1000.0])), [0])) == 1000


@pytest.mark.parametrize(
    ("labels", "mask", "message"),
    [
        (np.where(LABELS == 3, -1, LABELS), np.ones((2, 3)), "label -1, .* 0 to 3"),
        (LABELS + 1, np.ones((2, 3)), "label 4, .* 0 to 3"),
        (LABELS + 2**32, MASK, "label 4294967296"),
        (LABELS[:1], MASK, r"\(1, 3\).*\(2, 3, 4\)"),
        (LABELS[:, :1], MASK, r"\(2, 1\).*\(2, 3, 4\)"),
        (LABELS, MASK[:1], r"mask of shape \(1, 3\)"),
        (LABELS, MASK / 2, "mask must contain only 0 and 1, but contains 0.5"),
    ],
)
def test_invalid_labels_and_masks_raise_with_their_values(labels, mask, message):
    with pytest.raises(ValueError, match=message):
        compile_loss_and_gradient()(LOGITS, labels, mask)


@pytest.mark.parametrize(
    ("cost", "reference"),
    [
        (costs.squared_error, optax.squared_error),
        (lambda *arguments: costs.huber(*arguments, delta=0.5), lambda y, t: optax.huber_loss(y, t, delta=0.5)),
        (costs.binary_cross_entropy, optax.sigmoid_binary_cross_entropy),
    ],
)
@pytest.mark.usefixtures("enable_x64")
def test_elementwise_costs_match_optax_and_finite_differences(cost, reference):
    targets = np.random.default_rng(1).random((2, 3, 4))
    values = LOGITS.astype("float64")
    outputs = T.dtensor3()
    loss = cost(outputs, np.where(MASK[..., None], targets, np.nan), MASK)
    f = nnlib.function([outputs], [loss, T.grad(loss, outputs)])
    assert f(values)[0] == pytest.approx(float(reference(values, targets)[MASK == 1].mean()), rel=1e-5)
    np.testing.assert_allclose(f(values)[1], compute_finite_differences(lambda x: f(x)[0], values), atol=1e-7)


def test_static_target_shapes_are_not_broadcast():
    with pytest.raises(ValueError, match=r"\(5,\).*\(5, 1\)"):
        costs.squared_error(np.zeros((5, 1)), np.zeros(5))


def test_dynamic_target_shapes_are_not_broadcast():
    outputs, targets = T.matrix(), T.matrix()
    with pytest.raises(ValueError, match=r"\(5, 1\).*\(5, 2\)"):
        nnlib.function([outputs, targets], costs.huber(outputs, targets))(np.zeros((5, 2)), np.zeros((5, 1)))


@pytest.mark.usefixtures("use_python_linker")
@pytest.mark.parametrize("compiler", [nnlib.function, pytensor.function], ids=["nnlib", "pytensor"])
def test_binary_cross_entropy_has_the_first_and_second_derivatives_of_its_formula(compiler):
    z, t = T.dvectors(2)

    def compute_derivatives(cost):
        grads = T.grad(cost, [z, t])
        return T.stack([*grads, *T.grad((grads[0] ** 2).sum(), [z, t])])

    formula = -(t * T.log(T.sigmoid(z)) + (1 - t) * T.log(T.sigmoid(-z))).mean()
    compute_derivative_pair = compiler(
        [z, t], [compute_derivatives(costs.binary_cross_entropy(z, t)), compute_derivatives(formula)]
    )
    np.testing.assert_allclose(*compute_derivative_pair([-3.0, 0.0, 0.5, 8.0], [0.0, 1.0, 0.25, 1.0]), atol=1e-12)


def test_binary_targets_outside_the_unit_interval_raise():
    with pytest.raises(ValueError, match=r"-1\.0"):
        evaluate_graph(costs.binary_cross_entropy([0.0, 0.0], [1, -1]))


def test_penalties_count_each_variable_once():
    a, b = nnlib.shared([1.0, -2.0]), nnlib.shared([[3.0]])
    assert evaluate_graph([costs.l1_penalty([a, b, a]), costs.l2_penalty([a, b, a]), costs.l2_penalty(a)]) == [6, 14, 5]


def test_logits_are_recovered_through_indexing_and_reshaping():
    logits = T.as_tensor([[[0.0, 1000.0], [1000.0, 0.0]]])
    assert evaluate_graph(softmax_cross_entropy(nnlib.layers.softmax(logits)[:, -1], [1])) == 1000
    assert evaluate_graph(costs.binary_cross_entropy(T.sigmoid(logits)[0, 1:].ravel()[[0]], [0])) == 1000


@pytest.mark.parametrize("class_count", [3, 300])
@pytest.mark.parametrize("class_weights", [{2: 5, 0: 0.5}, {np.int64(1): 2, False: 3}, {}])
def test_a_class_weights_dict_is_indexed_by_class_id(class_count, class_weights):
    logits, labels = draw_normal(4, class_count), np.array([0, 1, 2, 2])
    factors = [class_weights.get(label, 1) for label in labels]
    x = T.fmatrix()

    actual = nnlib.function([x], costs.softmax_cross_entropy(x, labels, class_weights=class_weights))(logits)

    assert actual == pytest.approx(-np.mean(factors * compute_log_softmax(logits)[range(4), labels]), rel=1e-5)


@pytest.mark.parametrize(
    ("key", "error_type"), [(3, ValueError), (-1, ValueError), (0.5, ValueError), ("a", TypeError)]
)
def test_an_invalid_class_weights_key_raises(key, error_type):
    with pytest.raises(error_type, match=f"class_weights.*{key}"):
        evaluate_graph(costs.softmax_cross_entropy(draw_normal(2, 3), [0, 1], class_weights={key: 2}))
