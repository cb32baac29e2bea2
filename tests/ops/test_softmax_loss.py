import jax
import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from support import compute_finite_differences, compute_log_softmax, draw_normal, evaluate_graph

import nnlib
from nnlib.costs import logit_variance_penalty, softmax_cross_entropy
from nnlib.layers import Logistic
from nnlib.metrics import accuracy
from nnlib.runtime.executable import Executable


def make_problem(rows, classes):
    rng = np.random.default_rng(0)
    layer = Logistic(3, classes, W=draw_normal(3, classes), b=draw_normal(classes, seed=1))
    X = draw_normal(rows, 2, 3, seed=2)
    predicted_labels = (X @ draw_normal(3, classes) + draw_normal(classes, seed=1)).argmax(axis=-1)
    return (
        layer,
        X,
        np.where(rng.random((rows, 2)) < 0.5, predicted_labels, rng.integers(0, classes, (rows, 2))),
        rng.random((rows, 2)) < 0.8,
    )


@pytest.mark.parametrize(("rows", "classes"), [(1, 300), (5, 300), (401, 6000)], ids=["one row", "one block", "blocks"])
@pytest.mark.parametrize("has_defaults", [True, False], ids=["defaults", "weights and cap"])
def test_loss_accuracy_and_gradients_match_the_formula(rows, classes, has_defaults):
    layer, X, Y, mask = make_problem(rows, classes)
    settings = {} if has_defaults else {"class_weights": np.linspace(0, 2, classes), "min_probability": 1e-4}
    x = T.tensor3()
    output = layer(x, mask)
    cost = 3 * softmax_cross_entropy(output, np.where(mask, Y, -1), mask, **settings)
    f = nnlib.function([x], [cost, accuracy(output, Y, mask), *T.grad(cost, [x, *layer.params])])

    logits = X @ layer.W.get_value() + layer.b.get_value()
    losses = -np.take_along_axis(compute_log_softmax(logits), Y[..., None], -1)[..., 0]
    cap, factors = (np.inf, 1) if has_defaults else (np.log(1e4), settings["class_weights"][Y])
    factors = 3 * factors * mask / mask.sum()
    errors = (np.exp(compute_log_softmax(logits)) - (np.arange(classes) == Y[..., None])) * (factors * (losses <= cap))[
        ..., None
    ]
    gradients = [errors @ layer.W.get_value().T, np.einsum("bti,btc->ic", X, errors), errors.sum(axis=(0, 1))]
    expected = [(np.minimum(losses, cap) * factors).sum(), (logits.argmax(-1) == Y)[mask].mean(), *gradients]
    for actual, expected_value in zip(f(np.where(mask[..., None], X, np.nan)), expected, strict=True):
        np.testing.assert_allclose(actual, expected_value, rtol=1e-4, atol=1e-5)


def test_extreme_logits_have_exact_results_unless_masked():
    layer = Logistic(1, 300, W=1000 * np.eye(1, 300))
    for mask, (loss, grad) in {1: (1000, 1), 0: (0, 0)}.items():
        cost = layer.cost([[1.0]], [1], [mask])
        results = evaluate_graph([cost, T.grad(cost, layer.b)[:3]])
        assert (results[0], results[1].tolist()) == (loss, [grad, -grad, 0])


def test_memory_is_sublinear_in_token_count_times_class_count(monkeypatch):
    sizes = []
    launch_computation = Executable.launch_computation

    def launch_and_measure_memory(executable, storages, arguments):
        sizes.append(executable.run.lower(*arguments).compile().memory_analysis().temp_size_in_bytes)
        return launch_computation(executable, storages, arguments)

    monkeypatch.setattr(Executable, "launch_computation", launch_and_measure_memory)
    layer = Logistic(8, 6000)
    x, y = T.matrix(), T.ivector()
    cost = layer.cost(x, y)
    f = nnlib.function([x, y], [cost, accuracy(layer(x), y), *T.grad(cost, layer.params)])
    for rows in (768, 7680):
        f(np.zeros((rows, 8)), np.zeros(rows))
    assert sizes[1] < 1.5 * sizes[0] < 7680 * 6000 * 4 / 3


@pytest.mark.usefixtures("use_python_linker")
def test_pytensor_function_matches_the_loss_and_gradients():
    layer, X, Y, mask = make_problem(5, 300)
    x = T.tensor3()
    results = [cost := layer.cost(x, Y, mask), *T.grad(cost, layer.params)]
    for expected_value, actual in zip(pytensor.function([x], results)(X), nnlib.function([x], results)(X), strict=True):
        np.testing.assert_allclose(expected_value, actual, atol=1e-5)


def test_the_gradient_can_be_differentiated():
    layer, X, Y, _ = make_problem(1, 300)
    x = nnlib.shared(np.zeros((1, 2, 3)))
    squared_norm = (T.grad(layer.cost(x, Y), x) ** 2).sum()
    f = nnlib.function([], [squared_norm, T.grad(squared_norm, x)])
    expected = compute_finite_differences(lambda values: x.set_value(values) or f()[0], X.astype("float64"))
    x.set_value(X)
    np.testing.assert_allclose(f()[1], expected, atol=1e-6)


def test_the_logit_variance_penalty_and_its_gradient_match_jax():
    layer, X, _, mask = make_problem(5, 300)

    def compute_penalty(W):
        return 10 / (1 + (X @ W + layer.b.get_value()).var(axis=-1)[mask].mean())

    penalty = logit_variance_penalty(layer(X), mask=mask)
    expected = jax.value_and_grad(compute_penalty)(layer.W.get_value())
    for actual, expected_value in zip(evaluate_graph([penalty, T.grad(penalty, layer.W)]), expected, strict=True):
        np.testing.assert_allclose(actual, expected_value, atol=1e-6)


def test_fit_reports_the_loss_without_the_penalty():
    layer, X, Y, _ = make_problem(5, 300)
    loss = nnlib.evaluate(layer, X, Y)["loss"]
    assert nnlib.fit(layer, X, Y, penalty=logit_variance_penalty)["loss"] == pytest.approx([loss])


def test_the_gradient_of_a_large_batch_does_not_vanish_in_float16():
    W, b = (nnlib.shared(np.zeros(shape, "float16")) for shape in [(1, 1000), 1000])
    x = T.matrix(dtype="float16")
    cost = softmax_cross_entropy(nnlib.layers.Dense(1, 1000, W=W, b=b)(x), T.zeros(x.shape[:1], "int64"))
    grads = nnlib.function([x], T.grad(cost, b))(np.ones((40_000, 1)))
    np.testing.assert_allclose(grads, 0.001 - np.eye(1000)[0], rtol=0.01)
