"""The connectionist temporal classification loss and its gradient, as scans.

An alignment has two states for each label index i: the blank that precedes label i, and label i. One extra index holds
the final blank. The log-probabilities of the states are in two arrays of shape (batch, length + 1), so that a time step
needs only two-term sums::

    incoming[i] = blank[i] + label[i - 1]
    entry[i] = blank[i] if label i repeats label i - 1, else incoming[i]
    blank'[i] = incoming[i] · p(blank)
    label'[i] = (label[i] + entry[i]) · p(label i)

The forward loop stores the log-odds of the two terms of each sum. The backward loop splits the posterior probability of
each state between its predecessors by these odds, so it needs no logarithms and conserves the total probability.
"""

import numpy as np
import pytensor.tensor as T
from pytensor.graph import Apply
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.types import TensorLike
from nnlib.ops.assertions import assert_condition, assert_ids, assert_shape, assert_values, get_shape
from nnlib.ops.compiler_hints import add_barrier
from nnlib.ops.fused import FusedGradient, FusedOp
from nnlib.ops.graph_utils import apply_op, make_full
from nnlib.ops.loops import build_scan
from nnlib.ops.masks import apply_mask, left_align, left_align_mask, to_mask
from nnlib.ops.sequence_losses import compute_log_ratio, compute_log_sum, make_full_mask, widen_half_precision


def _make_column(x: Tensor, value: float) -> Tensor:
    return make_full([x.shape[0], 1], value, x.dtype)


# The barriers keep the concatenations out of the element-wise kernels, which XLA can then vectorize.
def _shift_right(x: Tensor, fill_value: float) -> Tensor:
    return add_barrier(T.concatenate([_make_column(x, fill_value), x[:, :-1]], axis=1))


def _shift_left(x: Tensor) -> Tensor:
    return add_barrier(T.concatenate([x[:, 1:], _make_column(x, 0)], axis=1))


