"""Parsing the files of analogy questions and of rated word pairs."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import dropwhile, takewhile
from statistics import fmean, mode
from typing import NamedTuple

from nnlib._utils.compression import open_input
from nnlib._utils.files import PathLike
from nnlib._utils.text_files import Line, is_number, iter_lines, split_fields
from nnlib._utils.validation import check_choice, check_int

_RATING_COLUMN_NAME = re.compile(
    r"(human|mean|average|avg|gold|score|rating|similarity|relatedness|sim|simlex\d*|[\W_])+", re.IGNORECASE
)
_WORD_COLUMN_NAME = re.compile(r"(word|w|term|token)[\W_]*[12ab]", re.IGNORECASE)
_INVALID_RATING = re.compile(r"(n/?a|null|none|\W*|#\w+[/!?].*|[-+.]?\d.*|.*\d[.,]\d.*)", re.IGNORECASE)
_GROUPED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_SAMPLE_LINE_COUNT = 100
_MEAN_TOLERANCE = 0.051  # a mean may be rounded to one decimal


class Record(NamedTuple):
    line_number: int
    fields: list[str]


def _iter_records(
    path: PathLike, encoding: str, errors: str, comment: str, is_complete: Callable[[list[str]], bool]
) -> Iterator[Record]:
    """Yield a `Record` for each non-comment line of `path`.

    The delimiter is the first of tab, semicolon, comma and space for which most lines satisfy `is_complete`.
    """
    with open_input(path) as file:
        lines = [
            (line_number, text.lstrip(" \ufeff"))
            for line_number, text in iter_lines(file, encoding, errors)
            if (content := text.lstrip('\t;, "\ufeff')) and not content.startswith(comment)
        ]

    def rank_delimiter(delimiter: str) -> float:
        """Count the sample lines that fail `is_complete` when split at `delimiter`.

        The count is clamped, so that all delimiters for which most lines satisfy `is_complete` have equal rank.
        """
        sample = lines[:_SAMPLE_LINE_COUNT]
        return max(sum(not is_complete(_split_line(line, delimiter, path)) for line in sample), (len(sample) - 1) / 2)

    delimiters = sorted("\t;, ", key=rank_delimiter)
    for line in lines:
        fields = _split_line(line, delimiters[0], path)
        if len(fields) == 1:  # `line` is a title or uses another delimiter
            fields = next(filter(is_complete, (_split_line(line, other, path) for other in delimiters)), fields)
        yield Record(line[0], fields)


def _is_question(fields: list[str]) -> bool:
    return len(fields) >= 4


def _is_rated_pair(fields: list[str]) -> bool:
    return len(fields) >= 3 and any(map(is_number, fields))


def _split_line(line: Line, delimiter: str, path: PathLike) -> list[str]:
    fields = line[1].split() if delimiter == " " else split_fields(line, delimiter, path)
    return [field.strip().strip('"') for field in fields]


def read_analogies(path: PathLike, encoding: str, errors: str) -> Iterator[list[str]]:
    """Yield the four words of each question."""
    for line_number, fields in _iter_records(path, encoding, errors, ":", _is_question):
        if len(words := [field for field in fields if field]) != 4:
            raise ValueError(f"Line {line_number} of {path} should have four words, but has {len(words)}.")
        yield words


def read_pairs(path: PathLike, column: int | str | None, encoding: str, errors: str) -> list[tuple[str, str, float]]:
    """Return the two words and the rating of each pair. `column` is the rating's index, or its name in the header."""
    header, records = _split_header(list(_iter_records(path, encoding, errors, "#", _is_rated_pair)))
    if not records:
        return []
    first_index, second_index = _find_named_word_columns(header) or _find_word_columns(records, path)
    rating_index = _find_rating_column(header, records, (first_index, second_index), column, path)
    for line_number, fields in records:
        if (
            len(fields) <= max(rating_index, second_index)
            or not is_number(text := fields[rating_index])
            or not _is_finite(text)
        ):
            raise ValueError(f"Line {line_number} of {path} should have two words and a number, but has {fields}.")
    _check_decimal_commas(records, rating_index, path)
    return [(fields[first_index], fields[second_index], _parse_number(fields[rating_index])) for _, fields in records]


def _parse_number(field: str) -> float:
    return float(field.replace(",", "."))


def _is_finite(field: str) -> bool:
    return math.isfinite(_parse_number(field))


