"""Operations that read or set a shape."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from pytensor.graph import Apply
from pytensor.tensor.basic import Alloc, AllocEmpty, ARange, Eye
from pytensor.tensor.extra_ops import Bartlett
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from nnlib.runtime.lowerings.while_loops import PaddedHistory
from nnlib.runtime.tracing import Trace, Value, get_static_value, is_traced, lower_node

_MAX_STATIC_SIZE = 16  # integer arrays up to this size remain static, since they may be shapes or padding widths


def _get_static_shape(sizes: tuple[Value, ...]) -> tuple[int, ...]:
    shape = tuple(map(get_static_value, sizes))
    if min(shape, default=0) < 0:
        raise ValueError(f"The shape {shape} has a negative size.")
    return shape


@lower_node.register
def _lower_shape(op: Shape, trace: Trace, node: Apply, x: Value) -> Value:
    if isinstance(x, PaddedHistory):
        return jnp.array([x.length, *x.buffer.shape[1:]])
    return np.array(np.shape(x), np.int64)


@lower_node.register
def _lower_shape_i(op: Shape_i, trace: Trace, node: Apply, x: Value) -> Value:
    if isinstance(x, PaddedHistory):
        return x.length if op.i == 0 else np.array(x.buffer.shape[op.i], np.int64)
    return np.array(np.shape(x)[op.i], np.int64)


@lower_node.register
def _lower_specify_shape(op: SpecifyShape, trace: Trace, node: Apply, x: Value, *sizes: Value) -> Value:
    expected = tuple(map(get_static_value, sizes))
    if any(size not in (None, actual) for size, actual in zip(expected, np.shape(x), strict=True)):
        raise ValueError(f"Expected an array of shape {expected}, but got shape {np.shape(x)}.")
    return x


@lower_node.register
def _lower_reshape(op: Reshape, trace: Trace, node: Apply, x: Value, sizes: Value) -> Array:
    shape = get_static_value(sizes)
    fixed_size = math.prod(size for size in shape if size >= 0)
    inferred_axis_count = sum(size < 0 for size in shape)
    is_divisible = fixed_size > 0 and np.size(x) % fixed_size == 0
    is_compatible = is_divisible if inferred_axis_count else fixed_size == np.size(x)
    if not is_compatible or inferred_axis_count > 1 or len(shape) != op.ndim:
        raise ValueError(f"An array of shape {np.shape(x)} cannot be reshaped to {tuple(shape)}.")
    return trace.to_array(x, node.inputs[0]).reshape([max(size, -1) for size in shape])


@lower_node.register
def _lower_alloc(op: Alloc, trace: Trace, node: Apply, x: Value, *sizes: Value) -> Value:
    shape = _get_static_shape(sizes)
    if np.shape(x) == shape:
        return x
    for size, target, is_broadcastable in zip(
        np.shape(x)[::-1], shape[::-1], node.inputs[0].broadcastable[::-1], strict=False
    ):
        if size != target and not is_broadcastable:
            raise ValueError(
                f"An array of shape {np.shape(x)} cannot be broadcast to shape {shape}. "
                "An axis broadcasts only if its static size is 1; see T.specify_broadcastable."
            )
    if not is_traced(x) and "int" in node.outputs[0].dtype and math.prod(shape) <= _MAX_STATIC_SIZE:
        return np.full(shape, x, node.outputs[0].dtype)
    return jnp.broadcast_to(trace.to_array(x, node.inputs[0]), shape)


@lower_node.register
def _lower_alloc_empty(op: AllocEmpty, trace: Trace, node: Apply, *sizes: Value) -> Array:
    return jnp.zeros(_get_static_shape(sizes), trace.get_dtype(node.outputs[0]))


@lower_node.register
def _lower_arange(op: ARange, trace: Trace, node: Apply, *bounds: Value) -> Array:
    start, stop, step = map(get_static_value, bounds)
    count = max(0, math.ceil((stop - start) / step))
    dtype = trace.get_dtype(node.outputs[0])
    if "int" in dtype:  # NumPy truncates the first two values, and uses their difference as the step
        step = np.array(int(start + step) - int(start)).astype(dtype)[()]
        start = np.array(int(start)).astype(dtype)[()]
    return start + step * jnp.arange(count, dtype=dtype)


@lower_node.register
def _lower_eye(op: Eye, trace: Trace, node: Apply, rows: Value, columns: Value, offset: Value) -> Array:
    row_count, column_count = _get_static_shape((rows, columns))
    return jnp.arange(column_count) - jnp.arange(row_count)[:, None] == trace.to_array(offset, node.inputs[2])


@lower_node.register
def _lower_bartlett(op: Bartlett, trace: Trace, node: Apply, size: Value) -> Array:
    return trace.to_array(np.bartlett(get_static_value(size)), node.outputs[0])
