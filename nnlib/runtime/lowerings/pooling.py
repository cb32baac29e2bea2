"""Pooling, and the gradients of all sliding-window operations."""

import math
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pytensor.graph import Apply

from nnlib._utils.math import ceil_divide
from nnlib.ops.convolution import Convolution, WindowGradient, WindowMax, WindowOp, WindowSpec
from nnlib.runtime.lowerings.compiler_hints import materialize_array
from nnlib.runtime.lowerings.convolution import compute_convolution_gradients, pad_and_slice_windows, should_unroll
from nnlib.runtime.tracing import Trace, Value, lower_node

_IDENTITY_WINDOW = WindowSpec(1)  # the window for the batch and channel axes


def _get_identity_element(op: WindowOp) -> float:
    return -np.inf if isinstance(op, WindowMax) else 0.0


def _reduce_windows(op: WindowOp, x: Array) -> Array:
    sizes, strides, before, after, _, _ = zip(_IDENTITY_WINDOW, *op.axes, _IDENTITY_WINDOW, strict=True)
    reducer = lax.max if isinstance(op, WindowMax) else lax.add
    padding = list(zip(before, after, strict=True))
    return lax.reduce_window(x, _get_identity_element(op), reducer, sizes, strides, padding)


def _slice_pooling_windows(op: WindowOp, trace: Trace, x: Array) -> list[Array]:
    return pad_and_slice_windows(trace, x, op.axes, _get_identity_element(op))


@lower_node.register
def _lower_pooling(op: WindowOp, trace: Trace, node: Apply, x: Value) -> Array:
    x = trace.to_array(x, node.inputs[0])
    if not should_unroll(op.axes, trace):
        return _reduce_windows(op, x)
    reducer = jnp.maximum if isinstance(op, WindowMax) else jnp.add
    return materialize_array(trace, reduce(reducer, _slice_pooling_windows(op, trace, x)))


def _find_argmax_offsets(op: WindowMax, trace: Trace, x: Array, grad: Array) -> Array:
    """Return the flat offset of the first maximum in each window, with the shape and dtype of `grad`."""
    maximum, *other_slices = _slice_pooling_windows(op, trace, x)
    argmax = jnp.zeros_like(grad)
    for offset, x_slice in enumerate(other_slices, 1):
        next_maximum = jnp.maximum(maximum, x_slice)
        argmax = jnp.where(x_slice > maximum, offset, argmax)
        maximum = next_maximum
    return argmax


def _compute_pooling_gradient(op: WindowOp, trace: Trace, x: Array, grad: Array) -> Array:
    """Return the gradient with respect to `x`, from the output gradient `grad`.

    The unrolled form splits the window into tiles of the size of the stride. The same tile of different windows covers
    disjoint input positions, so each tile's contribution is a broadcast instead of a scatter.
    """
    if not should_unroll(op.axes, trace):
        _, pullback = jax.vjp(partial(_reduce_windows, op), x)
        return pullback(grad)[0]
    rank = len(op.axes)
    window_shape = [axis.size for axis in op.axes]
    argmax = _find_argmax_offsets(op, trace, x, grad) if isinstance(op, WindowMax) else None
    # The indices of the stride axes in the layout (batch, count, stride, ..., count, stride, channels).
    stride_axes = range(2, 2 * rank + 1, 2)
    tile_counts = [ceil_divide(axis.size, axis.stride) for axis in op.axes]
    tile_padding = [(0, count * axis.stride - axis.size) for count, axis in zip(tile_counts, op.axes, strict=True)]
    offsets = np.arange(math.prod(window_shape), dtype=x.dtype).reshape(window_shape)
    offsets = np.pad(offsets, tile_padding, constant_values=-1)
    overlap_axes = [WindowSpec(count, 1, count - 1, count - 1) for count in tile_counts]

    def shift_for_tiles(y: Array) -> list[Array]:
        """Return, for each tile, the per-window values `y` aligned with the input positions that the tile covers."""
        slices = pad_and_slice_windows(trace, y, overlap_axes)
        return [jnp.expand_dims(y_slice, stride_axes) for y_slice in reversed(slices)]

    tile_argmaxes = None if argmax is None else shift_for_tiles(argmax)
    tile_grads = shift_for_tiles(grad)
    terms = []
    for tile_index, coordinates in enumerate(np.ndindex(*tile_counts)):
        tile = [slice(i * axis.stride, (i + 1) * axis.stride) for i, axis in zip(coordinates, op.axes, strict=True)]
        tile_offsets = np.expand_dims(offsets[tuple(tile)], (0, *range(1, 2 * rank + 2, 2)))
        mask = tile_offsets >= 0 if tile_argmaxes is None else tile_offsets == tile_argmaxes[tile_index]
        terms.append(jnp.where(mask, tile_grads[tile_index], 0))
    total = reduce(jnp.add, terms)
    total = total.reshape(len(x), *(total.shape[axis - 1] * total.shape[axis] for axis in stride_axes), x.shape[-1])
    if len(terms) > 1:
        total = materialize_array(trace, total)
    starts = [0, *(-axis.before for axis in op.axes), 0]  # `lax.pad` crops where the padding is negative
    padding = [
        (start, input_length - start - length, 0)
        for start, input_length, length in zip(starts, x.shape, total.shape, strict=True)
    ]
    return lax.pad(total, np.zeros((), x.dtype), padding)


@lower_node.register
def _lower_window_gradient(op: WindowGradient, trace: Trace, node: Apply, *inputs: Value) -> Array | list[Array]:
    arrays = trace.to_arrays(inputs, node.inputs)
    if isinstance(op.forward, Convolution):
        return compute_convolution_gradients(op.forward, trace, *arrays)
    return _compute_pooling_gradient(op.forward, trace, *arrays)
