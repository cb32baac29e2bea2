"""Tests that compare binary accuracy, precision, recall, F1 and ROC AUC with scikit-learn."""

from functools import partial

import numpy as np
import pytensor.tensor as T
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as oracle
from support import draw_normal, evaluate_graph

import nnlib
from nnlib.costs import binary_cross_entropy, squared_error
from nnlib.layers import Dense, Logistic, Sequential
from nnlib.metrics import accuracy, binary_accuracy, f1, precision, recall, roc_auc
from nnlib.optimizers import sgd
from nnlib.training import EarlyStopping, results

COUNT_METRICS = {precision: oracle.precision_score, recall: oracle.recall_score, f1: oracle.f1_score}
AVERAGES = ("macro", "weighted", "micro")
BINARY_METRICS = [binary_accuracy, precision, recall, f1, roc_auc]
IDENTITY = np.eye(3, dtype="float32")


def draw_case(seed, shape=(12,)):
    """Return random three-class logits, labels and sample weights. Logit rows are duplicated to produce ties."""
    rng = np.random.default_rng(seed)
    logits = draw_normal(7, 3, seed=seed)[rng.integers(7, size=shape)]
    labels = rng.permutation(np.arange(np.prod(shape)) % 3).reshape(shape)
    return logits, labels, rng.uniform(0.01, 2, shape).astype("float32")


def compute_binary_expected(probabilities, labels, weights=None):
    predictions = probabilities > 0.5
    expected = {
        metric.__name__: score(labels, predictions, sample_weight=weights, zero_division=0)
        for metric, score in COUNT_METRICS.items()
    }
    expected["binary_accuracy"] = oracle.accuracy_score(labels, predictions, sample_weight=weights)
    expected["roc_auc"] = oracle.roc_auc_score(labels, probabilities, sample_weight=weights)
    return expected


