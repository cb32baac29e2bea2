"""Promotion of cumulative sums and products of booleans and integers to 64 bits, as in NumPy.

PyTensor declares the result of `CumOp` in the input dtype, although `CumOp.perform` returns a 64-bit dtype.
"""

import pytensor.tensor as T
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join, ScalarFromTensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat, SearchsortedOp
from pytensor.tensor.math import Argmax, Dot, Max, Min
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor, Subtensor
from pytensor.tensor.type import discrete_dtypes

OVERFLOW_MESSAGE = "The result of cumsum or cumprod does not fit {}. Cast its input with .astype('int64')."

#: Operations that infer their output dtype from their inputs, or whose output is independent of the input dtype.
_POLYMORPHIC_OPS = (
    AdvancedSubtensor,
    Alloc,
    Argmax,
    ArgSortOp,
    CAReduce,
    CumOp,
    DimShuffle,
    Dot,
    Elemwise,
    Join,
    Repeat,
    Reshape,
    ScalarFromTensor,
    SearchsortedOp,
    Shape,
    Shape_i,
    SortOp,
    SpecifyShape,
    Subtensor,
    ViewOp,
)


def _is_narrow_accumulation(node: Apply) -> bool:
    return isinstance(node.op, CumOp) and node.inputs[0].dtype in discrete_dtypes and "64" not in node.inputs[0].dtype


def _restore_dtype(value: Variable, original: Variable) -> Variable:
    """Return `value` cast to the dtype of `original`, with an assertion against integer overflow."""
    dtype = getattr(original.type, "dtype", None)
    if dtype is None or value.dtype == dtype:
        return value
    if dtype not in discrete_dtypes:
        return value.astype(dtype)
    check = CheckAndRaise(OverflowError, OVERFLOW_MESSAGE.format(dtype))
    return check(value.astype(dtype), T.eq(value.astype(dtype), value).all())


def _rebuild_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
    op = node.op
    if _is_narrow_accumulation(node):
        return [op(inputs[0].astype("uint64" if node.inputs[0].dtype.startswith("uint") else "int64"))]
    if isinstance(op, Max | Min):
        op = type(op)(op.axis, op.initial)  # `op` is specialized to the dtype of its input
    if isinstance(op, _POLYMORPHIC_OPS):
        pairs = zip(op.make_node(*inputs).outputs, node.outputs, strict=True)
        return [new if old.dtype in discrete_dtypes else _restore_dtype(new, old) for new, old in pairs]
    # The inputs after the first `value_count` are indices.
    value_count = 2 if isinstance(op, IncSubtensor | AdvancedIncSubtensor) else len(inputs)
    values = map(_restore_dtype, inputs[:value_count], node.inputs)
    return node.clone_with_new_inputs([*values, *inputs[value_count:]], strict=False).outputs


def widen_accumulations(graph: FunctionGraph, keep_output_dtypes: bool) -> FunctionGraph:
    """Return `graph`, or a copy with integer `CumOp` results and their integer descendants promoted to 64 bits."""
    if not any(map(_is_narrow_accumulation, graph.apply_nodes)):
        return graph
    replacements: dict[Variable, Variable] = {}
    for node in graph.toposort():
        inputs = [replacements.get(x, x) for x in node.inputs]
        if _is_narrow_accumulation(node) or any(x in replacements for x in node.inputs):
            replacements.update(zip(node.outputs, _rebuild_node(node, inputs), strict=True))
    outputs = [replacements.get(output, output) for output in graph.outputs]
    if keep_output_dtypes:
        outputs = list(map(_restore_dtype, outputs, graph.outputs))
    return FunctionGraph(graph.inputs, outputs, clone=False)
