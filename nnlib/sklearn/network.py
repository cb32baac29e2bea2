"""`Network`: a model with its optimizer state, random generator and compiled functions.

`nnlib.fit` resets the optimizer state in each call, accepts only dense arrays, and recompiles for each size of the last
minibatch. `Network` pads minibatches to a fixed size with zero-weight rows, so all row counts share a compiled program.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pytensor.tensor as T
from numpy.typing import NDArray
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from nnlib._utils.math import ceil_divide
from nnlib.batching import get_minibatches_idx
from nnlib.layers import Layer, Sequential
from nnlib.layers.activations import Activation
from nnlib.layers.registration import check_outputs_registered
from nnlib.random import NOISE_STREAM, use_generator
from nnlib.runtime import function
from nnlib.sklearn.encoding import Batching, build_forward_graph, encode_batch, uses_sparse_product
from nnlib.sklearn.samples import Matrix, Samples
from nnlib.sklearn.scaling import Scaler
from nnlib.training.learning_rate import bind_learning_rate
from nnlib.training.output_metrics import Targets
from nnlib.training.steps import preserve_generators
from nnlib.training.weights import PositionWeights
from nnlib.variables import shared

if TYPE_CHECKING:
    from nnlib.runtime.compiled_function import Function

type Loss = Callable[..., TensorVariable]

_PREDICTION_ROWS = 256
#: The step count at which the startup overhead of `Function.epoch` equals the overhead of separate calls.
_MIN_LOOP_STEPS = 16

#: Serializes graph construction, during which PyTensor mutates its process-wide configuration.
_GRAPH_LOCK = threading.RLock()


class Settings(NamedTuple):
    """The hyperparameters of a training step."""

    loss: Loss
    optimizer: Callable
    learning_rate: float | SharedVariable | None
    batch_size: int


class Network:
    """Trains and evaluates `model`, using only `generator` for randomness. Pickling preserves the training state.

    Parameters
    ----------
    build_model
        Returns the model for `feature_count` and `output_count`.
    feature_count, output_count
        The widths of the model's input and output.
    seed
        The seed of the initial weights, the row order and dropout. None seeds from the operating system.
    device
        As for `nnlib.function`.
    """

    def __init__(
        self,
        build_model: Callable[[int, int], Layer],
        feature_count: int,
        output_count: int,
        seed: int | None,
        device: str | None,
    ) -> None:
        self.generator = np.random.RandomState(seed)
        self._feature_count = feature_count
        self._output_count = output_count
        self._device = device
        self._graph_seed = self.generator.randint(2**31)
        with _GRAPH_LOCK, use_generator(self.generator):
            self.model = build_model(feature_count, output_count)
        self.output_activations: list[Activation] = []
        self._settings: Settings | None = None
        self.learning_rate = shared(np.float64(0), "learning_rate", trainable=False)
        self._weight_decay = shared(0.0, "weight_decay", trainable=False)
        self._noise_stream = shared(np.zeros(3, np.uint64), "noise stream", trainable=False)
        self._optimizer_state: list[SharedVariable] = []
        self._train_step: tuple[Batching, Function] | None = None
        self._inference_functions: dict[tuple[str, Batching], Function] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_train_step": None, "_inference_functions": {}}

    def build_output(self) -> TensorVariable:
        """Return the symbolic output of `model` for a dense input."""
        with self._lock_graphs():
            return self._build_forward_graph(Batching(_PREDICTION_ROWS, False))[1]

    def apply_settings(self, settings: Settings) -> None:
        """Apply `settings` to subsequent steps. Reset the optimizer state only if `settings.optimizer` has changed."""
        if isinstance(settings.learning_rate, float):  # a shared variable avoids recompiling for each rate
            self.learning_rate.set_value(settings.learning_rate)
            settings = settings._replace(learning_rate=self.learning_rate)
        if self._settings is not None and settings != self._settings:
            self._train_step = None
            self._inference_functions = {}
            if settings.optimizer != self._settings.optimizer:
                self._optimizer_state = []
        self._settings = settings

    def prepare_samples(self, samples: Samples, scaler: Scaler, mean_weight: float) -> Samples:
        """Standardize `samples`, pad them to a multiple of the batch size, and divide their weights by `mean_weight`.

        The padding repeats rows of `samples`, because rows of zeros would bias the statistics of `BatchNorm`.
        """
        batch_size = self._get_batch_size(samples.row_count)
        padded_count = ceil_divide(samples.row_count, batch_size) * batch_size
        weights = np.zeros(padded_count, np.float32)
        weights[: samples.row_count] = samples.weights / mean_weight * (padded_count / samples.row_count)
        rows = np.arange(padded_count) % samples.row_count
        return Samples(scaler.scale_rows(samples.X, rows), samples.targets[rows], weights)

    def run_epoch(self, samples: Samples, weight_decay: float) -> float:
        """Train on `samples`, a result of `prepare_samples`, in a random order. Return the mean loss."""
        batching = self._get_batching(samples)
        if self._train_step is None or self._train_step[0] != batching:
            self._train_step = batching, self._compile_train_step(batching, samples.targets)
        self._weight_decay.set_value(weight_decay)
        self._noise_stream.set_value(self.generator.randint(2**64, size=3, dtype=np.uint64))
        with use_generator(self.generator):
            return _compute_mean_loss(self._train_step[1], samples, batching, shuffle=True)

    def compute_loss(self, samples: Samples) -> float:
        """Return the mean loss of `samples`, a result of `prepare_samples`, in inference mode."""
        batching = self._get_batching(samples)
        if ("loss", batching) not in self._inference_functions:
            with self._lock_graphs():
                inputs, loss = self._build_loss(batching, samples.targets)
                compiled = function(inputs, loss, training=False, device=self._device)
            self._inference_functions["loss", batching] = compiled
        compiled = self._inference_functions["loss", batching]
        with preserve_generators(compiled):
            return _compute_mean_loss(compiled, samples, batching, shuffle=False)

    def compute_outputs(self, X: Matrix, scaler: Scaler) -> NDArray:
        """Return the outputs for the raw features `X`, after `output_activations`."""
        batching = Batching(_PREDICTION_ROWS, uses_sparse_product(self.model, X))
        if ("outputs", batching) not in self._inference_functions:
            with self._lock_graphs():
                inputs, output = self._build_forward_graph(batching)
                output = Sequential(*self.output_activations)(output)
                compiled = function(inputs, output, training=False, device=self._device)
            self._inference_functions["outputs", batching] = compiled
        compiled = self._inference_functions["outputs", batching]
        outputs = np.empty((X.shape[0], self._output_count))
        with preserve_generators(compiled):
            for start in range(0, len(outputs), _PREDICTION_ROWS):
                rows = np.arange(start, min(start + _PREDICTION_ROWS, len(outputs)))
                arguments = encode_batch(scaler.scale_rows(X, rows), batching)
                outputs[rows] = compiled(*arguments)[: len(rows)]
        return outputs

    @contextmanager
    def _lock_graphs(self) -> Iterator[None]:
        """Acquire `_GRAPH_LOCK` and use a temporary generator, so that building a graph cannot advance `generator`."""
        with _GRAPH_LOCK, use_generator(np.random.RandomState(self._graph_seed)):
            yield

    def _get_batch_size(self, row_count: int) -> int:
        """Round `row_count` up to a power of two of at least `_PREDICTION_ROWS`, and cap it at `batch_size`."""
        assert self._settings is not None
        return min(self._settings.batch_size, max(1 << (row_count - 1).bit_length(), _PREDICTION_ROWS))

    def _get_batching(self, samples: Samples) -> Batching:
        return Batching(self._get_batch_size(samples.row_count), uses_sparse_product(self.model, samples.X))

    def _build_forward_graph(self, batching: Batching) -> tuple[list[TensorVariable], TensorVariable]:
        inputs, output = build_forward_graph(self.model, self._feature_count, batching)
        shape = output.type.shape if isinstance(output, TensorVariable) else None
        if shape is None or len(shape) != 2 or shape[1] not in (None, self._output_count):
            raise ValueError(
                f"The model from build_model must return one tensor of shape (batch, {self._output_count}), but "
                f"returns {type(output).__name__ if shape is None else f'the shape {shape}'}. "
                "Size its last layer by the second argument of build_model."
            )
        return inputs, output

    def _build_loss(self, batching: Batching, targets: NDArray) -> tuple[list[TensorVariable], TensorVariable]:
        """Return the input variables and the minibatch mean of `sample_weight · loss`."""
        assert self._settings is not None
        features, output = self._build_forward_graph(batching)
        check_outputs_registered(self.model, [output])
        y = T.tensor("y", dtype=targets.dtype.name, shape=(None, *targets.shape[1:]))
        weights = T.fvector("sample_weight")
        inputs = [*features, y, weights]
        position_weights = PositionWeights(weights, None)
        loss = Targets(output, y, None, inputs).call_function(self._settings.loss, "the loss", position_weights)
        return inputs, loss * (position_weights.total / np.float32(batching.row_count))

    def _compile_train_step(self, batching: Batching, targets: NDArray) -> "Function":
        """Compile the training step, and initialize its optimizer state from `_optimizer_state`."""
        assert self._settings is not None
        rule = bind_learning_rate(self._settings.optimizer, self._settings.learning_rate)
        params = self.model.params
        with self._lock_graphs():
            inputs, loss = self._build_loss(batching, targets)
            grads = T.grad(loss, params)
            pairs = zip(params, grads, strict=True)
            updates = dict(rule(params, [grad + self._weight_decay * p if p.ndim > 1 else grad for p, grad in pairs]))
            model_variables = set(self.model.variables().values())
            state = [variable for variable in updates if variable not in model_variables]
            givens = {}
            if NOISE_STREAM in ancestors([loss]):
                givens[NOISE_STREAM] = self._noise_stream
                updates[self._noise_stream] = self._noise_stream + np.array([0, 0, 1], np.uint64)
            compiled = function(inputs, loss, updates, givens, training=True, device=self._device)
        if self._optimizer_state:
            for variable, previous in zip(state, self._optimizer_state, strict=True):
                variable.set_value(previous.get_value(), borrow=True)
        self._optimizer_state = state
        return compiled


def _compute_mean_loss(compiled: "Function", samples: Samples, batching: Batching, shuffle: bool) -> float:
    """Run `compiled` on every minibatch of `samples`, and return the mean of its results."""
    if isinstance(samples.X, np.ndarray) and samples.row_count >= _MIN_LOOP_STEPS * batching.row_count:
        losses = compiled.epoch(*samples, batch_size=batching.row_count, shuffle=shuffle)
    else:
        batches = (
            samples.select_rows(rows) for _, rows in get_minibatches_idx(samples.row_count, batching.row_count, shuffle)
        )
        losses = [compiled(*encode_batch(X, batching), *rest) for X, *rest in batches]
    return float(np.mean(losses, dtype=np.float64))
