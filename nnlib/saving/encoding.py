"""Serializing a model's objects and their current attributes to a JSON record."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorConstant, TensorVariable

from nnlib.initializers import Initializer
from nnlib.layers.base import Layer
from nnlib.metadata import get_metadata
from nnlib.saving.file_format import Contents
from nnlib.saving.generators import get_random_kind, get_random_state
from nnlib.saving.reconstruction import find_unreproducible_attribute
from nnlib.saving.registry import describe_opaque_value, find_definition_name, get_known_definitions
from nnlib.variables import DeviceVariable


class UnsupportedAttributeError(TypeError):
    """A model has an attribute that cannot be serialized."""


class _Encoder:
    def __init__(self, model: Layer) -> None:
        self.objects: list[dict[str, Any]] = []
        self.variables: dict[str, dict[str, Any]] = {}
        self.arrays: dict[str, NDArray] = {}
        self._definitions = get_known_definitions()
        self._keys = {variable: f"weights/{name}" for name, variable in model.variables().items()}
        self._weight_count = len(self._keys)
        self._object_indices: dict[int, int] = {}
        self._definitions_in_use: dict[str, Any] = {}
        self._random_indices: dict[int, int] = {}

    def encode_value(self, value: Any, opaque: list[Any]) -> Any:
        """Return `value` in JSON types. Nested values that cannot be serialized are appended to `opaque`."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) in (list, tuple):
            return {type(value).__name__: [self.encode_value(item, opaque) for item in value]}
        if isinstance(value, dict):
            return {
                "dict": [
                    [self.encode_value(key, opaque), self.encode_value(item, opaque)] for key, item in value.items()
                ]
            }
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return {"array" if isinstance(value, np.ndarray) else "scalar": self._add_array(value)}
        if isinstance(value, SharedVariable) and isinstance(value, TensorVariable):
            return {"variable": self._add_variable(value)}
        if isinstance(value, TensorConstant):
            return {"constant": self._add_array(value.data)}
        node = value.owner if isinstance(value, TensorVariable) else None
        if node and getattr(node.op, "is_matrix_transpose", False) and isinstance(node.inputs[0], SharedVariable):
            return {"transpose": self.encode_value(node.inputs[0], opaque)}
        if kind := get_random_kind(value):
            index = self._random_indices.setdefault(id(value), len(self._random_indices))
            return {"random": [index, self.encode_value(get_random_state(value, kind), opaque)]}
        if isinstance(value, partial):
            return {"partial": [self.encode_value(part, opaque) for part in (value.func, value.args, value.keywords)]}
        if isinstance(value, Layer | Initializer) or any(
            type(value) is definition for definition in self._definitions.values()
        ):
            return {"object": self._add_object(value)}
        if callable(value) and (name := self._register_name(value)):
            return {"definition": name}
        opaque.append(value)
        return {"opaque": describe_opaque_value(value)}

    def _register_name(self, definition: Any) -> str | None:
        name = find_definition_name(definition, self._definitions)
        if name and self._definitions_in_use.setdefault(name, definition) is not definition:
            raise UnsupportedAttributeError(
                f"The model uses two different definitions called '{name}'. Rename one of them."
            )
        return name

    def _add_array(self, array: Any) -> str:
        key = f"arrays/{self._weight_count + len(self.arrays)}"
        self.arrays[key] = np.asarray(array, order="C")
        return key

    def _add_variable(self, variable: SharedVariable) -> str:
        if variable not in self._keys:
            self._keys[variable] = self._add_array(variable.get_value())
        metadata = get_metadata(variable)
        self.variables[self._keys[variable]] = {
            "name": variable.name,
            "named_by_path": metadata.path is not None and variable.name == metadata.path,
            "shape": variable.type.shape,
            "dtype": variable.dtype,
            "trainable": metadata.trainable,
            "frozen": metadata.frozen,
            "frozen_row": metadata.frozen_row,
            "resident": isinstance(variable, DeviceVariable),
        }
        return self._keys[variable]

    def _add_object(self, instance: Any) -> int:
        if id(instance) not in self._object_indices:
            self._object_indices[id(instance)] = len(self.objects)
            record: dict[str, Any] = {"class": self._register_name(type(instance))}
            self.objects.append(record)
            opaque: dict[str, list[Any]] = {name: [] for name in vars(instance)}
            record["attributes"] = {
                name: self.encode_value(value, opaque[name]) for name, value in vars(instance).items()
            }
            if names := [name for name, parts in opaque.items() if parts]:
                opaque_arguments: list[Any] = []
                record["arguments"] = self.encode_value(getattr(instance, "_arguments", None), opaque_arguments)
                if (
                    name := names[0]
                    if opaque_arguments or not isinstance(instance, Layer)
                    else find_unreproducible_attribute(instance, names)
                ):
                    raise UnsupportedAttributeError(
                        f"A file cannot hold {opaque[name][0]!r}, in {type(instance).__name__}.{name}. Define "
                        "functions with def and keep numbers in arrays or shared variables, or use "
                        "save(..., weights_only=True) and later load(path, into=model)."
                    )
        return self._object_indices[id(instance)]


def encode_model(model: Layer) -> Contents:
    """Return the contents of the file for `model`, except its weights. The model is object 0 of the architecture."""
    encoder = _Encoder(model)
    encoder.encode_value(model, [])
    return Contents(encoder.arrays, {"architecture": {"objects": encoder.objects, "variables": encoder.variables}})
