"""The base class of convolution, pooling and resampling: argument validation, input checks and mask propagation."""

from abc import abstractmethod

import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.validation import check_int
from nnlib.layers.base import Layer
from nnlib.metadata import get_metadata
from nnlib.ops.assertions import assert_condition, escape_braces, get_shape
from nnlib.ops.convolution import WindowSpec
from nnlib.ops.graph_utils import to_float_tensor
from nnlib.ops.mask_propagation import set_output_mask
from nnlib.ops.masks import apply_mask, left_align, left_align_mask, to_leading_mask

type Sizes = int | tuple[int, ...]  # one value for all spatial axes, or one per axis

_AXIS_NAMES_BY_RANK = {1: "batch, time", 2: "batch, height, width", 3: "batch, depth, height, width"}


class SlidingWindowLayer(Layer):
    """The base class of layers that slide a window over the `rank` spatial axes of (batch, ..., channels)."""

    mixes_steps = True
    rank: int
    n_in: int | None = None
    n_out: int | None = None

    @abstractmethod
    def get_window_specs(self) -> tuple[WindowSpec, ...]:
        """Return one `WindowSpec` per spatial axis."""

    @abstractmethod
    def apply_window_op(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Return the output for `x`, which is already validated and is zero at masked positions."""

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        specs = self.get_window_specs()
        x = self._validate_input(to_float_tensor(x))
        input_mask = to_leading_mask(mask, x)
        output_mask = input_mask
        x = apply_mask(x, input_mask)
        preserves_positions = all(
            (spec.stride, spec.input_dilation, spec.before + spec.after) == (1, 1, spec.dilated_size - 1)
            for spec in specs
        )
        if input_mask is not None and input_mask.ndim > 1 and not preserves_positions:
            if self.rank > 1:
                raise ValueError(
                    f"{self!r} changes the image size, so mask must have shape (batch,), not one value per pixel."
                )
            # Left-align the sequences, so that their windows do not depend on the position of the padding.
            lengths = input_mask.sum(axis=1, keepdims=True)
            x = left_align(x, input_mask)
            input_mask = left_align_mask(input_mask)
            output_mask = (T.arange(specs[0].count_windows(x.shape[1])) < specs[0].count_windows(lengths)) & (
                lengths > 0
            )
        batch, *lengths, channels = x.type.shape
        output_lengths = (length and spec.count_windows(length) for spec, length in zip(specs, lengths, strict=True))
        output = T.specify_shape(
            apply_mask(self.apply_window_op(x, input_mask), output_mask),
            (batch, *output_lengths, self.n_out or channels),
        )
        get_metadata(output).is_non_causal = self._is_non_causal()
        return set_output_mask(output, mask, mask if output_mask is input_mask else output_mask)

    def expand_sizes(self, name: str, value: Sizes, minimum: int = 1) -> tuple[int, ...]:
        values = tuple(value) if isinstance(value, tuple | list) else (value,) * self.rank
        if len(values) != self.rank:
            raise ValueError(
                f"{type(self).__name__} expected {name} to be an integer or {self.rank} integers, but got {value}."
            )
        return tuple(check_int(name, size, minimum) for size in values)

    def _is_non_causal(self) -> bool:
        return any(spec.before < spec.dilated_size - 1 or spec.stride > 1 for spec in self.get_window_specs())

    def _validate_input(self, x: Tensor) -> Tensor:
        x = self.features(x, self.n_in, _AXIS_NAMES_BY_RANK[self.rank])
        message = f"{escape_braces(repr(self))} requires at least one position on each axis, but got shape {{}}."
        x = assert_condition(x, T.all(x.shape[1:-1] > 0), message, x.shape)
        specs = self.get_window_specs()
        window_counts = [spec.count_windows(length) for spec, length in zip(specs, get_shape(x)[1:], strict=False)]
        message = f"{escape_braces(repr(self))}: the window is larger than the padded input, for input of shape {{}}."
        return assert_condition(x, T.all(T.as_tensor_variable(window_counts) > 0), message, x.shape)
