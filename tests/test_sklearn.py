"""The scikit-learn estimators. Most tests share one architecture and SGD, to minimize compilation time."""

import pickle
import tracemalloc
from functools import partial

import jax
import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator
from support import flatten_weights, make_blobs, run_code

import nnlib
from nnlib.layers import BatchNorm, Dense, Dropout, Logistic, Sequential
from nnlib.optimizers import adam, sgd
from nnlib.sklearn import Classifier, Regressor, encoding
from nnlib.sklearn.scaling import Scaler

X, Y = make_blobs(90)
NAMES = np.array(["c", "a", "b"])
SETTINGS = {"hidden_layer_sizes": (), "optimizer": sgd, "learning_rate": 0.3, "max_iter": 30, "random_state": 0}
make_classifier = partial(Classifier, **SETTINGS)
make_regressor = partial(Regressor, **SETTINGS)


def build_dropout_model(feature_count, output_count):
    return Sequential(Dropout(0.3), Logistic(feature_count, output_count))


def make_stateful_classifier(seed=0):
    """Return a classifier with optimizer state, dropout and several minibatches in an epoch."""
    return Classifier(build_model=build_dropout_model, batch_size=32, max_iter=3, random_state=seed)


@pytest.fixture(scope="module")
def fitted_classifier():
    return make_classifier().fit(1000 + X * [1, 10, 100, 1000], NAMES[Y])


