"""Binding the argument `learning_rate` of `fit` to the update rule, and serializing the rate for checkpoints."""

import inspect
from collections.abc import Callable
from functools import partial

import numpy as np
import pytensor.tensor as T
from pytensor.graph import Variable

from nnlib.optimizers.updates import Rate
from nnlib.training.interpreter import Interpreter

#: The steps at which checkpoints compare schedules. `_SCHEDULE_STEPS` is part of the file format.
_SCHEDULE_STEPS = (0, 1, 10, 100, 1000, 10_000, 100_000, 1_000_000)


def bind_learning_rate(optimizer: Callable, learning_rate: Rate | None) -> Callable:
    """Bind `learning_rate` to `optimizer` unless the rate is None. Raise if `optimizer` already sets a rate."""
    if learning_rate is None:
        return optimizer
    if "learning_rate" in getattr(optimizer, "keywords", ()):
        raise ValueError(
            f"learning_rate is {learning_rate!r}, but optimizer already has "
            f"learning_rate={optimizer.keywords['learning_rate']!r}. Pass only one of them."  # type: ignore[attr-defined]
        )
    try:
        inspect.signature(optimizer).bind_partial(learning_rate=learning_rate)
    except TypeError:
        raise ValueError(
            f"learning_rate is {learning_rate!r}, but optimizer={optimizer!r} has no such parameter, so it sets its "
            "own rates. Omit learning_rate, or add that parameter to the rule."
        ) from None
    return partial(optimizer, learning_rate=learning_rate)


def describe_learning_rate(learning_rate: Rate | None) -> float | str | None:
    """Return a JSON value that identifies `learning_rate`. A variable's value is omitted, because it is mutable."""
    if isinstance(learning_rate, Variable):
        return "a variable"
    if not callable(learning_rate):
        return None if learning_rate is None else float(learning_rate)
    step = T.lscalar()
    rate = T.as_tensor_variable(learning_rate(step))
    with np.errstate(all="ignore"):
        rates = [
            Interpreter([(step, np.array(each))], lambda x: x.get_value()).evaluate(rate) for each in _SCHEDULE_STEPS
        ]
    return f"a schedule with the rates {', '.join(f'{each:.6g}' for each in rates)} at the steps {_SCHEDULE_STEPS}"
