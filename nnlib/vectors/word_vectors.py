"""Word vectors and similarity queries."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnlib._utils.validation import check_int
from nnlib.layers import Embedding
from nnlib.random import NumpyRNG
from nnlib.text.token_index import TokenIndex

type Neighbours = list[tuple[str, float]]

_SCORES_PER_BLOCK = 2**22


def normalize_rows(vectors: NDArray) -> NDArray:
    """Return `vectors` with unit L2 norm along the last axis. Zero vectors are unchanged."""
    return vectors / np.maximum(np.sqrt(np.einsum("...i,...i", vectors, vectors)), 1e-30)[..., None]


def iter_score_blocks(queries: NDArray, rows: NDArray) -> Iterator[tuple[int, NDArray]]:
    """Yield the start index of each block of `queries`, and its dot products with all `rows`."""
    block_size = max(_SCORES_PER_BLOCK // len(rows), 16)
    for start in range(0, len(queries), block_size):
        yield start, queries[start : start + block_size] @ rows.T


class WordVectors(TokenIndex):
    """A vector for each token, with queries by cosine similarity.

    `vectors[token]` returns an array of shape (dim,), and `vectors[tokens]` an array of shape (len(tokens), dim).

    Parameters
    ----------
    tokens : iterable of str
        Unique tokens, in row order.
    vectors : array of shape (tokens, dim)
        The vectors, which must be finite. They are copied.
    outputs : array of shape (tokens, dim), optional
        The output embedding matrix of word2vec, which `train(start=...)` needs to resume exactly.
    losses : iterable of float
        The mean loss of each training epoch.

    Attributes
    ----------
    tokens, ids
        The token of each row, and the row of each token.
    vectors
        A read-only float32 array of shape (tokens, dim).
    outputs, losses
        The constructor arguments, which `train` provides.

    Examples
    --------
    >>> vectors = WordVectors(["king", "queen", "man", "woman"], [[2, 1], [2, -1], [0, 1], [0, -1]])
    >>> vectors.analogy("man", "king", "woman")[0][0]
    'queen'
    """

    def __init__(
        self,
        tokens: Iterable[str],
        vectors: ArrayLike,
        *,
        outputs: ArrayLike | None = None,
        losses: Iterable[float] = (),
    ) -> None:
        super().__init__(tokens)
        self.vectors = np.array(vectors, np.float32, order="C")
        self.outputs = None if outputs is None else np.array(outputs, np.float32)
        self.losses = list(losses)
        if self.vectors.ndim != 2 or len(self.vectors) != len(self.tokens) or not self.vectors.size:
            raise ValueError(
                f"Expected non-empty vectors of shape ({len(self.tokens)}, dim), but got {self.vectors.shape}."
            )
        if not (is_finite := np.isfinite(self.vectors).all(axis=1)).all():
            raise ValueError(f"The vector of {self.tokens[is_finite.argmin()]!r} contains NaN or infinity.")
        self.vectors.flags.writeable = False  # a write would invalidate the cached `unit_vectors`

    @property
    def dim(self) -> int:
        """The vector size."""
        return self.vectors.shape[1]

    @cached_property
    def unit_vectors(self) -> NDArray:
        """The vectors normalized to unit L2 norm, of shape (tokens, dim)."""
        return normalize_rows(self.vectors)

    @cached_property
    def _search_matrix(self) -> NDArray:
        """`unit_vectors` in column-major order, which BLAS multiplies by a single query up to a third faster."""
        return np.asfortranarray(normalize_rows(self.vectors))

    def __getitem__(self, tokens: str | Sequence[str]) -> NDArray:
        return self.vectors[
            self._get_row(tokens) if isinstance(tokens, str) else [self._get_row(token) for token in tokens]
        ]

    def __repr__(self) -> str:
        return f"WordVectors({len(self)} tokens, {self.dim} dimensions)"

    def similarity(self, first: str, second: str) -> float:
        """Return the cosine similarity of two tokens.

        Parameters
        ----------
        first, second : str
            The tokens.

        Returns
        -------
        float
            `u · v / (‖u‖ ‖v‖)` for their vectors u and v, or 0 if either is zero.
        """
        return float(np.dot(*normalize_rows(self[first, second])))

    def neighbours(
        self, query: str | Sequence[str] | NDArray, k: int = 10, limit: int | None = None
    ) -> Neighbours | list[Neighbours]:
        """Return the `k` tokens most similar to a query. A query token is excluded from its own results.

        Parameters
        ----------
        query : str, sequence of str or array of shape (dim,)
            A token, a batch of tokens, or a vector. A batch is several times faster than one call per token.
        k : int
            The maximum number of results per query.
        limit : int, optional
            Restricts the search to the first `limit` tokens, which excludes the noisy vectors of rare tokens.

        Returns
        -------
        list of (str, float)
            Tokens with their cosine similarities, in descending order. A batch returns one such list per token.
        """
        if len(query) and not isinstance(query[0], str):
            vector = np.asarray(query, np.float32)
            if vector.shape != (self.dim,) or not np.isfinite(vector).all():
                raise ValueError(
                    f"Expected a finite vector of shape ({self.dim},), but got one of shape {vector.shape}."
                )
            return self._find_nearest(vector[None], [[]], k, limit)[0]
        rows = [self._get_row(token) for token in ([query] if isinstance(query, str) else query)]
        results = self._find_nearest(self.vectors[rows], [[row] for row in rows], k, limit)
        return results[0] if isinstance(query, str) else results

    def analogy(self, a: str, b: str, c: str, k: int = 1) -> Neighbours:
        """Answer "a is to b as c is to ?" with the tokens most similar to b - a + c, for normalized vectors.

        Parameters
        ----------
        a, b, c : str
            The tokens of the question, which are excluded from the results.
        k : int
            The maximum number of results.

        Returns
        -------
        list of (str, float)
            Tokens with their cosine similarities, in descending order.
        """
        rows = [self._get_row(token) for token in (a, b, c)]
        return self._find_nearest(np.array([[-1, 1, 1]], np.float32) @ self._search_matrix[rows], [rows], k)[0]

    def embedding(self, vocabulary: Iterable[str], **settings: Any) -> Embedding:
        """Create an `Embedding` layer initialized with these vectors.

        A token without a vector is initialized from a normal distribution with the per-dimension mean and standard
        deviation of the vectors.

        Parameters
        ----------
        vocabulary : Vocabulary, iterable of str or mapping of str to int
            The tokens of the layer in id order, or a mapping from tokens to ids.
        **settings
            Keyword arguments of `Embedding`.

        Returns
        -------
        Embedding
            A layer whose matrix has shape (len(vocabulary), dim).
        """
        tokens = list(vocabulary)
        if isinstance(vocabulary, Mapping):
            tokens.sort(key=vocabulary.__getitem__)
            if [vocabulary[token] for token in tokens] != list(range(len(tokens))):
                raise ValueError(f"vocabulary must map its tokens to distinct ids from 0 to {len(tokens) - 1}.")
        if not any(token in self for token in tokens):
            raise ValueError(
                f"None of the {len(tokens)} tokens has a vector. The first tokens with vectors are {self.tokens[:5]}."
            )
        table = NumpyRNG.get_rng().normal(self.vectors.mean(axis=0), self.vectors.std(axis=0), (len(tokens), self.dim))
        self.copy_rows(tokens, table)
        return Embedding(len(tokens), self.dim, W=table, **settings)

    def copy_rows(self, tokens: Sequence[str], table: NDArray, outputs: NDArray | None = None) -> None:
        """Copy the vector of `tokens[i]` to `table[i]`. Rows of tokens without a vector are unchanged.

        Parameters
        ----------
        tokens : sequence of str
            The token of each destination row.
        table : array of shape (len(tokens), dim)
            The destination of the vectors, modified in place.
        outputs : array of shape (len(tokens), dim), optional
            The destination of `self.outputs`, if `self.outputs` is not None.
        """
        ids = self.ids
        target_rows = [row for row, token in enumerate(tokens) if token in ids]
        source_rows = [ids[tokens[row]] for row in target_rows]
        table[target_rows] = self.vectors[source_rows]
        if outputs is not None and self.outputs is not None:
            outputs[target_rows] = self.outputs[source_rows]

    def with_the_rest_of(self, other: "WordVectors") -> "WordVectors":
        """Return the union of these vectors and `other`.

        Parameters
        ----------
        other : WordVectors
            Vectors with the same `dim`. For a token that is in both, the vector of `self` takes precedence.

        Returns
        -------
        WordVectors
            The tokens of `self`, followed by the tokens that are only in `other`.
        """
        tokens = [*self.tokens, *(token for token in other if token not in self)]
        vectors, outputs = np.zeros((2, len(tokens), self.dim), np.float32)
        for source in (other, self):
            source.copy_rows(tokens, vectors, outputs)
        return WordVectors(tokens, vectors, outputs=outputs, losses=self.losses)

    def _get_row(self, token: str) -> int:
        if not isinstance(token, str):
            raise TypeError(f"A token must be a string, but got {token!r}.")
        if token not in self.ids:
            close_matches = difflib.get_close_matches(token, self.tokens[:20_000], 3)
            raise KeyError(
                f"{token!r} has no vector." + (f" Similar tokens: {close_matches}." if close_matches else "")
            )
        return self.ids[token]

    def _find_nearest(
        self, queries: NDArray, excluded_rows: list[list[int]], k: int, limit: int | None = None
    ) -> list[Neighbours]:
        candidates = self._search_matrix[: None if limit is None else check_int("limit", limit)]
        k = min(check_int("k", k), len(candidates))
        results = []
        for start, block in iter_score_blocks(normalize_rows(queries), candidates):
            for scores, rows in zip(block, excluded_rows[start : start + len(block)], strict=True):
                scores[[row for row in rows if row < len(scores)]] = -np.inf
                # The k-th largest segment maximum is a lower bound on the top k scores, so few scores need sorting.
                segment_starts = np.arange(0, len(scores), max(len(scores) // (4 * k), 1))
                segment_maxima = np.maximum.reduceat(scores, segment_starts)
                top_rows = np.flatnonzero(scores >= max(np.partition(segment_maxima, -k)[-k], -2))
                top_rows = top_rows[np.argsort(-scores[top_rows], kind="stable")[:k]]
                top_tokens = [self.tokens[row] for row in top_rows.tolist()]
                results.append(list(zip(top_tokens, scores[top_rows].tolist(), strict=True)))
        return results
