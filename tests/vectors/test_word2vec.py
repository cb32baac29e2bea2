import threading

import numpy as np
import pytensor.tensor as T
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import draw_normal, evaluate_graph, get_data_directory

from nnlib.layers import SkipGram
from nnlib.text import Corpus
from nnlib.vectors import WordVectors, train
from nnlib.vectors.cpu_trainer import BlockReader, CpuTrainer, build_alias_table
from nnlib.vectors.encoded_corpus import END, EncodedCorpus

pytestmark = pytest.mark.multicore

DIM = 20  # the kernel is compiled for each `dim`, so all tests use `DIM`


def make_topic_sentences(n=2000, seed=0):
    """Return `n` sentences. Each word is prefixed with the topic of its sentence, a letter from "a" to "d"."""
    rng = np.random.default_rng(seed)
    return [[f"{letter}{word}" for word in rng.integers(0, 10, 8)] for letter in rng.choice(list("abcd"), n)]


def make_single_negative_trainer(cbow):
    trainer = CpuTrainer(np.eye(6)[5], DIM, window=1, negatives=5, cbow=cbow)
    trainer.inputs[:] = draw_normal(6, DIM) / 2
    trainer.outputs[:] = draw_normal(6, DIM, seed=1)
    return trainer


@pytest.mark.parametrize(
    ("ids", "contexts"), [([1, 0, 2], [1, 2]), ([3, 0, 3], [3, 3]), ([END, 0, 4], [4]), ([1, 5], [1])]
)
def test_skip_gram_step_matches_the_gradient_of_the_graph_layer(ids, contexts):
    trainer = make_single_negative_trainer(cbow=False)
    layer = SkipGram(6, DIM, "negative_sampling")
    layer.embedding.W.set_value(trainer.inputs)
    layer.output.W.set_value(trainer.outputs)
    cost = len(contexts) * layer.cost(contexts, [ids[1]] * len(contexts), noise=[5] * 5)
    expected, *expected_weights = evaluate_graph(
        [cost, *(p - 0.01 * g for p, g in zip(layer.params, T.grad(cost, layer.params), strict=True))]
    )
    assert trainer.train_block(np.int32(ids), range(1, 2), [0.01, 0.01], 0) == (
        pytest.approx(expected, rel=1e-5),
        len(contexts),
    )
    np.testing.assert_allclose([trainer.inputs, trainer.outputs], expected_weights, atol=1e-6)


def test_cbow_step_updates_each_context_with_the_gradient_of_the_mean():
    trainer = make_single_negative_trainer(cbow=True)
    inputs = trainer.inputs.copy()
    outputs = trainer.outputs.copy()
    hidden = inputs[[1, 2]].mean(axis=0)
    positive_probability, negative_probability = 1 / (1 + np.exp(-outputs[[0, 5]] @ hidden))
    inputs[[1, 2]] += 0.1 * ((1 - positive_probability) * outputs[0] - 5 * negative_probability * outputs[5])
    outputs[[0, 5]] += 0.1 * np.outer([1 - positive_probability, -5 * negative_probability], hidden)
    loss = -np.log(positive_probability) - 5 * np.log(1 - negative_probability)
    assert trainer.train_block(np.int32([1, 0, 2]), range(1, 2), [0.1, 0.1], 0) == (pytest.approx(loss, rel=1e-5), 1)
    np.testing.assert_allclose([trainer.inputs, trainer.outputs], [inputs, outputs], atol=1e-5)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 20))
def test_blocks_cover_every_position_and_windows_stay_within_documents(lengths, block_size):
    corpus = EncodedCorpus(Corpus([["a"] * n for n in lengths]))
    counts = np.array([sum(lengths)])
    trainer = CpuTrainer(counts, DIM, window=1, negatives=5, cbow=False)
    reader = BlockReader(corpus, ["a"], counts, sample=0)
    pair_counts = [
        trainer.train_block(*reader.read_block(start, start + block_size, 0), [0, 0], 0)[1]
        for start in range(0, corpus.length, block_size)
    ]
    corpus.close()
    assert sum(pair_counts) == sum(2 * (n - 1) for n in lengths)


def test_subsampling_matches_the_keep_probability():
    corpus = EncodedCorpus(Corpus([["a"] * 90_000 + ["b"] * 10_000 + ["rare"]]))
    counts = np.array([90_000, 10_000])
    ids, _ = BlockReader(corpus, ["a", "b"], counts, sample=0.009).read_block(0, corpus.length, 0)
    corpus.close()
    assert np.bincount(ids[:-1]) / counts == pytest.approx([0.1 + 0.01, 0.3 + 0.09], rel=0.05)