def _split_header(records: list[Record]) -> tuple[list[str], list[Record]]:
    """Split `records` into the column names, if any, and the data records. Skip leading single-field title lines."""
    records = list(dropwhile(lambda record: len(record.fields) < 2, records))
    if not records:
        return [], []
    numeric_index = mode(
        next((index for index in range(2, len(fields)) if is_number(fields[index])), 0) for _, fields in records[::-1]
    )
    names = records[0].fields
    name = names[numeric_index] if numeric_index < len(names) else ""
    # The default column names of pandas are 0, 1, 2, ...
    is_default_header = [name for name in names if name] == [*map(str, range(sum(map(bool, names))))]
    is_header = is_default_header or not (is_number(name) or _INVALID_RATING.fullmatch(name))
    return (names, records[1:]) if is_header else ([], records)


def _find_named_word_columns(header: list[str]) -> tuple[int, int] | None:
    indices = [index for index, name in enumerate(header) if _WORD_COLUMN_NAME.fullmatch(name)]
    return (indices[0], indices[1]) if len(indices) == 2 else None


def _find_word_columns(records: list[Record], path: PathLike) -> tuple[int, int]:
    """Return the indices of the first two columns, skipping a leading empty or numeric column.

    Raise `ValueError` if either column may contain tags instead of words.
    """
    has_leading_column = all(len(fields) > 2 and (is_number(fields[0]) or not fields[0]) for _, fields in records)
    start = int(has_leading_column and not all(is_number(fields[2]) for _, fields in records))
    columns = zip(*(fields[start:] for _, fields in records), strict=False)
    distinct_counts = [len(set(cells)) for cells in takewhile(lambda cells: not any(map(is_number, cells)), columns)]
    if len(distinct_counts) > 2 and max(distinct_counts[2:]) > min(distinct_counts[:2]):
        raise ValueError(
            f"{path} has {len(distinct_counts)} text columns before the ratings, and the first two may not be the "
            "words. Name those word1 and word2 in a header line."
        )
    return start, start + 1


def _find_rating_column(
    header: list[str], records: list[Record], word_indices: tuple[int, int], column: int | str | None, path: PathLike
) -> int:
    """Return the index of `column`, or the index of the only candidate rating column if `column` is None."""
    start = word_indices[1] + 1
    if isinstance(column, str):
        return header.index(check_choice("column", column, header))
    if column is not None:
        return check_int("column", column, minimum=0)
    indices = sorted({index for _, row in records for index in range(start, len(row)) if is_number(row[index])})
    has_leading_column = word_indices[0] > 0 and all(is_number(row[0]) or not row[0] for _, row in records)
    has_leading_values = has_leading_column and not all(row[0].isdecimal() or not row[0] for _, row in records)
    if has_leading_values or (has_leading_column and not indices):
        indices.insert(0, 0)
    if len(indices) <= 1:
        return indices[0] if indices else start
    named_indices = [index for index in indices if index < len(header) and _RATING_COLUMN_NAME.fullmatch(header[index])]
    if len(named_indices) == 1:
        return named_indices[0]
    if all(_starts_with_mean(fields[indices[0] :]) for _, fields in records):
        return indices[0]
    names = [header[index] if index < len(header) else index for index in indices]
    raise ValueError(
        f"{path} has several numeric columns: {names[:10]}. Select the rating with column={names[0]!r}, for example. "
        "In a comma-separated file, a number with a decimal comma needs quotes."
    )


def _starts_with_mean(fields: list[str]) -> bool:
    numbers = [_parse_number(field) for field in fields if is_number(field) and _is_finite(field)]
    return len(numbers) > 2 and abs(numbers[0] - fmean(numbers[1:])) <= _MEAN_TOLERANCE


def _check_decimal_commas(records: list[Record], index: int, path: PathLike) -> None:
    """Raise if the commas in column `index` of `records` could be thousands separators.

    A column with a comma in every rating is accepted, because correlation is scale-invariant.
    """
    with_comma = [record for record in records if "," in record.fields[index]]
    if 0 < len(with_comma) < len(records) and all(_GROUPED_THOUSANDS.fullmatch(row[index]) for _, row in with_comma):
        line_number, fields = with_comma[0]
        raise ValueError(
            f"Line {line_number} of {path} has the rating {fields[index]!r}, whose comma may separate either decimals "
            "or thousands. Write the ratings with a decimal point."
        )
