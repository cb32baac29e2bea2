"""Discovery of the sublayers, variables and trainable parameters in a layer's attributes."""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from pytensor.compile import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from nnlib._utils.nest import get_container_items
from nnlib.metadata import get_metadata
from nnlib.ops.random import is_noise_variable
from nnlib.variables import get_trainable_flag


class _ReadOnlyParams(list):
    """A list of discovered parameters. Mutation raises `TypeError`, because the layer would be unaffected."""

    def _reject_mutation(self, *args: object) -> NoReturn:
        raise TypeError("params is recomputed on each access. To override it, assign layer.params = [...].")

    append = extend = insert = remove = pop = clear = __setitem__ = __delitem__ = _reject_mutation


class _ParamsDescriptor:
    """A non-data descriptor for `params`. Unlike a property, it can be shadowed by an instance attribute."""

    def __get__(self, layer: "ParameterContainer | None", owner: type) -> Any:
        return self if layer is None else _ReadOnlyParams(mark_trainable(_iter_params(layer, {id(layer)})))


class ParameterContainer:
    """The base class of `Layer` that provides `params`. Parameter discovery recurses into its instances."""

    __slots__ = ()
    params = _ParamsDescriptor()


def iter_members(value: Any, path: str, visited_ids: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each layer and shared tensor in `value`, without recursing into layers."""
    if id(value) in visited_ids:
        return
    is_shared_tensor = isinstance(value, SharedVariable) and isinstance(value, TensorVariable)
    if is_shared_tensor or isinstance(value, ParameterContainer):
        visited_ids.add(id(value))
        yield path, value
    elif isinstance(value, TensorVariable):  # `value` is an expression, such as `embedding.W.T`
        sources = [x for x in ancestors([value]) if isinstance(x, SharedVariable) and not is_noise_variable(x)]
        yield from iter_members(sources[0] if len(sources) == 1 else sources, path, visited_ids)
    elif isinstance(getattr(value, "params", None), list):  # `value` is a Theano-style layer, not a `Layer`
        visited_ids.add(id(value))
        yield from iter_members(value.params, path, visited_ids)
    elif items := get_container_items(value):
        for key, item in items.items():
            yield from iter_members(item, f"{path}.{key}" if path else str(key), visited_ids)
    elif isinstance(value, set | frozenset) and any(isinstance(x, ParameterContainer | SharedVariable) for x in value):
        raise TypeError(f"'{path}' stores layers or variables in a set, which has no stable order. Use a list.")


def iter_variables(layer: ParameterContainer, path: str, visited_ids: set[int]) -> Iterator[tuple[str, SharedVariable]]:
    """Yield the path and value of each shared tensor in `layer` and its sublayers."""
    # An explicit `params` list is visited last, so that its variables are named after their attributes.
    attributes = dict(sorted(vars(layer).items(), key=lambda item: item[0] == "params"))
    for member_path, member in iter_members(attributes, path, visited_ids):
        if isinstance(member, ParameterContainer):
            yield from iter_variables(member, member_path, visited_ids)
        else:
            yield member_path, member


def _iter_params(layer: ParameterContainer, visited_ids: set[int]) -> Iterator[SharedVariable]:
    if "params" in vars(layer) or not isinstance(type(layer).params, _ParamsDescriptor):
        yield from layer.params
        return
    for _, member in iter_members(vars(layer), "", visited_ids):
        if isinstance(member, ParameterContainer):
            yield from _iter_params(member, visited_ids)
        elif member.dtype.startswith("float") and get_trainable_flag(member) is not False:
            yield member


def mark_trainable(params: Iterable[SharedVariable]) -> list[SharedVariable]:
    """Return `params` without duplicates, and set each `trainable` flag that is unset to True."""
    params = list(dict.fromkeys(params))
    for param in params:
        if get_trainable_flag(param) is None:
            get_metadata(param).trainable = True
    return params
