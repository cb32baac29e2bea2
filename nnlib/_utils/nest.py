"""Nested values: tuples and dicts of inputs or outputs, and the containers in a layer's attributes."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any


def get_container_items(value: object) -> dict[Any, Any] | None:
    """Return the items of `value` by index or key, or None if `value` is not a list, tuple or dict."""
    if isinstance(value, dict):
        return value
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def get_callable_parts(value: object) -> tuple | None:
    """Return the function and bound arguments of `value`, or None if `value` is not a partial or a bound method."""
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    return (value.__func__, value.__self__) if isinstance(value, MethodType) else None


def _has_axes(value: Any) -> bool:
    return bool(value.ndim if hasattr(value, "ndim") else getattr(value, "shape", ()))  # Polars has no `ndim`


def is_nested(value: Any) -> bool:
    """Return whether `value` is a dict, or a tuple of arrays, variables or names rather than of scalars."""
    if isinstance(value, tuple):
        return any(isinstance(part, str) or _has_axes(part) for part in value)
    return not hasattr(value, "ndim") and isinstance(value, Mapping)


def flatten_with_keys(value: Any) -> dict[Any, Any]:
    """Return each leaf of `value` by its key or index, or `{None: value}` if `value` is not nested."""
    if not is_nested(value):
        return {None: value}
    return dict(value if isinstance(value, Mapping) else enumerate(value))


def map_with_keys(value: Any, function: Callable[[Any, Any], Any]) -> Any:
    """Return `function(key, leaf)` for each leaf that is not None, in the structure of `value`."""
    if not is_nested(value):
        return None if value is None else function(None, value)
    parts = {key: None if part is None else function(key, part) for key, part in flatten_with_keys(value).items()}
    return parts if isinstance(value, Mapping) else tuple(parts.values())


def map_structure(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return `function(leaf)` for each leaf that is not None, in the structure of `value`."""
    return map_with_keys(value, lambda _, part: function(part))
