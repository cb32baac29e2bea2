"""Convolution and pooling. ONNX's operators take channels first, and the transposes between adjacent layers cancel.

onnxruntime implements these operators only for float32. For other dtypes, the operation's inner graph is converted.
"""

import math
from collections.abc import Sequence

import numpy as np
from pytensor.graph import Apply

from nnlib.export.arithmetic import combine_sizes, is_at_most, multiply, select_where
from nnlib.export.arrays import (
    reshape_value,
    slice_axis,
    split_transpose,
    stack_scalars,
    transpose_axes,
)
from nnlib.export.conversion import Conversion, convert_node
from nnlib.export.converters.nan_checks import reject_nan, reject_non_finite
from nnlib.export.graph import Attribute, Size, Value, emit_node
from nnlib.ops.convolution import Convolution, WindowMax, WindowSpec, WindowSum


def _move_channels_first(x: Value) -> Value:
    if x.shape[-1] == 1 and not x.get_operands("Transpose"):  # a reshape preserves the memory order
        return reshape_value(x, [x.shape[0], 1, *x.shape[1:-1]])
    return transpose_axes(x, [0, x.ndim - 1, *range(1, x.ndim - 1)])


def _move_channels_last(x: Value) -> Value:
    return transpose_axes(x, [0, *range(2, x.ndim), 1])


def _count_windows(axis: WindowSpec, length: Size) -> Size:
    """Return `axis.count_windows(length)`, or 0 if that is negative."""
    offset = axis.before + axis.after + 1 - axis.input_dilation - axis.dilated_size + axis.stride
    extent = combine_sizes("Add", combine_sizes("Mul", length, axis.input_dilation), offset)
    return combine_sizes("Div", combine_sizes("Max", extent, 0), axis.stride)


def _emit_window_operator(
    op_type: str, inputs: list[Value], axes: Sequence[WindowSpec], channel_count: Size, **attributes: Attribute
) -> Value:
    x = inputs[0]
    shape = [x.shape[0], channel_count, *map(_count_windows, axes, x.shape[2:])]
    attributes = {
        "kernel_shape": [axis.size for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "pads": [*(axis.before for axis in axes), *(axis.after for axis in axes)],
    } | attributes
    return x.builder.add_node(op_type, inputs, [(x.dtype, shape)], attributes)[0]


def _convolve_transposed(op: Convolution, x: Value, W: Value) -> Value:
    """Convert a convolution with input dilation to `ConvTranspose`, whose `pads` attribute crops the full output."""
    builder = x.builder
    channel_count = W.shape[0]
    kernel = reshape_value(W, [op.groups, -1, *W.shape[1:]])
    kernel = transpose_axes(kernel, [0, 2, 1, *range(3, kernel.ndim)])
    kernel = reshape_value(kernel, [-1, *kernel.shape[2:]])
    for index in range(2, kernel.ndim):
        kernel = slice_axis(kernel, index, None, None, -1)
    crops = [axis.dilated_size - 1 - getattr(axis, side) for side in ("before", "after") for axis in op.axes]
    attributes: dict[str, Attribute] = {"group": op.groups, "strides": [axis.input_dilation for axis in op.axes]}
    if min(crops) >= 0:
        return _emit_window_operator("ConvTranspose", [x, kernel], op.axes, channel_count, pads=crops, **attributes)
    # The `pads` attribute can only crop, whereas a `Pad` node can both zero-pad and crop.
    full_axes = [axis._replace(before=axis.dilated_size - 1, after=axis.dilated_size - 1) for axis in op.axes]
    y = _emit_window_operator(
        "ConvTranspose", [x, kernel], full_axes, channel_count, pads=[0] * len(crops), **attributes
    )
    paddings = [0, 0, *(-crop for crop in crops[: len(op.axes)]), 0, 0, *(-crop for crop in crops[len(op.axes) :])]
    shape = [*y.shape[:2], *map(_count_windows, op.axes, x.shape[2:])]
    return emit_node("Pad", [y, stack_scalars(builder, paddings)], shape)


@convert_node.register
def _convert_convolution(op: Convolution, conversion: Conversion, node: Apply, x: Value, W: Value) -> Value:
    is_transposed = any(axis.input_dilation > 1 or min(axis.before, axis.after) < 0 for axis in op.axes)
    if x.dtype != "float32" or (is_transposed and any(axis.stride > 1 for axis in op.axes)):
        return conversion.convert_inner_graph(node, op, [x, W])[0]
    x = _move_channels_first(x)
    if is_transposed:
        return _move_channels_last(_convolve_transposed(op, x, W))
    return _move_channels_last(_emit_window_operator("Conv", [x, W], op.axes, W.shape[0], group=op.groups))


def _emit_max_pooling(x: Value, axes: Sequence[WindowSpec]) -> Value:
    source, _ = split_transpose(x)
    is_masked = any(operand.is_constant(-math.inf) for operand in source.get_operands("Where"))
    (reject_nan if is_masked else reject_non_finite)(source, "max pooling")
    y = _emit_window_operator("MaxPool", [_move_channels_first(x)], axes, x.shape[-1])
    if is_masked:  # onnxruntime returns the lowest finite number for a window of -inf
        return select_where(is_at_most(y, float(np.finfo("float32").min)), -math.inf, y)
    return y


@convert_node.register(WindowMax)
@convert_node.register(WindowSum)
def _convert_pooling(op: WindowMax | WindowSum, conversion: Conversion, node: Apply, x: Value) -> Value:
    if x.dtype != "float32":
        return conversion.convert_inner_graph(node, op, [x])[0]
    if isinstance(op, WindowMax):
        return _move_channels_last(_emit_max_pooling(x, op.axes))
    mean = _emit_window_operator("AveragePool", [_move_channels_first(x)], op.axes, x.shape[-1], count_include_pad=1)
    return _move_channels_last(multiply(mean, math.prod(axis.size for axis in op.axes)))
