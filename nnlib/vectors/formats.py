"""Reading and writing the word vector file formats of other tools.

- "word2vec": a line with the numbers of rows and dimensions, and then a line for each token with its values.
- "glove": the "word2vec" format without the header line.
- "binary": word2vec's first line, and then each token, a space, and its values as little-endian float32.
- "table", which is read-only: CSV with a line of column names, and the tokens in the first column.
"""

import os
import re
from itertools import chain

from numpy.typing import NDArray

from nnlib._utils.compression import InputFile, compress_chunks, open_input
from nnlib._utils.files import PathLike, write_atomically
from nnlib._utils.text_files import check_codec, iter_lines
from nnlib._utils.validation import check_choice, check_int
from nnlib.vectors.binary_format import has_binary_suffix, is_binary, parse_binary
from nnlib.vectors.text_format import ParsedVectors, parse_text
from nnlib.vectors.word_vectors import WordVectors

_WRITABLE_FORMATS = ["word2vec", "glove", "binary"]
_INVALID_TOKEN_PATTERN = re.compile("[ \t\r\n\0\ufeff]|^$")


def save(vectors: WordVectors, path: PathLike, format: str | None = None) -> None:
    """Write word vectors to a file atomically, with the tokens in UTF-8.

    Parameters
    ----------
    vectors : WordVectors
        The vectors. A token must not be empty or contain a space, a tab, a line break, NUL or a byte-order mark.
    path : path
        The output file. It is compressed if its name ends in .gz, .bz2, .xz or .zip.
    format : {"word2vec", "glove", "binary"}, optional
        The default is "binary" if the name ends in .bin, and otherwise "word2vec".

    Examples
    --------
    >>> import pathlib, tempfile
    >>> vectors = nnlib.vectors.WordVectors(["king", "queen", "man", "woman"], [[2, 1], [2, -1], [0, 1], [0, -1]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "vectors.txt")
    ...     save(vectors, path)
    ...     path.read_text().splitlines()[:3]
    ['4 2', 'king 2 1', 'queen 2 -1']
    """
    if not isinstance(vectors, WordVectors):
        raise TypeError(f"vectors must be WordVectors, but got {vectors!r}. The argument order is save(vectors, path).")
    if format is None:
        format = "binary" if has_binary_suffix(os.fspath(path)) else "word2vec"
    check_choice("format", format, _WRITABLE_FORMATS)
    if invalid_tokens := [token for token in vectors.tokens if _INVALID_TOKEN_PATTERN.search(token)]:
        raise ValueError(f"The {format} format cannot store the tokens {invalid_tokens[:5]}. Remove or rename them.")
    row_format = " %.9g" * vectors.dim + "\n"

    def encode_record(token: str, row: NDArray) -> bytes:
        if format == "binary":
            return b"%s %s\n" % (token.encode(), row.astype("<f4").tobytes())
        return (token + row_format % tuple(row.tolist())).encode()

    header = [] if format == "glove" else [b"%d %d\n" % vectors.vectors.shape]
    write_atomically(path, compress_chunks(path, chain(header, map(encode_record, vectors.tokens, vectors.vectors))))


def load(
    path: PathLike,
    format: str | None = None,
    *,
    limit: int | None = None,
    encoding: str = "utf-8",
    errors: str = "strict",
) -> WordVectors:
    """Read word vectors from a file. For a duplicated token, the first vector is used.

    Parameters
    ----------
    path : path
        The file, which may be compressed.
    format : {"word2vec", "glove", "binary", "table"}, optional
        By default it is detected from the contents, and an ambiguous file raises `ValueError`.
    limit : int, optional
        The maximum number of vectors to read.
    encoding, errors : str
        The text encoding and the handler for decoding errors, as in `bytes.decode`. A byte-order mark overrides
        `encoding`.

    Returns
    -------
    WordVectors
        The tokens and vectors, in file order.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> vectors = nnlib.vectors.WordVectors(["king", "queen", "man", "woman"], [[2, 1], [2, -1], [0, 1], [0, -1]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "vectors.txt")
    ...     nnlib.vectors.save(vectors, path)
    ...     load(path, limit=2).tokens
    ['king', 'queen']
    """
    if format is not None:
        check_choice("format", format, [*_WRITABLE_FORMATS, "table"])
    limit = None if limit is None else check_int("limit", limit)
    check_codec(encoding, errors)
    with open_input(path) as file:
        header, tokens, matrix = _parse_file(file, format, limit, encoding, errors)
    if not tokens:
        raise ValueError(f"There are no vectors in {path}.")
    if header and (min(header[0], limit or header[0]), header[1]) != matrix.shape:
        raise ValueError(f"{path} is truncated or damaged: it declares shape {header}, but contains {matrix.shape}.")
    first_rows = dict(zip(reversed(tokens), range(len(tokens) - 1, -1, -1), strict=True))
    if len(first_rows) < len(tokens):
        rows = sorted(first_rows.values())
        tokens = [tokens[row] for row in rows]
        matrix = matrix[rows]
    return WordVectors(tokens, matrix)


def _parse_file(file: InputFile, format: str | None, limit: int | None, encoding: str, errors: str) -> ParsedVectors:
    if format == "binary" or (format is None and is_binary(file)):
        return parse_binary(file, limit, encoding, errors)
    try:
        return parse_text(iter_lines(file, encoding, errors), file.path, format, limit)
    except ValueError as error:
        if format is None and has_binary_suffix(file.name):
            raise ValueError(
                f"{file.path} is not in the binary format, which should begin with the numbers of rows and dimensions "
                f"and continue with float32 values. Reading it as text failed too: {error}"
            ) from None
        error.add_note("If the file is in the binary format, pass format='binary'.")
        raise
