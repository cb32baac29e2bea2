"""Lowerings of operations that only transpose, concatenate, split, pad or copy elements."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp, ViewOp
from pytensor.graph import Apply, Op
from pytensor.tensor.basic import ExtractDiag, Join, MakeVector, ScalarFromTensor, Split, TensorFromScalar
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import FillDiagonal, Repeat
from pytensor.tensor.pad import Pad

from nnlib.runtime.tracing import Trace, get_static_value, lower_node, pack_results


@lower_node.register(DeepCopyOp)
@lower_node.register(ScalarFromTensor)
@lower_node.register(TensorFromScalar)
@lower_node.register(TypeCastingOp)
@lower_node.register(ViewOp)
def _lower_identity(op: Op, trace: Trace, node: Apply, x: Any) -> Any:
    return x


@lower_node.register
def _lower_dimshuffle(op: DimShuffle, trace: Trace, node: Apply, x: Any) -> Any:
    x = trace.to_array(x, node.inputs[0])
    if any(x.shape[axis] != 1 for axis in op.drop):
        raise ValueError(f"The axes {op.drop} of an array of shape {x.shape} cannot be dropped: their size is not 1.")
    return x.transpose(*op.shuffle, *op.drop).reshape([1 if axis == "x" else x.shape[axis] for axis in op.new_order])


@lower_node.register
def _lower_make_vector(op: MakeVector, trace: Trace, node: Apply, *inputs: Any) -> Any:
    return jnp.array(trace.to_arrays(inputs, node.outputs * len(inputs)))


@lower_node.register
def _lower_join(op: Join, trace: Trace, node: Apply, *inputs: Any) -> Any:
    arrays = trace.to_arrays(inputs, node.outputs * len(inputs))
    if len({x.shape[: op.axis] + x.shape[op.axis + 1 :] for x in arrays}) > 1:
        shapes = ", ".join(str(x.shape) for x in arrays)
        raise ValueError(f"Arrays of shapes {shapes} cannot be joined along axis {op.axis}.")
    return jnp.concatenate(arrays, axis=op.axis)


@lower_node.register
def _lower_split(op: Split, trace: Trace, node: Apply, x: Any, sizes: Any) -> Any:
    x, sizes = trace.to_array(x, node.inputs[0]), get_static_value(sizes)
    if len(sizes) != op.len_splits or min(sizes) < 0 or sum(sizes) != x.shape[op.axis]:
        raise ValueError(
            f"Axis {op.axis} of an array of shape {x.shape} cannot be split into {op.len_splits} parts "
            f"of sizes {sizes}."
        )
    return pack_results(node, jnp.split(x, np.cumsum(sizes)[:-1], axis=op.axis))


@lower_node.register
def _lower_repeat(op: Repeat, trace: Trace, node: Apply, x: Any, repeats: Any) -> Any:
    x = trace.to_array(x, node.inputs[0])
    return jnp.take(x, np.repeat(np.arange(x.shape[op.axis]), get_static_value(repeats)), axis=op.axis)


@lower_node.register
def _lower_diagonal(op: ExtractDiag, trace: Trace, node: Apply, x: Any) -> Any:
    return jnp.diagonal(trace.to_array(x, node.inputs[0]), op.offset, op.axis1, op.axis2)


@lower_node.register
def _lower_fill_diagonal(op: FillDiagonal, trace: Trace, node: Apply, *inputs: Any) -> Any:
    x, value = trace.to_arrays(inputs, node.outputs * 2)
    if x.ndim > 2 and len(set(x.shape)) > 1:
        raise ValueError(f"fill_diagonal needs a matrix, or axes of one size, but got shape {x.shape}.")
    return x.at[(np.arange(min(x.shape)),) * x.ndim].set(value)


@lower_node.register
def _lower_pad(op: Pad, trace: Trace, node: Apply, *inputs: Any) -> Any:
    """Lower constant padding to an XLA operation, and the other modes through their inner graph."""
    if op.pad_mode != "constant" or np.ndim(inputs[2]):
        return trace.run_graph(trace.get_inner_graph(op), inputs)[0]
    x, widths, value = inputs
    x, value = trace.to_arrays([x, value], node.outputs * 2)
    return jnp.pad(x, get_static_value(widths), constant_values=value)
