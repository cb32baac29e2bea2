"""The loss and metrics of one output of a model on a batch, and their values over many batches."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pytensor.tensor import TensorVariable

from nnlib._utils.nest import flatten_with_keys
from nnlib.metrics import ExpOfMean
from nnlib.ops.sequence_losses import find_sequence_losses
from nnlib.training.data_set_metrics import DataSetMetric, find_records
from nnlib.training.weighted_graph import WeightedGraphBuilder
from nnlib.training.weights import PositionWeights

type Metric = Callable[..., TensorVariable]
type Metrics = Mapping[Any, Any] | Iterable[Metric]


def unwrap_partial(metric: Any) -> Any:
    return getattr(metric, "func", metric)  # `func` is the function that a `functools.partial` wraps


def name_metrics(metrics: Metrics) -> dict[str, Metric]:
    if not isinstance(metrics, Mapping):
        metrics = list(metrics)
    for metric in metrics.values() if isinstance(metrics, Mapping) else metrics:
        if not callable(metric):
            raise TypeError(f"A metric is a function, such as nnlib.metrics.accuracy, but one is {metric!r}.")
    named = dict(metrics) if isinstance(metrics, Mapping) else {unwrap_partial(m).__name__: m for m in metrics}
    if len(named) < len(metrics) or "loss" in named:
        raise ValueError("Each metric needs a unique name, other than 'loss'. Pass a dict from names to metrics.")
    return named


def _get_batch_metric(metric: Any) -> Metric:
    """Return the function whose values are averaged over batches: `metric`, or the mean inside an `ExpOfMean`."""
    function = unwrap_partial(metric)
    if not isinstance(function, ExpOfMean):
        return metric
    return function.mean if function is metric else partial(function.mean, *metric.args, **metric.keywords)


def check_needs_no_targets(function: Metric, subject: str) -> None:
    """Raise `TypeError` unless `function` can be called with one argument, besides a mask and sample weights."""
    signature = inspect.signature(function)
    options = dict.fromkeys({"mask", "sample_weight"} & signature.parameters.keys())
    try:
        signature.bind(None, **options)
    except TypeError:
        raise TypeError(
            f"Y, the labels or targets, is missing, but the {subject} has the parameters "
            f"({', '.join(signature.parameters)}). Pass Y. If it needs no targets, remove that parameter."
        ) from None


def _check_scalar(value: object, subject: str) -> None:
    if getattr(value, "ndim", None) != 0:
        raise ValueError(f"T{subject[1:]} must be a scalar graph variable, a mean over the batch, but is {value!r}.")


class Targets(NamedTuple):
    """The arguments of a loss or metric, and the graph's input variables. `y` and `mask` may be None."""

    output: Any
    y: Any
    mask: Any
    inputs: list[TensorVariable]

    def call_function(self, function: Metric, subject: str, weights: PositionWeights | None) -> TensorVariable:
        """Return `function(output, y, mask=mask)`, weighted. `subject` names `function` in error messages."""
        arguments = [self.output] if self.y is None else [self.output, self.y]
        options = {} if self.mask is None else {"mask": self.mask}
        return self.call_weighted(partial(function, *arguments, **options), subject, weights)

    def call_weighted(self, function: partial, subject: str, weights: PositionWeights | None) -> TensorVariable:
        """Return the weighted form of `function()`. Pass `weights` as `sample_weight` if that parameter exists."""
        parameter = inspect.signature(function.func).parameters.get("sample_weight")
        if parameter and weights:
            return function(sample_weight=weights.normalized)
        if parameter and parameter.default is parameter.empty:
            raise TypeError(
                f"The parameter sample_weight of {subject} has no default, but the data has no weights. Give it a "
                "default, or pass weights: as sample_weight=, or as validation=(X, Y, mask, sample_weight)."
            )
        return self.weight_value(function(), subject, weights)

    def weight_value(self, value: TensorVariable, subject: str, weights: PositionWeights | None) -> TensorVariable:
        if weights is None:
            return value
        _check_scalar(value, subject)
        if find_records(value):  # `DataSetMetric` applies the weights to the records
            return value
        return self.create_builder(subject, weights.normalized).build_weighted_scalar(value)

    def create_builder(self, subject: str, weights: TensorVariable) -> WeightedGraphBuilder:
        return WeightedGraphBuilder(subject, weights, self.inputs, flatten_with_keys(self.output).values())


def _compute_weighted_means(weights: NDArray, values: NDArray) -> NDArray:
    """Return the mean of each column of `values`, or 0 if all `weights` are 0."""
    weights = weights.astype(np.float64)
    return weights @ np.where(weights[:, None] > 0, values, 0) / (weights.sum() or 1)


