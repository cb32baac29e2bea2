"""Reductions, cumulative sums, softmax and sorting."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
from pytensor import scalar
from pytensor.graph import Apply
from pytensor.tensor import math as tensor_math
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import CumOp, SearchsortedOp
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.special import LogSoftmax, Softmax

from nnlib.export.arithmetic import (
    apply_operator,
    cast_value,
    combine_sizes,
    is_at_most,
    is_less,
    logical_and,
    logical_not,
    logical_or,
    multiply,
    multiply_sizes,
    select_where,
)
from nnlib.export.arrays import (
    accumulate_sum,
    append_zeros,
    broadcast_value,
    find_elements,
    find_fill_value,
    insert_axes,
    invert_order,
    make_filled,
    merge_axes,
    reduce_axes,
    reduce_booleans,
    reshape_value,
    slice_axis,
    split_transpose,
    stack_scalars,
    take_indices,
    to_value,
    transpose_axes,
)
from nnlib.export.checks import add_check
from nnlib.export.conversion import Conversion, convert_node
from nnlib.export.converters.elementwise import apply_scalar_op
from nnlib.export.graph import Scope, UnsupportedError, Value, emit_node

#: onnxruntime accumulates integers in float64, which is exact below this bound.
_MAX_EXACT_INTEGER = 2**53


def _get_axes(axis: int | Sequence[int] | None, x: Value) -> list[int]:
    return list(range(x.ndim)) if axis is None else [index % x.ndim for index in np.ravel(axis).tolist()]


def _compute_nan_mask(x: Value) -> Value:
    return apply_operator("IsNaN", x)


def _check_not_empty(x: Value, axes: Sequence[int], name: str) -> None:
    element_count = to_value(x.builder, multiply_sizes(x.shape[axis] for axis in axes))
    add_check(is_less(0, element_count), f"{name} needs at least one element on the reduced axes.")


def _sum_axes(x: Value, axes: Sequence[int], dtype: str) -> Value:
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if "float" in dtype:
        return reduce_axes("ReduceSum", cast_value(x, dtype), axes)
    integers = cast_value(x, "int64")
    if fill_value := find_fill_value(integers):
        return broadcast_value(multiply(fill_value, multiply_sizes(x.shape[axis] for axis in axes)), shape)
    if np.dtype(x.dtype).itemsize <= 2:
        return reduce_axes("ReduceSum", integers, axes)
    rows = merge_axes(integers, axes)  # unlike `ReduceSum`, `MatMul` is exact for large integers
    rows = reshape_value(rows, [multiply_sizes(shape), rows.shape[-1]])
    ones = make_filled(x.builder, [rows.shape[1], 1], 1, "int64")
    return reshape_value(emit_node("MatMul", [rows, ones], [rows.shape[0], 1]), shape)


def _multiply_axes(x: Value, axes: Sequence[int], dtype: str) -> Value:
    if "float" in dtype:
        return reduce_axes("ReduceProd", cast_value(x, dtype), axes)
    product = reduce_axes("ReduceProd", cast_value(x, "float64"), axes)
    message = "An exported product of integers must be below 2**53."
    add_check(is_less(apply_operator("Abs", product), _MAX_EXACT_INTEGER), message)
    return cast_value(product, "int64")


def _cast_for_ordering(x: Value) -> Value:
    """Return `x` in a dtype for which onnxruntime can compare elements."""
    if x.dtype == "uint64":
        raise UnsupportedError("on uint64")
    return x if x.kind == "f" else cast_value(x, "int64")


def _reduce_extremum(op: CAReduce, x: Value, axes: Sequence[int]) -> Value:
    is_maximum = isinstance(op.scalar_op, scalar.Maximum)
    op_type = "ReduceMax" if is_maximum else "ReduceMin"
    if not getattr(op, "initial", False):
        _check_not_empty(x, axes, op_type.removeprefix("Reduce"))
    if x.kind == "b":
        return reduce_booleans(op_type, x, axes)
    result = reduce_axes(op_type, _cast_for_ordering(x), axes)
    if x.kind == "f":  # onnxruntime skips NaN
        return select_where(reduce_booleans("ReduceMax", _compute_nan_mask(x), axes), np.nan, result)
    limits = np.iinfo(x.dtype)  # the identity elements of an empty reduction
    return apply_operator("Max", result, limits.min) if is_maximum else apply_operator("Min", result, limits.max)


@convert_node.register(CAReduce)
@convert_node.register(tensor_math.All)
@convert_node.register(tensor_math.Any)
@convert_node.register(tensor_math.Prod)
@convert_node.register(tensor_math.MaxAndMinCAReduce)
def _convert_reduction(op: CAReduce, conversion: Conversion, node: Apply, x: Value) -> Value:
    axes = _get_axes(op.axis, x)
    dtype = conversion.get_output_dtype(node)
    if axes and x.kind != "f" and (elements := find_elements(x)):
        elements = [cast_value(element, dtype) for element in elements]
        return reduce(lambda first, second: apply_scalar_op(op.scalar_op, [first, second], dtype), elements)
    source, order = split_transpose(x)
    kept_order = [source_axis for axis, source_axis in enumerate(order) if axis not in axes]
    if kept_order == sorted(kept_order) and len(axes) > 1:  # the reduction makes the `Transpose` unnecessary
        x = source
        axes = sorted(order[axis] for axis in axes)
    if isinstance(op.scalar_op, scalar.Add):
        return _sum_axes(x, axes, dtype)
    if isinstance(op.scalar_op, scalar.Mul):
        return _multiply_axes(x, axes, dtype)
    if isinstance(op.scalar_op, scalar.Maximum | scalar.Minimum):
        return _reduce_extremum(op, x, axes)
    if isinstance(op.scalar_op, scalar.AND | scalar.OR) and dtype == "bool":
        op_type = "ReduceMin" if isinstance(op.scalar_op, scalar.AND) else "ReduceMax"
        return reduce_booleans(op_type, cast_value(x, "bool"), axes)
    raise UnsupportedError(f"with the scalar operation {op.scalar_op}")


@convert_node.register
def _convert_argmax(op: tensor_math.Argmax, conversion: Conversion, node: Apply, x: Value) -> Value:
    axes = _get_axes(op.axis, x)
    _check_not_empty(x, axes, "Argmax")
    if len(axes) != 1:
        x = merge_axes(x, axes)
        axes = [x.ndim - 1]
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    find_index = partial(emit_node, "ArgMax", sizes=shape, dtype="int64", axis=axes[0], keepdims=0)
    indices = find_index([_cast_for_ordering(x)])
    if x.kind != "f":
        return indices
    has_nan = reduce_booleans("ReduceMax", _compute_nan_mask(x), axes)  # NumPy selects the first NaN
    return select_where(has_nan, find_index([cast_value(_compute_nan_mask(x), "uint8")]), indices)


def _accumulate_product(x: Value, axis: int) -> Value:
    """Return the cumulative product of `x` along `axis`. One row is appended, so that the `Scan` is never empty."""
    builder = x.builder
    order = [axis, *(index for index in range(x.ndim) if index != axis)]
    rows = transpose_axes(x, order)
    rows = append_zeros(rows, combine_sizes("Add", rows.shape[0], 1))
    ones = make_filled(builder, rows.shape[1:], 1, x.dtype)
    with builder.enter_scope(Scope(builder.scope)) as body:
        body.outputs = [multiply(*(builder.add_input(x.dtype, ones.shape) for _ in range(2)))] * 2
    output_types = [(x.dtype, ones.shape), (x.dtype, rows.shape)]
    _, products = builder.add_node("Scan", [ones, rows], output_types, {"body": body, "num_scan_inputs": 1})
    return transpose_axes(slice_axis(products, 0, None, -1), invert_order(order))


@convert_node.register
def _convert_cumulative(op: CumOp, conversion: Conversion, node: Apply, x: Value) -> Value:
    accumulate = accumulate_sum if op.mode == "add" else _accumulate_product
    return accumulate(x if x.kind == "f" else cast_value(x, "int64"), op.axis)


@convert_node.register(Softmax)
@convert_node.register(LogSoftmax)
def _convert_softmax(op: Softmax | LogSoftmax, conversion: Conversion, node: Apply, x: Value) -> Value:
    op_type = "Softmax" if isinstance(op, Softmax) else "LogSoftmax"
    x = cast_value(x, conversion.get_output_dtype(node))
    axes = _get_axes(op.axis, x)
    if len(axes) == 1:
        return emit_node(op_type, [x], x.shape, axis=axes[0])
    rows = merge_axes(x, axes)
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    result = reshape_value(emit_node(op_type, [rows], rows.shape), [x.shape[axis] for axis in order])
    return transpose_axes(result, invert_order(order))


def _sort_indices(x: Value, axis: int) -> Value:
    """Return the indices of a stable, ascending sort of `x` along `axis`."""
    inputs = [x, stack_scalars(x.builder, [x.shape[axis]])]
    attributes = {"axis": axis, "largest": 0}
    return x.builder.add_node("TopK", inputs, [(x.dtype, x.shape), ("int64", x.shape)], attributes)[1]


def _gather_elements(x: Value, indices: Value, axis: int) -> Value:
    return emit_node("GatherElements", [x, indices], indices.shape, axis=axis)


@convert_node.register(SortOp)
@convert_node.register(ArgSortOp)
def _convert_sort(op: SortOp | ArgSortOp, conversion: Conversion, node: Apply, x: Value) -> Value:
    axis = op.axis % x.ndim
    if x.kind == "f":  # a second sort moves NaN after infinity
        indices = _sort_indices(select_where(_compute_nan_mask(x), np.inf, x), axis)
        is_nan = _gather_elements(cast_value(_compute_nan_mask(x), "int64"), indices, axis)
        indices = _gather_elements(indices, _sort_indices(is_nan, axis), axis)
    else:
        indices = _sort_indices(_cast_for_ordering(x), axis)
    return _gather_elements(x, indices, axis) if isinstance(op, SortOp) else indices


@convert_node.register
def _convert_searchsorted(op: SearchsortedOp, conversion: Conversion, node: Apply, *inputs: Value) -> Value:
    """Return the number of elements of the sorted array that precede each search value. NaN sorts last."""
    dtype = np.result_type(inputs[0].dtype, inputs[1].dtype, "uint8").name
    array, values = (cast_value(x, dtype) for x in inputs[:2])
    for sorter in inputs[2:]:
        array = take_indices(array, cast_value(sorter, "int64"), 0)
    values = insert_axes(values, [values.ndim])
    is_preceding = (is_at_most if op.side == "right" else is_less)(array, values)
    if array.kind == "f":
        precedes_nan = True if op.side == "right" else logical_not(_compute_nan_mask(array))
        is_preceding = logical_or(is_preceding, logical_and(_compute_nan_mask(values), precedes_nan))
    return _sum_axes(is_preceding, [values.ndim - 1], "int64")
