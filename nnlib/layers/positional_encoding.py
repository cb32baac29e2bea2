"""Positional encodings. A position is the zero-based index of a time step among the unmasked steps."""

import numpy as np
import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.validation import check_int
from nnlib.initializers import Normal
from nnlib.layers.base import Layer, Weight
from nnlib.ops.assertions import assert_values, escape_braces
from nnlib.ops.attention import compute_positions
from nnlib.ops.graph_utils import promote_dtype, to_float_tensor
from nnlib.ops.masks import apply_mask, to_mask


def compute_step_positions(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return the position of each step of `x`, with shape (batch, time), or (1, time) if `mask` is None."""
    return compute_positions(x.shape[1], None if mask is None else to_mask(mask, x, 2))


def _compute_angles(positions: Tensor, dim: int, dtype: str) -> Tensor:
    """Return position / 10000^(2i / dim) for each pair i of `dim` features."""
    return promote_dtype(positions, dtype)[..., None] * (10000.0 ** (-np.arange(0, dim, 2) / dim)).astype(dtype)


def apply_rotary(x: Tensor, positions: Tensor, dim: int) -> Tensor:
    """Rotate each feature pair (i, i + dim / 2) of `x` by the angle for `positions` (Su et al., 2021).

    `x` has shape (batch, heads, time, dim).
    """
    angles = _compute_angles(positions, dim, x.dtype)[:, None]
    first_half = x[..., : dim // 2]
    second_half = x[..., dim // 2 :]
    cos = T.cos(angles)
    sin = T.sin(angles)
    return T.concatenate([first_half * cos - second_half * sin, first_half * sin + second_half * cos], axis=-1)


class SinusoidalPositions(Layer):
    """Add sinusoidal positional encodings (Vaswani et al., 2017).

    With positions that count only unmasked time steps::

        y[2i] = x[2i] + sin(position / 10000^(2i / dim))
        y[2i + 1] = x[2i + 1] + cos(position / 10000^(2i / dim))

    Parameters
    ----------
    dim : int
        The number of features of the input, which has shape (batch, time, dim).

    Examples
    --------
    >>> nnlib.predict(SinusoidalPositions(2), np.zeros((1, 1, 2))).tolist()
    [[[0.0, 1.0]]]
    """

    mixes_steps = True

    def __init__(self, dim: int) -> None:
        self.dim = check_int("dim", dim)

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.features(to_float_tensor(x), self.dim, "batch, time")
        angles = _compute_angles(compute_step_positions(x, mask), self.dim, x.dtype)[..., np.arange(self.dim) // 2]
        return x + T.switch(np.arange(self.dim) % 2, T.cos(angles), T.sin(angles))


class LearnedPositions(Layer):
    """Add a learned positional embedding, `W[position]`, to each unmasked time step.

    Parameters
    ----------
    length : int
        The maximum number of unmasked time steps. A longer sequence raises `ValueError`.
    dim : int
        The number of features of the input, which has shape (batch, time, dim).
    W : initializer, array or variable of shape (length, dim)
        The embeddings, drawn from N(0, 0.02²) by default.

    Examples
    --------
    >>> LearnedPositions(128, 8).W.type.shape
    (128, 8)
    """

    mixes_steps = True

    def __init__(self, length: int, dim: int, *, W: Weight = Normal(std=0.02)) -> None:
        self.length = check_int("length", length)
        self.dim = check_int("dim", dim)
        self.W = self.weight(W, (self.length, self.dim), "W")

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.features(to_float_tensor(x), self.dim, "batch, time")
        positions = compute_step_positions(x, mask)
        message = f"{escape_braces(repr(self))} got position {{}}, but zero-based positions must be less than length."
        embeddings = self.W[assert_values(positions, positions < self.length, message)]
        return x + apply_mask(embeddings, None if mask is None else to_mask(mask, x, 2))
