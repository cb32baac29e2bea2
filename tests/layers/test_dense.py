import jax
import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from oracle import assert_matches_torch
from support import (
    build_mlp,
    compile_training_step,
    compute_finite_differences,
    compute_log_softmax,
    draw_normal,
    evaluate_graph,
    make_blobs,
)

import nnlib
from nnlib.layers import Dense, Layer, Logistic, Sequential, activations


@pytest.mark.parametrize("shape", [(4,), (1, 4), (20, 4), (2, 3, 4), (2, 0, 4)])
def test_layers_accept_any_number_of_leading_axes(shape):
    X = draw_normal(*shape)
    W = draw_normal(4, 3, seed=1)
    b = draw_normal(3, seed=2)
    x = T.tensor(shape=(None,) * len(shape))
    dense, logistic = nnlib.function([x], [Dense(4, 3, "tanh", W=W, b=b)(x), Logistic(4, 3, W=W, b=b)(x)])(X)
    np.testing.assert_allclose(dense, np.tanh(X @ W + b), atol=1e-5)
    np.testing.assert_allclose(logistic, np.exp(compute_log_softmax(X @ W + b)), atol=1e-5)


@pytest.mark.parametrize(("n_in", "n_out"), [(4, 3), (20, 3), (3, 17)])
def test_the_gradient_matches_finite_differences(n_in, n_out):
    X = draw_normal(18, n_in, dtype="float64")
    Y = np.arange(18) % 3
    initial_weights = draw_normal(n_in, n_out, dtype="float64")
    layer = Logistic(n_in, n_out, W=nnlib.shared(initial_weights))
    expected = compute_finite_differences(
        lambda W: -compute_log_softmax(X @ W)[np.arange(18), Y].mean(), initial_weights
    )
    np.testing.assert_allclose(evaluate_graph(T.grad(layer.cost(X, Y), layer.W)), expected, atol=1e-7)


@pytest.mark.parametrize("name", activations.ACTIVATIONS_BY_NAME)
def test_activations_and_their_gradients_match_jax(name):
    references = {"gelu": lambda x: jax.nn.gelu(x, approximate=False), "gelu_tanh": jax.nn.gelu}
    reference = references.get(name) or getattr(jax.nn, name)
    points = np.float32([-200, -3, -0.5, 0.25, 2, 200])
    output_grad = draw_normal(6)
    x = T.fvector()
    y = getattr(nnlib.layers, name)(x)
    assert y.dtype == "float32"
    values, grads = nnlib.function([x], [y, T.grad((y * output_grad).sum(), x)])(points)
    np.testing.assert_allclose(values, reference(points), atol=1e-5)
    np.testing.assert_allclose(grads, jax.grad(lambda x: (reference(x) * output_grad).sum())(points), atol=1e-5)


def test_gelu_tanh_matches_torch(torch):
    points = np.linspace(-12, 12, 49, dtype="float32")[None]

    assert_matches_torch(nnlib.layers.Sequential("gelu_tanh"), torch.nn.GELU("tanh"), points)


def test_gelu_tanh_has_a_finite_gradient_where_the_square_overflows():
    x = T.fvector()

    actual = nnlib.function([x], T.grad(nnlib.layers.gelu_tanh(x).sum(), x))([-1e30, 1e30])

    np.testing.assert_array_equal(actual, [0, 1])


def test_shape_error_reports_the_layer_and_both_shapes():
    with pytest.raises(ValueError, match=r"Logistic\(n_in=784, n_out=10\).*\(\.\.\., 784\).*\(32, 783\)"):
        compile_training_step(Logistic(784, 10))(np.zeros((32, 783)), np.zeros(32))


@pytest.mark.parametrize(
    ("build_layer", "message"),
    [
        (lambda: Dense(4, 3, W=np.zeros((3, 4))), r"\(4, 3\).*\(3, 4\)"),
        (lambda: Dense(4, 3, W=pytensor.shared(np.zeros((4, 1)))), r"\(4, 3\).*\(4, 1\)"),
        (lambda: Dense(1, 1, b=[np.nan]), "NaN"),
        (lambda: Dense(0, 3), "n_in"),
        (lambda: Dense(4, 3, "rellu"), "rellu"),
        (lambda: Logistic(4, 1), "n_out=2"),
    ],
)
def test_invalid_arguments_raise(build_layer, message):
    with pytest.raises(ValueError, match=message):
        build_layer()


def test_padding_does_not_change_the_loss_or_the_gradient():
    model = build_mlp()
    X = draw_normal(2, 3, 4)
    Y = np.array([[0, 1, 2], [2, 1, 0]])
    padded = (
        np.pad(X, [(0, 0), (2, 5), (0, 0)], constant_values=np.nan),
        np.pad(Y, [(0, 0), (2, 5)], constant_values=-1),
    )
    costs = model.cost(X, Y), model.cost(*padded, mask=padded[1] >= 0)
    for expected, actual in zip(*(evaluate_graph([cost, *T.grad(cost, model.params)]) for cost in costs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_mask_is_not_propagated_past_a_pooling_layer():
    class MaskedSum(Layer):
        def apply(self, x, mask=None):
            return (x * mask[..., None]).sum(axis=1)

    model = Sequential(Dense(4, 3), MaskedSum(), Logistic(3, 3))
    X = draw_normal(2, 3, 4)
    mask = [[1, 1, 0]] * 2
    expected = nnlib.evaluate(model, X[:, :2], [0, 1], mask=np.ones((2, 2)))
    assert nnlib.evaluate(model, X, [0, 1], mask=mask) == pytest.approx(expected)


@pytest.mark.usefixtures("use_python_linker")
@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("mode", ["FAST_COMPILE", "NUMBA", "JAX"])
def test_pytensor_function_matches_the_cost_and_gradient(mode):
    model = build_mlp(dropout=0.0 if mode == "JAX" else 0.5)
    (X, Y) = make_blobs()
    compile_training_step(model)(X, Y)
    x, y = (T.tensor(shape=X.shape), T.ivector(shape=Y.shape)) if mode == "JAX" else (T.matrix(), T.ivector())
    outputs = [model.cost(x, y), T.grad(model.cost(x, y), model[0].W)]
    pytensor_function = pytensor.function([x, y], outputs, mode=mode)
    for expected, actual in zip(
        pytensor_function(X, Y), nnlib.function([x, y], outputs, training=False)(X, Y), strict=True
    ):
        np.testing.assert_allclose(expected, actual, atol=1e-5)
    if mode != "JAX":  # PyTensor's JAX mode removes assertions
        with pytest.raises(ValueError, match="classes run from 0"):
            pytensor_function(X, Y - 1)
