"""Matrix products."""

from pytensor.graph import Apply
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from nnlib.export.arithmetic import broadcast_shapes, cast_value
from nnlib.export.arrays import remove_axes
from nnlib.export.checks import check_sizes
from nnlib.export.conversion import Conversion, convert_node
from nnlib.export.converters.elementwise import check_broadcasting
from nnlib.export.graph import UnsupportedError, Value, emit_node


@convert_node.register(Dot)
@convert_node.register(BatchedDot)
def _convert_product(op: Dot | BatchedDot, conversion: Conversion, node: Apply, x: Value, y: Value) -> Value:
    check_broadcasting(node, [x, y], x.ndim - 2)
    message = "The columns of the first matrix of a product do not match the rows of the second."
    check_sizes(x.builder, [x.shape[-1], y.shape[-2]], message)
    shape = [*broadcast_shapes([x.shape[:-2], y.shape[:-2]]), x.shape[-2], y.shape[-1]]
    if all(size == 1 for size in y.shape[:-2]):  # onnxruntime prepacks only two-dimensional weights
        y = remove_axes(y, range(y.ndim - 2))
    dtype = conversion.get_output_dtype(node)
    return emit_node("MatMul", [cast_value(each, dtype if "float" in dtype else "int64") for each in (x, y)], shape)


@convert_node.register
def _convert_blockwise(op: Blockwise, conversion: Conversion, node: Apply, *inputs: Value) -> Value:
    if not isinstance(op.core_op, Dot):
        raise UnsupportedError("with batch axes")
    return _convert_product(op.core_op, conversion, node, *inputs)
