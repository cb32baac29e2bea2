"""The mapping between tokens and integer ids."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnlib._utils.validation import check_choice, check_int
from nnlib.saving import register
from nnlib.text.corpus import Corpus, TextChunk
from nnlib.text.token_counts import count_tokens, iter_id_blocks
from nnlib.text.token_index import TokenIndex, to_token_list

UNK = "UNK"
_CHUNK_PATTERN = re.compile(r".{1,65536}\S*", re.DOTALL)  # splits a long string at word boundaries


@register
class Vocabulary(TokenIndex):
    """A mapping between tokens and ids. Id 0 is `UNK`, which represents every out-of-vocabulary token.

    A vocabulary that is an attribute of a model is saved with the model.

    Parameters
    ----------
    tokens : iterable of str
        Unique tokens, in id order. `UNK` is prepended unless it is the first token.
    unit : {"char", "word"}
        The token type, as in `Corpus`.
    counts : array of shape (vocabulary,), optional
        The corpus count of each id, including `UNK`.
    end : sequence of str
        The tokens that terminate a document.

    Attributes
    ----------
    tokens : list of str
        The token of each id.
    counts : array of shape (vocabulary,) or None
        The corpus count of each id.
    unit, end
        The constructor arguments; `end` is a tuple.

    Examples
    --------
    >>> vocabulary = Vocabulary.from_corpus(Corpus(["abba", "bc"]), max_size=3)
    >>> vocabulary.tokens
    ['UNK', 'b', '\\n']
    >>> vocabulary.encode("cab")
    array([0, 0, 1], dtype=int32)
    """

    def __init__(
        self, tokens: Iterable[str], unit: str = "char", counts: ArrayLike | None = None, end: Sequence[str] = "\n"
    ) -> None:
        tokens = list(tokens)
        super().__init__(tokens if tokens[:1] == [UNK] else [UNK, *tokens])
        self.unit = check_choice("unit", unit, ["char", "word"])
        self.end = tuple(end)
        self.counts = None if counts is None else np.array(counts, np.int64)
        if self.counts is not None and self.counts.shape != (len(self),):
            raise ValueError(f"Got counts of shape {self.counts.shape} for {len(self)} tokens, UNK included.")

    @classmethod
    def from_corpus(cls, corpus: Corpus, max_size: int | None = None, min_count: int = 1) -> "Vocabulary":
        """Build a vocabulary from the token counts of a corpus.

        Parameters
        ----------
        corpus : Corpus
            The documents. The terminator `corpus.end` is counted after each document.
        max_size : int or None
            The maximum number of tokens, including `UNK`. None means no limit.
        min_count : int
            The minimum count of a token to include in the vocabulary.

        Returns
        -------
        Vocabulary
            The tokens by descending count, with ties sorted by token. `UNK` has the count of all excluded tokens.
        """
        if not isinstance(corpus, Corpus):
            raise TypeError(f"Expected a Corpus, but got a {type(corpus).__name__}. Write Corpus(source, unit=...).")
        return cls.from_counts(
            count_tokens(corpus.stream(corpus.end), corpus.unit), max_size, min_count, corpus.unit, corpus.end
        )

    @classmethod
    def from_counts(
        cls,
        counts: Mapping[str, int],
        max_size: int | None = None,
        min_count: int = 1,
        unit: str = "char",
        end: Sequence[str] = "\n",
    ) -> "Vocabulary":
        """Build a vocabulary from token counts.

        Parameters
        ----------
        counts : mapping of str to int
            The count of each token.
        max_size : int or None
            The maximum number of tokens, including `UNK`. None means no limit.
        min_count : int
            The minimum count of a token to include in the vocabulary.
        unit : {"char", "word"}
            The token type.
        end : sequence of str
            The tokens that terminate a document.

        Returns
        -------
        Vocabulary
            The tokens by descending count, with ties sorted by token. `UNK` has the count of all excluded tokens.
        """
        cls.check_limits(max_size, min_count)
        ranked = sorted(token for token, count in counts.items() if count >= min_count and token != UNK)
        # The sort is stable, so tokens with equal counts remain sorted by token.
        ranked.sort(key=counts.__getitem__, reverse=True)
        selected = ranked[: max_size and max_size - 1]
        if all(token in end for token in selected):
            max_count = max((count for token, count in counts.items() if token not in end), default=0)
            raise ValueError(
                f"No token remains with min_count={min_count} and max_size={max_size}: "
                f"the highest count is {max_count}."
            )
        selected_counts = [*map(counts.__getitem__, selected)]
        return cls(selected, unit, [sum(counts.values()) - sum(selected_counts), *selected_counts], end)

    @staticmethod
    def check_limits(max_size: int | None, min_count: int) -> None:
        """Raise unless `min_count` is an integer ≥ 1, and `max_size` is None or an integer ≥ 2.

        Parameters
        ----------
        max_size : int or None
            The maximum number of tokens, including `UNK`. None means no limit.
        min_count : int
            The minimum count of a token to include in the vocabulary.
        """
        check_int("min_count", min_count)
        if max_size is not None:
            check_int("max_size", max_size, minimum=2)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self)} tokens, unit={self.unit!r})"

    def encode(self, text: str | Sequence[str] | Corpus, *, strict: bool = False) -> NDArray[np.int32]:
        """Convert text to ids.

        Parameters
        ----------
        text : str, sequence of str or Corpus
            A string, a list of tokens, or a corpus. Each document of a corpus is followed by its terminator.
        strict : bool
            Whether an out-of-vocabulary token raises `ValueError` instead of mapping to `UNK`.

        Returns
        -------
        int32 array of shape (tokens,)
            The ids.
        """
        if isinstance(text, Corpus) and text.unit != self.unit:
            raise ValueError(f"The vocabulary's unit is {self.unit!r}, but the corpus's is {text.unit!r}.")
        if isinstance(text, Corpus):
            chunks: Iterable[TextChunk] = text.stream(text.end)
        elif isinstance(text, str) and self.unit == "word":
            chunks = (match[0] for match in _CHUNK_PATTERN.finditer(text if "\n" in self else text.replace("\n", " ")))
        else:
            chunks = [text if isinstance(text, str) else to_token_list(text)]
        result = bytearray()
        try:
            for ids in iter_id_blocks(
                chunks, self.unit, partial(map, self.ids.__getitem__) if strict else self._get_ids_or_unk
            ):
                result += ids.data
        except KeyError as error:
            raise ValueError(f"{error.args[0]!r} is not in the vocabulary.") from None
        return np.frombuffer(result, np.int32)

    def _get_ids_or_unk(self, tokens: Iterable[str]) -> Iterable[int]:
        return map(self.ids.get, tokens, repeat(0))

    def decode(self, ids: ArrayLike) -> str:
        """Convert ids to text.

        Parameters
        ----------
        ids : integer array of shape (tokens,)
            The ids, each in `[0, len(self))`.

        Returns
        -------
        str
            The concatenated tokens. Words are separated by a space, except next to a newline.
        """
        ids = np.asarray(ids)
        if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= len(self))):
            raise ValueError(f"Expected a 1-D array of ids from 0 to {len(self) - 1}, but got {ids}.")
        tokens = [self.tokens[token_id] for token_id in ids.tolist()]
        return "".join(tokens) if self.unit == "char" else " ".join(tokens).replace(" \n", "\n").replace("\n ", "\n")
