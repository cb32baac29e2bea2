"""Row-sparse gradients and updates, for example for an embedding lookup `matrix[ids]`."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pytensor.scalar as scalar
import pytensor.tensor as T
from pytensor.graph import Apply
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable, subtensor
from pytensor.tensor.elemwise import Elemwise

from nnlib.metadata import get_metadata
from nnlib.ops.compiler_hints import InlinedOp
from nnlib.ops.graph_utils import apply_op


def get_scatter_node(x: TensorVariable) -> Apply | None:
    """Return the owner of `x` if it is `matrix[ids].inc(rows)` or `matrix[ids].set(rows)`, and otherwise None."""
    node = x.owner
    if node is None or not isinstance(node.op, subtensor.AdvancedIncSubtensor) or len(node.inputs) != 3:
        return None
    if node.op.idx_list[0] != 0 or any(index != slice(None) for index in node.op.idx_list[1:]):
        return None
    return None if node.inputs[2].dtype == "bool" or getattr(node.op, "ignore_duplicates", False) else node


def find_embedding_matrices(outputs: Iterable[TensorVariable]) -> set[TensorVariable]:
    """Return the matrices that the graph of `outputs` indexes by ids or accumulates embedding gradients for."""
    variables = list(ancestors(outputs))
    gathered = {x.owner.inputs[0] for x in variables if x.owner and isinstance(x.owner.op, subtensor.AdvancedSubtensor)}
    return gathered | {matrix for x in variables if (matrix := get_metadata(x).embedding_matrix) is not None}


def _is_zero(x: TensorVariable) -> bool:
    value = T.get_underlying_scalar_constant_value(x, raise_not_constant=False)
    return isinstance(value, np.ndarray | np.generic) and value == 0


def find_lookup_nodes(grad: TensorVariable) -> list[Apply] | None:
    """Return the scatter-adds into zeros whose sum is `grad`, or None if `grad` has another form."""
    if node := get_scatter_node(grad):
        matrix, rows, ids = node.inputs
        has_full_rows = rows.ndim == ids.ndim + matrix.ndim - 1
        return [node] if has_full_rows and not node.op.set_instead_of_inc and _is_zero(matrix) else None
    if grad.owner and isinstance(grad.owner.op, Elemwise) and isinstance(grad.owner.op.scalar_op, scalar.Add):
        terms = [find_lookup_nodes(term) for term in grad.owner.inputs]
        return [node for term in terms for node in term or ()] if all(terms) else None
    return None


class FirstOccurrence(InlinedOp):
    """Return `indices` with `ids[indices[i]] == ids[i]`; equal ids map to one index. `ids` are in `[0, limit)`."""

    def build_inner_graph(self, ids: TensorVariable, limit: TensorVariable) -> list[TensorVariable]:
        order = T.argsort(ids)
        return [order[T.searchsorted(ids[order], ids)]]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return shapes[:1]


class SparseGradient(NamedTuple):
    """A gradient that is zero outside the rows `ids`.

    Shapes cannot depend on the data, so `ids` retains duplicates. `values[first_indices[i]]` is the summed gradient of
    `ids[i]`, and `values` is zero at the other occurrences of that id.
    """

    zeros: TensorVariable
    ids: TensorVariable
    values: TensorVariable
    first_indices: TensorVariable

    def to_dense(self, values: TensorVariable) -> TensorVariable:
        """Return the dense gradient that has `values` in the rows `ids`."""
        grad = self.zeros[self.ids].inc(values)
        get_metadata(grad).sparse_gradient = (grad, self._replace(values=values))
        return grad


def get_sparse_gradient(grad: TensorVariable) -> SparseGradient | None:
    """Return `grad` as a `SparseGradient` if it is the gradient of one or more lookups, and otherwise None."""
    owner, rows = get_metadata(grad).sparse_gradient
    if owner is grad:  # a clone of `grad` has the same metadata but different inputs
        return rows
    if not (nodes := find_lookup_nodes(grad)):
        return None
    zeros = nodes[0].inputs[0]
    row_shape = [zeros.shape[axis] for axis in range(1, zeros.ndim)]
    ids = T.concatenate([node.inputs[2].ravel().astype("int64") for node in nodes])
    ids = T.switch((ids < 0) & (ids >= -zeros.shape[0]), ids + zeros.shape[0], ids)
    values = T.concatenate([node.inputs[1].reshape((node.inputs[2].size, *row_shape)) for node in nodes])
    first_indices = apply_op(FirstOccurrence, [ids, zeros.shape[0]])[0]
    return SparseGradient(zeros, ids, T.zeros_like(values)[first_indices].inc(values), first_indices)
