"""Fused cross-entropy operations, each with a closed-form gradient.

`BinaryLoss` takes sigmoid logits, and `CrossEntropy` takes softmax logits. During compilation, `SoftmaxLoss` replaces a
`CrossEntropy` and its projection, so that the full logit matrix is never materialized.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as T
from pytensor.compile.builders import SymbolicOp
from pytensor.graph import Apply
from pytensor.scalar import upcast
from pytensor.tensor import TensorVariable as Tensor

from nnlib.ops.compiler_hints import InlinedOp, add_barrier, select_by_device
from nnlib.ops.fused import FusedGradient, FusedOp
from nnlib.ops.graph_utils import apply_op, promote_dtype
from nnlib.ops.labels import multiply_logarithms
from nnlib.ops.masks import apply_mask, count_unmasked


class BinaryLoss(InlinedOp):
    """Compute softplus(z) - t z without overflow, for logits `z` and targets `t` of the same shape."""

    def build_inner_graph(self, z: Tensor, t: Tensor) -> list[Tensor]:
        return [T.log1p(T.exp(-abs(z))) + multiply_logarithms((z > 0) - t, z)]

    def pullback(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        (z, t), (grad,) = inputs, grads
        return [grad * (T.sigmoid(z) - t), -grad * z]

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[True], [True]]

    def infer_shape(self, node: Any, shapes: list[tuple]) -> list[tuple]:
        return shapes[:1]


#: Below this class count, the logits are no larger than the hidden activations, so fusion saves no memory.
MIN_FUSED_CLASSES = 256


def sum_capped_losses(losses: Tensor, weights: Tensor, cap: Tensor) -> Tensor:
    """Return the sum of `weights * min(cap, losses)`. `losses` may be NaN where `weights` is 0."""
    return T.switch(T.eq(weights, 0), 0, weights * T.switch(losses > cap, cap, losses)).sum()


def compute_best_class(logits: Tensor) -> Tensor:
    """Return the index of each row's first maximum, or -1 for a row that contains NaN."""
    indices = logits.argmax(axis=1)  # argmax returns the index of the first NaN, if there is one
    return T.switch(T.isnan(logits[T.arange(logits.shape[0]), indices]), -1, indices)


