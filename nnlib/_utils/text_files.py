"""Decoding text files incrementally, and parsing the fields of delimited lines."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator

import webencodings

from nnlib._utils.compression import BLOCK_SIZE, InputFile
from nnlib._utils.files import PathLike

#: A 1-based line number and the line's text.
type Line = tuple[int, str]

_NUMBER = re.compile(r"[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.ASCII | re.IGNORECASE)


def check_codec(encoding: str, errors: str) -> codecs.CodecInfo:
    """Return the codec for `encoding`. Raise `ValueError` if `encoding` or the error handler `errors` is unknown."""
    try:
        codecs.lookup_error(errors)
        "".encode(encoding)  # rejects codecs that are not text encodings, such as "hex"
    except LookupError as error:
        raise ValueError(f"Cannot decode with encoding={encoding!r} and errors={errors!r}: {error}.") from None
    return codecs.lookup(encoding)


def make_decoding_error(location: str, error: UnicodeError) -> ValueError:
    """Return a `ValueError` for undecodable bytes at `location` that suggests the `encoding` and `errors` options."""
    cause = str(error)
    if isinstance(error, UnicodeDecodeError):
        cause = f"{error.reason} in {error.object[max(error.start - 12, 0) : error.end + 4]!r}"
    return ValueError(
        f"{location}: {cause}. Name the file's encoding with the encoding option, such as 'gb18030' or 'cp1252'. "
        "If only some characters are damaged, pass errors='replace'."
    )


def check_no_nul(text: str, name: PathLike) -> str:
    """Return `text`. Raise `ValueError` if `text` contains a NUL character."""
    if "\0" in text:
        raise ValueError(
            f"{name} contains NUL characters, so it is a binary file, UTF-32, or UTF-16 without a byte-order mark. "
            "For text, use the encoding option, such as 'utf-16-le' or 'utf-32'."
        )
    return text


def iter_text(file: InputFile, encoding: str, errors: str, block_size: int = BLOCK_SIZE) -> Iterator[str]:
    """Yield the text of `file` in non-empty chunks, with universal newlines. A byte-order mark overrides `encoding`."""
    codec = check_codec(encoding, errors)
    # The WHATWG standard excludes UTF-32, whose byte-order mark starts with the UTF-16 byte-order mark.
    decoder = (
        codec.incrementaldecoder(errors)
        if codec.name.startswith("utf-32")
        else webencodings.IncrementalDecoder(webencodings.Encoding(codec.name, codec), errors)
    )
    newline_decoder = io.IncrementalNewlineDecoder(None, translate=True)
    byte_count = 0
    is_final = False
    while not is_final:
        block = file.stream.read(block_size)
        byte_count += len(block)
        is_final = not block
        try:
            text = newline_decoder.decode(decoder.decode(block, is_final), is_final)
        except UnicodeError as error:
            offset = byte_count - len(error.object) + error.start if isinstance(error, UnicodeDecodeError) else 0
            name = getattr(getattr(decoder, "encoding", None), "name", codec.name)
            raise make_decoding_error(f"{file.path} is not {name} text at byte {offset}", error) from None
        if text:
            yield check_no_nul(text, file.path)


def iter_lines(file: InputFile, encoding: str, errors: str) -> Iterator[Line]:
    """Yield the line number and text of each non-blank line of `file`, without trailing spaces and tabs."""
    for line_number, line in enumerate(_split_lines(iter_text(file, encoding, errors)), 1):
        if text := line.rstrip(" \t"):
            yield line_number, text


def _split_lines(chunks: Iterable[str]) -> Iterator[str]:
    fragments = []
    for chunk in chunks:
        first, *others = chunk.split("\n")
        fragments.append(first)
        if others:
            yield "".join(fragments)
            fragments = [others.pop()]
            yield from others
    yield "".join(fragments)


def split_fields(line: Line, delimiter: str, path: PathLike) -> list[str]:
    """Return the CSV fields of `line`, without surrounding spaces and without trailing empty fields."""
    line_number, text = line
    try:
        fields = [field.strip(" \t") for field in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise ValueError(f"Line {line_number} of {path} cannot be parsed: {error}") from None
    while fields and not fields[-1]:
        fields.pop()
    return fields


def is_number(field: str) -> bool:
    """Return whether `field` is a number, with an optional decimal point or decimal comma."""
    return _NUMBER.fullmatch(field) is not None
