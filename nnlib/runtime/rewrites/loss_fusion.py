"""Fusing `CrossEntropy` and its gradient with the projection x W + b, to avoid materializing the logits matrix.

The pass runs on the final graph, after `T.grad` and `givens`. It skips a projection if any other node reads the values
of the logits or of their gradient.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pytensor.scalar as scalar
import pytensor.tensor as T
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.traversal import walk
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from nnlib.ops.cross_entropy import CrossEntropy, CrossEntropyGradient, SoftmaxLoss
from nnlib.ops.graph_utils import apply_op, get_scalar_op, promote_dtype

type Readers = dict[Tensor, list[tuple[Apply, int]]]


class Projection(NamedTuple):
    """An affine projection `logits = product + b`, where `product = x @ W`. `b` is a single-row matrix, or None."""

    logits: Tensor
    product: Tensor
    x: Tensor
    W: Tensor
    b: Tensor | None


def _is_view(node: Apply) -> bool:
    """Return whether the output of `node` has the elements of its first input, in the same order."""
    return isinstance(node.op, Reshape | SpecifyShape) or isinstance(get_scalar_op(node), scalar.Identity)


def _is_matrix_product(variable: Tensor) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, Dot)


def _is_transpose(variable: Tensor, matrix: Tensor) -> bool:
    node = variable.owner
    return node is not None and getattr(node.op, "is_matrix_transpose", False) and node.inputs[0] is matrix


def _find_projection(logits: Tensor) -> Projection | None:
    """Return the `Projection` of which `logits` is a row-preserving view, or None if there is no match."""
    class_count = logits.type.shape[-1]
    source, has_same_rows = logits, True
    while source.owner and _is_view(source.owner):
        is_reshaped = isinstance(source.owner.op, Reshape)
        source = source.owner.inputs[0]
        has_same_rows = source.type.shape[-1:] == (class_count,) or (has_same_rows and not is_reshaped)
    if not has_same_rows:
        return None
    if _is_matrix_product(source):
        return Projection(source, source, source.owner.inputs[0], source.owner.inputs[1], None)
    if isinstance(get_scalar_op(source.owner), scalar.Add) and len(source.owner.inputs) == 2:
        product, b = source.owner.inputs
        if _is_matrix_product(product) and b.broadcastable == (True, False) and not product.broadcastable[1]:
            return Projection(source, product, product.owner.inputs[0], product.owner.inputs[1], b)
    return None


def _find_value_clients(graph: FunctionGraph) -> Readers:
    """Map each variable of `graph` to the clients that propagate its values, not only its shape, to an output."""
    readers: Readers = {}

    def get_value_inputs(variable: Tensor) -> list[Tensor]:
        node = variable.owner
        return [] if node is None or isinstance(node.op, Shape | Shape_i) else node.inputs

    variables = set(walk(graph.outputs, get_value_inputs))
    for variable in variables:
        readers[variable] = [
            (node, index)
            for node, index in graph.clients[variable]
            if not isinstance(node.op, Shape | Shape_i) and (not node.outputs or not variables.isdisjoint(node.outputs))
        ]
    return readers


def _iter_value_clients(readers: Readers, variable: Tensor, through_casts: bool = False) -> Iterator[tuple[Apply, int]]:
    """Yield `(node, input_index)` for each node that reads `variable` or a view of `variable`."""
    for node, index in readers.get(variable, ()):
        is_cast = isinstance(get_scalar_op(node), scalar.Cast) and node.outputs[0].dtype in ("float32", "float64")
        if index == 0 and (_is_view(node) or (through_casts and is_cast)):
            yield from _iter_value_clients(readers, node.outputs[0], through_casts)
        else:
            yield node, index


def _select_gradient(node: Apply, index: int, projection: Projection, gradients: list[Tensor]) -> Tensor | None:
    """Return the element of `gradients` (for x, W and b) that `node` computes, or None if there is no match.

    `node.inputs[index]` is the gradient with respect to the logits.
    """
    x_gradient, W_gradient, b_gradient = gradients
    if isinstance(node.op, Sum) and node.op.axis == (0,) and node.inputs[0].ndim == 2:
        return b_gradient
    if isinstance(node.op, Dot) and index == 0 and _is_transpose(node.inputs[1], projection.W):
        return x_gradient
    if isinstance(node.op, Dot) and index == 1 and _is_transpose(node.inputs[0], projection.x):
        return W_gradient
    return None


def _build_replacements(graph: FunctionGraph, projection: Projection, class_count: int) -> dict[Tensor, Tensor]:
    """Return replacements that eliminate all uses of `projection.logits`, or an empty dict if a use is not fusible."""
    logits, product, x, W, b = projection
    readers = _find_value_clients(graph)
    if product is not logits and any(node is not logits.owner for node, _ in _iter_value_clients(readers, product)):
        return {}
    replacements: dict[Tensor, Tensor] = {}
    for node, index in _iter_value_clients(readers, logits):
        if not isinstance(node.op, CrossEntropy | CrossEntropyGradient) or index != 0:
            return {}
        rows, labels, weights, cap = node.inputs[:4]
        if rows.type.shape[1] != class_count:
            return {}
        bias = T.zeros((class_count,), weights.dtype) if b is None else b[0]
        # Nodes with equal `inputs`, such as the loss, gradient and accuracy nodes, are merged by a later rewrite.
        inputs = [*(promote_dtype(factor, weights.dtype) for factor in (x, W, bias)), labels, weights, cap]
        loss, best_classes, *gradients = apply_op(SoftmaxLoss, inputs)
        if isinstance(node.op, CrossEntropy):
            replacements |= zip(node.outputs, (loss, best_classes), strict=True)
            continue
        _, _, (output_grad, *_) = node.op.split_inputs(node.inputs)
        for reader, input_index in _iter_value_clients(readers, node.outputs[0], through_casts=True):
            gradient = _select_gradient(reader, input_index, projection, gradients)
            if gradient is None or reader.inputs[input_index].type.shape[-1] != class_count:
                return {}
            replacements[reader.outputs[0]] = promote_dtype(output_grad * gradient, reader.outputs[0].dtype)
    return replacements


def fuse_softmax_losses(graph: FunctionGraph) -> FunctionGraph:
    """Replace projections and their cross-entropies by `SoftmaxLoss` in place, and return `graph`."""
    for node in graph.toposort():
        is_loss = isinstance(node.op, CrossEntropy | CrossEntropyGradient) and node in graph.apply_nodes
        if is_loss and (projection := _find_projection(node.inputs[0])):
            replacements = _build_replacements(graph, projection, node.inputs[0].type.shape[1])
            # A gradient can depend on a loss, so variables are replaced in reverse topological order.
            for old in reversed([output for each in graph.toposort() for output in each.outputs]):
                if old in replacements and old in graph.variables:
                    graph.replace(old, replacements[old], reason="fuse_softmax_losses")
    return graph
