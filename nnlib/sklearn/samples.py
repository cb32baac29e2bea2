"""Weighted training data, whose features are a dense or a sparse matrix."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse

type Matrix = NDArray | csr_array


def to_dense(X: Matrix) -> NDArray:
    return X.toarray() if issparse(X) else X  # type: ignore[union-attr]


def to_canonical_matrix(X: Matrix) -> Matrix:
    """Convert a sparse `X` to CSR with sorted indices and no duplicates or explicit zeros. Return a dense `X` as is."""
    if not issparse(X):
        return X
    matrix = csr_array(X)
    if not matrix.has_canonical_format or not matrix.data.all():
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return matrix


class Samples(NamedTuple):
    """The features, the encoded targets and the weight of each row."""

    X: Matrix
    targets: NDArray
    weights: NDArray

    @property
    def row_count(self) -> int:
        return len(self.weights)

    def select_rows(self, rows: NDArray) -> "Samples":
        return Samples(self.X[rows], self.targets[rows], self.weights[rows])

    def drop_zero_weights(self) -> "Samples":
        return self if self.weights.all() else self.select_rows(np.flatnonzero(self.weights))

    def merge_duplicates(self) -> "Samples":
        """Return each distinct row once, with the sum of its weights, in an order that depends only on the values."""
        keys = np.array([self._serialize_row(row) for row in range(self.row_count)], object)
        _, first_rows, groups = np.unique(keys, return_index=True, return_inverse=True)
        return self.select_rows(first_rows)._replace(weights=np.bincount(groups, self.weights))

    def _serialize_row(self, row: int) -> bytes:
        if isinstance(self.X, np.ndarray):
            columns = np.flatnonzero(self.X[row])
            values = self.X[row, columns]
        else:
            entries = slice(*self.X.indptr[row : row + 2])
            columns = self.X.indices[entries]
            values = self.X.data[entries]
        return np.hstack([self.targets[row], columns, values], dtype=np.float64).tobytes()
