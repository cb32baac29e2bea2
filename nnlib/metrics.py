"""Classification metrics. Like a cost, each returns a scalar graph variable over the unmasked positions.

`fit` and `evaluate` compute every metric exactly over the entire data set, even if the metric is not a mean.
"""

from collections.abc import Callable
from typing import Any, Literal, get_args

import pytensor.tensor as T
from pytensor.tensor import TensorVariable

from nnlib._utils.types import TensorLike
from nnlib._utils.validation import check_int
from nnlib.costs import softmax_cross_entropy
from nnlib.ops.assertions import assert_shape, get_shape
from nnlib.ops.classification import Classification, Task, to_ranking_scores
from nnlib.ops.cross_entropy import build_loss_operands, compute_cross_entropy, has_many_classes
from nnlib.ops.labels import select_label_scores, to_class_scores, validate_labels
from nnlib.ops.logits import SIGMOID, find_activation_inputs
from nnlib.ops.masks import apply_mask, assert_has_rows, to_mask
from nnlib.ops.metric_records import (
    build_records,
    compute_roc_areas,
    count_class_decisions,
    divide_or_zero,
    split_columns,
)

__all__ = [
    "ExpOfMean",
    "accuracy",
    "binary_accuracy",
    "f1",
    "perplexity",
    "precision",
    "recall",
    "roc_auc",
    "tag_accuracy",
    "top_k_accuracy",
]

type Average = Literal["binary", "macro", "weighted", "micro"]


def _compute_fraction(is_correct: TensorVariable, mask: TensorVariable | None) -> TensorVariable:
    """Return the float32 mean of `is_correct` over the unmasked positions, or 0 if `mask` is all false.

    The divisor is computed from the data. XLA replaces a constant divisor by its reciprocal, and 41 * (1 / 41) < 1.
    """
    correct_count, incorrect_count = (apply_mask(x.astype("float32"), mask).sum() for x in (is_correct, ~is_correct))
    return divide_or_zero(correct_count, assert_has_rows(correct_count + incorrect_count, is_correct))


def tag_accuracy(tags: TensorLike, labels: TensorLike, mask: TensorLike | None = None) -> TensorVariable:
    """Return the fraction of positions whose predicted id equals the label.

    Parameters
    ----------
    tags : integer tensor of shape (batch, ...)
        The predicted ids, such as the output of `layers.CRF`.
    labels : tensor
        The true ids, in the shape of `tags`.
    mask : tensor, optional
        1 for data and 0 for padding. The shape must match the leading axes of `tags`.

    Returns
    -------
    scalar tensor
        The fraction of the unmasked positions.

    Examples
    --------
    >>> float(nnlib.function([], tag_accuracy([[0, 2]], [[0, 1]]))())
    0.5
    """
    tags = T.as_tensor_variable(tags)
    if tags.dtype.startswith("float"):
        raise TypeError(f"tags must be integer ids, but has dtype {tags.dtype}. For class scores, use accuracy.")
    labels = T.as_tensor_variable(labels)
    labels = assert_shape(labels, get_shape(tags), "Labels of shape {} do not match tags of shape {}.", labels, tags)
    if mask is not None:
        mask = to_mask(mask, tags, min(T.as_tensor_variable(mask).ndim, tags.ndim))
    return _compute_fraction(T.eq(tags, labels), mask)


def top_k_accuracy(
    scores: TensorLike,
    labels: TensorLike,
    mask: TensorLike | None = None,
    *,
    k: int = 5,
    from_logits: bool | None = None,
) -> TensorVariable:
    """Return the fraction of positions whose label is among the `k` highest scores.

    Parameters
    ----------
    scores : tensor of shape (..., classes)
        Logits or probabilities. Ties resolve to the lowest class id, as in argmax.
    labels : tensor of shape (...) or (..., classes)
        Class ids, or distributions, which are reduced to class ids by argmax.
    mask : tensor of shape (...), optional
        1 for data and 0 for padding.
    k : int
        The number of highest scores that count as correct.
    from_logits : bool, optional
        Never required, since logits and probabilities rank the classes equally. If set, `scores` are compared
        directly, without recovering logits.

    Returns
    -------
    scalar tensor
        The fraction of the unmasked positions.

    Examples
    --------
    >>> float(nnlib.function([], top_k_accuracy([[3.0, 2.0, 1.0], [3.0, 2.0, 1.0]], [1, 2], k=2))())
    0.5
    """
    k = check_int("k", k)
    scores = to_class_scores(scores)
    if scores.type.shape[-1] == 1 and find_activation_inputs(scores, SIGMOID):
        raise ValueError("scores has one sigmoid column, but accuracy needs one column per class. Use binary_accuracy.")
    scores = to_ranking_scores(scores, from_logits)
    labels, mask = validate_labels(scores, labels, mask)
    if labels.ndim == scores.ndim:
        labels = labels.argmax(axis=-1)
    if k == 1 and has_many_classes(scores):  # reuses the argmax that the fused loss computes
        _, best_classes = compute_cross_entropy(scores, *build_loss_operands(scores, labels, mask))
        return _compute_fraction(T.eq(best_classes, labels), mask)
    label_score = select_label_scores(scores, labels)[..., None]
    label = labels[..., None]
    classes = T.arange(scores.shape[-1])
    is_outranked = T.switch(classes < label, scores < label_score, scores <= label_score) | T.eq(classes, label)
    return _compute_fraction((~is_outranked).sum(axis=-1) < k, mask)


