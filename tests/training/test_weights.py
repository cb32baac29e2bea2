"""Tests that compare `sample_weight` and `class_weight` with NumPy formulas and with repeated rows."""

from functools import partial

import numpy as np
import pandas as pd
import pytensor.tensor as T
import pytest
from scipy.special import expit, softmax
from sklearn.utils.class_weight import compute_class_weight
from support import compute_log_softmax, draw_normal, flatten_weights

import nnlib
from nnlib.columns import ColumnSelector
from nnlib.costs import binary_cross_entropy, logit_variance_penalty, softmax_cross_entropy, squared_error
from nnlib.layers import Dense, Layer, Logistic
from nnlib.ops.cross_entropy import CrossEntropy, SoftmaxLoss
from nnlib.optimizers import sgd
from nnlib.training.data import make_array_batches
from nnlib.training.objective import Objective
from nnlib.training.steps import compile_objective

X = draw_normal(8, 2)
Y = np.array([0, 1, 2, 0, 0, 1, 0, 2])
W = draw_normal(2, 3, seed=1)
COUNTS = np.array([0, 0, 3, 1, 2, 1, 4, 1])
WEIGHTS = COUNTS.astype("float32")
TARGETS = draw_normal(8, 3, seed=2)
LOSSES = -compute_log_softmax(X @ W)[np.arange(8), Y]

SEQUENCES = draw_normal(4, 3, 2)
LABELS = np.array([[0, 1, 2], [2, 1, -1], [1, -1, -1], [-1, -1, -1]])
MASK = LABELS >= 0


def train_model(model, *arrays, **settings):
    """Train `model` on `arrays`, by default with full-batch gradient descent and `learning_rate=1`."""
    return nnlib.fit(model, *arrays, **{"optimizer": sgd, "learning_rate": 1, "shuffle": False, **settings})


def compute_logistic_step(x, labels, weights, matrix=W):
    """Return the flattened weights of `Logistic` after one gradient step on the weighted mean cross-entropy."""
    errors = (softmax(x @ matrix, axis=1) - np.eye(matrix.shape[1])[labels]) * (weights / weights.sum())[:, None]
    return np.append(matrix - x.T @ errors, -errors.sum(axis=0))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-6)


def test_a_step_follows_the_gradient_of_the_weighted_mean_at_any_scale():
    model = Logistic(2, 3, W=W)

    train_model(model, X, Y, sample_weight=1e-6 * WEIGHTS)

    assert_close(flatten_weights(model), compute_logistic_step(X, Y, WEIGHTS))


def test_a_minibatch_is_divided_by_the_mean_weight_of_the_data_set():
    model = Logistic(2, 3, W=W)
    start = flatten_weights(model)

    train_model(model, X, Y, sample_weight=WEIGHTS, batch_size=2, max_steps=2)  # the first batch's total weight is 0

    direction = compute_logistic_step(X[2:4], Y[2:4], WEIGHTS[2:4]) - start
    assert_close(flatten_weights(model) - start, direction * WEIGHTS[2:4].mean() / WEIGHTS.mean())


def test_the_history_has_the_exact_weighted_means():
    weights = (np.random.default_rng(0).exponential(0.01, 8) * (COUNTS > 0)).astype("float32")

    history = train_model(
        Logistic(2, 3, W=W), X, Y, sample_weight=pd.Series(weights), batch_size=2, learning_rate=0, shuffle=True
    )

    assert_close(history["loss"], np.average(LOSSES, weights=weights))
    assert_close(history["accuracy"], np.average((X @ W).argmax(axis=1) == Y, weights=weights))


def test_a_perfect_weighted_accuracy_is_exactly_one():
    model, labels = Logistic(2, 3, W=W), (X @ W).argmax(axis=1)
    all_weights = np.random.default_rng(0).random((10, 8), "float32")

    values = {
        nnlib.evaluate(model, X, labels, sample_weight=sample_weight)["accuracy"] for sample_weight in all_weights
    }

    assert values == {1}


def test_a_partial_epoch_without_weight_has_the_loss_zero():
    assert train_model(Logistic(2, 3), X, Y, sample_weight=WEIGHTS, batch_size=2, max_steps=1)["loss"] == [0]