def assert_metrics(actual, expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_binary_metrics_are_exact_with_masks_weights_and_ties():
    model = Dense(3, 1, "sigmoid", W=IDENTITY[:, :1])
    for seed in range(3):
        logits, labels, weights = draw_case(seed, (6, 4))
        mask = np.arange(4) < np.array([[4], [1], [0], [0], [3], [4]])
        targets = np.where(mask, labels == 1, np.nan)[..., None]

        actual = nnlib.evaluate(
            model,
            logits,
            targets,
            mask=mask,
            sample_weight=weights,
            loss=binary_cross_entropy,
            metrics=BINARY_METRICS,
            batch_size=2,
        )

        assert_metrics(actual, compute_binary_expected(expit(logits[mask, 0]), labels[mask] == 1, weights[mask]))


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_averages_over_classes_match_scikit_learn(is_multilabel):
    model = Dense(3, 3, "sigmoid", W=IDENTITY) if is_multilabel else Logistic(3, 3, W=IDENTITY)
    loss = binary_cross_entropy if is_multilabel else None
    metrics = {
        f"{metric.__name__} {average}": partial(metric, average=average)
        for metric in (f1, roc_auc)
        for average in AVERAGES
    }
    for seed in range(2):
        logits, labels, weights = draw_case(seed)
        labels = labels[:, None] != np.arange(3) if is_multilabel else labels
        probabilities = expit(logits) if is_multilabel else softmax(logits, axis=1)
        predictions = logits > 0 if is_multilabel else logits.argmax(axis=1)

        actual = nnlib.evaluate(model, logits, labels, sample_weight=weights, loss=loss, metrics=metrics, batch_size=4)

        for average in AVERAGES:
            options = {"average": average, "sample_weight": weights}
            expected = {f"f1 {average}": oracle.f1_score(labels, predictions, zero_division=0, **options)}
            expected[f"roc_auc {average}"] = oracle.roc_auc_score(labels, probabilities, multi_class="ovr", **options)
            assert_metrics(actual, expected)


def test_the_metrics_are_graph_variables_for_one_batch():
    logits, labels, _ = draw_case(0)
    scores, targets = T.fmatrix(), T.lvector()
    outputs = [metric(scores, targets, from_logits=False) for metric in BINARY_METRICS]
    probabilities = softmax(logits[:, :2], axis=1)

    values = nnlib.function([scores, targets], outputs)(probabilities, labels % 2)

    actual = {metric.__name__: float(value) for metric, value in zip(BINARY_METRICS, values, strict=True)}
    assert_metrics(actual, compute_binary_expected(probabilities[:, 1], labels % 2))


def test_a_threshold_is_a_probability_for_logits_too():
    logits = T.constant(np.float32([0.5, 1.0, 2.0, 3.0]))
    two_class_logits = T.stack([T.zeros(4, "float32"), logits], axis=1)

    values = evaluate_graph(
        [recall(x, [1, 1, 1, 1], threshold=0.7) for x in (logits, T.sigmoid(logits), two_class_logits)]
    )

    assert values == [0.75] * 3


def test_binary_accuracy_reads_two_columns_as_multilabel_specifies():
    logits = np.float32([[2, 1], [1, 3]])

    values = evaluate_graph(
        [binary_accuracy(logits, np.eye(2), multilabel=is_multilabel) for is_multilabel in (False, True)]
    )

    assert values == [1, 0.5]


def test_roc_auc_ranks_probabilities_that_round_to_one():
    logits = T.fmatrix()
    outputs = [roc_auc(x, [0, 0, 1, 1]) for x in (T.sigmoid(logits[:, 1]), T.special.softmax(logits, axis=-1))]

    assert nnlib.function([logits], outputs)(np.float32([[0, 30], [0, 40], [0, 200], [0, 300]])) == [1, 1]


def test_a_macro_average_omits_a_class_that_never_occurs():
    model = Sequential(lambda x: x.reshape(x.shape))  # the number of classes is not static
    metrics = {"f1": partial(f1, average="macro"), "error": lambda output, y: 1 - f1(output, y, average="macro")}

    actual = nnlib.evaluate(model, IDENTITY[[0, 0, 2, 2]], [0, 2, 2, 2], loss=accuracy, metrics=metrics, batch_size=2)

    expected = oracle.f1_score([0, 2, 2, 2], [0, 0, 2, 2], average="macro")
    assert_metrics(actual, {"f1": expected, "error": 1 - expected})


def test_many_classes_use_the_predictions_of_the_fused_loss():
    logits, _, weights = draw_case(0)
    matrix = draw_normal(3, 256)
    predictions = (logits @ matrix).argmax(axis=1)
    labels = np.where(np.arange(12) % 3, predictions, predictions[::-1])
    metrics = [partial(f1, average="macro")]

    actual = nnlib.evaluate(Logistic(3, 256, W=matrix), logits, labels, metrics=metrics, sample_weight=weights)

    assert_metrics(actual, {"f1": oracle.f1_score(labels, predictions, average="macro", sample_weight=weights)})


def test_row_weights_apply_to_flattened_scores():
    logits, labels, weights = draw_case(0)
    targets = IDENTITY[labels]
    metrics = {"f1": lambda output, y: f1(output.ravel(), y.ravel())}

    actual = nnlib.evaluate(
        Dense(3, 3, W=IDENTITY), logits, targets, loss=squared_error, metrics=metrics, sample_weight=weights
    )

    expected = oracle.f1_score(targets.ravel(), logits.ravel() > 0, sample_weight=weights.repeat(3))
    assert_metrics(actual, {"f1": expected})


def train_classifier(X, Y, **settings):
    model = Logistic(3, 2, W=IDENTITY[:, :2])
    nnlib.seed(0)
    return nnlib.fit(model, X, Y, optimizer=sgd, metrics=[f1, roc_auc], batch_size=4, **settings)


def test_the_history_is_exact_over_each_epoch(monkeypatch):
    monkeypatch.setattr(results, "_MIN_MERGE_SIZE", 1)
    logits, labels, weights = draw_case(1, (24,))
    probabilities = softmax(logits[:, :2], axis=1)[:, 1]

    history = train_classifier(logits, labels % 2, sample_weight=weights, learning_rate=0, epochs=2, validation=1 / 3)

    for prefix, rows in {"": slice(16), "val_": slice(16, None)}.items():
        expected = compute_binary_expected(probabilities[rows], labels[rows] % 2, weights[rows])
        assert_metrics(expected, {name: history[prefix + name][-1] for name in ("f1", "roc_auc")})


def test_a_run_that_resumes_within_an_epoch_has_the_same_history(tmp_path):
    logits, labels, weights = draw_case(1, (16,))
    train = partial(train_classifier, logits, labels % 2, sample_weight=weights, learning_rate=0.5, epochs=2)
    train(max_steps=7, checkpoint=tmp_path / "run")

    assert train(checkpoint=tmp_path / "run") == train()


def test_early_stopping_maximizes_the_metrics():
    logits, _, weights = draw_case(1, (16,))
    early_stopping = EarlyStopping(monitor="roc_auc")

    history = train_classifier(
        logits,
        (logits[:, 0] > logits[:, 1]).astype(int),
        sample_weight=weights,
        learning_rate=1,
        epochs=3,
        callbacks=[early_stopping],
    )

    assert early_stopping.best == max(history["roc_auc"]) > min(history["roc_auc"])


def test_undefined_values_follow_scikit_learn():
    model = Logistic(3, 2, W=IDENTITY[:, :2])

    with pytest.warns(RuntimeWarning, match="roc_auc is undefined"):
        actual = nnlib.evaluate(model, IDENTITY[[0, 0]], [0, 0], metrics=BINARY_METRICS)

    np.testing.assert_array_equal(
        [actual[name] for name in ("precision", "recall", "f1", "roc_auc")], [0, 0, 0, np.nan]
    )


@pytest.mark.parametrize(
    ("build_metric", "message"),
    [
        (lambda: f1(IDENTITY, [0, 1, 2]), "average='binary' needs two classes, but the scores have 3"),
        (lambda: f1(IDENTITY, [0, 1, 2], average="mean"), "average must be one of"),
        (lambda: f1(IDENTITY, [0, 1, 2], average="macro", threshold=0.2), "threshold needs two classes"),
        (lambda: f1(IDENTITY, IDENTITY, average="macro"), "Pass multilabel=False or multilabel=True"),
        (lambda: binary_accuracy(IDENTITY[:2, :2], IDENTITY[:2, :2]), "Pass multilabel=False or multilabel=True"),
        (lambda: accuracy(T.sigmoid(T.fcol()), T.lvector()), "Use binary_accuracy"),
        (lambda: binary_accuracy([1.0], [1], threshold=1), "threshold"),
        (lambda: roc_auc(T.sigmoid(T.fvector()) / 2, T.lvector()), "could be probabilities or logits"),
        (lambda: evaluate_graph(recall([1.0, 2.0], [1, -1])), "between 0 and 1, but one is -1"),
    ],
)
def test_invalid_arguments_raise(build_metric, message):
    with pytest.raises(ValueError, match=message):
        build_metric()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": squared_error, "metrics": [lambda x, y: f1(x, y) + binary_accuracy(x, y)]}, "as separate metrics"),
        ({"loss": f1}, "not as the loss"),
    ],
)
def test_a_data_set_metric_cannot_be_mixed_with_means(settings, message):
    with pytest.raises(ValueError, match=message):
        nnlib.evaluate(Dense(3, 1), IDENTITY, IDENTITY[:, :1], **settings)
