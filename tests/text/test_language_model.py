from functools import cache, partial

import numpy as np
import pytensor.tensor as T
import pytest
from support import draw_normal, flatten_weights

import nnlib
from nnlib.layers import GRU, Embedding, Logistic, Sequential
from nnlib.optimizers import adam
from nnlib.text import Corpus, Lanes, LanguageModel, Vocabulary

TEXT = "春眠不觉晓，处处闻啼鸟。夜来风雨声，花落知多少。"
P = np.array([0.4, 0.25, 0.15, 0.12, 0.08])


@cache
def get_random_model():
    """Return an untrained model with large weights, so that its output depends strongly on the context."""
    model = LanguageModel(Vocabulary("\nabcdefg"), dim=6, n_hidden=7, n_layers=2, tied=True, dropout=0.5)
    for index, param in enumerate(model.params):
        param.set_value(draw_normal(*param.type.shape, seed=index))
    return model


@cache
def get_unigram_model():
    """Return a context-independent model in which UNK has the largest logit.

    With UNK excluded, the tokens "a" to "e" have the probabilities `P`.
    """
    model = LanguageModel(Vocabulary("abcde"), dim=2)
    model[-1].W.set_value(np.zeros((2, 6)))
    model[-1].b.set_value([9, *np.log(P) + 3])
    return model


@pytest.mark.parametrize("settings", [{}, {"recurrent": GRU, "tied": True}], ids=["lstm", "tied gru"])
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_model_memorizes_a_small_corpus_and_reproduces_it_after_loading(settings, precision, tmp_path):
    vocabulary = Vocabulary.from_corpus(corpus := Corpus([TEXT] * 40))
    model = LanguageModel(vocabulary, dim=32, **settings)
    lanes = Lanes(vocabulary.encode(corpus), 2, 8)
    history = nnlib.fit(model, lanes, optimizer=partial(adam, learning_rate=0.01), epochs=8, precision=precision)
    assert history["loss"][-1] < 0.02
    nnlib.save(model, tmp_path / "model")
    loaded = nnlib.load(tmp_path / "model")
    assert (loaded.vocabulary.tokens, len(loaded.params)) == (vocabulary.tokens, len(model.params))
    assert loaded.generate(TEXT[:2], 40, temperature=0, stop="\n") == TEXT[2:] + "\n"


@pytest.mark.parametrize("steps", [1, 7, 64])
def test_evaluation_loss_is_independent_of_the_truncation_length(steps):
    ids = np.random.default_rng(0).integers(0, 9, 50)
    lanes = np.append(0, ids[:-1]).reshape(2, 25)
    loss = -np.log(nnlib.predict(get_random_model(), lanes).reshape(50, 9)[np.arange(50), ids]).mean()
    expected = {"loss": loss, "perplexity": np.exp(loss)}
    assert nnlib.evaluate(get_random_model(), Lanes(ids, 2, steps)) == pytest.approx(expected, rel=1e-4)


def test_checkpoint_restores_the_recurrent_state(tmp_path):
    def train_model(seed, **settings):
        nnlib.seed(seed)
        model = LanguageModel(Vocabulary("abc"), dim=4, dropout=0.2)
        ids = np.arange(100) % 4
        nnlib.fit(model, Lanes(ids, 2, 7), epochs=2, validation=Lanes(ids, 2, 7), **settings)
        return flatten_weights(model).tolist()

    train_model(0, max_steps=5, checkpoint=tmp_path / "run")
    assert train_model(1, max_steps=10, checkpoint=tmp_path / "run") == train_model(0, max_steps=10)


def test_greedy_decoding_matches_the_forward_pass_for_any_prompt_length():
    model = get_random_model()
    prompts = ["a", "gfedcbagfedcbagfedcba", "", "bb"]
    for prompt, text in zip(prompts, model.generate(prompts, 6, temperature=0), strict=True):
        ids = model.vocabulary.encode((prompt or "\n") + text)
        assert (1 + nnlib.predict(model, ids[None, :-1])[0, -6:, 1:].argmax(axis=1)).tolist() == ids[-6:].tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, P),
        ({"temperature": 0.5}, P**2),
        ({"temperature": 0.01}, [1, 0, 0, 0, 0]),
        ({"temperature": 100}, P**0.01),
        ({"top_k": 2}, P * [1, 1, 0, 0, 0]),
        ({"top_k": 99}, P),
        ({"top_k": 2, "banned": "ac"}, P * [0, 1, 0, 1, 0]),
        ({"top_k": 4, "banned": "abc"}, P * [0, 0, 0, 1, 1]),
        ({"top_p": 0.66}, P * [1, 1, 1, 0, 0]),
        ({"top_p": 0.64}, P * [1, 1, 0, 0, 0]),
        ({"top_p": 0.001}, [1, 0, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, P * [1, 1, 0, 0, 0]),
        ({"banned": "ac?"}, P * [0, 1, 0, 1, 1]),
    ],
    ids=str,
)
def test_sample_frequencies_match_the_expected_distribution(settings, expected):
    ids, mask = get_unigram_model().generate_ids(["a"] * 50, 100, **settings)
    frequencies = np.bincount(ids.ravel(), minlength=6) / ids.size
    expected = np.append(0, expected) / np.sum(expected)
    assert mask.all()
    assert (abs(frequencies - expected) <= 4 * np.sqrt(expected * (1 - expected) / ids.size)).all()