@pytest.fixture
def compilations():
    """Record XLA compilations."""
    events = []

    def record_event(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.parametrize("estimator", [make_classifier(max_iter=15), make_regressor(max_iter=15)], ids=type)
def test_estimator_passes_all_checks_of_scikit_learn(estimator, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")

    results = check_estimator(estimator, on_fail=None, on_skip=None)

    assert len(results) > 50
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}


def test_module_is_imported_on_first_use_and_names_its_extra():
    output = run_code("""
        import sys
        sys.modules["sklearn"] = None
        from nnlib import *
        import nnlib
        try:
            nnlib.sklearn.Classifier
        except ImportError as error:
            print(error)
        """)

    assert "'sklearn' extra" in output


def test_defaults_learn_unscaled_features():
    X_train, X_test, y_train, y_test = train_test_split(*load_wine(return_X_y=True), random_state=0)

    assert Classifier(random_state=0).fit(X_train, y_train).score(X_test, y_test) > 0.95


def test_weighted_linear_classifier_matches_logistic_regression():
    features, labels = make_blobs(200)
    weights = np.random.default_rng(0).uniform(0.1, 2, 200)
    row_weights = weights * np.where(labels == 1, 3, 1)
    reference = LogisticRegression(alpha=20, tol=1e-8).fit(features, labels, row_weights / row_weights.mean())
    estimator = make_classifier(alpha=20, class_weight={"a": 3}, standardize=False, max_iter=400, learning_rate=0.8)

    estimator.set_params(tol=0).fit(features, NAMES[labels], weights)

    np.testing.assert_allclose(estimator.predict_proba(X), reference.predict_proba(X)[:, [1, 2, 0]], atol=0.01)


def test_balanced_class_weight_equals_inverse_frequencies():
    weights = 1 / np.bincount(Y)[Y]

    balanced = make_classifier(class_weight="balanced").fit(X, Y)

    np.testing.assert_allclose(balanced.predict_proba(X), make_classifier().fit(X, Y, weights).predict_proba(X), 1e-4)


def test_balanced_multilabel_weights_equal_repeated_rows():
    labels = X[:, :3] > 1
    counts = np.where(labels[:, 0], 2, 1)
    estimator = make_classifier(class_weight="balanced", max_iter=3)
    expected = clone(estimator).fit(X.repeat(counts, 0), labels.repeat(counts, 0)).predict_proba(X)

    np.testing.assert_allclose(estimator.fit(X, labels, counts).predict_proba(X), expected, atol=1e-5)


def test_multilabel_class_weight_accepts_a_batch_without_the_weighted_class():
    labels = np.c_[Y == 0, Y == 1, Y == 3]
    expected = make_classifier().partial_fit(X, labels, sample_weight=np.array([5, 2, 1])[Y])

    estimator = make_classifier(class_weight=[{1: 5}, {1: 2}, {1: 9}]).partial_fit(X, labels)

    np.testing.assert_allclose(flatten_weights(estimator.model_), flatten_weights(expected.model_), atol=1e-6)


@pytest.mark.parametrize("batch_size", [4, 200])  # 4 uses `Function.epoch`, and 200 a single call
def test_padding_does_not_change_the_loss(batch_size):
    weights = np.arange(90.0)

    estimator = make_classifier(learning_rate=1e-12, max_iter=1, batch_size=batch_size).fit(X, Y, weights)

    assert estimator.loss_ == pytest.approx(log_loss(Y, estimator.predict_proba(X), sample_weight=weights), 1e-5)


def test_saved_classifier_model_returns_the_probabilities(fitted_classifier, tmp_path):
    features = 1000 + X * [1, 10, 100, 1000]

    nnlib.save(fitted_classifier.model_, tmp_path / "model.safetensors")

    probabilities = nnlib.predict(nnlib.load(tmp_path / "model.safetensors"), features)
    np.testing.assert_allclose(probabilities, fitted_classifier.predict_proba(features), atol=1e-4)


def test_regressor_and_its_model_predict_unscaled_targets():
    targets = X[:, :3] * [1e-3, 1e4, 0] + [0, 1e6, 7]

    estimator = make_regressor(alpha=0, max_iter=100, tol=0).fit(X * 100, targets)

    for predictions in (estimator.predict(X * 100), nnlib.predict(estimator.model_, X * 100)):
        assert (abs(predictions - targets).max(axis=0) <= [1e-5, 100, 0]).all()


def test_multilabel_targets_are_learned():
    labels = X[:, :3] > 1

    estimator = make_classifier(alpha=0, learning_rate=3.0).fit(X, sparse.csr_array(labels))

    assert (estimator.predict(X) == labels).mean() > 0.95


def test_column_names_are_checked():
    check_dataframe_column_names_consistency("Regressor", make_regressor(max_iter=1))


def test_compilations_are_shared_by_clones_folds_and_row_counts(compilations):
    features, labels = make_blobs(403, features=7)  # the training folds have 268 and 269 rows
    grid = {"classifier__learning_rate": [1e-6, 0.3], "classifier__alpha": [0, 1]}
    search = GridSearchCV(make_pipeline(StandardScaler(), make_classifier(max_iter=5)), grid, cv=3)

    search.fit(pd.DataFrame(features), NAMES[labels])
    for row_count in (1, 2, 256, 403):
        search.predict(features[:row_count])

    assert search.best_params_["classifier__learning_rate"] == 0.3
    assert len(compilations) == 2  # the training step and the prediction function


def test_fits_in_threads_equal_sequential_fits():
    def fit_weights(seed):
        return flatten_weights(make_stateful_classifier(seed).fit(X, Y).model_)

    expected = [fit_weights(0), fit_weights(1)]
    nnlib.seed(1)

    results = joblib.Parallel(4, backend="threading")(map(joblib.delayed(fit_weights), [0, 1, 0, 1]))

    assert not np.array_equal(*expected)
    np.testing.assert_array_equal(results, expected * 2)


@pytest.mark.parametrize("seed", [0, None])
def test_fit_leaves_global_generators_unchanged(seed):
    expected = nnlib.random.get_state(), np.random.get_state()

    make_stateful_classifier(seed).set_params(early_stopping=True).fit(X, Y).predict(X)

    np.testing.assert_equal((nnlib.random.get_state(), np.random.get_state()), expected)


def test_learning_rate_decays_towards_max_iter():
    estimator = make_regressor(standardize=False, learning_rate=0.1, max_iter=4, alpha=0)

    estimator.fit(np.zeros((2, 4)), [1, 1])

    # Only the bias has a gradient, and each step multiplies its error by 1 - 2 · rate.
    expected = 1 - np.prod(1 - 2 * 0.1 * np.array([1, 1, 0.75, 0.25]))
    assert estimator.predict(np.zeros((1, 4))) == pytest.approx(expected)


def test_dropout_is_resampled_in_each_step():
    estimator = make_stateful_classifier().set_params(learning_rate=1e-12)

    losses = [estimator.partial_fit(X[:1], Y[:1], [0, 1, 2]).loss_ for _ in range(20)]

    assert len(set(np.round(losses, 6))) > 2


def test_partial_fit_with_pickling_equals_one_fit():
    estimator = make_stateful_classifier().set_params(optimizer=partial(adam, learning_rate=0.01), alpha=0)
    expected = clone(estimator).fit(X, Y)

    for _ in range(3):
        estimator = pickle.loads(pickle.dumps(estimator.partial_fit(X, Y, classes=[0, 1, 2])))

    np.testing.assert_allclose(flatten_weights(estimator.model_), flatten_weights(expected.model_), atol=1e-7)


def test_partial_fit_applies_sample_weight_across_single_row_calls():
    estimator = make_regressor(learning_rate=0.02)

    for _ in range(200):
        estimator.partial_fit(X[:1], [0], [1]).partial_fit(X[:1], [10], [9])

    assert estimator.predict(X[:1]) == pytest.approx(9, abs=0.2)


def test_partial_fit_after_fit_preserves_the_standardization():
    estimator = make_regressor(max_iter=3).fit(X, X[:, 0])
    expected = estimator.predict(X)

    estimator.set_params(learning_rate=1e-12).partial_fit(X + 50, X[:, 0] * 50)

    np.testing.assert_allclose(estimator.predict(X), expected, atol=1e-5)


def test_partial_fit_learns_a_column_that_was_constant_in_fit():
    estimator = make_regressor(max_iter=1, alpha=0, learning_rate=0.1).fit(X * [0, 1, 1, 1], X[:, 0])

    for _ in range(60):
        estimator.partial_fit(X, X[:, 0])

    assert estimator.score(X, X[:, 0]) > 0.99


def test_partial_fit_after_fit_on_duplicate_rows_reports_the_mean_loss():
    features = X[:10].repeat(9, 0)
    labels = np.arange(90) // 30
    estimator = make_classifier(max_iter=1, learning_rate=1e-12).fit(features, labels)

    estimator.partial_fit(features, labels)

    assert estimator.loss_ == pytest.approx(log_loss(labels, estimator.predict_proba(features)), 1e-5)


@pytest.mark.parametrize(("name", "value"), [("hidden_layer_sizes", (5, 5)), ("standardize", False)])
def test_partial_fit_rejects_changed_model_parameters(fitted_classifier, name, value):
    estimator = pickle.loads(pickle.dumps(fitted_classifier)).set_params(**{name: value})

    with pytest.raises(ValueError, match=f"{name} is now"):
        estimator.partial_fit(X, NAMES[Y])


def test_fit_trains_a_copy_of_a_pretrained_layer():
    pretrained = Sequential(Dense(4, 3))
    expected = flatten_weights(pretrained)

    estimator = Classifier(build_model=lambda *_: pretrained, optimizer=sgd, learning_rate=0.3, max_iter=1).fit(X, Y)

    np.testing.assert_array_equal(flatten_weights(pretrained), expected)
    assert not np.array_equal(flatten_weights(estimator.model_), expected)


def test_early_stopping_splits_duplicate_rows():
    features = np.eye(4)[Y]

    assert make_classifier(early_stopping=True, max_iter=10).fit(features, Y).score(features, Y) == 1


def test_early_stopping_restores_improvements_below_tol():
    estimator = make_classifier(early_stopping=True, max_iter=3, learning_rate=0.05)
    expected = clone(estimator).fit(X, Y)

    estimator.set_params(tol=100).fit(X, Y)

    np.testing.assert_array_equal(flatten_weights(estimator.model_), flatten_weights(expected.model_))


def test_early_stopping_restores_the_best_weights():
    features, _ = make_blobs(30)
    labels = np.arange(30) % 3  # independent of `features`, so the model overfits within a few epochs
    estimator = make_classifier(early_stopping=True, validation_fraction=0.3, n_iter_no_change=3, max_iter=100, tol=0)

    estimator.fit(features, labels)

    best_epoch = np.argmin(estimator.validation_loss_curve_) + 1
    expected = clone(estimator).set_params(max_iter=best_epoch).fit(features, labels)
    assert estimator.n_iter_ == best_epoch + 3
    np.testing.assert_array_equal(flatten_weights(estimator.model_), flatten_weights(expected.model_))


@pytest.mark.parametrize("seed", range(3))
def test_validation_split_is_stratified(seed):
    labels = np.repeat([0, 1, 2], [60, 20, 10])
    features = np.c_[np.eye(3)[labels], X[:, 0]]
    estimator = make_classifier(early_stopping=True, validation_fraction=0.5, max_iter=1, random_state=seed)

    estimator.fit(features, labels)

    # A class with 2/3 of the training rows has the offset 2/3 · (2 · 2/3 - 1).
    assert estimator.model_[0].running_mean.get_value()[0] == pytest.approx(2 / 9)


def test_sparse_product_equals_dense_product(monkeypatch):
    monkeypatch.setattr(encoding, "_MIN_SPARSE_COLUMNS", 1)
    monkeypatch.setattr(encoding, "_MAX_SPARSE_DENSITY", 1)
    features = np.where(X > 1, X, 0) + np.array([0, 0, 0, 2000])
    estimator = make_classifier(hidden_layer_sizes=5, max_iter=5)
    expected = clone(estimator).fit(features, Y).predict_proba(features)

    estimator.fit(sparse.coo_matrix(features), Y)

    np.testing.assert_allclose(estimator.predict_proba(sparse.csc_array(features)), expected, atol=1e-5)


def test_wide_sparse_input_stays_sparse():
    labels = np.arange(2000) % 2
    columns = np.random.default_rng(0).integers(2, 100_000, 2000)
    features = sparse.csr_array((np.ones(4000), (np.tile(np.arange(2000), 2), np.r_[labels, columns])), (2000, 100_000))
    estimator = make_classifier(max_iter=2).fit(features[:10], labels[:10])
    estimator.predict(features[:1])  # compile first, because `tracemalloc` slows compilation

    tracemalloc.start()
    accuracy = estimator.fit(features, labels).score(features, labels)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert accuracy == 1
    assert peak_bytes < 40e6  # one dense minibatch allocates 80 MB


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("seed", range(3))
def test_running_standardization_matches_its_formula(convert, seed):
    rng = np.random.default_rng(seed)
    weights = rng.uniform(0.1, 2, 50)
    timestamps = rng.normal(1e9, 1, (50, 1))
    counts = rng.integers(1, 9, 50) * (rng.random(50) < 0.2)
    features = np.c_[timestamps, counts, np.full(50, 0.1), np.zeros(50)]
    scaler = Scaler("X", 4, preserves_ratios=False)

    for rows in np.split(np.arange(50), [1, 20]):
        scaler.update_statistics(convert(features[rows]), weights[rows])

    centered = timestamps - 1e9
    expected = np.c_[
        StandardScaler().fit(centered, sample_weight=weights).transform(centered),
        counts / np.sqrt(np.average(counts**2, weights=weights * (counts > 0))),
        np.zeros((50, 2)),
    ]
    np.testing.assert_allclose(
        sparse.csr_array(scaler.scale_rows(convert(features), np.arange(50))).toarray(), expected, atol=1e-5
    )


@pytest.mark.parametrize(("factor", "expected_ratio"), [(3, 3), (30, 1)])
def test_standardization_preserves_the_ratio_of_similar_scales(factor, expected_ratio):
    features = X[:, :1] * [1, factor]
    scaler = Scaler("X", 2)

    scaler.update_statistics(features, np.ones(90))

    deviations = scaler.scale_rows(features, np.arange(90)).std(axis=0)
    assert deviations[1] / deviations[0] == pytest.approx(expected_ratio)


def test_standardization_preserves_word_frequencies_and_scales_other_columns():
    words = sparse.random_array((90, 200), density=0.05, rng=0) + sparse.eye_array(90, 200)
    words.data += 0.1
    features = sparse.hstack([words, 2000 + X[:, :1]], "csr")
    scaler = Scaler("X", 201)

    scaler.update_statistics(features, np.ones(90))

    expected = np.c_[words.toarray(), StandardScaler().fit_transform(X[:, :1])]
    np.testing.assert_allclose(scaler.scale_rows(features, np.arange(90)).toarray(), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_iter": 0}, "max_iter must be at least 1"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"alpha": -1}, "alpha must be 0 or more"),
        ({"learning_rate": 0}, "learning_rate must be above 0"),
        ({"hidden_layer_sizes": (4, 0)}, "hidden_layer_sizes must be at least 1"),
        ({"hidden_layer_sizes": 5, "build_model": Dense}, "build_model replaces hidden_layer_sizes=5"),
        ({"build_model": lambda n, _: Dense(n, 2)}, r"must return one tensor of shape \(batch, 3\)"),
        ({"build_model": partial(Dense, activation="sigmoid")}, "must return logits or the output of a softmax"),
        ({"optimizer": partial(adam, learning_rate=1), "learning_rate": 0.1}, "learning_rate is 0.1, but optimizer"),
        ({"early_stopping": True, "validation_fraction": 0.01}, "cannot hold out validation_fraction=0.01"),
        ({"early_stopping": True, "validation_fraction": 1}, "validation_fraction must be .* below 1"),
        ({"class_weight": {0: -1}}, "class_weight must be finite and 0 or more"),
    ],
)
def test_invalid_value_raises(settings, message):
    with pytest.raises(ValueError, match=message):
        Classifier(**settings).fit(X, Y)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_layer_sizes": build_dropout_model}, "use build_model"),
        ({"build_model": BatchNorm(4)}, "build_model must be a function"),
        ({"build_model": lambda *_: None}, "build_model must return a Layer"),
        ({"optimizer": "adam"}, "optimizer must be a rule"),
        ({"standardize": "no"}, "standardize must be True or False"),
    ],
)
def test_invalid_type_raises(settings, message):
    with pytest.raises(TypeError, match=message):
        Classifier(**settings).fit(X, Y)


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        (np.full(90, "d"), None, "y has the label 'd'"),
        (NAMES[Y], ["a", "b"], r"classes is \['a', 'b'\]"),
        (np.eye(3)[Y], None, r"earlier calls had \(rows,\)"),
    ],
)
def test_partial_fit_rejects_inconsistent_classes(fitted_classifier, labels, classes, message):
    with pytest.raises(ValueError, match=message):
        fitted_classifier.partial_fit(X, labels, classes)


def test_missing_duration_in_targets_raises():
    with pytest.raises(ValueError, match="y contains NaT"):
        Regressor().fit(X[:2], pd.to_timedelta(["1 day", None]))


def test_first_partial_fit_requires_classes():
    with pytest.raises(ValueError, match="classes must be passed"):
        Classifier().partial_fit(X, Y)


def test_failed_fit_deletes_the_previous_model(fitted_classifier):
    estimator = pickle.loads(pickle.dumps(fitted_classifier))
    with pytest.raises(ValueError, match="max_iter"):
        estimator.set_params(max_iter=0).fit(X, Y)

    with pytest.raises(NotFittedError):
        estimator.predict(X)


def test_overflow_in_prediction_raises(fitted_classifier):
    with pytest.raises(FloatingPointError, match="row 1 of X is not finite"):
        fitted_classifier.predict([[0, 0, 0, 0], [1e300, 1e300, 0, 0]])
