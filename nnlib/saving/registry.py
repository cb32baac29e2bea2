"""The registry of serialized class and function names. Loading resolves names in the registry, without imports."""

from collections.abc import Iterable, Iterator
from typing import Any

import pytensor.tensor as T
from pytensor.tensor.elemwise import Elemwise

from nnlib.initializers import Initializer
from nnlib.layers import activations
from nnlib.layers.base import Layer, is_builtin

_ELEMENTWISE = {f"pytensor.{name}": value for name, value in vars(T).items() if isinstance(value, Elemwise)}
_registered: dict[str, Any] = {}


def _iter_subclasses(base: Any) -> Iterator[type]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


def _get_stored_name(definition: Any) -> str:
    return f"nnlib.{definition.__name__}" if is_builtin(definition) else definition.__name__


def register[Definition](definition: Definition) -> Definition:
    """Allow `load` to use a user-defined class or function, which files identify by name.

    An instance of a registered class that is not a layer is saved as its attributes.

    Parameters
    ----------
    definition : class or function
        The definition to register. `register` works as a decorator.

    Returns
    -------
    class or function
        `definition`, unchanged.

    Examples
    --------
    >>> @nnlib.register
    ... def square(x):
    ...     return x * x
    >>> nnlib.save(nnlib.layers.Dense(2, 3, square), "dense.safetensors")
    >>> nnlib.load("dense.safetensors").activation is square
    True
    """
    _registered[_get_stored_name(definition)] = definition
    return definition


def get_known_definitions(custom: Iterable[Any] = ()) -> dict[str, Any]:
    """Return the built-in, registered and `custom` definitions, and PyTensor's element-wise functions, by name."""
    builtin = filter(
        is_builtin,
        [*_iter_subclasses(Layer), *_iter_subclasses(Initializer), *activations.ACTIVATIONS_BY_NAME.values()],
    )
    custom = [custom] if callable(custom) else custom
    return {
        **_ELEMENTWISE,
        **{_get_stored_name(definition): definition for definition in builtin},
        **_registered,
        **{_get_stored_name(definition): definition for definition in custom},
    }


def find_definition_name(definition: Any, known: dict[str, Any]) -> str | None:
    """Return the serialized name of `definition`, or None if no name identifies `definition`, as for a closure."""
    for name, candidate in known.items():
        if candidate is definition:
            return name
    is_named_function = hasattr(definition, "__code__") and not (
        definition.__closure__ or hasattr(definition, "__self__")
    )
    if isinstance(definition, type) or (is_named_function and definition.__name__.isidentifier()):
        return _get_stored_name(definition)
    return None


def describe_opaque_value(value: Any) -> str:
    """Return a label for the non-serializable `value`. The label is identical in every process."""
    return getattr(value, "__name__", type(value).__name__)