def test_allow_unknown_permits_sampling_unk():
    assert get_unigram_model().generate("a", 2, temperature=0, allow_unknown=True) == "UNKUNK"


def test_repetition_penalty_applies_to_prompt_and_generated_tokens():
    assert get_unigram_model().generate(["b", "ac"], 5, temperature=0, repetition_penalty=10) == ["acdea", "bdeaa"]


def test_stop_token_ends_only_its_own_sequence():
    texts = get_unigram_model().generate(["a"] * 50, 100, stop=["d", "e"])
    assert all(text[-1] in "de" and not set(text[:-1]) & set("de") for text in texts)
    assert len(set(map(len, texts))) > 3


def test_seed_is_reproducible_and_does_not_advance_the_global_generator():
    texts = [get_random_model().generate("a", 30, temperature=3, seed=seed) for seed in (1, 1, 2, None, None)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4
    nnlib.seed(0)
    assert get_random_model().generate("a", 30, temperature=3) == texts[3]


def test_list_constraint_restricts_each_position():
    assert get_unigram_model().generate("a", 4, temperature=0, constraint=["de", None, ["c"], "e?"]) == "dace"


def test_array_constraint_restricts_each_sequence():
    constraint = np.eye(6, dtype=bool)[[[1, 2], [5, 4]]]
    assert get_unigram_model().generate(["a", "a"], 2, constraint=constraint) == ["ab", "ed"]


def test_graph_constraint_receives_the_generated_ids():
    def forbid_repeats(position, ids):
        return T.neq(T.arange(6), ids[:, :, None]).all(axis=1)

    assert all(
        sorted(text) == list("abcde") for text in get_unigram_model().generate(["a"] * 9, 5, constraint=forbid_repeats)
    )


def test_words_are_joined_by_spaces():
    model = LanguageModel(Vocabulary(["to", "be", "\n"], "word"), dim=2)
    assert model.generate("to be", 4, constraint=["to", "be", "\n", "be"]) == "to be\nbe"
    assert model.vocabulary.encode("to be\nbe").tolist() == [1, 2, 3, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompts": "a雨"}, "'雨' is not in the vocabulary"),
        ({"prompts": []}, "one or more"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"stop": "ab"}, "'ab'"),
        ({"banned": "abcde"}, "banned"),
        ({"constraint": ["a", "b", ""]}, "No token is allowed at position 2"),
        ({"constraint": ["a"]}, r"\(3, 6\).*\(1, 6\)"),
    ],
)
def test_invalid_sampling_option_raises(settings, message):
    with pytest.raises(ValueError, match=message):
        get_unigram_model().generate(**{"prompts": "a", "length": 3, **settings})


def test_non_string_banned_token_raises():
    with pytest.raises(TypeError, match="must be strings"):
        get_unigram_model().generate("a", 3, banned=[1])


def test_nan_logits_raise():
    model = LanguageModel(Vocabulary("abcde"), dim=2)
    model[-1].b.set_value(np.full(6, np.nan))
    with pytest.raises(ValueError, match="NaN"):
        model.generate("a", 3)


class ScaledSequential(Sequential):
    def apply(self, x, mask=None):
        return 10 * super().apply(x, mask)


@pytest.mark.parametrize(
    ("hidden_layer", "error_type", "message"),
    [
        (GRU(2, 1, bidirectional=True), ValueError, "bidirectional"),
        (GRU(2, 2).apply, ValueError, "restart"),
        (ScaledSequential(GRU(2, 2)), TypeError, "must also override unroll"),
    ],
)
def test_lanes_reject_a_model_that_cannot_carry_state(hidden_layer, error_type, message):
    with pytest.raises(error_type, match=message):
        nnlib.evaluate(Sequential(Embedding(3, 2), hidden_layer, Logistic(2, 3)), Lanes([1, 2, 0]))


def test_lane_padding_does_not_change_the_penalty():
    def train_model(steps):
        nnlib.seed(0)
        model = LanguageModel(Vocabulary("abc"), dim=4)
        settings = {"optimizer": nnlib.optimizers.sgd}
        nnlib.fit(model, Lanes([1, 2, 3], 1, steps), penalty=nnlib.costs.logit_variance_penalty, **settings)
        return flatten_weights(model)

    np.testing.assert_allclose(train_model(16), train_model(3), atol=1e-7)
