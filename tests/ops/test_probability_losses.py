"""Tests that costs of softmax and sigmoid outputs are functions of the probabilities, and exact despite underflow.

The references are the unfused formulas under PyTensor's unoptimized Python linker, and NumPy formulas on the logits.
"""

import pickle
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from pytensor.compile import Mode
from pytensor.gradient import DisconnectedGrad, pushforward
from pytensor.graph import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from scipy.special import expit, softmax
from support import compute_log_softmax, draw_normal, evaluate_graph

import nnlib
from nnlib import layers
from nnlib.costs import binary_cross_entropy, logit_variance_penalty, softmax_cross_entropy
from nnlib.metrics import accuracy, perplexity, top_k_accuracy
from nnlib.ops.cross_entropy import SoftmaxLoss
from nnlib.runtime.rewrites.logits import rewrite_probability_losses
from nnlib.runtime.rewrites.loss_fusion import fuse_softmax_losses
from nnlib.runtime.rewrites.pipeline import rewrite_graph

pytestmark = pytest.mark.usefixtures("use_python_linker")

LABELS, MASK = np.array([0, 2, 1]), np.array([True, True, False])
TARGETS = np.float32([[0, 1, 1], [0.25, 0, 1], [1, 1, 1]])
COMPILERS = {
    "nnlib": nnlib.function,
    "pytensor": partial(pytensor.function, mode=Mode("py", "fast_run")),
    "unoptimized": partial(pytensor.function, mode=Mode("py", None)),
}

# Each `COSTS` value is (activation, class count, cost function, reference formula).
SOFTMAX_COST = partial(softmax_cross_entropy, labels=LABELS, mask=MASK), lambda p: -T.log(p[[0, 1], [0, 2]]).mean()
COSTS = {
    "softmax": (layers.softmax, 3, *SOFTMAX_COST),
    "fused": (layers.softmax, 256, *SOFTMAX_COST),
    "sigmoid": (
        T.sigmoid,
        3,
        partial(binary_cross_entropy, targets=TARGETS, mask=MASK),
        lambda p: -(TARGETS * T.log(p) + (1 - TARGETS) * T.log(1 - p))[:2].mean(),
    ),
}


def build_outputs(cost, p, z, q):
    """Return `cost`, its derivatives and its graph substitutions, excluding `givens`.

    `p` is `activation(z)`, and `q` is a second probability tensor.
    """
    p_gradient, z_gradient = T.grad(cost, [p, z])
    return [
        cost,
        p_gradient,
        z_gradient,
        T.grad(cost + (p**2).sum(), z),
        T.grad(cost + (z**2).sum(), z, consider_constant=[p]),
        T.grad(None, z, known_grads={p: 2 * T.grad(cost, p)}),
        T.grad((T.grad(cost, z) ** 2).sum(), z),
        pushforward(cost, p, q),
        graph_replace(cost, {p: (p + q) / 3}),
    ]


@pytest.mark.parametrize(
    ("compiler", "name"), [("nnlib", "softmax"), ("unoptimized", "fused"), ("unoptimized", "sigmoid")]
)
def test_graph_transformations_apply_to_the_probabilities(compiler, name):
    activation, class_count, build_cost, build_formula = COSTS[name]
    z, q = nnlib.shared(draw_normal(3, class_count)), nnlib.shared(softmax(draw_normal(3, class_count, seed=1), axis=1))
    p = activation(z)
    expected = COMPILERS["unoptimized"]([], build_outputs(build_formula(p), p, z, q))()

    actual = COMPILERS[compiler]([], build_outputs(build_cost(p), p, z, q))()

    for actual_value, expected_value in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_value, expected_value, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("activation", "class_count", "build_cost", "build_formula"), COSTS.values(), ids=COSTS)
def test_substituting_the_probabilities_removes_the_dependency_on_logits(
    activation, class_count, build_cost, build_formula
):
    p, q = activation(T.tensor(dtype="float32", shape=(None, class_count))), T.fmatrix()
    probabilities = expit(draw_normal(3, class_count))
    cost, formula = build_cost(p), build_formula(q)
    expected_loss, expected_gradient = COMPILERS["unoptimized"]([q], [formula, T.grad(formula, q)])(probabilities)

    function = nnlib.function([q], [cost, T.grad(cost, p)], givens={p: q})
    loss, gradient = function(probabilities)

    assert loss == pytest.approx(expected_loss, rel=1e-5)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-5)
    with pytest.raises(ValueError, match="built for probabilities"):
        function(-probabilities)


def test_accuracy_uses_probabilities_substituted_by_givens():
    p = layers.softmax(nnlib.shared(np.float32([[1, 0], [1, 0]])))
    for compile_function in COMPILERS.values():
        assert compile_function([], accuracy(p, [1, 0]), givens={p: T.constant(np.float32([[0, 1], [1, 0]]))})() == 1


@pytest.mark.parametrize("compile_function", COMPILERS.values(), ids=COMPILERS)
@pytest.mark.parametrize("class_count", [2, 256])
def test_a_softmax_that_underflows_has_the_exact_loss_and_gradient(compile_function, class_count):
    logits = np.float32([1000, 100, 80, 60, 1])[:, None] * np.eye(1, class_count, dtype="float32")
    z = nnlib.shared(logits)
    cost = 5 * softmax_cross_entropy(layers.softmax(z), [1] * 5)

    loss, gradient = compile_function([], [cost, T.grad(cost, z)])()

    assert loss == pytest.approx(-compute_log_softmax(logits)[:, 1].sum(), rel=1e-6)
    np.testing.assert_allclose(gradient, softmax(logits, axis=1) - np.eye(1, class_count, 1), atol=1e-6)


