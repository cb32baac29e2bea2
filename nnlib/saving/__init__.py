"""Saving and loading models as safetensors files. docs/saving.md describes the format."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pytensor.compile import SharedVariable

from nnlib._utils.files import PathLike
from nnlib.columns import get_fitted_columns, set_fitted_columns
from nnlib.layers import Layer
from nnlib.layers.registration import check_functions_registered
from nnlib.saving.decoding import decode_model
from nnlib.saving.encoding import encode_model
from nnlib.saving.file_format import Contents, read_contents, write_contents
from nnlib.saving.registry import register
from nnlib.saving.vocabularies import check_vocabularies, find_vocabularies
from nnlib.variables import get_value_shape, get_value_view

__all__ = ["load", "register", "save"]


def save(model: Layer, path: PathLike, *, weights_only: bool = False, half: bool = False) -> None:
    """Write a model's architecture and weights to one safetensors file.

    The write is atomic: if it fails or the process is killed, an existing file is unchanged.

    Parameters
    ----------
    model : Layer
        The model.
    path : path
        The file to write.
    weights_only : bool
        Whether to omit the architecture, for a model with attributes that cannot be serialized, such as a lambda.
    half : bool
        Whether to round the parameters in the file to float16. They load in their original dtype.

    Examples
    --------
    >>> nnlib.save(nnlib.layers.Logistic(4, 3), "model.safetensors")
    >>> nnlib.load("model.safetensors").W.get_value().shape
    (4, 3)
    """
    if not isinstance(model, Layer):
        raise TypeError(f"Expected a Layer to save, but got {model!r}. The model comes first: save(model, path).")
    check_functions_registered(model)
    contents = Contents({}, {}) if weights_only else encode_model(model)
    add_model_state(contents, model)
    if half:
        params = set(model.params)
        contents.add_group(
            "weights", {name: _round_to_float16(name, x) for name, x in model.variables().items() if x in params}
        )
    write_contents(path, contents)


def add_model_state(contents: Contents, model: Layer) -> None:
    """Add the weights, column names and vocabularies of `model` to `contents`."""
    contents.add_group("weights", get_value_views(model.variables()))
    if columns := get_fitted_columns(model):
        contents.records["columns"] = columns
    if "architecture" not in contents.records and (vocabularies := find_vocabularies(model)):
        contents.records["vocabularies"] = vocabularies


def _round_to_float16(name: str, variable: SharedVariable) -> NDArray:
    value = variable.get_value()
    if (largest := np.abs(value).max(initial=0)) > np.finfo("float16").max:
        raise ValueError(f"'{name}' holds {largest}, which overflows float16. Save it without half=True.")
    return value.astype("float16")


def load(path: PathLike, custom: Iterable[Any] = (), *, into: Layer | None = None) -> Any:
    """Read a model from a file that `save` wrote, or from a checkpoint. No code from the file is executed.

    Parameters
    ----------
    path : path
        The file to read.
    custom : list of classes and functions
        The user-defined classes and functions that the model uses, unless registered with `nnlib.register`.
    into : Layer, optional
        An existing model that receives the weights. If their names or shapes, or a vocabulary, differ from the file's,
        `load` raises and the model is unchanged.

    Returns
    -------
    Layer
        The new model, or `into`.

    Examples
    --------
    >>> nnlib.save(nnlib.layers.Dense(1, 1, W=[[2]]), "weights.safetensors", weights_only=True)
    >>> nnlib.load("weights.safetensors", into=nnlib.layers.Dense(1, 1)).W.get_value()
    array([[2.]], dtype=float32)
    """
    contents = read_contents(path)
    if into is not None:
        check_vocabularies(into, contents, path)
    elif "architecture" not in contents.records:
        raise ValueError(f"{path} holds weights only. Build the model, and call load(path, into=model).")
    model = decode_model(contents, custom, path) if into is None else into
    # `model.variables()` includes the variables that only a constructor creates, which the architecture does not
    # record.
    assign_variables(model.variables(), contents.get_group("weights"), path)
    set_fitted_columns(model, contents.records.get("columns", {}))
    return model


def get_value_views(variables: Mapping[str, SharedVariable]) -> dict[str, NDArray]:
    """Return each variable's value without a copy. The arrays are valid until the next step."""
    return {name: get_value_view(variable) for name, variable in variables.items()}


def check_variables_match(
    variables: Mapping[str, SharedVariable], values: Mapping[str, NDArray], path: PathLike
) -> None:
    """Raise unless `values` has the names and shapes of `variables`."""
    problems = [f"it lacks '{name}'" for name in variables if name not in values]
    for name, value in values.items():
        if name not in variables:
            problems.append(f"it has an extra '{name}'")
        elif value.shape != (shape := get_value_shape(variables[name])):
            problems.append(f"its '{name}' has shape {value.shape}, not {shape}")
    if problems:
        raise ValueError(f"{path} was written for another architecture or optimizer: {'; '.join(problems[:5])}.")


def assign_variables(variables: Mapping[str, SharedVariable], values: Mapping[str, NDArray], path: PathLike) -> None:
    """Set all `variables` from `values`. If a name or shape differs, raise before any assignment."""
    check_variables_match(variables, values, path)
    for name, variable in variables.items():
        variable.set_value(values[name].astype(variable.dtype, copy=False), borrow=True)
