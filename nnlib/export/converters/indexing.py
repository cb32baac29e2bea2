"""Indexed reads and writes with NumPy's semantics. An out-of-range index is a run-time error."""

from collections.abc import Sequence

from pytensor.graph import Apply
from pytensor.tensor import subtensor
from pytensor.tensor.basic import ExtractDiag

from nnlib.export.arithmetic import (
    add,
    cast_value,
    combine_sizes,
    is_equal,
    logical_or,
    multiply_sizes,
    select_where,
    subtract_sizes,
)
from nnlib.export.arrays import (
    broadcast_value,
    clamp_bound,
    concatenate_values,
    insert_axes,
    make_range,
    merge_axes,
    reshape_value,
    slice_axis,
    take_indices,
    to_size,
    to_value,
    transpose_axes,
)
from nnlib.export.checks import add_check, check_sizes
from nnlib.export.conversion import Conversion, convert_node
from nnlib.export.graph import Size, UnsupportedError, Value, emit_node

type Index = slice | Value


def _get_bounds(index: slice) -> list[Size | None]:
    return [None if bound is None else to_size(bound) for bound in (index.start, index.stop, index.step)]


def _replace_masks(x: Value, indices: Sequence[Index]) -> list[Index]:
    """Replace each boolean index by the coordinates of its true elements."""
    result: list[Index] = []
    for index in indices:
        if isinstance(index, slice) or index.kind != "b":
            result.append(index if isinstance(index, slice) else cast_value(index, "int64"))
            continue
        if not index.ndim:
            raise UnsupportedError("with a boolean scalar as an index")
        coordinates = emit_node("NonZero", [index], [index.ndim, None], "int64")
        for axis, size in enumerate(index.shape):
            check_sizes(x.builder, [x.shape[len(result)], size], "A boolean index does not match the indexed array.")
            result.append(take_indices(coordinates, axis, 0))
    return result


def _broadcast_indices(indices: Sequence[Value]) -> list[Value]:
    """Broadcast `indices` to a common shape. As in NumPy, a dynamic size of 1 also broadcasts."""
    builder = indices[0].builder
    shape: list[Size] = []
    for axis in range(-max(index.ndim for index in indices), 0):
        size: Size = 1
        for other in dict.fromkeys(index.shape[axis] for index in indices if index.ndim >= -axis):
            if isinstance(size, Value) and isinstance(other, Value):
                size = combine_sizes("Max", select_where(is_equal(size, 1), other, size), 0)
            elif isinstance(size, Value) or size == 1:
                size = size if other == 1 else other
        shape.append(builder.resolve_size(size))
    return [broadcast_value(index, shape) for index in indices]


def gather_points(x: Value, indices: dict[int, Value]) -> Value:
    """Index the axes that are the keys of `indices`. The axes of the index arrays come first in the result."""
    columns = _broadcast_indices(list(indices.values()))
    points = concatenate_values([insert_axes(column, [column.ndim]) for column in columns], columns[0].ndim)
    x = transpose_axes(x, [*indices, *(axis for axis in range(x.ndim) if axis not in indices)])
    return emit_node("GatherND", [x, points], [*points.shape[:-1], *x.shape[len(indices) :]])


def read_indices(x: Value, indices: Sequence[Index]) -> Value:
    """Return `x[indices]`."""
    arrays: dict[int, Value] = {}
    for axis, index in enumerate(_replace_masks(x, indices)):
        if isinstance(index, slice):
            start, stop, step = _get_bounds(index)
            x = slice_axis(x, axis, start, stop, step)
        else:
            arrays[axis] = index
    if len(arrays) == 1 or not any(index.ndim for index in arrays.values()):
        for axis, index in reversed(arrays.items()):
            x = take_indices(x, index if index.ndim else to_size(index), axis)
        return x
    result = gather_points(x, arrays)
    first_axis = min(arrays)
    if max(arrays) - first_axis >= len(arrays):  # a slice separates the index arrays
        return result
    index_ndim = result.ndim - x.ndim + len(arrays)
    sliced_axes = range(index_ndim, result.ndim)
    return transpose_axes(result, [*sliced_axes[:first_axis], *range(index_ndim), *sliced_axes[first_axis:]])


def _broadcast_update(y: Value, shape: Sequence[Size]) -> Value:
    for size, target in zip(y.shape[::-1], shape[::-1], strict=False):
        if size not in (1, target):
            size = to_value(y.builder, size)
            add_check(logical_or(is_equal(size, target), is_equal(size, 1)), "An update does not match its selection.")
    return broadcast_value(y, shape)


def _find_sliced_axis(indices: Sequence[Index]) -> int | None:
    """Return the axis of the only index that is not `:`, if that index is a slice without a step."""
    axes = [axis for axis, index in enumerate(indices) if index != slice(None)]
    if len(axes) != 1 or not isinstance(index := indices[axes[0]], slice) or index.step is not None:
        return None
    return axes[0]


def _replace_slice(x: Value, axis: int, start: Size | None, part: Value) -> Value:
    length = x.shape[axis]
    start = clamp_bound(start or 0, length)
    stop = combine_sizes("Add", start, part.shape[axis])
    return concatenate_values([slice_axis(x, axis, None, start), part, slice_axis(x, axis, stop, None)], axis, length)


@convert_node.register(subtensor.Subtensor)
@convert_node.register(subtensor.AdvancedSubtensor)
def _convert_read(op: subtensor.BaseSubtensor, conversion: Conversion, node: Apply, x: Value, *inputs: Value) -> Value:
    return read_indices(x, subtensor.unflatten_index_variables(inputs, op.idx_list))


@convert_node.register(subtensor.IncSubtensor)
@convert_node.register(subtensor.AdvancedIncSubtensor)
def _convert_write(
    op: subtensor.BaseSubtensor, conversion: Conversion, node: Apply, x: Value, y: Value, *inputs: Value
) -> Value:
    indices = subtensor.unflatten_index_variables(inputs, op.idx_list)
    selection = read_indices(x, indices)
    is_accumulated = not op.set_instead_of_inc and not getattr(op, "ignore_duplicates", True)
    dtype = "int32" if x.kind == "b" else x.dtype  # ONNX's `Add` does not support bool
    updates = _broadcast_update(cast_value(cast_value(y, x.dtype), dtype), selection.shape)
    if not op.set_instead_of_inc and not is_accumulated:
        updates = add(cast_value(selection, dtype), updates)
    x = cast_value(x, dtype)
    if not is_accumulated and (axis := _find_sliced_axis(indices)) is not None:
        return _replace_slice(x, axis, _get_bounds(indices[axis])[0], updates)
    flat_indices = read_indices(reshape_value(make_range(x.builder, multiply_sizes(x.shape)), x.shape), indices)
    operands = [merge_axes(operand, range(operand.ndim)) for operand in (x, flat_indices, updates)]
    result = emit_node("ScatterElements", operands, operands[0].shape, reduction="add" if is_accumulated else "none")
    return reshape_value(result, x.shape)


@convert_node.register
def _convert_diagonal(op: ExtractDiag, conversion: Conversion, node: Apply, x: Value) -> Value:
    offsets = {op.axis1: max(-op.offset, 0), op.axis2: max(op.offset, 0)}
    row_count, column_count = (subtract_sizes(x.shape[axis], offset) for axis, offset in offsets.items())
    indices = make_range(x.builder, combine_sizes("Min", row_count, column_count))
    diagonal = gather_points(x, {axis: add(indices, offset) for axis, offset in offsets.items()})
    return transpose_axes(diagonal, [*range(1, diagonal.ndim), 0])