class OutputMetrics:
    """The loss and metrics of one output.

    Attributes
    ----------
    values
        The loss and each metric on a batch, by name.
    results
        The batch's total loss weight, the `values` that are means, and each total weight of a metric that differs
        from the total loss weight.
    is_sequence_mean, loss_weights
        Whether the loss is a mean over sequences instead of over positions, and the weights of its terms.
    records
        The records for the metrics that are not means.
    """

    def __init__(
        self,
        loss: TensorVariable,
        metrics: dict[str, Metric],
        targets: Targets,
        loss_weights: PositionWeights | None,
        metric_weights: PositionWeights | None,
    ) -> None:
        self.loss = loss
        self.targets = targets
        self.is_sequence_mean = bool(find_sequence_losses(loss))
        self.loss_weights = self._get_term_weights(loss_weights, self.is_sequence_mean)
        self.metric_weights = metric_weights
        self._metrics = metrics
        self.values = {"loss": loss}
        for name, metric in metrics.items():
            if targets.y is None:
                check_needs_no_targets(metric, f"metric {name}")
            self.values[name] = targets.call_function(_get_batch_metric(metric), f"the {name}", metric_weights)
        for name, value in self.values.items():
            _check_scalar(value, f"the {name}")
        if find_records(loss):
            raise ValueError(
                "precision, recall, f1 and roc_auc have no gradient. Pass them in metrics, not as the loss."
            )
        self._data_set_metrics: dict[str, DataSetMetric] = {}
        for name in metrics:
            if find_records(self.values[name]):
                builder = targets.create_builder(f"the {name}", metric_weights.unnormalized) if metric_weights else None
                self._data_set_metrics[name] = DataSetMetric(name, self.values[name], targets.inputs, builder)
        self.records = [records for metric in self._data_set_metrics.values() for records in metric.records]
        means = [value for name, value in self.values.items() if name not in self._data_set_metrics]
        self.results = [self._build_batch_weight(loss_weights, self.is_sequence_mean), *means]
        columns = {(loss_weights, self.is_sequence_mean): 0}
        self._weight_columns: list[int] = []  # for each metric in `means`, the index of its total weight in `results`
        for value in means[1:]:
            weighting = metric_weights, bool(find_sequence_losses(value))
            if weighting not in columns:
                columns[weighting] = len(self.results)
                self.results.append(self._build_batch_weight(*weighting))
            self._weight_columns.append(columns[weighting])

    def _get_term_mask(self, is_sequence_mean: bool) -> TensorVariable | None:
        """Return the mask of the terms of a mean over sequences or over positions."""
        mask = self.targets.mask
        if not isinstance(mask, TensorVariable):
            return None
        return mask.any(axis=1) if is_sequence_mean and mask.ndim == 2 else mask

    def _get_term_weights(self, weights: PositionWeights | None, is_sequence_mean: bool) -> PositionWeights | None:
        if weights and is_sequence_mean:
            return PositionWeights(weights.unnormalized, self._get_term_mask(is_sequence_mean))
        return weights

    def _build_batch_weight(self, weights: PositionWeights | None, is_sequence_mean: bool) -> TensorVariable:
        if term_weights := self._get_term_weights(weights, is_sequence_mean):
            return term_weights.total
        mask = self._get_term_mask(is_sequence_mean)
        return (self.targets.inputs[0].shape[0] if mask is None else mask.sum()).astype(self.loss.dtype)

    def reduce_loss(self, batch_results: NDArray) -> float:
        """Return the loss over all batches, from one row of `results` for each batch."""
        return float(_compute_weighted_means(batch_results[:, 0], batch_results[:, 1:2])[0])

    def reduce_metrics(self, batch_results: NDArray, all_records: Iterator[NDArray]) -> dict[str, float]:
        """Return the loss and each metric over all batches, from one row of `results` for each batch.

        Consume one array from `all_records` per element of `self.records`.
        """
        means = (
            _compute_weighted_means(batch_results[:, weight_column], batch_results[:, [column]])[0]
            for column, weight_column in enumerate(self._weight_columns, start=2)
        )
        values = {"loss": self.reduce_loss(batch_results)}
        for name, metric in self._metrics.items():
            if data_set_metric := self._data_set_metrics.get(name):
                values[name] = data_set_metric.compute_value([next(all_records) for _ in data_set_metric.records])
                continue
            mean = next(means)
            with np.errstate(over="ignore"):
                values[name] = float(np.exp(mean) if isinstance(unwrap_partial(metric), ExpOfMean) else mean)
        return values
