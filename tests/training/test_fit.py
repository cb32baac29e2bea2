from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from support import build_mlp, compile_training_step, compute_log_softmax, draw_normal, flatten_weights, make_blobs

import nnlib
from nnlib import costs, metrics
from nnlib.layers import Dense, Dropout, Layer, Logistic, Sequential
from nnlib.optimizers import adadelta, sgd
from nnlib.training import Callback, EarlyStopping

X, Y = make_blobs(50)


def test_fit_equals_the_explicit_graph():
    model = build_mlp(dropout=0.3)
    history = nnlib.fit(model, X, Y, optimizer=adadelta, epochs=2, batch_size=8)
    nnlib.seed(0)
    train = compile_training_step(reference_model := build_mlp(dropout=0.3), adadelta)
    losses = [np.average(train.epoch(X, Y, batch_size=8, shuffle=True), weights=[8] * 6 + [2]) for _ in range(2)]
    np.testing.assert_allclose(flatten_weights(model), flatten_weights(reference_model), atol=1e-6)
    assert history["loss"] == pytest.approx(losses)


def test_a_regression_finds_the_least_squares_solution():
    targets, model = X @ draw_normal(4, 2) + draw_normal(50, 2, seed=1), Dense(4, 2, b=None)
    settings = {"optimizer": partial(sgd, learning_rate=0.1), "epochs": 150, "batch_size": 50}
    history = nnlib.fit(model, X, targets, loss=costs.squared_error, **settings)
    assert list(history) == ["loss"]
    np.testing.assert_allclose(model.W.get_value(), np.linalg.lstsq(X, targets)[0], atol=1e-3)


def test_a_penalty_is_minimised_but_not_reported():
    model = Dense(1, 1, W=[[1.0]], b=None)
    settings = {"loss": costs.squared_error, "optimizer": partial(sgd, learning_rate=0.1)}
    history = nnlib.fit(model, [[1]], [[1]], penalty=lambda output: costs.l2_penalty(model.params), **settings)
    assert (history["loss"], model.W.get_value()) == ([0], pytest.approx(0.8))


def test_clip_norm_bounds_the_step():
    initial_weights = flatten_weights(model := build_mlp())
    nnlib.fit(model, 100 * X, Y, optimizer=partial(sgd, learning_rate=1), batch_size=50, clip_norm=0.01)
    assert np.linalg.norm(flatten_weights(model) - initial_weights) == pytest.approx(0.01, rel=1e-3)


def test_fit_accepts_a_custom_rule_and_a_custom_cost_method():
    class Line(Layer):
        def __init__(self):
            self.slope = nnlib.shared(np.float64(0))

        def apply(self, x, mask=None):
            return self.slope * x

        def cost(self, x, y):
            return ((self(x) - y) ** 2).mean()

    def make_newton_updates(params, grads):
        return [(p, p - g / 2) for p, g in zip(params, grads, strict=True)]

    nnlib.fit(model := Line(), [1.0, -1.0], [1 + 1e-12, -1 - 1e-12], optimizer=make_newton_updates)
    assert model.slope.get_value() == 1 + 1e-12


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_evaluation_weights_batches_by_unmasked_position_count(batch_size):
    rng, model = np.random.default_rng(0), Logistic(4, 3, W=draw_normal(4, 3))
    sequences, labels, mask = draw_normal(20, 5, 4), rng.integers(0, 3, (20, 5)), rng.random((20, 5)) < 0.5
    mask[3] = False
    log_p = compute_log_softmax(sequences @ draw_normal(4, 3))[mask]
    loss, ranks = -log_p[np.arange(len(log_p)), labels[mask]].mean(), np.argsort(-log_p) == labels[mask][:, None]
    requested_metrics = [metrics.perplexity, partial(metrics.top_k_accuracy, k=2)]
    assert nnlib.evaluate(
        model, sequences, labels, mask=mask, metrics=requested_metrics, batch_size=batch_size
    ) == pytest.approx(
        {
            "loss": loss,
            "accuracy": ranks[:, 0].mean(),
            "perplexity": np.exp(loss),
            "top_k_accuracy": 2 * ranks[:, :2].mean(),
        },
        rel=1e-5,
    )


