"""Tests that compare each exported layer class with `nnlib.predict`, at shapes that differ from the example input."""

import inspect
from typing import NamedTuple

import numpy as np
import pytensor.tensor as T
import pytest
from exported_models import ExportedModel
from support import draw_normal

import nnlib
from nnlib import layers as L
from nnlib.layers import Sequential
from nnlib.text import LanguageModel, Vocabulary

#: The rows are unpadded, right-padded, left-padded, padded at interior steps, and fully padded.
MASK = np.array([[1] * 7, [1, 1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1], [1, 0, 1, 1, 0, 1, 0], [0] * 7], bool)
SEQUENCES = draw_normal(5, 7, 4)
IDS = np.random.default_rng(0).integers(0, 4, (5, 7))
IMAGES = draw_normal(3, 7, 6, 2)


class PeepholeCell(L.Cell):
    n_gates = 2
    n_states = 2

    def __init__(self, n_in, n_hidden):
        super().__init__(n_in, n_hidden)
        self.peephole = self.weight(np.ones(n_hidden), (n_hidden,), "peephole")

    def advance(self, x, h, state):
        c = T.sigmoid(x[0] + h[0] + self.peephole * state[1]) * state[1] + T.tanh(x[1] * h[1] + 1)
        return T.tanh(c), c


class OverriddenLSTMCell(L.LSTMCell):
    def advance(self, x, h, state):
        output, c = super().advance(x, h, state)
        return 2 * output, c


class Case(NamedTuple):
    build_layers: object
    X: np.ndarray = SEQUENCES
    mask: np.ndarray | None = None
    operators: tuple[str, ...] = ()

    def build_model(self):
        """Return the model with random weights, so that no bias is 0 and no gain is 1."""
        model = Sequential(*self.build_layers())
        for seed, (name, variable) in enumerate(model.variables().items()):
            values = draw_normal(*variable.type.shape, seed=seed, dtype=variable.dtype) / 2
            variable.set_value(abs(values) + 0.1 if "variance" in name else values)
        return model


def build_recurrent_layers():
    return [L.LSTM(4, 3, bidirectional=True), L.GRU(6, 3, 2, dropout=0.5), L.RNN(3, 4, variational_dropout=0.5)]


def build_signal_layers():
    convolutions = [
        L.Conv1D(4, 4, 2, "relu", padding="same", dilation=2, groups=2),
        L.ConvTranspose1D(4, 2, 3, stride=2),
    ]
    return [*convolutions, L.MaxPool1D(3, 2, 1), L.AveragePool1D(2, padding=1)]


CASES = {
    "dense": Case(
        lambda: [L.Dense(4, 5, "gelu"), L.Dropout(0.5), L.BatchNorm(5), L.LayerNorm(5), L.RMSNorm(5), L.Logistic(5, 3)],
        SEQUENCES[0],
        operators=("Gemm", "Gelu", "LayerNormalization", "Softmax"),
    ),
    "activations": Case(
        lambda: [lambda x: T.concatenate([f(x) for f in L.activations.ACTIVATIONS_BY_NAME.values()], axis=-1)],
        operators=("Relu", "LeakyRelu", "Tanh"),
    ),
    "recurrent": Case(build_recurrent_layers, operators=("LSTM", "GRU", "RNN")),
    "recurrent, masked": Case(build_recurrent_layers, mask=MASK, operators=("LSTM", "GRU", "RNN")),
    "last step": Case(
        lambda: [L.RNN(4, 3, bidirectional=True, activation="relu"), L.LastStep(True)], operators=("RNN",)
    ),
    "last step, masked": Case(lambda: [L.LastStep(bidirectional=True)], mask=MASK.astype("float32")),
    "custom cell": Case(lambda: [L.Recurrent(PeepholeCell, 4, 3)], mask=MASK, operators=("Scan",)),
    "overridden cell": Case(lambda: [L.Recurrent(OverriddenLSTMCell, 4, 3)], operators=("Scan",)),
    "signal": Case(build_signal_layers, operators=("Conv", "ConvTranspose", "MaxPool", "AveragePool")),
    "signal, masked": Case(lambda: [L.Conv1D(4, 1, 2), L.MaxPool1D(2), L.GlobalMaxPool()], mask=MASK),
    "image": Case(
        lambda: [
            *(L.Conv2D(2, 4, (3, 2), stride=(1, 2), padding=1), L.MaxPool2D(), L.BatchNorm(4), "relu"),
            L.ConvTranspose2D(4, 2, (2, 3), stride=(3, 2), padding="same", groups=2),
            *(L.AveragePool2D(), L.Flatten(channels_first=True), L.Reshape(-1, 2), L.GlobalAveragePool()),
        ],
        IMAGES,
        operators=("BatchNormalization",),
    ),
    "resampling, masked": Case(
        lambda: [L.ReflectionPad1D((2, 1)), L.Upsample1D(2, "linear", align_corners=True), L.GroupNorm(4, 2)], mask=MASK
    ),
    "volume": Case(
        lambda: [
            *(L.ReflectionPad2D(1), L.Upsample2D((1, 2), "linear"), lambda x: x[..., None]),
            *(L.ReflectionPad3D((0, 0, 1)), L.Conv3D(1, 2, 3, stride=2), L.Upsample3D((2, 1, 2)), L.GroupNorm(2, 1)),
        ],
        IMAGES,
        operators=("Conv",),
    ),
    "transformer": Case(lambda: [L.Embedding(4, 4), L.LearnedPositions(9, 4), L.TransformerBlock(4, 2)], IDS),
    "attention, masked": Case(
        lambda: [L.SkipGram(4, 4), L.SinusoidalPositions(4), L.MultiHeadAttention(4, 2, causal=True)], IDS, MASK
    ),
    "local attention": Case(lambda: [L.CausalTransformer(4, 4, n_heads=2, window=2)], mask=MASK),
    "CRF": Case(lambda: [L.CRF(4)], mask=MASK, operators=("Scan",)),
    "language model": Case(
        lambda: [LanguageModel(Vocabulary(["a", "b", "c"]), 3, tied=True)], IDS[:, :5], operators=("LSTM",)
    ),
}


def iter_layers(layer):
    yield layer
    for child in layer.children().values():
        yield from iter_layers(child)


def test_each_public_layer_class_has_a_case():
    exports = [getattr(module, name) for module in (L, nnlib.text) for name in module.__all__]
    classes = {x for x in exports if inspect.isclass(x) and issubclass(x, L.Layer) and not inspect.isabstract(x)}

    tested_classes = {type(layer) for case in CASES.values() for layer in iter_layers(case.build_model())}

    assert classes - tested_classes == set()


@pytest.mark.parametrize("name", CASES)
def test_an_exported_layer_matches_predict(name):
    case = CASES[name]
    model = case.build_model()
    arrays = [case.X] if case.mask is None else [case.X, case.mask]
    expected = nnlib.predict(model, case.X, mask=case.mask)

    exported = ExportedModel(model, *(x[:1, :4] if x.ndim > 2 or x.shape[1] > 4 else x[:1] for x in arrays))
    (actual,) = exported.run(*arrays)

    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
    assert set(case.operators) <= set(exported.list_operators())
    assert ("Scan" in exported.list_operators()) == ("Scan" in case.operators)
