"""Parsing vectors from text: word2vec's and GloVe's lines, and the tables that pandas and spreadsheets write."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, chain, islice, takewhile
from statistics import mode

import numpy as np
from numpy.typing import NDArray

from nnlib._utils.files import PathLike
from nnlib._utils.text_files import Line, is_number, split_fields

type Shape = tuple[int, int]
#: The shape that a header declares, the tokens, and their vectors.
type ParsedVectors = tuple[Shape | None, list[str], NDArray]
type BlockParser = Callable[[Sequence[Line]], tuple[Sequence[str], NDArray]]

_SHAPE_HEADER = re.compile(r"[\s\ufeff]*(\d{1,18})\s+(\d{1,18})\s*", re.ASCII)
_SPACE_DELIMITED_CELL = re.compile(r'"(?:[^"]|"")*+"(?= )|[^ \t]+')
_CSV_EVIDENCE = re.compile(r'[",][^\t]*$|^"[^"\t]*(""[^"\t]*)+"\t')
_INTEGER = re.compile(r"[-+]?\d+")
_TOKEN_COLUMN_NAMES = {"", "word", "words", "token", "tokens", "term", "vocab", "key", "index", "unnamed: 0"}
_BLOCK_LINE_COUNT = 4096
_SAMPLE_LINE_COUNT = 100


def parse_shape(line: str) -> Shape | None:
    """Return the row count and dimension in a word2vec header, or None if `line` is not a header."""
    match = _SHAPE_HEADER.fullmatch(line)
    return (int(match[1]), int(match[2])) if match else None


def require_shape(line: str, path: PathLike) -> Shape:
    if (shape := parse_shape(line)) is None:
        raise ValueError(f"{path} should begin with its numbers of rows and dimensions, but begins with {line[:40]!r}.")
    return shape


def parse_text(lines: Iterator[Line], path: PathLike, format: str | None, limit: int | None) -> ParsedVectors:
    """Parse the first `limit` vectors of `lines`. If `format` is None, detect the format from the first lines."""
    sample = list(islice(lines, _SAMPLE_LINE_COUNT))
    if not sample:
        return None, [], np.zeros(0)
    shape = parse_shape(sample[0][1]) if format is None else None
    if format == "word2vec":
        shape = require_shape(sample[0][1], path)
    if shape:
        del sample[0]
        parse_block: BlockParser = partial(_parse_lines, dim=shape[1], path=path)
    else:
        parse_block, header_line_count = _choose_parser(sample, path, format)
        del sample[:header_line_count]
    tokens: list[str] = []
    blocks = []
    for block in batched(islice(chain(sample, lines), limit), _BLOCK_LINE_COUNT):
        block_tokens, values = parse_block(block)
        tokens += block_tokens
        blocks.append(values)
    return shape, _strip_padding(tokens), np.concatenate(blocks) if blocks else np.zeros(0)


def _choose_parser(sample: list[Line], path: PathLike, format: str | None) -> tuple[BlockParser, int]:
    """Return the parser for a file that has no word2vec header, and its number of column header lines."""
    if format == "glove":
        return partial(_parse_lines, dim=_find_dim(sample), path=path), 0
    delimiter = _find_delimiter(sample[1:] or sample)
    rows = [_split_cells(line, delimiter, path) for line in sample]
    data_rows = [row for row in rows[1:] if row]
    has_header = format == "table" or _is_column_header(rows[0], data_rows, delimiter, path)
    if rows[0] and not has_header:
        data_rows.insert(0, rows[0])
    if not data_rows:
        raise ValueError(f"There are no vectors in {path}.")
    # pandas writes its row index in an unnamed first column, before any column of tokens.
    has_index = has_header and sample[0][1].startswith((delimiter, '""')) and _has_row_index(rows[0], data_rows)
    if format is None:
        _check_token_column(data_rows, has_index, rows[0] if has_header else None, path)
    # Quoted numbers, decimal commas and escaped quotes indicate that a CSV writer produced a tab-separated file.
    is_spreadsheet = delimiter == "\t" and any(_CSV_EVIDENCE.search(text) for _, text in sample)
    if has_header or is_spreadsheet or delimiter in ",;":
        first_column = int(has_index)
        dim = max(mode(map(len, data_rows)) - first_column - 1, 1)
        parser = partial(_parse_table, delimiter=delimiter, first_column=first_column, dim=dim, path=path)
        return parser, int(has_header)
    return partial(_parse_lines, dim=_find_dim(sample), path=path), 0


def _split_cells(line: Line, delimiter: str, path: PathLike) -> list[str]:
    """Split `line` at `delimiter`. Unless `delimiter` is a comma or semicolon, a quote character may be a token."""
    if delimiter in ",;":
        return split_fields(line, delimiter, path)
    if delimiter == "\t":
        return [cell.strip(' "') for cell in line[1].split("\t")]
    return _SPACE_DELIMITED_CELL.findall(line[1])


def _find_delimiter(sample: list[Line]) -> str:
    """Return the delimiter that precedes the last number of most lines in `sample`, or a space by default."""
    for delimiter in "\t;,":
        endings = (text.rstrip(delimiter + " ").rpartition(delimiter) for _, text in sample)
        matches = [bool(first) and is_number(last.strip(' "')) for first, _, last in endings if last]
        if 2 * sum(matches) > len(matches):
            return delimiter
    return " "


def _find_dim(sample: list[Line]) -> int:
    """Return the most common value count per line of `sample`.

    Lines that start with a separator may have no token, so they are ignored unless `sample` has no other lines.
    """
    texts = [text for _, text in sample if text[0] not in " \t"] or [text.lstrip(" \t") for _, text in sample]
    return max(mode(map(_count_values, texts)), 1)


def _count_values(line: str) -> int:
    if "\t" in line:
        return len(line.partition("\t")[2].split())
    return len(list(takewhile(is_number, reversed(line.partition(" ")[2].split()))))


def _has_only_integers(cells: Iterable[str]) -> bool:
    return all(map(_INTEGER.fullmatch, cells))


def _has_row_index(header: list[str], rows: list[list[str]]) -> bool:
    is_token_column_named = any(name and name.lower() in _TOKEN_COLUMN_NAMES for name in header[1:2])
    has_tokens = is_token_column_named or not all(is_number(cell) for row in rows for cell in row[1:2])
    return has_tokens and _has_only_integers(row[0] for row in rows)


def _is_column_header(cells: list[str], rows: list[list[str]], delimiter: str, path: PathLike) -> bool:
    """Return whether `cells` names the columns of `rows`. Raise if `cells` could be a header or a vector."""
    if not rows or len(cells) < 2:
        return False
    if not any(map(is_number, cells)):
        return len(set(cells)) == len(cells) and len(rows[0]) - len(cells) in (0, 1)
    if delimiter != " " and cells[0] and cells[0].lower() in _TOKEN_COLUMN_NAMES:
        # Normalize "1.0" to "1".
        cells = [f"{float(cell):g}" if is_number(cell) and "," not in cell else cell for cell in cells]
    names = list(takewhile(str.isdecimal, reversed(cells)))[::-1]
    labels = cells[: len(cells) - len(names)]
    is_zero_based = names == [*map(str, range(len(names)))]
    is_one_based = names == [*map(str, range(1, len(names) + 1))]
    if len(names) < 2 or not (is_zero_based or is_one_based) or any(map(is_number, labels)):
        return False
    has_decimals = not _has_only_integers(row[-1] for row in rows)
    if labels:
        has_column_name = labels[-1].strip('"').lower() in _TOKEN_COLUMN_NAMES
    else:
        has_column_name = is_zero_based and len(names) < len(rows[0])
    if has_column_name and (has_decimals or (is_zero_based and delimiter != " ")):
        return True
    # A short sequence, such as "a 1 2", is a plausible vector, so it is not evidence of a header.
    min_name_count = (3 if delimiter == " " else 2) if is_zero_based else 4
    if has_decimals and len(names) >= min_name_count:
        raise ValueError(
            f"The first line of {path}, which starts with {cells[:5]}, may be a column header or a vector. For a "
            "header, pass format='table'; for a vector, format='glove'. Either way the first column must hold tokens."
        )
    return False


def _check_token_column(rows: list[list[str]], has_index: bool, header: list[str] | None, path: PathLike) -> None:
    """Raise if the first column of `rows` may contain vector values instead of tokens.

    A column of distinct integers that precedes non-integer values is accepted as token ids.
    """
    is_named = header and header[0].lower() in _TOKEN_COLUMN_NAMES
    if has_index or (is_named and any(row[0] for row in rows)):
        return
    column = [next(filter(None, row), "") for row in rows]
    if not all(map(is_number, column)):
        return
    are_distinct_integers = _has_only_integers(column) and len(set(column)) == len(column)
    if not are_distinct_integers or _has_only_integers(cell for row in rows for cell in row):
        raise ValueError(
            f"{path} has no token column: its lines start with the numbers {column[:3]}. If those are tokens, pass "
            f"format='{'table' if header else 'glove'}'. Otherwise use WordVectors(tokens, numpy.loadtxt(path))."
        )


def _parse_values(texts: Sequence[str], dim: int) -> NDArray | None:
    """Return `texts` as a matrix, or None unless each text contains `dim` numbers."""
    if not all(map(str.strip, texts)):
        return None
    try:
        values = np.loadtxt(texts, np.float32, comments=None, ndmin=2)
    except ValueError:
        return None
    return values if values.shape == (len(texts), dim) else None


def _require_values(texts: Sequence[str], lines: Sequence[Line], dim: int, path: PathLike) -> NDArray:
    """Return `texts` as a matrix, or raise for the first of `lines` whose text does not have `dim` numbers."""
    if (values := _parse_values(texts, dim)) is not None:
        return values
    line_number, line = next(
        line for line, text in zip(lines, texts, strict=True) if _parse_values([text], dim) is None
    )
    raise ValueError(
        f"Line {line_number} of {path} should be a token and {dim} numbers, but is {line[:60]!r}. "
        "A line has one kind of delimiter, numbers need a decimal point, and a phrase "
        "that ends in a number needs a tab after it."
    )


def _parse_lines(lines: Sequence[Line], dim: int, path: PathLike) -> tuple[Sequence[str], NDArray]:
    """Parse `lines`, in which spaces or tabs separate a token and `dim` numbers."""
    separator = "\t" if "\t" in lines[0][1] else " "
    tokens, _, texts = zip(*(text.partition(separator) for _, text in lines), strict=True)
    if all(tokens) and (values := _parse_values(texts, dim)) is not None:
        return tokens, values
    tokens, texts = zip(*(_split_token(text, dim) for _, text in lines), strict=True)
    return tokens, _require_values(texts, lines, dim, path)


def _split_token(line: str, dim: int) -> tuple[str, str]:
    """Return the token and the last `dim` fields of `line`. The fields are empty if the token cannot be delimited."""
    through_first_value = line.replace("\t", " ").rsplit(None, dim - 1) or [""]
    index = through_first_value[0].rfind(" ")
    token = line[:index]
    content = token.strip(" \t")
    if index < 0:
        has_extra_field = True
    elif "\t" in line[len(token.rstrip(" ")) :]:
        has_extra_field = "\t" in content or (" " in content and "\t" not in line[len(token.rstrip(" ")) : index + 1])
    else:
        words = re.split("[ \t]+", content)
        has_extra_field = len(words) > 1 and is_number(words[-1])
    return token, "" if has_extra_field else line[index + 1 :]


def _parse_table(
    lines: Sequence[Line], delimiter: str, first_column: int, dim: int, path: PathLike
) -> tuple[Sequence[str], NDArray]:
    """Parse CSV lines whose token is in column `first_column`."""
    tokens, texts, data_lines = [], [], []
    for line in lines:
        if cells := split_fields(line, delimiter, path)[first_column:]:
            tokens.append(cells[0])
            has_value_in_token = "\t" in cells[0].strip() and is_number(cells[0].rpartition("\t")[2])
            is_valid = len(cells) == dim + 1 and not has_value_in_token
            texts.append(" ".join(cells[1:]).replace(",", ".") if is_valid else "")
            data_lines.append(line)
    return tokens, _require_values(texts, data_lines, dim, path) if tokens else np.zeros((0, dim), np.float32)


def _strip_padding(tokens: list[str]) -> list[str]:
    """Strip spaces and tabs from each of `tokens`, unless the result is empty or collides with a different token."""
    stripped_tokens = [token.strip(" \t") for token in tokens]
    if stripped_tokens == tokens:
        return tokens
    spelling_counts = Counter(token.strip(" \t") for token in set(tokens))
    return [
        stripped if stripped and spelling_counts[stripped] == 1 else token
        for token, stripped in zip(tokens, stripped_tokens, strict=True)
    ]
