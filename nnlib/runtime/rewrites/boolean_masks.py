"""Rewrites of boolean indexing for results with a static shape but a dynamic number of selected elements."""

import pytensor.tensor as T
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor


def has_single_mask(node: Apply) -> bool:
    """Return whether `node` reads or writes `x[:, ..., mask]`, where the boolean `mask` is the only index."""
    if not isinstance(node.op, AdvancedSubtensor | AdvancedIncSubtensor):
        return False
    indices = node.inputs[1 if isinstance(node.op, AdvancedSubtensor) else 2 :]
    is_single = len(indices) == 1 and sum(entry != slice(None) for entry in node.op.idx_list) == 1
    return is_single and indices[0].dtype == "bool"


@node_rewriter([Sum])
def _rewrite_masked_sum(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Rewrite `x[mask].sum()` as the sum of `x` with `x[~mask]` set to 0."""
    selection = node.inputs[0].owner
    if node.outputs[0].ndim or selection is None or not isinstance(selection.op, AdvancedSubtensor):
        return None
    if not has_single_mask(selection):
        return None
    x, mask = selection.inputs
    masked = AdvancedIncSubtensor(selection.op.idx_list, set_instead_of_inc=True)(x, T.zeros((), x.dtype), ~mask)
    return [masked.sum(dtype=node.outputs[0].dtype, acc_dtype=node.op.acc_dtype)]


MASKED_SUM_REWRITER = in2out(_rewrite_masked_sum)
