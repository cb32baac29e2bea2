"""NaN checks on the inputs of `MaxPool`, `LSTM`, `GRU` and `RNN`, which do not propagate NaN in onnxruntime."""

import numpy as np
from pytensor.graph.traversal import walk

from nnlib.export.arithmetic import apply_operator, logical_not, subtract
from nnlib.export.arrays import reduce_axes
from nnlib.export.checks import add_check
from nnlib.export.graph import Value

#: Operators whose outputs are finite if their inputs are finite, except on overflow.
_FINITE_OPERATORS = (
    *("Add", "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "Gelu", "Gemm", "LeakyRelu", "MaxPool"),
    *("Mul", "Relu", "Reshape", "Squeeze", "Sub", "Tanh", "Transpose"),
)


def _find_non_finite_initializer(x: Value) -> Value | None:
    """Return an initializer with NaN or infinity that the static value `x` depends on, or None."""
    for value in walk([x], lambda each: each.get_operands(each.node.op_type) if each.node else []):
        array = value.data if value.weight is None else value.weight
        if array is not None and not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
            return value
    return None


def _is_known_finite(x: Value) -> bool:
    """Return whether `x` is finite for all inputs that pass the existing checks."""
    source = (x.get_operands("Gather") or x.get_operands("Expand") or [x])[0]
    return x.is_finite or (source.is_static and _find_non_finite_initializer(source) is None)


def _find_finiteness_source(x: Value) -> Value:
    """Return the earliest ancestor of `x` whose finiteness implies that `x` is finite, which is cheaper to check."""
    while x.node and x.node.op_type in _FINITE_OPERATORS:
        operands = [operand for operand in x.get_operands(x.node.op_type) if operand.kind == "f"]
        dynamic_operands = [operand for operand in operands if not operand.is_static]
        if len(dynamic_operands) != 1 or not all(_is_known_finite(each) for each in operands if each.is_static):
            break
        (x,) = dynamic_operands
    return x


def reject_nan(x: Value, consumer: str) -> None:
    """Add a run-time check that fails if `x` contains NaN, or both inf and -inf."""
    _check_sum_is_not_nan(reduce_axes("ReduceSum", x, range(x.ndim)), consumer)


def reject_non_finite(x: Value, consumer: str) -> None:
    """Add a run-time check that `x`, or an ancestor of `x`, is finite. If `x` is static, check it during export."""
    if x.is_static and (initializer := _find_non_finite_initializer(x)):
        raise ValueError(
            f"The weight {initializer.name!r} of {consumer} contains NaN or infinity, which onnxruntime would not "
            "propagate. Export a model with finite weights."
        )
    source = _find_finiteness_source(x)
    if not _is_known_finite(source):
        total = reduce_axes("ReduceSum", source, range(source.ndim))
        _check_sum_is_not_nan(subtract(total, total), consumer)


def _check_sum_is_not_nan(total: Value, consumer: str) -> None:
    add_check(logical_not(apply_operator("IsNaN", total)), f"The input of {consumer} contains NaN or infinity.")
