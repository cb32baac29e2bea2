"""Per-position weights of a batch, and their sums over the data set."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pytensor.tensor as T
from numpy.typing import NDArray
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable as Tensor

from nnlib.ops.assertions import assert_shape, assert_values, get_shape
from nnlib.ops.masks import apply_mask
from nnlib.training.data import Batches, Stream
from nnlib.training.interpreter import Interpreter

_CHUNK_ELEMENTS = 2**22


def multiply_leading_axes(first: Tensor, second: Tensor, message: str) -> Tensor:
    """Return `first * second`, with the lower-rank operand aligned to the leading axes of the other operand."""
    short, long = sorted((first, second), key=lambda x: x.ndim)
    short = assert_shape(short, get_shape(long)[: short.ndim], message, first, second)
    return T.shape_padright(short, long.ndim - short.ndim) * long


class PositionWeights:
    """Weights on the leading axes of a batch, with the padding `mask`, which may be None.

    Attributes
    ----------
    values
        `weights` broadcast against `mask`, with 0 at padding.
    total, count
        The sum of `values`, and the number of unmasked positions.
    unnormalized
        `weights` in their original shape, with 0 at padding.
    normalized
        `unnormalized`, scaled to a mean of 1 over the unmasked positions. The value is 1 at padding, and at all
        positions if `total` is 0.
    """

    def __init__(self, weights: Tensor, mask: Tensor | None) -> None:
        ones = T.ones_like(weights)
        is_unmasked = ones
        if mask is not None:
            message = "Weights of shape {} do not match the targets' mask of shape {}."
            is_unmasked = multiply_leading_axes(ones, T.neq(mask, 0), message)
        is_used = is_unmasked.max(axis=tuple(range(weights.ndim, is_unmasked.ndim))) > 0
        weights = apply_mask(weights, is_used)
        weights = assert_values(
            weights, (weights >= 0) & (weights < np.inf), "sample_weight must be finite and 0 or more, but one is {}."
        )
        self.unnormalized = weights
        self.values = T.shape_padright(weights, is_unmasked.ndim - weights.ndim) * is_unmasked
        self.total = self.values.sum()
        self.count = is_unmasked.sum()
        has_weight = self.total > 0
        scale = is_used.astype(weights.dtype).sum() / T.switch(has_weight, weights.sum(), 1)
        self.normalized = T.switch(is_used & has_weight, weights * scale, 1)


def sum_over_data(variables: Sequence[Tensor], data: Batches) -> list[NDArray]:
    """Return the sum of each of `variables` over all rows of `data`, evaluated with NumPy to avoid compilation."""

    def get_leaf_value(arrays: dict[str, NDArray], rows: slice, leaf: Variable) -> NDArray:
        return leaf.get_value() if hasattr(leaf, "get_value") else np.asarray(arrays[leaf.name][rows], leaf.dtype)

    totals = [np.zeros(())] * len(variables)
    for arrays in data.groups:
        step = 1 + _CHUNK_ELEMENTS // max(1, *(array[0].size for array in arrays.values()))
        for start in range(0, len(next(iter(arrays.values()))), step):
            interpreter = Interpreter((), partial(get_leaf_value, arrays, slice(start, start + step)))
            with np.errstate(all="ignore"):
                totals = [total + interpreter.evaluate(x) for total, x in zip(totals, variables, strict=True)]
    return totals


def compute_mean_weight(weights: PositionWeights, data: Batches) -> float:
    """Return the mean of `weights` over the unmasked positions of `data`, or 1 if `data` is an iterable."""
    if isinstance(data, Stream):
        return 1.0
    total, count, invalid_count = sum_over_data([weights.total, weights.count, (weights.values < 0).sum()], data)
    if invalid_count or not np.isfinite(total):
        raise ValueError(
            f"sample_weight must be finite and 0 or more, but has {int(invalid_count)} negative values "
            f"and the sum {total}."
        )
    check_total_weight(float(total))
    return float(total / count)


def check_total_weight(total: float) -> None:
    if total == 0:
        raise ValueError(
            "The weights of all unmasked positions are zero, so a weighted mean is undefined. "
            "sample_weight and class_weight must leave a positive weight for at least one."
        )
