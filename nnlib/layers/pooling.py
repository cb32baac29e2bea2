"""Pooling layers, which reduce windows, sequences or images to one vector each."""

import math

import numpy as np
import pytensor.tensor as T
from pytensor.tensor import TensorVariable

from nnlib.layers.base import Layer
from nnlib.layers.sliding_window import Sizes, SlidingWindowLayer
from nnlib.ops.assertions import assert_shape, format_static_shape, get_shape
from nnlib.ops.convolution import WindowMax, WindowSpec, WindowSum
from nnlib.ops.graph_utils import apply_op, make_full, to_float_tensor
from nnlib.ops.mask_propagation import is_bidirectional_output, mark_feature_axis
from nnlib.ops.masks import apply_mask, select_step, to_leading_mask, to_mask


class LastStep(Layer):
    """Select the last unmasked time step, from (batch, time, features) to (batch, features).

    The output for a fully masked sequence is zero.

    Parameters
    ----------
    bidirectional : bool, optional
        If True, the second half of the features is taken from the first unmasked step, where the backward direction
        of a recurrent layer ends. It is required after a bidirectional layer.

    Examples
    --------
    >>> nnlib.predict(LastStep(), [[[1.0], [2.0], [3.0]]], mask=[[1, 1, 0]])
    array([[2.]])
    """

    def __init__(self, bidirectional: bool | None = None) -> None:
        self.bidirectional = None if bidirectional is None else bool(bidirectional)

    def apply(self, x: TensorVariable, mask: TensorVariable | None = None) -> TensorVariable:
        if self.bidirectional is None and is_bidirectional_output(x):
            raise ValueError(
                "LastStep follows a bidirectional layer, whose backward direction has processed only one input "
                "at the last step. "
                "Use LastStep(bidirectional=True) to select the first step for that direction, "
                "or bidirectional=False to select the last step for both."
            )
        x = assert_shape(
            x, [None] * 3, "LastStep expected input of shape (batch, time, features), but got shape {}.", x
        )
        mask = T.ones((x.shape[0], x.shape[1]), "bool") if mask is None else to_mask(mask, x, 2)
        step_counts = mask.astype("int32").cumsum(axis=1)
        result = select_step(x, mask & T.eq(step_counts, mask.sum(axis=1, keepdims=True)))
        if self.bidirectional:
            first_step = select_step(x, mask & T.eq(step_counts, 1))
            result = T.switch(T.arange(x.shape[2]) < x.shape[2] // 2, result, first_step)
        return mark_feature_axis(result)


class _Pooling(SlidingWindowLayer):
    def __init__(self, size: Sizes = 2, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        self.size = self.expand_sizes("size", size)
        self.stride = self.expand_sizes("stride", size if stride is None else stride)
        self.padding = self.expand_sizes("padding", padding, minimum=0)
        if any(2 * pad > size for pad, size in zip(self.padding, self.size, strict=True)):
            raise ValueError(f"padding ({padding}) must be at most half of size ({size}).")

    def get_window_specs(self) -> tuple[WindowSpec, ...]:
        return tuple(map(WindowSpec, self.size, self.stride, self.padding, self.padding))


def _fill_masked_with_negative_infinity(x: TensorVariable, mask: TensorVariable | None) -> TensorVariable:
    if mask is None:
        return x
    return T.switch(T.shape_padright(mask, x.ndim - mask.ndim), x, np.asarray(-np.inf, x.dtype))


class _MaxPooling(_Pooling):
    def apply_window_op(self, x: TensorVariable, mask: TensorVariable | None) -> TensorVariable:
        return apply_op(WindowMax, [_fill_masked_with_negative_infinity(x, mask)], axes=self.get_window_specs())[0]


class _AveragePooling(_Pooling):
    def apply_window_op(self, x: TensorVariable, mask: TensorVariable | None) -> TensorVariable:
        return apply_op(WindowSum, [x], axes=self.get_window_specs())[0] / np.asarray(math.prod(self.size), x.dtype)


class MaxPool1D(_MaxPooling):
    """Compute the maximum of each window of an input of shape (batch, time, channels).

    Parameters
    ----------
    size : int
        The window size.
    stride : int, optional
        The distance between consecutive windows, `size` by default.
    padding : int
        The padding on each side, at most half of `size`.

    Examples
    --------
    >>> MaxPool1D(2)(np.ones((2, 8, 3), "float32")).type.shape
    (2, 4, 3)
    """

    rank = 1


class MaxPool2D(_MaxPooling):
    """Compute the maximum of each window of an input of shape (batch, height, width, channels).

    Parameters
    ----------
    size : int or pair of int
        The window size.
    stride : int or pair of int, optional
        The distance between consecutive windows, `size` by default.
    padding : int or pair of int
        The padding on each side, at most half of `size`.

    Examples
    --------
    >>> MaxPool2D(2)(np.ones((2, 8, 8, 3), "float32")).type.shape
    (2, 4, 4, 3)
    """

    rank = 2


class AveragePool1D(_AveragePooling):
    """Compute the mean of each window of an input of shape (batch, time, channels).

    Parameters
    ----------
    size : int
        The window size.
    stride : int, optional
        The distance between consecutive windows, `size` by default.
    padding : int
        The padding on each side, at most half of `size`. It counts as zeros in the mean.

    Examples
    --------
    >>> AveragePool1D(2)(np.ones((2, 8, 3), "float32")).type.shape
    (2, 4, 3)
    """

    rank = 1


class AveragePool2D(_AveragePooling):
    """Compute the mean of each window of an input of shape (batch, height, width, channels).

    Parameters
    ----------
    size : int or pair of int
        The window size.
    stride : int or pair of int, optional
        The distance between consecutive windows, `size` by default.
    padding : int or pair of int
        The padding on each side, at most half of `size`. It counts as zeros in the mean.

    Examples
    --------
    >>> AveragePool2D(2)(np.ones((2, 8, 8, 3), "float32")).type.shape
    (2, 4, 4, 3)
    """

    rank = 2


def _flatten_positions(
    layer: Layer, x: TensorVariable, mask: TensorVariable | None
) -> tuple[TensorVariable, TensorVariable]:
    """Return `x` reshaped to (batch, positions, channels), and its mask of shape (batch, positions)."""
    if x.ndim < 3:
        raise ValueError(
            f"{layer!r} expected input of shape (batch, ..., channels), but got shape {format_static_shape(x)}."
        )
    batch, *lengths, channels = get_shape(x)
    position_count = math.prod(lengths)
    position_mask = apply_mask(T.ones((batch, *lengths), "bool"), to_leading_mask(mask, x))
    return to_float_tensor(x).reshape((batch, position_count, channels)), position_mask.reshape((batch, position_count))


class GlobalAveragePool(Layer):
    """Compute the mean over all unmasked positions, from (batch, ..., channels) to (batch, channels).

    The output for a fully masked example is zero.

    Examples
    --------
    >>> nnlib.predict(GlobalAveragePool(), [[[1.0], [3.0]]]).tolist()
    [[2.0]]
    """

    def apply(self, x: TensorVariable, mask: TensorVariable | None = None) -> TensorVariable:
        x, position_mask = _flatten_positions(self, x, mask)
        return mark_feature_axis(
            apply_mask(x, position_mask).sum(axis=1) / T.maximum(position_mask.sum(axis=1), 1).astype(x.dtype)[:, None]
        )


class GlobalMaxPool(Layer):
    """Compute the maximum over all unmasked positions, from (batch, ..., channels) to (batch, channels).

    The output for a fully masked example is zero. Among tied maxima, the first receives the gradient.

    Examples
    --------
    >>> nnlib.predict(GlobalMaxPool(), [[[1.0], [3.0]]]).tolist()
    [[3.0]]
    """

    def apply(self, x: TensorVariable, mask: TensorVariable | None = None) -> TensorVariable:
        x, position_mask = _flatten_positions(self, x, mask)
        sentinel = make_full((x.shape[0], 1, x.shape[2]), -np.inf, x.dtype)  # argmax is undefined for an empty axis
        max_indices = T.concatenate([_fill_masked_with_negative_infinity(x, position_mask), sentinel], axis=1).argmax(
            axis=1, keepdims=True
        )
        return mark_feature_axis(
            apply_mask(apply_mask(x, position_mask), T.eq(T.arange(x.shape[1])[:, None], max_indices)).sum(axis=1)
        )