def accuracy(
    scores: TensorLike, labels: TensorLike, mask: TensorLike | None = None, *, from_logits: bool | None = None
) -> TensorVariable:
    """Return the fraction of positions whose label has the highest score.

    Parameters
    ----------
    scores : tensor of shape (..., classes)
        Logits or probabilities. Ties resolve to the lowest class id, as in argmax.
    labels : tensor of shape (...) or (..., classes)
        Class ids, or distributions, which are reduced to class ids by argmax.
    mask : tensor of shape (...), optional
        1 for data and 0 for padding.
    from_logits : bool, optional
        Never required, since logits and probabilities rank the classes equally. If set, `scores` are compared
        directly, without recovering logits.

    Returns
    -------
    scalar tensor
        The fraction of the unmasked positions.

    Examples
    --------
    >>> float(nnlib.function([], accuracy([[0.1, 0.9], [0.8, 0.2]], [1, 1]))())
    0.5
    """
    return top_k_accuracy(scores, labels, mask, k=1, from_logits=from_logits)


def binary_accuracy(
    scores: TensorLike,
    labels: TensorLike,
    mask: TensorLike | None = None,
    *,
    threshold: float = 0.5,
    from_logits: bool | None = None,
    multilabel: bool | None = None,
) -> TensorVariable:
    """Return the fraction of correct binary decisions.

    Parameters
    ----------
    scores : tensor
        Logits or probabilities of a sigmoid, of any shape, or of a softmax over two classes.
    labels : tensor
        Values in [0, 1] in the shape of `scores`, thresholded at 0.5, or class ids without the class axis.
    mask : tensor, optional
        1 for data and 0 for padding. The shape must match the leading axes of `scores`.
    threshold : float in (0, 1)
        The probability above which class 1 is predicted.
    from_logits : bool, optional
        As for `nnlib.costs.binary_cross_entropy`.
    multilabel : bool, optional
        Whether the last axis indexes independent labels instead of exclusive classes. Required if `labels` have the
        shape of `scores`, and `scores` have two columns and come from neither a sigmoid nor a softmax.

    Returns
    -------
    scalar tensor
        The fraction of the unmasked elements.

    Examples
    --------
    >>> float(nnlib.function([], binary_accuracy([2.0, -1.0], [1, 1]))())
    0.5
    """
    classification = Classification(scores, labels, mask, from_logits, multilabel, is_binary_metric=True)
    is_correct = T.eq(classification.predict_classes(threshold), classification.labels)
    return _compute_fraction(is_correct, classification.mask)


def _check_average(classification: Classification, average: Average, labels: TensorVariable) -> TensorVariable:
    """Validate `average`, and return `labels`. If `average` is "binary", assert that there are two classes."""
    if average not in (choices := get_args(Average.__value__)):
        raise ValueError(f"average must be one of {choices}, but is {average!r}.")
    if average != "binary":
        return labels
    hint = "Pass average='macro', 'weighted' or 'micro'; in fit, with functools.partial."
    return classification.assert_two_classes(labels, "average='binary'", hint)


def _compute_f_score(
    classification: Classification, average: Average, threshold: float | None, recall_share: float
) -> TensorVariable:
    """Return the harmonic mean of precision and recall in which recall has the weight `recall_share`."""
    mask, dtype = classification.mask, classification.dtype
    labels = _check_average(classification, average, classification.labels)
    predictions = classification.predict_classes(threshold)
    if classification.task is Task.MULTILABEL:
        weights, values = build_records([labels, predictions > 0], mask, dtype)
        labels, predictions = split_columns(values)
        hits, predicted, actual = ((weights * x).sum(axis=0) for x in (labels * predictions, predictions, labels))
        is_present = T.ones_like(actual)
    else:
        class_count = 2 if classification.task is Task.BINARY else get_shape(classification.scores)[-1]
        id_bound = T.as_tensor_variable(class_count).astype("int64").copy()
        weights, ids = build_records([labels[..., None], predictions[..., None]], mask, dtype, id_bound)
        hits, predicted, actual = count_class_decisions(weights, ids, id_bound)
        is_present = predicted + actual > 0
    divisors = (1 - recall_share) * predicted + recall_share * actual
    if average == "binary":
        class_weights = T.eq(T.arange(actual.shape[0]), 1)
    else:
        class_weights = {"macro": is_present, "weighted": actual, "micro": divisors}[average]
    return divide_or_zero((class_weights * divide_or_zero(hits, divisors)).sum(), class_weights.sum())


