"""Operations that read shapes, create tensors, or reshape, concatenate and split tensors."""

from pytensor.graph import Apply
from pytensor.tensor import basic
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import Repeat
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.type_other import NoneTypeT

from nnlib.export.arithmetic import (
    add,
    apply_operator,
    cast_value,
    combine_sizes,
    divide,
    is_at_most,
    is_equal,
    multiply,
    subtract,
)
from nnlib.export.arrays import (
    accumulate_sum,
    broadcast_value,
    concatenate_values,
    find_elements,
    insert_axes,
    make_filled,
    make_range,
    reduce_axes,
    remove_axes,
    reshape_value,
    slice_axis,
    split_elements,
    stack_scalars,
    take_indices,
    to_size,
    to_value,
    transpose_axes,
)
from nnlib.export.checks import add_check, check_sizes
from nnlib.export.conversion import Conversion, convert_node
from nnlib.export.graph import Size, Value, emit_node


def _validate_size(x: Value) -> Size:
    size = to_value(x.builder, to_size(x))
    add_check(is_at_most(0, size), "A shape has a negative size.")
    return combine_sizes("Max", size, 0)


@convert_node.register
def _convert_shape(op: Shape, conversion: Conversion, node: Apply, x: Value) -> Value:
    return stack_scalars(x.builder, x.shape)


@convert_node.register
def _convert_size(op: Shape_i, conversion: Conversion, node: Apply, x: Value) -> Value:
    return to_value(x.builder, x.shape[op.i])


@convert_node.register
def _convert_specify_shape(op: SpecifyShape, conversion: Conversion, node: Apply, x: Value, *sizes: Value) -> Value:
    axes = [axis for axis, size in enumerate(node.inputs[1:]) if not isinstance(size.type, NoneTypeT)]
    for axis, size in zip(axes, sizes, strict=True):
        check_sizes(x.builder, [x.shape[axis], to_size(size)], f"Axis {axis} does not have the size of specify_shape.")
    return x


@convert_node.register
def _convert_reshape(op: Reshape, conversion: Conversion, node: Apply, x: Value, shape: Value) -> Value:
    return reshape_value(x, [to_size(size) for size in split_elements(shape, op.ndim)])


@convert_node.register
def _convert_dimshuffle(op: DimShuffle, conversion: Conversion, node: Apply, x: Value) -> Value:
    check_sizes(x.builder, [1, *(x.shape[axis] for axis in op.drop)], "An axis that is squeezed must have size 1.")
    kept_axes = sorted(op.shuffle)
    x = transpose_axes(remove_axes(x, op.drop), [kept_axes.index(axis) for axis in op.shuffle])
    return insert_axes(x, op.augment)


@convert_node.register
def _convert_make_vector(op: basic.MakeVector, conversion: Conversion, node: Apply, *elements: Value) -> Value:
    return stack_scalars(conversion.builder, elements, conversion.get_output_dtype(node))


@convert_node.register
def _convert_join(op: basic.Join, conversion: Conversion, node: Apply, *inputs: Value) -> Value:
    dtype = conversion.get_output_dtype(node)
    vectors = [find_elements(x) for x in inputs]
    if None not in vectors:
        return stack_scalars(conversion.builder, [element for vector in vectors for element in vector or ()], dtype)
    for axis in range(inputs[0].ndim):
        if axis != op.axis:
            message = f"The concatenated arrays have different sizes on axis {axis}."
            check_sizes(conversion.builder, [x.shape[axis] for x in inputs], message)
    return concatenate_values([cast_value(x, dtype) for x in inputs], op.axis)


@convert_node.register
def _convert_split(op: basic.Split, conversion: Conversion, node: Apply, x: Value, sizes: Value) -> list[Value]:
    parts = []
    start: Size = 0
    for size in split_elements(sizes, op.len_splits):
        stop = combine_sizes("Add", start, _validate_size(size))
        parts.append(slice_axis(x, op.axis, start, stop))
        start = stop
    check_sizes(x.builder, [x.shape[op.axis], start], f"The sizes of a split must sum to the size of axis {op.axis}.")
    return parts


@convert_node.register
def _convert_alloc(op: basic.Alloc, conversion: Conversion, node: Apply, x: Value, *sizes: Value) -> Value:
    shape = list(map(_validate_size, sizes))
    for axis in range(-x.ndim, 0):
        if not node.inputs[0].broadcastable[axis]:
            check_sizes(x.builder, [x.shape[axis], shape[axis]], "An axis broadcasts only if its static size is 1.")
    return broadcast_value(x, list(map(x.builder.resolve_size, shape)))


@convert_node.register
def _convert_alloc_empty(op: basic.AllocEmpty, conversion: Conversion, node: Apply, *sizes: Value) -> Value:
    return make_filled(conversion.builder, list(map(_validate_size, sizes)), 0, conversion.get_output_dtype(node))


@convert_node.register
def _convert_arange(op: basic.ARange, conversion: Conversion, node: Apply, *bounds: Value) -> Value:
    dtype = conversion.get_output_dtype(node)
    start, stop, step = bounds
    if start.is_constant(0) and step.is_constant(1) and stop.kind != "f":
        return make_range(conversion.builder, combine_sizes("Max", to_size(stop), 0))
    add_check(cast_value(step, "bool"), "The step of arange must not be 0.")
    start, stop, step = (cast_value(x, "float64" if any(x.kind == "f" for x in bounds) else "int64") for x in bounds)
    quotient = divide(cast_value(subtract(stop, start), "float64"), cast_value(step, "float64"))
    indices = make_range(conversion.builder, combine_sizes("Max", to_size(apply_operator("Ceil", quotient)), 0))
    if "int" in dtype:  # NumPy's step is the difference between the first two elements, cast to `dtype`
        step = subtract(cast_value(add(start, step), dtype), cast_value(start, dtype))
    return add(multiply(cast_value(indices, dtype), cast_value(step, dtype)), cast_value(start, dtype))


@convert_node.register
def _convert_eye(op: basic.Eye, conversion: Conversion, node: Apply, *inputs: Value) -> Value:
    rows, columns = (make_range(conversion.builder, _validate_size(size)) for size in inputs[:2])
    return is_equal(insert_axes(add(rows, cast_value(inputs[2], "int64")), [1]), columns)


@convert_node.register
def _convert_repeat(op: Repeat, conversion: Conversion, node: Apply, x: Value, repeats: Value) -> Value:
    """Convert `Repeat` to a gather. The source index of output i is the number of runs that end at or before i."""
    repeats = cast_value(repeats, "int64")
    check_sizes(x.builder, [x.shape[op.axis], repeats.shape[0]], "repeats needs one count for each element.")
    add_check(is_at_most(0, repeats), "repeats must not be negative.")
    length = combine_sizes("Max", reduce_axes("ReduceSum", repeats, [0]), 0)
    zeros = make_filled(x.builder, [combine_sizes("Add", length, 1)], 0, "int64")
    operands = [zeros, accumulate_sum(repeats, 0), make_filled(x.builder, repeats.shape, 1, "int64")]
    end_counts = emit_node("ScatterElements", operands, zeros.shape, reduction="add")
    return take_indices(x, slice_axis(accumulate_sum(end_counts, 0), 0, None, -1), op.axis)
