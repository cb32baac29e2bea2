"""Deriving the weighted form of a loss or metric from its graph.

A loss reduces the positions of a batch by sums, optionally divided by a size or by another sum. Multiplying the terms
of each sum by weights with mean 1 is equivalent to repeating the rows in proportion to their weights.
"""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import pytensor.tensor as T
from pytensor.graph import Apply, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, walk
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import Cast, TrueDiv
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.basic import Alloc, Join, MakeVector, Split
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Argmax, Dot, Sum
from pytensor.tensor.shape import Reshape, Shape, SpecifyShape
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.special import LogSoftmax, LogSumExp, Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from nnlib.metadata import get_metadata
from nnlib.ops.assertions import assert_shape, escape_braces, get_shape
from nnlib.ops.cross_entropy import BinaryLoss, CrossEntropy
from nnlib.ops.graph_utils import find_value_sources, get_scalar_op, promote_dtype
from nnlib.ops.probability_losses import LogProbabilities, ProbabilityBinaryLoss, ProbabilityCrossEntropy

_AXIS_OPS = Argmax, ArgSortOp, CAReduce, CumOp, LogSoftmax, LogSumExp, Softmax, SortOp
_ROW_WISE_OPS = AdvancedSubtensor, BinaryLoss, Elemwise, LogProbabilities, ProbabilityBinaryLoss
_HINT = (
    "Write it as a mean of one term for each weighted position, or give the function a parameter sample_weight and "
    "return the weighted mean."
)


def _multiply_by_weights(x: Tensor, weights: Tensor, subject: str) -> Tensor:
    """Return `x * weights`, aligned on the leading axes, with 0 · NaN defined as 0. `subject` names `x` in errors."""
    message = (
        f"Weights of shape {{}} do not match the leading axes of the terms of {escape_braces(subject)}, "
        f"which have shape {{}}. {_HINT}"
    )
    weights = assert_shape(weights, get_shape(x)[: weights.ndim], message, weights, x)
    factors = T.shape_padright(weights, x.ndim - weights.ndim)
    if x.dtype in ("float32", "float64"):
        factors = promote_dtype(factors, x.dtype)
    else:
        x = promote_dtype(x, weights.dtype)
    return T.switch(T.eq(factors, 0), 0, x * factors)


