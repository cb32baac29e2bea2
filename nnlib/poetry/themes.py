"""Theme conditioning, by a logit bias on the keywords and on the characters that co-occur with them."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from nnlib.poetry.rhyme_books import read_data_file
from nnlib.poetry.verse import IDEOGRAPHS, parse_poem
from nnlib.text import Vocabulary

MAX_KEYWORD_COUNT = 16
ASSOCIATION_STRENGTH = 0.8
#: Until a keyword is generated, its first character is biased to have this expected occurrence count in the poem.
EXPECTED_KEYWORD_COUNT = 2.0
MIN_KEYWORD_BIAS = 0.5
CONTINUATION_BIAS = 4.5  # the logit bias of a keyword's second character, directly after its first character

# Matches grammatical particles between keywords, such as 的 in 秋天的思念.
_PARTICLE_PATTERN = r"的|(?<=\w\w)[和与及之](?=\w)"
_MIN_POEM_COUNT = 60  # the minimum weighted document frequency for a word to have associations
_MAX_WORD_COUNT = 14_000
_MIN_COHESION = 3  # the minimum ratio of a bigram's frequency to its expected frequency under independence
_ASSOCIATION_COUNT = 32  # the maximum number of associated characters per word
_PSEUDO_COUNT = 8


class Associations(NamedTuple):
    """The `characters` that co-occur with a word, and their `weights`.

    Each weight is one digit: 4 times the log frequency ratio, capped at 9.
    """

    characters: str
    weights: str


@cache
def load_associations() -> dict[str, Associations]:
    return {word: Associations(*record) for word, record in read_data_file("themes").items()}


def extract_words(poem: str) -> list[str]:
    """Return the character unigrams and bigrams within the clauses of `poem`."""
    runs = [run for clause in parse_poem(poem)[1] for run in re.findall(f"[{IDEOGRAPHS}]+", clause.text)]
    return [word for run in runs for word in (*run, *map("".join, pairwise(run)))]


def learn_associations(poems: Sequence[str], poem_weights: Sequence[float]) -> dict[str, Associations]:
    """Map each frequent word in `poems` to the characters that co-occur with it more often than by chance."""
    counts: Counter[str] = Counter()
    for poem, weight in zip(poems, poem_weights, strict=True):
        counts.update(dict.fromkeys(extract_words(poem), weight))
    total = sum(count for word, count in counts.items() if len(word) == 1)
    frequent_words = [word for word, count in counts.most_common() if count >= _MIN_POEM_COUNT]
    characters = [word for word in frequent_words if len(word) == 1]
    pairs = [
        word
        for word in frequent_words
        if len(word) == 2 and counts[word] * total >= _MIN_COHESION * counts[word[0]] * counts[word[1]]
    ]
    words = [*characters, *pairs][:_MAX_WORD_COUNT]
    word_indices = {word: index for index, word in enumerate(words)}
    rows = [sorted({word_indices[word] for word in extract_words(poem) if word in word_indices}) for poem in poems]
    offsets = np.cumsum([0, *map(len, rows)])
    incidence = scipy.sparse.csr_array(
        (np.ones(offsets[-1], np.float32), np.concatenate(rows), offsets), (len(poems), len(words))
    )
    weighted = incidence[:, : len(characters)] * np.asarray(poem_weights, np.float32)[:, None]
    observed_counts = (incidence.T @ weighted).toarray()
    frequencies = weighted.sum(axis=0) / weighted.sum()
    associations = {}
    for word, observed in zip(words, observed_counts, strict=True):
        log_ratios = np.log((observed + _PSEUDO_COUNT) / (observed.sum() * frequencies + _PSEUDO_COUNT))
        log_ratios[[word_indices[character] for character in word]] = 0
        weights = np.minimum(np.round(4 * log_ratios), 9).astype(int)
        indices = [
            index for index in np.argsort(-np.sqrt(observed) * log_ratios)[:_ASSOCIATION_COUNT] if weights[index] > 0
        ]
        associations[word] = Associations(
            "".join(characters[index] for index in indices), "".join(map(str, weights[indices]))
        )
    return associations


def _split_phrase(phrase: str) -> list[str]:
    """Split `phrase` into words of two characters. If its length is odd, one word has a single character."""
    if len(phrase) % 2 == 0:
        return re.findall("..", phrase)
    splits = [
        [*_split_phrase(phrase[:index]), phrase[index], *_split_phrase(phrase[index + 1 :])]
        for index in range(len(phrase) - 1, -1, -2)
    ]
    return max(splits, key=lambda words: sum(word in load_associations() for word in words))


def split_keywords(theme: str) -> list[str]:
    """Split `theme` into keywords of one or two characters, at spaces, punctuation and particles."""
    phrases = re.findall(f"[{IDEOGRAPHS}]+", re.sub(_PARTICLE_PATTERN, " ", theme))
    keywords = [word for phrase in phrases for word in _split_phrase(phrase)]
    keywords = list(dict.fromkeys(keywords))
    if not 1 <= len(keywords) <= MAX_KEYWORD_COUNT:
        raise ValueError(
            f"theme must have 1 to {MAX_KEYWORD_COUNT} Chinese words, but {theme[:40]!r} has {len(keywords)}."
        )
    return keywords


class Theme:
    """The logit bias for one- or two-character `keywords` in a poem of `poem_length` characters."""

    def __init__(self, keywords: Sequence[str], vocabulary: Vocabulary, poem_length: int) -> None:
        if unknown := [character for character in "".join(keywords) if character not in vocabulary]:
            raise ValueError(f"The model does not know the character {unknown[0]} of the theme.")
        self._keyword_ids = [vocabulary.encode(keyword) for keyword in keywords]
        self._association_bias = np.zeros(len(vocabulary), np.float32)
        associations = load_associations()
        for keyword in keywords:
            words = [keyword] if keyword in associations else list(keyword)
            for characters, weights in (associations[word] for word in words if word in associations):
                self._association_bias[vocabulary.encode(characters)] += np.array([*weights], int) / 4 / len(words)
        self._association_bias *= ASSOCIATION_STRENGTH / np.sqrt(len(keywords))
        self._association_bias[0] = 0  # id 0 is the `UNK` token
        counts = np.ones(len(vocabulary)) if vocabulary.counts is None else vocabulary.counts + 1
        expected_counts = poem_length * counts / counts.sum()
        self._start_bias = np.maximum(np.log(EXPECTED_KEYWORD_COUNT / expected_counts), MIN_KEYWORD_BIAS)

    def get_bias(self, ids: NDArray) -> NDArray[np.float32]:
        """Return the bias for the token after each row of `ids`."""
        bias = np.tile(self._association_bias, (len(ids), 1))
        for first, *rest in self._keyword_ids:
            matches = ids == first
            if rest:
                is_missing = ~(matches[:, :-1] & (ids[:, 1:] == rest[0])).any(axis=1)
                bias[is_missing & matches[:, -1:].any(axis=1), rest[0]] += CONTINUATION_BIAS
            else:
                is_missing = ~matches.any(axis=1)
            bias[is_missing, first] += self._start_bias[first]
        return bias
