"""Layers that reshape each example of a batch."""

import math

import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.validation import check_int
from nnlib.layers.base import Layer
from nnlib.ops.assertions import assert_condition, escape_braces, get_shape
from nnlib.ops.mask_propagation import mark_feature_axis, set_output_mask
from nnlib.ops.masks import apply_mask, to_mask


class Reshape(Layer):
    """Reshape each example of a batch. Masked positions are zeroed, and a per-position mask is not propagated.

    Parameters
    ----------
    *shape : int
        The output shape, without the batch axis. One size may be -1, and is then inferred.
    channels_first : bool, optional
        If True, elements are read and written in channels-first order, as in PyTorch and Lasagne, although the input
        and output are channels-last. Otherwise the order is row-major, as in NumPy.

    Examples
    --------
    >>> nnlib.predict(Reshape(2, -1), np.ones((5, 6))).shape
    (5, 2, 3)
    """

    def __init__(self, *shape: int, channels_first: bool | None = None) -> None:
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        self.shape = tuple(check_int("Each size", size, minimum=-1) for size in sizes)
        self.channels_first = channels_first
        if 0 in self.shape or self.shape.count(-1) > 1:
            raise ValueError(f"shape must contain positive sizes and at most one -1, but is {self.shape}.")

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        batch, *sizes = get_shape(x)
        size = math.prod(sizes)
        target_size = abs(math.prod(self.shape))
        is_compatible = T.eq(size % target_size, 0) if -1 in self.shape else T.eq(size, target_size)
        x = assert_condition(
            x,
            is_compatible,
            f"{escape_braces(repr(self))} cannot reshape the examples of an input of shape {{}}.",
            x.shape,
        )
        position_mask = None if mask is None else to_mask(mask, x, min(mask.ndim, x.ndim))
        x = apply_mask(x, position_mask)
        shape = [size // target_size if n == -1 else n for n in self.shape]
        if self.channels_first and sizes and shape:
            output = T.moveaxis(T.moveaxis(x, -1, 1).reshape((batch, shape[-1], *shape[:-1])), 1, -1)
        else:
            output = x.reshape((batch, *shape))
        return set_output_mask(mark_feature_axis(output), mask, mask if mask is not None and mask.ndim == 1 else None)


class Flatten(Reshape):
    """Flatten each example, from (batch, ...) to (batch, features).

    Parameters
    ----------
    channels_first : bool, optional
        If True, elements are read and written in channels-first order, as in PyTorch and Lasagne, although the input
        and output are channels-last. Otherwise the order is row-major, as in NumPy.

    Examples
    --------
    >>> nnlib.predict(Flatten(), np.ones((5, 2, 3))).shape
    (5, 6)
    """

    def __init__(self, *, channels_first: bool | None = None) -> None:
        super().__init__(-1, channels_first=channels_first)

    def title(self) -> str:
        return "Flatten(channels_first=True)" if self.channels_first else "Flatten()"