@pytest.mark.parametrize("compile_function", COMPILERS.values(), ids=COMPILERS)
def test_a_sigmoid_that_saturates_has_the_exact_loss_and_gradient(compile_function):
    logits = np.float32([-1000, -90, -60, -16, 0, 10, 15, 16.5, 18, 60, 90, 1000]).repeat(2)
    z, targets = nnlib.shared(logits), np.float32([0, 1] * 12)
    p = T.sigmoid(z)
    cost = 24 * binary_cross_entropy(p[::-1], targets[::-1])

    # `0 * p.sum()` prevents `nnlib.function` from computing the gradient from `z` alone.
    loss, gradient = compile_function([], [cost, T.grad(cost + 0 * p.sum(), z)])()

    assert loss == pytest.approx((np.logaddexp(0, logits) - targets * logits).sum(), rel=1e-6)
    np.testing.assert_allclose(gradient, expit(logits) - targets, atol=1e-6)


@pytest.mark.parametrize(("activation", "class_count", "build_cost", "_"), COSTS.values(), ids=COSTS)
@pytest.mark.parametrize("select", [None, lambda p: T.concatenate([p, p])[1:4]], ids=["several terms", "selection"])
def test_the_gradient_for_the_logits_is_computed_from_the_logits(activation, class_count, build_cost, _, select):
    z = T.tensor(dtype="float32", shape=(3, class_count))
    p = activation(z)
    cost = build_cost(select(p)) if select else build_cost(p) + (p**2).sum() + build_cost(p)

    (gradient,) = rewrite_probability_losses([T.grad(cost, z)])

    # `DisconnectedGrad` occurs only in a gradient that is computed from the probabilities.
    assert not any(isinstance(x.owner_op, DisconnectedGrad) for x in ancestors([gradient]))


def test_consider_constant_blocks_one_of_two_selected_softmaxes():
    logits = draw_normal(2, 3)
    z = nnlib.shared(logits)
    first, second = layers.softmax(z[:1]), layers.softmax(z[1:])
    cost = softmax_cross_entropy(T.concatenate([first, second]), [0, 0])

    gradient = evaluate_graph(T.grad(cost, z, consider_constant=[first]))

    np.testing.assert_allclose(gradient, [[0, 0, 0], (softmax(logits[1]) - [1, 0, 0]) / 2], atol=1e-6)


def test_a_cost_inside_scan_is_exact():
    logits = np.float32([[-1000, 15], [16.5, 1000]])
    z = nnlib.shared(logits)
    losses = pytensor.scan(lambda row: binary_cross_entropy(T.sigmoid(row), [0, 0]), [z], return_updates=False)

    loss, gradient = evaluate_graph([losses.sum(), T.grad(losses.sum(), z)])

    assert loss == pytest.approx(np.logaddexp(0, logits).sum() / 2)
    np.testing.assert_allclose(gradient, expit(logits) / 2, atol=1e-6)


def test_the_hessian_is_finite_where_the_square_of_a_probability_underflows():
    z = nnlib.shared(np.float32([[60, 0]]))
    gradient = T.grad(softmax_cross_entropy(layers.softmax(z), [1]), z)

    np.testing.assert_allclose(evaluate_graph(T.grad(gradient[0, 1], z)), [[-np.exp(-60), np.exp(-60)]], rtol=1e-4)


def test_a_cost_and_the_accuracy_share_one_fused_loss():
    layer, x, labels = layers.Logistic(4, 256), T.ftensor3(), T.imatrix()
    probabilities = layer(x)
    cost = softmax_cross_entropy(probabilities.owner.inputs[0], labels)
    graph = FunctionGraph(outputs=rewrite_probability_losses([cost, accuracy(probabilities, labels)]))

    nodes = rewrite_graph(fuse_softmax_losses(graph)).apply_nodes

    assert sum(isinstance(node.op, SoftmaxLoss) for node in nodes) == 1


def test_a_function_of_probabilities_can_be_pickled():
    z = T.fmatrix()
    cost = softmax_cross_entropy(layers.softmax(z), [1])

    function = pickle.loads(pickle.dumps(nnlib.function([z], T.grad(cost, z))))

    np.testing.assert_allclose(function([[1000, 0]]), [[1, -1]])


@pytest.mark.parametrize("class_count", [4, 256])
def test_the_accuracies_rank_a_softmax_over_another_axis_by_its_probabilities(class_count):
    logits = draw_normal(20, class_count) + 5 * draw_normal(class_count, seed=1)
    p, order = T.special.softmax(nnlib.shared(logits), axis=0), np.argsort(-softmax(logits, axis=0), axis=1)

    assert evaluate_graph(
        [accuracy(p, order[:, 0]), top_k_accuracy(p, order[:, 1], k=2), accuracy(p, order[:, 1])]
    ) == [1, 1, 0]


@pytest.mark.parametrize("build_cost", [partial(perplexity, labels=LABELS), logit_variance_penalty])
def test_a_cost_of_a_softmax_over_another_axis_raises(build_cost):
    with pytest.raises(ValueError, match="from_logits=False"):
        evaluate_graph(build_cost(T.special.softmax(nnlib.shared(draw_normal(3, 4)), axis=0)))


def test_the_second_derivative_for_a_saturated_sigmoid_matches_its_formula():
    z = T.fvector()
    values = np.float32([-15, -3, 0, 8, 12, 15, 20])
    cost = len(values) * nnlib.costs.binary_cross_entropy(T.sigmoid(z), np.zeros_like(values))

    actual = nnlib.function([z], T.grad(T.grad(cost, z).sum(), z))(values)

    np.testing.assert_allclose(actual, 0.25 / np.cosh(values.astype("float64") / 2) ** 2, atol=2e-6)
