"""The L-BFGS iteration (Nocedal and Wright, 2006, algorithms 7.4 and 7.5), in NumPy."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnlib.optimizers.line_search import CostFunction, Evaluation, search_line


class CurvaturePair(NamedTuple):
    """The changes of the point, `s`, and of the gradient, `y`, in one iteration. `curvature` is `s @ y`."""

    s: NDArray
    y: NDArray
    curvature: float


def compute_direction(gradient: NDArray, history: Sequence[CurvaturePair]) -> NDArray:
    """Return `-H @ gradient` for the inverse Hessian estimate H of `history`. Without history, the norm is 1."""
    if not history:
        return -gradient / np.linalg.norm(gradient)
    direction = -gradient
    alphas = []
    for s, y, curvature in reversed(history):
        alphas.append(s @ direction / curvature)
        direction -= alphas[-1] * y
    latest = history[-1]
    direction *= latest.curvature / (latest.y @ latest.y)
    for (s, y, curvature), alpha in zip(history, reversed(alphas), strict=True):
        direction += (alpha - y @ direction / curvature) * s
    return direction


def iter_lbfgs_steps(evaluate_cost: CostFunction, current: Evaluation, history_size: int) -> Iterator[Evaluation]:
    """Yield the result of each iteration from `current`, until a line search along the negative gradient fails."""
    history = deque[CurvaturePair](maxlen=history_size)
    while True:
        result = search_line(evaluate_cost, current, compute_direction(current.gradient, history))
        if result is None:
            if not history:
                return
            history.clear()
            continue
        s = result.point - current.point
        y = result.gradient - current.gradient
        if (curvature := float(s @ y)) > 0:  # any other pair would make the estimate indefinite
            history.append(CurvaturePair(s, y, curvature))
        current = result
        yield current
