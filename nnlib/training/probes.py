"""Numerical fingerprints of the graphs of `fit`: their results for fixed weights, inputs and gradients.

Fingerprints depend on a graph's semantics, not its structure, so they are equal across processes, devices and releases
up to rounding. The probe values in this module are part of the checkpoint file format, and must not change.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from nnlib._utils.nest import flatten_with_keys
from nnlib.layers.base import Layer, get_head
from nnlib.metadata import get_metadata
from nnlib.ops.random import TRAINING
from nnlib.ops.sparse_gradients import find_lookup_nodes
from nnlib.training.data import Batches
from nnlib.training.interpreter import CORNER_SIZE, Interpreter, get_corner
from nnlib.training.steps import TrainStep
from nnlib.variables import get_value_shape, get_value_view

#: Maps each result name to a flat list with the norm and the projection for each probe.
type Summaries = dict[str, list[float]]

_TABLE_SIZE = 65521
_TABLE = np.random.RandomState(0).random_sample(_TABLE_SIZE)  # NumPy never changes the stream of `RandomState`
_MAX_SAMPLE_SIZE = 2**20
_MAX_LABEL_PROBE_SIZE = 2**21
_MAX_LABEL_PROBE_ROWS = 2**12
_AMPLIFICATION = 64  # scales values beyond thresholds, such as the delta of a Huber loss
_LEARNING_RATE = 1e4  # amplifies a small decoupled weight decay beyond the rounding error


class _RuleProbe(NamedTuple):
    """The magnitudes of the inputs of an update rule, and the step count."""

    param: float
    grad: float
    state: float
    step: int


_RULE_PROBES = [
    _RuleProbe(param=1, grad=1, state=1, step=2),  # detects momentum and decay rates
    _RuleProbe(param=1, grad=0, state=0, step=0),  # detects weight decay
    _RuleProbe(param=0, grad=1e-8, state=0, step=0),  # detects epsilon
    _RuleProbe(param=0, grad=1e6, state=0, step=1000),  # detects clipping
]


def make_unique_names(names: Iterable[Any]) -> list[str]:
    """Return `names` as strings, with a count appended to each repetition."""
    counts, unique_names = Counter[str](), []
    for name in map(str, names):
        unique_names.append(f"{name}#{counts[name]}" if counts[name] else name)
        counts[name] += 1
    return unique_names


def _make_values(name: str, shape: tuple[int, ...], low: float, high: float, dtype: Any) -> NDArray:
    """Return pseudorandom values in [low, high) for `name`: a view whose memory is linear in the sum of `shape`."""
    strides = range(1, len(shape) + 1)
    length = 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
    indices = (zlib.crc32(name.encode()) + np.arange(length)) % _TABLE_SIZE
    values = (low + (high - low) * _TABLE[indices]).astype(dtype)
    return as_strided(values, shape, [stride * values.itemsize for stride in strides], writeable=False)


def _summarize_array(value: Any) -> list[float]:
    """Return the norm of `value`, and its projection on a fixed vector whose norm is at most 1."""
    elements = np.asarray(value, np.float64).ravel()
    direction = np.resize(2 * _TABLE[: len(elements)] - 1, len(elements)) / math.sqrt(max(len(elements), 1))
    return [float(np.linalg.norm(elements)), float(elements @ direction)]


def _make_leaf_value(weight_names: dict[Any, str], weight_scale: float, variable: Variable) -> Any:
    """Return the value of a shared variable, or a deterministic substitute if checkpoints restore `variable`."""
    if not isinstance(variable, SharedVariable):
        raise LookupError(f"The probe has no value for {variable}.")
    if not isinstance(variable, TensorVariable):  # `variable` is a random generator
        return None
    is_float = variable.dtype.startswith("float")
    if variable is TRAINING or (variable not in weight_names and not variable.ndim):
        return np.asarray(0.5 if is_float else 1, variable.dtype)
    if variable not in weight_names:
        return get_value_view(variable)
    shape = get_value_shape(variable)
    if not is_float:
        return np.zeros(shape, variable.dtype)
    if len(shape) < 2:  # a vector may be a variance, so its values must be positive
        return _make_values(weight_names[variable], shape, 0.1 * weight_scale, weight_scale, variable.dtype)
    limit = weight_scale / math.sqrt(max(shape[0] if len(shape) == 2 else 1, math.prod(shape[1:]), 1))
    return _make_values(
        weight_names[variable], shape, -limit, limit, variable.dtype
    ).copy()  # BLAS needs a contiguous copy


def _bind_weights(model: Layer, train_step: TrainStep, weight_scale: float) -> Callable[[Variable], Any]:
    weight_names = {x: str(x.name) for function in train_step.functions for x in function.updated_variables}
    weight_names |= {variable: path for path, variable in model.variables().items()}
    return partial(_make_leaf_value, weight_names, weight_scale)


def describe_inputs(data: Batches, row_count: int) -> dict[str, dict[str, Any]]:
    """Return the shape and the value range of each array of a probe batch, derived from `data`."""
    arrays, specs = data.groups[0], {}
    for name, array in arrays.items():
        rows = slice(None, None, 1 + array.size // _MAX_SAMPLE_SIZE)
        sample, mask = array[rows], arrays.get("mask")
        if mask is not None and array.shape[: mask.ndim] == mask.shape:
            sample = sample[mask[rows] != 0]
        sample = sample[np.isfinite(sample)].real
        is_integer = sample.dtype.kind != "f" or bool((sample == np.floor(sample)).all())
        low, high = (float(sample.min()), float(sample.max())) if sample.size else (0.0, 0.0)
        shape = [row_count, *array.shape[1:]]
        if data.carries_state:  # the state fixes the number of rows, so the probe has fewer time steps instead
            shape[:2] = data.batch_size, min(shape[1], row_count)
        specs[name] = {"shape": shape, "low": low, "high": high, "is_integer": is_integer}
    return specs


def _make_input(name: str, spec: dict[str, Any], dtype: str) -> NDArray:
    shape, low, high = tuple(spec["shape"]), spec["low"], spec["high"]
    if name.startswith("mask"):
        return np.ones(shape, dtype)
    if name.startswith("sample_weight"):
        return _make_values(name, shape, 1, 4, dtype)
    if not spec["is_integer"]:
        scale = 1 if name.startswith("Y") else max(-low, high, 1)  # large inputs would saturate the model
        return _make_values(name, shape, low / scale, high / scale, dtype)
    if name.startswith("Y"):  # use unbalanced labels: label smoothing does not change the loss of uniform labels
        return np.resize(np.array([0, high, high]).clip(0), shape).astype(dtype)
    return _make_values(name, shape, 0, max(high, 0) + 1, "int64").astype(dtype)


def _repeat_rows_for_all_labels(
    values: dict[Any, NDArray], label_counts: dict[Any, int], row_count: int
) -> dict[Any, Any] | None:
    """Return `values` with their rows repeated until each label occurs, or None if a size limit is exceeded."""
    repeat_count = max((math.ceil(count / values[x].size) for x, count in label_counts.items()), default=0)
    size = repeat_count * max(value.size for value in values.values())
    if not repeat_count or size > _MAX_LABEL_PROBE_SIZE or repeat_count * row_count > _MAX_LABEL_PROBE_ROWS:
        return None
    repeated = {x: np.concatenate([value] * repeat_count) for x, value in values.items()}
    for x, count in label_counts.items():
        repeated[x] = np.resize(np.arange(count), repeated[x].shape).astype(x.dtype)
    return repeated


def probe_objective(
    model: Layer, train_step: TrainStep, penalty: Any, specs: dict[str, dict[str, Any]], weight_scale: float = 1
) -> Summaries:
    """Return summaries of the model's output, loss, metrics and `penalty`, for the `specs` from `describe_inputs`."""
    objective, get_leaf_value = train_step.objective, _bind_weights(model, train_step, weight_scale)
    row_count = next(iter(specs.values()))["shape"][0]
    values = {x: _make_input(x.name, specs[x.name], x.dtype) for x in objective.inputs}
    values |= {x: np.zeros(get_value_shape(x), x.dtype) for x in objective.state_updates}
    outputs = flatten_with_keys(objective.output)
    interpreter = Interpreter(values.items(), get_leaf_value)
    named = {"output" if key is None else f"output {key!r}": x for key, x in outputs.items()}
    named |= objective.get_named_results() | {"penalty": penalty}
    summaries = {
        name: _summarize_array(interpreter.evaluate(x)) for name, x in named.items() if isinstance(x, Variable)
    }
    summaries.setdefault("penalty", [0.0, 0.0])

    # Large inputs exceed the thresholds in the model, and large scores exceed the thresholds in the loss.
    logits = [head.logits for output in outputs.values() if (head := get_head(output))]
    scores = [*logits, *(x for x in outputs.values() if isinstance(x, Variable) and get_metadata(x).is_affine_output)]
    features = [x for x in objective.inputs if x.name.startswith("X") and not specs[x.name]["is_integer"]]
    for description, variables in {"inputs": features, "scores": scores}.items():
        amplified = {x: _AMPLIFICATION * interpreter.evaluate(x) for x in variables}
        amplified_interpreter = Interpreter((values | amplified).items(), get_leaf_value) if amplified else interpreter
        for name, x in objective.get_named_results().items():
            if name.endswith("loss"):
                summaries[f"{name} for large {description}"] = _summarize_array(amplified_interpreter.evaluate(x))

    # A class weight affects the loss only if its label occurs. Repeating the outputs avoids a second forward pass.
    for x in [*outputs.values(), *logits]:
        if isinstance(x, Variable) and (value := interpreter.evaluate(x)).shape[:1] == (row_count,):
            values[x] = value
    labels = [x for x in objective.inputs if x.name.startswith("Y") and specs[x.name]["is_integer"]]
    label_counts = {x: int(max(specs[x.name]["high"], 0)) + 1 for x in labels}
    if label_values := _repeat_rows_for_all_labels(values, label_counts, row_count):
        interpreter = Interpreter(label_values.items(), get_leaf_value)
        try:
            results = {name: interpreter.evaluate(x) for name, x in objective.get_named_results().items()}
        except ValueError:  # the graph has a fixed batch size
            results = dict.fromkeys(objective.get_named_results(), np.nan)
        summaries |= {f"{name} over all labels": _summarize_array(value) for name, value in results.items()}
    return summaries


