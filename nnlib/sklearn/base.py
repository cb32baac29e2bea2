"""The base class of `Classifier` and `Regressor`: input validation, the training loop and prediction."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.model_selection import train_test_split
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from nnlib._utils.math import ceil_divide
from nnlib._utils.progress import create_progress_bar
from nnlib._utils.signals import preserve_interrupts
from nnlib._utils.validation import check_fraction, check_int, check_non_negative, check_positive
from nnlib.initializers import Uniform
from nnlib.layers import Dense, Layer, Sequential
from nnlib.layers.activations import Activation
from nnlib.optimizers import adam
from nnlib.sklearn.network import Loss, Network, Settings
from nnlib.sklearn.samples import Matrix, Samples, to_canonical_matrix, to_dense
from nnlib.sklearn.scaling import Scaler
from nnlib.training import Callback, EarlyStopping, ReduceOnPlateau, Run
from nnlib.training.learning_rate import bind_learning_rate

type Features = ArrayLike | Matrix
type ModelBuilder = Callable[[int, int], Layer]
type Seed = int | np.random.RandomState | None

DEFAULT_HIDDEN_LAYER_SIZES = (100,)
_DEFAULT_ADAM_RATE = 0.003
_PLATEAU_EPOCHS = 2
_STOPPING_EPOCHS = 10
#: The approximate number of consecutive steps for which momentum can increase the loss before convergence.
_OSCILLATION_STEPS = 25
#: With zero biases, all ReLU breakpoints start at the origin, which slows convergence on low-dimensional data.
_MAX_INITIAL_BIAS = 0.2
#: The lower bound of the divisor of `alpha`, which prevents the L2 penalty from underfitting small data sets.
_MIN_PENALTY_DIVISOR = 200
_MODEL_PARAMETERS = ("hidden_layer_sizes", "activation", "build_model", "standardize", "device")
_FEATURE_FORMAT = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}


def _check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


class _LinearDecay(Callback):
    """Decays the learning rate linearly in the second half of `epoch_count` epochs, to reduce gradient noise."""

    def __init__(self, epoch_count: int) -> None:
        self._epoch_count = epoch_count

    def _compute_factor(self, epoch_index: int) -> float:
        return min(2 * (1 - (epoch_index + 0.5) / self._epoch_count), 1)

    def on_epoch(self, run: Run) -> None:
        ratio = self._compute_factor(run.epoch) / self._compute_factor(run.epoch - 1)
        for rate in run.learning_rates:
            rate.set_value(rate.get_value() * max(ratio, 0))


class NetworkEstimator(BaseEstimator, ABC):
    """The base class of `Classifier` and `Regressor`, which encode the targets and decode the outputs."""

    hidden_layer_sizes: int | Sequence[int]
    activation: Activation | str
    build_model: ModelBuilder | None
    standardize: bool | None
    optimizer: Callable
    learning_rate: float | None
    alpha: float
    batch_size: int
    max_iter: int
    tol: float
    n_iter_no_change: int | None
    early_stopping: bool
    validation_fraction: float
    random_state: Seed
    verbose: bool
    device: str | None
    n_features_in_: int
    n_outputs_: int
    loss_curve_: list[float]
    validation_loss_curve_: list[float] | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @abstractmethod
    def _get_loss(self) -> Loss:
        """Return the loss function, whose arguments are the model's output and the result of `_prepare_targets`."""

    @abstractmethod
    def _initialize_outputs(self) -> list[Layer | Activation]:
        """Initialize the postprocessing of the network's output, and return the layers to append to `model_`."""

    def _update_target_statistics(self, samples: Samples) -> None:
        """Update the standardization statistics with `samples.targets`."""

    def _freeze_scalers(self) -> None:
        """Prevent `partial_fit` from changing the standardization that the weights were trained for."""
        self._feature_scaler.freeze_columns()

    def _prepare_targets(self, targets: NDArray) -> NDArray:
        """Return the encoded `targets` in the dtype and scale that the loss function expects."""
        return targets

    def _get_strata(self, targets: NDArray) -> NDArray | None:
        """Return the labels by which to stratify the validation split, or None for an unstratified split."""
        return None

    @contextmanager
    def _start_training(self, is_incremental: bool) -> Iterator[bool]:
        """Yield whether training creates a new model. If so, an exception deletes `model_`."""
        is_new = not (is_incremental and self.__sklearn_is_fitted__())
        if is_new:
            self.__dict__.pop("model_", None)
        try:
            yield is_new
        except Exception:
            if is_new:
                self.__dict__.pop("model_", None)
            raise

    def _validate_training_data(
        self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None, is_new: bool
    ) -> Samples:
        X, targets = validate_data(self, X, y, reset=is_new, multi_output=True, **_FEATURE_FORMAT)
        if targets.dtype.kind in "mM" and np.isnat(targets).any():  # `validate_data` accepts NaT, which casts to -2⁶³
            raise ValueError("y contains NaT. Remove the rows with a missing target.")
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        return Samples(to_canonical_matrix(X), to_dense(targets), weights)

    def _compute_outputs(self, X: Features) -> NDArray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, **_FEATURE_FORMAT)
        outputs = self._network.compute_outputs(to_canonical_matrix(X), self._feature_scaler)
        if not (is_finite := np.isfinite(outputs).all(axis=1)).all():
            raise FloatingPointError(
                f"The output for row {is_finite.argmin()} of X is not finite. Look for values that overflow float32."
            )
        return outputs

    @preserve_interrupts()
    def _train_to_convergence(self, samples: Samples) -> None:
        """Train a new model until `max_iter`, or until the monitored loss stops improving."""
        settings = self._validate_settings()
        epoch_count = check_int("max_iter", self.max_iter)
        samples = samples.drop_zero_weights()
        self._initialize_model()
        network = self._network
        network.apply_settings(settings)
        validation = None
        if _check_bool("early_stopping", self.early_stopping):
            samples, validation = self._split_validation(samples)
        self._total_row_count = samples.row_count
        if samples.row_count <= settings.batch_size:
            # Merging makes the rounding error of a full-batch gradient independent of row order and repetition.
            samples = samples.merge_duplicates()
        self._update_statistics(samples)
        self._freeze_scalers()
        samples = self._prepare_samples(samples, samples.weights.mean())
        monitored_losses = self.loss_curve_
        if validation is not None:
            validation = self._prepare_samples(validation, validation.weights.mean())
            monitored_losses = []
            self.validation_loss_curve_ = monitored_losses

        # `EarlyStopping` restores the weights of `run.model`; an empty model disables that if `validation` is None.
        restored_model = Sequential() if validation is None else network.model
        run = Run(restored_model, [network.learning_rate], history={"loss": monitored_losses})
        callbacks = self._create_callbacks(ceil_divide(samples.row_count, settings.batch_size))
        if validation is None:
            callbacks.append(_LinearDecay(epoch_count))
        else:
            # The last `EarlyStopping` selects the restored epoch, which must be the minimum regardless of `tol`.
            callbacks.append(EarlyStopping(epoch_count, "loss"))
        for callback in callbacks:
            callback.on_start(run)
        with create_progress_bar(type(self).__name__, epoch_count, 0, "epoch", bool(self.verbose)) as bar:
            while run.epoch < epoch_count and not run.stopped:
                self._run_epoch(samples)
                if validation is not None:
                    monitored_losses.append(network.compute_loss(validation))
                run.epoch += 1
                for callback in callbacks:
                    callback.on_epoch(run)
                bar.set_postfix(loss=monitored_losses[-1], refresh=False)
                bar.update()
        for callback in callbacks:
            callback.on_end(run)

    def _create_callbacks(self, steps_per_epoch: int) -> list[Callback]:
        """Return the callbacks that halve the learning rate and stop training when "loss" does not improve."""
        oscillation_epochs = _OSCILLATION_STEPS // steps_per_epoch
        stopping_epochs = max(_STOPPING_EPOCHS, 2 * oscillation_epochs)
        if self.n_iter_no_change is not None:
            stopping_epochs = check_int("n_iter_no_change", self.n_iter_no_change)
        return [
            EarlyStopping(stopping_epochs, "loss", min_delta=check_non_negative("tol", self.tol)),
            ReduceOnPlateau(max(_PLATEAU_EPOCHS, oscillation_epochs), "loss", factor=0.5),
        ]

    def _train_one_epoch(self, samples: Samples, is_new: bool) -> None:
        settings = self._validate_settings()
        if _check_bool("early_stopping", self.early_stopping):
            raise ValueError("partial_fit runs one epoch, so it cannot use early_stopping=True. Set it to False.")
        samples = samples.drop_zero_weights()
        if is_new:
            self._initialize_model()
        self._check_model_parameters()
        self._network.apply_settings(settings)
        self._update_statistics(samples)
        self._total_row_count += samples.row_count
        # Normalize by the mean weight of all calls: the mean of `samples.weights` would cancel a single row's weight.
        self._run_epoch(self._prepare_samples(samples, self._total_weight / self._total_row_count))

    def _check_model_parameters(self) -> None:
        """Raise if any of `_MODEL_PARAMETERS` has changed since `_initialize_model`."""
        for name, initial_value in self._model_parameters.items():
            value = getattr(self, name)
            if value is not initial_value and not np.array_equal(value, initial_value):
                raise ValueError(
                    f"partial_fit continues a model with {name}={initial_value!r}, but {name} is now {value!r}. "
                    "Call fit, or clone the estimator, to create a new model."
                )

    def _run_epoch(self, samples: Samples) -> None:
        weight_decay = self.alpha / max(self._total_row_count, _MIN_PENALTY_DIVISOR)
        self.loss_ = self._network.run_epoch(samples, weight_decay)
        self.loss_curve_.append(self.loss_)
        self.n_iter_ += 1

    def _validate_settings(self) -> Settings:
        if not callable(self.optimizer):
            raise TypeError(f"optimizer must be a rule, such as nnlib.optimizers.adam, but is {self.optimizer!r}.")
        learning_rate = self.learning_rate
        if learning_rate is None and self.optimizer is adam:
            learning_rate = _DEFAULT_ADAM_RATE
        if learning_rate is not None:
            learning_rate = check_positive("learning_rate", learning_rate)
        bind_learning_rate(self.optimizer, learning_rate)  # raises if both set the rate
        check_non_negative("alpha", self.alpha)
        return Settings(self._get_loss(), self.optimizer, learning_rate, check_int("batch_size", self.batch_size))

    def _get_model_builder(self) -> ModelBuilder:
        sizes = self.hidden_layer_sizes
        if isinstance(sizes, Integral):
            sizes = [int(sizes)]
        if not isinstance(sizes, list | tuple | np.ndarray):
            raise TypeError(
                f"hidden_layer_sizes must be an integer or a sequence of them, but is {sizes!r}. "
                "For a function that builds a model, use build_model."
            )
        hidden_sizes = tuple(check_int("Each of hidden_layer_sizes", size) for size in sizes)
        if self.build_model is None:
            return partial(_build_perceptron, hidden_sizes, self.activation)
        if isinstance(self.build_model, Layer) or not callable(self.build_model):
            raise TypeError(
                f"build_model must be a function of the feature and output counts, but is {self.build_model!r}."
            )
        if hidden_sizes != DEFAULT_HIDDEN_LAYER_SIZES or self.activation != "relu":
            raise ValueError(
                f"build_model replaces hidden_layer_sizes={self.hidden_layer_sizes!r} and "
                f"activation={self.activation!r}. Leave both at their defaults."
            )
        return partial(_build_unshared_model, self.build_model)

    def _initialize_model(self) -> None:
        """Create the network and `model_`, and reset the training history."""
        standardize = self.build_model is None if self.standardize is None else self.standardize
        self._is_standardized = _check_bool("standardize", standardize)
        seed = None if self.random_state is None else check_random_state(self.random_state).randint(2**31)
        build_model = self._get_model_builder()
        self._network = Network(build_model, self.n_features_in_, self.n_outputs_, seed, self.device)
        self._feature_scaler = Scaler("X", self.n_features_in_)
        input_layers = [self._feature_scaler.layer] if self._is_standardized else []
        self.model_ = Sequential(*input_layers, self._network.model, *self._initialize_outputs())
        self._model_parameters = {name: getattr(self, name) for name in _MODEL_PARAMETERS}
        self._total_weight = 0.0
        self._total_row_count = 0
        self.n_iter_ = 0
        self.loss_curve_ = []
        self.validation_loss_curve_ = None

    def _update_statistics(self, samples: Samples) -> None:
        if self._is_standardized:
            self._feature_scaler.update_statistics(samples.X, samples.weights)
            self._update_target_statistics(samples)
        self._total_weight += samples.weights.sum()

    def _prepare_samples(self, samples: Samples, mean_weight: float) -> Samples:
        samples = samples._replace(targets=self._prepare_targets(samples.targets))
        return self._network.prepare_samples(samples, self._feature_scaler, mean_weight)

    def _split_validation(self, samples: Samples) -> tuple[Samples, Samples]:
        """Return the training rows and the validation rows."""
        fraction = check_fraction("validation_fraction", self.validation_fraction)
        try:
            training_rows, validation_rows = train_test_split(
                np.arange(samples.row_count),
                test_size=fraction,
                stratify=self._get_strata(samples.targets),
                random_state=self._network.generator,
            )
        except ValueError as error:
            raise ValueError(
                f"early_stopping cannot hold out validation_fraction={fraction} of {samples.row_count} samples. {error}"
            ) from None
        return samples.select_rows(training_rows), samples.select_rows(validation_rows)


def _build_unshared_model(build_model: ModelBuilder, feature_count: int, output_count: int) -> Layer:
    """Return the result of `build_model`, deep-copied if two calls share variables, such as a pretrained layer's.

    The copy is conditional because `copy.deepcopy` does not rebind the variables in the closure of a lambda.
    """
    model = build_model(feature_count, output_count)
    if not isinstance(model, Layer):
        raise TypeError(f"build_model must return a Layer, but returned {model!r}.")
    second_model = build_model(feature_count, output_count)
    if set(model.variables().values()).isdisjoint(second_model.variables().values()):
        return model
    return copy.deepcopy(model)


def _build_perceptron(
    hidden_sizes: Sequence[int], activation: Activation | str, feature_count: int, output_count: int
) -> Sequential:
    sizes = [feature_count, *hidden_sizes]
    biases = Uniform(-_MAX_INITIAL_BIAS, _MAX_INITIAL_BIAS)
    hidden_layers = [Dense(*shape, activation, b=biases) for shape in pairwise(sizes)]
    return Sequential(*hidden_layers, Dense(sizes[-1], output_count))
