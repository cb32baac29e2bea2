"""The regressor and the standardization of its targets."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array

from nnlib.costs import squared_error
from nnlib.layers import Layer
from nnlib.layers.activations import Activation
from nnlib.optimizers import adam
from nnlib.sklearn.base import DEFAULT_HIDDEN_LAYER_SIZES, Features, ModelBuilder, NetworkEstimator, Seed
from nnlib.sklearn.network import Loss
from nnlib.sklearn.samples import Samples
from nnlib.sklearn.scaling import Scaler


class Regressor(MultiOutputMixin, RegressorMixin, NetworkEstimator):
    """A neural network regressor for scikit-learn, with one or several targets.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int
        The width of each hidden layer. An empty sequence defines a linear model.
    activation : callable or str
        The activation of the hidden layers, as for `nnlib.layers.Dense`.
    build_model : callable, optional
        `build_model(feature_count, output_count)` returns a `Layer`, instead of the multilayer perceptron.
        The layer outputs predictions of shape (batch, output_count).
    standardize : bool, optional
        Whether to standardize the features and the targets. By default, only without `build_model`.
    loss : callable
        `loss(output, y)`, as for `nnlib.fit`. With `standardize`, both arguments are standardized.
    optimizer : callable
        An update rule, configured with `functools.partial`.
    learning_rate : float, optional
        The initial rate, which `fit` decays on a plateau and towards `max_iter`. None selects 0.003 if `optimizer` is
        `adam`, and otherwise the rate or schedule of `optimizer`, without decay.
    alpha : float
        The L2 coefficient: `alpha · Σ W² / (2 · max(rows, 200))` is added to the mean loss. Biases are exempt.
    batch_size : int
        The maximum number of rows in a minibatch.
    max_iter : int
        The maximum number of epochs of `fit`.
    tol : float
        The minimum decrease of the monitored loss that resets the `n_iter_no_change` counter.
    n_iter_no_change : int, optional
        The number of consecutive epochs without improvement after which `fit` stops. By default 10, or about 50 steps
        if that is longer.
    early_stopping : bool
        Whether `fit` monitors the loss of held-out rows instead of the training loss, and restores the best weights.
    validation_fraction : float in (0, 1)
        The fraction of the rows that `early_stopping` holds out.
    random_state : int or RandomState, optional
        The seed of the initial weights, the row order, the validation split and dropout. No global generator is used.
    verbose : bool
        Whether `fit` shows a progress bar.
    device : str, optional
        As for `nnlib.function`.

    Attributes
    ----------
    model_ : Sequential
        The fitted model from raw features to a matrix of predictions, for `nnlib.save` and `nnlib.predict`.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : array of str
        The column names of `X`. Defined only if they are all strings.
    n_outputs_ : int
        The width of the model's output.
    n_iter_ : int
        The number of epochs run.
    loss_ : float
        The mean training loss of the last epoch, without the L2 penalty.
    loss_curve_ : list of float
        `loss_` after each epoch.
    validation_loss_curve_ : list of float or None
        The loss of the held-out rows after each epoch, with `early_stopping`.

    Examples
    --------
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [1000, 1200, 1200, 1000]
    >>> Regressor(random_state=0).fit(X, y).predict([[0, 1], [1, 1]]).round(-2)
    array([1200., 1000.])
    """

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = DEFAULT_HIDDEN_LAYER_SIZES,
        *,
        activation: Activation | str = "relu",
        build_model: ModelBuilder | None = None,
        standardize: bool | None = None,
        loss: Loss = squared_error,
        optimizer: Callable = adam,
        learning_rate: float | None = None,
        alpha: float = 3.0,
        batch_size: int = 200,
        max_iter: int = 200,
        tol: float = 1e-4,
        n_iter_no_change: int | None = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        random_state: Seed = None,
        verbose: bool = False,
        device: str | None = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.build_model = build_model
        self.standardize = standardize
        self.loss = loss
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.alpha = alpha
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.tol = tol
        self.n_iter_no_change = n_iter_no_change
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.verbose = verbose
        self.device = device

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new model.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (rows, features)
            The features.
        y : array of shape (rows,) or (rows, targets)
            The targets.
        sample_weight : array of shape (rows,), optional
            The weight of each row in the loss and in the standardization.

        Returns
        -------
        Regressor
            This estimator.
        """
        with self._start_training(is_incremental=False):
            samples = self._validate_training_data(X, y, sample_weight, is_new=True)
            self._train_to_convergence(self._encode_targets(samples, is_new=True))
        return self

    def partial_fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train for one epoch, from the current weights and optimizer state.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (rows, features)
            The features.
        y : array of shape (rows,) or (rows, targets)
            The targets.
        sample_weight : array of shape (rows,), optional
            The weight of each row in the loss and in the standardization.

        Returns
        -------
        Regressor
            This estimator.
        """
        with self._start_training(is_incremental=True) as is_new:
            samples = self._validate_training_data(X, y, sample_weight, is_new)
            self._train_one_epoch(self._encode_targets(samples, is_new), is_new)
        return self

    def predict(self, X: Features) -> NDArray:
        """Predict the targets of each row.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (rows, features)
            The features.

        Returns
        -------
        float64 array of shape (rows,) or (rows, targets)
            The predictions, in the units of `y`. The array is 1-D if `n_outputs_` is 1.
        """
        outputs = self._compute_outputs(X)
        predictions = self._target_scaler.unscale_rows(outputs)
        return predictions[:, 0] if self.n_outputs_ == 1 else predictions

    def _encode_targets(self, samples: Samples, is_new: bool) -> Samples:
        """Return `samples` with a float64 matrix of targets."""
        targets = check_array(samples.targets.reshape(samples.row_count, -1), dtype=np.float64, input_name="y")
        if is_new:
            self.n_outputs_ = targets.shape[1]
        elif targets.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {targets.shape[1]} targets, but earlier calls had {self.n_outputs_}.")
        return samples._replace(targets=targets)

    def _get_loss(self) -> Loss:
        if not callable(self.loss):
            raise TypeError(f"loss must be a function, such as nnlib.costs.huber, but is {self.loss!r}.")
        return self.loss

    def _initialize_outputs(self) -> list[Layer | Activation]:
        self._target_scaler = Scaler("y", self.n_outputs_, preserves_ratios=False)
        return [self._target_scaler.inverse_layer] if self._is_standardized else []

    def _update_target_statistics(self, samples: Samples) -> None:
        self._target_scaler.update_statistics(samples.targets, samples.weights)

    def _freeze_scalers(self) -> None:
        super()._freeze_scalers()
        self._target_scaler.freeze_columns()

    def _prepare_targets(self, targets: NDArray) -> NDArray:
        return self._target_scaler.scale_rows(targets, np.arange(len(targets)))
