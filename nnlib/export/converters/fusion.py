"""Fusion of subgraphs into single ONNX operators: activations, normalizations, and products with a bias."""

import math
from collections.abc import Callable
from functools import reduce

from pytensor import scalar
from pytensor.graph import Apply, Constant, Variable

from nnlib.export.arithmetic import add, divide, multiply
from nnlib.export.arrays import make_filled, remove_axes, reshape_value, split_transpose, transpose_axes
from nnlib.export.conversion import Conversion
from nnlib.export.graph import Value, emit_node
from nnlib.ops.graph_utils import get_scalar_op


def _get_operands(x: Variable, op_type: type) -> list[Variable]:
    return x.owner.inputs if isinstance(get_scalar_op(x.owner), op_type) else []


def _get_scalar_constant(x: Variable | Value) -> float:
    """Return the value of `x` if it is a constant with one element, and otherwise NaN."""
    data = x.data if isinstance(x, Constant | Value) else None
    return math.nan if data is None or data.size != 1 else data.item()


def _is_close(number: float, expected: float) -> bool:
    """Return whether `number` equals `expected` after rounding to float32."""
    return math.isclose(number, expected, rel_tol=2e-7)


def _move_before_pooling(x: Value, apply_function: Callable[[Value], Value | None]) -> Value | None:
    """Return `apply_function(x)`, with the non-decreasing `apply_function` applied before the `MaxPool` of `x`.

    A runtime can then fuse the function with the preceding convolution. Return None unless `x` is the max pooling of a
    convolution, which may be batch-normalized.
    """
    operands = x.get_operands("MaxPool")
    if not operands or not (operands[0].get_operands("BatchNormalization") or operands)[0].get_operands("Conv"):
        return None
    assert x.node is not None
    result = apply_function(operands[0])
    return result and x.builder.add_node("MaxPool", [result], [(x.dtype, x.shape)], x.node.attributes)[0]


def _apply_activation(op_type: str, x: Value, **attributes: float) -> Value:
    # Apply the activation before a `Reshape`, so that a runtime can fuse it with the preceding matrix product.
    if operands := x.get_operands("Reshape"):
        return reshape_value(_apply_activation(op_type, operands[0], **attributes), x.shape)

    def apply_function(operand: Value) -> Value:
        return emit_node(op_type, [operand], operand.shape, "", **attributes)

    source, order = split_transpose(x)
    result = _move_before_pooling(source, apply_function) if op_type == "Relu" else None
    return transpose_axes(result or apply_function(source), order)


def _fuse_rectifier(conversion: Conversion, node: Apply) -> Value | None:
    """Match `switch(x <= 0, slope * x, x)`, with a constant `slope`, or `switch(x <= 0, 0, x)`."""
    condition, negative_part, x = node.inputs
    comparison = _get_operands(condition, scalar.LE)
    if not comparison or comparison[0] is not x or _get_scalar_constant(comparison[1]) != 0:
        return None
    if _get_scalar_constant(negative_part) == 0:
        return _apply_activation("Relu", conversion.get_operand(node, x))
    factors = _get_operands(negative_part, scalar.Mul)
    if len(factors) == 2 and factors[1] is x and math.isfinite(slope := _get_scalar_constant(factors[0])):
        return _apply_activation("LeakyRelu", conversion.get_operand(node, x), alpha=slope)
    return None


def _fuse_gelu(conversion: Conversion, node: Apply) -> Value | None:
    """Match a product with the factors x and erfc(-x / √2), to which PyTensor rewrites GELU."""
    for factor in node.inputs:
        arguments = _get_operands(factor, scalar.Erfc)
        operands = _get_operands(arguments[0], scalar.Mul) if arguments else []
        if (
            len(operands) == 2
            and _is_close(_get_scalar_constant(operands[0]), -math.sqrt(0.5))
            and operands[1] in node.inputs
        ):
            others = list(node.inputs)
            others.remove(factor)
            others.remove(operands[1])
            values = [conversion.get_operand(node, x) for x in (operands[1], *others)]
            if all(x.dtype == "float32" for x in values):
                scale = reduce(multiply, values[1:], conversion.builder.add_constant(2, "float32"))
                return multiply(_apply_activation("Gelu", values[0]), scale)
    return None


def _extract_static_vector(x: Value, like: Value, axis: int) -> Value | None:
    """Return `x` as a vector if it is static and varies only along `axis` of `like`, and otherwise None."""
    expected_shape = tuple(size if index == axis else 1 for index, size in enumerate(like.shape))
    if not x.is_static or x.dtype != like.dtype or x.shape != expected_shape:
        return None
    source, order = split_transpose(x)
    return remove_axes(source, [index for index in range(x.ndim) if index != order[axis]])


