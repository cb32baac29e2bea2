"""Comparisons of GPU results with CPU results, with the tolerances of docs/devices.md."""

import json
from functools import partial

import jax
import numpy as np
import pytensor.tensor as T
import pytest
from attentions import compute_attention_results
from recurrences import assert_close, compute_recurrence_results
from support import draw_normal, flatten_weights

import nnlib
from nnlib import layers
from nnlib.layers import Embedding, GlobalAveragePool, Logistic, Sequential
from nnlib.runtime.selection.selector import IMPLEMENTATION_NAMES

pytestmark = [pytest.mark.gpu, pytest.mark.multicore]

TOLERANCES = {"float32": 1e-4, None: 1e-2, "bfloat16": 5e-2}  # relative to the norm of the expected result
IDS = np.arange(96).reshape(8, 12) * 7 % 300
MASK = np.arange(12) < np.arange(5, 13)[:, None]
ARCHITECTURES = {
    "dense": lambda: [layers.Dense(32, 32, "tanh"), layers.Dropout(0.3)],
    "lstm": lambda: [layers.LSTM(32, 16, 2, bidirectional=True)],
    "gru": lambda: [layers.GRU(32, 32)],
    "convolution": lambda: [layers.Conv1D(32, 32, 3, groups=2), layers.BatchNorm(32), layers.AveragePool1D()],
    "transformer": lambda: [layers.CausalTransformer(32, 32, window=4)],
}


@pytest.fixture(autouse=True)
def _default_matmul_precision():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    with jax.default_matmul_precision("default"):
        yield


def build_classifier(architecture):
    nnlib.seed(0)
    return Sequential(Embedding(300, 32), *ARCHITECTURES[architecture](), GlobalAveragePool(), Logistic(32, 300))


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gradients_match_cpu(architecture, precision):
    results = []
    for settings in ({"device": "gpu", "precision": precision}, {"device": "cpu"}):
        model = build_classifier(architecture)
        grads = T.grad(model.cost(IDS, IDS[:, 0], MASK), model.params)
        results.append(nnlib.function([], T.concatenate([g.ravel() for g in grads]), training=True, **settings)())
    assert_close(*results, TOLERANCES[precision])


def assert_recurrence_matches_cpu(*case, precision=None):
    actual = compute_recurrence_results(*case, device="gpu", precision=precision)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("NNLIB_IMPLEMENTATION")
        expected = compute_recurrence_results(*case, device="cpu")
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, TOLERANCES[precision])


@pytest.fixture
def force_implementation(monkeypatch, caplog):
    """Return a function that forces an implementation. The test fails if a different implementation runs."""
    yield partial(monkeypatch.setenv, "NNLIB_IMPLEMENTATION")
    assert [record.getMessage() for record in caplog.get_records("call") if record.name == "nnlib"] == []


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("xla", ("lstm", 130, 5, 1100)),
        ("unrolled", ("gru", 33, 50, 100)),
        ("triton", ("lstm", 20, 35, 650)),
        ("triton", ("lstm", 64, 9, 256)),
        ("triton", ("gru", 33, 50, 100)),
        ("triton", ("custom", 3, 200, 37)),
        ("triton", ("relu", 1, 1, 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_recurrence_matches_cpu(force_implementation, name, case, precision):
    force_implementation(name)
    assert_recurrence_matches_cpu(*case, precision=precision)


@pytest.mark.parametrize("precision", ["float32", None])
def test_cudnn_lstm_matches_cpu(force_implementation, precision):
    layer = layers.LSTM(5, 37)
    x = T.constant(draw_normal(3, 11, 5))
    state = [T.constant(draw_normal(1, 3, 37, seed=seed)) for seed in (1, 2)]
    outputs, (h, c) = layer.unroll(x, state)
    graph = [outputs, h, c, *T.grad(T.sin(outputs).sum() + T.cos(h).sum(), [x, *state, *layer.params])]
    expected = nnlib.function([], graph, device="cpu")()
    force_implementation("cudnn")

    actual = nnlib.function([], graph, device="gpu", precision=precision)()

    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, TOLERANCES[precision])


@pytest.mark.parametrize(
    ("causal", "masks", "settings"),
    [
        (False, [], {}),
        (False, ["key"], {}),
        (True, ["query", "key"], {}),
        (True, ["query", "key"], {"shape": (2, 3, 130, 32), "key_count": 300}),
        (True, [], {"scales": (1e-6, 1e6, 1e7, 1e-12)}),
        (True, [], {"shape": (1, 2, 2048, 64), "key_count": 2048}),
    ],
    ids=str,
)
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_flash_attention_matches_cpu(force_implementation, causal, masks, settings, precision):
    expected = compute_attention_results(causal, masks, **settings, device="cpu")
    force_implementation("cudnn")

    actual = compute_attention_results(causal, masks, **settings, device="gpu", precision=precision)

    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, TOLERANCES[precision])