def test_window_size_is_uniformly_distributed():
    ids = np.zeros(14_000, np.int32)
    trainer = CpuTrainer(np.array([len(ids)]), DIM, window=5, negatives=5, cbow=False)
    _, pair_count = trainer.train_block(ids, range(len(ids)), [0, 0], 0)
    assert pair_count / len(ids) == pytest.approx(2 * np.mean([1, 2, 3, 4, 5]), rel=0.02)


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=30).filter(any))
def test_alias_table_reproduces_the_distribution(weights):
    thresholds, _, aliases = build_alias_table(np.array(weights, float)).T
    probabilities = thresholds / 2**32 + np.bincount(aliases, 1 - thresholds / 2**32, len(weights))
    np.testing.assert_allclose(probabilities / len(weights), np.divide(weights, sum(weights)), atol=1e-8)


@pytest.mark.parametrize("settings", [{}, {"cbow": True}, {"threads": 64}], ids=str)
def test_words_of_one_topic_become_neighbours(settings):
    vectors = train(iter(make_topic_sentences()), DIM, sample=0, **settings)
    assert len(vectors) == 40
    assert all(other[0] == token[0] for token in vectors for other, _ in vectors.neighbours(token, 9))
    assert 6 * np.log(2) > vectors.losses[0] > vectors.losses[-1]


def test_single_thread_training_is_reproducible_from_a_file_or_lists(tmp_path):
    (tmp_path / "text").write_text("\n".join(map(" ".join, make_topic_sentences())))
    runs = [
        train(source, DIM, threads=1, seed=seed).vectors
        for source, seed in ((make_topic_sentences(), 1), (tmp_path / "text", 1), (make_topic_sentences(), 2))
    ]
    np.testing.assert_array_equal(runs[0], runs[1])
    assert (runs[0] != runs[2]).all()


def test_training_resumes_from_vectors_matched_by_token():
    first = train([*make_topic_sentences(), *[["only", "before"]] * 5], DIM, sample=0)
    reversed_vectors = WordVectors(first.tokens[::-1], first.vectors[::-1], outputs=first.outputs[::-1])
    second = train(
        [*make_topic_sentences(seed=1), *[["new", "word"]] * 5],
        start=reversed_vectors,
        sample=0,
        epochs=1,
        learning_rate=1e-5,
    )
    assert second.losses[0] == pytest.approx(first.losses[-1], rel=0.05)
    assert set(second) == {*first, "new", "word"}
    np.testing.assert_allclose(second[first.tokens], first.vectors, atol=0.01)


def test_start_tokens_are_exempt_from_min_count():
    start = WordVectors(["a", "b"], draw_normal(2, DIM))
    assert (train([["a", "b"]] * 2, start=start)[["a", "b"]] != start.vectors).all()


@pytest.mark.parametrize("probabilities", [[0.25] * 4, [0.9, 0.05, 0.05]])
def test_small_vocabulary_with_a_wide_window_does_not_diverge(probabilities):
    text = np.random.default_rng(0).choice(list("ACGT")[: len(probabilities)], 20_000, p=probabilities).tolist()
    assert max(train([text], DIM, window=50, threads=1).losses) < 6 * np.log(2)


def test_keyboard_interrupt_stops_all_threads():
    def raise_interrupt(epoch, loss):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(make_topic_sentences(), DIM, epochs=1000, on_epoch=raise_interrupt)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ThreadPool")]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ([["three", "short", "words"]], {}, "min_count=5"),
        ([["alone"]] * 9, {}, "unit='char'"),
        (make_topic_sentences(), {"window": 0}, "window"),
        (make_topic_sentences(), {"start": WordVectors("a", [[1]])}, "1 dimensions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_corpus_or_option_raises(source, settings, message):
    with pytest.raises(ValueError, match=message):
        train(source, DIM, **settings)


def test_divergence_raises():
    with pytest.raises(FloatingPointError, match="diverged"):
        train(make_topic_sentences(), DIM, learning_rate=50, sample=0)


def test_song_ci_neighbours_are_in_the_same_category_with_64_threads():
    vectors = train(Corpus(get_data_directory("songci") / "songci.txt"), window=1, epochs=20, max_size=5000, threads=64)
    for token, category in {"三": "一二两四五六七八九十", "绿": "红翠碧青黄紫白", "秋": "春夏冬"}.items():
        assert {other for other, _ in vectors.neighbours(token, 5, limit=1000)} & set(category)
