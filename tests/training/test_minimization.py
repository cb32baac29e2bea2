"""Tests of `nnlib.minimize_lbfgs`."""

import numpy as np
import pytensor.tensor as T
import pytest
from scipy.optimize import minimize, rosen, rosen_der
from support import make_blobs

import nnlib
from nnlib import layers
from nnlib.ops.assertions import assert_condition

INITIAL_POINT = np.array([-1.2, 1.0, 0.5])


def build_rosenbrock_cost():
    w = nnlib.shared(INITIAL_POINT)
    return (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum(), w


def test_the_rosenbrock_minimum_matches_scipy():
    cost, w = build_rosenbrock_cost()
    expected = minimize(rosen, INITIAL_POINT, jac=rosen_der, method="L-BFGS-B", tol=1e-14)

    result = nnlib.minimize_lbfgs(cost, [w])

    np.testing.assert_allclose(w.get_value(), expected.x, atol=1e-6)
    assert result.stop_reason == "gradient_tolerance"


def test_the_result_describes_the_parameters_after_max_iterations():
    cost, w = build_rosenbrock_cost()

    result = nnlib.minimize_lbfgs(cost, [w], max_iterations=3)

    assert result.stop_reason == "max_iterations"
    assert np.sign(np.diff(result.costs)).tolist() == [-1, -1, -1]
    assert result.cost == pytest.approx(rosen(w.get_value()))
    assert result.gradient_norm == pytest.approx(abs(rosen_der(w.get_value())).max())


def test_float32_logistic_regression_matches_torch(torch):
    X, Y = make_blobs()
    module = torch.nn.Linear(4, 3).double()
    optimizer = torch.optim.LBFGS(module.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def compute_torch_cost():
        optimizer.zero_grad()
        cost = torch.nn.functional.cross_entropy(module(torch.tensor(X).double()), torch.tensor(Y).long())
        cost = cost + 0.1 * sum(param.square().sum() for param in module.parameters())
        cost.backward()
        return cost.detach()

    optimizer.step(compute_torch_cost)
    model = layers.Logistic(4, 3)
    x = T.matrix()
    y = T.ivector()

    nnlib.minimize_lbfgs(model.cost(x, y) + 0.1 * nnlib.costs.l2_penalty(model.params), model.params, {x: X, y: Y})

    np.testing.assert_allclose(model.W.get_value(), module.weight.detach().T, atol=1e-3)
    np.testing.assert_allclose(model.b.get_value(), module.bias.detach(), atol=1e-3)


def test_a_step_to_a_nan_cost_is_shortened():
    w = nnlib.shared(0.5)  # the first step has length 1, and ends at -0.5

    nnlib.minimize_lbfgs(10 * w - T.log(w), [w])

    assert w.get_value() == pytest.approx(0.1, rel=1e-3)


def test_a_non_finite_initial_cost_raises():
    w = nnlib.shared(-0.5)

    with pytest.raises(FloatingPointError, match="the cost is nan"):
        nnlib.minimize_lbfgs(10 * w - T.log(w), [w])


def test_an_exception_in_the_line_search_restores_the_parameters():
    w = nnlib.shared(0.5)

    with pytest.raises(ValueError, match="w is negative"):
        nnlib.minimize_lbfgs(assert_condition(w**2, w >= 0, "w is negative."), [w])

    assert w.get_value() == 0.5


def test_frozen_parameters_and_padding_rows_do_not_change():
    embedding = layers.Embedding(2, 1, padding_id=0)
    frozen = nnlib.shared(1.0, trainable=False)

    nnlib.minimize_lbfgs(((embedding.W - 3 * frozen) ** 2).sum(), [embedding.W, frozen])

    np.testing.assert_allclose([*embedding.W.get_value().ravel(), frozen.get_value()], [0, 3, 1], rtol=1e-4)


@pytest.mark.parametrize("layer", [layers.Dropout(0.5), layers.BatchNorm(1)], ids=repr)
def test_a_cost_with_noise_or_state_raises(layer):
    w = nnlib.shared([[1.0], [2.0]])

    with pytest.raises(ValueError, match=r"deterministic cost.*training=False"):
        nnlib.minimize_lbfgs((layer(w) ** 2).sum(), [w])


def test_inference_mode_disables_dropout():
    w = nnlib.shared([1.0, 2.0])

    nnlib.minimize_lbfgs(((layers.Dropout(0.5)(w) - 3) ** 2).sum(), [w], training=False)

    np.testing.assert_allclose(w.get_value(), 3, rtol=1e-4)


def test_use_as_an_update_rule_raises():
    cost, w = build_rosenbrock_cost()

    with pytest.raises(TypeError, match="not an update rule"):
        nnlib.minimize_lbfgs([w], T.grad(cost, [w]))
