"""The analogy and word similarity benchmarks. They follow gensim's conventions, so the scores are comparable.

Only the first `limit` tokens are used, matching is case-insensitive, and a question with any other token is skipped.
"""

import unicodedata
from typing import NamedTuple

import numpy as np

from nnlib._utils.files import PathLike
from nnlib._utils.validation import check_int
from nnlib.vectors.question_files import read_analogies, read_pairs
from nnlib.vectors.word_vectors import WordVectors, iter_score_blocks


class AnalogyScore(NamedTuple):
    accuracy: float
    answered: int
    skipped: int


class PairScore(NamedTuple):
    spearman: float
    pearson: float
    answered: int
    skipped: int


def _normalize_token(token: str) -> str:
    """Return the comparison key of `token`: upper case, in Unicode normal form NFC."""
    return unicodedata.normalize("NFC", token.upper())


def _index_normalized_tokens(vectors: WordVectors, limit: int) -> dict[str, int]:
    """Map each normalized token among the first `limit` tokens of `vectors` to its first row index."""
    tokens = vectors.tokens[: check_int("limit", limit)]
    return {_normalize_token(token): row for row, token in reversed(list(enumerate(tokens)))}


def evaluate_analogies(
    vectors: WordVectors, path: PathLike, limit: int = 300_000, encoding: str = "utf-8", *, errors: str = "strict"
) -> AnalogyScore:
    """Return the accuracy on analogy questions of the form "a is to b as c is to d".

    The prediction is the token, other than a, b and c, with the highest cosine similarity to b - a + c, where each
    vector is normalized.

    Parameters
    ----------
    vectors : WordVectors
        The vectors to evaluate.
    path : path
        A file of lines `a b c d`. Lines that begin with a colon are section headings.
    limit : int
        Only the first `limit` tokens of `vectors` are used. Matching is case-insensitive.
    encoding, errors : str
        The text encoding and the handler for decoding errors, as in `bytes.decode`.

    Returns
    -------
    AnalogyScore
        A named tuple of `accuracy`, the number of questions `answered`, and the number `skipped` because a word has no
        vector.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> vectors = nnlib.vectors.WordVectors(["king", "queen", "man", "woman"], [[2, 1], [2, -1], [0, 1], [0, -1]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "questions.txt")
    ...     _ = path.write_text("man king woman queen")
    ...     evaluate_analogies(vectors, path)
    AnalogyScore(accuracy=1.0, answered=1, skipped=0)
    """
    rows = _index_normalized_tokens(vectors, limit)
    questions = []
    skipped = 0
    for question_words in read_analogies(path, encoding, errors):
        words = [*map(_normalize_token, question_words)]
        if all(word in rows for word in words):
            questions.append([rows[word] for word in words])
        else:
            skipped += 1
    if not questions:
        raise ValueError(f"None of the {skipped} questions in {path} has vectors for all of its words.")
    question_rows = np.array(questions)
    unit_vectors = vectors.unit_vectors[:limit]
    canonical_rows = np.array([rows[_normalize_token(token)] for token in vectors.tokens[:limit]])
    variant_rows = np.flatnonzero(canonical_rows != np.arange(len(unit_vectors)))
    a, b, c, _ = question_rows.T
    correct_count = 0
    for start, scores in iter_score_blocks(unit_vectors[b] - unit_vectors[a] + unit_vectors[c], unit_vectors):
        # Exclude a, b, c and their case variants from the answers.
        block = question_rows[start : start + len(scores)]
        np.put_along_axis(scores, block[:, :3], -np.inf, axis=1)
        question_indices, variant_indices = np.nonzero((canonical_rows[variant_rows] == block[:, :3, None]).any(axis=1))
        scores[question_indices, variant_rows[variant_indices]] = -np.inf
        correct_count += int((canonical_rows[scores.argmax(axis=1)] == block[:, 3]).sum())
    return AnalogyScore(correct_count / len(question_rows), len(question_rows), skipped)


def evaluate_pairs(
    vectors: WordVectors,
    path: PathLike,
    limit: int = 300_000,
    encoding: str = "utf-8",
    *,
    errors: str = "strict",
    column: int | str | None = None,
) -> PairScore:
    """Return the correlation between cosine similarities and the human ratings of word pairs.

    Parameters
    ----------
    vectors : WordVectors
        The vectors to evaluate.
    path : path
        A file of lines `word word rating`, after an optional header and `#` comments.
    limit : int
        Only the first `limit` tokens of `vectors` are used. Matching is case-insensitive.
    encoding, errors : str
        The text encoding and the handler for decoding errors, as in `bytes.decode`.
    column : int or str, optional
        The zero-based index or the header name of the rating column. It is required if that column is ambiguous.

    Returns
    -------
    PairScore
        A named tuple of the `spearman` and `pearson` coefficients, the number of pairs `answered`, and the number
        `skipped` because a word has no vector.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> vectors = nnlib.vectors.WordVectors(["king", "queen", "man", "woman"], [[2, 1], [2, -1], [0, 1], [0, -1]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "pairs.txt")
    ...     _ = path.write_text("king queen 9\\nking man 5\\nking woman 1")
    ...     round(evaluate_pairs(vectors, path).spearman, 3)
    1.0
    """
    from scipy import stats  # imported lazily, because the import is slow

    rows = _index_normalized_tokens(vectors, limit)
    pairs = []
    skipped = 0
    for first_word, second_word, rating in read_pairs(path, column, encoding, errors):
        first = _normalize_token(first_word)
        second = _normalize_token(second_word)
        if first in rows and second in rows:
            pairs.append((rating, vectors.similarity(vectors.tokens[rows[first]], vectors.tokens[rows[second]])))
        else:
            skipped += 1
    if len(pairs) < 2:
        raise ValueError(
            f"Only {len(pairs)} of the {len(pairs) + skipped} pairs in {path} have vectors for both words."
        )
    columns = np.transpose(pairs)
    return PairScore(float(stats.spearmanr(*columns)[0]), float(stats.pearsonr(*columns)[0]), len(pairs), skipped)