def precision(
    scores: TensorLike,
    labels: TensorLike,
    mask: TensorLike | None = None,
    *,
    average: Average = "binary",
    threshold: float | None = None,
    from_logits: bool | None = None,
    multilabel: bool | None = None,
) -> TensorVariable:
    """Return the fraction of the predictions of a class that are correct::

        precision = TP / (TP + FP)

    Parameters
    ----------
    scores : tensor of shape (...), (..., 1) or (..., classes)
        Logits or probabilities of a sigmoid or a softmax.
    labels : tensor
        Class ids without the class axis, or probabilities in the shape of `scores`, reduced to the likeliest class.
    mask : tensor of shape (...), optional
        1 for data and 0 for padding.
    average : {"binary", "macro", "weighted", "micro"}
        "binary" scores class 1 of two classes. "macro" is the mean over the classes, and "weighted" weights each class
        by its label count. "micro" pools all classes.
    threshold : float in (0, 1), optional
        The probability above which class 1, or an independent label, is predicted. By default, argmax is used.
    from_logits : bool, optional
        As for `nnlib.costs.softmax_cross_entropy`.
    multilabel : bool, optional
        Whether the last axis indexes independent labels instead of exclusive classes. Required if `labels` have
        the shape of `scores`, and `scores` have several columns and come from neither a sigmoid nor a softmax.

    Returns
    -------
    scalar tensor
        The value over the unmasked positions. A class that is never predicted has the value 0.

    Examples
    --------
    >>> float(nnlib.function([], precision([2.0, -1.0, -1.0, -3.0], [1, 1, 1, 0]))().round(3))
    1.0
    """
    classification = Classification(scores, labels, mask, from_logits, multilabel)
    return _compute_f_score(classification, average, threshold, recall_share=0.0)


def recall(
    scores: TensorLike,
    labels: TensorLike,
    mask: TensorLike | None = None,
    *,
    average: Average = "binary",
    threshold: float | None = None,
    from_logits: bool | None = None,
    multilabel: bool | None = None,
) -> TensorVariable:
    """Return the fraction of the labels of a class that are predicted::

        recall = TP / (TP + FN)

    Parameters
    ----------
    scores : tensor of shape (...), (..., 1) or (..., classes)
        Logits or probabilities of a sigmoid or a softmax.
    labels : tensor
        Class ids without the class axis, or probabilities in the shape of `scores`, reduced to the likeliest class.
    mask : tensor of shape (...), optional
        1 for data and 0 for padding.
    average : {"binary", "macro", "weighted", "micro"}
        "binary" scores class 1 of two classes. "macro" is the mean over the classes, and "weighted" weights each class
        by its label count. "micro" pools all classes.
    threshold : float in (0, 1), optional
        The probability above which class 1, or an independent label, is predicted. By default, argmax is used.
    from_logits : bool, optional
        As for `nnlib.costs.softmax_cross_entropy`.
    multilabel : bool, optional
        Whether the last axis indexes independent labels instead of exclusive classes. Required if `labels` have
        the shape of `scores`, and `scores` have several columns and come from neither a sigmoid nor a softmax.

    Returns
    -------
    scalar tensor
        The value over the unmasked positions. A class that has no labels has the value 0.

    Examples
    --------
    >>> float(nnlib.function([], recall([2.0, -1.0, -1.0, -3.0], [1, 1, 1, 0]))().round(3))
    0.333
    """
    classification = Classification(scores, labels, mask, from_logits, multilabel)
    return _compute_f_score(classification, average, threshold, recall_share=1.0)


