"""Tests of layers and variables that a model references only through a function."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytensor
import pytest
from pytensor.gradient import disconnected_grad
from support import flatten_weights, make_blobs

import nnlib
from nnlib.layers import Dense, Layer, Logistic, Sequential

X, Y = make_blobs()
GLOBAL_LAYER = Dense(4, 4)


class UsesGlobal(Layer):
    def apply(self, x, mask=None):
        return GLOBAL_LAYER(x)


WRAPPERS = {
    "closure": lambda layer: lambda x: x + layer(x),
    "default": lambda layer: lambda x, layer=layer: layer(x),
    "method": lambda layer: layer.apply,
    "partial": lambda layer: partial(layer, mask=None),
    "attribute": lambda layer: (lambda namespace: lambda x: namespace.layer(x))(SimpleNamespace(layer=layer)),
    "activation": lambda layer: Dense(4, 4, lambda x: layer(x)),
    "global": lambda _: UsesGlobal(),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_fit_and_save_report_an_unregistered_layer(wrap, tmp_path):
    model = Sequential(wrap(Dense(4, 4)), Logistic(4, 3))
    message = r"uses Dense\(n_in=4, n_out=4\) only through a function"

    with pytest.raises(ValueError, match=message):
        nnlib.fit(model, X, Y)
    with pytest.raises(ValueError, match=message):
        nnlib.save(model, tmp_path / "model", weights_only=True)


def test_fit_reports_unregistered_weights_found_in_the_graph():
    get_layer = {"key": Dense(4, 4, b=None)}.get
    with pytest.raises(ValueError, match="uses W only"):
        nnlib.fit(Sequential(lambda x: get_layer("key")(x), Logistic(4, 3)), X, Y)


def test_a_layer_that_is_also_assigned_is_trained_and_saved(tmp_path):
    def build_model():
        hidden = Dense(4, 4)
        model = Sequential(lambda x: x + hidden(x), Logistic(4, 3))
        model.hidden = hidden
        return model

    model = build_model()
    initial_weights = flatten_weights(model.hidden)

    nnlib.fit(model, X, Y)
    nnlib.save(model, tmp_path / "model", weights_only=True)

    assert (flatten_weights(model.hidden) != initial_weights).all()
    np.testing.assert_array_equal(
        flatten_weights(nnlib.load(tmp_path / "model", into=build_model())), flatten_weights(model)
    )


def test_frozen_or_disconnected_layers_need_no_registration():
    frozen, teacher = Dense(4, 4).freeze(), Dense(4, 4)
    model = Sequential(lambda x: frozen(x) + disconnected_grad(teacher(x)), Logistic(4, 3))
    initial_weights = flatten_weights(Sequential(frozen, teacher))

    nnlib.fit(model, X, Y)

    np.testing.assert_array_equal(flatten_weights(Sequential(frozen, teacher)), initial_weights)


def test_reading_the_settings_of_an_unregistered_layer_is_allowed(tmp_path):
    other = Dense(4, 4)
    model = Sequential(lambda x: x / other.n_in, Logistic(4, 3))

    nnlib.save(model, tmp_path / "model", weights_only=True)

    np.testing.assert_array_equal(
        flatten_weights(nnlib.load(tmp_path / "model", into=model[:])), flatten_weights(model)
    )


VARIABLES = {
    "declared": lambda: nnlib.shared(np.ones(4, "float32"), "gain", trainable=True),
    "undeclared": lambda: nnlib.shared(1.0, "gain"),
    "pytensor": lambda: pytensor.shared(np.ones(4, "float32"), "gain"),
    "expression": lambda: 2 * nnlib.shared(1.0, "gain"),
}


@pytest.mark.parametrize("create_gain", VARIABLES.values(), ids=VARIABLES)
def test_fit_and_save_report_an_unregistered_variable(create_gain, tmp_path):
    gain = create_gain()
    model = Sequential(lambda x: x * gain, Logistic(4, 3))

    with pytest.raises(ValueError, match="uses gain only through a function"):
        nnlib.fit(model, X, Y)
    with pytest.raises(ValueError, match="uses gain only through a function"):
        nnlib.save(model, tmp_path / "model", weights_only=True)


def test_shared_constants_are_excluded_and_an_assigned_variable_is_trained(tmp_path):
    offset, columns, gain = nnlib.shared(1.0, trainable=False), nnlib.shared([3, 2, 1, 0]), nnlib.shared(1.0)
    model = Sequential(lambda x: (x[:, columns] - offset) * gain, Logistic(4, 3))
    model.gain = gain

    nnlib.fit(model, X, Y)
    nnlib.save(model, tmp_path / "model", weights_only=True)

    assert offset.get_value() == 1
    assert gain.get_value() != 1
