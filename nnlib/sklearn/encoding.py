"""Encoding of a minibatch as model inputs: a dense array, or the COO indices and values of a sparse matrix."""

from typing import NamedTuple, cast

import numpy as np
import pytensor.tensor as T
from numpy.typing import NDArray
from pytensor.tensor import TensorVariable
from scipy.sparse import csr_array

from nnlib.layers import Dense, Layer, Sequential
from nnlib.sklearn.samples import Matrix, to_dense

#: A sparse matrix product is faster only up to `_MAX_SPARSE_DENSITY` and from `_MIN_SPARSE_COLUMNS` columns.
_MAX_SPARSE_DENSITY = 0.02
_MIN_SPARSE_COLUMNS = 1024
_MIN_ENTRY_COUNT = 4096


class Batching(NamedTuple):
    """The fixed shape of the minibatches of a compiled function."""

    row_count: int
    is_sparse: bool


def uses_sparse_product(model: Layer, X: Matrix) -> bool:
    """Return whether the first layer of `model` multiplies `X` in sparse form, instead of densified minibatches."""
    if isinstance(X, np.ndarray) or type(model) is not Sequential or type(model[0]) is not Dense:
        return False
    row_count, column_count = X.shape
    is_sparse = column_count >= _MIN_SPARSE_COLUMNS and X.nnz <= _MAX_SPARSE_DENSITY * row_count * column_count
    return is_sparse and model[0].n_in == column_count


def build_forward_graph(
    model: Layer, column_count: int, batching: Batching
) -> tuple[list[TensorVariable], TensorVariable]:
    """Return the input variables, in the order of the result of `encode_batch`, and the output of `model`."""
    if not batching.is_sparse:
        x = T.tensor("X", dtype="float32", shape=(None, column_count))
        return [x], model(x)
    rows, columns = T.ivectors("rows", "columns")
    values = T.fvector("values")
    layers = cast(Sequential, model)
    first = layers[0]
    hidden = T.zeros((batching.row_count, first.n_out), first.W.dtype)[rows].inc(values[:, None] * first.W[columns])
    if first.b is not None:
        hidden = hidden + first.b
    if first.activation is not None:
        hidden = first.activation(hidden)
    return [rows, columns, values], layers[1:](hidden)


def encode_batch(X: Matrix, batching: Batching) -> list[NDArray]:
    """Return the input arrays for `X`. COO arrays are padded to a power-of-two length, to limit recompilation."""
    if not batching.is_sparse:
        padding_count = batching.row_count - X.shape[0]
        return [np.pad(to_dense(X), [(0, padding_count), (0, 0)]) if padding_count else to_dense(X)]
    entries = cast(csr_array, X).tocoo()
    padded_count = max(1 << (entries.nnz - 1).bit_length(), _MIN_ENTRY_COUNT)
    return [np.pad(array, (0, padded_count - entries.nnz)) for array in (*entries.coords, entries.data)]
