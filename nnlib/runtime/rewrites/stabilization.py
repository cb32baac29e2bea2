"""Rewrites that prevent infinity and NaN in the logarithm of a saturated sigmoid and in its gradient.

The chain rule gives the gradient of log(p) or log(1 - p), for p = sigmoid(x), as (g / p - h / (1 - p)) * p * (1 - p).
The product is NaN if p rounds to 0 or 1, so the factor p * (1 - p) is distributed over the terms and cancelled.
"""

from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as T
from pytensor import scalar
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.scalar.math import Sigmoid
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor, Subtensor

_MAX_DEPTH = 16  # the maximum number of operations between a division and the factor that cancels it
_SELECTIONS = (AdvancedSubtensor, DimShuffle, Reshape, SpecifyShape, Subtensor)


def _get_operands(x: Variable, op_type: Any) -> list[Variable]:
    """Return the inputs of `x.owner` if it is an `Elemwise` with a scalar operation of `op_type`, else `[]`."""
    is_match = x.owner and isinstance(x.owner.op, Elemwise) and isinstance(x.owner.op.scalar_op, op_type)
    return x.owner.inputs if is_match else []


def _is_one(x: Variable) -> bool:
    while x.owner and isinstance(x.owner.op, DimShuffle):
        x = x.owner.inputs[0]
    return isinstance(x, Constant) and all(x.broadcastable) and bool(np.all(x.data == 1))


def _find_logits(p: Variable) -> tuple[Variable, int] | None:
    """Return `(x, sign)` with `p == sigmoid(sign * x)`, if `p` selects elements of `sigmoid(x)` or `1 - sigmoid(x)`."""
    if p.owner is None or not p.dtype.startswith("float"):
        return None
    if operands := _get_operands(p, Sigmoid):
        return operands[0].astype(p.dtype), 1
    if (operands := _get_operands(p, scalar.Sub)) and _is_one(operands[0]) and (match := _find_logits(operands[1])):
        return match[0].astype(p.dtype), -match[1]
    if (isinstance(p.owner.op, _SELECTIONS) or _get_operands(p, scalar.Cast)) and (
        match := _find_logits(p.owner.inputs[0])
    ):
        return p.owner.op(match[0], *p.owner.inputs[1:]), match[1]
    return None


def _has_sigmoid_divisor(x: Variable) -> bool:
    operands = _get_operands(x, scalar.TrueDiv)
    return bool(operands) and _find_logits(operands[1]) is not None


def _get_linear_indices(x: Variable) -> range:
    """Return the indices of the inputs in which `x` is linear. A product is linear in each factor separately."""
    if operands := _get_operands(x, scalar.Add | scalar.Sub | scalar.Neg | scalar.Mul | scalar.Identity):
        return range(len(operands))
    if operands := _get_operands(x, scalar.Switch | scalar.Second):
        return range(1, len(operands))
    if _get_operands(x, scalar.TrueDiv | scalar.Cast) or isinstance(x.owner_op, DimShuffle | Reshape | SpecifyShape):
        return range(1)
    return range(2 if isinstance(x.owner_op, IncSubtensor | AdvancedIncSubtensor) else 0)


def _align_logits(logits: Variable, node: Apply, index: int) -> Variable:
    """Map `logits`, which align element-wise with the output of `node`, to align with `node.inputs[index]`."""
    op, x = node.op, node.inputs[index]
    if isinstance(op, Reshape):
        return T.specify_shape(logits.reshape(x.shape, ndim=x.ndim), x.type.shape)
    if isinstance(op, DimShuffle):
        return logits.dimshuffle([op.new_order.index(axis) if axis in op.shuffle else "x" for axis in range(x.ndim)])
    if isinstance(op, IncSubtensor | AdvancedIncSubtensor) and index == 1:
        read = Subtensor if isinstance(op, IncSubtensor) else AdvancedSubtensor
        return read(op.idx_list)(logits, *node.inputs[2:])
    return logits


def _cancel_division(quotient: Variable, logits: Variable) -> Variable:
    """Return `quotient * sigmoid(logits) * sigmoid(-logits)`. The divisor of `quotient` must be a sigmoid."""
    numerator, divisor = quotient.owner.inputs
    divisor_logits, sign = _find_logits(divisor)  # type: ignore[misc]
    result = numerator * T.sigmoid(-logits if sign > 0 else logits)
    if divisor_logits is logits:
        return result
    # `divisor_logits` and `logits` are not provably equal, so the ratio of their sigmoids is computed explicitly.
    ratio = T.exp(T.softplus(-sign * divisor_logits) - T.softplus(-sign * logits))
    return result * T.switch(T.eq(divisor_logits, logits), 1, ratio)


def _multiply_by_derivative(grad: Variable, logits: Variable) -> Variable | None:
    """Return `grad * sigmoid(logits) * sigmoid(-logits)`, or None if no term of `grad` divides by a sigmoid."""

    @cache
    def has_division(x: Variable, depth: int) -> bool:
        if depth == _MAX_DEPTH or not x.dtype.startswith("float"):
            return False
        return _has_sigmoid_divisor(x) or any(
            has_division(x.owner.inputs[i], depth + 1) for i in _get_linear_indices(x)
        )

    def distribute_factor(x: Variable, logits: Variable, depth: int) -> Variable:
        is_aligned = isinstance(x.owner_op, Elemwise) or x.broadcastable == logits.broadcastable
        if not is_aligned or not has_division(x, depth):
            return x * T.sigmoid(logits) * T.sigmoid(-logits)
        if _has_sigmoid_divisor(x):
            return _cancel_division(x, logits)
        inputs, indices = list(x.owner.inputs), list(_get_linear_indices(x))
        if _get_operands(x, scalar.Mul):
            indices = [next(index for index in indices if has_division(inputs[index], depth + 1))]
        for index in indices:
            inputs[index] = distribute_factor(inputs[index], _align_logits(logits, x.owner, index), depth + 1)
        return x.owner.op(*inputs)

    return distribute_factor(grad, logits, 0) if has_division(grad, 0) else None


@node_rewriter([T.mul])
def _stabilize_sigmoid_gradient(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Rewrite `(grad * p) * (1 - p)`, the pullback of `p = sigmoid(x)`, to cancel divisions by `p` or `1 - p`."""
    if len(node.inputs) != 2:
        return None
    product = _get_operands(node.inputs[0], scalar.Mul)
    complement = _get_operands(node.inputs[1], scalar.Sub)
    if len(product) != 2 or not complement or not _is_one(complement[0]):
        return None
    logits = _get_operands(product[1], Sigmoid)
    if not logits or logits != _get_operands(complement[1], Sigmoid):
        return None
    result = _multiply_by_derivative(product[0], logits[0].astype(product[1].dtype))
    return None if result is None else [result.astype(node.outputs[0].dtype)]


@node_rewriter([T.log])
def _stabilize_log_sigmoid(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    if (match := _find_logits(node.inputs[0])) is None:
        return None
    logits, sign = match
    return [-T.softplus(-logits if sign > 0 else logits)]


_REWRITER = in2out(_stabilize_sigmoid_gradient, _stabilize_log_sigmoid, ignore_newtrees=True)


def stabilize_sigmoids(graph: FunctionGraph) -> None:
    """Apply the sigmoid rewrites to `graph` in place. Their patterns match only before any other rewrite has run."""
    if any(_get_operands(node.outputs[0], Sigmoid) for node in graph.apply_nodes):
        _REWRITER.rewrite(graph)
