"""Creation, reshaping and slicing of ONNX tensors. Each function eliminates pairs of inverse operators."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from nnlib.export.arithmetic import (
    add,
    cast_value,
    combine_sizes,
    divide_sizes,
    is_less,
    logical_and,
    multiply_sizes,
    select_where,
    subtract_sizes,
)
from nnlib.export.graph import GraphBuilder, Size, Value, emit_node

_INT64_MAX = 2**63 - 1
#: The elements of a constant vector are tracked up to this length, which covers the shapes of tensors.
_MAX_ELEMENT_COUNT = 16


def to_value(builder: GraphBuilder, size: Size) -> Value:
    return builder.add_constant(size, "int64") if isinstance(size, int) else size


def to_size(x: Value) -> Size:
    return x.builder.resolve_size(cast_value(x, "int64"))


def is_nonnegative(size: Size) -> bool:
    """Return whether `size` is known not to be negative."""
    lower_bound = size if isinstance(size, int) else size.lower_bound
    return lower_bound is not None and lower_bound >= 0


def find_elements(x: Value) -> Sequence[Value] | None:
    """Return the elements of the vector `x` if they are available without a `Gather`, and otherwise None."""
    if x.data is not None and x.ndim == 1 and len(x.data) <= _MAX_ELEMENT_COUNT:
        return [x.builder.add_constant(element) for element in x.data]
    return x.elements


def split_elements(x: Value, count: int) -> Sequence[Value]:
    """Return the elements of the vector `x`, which has length `count`."""
    return [take_indices(x, index, 0) for index in range(count)]


def stack_scalars(builder: GraphBuilder, scalars: Sequence[Size], dtype: str = "int64") -> Value:
    """Stack `scalars` into a vector of `dtype`."""
    elements = [cast_value(to_value(builder, scalar), dtype) for scalar in scalars]
    if all(element.data is not None for element in elements):
        return builder.add_constant(np.array([element.data for element in elements], dtype))
    vector = concatenate_values([insert_axes(element, [0]) for element in elements], 0)
    vector.elements = elements
    return vector


def find_fill_value(x: Value) -> Value | None:
    """Return the scalar that all elements of `x` are known to equal, or None."""
    source = (x.get_operands("Expand") or [x])[0]
    return remove_axes(source, range(source.ndim)) if all(size == 1 for size in source.shape) else None


def broadcast_value(x: Value, shape: Sequence[Size]) -> Value:
    if x.shape == tuple(shape):
        return x
    source = (x.get_operands("Expand") or [x])[0]
    return emit_node("Expand", [source, stack_scalars(x.builder, shape)], shape)


def make_filled(builder: GraphBuilder, shape: Sequence[Size], number: float, dtype: str) -> Value:
    return broadcast_value(builder.add_constant(number, dtype), shape)


def make_range(builder: GraphBuilder, count: Size) -> Value:
    """Return 0, 1, ..., `count` - 1, for a non-negative `count`."""
    return emit_node("Range", [to_value(builder, bound) for bound in (0, count, 1)], [count])


def insert_axes(x: Value, axes: Sequence[int]) -> Value:
    """Insert axes of size 1, which have the indices `axes` in the result."""
    if not axes:
        return x
    sizes = iter(x.shape)
    shape = [1 if axis in axes else next(sizes) for axis in range(x.ndim + len(axes))]
    if x.data is not None:
        return x.builder.add_constant(np.expand_dims(x.data, tuple(axes)))
    if x.get_operands("Expand") and (fill_value := find_fill_value(x)):
        return broadcast_value(fill_value, shape)
    return _emit_axis_operator("Unsqueeze", "Squeeze", x, axes, shape)


def remove_axes(x: Value, axes: Sequence[int]) -> Value:
    """Remove the `axes`, which have size 1."""
    if not axes:
        return x
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if x.data is not None:
        return x.builder.add_constant(x.data.squeeze(tuple(axes)))
    if x.get_operands("Expand") and (fill_value := find_fill_value(x)):
        return broadcast_value(fill_value, shape)
    return _emit_axis_operator("Squeeze", "Unsqueeze", x, axes, shape)


def _emit_axis_operator(op_type: str, inverse_type: str, x: Value, axes: Sequence[int], shape: Sequence[Size]) -> Value:
    axis_vector = stack_scalars(x.builder, axes)
    if (operands := x.get_operands(inverse_type)) and operands[1] is axis_vector:
        return operands[0]
    return emit_node(op_type, [x, axis_vector], shape)


def split_transpose(x: Value) -> tuple[Value, list[int]]:
    """Return `(source, order)` such that `x` equals `source.transpose(order)`."""
    operands = x.get_operands("Transpose")
    return (operands[0], x.get_attribute("perm")) if operands else (x, list(range(x.ndim)))


def _split_lookup(x: Value) -> list[Value]:
    """Return the embedding matrix and the ids if `x` is an embedding lookup, and otherwise an empty list.

    Transposing or reshaping the ids is cheaper than transposing or reshaping `x`.
    """
    operands = x.get_operands("Gather")
    is_lookup = operands and operands[0].weight is not None and operands[0].ndim == 2
    return operands if is_lookup and x.get_attribute("axis") == [0] else []


def transpose_axes(x: Value, order: Sequence[int]) -> Value:
    source, source_order = split_transpose(x)
    order = [source_order[axis] for axis in order]
    if order == sorted(order):
        return source
    shape = [source.shape[axis] for axis in order]
    if fill_value := find_fill_value(source):
        return broadcast_value(fill_value, shape)
    if (lookup := _split_lookup(source)) and order[-1] == source.ndim - 1:
        return take_indices(lookup[0], transpose_axes(lookup[1], order[:-1]), 0)
    return emit_node("Transpose", [source], shape, perm=order)


def invert_order(order: Sequence[int]) -> list[int]:
    return np.argsort(order).tolist()


def reshape_value(x: Value, shape: Sequence[Size]) -> Value:
    """Reshape `x`. A size that is negative at run time is inferred, as in NumPy."""
    builder = x.builder
    known_sizes = [size for size in shape if is_nonnegative(size)]
    quotient = divide_sizes(x.shape, known_sizes)
    sizes = [size if is_nonnegative(size) else quotient if size == -1 else None for size in shape]
    target = [size if is_nonnegative(size) else combine_sizes("Max", size, -1) for size in shape]
    if None not in sizes and (quotient == 1 or -1 in target):  # the number of elements is known to match
        if (operands := x.get_operands("Reshape")) and divide_sizes(operands[0].shape, x.shape) == 1:
            x = operands[0]
        if tuple(sizes) == x.shape:
            return x
        resolved_shape = [size for size in sizes if size is not None]
        if x.get_operands("Expand") and (fill_value := find_fill_value(x)):
            return broadcast_value(fill_value, resolved_shape)
        if (lookup := _split_lookup(x)) and resolved_shape[-1:] == [x.shape[-1]]:
            return take_indices(lookup[0], reshape_value(lookup[1], resolved_shape[:-1]), 0)
        if sum(isinstance(size, Value) for size in sizes) <= 1 and 0 not in sizes:
            target = [size if isinstance(size, int) else -1 for size in sizes]
    return emit_node("Reshape", [x, stack_scalars(builder, target)], sizes, allowzero=1)


def merge_axes(x: Value, axes: Sequence[int]) -> Value:
    """Flatten `axes` of `x` into a single trailing axis."""
    kept_axes = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in kept_axes), multiply_sizes(x.shape[axis] for axis in axes)]
    return reshape_value(transpose_axes(x, [*kept_axes, *axes]), shape)


def replace_size(x: Value, axis: int, sizes: Sequence[Size | None]) -> list[Size | None]:
    """Return the shape of `x`, with `sizes` instead of the size of `axis`."""
    return [*x.shape[:axis], *sizes, *x.shape[axis + 1 :]]


def concatenate_values(parts: Sequence[Value], axis: int, length: Size | None = None) -> Value:
    """Concatenate `parts`. `length` is a simpler expression for the sum of their sizes."""
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if length is None:
        length = reduce(partial(combine_sizes, "Add"), (part.shape[axis] for part in parts))
    return emit_node("Concat", parts, replace_size(parts[0], axis, [length]), axis=axis)


def append_zeros(x: Value, length: Size) -> Value:
    """Extend the first axis of `x` to `length`, which must be at least `x.shape[0]`."""
    padding = make_filled(x.builder, [subtract_sizes(length, x.shape[0]), *x.shape[1:]], 0, x.dtype)
    return concatenate_values([x, padding], 0, length)


def take_indices(x: Value, indices: Size, axis: int) -> Value:
    """Return `np.take(x, indices, axis)`. An out-of-range index is a run-time error."""
    if isinstance(indices, int):
        if (elements := find_elements(x)) and -len(elements) <= indices < len(elements):
            return elements[indices]
        if x.last_row and (indices, axis) == (-1, 0):
            return x.last_row
        length = x.shape[axis]
        if isinstance(length, int) and -length <= indices < length:
            return remove_axes(slice_axis(x, axis, indices % length, indices % length + 1), [axis])
    indices = to_value(x.builder, indices)
    return emit_node("Gather", [x, indices], replace_size(x, axis, indices.shape), axis=axis)


def clamp_bound(bound: Size, length: Size) -> Size:
    """Normalize `bound`, the start or stop of a slice with a positive step, to an index in [0, `length`]."""
    if bound is length:
        return length
    if is_nonnegative(bound):
        return combine_sizes("Min", bound, length)
    if isinstance(bound, Value):
        bound = select_where(is_less(bound, 0), add(bound, length), bound)
        return combine_sizes("Min", combine_sizes("Max", bound, 0), length)
    return subtract_sizes(length, -bound)


def slice_axis(x: Value, axis: int, start: Size | None, stop: Size | None, step: Size | None = None) -> Value:
    """Slice `axis` of `x`, with Python's semantics for `start`, `stop` and `step`."""
    source, order = split_transpose(x)
    if source is not x:
        return transpose_axes(slice_axis(source, order[axis], start, stop, step), order)
    if (elements := find_elements(x)) and (static_slice := _find_static_slice(start, stop, step)):
        return stack_scalars(x.builder, elements[static_slice], x.dtype)
    if step in (None, 1):
        return _slice_contiguous(x, axis, start or 0, x.shape[axis] if stop is None else stop)
    if step == -1 and start is None and (stop is None or is_nonnegative(stop)):
        x = _slice_contiguous(x, axis, 0 if stop is None else combine_sizes("Add", stop, 1), x.shape[axis])
        return _emit_slice(x, axis, [-1, -_INT64_MAX, -1], x.shape[axis])
    assert step is not None
    return _slice_strided(x, axis, start, stop, to_value(x.builder, step))


