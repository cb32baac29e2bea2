"""Updates of running statistics, recorded as nodes of the graph that uses them."""

from collections.abc import Iterable, Sequence

import pytensor.tensor as T
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable as Tensor

from nnlib.metadata import get_metadata
from nnlib.ops.compiler_hints import InlinedOp
from nnlib.ops.graph_utils import get_cached_op


class StateUpdate(InlinedOp):
    """The identity on `x`, which records that a training step assigns `update` to the shared `variable`."""

    def build_inner_graph(self, x: Tensor, variable: Tensor, update: Tensor) -> list[Tensor]:
        return [x.copy()]

    def pullback(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        return [grads[0], disconnected_type(), disconnected_type()]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False], [False]]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return shapes[:1]


def attach_state_update(x: Tensor, variable: Tensor, update: Tensor) -> Tensor:
    """Return `x` through a `StateUpdate`, so that a training function that evaluates it sets `variable` to `update`."""
    get_metadata(variable).is_tracked = True
    return get_cached_op(StateUpdate, (x.type, variable.type, update.type)).make_node(x, variable, update).outputs[0]


def collect_state_updates(outputs: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Return the state updates in the graph of `outputs`. Multiple updates from a reused layer are averaged."""
    updates_by_variable: dict[Tensor, list[Tensor]] = {}
    for node in toposort(list(outputs)):
        if isinstance(node.op, StateUpdate):
            updates_by_variable.setdefault(node.inputs[1], []).append(node.inputs[2])
    return {variable: T.add(*updates) / len(updates) for variable, updates in updates_by_variable.items()}
