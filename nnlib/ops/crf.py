"""The log-partition function of a linear-chain CRF, its gradient and Viterbi decoding, as scans.

The operations take `scores` of shape (batch, time, tags), `transitions` of shape (tags, tags), and `has_transition` of
shape (batch, time). A time step without a transition keeps the previous tag. That applies to padding, whose scores are
0, and to the first time step of a sequence. The start and end scores are included in `scores`.
"""

from typing import NamedTuple

import numpy as np
import pytensor.tensor as T
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply
from pytensor.scalar import upcast
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.types import TensorLike
from nnlib.ops.assertions import assert_condition, assert_ids, assert_shape, get_shape
from nnlib.ops.compiler_hints import UnfoldedOp
from nnlib.ops.fused import FusedGradient, FusedOp
from nnlib.ops.graph_utils import apply_op, make_full, promote_dtype
from nnlib.ops.labels import select_label_scores
from nnlib.ops.loops import build_scan
from nnlib.ops.masks import apply_mask, left_align, left_align_mask
from nnlib.ops.sequence_losses import (
    compute_log_ratio,
    compute_log_sum,
    compute_sequence_mean,
    make_full_mask,
    to_step_mask,
)


class CRFWeights(NamedTuple):
    transitions: Tensor
    start: Tensor
    end: Tensor


def _make_initial_state(scores: Tensor) -> Tensor:
    return make_full([scores.shape[0], scores.shape[2]], 0, scores.dtype)


def _normalize_scores(x: Tensor) -> Tensor:
    """Return the softmax of `x` over axis 1, which is 0 if all scores are -inf."""
    weights = T.exp(compute_log_ratio(x, x.max(axis=1, keepdims=True)))
    totals = weights.sum(axis=1, keepdims=True)
    return weights / T.switch(T.eq(totals, 0), 1, totals)


class LogPartitionGradient(FusedGradient):
    """The gradients of `scores` and `transitions`: the marginal probabilities of the tags and of adjacent pairs."""

    def build_inner_graph(self, *inputs: Tensor) -> list[Tensor]:
        (_, transitions, has_transition), (_, states), (grad,) = self.split_inputs(inputs)

        def run_step(
            previous_state: Tensor, has_transition: Tensor, marginals: Tensor, pair_totals: Tensor, transitions: Tensor
        ) -> list[Tensor]:
            pairs = _normalize_scores(previous_state[:, :, None] + transitions) * marginals[:, None, :]
            pairs = apply_mask(pairs, has_transition)
            return [T.switch(has_transition[:, None], pairs.sum(axis=2), marginals), pair_totals + pairs.sum(axis=0)]

        final_carry = [_normalize_scores(states[-1]) * grad[:, None], T.zeros_like(transitions)]
        (marginals, pair_totals), _ = build_scan(
            run_step, [states[:-1], has_transition.T], final_carry, 0, [transitions], backwards=True
        )
        return [marginals[:-1][::-1].dimshuffle(1, 0, 2), pair_totals[-1]]


class LogPartition(FusedOp):
    """The forward algorithm: log Σ exp(score) over all tag sequences, for each row.

    The residual, of shape (time + 1, batch, tags), is the history of the forward log-probabilities, each shifted to a
    maximum of 0.
    """

    gradient_type = LogPartitionGradient
    residual_count = 1

    def build_inner_graph(self, scores: Tensor, transitions: Tensor, has_transition: Tensor) -> list[Tensor]:
        def run_step(step_scores: Tensor, has_transition: Tensor, state: Tensor, transitions: Tensor) -> list[Tensor]:
            incoming = compute_log_sum(state[:, :, None] + transitions, 1)
            totals = step_scores + T.switch(has_transition[:, None], incoming, state)
            shift = totals.max(axis=1)
            return [totals - shift[:, None], shift]

        sequences = [scores.dimshuffle(1, 0, 2), has_transition.T]
        (states,), (shifts,) = build_scan(run_step, sequences, [_make_initial_state(scores)], 1, [transitions])
        return [shifts.sum(axis=0) + compute_log_sum(states[-1], 1), states]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        batch_size, step_count, tag_count = shapes[0]
        return [(batch_size,), (step_count + 1, batch_size, tag_count)]

    def get_row_axes(self, node: Apply) -> tuple[list, list]:
        return [0, None, 0], [0, 1]


