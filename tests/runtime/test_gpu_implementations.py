"""Tests of the GPU implementations on a CPU. tests/test_gpu.py tests them on a GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import pytensor.tensor as T
import pytest
from attentions import compute_attention_results
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import rnn
from mock_gpu import H100, build_problem, force_implementation_on_cpu, lower_for_cuda
from recurrences import assert_close
from support import draw_normal

import nnlib
from nnlib.layers import GRU, LSTM, MultiHeadAttention
from nnlib.runtime.lowerings.attention import ATTENTION
from nnlib.runtime.lowerings.recurrence import RECURRENCE

LSTM_SHAPES = [(5, 20, 8), (8, 256), (256,), (64, 256), (20, 64), (20, 64)]


@pytest.fixture(autouse=True)
def _default_matmul_precision():
    with jax.default_matmul_precision("default"):
        yield


@pytest.mark.parametrize("name", ["xla", "unrolled"])
def test_the_loops_lower_for_cuda(name):
    assert "stablehlo.dot_general" in lower_for_cuda(RECURRENCE, name, build_problem(LSTM(8, 64), LSTM_SHAPES))


def test_the_cudnn_lstm_lowers_for_cuda_without_a_loop(monkeypatch):
    # Mock the size of cuDNN's reserve space, because querying it requires a GPU.
    monkeypatch.setattr(rnn.gpu_rnn, "compute_rnn_workspace_reserve_space_sizes", lambda *_: (8, 8), raising=False)

    text = lower_for_cuda(RECURRENCE, "cudnn", build_problem(LSTM(8, 64), LSTM_SHAPES))

    assert "cudnn_rnn_bwd" in text
    assert "stablehlo.while" not in text


@pytest.mark.parametrize("bfloat16", [False, True])
def test_flash_attention_does_not_materialize_the_weights(monkeypatch, bfloat16):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91900)
    layer = MultiHeadAttention(24, 2, causal=True)
    shapes = [(3, 2, 77, 12)] * 3 + [(3, 77)] * 2
    problem = build_problem(partial(layer, mask=T.matrix()), shapes, bfloat16)

    text = lower_for_cuda(ATTENTION, "cudnn", problem)

    assert "77x77" in lower_for_cuda(ATTENTION, "xla", problem)
    assert "77x77x" not in text
    assert "dot_product_attention" in text or "fmha" in text


@pytest.mark.parametrize(
    "compute_output",
    [
        lambda x: GRU(8, 64)(x),
        lambda x: LSTM(8, 64)(x, T.matrix()),
        lambda x: LSTM(8, 64, variational_dropout=0.1)(x),
        lambda x: LSTM(8, 64).unroll(x)[1][1],
    ],
    ids=["other cell", "mask", "dropout on h", "gradient of c"],
)
def test_cudnn_applies_to_the_standard_lstm_only(compute_output):
    problem = build_problem(compute_output, [(1,)] * 8)

    assert not RECURRENCE.implementations["cudnn"].is_applicable(problem, H100)


def test_cudnn_lstm_wrapper_matches_the_scan(monkeypatch):
    """cuDNN is mocked with JAX's reference LSTM, applied to weights unpacked from the cuDNN layout."""
    calls = []

    def run_reference(x, h, c, weights, lengths, *sizes_and_settings):
        input_size, hidden_size, layer_count, _, bidirectional, _ = sizes_and_settings
        calls.append(x.shape)
        unpacked_weights = rnn.unpack_lstm_weights(weights, input_size, hidden_size, layer_count, bidirectional)
        return rnn.lstm_ref(x, h, c, *unpacked_weights, lengths, *sizes_and_settings[:-1])

    layer = LSTM(5, 4)
    x = T.constant(draw_normal(3, 6, 5))
    state = [T.constant(draw_normal(1, 3, 4, seed=seed)) for seed in (1, 2)]
    outputs, (h, c) = layer.unroll(x, state)
    graph = [outputs, h, c, *T.grad(T.sin(outputs).sum() + T.cos(h).sum(), [x, *state, *layer.params])]
    expected = nnlib.function([], graph, device="cpu")()
    monkeypatch.setattr(rnn, "lstm", run_reference)
    force_implementation_on_cpu(monkeypatch, RECURRENCE, "cudnn")

    actual = nnlib.function([], graph, device="cpu")()

    assert calls == [(3, 6, 5)] * 2
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-5)


@pytest.mark.parametrize(
    ("causal", "masks", "scales"),
    [
        (False, ["key"], (1, 1, 1, 1)),
        (True, ["query", "key"], (1, 1, 1, 1)),
        (True, [], (1e-6, 1e6, 1e7, 1e-12)),
    ],
)
def test_flash_attention_wrapper_matches_the_reference(monkeypatch, causal, masks, scales):
    """cuDNN is mocked with JAX's XLA attention, with the same float16 operands and results."""
    dtypes = set()
    run_attention = jax.nn.dot_product_attention

    def run_reference(*arrays, implementation, **settings):
        dtypes.add(arrays[0].dtype.name)
        return run_attention(*(x.astype(jnp.float32) for x in arrays), **settings).astype(arrays[0].dtype)

    expected = compute_attention_results(causal, masks, scales=scales, device="cpu")
    monkeypatch.setattr(jax.nn, "dot_product_attention", run_reference)
    force_implementation_on_cpu(monkeypatch, ATTENTION, "cudnn")

    actual = compute_attention_results(causal, masks, scales=scales, device="cpu")

    assert dtypes == {"float16"}
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 2e-3)
