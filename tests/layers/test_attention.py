from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from oracle import assert_matches_torch, assert_padding_invariant, load_torch_state, randomize_parameters
from support import draw_normal, evaluate_graph

import nnlib
from nnlib import layers
from nnlib.layers import CausalTransformer, MultiHeadAttention, Sequential, TransformerBlock
from nnlib.text import Lanes, LanguageModel, Vocabulary

MASK = np.arange(5) < np.array([[5], [2]])


@pytest.mark.parametrize("causal", [False, True])
def test_self_attention_matches_torch(torch, causal):
    def call_module(module, x):
        causal_mask = torch.ones(5, 5).triu(1).bool() if causal else None
        key_mask = torch.tensor(MASK)
        return module(x, x, x, key_padding_mask=~key_mask, attn_mask=causal_mask)[0] * key_mask[..., None]

    module = torch.nn.MultiheadAttention(6, 2, batch_first=True)
    assert_matches_torch(MultiHeadAttention(6, 2, causal=causal), module, draw_normal(2, 5, 6), call_module, MASK)


def test_cross_attention_matches_torch(torch):
    module = torch.nn.MultiheadAttention(6, 3, kdim=4, vdim=4, batch_first=True)
    X = draw_normal(2, 3, 6)
    context = draw_normal(2, 5, 4)
    layer = load_torch_state(MultiHeadAttention(6, 3, n_context=4), module.state_dict())
    expected, _ = module(*map(torch.tensor, (X, context, context)), key_padding_mask=torch.tensor(~MASK))
    np.testing.assert_allclose(
        evaluate_graph(layer.attend(X, context, context_mask=MASK)), expected.detach(), atol=1e-5
    )


@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_block_matches_torch(torch, norm_first):
    module = torch.nn.TransformerEncoderLayer(6, 2, 10, 0.0, "gelu", batch_first=True, norm_first=norm_first)
    assert_matches_torch(TransformerBlock(6, 2, 10, norm_first=norm_first), module, draw_normal(2, 5, 6))


def test_windowed_rotary_attention_matches_numpy():
    layer = randomize_parameters(MultiHeadAttention(4, 1, causal=True, window=2, rotary=True))
    X = draw_normal(1, 6, 4)
    Q, K, V = (X[0] @ dense.W.get_value() + dense.b.get_value() for dense in (layer.query, layer.key, layer.value))
    rotations = np.exp(1j * np.arange(6)[:, None] * [1, 0.01])
    Q, K = ((projection[:, :2] + 1j * projection[:, 2:]) * rotations for projection in (Q, K))
    weights = np.exp((Q @ K.conj().T).real / 2) * (np.tri(6) - np.tri(6, k=-3))
    expected = (
        weights / weights.sum(axis=1, keepdims=True) @ V @ layer.output.W.get_value() + layer.output.b.get_value()
    )
    np.testing.assert_allclose(evaluate_graph(layer(X))[0], expected, atol=1e-5)


def test_windowed_attention_with_a_random_mask_matches_torch(torch):
    mask = np.random.default_rng(0).random((2, 151)) < [[0.9], [0.3]]
    positions = mask.cumsum(axis=1)
    distance = positions[:, :, None] - positions[:, None]
    attention_mask = (mask[:, None] & (distance >= 0) & (distance <= 7)) | np.eye(151, dtype=bool) & ~mask[:, None]

    def call_module(module, x):
        return module(x, x, x, attn_mask=torch.tensor(~attention_mask))[0] * torch.tensor(mask)[..., None]

    module = torch.nn.MultiheadAttention(4, 1, batch_first=True)
    assert_matches_torch(
        MultiHeadAttention(4, 1, causal=True, window=7), module, draw_normal(2, 151, 4) / 4, call_module, mask
    )


def test_chunked_unroll_matches_the_full_sequence():
    layer = randomize_parameters(MultiHeadAttention(4, 2, causal=True, window=5, rotary=True))
    X = draw_normal(2, 140, 4)
    first_output, state = layer.unroll(X[:, :3])
    chunked_output = T.concatenate([first_output, layer.unroll(X[:, 3:], state)[0]], axis=1)
    np.testing.assert_allclose(*evaluate_graph([chunked_output, layer(X)]), atol=1e-4)


def test_sinusoidal_positions_match_numpy():
    expected = [[np.sin(t), np.cos(t), np.sin(t / 100), np.cos(t / 100)] for t in range(3)]
    np.testing.assert_allclose(
        nnlib.predict(layers.SinusoidalPositions(4), np.zeros((1, 3, 4)))[0], expected, atol=1e-6
    )


