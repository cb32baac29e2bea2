"""A model's forward graph, its loss and metrics on one batch, and their means over many batches."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pytensor.tensor as T
from numpy.typing import NDArray
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from nnlib._utils.nest import flatten_with_keys, is_nested
from nnlib._utils.validation import format_shapes
from nnlib.costs import softmax_cross_entropy
from nnlib.layers import Logistic
from nnlib.layers.base import Layer, build_head_cost, get_head
from nnlib.layers.sequential import count_state_arrays
from nnlib.metadata import get_metadata
from nnlib.metrics import accuracy
from nnlib.ops.graph_utils import find_value_sources, promote_dtype
from nnlib.ops.mask_propagation import infer_target_mask, mask_after
from nnlib.ops.recurrence.loop import Recurrence
from nnlib.ops.sequence_losses import has_unaligned_labels
from nnlib.training.class_weights import find_class_labels, resolve_class_weight
from nnlib.training.data import Batches
from nnlib.training.output_metrics import (
    Metrics,
    OutputMetrics,
    Targets,
    check_needs_no_targets,
    name_metrics,
    unwrap_partial,
)
from nnlib.training.results import EpochResults
from nnlib.training.weights import (
    PositionWeights,
    check_total_weight,
    compute_mean_weight,
)
from nnlib.variables import shared


def get_float_dtype(model: Layer, precision: str | None = None) -> str:
    """Return float64 if `precision` or any dtype in `model.params` is float64, else float32."""
    if not isinstance(model, Layer):
        raise TypeError(f"The model must be a Layer, but is {model!r}.")
    return "float64" if "float64" in (precision, *(variable.dtype for variable in model.params)) else "float32"


@contextmanager
def add_shapes_to_errors(data: Batches) -> Iterator[None]:
    """Append the shapes of `data` to each `ValueError`, because most sizes are symbolic during graph construction."""
    try:
        yield
    except ValueError as error:
        error.args = (f"{error} Here {format_shapes(data.groups[0])}.",)
        raise


def build_forward_graph(
    model: Layer, data: Batches, precision: str | None = None
) -> tuple[dict[str, TensorVariable], Any, dict[TensorVariable, TensorVariable]]:
    """Return the variable for each array of `data`, the model's output, and the updates of its recurrent state."""
    variables = data.create_variables(get_float_dtype(model, precision))
    x, _, mask, _ = data.restore_structure(variables)
    state_updates = {}
    with add_shapes_to_errors(data):
        if data.carries_state and count_state_arrays(model):
            recurrent_model: Any = model
            state = [shared(zeros, "state", trainable=False) for zeros in recurrent_model.zero_state(data.batch_size)]
            output, final_state = recurrent_model.unroll(x, tuple(state))
            state_updates = dict(zip(state, final_state, strict=True))
        else:
            output = model(x, mask)
        if data.carries_state:
            _check_state_is_carried(output, set(state_updates))
    return variables, output, state_updates


def _check_state_is_carried(output: Any, state: set[TensorVariable]) -> None:
    for variable in ancestors(flatten_with_keys(output).values()):
        if get_metadata(variable).is_non_causal:
            raise ValueError(
                "A layer that looks ahead, such as a bidirectional one, cannot run on Lanes: it would read the "
                "token that it must predict. Attention and convolution must be causal."
            )
        op = variable.owner and variable.owner.op
        if isinstance(op, Recurrence) and state.isdisjoint(
            find_value_sources(op.unpack_inputs(variable.owner.inputs).initial_state)
        ):
            raise ValueError("A recurrent layer would restart at every batch. Give the layers around it an unroll.")


def _split_by_output(setting: Any, name: str, keys: Any) -> dict[Any, Any]:
    """Convert `setting`, a dict or tuple with one entry per output, to a dict by output key."""
    parts = dict(setting if isinstance(setting, Mapping) else enumerate(setting))
    if unknown := [key for key in parts if key not in keys]:
        raise ValueError(f"{name} is for the output {unknown[0]!r}, but the model's are {list(keys)}.")
    return parts


