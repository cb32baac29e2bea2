"""Cost functions. Each returns a scalar graph variable: a mean over positions or sequences, or a penalty.

A mask is 1 for data and 0 for padding. Values at padded positions have no effect, in any argument, and a fully
padded batch has the cost 0.
"""

import math
from collections.abc import Callable, Iterable, Mapping

import pytensor.tensor as T
from numpy.typing import ArrayLike
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from nnlib._utils.types import TensorLike
from nnlib._utils.validation import check_fraction, check_int, check_non_negative, check_positive
from nnlib.ops.assertions import assert_condition, assert_shape, assert_values, get_shape
from nnlib.ops.cross_entropy import BinaryLoss, build_loss_operands, compute_cross_entropy, has_many_classes
from nnlib.ops.ctc import compute_ctc_losses, split_label_pair
from nnlib.ops.graph_utils import promote_dtype, to_float_tensor
from nnlib.ops.labels import (
    assert_probabilities,
    compute_log_probabilities,
    multiply_logarithms,
    select_label_scores,
    to_class_scores,
    to_class_weights,
    validate_labels,
)
from nnlib.ops.logits import SIGMOID, SOFTMAX, resolve_scores
from nnlib.ops.masks import apply_mask, compute_masked_mean, to_mask
from nnlib.ops.probability_losses import LogitVariance, LogProbabilities, ProbabilityBinaryLoss, ProbabilityCrossEntropy
from nnlib.ops.sequence_losses import compute_sequence_mean, to_step_mask

__all__ = [
    "binary_cross_entropy",
    "ctc_loss",
    "huber",
    "l1_penalty",
    "l2_penalty",
    "logit_variance_penalty",
    "softmax_cross_entropy",
    "squared_error",
]


def softmax_cross_entropy(
    logits: TensorLike,
    labels: TensorLike,
    mask: TensorLike | None = None,
    *,
    from_logits: bool | None = None,
    class_weights: ArrayLike | Mapping[int, float] | None = None,
    label_smoothing: float = 0.0,
    min_probability: float | None = None,
) -> TensorVariable:
    """Return the mean cross-entropy between class labels and the softmax of `logits`::

        loss = -log softmax(logits)[label]

    Parameters
    ----------
    logits : tensor of shape (..., classes)
        Logits or probabilities; see `from_logits`.
    labels : tensor of shape (...) or (..., classes)
        Class ids, or a distribution over the classes for each position. The loss of a distribution is the expected
        loss of an id sampled from that distribution.
    mask : tensor of shape (...), optional
        1 for data and 0 for padding.
    from_logits : bool, optional
        True interprets `logits` as logits, and False as probabilities. By default, a softmax output is treated as
        probabilities, also after selecting or rearranging elements, and the loss is exact despite underflow.
        Other scores are logits, but raise `ValueError` if they may be probabilities.
    class_weights : array of shape (classes,) or dict, optional
        A factor for each position's loss, chosen by its label. The mean is still over positions. A dict maps class
        ids to factors, and omitted classes have the factor 1.
    label_smoothing : float in [0, 1)
        The fraction of the target probability that is distributed uniformly over all classes.
    min_probability : float, optional
        Caps each position's loss at -log(min_probability). Positions at the cap have no gradient.

    Returns
    -------
    scalar tensor
        The mean loss over the unmasked positions, in nats.

    Examples
    --------
    >>> float(nnlib.function([], softmax_cross_entropy([[1000.0, 0.0]], [1]))())
    1000.0
    """
    smoothing = check_fraction("label_smoothing", label_smoothing)
    scores = to_class_scores(logits)
    probabilities, logits = resolve_scores(scores, from_logits, SOFTMAX, mask)
    labels, mask = validate_labels(scores, labels, mask)
    has_ids = labels.ndim < scores.ndim
    class_count = get_shape(scores)[-1]
    cap = None if min_probability is None else _compute_max_loss(min_probability, class_count).astype(scores.dtype)
    factors = None
    if class_weights is not None:
        weights = to_class_weights(class_weights, class_count)
        weights = assert_shape(
            weights, [class_count], "Got class_weights of shape {} for logits of {}.", weights, scores
        )
        factors = assert_values(weights, weights >= 0, "Class weights must be 0 or more, but one is {}.")
        factors = factors[labels] if has_ids else factors

    is_fusable = has_ids and not smoothing and not isinstance(class_weights, Variable)
    if logits is not None and is_fusable and has_many_classes(logits):
        operands = build_loss_operands(logits, labels, mask, factors, cap)
        if probabilities is None:
            return compute_cross_entropy(logits, *operands)[0].astype(scores.dtype)
        return ProbabilityCrossEntropy.apply(probabilities, logits, *operands).astype(scores.dtype)
    log_p = _compute_log_probabilities(probabilities, logits, mask)
    losses = -select_label_scores(log_p, labels) if has_ids else -log_p
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_p.mean(axis=-1, keepdims=not has_ids)
    if cap is not None:
        losses = T.switch(losses > cap, cap, losses)
    if not has_ids:
        losses = multiply_logarithms(labels if factors is None else labels * factors, losses).sum(axis=-1)
    elif factors is not None:
        losses = losses * factors
    return compute_masked_mean(losses.astype(scores.dtype), mask)


