"""Parsing input text into titles, verse, and annotations such as an author or a preface."""

import re
from collections.abc import Sequence
from itertools import product, takewhile

from nnlib.poetry.forms import Form
from nnlib.poetry.tunes import Catalog, Tune
from nnlib.poetry.verse import IDEOGRAPHS, PLACEHOLDER, join_clauses, split_clauses

_VERSE_PUNCTUATION = re.compile(f"[{IDEOGRAPHS}{PLACEHOLDER}_][，。、；？！,.;?!]")
# Matches the title of a poem that has the same tune as the previous poem.
_SEQUENCE_TITLE = re.compile(r"\W*(又|其[一二三四五六七八九十]+)\W*")
_MAX_LEADING_ANNOTATIONS = 4
_MAX_TRAILING_ANNOTATIONS = 2


def _has_punctuation(line: str) -> bool:
    return _VERSE_PUNCTUATION.search(line) is not None


def split_poems_at_titles(text: str, catalog: Catalog) -> list[tuple[Tune | None, list[str]]]:
    """Split `text` into poems, and return each poem's tune and its non-blank lines, excluding the title.

    A title is an unpunctuated line that names a tune, at the start of `text`, after a blank line or after a full stop.
    """
    poems: list[tuple[Tune | None, list[str]]] = [(None, [])]
    previous_line = ""
    for line in map(str.strip, text.replace("\ufeff", "").splitlines()):
        tune, lines = poems[-1]
        is_first_heading = tune is None and len(lines) == 1 and not _has_punctuation(lines[0])
        follows_poem = bool(lines) and previous_line[-1:] in "。？！"
        title_tune = None
        if line and not _has_punctuation(line) and (follows_poem or is_first_heading or not (tune or lines)):
            is_sequence_title = _SEQUENCE_TITLE.fullmatch(line) and any(map(_has_punctuation, lines))
            title_tune = tune if is_sequence_title else catalog.match_title(line)
        if title_tune and (is_first_heading or not lines):
            poems[-1] = (title_tune, lines)
        elif title_tune:
            poems.append((title_tune, []))
        elif line:
            lines.append(line)
        previous_line = line
    return [(tune, lines) for tune, lines in poems if tune or lines]


def separate_annotations(lines: list[str], forms: Sequence[Form]) -> tuple[str, list[str]]:
    """Return the verse in `lines`, and the leading and trailing lines that are annotations.

    Remove the fewest annotations such that the verse length matches a form in `forms`. If no length matches, remove
    only the unpunctuated headings.
    """
    opening_lengths = {tuple(form.lengths[:count]) for form in forms for count in (1, 2)}
    is_punctuated = any(map(_has_punctuation, lines))

    def may_precede_verse(line: str) -> bool:
        lengths = tuple(len(clause.text) for clause in split_clauses(line)[:2])
        return lengths not in opening_lengths or (is_punctuated and not _has_punctuation(line))

    def may_follow_verse(line: str) -> bool:
        return not re.match(f"[{IDEOGRAPHS}{PLACEHOLDER}]", line) or (is_punctuated and not _has_punctuation(line))

    leading = list(takewhile(may_precede_verse, lines[:-1][:_MAX_LEADING_ANNOTATIONS]))
    trailing = list(takewhile(may_follow_verse, lines[:0:-1][:_MAX_TRAILING_ANNOTATIONS]))
    form_lengths = {len(form.tones) for form in forms}
    for start, trailing_count in sorted(product(range(len(leading) + 1), range(len(trailing) + 1)), key=sum):
        stop = len(lines) - trailing_count
        verse = "\n".join(lines[start:stop])
        if len(join_clauses(split_clauses(verse))) in form_lengths:
            return verse, lines[:start] + lines[stop:]
    start = len(list(takewhile(lambda line: is_punctuated and not _has_punctuation(line), leading)))
    return "\n".join(lines[start:]), lines[:start]