def test_learned_positions_reject_a_sequence_longer_than_length():
    with pytest.raises(ValueError, match=r"LearnedPositions\(length=3.*position 3"):
        nnlib.predict(layers.LearnedPositions(3, 4), np.zeros((1, 5, 4)))


@pytest.mark.parametrize(
    "build_layers",
    [
        lambda: [layers.SinusoidalPositions(4), TransformerBlock(4, 2)],
        lambda: [layers.LearnedPositions(4, 4), TransformerBlock(4, 2, causal=True, rotary=True, norm_first=False)],
    ],
)
def test_outputs_and_gradients_are_invariant_to_left_and_right_padding(build_layers):
    model = randomize_parameters(Sequential(*build_layers(), layers.GlobalAveragePool()))
    X = draw_normal(1, 4, 4)

    assert_padding_invariant(model, X, padded_length=9)


def test_transformer_unroll_and_step_match_the_full_sequence():
    model = randomize_parameters(CausalTransformer(3, 4, 2, n_heads=2, window=3))
    X = draw_normal(2, 8, 3)
    first_output, state = model.unroll(np.pad(X[:, :2], [(0, 0), (1, 2), (0, 0)]), None, [[0, 1, 1, 0, 0]] * 2)
    second_output, state = model.unroll(X[:, 2:7], state)
    chunked_output = T.concatenate(
        [first_output[:, 1:3], second_output, model.step(X[:, 7], state)[0][:, None]], axis=1
    )
    np.testing.assert_allclose(*evaluate_graph([chunked_output, model(X)]), atol=1e-5)


@pytest.mark.usefixtures("use_python_linker")
def test_pytensor_function_matches_values_and_gradients():
    model = Sequential(layers.BatchNorm(4), TransformerBlock(4, 2, causal=True))
    x = T.ftensor3()
    outputs = [model(x, MASK), T.grad((model(x, MASK) ** 2).sum(), x)]
    functions = pytensor.function([x], outputs), nnlib.function([x], outputs, training=False)
    results = (f(draw_normal(2, 5, 4)) for f in functions)
    np.testing.assert_allclose(*results, atol=1e-4)


def test_reloaded_transformer_language_model_generates_the_training_text(tmp_path):
    vocabulary = Vocabulary("abc\n")
    model = LanguageModel(vocabulary, 16, recurrent=partial(CausalTransformer, window=4), dropout=0.05)
    optimizer = partial(nnlib.optimizers.muon, learning_rate=0.01)
    nnlib.fit(model, Lanes(vocabulary.encode("aabacb\n" * 400), 4, 10), optimizer=optimizer, epochs=3)
    nnlib.save(model, tmp_path / "model")
    assert nnlib.load(tmp_path / "model").generate("aab", 11, temperature=0) == "acb\naabacb\n"


@pytest.mark.parametrize("layer", [TransformerBlock(4, 2), layers.Conv1D(4, 4, 3, padding="same")])
def test_noncausal_layer_is_rejected_with_truncated_backpropagation(layer):
    with pytest.raises(ValueError, match="must predict"):
        nnlib.evaluate(Sequential(layers.Embedding(5, 4), layer, layers.Logistic(4, 5)), Lanes([1, 2, 3, 4], 1, 4))


def test_shape_error_reports_the_layer_and_both_shapes():
    with pytest.raises(ValueError, match=r"MultiHeadAttention\(dim=6.*\(batch, time, 6\).*\(2, 6\)"):
        nnlib.predict(MultiHeadAttention(6, 2), np.ones((2, 6)))


def test_dim_must_be_divisible_by_n_heads():
    with pytest.raises(ValueError, match="multiple of n_heads"):
        MultiHeadAttention(6, 4)


@pytest.mark.parametrize("layer", [layers.SinusoidalPositions(4), layers.Conv1D(4, 4, 2, padding="causal")])
def test_unroll_with_a_state_rejects_stateless_time_mixing_layers(layer):
    model = Sequential(Sequential(layer), layers.GRU(4, 4))
    with pytest.raises(TypeError, match="lose its context"):
        model.unroll(draw_normal(2, 3, 4), model.zero_state(2))


def test_query_with_no_key_in_its_window_outputs_zeros():
    output = evaluate_graph(
        MultiHeadAttention(6, 2, causal=True, window=1).attend(draw_normal(1, 5, 6), draw_normal(1, 2, 6))
    )
    assert output[0].any(axis=1).tolist() == [True, True, True, False, False]
