"""Convolution and pooling, on arrays of shape (batch, *positions, channels).

Each operation is defined by gathering windows, which every back end supports. `nnlib.function` lowers it to XLA's
convolution and window primitives instead.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as T
from pytensor.compile.builders import SymbolicOp
from pytensor.graph import Apply
from pytensor.tensor import TensorVariable as Tensor

from nnlib.ops.graph_utils import apply_op, promote_dtype


class WindowSpec(NamedTuple):
    """The geometry of a sliding window along one axis.

    `before` and `after` are the padding lengths. `dilation` is the spacing of the kernel's elements, and
    `input_dilation` inserts `input_dilation - 1` zeros between input positions.
    """

    size: int
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1
    input_dilation: int = 1

    @property
    def dilated_size(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def get_padded_length(self, length: int | Tensor) -> int | Tensor:
        return self.before + (length - 1) * self.input_dilation + 1 + self.after

    def count_windows(self, length: int | Tensor) -> int | Tensor:
        """Return the number of windows over `length` positions."""
        return (self.get_padded_length(length) - self.dilated_size) // self.stride + 1


def _gather_windows(x: Tensor, axes: Sequence[WindowSpec], fill_value: float) -> Tensor:
    """Return the windows of `x`, padded with `fill_value`, with shape (batch, windows, window elements, channels)."""
    flat_indices = T.zeros((), "int64")
    in_bounds = T.ones((), "bool")
    for axis_index, axis in enumerate(axes):
        length = x.shape[1 + axis_index]
        offsets = np.arange(0, axis.dilated_size, axis.dilation) - axis.before
        indices = T.arange(axis.count_windows(length))[:, None] * axis.stride + offsets
        indices = T.expand_dims(indices, [index for index in range(2 * len(axes)) if index % len(axes) != axis_index])
        in_bounds &= (indices >= 0) & (indices < length * axis.input_dilation) & T.eq(indices % axis.input_dilation, 0)
        flat_indices = flat_indices * length + indices // axis.input_dilation
    batch_size = x.shape[0]
    channel_count = x.shape[-1]
    window_size = math.prod(axis.size for axis in axes)
    elements = x.reshape((batch_size, -1, channel_count))[:, (flat_indices * in_bounds).ravel()]
    elements = T.switch(in_bounds.ravel()[:, None], elements, np.asarray(fill_value, x.dtype))
    return elements.reshape((batch_size, -1, window_size, channel_count))


class WindowOp(SymbolicOp):
    """The base class of sliding-window operations, with one `WindowSpec` per spatial axis."""

    __props__: tuple[str, ...] = ("axes",)
    axes: tuple[WindowSpec, ...]

    def reshape_output(self, rows: Tensor, x: Tensor) -> list[Tensor]:
        """Reshape `rows`, which has one row per window of `x`, to (batch, *window counts, channels)."""
        window_counts = (axis.count_windows(x.shape[index]) for index, axis in enumerate(self.axes, 1))
        return [rows.reshape((x.shape[0], *window_counts, rows.shape[-1]))]

    def pullback(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        return apply_op(WindowGradient, [*inputs, promote_dtype(grads[0], outputs[0].dtype)], forward=self)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True]] * len(node.inputs)

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        (batch, *lengths, channels), *kernel = shapes
        window_counts = (axis.count_windows(length) for axis, length in zip(self.axes, lengths, strict=True))
        return [(batch, *window_counts, kernel[0][0] if kernel else channels)]


class Convolution(WindowOp):
    """Cross-correlation with a kernel of shape (n_out, n_in / groups, *window); the kernel is not flipped."""

    __props__ = ("axes", "groups")
    groups: int

    def build_inner_graph(self, x: Tensor, W: Tensor) -> list[Tensor]:
        width = W.size // W.shape[0]
        rows = _gather_windows(x, self.axes, 0).mT.reshape((-1, self.groups, width))
        products = rows.swapaxes(0, 1) @ W.reshape((self.groups, -1, width)).mT
        return self.reshape_output(products.swapaxes(0, 1).reshape((-1, W.shape[0])), x)


class WindowMax(WindowOp):
    """Max pooling. If a window has several equal maxima, the gradient propagates to the first maximum only."""

    def build_inner_graph(self, x: Tensor) -> list[Tensor]:
        windows = _gather_windows(x, self.axes, -np.inf)
        is_argmax = T.eq(T.arange(windows.shape[2])[:, None], windows.argmax(axis=2, keepdims=True))
        return self.reshape_output(T.switch(is_argmax, windows, 0).sum(axis=2), x)


class WindowSum(WindowOp):
    """Sum pooling."""

    def build_inner_graph(self, x: Tensor) -> list[Tensor]:
        return self.reshape_output(_gather_windows(x, self.axes, 0).sum(axis=2), x)


class WindowGradient(SymbolicOp):
    """Compute the input gradients of the operation `forward` from its inputs and its output gradient."""

    __props__ = ("forward",)
    forward: WindowOp

    def build_inner_graph(self, *inputs_and_grad: Tensor) -> list[Tensor]:
        *inputs, grad = inputs_and_grad
        (output,) = self.forward.build_inner_graph(*inputs)
        return T.grad(None, inputs, known_grads={output: grad})

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return shapes[:-1]
