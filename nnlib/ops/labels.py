"""Validation of class scores, labels and probabilities, and logarithms whose gradients are finite at 0."""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.types import TensorLike
from nnlib.ops.assertions import assert_condition, assert_ids, assert_shape, assert_values, get_shape
from nnlib.ops.graph_utils import promote_dtype, to_float_tensor
from nnlib.ops.masks import apply_mask, to_mask

_SUM_TOLERANCE = 0.015  # tolerates distributions that are stored in float16 or rounded, such as [0.33, 0.33, 0.33]


def to_class_scores(scores: TensorLike) -> Tensor:
    """Return `scores` as a floating-point tensor. Raise `ValueError` if `scores` has no class axis."""
    scores = to_float_tensor(scores)
    if scores.ndim == 0:
        raise ValueError("Class scores need an axis of classes, but are a scalar.")
    return scores


def to_class_weights(class_weights: TensorLike | Mapping[int, float], class_count: int | Tensor) -> Tensor:
    """Return `class_weights` as a vector. A dict maps class ids to weights; omitted classes default to 1."""
    if hasattr(class_weights, "iloc"):  # a pandas Series, such as 1 / labels.value_counts()
        class_weights = class_weights.to_dict()  # type: ignore[union-attr]
    if not isinstance(class_weights, Mapping):
        return to_float_tensor(class_weights)
    class_ids = np.array(list(class_weights))
    if class_ids.ndim != 1 or class_ids.dtype.kind not in "biuf":
        raise TypeError(f"The keys of class_weights must be class ids, but are {list(class_weights)}.")
    message = "class_weights has the key {}, but the class ids run from 0 to {}."
    indices = assert_ids(T.constant(class_ids), class_count, message)
    weights = to_float_tensor(np.array(list(class_weights.values()), "float32"))
    return T.ones((class_count,), weights.dtype)[indices].set(weights)


def validate_labels(scores: Tensor, labels: TensorLike, mask: TensorLike | None) -> tuple[Tensor, Tensor | None]:
    """Return `labels`, validated as one class id or distribution per row of `scores`, and `mask` as booleans.

    Masked labels may have any value, and are set to 0.
    """
    labels = T.as_tensor_variable(labels)
    message = (
        "Labels of shape {} do not match class scores of shape {}. "
        "Give one class id, or one row of class probabilities, for each row of scores."
    )
    sizes = get_shape(scores)
    is_distribution = labels.ndim == scores.ndim
    labels = assert_shape(labels, sizes if is_distribution else sizes[:-1], message, labels, scores)
    if mask is not None:
        mask = to_mask(mask, scores, scores.ndim - 1)
    labels = apply_mask(labels, mask)
    if is_distribution:
        return _assert_distributions(promote_dtype(labels, scores.dtype), mask), mask
    return assert_ids(labels, sizes[-1], "Got label {}, but the classes run from 0 to {}."), mask


def _assert_distributions(labels: Tensor, mask: Tensor | None) -> Tensor:
    prefix = "Labels with the shape of the class scores are probabilities, "
    labels = assert_values(labels, labels >= 0, prefix + "but one is {}.")
    sums = labels.sum(axis=-1)
    is_valid = abs(sums - 1) <= _SUM_TOLERANCE
    message = prefix + "but one row sums to {}, not 1. For several labels in a row, use binary_cross_entropy."
    return assert_condition(labels, is_valid if mask is None else is_valid | ~mask, message, sums)


def select_label_scores(scores: Tensor, labels: Tensor) -> Tensor:
    """Return `scores` at the index `labels` in each row. Unlike a gather, a comparison fuses with adjacent nodes."""
    return T.switch(T.eq(T.arange(scores.shape[-1]), labels[..., None]), scores, 0).sum(axis=-1)


_RANGE_TOLERANCE = 1e-3  # tolerates an epsilon that was added to a probability of 1


def assert_probabilities(x: Tensor, subject: str = "With from_logits=False the scores") -> Tensor:
    """Return `x`, asserting that its values are in [0, 1]. NaN is accepted, and is reported as for any other cost."""
    message = subject + " must lie between 0 and 1, but one is {}."
    x = assert_values(x, ~((x < 0) | (x > 1 + _RANGE_TOLERANCE)), message)
    return T.switch(x > 1, np.ones((), x.dtype), x)


def compute_log_probabilities(x: Tensor) -> Tensor:
    """Return log(x), with a gradient of 0 where `x` is 0."""
    is_zero = T.eq(x, 0)
    return T.switch(is_zero, np.asarray(-np.inf, x.dtype), T.log(T.switch(is_zero, np.ones((), x.dtype), x)))


def multiply_logarithms(factors: Tensor, logarithms: Tensor) -> Tensor:
    """Return `factors * logarithms`, with 0 · inf defined as 0."""
    return factors * T.switch(T.eq(factors, 0) & T.isinf(logarithms), 0, logarithms)