def test_validation_metrics_match_evaluate_after_each_epoch():
    model, validation = build_mlp(dropout=0.5), make_blobs(21, seed=1)
    history = nnlib.fit(model, X, Y, epochs=2, validation=validation)
    last = {name: history[f"val_{name}"][-1] for name in ("loss", "accuracy")}
    assert last == pytest.approx(nnlib.evaluate(model, *validation))


def test_evaluate_and_predict_do_not_modify_the_model():
    class Noisy(Layer):
        def __init__(self):
            self.rng = pytensor.shared(np.random.default_rng(0))

        def apply(self, x, mask=None):
            return x + T.random.normal(size=x.shape, rng=self.rng, return_next_rng=True)[1]

    def train_model(runs_inference):
        nnlib.seed(0)
        model = Sequential(Noisy(), build_mlp(dropout=0.5))
        callbacks = [lambda run: (nnlib.evaluate(model, X, Y), nnlib.predict(model, X))] if runs_inference else []
        nnlib.fit(
            model, X, Y, epochs=3, batch_size=25, callbacks=callbacks, validation=(X, Y) if runs_inference else None
        )
        return flatten_weights(model)

    np.testing.assert_array_equal(train_model(True), train_model(False))


@pytest.mark.parametrize("batch_size", [7, 256])
def test_predictions_preserve_the_row_order(batch_size):
    model = Sequential(Dropout(0.5), Dense(4, 3, W=draw_normal(4, 3)))
    np.testing.assert_allclose(nnlib.predict(model, X, batch_size=batch_size), X @ draw_normal(4, 3), atol=1e-5)


def test_predictions_use_the_current_model():
    model = Sequential(Dense(1, 1, W=[[2.0]]))
    results = [nnlib.predict(model, [[-1.0]]).item()]
    for change in (
        lambda: model[0].W.set_value([[3.0]]),
        lambda: model.layers.append(Dense(1, 1, W=[[2.0]])),
        lambda: setattr(model[0], "activation", nnlib.layers.relu),
    ):
        change()
        results.append(nnlib.predict(model, [[-1.0]]).item())
    assert results == [-2, -3, -6, 0]


def test_a_step_callback_can_change_the_rate_and_stop_training():
    class Recorder(Callback):
        every = 3

        def on_start(self, run):
            self.seen = []

        def on_steps(self, run):
            self.seen.append((run.epoch, run.step, flatten_weights(run.model).sum()))
            if run.step == 6:
                run.learning_rate.set_value(0)
            if run.step == 12:
                run.stop()

    history = nnlib.fit(build_mlp(), X, Y, epochs=9, batch_size=10, callbacks=[recorder := Recorder()])
    epochs, steps, sums = zip(*recorder.seen, strict=True)
    assert (epochs, steps, len(history["loss"])) == ((0, 1, 1, 2), (3, 6, 9, 12), 3)
    assert sums[0] != sums[1] == sums[2] == sums[3]


def test_early_stopping_restores_the_best_weights():
    model, validation, early_stopping = build_mlp(), (X, (Y + (np.arange(50) % 3 == 0)) % 3), EarlyStopping(patience=2)
    optimizer = partial(sgd, learning_rate=0.1)
    losses = nnlib.fit(model, X, Y, optimizer=optimizer, epochs=99, validation=validation, callbacks=[early_stopping])[
        "val_loss"
    ]
    assert 1 < early_stopping.best_epoch == np.argmin(losses) + 1 == len(losses) - 2
    assert nnlib.evaluate(model, *validation)["loss"] == pytest.approx(min(losses))


