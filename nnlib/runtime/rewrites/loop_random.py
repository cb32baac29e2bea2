"""Per-iteration random values in a `scan`, which the loop that computes the gradient reproduces.

A `CallSiteId` that is created in the loop body is a non-sequence input of the loop. This pass replaces that input by a
sequence with one id per iteration.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan

from nnlib.ops.random import IterationSites

#: PyTensor's name prefix for the pullback of a loop, which iterates in reverse order.
_PULLBACK_PREFIX = "grad_of_"


def _is_reversed(op: Scan) -> bool:
    """Return whether the loop `op` iterates over its call site ids in reverse order.

    A truncated pullback runs only the last iterations and has no access to the total count, so it indexes from zero.
    """
    if not op.name or (op.info.as_while and _PULLBACK_PREFIX in op.name):
        raise ValueError(
            f"A scan with dropout cannot have name={op.name!r}, because its gradient is identified by the prefix "
            f"{_PULLBACK_PREFIX!r} that PyTensor adds to a non-empty name. Pass another name."
        )
    order, is_truncated = op.name.count(_PULLBACK_PREFIX), op.truncate_gradient != -1
    if is_truncated and (order > 1 or op.info.as_while):
        raise NotImplementedError(
            "Dropout inside a scan with truncate_gradient supports neither until nor second-order gradients."
        )
    return (order % 2 == 1) != is_truncated


def _rebuild_loop(op: Scan, inputs: list[Variable], loop_depths: Mapping[int, int]) -> tuple[Scan, list[Variable]]:
    """Return a new `Scan` and its inputs, with each call site id in `inputs` converted to a sequence.

    The keys of `loop_depths` are the negative indices of the ids in `inputs`.
    """
    if 0 in loop_depths.values():
        raise ValueError(
            "A scan uses a value with dropout from inside another scan without taking it as an argument, so the loop "
            "that its mask belongs to is unknown. Pass that value in sequences or non_sequences."
        )
    graph = op.fgraph.unfreeze()
    inner_sites = {graph.inputs[index]: depth - 1 for index, depth in loop_depths.items()}
    inner_inputs = [*inner_sites, *(x for x in graph.inputs if x not in inner_sites)]
    count = len(inner_sites)
    info = dataclasses.replace(op.info, n_seqs=op.info.n_seqs + count, n_non_seqs=op.info.n_non_seqs - count)
    inner_outputs = split_sites_by_iteration(graph.outputs, inner_sites)
    loop = Scan(inner_inputs, inner_outputs, info, mode=op.mode, truncate_gradient=op.truncate_gradient, name=op.name)

    step_count, *others = (x for index, x in enumerate(inputs, -len(inputs)) if index not in loop_depths)
    sequences = [IterationSites()(inputs[index], step_count.astype("int64")) for index in loop_depths]
    return loop, [step_count, *(sites[::-1] if _is_reversed(op) else sites for sites in sequences), *others]


def split_sites_by_iteration(outputs: Sequence[Variable], loop_depths: Mapping[Variable, int]) -> list[Variable]:
    """Return `outputs` with one call site id per iteration. `loop_depths` maps each id to its loop nesting depth."""
    copies: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        op, inputs = node.op, [copies.get(x, x) for x in node.inputs]
        if isinstance(op, Scan):
            depths = {index: loop_depths[x] for index, x in enumerate(inputs, -len(inputs)) if x in loop_depths}
            if depths:
                op, inputs = _rebuild_loop(op, inputs, depths)
        if op is not node.op or inputs != node.inputs:
            copy = Apply(op, inputs, [y.type(name=y.name) for y in node.outputs])
            copies.update(zip(node.outputs, copy.outputs, strict=True))
    return [copies.get(y, y) for y in outputs]
