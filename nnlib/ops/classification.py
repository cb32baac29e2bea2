"""Conversion of a classifier's scores and labels to predictions and rankings for metrics."""

import math
from enum import Enum, auto

import numpy as np
import pytensor.tensor as T
from pytensor.scalar import upcast
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.types import TensorLike
from nnlib._utils.validation import check_fraction, check_from_logits, check_positive
from nnlib.ops.assertions import assert_condition, assert_shape, assert_values, format_static_shape, get_shape
from nnlib.ops.cross_entropy import build_loss_operands, compute_cross_entropy, has_many_classes
from nnlib.ops.graph_utils import promote_dtype, to_float_tensor
from nnlib.ops.labels import assert_probabilities, validate_labels
from nnlib.ops.logits import SIGMOID, SOFTMAX, find_activation_inputs, recover_logits, resolve_scores
from nnlib.ops.masks import apply_mask, to_mask
from nnlib.ops.probability_losses import RankingScores

_PROBABILITY_TOLERANCE = 1e-6


class Task(Enum):
    """The type of classification task, which determines the interpretation of the scores."""

    BINARY = auto()  # each element is the score of class 1 at one position
    MULTICLASS = auto()  # the last axis indexes mutually exclusive classes
    MULTILABEL = auto()  # the last axis indexes independent labels


def to_ranking_scores(scores: Tensor, from_logits: bool | None) -> Tensor:
    """Return values with the same class ranking as `scores` at each position, without ties from rounding."""
    check_from_logits(from_logits)
    if from_logits is None and (logits := recover_logits(scores, SOFTMAX)) is not None:
        return RankingScores.apply(scores, logits)
    return scores


def _infer_task(
    scores: Tensor, labels: Tensor, mask: Tensor | None, multilabel: bool | None, is_binary_metric: bool
) -> Task:
    if multilabel:
        return Task.MULTILABEL
    if scores.type.shape[-1] == 1:
        return Task.BINARY
    if labels.ndim != scores.ndim or (find_activation_inputs(scores, SOFTMAX) and scores.ndim > 1):
        return Task.MULTICLASS
    if scores.ndim == 1 or (mask is not None and mask.ndim == scores.ndim):
        return Task.BINARY
    if multilabel is not None:
        return Task.MULTICLASS
    if find_activation_inputs(scores, SIGMOID):
        return Task.MULTILABEL
    if is_binary_metric and scores.type.shape[-1] != 2:  # a binary metric accepts at most two exclusive classes
        return Task.BINARY
    raise ValueError(
        f"The labels have the shape of the scores, {format_static_shape(scores)}, so they could be one-hot classes or "
        "independent labels. Pass multilabel=False or multilabel=True; in fit, with functools.partial."
    )