class WeightedGraphBuilder:
    """Weights the sums over positions in the graph of `subject`, such as "the loss".

    Parameters
    ----------
    weights
        The weights, on the leading axes of the terms. `build_weighted_scalar` requires a mean of 1.
    inputs
        The input variables of the graph.
    outputs
        The model's outputs, at which the graph traversal stops.
    """

    def __init__(self, subject: str, weights: Tensor, inputs: Iterable[Variable], outputs: Iterable[Variable]) -> None:
        self._subject = subject
        self._weights = weights
        self._inputs = set(inputs)
        self._outputs = set(outputs)

    def build_weighted_scalar(self, value: Tensor) -> Tensor:
        """Return the weighted form of `value`. Raise `ValueError` if it cannot be derived."""

        @cache
        def rebuild_reduced(x: Tensor) -> Tensor:
            """Return the weighted form of `x`, which has no row axis."""
            node = x.owner
            if node is None or not self._depends_on_data(x):
                return x
            if isinstance(node.op, CheckAndRaise):
                return node.op(rebuild_reduced(node.inputs[0]), *node.inputs[1:])
            if isinstance(node.op, CrossEntropy | ProbabilityCrossEntropy):
                return self._weight_fused_loss(node)[0]
            if any(map(self._has_row_axis, node.inputs)):
                if not isinstance(node.op, Sum):
                    raise self._make_error(f"it reduces the batch by {node.op}, which is not a sum")
                return self._sum_weighted_terms(node.inputs[0], node.op.axis)
            operands = list(map(rebuild_reduced, node.inputs))
            # A weighted count is a float, so an operation with a fixed integer dtype would truncate it.
            if isinstance(get_scalar_op(node), Cast) and "int" in x.dtype and "int" in node.inputs[0].dtype:
                return operands[0]
            if isinstance(node.op, Sum):
                return operands[0].sum(node.op.axis)
            if isinstance(node.op, MakeVector):
                return T.stack(operands)
            return node.op.make_node(*operands).outputs[x.index]

        weighted = rebuild_reduced(self._share_fused_pass(value))
        return promote_dtype(weighted, value.dtype if "float" in value.dtype else "float32")

    def _depends_on_data(self, x: Variable) -> bool:
        return not self._inputs.isdisjoint(find_value_sources([x]))

    def _has_row_axis(self, x: Variable) -> bool:
        """Return whether `x` depends on the data other than through scalars and sums over the first axis."""

        def get_unreduced_operands(variable: Variable) -> Sequence[Variable]:
            op = variable.owner_op
            is_row_sum = isinstance(op, Sum) and 0 in (op.axis or ())
            if op is None or is_row_sum or isinstance(op, Shape) or getattr(variable, "ndim", None) == 0:
                return []
            return variable.owner.inputs

        return any(each in self._inputs or each in self._outputs for each in walk([x], get_unreduced_operands))

    def _make_error(self, reason: str) -> ValueError:
        return ValueError(f"The weighted form of {self._subject} cannot be derived: {reason}. {_HINT}")

    def _sum_weighted_terms(self, terms: Tensor, axes: Sequence[int] | None) -> Tensor:
        if axes is not None and not set(axes).issuperset(range(self._weights.ndim)):
            raise self._make_error(f"it sums over the axes {axes}, but the weights have {self._weights.ndim} axes")
        products = self.multiply_terms(terms)
        # The mean of the weights is 1 only up to rounding. Dividing by it in float64 makes a perfect accuracy equal 1.
        return (products.astype("float64").sum(axes) / self._weights.astype("float64").mean()).astype(products.dtype)

    def multiply_terms(self, terms: Tensor) -> Tensor:
        """Return `terms` times the weights, which are repeated if a reshape has merged the leading axes of `terms`."""
        weights = self._weights
        reshape_inputs = [
            x.owner.inputs[0]
            for x in walk([terms], self._get_row_operands)
            if isinstance(x.owner_op, Reshape) and x.ndim < x.owner.inputs[0].ndim and self._has_row_axis(x)
        ]
        source = max(reshape_inputs, key=lambda x: x.ndim, default=None)
        if source is not None and source.ndim >= weights.ndim and 1 in (weights.ndim, terms.ndim):
            repeat_count = T.maximum(terms.shape[0] // T.prod(source.shape[: weights.ndim]), 1)
            weights = T.broadcast_to(weights.reshape((-1, 1)), (weights.size, repeat_count)).ravel()
        return _multiply_by_weights(terms, weights, self._subject)

    def _get_row_operands(self, x: Tensor) -> Sequence[Tensor]:
        """Return the operands that share the row axis of `x`. Raise if a row of `x` is computed from other rows."""
        node = x.owner
        if node is None or x in self._outputs or get_metadata(x).has_features or not self._depends_on_data(x):
            return []
        op = getattr(node.op, "core_op", node.op)
        operands = node.inputs[:1]
        if isinstance(op, Dot) and x.ndim <= 2:
            preserves_rows = not self._depends_on_data(node.inputs[1])
        elif isinstance(op, DimShuffle):
            preserves_rows = op.new_order[:1] == (0,)
        elif isinstance(op, Subtensor):
            preserves_rows = op.idx_list[0] == slice(None)
        elif isinstance(op, _AXIS_OPS):
            preserves_rows = op.axis is not None and all(np.mod(op.axis, operands[0].ndim).flat)
        elif isinstance(op, Join | Split):
            preserves_rows = op.axis != 0
            operands = node.inputs
        elif isinstance(op, Alloc):
            preserves_rows = operands[0].ndim == x.ndim
        elif isinstance(op, CheckAndRaise | Reshape | SpecifyShape):
            preserves_rows = True
        else:
            return node.inputs if isinstance(op, _ROW_WISE_OPS) else []
        if not preserves_rows:
            raise self._make_error(f"it combines or reorders the rows of the batch by {op} before the final sum")
        return operands

    def _weight_fused_loss(self, node: Apply) -> list[Tensor]:
        """Rebuild the fused cross-entropy `node` with weighted `build_loss_operands` weights; return its outputs."""
        *scores_and_labels, operand, cap = node.inputs
        quotient = operand.owner.inputs[0] if isinstance(operand.owner_op, Reshape) else operand
        if not isinstance(get_scalar_op(quotient.owner), TrueDiv):
            raise self._make_error(f"the operands of {node.op} do not come from softmax_cross_entropy")
        factors, count = quotient.owner.inputs
        count = count.owner.inputs[0] if count.ndim else count
        # PyTensor merges the loss and accuracy nodes only if their graphs are equal, including assertion messages.
        builder = WeightedGraphBuilder("the cross-entropy", self._weights, self._inputs, self._outputs)
        factors = builder.multiply_terms(factors)
        weighted = promote_dtype(factors / builder.build_weighted_scalar(count), operand.dtype)
        weighted = operand.type.filter_variable(weighted if quotient is operand else weighted.ravel())
        return node.op.make_node(*scores_and_labels, weighted, cap).outputs

    def _share_fused_pass(self, value: Tensor) -> Tensor:
        """Return `value` with the argmax output of the weighted loss, so that the logits are read only once."""
        replacements = {
            x: self._weight_fused_loss(x.owner)[1]
            for x in ancestors([value], self._outputs)
            if isinstance(x.owner_op, CrossEntropy) and x.index == 1
        }
        return graph_replace(value, replacements) if replacements else value
