"""Enumerate nnlib's public names, for the documentation site and for tests/test_docstrings.py."""

import inspect
from functools import cached_property
from types import ModuleType

import nnlib
from nnlib.runtime.compiled_function import Function
from nnlib.training.data import Batches

#: The user-facing members of `Function`, which `nnlib.function` returns and no public module exports.
FUNCTION_METHODS = ("__call__", "epoch", "copy")
FUNCTION_ATTRIBUTES = ("training", "devices", "steps")


def get_public_modules() -> dict[str, ModuleType]:
    """Return `nnlib` and the modules in its `__all__` and `_LAZY_MODULES`, by import path."""
    exports = {f"nnlib.{name}": getattr(nnlib, name) for name in [*nnlib.__all__, *nnlib._LAZY_MODULES]}
    return {"nnlib": nnlib} | {path: value for path, value in exports.items() if inspect.ismodule(value)}


def get_exports(module: ModuleType) -> dict[str, object]:
    """Return the objects in `module.__all__`, except modules, in alphabetical order."""
    exports = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: value for name, value in exports.items() if not inspect.ismodule(value)}


def get_public_path(definition: object) -> str | None:
    """Return the public import path of `definition`, or None if it is internal."""
    for module_path, module in get_public_modules().items():
        for name in module.__all__:
            if getattr(module, name) is definition:
                return f"{module_path}.{name}"
    return None


def get_documented_members(cls: type) -> dict[str, object]:
    """Return the public methods and properties of `cls` that have a docstring.

    Members inherited from an internal base class are included. A public base class documents its own members.
    """
    if cls is Function:
        return {name: getattr(cls, name) for name in FUNCTION_METHODS}
    if issubclass(cls, Batches):  # its methods are the internal interface to `fit`
        return {}
    excluded_classes = {ancestor for base in cls.__mro__[1:] if get_public_path(base) for ancestor in base.__mro__}
    members = {}
    for base in reversed(cls.__mro__):
        if base not in excluded_classes and base.__module__.startswith("nnlib"):
            members |= {name: getattr(cls, name) for name in vars(base) if name[0] != "_" or name == "__call__"}
    return {
        name: member
        for name, member in members.items()
        if (inspect.isfunction(member) or inspect.ismethod(member) or isinstance(member, property | cached_property))
        and member.__doc__
        and not getattr(member, "__module__", "").startswith("sklearn.")  # generated, such as `set_fit_request`
    }
