"""Importing optional dependencies."""

import importlib
from types import ModuleType


def import_extra(module_name: str, extra_name: str) -> ModuleType:
    """Import a module that the extra `extra_name` installs, or raise an error with the install command."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        message = f'This feature needs {error.name}. Install it with: pip install "nnlib[{extra_name}]"'
        raise ModuleNotFoundError(message, name=error.name) from None