def _compute_class_log_odds(logits: Tensor) -> Tensor:
    """Return log(p / (1 - p)) for p = softmax(logits), without the rounding of p to 0 or 1."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    is_best = T.eq(T.arange(logits.shape[-1]), logits.argmax(axis=-1)[..., None])
    exponentials = T.exp(shifted)
    others = T.logsumexp(T.switch(is_best, np.asarray(-np.inf, logits.dtype), shifted), axis=-1, keepdims=True)
    return shifted - T.switch(is_best, others, T.log(exponentials.sum(axis=-1, keepdims=True) - exponentials))


class Classification:
    """The validated arguments of a classification metric. `is_binary_metric` implies at most two classes.

    Attributes
    ----------
    labels
        Class ids for `Task.MULTICLASS`, and otherwise booleans in the shape of `scores`.
    mask
        Booleans on the leading axes of `labels`, or None.
    """

    def __init__(
        self,
        scores: TensorLike,
        labels: TensorLike,
        mask: TensorLike | None,
        from_logits: bool | None,
        multilabel: bool | None,
        is_binary_metric: bool = False,
    ) -> None:
        check_from_logits(from_logits)
        self.scores = scores = to_float_tensor(scores)
        if scores.ndim < (2 if multilabel else 1):
            raise ValueError(f"Scores of shape {format_static_shape(scores)} lack an axis of rows or of labels.")
        labels = T.as_tensor_variable(labels)
        mask = None if mask is None else T.as_tensor_variable(mask)
        self.task = _infer_task(scores, labels, mask, multilabel, is_binary_metric)
        self.dtype = upcast(scores.dtype, "float32")
        self._from_logits = from_logits
        if self.task is Task.MULTICLASS:
            labels, self.mask = validate_labels(scores, labels, mask)
            self.labels = labels.argmax(axis=-1) if labels.ndim == scores.ndim else labels
            return
        if self.task is Task.BINARY and labels.ndim == scores.ndim - 1:
            labels = labels[..., None]
        message = "Labels of shape {} do not match binary scores of shape {}."
        labels = assert_shape(labels, get_shape(scores), message, labels, scores)
        self.mask = None if mask is None else to_mask(mask, scores, min(mask.ndim, scores.ndim))
        labels = apply_mask(labels, self.mask)
        message = "Binary labels must lie between 0 and 1, but one is {}."
        self.labels = assert_values(labels, (labels >= 0) & (labels <= 1), message) > 0.5

    def assert_two_classes(self, x: Tensor, subject: str, hint: str) -> Tensor:
        """Return `x`, asserting that the task has two classes. The error message includes `subject` and `hint`."""
        message = f"{subject} needs two classes, but the scores have {{}} classes or labels. {hint}"
        class_count = get_shape(self.scores)[-1]
        if self.task is Task.BINARY or (self.task is Task.MULTICLASS and class_count == 2):
            return x
        if self.task is Task.MULTILABEL or isinstance(class_count, int):
            raise ValueError(message.format(self.scores.type.shape[-1] or "several"))
        return assert_condition(x, T.eq(class_count, 2), message, class_count)

    def predict_classes(self, threshold: float | None) -> Tensor:
        """Return the predicted class for each element of `labels`, or -1 where a score is NaN."""
        if self.task is Task.MULTICLASS and threshold is None:
            scores = to_ranking_scores(self.scores, self._from_logits)
            if has_many_classes(scores):  # reuse the argmax that the fused loss computes
                return compute_cross_entropy(scores, *build_loss_operands(scores, self.labels, self.mask))[1]
            return T.switch(T.isnan(scores).any(axis=-1), -1, scores.argmax(axis=-1))
        limit = 0.5 if threshold is None else check_fraction("threshold", check_positive("threshold", threshold))
        scores, logits = self._resolve_scores()
        if scores is None:
            scores = self._compute_log_odds(logits)
            limit = math.log(limit / (1 - limit))
        if self.task is Task.MULTICLASS:
            scores = self.assert_two_classes(scores, "threshold", "Omit it to predict the best class.")[..., -1]
        return T.switch(T.isnan(scores), -1, scores > promote_dtype(T.constant(limit, dtype=self.dtype), scores.dtype))

    def compute_ranking(self) -> Tensor:
        """Return values that rank the positions by class probability, even if the probability rounds to 0 or 1."""
        probabilities, logits = self._resolve_scores()
        if logits is None:
            return probabilities
        log_odds = self._compute_log_odds(logits)
        if probabilities is None:
            return log_odds
        # As in `ops.probability_losses`, ignore `logits` if a graph replacement has changed `probabilities`.
        tolerance = max(_PROBABILITY_TOLERANCE, 4 * float(np.finfo(probabilities.dtype).eps))
        is_consistent = abs(probabilities - T.sigmoid(log_odds)) <= tolerance
        return T.switch(is_consistent, log_odds, T.log(probabilities) - T.log1p(-probabilities))

    def _compute_log_odds(self, logits: Tensor) -> Tensor:
        logits = promote_dtype(logits, self.dtype)
        return _compute_class_log_odds(logits) if self.task is Task.MULTICLASS else logits

    def _resolve_scores(self) -> tuple[Tensor | None, Tensor | None]:
        activation = SOFTMAX if self.task is Task.MULTICLASS else SIGMOID
        probabilities, logits = resolve_scores(self.scores, self._from_logits, activation, self.mask)
        if logits is None:
            return assert_probabilities(apply_mask(probabilities, self.mask)), None
        return probabilities, logits
