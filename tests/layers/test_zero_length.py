"""Tests of batches with zero time steps."""

import numpy as np
import pytensor.tensor as T
import pytest

import nnlib
from nnlib import layers

X = np.ones((2, 0, 4), "float32")
MASK = np.ones((2, 0), bool)


def compute_output_and_gradients(layer):
    x = T.ftensor3()
    mask = T.matrix(dtype="bool")
    output = layer(x, mask)
    return nnlib.function([x, mask], [output, *T.grad(output.sum(), [x, *layer.params])])(X, MASK)


@pytest.mark.parametrize(
    ("layer", "expected_shape"),
    [
        (layers.GlobalMaxPool(), (2, 4)),
        (layers.GlobalAveragePool(), (2, 4)),
        (layers.LastStep(), (2, 4)),
        (layers.MultiHeadAttention(4, 2), (2, 0, 4)),
    ],
)
def test_output_and_gradients_are_zero(layer, expected_shape):
    output, *gradients = compute_output_and_gradients(layer)

    np.testing.assert_array_equal(output, np.zeros(expected_shape, "float32"), strict=True)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    "layer",
    [
        layers.MaxPool1D(2, padding=1),
        layers.ConvTranspose1D(4, 4, 3),
        layers.MultiHeadAttention(4, 2, dropout=0.1),
        layers.MultiHeadAttention(4, 2, causal=True, window=2),
    ],
)
def test_zero_length_error_reports_the_layer(layer):
    with pytest.raises(ValueError, match=rf"{type(layer).__name__}\(.*at least one"):
        nnlib.predict(layer, X)
