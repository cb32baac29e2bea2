"""Convolution and its gradients.

Inside a loop, XLA's CPU back end convolves at full speed only if the operands are (batch, *positions, channels) and
(*window, in, out); other layouts are 100 times slower. JAX's automatic gradients use other layouts, so this module
implements the gradients explicitly. `kernel` has the layout (*window, in, out), and `W` has (out, in, *window).
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray
from pytensor.graph import Apply

from nnlib._utils.math import ceil_divide
from nnlib._utils.types import Shape
from nnlib.ops.convolution import Convolution, WindowSpec
from nnlib.runtime.layout import MIN_VECTORIZED_WIDTH
from nnlib.runtime.lowerings.compiler_hints import materialize_array, materialize_row_major
from nnlib.runtime.lowerings.sharding import shard_over_batch
from nnlib.runtime.tracing import Trace, Value, lower_node

_MAX_UNROLLED_WINDOW_SIZE = 64
_MAX_BLOCK_SIZE = 2**22  # the number of window elements gathered per block, chosen to fit in the CPU cache
_DEPTHWISE_BLOCK_ROWS = 4  # the number of batch rows in one iteration of a depthwise kernel gradient


def should_unroll(axes: Sequence[WindowSpec], trace: Trace) -> bool:
    """Return whether to compute a window operation element-wise, on one strided slice for each window offset.

    On CPU, XLA vectorizes element-wise operations, but not pooling or depthwise convolution.
    """
    return trace.platform == "cpu" and math.prod(axis.size for axis in axes) <= _MAX_UNROLLED_WINDOW_SIZE


def _pad_input(x: Array, axes: Sequence[WindowSpec], fill_value: float) -> Array:
    padding = [(axis.before, axis.after, axis.input_dilation - 1) for axis in axes]
    return lax.pad(x, np.asarray(fill_value, x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])


def _count_windows(x: Array, axes: Sequence[WindowSpec]) -> list[int]:
    """Return the number of windows along each spatial axis."""
    return [axis.count_windows(length) for axis, length in zip(axes, x.shape[1:], strict=False)]


def _slice_windows(x: Array, axes: Sequence[WindowSpec]) -> list[Array]:
    """Return one strided slice of `x` per window offset, containing the element at that offset of every window."""
    slices = [_pad_input(x, axes, 0)]
    for axis_index, axis in enumerate(axes, 1):
        extent = (axis.count_windows(x.shape[axis_index]) - 1) * axis.stride + 1
        offsets = range(0, axis.dilated_size, axis.dilation)
        slices = [
            lax.slice_in_dim(array, offset, offset + extent, axis.stride, axis_index)
            for array in slices
            for offset in offsets
        ]
    return slices


def pad_and_slice_windows(trace: Trace, x: Array, axes: Sequence[WindowSpec], fill_value: float = 0) -> list[Array]:
    """Pad `x` with `fill_value`, materialize the result, and return one strided slice per window offset."""
    unpadded_axes = [WindowSpec(axis.size, axis.stride, dilation=axis.dilation) for axis in axes]
    return _slice_windows(materialize_array(trace, _pad_input(x, axes, fill_value)), unpadded_axes)


def _split_into_blocks(arrays: Sequence[Array], elements_per_row: int) -> list[Array]:
    """Reshape each of `arrays` to (blocks, rows, ...), with `rows * elements_per_row <= _MAX_BLOCK_SIZE`.

    If a single row exceeds `_MAX_BLOCK_SIZE`, `rows` is 1.
    """
    row_count = len(arrays[0])
    max_block_rows = min(max(_MAX_BLOCK_SIZE // elements_per_row, 1), row_count)
    block_rows = max((size for size in range(1, max_block_rows + 1) if row_count % size == 0), default=1)
    return [x.reshape(row_count // block_rows, block_rows, *x.shape[1:]) for x in arrays]


def _convolve_batch(trace: Trace, x: Array, kernel: Array, axes: Sequence[WindowSpec], groups: int) -> Array:
    if groups == x.shape[-1] == kernel.shape[-1] and should_unroll(axes, trace):
        weights = materialize_array(trace, kernel.reshape(-1, groups))
        products = map(jnp.multiply, pad_and_slice_windows(trace, x, axes), weights)
        return materialize_array(trace, reduce(jnp.add, products))
    _, strides, before, after, dilations, input_dilations = zip(*axes, strict=True)
    spatial_labels = "HWD"[: len(axes)]
    layouts = (f"N{spatial_labels}C", f"{spatial_labels}IO", f"N{spatial_labels}C")
    padding = list(zip(before, after, strict=True))

    def convolve_block(x: Array) -> Array:
        return lax.conv_general_dilated(x, kernel, strides, padding, input_dilations, dilations, layouts, groups)

    if trace.platform != "cpu":
        return convolve_block(x)
    if max(groups, *strides, *dilations) == 1 and any(axis.size > axis.input_dilation > 1 for axis in axes):
        return _convolve_polyphase(trace, x, kernel, axes)
    x = materialize_row_major(x)
    kernel = materialize_row_major(kernel)
    window_counts = _count_windows(x, axes)
    # XLA skips the zeros that input dilation inserts.
    effective_window_count = ceil_divide(math.prod(window_counts), math.prod(input_dilations))
    (blocks,) = _split_into_blocks([x], effective_window_count * math.prod(kernel.shape[:-1]))
    if len(blocks) <= 1:
        return convolve_block(x)
    return lax.map(convolve_block, blocks).reshape(len(x), *window_counts, kernel.shape[-1])


def _convolve_polyphase(trace: Trace, x: Array, kernel: Array, axes: Sequence[WindowSpec]) -> Array:
    """Convolve with input dilation, without inserting zeros (the sub-pixel convolution of Shi et al., 2016).

    Outputs whose indices are equal modulo `input_dilation` use the same kernel elements. Each such phase becomes a
    group of output channels of an undilated convolution, and the phases are then interleaved.
    """
    window_counts = _count_windows(x, axes)
    # The number of leading outputs to discard.
    output_offsets = [(-1 - axis.before) % axis.input_dilation for axis in axes]
    undilated_axes = []
    for index, axis in enumerate(axes):
        phase_count = axis.input_dilation
        size = ceil_divide(axis.size, phase_count)
        before = axis.before // phase_count
        window_count = ceil_divide(output_offsets[index] + window_counts[index], phase_count)
        undilated_axes.append(WindowSpec(size, 1, before, window_count + size - 1 - before - x.shape[index + 1]))
        padding = [(0, 0)] * kernel.ndim
        padding[index] = (0, size * phase_count - axis.size)
        phases = jnp.pad(kernel, padding).reshape(*kernel.shape[:index], size, phase_count, *kernel.shape[index + 1 :])
        kernel = jnp.moveaxis(jnp.flip(phases, index + 1), index + 1, -2)
    y = _convolve_batch(trace, x, kernel.reshape(*kernel.shape[: len(axes) + 1], -1), undilated_axes, 1)
    for index, (axis, offset, window_count) in enumerate(zip(axes, output_offsets, window_counts, strict=True), 1):
        *lengths, channel_count = y.shape
        y = jnp.moveaxis(y.reshape(*lengths, axis.input_dilation, channel_count // axis.input_dilation), -2, index + 1)
        y = lax.slice_in_dim(lax.collapse(y, index, index + 2), offset, offset + window_count, axis=index)
    return y


def _compute_convolution(op: Convolution, trace: Trace, x: Array, W: Array) -> list[Array]:
    return [_convolve_batch(trace, x, jnp.moveaxis(W, (0, 1), (-1, -2)), op.axes, op.groups)]


@lower_node.register
def _lower_convolution(op: Convolution, trace: Trace, node: Apply, *inputs: Value) -> Array:
    arrays = trace.to_arrays(inputs, node.inputs)
    (y,) = shard_over_batch(trace, partial(_compute_convolution, op, trace), arrays, [0, None], [0])
    return y


def _swap_axes_within_groups(x: Array, groups: int) -> Array:
    """Rearrange `x` from shape (a, ..., groups · b) to (b, ..., groups · a)."""
    swapped = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups).swapaxes(0, -1)
    return swapped.reshape(*swapped.shape[:-2], groups * x.shape[0])


def _count_trailing_positions(axis: WindowSpec, length: int) -> int:
    """Return the number of positions of the padded input after the last window."""
    return (axis.get_padded_length(length) - axis.dilated_size) % axis.stride


def _transpose_window_specs(axes: Sequence[WindowSpec], input_shape: Shape) -> list[WindowSpec]:
    """Return the `WindowSpec`s of the transposed convolution, which maps an output gradient to `input_shape`."""
    return [
        WindowSpec(
            size=axis.size,
            stride=axis.input_dilation,
            before=axis.dilated_size - 1 - axis.before,
            after=axis.dilated_size - 1 - axis.after + _count_trailing_positions(axis, length),
            dilation=axis.dilation,
            input_dilation=axis.stride,
        )
        for axis, length in zip(axes, input_shape[1:], strict=False)
    ]


def _compute_input_gradient(op: Convolution, trace: Trace, input_shape: Shape, W: Array, grad: Array) -> Array:
    """Convolve the output gradient `grad` with the flipped kernel."""
    axes = _transpose_window_specs(op.axes, input_shape)
    first_axis = axes[0]
    flipped = jnp.flip(jnp.moveaxis(W, (0, 1), (-1, 0)), range(1, W.ndim - 1))
    kernel = jnp.moveaxis(_swap_axes_within_groups(flipped, op.groups), 0, -2)
    has_little_padding = input_shape[1] < 1.25 * grad.shape[1]
    if op.groups > 1 or first_axis.input_dilation > 1 or not should_unroll([first_axis], trace) or has_little_padding:
        return _convolve_batch(trace, grad, kernel, axes, op.groups)
    # To avoid multiplying by padding, convolve each kernel row into separate output channels, then shift and sum.
    row_kernel = jnp.moveaxis(kernel, 0, -2).reshape(1, *kernel.shape[1:-1], -1)
    stacked_rows = materialize_array(trace, _convolve_batch(trace, grad, row_kernel, [WindowSpec(1), *axes[1:]], 1))
    row_outputs = jnp.split(stacked_rows, first_axis.size, axis=-1)
    shift_axes = [first_axis, *[WindowSpec(1)] * (len(axes) - 1)]
    return reduce(jnp.add, (_slice_windows(output, shift_axes)[row] for row, output in enumerate(row_outputs)))


def _gather_windows(trace: Trace, x: Array, axes: Sequence[WindowSpec]) -> Array:
    """Return a matrix with one row for each window (im2col). Contiguous elements are gathered as one slice."""
    window_counts = _count_windows(x, axes)
    x = materialize_array(trace, _pad_input(x, axes, 0))  # a gather that is fused with padding is not vectorized
    batch_stride, *element_strides = (math.prod(x.shape[index + 1 :]) for index in range(x.ndim - 1))
    offsets: list[Array | NDArray] = [jnp.arange(len(x), dtype="uint32") * batch_stride]
    for window_count, axis, element_stride in zip(window_counts, axes, element_strides, strict=True):
        offsets.append(np.arange(window_count, dtype="uint32") * axis.stride * element_stride)
    for axis, element_stride in zip(axes, element_strides, strict=True):
        offsets.append(np.arange(0, axis.dilated_size, axis.dilation, dtype="uint32") * element_stride)
    slice_size = x.shape[-1]
    if axes[-1].dilation == 1:
        offsets.pop()
        slice_size *= axes[-1].size
    starts = reduce(lambda total, offset: total[..., None] + offset, offsets).reshape(-1, 1)
    dimension_numbers = lax.GatherDimensionNumbers((1,), (), (0,))
    slices = lax.gather(x.ravel(), starts, dimension_numbers, (slice_size,), mode="promise_in_bounds")
    return slices.reshape(len(x) * math.prod(window_counts), -1)


def _compute_kernel_gradient(op: Convolution, trace: Trace, x: Array, grad: Array) -> Array:
    """Return the kernel gradient, which is the cross-correlation of `x` with `grad`.

    If `op.groups` is 1, a matrix product with the gathered windows is several times faster than a convolution.
    """
    if op.groups == x.shape[-1] == grad.shape[-1] and should_unroll(op.axes, trace):
        window_shape = [axis.size for axis in op.axes]
        return _compute_depthwise_gradient(trace, op.axes, x, grad).reshape(op.groups, 1, *window_shape)
    if op.groups > 1:
        axes = [
            WindowSpec(
                size=window_count,
                stride=axis.dilation,
                before=axis.before,
                after=axis.after - _count_trailing_positions(axis, length),
                dilation=axis.stride,
                input_dilation=axis.input_dilation,
            )
            for axis, length, window_count in zip(op.axes, x.shape[1:], grad.shape[1:], strict=False)
        ]
        swapped_x = _swap_axes_within_groups(x, op.groups)
        d_W = _convolve_batch(trace, swapped_x, jnp.moveaxis(grad, 0, -2), axes, op.groups)
        return jnp.moveaxis(d_W, -1, 0)

    if math.prod(axis.input_dilation for axis in op.axes) > math.prod(axis.stride for axis in op.axes):
        # The windows of the dilated input are mostly zeros, so gather the windows of `grad` instead.
        d_W = _sum_outer_products(trace, _transpose_window_specs(op.axes, x.shape), grad, x)
        return jnp.flip(d_W.swapaxes(0, 1), range(2, d_W.ndim))
    return _sum_outer_products(trace, op.axes, x, grad)


def _compute_depthwise_gradient(trace: Trace, axes: Sequence[WindowSpec], x: Array, grad: Array) -> Array:
    """Return the gradient of a depthwise kernel, of shape (channels, window elements).

    The batch is accumulated with element-wise additions, which XLA fuses with the products, unlike a reduction.
    """

    def accumulate_block(totals: list[Array], block: list[Array]) -> tuple[list[Array], None]:
        x_block, grad_block = block
        slices = pad_and_slice_windows(trace, x_block, axes)
        grad_block = materialize_array(trace, grad_block)
        pairs = zip(slices, totals, strict=True)
        return [sum(map(jnp.multiply, x_slice, grad_block), total) for x_slice, total in pairs], None

    zeros = [jnp.zeros(grad.shape[1:], x.dtype)] * math.prod(axis.size for axis in axes)
    blocks = _split_into_blocks([x, grad], _MAX_BLOCK_SIZE // _DEPTHWISE_BLOCK_ROWS)
    totals, _ = lax.scan(accumulate_block, zeros, blocks)
    return jnp.stack([total.reshape(-1, x.shape[-1]).sum(axis=0) for total in totals], axis=1)


def _sum_outer_products(trace: Trace, axes: Sequence[WindowSpec], x: Array, grad: Array) -> Array:
    """Return the sum of the outer products of `grad` with the windows of `x`, of shape (n_out, n_in, *window)."""
    window_shape = [axis.size for axis in axes]
    n_in = x.shape[-1]
    n_out = grad.shape[-1]
    patch_size = math.prod(window_shape) * n_in

    def accumulate_block(total: Array, block: list[Array]) -> tuple[Array, None]:
        x_block, grad_block = block
        grad_rows = grad_block.reshape(-1, n_out)
        if n_in < MIN_VECTORIZED_WIDTH and should_unroll(axes, trace):
            # With few channels, copying is faster in a channels-first layout.
            channels_first = jnp.moveaxis(materialize_array(trace, x_block), -1, 0)
            planes = materialize_array(trace, channels_first.reshape(-1, *x_block.shape[1:-1], 1))
            columns = materialize_array(trace, jnp.stack(_slice_windows(planes, axes)).reshape(patch_size, -1))
            return total + (columns @ grad_rows).T, None
        windows = materialize_array(trace, _gather_windows(trace, x_block, axes))
        return total + materialize_array(trace, grad_rows.T.ravel()).reshape(n_out, -1) @ windows, None

    blocks = _split_into_blocks([x, grad], math.prod(grad.shape[1:-1]) * max(patch_size, n_out))
    total, _ = lax.scan(accumulate_block, jnp.zeros((n_out, patch_size), x.dtype), blocks)
    return jnp.moveaxis(total.reshape(n_out, *window_shape, n_in), -1, 1)


def compute_convolution_gradients(op: Convolution, trace: Trace, x: Array, W: Array, grad: Array) -> list[Array]:
    """Return the gradients with respect to `x` and `W`, from the output gradient `grad`."""

    def compute_shard(x: Array, W: Array, grad: Array) -> list[Array]:
        if not len(x):
            return [x, jnp.zeros_like(W)]
        if trace.platform != "cpu":  # cuDNN has kernels for JAX's automatic gradients
            _, pullback = jax.vjp(partial(_compute_convolution, op, trace), x, W)
            return list(pullback([grad]))
        return [_compute_input_gradient(op, trace, x.shape, W, grad), _compute_kernel_gradient(op, trace, x, grad)]

    return shard_over_batch(trace, compute_shard, [x, W, grad], [0, None, 0], [0, None])
