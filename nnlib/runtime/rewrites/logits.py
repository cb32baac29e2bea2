"""Rewriting the losses of `ops.probability_losses` as functions of the logits, where the result is equivalent.

The pass runs after `T.grad` and `givens`, and removes every `ProbabilityOp` and `ProbabilityGradient` from the graph.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import pytensor.scalar as scalar
import pytensor.tensor as T
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.shape import Shape

from nnlib.ops.graph_utils import get_scalar_op, promote_dtype, substitute_variables
from nnlib.ops.inferred_logits import InferredLogits
from nnlib.ops.labels import assert_probabilities
from nnlib.ops.logits import Activation, find_activation_inputs, recover_logits
from nnlib.ops.probability_losses import ProbabilityGradient, ProbabilityOp, RankingScores, compute_gradients


def _has_matching_logits(node: Apply, activation: Activation) -> bool:
    """Return whether `node.inputs[0]` still equals `activation` applied to the logits `node.inputs[1]`."""
    logits = recover_logits(node.inputs[0], activation)
    return logits is not None and equal_computations([logits], [node.inputs[1]])


def _rebuild_inputs(op: ProbabilityOp, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return `inputs` with the stale logits replaced by logits recovered from the probabilities, or by NaN."""
    probabilities, _, *operands = inputs
    if (logits := recover_logits(probabilities, op.activation)) is None:
        logits = T.full_like(probabilities, float("nan"), probabilities.dtype)  # NaN logits match no probability
        if not isinstance(op, RankingScores):
            probabilities = assert_probabilities(probabilities, "The cost was built for probabilities, so the scores")
    return [probabilities, logits, *operands]


def _is_binary_addition(node: Apply) -> bool:
    return isinstance(get_scalar_op(node), scalar.Add) and len(node.inputs) == 2


def _iter_partial_sums(graph: FunctionGraph, x: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yield `(total, other_terms)` for `x` itself and for each sum in `graph` that contains `x` as a term."""
    yield x, []
    for node, index in graph.clients[x]:
        if _is_binary_addition(node) and node.inputs[0].broadcastable == node.inputs[1].broadcastable:
            for total, terms in _iter_partial_sums(graph, node.outputs[0]):
                yield total, [node.inputs[1 - index], *terms]


def _compute_activation_input_grads(node: Apply, probabilities_grad: Tensor) -> list[Tensor]:
    """Return the gradients for the inputs of the activations, as `T.grad` builds them from `probabilities_grad`."""
    sources = find_activation_inputs(node.inputs[0], node.op.forward.activation)
    known_grads = {node.inputs[0]: probabilities_grad}
    return T.grad(None, sources, sources, known_grads=known_grads, disconnected_inputs="ignore")


def _find_additions(graph: FunctionGraph, node: Apply, probabilities_grad: Tensor) -> list[tuple[Apply, int]]:
    """Return each addition node and input index at which `probabilities_grad` is added to the logits' gradient.

    The list is empty unless `probabilities_grad` is backpropagated unmodified, which `consider_constant` can prevent.
    """
    descendants = list(walk([probabilities_grad], lambda x: [y for each, _ in graph.clients[x] for y in each.outputs]))
    additions = []
    for term in _compute_activation_input_grads(node, probabilities_grad):
        matches = [x for x in descendants if x.owner_op == term.owner_op and equal_computations([x], [term])]
        clients = graph.clients[matches[0]] if len(matches) == 1 else []
        if len(clients) != 1 or not _is_binary_addition(clients[0][0]):
            return []
        additions.append(clients[0])
    return additions if len(dict(additions)) == len(additions) else []


def _replace_variable(graph: FunctionGraph, old: Tensor, new: Tensor) -> None:
    if old in graph.variables:
        graph.replace(old, promote_dtype(new, old.dtype), reason="rewrite_probability_losses", import_missing=True)


def _remove_probabilities_gradient(graph: FunctionGraph, node: Apply) -> bool:
    """Remove the first output of the gradient `node` from the logits' gradient. Return True on success."""
    for total, other_terms in _iter_partial_sums(graph, node.outputs[0]):
        if additions := _find_additions(graph, node, total):
            remainders = _compute_activation_input_grads(node, reduce(T.add, other_terms)) if other_terms else None
            for position, (addition, index) in enumerate(additions):
                if remainders:
                    _replace_variable(graph, addition.inputs[index], remainders[position])
                else:
                    _replace_variable(graph, addition.outputs[0], addition.inputs[1 - index])
            return True
    return False


def _rewrite_gradient(graph: FunctionGraph, node: Apply) -> None:
    op = node.op.forward
    inputs, _, (output_grad,) = node.op.split_inputs(node.inputs)
    indices = op.get_differentiable_indices()
    is_matching = _has_matching_logits(node, op.activation)
    if is_matching and graph.clients[node.outputs[1]] and _remove_probabilities_gradient(graph, node):
        logit_indices = [index - 1 for index in indices[1:]]
        grads = compute_gradients(op.compute_from_logits, inputs[1:], logit_indices, output_grad)
        for old, new in zip(node.outputs[1:], grads, strict=True):
            _replace_variable(graph, old, new)
    if node in graph.apply_nodes:
        inputs = inputs if is_matching else _rebuild_inputs(op, inputs)
        grads = compute_gradients(op.compute_from_probabilities, inputs, indices, output_grad)
        for old, new in zip(node.outputs, grads, strict=True):
            _replace_variable(graph, old, new)


def _rewrite_loss(graph: FunctionGraph, node: Apply) -> None:
    op = node.op
    if _has_matching_logits(node, op.activation):
        probabilities, logits, *operands = node.inputs
        # The label assertions of a cost and a metric are merged only if they use the shape of the same variable.
        for client, index in list(graph.clients[probabilities]):
            if isinstance(client.op, Shape):
                graph.change_node_input(client, index, logits, check=False)
        output = op.compute_from_logits(logits, *operands)
    else:
        output = op.compute_from_probabilities(*_rebuild_inputs(op, node.inputs))
    _replace_variable(graph, node.outputs[0], output)


def rewrite_probability_losses(outputs: Sequence[Variable], inputs: Sequence[Variable] = ()) -> list[Variable]:
    """Return `outputs` without `InferredLogits`, `ProbabilityOp` or `ProbabilityGradient`, in a copy of the graph.

    `inputs` are the function's input variables, which are treated as leaves even if they have an owner node.
    """
    if not any(isinstance(node.op, InferredLogits | ProbabilityOp | ProbabilityGradient) for node in toposort(outputs)):
        return list(outputs)
    placeholders = {x: x.type() for x in inputs if x.owner}
    graph = FunctionGraph(outputs=substitute_variables(outputs, placeholders), clone=False)
    for node in reversed(graph.toposort()):
        if node in graph.apply_nodes and isinstance(node.op, ProbabilityGradient):
            _rewrite_gradient(graph, node)
        elif node in graph.apply_nodes and isinstance(node.op, ProbabilityOp):
            _rewrite_loss(graph, node)
    for node in graph.toposort():
        if isinstance(node.op, InferredLogits):
            _replace_variable(graph, node.outputs[0], node.inputs[0])
    return substitute_variables(graph.outputs, {placeholder: x for x, placeholder in placeholders.items()})
