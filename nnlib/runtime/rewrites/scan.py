"""Variants of PyTensor's `scan` rewrites, restricted to the cases in which they preserve the results."""

from typing import Any

import pytensor.tensor as T
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.push_out import scan_push_out_non_seq
from pytensor.scan.rewriting.trace import scan_reduce_trace_no_prealloc
from pytensor.tensor.subtensor import Subtensor, indices_from_subtensor


def _get_indices(node: Apply) -> tuple:
    return indices_from_subtensor(node.inputs[1:], node.op.idx_list)


def _get_constant_index(index: Any) -> int | None:
    """Return `index` as an int if it is a constant, or None if it is symbolic, a slice or None."""
    value = T.get_scalar_constant_value(index, raise_not_constant=False) if isinstance(index, Variable) else None
    return None if value is None or isinstance(value, Variable) else int(value)


@node_rewriter([Subtensor])
def _rewrite_last_state_read(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Rewrite `history[k:][-1]`, where the slice removes the initial states, as `history[-1]`."""
    states = node.inputs[0].owner
    if states is None or not isinstance(states.op, Subtensor) or _get_constant_index(_get_indices(node)[0]) != -1:
        return None
    history, (rows, *others) = states.inputs[0], _get_indices(states)
    if not isinstance(history.owner_op, Scan) or others or not isinstance(rows, slice):
        return None
    info, step_count = history.owner.op.info, history.owner.inputs[0]
    initial_counts = dict(enumerate(info.mit_sot_in_slices + info.sit_sot_in_slices, info.n_mit_mot))
    taps = initial_counts.get(history.index)
    if taps is None or _get_constant_index(rows.start) != -min(taps) or rows.stop is not None or rows.step is not None:
        return None
    check = CheckAndRaise(IndexError, "A scan with n_steps=0 has no last state.")
    return [check(node.op(history, *node.inputs[1:]), step_count > 0)]


@node_rewriter([Scan])
def _truncate_histories(graph: FunctionGraph, node: Apply) -> Any:
    """Apply `scan_reduce_trace_no_prealloc`, which assumes `n_steps` iterations.

    A loop with `until` is rewritten only if all indices into its outputs are negative constants.
    """
    clients = [client for output in node.outputs for client, _ in graph.clients[output]]
    indices = [_get_constant_index(_get_indices(client)[0]) for client in clients if isinstance(client.op, Subtensor)]
    if node.op.info.as_while and not all(index is not None and index < 0 for index in indices):
        return None
    return scan_reduce_trace_no_prealloc.transform(graph, node)


@node_rewriter([Scan])
def _hoist_invariants(graph: FunctionGraph, node: Apply) -> Any:
    """Hoist loop invariants, unless all inner nodes are invariant: PyTensor would then discard the initial states."""
    inner = node.op.fgraph
    varying = set(inner.inputs) - set(node.op.inner_non_seqs(list(inner.inputs)))
    if all(varying.isdisjoint(inner_node.inputs) for inner_node in inner.apply_nodes):
        return None
    return scan_push_out_non_seq.transform(graph, node)


#: Pairs of (rewriter, position in PyTensor's rewrite order). Each position is adjacent to the replaced rewrite.
SCAN_REWRITES = (
    (dfs_rewriter(_hoist_invariants, ignore_newtrees=True), 0.049),
    (dfs_rewriter(_rewrite_last_state_read), 1.6115),
    (dfs_rewriter(_truncate_histories, ignore_newtrees=True), 1.612),
)