def _find_static_slice(*bounds: Size | None) -> slice | None:
    numbers = [bound for bound in bounds if not isinstance(bound, Value)]
    return slice(*numbers) if len(numbers) == len(bounds) else None


def _emit_slice(x: Value, axis: int, bounds: Sequence[Size], length: Size | None) -> Value:
    starts, stops, steps, axes = (stack_scalars(x.builder, [size]) for size in (*bounds, axis))
    return emit_node("Slice", [x, starts, stops, axes, steps], replace_size(x, axis, [length]))


def _slice_contiguous(x: Value, axis: int, start: Size, stop: Size) -> Value:
    length = x.shape[axis]
    first_index = clamp_bound(start, length)
    end_index = clamp_bound(stop, length)
    if (first_index, end_index) == (0, length):
        return x
    if (parts := x.get_operands("Concat")) and x.get_attribute("axis") == [axis]:
        if (first_index, end_index) == (0, parts[0].shape[axis]):
            return parts[0]
        if (first_index, end_index) == (parts[0].shape[axis], length):
            return concatenate_values(parts[1:], axis)
    count = subtract_sizes(end_index, first_index)
    if fill_value := find_fill_value(x):
        return broadcast_value(fill_value, [*x.shape[:axis], count, *x.shape[axis + 1 :]])
    return _emit_slice(x, axis, [start, _INT64_MAX if stop is length else stop, 1], count)