def _compute_log_probabilities(
    probabilities: TensorVariable | None, logits: TensorVariable | None, mask: TensorVariable | None
) -> TensorVariable:
    """Return log-probabilities from the results of `resolve_scores`. The values at padded positions are finite."""
    if probabilities is None:
        return T.special.log_softmax(apply_mask(logits, mask), axis=-1)
    if logits is None:
        return apply_mask(compute_log_probabilities(assert_probabilities(apply_mask(probabilities, mask))), mask)
    return LogProbabilities.apply(probabilities, logits, mask)


def _compute_max_loss(min_probability: float, class_count: int | TensorVariable) -> TensorVariable:
    floor = check_positive("min_probability", min_probability)
    message = (
        f"min_probability is {floor}, but must be below 1 / {{}} classes: "
        "an untrained model would start at the cap, with no gradient."
    )
    cap = T.constant(-math.log(floor))
    if isinstance(class_count, Variable):
        return assert_condition(cap, class_count < 1 / floor, message, class_count)
    if floor >= 1 / class_count:
        raise ValueError(message.format(class_count))
    return cap


def ctc_loss(
    logits: TensorLike,
    labels: TensorLike | tuple[TensorLike, TensorLike],
    mask: TensorLike | None = None,
    label_mask: TensorLike | None = None,
    blank: int = 0,
    *,
    from_logits: bool | None = None,
) -> TensorVariable:
    """Return the mean connectionist temporal classification loss (Graves et al., 2006).

    An alignment has one class for each time step, and yields the labels when its consecutive repeats are merged and
    its blanks are removed. For one sequence::

        loss = -log Σ_alignments Π_t softmax(logits[t])[alignment[t]]

    A sequence with too few time steps for any alignment raises `ValueError`.

    Parameters
    ----------
    logits : tensor of shape (batch, time, classes)
        Logits or probabilities; see `from_logits`. The classes include the blank.
    labels : tensor of shape (batch, length), or a tuple
        Class ids other than `blank`. The tuple `(labels, label_mask)`, which `nnlib.text.pad` returns, passes both
        arguments as the `Y` of `fit`.
    mask : tensor of shape (batch, time) or (batch,), optional
        1 for data and 0 for padding in `logits`.
    label_mask : tensor of shape (batch, length), optional
        1 for data and 0 for padding in `labels`.
    blank : int
        The class id of the blank.
    from_logits : bool, optional
        As for `softmax_cross_entropy`.

    Returns
    -------
    scalar tensor
        The mean loss over the sequences that have an unmasked time step, in nats. It is not divided by the lengths.

    Examples
    --------
    Three of the four equally probable alignments yield the label 1:

    >>> loss = nnlib.function([], ctc_loss(np.zeros((1, 2, 2)), [[1]]))()
    >>> round(float(np.exp(-loss)), 4)
    0.75
    """
    blank = check_int("blank", blank, minimum=0)
    labels, label_mask = split_label_pair(labels, label_mask)
    scores = to_class_scores(logits)
    message = "ctc_loss expected logits of shape (batch, time, classes), but got shape {}."
    scores = assert_shape(scores, [None] * 3, message, scores)
    mask = to_step_mask(mask, scores)
    probabilities, logits = resolve_scores(scores, from_logits, SOFTMAX, mask)
    is_normalized = probabilities is not None
    if is_normalized:
        logits = _compute_log_probabilities(probabilities, logits, mask)
    losses = compute_ctc_losses(logits, labels, mask, label_mask, blank, is_normalized)
    return compute_sequence_mean(losses, mask, has_unaligned_labels=True)


