"""Scaled dot-product attention. Q, K and V have the shape (batch, heads, time, head size), and Q is already scaled."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as T
from pytensor.graph import Apply
from pytensor.scalar import upcast
from pytensor.tensor import TensorVariable as Tensor

from nnlib.ops.compiler_hints import InlinedOp
from nnlib.ops.fused import FusedGradient, FusedOp
from nnlib.ops.graph_utils import apply_op, promote_dtype

_MASKED_LOGIT = -1e30  # unlike -inf, this value does not produce NaN if all keys are masked


def compute_positions(length: Tensor, mask: Tensor | None) -> Tensor:
    """Return the number of unmasked steps before each step, with shape (batch, length).

    If `mask` is None, the shape is (1, length).
    """
    if mask is None:
        return T.arange(length)[None]
    return T.maximum(mask.astype("int64").cumsum(axis=1) - 1, 0)


def build_score_masks(
    key_mask: Tensor | None, query_positions: Tensor, key_positions: Tensor, causal: bool, window: int | None = None
) -> list[Tensor]:
    """Return masks that broadcast to (batch, queries, keys). A query attends to a key if all masks are true."""
    distance = query_positions[:, :, None] - key_positions[:, None]
    masks = [] if key_mask is None else [key_mask[:, None]]
    if causal:
        masks.append(distance >= 0)
    if window:
        masks.append(distance <= window)
    return masks


def _mask_scores(scores: Tensor, score_masks: Sequence[Tensor], fill_value: float) -> Tensor:
    for mask in score_masks:
        scores = T.switch(mask[:, None], scores, np.asarray(fill_value, scores.dtype))
    return scores


def compute_weights(Q: Tensor, K: Tensor, score_masks: Sequence[Tensor]) -> Tensor:
    """Return softmax(Q Kᵀ) over the unmasked keys. The weights are uniform if all keys are masked."""
    return T.special.softmax(_mask_scores(Q @ K.mT, score_masks, _MASKED_LOGIT), axis=-1)


def _mask_queries(x: Tensor, query_mask: Tensor | None) -> Tensor:
    return x if query_mask is None else T.switch(query_mask[:, None, :, None], x, np.zeros((), x.dtype))


class AttentionGradient(FusedGradient, InlinedOp):
    def build_inner_graph(self, *flat_inputs: Tensor) -> list[Tensor]:
        inputs, (_, weights), (d_output,) = self.split_inputs(flat_inputs)
        Q, K, V, query_mask, _ = self.forward.unpack_inputs(inputs)
        d_output = _mask_queries(d_output, query_mask)
        products = (d_output @ V.mT) * weights
        d_scores = products - weights * products.sum(axis=-1, keepdims=True)
        d_scores = _mask_scores(d_scores, self.forward.build_score_masks(inputs), 0)
        return [d_scores @ K, d_scores.mT @ Q, weights.mT @ d_output]


class Attention(FusedOp, InlinedOp):
    """Compute softmax(Q Kᵀ) V, with zeros for masked queries, and the attention weights.

    The causal mask compares positions that count only unmasked steps.
    """

    __props__ = ("causal", "has_query_mask", "has_key_mask")
    causal: bool
    has_query_mask: bool
    has_key_mask: bool
    gradient_type = AttentionGradient
    residual_count = 1

    def unpack_inputs[Value](self, inputs: Sequence[Value]) -> tuple[Value, Value, Value, Value | None, Value | None]:
        """Return Q, K, V and the masks of the queries and the keys, each (batch, time) or None."""
        Q, K, V, *masks = inputs
        return Q, K, V, masks[0] if self.has_query_mask else None, masks[-1] if self.has_key_mask else None

    def build_score_masks(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        Q, K, _, query_mask, key_mask = self.unpack_inputs(inputs)
        positions = compute_positions(Q.shape[2], query_mask), compute_positions(K.shape[2], key_mask)
        return build_score_masks(key_mask, *positions, self.causal)

    def build_inner_graph(self, *inputs: Tensor) -> list[Tensor]:
        Q, K, V, query_mask, _ = self.unpack_inputs(inputs)
        weights = compute_weights(Q, K, self.build_score_masks(inputs))
        return [_mask_queries(weights @ V, query_mask), weights]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        query_shape, key_shape, *_ = shapes
        return [query_shape, (*query_shape[:3], key_shape[2])]

    def get_row_axes(self, node: Apply) -> tuple[list, list]:
        return [0] * len(self.input_types), [0, 0]


def compute_attention(
    Q: Tensor, K: Tensor, V: Tensor, query_mask: Tensor | None, key_mask: Tensor | None, causal: bool
) -> Tensor:
    """Return the output of `Attention`. `query_mask` and `key_mask` are boolean tensors or None."""
    dtype = upcast(Q.dtype, K.dtype, V.dtype)
    inputs = [
        *(promote_dtype(x, dtype) for x in (Q, K, V)),
        *(mask for mask in (query_mask, key_mask) if mask is not None),
    ]
    has_masks = {"has_query_mask": query_mask is not None, "has_key_mask": key_mask is not None}
    return apply_op(Attention, inputs, causal=causal, **has_masks)[0]
