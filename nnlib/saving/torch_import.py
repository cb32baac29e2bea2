"""Importing the weights of a PyTorch module from a safetensors file of its `state_dict`."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial, singledispatch
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnlib._utils.files import PathLike
from nnlib._utils.validation import check_choice
from nnlib.layers import (
    Dense,
    Embedding,
    GRUCell,
    Layer,
    Logistic,
    MultiHeadAttention,
    Recurrent,
    Sequential,
    TransformerBlock,
)
from nnlib.layers.convolution import ConvolutionLayer
from nnlib.layers.normalization import BatchNorm, Norm
from nnlib.saving import file_format
from nnlib.saving.torch_flattening import check_flattening
from nnlib.saving.torch_layouts import is_in_out
from nnlib.saving.torch_ties import Assignment, get_expected_shape, resolve_ties

#: Returns a module's tensor by `name`, or None if the tensor is missing and is a bias or `is_optional` is True.
type TensorReader = Callable[..., Any]
type WeightPairs = Iterator[tuple[Any, NDArray | None]]


@singledispatch
def _convert_weights(layer: Layer, read_tensor: TensorReader) -> WeightPairs:
    """Yield each weight of `layer`, with PyTorch's value in nnlib's layout."""
    raise TypeError(f"{layer!r} has weights of its own, for which PyTorch's layout is not known.")


@_convert_weights.register
def _convert_dense(layer: Dense | Logistic, read_tensor: TensorReader) -> WeightPairs:
    if (weight := read_tensor("weight", is_optional=True)) is not None:  # a file may omit a tied matrix
        yield layer.W, weight.T
    yield layer.b, read_tensor("bias")


@_convert_weights.register
def _convert_convolution(layer: ConvolutionLayer, read_tensor: TensorReader) -> WeightPairs:
    yield from [(layer.W, read_tensor("weight")), (layer.b, read_tensor("bias"))]


@_convert_weights.register
def _convert_embedding(layer: Embedding, read_tensor: TensorReader) -> WeightPairs:
    if (weight := read_tensor("weight", is_optional=True)) is not None:
        yield layer.W, weight


@_convert_weights.register
def _convert_norm(layer: Norm, read_tensor: TensorReader) -> WeightPairs:
    yield from [(layer.gain, read_tensor("weight")), (layer.b, read_tensor("bias"))]


@_convert_weights.register
def _convert_batch_norm(layer: BatchNorm, read_tensor: TensorReader) -> WeightPairs:
    gain = read_tensor("weight", is_optional=True)  # None if the module has affine=False
    yield from [(layer.gain, np.ones(layer.n) if gain is None else gain), (layer.b, read_tensor("bias"))]
    yield from [(layer.running_mean, read_tensor("running_mean")), (layer.running_variance, read_tensor("running_var"))]


@_convert_weights.register
def _convert_attention(layer: MultiHeadAttention, read_tensor: TensorReader) -> WeightPairs:
    biases = read_tensor("in_proj_bias")
    is_joined = layer.key.n_in == layer.dim
    weights = (
        np.array_split(read_tensor("in_proj_weight"), 3)
        if is_joined
        else [read_tensor(f"{x}_proj_weight") for x in "qkv"]
    )
    for index, dense in enumerate([layer.query, layer.key, layer.value]):
        yield from [
            (dense.W, weights[index].T),
            (dense.b, None if biases is None else np.array_split(biases, 3)[index]),
        ]
    yield from _convert_dense(layer.output, lambda name, **_: read_tensor(f"out_proj.{name}"))


@_convert_weights.register
def _convert_recurrent(layer: Recurrent, read_tensor: TensorReader) -> WeightPairs:
    for index, cell in enumerate(layer.cells):
        layer_index, direction = divmod(index, 1 + layer.bidirectional)
        suffix = f"_l{layer_index}_reverse" if direction else f"_l{layer_index}"
        yield from [(cell.W, read_tensor(f"weight_ih{suffix}").T), (cell.U, read_tensor(f"weight_hh{suffix}").T)]
        input_bias, hidden_bias = read_tensor(f"bias_ih{suffix}"), read_tensor(f"bias_hh{suffix}")
        # The reset gate scales the candidate's hidden bias, so `b_candidate` is stored separately.
        if isinstance(cell, GRUCell):
            yield cell.b_candidate, None if hidden_bias is None else hidden_bias[2 * cell.n_hidden :]
            hidden_bias = (
                None if hidden_bias is None else hidden_bias * (np.arange(len(hidden_bias)) < 2 * cell.n_hidden)
            )
        yield cell.b, None if input_bias is None else input_bias + hidden_bias


def _get_submodules(layer: Layer) -> dict[str, Layer]:
    """Return the sublayers of `layer`, keyed by their PyTorch module names."""
    if not isinstance(layer, TransformerBlock):
        return layer.children()
    inner = [part for _, part in _iter_leaf_layers(Sequential(*layer), "")]
    layer_types = {"self_attn": MultiHeadAttention, "linear1 linear2": Dense, "norm1 norm2": Norm}
    groups = (
        (names.split(), [part for part in inner if isinstance(part, layer_type)])
        for names, layer_type in layer_types.items()
    )
    return {name: part for names, parts in groups for name, part in zip(names, parts, strict=True)}


def _iter_leaf_layers(layer: Layer, path: str) -> Iterator[tuple[str, Layer]]:
    """Yield, in order, the path and value of each layer in `layer` that is one PyTorch module or has no weights."""
    inner = {variable for child in layer.children().values() for variable in child.variables().values()}
    is_known = _convert_weights.dispatch(type(layer)) is not _convert_weights.dispatch(object)
    if is_known or not layer.children() or not inner.issuperset(layer.variables().values()):
        yield path, layer
    else:
        for name, child in _get_submodules(layer).items():
            yield from _iter_leaf_layers(child, f"{path}.{name}".lstrip("."))


def _get_path_indices(path: str) -> list[int]:
    return [int(part) for part in path.split(".") if part.isdecimal()]


def _match_modules(leaves: list[tuple[str, Layer]], keys: list[str], aliases: set[str]) -> dict[str, Layer]:
    """Match the modules in `keys` to `leaves` by non-numeric path components, in order of the numeric components."""

    def get_path_names(path: str) -> list[str]:
        return [part for part in path.split(".") if part not in ("layers", "") and not part.isdecimal()]

    weighted_leaves = [(path, layer) for path, layer in leaves if layer.variables()]
    modules = {key.rpartition(".")[0] for key in keys}
    modules -= {re.sub("(in|q)_proj_weight$", "out_proj", key) for key in keys}
    if len(modules) > len(weighted_leaves):  # a layer that is used twice is one leaf, but two modules
        modules &= {key.rpartition(".")[0] for key in keys if key not in aliases}
    ranked = sorted(modules, key=_get_path_indices)
    matched: dict[str, Layer] = {}
    unmatched = []
    for path, layer in weighted_leaves:
        module = next(
            (name for name in ranked if name not in matched and get_path_names(name) == get_path_names(path)), None
        )
        if module is None:
            unmatched.append((path, layer))
        else:
            matched[module] = layer
    matched_variables = {variable for layer in matched.values() for variable in layer.variables().values()}
    for path, layer in unmatched:
        if not matched_variables.issuperset(layer.variables().values()):
            raise ValueError(
                f"No module in {sorted(modules)} matches the layer '{path}'. Pass a dict of names to layers."
            )
    return matched


class _StateDict:
    """The `tensors` of a file, and the `used_keys` that have been read."""

    def __init__(self, path: PathLike, weight_layout: str | None) -> None:
        stored, metadata = file_format.read_tensors(path)
        # `safetensors.torch.save_model` stores a shared tensor once, and maps each alias to the stored key in the
        # metadata.
        stored_keys = {alias: key for alias, key in metadata.items() if key in stored and alias not in stored}
        aliases = {alias: stored[key] for alias, key in stored_keys.items()}
        self.tensors = {key: x for key, x in (stored | aliases).items() if not key.endswith("num_batches_tracked")}
        # The stored key is the first in alphabetical order, such as "10.weight" before "2.weight".
        self.aliases: set[str] = set()
        for key in set(stored_keys.values()):
            group = [key, *(alias for alias in stored_keys if stored_keys[alias] == key)]
            self.aliases |= set(sorted(group, key=_get_path_indices)[1:])
        self.used_keys: set[str] = set()
        self.path = path
        self.weight_layout = weight_layout

    def get_assignments(self, layer: Layer, module: str) -> Iterator[Assignment]:
        """Yield each weight of `layer` with its value from `module`."""
        for weight, value in _convert_weights(layer, partial(self._read_tensor, layer, module)):
            if weight is None:
                if value is not None:
                    raise ValueError(f"'{module}' in {self.path} has a bias, but {layer!r} has none.")
                continue
            shape = get_expected_shape(weight)
            if value is None:
                value = np.zeros(shape or weight.type.shape)
            elif shape not in (None, value.shape):
                raise ValueError(f"{layer!r} needs '{weight}' of shape {shape}, but '{module}' gives {value.shape}.")
            yield Assignment(weight, value, module)

    def _read_tensor(self, layer: Layer, module: str, name: str, is_optional: bool = False) -> NDArray | None:
        """Return the tensor `name` of `module` in the layout of `torch.nn`."""
        key = f"{module}.{name}".lstrip(".")
        if key not in self.tensors:
            if is_optional or "bias" in name:
                return None
            raise ValueError(f"{layer!r} needs '{key}', which {self.path} lacks.")
        self.used_keys.add(key)
        tensor = self.tensors[key].astype(np.float64)
        if isinstance(layer, Dense | Logistic) and name == "weight":
            shape = layer.n_in, layer.n_out
            return tensor.T if is_in_out(key, shape, self.tensors, self.weight_layout, self.path) else tensor
        return tensor


def load_torch(path: PathLike, model: Layer | Mapping[str, Layer], *, weight_layout: str | None = None) -> Any:
    """Set all weights of `model` from a PyTorch module's file. On any mismatch, raise before any assignment.

    Parameters
    ----------
    path : path
        A file from `safetensors.torch.save_model(module, path)` or `save_file(module.state_dict(), path)`.
    model : Layer or dict
        A model with the same attribute names as the module, and with the weighted layers of each `Sequential` in the
        same order. Every tensor must match a weight. A dict from module names to layers or models loads only those
        modules.
    weight_layout : str, optional
        The layout of the linear modules' matrices where their shapes do not determine it: "out_in" for
        `torch.nn.Linear`, or "in_out" for GPT-2's `Conv1D`. Required if the file's tensor names or bias shapes indicate
        `Conv1D`.

    Returns
    -------
    Layer or dict
        `model`.

    Examples
    --------
    >>> from safetensors.numpy import save_file
    >>> save_file({"weight": np.float32([[1, 2]]), "bias": np.float32([0])}, "linear.safetensors")
    >>> nnlib.load_torch("linear.safetensors", nnlib.layers.Dense(2, 1)).W.get_value().tolist()
    [[1.0], [2.0]]
    """
    if weight_layout is not None:
        check_choice("weight_layout", weight_layout, ["out_in", "in_out"])
    state = _StateDict(path, weight_layout)
    targets = model if isinstance(model, Mapping) else {"": model}
    leaves = {name: list(_iter_leaf_layers(target, "")) for name, target in targets.items()}
    check_flattening([(target, [layer for _, layer in leaves[name]]) for name, target in targets.items()])
    assignments: list[Assignment] = []
    matches = []
    for name in targets:
        prefix = f"{name}." if name else ""
        keys = [key.removeprefix(prefix) for key in state.tensors if key.startswith(prefix)]
        if name and not keys:
            raise ValueError(f"{path} has no module '{name}'. Its tensors begin with {list(state.tensors)[:5]}.")
        aliases = {key for key in keys if prefix + key in state.aliases}
        for relative_module, layer in _match_modules(leaves[name], keys, aliases).items():
            module = (prefix + relative_module).rstrip(".")
            assignments += state.get_assignments(layer, module)
            matches.append((module, layer))
        if unused_keys := [prefix + key for key in keys if key not in aliases and prefix + key not in state.used_keys]:
            raise ValueError(f"The model has no weight for {unused_keys[:5]} in {path}.")
    values = resolve_ties(assignments, path)
    for module, layer in matches:
        if isinstance(layer, Dense | Logistic | Embedding):
            key = f"{module}.weight".lstrip(".")
            if key not in state.tensors and not all(variable in values for variable in layer.variables().values()):
                raise ValueError(f"{layer!r} needs '{key}', which {path} lacks.")
    for variable, value in values.items():
        variable.set_value(value)
    return model