def test_the_progress_bar_is_disabled_without_a_tty(capsys):
    nnlib.fit(build_mlp(), X, Y)
    assert "epoch" not in "".join(capsys.readouterr())


def test_progress_true_enables_the_bar_without_a_tty(capsys):
    nnlib.fit(build_mlp(), X, Y, progress=True)
    assert "epoch 1/1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "error_type", "message"),
    [
        ({"epochs": 0}, ValueError, "epochs"),
        ({"batch_size": -1}, ValueError, "batch_size.*-1"),
        ({"clip_norm": -1}, ValueError, "clip_norm.*-1"),
        ({"epoch": 3}, TypeError, "epoch"),
        ({"optimizer": "adam"}, TypeError, "rule"),
        ({"loss": "mse"}, TypeError, "loss"),
        ({"loss": lambda output, y: output}, ValueError, "scalar"),
        ({"metrics": ["accuracy"]}, TypeError, "function"),
        ({"validation": X}, TypeError, "tuple"),
        ({"validation": (X[:, :3], Y)}, ValueError, r"\(50, 3\)"),
        ({"validation": (X, Y[:9])}, ValueError, r"\(9,\)"),
        ({"callbacks": [EarlyStopping()]}, ValueError, "validation data"),
        ({"callbacks": [EarlyStopping]}, TypeError, "Callback object"),
        ({"checkpoint_every": 5}, ValueError, "checkpoint"),
    ],
)
def test_invalid_arguments_raise_before_any_step(settings, error_type, message):
    initial_weights = flatten_weights(model := build_mlp())
    with pytest.raises(error_type, match=message):
        nnlib.fit(model, X, Y, **settings)
    np.testing.assert_array_equal(flatten_weights(model), initial_weights)


@pytest.mark.parametrize("squeeze", [lambda h: h[..., 0], lambda h: h.reshape((-1, 4))])
def test_a_per_position_output_without_a_feature_axis_is_masked(squeeze):
    model, mask = Sequential(Dense(4, 1, W=np.zeros((4, 1))), squeeze), np.tri(2, 4)
    assert (
        nnlib.evaluate(model, draw_normal(2, 4, 4), 100 * (1 - mask), mask=mask, loss=costs.squared_error)["loss"] == 0
    )


def test_pooled_features_are_not_masked_when_their_count_equals_the_length():
    model = Sequential(lambda x: x.sum(axis=1), Dense(4, 4, W=pytensor.shared(np.eye(4))), T.abs)
    result = nnlib.evaluate(model, np.ones((2, 4, 4), int), np.tri(2, 4), mask=np.tri(2, 4), loss=costs.squared_error)
    assert result["loss"] == ((4 - np.tri(2, 4)) ** 2).mean()


def test_nan_in_the_validation_data_is_reported():
    with pytest.raises(FloatingPointError, match="validation"):
        nnlib.fit(build_mlp(), X, Y, validation=(np.where(np.isin(X, X[-1]), np.nan, X), Y))


def test_an_unused_parameter_is_reported():
    (model := build_mlp()).spare = Dense(1, 1)
    with pytest.raises(ValueError, match=r"spare\.W"):
        nnlib.fit(model, X, Y)


TIMESTAMPS = 1.7e9 + np.arange(4.0)[:, None]


def build_timestamp_model():
    return Sequential(lambda x: x - 1.7e9, Dense(1, 1, W=[[2.0]]))


def test_predict_narrows_float64_only_when_combined_with_a_weight():
    assert nnlib.predict(build_timestamp_model(), TIMESTAMPS).ravel().tolist() == [0, 2, 4, 6]


def test_fit_narrows_float64_only_when_combined_with_a_weight():
    history = nnlib.fit(build_timestamp_model(), TIMESTAMPS, np.zeros((4, 1)), loss=costs.squared_error)

    assert history["loss"] == [np.mean(np.square([0, 2, 4, 6]))]
