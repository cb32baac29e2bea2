"""A cache of compiled functions for each model. Graph construction is far slower than execution on a few rows."""

from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorConstant

from nnlib._utils.nest import get_callable_parts
from nnlib.layers.base import Layer, is_builtin
from nnlib.metrics import ExpOfMean

_MAX_FUNCTIONS_PER_MODEL = 16


class _UncacheableError(Exception):
    """The model or settings contain user code or arrays, so their graph can change undetectably."""


def _is_irrelevant_attribute(name: str, value: Any) -> bool:
    """Return whether the attribute `name` of a class has no effect on the graph that an instance builds."""
    is_bookkeeping = name.startswith("__") and not callable(value)
    return is_bookkeeping or name in ("__init__", "__annotate_func__", "_abc_impl")


def _get_class_attributes(layer: Layer, containers: list[Iterable]) -> list[tuple[str, Any]]:
    """Return the attributes that user subclasses add to a built-in layer, and append their views to `containers`."""
    namespaces = [vars(cls) for cls in type(layer).__mro__ if cls not in Layer.__mro__ and not is_builtin(cls)]
    containers += [namespace.values() for namespace in namespaces]
    return [item for namespace in namespaces for item in namespace.items() if not _is_irrelevant_attribute(*item)]


def _make_cache_key(value: Any, containers: list[Iterable]) -> Hashable:
    """Return a hashable form of `value`, and add live views of its mutable contents to `containers`."""
    parts: Iterable
    if isinstance(value, Variable) and any(isinstance(x, TensorConstant) and x.ndim for x in ancestors([value])):
        raise _UncacheableError  # a constant shares memory with an array that may be modified in place
    if value is None or isinstance(value, int | float | str | Variable):
        return value
    if isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, dict):
        parts = value.items()
        containers += value.keys(), value.values()
    elif callable_parts := get_callable_parts(value):
        parts = callable_parts
    elif isinstance(value, Layer):
        containers.append(vars(value).values())
        parts = (*vars(value).values(), *_get_class_attributes(value, containers))
    elif not is_builtin(value) or hasattr(value, "__wrapped__"):  # `functools.wraps` copies nnlib's module name
        raise _UncacheableError
    elif isinstance(value, ExpOfMean):
        parts = vars(value).values()
    else:
        return value
    if not isinstance(value, tuple | dict | Layer):
        containers.append(parts)
    return type(value), *[_make_cache_key(part, containers) for part in parts]


class _CacheEntry:
    """A model's cached functions, and references to the model's attributes at compile time."""

    def __init__(self, model: Layer) -> None:
        self.functions: dict[Hashable, Any] = {}
        self._containers: list[Iterable] = []
        _make_cache_key(model, self._containers)
        self._parts = [*chain(*self._containers)]

    def is_current(self) -> bool:
        parts = [*chain(*self._containers)]
        return len(parts) == len(self._parts) and all(map(is_, parts, self._parts))


_entries: "WeakKeyDictionary[Layer, _CacheEntry]" = WeakKeyDictionary()


def get_cached_function[Value](
    model: Layer, key: Hashable, build_function: Callable[[], Value], settings: Any = None
) -> Value:
    """Return `build_function()`, cached by `key` and `settings` until the model changes.

    The result must not reference `model`, because the reference would prevent garbage collection of `model`.
    """
    is_cacheable = isinstance(model, Layer) and type(model).__hash__ is object.__hash__
    entry = _entries.get(model) if is_cacheable else None
    try:
        key = key, _make_cache_key(settings, [])
        if entry is None or not entry.is_current() or len(entry.functions) > _MAX_FUNCTIONS_PER_MODEL:
            entry = _CacheEntry(model)
    except _UncacheableError:
        entry = None
    if entry is None:
        return build_function()
    if key not in entry.functions:
        entry.functions[key] = build_function()
        _entries[model] = entry
    return entry.functions[key]