def logit_variance_penalty(
    logits: TensorLike, scale: float = 10.0, mask: TensorLike | None = None, *, from_logits: bool | None = None
) -> TensorVariable:
    """Return a penalty that decreases with the variance of each position's logits::

        penalty = scale / (1 + mean(variance(logits)))

    Parameters
    ----------
    logits : tensor of shape (..., classes)
        Logits or probabilities. The variance is taken over the classes, and the mean over the unmasked positions.
    scale : float
        The penalty when all logits are equal.
    mask : tensor of shape (...), optional
        1 for data and 0 for padding.
    from_logits : bool, optional
        As for `softmax_cross_entropy`.

    Returns
    -------
    scalar tensor
        The penalty.

    Examples
    --------
    >>> float(nnlib.function([], logit_variance_penalty([[-1.0, 1.0]]))())
    5.0
    """
    scale = check_non_negative("scale", scale)
    scores = to_class_scores(logits)
    probabilities, logits = resolve_scores(scores, from_logits, SOFTMAX, mask)
    mask = None if mask is None else to_mask(mask, scores, scores.ndim - 1)
    if probabilities is None:
        variances = apply_mask(logits, mask).var(axis=-1)
    elif logits is None:
        variances = _compute_log_probabilities(probabilities, None, mask).var(axis=-1)
    else:
        variances = LogitVariance.apply(probabilities, logits, mask)
    return (scale / (1 + compute_masked_mean(variances, mask))).astype(scores.dtype)


def _check_targets(
    outputs: TensorLike, targets: TensorLike, mask: TensorLike | None
) -> tuple[TensorVariable, TensorVariable, TensorVariable | None]:
    """Return `outputs`, `targets` and `mask` as validated graph variables, with `targets` set to 0 at padding.

    The shape of `mask` matches the leading axes of `outputs`.
    """
    outputs = to_float_tensor(outputs)
    targets = T.as_tensor_variable(targets)
    message = "Targets of shape {} do not match outputs of shape {}. Reshape one of them: nothing is broadcast."
    targets = promote_dtype(assert_shape(targets, get_shape(outputs), message, targets, outputs), outputs.dtype)
    if mask is not None:
        mask = to_mask(mask, outputs, min(T.as_tensor_variable(mask).ndim, outputs.ndim))
    return outputs, apply_mask(targets, mask), mask


def _compute_elementwise_cost(
    loss: Callable, outputs: TensorLike, targets: TensorLike, mask: TensorLike | None
) -> TensorVariable:
    """Return the mean of `loss(outputs, targets)`."""
    outputs, targets, mask = _check_targets(outputs, targets, mask)
    return compute_masked_mean(loss(apply_mask(outputs, mask), targets).astype(outputs.dtype), mask)


