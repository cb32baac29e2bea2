"""A line search for the strong Wolfe conditions (Nocedal and Wright, 2006, algorithms 3.5 and 3.6), in NumPy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_DECREASE_COEFFICIENT = 1e-4  # c₁ of the Wolfe conditions
_CURVATURE_COEFFICIENT = 0.9  # c₂ of the Wolfe conditions
_EXPANSION_FACTOR = 4.0
_INTERVAL_MARGIN = 0.1  # the minimum distance of an interpolated step size from each bound, as a fraction
_COST_RESOLUTION = 1e-6  # a smaller relative change of a float32 cost may be a rounding error
_MAX_EVALUATION_COUNT = 30


class Evaluation(NamedTuple):
    """The cost and its gradient at `point`. Both arrays are float64 vectors."""

    point: NDArray
    cost: float
    gradient: NDArray

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.cost) and bool(np.isfinite(self.gradient).all())

    @property
    def gradient_norm(self) -> float:
        """The largest absolute value in `gradient`."""
        return float(np.abs(self.gradient).max(initial=0))


type CostFunction = Callable[[NDArray], Evaluation]


class _Trial(NamedTuple):
    step_size: float
    cost: float
    slope: float  # the derivative of `cost` with respect to `step_size`
    evaluation: Evaluation


def _interpolate_step_size(best: _Trial, bound: _Trial) -> float:
    """Return the minimizer of the cubic through both trials, clamped to the interior of their interval."""
    width = np.float64(bound.step_size - best.step_size)
    d1 = best.slope + bound.slope - 3 * (bound.cost - best.cost) / width
    d2 = np.sign(width) * np.sqrt(d1 * d1 - best.slope * bound.slope)
    fraction = 1 - (bound.slope + d2 - d1) / (bound.slope - best.slope + 2 * d2)
    if not np.isfinite(fraction):
        fraction = 0.5 if bound.evaluation.is_finite else 0
    return float(best.step_size + width * np.clip(fraction, _INTERVAL_MARGIN, 1 - _INTERVAL_MARGIN))


def search_line(evaluate_cost: CostFunction, start: Evaluation, direction: NDArray) -> Evaluation | None:
    """Return an evaluation at `start.point + step_size * direction` that has a lower cost, or None if none is found.

    The first `step_size` is 1. The result satisfies the strong Wolfe conditions, unless rounding or
    `_MAX_EVALUATION_COUNT` ends the search. A non-finite cost or gradient reduces `step_size`.
    """
    start_slope = float(start.gradient @ direction)
    if not start_slope < 0:
        return None
    max_slope = -_CURVATURE_COEFFICIENT * start_slope
    best = _Trial(0.0, start.cost, start_slope, start)
    bound: _Trial | None = None  # an acceptable step size is between those of `best` and `bound`
    step_size = 1.0
    for _ in range(_MAX_EVALUATION_COUNT):
        evaluation = evaluate_cost(start.point + step_size * direction)
        trial = _Trial(step_size, evaluation.cost, float(evaluation.gradient @ direction), evaluation)
        max_cost = start.cost + _DECREASE_COEFFICIENT * step_size * start_slope
        is_rounding_error = abs(trial.cost - best.cost) <= _COST_RESOLUTION * abs(best.cost)
        if evaluation.is_finite and trial.cost <= max_cost and trial.cost < best.cost:
            if abs(trial.slope) <= max_slope:
                return evaluation
            if trial.slope * (step_size - best.step_size) >= 0:
                bound = best
            best = trial
        elif bound is None and is_rounding_error and trial.slope < -max_slope:
            pass  # `step_size` is too small to change the rounded cost, so it is not an upper bound
        elif (trial.cost, trial.slope) == (best.cost, best.slope):
            break  # the interval is narrower than the resolution of the parameters
        else:
            bound = trial
        step_size = step_size * _EXPANSION_FACTOR if bound is None else _interpolate_step_size(best, bound)
    return None if best.evaluation is start else best.evaluation