def test_a_validation_tuple_has_its_own_weights():
    validation = X, Y, None, WEIGHTS[::-1]

    history = train_model(
        Logistic(2, 3, W=W), X, Y, sample_weight=WEIGHTS, batch_size=2, learning_rate=0, validation=validation
    )

    assert_close(history["val_loss"], np.average(LOSSES, weights=WEIGHTS[::-1]))


def test_the_batches_of_an_iterable_may_have_weights():
    batches = [(X[rows], Y[rows], None, WEIGHTS[rows]) for rows in np.arange(8).reshape(4, 2)]

    assert_close(nnlib.evaluate(Logistic(2, 3, W=W), batches)["loss"], np.average(LOSSES, weights=WEIGHTS))


def test_integer_weights_equal_repeated_rows_for_a_custom_loss_metric_and_penalty():
    def compute_loss(output, y):
        return T.sqrt(((output - y) ** 2).sum(axis=1).mean()) + 0.5 * squared_error(output, y)

    def compute_precision(output, y):
        return ((output > 0) & (y > 0)).sum() / (output > 0).sum()

    settings = {
        "loss": compute_loss,
        "metrics": [compute_precision],
        "penalty": logit_variance_penalty,
        "batch_size": 16,
    }
    weighted, repeated = Dense(2, 3, W=W), Dense(2, 3, W=W)

    history = train_model(weighted, X, TARGETS, sample_weight=COUNTS, **settings)
    expected = train_model(repeated, X.repeat(COUNTS, axis=0), TARGETS.repeat(COUNTS, axis=0), **settings)

    assert_close(flatten_weights(weighted), flatten_weights(repeated))
    assert_close(list(history.values()), list(expected.values()))


def test_accumulation_follows_the_gradient_of_the_weighted_loss_and_penalty():
    model = Dense(2, 3, W=W)
    settings = {"loss": squared_error, "penalty": lambda output: (output**2).mean(), "batch_size": 2, "accumulate": 4}

    train_model(model, X, TARGETS, sample_weight=WEIGHTS, **settings)

    errors = 2 / 3 * (2 * X @ W - TARGETS) * (WEIGHTS / WEIGHTS.sum())[:, None]
    assert_close(flatten_weights(model), np.append(W - X.T @ errors, -errors.sum(axis=0)))


def test_means_may_be_stacked_flattened_or_taken_by_column():
    metrics = {
        "flattened": lambda output, y: squared_error(output.ravel(), y.ravel()),
        "by_column": lambda output, y: ((output - y) ** 2).mean(axis=0).mean(),
        "counts": lambda output, y: T.sum([(output > 0).sum(), (y > 0).sum(axis=0).sum()]) / y.size,
    }

    def compute_loss(output, y):  # the number of stacked terms equals batch_size
        return T.sum([squared_error(output, y), abs(output).mean()])

    results = nnlib.evaluate(
        Dense(2, 3, W=W), X, TARGETS, loss=compute_loss, metrics=metrics, sample_weight=WEIGHTS, batch_size=2
    )

    errors = (X @ W - TARGETS) ** 2
    terms = errors + abs(X @ W), errors, errors, 1.0 * (X @ W > 0) + (TARGETS > 0)
    assert_close(list(results.values()), [np.average(term.mean(axis=1), weights=WEIGHTS) for term in terms])


def compute_weighted_max_error(output, y, sample_weight):
    return T.dot(sample_weight, abs(output - y).max(axis=1)) / sample_weight.sum()


def test_a_required_sample_weight_parameter_raises_without_weights():
    with pytest.raises(TypeError, match="sample_weight of the loss has no default"):
        nnlib.evaluate(Dense(2, 3), X, TARGETS, loss=compute_weighted_max_error)