def _compute_losses(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy of each row of `logits`, and the log-probabilities."""
    log_probabilities = T.special.log_softmax(
        apply_mask(promote_dtype(logits, weights.dtype), T.neq(weights, 0)), axis=1
    )
    return -log_probabilities[T.arange(logits.shape[0]), labels], log_probabilities


class CrossEntropyGradient(FusedGradient, InlinedOp):
    def build_inner_graph(self, *flat: Tensor) -> list[Tensor]:
        (logits, labels, weights, cap), _, (output_grad, *_) = self.split_inputs(flat)
        losses, log_probabilities = _compute_losses(logits, labels, weights)
        errors = T.exp(log_probabilities) - T.eq(T.arange(logits.shape[1]), labels[:, None])
        return [(errors * (output_grad * T.switch(losses > cap, 0, weights))[:, None]).astype(logits.dtype)]


class CrossEntropy(FusedOp, InlinedOp):
    """Compute the sum over rows of weight · min(cap, -log softmax(logits)[label]), and the argmax of each row."""

    gradient_type = CrossEntropyGradient
    residual_count = 0

    def build_inner_graph(self, logits: Tensor, labels: Tensor, weights: Tensor, cap: Tensor) -> list[Tensor]:
        losses, _ = _compute_losses(logits, labels, weights)
        return [sum_capped_losses(losses, weights, cap), compute_best_class(logits)]

    def pullback(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        logits_grad, *other_grads = super().pullback(inputs, outputs, grads)
        return [T.specify_shape(logits_grad, inputs[0].type.shape), *other_grads]

    def get_differentiable_indices(self) -> list[int]:
        return [0]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True, False], *[[False, False]] * 3]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [(), shapes[1]]

    def get_row_axes(self, node: Apply) -> tuple[list, list]:
        return [0, 0, 0, None], [None, 0]


def has_many_classes(logits: Tensor) -> bool:
    return (logits.type.shape[-1] or 0) >= MIN_FUSED_CLASSES


def build_loss_operands(
    logits: Tensor, labels: Tensor, mask: Tensor | None, factors: Any = None, cap: Any = None
) -> list[Tensor]:
    """Return the labels, weights and cap for the masked mean of the losses times `factors`."""
    dtype = upcast(logits.dtype, "float32")  # the weight of one row in a large batch underflows in float16
    factors = T.ones_like(labels, dtype) if factors is None else promote_dtype(factors, dtype)
    # Dividing `weights` instead of the summed loss by the unmasked count avoids a pass over each gradient.
    weights = apply_mask(factors, mask) / count_unmasked(labels, mask).astype(dtype)
    return [labels, weights, T.constant(np.inf, dtype=dtype) if cap is None else cap.astype(dtype)]


def compute_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor, cap: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs of `CrossEntropy` for `logits` with any number of leading axes.

    The last axis of `logits` must have a static size. There is no gradient for `weights` or `cap`.
    """
    rows = logits if logits.ndim == 2 else logits.reshape((-1, logits.type.shape[-1]))
    loss, best_classes = apply_op(CrossEntropy, [rows, labels.ravel(), weights.ravel(), cap])
    return loss, best_classes.reshape(labels.shape, ndim=labels.ndim)


#: The number of logits per block of rows. `_BLOCK_LOGITS` fits the CPU cache, and `_FEWEST_ROWS` is the row count for
#: full matmul throughput. Full GPU utilization requires the much larger `_GPU_BLOCK_LOGITS`.
_BLOCK_LOGITS = 2**21
_GPU_BLOCK_LOGITS = 2**27
_FEWEST_ROWS = 384


class SoftmaxLoss(SymbolicOp):
    """Compute the sum over rows of weight · min(cap, -log softmax(x W + b)[label]), in blocks of rows.

    The outputs are the summed loss, the argmax of each row, and the gradients for `x`, `W` and `b`. They are computed
    while a block's logits are in the cache. XLA eliminates unused outputs. `runtime.loss_fusion` inserts this operation
    after differentiation.
    """

    def build_inner_graph(self, x: Tensor, W: Tensor, b: Tensor, labels: Tensor, weights: Tensor, cap: Tensor) -> list:
        def compute_block(
            x: Tensor, labels: Tensor, weights: Tensor, total: Tensor, d_W: Tensor, d_b: Tensor
        ) -> list[Tensor]:
            logits, rows = add_barrier(T.dot(x, W) + b), T.arange(x.shape[0])
            top = logits.max(axis=1)
            exps = add_barrier(T.exp(logits - top[:, None]))
            sums = exps.sum(axis=1)
            losses = T.log(sums) + (top - logits[rows, labels])
            # The gradient of `logits` is `errors * factors`, which equals (softmax - one-hot) · weight. `factors`
            # multiplies a smaller matrix instead of `errors`.
            errors = exps[rows, labels].inc(-sums)
            factors = (T.switch(losses > cap, 0, weights) / sums)[:, None]
            return [
                total + sum_capped_losses(losses, weights, cap),
                d_W + T.dot((x * factors).T, errors),
                d_b + T.dot(factors.T, errors)[0],
                T.dot(errors, W.T) * factors,
                compute_best_class(logits),
            ]

        n, room = x.shape[0], select_by_device(_BLOCK_LOGITS, _GPU_BLOCK_LOGITS)
        blocks = T.maximum(-(-n // T.maximum(room // W.shape[1], _FEWEST_ROWS)), 1)
        size = T.maximum(-(-n // blocks), 1)

        def split_into_blocks(rows: Tensor) -> Tensor:
            rest = [rows.shape[axis] for axis in range(1, rows.ndim)]
            return T.concatenate([rows, T.zeros((blocks * size - n, *rest), rows.dtype)]).reshape((blocks, size, *rest))

        starts = [T.zeros((), x.dtype), T.zeros_like(W), T.zeros_like(b), None, None]
        x = apply_mask(x, T.neq(weights, 0))  # a padded row may contain NaN, which must not propagate to the gradients
        sequences = [split_into_blocks(rows) for rows in (x, labels, weights)]
        total, d_W, d_b, d_x, best = pytensor.scan(compute_block, sequences, starts, return_updates=False)
        return [total[-1], best.ravel()[:n], d_x.reshape((-1, x.shape[1]))[:n], d_W[-1], d_b[-1]]

    def infer_shape(self, node: Any, shapes: list[tuple]) -> list[tuple]:
        x, W, b, labels, *_ = shapes
        return [(), labels, x, W, b]

    def get_row_axes(self, node: Any) -> tuple[list, list]:
        """Return the batch axis of each input and output, along which the operation can be sharded."""
        return [0, None, None, 0, 0, None], [None, 0, 0, None, None]
