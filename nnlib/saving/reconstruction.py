"""Recreating attributes that cannot be serialized, such as a lambda, by running the layer's constructor."""

from types import ModuleType
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors

from nnlib import random
from nnlib._utils.nest import get_container_items
from nnlib.layers import Layer
from nnlib.saving.generators import get_random_kind

_MAX_DEPTH = 6


def call_constructor(cls: type, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Return `cls(*args, **kwargs)`, without advancing the random streams."""
    streams = random.get_state()
    try:
        return cls(*args, **kwargs)
    finally:
        random.set_state(streams)


def _compute_fingerprint(value: Any, saved: set[Variable], depth: int = _MAX_DEPTH) -> Any:
    """Return a comparable value that determines the behaviour of `value`, excluding the `saved` variables."""

    def compute_fingerprints(parts: Any) -> list[Any]:
        return [_compute_fingerprint(part, saved, depth - 1) for part in parts]

    if isinstance(value, int | float | str | ModuleType | None):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if not depth or isinstance(value, Layer | type) or (isinstance(value, Variable) and value in saved):
        return None
    if kind := get_random_kind(value):  # ignore the generator state, which changes with each use
        return kind
    if isinstance(value, SharedVariable | Constant):
        return compute_fingerprints([value.data if isinstance(value, Constant) else value.get_value()])
    if isinstance(value, Variable):
        return (
            [str(x.owner.op) if x.owner else compute_fingerprints([x]) for x in ancestors([value])]
            if value.owner
            else None
        )
    if (items := get_container_items(value)) is not None:
        return compute_fingerprints(items.values())
    if hasattr(value, "__code__"):
        return value.__code__, compute_fingerprints(
            [value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
        )
    return type(value), compute_fingerprints(getattr(value, "__dict__", {}).values())


def find_unreproducible_attribute(layer: Layer, names: list[str]) -> str | None:
    """Return the first attribute in `names` that the constructor of `layer` would not reproduce, or None."""
    if layer._arguments is None:
        return names[0]
    pair = layer, call_constructor(type(layer), *layer._arguments)
    for name in names:
        current, reconstructed = (
            _compute_fingerprint(vars(each).get(name), set(each.variables().values())) for each in pair
        )
        if current != reconstructed:
            return name
    return None
