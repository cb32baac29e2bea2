"""Recognizing and parsing word2vec's binary format."""

import re

import numpy as np

from nnlib._utils.compression import InputFile
from nnlib._utils.text_files import make_decoding_error
from nnlib.vectors.text_format import ParsedVectors, parse_shape, require_shape

_FASTTEXT_SIGNATURE = b"\xba\x16\x4f\x2f"
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1b]")
_NUMERIC_BYTES = b"0123456789+-.,eE \t"
_MAX_NUMERIC_RUN = 16


def has_binary_suffix(name: str) -> bool:
    return re.search(r"\.bin(\.gz|\.bz2|\.xz|\.zip)?$", name, re.IGNORECASE) is not None


def is_binary(file: InputFile) -> bool:
    """Return whether `file` has a word2vec header that is followed by float32 values. No byte is consumed."""
    prefix = file.stream.peek()
    if prefix.startswith(_FASTTEXT_SIGNATURE):
        raise ValueError(f"{file.path} is a fastText model, not a file of vectors. Load its .vec file.")
    header, _, records = prefix.partition(b"\n")
    shape = parse_shape(header.decode("latin-1"))
    if shape is None or _has_decimal_values(records, shape[1]):
        return False
    return has_binary_suffix(file.name) or _CONTROL_BYTE.search(records) is not None


def _has_decimal_values(records: bytes, dim: int) -> bool:
    """Return whether the first two lines of `records` end in enough `_NUMERIC_BYTES` to encode `dim` values."""
    lines = [line for line in records.splitlines() if line.strip()][:2]
    min_length = min(2 * dim, _MAX_NUMERIC_RUN)
    return bool(lines) and all(len(line) - len(line.rstrip(_NUMERIC_BYTES)) >= min_length for line in lines)


def parse_binary(file: InputFile, limit: int | None, encoding: str, errors: str) -> ParsedVectors:
    """Parse the first `limit` vectors of `file`, or all vectors if `limit` is None."""
    shape = require_shape(file.stream.readline(100).decode("latin-1"), file.path)
    if shape[1] > 1 and _has_decimal_values(file.stream.peek(), shape[1]):
        raise ValueError(f"{file.path} has its values as text, but format is 'binary'. Pass format='word2vec'.")
    vector_size = 4 * shape[1]
    encoded_tokens: list[bytes] = []
    values = bytearray()
    buffer = b""
    offset = 0
    while limit is None or len(encoded_tokens) < limit:
        space_index = buffer.find(b" ", offset)
        if space_index >= 0 and space_index + vector_size < len(buffer):
            encoded_tokens.append(buffer[offset:space_index].lstrip(b"\n"))
            offset = space_index + 1 + vector_size
            values += buffer[space_index + 1 : offset]
        # The read size is independent of the untrusted header.
        elif block := file.stream.read(max(2**20, len(buffer) - offset)):
            buffer = buffer[offset:] + block
            offset = 0
        elif buffer[offset:].strip():
            raise ValueError(
                f"{file.path} is truncated, or not in the binary format: it ends in vector {len(encoded_tokens) + 1}."
            )
        else:
            break
    tokens = _decode_tokens(encoded_tokens, file, encoding, errors)
    return shape, tokens, np.frombuffer(values, "<f4").reshape(len(tokens), shape[1]) if tokens else np.zeros(0)


def _decode_tokens(encoded_tokens: list[bytes], file: InputFile, encoding: str, errors: str) -> list[str]:
    tokens = []
    for row_number, encoded_token in enumerate(encoded_tokens, 1):
        try:
            token = encoded_token.decode(encoding, errors)
        except UnicodeError as error:
            raise make_decoding_error(f"Token {row_number} of {file.path} is not {encoding}", error) from None
        if "\n" in token or "\0" in token:
            raise ValueError(
                f"Token {row_number} of {file.path} is {encoded_token[:40]!r}, so the records are misaligned. Either "
                "the header's dimension is wrong, or a token has a space, which the binary format cannot hold."
            )
        tokens.append(token)
    return tokens