def _find_averaged_value(mean: Value) -> Value | None:
    """Return x if `mean` is the mean of x over its last axis, and otherwise None."""
    factors = mean.get_operands("Mul")
    expanded = factors[0].get_operands("Unsqueeze") if factors else []
    summed = expanded[0].get_operands("ReduceSum") if expanded else []
    if not summed or not isinstance(size := summed[0].shape[-1], int):
        return None
    is_last_axis = expanded[1].is_constant(mean.ndim - 1) and summed[1].is_constant(mean.ndim - 1)
    return summed[0] if is_last_axis and _is_close(_get_scalar_constant(factors[1]) * size, 1) else None


def _fuse_layer_norm(centered: Value, gain: Value, deviation: Value) -> Value | None:
    terms = [term for x in deviation.get_operands("Sqrt") for term in x.get_operands("Add")]
    operands = centered.get_operands("Sub")
    if len(terms) != 2 or not operands or _find_averaged_value(operands[1]) is not operands[0]:
        return None
    squares = _find_averaged_value(terms[0])
    scale = _extract_static_vector(gain, centered, centered.ndim - 1)
    epsilon = _get_scalar_constant(terms[1])
    if not scale or not squares or squares.get_operands("Mul") != [centered] * 2 or not epsilon > 0:
        return None
    return emit_node("LayerNormalization", [operands[0], scale], centered.shape, epsilon=epsilon)


def _fuse_batch_norm(centered: Value, gain: Value, deviation: Value) -> Value | None:
    """Match a normalization by running statistics in the channels-first layout of a convolution's output."""
    source, order = split_transpose(centered)
    operands = source.get_operands("Sub")
    if source is centered or not operands or operands[0].shape != source.shape or order[-1] != 1:
        return None
    mean = _extract_static_vector(operands[1], source, 1)
    numerator, denominator = (_extract_static_vector(x, centered, centered.ndim - 1) for x in (gain, deviation))
    if not (mean and numerator and denominator):
        return None
    scale = divide(numerator, denominator)
    zeros, ones = (make_filled(mean.builder, mean.shape, number, mean.dtype) for number in (0, 1))

    def apply_batch_norm(x: Value) -> Value:
        return emit_node("BatchNormalization", [x, scale, zeros, mean, ones], x.shape, epsilon=0.0)

    is_increasing = numerator.weight is not None and numerator.weight.min() > 0 and deviation.get_operands("Sqrt")
    result = _move_before_pooling(operands[0], apply_batch_norm) if is_increasing else None
    return transpose_axes(result or apply_batch_norm(operands[0]), order)


def _fuse_normalization(conversion: Conversion, node: Apply) -> Value | None:
    """Match `centered * gain / deviation`."""
    factors = _get_operands(node.inputs[0], scalar.Mul)
    if len(factors) != 2:
        return None
    centered, gain, deviation = (conversion.get_operand(node, x) for x in (*factors, node.inputs[1]))
    if centered.dtype != "float32" or deviation.dtype != "float32":
        return None
    return _fuse_layer_norm(centered, gain, deviation) or _fuse_batch_norm(centered, gain, deviation)


_PATTERNS: dict[type, Callable[[Conversion, Apply], Value | None]] = {
    scalar.Switch: _fuse_rectifier,
    scalar.Mul: _fuse_gelu,
    scalar.TrueDiv: _fuse_normalization,
}


def fuse_pattern(conversion: Conversion, node: Apply) -> Value | None:
    """Return the output of the `Elemwise` `node` if it is the root of a float32 pattern in `_PATTERNS`, else None."""
    fuse = _PATTERNS.get(type(node.op.scalar_op))
    if fuse is None or any(conversion.get_precision(node).get_dtype(x) not in ("bool", "float32") for x in node.inputs):
        return None
    return fuse(conversion, node) if conversion.get_output_dtype(node) == "float32" else None


def _add_bias(x: Value, term: Value) -> Value | None:
    """Return `x + term` with `term` fused as the bias input of `x.node`, or None if that fusion is not possible."""
    if x.node is None or x.kind != "f":
        return None
    if result := _move_before_pooling(x, lambda operand: _add_bias(operand, term)):
        return result
    op_type = x.node.op_type
    inputs = x.get_operands(op_type)
    bias = _extract_static_vector(term, x, x.ndim - 1 if op_type == "LayerNormalization" else 1)
    if bias is None:
        return None
    if op_type == "MatMul" and x.ndim == 2:
        return emit_node("Gemm", [*inputs, bias], x.shape)
    if op_type in ("Conv", "ConvTranspose", "LayerNormalization") and len(inputs) == 2:
        inputs.append(bias)
    elif op_type == "BatchNormalization":
        inputs[2] = add(inputs[2], bias)
    else:
        return None
    return x.builder.add_node(op_type, inputs, [(x.dtype, x.shape)], x.node.attributes)[0]


def add_terms(*terms: Value) -> Value:
    """Return the sum of `terms`, with each bias fused into the preceding operator."""
    result = terms[0]
    for term in terms[1:]:
        result = _add_bias(result, term) or _add_bias(term, result) or add(result, term)
    return result