def test_a_loss_with_a_sample_weight_parameter_applies_the_weights_itself():
    results = nnlib.evaluate(
        Dense(2, 3, W=W), X, TARGETS, loss=compute_weighted_max_error, sample_weight=WEIGHTS, batch_size=2
    )

    assert_close(results["loss"], np.average(abs(X @ W - TARGETS).max(axis=1), weights=WEIGHTS))


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, y: (output - y).max(),
        lambda output, y: T.concatenate([output - output.mean(axis=0), y], axis=1).mean(),
        lambda output, y: T.tile(output, (2, 1)).mean(),
        lambda output, y: T.concatenate([output, y]).ravel().mean(),
        lambda output, y: (output - y).T.mean(),
        lambda output, y: (output - y).var(),
        lambda output, y: (output @ y.T).mean(),
        lambda output, y: output[:, 0].cumsum().mean(),
        lambda output, y: (output[y[:, 0].argsort()] - y).mean(),
        lambda output, y: (output[::-1] - y).mean(),
    ],
)
def test_a_loss_that_is_no_mean_over_rows_raises(loss):
    with pytest.raises(ValueError, match="weighted form of the loss cannot be derived"):
        nnlib.evaluate(Dense(2, 3), X, TARGETS, loss=loss, sample_weight=WEIGHTS)


def compute_flattened_loss(output, y, mask):
    return softmax_cross_entropy(output.reshape((-1, 256)), y.ravel(), mask.ravel())


@pytest.mark.parametrize(
    ("class_count", "loss", "has_position_weights"),
    [(3, None, True), (256, None, False), (256, compute_flattened_loss, True)],
)
def test_weights_combine_with_a_mask(class_count, loss, has_position_weights):
    matrix = draw_normal(2, class_count)
    model = Logistic(2, class_count, W=matrix)
    labels = np.where(MASK & (SEQUENCES[..., 0] > 0), (SEQUENCES @ matrix).argmax(axis=-1), LABELS)
    weights = np.where(MASK, abs(draw_normal(4, 3)), np.nan) if has_position_weights else np.array([0.5, 2, 1, 900])

    history = train_model(model, SEQUENCES, labels, mask=MASK, sample_weight=weights, loss=loss)

    x, y, w = SEQUENCES[MASK], labels[MASK], np.broadcast_to(weights.reshape(4, -1), (4, 3))[MASK]
    assert_close(flatten_weights(model), compute_logistic_step(x, y, w, matrix))
    assert_close(history["loss"], np.average(-compute_log_softmax(x @ matrix)[np.arange(6), y], weights=w))
    assert_close(history["accuracy"], np.average((x @ matrix).argmax(axis=1) == y, weights=w))


def test_the_weighted_loss_and_accuracy_share_one_fused_pass():
    data = make_array_batches((SEQUENCES, LABELS, MASK, WEIGHTS[:4]), 4, ColumnSelector())

    graph = compile_objective(Objective(Logistic(2, 256), data, None, ())).program.graph

    loss_types = [type(node.op) for node in graph.apply_nodes if isinstance(node.op, CrossEntropy | SoftmaxLoss)]
    assert loss_types == [SoftmaxLoss]


@pytest.mark.parametrize(
    ("class_weight", "expected"),
    [
        ({1: 3, 2: 0}, [1, 3, 0]),
        ([0.5, 3, 2], [0.5, 3, 2]),
        (pd.Series([5, 2], index=[2, 0]), [2, 1, 5]),
        ("balanced", compute_class_weight("balanced", classes=np.arange(3), y=Y, sample_weight=WEIGHTS)),
    ],
)
def test_class_weights_multiply_the_sample_weights_in_the_loss_only(class_weight, expected):
    model = Logistic(2, 3, W=W)
    weights = WEIGHTS * np.array(expected)[Y]

    history = train_model(model, X, Y, sample_weight=WEIGHTS, class_weight=class_weight)

    assert_close(flatten_weights(model), compute_logistic_step(X, Y, weights))
    assert_close(history["loss"], np.average(LOSSES, weights=weights))
    assert_close(history["accuracy"], np.average((X @ W).argmax(axis=1) == Y, weights=WEIGHTS))


def test_validation_uses_the_balanced_weights_of_the_training_data():
    labels = np.eye(3, dtype="float32")[Y]

    history = train_model(Logistic(2, 3, W=W), X, labels, class_weight="balanced", learning_rate=0, validation=0.25)

    weights = compute_class_weight("balanced", classes=np.arange(3), y=Y[:6])[Y[6:]]
    assert_close(history["val_loss"], np.average(LOSSES[6:], weights=weights))


