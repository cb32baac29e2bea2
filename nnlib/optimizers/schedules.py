"""Learning-rate schedules.

A schedule is a function from the number of completed steps, a graph variable, to a learning rate. The schedules of
this module also accept numbers and arrays, for inspection or plotting.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import pytensor.tensor as T
from numpy.typing import NDArray
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from nnlib._utils.types import TensorLike
from nnlib._utils.validation import check_fraction, check_int, check_non_negative, check_positive

type Schedule = Callable[[TensorLike], TensorLike]
type _Formula = Callable[[ModuleType, Any], Any]  # `formula(xp, step)`; `step` and the result are `xp` tensors


def _make_schedule(formula: _Formula) -> Schedule:
    """Return a schedule that calls `formula(xp, step)`. `xp` is `T` if `step` is a graph variable, otherwise `np`."""
    return lambda step: formula(T, step) if isinstance(step, Variable) else formula(np, np.asarray(step))


def step_decay(learning_rate: float, every: int, factor: float = 0.1) -> Schedule:
    """Return a piecewise constant decay schedule::

        rate = learning_rate · factor ^ floor(step / every)

    Parameters
    ----------
    learning_rate : float
        The rate at step 0.
    every : int
        The number of steps in which the rate is multiplied by `factor`.
    factor : float
        The positive decay factor.

    Returns
    -------
    callable
        The schedule, which maps the number of completed steps to a learning rate.

    Examples
    --------
    >>> step_decay(1.0, every=2, factor=0.5)([0, 1, 2, 4])
    array([1.  , 1.  , 0.5 , 0.25])
    """
    rate = check_non_negative("learning_rate", learning_rate)
    every = check_int("every", every)
    factor = check_positive("factor", factor)
    return _make_schedule(lambda xp, step: rate * factor ** (step // every))


def exponential_decay(learning_rate: float, every: int, factor: float) -> Schedule:
    """Return an exponential decay schedule::

        rate = learning_rate · factor ^ (step / every)

    Parameters
    ----------
    learning_rate : float
        The rate at step 0.
    every : int
        The number of steps in which the rate is multiplied by `factor`.
    factor : float
        The positive decay factor.

    Returns
    -------
    callable
        The schedule, which maps the number of completed steps to a learning rate.

    Examples
    --------
    >>> exponential_decay(1.0, every=2, factor=0.25)([0, 1, 2])
    array([1.  , 0.5 , 0.25])
    """
    rate = check_non_negative("learning_rate", learning_rate)
    every = check_int("every", every)
    factor = check_positive("factor", factor)
    return _make_schedule(lambda xp, step: rate * factor ** (step / every))


def _compute_cosine_weight(xp: ModuleType, progress: NDArray | TensorVariable) -> TensorLike:
    """Return half a cosine period, which decreases from 1 at `progress=0` to 0 at `progress=1`."""
    return (1 + xp.cos(np.pi * progress)) / 2


def _make_interpolation(initial: float, final: float, steps: float, get_initial_weight: _Formula) -> Schedule:
    initial = check_non_negative("learning_rate", initial)
    final = check_non_negative("final", final)
    return _make_schedule(
        lambda xp, step: final + (initial - final) * get_initial_weight(xp, xp.minimum(step, steps) / steps)
    )


def linear_decay(learning_rate: float, steps: int, final: float = 0.0) -> Schedule:
    """Return a linear decay schedule::

        rate = final + (learning_rate - final) · (1 - min(step, steps) / steps)

    Parameters
    ----------
    learning_rate : float
        The rate at step 0.
    steps : int
        The length of the decay.
    final : float
        The rate from step `steps` on.

    Returns
    -------
    callable
        The schedule, which maps the number of completed steps to a learning rate.

    Examples
    --------
    >>> linear_decay(1.0, steps=4)([0, 1, 4, 5])
    array([1.  , 0.75, 0.  , 0.  ])
    """
    return _make_interpolation(learning_rate, final, check_int("steps", steps), lambda xp, progress: 1 - progress)


def cosine_decay(learning_rate: float, steps: int, final: float = 0.0) -> Schedule:
    """Return a cosine decay schedule::

        rate = final + (learning_rate - final) · (1 + cos(π · min(step, steps) / steps)) / 2

    Parameters
    ----------
    learning_rate : float
        The rate at step 0.
    steps : int
        The length of the decay.
    final : float
        The rate from step `steps` on.

    Returns
    -------
    callable
        The schedule, which maps the number of completed steps to a learning rate.

    Examples
    --------
    >>> cosine_decay(1.0, steps=4)([0, 2, 4])
    array([1. , 0.5, 0. ])
    """
    return _make_interpolation(learning_rate, final, check_int("steps", steps), _compute_cosine_weight)


def one_cycle(
    learning_rate: float,
    steps: int,
    *,
    warmup_fraction: float = 0.3,
    initial: float | None = None,
    final: float | None = None,
) -> Schedule:
    """Return the one-cycle schedule (Smith and Topin, 2019), with the rates of PyTorch's `OneCycleLR`.

    The rate follows half a cosine period between each pair of these points, and then stays at `final`::

        initial          at step 0
        learning_rate    at step max(warmup_fraction · steps - 1, 0)
        final            at step steps - 1

    Unlike `OneCycleLR`, the schedule does not change the momentum.

    Parameters
    ----------
    learning_rate : float
        The maximum rate.
    steps : int
        The total number of training steps, at least 2.
    warmup_fraction : float in [0, 1)
        The fraction of `steps` in which the rate increases. If that is at most one step, the rate starts at
        `learning_rate`.
    initial : float, optional
        The rate at step 0, `learning_rate / 25` by default.
    final : float, optional
        The rate from step `steps - 1` on, `initial / 10000` by default.

    Returns
    -------
    callable
        The schedule, which maps the number of completed steps to a learning rate.

    Examples
    --------
    >>> one_cycle(1.0, steps=10, final=0.0)([0, 1, 2, 9])
    array([0.04, 0.52, 1.  , 0.  ])
    """
    rate = check_non_negative("learning_rate", learning_rate)
    steps = check_int("steps", steps, minimum=2)
    initial = rate / 25 if initial is None else check_non_negative("initial", initial)
    final = initial / 10_000 if final is None else check_non_negative("final", final)
    for name, value in [("initial", initial), ("final", final)]:
        if value > rate:
            raise ValueError(f"{name} must be at most learning_rate ({rate}), the maximum rate, but is {value}.")
    peak_step = max(check_fraction("warmup_fraction", warmup_fraction) * steps - 1, 0)
    decay = _make_interpolation(rate, final, steps - 1 - peak_step, _compute_cosine_weight)
    if not peak_step:
        return decay
    increase = _make_interpolation(initial, rate, peak_step, _compute_cosine_weight)
    return _make_schedule(lambda xp, step: xp.where(step < peak_step, increase(step), decay(step - peak_step)))


def warmup(learning_rate: float | Schedule, steps: int) -> Schedule:
    """Return a schedule with a linear warm-up::

        rate = min(step + 1, steps) / steps · learning_rate(max(step - steps, 0))

    Parameters
    ----------
    learning_rate : float or schedule
        The constant rate after the warm-up, or a schedule whose step 0 follows the warm-up.
    steps : int
        The length of the warm-up.

    Returns
    -------
    callable
        The schedule, which maps the number of completed steps to a learning rate.

    Examples
    --------
    >>> warmup(cosine_decay(1.0, steps=4), steps=2)([0, 1, 2, 4, 6])
    array([0.5, 1. , 1. , 0.5, 0. ])
    """
    steps = check_int("steps", steps)
    if callable(learning_rate):
        main_schedule = learning_rate
    else:
        rate = check_non_negative("learning_rate", learning_rate)
        main_schedule = _make_schedule(lambda xp, step: rate)
    return _make_schedule(
        lambda xp, step: xp.minimum(step + 1, steps) / steps * main_schedule(xp.maximum(step - steps, 0))
    )
