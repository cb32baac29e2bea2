"""Conversion of the argument `class_weight` of `fit` to a weight for each class and each position."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pytensor.tensor as T
from numpy.typing import ArrayLike, NDArray
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.nest import is_nested
from nnlib._utils.types import Shape
from nnlib._utils.validation import to_numeric_array
from nnlib.costs import binary_cross_entropy, softmax_cross_entropy
from nnlib.ops.assertions import assert_ids, assert_values
from nnlib.ops.graph_utils import promote_dtype
from nnlib.ops.logits import SIGMOID, SOFTMAX, find_activation_inputs
from nnlib.ops.masks import apply_mask
from nnlib.training.data import Batches, Stream
from nnlib.training.weights import PositionWeights, compute_mean_weight, multiply_leading_axes, sum_over_data
from nnlib.variables import shared

type ClassWeight = str | Mapping[int, float] | ArrayLike


class ClassLabels:
    """The targets `y` of a classifier, and their `mask`.

    `y` contains class ids if `has_ids`, and otherwise distributions over `class_count` classes on its last axis.
    """

    def __init__(self, y: Tensor, mask: Tensor | None, class_count: int, has_ids: bool) -> None:
        self.class_count = class_count
        self._mask = mask
        self._has_ids = has_ids
        self._y = apply_mask(y, mask)
        if has_ids:
            ids = assert_ids(self._y, class_count, "Got label {}, but the classes run from 0 to {}.")
            self._y = T.clip(ids, 0, class_count - 1)  # `sum_over_data` skips the assertion

    @classmethod
    def from_binary_targets(cls, y: Tensor, mask: Tensor | None, dtype: str) -> "ClassLabels":
        """Return two-class labels from `y`, the probability of class 1."""
        y = promote_dtype(apply_mask(y, mask), dtype)
        y = assert_values(
            y, (y >= 0) & (y <= 1), "With class_weight, binary targets must lie in [0, 1], but one is {}."
        )
        return cls(T.stack([1 - y, y], axis=-1), mask, 2, has_ids=False)

    def check_target_shape(self, shape: Shape) -> None:
        """Raise if targets of `shape` are read as distributions, but their last axis is not `class_count` long."""
        if not self._has_ids and self._y.type.shape[-1] != self.class_count != shape[-1]:
            raise ValueError(
                f"Y has shape {shape}, but the output has {self.class_count} classes. "
                f"Pass class ids of shape {shape[:-1]}, or one probability for each class."
            )

    def build_weights(self, class_weights: NDArray, sample_weights: Tensor | None) -> Tensor:
        """Return `class_weights[label] * sample_weights` per position, or the expected value for soft labels."""
        table = shared(class_weights, "class_weight", trainable=False)  # a constant would force recompilation
        weights = table[self._y] if self._has_ids else (promote_dtype(self._y, table.dtype) * table).sum(axis=-1)
        if sample_weights is None:
            return weights
        message = "sample_weight of shape {} does not match labels of shape {}."
        return multiply_leading_axes(sample_weights, weights, message)

    def compute_balanced_weights(self, sample_weights: Tensor | None, data: Batches, dtype: str) -> NDArray:
        """Return weights that equalize the total weight of the classes in `data`. Absent classes have the weight 1."""
        if isinstance(data, Stream):
            raise TypeError(
                "class_weight='balanced' counts the labels in advance, but X is an iterable. Pass a dict of weights."
            )
        positions = PositionWeights(self.build_weights(np.ones(self.class_count, dtype), sample_weights), self._mask)
        values = positions.values.astype("float64")
        if self._has_ids:
            totals = T.zeros((self.class_count,), "float64")[self._y.ravel()].inc(values.ravel())
        else:
            totals = (values[..., None] * self._y).sum(axis=tuple(range(values.ndim)))
        compute_mean_weight(positions, data)  # raises for invalid sample weights
        (class_totals,) = sum_over_data([totals], data)
        is_present = class_totals > 0
        return np.divide(
            class_totals.sum() / is_present.sum(), class_totals, np.ones(self.class_count), where=is_present
        )


def find_class_labels(output: Any, y: Any, mask: Tensor | None, loss: object, dtype: str) -> ClassLabels:
    """Return `y` as the `ClassLabels` that index `class_weight`. The encoding is inferred from `output` and `loss`."""
    if y is None or is_nested(y) or is_nested(output):
        raise TypeError("class_weight needs one array of labels Y for each output of the model.")
    size = output.type.shape[-1]
    is_softmax = loss is softmax_cross_entropy or find_activation_inputs(output, SOFTMAX)
    is_sigmoid = loss is binary_cross_entropy or find_activation_inputs(output, SIGMOID)
    if not is_softmax and (size == 1 or output.ndim == 1 or (is_sigmoid and y.ndim == output.ndim)):
        is_column = size == 1 and y.ndim == output.ndim > 1
        return ClassLabels.from_binary_targets(y[..., 0] if is_column else y, mask, dtype)
    has_ids = y.ndim == output.ndim - 1
    if not has_ids and not (is_softmax and y.ndim == output.ndim):
        raise ValueError(
            "class_weight needs a softmax or binary classifier, but the classes in Y cannot be inferred from "
            "the output or the loss. Pass class ids as Y, or pass sample_weight."
        )
    if size is None:
        raise ValueError("class_weight needs the number of classes. Set the output's last size by T.specify_shape.")
    return ClassLabels(y, mask, size, has_ids)


def resolve_class_weight(class_weight: ClassWeight, class_count: int, balance: Callable[[], NDArray]) -> NDArray:
    """Return the weight of each class. If `class_weight` is "balanced", return `balance()`."""
    if isinstance(class_weight, str):
        if class_weight != "balanced":
            raise ValueError(f"class_weight must be 'balanced', a dict or an array, but is {class_weight!r}.")
        return balance()
    if hasattr(class_weight, "iloc"):  # a pandas Series, indexed by class id
        class_weight = class_weight.to_dict()  # type: ignore[union-attr]
    if isinstance(class_weight, Mapping):
        _check_class_ids(class_weight, class_count)
        class_weight = [class_weight.get(class_id, 1) for class_id in range(class_count)]
    weights = to_numeric_array(class_weight, "class_weight").astype(np.float64)
    if weights.shape != (class_count,):
        raise ValueError(
            f"class_weight has shape {weights.shape}, but needs one weight for each of {class_count} classes."
        )
    if not (is_valid := np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"class_weight must be finite and 0 or more, but one is {weights[~is_valid][0]}.")
    return weights


def _check_class_ids(keys: Iterable[object], class_count: int) -> None:
    for key in keys:
        if not isinstance(key, Real | np.bool_) or key not in range(class_count):
            raise ValueError(f"class_weight has the key {key!r}, but the class ids run from 0 to {class_count - 1}.")