def _add_probabilities(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return log(exp(a) + exp(b)) and the log-odds of `a` against `b`."""
    odds = compute_log_ratio(a, b)
    is_greater = odds > 0
    # Unlike `maximum` and `abs`, `switch` has the correct derivative where `a` equals `b`.
    return T.switch(is_greater, a, b) + T.log(1 + T.exp(T.switch(is_greater, -odds, odds))), odds


def _find_repeats(labels: Tensor) -> Tensor:
    return T.eq(labels, T.concatenate([_make_column(labels, -1), labels[:, :-1]], axis=1))


def _make_one_hot(indices: Tensor, size: Tensor) -> Tensor:
    return T.eq(T.shape_padright(indices), T.arange(size))


def _split_incoming(incoming: Tensor, blank_odds: Tensor) -> tuple[Tensor, Tensor]:
    """Return the parts of the posterior probability `incoming` that come from the blank and the label states."""
    from_blank = incoming * T.sigmoid(blank_odds)
    return from_blank, _shift_left(incoming - from_blank)


class CTCGradient(FusedGradient):
    """The gradient of the logits: the softmax minus the posterior probability of each class at each time step."""

    def build_inner_graph(self, *inputs: Tensor) -> list[Tensor]:
        (logits, labels, label_counts, mask), outputs, (grad,) = self.split_inputs(inputs)
        losses, log_normalizers, blank_odds, label_odds, final_odds = outputs

        def run_step(
            blank_odds: Tensor, label_odds: Tensor, is_data: Tensor, blank: Tensor, label: Tensor, is_repeat: Tensor
        ) -> list[Tensor]:
            repeated = label * T.sigmoid(label_odds)
            entry = label - repeated
            from_blank, from_label = _split_incoming(blank + apply_mask(entry, ~is_repeat), blank_odds)
            previous_blank = T.switch(is_data[:, None], from_blank + apply_mask(entry, is_repeat), blank)
            previous_label = T.switch(is_data[:, None], from_label + repeated, label)
            return [previous_blank, previous_label, blank.sum(axis=1)]

        is_final = _make_one_hot(label_counts, labels.shape[1])
        final_state = _split_incoming(is_final.astype(logits.dtype), final_odds)
        (_, label_history), (blank_totals,) = build_scan(
            run_step, [blank_odds, label_odds, mask.T], list(final_state), 1, [_find_repeats(labels)], backwards=True
        )
        # A product with one-hot rows is faster than a scatter.
        label_classes = _make_one_hot(labels, logits.shape[2]).astype(logits.dtype)
        posteriors = T.matmul(label_history[:-1][::-1].dimshuffle(1, 0, 2), label_classes)
        is_blank = T.eq(T.arange(logits.shape[2]), self.forward.blank)
        posteriors += T.switch(is_blank, blank_totals[::-1].T[:, :, None], 0)
        d_logits = -posteriors
        if not self.forward.is_normalized:
            d_logits += T.exp(logits - log_normalizers[:, :, None])
        scales = T.switch(T.isinf(losses), np.float32(np.nan), grad)  # an infinite loss has no gradient
        return [apply_mask(d_logits * scales[:, None, None], mask)]


class CTCLoss(FusedOp):
    """The loss of each sequence. The residuals are the softmax's log-normalizers and the log-odds of each sum.

    `labels` is left-aligned, and has at least one column of padding. If `is_normalized`, `logits` are
    log-probabilities.
    """

    __props__ = ("blank", "is_normalized")
    blank: int
    is_normalized: bool
    gradient_type = CTCGradient
    residual_count = 4

    def build_inner_graph(self, logits: Tensor, labels: Tensor, label_counts: Tensor, mask: Tensor) -> list[Tensor]:
        def run_step(
            blank_score: Tensor, label_scores: Tensor, is_data: Tensor, blank: Tensor, label: Tensor, is_repeat: Tensor
        ) -> list[Tensor]:
            incoming, blank_odds = _add_probabilities(blank, _shift_right(label, -np.inf))
            incoming = add_barrier(incoming)
            total, label_odds = _add_probabilities(label, T.switch(is_repeat, blank, incoming))
            next_blank = T.switch(is_data[:, None], incoming + blank_score[:, None], blank)
            next_label = T.switch(is_data[:, None], total + label_scores, label)
            return [next_blank, next_label, blank_odds, label_odds]

        log_normalizers = T.zeros_like(mask, logits.dtype) if self.is_normalized else compute_log_sum(logits, 2)
        blank_scores = (logits[:, :, self.blank] - log_normalizers).T
        label_logits = logits.dimshuffle(1, 0, 2)[:, T.arange(labels.shape[0])[:, None], labels]
        label_scores = label_logits - log_normalizers.T[:, :, None]
        impossible = make_full(get_shape(labels), -np.inf, logits.dtype)
        initial_state = [_shift_right(impossible, 0), impossible]
        (blank_history, label_history), odds = build_scan(
            run_step, [blank_scores, label_scores, mask.T], initial_state, 2, [_find_repeats(labels)]
        )
        incoming, final_odds = _add_probabilities(blank_history[-1], _shift_right(label_history[-1], -np.inf))
        losses = -apply_mask(incoming, _make_one_hot(label_counts, labels.shape[1])).sum(axis=1)
        return [losses, log_normalizers, *odds, final_odds]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        _, state_shape, _, (batch_size, step_count) = shapes
        odds_shape = (step_count, *state_shape)
        return [(batch_size,), (batch_size, step_count), odds_shape, odds_shape, state_shape]

    def get_row_axes(self, node: Apply) -> tuple[list, list]:
        return [0, 0, 0, 0], [0, 0, 1, 1, 0]


def split_label_pair(
    labels: TensorLike | tuple[TensorLike, TensorLike], label_mask: TensorLike | None
) -> tuple[TensorLike, TensorLike | None]:
    """Return the labels and their mask. `labels` may be a tuple of both."""
    if not (isinstance(labels, tuple) and len(labels) == 2 and T.as_tensor_variable(labels[0]).ndim == 2):
        return labels, label_mask
    if label_mask is not None:
        raise TypeError("labels is a tuple (labels, label_mask), but label_mask is given too. Pass only one mask.")
    return labels[0], labels[1]


def _validate_labels(
    logits: Tensor, labels: TensorLike, label_mask: TensorLike | None, has_steps: Tensor, blank: int
) -> tuple[Tensor, Tensor]:
    """Return the left-aligned label ids and their mask, which is false in each row where `has_steps` is false."""
    labels = T.as_tensor_variable(labels)
    batch_size, _, class_count = get_shape(logits)
    message = "ctc_loss expected labels of shape (batch, length), but got shape {} for logits of shape {}."
    labels = assert_shape(labels, [batch_size, None], message, labels, logits)
    is_label = make_full_mask(labels) if label_mask is None else to_mask(label_mask, labels, 2)
    is_label &= has_steps[:, None]
    labels = assert_ids(apply_mask(labels, is_label), class_count, "Got label {}, but the classes run from 0 to {}.")
    message = (
        "labels contains {}, the id of the blank. If it is padding, pass label_mask; in fit, as Y=(labels, "
        "label_mask). Otherwise, set blank to a class that is not a label."
    )
    labels = assert_values(labels, T.neq(labels, blank) | ~is_label, message)
    if label_mask is None:
        return labels, is_label
    return left_align(labels, is_label), left_align_mask(is_label)


def compute_ctc_losses(
    logits: Tensor,
    labels: TensorLike,
    mask: Tensor | None,
    label_mask: TensorLike | None,
    blank: int,
    is_normalized: bool,
) -> Tensor:
    """Validate the arguments of `costs.ctc_loss`, and return the loss of each sequence, which is 0 if it is empty."""
    class_count = logits.shape[2]
    message = f"blank is {blank}, but the classes run from 0 to {{}}."
    logits = assert_condition(logits, class_count > blank, message, class_count - 1)
    mask = make_full_mask(logits) if mask is None else mask
    step_counts = mask.sum(axis=1)
    labels, is_label = _validate_labels(logits, labels, label_mask, step_counts > 0, blank)
    label_counts = is_label.sum(axis=1)
    repeat_counts = (T.eq(labels[:, 1:], labels[:, :-1]) & is_label[:, 1:]).sum(axis=1)
    missing_counts = label_counts + repeat_counts - step_counts
    message = (
        "A sequence of logits is {} time steps too short for its labels. ctc_loss needs one unmasked time step for "
        "each label, and one between equal adjacent labels. Downsample less, or remove that sequence."
    )
    label_counts = assert_condition(label_counts, missing_counts <= 0, message, missing_counts)
    padded_labels = T.concatenate([labels, _make_column(labels, 0)], axis=1)
    inputs = [widen_half_precision(logits), padded_labels, label_counts, mask]
    return apply_op(CTCLoss, inputs, blank=blank, is_normalized=is_normalized)[0]
