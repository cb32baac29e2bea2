"""Sparsity-preserving standardization of features and targets from running statistics."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from nnlib.layers import BatchNorm
from nnlib.sklearn.samples import Matrix

#: The number of elements per block of a dense matrix, chosen so that the float64 temporaries fit the CPU cache.
_BLOCK_ELEMENTS = 2**16
#: The ratio of standard deviation to mean below which a column is treated as constant up to rounding error.
_MIN_RELATIVE_DEVIATION = 1e-14
_MIN_BAG_COLUMNS = 100
_MAX_BAG_DENSITY = 0.1
_BAG_MAGNITUDE_RANGE = (0.01, 5)
#: The range of `scales.max() / scales.min()` over which `pooling` decreases from 1 to 0.
_SIMILAR_SCALE_RATIOS = (5, 10)


def _split_rows(X: Matrix) -> list[slice]:
    row_count, column_count = X.shape
    size = max(_BLOCK_ELEMENTS // column_count, 1) if isinstance(X, np.ndarray) else row_count
    return [slice(start, start + size) for start in range(0, row_count, size)]


def _subtract_row(X: Matrix, row: NDArray) -> Matrix:
    """Return `X - row` in float64. For a sparse `X`, fill-in occurs only in the columns where `row` is nonzero."""
    if isinstance(X, np.ndarray):
        return X - row
    return X - csr_array(np.ones((X.shape[0], 1))) @ csr_array(row[None])


def _pool_similar_scales(scales: NDArray) -> NDArray:
    """Interpolate geometrically between the root mean square of `scales` and `scales`, by `_SIMILAR_SCALE_RATIOS`."""
    pooling = np.interp(scales.max() / scales.min(), _SIMILAR_SCALE_RATIOS, (1, 0))
    return scales ** (1 - pooling) * np.sqrt(np.mean(scales**2)) ** pooling


class Scaler:
    """The per-column transform `(x - offset) / scale`, where `density` is the fraction of nonzero values::

        offset = mean · max(2 · density - 1, 0)
        scale = √(mean((x - offset)²) / density)

    A column without zeros is standardized to mean 0 and variance 1. If `density` is at most 0.5, as for an indicator
    or a border pixel, zeros are preserved and the nonzero values are scaled to a root mean square of 1; unit variance
    would amplify the rarest features most. A constant column has `scale` 0 and is mapped to 0. Before
    `update_statistics`, the transform is the identity.

    The scale ratios of columns with the same unit are informative. `preserves_ratios` preserves them in two cases:

    - If the column scales are within `_SIMILAR_SCALE_RATIOS`, they are pooled.
    - If the first `X` has at least `_MIN_BAG_COLUMNS` columns and a density below `_MAX_BAG_DENSITY`, it is treated as
      a bag of words, such as TF-IDF. A column with zeros is then only scaled into `_BAG_MAGNITUDE_RANGE`.

    Attributes
    ----------
    layer, inverse_layer
        The transform and its inverse as layers. A frozen `BatchNorm` is a per-column affine transform.
    """

    def __init__(self, name: str, column_count: int, *, preserves_ratios: bool = True) -> None:
        self._name = name
        self._preserves_ratios = preserves_ratios
        self._is_bag_of_words: bool | None = None if preserves_ratios else False
        self._total_weight = 0.0
        self._nonzero_weight = np.zeros(column_count)
        self._mean = np.zeros(column_count)
        self._variance = np.zeros(column_count)
        self._is_frozen = np.zeros(column_count, bool)
        self.offset = np.zeros(column_count)
        self.scale = np.ones(column_count)
        self.gain = np.ones(column_count)
        self.layer = BatchNorm(column_count, epsilon=1e-12).freeze()
        self.inverse_layer = BatchNorm(column_count, epsilon=1e-12).freeze()

    def update_statistics(self, X: Matrix, weights: NDArray) -> None:
        """Add the weighted rows of `X` to the statistics, by the pairwise formula of Chan, Golub and LeVeque."""
        mean, variance, nonzero_weight = self._compute_moments(X, weights)
        total_weight = self._total_weight + weights.sum()
        fraction = weights.sum() / total_weight
        difference = mean - self._mean
        self._variance = (1 - fraction) * (self._variance + fraction * difference**2) + fraction * variance
        self._mean = self._mean + fraction * difference
        self._nonzero_weight = self._nonzero_weight + nonzero_weight
        self._total_weight = total_weight
        self._update_transform()

    def freeze_columns(self) -> None:
        """Exclude `offset` and `scale` from later updates, except in the columns that have been constant so far."""
        self._is_frozen = self.scale > 0

    def _update_transform(self) -> None:
        density = self._nonzero_weight / self._total_weight
        density[density > 1 - 1e-9] = 1  # `_nonzero_weight` and `_total_weight` differ by rounding error
        if self._is_bag_of_words is None:
            self._is_bag_of_words = len(density) >= _MIN_BAG_COLUMNS and float(density.mean()) < _MAX_BAG_DENSITY
        is_in_bag = self._is_bag_of_words & (density < 1)
        offset = np.where(is_in_bag, 0, self._mean * np.maximum(2 * density - 1, 0))
        deviation = np.sqrt(self._variance + (self._mean - offset) ** 2)
        varies = deviation > _MIN_RELATIVE_DEVIATION * abs(self._mean)
        scale = np.divide(deviation, np.sqrt(density), out=np.zeros_like(deviation), where=varies)
        if self._is_bag_of_words:
            scale = np.where(is_in_bag, scale / scale.clip(*_BAG_MAGNITUDE_RANGE), scale)
        elif self._preserves_ratios and varies.any():
            scale[varies] = _pool_similar_scales(scale[varies])
        self.offset = np.where(self._is_frozen, self.offset, offset)
        self.scale = np.where(self._is_frozen, self.scale, scale)
        self.gain = np.divide(1, self.scale, out=np.zeros_like(scale), where=self.scale > 0)
        self.layer.running_mean.set_value(self.offset)
        self.layer.gain.set_value(self.gain)
        self.inverse_layer.gain.set_value(self.scale)
        self.inverse_layer.variables()["b"].set_value(self.offset)

    def _compute_moments(self, X: Matrix, weights: NDArray) -> NDArray:
        """Return the mean and the variance of each column, and the total weight of its nonzero values."""
        # Shifting each column by `origin` avoids catastrophic cancellation in the variance if the mean is large.
        first_row = X[0] if isinstance(X, np.ndarray) else X[:1].toarray()[0] * (2 * X.count_nonzero(0) > X.shape[0])
        origin = first_row.astype(np.float64)
        sums = np.zeros((3, X.shape[1]))
        with np.errstate(over="ignore", invalid="ignore"):
            for rows in _split_rows(X):
                differences = _subtract_row(X[rows], origin)
                sums += [weights[rows] @ terms for terms in (differences, differences**2, X[rows] != 0)]
        if not (is_finite := np.isfinite(sums).all(axis=0)).all():
            raise ValueError(f"The variance of column {is_finite.argmin()} of {self._name} overflows. Rescale it.")
        mean, mean_square = sums[:2] / weights.sum()
        return np.array([origin + mean, np.maximum(mean_square - mean**2, 0), sums[2]])

    @np.errstate(over="ignore")  # training and prediction raise `FloatingPointError` after an overflow
    def scale_rows(self, X: Matrix, rows: NDArray) -> Matrix:
        """Return `X[rows]` standardized, as float32. `offset` is subtracted in float64, to preserve precision."""
        if isinstance(X, np.ndarray):
            result = np.empty((len(rows), X.shape[1]), np.float32)
            for block in _split_rows(result):
                np.multiply(X[rows[block]] - self.offset, self.gain, out=result[block])
            return result
        X = X[rows]
        centered: csr_array = _subtract_row(X, self.offset) if self.offset.any() else X
        values = (centered.data * self.gain[centered.indices]).astype(np.float32)
        return csr_array((values, centered.indices, centered.indptr), X.shape)

    def unscale_rows(self, X: NDArray) -> NDArray:
        return X * self.scale + self.offset
