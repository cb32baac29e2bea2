"""Reductions, cumulative operations, sorting and searching."""

import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pytensor import scalar
from pytensor.graph import Apply
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import CumOp, SearchsortedOp
from pytensor.tensor.math import All, Argmax, Max, Min, Prod, ProdWithoutZeros, Sum
from pytensor.tensor.math import Any as AnyOp
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.special import LogSoftmax, Softmax

from nnlib.ops.compiler_hints import SumOfSquares
from nnlib.runtime.layout import TransposedArray, to_row_major
from nnlib.runtime.lowerings.compiler_hints import materialize_array
from nnlib.runtime.lowerings.indexing import check_bounds
from nnlib.runtime.lowerings.while_loops import PaddedHistory
from nnlib.runtime.rewrites.accumulation import OVERFLOW_MESSAGE
from nnlib.runtime.tracing import Trace, Value, lower_node

# For longer rows, XLA's reduction is 10 times slower than a dot product with a vector of ones.
_MAX_REDUCED_ROW_SIZE = 2**14
_MIN_YNNPACK_SIZE = 2**12  # XLA delegates a sum of at least this many elements to YNNPACK
_MAX_FUSED_SUM_LENGTH = 32  # XLA sums a longer axis in a separate, slow pass
_SLICE_COUNT = 16

#: The scalar operations that the base class `CAReduce` may apply.
REDUCERS: dict[type, Any] = {
    scalar.Add: jnp.sum,
    scalar.Mul: jnp.prod,
    scalar.Maximum: jnp.max,
    scalar.Minimum: jnp.min,
    scalar.AND: jnp.bitwise_and.reduce,
    scalar.OR: jnp.bitwise_or.reduce,
    scalar.XOR: jnp.bitwise_xor.reduce,
}


@lower_node.register
def _lower_sum(op: Sum, trace: Trace, node: Apply, x: Value) -> Array:
    if isinstance(x, PaddedHistory) and (op.axis is None or 0 in op.axis):
        x = x.fill_padding(0)
    x = trace.cast_value(x, node.outputs[0])
    if isinstance(x, TransposedArray) and node.outputs[0].ndim == 0:
        return x.T.sum()
    x = to_row_major(x)
    sums_long_rows = op.axis == (0,) and math.prod(x.shape[1:]) > _MAX_REDUCED_ROW_SIZE
    if trace.platform == "cpu" and x.dtype == "float32" and sums_long_rows:
        return jnp.tensordot(jnp.ones(len(x), x.dtype), x, 1)
    return jnp.sum(x, axis=op.axis)