def _make_gradient(name: str, param: Any, grad: TensorVariable, scale: float) -> dict[Variable, NDArray]:
    """Return probe values, zero outside one row, for `grad` and for the sparse gradient that rules may read instead."""
    shape = get_value_shape(param)
    dense = np.zeros(shape, grad.dtype)
    row_index = min(shape[0], CORNER_SIZE) - 1 if shape else 0
    corner = (slice(row_index, row_index + 1), *[slice(CORNER_SIZE)] * len(shape))[: len(shape)]
    dense[corner] = _make_values(f"{name} gradient", dense[corner].shape, -scale, scale, grad.dtype)
    values = {grad: dense}
    nodes = find_lookup_nodes(grad) or []
    for node in nodes:
        zeros, rows, ids = node.inputs
        values[zeros] = np.zeros(shape, zeros.dtype)
        values[ids] = np.full((1,) * ids.ndim, row_index, ids.dtype)
        values[rows] = np.asarray(dense[row_index] / len(nodes)).reshape((1,) * ids.ndim + shape[1:])
    return values


def probe_rule(model: Layer, train_step: TrainStep, weight_scale: float = 1) -> Summaries:
    """Return summaries of the updates that the optimizer and gradient clipping compute, at a fixed learning rate."""
    updates = {x: update for x, update in dict(train_step.updates).items() if isinstance(x, TensorVariable)}
    paths = {variable: path for path, variable in model.variables().items()}
    variables = list(dict.fromkeys([*train_step.grads, *updates]))
    names = dict(zip(variables, make_unique_names(paths.get(x, x.name) for x in variables), strict=True))
    summaries: Summaries = {name: [] for name in names.values()}
    for probe in _RULE_PROBES:
        values = {x: np.asarray(_LEARNING_RATE, x.dtype) for x in getattr(train_step.updates, "learning_rates", ())}
        for x, name in names.items():
            if x in train_step.grads:
                scale = probe.param * weight_scale
                values[x] = _make_values(name, get_value_shape(x), -scale, scale, x.dtype)
                values |= _make_gradient(name, x, train_step.grads[x], probe.grad)
            elif x.dtype.startswith("float"):
                values[x] = np.zeros(get_value_shape(x), x.dtype)
                corner = get_corner(values[x])
                corner[...] = _make_values(name, corner.shape, 0.1 * probe.state, probe.state, x.dtype)
            else:
                values[x] = np.full(get_value_shape(x), probe.step).astype(x.dtype)
        interpreter = Interpreter(values.items(), _bind_weights(model, train_step, weight_scale))
        for x, name in names.items():
            update = updates.get(x, x)
            summaries[name] += _summarize_array(
                interpreter.evaluate_corner(update) if isinstance(update, Variable) else update
            )
    return summaries