def _split_class_weight(class_weight: Any, keys: Any) -> dict[Any, Any]:
    """Return the class weights of a model with several outputs, by output key."""
    if class_weight is None:
        return {}
    if not isinstance(class_weight, Mapping) or any(isinstance(part, Real) for part in class_weight.values()):
        raise TypeError(
            f"The model has the outputs {list(keys)}, so class_weight must be a dict by output, such as "
            f"{{{next(iter(keys))!r}: 'balanced'}}, but is {class_weight!r}."
        )
    return _split_by_output(class_weight, "class_weight", keys)


def _check_cost_takes_targets(model: Layer) -> None:
    parameters = list(inspect.signature(model.cost).parameters.values())
    if not any(each.kind is each.VAR_POSITIONAL for each in parameters) and (
        len(parameters) < 2 or parameters[1].name == "mask"
    ):
        raise TypeError(f"{type(model).__name__}.cost has no parameter for the targets, but Y is given. Omit Y.")


class Objective:
    """A model's loss and metrics, for batches with the layout of `data`. Per-output losses are summed.

    Attributes
    ----------
    inputs, output
        The input variables of the graph, and the model's symbolic output.
    state_updates
        The updates that carry the recurrent state to the next batch, if `data.carries_state`.
    results, records
        The scalars and the arrays to compute for each batch, which `reduce_metrics` combines.
    """

    def __init__(
        self,
        model: Layer,
        data: Batches,
        loss: Any,
        metrics: Metrics,
        precision: str | None = None,
        class_weight: Any = None,
    ) -> None:
        self._dtype = get_float_dtype(model, precision)
        if "Y" not in data.layout:
            check_needs_no_targets(loss if callable(loss) else model.cost, "loss" if callable(loss) else "cost")
        variables, self.output, self.state_updates = build_forward_graph(model, data, precision)
        self.inputs = list(variables.values())
        self._model = model
        self._data = data
        self._shapes = {variable: data.groups[0][name].shape for name, variable in variables.items()}
        self._x, y, self._mask, self._sample_weight = data.restore_structure(variables)
        self._has_custom_cost = type(model).cost not in (Layer.cost, Logistic.cost)
        self._class_weights: dict[Any, NDArray] = {}
        with add_shapes_to_errors(data):
            if is_nested(self.output) and is_nested(y) and (loss is not None or not self._has_custom_cost):
                self._output_metrics = self._build_metrics_by_output(
                    flatten_with_keys(self.output), flatten_with_keys(y), loss, metrics, class_weight
                )
            elif is_nested(self._sample_weight):
                raise TypeError("There is one loss, so sample_weight must be one array, not a tuple or dict.")
            else:
                self._output_metrics = {
                    None: self._build_output_metrics(None, self.output, y, loss, metrics, class_weight)
                }
        self.results = [result for part in self._output_metrics.values() for result in part.results]
        self.records = [records for part in self._output_metrics.values() for records in part.records]
        self.names = ["loss", *(name for name in self.get_named_results() if name != "loss")]
        del self._model, self._data  # `evaluate` caches the objective, which must not retain the model or data

    def build_terms(self, data: Batches) -> list[tuple[TensorVariable, TensorVariable]]:
        """Return (loss term, position count) pairs. Unweighted losses with the same mask form one term."""
        groups: dict[tuple[int, bool], list[OutputMetrics]] = {}
        terms = []
        for part in self._output_metrics.values():
            if (weights := part.loss_weights) is None:
                groups.setdefault((id(part.targets.mask), part.is_sequence_mean), []).append(part)
                continue
            terms.append((self._rescale_to_mean_weight(part.loss, weights, data), weights.count))
        return [*((T.add(*(part.loss for part in group)), group[0].results[0]) for group in groups.values()), *terms]

    def _rescale_to_mean_weight(self, term: TensorVariable, weights: PositionWeights, data: Batches) -> TensorVariable:
        """Return the weighted mean `term`, normalized by the mean of `weights` over `data` instead of over the batch.

        Normalizing by the mean weight of each batch would bias the gradient.
        """
        mean_weight = np.asarray(compute_mean_weight(weights, data), self._dtype)
        divisor = T.maximum(weights.count, 1) * shared(mean_weight, "mean weight", trainable=False)
        return term * promote_dtype(weights.total / divisor, term.dtype)

    def check_weights(self, data: Batches) -> None:
        """Raise if the weights in `data` are invalid or all zero."""
        for part in self._output_metrics.values():
            if part.loss_weights:
                compute_mean_weight(part.loss_weights, data)

    def build_penalty(self, penalty: Callable[..., TensorVariable], data: Batches) -> TensorVariable:
        """Return `penalty(output)`, using the first output's mask and any sample weights shared by all outputs."""
        first = next(iter(self._output_metrics.values()))
        mask = first.targets.mask if "mask" in inspect.signature(penalty).parameters else None
        weights = None if is_nested(self._sample_weight) else first.metric_weights
        value = Targets(self.output, None, mask, self.inputs).call_function(penalty, "the penalty", weights)
        if weights is None or set(self.inputs).isdisjoint(find_value_sources([value])):
            return value
        return self._rescale_to_mean_weight(value, weights, data)

    def get_class_weight(self) -> Any:
        """Return the argument `class_weight`, resolved to one array of weights per output."""
        return self._class_weights.get(None, self._class_weights or None)

    def describe_class_weight(self) -> str | None:
        """Return the class weights as a string for checkpoint comparison, or None without `class_weight`."""
        return (
            "; ".join(
                ("" if key is None else f"{key}: ") + ", ".join(f"{weight:.7g}" for weight in weights)
                for key, weights in self._class_weights.items()
            )
            or None
        )

    def reduce_loss(self, batch_results: NDArray) -> float:
        """Return the loss over all batches, from one row of `results` for each batch."""
        return sum(part.reduce_loss(columns) for _, part, columns in self._split_results(batch_results))

    def reduce_metrics(self, results: EpochResults, is_complete: bool = True) -> dict[str, float]:
        """Return the loss and each metric over all batches. Raise if `is_complete` and the total weight is 0."""
        batch_results = results.get_scalars()
        all_records = iter(results.get_records())
        means = {"loss": self.reduce_loss(batch_results)}
        for key, part, columns in self._split_results(batch_results):
            if is_complete and part.loss_weights:
                check_total_weight(columns[:, 0].sum())
            output_means = part.reduce_metrics(columns, all_records)
            means |= output_means if key is None else {f"{key}_{name}": value for name, value in output_means.items()}
        return means

    def _split_results(self, batch_results: NDArray) -> Iterator[tuple[Any, OutputMetrics, NDArray]]:
        start = 0
        for key, part in self._output_metrics.items():
            end = start + len(part.results)
            yield key, part, batch_results[:, start:end]
            start = end

    def get_named_results(self) -> dict[str, TensorVariable]:
        """Return the graph variable of each output's loss and metrics, by history key."""
        return {
            name if key is None else f"{key}_{name}": result
            for key, output_metrics in self._output_metrics.items()
            for name, result in output_metrics.values.items()
        }

    def _build_metrics_by_output(
        self, outputs: dict, targets: dict, loss: Any, metrics: Metrics, class_weight: Any
    ) -> dict[Any, OutputMetrics]:
        if outputs.keys() != targets.keys():
            raise ValueError(f"The model has the outputs {list(outputs)}, but Y has {list(targets)}.")
        losses = (
            dict.fromkeys(outputs, loss)
            if loss is None or callable(loss)
            else _split_by_output(loss, "A loss", outputs)
        )
        is_by_output = isinstance(metrics, Mapping) and not any(map(callable, metrics.values()))
        metrics_by_output = (
            _split_by_output(metrics, "A metric", outputs) if is_by_output else dict.fromkeys(outputs, metrics)
        )
        class_weights = _split_class_weight(class_weight, outputs)
        if is_nested(self._sample_weight):
            self._sample_weight = _split_by_output(self._sample_weight, "sample_weight", outputs)
        return {
            key: self._build_output_metrics(
                key, outputs[key], targets[key], losses.get(key), metrics_by_output.get(key, ()), class_weights.get(key)
            )
            for key in outputs
        }

    def _get_targets(self, key: Any, output: Any, y: Any) -> tuple[Any, Any]:
        """Return the targets `y`, aligned with `output`, and the target mask. `key` identifies `output`."""
        if self._data.carries_state or self._mask is None or is_nested(output) or is_nested(y):
            return y, self._mask
        if y is None:
            return y, self._mask if is_nested(self._mask) else mask_after(self._x, output, self._mask)
        masks = {name: mask for name, mask in flatten_with_keys(self._mask).items() if mask is not None}
        if isinstance(key, str) and key in masks:
            return y, masks[key]
        is_strict = is_nested(self._x) and not self._has_custom_cost
        return infer_target_mask(output, y, list(masks.values()), self._shapes, get_head(output), is_strict)

    def _get_sample_weights(self, key: Any, output: Any, is_realigned: bool) -> TensorVariable | None:
        """Return the sample weights of the output `key`. If `is_realigned`, align them like the targets."""
        weights = self._sample_weight.get(key) if is_nested(self._sample_weight) else self._sample_weight
        if weights is None:
            return None
        if is_realigned and weights.ndim > 1:
            weights = self._get_targets(key, output, weights)[0]
        return promote_dtype(weights, self._dtype)

    def _build_loss(
        self, key: Any, targets: Targets, original_y: Any, loss: Any, weights: PositionWeights | None
    ) -> TensorVariable:
        model = self._model
        head = get_head(targets.output)
        if callable(loss):
            return targets.call_function(loss, "the loss", weights)
        if loss is not None:
            raise TypeError(f"loss must be a function, such as nnlib.costs.squared_error, but is {loss!r}.")
        if head and (key is not None or not self._has_custom_cost):
            # Equivalent to `model.cost`, but shares the forward pass with the metrics.
            value = build_head_cost(head._replace(mask=targets.mask), targets.y)
            return targets.weight_value(value, "the loss", weights)
        if key is not None:
            raise TypeError(f"The output {key!r} does not come from Logistic, so loss= needs a function for it.")
        if self.state_updates:
            raise TypeError("Batches that carry a state need a model that ends in Logistic, or loss=.")
        if original_y is None:
            return Targets(self._x, None, self._mask, self.inputs).call_function(model.cost, "the cost", weights)
        _check_cost_takes_targets(model)
        masks = () if self._mask is None else (self._mask,)
        return targets.call_weighted(partial(model.cost, self._x, original_y, *masks), "the cost", weights)

    def _build_output_metrics(
        self,
        key: Any,
        output: Any,
        original_y: Any,
        loss: Any,
        metrics: Metrics,
        class_weight: Any,
        is_aligned: bool = True,
    ) -> OutputMetrics:
        """Return the loss and metrics of one output. Unless `is_aligned`, the mask applies only to `output`."""
        model = self._model
        head = get_head(output)
        if is_aligned:
            y, target_mask = self._get_targets(key, output, original_y)
        else:
            y = original_y
            target_mask = mask_after(output, output, self._mask)
        targets = Targets(output, y, target_mask, self.inputs)
        weight_mask = target_mask if isinstance(target_mask, TensorVariable) else None
        sample_weights = self._get_sample_weights(key, output, is_realigned=y is not original_y)
        metric_weights = None if sample_weights is None else PositionWeights(sample_weights, weight_mask)
        loss_weights = metric_weights
        if class_weight is not None:
            labels = find_class_labels(output, y, weight_mask, unwrap_partial(loss), self._dtype)
            labels.check_target_shape(self._shapes[original_y])
            balance = partial(labels.compute_balanced_weights, sample_weights, self._data, self._dtype)
            self._class_weights[key] = resolve_class_weight(class_weight, labels.class_count, balance)
            class_weights = self._class_weights[key].astype(self._dtype)
            loss_weights = PositionWeights(labels.build_weights(class_weights, sample_weights), weight_mask)
        value = self._build_loss(key, targets, original_y, loss, loss_weights)
        if is_aligned and callable(loss) and isinstance(self._mask, TensorVariable) and has_unaligned_labels(value):
            return self._build_output_metrics(key, output, original_y, loss, metrics, class_weight, is_aligned=False)
        is_single = y is not None and not is_nested(output) and not is_nested(y)
        has_default_cost = (
            loss is None and head and not head.custom_cost and (key is not None or not self._has_custom_cost)
        )
        is_cross_entropy = has_default_cost or unwrap_partial(loss) is softmax_cross_entropy
        is_classifier = is_single and (is_cross_entropy or (head and y.ndim < output.ndim))
        default_metrics = (
            model.usual_metrics if model.usual_metrics is not None else [accuracy] if is_classifier else []
        )
        named_metrics = name_metrics(default_metrics) | name_metrics(metrics)
        return OutputMetrics(value, named_metrics, targets, loss_weights, metric_weights)
