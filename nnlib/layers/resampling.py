"""Upsampling and reflection padding, which compute each output position from the positions of the input."""

from abc import abstractmethod
from collections.abc import Sequence

import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.validation import check_choice, check_int
from nnlib.layers.sliding_window import Sizes, SlidingWindowLayer
from nnlib.ops.convolution import WindowSpec
from nnlib.ops.graph_utils import promote_dtype

type Padding = int | Sequence[int | Sequence[int]]


def _take_positions(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Index `axis` of `x` by `indices`, of shape (positions,), or (batch, positions) if `axis` is 1."""
    if indices.ndim == 2:
        return x[T.arange(x.shape[0])[:, None], indices]
    return x[(*[slice(None)] * axis, indices)]


class _Resampling(SlidingWindowLayer):
    """The base class of layers that resize each spatial axis in turn. A `WindowSpec` gives each output size."""

    @abstractmethod
    def _resample_axis(self, x: Tensor, axis: int, output_indices: Tensor, length: Tensor) -> Tensor:
        """Return `x` resized along `axis`. `length` is a scalar, or each sequence's length, of shape (batch, 1)."""

    def apply_window_op(self, x: Tensor, mask: Tensor | None) -> Tensor:
        sizes = x.shape
        for axis, spec in enumerate(self.get_window_specs(), 1):
            if spec == WindowSpec(1):
                continue
            # `apply` passes a mask of positions only for left-aligned sequences. Their lengths may be 0.
            length = sizes[axis] if mask is None or mask.ndim == 1 else T.maximum(mask.sum(axis=1, keepdims=True), 1)
            x = self._resample_axis(x, axis, T.arange(spec.count_windows(sizes[axis])), length)
        return x


class _Upsampling(_Resampling):
    def __init__(self, scale: Sizes = 2, mode: str = "nearest", *, align_corners: bool = False) -> None:
        self.scale = self.expand_sizes("scale", scale)
        self.mode = check_choice("mode", mode, ["nearest", "linear"])
        self.align_corners = bool(align_corners)
        if self.align_corners and mode != "linear":
            raise ValueError(f"align_corners=True requires mode='linear', but mode is {mode!r}.")

    def get_window_specs(self) -> tuple[WindowSpec, ...]:
        return tuple(WindowSpec(scale, before=scale - 1, after=scale - 1, input_dilation=scale) for scale in self.scale)

    def _is_non_causal(self) -> bool:
        return self.mode == "linear"

    def _resample_axis(self, x: Tensor, axis: int, output_indices: Tensor, length: Tensor) -> Tensor:
        scale = self.scale[axis - 1]
        if self.mode == "nearest":
            return T.repeat(x, scale, axis=axis)
        # Each input coordinate is a ratio of integers, because float32 coordinates are inexact on a long axis.
        if self.align_corners:
            numerators = output_indices * (length - 1)
            denominator = length * scale - 1
        else:
            numerators = T.maximum(2 * output_indices + 1 - scale, 0)
            denominator = 2 * scale
        lower, upper = (
            _take_positions(x, T.minimum(numerators // denominator + offset, length - 1), axis) for offset in (0, 1)
        )
        weights = T.shape_padright(promote_dtype(numerators % denominator / denominator, x.dtype), x.ndim - 1 - axis)
        return (1 - weights) * lower + weights * upper


class Upsample1D(_Upsampling):
    """Upsample sequences, from (batch, time, channels) to (batch, time · scale, channels).

    Linear interpolation computes output `i` at this input coordinate, clamped to the sequence::

        (i + 1/2) / scale - 1/2                  (align_corners=False)
        i · (time - 1) / (time · scale - 1)      (align_corners=True)

    With a mask, the output for each sequence equals its output without padding.

    Parameters
    ----------
    scale : int
        The factor by which the length increases.
    mode : str
        "nearest" repeats each position, and "linear" interpolates between adjacent positions.
    align_corners : bool
        Whether the first and last outputs are at the first and last inputs. It requires `mode="linear"`.

    Examples
    --------
    >>> nnlib.predict(Upsample1D(2, "linear"), [[[0.0], [4.0]]]).ravel().tolist()
    [0.0, 1.0, 3.0, 4.0]
    """

    rank = 1


class Upsample2D(_Upsampling):
    """Upsample images of shape (batch, height, width, channels), along each axis as `Upsample1D` does.

    Parameters
    ----------
    scale : int or pair of int
        The factors by which the height and the width increase.
    mode : str
        "nearest" repeats each pixel, and "linear" is bilinear interpolation.
    align_corners : bool
        Whether the corner pixels of the input and the output coincide. It requires `mode="linear"`.

    Examples
    --------
    >>> Upsample2D((2, 3))(np.ones((2, 4, 4, 3), "float32")).type.shape
    (2, 8, 12, 3)
    """

    rank = 2


class Upsample3D(_Upsampling):
    """Upsample volumes of shape (batch, depth, height, width, channels), along each axis as `Upsample1D` does.

    Parameters
    ----------
    scale : int or triple of int
        The factors by which the depth, the height and the width increase.
    mode : str
        "nearest" repeats each voxel, and "linear" is trilinear interpolation.
    align_corners : bool
        Whether the corner voxels of the input and the output coincide. It requires `mode="linear"`.

    Examples
    --------
    >>> Upsample3D((1, 2, 2))(np.ones((2, 4, 4, 4, 3), "float32")).type.shape
    (2, 4, 8, 8, 3)
    """

    rank = 3


class _ReflectionPadding(_Resampling):
    def __init__(self, padding: Padding) -> None:
        axis_paddings: Sequence[Padding] = padding if isinstance(padding, tuple | list) else [padding] * self.rank
        if self.rank == 1 and len(axis_paddings) == 2:
            axis_paddings = [padding]
        pairs = [pair if isinstance(pair, tuple | list) else (pair, pair) for pair in axis_paddings]
        if [len(pair) for pair in pairs] != [2] * self.rank:
            raise ValueError(
                f"{type(self).__name__} expected padding to be an integer, or an integer or a pair (before, after) for "
                f"each of its {self.rank} spatial axes, but got {padding}."
            )
        self.before = tuple(check_int("padding", before, minimum=0) for before, _ in pairs)
        self.after = tuple(check_int("padding", after, minimum=0) for _, after in pairs)

    def get_window_specs(self) -> tuple[WindowSpec, ...]:
        pairs = zip(self.before, self.after, strict=True)
        return tuple(WindowSpec(1, before=before, after=after) for before, after in pairs)

    def _is_non_causal(self) -> bool:
        return any(self.before)

    def _resample_axis(self, x: Tensor, axis: int, output_indices: Tensor, length: Tensor) -> Tensor:
        period = T.maximum(2 * (length - 1), 1)
        phases = abs(output_indices - self.before[axis - 1]) % period
        return _take_positions(x, T.minimum(phases, period - phases), axis)


class ReflectionPad1D(_ReflectionPadding):
    """Pad sequences of shape (batch, time, channels) by reflecting them about their first and last steps.

    The reflection repeats if the padding is not shorter than the sequence, as in `numpy.pad`. With a mask, each
    sequence is reflected about its own first and last unmasked steps.

    Parameters
    ----------
    padding : int or pair of int
        The number of steps added on each side, or the pair (before, after).

    Examples
    --------
    >>> nnlib.predict(ReflectionPad1D((2, 1)), [[[1.0], [2.0], [3.0]]]).ravel().tolist()
    [3.0, 2.0, 1.0, 2.0, 3.0, 2.0]
    """

    rank = 1


class ReflectionPad2D(_ReflectionPadding):
    """Pad images of shape (batch, height, width, channels), along each axis as `ReflectionPad1D` does.

    Parameters
    ----------
    padding : int or tuple
        The number of pixels added on each side, or a tuple (height, width) of integers or of pairs (before, after).

    Examples
    --------
    >>> ReflectionPad2D((1, (0, 3)))(np.ones((2, 4, 4, 3), "float32")).type.shape
    (2, 6, 7, 3)
    """

    rank = 2


class ReflectionPad3D(_ReflectionPadding):
    """Pad volumes of shape (batch, depth, height, width, channels), along each axis as `ReflectionPad1D` does.

    Parameters
    ----------
    padding : int or tuple
        The number of voxels added on each side, or a tuple (depth, height, width) of integers or of pairs
        (before, after).

    Examples
    --------
    >>> ReflectionPad3D(1)(np.ones((2, 4, 4, 4, 3), "float32")).type.shape
    (2, 6, 6, 6, 3)
    """

    rank = 3
