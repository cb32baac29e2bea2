"""Tests of gradient accumulation and weight averaging in `fit`."""

from functools import partial

import numpy as np
import pytest
from support import build_mlp, flatten_weights, make_blobs

import nnlib
from nnlib.layers import BatchNorm, Dense, Embedding, Logistic, Sequential
from nnlib.optimizers import adam, muon
from nnlib.training import Callback

X, Y = make_blobs(50)


def train_model(build_model=build_mlp, data=(X, Y), rule=adam, **settings):
    nnlib.seed(0)
    model = build_model()
    history = nnlib.fit(model, *data, optimizer=partial(rule, learning_rate=0.05), epochs=2, **settings)
    return model, history


def test_accumulation_matches_larger_batches_including_a_partial_group():
    accumulated_result, large_batch_result = (
        train_model(batch_size=4, accumulate=5, clip_norm=0.5),
        train_model(batch_size=20, clip_norm=0.5),
    )
    np.testing.assert_allclose(
        flatten_weights(accumulated_result[0]), flatten_weights(large_batch_result[0]), atol=1e-5
    )
    assert accumulated_result[1]["loss"] == pytest.approx(large_batch_result[1]["loss"], rel=1e-5)


def test_accumulation_weights_batches_by_position_count_for_an_embedding():
    ids, mask = np.arange(36).reshape(12, 3) % 5, np.arange(3) < np.arange(12)[:, None] // 4 + 1
    train = partial(train_model, lambda: Sequential(Embedding(5, 2), Logistic(2, 3)), (ids, ids % 3), muon, mask=mask)
    accumulated_result, large_batch_result = train(batch_size=2, accumulate=3)[0], train(batch_size=6)[0]
    np.testing.assert_allclose(flatten_weights(accumulated_result), flatten_weights(large_batch_result), atol=1e-4)


def test_accumulation_weights_each_output_by_its_position_count():
    class TwoHeads(nnlib.layers.Layer):
        def __init__(self):
            self.tags, self.topic = Logistic(1, 3), Logistic(1, 3)

        def apply(self, x, mask=None):
            return self.tags(x, mask), self.topic(x[:, 0])

    data, mask = (X[:8, :, None], (Y[:32].reshape(8, 4), Y[:8])), np.arange(4) <= np.arange(8)[:, None] // 2
    accumulated_result, large_batch_result = (
        train_model(TwoHeads, data, mask=mask, batch_size=8 // n, accumulate=n)[0] for n in (4, 1)
    )
    np.testing.assert_allclose(flatten_weights(accumulated_result), flatten_weights(large_batch_result), atol=1e-5)


def test_running_statistics_are_averaged_with_the_weights():
    def build_model():
        return Sequential(Dense(4, 16), BatchNorm(16), "relu", Logistic(16, 3))

    X, Y = make_blobs(2560)
    baseline, averaged = (
        nnlib.evaluate(train_model(build_model, (X + 5, Y), average=a)[0], X + 5, Y) for a in (None, 0.999)
    )
    assert averaged["accuracy"] > baseline["accuracy"] - 0.02 > 0.75


@pytest.mark.parametrize("decay", [0.8, 1])
def test_final_weights_and_validation_use_the_average(decay):
    weight_history = []

    class Recorder(Callback):
        every = 1

        def on_steps(self, run):
            weight_history.append(flatten_weights(run.model))

    train_model(batch_size=10, callbacks=[Recorder()])
    model, history = train_model(batch_size=10, average=decay, validation=(X, Y))
    np.testing.assert_allclose(
        flatten_weights(model), np.average(weight_history, 0, decay ** np.arange(10)[::-1]), atol=1e-5
    )
    assert history["val_loss"][-1] == pytest.approx(nnlib.evaluate(model, X, Y)["loss"], rel=1e-5)


@pytest.mark.parametrize("stop", [7, 13, 16])
def test_resuming_restores_accumulated_gradients_and_averaged_weights(tmp_path, stop):
    train = partial(train_model, batch_size=4, accumulate=3, average=0.9)
    train(max_steps=stop, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(flatten_weights(train(checkpoint=tmp_path / "run")[0]), flatten_weights(train()[0]))