def _slice_strided(x: Value, axis: int, start: Size | None, stop: Size | None, step: Value) -> Value:
    builder = x.builder
    is_reversed = is_less(step, 0)
    length = to_value(builder, x.shape[axis])
    first = select_where(is_reversed, to_value(builder, -1), 0) if start is None else to_value(builder, start)
    end = select_where(is_reversed, to_value(builder, -_INT64_MAX), _INT64_MAX) if stop is None else stop
    if start is not None and not is_nonnegative(start):
        # If `step < 0` and `start < -length`, ONNX clamps `start` to 0, whereas Python returns an empty slice.
        end = select_where(logical_and(is_reversed, is_less(add(first, length), 0)), length, end)
    count = None
    if isinstance(size := x.shape[axis], int) and (static_slice := _find_static_slice(start, stop, to_size(step))):
        count = len(range(size)[static_slice])
    return _emit_slice(x, axis, [first, end, step], count)


def reduce_axes(op_type: str, x: Value, axes: Sequence[int]) -> Value:
    """Reduce `axes` of `x` with the ONNX operator `op_type`, such as `ReduceSum`."""
    if not axes:
        return x
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return emit_node(op_type, [x, stack_scalars(x.builder, axes)], shape, keepdims=0)


def reduce_booleans(op_type: str, x: Value, axes: Sequence[int]) -> Value:
    """Return `x.all(axes)` if `op_type` is "ReduceMin", and `x.any(axes)` if it is "ReduceMax".

    The reduction runs in uint8, because onnxruntime rejects an empty tensor of dtype bool.
    """
    return cast_value(reduce_axes(op_type, cast_value(x, "uint8"), axes), "bool")


def accumulate_sum(x: Value, axis: int) -> Value:
    return emit_node("CumSum", [x, to_value(x.builder, axis)], x.shape)
