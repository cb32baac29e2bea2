"""Losses of softmax or sigmoid probabilities that are exact even where the probabilities underflow.

Each operation takes the probabilities and the logits that `ops.logits` recovered from them. The gradient propagates to
the probabilities, except for elements that underflow, and the logits have no effect if the probabilities are replaced.
`runtime.rewrites.logits` substitutes the faster `compute_from_logits` if it is equivalent to
`compute_from_probabilities`.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as T
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply
from pytensor.tensor import TensorVariable as Tensor

from nnlib.ops.compiler_hints import InlinedOp
from nnlib.ops.cross_entropy import BinaryLoss, compute_cross_entropy, sum_capped_losses
from nnlib.ops.fused import FusedGradient, FusedOp
from nnlib.ops.graph_utils import get_cached_op, promote_dtype
from nnlib.ops.labels import compute_log_probabilities, multiply_logarithms, select_label_scores
from nnlib.ops.logits import SIGMOID, SOFTMAX, Activation, get_narrowest_dtype
from nnlib.ops.masks import apply_mask


class RewriteBarrier(InlinedOp):
    """An identity operation across which rewrites cannot merge factors, in the forward graph or the gradient graph."""

    inline = False

    def build_inner_graph(self, x: Tensor) -> list[Tensor]:
        return [x.copy()]

    def pullback(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        return [RewriteBarrier()(grads[0])]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return shapes


class ProbabilityGradient(FusedGradient, InlinedOp):
    def build_inner_graph(self, *flat: Tensor) -> list[Tensor]:
        inputs, _, (output_grad,) = self.split_inputs(flat)
        indices = self.forward.get_differentiable_indices()
        return compute_gradients(self.forward.compute_from_probabilities, inputs, indices, output_grad)


def compute_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], indices: Sequence[int], output_grad: Tensor
) -> list[Tensor]:
    """Return the gradients of `function(*inputs)` for the inputs at `indices`, each with the type of its input."""
    copies = [x.copy() if index in indices else x for index, x in enumerate(inputs)]
    output, variables = function(*copies), [copies[index] for index in indices]
    known_grads = {output: output.type.filter_variable(output_grad)}
    grads = T.grad(None, variables, variables, known_grads=known_grads, disconnected_inputs="ignore")
    return [x.type.filter_variable(promote_dtype(grad, x.dtype)) for x, grad in zip(variables, grads, strict=True)]


class ProbabilityOp(FusedOp, InlinedOp):
    """A function of probabilities, their logits and further operands. The probabilities were rounded to `dtype`."""

    __props__ = ("dtype",)
    dtype: str
    activation: Activation = SOFTMAX
    gradient_type = ProbabilityGradient
    residual_count = 0

    @classmethod
    def apply(cls, probabilities: Tensor, logits: Tensor, *operands: Tensor | None) -> Tensor:
        """Apply this operation and return its output. Trailing `operands` that are None (absent masks) are omitted."""
        inputs = [probabilities, logits, *(x for x in operands if x is not None)]
        op_type: type = cls
        op = get_cached_op(op_type, tuple(x.type for x in inputs), dtype=get_narrowest_dtype(probabilities))
        return op.make_node(*inputs).outputs[0]

    def compute_from_probabilities(self, *inputs: Tensor) -> Tensor:
        """Return the output computed from the probabilities, which is the reference definition."""
        raise NotImplementedError

    def compute_from_logits(self, *inputs: Tensor) -> Tensor:
        """Return the output computed from the logits. `inputs` omits the probabilities.

        The result is valid only if the probabilities equal `activation` applied to the logits.
        """
        raise NotImplementedError

    def build_inner_graph(self, *inputs: Tensor) -> list[Tensor]:
        return [self.compute_from_probabilities(*inputs)]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [shapes[0][: node.outputs[0].ndim]]

    @property
    def underflow_limit(self) -> float:
        """The threshold below which dividing a gradient by a probability could overflow."""
        return 1e-3 if self.dtype == "float16" else 1e-30

    def compare_probabilities(self, actual: Tensor, expected: Tensor) -> Tensor:
        """Return a boolean tensor that is true where `actual` equals `expected` up to rounding and underflow."""
        tolerance = 4 * float(np.finfo(self.dtype).eps)
        return abs(actual - expected) <= tolerance * expected + self.underflow_limit

    def compute_logarithm(self, p: Tensor, exact_logarithm: Tensor, is_exact: Tensor) -> Tensor:
        """Return log(p), with the value of `exact_logarithm` where `is_exact` is true.

        Where `p` also underflows, the gradient propagates through `exact_logarithm` instead of `p`.
        """
        is_underflow = is_exact & (p < self.underflow_limit)
        divisor = disconnected_grad(T.switch(is_underflow | T.eq(p, 0), np.ones((), p.dtype), p))
        logarithm = disconnected_grad(T.switch(is_exact, exact_logarithm, compute_log_probabilities(p)))
        # `1 - sigmoid(z)` has a large relative rounding error. Higher-order derivatives cancel against the sigmoid's
        # derivatives, which rewrites compute accurately, so they divide by `accurate_divisor`.
        accurate_divisor = disconnected_grad(T.switch(is_exact & ~is_underflow, T.exp(exact_logarithm), divisor))
        accurate_divisor = T.switch(accurate_divisor < self.underflow_limit, divisor, accurate_divisor)
        # `increment` is 0 and has the derivatives of log(p), without computing p², which underflows at much larger `p`.
        relative_change = RewriteBarrier()((p - disconnected_grad(p)) / accurate_divisor)
        increment = RewriteBarrier()(accurate_divisor / divisor) * T.log1p(relative_change)
        return T.switch(is_underflow, exact_logarithm, logarithm + increment)

    def compute_log_softmax(self, probabilities: Tensor, logits: Tensor, mask: Tensor | None) -> Tensor:
        """Return `log(probabilities)`, with zeros where `mask` is false."""
        probabilities = apply_mask(probabilities, mask)
        exact_logarithm = T.special.log_softmax(apply_mask(logits, mask), axis=-1)
        is_exact = self.compare_probabilities(probabilities, T.exp(exact_logarithm))
        return apply_mask(self.compute_logarithm(probabilities, exact_logarithm, is_exact), mask)


class LogProbabilities(ProbabilityOp):
    """The logarithms of class probabilities. Their values at the padded positions are finite and unspecified."""

    def compute_from_probabilities(self, *inputs: Tensor) -> Tensor:
        probabilities, logits, *masks = inputs
        return self.compute_log_softmax(probabilities, logits, masks[0] if masks else None)

    def compute_from_logits(self, *inputs: Tensor) -> Tensor:
        logits, *masks = inputs
        return T.special.log_softmax(apply_mask(logits, masks[0] if masks else None), axis=-1)


class LogitVariance(LogProbabilities):
    """The variance of each row's log-probabilities, which equals the variance of the row's logits."""

    def compute_from_probabilities(self, *inputs: Tensor) -> Tensor:
        return super().compute_from_probabilities(*inputs).var(axis=-1)

    def compute_from_logits(self, *inputs: Tensor) -> Tensor:
        logits, *masks = inputs
        return apply_mask(logits, masks[0] if masks else None).var(axis=-1)


class RankingScores(ProbabilityOp):
    """Scores with the same class ranking as the probabilities, but without ties caused by rounding."""

    def compute_from_probabilities(self, *inputs: Tensor) -> Tensor:
        probabilities, logits = inputs
        # If a selection may contain incomplete distributions, its recovered logits are log-probabilities.
        is_softmax, is_exponential = (
            self.compare_probabilities(probabilities, expected).all(axis=-1, keepdims=True)
            for expected in (T.special.softmax(logits, axis=-1), T.exp(logits))
        )
        return T.switch(is_softmax | is_exponential, logits, probabilities)

    def compute_from_logits(self, *inputs: Tensor) -> Tensor:
        return inputs[0]


class ProbabilityCrossEntropy(ProbabilityOp):
    """The loss of `CrossEntropy`, for inputs with any number of leading axes."""

    def get_differentiable_indices(self) -> list[int]:
        return [0, 1]

    def compute_from_probabilities(self, *inputs: Tensor) -> Tensor:
        probabilities, logits, labels, weights, cap = inputs
        losses = -select_label_scores(self.compute_log_softmax(probabilities, logits, T.neq(weights, 0)), labels)
        return sum_capped_losses(losses, weights, cap)

    def compute_from_logits(self, *inputs: Tensor) -> Tensor:
        return compute_cross_entropy(*inputs)[0]


class ProbabilityBinaryLoss(ProbabilityOp):
    """The binary cross-entropy -t log p - (1 - t) log(1 - p). Values at padded positions are finite and unspecified."""

    activation = SIGMOID

    def compute_from_probabilities(self, *inputs: Tensor) -> Tensor:
        p, logits, targets, *masks = inputs
        mask = masks[0] if masks else None
        p, logits = apply_mask(p, mask), apply_mask(logits, mask)
        is_exact = self.compare_probabilities(p, T.sigmoid(logits))
        log_p = self.compute_logarithm(p, -T.softplus(-logits), is_exact)
        log_complement = self.compute_logarithm(1 - p, -T.softplus(logits), is_exact)
        return -multiply_logarithms(targets, log_p) - multiply_logarithms(1 - targets, log_complement)

    def compute_from_logits(self, *inputs: Tensor) -> Tensor:
        logits, targets, *masks = inputs
        return BinaryLoss()(apply_mask(logits, masks[0] if masks else None), targets)
