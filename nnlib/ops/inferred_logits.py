"""A compile-time check that scores which a cost interpreted as logits were not replaced by probabilities.

`givens`, `graph_replace` or an input of `scan` can replace the scores after the cost is built.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from pytensor.compile.builders import OpFromGraph, SymbolicOp
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import TensorVariable as Tensor

from nnlib.ops.compiler_hints import InlinedOp
from nnlib.ops.graph_utils import get_cached_op
from nnlib.ops.provenance import Kind, Kinds, classify_inner_inputs, classify_outputs

FROM_LOGITS_HINT = (
    "Pass from_logits=False if they are probabilities, or from_logits=True if they are logits. "
    "In fit and evaluate, use functools.partial for that."
)


class InferredLogits(InlinedOp):
    """An identity operation that marks scores which a cost interpreted as logits because `from_logits` was None."""

    def build_inner_graph(self, x: Tensor) -> list[Tensor]:
        return [x.copy()]

    def pullback(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        return list(grads)

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return shapes


def mark_inferred_logits(x: Tensor) -> Tensor:
    return get_cached_op(InferredLogits, (x.type,)).make_node(x).outputs[0]


def _get_core_op(node: Apply) -> Op:
    return getattr(node.op, "core_op", node.op)


@lru_cache(maxsize=256)
def _contains_marker(op: Op) -> bool:
    if isinstance(op, SymbolicOp):
        return isinstance(op, InferredLogits)
    return bool(_find_marked_nodes(op.inner_outputs, ()))


def _find_marked_nodes(outputs: Sequence[Variable], blockers: Iterable[Variable]) -> list[Apply]:
    nodes = toposort(outputs, blockers=blockers)
    return [node for node in nodes if isinstance(op := _get_core_op(node), Scan | OpFromGraph) and _contains_marker(op)]


def _find_probability_inputs(outputs: Sequence[Variable], known: Kinds) -> list[bool]:
    """Return, for each `InferredLogits` in the graph or an inner graph, whether its input may be probabilities."""
    results = []
    for node in _find_marked_nodes(outputs, known):
        op, kinds = _get_core_op(node), classify_outputs(node.inputs, known)
        if isinstance(op, InferredLogits):
            results.append(kinds[0] >= Kind.PROBABILITY)
            continue
        inner_kinds = dict(zip(op.inner_inputs, classify_inner_inputs(op, kinds), strict=True))
        # Inner graphs have no layer metadata, so report only results that are true for `inner_kinds` and false for
        # `baseline_kinds`.
        baseline_kinds = {x: kind if kind < Kind.PROBABILITY else Kind.DATA for x, kind in inner_kinds.items()}
        actual, baseline = (_find_probability_inputs(op.inner_outputs, x) for x in (inner_kinds, baseline_kinds))
        results += [is_found and not was_found for is_found, was_found in zip(actual, baseline, strict=True)]
    return results


def check_inferred_logits(outputs: Sequence[Variable], givens: Mapping[Variable, Variable]) -> None:
    """Raise if, after the substitution of `givens`, the input of an `InferredLogits` may contain probabilities."""
    if not _find_marked_nodes(outputs, givens):
        return
    known = dict(zip(givens, classify_outputs(list(givens.values()), {}), strict=True))
    if any(_find_probability_inputs(outputs, known)):
        raise ValueError(
            "A cost read its scores as logits when it was built, but they may be probabilities that arrive through "
            f"givens, graph_replace or an input of scan. {FROM_LOGITS_HINT}"
        )
