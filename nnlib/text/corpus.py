"""Reading text as documents of tokens, in bounded memory."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from nnlib._utils.compression import open_input
from nnlib._utils.text_files import check_codec, check_no_nul, iter_text
from nnlib._utils.validation import check_choice

#: An untokenized string, or a list of tokens.
type TextChunk = Sequence[str]
#: A path, an open text file, or an iterable of paths, open text files, strings and token lists.
type CorpusSource = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Iterable[str]]

BYTE_ORDER_MARK = "\ufeff"  # removed from the input, so that it is never a token

_READ_SIZE = 2**16  # the read size: bytes for a path, characters for an open file
_TOKENS_PER_CHUNK = 2**12
_MAX_WORD_LENGTH = 2**20  # measured in characters
_FILE_NAME_PATTERN = re.compile(r"[^\s*]+\.(txt|text|md|csv|tsv|jsonl?|gz|bz2|xz|zip)", re.IGNORECASE)
_MAX_PATH_LENGTH = 4096
_PATH_SAMPLE_SIZE = 100


class Corpus:
    """A stream of tokenized documents. Iteration yields each document as a list of tokens.

    Byte-order marks, the newline convention, trailing whitespace and extra blank lines do not affect the tokens.

    Parameters
    ----------
    source : path, text file or iterable
        The path of a text file, which may be compressed, or an open text file. Alternatively, an iterable whose items
        are each a `Path`, a string (one document) or a list of tokens (one document). An iterable of strings that are
        all file names is ambiguous, and raises `ValueError`.
    unit : {"char", "word"}
        The token type. Words are delimited by whitespace.
    documents : {"lines", "blocks", "stream"}
        How a file is split into documents: at newlines, at blank lines, or not at all.
    encoding : str
        The text encoding of the files. It is never inferred, but a file's byte-order mark overrides it.
    errors : str
        The handler for decoding errors, as in `bytes.decode`.

    Examples
    --------
    >>> list(Corpus(["to be", "or not"], unit="word"))
    [['to', 'be'], ['or', 'not']]
    """

    def __init__(
        self,
        source: CorpusSource,
        unit: str = "char",
        documents: str = "lines",
        encoding: str = "utf-8",
        *,
        errors: str = "strict",
    ) -> None:
        self.unit = check_choice("unit", unit, ["char", "word"])
        self.documents = check_choice("documents", documents, ["lines", "blocks", "stream"])
        self.encoding = check_codec(encoding, errors).name
        self.errors = errors
        if hasattr(source, "columns"):
            raise TypeError("source is a DataFrame, which iterates over its column names. Pass one column.")
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the corpus"
        self._source: Iterable[Any] = [Path(source)] if isinstance(source, str | os.PathLike) else source
        self._is_exhausted = False

    @property
    def end(self) -> Sequence[str]:
        """The document terminator in a `Vocabulary`: one newline token, or two for blocks of characters."""
        return tuple("\n\n" if (self.unit, self.documents) == ("char", "blocks") else "\n")

    def __iter__(self) -> Iterator[list[str]]:
        document: list[str] = []
        for segments in self._iter_segments():
            needs_split = self.unit == "word" and isinstance(segments[0], str)
            *completed, incomplete = map(str.split, segments) if needs_split else segments
            for tokens in completed:
                yield [*document, *tokens]
                document = []
            document += incomplete

    def stream(self, end: Sequence[str]) -> Iterator[TextChunk]:
        """Yield the corpus in chunks of bounded length.

        Parameters
        ----------
        end : sequence of str
            The tokens to insert after each document.

        Returns
        -------
        iterator of str or list of str
            Each chunk is a list of tokens or an untokenized string. In a string of words, a newline is also a token.
        """
        separator = "".join(end) if self.unit == "char" else f" {' '.join(end)} "
        for segments in self._iter_segments():
            if isinstance(segments[0], str):
                yield separator.join(
                    segments if self.unit == "char" else [text.replace("\n", " ") for text in segments]
                )
            else:
                yield [*segments[0], *end] if len(segments) > 1 else segments[0]

    def _iter_segments(self) -> Iterator[list[Any]]:
        """Yield lists of text segments. Document boundaries are between the segments of a list, never between lists."""
        if self._is_exhausted:
            raise ValueError("source is an exhausted iterator. Pass a list or a path to read the corpus again.")
        self._is_exhausted = iter(self._source) is self._source
        is_empty = True
        for item in [self._source] if hasattr(self._source, "readline") else _reject_path_strings(self._source):
            for segments in self._read_item(item):
                is_empty = False
                yield segments
        if is_empty:
            raise ValueError(f"There is no text in {self.name}.")

    def _read_item(self, item: Any) -> Iterator[list[Any]]:
        if isinstance(item, os.PathLike):
            with open_input(item) as file:
                chunks = iter_text(file, self.encoding, self.errors, _READ_SIZE)
                yield from self._split_documents(chunks, self.documents, os.fspath(item))
        elif hasattr(item, "readline"):
            yield from self._split_documents(_iter_chunks(item, "A file"), self.documents, "A file")
        elif isinstance(item, str):
            chunks = _iter_chunks(io.StringIO(item, newline=None), "A document")
            yield from self._split_documents(chunks, "stream", "A document")
        else:
            tokens = list(item)
            if tokens and not isinstance(tokens[0], str):
                raise TypeError(f"A document is a string or a list of strings, but one begins with {tokens[0]!r}.")
            if BYTE_ORDER_MARK in tokens:
                tokens = [token for token in tokens if token != BYTE_ORDER_MARK]
            for start in range(0, len(tokens), _TOKENS_PER_CHUNK):
                chunk = tokens[start : start + _TOKENS_PER_CHUNK]
                yield [chunk] if start + _TOKENS_PER_CHUNK < len(tokens) else [chunk, []]

    def _split_documents(self, chunks: Iterator[str], document_mode: str, name: str) -> Iterator[list[str]]:
        separator = "\n" if document_mode == "lines" else "\n\n"
        has_text = False
        for text in self._normalize_chunks(chunks, name):
            if not has_text:
                text = text.lstrip("\n")
            has_text = True
            if separator + "\n" in text:
                text = re.sub(separator + "\n+", separator, text)
            yield [text] if document_mode == "stream" else text.split(separator)
        if has_text:
            yield ["", ""]

    def _normalize_chunks(self, chunks: Iterator[str], name: str) -> Iterator[str]:
        """Strip trailing whitespace from each line, and rechunk so that no word or whitespace run is split."""
        remainder = ""  # the trailing whitespace and incomplete word of the previous chunk
        while (chunk := next(chunks, "")) or remainder.strip():
            buffer = remainder + chunk.replace(BYTE_ORDER_MARK, "")
            may_end_mid_word = chunk and self.unit == "word" and buffer[-1:].strip()
            text = (buffer.removesuffix(buffer.rsplit(None, 1)[-1]) if may_end_mid_word else buffer).rstrip()
            *blank_lines, remainder = buffer[len(text) :].split("\n")
            if len(remainder.strip() or remainder) > _MAX_WORD_LENGTH:
                raise ValueError(f"{name} has a word or a whitespace run of over {_MAX_WORD_LENGTH} characters.")
            remainder = "\n" * min(len(blank_lines), 2) + remainder
            if text:
                yield "\n".join(map(str.rstrip, text.split("\n")))


def _iter_chunks(file: TextIO, name: str) -> Iterator[str]:
    while chunk := file.read(_READ_SIZE):
        yield check_no_nul(chunk, name)


def _is_path(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    return len(item) < _MAX_PATH_LENGTH and (_FILE_NAME_PATTERN.fullmatch(item) is not None or os.path.exists(item))


def _reject_path_strings[Item](source: Iterable[Item]) -> Iterator[Item]:
    """Return an iterator over `source`. Raise if its first items are all paths and include a `str` file name."""
    items = iter(source)
    sample = []
    for item in islice(items, _PATH_SAMPLE_SIZE):
        sample.append(item)
        if not _is_path(item):
            return chain(sample, items)
    if names := [item for item in sample if isinstance(item, str) and not os.path.isdir(item)]:
        raise ValueError(
            f"Each str in source is a document, but these are file names: {names[:3]}. To read the files, pass "
            "[Path(name) for name in names]. To use the names as text, pass each as a list of tokens."
        )
    return chain(sample, items)
