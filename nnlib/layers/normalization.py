"""Layers that normalize features, which are on the last axis."""

import math

import numpy as np
import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.validation import check_int, check_positive, check_positive_fraction
from nnlib.initializers import Constant
from nnlib.layers.base import Layer, Weight, is_frozen
from nnlib.metadata import get_metadata
from nnlib.ops.assertions import format_static_shape, get_shape
from nnlib.ops.graph_utils import promote_dtype, to_float_tensor
from nnlib.ops.mask_propagation import mark_affine_output
from nnlib.ops.masks import apply_mask, to_leading_mask
from nnlib.ops.random import in_training
from nnlib.ops.state_updates import attach_state_update
from nnlib.variables import shared


class Norm(Layer):
    def __init__(self, n: int, epsilon: float, gain: Weight, b: Weight | None) -> None:
        self.n = check_int("n", n)
        self.epsilon = check_positive("epsilon", epsilon)
        self.gain = self.weight(gain, (self.n,), "gain")
        self.b = None if b is None else self.weight(b, (self.n,), "b")

    def _check_batch_axis(self, x: Tensor) -> None:
        if x.ndim < 2:
            raise ValueError(
                f"{self!r} expected input of shape (batch, ..., {self.n}), but got shape {format_static_shape(x)}."
            )

    def _prepare_input(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = self.features(to_float_tensor(x), self.n)
        return apply_mask(x, to_leading_mask(mask, x))

    def _normalize_and_scale(self, x: Tensor, mean_square: Tensor) -> Tensor:
        y = x * (1 / T.sqrt(mean_square + np.asarray(self.epsilon, x.dtype))) * self.gain
        return mark_affine_output(y if self.b is None else y + self.b)

    def _compute_feature_mean(self, x: Tensor) -> Tensor:
        return x.sum(axis=-1, keepdims=True) / np.asarray(self.n, x.dtype)


class LayerNorm(Norm):
    """Layer normalization over the features of each position (Ba et al., 2016).

    The output is::

        gain · (x - mean) / √(variance + epsilon) + b

    Parameters
    ----------
    n : int
        The number of features.
    epsilon : float
        Added under the square root, to prevent division by zero.
    gain : initializer, array or variable of shape (n,)
        The scale, ones by default.
    b : initializer, array or variable of shape (n,)
        The bias, zeros by default. None omits it.

    Examples
    --------
    >>> nnlib.predict(LayerNorm(2), [[10.0, 30.0]]).round(3)
    array([[-1.,  1.]], dtype=float32)
    """

    def __init__(
        self, n: int, *, epsilon: float = 1e-5, gain: Weight = Constant(1), b: Weight | None = Constant()
    ) -> None:
        super().__init__(n, epsilon, gain, b)

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self._prepare_input(x, mask)
        centered = x - self._compute_feature_mean(x)
        return self._normalize_and_scale(centered, self._compute_feature_mean(centered**2))


class RMSNorm(Norm):
    """Root mean square normalization over the features of each position (Zhang and Sennrich, 2019).

    The output is::

        gain · x / √(mean(x²) + epsilon)

    Parameters
    ----------
    n : int
        The number of features.
    epsilon : float
        Added under the square root, to prevent division by zero.
    gain : initializer, array or variable of shape (n,)
        The scale, ones by default.

    Examples
    --------
    >>> RMSNorm(4).params
    [gain]
    """

    def __init__(self, n: int, *, epsilon: float = 1e-6, gain: Weight = Constant(1)) -> None:
        super().__init__(n, epsilon, gain, None)

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self._prepare_input(x, mask)
        return self._normalize_and_scale(x, self._compute_feature_mean(x**2))


class GroupNorm(Norm):
    """Group normalization, for an input of shape (batch, ..., n) (Wu and He, 2018).

    The output is::

        gain · (x - mean) / √(variance + epsilon) + b

    The statistics are computed for each example and each group of consecutive channels, over the unmasked positions.
    They are the same in training and in inference.

    Parameters
    ----------
    n : int
        The number of channels.
    groups : int
        The number of channel groups, which must divide `n`. `groups=n` selects instance normalization.
    epsilon : float
        Added under the square root, to prevent division by zero.
    gain : initializer, array or variable of shape (n,)
        The scale, ones by default.
    b : initializer, array or variable of shape (n,)
        The bias, zeros by default. None omits it.

    Examples
    --------
    >>> nnlib.predict(GroupNorm(4, groups=2), [[10.0, 30.0, 5.0, 1.0]]).round(3)
    array([[-1.,  1.,  1., -1.]], dtype=float32)
    """

    mixes_steps = True

    def __init__(
        self, n: int, groups: int, *, epsilon: float = 1e-5, gain: Weight = Constant(1), b: Weight | None = Constant()
    ) -> None:
        super().__init__(n, epsilon, gain, b)
        self.groups = check_int("groups", groups)
        if self.n % self.groups:
            raise ValueError(
                f"groups ({groups}) must divide n ({n}). The order is GroupNorm(n, groups), the reverse of PyTorch's."
            )

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        self._check_batch_axis(x)
        position_mask = to_leading_mask(mask, x)
        x = self._prepare_input(x, mask)
        centered = apply_mask(x - self._compute_group_mean(x, position_mask), position_mask)
        output = self._normalize_and_scale(centered, self._compute_group_mean(centered**2, position_mask))
        get_metadata(output).is_non_causal = x.ndim > 2
        return output

    def _compute_group_mean(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Return the mean of each channel's group, of shape (batch, 1, ..., n). `x` is zero where `mask` is false."""
        batch_size, *lengths, _ = get_shape(x)
        position_axes = list(range(1, x.ndim - 1))
        group_size = self.n // self.groups
        if mask is None or mask.ndim == 1:
            position_count = T.as_tensor_variable(math.prod(lengths), dtype="int64")
        else:
            position_count = mask.sum(axis=position_axes[: mask.ndim - 1]) * math.prod(lengths[mask.ndim - 1 :])
        element_count = T.shape_padright(T.maximum(position_count, 1) * group_size)
        group_sums = x.sum(axis=position_axes).reshape((batch_size, self.groups, group_size)).sum(axis=-1)
        group_means = group_sums * promote_dtype(1 / element_count, x.dtype)
        return T.expand_dims(T.repeat(group_means, group_size, axis=1), position_axes)


class BatchNorm(Norm):
    """Batch normalization of each channel (Ioffe and Szegedy, 2015).

    The output is::

        gain · (x - mean) / √(variance + epsilon) + b

    In training, the statistics are computed over the unmasked positions of the batch, and each step updates
    `running_mean` and `running_variance`. Outside training, or if the layer is frozen, the running statistics are
    used.

    Parameters
    ----------
    n : int
        The number of features.
    momentum : float
        The update rate in `running += momentum · (batch_statistic - running)`, in (0, 1].
    epsilon : float
        Added under the square root, to prevent division by zero.
    gain : initializer, array or variable of shape (n,)
        The scale, ones by default.
    b : initializer, array or variable of shape (n,)
        The bias, zeros by default. None omits it.

    Examples
    --------
    >>> list(BatchNorm(4).variables())
    ['gain', 'b', 'running_mean', 'running_variance']
    """

    def __init__(
        self,
        n: int,
        *,
        momentum: float = 0.1,
        epsilon: float = 1e-5,
        gain: Weight = Constant(1),
        b: Weight | None = Constant(),
    ) -> None:
        super().__init__(n, epsilon, gain, b)
        self.momentum = check_positive_fraction("momentum", momentum)
        self.running_mean = shared(np.zeros(n, self.gain.dtype), trainable=False)
        self.running_variance = shared(np.ones(n, self.gain.dtype), trainable=False)

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        self._check_batch_axis(x)
        position_mask = to_leading_mask(mask, x)
        x = self._prepare_input(x, mask)
        if is_frozen(self.gain):
            return self._normalize_and_scale(x - self.running_mean, self.running_variance)
        reduction_axes = list(range(x.ndim - 1))
        position_count = (
            T.prod(x.shape[:-1])
            if position_mask is None
            else position_mask.sum() * T.prod(x.shape[position_mask.ndim : -1])
        )
        position_count = position_count.astype(x.dtype)

        def track_statistic(value: Tensor, running: Tensor, unbiased: Tensor) -> Tensor:
            """Return `value` in training, with an update of `running` attached, and `running` otherwise."""
            # The variance of a single position is undefined, so the update requires position_count > 1.
            update = T.switch(position_count > 1, running + self.momentum * (unbiased - running), running)
            get_metadata(running).layer_params = tuple(self.params)
            return in_training(attach_state_update(value, running, update.astype(running.dtype)), running)

        mean = x.sum(axis=reduction_axes) / T.maximum(position_count, 1)
        centered = x - track_statistic(mean, self.running_mean, mean)
        sum_of_squares = (apply_mask(centered, position_mask) ** 2).sum(axis=reduction_axes)
        variance = track_statistic(
            sum_of_squares / T.maximum(position_count, 1),
            self.running_variance,
            sum_of_squares / T.maximum(position_count - 1, 1),
        )
        return self._normalize_and_scale(centered, variance)
