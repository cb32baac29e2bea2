"""Tests of `fit` and `evaluate` without `Y`."""

from functools import partial

import numpy as np
import pytest
from support import draw_normal, flatten_weights

import nnlib
from nnlib.costs import squared_error
from nnlib.layers import Dense, Layer, Logistic

X = draw_normal(8, 2)
W = draw_normal(2, 2, seed=1)
ERRORS = ((X @ W - X) ** 2).mean(axis=1)


class Autoencoder(Layer):
    def __init__(self):
        self.layer = Dense(2, 2, W=W)

    def apply(self, x, mask=None):
        return self.layer(x, mask)

    def cost(self, x, mask=None):
        return squared_error(self(x, mask), x, mask)


def test_training_equals_that_with_the_inputs_as_targets():
    model, reference = Autoencoder(), Dense(2, 2, W=W)

    history = nnlib.fit(model, X, batch_size=4, shuffle=False)

    assert history == nnlib.fit(reference, X, X, loss=squared_error, batch_size=4, shuffle=False)
    np.testing.assert_allclose(flatten_weights(model), flatten_weights(reference), rtol=1e-6)


@pytest.mark.parametrize(
    "data", [X, X.tolist(), [(X[:4],), (X[4:],)], [[X[:4]], [X[4:]]], lambda: iter(np.split(X, 2)), [(X, None, None)]]
)
def test_evaluate_takes_arrays_and_iterables(data):
    assert nnlib.evaluate(Autoencoder(), data) == pytest.approx({"loss": ERRORS.mean()})


@pytest.mark.parametrize("validation", [0.5, X[4:], (X[4:],), [(X[4:],)]])
def test_validation_needs_no_targets(validation):
    history = nnlib.fit(Autoencoder(), X, batch_size=4, learning_rate=0, validation=validation)

    assert history["val_loss"] == pytest.approx([ERRORS[4:].mean()])


def test_the_cost_gets_the_mask_and_the_weights():
    mask, weights = np.arange(8) < 5, np.arange(8)

    results = nnlib.evaluate(Autoencoder(), X, mask=mask, sample_weight=weights)

    assert results["loss"] == pytest.approx(np.average(ERRORS[:5], weights=weights[:5]))


def test_a_loss_and_a_metric_may_take_only_the_output():
    settings = {"loss": lambda output: (output**2).mean(), "metrics": {"mean": lambda output: output.mean()}}

    results = nnlib.evaluate(Dense(2, 2, W=W), X, **settings)

    assert results == pytest.approx({"loss": ((X @ W) ** 2).mean(), "mean": (X @ W).mean()}, abs=1e-6)


class DenoisingAutoencoder(Autoencoder):
    def __init__(self, seed):
        super().__init__()
        self.noise = nnlib.RandomStreams(seed)

    def cost(self, x):
        return squared_error(self(x + self.noise.uniform(x.shape, dtype="float32")), x)


def test_a_checkpoint_restores_the_noise_of_training_and_validation(tmp_path):
    train = partial(nnlib.fit, X=X, shuffle=False, validation=X)
    train(DenoisingAutoencoder(seed=0), checkpoint=tmp_path / "run")

    history = train(DenoisingAutoencoder(seed=1), epochs=2, checkpoint=tmp_path / "run")

    assert history == train(DenoisingAutoencoder(seed=0), epochs=2)


@pytest.mark.parametrize(
    ("model", "data", "settings"),
    [
        (Logistic(2, 2), X, {}),
        (Logistic(2, 2), lambda: iter([X]), {}),
        (Dense(2, 2), X, {"loss": squared_error}),
        (Autoencoder(), X, {"metrics": [squared_error]}),
        (Autoencoder(), [X, X], {}),  # `[X, X]` is ambiguous: a list of rows or of batches
    ],
)
def test_a_forgotten_y_raises(model, data, settings):
    with pytest.raises(TypeError, match="Y, the labels or targets, is missing"):
        nnlib.fit(model, data, **settings)


def test_targets_for_a_cost_that_takes_none_raise():
    with pytest.raises(TypeError, match="no parameter for the targets, but Y is given"):
        nnlib.fit(Autoencoder(), X, X)


def test_validation_targets_raise_if_training_has_none():
    with pytest.raises(TypeError, match="since training has no Y"):
        nnlib.fit(Autoencoder(), X, validation=(X, X))
