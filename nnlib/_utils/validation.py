"""Validation of arguments and data. Each error names the argument and its value."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pytensor.graph import Variable


def check_int(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as an int. Raise unless `value` is an integer in [`minimum`, `maximum`]."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}.")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum}, but is {value}.")
    return int(value)


def check_finite(name: str, value: object) -> float:
    """Return `value` as a float. Raise unless `value` is a finite number."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, but is {value}.")
    return float(value)


def check_positive(name: str, value: object) -> float:
    """Return `value` as a float. Raise unless `value` is finite and positive."""
    if (number := check_finite(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0, but is {value}.")
    return number


def check_non_negative(name: str, value: object) -> float:
    """Return `value` as a float. Raise unless `value` is finite and non-negative."""
    if (number := check_finite(name, value)) < 0:
        raise ValueError(f"{name} must be 0 or more, but is {value}.")
    return number


def check_fraction(name: str, value: object) -> float:
    """Return `value` as a float. Raise unless `value` is in [0, 1)."""
    if not 0 <= (number := check_finite(name, value)) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, but is {value}.")
    return number


def check_positive_fraction(name: str, value: object) -> float:
    """Return `value` as a float. Raise unless `value` is in (0, 1]."""
    if not 0 < (number := check_finite(name, value)) <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, but is {value}.")
    return number


def check_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """Return `value`. Raise `ValueError` unless `value` is in `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")
    return value


def check_from_logits(from_logits: bool | None) -> None:
    if not isinstance(from_logits, bool | np.bool_ | None):
        raise TypeError(f"from_logits must be True, False or None, but is {from_logits!r}.")


def to_numeric_array(value: Any, name: str) -> NDArray:
    """Return `value` as a numeric array, without a copy if `value` is already a numeric array."""
    if isinstance(value, Variable):
        raise TypeError(f"{name} must be data, but is the graph variable {value}.")
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Pass its .toarray().")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} is a masked array with missing values. Fill them, and pass the mask by itself.")
    try:
        array = np.asarray(value)
        if array.dtype == object and not any(isinstance(x, str | None) for x in array.flat):
            # A data frame with mixed column dtypes converts to an object array.
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of numbers, and this one is not: {error} "
            "Sequences of different lengths need nnlib.text.pad or Buckets."
        ) from None
    if array.dtype.kind not in "biufc":
        first = next((f", such as {str(x)!r}" for x in array.flat if isinstance(x, str | None)), "")
        raise TypeError(f"{name} must hold numbers, but holds {array.dtype} values{first}.")
    return array


def format_shapes(arrays: Mapping[str, NDArray]) -> str:
    return ", ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())


def get_row_count(arrays: Mapping[str, NDArray]) -> int:
    """Return the common row count of `arrays`. Raise `ValueError` if the counts differ or are 0."""
    first, *others = (array.shape[:1] for array in arrays.values())
    if any(other != first for other in others):
        raise ValueError(f"All arrays need the same number of rows, but {format_shapes(arrays)}.")
    if first in ((), (0,)):
        raise ValueError(f"There are no rows: {format_shapes(arrays)}.")
    return first[0]
