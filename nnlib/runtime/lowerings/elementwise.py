"""Element-wise operations: their broadcasting rule, and the dtype in which each is computed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from pytensor import scalar
from pytensor.graph import Apply
from pytensor.scalar.basic import LogicalComparison
from pytensor.scalar.math import PolyGamma
from pytensor.tensor.elemwise import Elemwise

from nnlib.runtime.layout import apply_elementwise
from nnlib.runtime.lowerings.scalars import SCALAR_FUNCTIONS
from nnlib.runtime.lowerings.tables import find_table_key
from nnlib.runtime.lowerings.user_ops import find_user_dispatch
from nnlib.runtime.tracing import Trace, is_traced, lower_node, pack_results


def check_broadcasting(node: Apply, inputs: Sequence[Any], axis_count: int) -> None:
    """Raise `ValueError` if `inputs` differ in size along a non-broadcastable axis among the first `axis_count`.

    PyTensor broadcasts only axes with a static size of 1, because gradients would be incorrect for other axes.
    """
    shapes = [np.shape(x) for x in inputs]
    for axis in range(axis_count):
        if len({shape[axis] for shape, x in zip(shapes, node.inputs, strict=True) if not x.broadcastable[axis]}) > 1:
            raise ValueError(f"Arrays of shapes {', '.join(map(str, shapes))} do not match in {node.op}.")


def _cast_for_comparison(trace: Trace, node: Apply, inputs: Sequence[Any]) -> list[Any]:
    """Cast mixed integer and float `inputs` to NumPy's promoted dtype.

    JAX compares an int64 with a float32 in float32, which rounds the integer. NumPy compares them in float64.
    """
    operands = list(map(trace.cast_value, inputs, node.inputs))
    if {x.dtype.kind for x in operands} not in ({"i", "f"}, {"u", "f"}):
        return operands
    (integers,) = (x for x, operand in zip(inputs, operands, strict=True) if operand.dtype.kind != "f")
    if not is_traced(integers) and np.all(np.abs(integers) <= 2**11):  # these integers are exact in every float dtype
        return operands
    dtype = np.result_type(*(x.dtype for x in operands))
    return [apply_elementwise(lambda x: x.astype(dtype), operand) for operand in operands]


def _cast_operands(op: scalar.ScalarOp, trace: Trace, node: Apply, inputs: Sequence[Any]) -> list[Any]:
    """Cast `inputs` to the result dtype, because JAX and PyTensor have different promotion rules."""
    if isinstance(op, LogicalComparison):
        return _cast_for_comparison(trace, node, inputs)
    result, variables = node.outputs[0], list(node.inputs)
    drops_imaginary = "complex" not in result.dtype and any("complex" in x.dtype for x in variables)
    if result.dtype != "bool" and not drops_imaginary:
        # The first operand of `Switch` (the condition) and of `PolyGamma` (the order) is not cast to the result dtype.
        first = int(isinstance(op, scalar.Switch | PolyGamma))
        variables[first:] = [result] * (len(variables) - first)
    return list(map(trace.cast_value, inputs, variables))


@lower_node.register
def _lower_scalar_op(op: scalar.ScalarOp, trace: Trace, node: Apply, *inputs: Any) -> Any:
    """Lower the scalar operation `op`, which `node` applies either to scalars or, as an `Elemwise`, to tensors."""
    if (key := find_table_key(op, SCALAR_FUNCTIONS)) is None:
        arrays = trace.to_arrays(inputs, node.inputs)
        if funcify := find_user_dispatch(op):
            return funcify(op, node=node)(*arrays)
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        results = trace.to_arrays(trace.run_graph(trace.get_inner_graph(op), arrays), node.outputs)  # op is a Composite
        return pack_results(node, [jnp.broadcast_to(result, shape) for result in results])
    operands = _cast_operands(op, trace, node, inputs)
    if key is scalar.Pow and operands[1].dtype.kind == "i":
        exponents = operands[1] if is_traced(inputs[1]) else np.asarray(inputs[1])
        trace.add_check((exponents >= 0).all(), partial(ValueError, "An integer cannot be raised to a negative power."))
    if key is scalar.IntDiv and not is_traced(inputs[1]) and np.all(inputs[1]):
        return apply_elementwise(jnp.floor_divide, *operands)  # a nonzero constant divisor needs no zero check
    return apply_elementwise(SCALAR_FUNCTIONS[key], *operands)


@lower_node.register
def _lower_elemwise(op: Elemwise, trace: Trace, node: Apply, *inputs: Any) -> Any:
    check_broadcasting(node, inputs, node.outputs[0].ndim)
    return _lower_scalar_op(op.scalar_op, trace, node, *inputs)
