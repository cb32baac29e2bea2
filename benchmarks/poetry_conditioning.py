"""The effect of `--theme` and of the look-ahead of `--acrostic`: python benchmarks/poetry_conditioning.py [DIR]."""

import argparse
import math
from collections import Counter

import numpy as np
from scipy.special import log_softmax

import nnlib
from nnlib.poetry import Poet, write_poems
from nnlib.poetry.hints import insert_hints, is_hint, label_classical_rhymes
from nnlib.poetry.poet import CANDIDATE_COUNT, LOOKAHEAD_CANDIDATE_COUNT
from nnlib.poetry.themes import Theme, extract_words, load_associations
from nnlib.poetry.training_data import split_poems
from nnlib.poetry.user_text import UserText
from nnlib.poetry.verse import is_ideograph
from nnlib.text import pad

KEYWORD_COUNT = 3
NEIGHBOUR_COUNT = 3
ACROSTICS = "生日快乐 新年快乐 我喜欢你 工作顺利 身体健康 学业有成 恭喜发财 万事如意 一路平安 天天开心".split()  # noqa: SIM905
ACROSTIC_TUNES = ["浣溪沙", "七绝"]


def extract_keywords(poem, poem_counts, vocabulary):
    """Return up to `KEYWORD_COUNT` two-character words of `poem` with the highest TF-IDF and disjoint characters."""
    counts = Counter(word for word in extract_words(poem) if len(word) == 2 and word in load_associations())
    keywords = []
    for word in sorted(counts, key=lambda word: counts[word] * np.log((1 + poem_counts[word]) / poem_counts[""])):
        is_word = poem_counts[word] >= 20 and all(character in vocabulary for character in word)
        if is_word and set(word).isdisjoint("".join(keywords)):
            keywords.append(word)
    return keywords[:KEYWORD_COUNT]


def compute_log_probabilities(poet, token_lists):
    """Yield the token ids and the per-position log-probabilities of each list in `token_lists`."""
    for start in range(0, len(token_lists), 20):
        rows = [poet.model.vocabulary.encode(["\n", "\n", *tokens]) for tokens in token_lists[start : start + 20]]
        # Pad to a multiple of 128 tokens, to limit the number of recompilations.
        ids, _ = pad(rows, 128 * math.ceil(max(map(len, rows)) / 128))
        for row, probabilities in zip(rows, nnlib.predict(poet.model, ids), strict=True):
            yield row[2:], np.log(probabilities[1 : len(row) - 1] + 1e-30)


def measure_theme_loss(poet, poems, keyword_lists):
    """Print the loss of the held-out `poems` with and without `keyword_lists` as their themes."""
    vocabulary = poet.model.vocabulary
    rows = []
    results = compute_log_probabilities(poet, [[*poem, "\n", "\n"] for poem in poems])
    for poem, keywords, (ids, log_p) in zip(poems, keyword_lists, results, strict=True):
        theme = Theme(keywords, vocabulary, sum(map(is_ideograph, poem.partition("\n")[2])))
        start = poem.index("\n") + 1
        bias = np.zeros_like(log_p)
        for index in range(start, len(poem)):
            bias[index] = theme.get_bias(ids[None, start:index])[0]
        positions = np.arange(len(ids))
        is_keyword = np.isin(ids, vocabulary.encode("".join(keywords)))
        rows.append([-log_p[positions, ids], -log_softmax(log_p + bias, axis=1)[positions, ids], is_keyword])
    plain, themed, is_keyword = np.concatenate(rows, axis=1)
    print(f"Loss of {len(poems)} poems: {plain.mean():.3f} without the theme, {themed.mean():.3f} with it")
    print(f"Except the keywords: {plain[is_keyword == 0].mean():.3f} and {themed[is_keyword == 0].mean():.3f}")


