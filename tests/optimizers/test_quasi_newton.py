"""Tests of the L-BFGS iteration and its line search, on NumPy functions."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import LbfgsInvHessProduct, minimize, rosen, rosen_der
from support import draw_normal

from nnlib.optimizers.line_search import Evaluation, search_line
from nnlib.optimizers.quasi_newton import CurvaturePair, compute_direction, iter_lbfgs_steps


def evaluate_rosenbrock(point):
    return Evaluation(point, rosen(point), rosen_der(point))


def test_the_direction_matches_scipys_inverse_hessian_product():
    s = draw_normal(3, 5, dtype="float64")
    y = s * np.arange(1, 6)
    gradient = draw_normal(5, seed=1, dtype="float64")
    scale = s[-1] @ y[-1] / (y[-1] @ y[-1])  # SciPy's initial estimate is the identity
    expected = -scale * LbfgsInvHessProduct(s, scale * y).matvec(gradient)

    actual = compute_direction(gradient, list(map(CurvaturePair, s, y, np.vecdot(s, y))))

    np.testing.assert_allclose(actual, expected)


@given(st.integers(0, 1000), st.integers(-9, 6))
def test_the_line_search_satisfies_the_strong_wolfe_conditions(seed, exponent):
    start = evaluate_rosenbrock(draw_normal(4, seed=seed, dtype="float64"))

    result = search_line(evaluate_rosenbrock, start, -start.gradient * 10.0**exponent)

    step = result.point - start.point
    assert result.cost <= start.cost + 1e-4 * start.gradient @ step
    assert abs(result.gradient @ step) <= 0.9 * abs(start.gradient @ step)


def test_the_line_search_expands_a_step_that_does_not_change_a_float32_cost():
    def evaluate_cost(point):
        return Evaluation(point, float(np.float32((point[0] - 1e9) ** 2)), 2 * (point - 1e9))

    result = search_line(evaluate_cost, evaluate_cost(np.zeros(1)), np.ones(1))

    assert result.point[0] == pytest.approx(1e9, rel=0.9)


def test_the_evaluation_count_is_close_to_scipys():
    initial_point = np.tile([-1.2, 1.0], 5)
    expected = minimize(rosen, initial_point, jac=rosen_der, method="L-BFGS-B")
    points = []

    def evaluate_cost(point):
        points.append(point)
        return evaluate_rosenbrock(point)

    steps = islice(iter_lbfgs_steps(evaluate_cost, evaluate_cost(initial_point), 10), 200)

    assert any(step.cost <= expected.fun for step in steps)
    assert len(points) <= 1.25 * expected.nfev
