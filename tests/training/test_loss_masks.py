"""Tests of the mask that is passed to the loss for user-defined models."""

import numpy as np
import pytensor
import pytest
from oracle import randomize_parameters
from support import draw_normal

import nnlib
from nnlib.costs import squared_error
from nnlib.layers import GRU, Conv1D, ConvTranspose1D, Dense, Dropout, Layer, Logistic, Residual, Sequential, relu

X, MASK = draw_normal(3, 8, 2), np.arange(8) < np.array([[8], [5], [2]])


class CustomModel(Layer):
    def __init__(self, function, *layers):
        self.function, self.layers = function, [randomize_parameters(layer) for layer in layers]

    def apply(self, x, mask=None):
        return self.function(x, mask, *self.layers)


def test_the_loss_excludes_padding_if_the_head_gets_no_mask():
    model = CustomModel(lambda x, mask, gru, head: head(gru(x, mask)), GRU(2, 2), Logistic(2, 3))
    expected = -np.log(nnlib.predict(model, X, mask=MASK)[MASK][:, 1]).mean()
    assert nnlib.evaluate(model, X, np.where(MASK, 1, -1), mask=MASK)["loss"] == pytest.approx(expected)


def test_a_new_mask_propagates_through_arithmetic_and_other_layers():
    model = CustomModel(lambda x, mask, conv, dense: dense(2 * relu(conv(x, mask))), Conv1D(2, 2, 3), Dense(2, 1))
    outputs = nnlib.predict(model, X, mask=MASK)[MASK[:, 2:]]
    result = nnlib.evaluate(Sequential(model), X, np.zeros((3, 6, 1)), mask=MASK, loss=squared_error)
    assert result["loss"] == pytest.approx(np.mean(outputs**2))


@pytest.mark.parametrize("container_type", [Sequential, Residual])
def test_left_and_right_padding_give_equal_losses_if_the_length_is_restored(container_type):
    model = randomize_parameters(
        container_type(Conv1D(2, 3, 3, stride=2, padding=1), ConvTranspose1D(3, 2, 2, stride=2))
    )
    right_padded = np.where(MASK[..., None], X, np.nan)
    left_padded = np.array(
        [np.roll(row, 8 - length, axis=0) for row, length in zip(right_padded, MASK.sum(1), strict=True)]
    )
    losses = [
        nnlib.evaluate(model, x, x, mask=~np.isnan(x[..., 0]), loss=squared_error) for x in (right_padded, left_padded)
    ]
    assert losses[0] == pytest.approx(losses[1])


def apply_decoder(x, mask, encoder, head):
    summary = encoder(x["source"], mask["source"]).sum(axis=1, keepdims=True)
    return head(x["target"] + summary, mask.get("target"))


def test_the_loss_uses_the_target_mask_instead_of_the_source_mask():
    model = CustomModel(apply_decoder, GRU(2, 2), Dense(2, 2))
    inputs = {"source": X, "target": X}
    masks = {"source": MASK, "target": MASK[::-1]}
    errors = (nnlib.predict(model, inputs, mask=masks) - X) ** 2

    actual = nnlib.evaluate(model, inputs, X, mask=masks, loss=squared_error)["loss"]

    assert actual == pytest.approx(errors[MASK[::-1]].mean())


def test_a_source_mask_of_another_length_leaves_the_targets_unmasked():
    model = CustomModel(apply_decoder, GRU(2, 2), Dense(2, 2))
    inputs = {"source": X, "target": X[:, :3]}
    errors = (nnlib.predict(model, inputs, mask={"source": MASK}) - X[:, :3]) ** 2

    actual = nnlib.evaluate(model, inputs, X[:, :3], mask={"source": MASK}, loss=squared_error)["loss"]

    assert actual == pytest.approx(errors.mean())


def test_a_source_mask_with_the_shape_of_the_targets_raises():
    model = CustomModel(apply_decoder, GRU(2, 2), Dense(2, 2))

    with pytest.raises(ValueError, match="unclear"):
        nnlib.evaluate(model, {"source": X, "target": X}, X, mask={"source": MASK}, loss=squared_error)


def test_fit_trains_through_dropout_inside_scan():
    def apply_in_scan(x, mask, dense):
        return pytensor.scan(lambda h: Dropout(0.5)(dense(h)), None, [x[:, 0]], n_steps=2, return_updates=False)[-1]

    dense = Dense(2, 2)
    initial_weights = dense.W.get_value()

    nnlib.fit(CustomModel(apply_in_scan, dense), X, X[:, 0], loss=squared_error)

    assert (dense.W.get_value() != initial_weights).all()


class EmptyDense(Dense):
    pass


class DelegatingDense(Dense):
    def apply(self, x, mask=None):
        return super().apply(x, mask)


@pytest.mark.parametrize("head_type", [EmptyDense, DelegatingDense])
def test_a_subclass_passes_its_mask_to_the_loss(head_type):
    model = CustomModel(apply_decoder, GRU(2, 2), head_type(2, 2))
    inputs, masks = {"source": X, "target": X}, {"source": MASK, "target": MASK[::-1]}
    errors = (nnlib.predict(model, inputs, mask=masks) - X) ** 2

    actual = nnlib.evaluate(model, inputs, X, mask=masks, loss=squared_error)["loss"]

    assert actual == pytest.approx(errors[MASK[::-1]].mean())