def test_one_step_of_long_attention_needs_no_quadratic_memory():
    """The full attention weight tensor would require 550 GB."""
    layer = layers.MultiHeadAttention(64, 8, causal=True)
    x = T.ftensor3()
    output = layer(x)
    values = draw_normal(1, 2**17, 64)

    actual, grad = nnlib.function([x], [output, T.grad(T.sin(output).sum(), x)], device="gpu")(values)

    assert_close(actual[:, :500], nnlib.function([x], output, device="cpu")(values[:, :500]), TOLERANCES[None])
    assert np.isfinite(grad).all()


def test_every_implementation_of_an_lstm_passes_its_trial(monkeypatch, tmp_path):
    monkeypatch.setenv("NNLIB_CACHE", str(tmp_path))
    monkeypatch.setenv("NNLIB_IMPLEMENTATION", "fastest")
    layer = layers.LSTM(24, 48)
    x = T.ftensor3()

    nnlib.function([x], T.grad(T.sin(layer(x)).sum(), x), device="gpu")(draw_normal(5, 20, 24))

    (path,) = tmp_path.glob("implementations/*.json")
    outcomes = json.loads(path.read_text())["outcomes"]
    assert {name: type(seconds) for name, seconds in outcomes.items()} == dict.fromkeys(IMPLEMENTATION_NAMES, float)


def test_kernel_matches_cpu_when_blocks_are_not_all_resident(monkeypatch, force_implementation):
    from nnlib.runtime.kernels import launch, tiling

    force_implementation("triton")
    # This tiling launches one block per hidden unit, and only two 32-warp blocks can be resident per multiprocessor.
    monkeypatch.setattr(launch, "choose_tiling", lambda *_: tiling.Tiling(8, 1, 1, 128, 32, 4, False))
    assert_recurrence_matches_cpu("gru", 2, 4, 2 * jax.devices()[0].core_count + 10)


@pytest.mark.parametrize("name", ["xla", "cudnn", "triton"])
def test_nan_does_not_propagate_to_other_sequences(force_implementation, name):
    layer = layers.LSTM(4, 40)
    x = draw_normal(10, 6, 4)
    x[3, 2, 0] = np.nan
    expected = nnlib.function([], layer(x), device="cpu")()
    force_implementation(name)

    actual = nnlib.function([], layer(x), device="gpu")()

    assert np.isnan(expected).sum() == 4 * 40
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_max_pooling_gradient_matches_cpu():
    x = T.ftensor4()
    grad = T.grad((layers.MaxPool2D(3, stride=2)(x) ** 2).sum(), x)
    assert_close(*(nnlib.function([x], grad, device=name)(draw_normal(2, 9, 9, 3)) for name in ("gpu", "cpu")), 1e-6)


@pytest.mark.parametrize("devices", [("gpu", "cpu"), ("cpu", "gpu")], ids=str)
def test_a_checkpoint_from_one_device_resumes_on_the_other(tmp_path, devices):
    def train_model(**settings):
        model = build_classifier("lstm")
        optimizer = partial(nnlib.optimizers.sgd, learning_rate=0.1, momentum=0.9)
        nnlib.fit(model, IDS, IDS[:, 0], mask=MASK, optimizer=optimizer, batch_size=3, precision="float32", **settings)
        return flatten_weights(model)

    for epochs, device in enumerate(devices, 1):
        resumed_weights = train_model(epochs=epochs, device=device, checkpoint=tmp_path / "run")
    assert_close(resumed_weights, train_model(epochs=2, device="cpu"), TOLERANCES["float32"])
    np.testing.assert_array_equal(flatten_weights(nnlib.load(tmp_path / "run")), resumed_weights)