@lower_node.register
def _lower_sum_of_squares(op: SumOfSquares, trace: Trace, node: Apply, x: Value) -> Array:
    x = trace.cast_value(x, node.outputs[0])
    if trace.platform != "cpu":
        return jnp.sum(x * x)
    x = lax.optimization_barrier(x.T if isinstance(x, TransposedArray) else x)
    if x.size >= _MIN_YNNPACK_SIZE or max(x.shape, default=0) <= _MAX_FUSED_SUM_LENGTH:
        return jnp.sum(x * x)
    # XLA would not vectorize this reduction. Add slices element-wise, and reduce their sum in short rows.
    *slices, remainder = jnp.split(x.ravel(), np.arange(1, _SLICE_COUNT + 1) * (x.size // _SLICE_COUNT))
    squares = reduce(jnp.add, map(jnp.square, slices))
    rows = jnp.pad(squares, (0, -len(squares) % _MAX_FUSED_SUM_LENGTH)).reshape(-1, _MAX_FUSED_SUM_LENGTH)
    return rows.sum() + jnp.sum(remainder * remainder)


@lower_node.register(CAReduce)
@lower_node.register(Prod)
@lower_node.register(All)
@lower_node.register(AnyOp)
def _lower_reduction(op: CAReduce, trace: Trace, node: Apply, x: Value) -> Array:
    return REDUCERS[type(op.scalar_op)](trace.to_array(x, node.outputs[0]), axis=op.axis)


@lower_node.register
def _lower_extremum(op: Max | Min, trace: Trace, node: Apply, x: Value) -> Array:
    x = trace.to_array(x, node.outputs[0])
    return REDUCERS[type(op.scalar_op)](x, axis=op.axis, initial=op.initial_value(x.dtype))


@lower_node.register
def _lower_product_without_zeros(op: ProdWithoutZeros, trace: Trace, node: Apply, x: Value) -> Array:
    """Return the product of the nonzero elements of `x` along `op.axis`, or 0 if all elements are 0."""
    x = trace.to_array(x, node.outputs[0])
    return jnp.prod(jnp.where(x == 0, 1, x), axis=op.axis) * jnp.any(x, axis=op.axis)


@lower_node.register
def _lower_cumulative(op: CumOp, trace: Trace, node: Apply, x: Value) -> Array:
    x = trace.to_array(x, node.inputs[0])
    accumulate = jnp.cumsum if op.mode == "add" else jnp.cumprod
    if x.dtype.kind in "fc" or x.dtype.itemsize == 8:
        return accumulate(x, axis=op.axis)
    result = accumulate(x.astype("int64"), axis=op.axis)
    trace.add_check((result == result.astype(x.dtype)).all(), partial(OverflowError, OVERFLOW_MESSAGE.format(x.dtype)))
    return result


@lower_node.register
def _lower_softmax(op: Softmax | LogSoftmax, trace: Trace, node: Apply, x: Value) -> Array:
    normalize: Any = jax.nn.softmax if isinstance(op, Softmax) else jax.nn.log_softmax
    return normalize(trace.to_array(x, node.outputs[0]), axis=op.axis)


@lower_node.register
def _lower_argmax(op: Argmax, trace: Trace, node: Apply, x: Value) -> Array:
    """Lower `Argmax`. For large inputs on CPU, use float max and min, because XLA does not vectorize argmax."""
    x = trace.to_array(x, node.inputs[0])
    axes = tuple(range(x.ndim) if op.axis is None else op.axis)
    is_long = len(axes) == 1 and x.dtype == "float32" and 256 <= math.prod(x.shape[axes[0] :]) < 2**24
    if trace.platform != "cpu" or not is_long:
        batch_ndim = x.ndim - len(axes)
        x = jnp.moveaxis(x, axes, range(batch_ndim, x.ndim))
        return jnp.argmax(x.reshape(*x.shape[:batch_ndim], math.prod(x.shape[batch_ndim:])), axis=-1)
    (axis,) = axes
    x = materialize_array(trace, x)  # recomputing `x` could round differently, so that no element equals the maximum
    is_top = (x == x.max(axis=axis, keepdims=True)) | jnp.isnan(x)
    return materialize_array(trace, jnp.where(is_top, lax.broadcasted_iota("float32", x.shape, axis), np.inf)).min(
        axis=axis
    )


@lower_node.register
def _lower_sort(op: SortOp, trace: Trace, node: Apply, x: Value) -> Array:
    return jnp.sort(trace.to_array(x, node.inputs[0]), axis=op.axis, stable=op.kind == "stable")


@lower_node.register
def _lower_argsort(op: ArgSortOp, trace: Trace, node: Apply, x: Value) -> Array:
    return jnp.argsort(trace.to_array(x, node.inputs[0]), axis=op.axis, stable=True)


@lower_node.register
def _lower_searchsorted(op: SearchsortedOp, trace: Trace, node: Apply, *inputs: Value) -> Array:
    """Unroll the binary search on a GPU, where each iteration would otherwise be a separate kernel launch."""
    array, values, *sorters = trace.to_arrays(inputs, node.inputs)
    for sorter in sorters:
        if sorter.shape != array.shape:
            raise ValueError(f"searchsorted needs a sorter of shape {array.shape}, but got shape {sorter.shape}.")
        array = array[check_bounds(trace, sorter, 0, len(array))]
    dtype = np.result_type(array.dtype, values.dtype)
    method = "scan" if trace.platform == "cpu" else "scan_unrolled"
    return jnp.searchsorted(array.astype(dtype), values.astype(dtype), side=op.side, method=method)
