"""Metrics that are computed once from the records of all batches, as `ops.metric_records` describes."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable as Tensor

from nnlib.metadata import get_metadata
from nnlib.training.interpreter import Interpreter
from nnlib.training.weighted_graph import WeightedGraphBuilder


def find_records(value: Tensor) -> list[Tensor]:
    return [x for x in ancestors([value]) if get_metadata(x).is_metric_records]


class DataSetMetric:
    """The metric `name`, whose graph `value` depends on `inputs` only through records.

    `builder` applies the sample weights to the records, and is None without weights.

    Attributes
    ----------
    records
        The records to compute for each batch.
    """

    def __init__(
        self, name: str, value: Tensor, inputs: Sequence[Tensor], builder: WeightedGraphBuilder | None
    ) -> None:
        self._name = name
        self._value = value
        self._sources = find_records(value)
        id_bounds = [get_metadata(x).id_bound for x in self._sources]
        if not set(inputs).isdisjoint(ancestors([value], [*self._sources, *id_bounds])):
            raise ValueError(
                f"The metric {name} combines precision, recall, f1 or roc_auc, which are computed over the whole data "
                "set, with a value of one batch. Pass the parts as separate metrics."
            )
        self.records = [
            x if builder is None else x[..., 0].set(builder.multiply_terms(x[..., 0])) for x in self._sources
        ]

    def compute_value(self, all_records: Sequence[NDArray]) -> float:
        """Return the metric, from an array of shape (records, columns) per element of `self.records`."""
        values = {}
        for source, records in zip(self._sources, all_records, strict=True):
            rows = records if len(records) else np.zeros((1, records.shape[1]))
            values[source] = np.expand_dims(rows, tuple(range(1, source.ndim - 1)))
            if (id_bound := get_metadata(source).id_bound) is not None:
                values[id_bound] = np.array(rows[:, 1:].max() + 1, np.int64)
        with np.errstate(all="ignore"):
            result = float(Interpreter(values.items(), lambda shared: shared.get_value()).evaluate(self._value))
        if math.isnan(result):
            message = f"{self._name} is undefined, and is reported as NaN: a class has no labels, or a score is NaN."
            warnings.warn(message, RuntimeWarning, skip_file_prefixes=(str(Path(__file__).parents[1]),), stacklevel=1)
        return result