def measure_theme_appearance(poet, poems, keyword_lists):
    """Print the fraction of keywords that occur in generated poems, with and without a theme.

    Approximate matches reverse the keyword, or replace one character with a nearest neighbour in the embedding.
    """
    vocabulary = poet.model.vocabulary
    tokens = np.array([token for token in vocabulary if is_ideograph(token)])
    embedding = poet.model[0].W.get_value()[vocabulary.encode(tokens.tolist())]
    vectors = nnlib.vectors.WordVectors(tokens.tolist(), embedding - embedding.mean(axis=0))
    catalog = poet.get_catalog()

    def list_variants(keyword):
        first, second = (
            [token for token, _ in vectors.neighbours(character, NEIGHBOUR_COUNT)] for character in keyword
        )
        return [
            keyword,
            keyword[::-1],
            *(token + keyword[1] for token in first),
            *(keyword[0] + token for token in second),
        ]

    for has_theme in (False, True):
        results = []
        for seed, (poem, keywords) in enumerate(zip(poems, keyword_lists, strict=True)):
            if tune := catalog.match_title(poem.partition("\n")[0]):
                (text,) = write_poems(tune.name, theme=" ".join(keywords) if has_theme else "", seed=seed, model=poet)
                is_near = [any(variant in text for variant in list_variants(keyword)) for keyword in keywords]
                results.append([np.mean([keyword in text for keyword in keywords]), np.mean(is_near), any(is_near)])
        exact, near, any_near = np.mean(results, axis=0)
        print(
            f"{len(results)} poems {'with' if has_theme else 'without'} the theme: {exact:.0%} of the keywords appear, "
            f"{near:.0%} with neighbours; {any_near:.0%} of the poems have one"
        )


def measure_acrostics(poet):
    """Print the mean loss of the acrostic characters, excluding the first, and of the non-acrostic characters."""
    catalog = poet.get_catalog()
    vocabulary = poet.model.vocabulary
    for candidate_count in (1, CANDIDATE_COUNT, LOOKAHEAD_CANDIDATE_COUNT):
        rng = np.random.default_rng(0)
        initial_losses = []
        other_losses = []
        for name in ACROSTIC_TUNES:
            tune = catalog.tunes[name]
            texts = [
                next(poet.iter_poems(tune, 1, rng, UserText(acrostic=words), candidate_count=candidate_count))
                for words in ACROSTICS
            ]
            token_lists = [insert_hints(f"{name}\n{text}", label_classical_rhymes) for text in texts]
            token_lists = [[t for t in tokens if t in vocabulary or not is_hint(t)] for tokens in token_lists]
            for tokens, (ids, log_p) in zip(token_lists, compute_log_probabilities(poet, token_lists), strict=True):
                losses = -log_p[np.arange(len(ids)), ids][[is_ideograph(token) for token in tokens]][len(name) :]
                initial_indices = tune.select_forms()[0].line_starts[:4]
                initial_losses += list(losses[initial_indices[1:]])
                other_losses += list(np.delete(losses, initial_indices))
        print(
            f"{candidate_count} candidates: acrostic {np.mean(initial_losses):.2f}, others {np.mean(other_losses):.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", metavar="DIR", help="default: the bundled model")
    parser.add_argument("--count", type=int, default=100, metavar="N", help="poems to generate with each setting")
    parser.add_argument("--validation", action="store_true", help="use the validation set instead of the test set")
    args = parser.parse_args()
    poet = Poet.load(args.model)
    training, validation, test = split_poems(nnlib.datasets.song_ci())
    poem_counts = Counter(word for poem in training for word in {"", *extract_words(poem)})
    held_out = validation if args.validation else test
    pairs = [
        (poem, words) for poem in held_out if (words := extract_keywords(poem, poem_counts, poet.model.vocabulary))
    ]
    measure_theme_loss(poet, *zip(*pairs, strict=True))
    measure_theme_appearance(poet, *zip(*pairs[:: len(pairs) // args.count][: args.count], strict=True))
    measure_acrostics(poet)


if __name__ == "__main__":
    main()
