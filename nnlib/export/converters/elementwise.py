"""`Elemwise` and scalar operations: broadcasting, dtypes, and the propagation of transposes."""

from collections.abc import Sequence

import numpy as np
from pytensor import scalar
from pytensor.graph import Apply
from pytensor.tensor.elemwise import Elemwise

from nnlib.export.arithmetic import broadcast_shapes, cast_value
from nnlib.export.arrays import (
    broadcast_value,
    find_elements,
    find_fill_value,
    insert_axes,
    invert_order,
    split_transpose,
    stack_scalars,
    to_size,
    to_value,
    transpose_axes,
)
from nnlib.export.checks import check_sizes
from nnlib.export.conversion import Conversion, convert_node
from nnlib.export.converters.fusion import add_terms, fuse_pattern
from nnlib.export.converters.scalars import SCALAR_FUNCTIONS
from nnlib.export.graph import Size, UnsupportedError, Value
from nnlib.runtime.lowerings.tables import find_table_key

_ACCEPTS_BOOLEANS = (scalar.AND, scalar.OR, scalar.XOR, scalar.Invert, scalar.Switch, scalar.Second, scalar.Cast)


def check_broadcasting(node: Apply, inputs: Sequence[Value], axis_count: int) -> list[Size]:
    """Return the first `axis_count` sizes of the result. Unlike ONNX, PyTensor broadcasts only a static size of 1."""
    builder = inputs[0].builder
    shape: list[Size] = []
    for axis in range(axis_count):
        pairs = zip(inputs, node.inputs, strict=True)
        sizes = [x.shape[axis] for x, variable in pairs if not variable.broadcastable[axis]]
        check_sizes(builder, sizes, f"The operands of {node.op} have different sizes on axis {axis}.")
        shape.append(builder.resolve_size(sizes[0]) if sizes else 1)
    return shape


def _find_comparison_dtype(operands: Sequence[Value]) -> str:
    """Return the dtype of the non-constant `operands` if the constants cast losslessly, else `np.result_type`."""
    dtypes = {x.dtype for x in operands if x.data is None}
    if len(dtypes) == 1:
        (dtype,) = dtypes
        if all(x.data is None or np.array_equal(np.array(cast_value(x, dtype).data), x.data) for x in operands):
            return dtype
    return np.result_type(*(x.dtype for x in operands)).name


def apply_scalar_op(op: scalar.ScalarOp, operands: Sequence[Value], output_dtype: str) -> Value:
    """Apply `op` to `operands`, which may have different dtypes."""
    if (key := find_table_key(op, SCALAR_FUNCTIONS)) is None:
        raise UnsupportedError
    dtype = output_dtype
    if isinstance(op, scalar.LogicalComparison | scalar.FixedLogicalComparison):
        dtype = _find_comparison_dtype(operands)
    if dtype == "bool" and key not in _ACCEPTS_BOOLEANS:
        dtype = "int32"
    dtypes = ["bool" if key is scalar.Switch else dtype, *[dtype] * (len(operands) - 1)]
    operands = list(map(cast_value, operands, dtypes))
    if dtype == "int64":  # replace each size by its representative in `size_aliases`
        operands = [x if x.ndim or x.dtype != dtype else to_value(x.builder, to_size(x)) for x in operands]
    function = add_terms if key is scalar.Add else SCALAR_FUNCTIONS[key]
    return cast_value(function(*operands), output_dtype)


def _apply_in_source_layout(op: scalar.ScalarOp, operands: Sequence[Value], dtype: str) -> Value:
    """Apply `op` before the `Transpose` common to `operands`, which can then cancel with a later `Transpose`."""
    orders = {tuple(split_transpose(x)[1]) for x in operands if x.ndim and not x.is_static}
    if len(orders) != 1:
        return apply_scalar_op(op, operands, dtype)
    (order,) = orders
    if any(x.ndim not in (0, len(order)) for x in operands):
        return apply_scalar_op(op, operands, dtype)
    result = apply_scalar_op(op, [transpose_axes(x, invert_order(order)) if x.ndim else x for x in operands], dtype)
    return transpose_axes(result, order) if result.ndim else result


def _apply_to_elements(op: scalar.ScalarOp, operands: Sequence[Value], length: int, dtype: str) -> Value | None:
    """Apply `op` to each element of `operands`, such as shape vectors. Return None if the elements are not tracked."""
    columns = [find_elements(x) if x.ndim else [x] * length for x in operands]
    if not any(x.elements for x in operands) or None in columns:
        return None
    rows = zip(*(column or () for column in columns), strict=True)
    return stack_scalars(operands[0].builder, [apply_scalar_op(op, row, dtype) for row in rows], dtype)


def _remove_broadcast(x: Value) -> Value:
    source = (x.get_operands("Expand") or [x])[0]
    return find_fill_value(x) or insert_axes(source, range(x.ndim - source.ndim))


@convert_node.register
def _convert_elemwise(op: Elemwise, conversion: Conversion, node: Apply, *inputs: Value) -> Value | list[Value]:
    shape = check_broadcasting(node, inputs, node.outputs[0].ndim)
    if isinstance(op.scalar_op, scalar.Composite):
        return [broadcast_value(x, shape) for x in conversion.convert_inner_graph(node, op.scalar_op, inputs)]
    dtype = conversion.get_output_dtype(node)
    operands = list(map(_remove_broadcast, inputs))
    result = fuse_pattern(conversion, node)
    if result is None and len(shape) == 1 and isinstance(shape[0], int):
        result = _apply_to_elements(op.scalar_op, operands, shape[0], dtype)
    return broadcast_value(result or _apply_in_source_layout(op.scalar_op, operands, dtype), shape)


@convert_node.register
def _convert_scalar_op(op: scalar.ScalarOp, conversion: Conversion, node: Apply, *inputs: Value) -> Value:
    result = apply_scalar_op(op, inputs, conversion.get_output_dtype(node))
    return broadcast_value(result, broadcast_shapes([x.shape for x in inputs]))


# Most scalar operations define `impl`, so `find_table_key` finds them only if their exact class is registered.
for _op_type in SCALAR_FUNCTIONS:
    convert_node.register(_op_type, _convert_scalar_op)