class Viterbi(UnfoldedOp):
    """The tag sequence with the highest score, and that score, for each row.

    The forward loop stores maxima instead of back pointers, so the backward loop computes only one argmax for each row.
    """

    def build_inner_graph(self, scores: Tensor, transitions: Tensor, has_transition: Tensor) -> list[Tensor]:
        def run_forward(step_scores: Tensor, has_transition: Tensor, state: Tensor, transitions: Tensor) -> Tensor:
            incoming = (state.T[:, :, None] + transitions[:, None, :]).max(axis=0)
            return step_scores + T.switch(has_transition[:, None], incoming, state)

        def run_backward(previous_state: Tensor, has_transition: Tensor, tags: Tensor, transposed: Tensor) -> Tensor:
            return T.switch(has_transition, (previous_state + transposed[tags]).argmax(axis=1), tags)

        sequences = [scores.dimshuffle(1, 0, 2), has_transition.T]
        (states,), _ = build_scan(run_forward, sequences, [_make_initial_state(scores)], 0, [transitions])
        final_tags = states[-1].argmax(axis=1)
        (tags,), _ = build_scan(
            run_backward, [states[:-1], has_transition.T], [final_tags], 0, [transitions.T], backwards=True
        )
        return [tags[:-1][::-1].T, states[-1].max(axis=1)]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [shapes[2], shapes[2][:1]]

    def get_row_axes(self, node: Apply) -> tuple[list, list]:
        return [0, None, 0], [0, 0]


def _build_operands(weights: CRFWeights, emissions: Tensor, mask: Tensor | None) -> list[Tensor]:
    """Return `scores`, `transitions` and `has_transition`, the inputs of this module's operations."""
    dtype = upcast("float32", emissions.dtype, *(weight.dtype for weight in weights))
    transitions, start, end = (promote_dtype(weight, dtype) for weight in weights)
    if mask is None:
        ranks = T.arange(1, emissions.shape[1] + 1)[None, :]
        lengths = emissions.shape[1]
    else:
        ranks = mask.astype("int64").cumsum(axis=1)
        lengths = mask.sum(axis=1, keepdims=True)
    scores = promote_dtype(emissions, dtype)
    scores += T.switch(T.eq(ranks, 1)[:, :, None], start, 0) + T.switch(T.eq(ranks, lengths)[:, :, None], end, 0)
    has_transition = (make_full_mask(emissions) if mask is None else mask) & (ranks > 1)
    return [apply_mask(scores, mask), transitions, has_transition]


def _score_tags(scores: Tensor, transitions: Tensor, tags: Tensor, mask: Tensor | None) -> Tensor:
    """Return the score of each row of `tags`."""
    aligned_tags = tags if mask is None else left_align(tags, mask)
    pair_mask = None if mask is None else left_align_mask(mask)[:, 1:]
    pair_scores = apply_mask(transitions[aligned_tags[:, :-1], aligned_tags[:, 1:]], pair_mask)
    return select_label_scores(scores, tags).sum(axis=1) + pair_scores.sum(axis=1)


def compute_crf_cost(
    weights: CRFWeights, emissions: Tensor, tags: TensorLike, mask: TensorLike | None = None
) -> Tensor:
    """Return the mean negative log-likelihood of `tags` over the sequences that have an unmasked time step."""
    mask = to_step_mask(mask, emissions)
    tags = T.as_tensor_variable(tags)
    message = "CRF expected one tag id for each time step, but got labels of shape {} for an input of shape {}."
    tags = assert_shape(tags, get_shape(emissions)[:2], message, tags, emissions)
    tags = assert_ids(apply_mask(tags, mask), emissions.shape[2], "CRF got label {}, but its tags run from 0 to {}.")
    scores, transitions, has_transition = _build_operands(weights, emissions, mask)
    tag_scores = _score_tags(scores, transitions, tags, mask)
    message = "CRF got labels with the score -inf. The input or the weights exclude one of their tags or transitions."
    tag_scores = assert_condition(tag_scores, T.neq(tag_scores, -np.inf).all(), message)
    log_partitions, _ = apply_op(LogPartition, [scores, transitions, has_transition])
    return compute_sequence_mean(log_partitions - tag_scores, make_full_mask(emissions) if mask is None else mask)


def decode_viterbi(weights: CRFWeights, emissions: Tensor, mask: TensorLike | None) -> Tensor:
    """Return the tags with the highest score, of shape (batch, time), with 0 at padding."""
    mask = to_step_mask(mask, emissions)
    scores, transitions, has_transition = _build_operands(weights, emissions, mask)
    tags, best_scores = apply_op(Viterbi, [disconnected_grad(scores), disconnected_grad(transitions), has_transition])
    message = "CRF cannot decode a sequence whose best score is {}. Check the input for NaN and infinity."
    return apply_mask(assert_condition(tags, abs(best_scores) < np.inf, message, best_scores), mask)
