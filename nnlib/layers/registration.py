"""Detection of unregistered layers and variables that a model uses, which would be neither trained nor saved."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from pytensor.compile import SharedVariable
from pytensor.gradient import DisconnectedGrad, ZeroGrad
from pytensor.graph import Variable
from pytensor.graph.traversal import walk

from nnlib._utils.nest import get_callable_parts, get_container_items
from nnlib.layers.base import Layer, is_builtin
from nnlib.variables import get_trainable_flag

_MISSING = object()


def _iter_loaded_values(code: CodeType, global_values: dict[str, Any], free_values: dict[str, Any]) -> Iterator[Any]:
    """Yield each global and free variable that `code` loads. For `a.b`, yield `a.b` if `b` is in `vars(a)`."""
    free_values = {name: value for name, value in free_values.items() if name in code.co_freevars}
    namespaces = {"LOAD_GLOBAL": global_values, "LOAD_DEREF": free_values}
    value = _MISSING
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_ATTR" and instruction.argval in getattr(value, "__dict__", ()):
            value = vars(value)[instruction.argval]
            continue
        if value is not _MISSING:
            yield value
        namespace = namespaces.get(instruction.opname)
        value = _MISSING if namespace is None else namespace.get(instruction.argval, _MISSING)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_loaded_values(constant, global_values, free_values)


def _get_references(value: Any) -> Iterable[Any]:
    """Return the objects that `value` references, including the globals and closure variables of a function."""
    if isinstance(value, Layer):
        return [*vars(value).values(), type(value).apply]
    if items := get_container_items(value):
        return items.values()
    if parts := get_callable_parts(value):
        return parts
    if not isinstance(value, FunctionType) or is_builtin(value):
        return ()
    free_values = {}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # raised if the closure cell is empty
            free_values[name] = cell.cell_contents
    loaded_values = _iter_loaded_values(value.__code__, value.__globals__, free_values)
    references = [*loaded_values, value.__defaults__, value.__kwdefaults__]
    # Skip functions from other modules: they are library code, and traversing them would scan entire packages.
    return [x for x in references if not inspect.isfunction(x) or x.__globals__ is value.__globals__]


def _is_float(variable: Variable) -> bool:
    return getattr(variable.type, "dtype", "").startswith("float")


def _get_differentiable_inputs(variable: Variable) -> list[Variable]:
    node = variable.owner
    return [] if node is None or isinstance(node.op, DisconnectedGrad | ZeroGrad) else [*filter(_is_float, node.inputs)]


def _find_trainable_variables(outputs: Iterable[Variable]) -> list[Variable]:
    """Return the trainable shared variables that receive a gradient from `outputs`."""
    variables = walk(filter(_is_float, outputs), _get_differentiable_inputs)
    return [x for x in variables if isinstance(x, SharedVariable) and get_trainable_flag(x) is not False]


def _get_registered_variables(model: Layer) -> set[Variable]:
    return {*model.variables().values(), *model.params}


def _find_unregistered_members(model: Layer) -> list[Layer | Variable]:
    """Return the trainable layers and variables that functions in `model` reference but `model` does not register."""
    registered = _get_registered_variables(model)
    unregistered: list[Layer | Variable] = []
    stack = list(_get_references(model))
    visited: dict[int, Any] = {id(model): model}
    while stack:
        value = stack.pop()
        if id(value) in visited:
            continue
        visited[id(value)] = value
        if isinstance(value, Layer) and not registered.issuperset(value.params):
            unregistered.append(value)
        elif isinstance(value, Variable):
            unregistered.extend(x for x in _find_trainable_variables([value]) if x not in registered)
        else:
            stack.extend(_get_references(value))
    return list(dict.fromkeys(unregistered))


def _build_registration_error(model: Layer, unregistered: Iterable[Layer | Variable]) -> ValueError:
    return ValueError(
        f"{type(model).__name__} uses {', '.join(map(repr, unregistered))} only through a function, so those weights "
        "would be neither trained nor saved. Assign each to an attribute, as in model.hidden = hidden. To leave one "
        "out, call a layer's freeze(), or create a variable with nnlib.shared(value, trainable=False)."
    )


def check_functions_registered(model: Layer) -> None:
    """Raise if a function in `model` references a trainable layer or variable that is not registered in `model`."""
    if unregistered := _find_unregistered_members(model):
        raise _build_registration_error(model, unregistered)


def check_outputs_registered(model: Layer, outputs: Iterable[Variable]) -> None:
    """Raise if `outputs` depend on a trainable variable that is not registered in `model`."""
    registered = _get_registered_variables(model)
    if variables := [x for x in _find_trainable_variables(outputs) if x not in registered]:
        layers = [
            x for x in _find_unregistered_members(model) if isinstance(x, Layer) and set(variables) & set(x.params)
        ]
        in_layers = {param for layer in layers for param in layer.params}
        raise _build_registration_error(model, [*layers, *(x for x in variables if x not in in_layers)])