class TwoHeads(Layer):
    def __init__(self):
        self.kind = Logistic(2, 3, W=W)
        self.flag = Dense(2, 1, "sigmoid", W=W[:, :1])

    def apply(self, x, mask=None):
        return {"kind": self.kind(x), "flag": self.flag(x)}


train_two_heads = partial(train_model, X=X, Y={"kind": Y, "flag": Y[:, None] == 1}, loss={"flag": binary_cross_entropy})


def test_each_output_has_its_own_weights():
    model = TwoHeads()

    train_two_heads(model, sample_weight={"kind": WEIGHTS}, class_weight={"flag": "balanced"})

    errors = (expit(X @ W[:, 0]) - (Y == 1)) * np.where(Y == 1, 1 / 4, 1 / 12)
    assert_close(flatten_weights(model.kind), compute_logistic_step(X, Y, WEIGHTS))
    assert_close(flatten_weights(model.flag), np.append(W[:, 0] - X.T @ errors, -errors.sum()))


def test_several_outputs_need_class_weights_by_output():
    with pytest.raises(TypeError, match="class_weight must be a dict by output"):
        train_two_heads(TwoHeads(), class_weight={0: 2})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sample_weight": WEIGHTS - 1}, "has 2 negative values"),
        ({"sample_weight": WEIGHTS * np.nan}, "the sum nan"),
        ({"sample_weight": WEIGHTS * 0}, "all unmasked positions are zero"),
        ({"validation": (X, Y, None, WEIGHTS * 0)}, "all unmasked positions are zero"),
        ({"sample_weight": WEIGHTS[1:]}, r"sample_weight has shape \(7,\)"),
        ({"sample_weight": np.ones((8, 3))}, "do not match the leading axes"),
        ({"class_weight": {3: 1}}, "the key 3, but the class ids run from 0 to 2"),
        ({"class_weight": [1, 2]}, "each of 3 classes"),
        ({"class_weight": [1, -2, 1]}, "but one is -2"),
        ({"class_weight": "auto"}, "but is 'auto'"),
    ],
)
def test_invalid_weights_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        train_model(Logistic(2, 3), X, Y, **settings)


@pytest.mark.parametrize(("weights", "message"), [(WEIGHTS - 1, "0 or more, but one is -1"), (WEIGHTS * 0, "are zero")])
def test_evaluate_raises_for_invalid_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        nnlib.evaluate(Logistic(2, 3), X, Y, sample_weight=weights)


def test_class_weight_raises_for_a_regression():
    with pytest.raises(ValueError, match="needs a softmax or binary classifier"):
        train_model(Dense(2, 3), X, TARGETS, loss=squared_error, class_weight="balanced")


def test_class_weight_raises_for_a_column_of_class_ids():
    with pytest.raises(ValueError, match=r"Pass class ids of shape \(8,\)"):
        train_model(Logistic(2, 3), X, Y[:, None], class_weight="balanced")


def test_balanced_class_weights_raise_for_an_iterable():
    with pytest.raises(TypeError, match="X is an iterable"):
        train_model(Logistic(2, 3), [(X, Y)], class_weight="balanced")


def test_a_weighted_run_resumes_exactly(tmp_path):
    run = partial(train_model, X=X, Y=Y, sample_weight=WEIGHTS, class_weight="balanced", batch_size=2)
    resumed, uninterrupted = Logistic(2, 3), Logistic(2, 3, W=W)
    run(Logistic(2, 3, W=W), max_steps=3, checkpoint=tmp_path / "run")

    assert run(resumed, checkpoint=tmp_path / "run") == run(uninterrupted)
    np.testing.assert_array_equal(flatten_weights(resumed), flatten_weights(uninterrupted))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sample_weight": WEIGHTS[::-1]}, "sample_weight had shape"),
        ({"class_weight": {2: 3}}, "class_weight was 1, 1, 2, but now it is 1, 1, 3"),
    ],
)
def test_a_checkpoint_rejects_other_weights(tmp_path, change, message):
    run = partial(
        train_model, Logistic(2, 3), X, Y, sample_weight=WEIGHTS, class_weight={2: 2}, checkpoint=tmp_path / "run"
    )
    run()

    with pytest.raises(ValueError, match=message):
        run(**change)
