"""The layout of a linear module's matrix: `torch.nn.Linear` stores (out, in), and GPT-2's `Conv1D` stores (in, out)."""

from collections.abc import Mapping

from numpy.typing import NDArray

from nnlib._utils.files import PathLike

_WIDENING_MODULES = ("c_attn", "c_fc")
_GPT2_MODULES = (*_WIDENING_MODULES, "c_proj", "q_attn")


def is_in_out(
    key: str, expected_shape: tuple[int, int], tensors: Mapping[str, NDArray], layout: str | None, path: PathLike
) -> bool:
    """Return whether the matrix `tensors[key]` is stored as `expected_shape`, which is (in, out)."""
    if tensors[key].shape != expected_shape:
        return False
    if layout is not None and expected_shape[0] == expected_shape[1]:
        return layout == "in_out"
    if expected_shape[0] != expected_shape[1]:
        return layout == "in_out" or _has_bias_per_column(key, tensors)
    if evidence := _find_conv1d_layout_key(key, tensors):
        raise ValueError(
            f"'{key}' in {path} is square, so its layout is ambiguous, and '{evidence}' indicates GPT-2's Conv1D. "
            "Pass weight_layout='in_out' for Conv1D, or weight_layout='out_in' for torch.nn.Linear."
        )
    return False


def _get_module_name(key: str) -> str:
    return key.rpartition(".")[0].rpartition(".")[2]


def _has_bias_per_column(key: str, tensors: Mapping[str, NDArray]) -> bool:
    shape = tensors[key].shape
    bias = tensors.get(key.removesuffix("weight") + "bias")
    return bias is not None and len(shape) == 2 and shape[0] != shape[1] and bias.shape == shape[1:]


def _find_conv1d_layout_key(key: str, tensors: Mapping[str, NDArray]) -> str | None:
    """Return the key of a matrix in `tensors` whose bias or name indicates the (in, out) layout, or None."""
    matrix_keys = [name for name, tensor in tensors.items() if name.endswith("weight") and tensor.ndim == 2]
    if evidence := next((name for name in matrix_keys if _has_bias_per_column(name, tensors)), None):
        return evidence
    # nanoGPT has GPT-2's module names with torch.nn.Linear, so its `_WIDENING_MODULES` have more rows than columns.
    shapes = [tensors[name].shape for name in matrix_keys if _get_module_name(name) in _WIDENING_MODULES]
    has_linear_modules = any(row_count > column_count for row_count, column_count in shapes)
    return key if _get_module_name(key) in _GPT2_MODULES and not has_linear_modules else None
