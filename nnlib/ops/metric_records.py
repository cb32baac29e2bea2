"""Metrics that are not means, computed from records: one weight and several values per position.

A metric depends on its records only as a weighted multiset. `fit` and `evaluate` therefore collect the records of all
batches, and evaluate the rest of the metric's graph once.
"""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor

from nnlib.metadata import get_metadata
from nnlib.ops.graph_utils import promote_dtype
from nnlib.ops.masks import apply_mask


def build_records(
    fields: Sequence[Tensor], mask: Tensor | None, dtype: str, id_bound: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Build records from `fields`, each of shape (..., columns). Return the weights and the columns, in float64.

    If `fields` are class ids, `id_bound` is the scalar variable for the number of classes.
    """
    columns = [promote_dtype(x, dtype) for x in (T.ones_like(fields[0][..., :1]), *fields)]
    records = apply_mask(T.concatenate(columns, axis=-1), mask)
    get_metadata(records).is_metric_records = True
    get_metadata(records).id_bound = id_bound
    rows = records.reshape((-1, records.shape[-1])).astype("float64")
    return rows[:, 0, None], rows[:, 1:]


def count_class_decisions(weights: Tensor, ids: Tensor, id_bound: Tensor) -> list[Tensor]:
    """Return weighted per-class counts of true positives, predictions and labels, from (label, prediction) `ids`."""
    labels, predictions = (ids[:, index].astype("int64") for index in range(2))
    weights = weights[:, 0]
    zeros = T.zeros((id_bound,), "float64")
    return [
        zeros[labels].inc(weights * T.eq(labels, predictions)),
        zeros[T.maximum(predictions, 0)].inc(weights * (predictions >= 0)),
        zeros[labels].inc(weights),
    ]


def split_columns(values: Tensor) -> tuple[Tensor, Tensor]:
    """Split the columns of `values` into two halves."""
    width = values.shape[1] // 2
    return values[:, :width], values[:, width:]


def divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    return numerator / T.switch(denominator > 0, denominator, 1)


def compute_roc_areas(positives: Tensor, negatives: Tensor, scores: Tensor) -> Tensor:
    """Return the ROC AUC of each column of `scores`. `positives` and `negatives` are the label weights per score."""

    def sum_ordered_pairs(keys: Tensor, first: Tensor, second: Tensor) -> Tensor:
        order = T.argsort(keys, axis=0, kind="stable"), T.arange(keys.shape[1])
        return (first[order].cumsum(axis=0) * second[order]).sum(axis=0)

    # Both sorts are stable, so a tied pair is counted by exactly one of the two sums.
    pairs = sum_ordered_pairs(scores, negatives, positives) + sum_ordered_pairs(-scores, positives, negatives)
    pair_count = positives.sum(axis=0) * negatives.sum(axis=0)
    is_defined = (pair_count > 0) & ~T.isnan(scores).any(axis=0)
    return T.switch(is_defined, divide_or_zero(pairs, 2 * pair_count), np.nan)
