"""The parts shared by losses that have one term for each sequence: masks, log-space sums and the mean."""

import numpy as np
import pytensor.tensor as T
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.types import TensorLike
from nnlib.metadata import get_metadata
from nnlib.ops.graph_utils import make_full, promote_dtype
from nnlib.ops.masks import compute_masked_mean, to_leading_mask

#: A finite substitute for the logarithm of 0 in a subtrahend, since -inf - (-inf) is NaN.
MIN_LOGARITHM = np.float32(-1e30)


def compute_log_ratio(log_numerator: Tensor, log_denominator: Tensor) -> Tensor:
    """Return `log_numerator - log_denominator`, which is -inf if both are -inf."""
    return log_numerator - T.maximum(log_denominator, MIN_LOGARITHM)


def compute_log_sum(x: Tensor, axis: int) -> Tensor:
    """Return log Σ exp(x) over `axis`, which is -inf if all terms are -inf."""
    maximum = x.max(axis=axis, keepdims=True)
    return maximum.squeeze(axis) + T.log(T.exp(compute_log_ratio(x, maximum)).sum(axis=axis))


def widen_half_precision(x: Tensor) -> Tensor:
    """Return the floating-point tensor `x` with at least the precision of float32."""
    return promote_dtype(x, "float32") if x.dtype == "float16" else x


def to_step_mask(mask: TensorLike | None, x: Tensor) -> Tensor | None:
    """Return `mask` as booleans of shape (batch, time), or None. `x` has shape (batch, time, features)."""
    mask = to_leading_mask(mask, x)
    return mask if mask is None or mask.ndim == 2 else T.shape_padright(mask, 2 - mask.ndim) & make_full_mask(x)


def make_full_mask(x: Tensor) -> Tensor:
    """Return a mask without padding for the first two axes of `x`."""
    return make_full([x.shape[0], x.shape[1]], True, "bool")


def compute_sequence_mean(losses: Tensor, mask: Tensor | None, has_unaligned_labels: bool = False) -> Tensor:
    """Return the mean of `losses`, of shape (batch,), over the sequences that have an unmasked time step.

    The metadata tells `fit` and `evaluate` to weight each batch by its number of sequences.
    """
    metadata = get_metadata(losses)
    metadata.is_sequence_loss = True
    metadata.has_unaligned_labels = has_unaligned_labels
    return compute_masked_mean(losses, None if mask is None else mask.any(axis=1))


def find_sequence_losses(value: object) -> list[Tensor]:
    """Return the arguments of `compute_sequence_mean` from which `value` is computed."""
    variables = ancestors([value]) if isinstance(value, Tensor) else ()
    return [variable for variable in variables if get_metadata(variable).is_sequence_loss]


def has_unaligned_labels(value: object) -> bool:
    """Return whether `value` is computed from a loss whose labels do not correspond to time steps."""
    return any(get_metadata(losses).has_unaligned_labels for losses in find_sequence_losses(value))
