"""`Classifier`, with label encoding, class weights and probability outputs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import column_or_1d

from nnlib.costs import binary_cross_entropy, softmax_cross_entropy
from nnlib.layers import Layer, sigmoid, softmax
from nnlib.layers.activations import Activation
from nnlib.ops.logits import SIGMOID, SOFTMAX, resolve_scores
from nnlib.optimizers import adam
from nnlib.sklearn.base import DEFAULT_HIDDEN_LAYER_SIZES, Features, ModelBuilder, NetworkEstimator, Seed
from nnlib.sklearn.network import Loss
from nnlib.sklearn.samples import Samples

type ClassWeight = str | Mapping[Hashable, float] | Sequence[Mapping[Hashable, float]] | None


class Classifier(ClassifierMixin, NetworkEstimator):
    """A neural network classifier for scikit-learn, which minimizes the cross-entropy.

    The labels may be numbers or strings. A matrix of zeros and ones is a multilabel target.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int
        The width of each hidden layer. An empty sequence defines a linear model.
    activation : callable or str
        The activation of the hidden layers, as for `nnlib.layers.Dense`.
    build_model : callable, optional
        `build_model(feature_count, output_count)` returns a `Layer`, instead of the multilayer perceptron.
        The layer outputs logits or probabilities of shape (batch, output_count).
    standardize : bool, optional
        Whether to standardize the features. By default, only without `build_model`.
    class_weight : dict or "balanced", optional
        The multiplier of `sample_weight` for each class. "balanced" equalizes the total weights of the classes. A
        multilabel target requires "balanced" or a list with one dict for each label.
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
        The fraction of the rows that `early_stopping` holds out, stratified by class unless `y` is multilabel.
    random_state : int or RandomState, optional
        The seed of the initial weights, the row order, the validation split and dropout. No global generator is used.
    verbose : bool
        Whether `fit` shows a progress bar.
    device : str, optional
        As for `nnlib.function`.

    Attributes
    ----------
    model_ : Sequential
        The fitted model from raw features to probabilities, for `nnlib.save` and `nnlib.predict`.
    classes_ : array of shape (classes,)
        The sorted labels, or the column indices of a multilabel target.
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
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["even", "odd", "odd", "even"]
    >>> Classifier(random_state=0).fit(X, y).predict([[0, 1], [1, 1]]).tolist()
    ['odd', 'even']
    """

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = DEFAULT_HIDDEN_LAYER_SIZES,
        *,
        activation: Activation | str = "relu",
        build_model: ModelBuilder | None = None,
        standardize: bool | None = None,
        class_weight: ClassWeight = None,
        optimizer: Callable = adam,
        learning_rate: float | None = None,
        alpha: float = 1.0,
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
        self.class_weight = class_weight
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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new model.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (rows, features)
            The features.
        y : array of shape (rows,) or (rows, labels)
            The class of each row, or a multilabel indicator matrix.
        sample_weight : array of shape (rows,), optional
            The weight of each row in the loss and in the standardization.

        Returns
        -------
        Classifier
            This estimator.
        """
        with self._start_training(is_incremental=False):
            samples = self._validate_training_data(X, y, sample_weight, is_new=True)
            self._train_to_convergence(self._encode_labels(samples, None, is_new=True))
        return self

    def partial_fit(
        self, X: Features, y: ArrayLike, classes: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Train for one epoch, from the current weights and optimizer state.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (rows, features)
            The features.
        y : array of shape (rows,) or (rows, labels)
            The class of each row, or a multilabel indicator matrix.
        classes : array of shape (classes,), optional
            All classes that `y` can contain in any call. Required in the first call, unless `y` is multilabel.
        sample_weight : array of shape (rows,), optional
            The weight of each row in the loss and in the standardization.

        Returns
        -------
        Classifier
            This estimator.
        """
        with self._start_training(is_incremental=True) as is_new:
            if isinstance(self.class_weight, str) and self.class_weight == "balanced":
                raise ValueError(
                    "class_weight='balanced' requires the class frequencies of the full data set, which partial_fit "
                    "lacks. Pass a dict with the values from sklearn.utils.class_weight.compute_class_weight."
                )
            samples = self._validate_training_data(X, y, sample_weight, is_new)
            if is_new and classes is None and not _is_multilabel(samples.targets):
                raise ValueError("classes must be passed on the first call to partial_fit.")
            self._train_one_epoch(self._encode_labels(samples, classes, is_new), is_new)
        return self

    def predict(self, X: Features) -> NDArray:
        """Predict the most probable class of each row.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (rows, features)
            The features.

        Returns
        -------
        array of shape (rows,) or (rows, labels)
            Elements of `classes_`. For a multilabel target, 1 where a label's probability exceeds 0.5.
        """
        probabilities = self.predict_proba(X)
        if self._indicator_dtype is not None:
            return (probabilities > 0.5).astype(self._indicator_dtype)
        return self.classes_[probabilities.argmax(axis=1)]

    def predict_proba(self, X: Features) -> NDArray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (rows, features)
            The features.

        Returns
        -------
        float64 array of shape (rows, classes)
            The probabilities, in the order of `classes_`. Each row sums to 1, unless the target is multilabel.
        """
        probabilities = self._compute_outputs(X)
        if self._indicator_dtype is not None:
            return np.clip(probabilities, np.finfo(float).tiny, 1 - np.finfo(float).eps)
        probabilities = np.maximum(probabilities, np.finfo(float).tiny)  # float32 probabilities can underflow to 0
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict_log_proba(self, X: Features) -> NDArray:
        """Predict the logarithm of the probability of each class.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (rows, features)
            The features.

        Returns
        -------
        float64 array of shape (rows, classes)
            The natural logarithm of `predict_proba(X)`.
        """
        return np.log(self.predict_proba(X))

    def _encode_labels(self, samples: Samples, classes: ArrayLike | None, is_new: bool) -> Samples:
        """Return `samples` with class indices or float indicators as targets, and with `class_weight` applied."""
        is_multilabel = _is_multilabel(samples.targets)
        y = samples.targets if is_multilabel else column_or_1d(samples.targets, warn=True)
        if is_new:
            self._set_classes(y, classes)
        if is_multilabel != (self._indicator_dtype is not None) or y.shape[1:] not in ((), (self.n_outputs_,)):
            expected_shape = "(rows,)" if self._indicator_dtype is None else f"(rows, {self.n_outputs_})"
            raise ValueError(f"y has the shape {y.shape}, but earlier calls had {expected_shape}.")
        if classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes is {np.unique(classes).tolist()}, but must be {self.classes_.tolist()}.")
        targets: NDArray
        if is_multilabel:
            factors = self._compute_multilabel_factors(y, samples.weights)
            targets = y.astype(np.float32)
        else:
            targets = self._find_class_indices(y)
            factors = _compute_class_factors(self.class_weight, self.classes_, targets, samples.weights)
        weights = samples.weights * factors
        if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
            raise ValueError(
                f"class_weight must be finite and 0 or more, and above 0 for some row, but is {self.class_weight!r}."
            )
        return Samples(samples.X, targets, weights)

    def _set_classes(self, y: NDArray, classes: ArrayLike | None) -> None:
        if y.ndim == 2:
            self.classes_ = np.arange(y.shape[1])
        else:
            labels = y if classes is None else column_or_1d(classes)
            check_classification_targets(labels)
            self.classes_ = np.unique(labels)
        if len(self.classes_) < 2:
            raise ValueError(f"Classifier needs 2 or more classes, but got 1 class: {self.classes_.tolist()}.")
        self.n_outputs_ = len(self.classes_)
        self._indicator_dtype = y.dtype if y.ndim == 2 else None

    def _find_class_indices(self, y: NDArray) -> NDArray:
        labels, label_indices = np.unique(y, return_inverse=True)
        index_by_label = {label: index for index, label in enumerate(self.classes_.tolist())}
        if unknown := [label for label in labels.tolist() if label not in index_by_label]:
            raise ValueError(f"y has the label {unknown[0]!r}, which is not in classes={self.classes_.tolist()}.")
        return np.array([index_by_label[label] for label in labels.tolist()], np.int32)[label_indices]

    def _compute_multilabel_factors(self, y: NDArray, weights: NDArray) -> NDArray:
        """Return the product of the `class_weight` factors of all labels, for each row of the indicator matrix `y`."""
        label_count = y.shape[1]
        if self.class_weight is None or isinstance(self.class_weight, str):
            label_weights: Sequence[ClassWeight] = [self.class_weight] * label_count
        elif isinstance(self.class_weight, Sequence) and len(self.class_weight) == label_count:
            label_weights = self.class_weight
        else:
            raise ValueError(
                f"y has {label_count} labels, so class_weight must be 'balanced' or a list of {label_count} dicts, but "
                f"is {self.class_weight!r}."
            )
        factors = np.ones(len(y))
        for class_weight, column in zip(label_weights, y.T, strict=True):
            factors *= _compute_class_factors(class_weight, np.arange(2), column.astype(np.int32), weights)
        return factors

    def _get_loss(self) -> Loss:
        return softmax_cross_entropy if self._indicator_dtype is None else binary_cross_entropy

    def _get_strata(self, targets: NDArray) -> NDArray | None:
        return targets if self._indicator_dtype is None else None

    def _initialize_outputs(self) -> list[Layer | Activation]:
        is_multilabel = self._indicator_dtype is not None
        activation = SIGMOID if is_multilabel else SOFTMAX
        output = self._network.build_output()
        try:
            probabilities, _ = resolve_scores(output, None, activation)
        except ValueError:
            raise ValueError(
                f"For this y, the model from build_model must return logits or the output of a {activation.name}. "
                "End it with Dense(width, output_count), without an activation."
            ) from None
        if probabilities is None:
            self._network.output_activations = [sigmoid if is_multilabel else softmax]
        return [*self._network.output_activations]


def _compute_class_factors(
    class_weight: ClassWeight, classes: NDArray, class_indices: NDArray, weights: NDArray
) -> NDArray:
    """Return the `class_weight` factor of each row. `class_indices` need not include every element of `classes`."""
    if class_weight is None:
        return np.ones(len(class_indices))
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(class_indices, weights, len(classes))
        factors = np.divide(totals[totals > 0].mean(), totals, out=np.zeros_like(totals), where=totals > 0)
    else:
        factors = compute_class_weight(class_weight, classes=classes, y=classes)
    return factors[class_indices]


def _is_multilabel(y: NDArray) -> bool:
    """Return whether `y` is an indicator matrix. Raise for any other target with several columns."""
    if y.ndim == 1 or y.shape[1] == 1:
        return False
    if y.dtype.kind not in "biuf" or not np.isin(y, (0, 1)).all():
        raise ValueError(
            f"y of shape {y.shape} must contain only 0 and 1, but its type is {type_of_target(y)!r}. For several "
            "multiclass targets, use sklearn.multioutput.MultiOutputClassifier."
        )
    return True