def f1(
    scores: TensorLike,
    labels: TensorLike,
    mask: TensorLike | None = None,
    *,
    average: Average = "binary",
    threshold: float | None = None,
    from_logits: bool | None = None,
    multilabel: bool | None = None,
) -> TensorVariable:
    """Return the harmonic mean of precision and recall::

        f1 = 2 TP / (2 TP + FP + FN)

    Parameters
    ----------
    scores : tensor of shape (...), (..., 1) or (..., classes)
        Logits or probabilities of a sigmoid or a softmax.
    labels : tensor
        Class ids without the class axis, or probabilities in the shape of `scores`, reduced to the likeliest class.
    mask : tensor of shape (...), optional
        1 for data and 0 for padding.
    average : {"binary", "macro", "weighted", "micro"}
        "binary" scores class 1 of two classes. "macro" is the mean over the classes, and "weighted" weights each class
        by its label count. "micro" pools all classes.
    threshold : float in (0, 1), optional
        The probability above which class 1, or an independent label, is predicted. By default, argmax is used.
    from_logits : bool, optional
        As for `nnlib.costs.softmax_cross_entropy`.
    multilabel : bool, optional
        Whether the last axis indexes independent labels instead of exclusive classes. Required if `labels` have
        the shape of `scores`, and `scores` have several columns and come from neither a sigmoid nor a softmax.

    Returns
    -------
    scalar tensor
        The value over the unmasked positions. A class without true positives has the value 0.

    Examples
    --------
    >>> float(nnlib.function([], f1([2.0, -1.0, -1.0, -3.0], [1, 1, 1, 0]))().round(3))
    0.5
    """
    classification = Classification(scores, labels, mask, from_logits, multilabel)
    return _compute_f_score(classification, average, threshold, recall_share=0.5)


def roc_auc(
    scores: TensorLike,
    labels: TensorLike,
    mask: TensorLike | None = None,
    *,
    average: Average = "binary",
    from_logits: bool | None = None,
    multilabel: bool | None = None,
) -> TensorVariable:
    """Return the area under the ROC curve: the probability that a positive outranks a negative, where ties count half.

    With several classes, each class is compared with all other classes (one versus rest).

    Parameters
    ----------
    scores : tensor of shape (...), (..., 1) or (..., classes)
        Logits or probabilities of a sigmoid or a softmax.
    labels : tensor
        Class ids without the class axis, or probabilities in the shape of `scores`, reduced to the likeliest class.
    mask : tensor of shape (...), optional
        1 for data and 0 for padding.
    average : {"binary", "macro", "weighted", "micro"}
        "binary" scores class 1 of two classes. "macro" is the mean over the classes, and "weighted" weights each class
        by its label count. "micro" pools all classes.
    from_logits : bool, optional
        As for `nnlib.costs.softmax_cross_entropy`.
    multilabel : bool, optional
        Whether the last axis indexes independent labels instead of exclusive classes. Required if `labels` have
        the shape of `scores`, and `scores` have several columns and come from neither a sigmoid nor a softmax.

    Returns
    -------
    scalar tensor
        The area over the unmasked positions, or NaN if an evaluated class has no positives or no negatives.

    Examples
    --------
    >>> float(nnlib.function([], roc_auc([-2.0, 0.5, -1.0, 3.0], [0, 0, 1, 1]))())
    0.75
    """
    classification = Classification(scores, labels, mask, from_logits, multilabel)
    labels = _check_average(classification, average, classification.labels)
    ranking = classification.compute_ranking()
    if classification.task is Task.BINARY:
        fields = [labels[..., None], ranking[..., None]]
    elif classification.task is Task.MULTILABEL:
        fields = [labels, ranking]
    elif average == "binary":
        fields = [labels[..., None], ranking[..., -1:]]
    else:
        fields = [T.eq(labels[..., None], T.arange(ranking.shape[-1])), ranking]
    weights, values = build_records(fields, classification.mask, classification.dtype)
    labels, ranking = split_columns(values)
    positives = weights * labels
    negatives = weights * (1 - labels)
    if average == "micro":
        return compute_roc_areas(*(x.reshape((-1, 1)) for x in (positives, negatives, ranking)))[0]
    areas = compute_roc_areas(positives, negatives, ranking)
    if average != "weighted":
        return areas.mean()
    supports = positives.sum(axis=0)
    return T.switch(supports > 0, supports * areas, 0).sum() / supports.sum()


class ExpOfMean:
    """The metric `exp(mean(logits, labels, mask))`, such as `perplexity`.

    `fit` and `evaluate` average `mean` over all batches before exponentiating.

    Parameters
    ----------
    name : str
        The metric's key in the history.
    mean : callable
        A cost with the signature `mean(logits, labels, mask)`.

    Examples
    --------
    >>> metric = ExpOfMean("perplexity", nnlib.costs.softmax_cross_entropy)
    >>> round(float(nnlib.function([], metric([[0.0, 0.0]], [1]))()), 4)
    2.0
    """

    def __init__(self, name: str, mean: Callable[..., TensorVariable]) -> None:
        self.__name__ = name
        self.mean = mean

    def __call__(
        self, logits: TensorLike, labels: TensorLike, mask: TensorLike | None = None, **options: Any
    ) -> TensorVariable:
        return T.exp(self.mean(logits, labels, mask, **options))


#: `perplexity(logits, labels, mask=None, from_logits=None)` is the exponential of the mean cross-entropy.
perplexity = ExpOfMean("perplexity", softmax_cross_entropy)