def binary_cross_entropy(
    logits: TensorLike, targets: TensorLike, mask: TensorLike | None = None, *, from_logits: bool | None = None
) -> TensorVariable:
    """Return the mean binary cross-entropy::

        p = sigmoid(logits)
        loss = -targets · log(p) - (1 - targets) · log(1 - p)

    Parameters
    ----------
    logits : tensor
        Logits or probabilities, of any shape.
    targets : tensor
        Values in [0, 1], in the shape of `logits`.
    mask : tensor, optional
        1 for data and 0 for padding. The shape must match the leading axes of `logits`.
    from_logits : bool, optional
        As for `softmax_cross_entropy`, with a sigmoid instead of the softmax.

    Returns
    -------
    scalar tensor
        The mean loss over the unmasked elements, in nats.

    Examples
    --------
    >>> float(nnlib.function([], binary_cross_entropy([100.0, -100.0], [0, 0]))())
    50.0
    """
    scores, targets, mask = _check_targets(logits, targets, mask)
    probabilities, logits = resolve_scores(scores, from_logits, SIGMOID)
    t = assert_values(
        targets, (targets >= 0) & (targets <= 1), "Binary targets must lie between 0 and 1, but one is {}."
    )
    if probabilities is None:
        losses = BinaryLoss()(apply_mask(logits, mask), t)
    elif logits is None:
        p = assert_probabilities(apply_mask(probabilities, mask))
        losses = -multiply_logarithms(t, compute_log_probabilities(p)) - multiply_logarithms(
            1 - t, compute_log_probabilities(1 - p)
        )
    else:
        losses = ProbabilityBinaryLoss.apply(probabilities, logits, t, mask)
    return compute_masked_mean(losses.astype(scores.dtype), mask)


def squared_error(outputs: TensorLike, targets: TensorLike, mask: TensorLike | None = None) -> TensorVariable:
    """Return the mean squared error::

        loss = (outputs - targets)²

    Parameters
    ----------
    outputs : tensor
        The predictions, of any shape.
    targets : tensor
        The true values, in the shape of `outputs`.
    mask : tensor, optional
        1 for data and 0 for padding. The shape must match the leading axes of `outputs`.

    Returns
    -------
    scalar tensor
        The mean loss over the unmasked elements.

    Examples
    --------
    >>> float(nnlib.function([], squared_error([1.0, 3.0], [0.0, 0.0]))())
    5.0
    """
    return _compute_elementwise_cost(lambda y, t: (y - t) ** 2, outputs, targets, mask)


def huber(
    outputs: TensorLike, targets: TensorLike, mask: TensorLike | None = None, *, delta: float = 1.0
) -> TensorVariable:
    """Return the mean Huber loss::

        e = |outputs - targets|
        loss = e² / 2 if e ≤ delta, else delta · (e - delta / 2)

    Parameters
    ----------
    outputs : tensor
        The predictions, of any shape.
    targets : tensor
        The true values, in the shape of `outputs`.
    mask : tensor, optional
        1 for data and 0 for padding. The shape must match the leading axes of `outputs`.
    delta : float
        The error at which the loss changes from quadratic to linear.

    Returns
    -------
    scalar tensor
        The mean loss over the unmasked elements.

    Examples
    --------
    >>> float(nnlib.function([], huber([1.0, 3.0], [0.0, 0.0]))())
    1.5
    """
    delta = check_positive("delta", delta)

    def compute_loss(y: TensorVariable, t: TensorVariable) -> TensorVariable:
        error = abs(y - t)
        return T.switch(error <= delta, error**2 / 2, delta * (error - delta / 2))

    return _compute_elementwise_cost(compute_loss, outputs, targets, mask)


def _sum_penalty(term: Callable, params: Variable | Iterable[Variable]) -> TensorVariable:
    unique = [params] if isinstance(params, Variable) else dict.fromkeys(params)
    return sum((term(param).sum() for param in unique), T.zeros((), "float32"))


def l1_penalty(params: Variable | Iterable[Variable]) -> TensorVariable:
    """Return the L1 penalty, `Σ |w|`.

    Parameters
    ----------
    params : tensor or list of tensors
        The weights, of any shapes. Duplicate variables are counted once.

    Returns
    -------
    scalar tensor
        The sum over all elements.

    Examples
    --------
    >>> float(nnlib.function([], l1_penalty(nnlib.shared([3.0, -4.0])))())
    7.0
    """
    return _sum_penalty(abs, params)


def l2_penalty(params: Variable | Iterable[Variable]) -> TensorVariable:
    """Return the L2 penalty, `Σ w²`.

    Parameters
    ----------
    params : tensor or list of tensors
        The weights, of any shapes. Duplicate variables are counted once.

    Returns
    -------
    scalar tensor
        The sum over all elements.

    Examples
    --------
    >>> float(nnlib.function([], l2_penalty(nnlib.shared([3.0, -4.0])))())
    25.0
    """
    return _sum_penalty(T.square, params)
