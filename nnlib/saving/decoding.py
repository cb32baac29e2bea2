"""Rebuilding a model from the architecture record that encoding.py writes."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as T
from pytensor.compile import SharedVariable

from nnlib._utils.files import PathLike
from nnlib._utils.nest import get_container_items
from nnlib.layers.base import Layer, is_builtin
from nnlib.metadata import get_metadata
from nnlib.saving.file_format import Contents
from nnlib.saving.generators import restore_random_state
from nnlib.saving.reconstruction import call_constructor
from nnlib.saving.registry import describe_opaque_value, get_known_definitions
from nnlib.variables import shared


class _DefinitionMismatchError(Exception):
    """The file is valid, but does not match the available classes and functions."""


class _Decoder:
    """A decoder that assigns each object's attributes from the file, without calling the constructor.

    For a user-defined layer with a non-serializable attribute, the constructor is called first. Each `existing` object
    that the constructor created is then updated in place, because the attribute may reference that object.
    """

    def __init__(self, contents: Contents, custom: Iterable[Any]) -> None:
        self._arrays = contents.arrays
        self._record = contents.records["architecture"]
        self._definitions = get_known_definitions(custom)
        self._decoded: dict[int | str, Any] = {}

    def decode_value(self, encoded: Any, existing: Any = None) -> Any:
        if not isinstance(encoded, dict):
            return encoded
        ((kind, content),) = encoded.items()
        existing_items = get_container_items(existing) or {}
        match kind:
            case "list" | "tuple":
                items = [self.decode_value(item, existing_items.get(index)) for index, item in enumerate(content)]
                return items if kind == "list" else tuple(items)
            case "dict":
                return {
                    (key := self.decode_value(name)): self.decode_value(item, existing_items.get(key))
                    for name, item in content
                }
            case "array":
                return self._arrays[content]
            case "scalar":
                return self._arrays[content][()]
            case "constant":
                return T.constant(self._arrays[content])
            case "transpose":
                return self.decode_value(content).T
            case "partial":
                function, args, keywords = map(self.decode_value, content)
                return partial(function, *args, **keywords)
            case "random":
                index, state = content
                if (key := f"random/{index}") not in self._decoded:
                    self._decoded[key] = restore_random_state(
                        self.decode_value(state), existing if self._is_reusable(existing) else None
                    )
                return self._decoded[key]
            case "definition":
                return self._get_definition(content)
            case "variable" | "object":
                if content not in self._decoded:
                    (self._decode_variable if kind == "variable" else self._decode_object)(content, existing)
                return self._decoded[content]
            case "opaque" if describe_opaque_value(existing) != content:
                raise _DefinitionMismatchError(f"a layer held a {content} that its constructor does not create")
            case "opaque":
                return existing
        raise KeyError(kind)

    def _get_definition(self, name: str) -> Any:
        if name not in self._definitions:
            hint = f"pass it, as in load(path, custom=[{name}]), or give it to nnlib.register"
            raise _DefinitionMismatchError(
                f"it uses '{name}'; {'upgrade nnlib' if name.startswith('nnlib.') else hint}"
            )
        return self._definitions[name]

    def _is_reusable(self, existing: Any) -> bool:
        return all(existing is not decoded for decoded in self._decoded.values())

    def _decode_variable(self, key: str, existing: Any) -> None:
        value = self._arrays[key]
        record = self._record["variables"][key]
        if (
            dtype := np.dtype(record.get("dtype", value.dtype))
        ).kind not in "biufc":  # non-numeric dtypes can have an arbitrary item size
            raise ValueError(f"'{key}' holds numbers, but the architecture says {dtype}")
        value = value.astype(dtype, copy=False)
        if any(size not in (None, actual) for size, actual in zip(record["shape"], value.shape, strict=True)):
            raise ValueError(f"'{key}' has shape {value.shape}, but the architecture says {tuple(record['shape'])}")
        if isinstance(existing, SharedVariable) and self._is_reusable(existing):
            if (shape := existing.get_value(borrow=True).shape) != value.shape:
                raise _DefinitionMismatchError(
                    f"its '{key}' has shape {value.shape}, but the class now creates shape {shape}"
                )
            existing.set_value(value)
        else:
            existing = shared(value) if record["resident"] else pytensor.shared(value, shape=tuple(record["shape"]))
        existing.name = record["name"]
        metadata = get_metadata(existing)
        metadata.trainable = record["trainable"]
        metadata.frozen = record.get("frozen", False)
        metadata.frozen_row = record["frozen_row"]
        metadata.in_layer = True
        metadata.path = existing.name if record["named_by_path"] else None
        self._decoded[key] = existing

    def _decode_object(self, object_index: int, existing: Any) -> None:
        record = self._record["objects"][object_index]
        cls = self._get_definition(record["class"])
        if "arguments" in record and not is_builtin(cls):
            args, kwargs = self.decode_value(record["arguments"])
            existing = (
                existing
                if type(existing) is cls and self._is_reusable(existing)
                else call_constructor(cls, args, kwargs)
            )
        elif type(existing) is not cls or not self._is_reusable(existing):
            existing = cls.__new__(cls)
            if isinstance(existing, Layer):
                existing._arguments = None
        self._decoded[object_index] = existing
        for name, encoded in record["attributes"].items():
            vars(existing)[name] = self.decode_value(encoded, vars(existing).get(name))


def decode_model(contents: Contents, custom: Iterable[Any], path: PathLike) -> Layer:
    """Return the model that `contents` describes."""
    try:
        model = _Decoder(contents, custom).decode_value({"object": 0})
    except _DefinitionMismatchError as error:
        raise ValueError(f"{path} cannot be loaded: {error}.") from None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or of another architecture than it records: {error!r}") from error
    return model
