"""Checking the poems in a text, and formatting the result."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from nnlib.poetry.checking import Violation, count_unusual_tones, find_violations
from nnlib.poetry.forms import Form
from nnlib.poetry.layout import separate_annotations, split_poems_at_titles
from nnlib.poetry.prosody import load_prosody
from nnlib.poetry.rhyme_books import PINGSHUI, load_rhyme_books
from nnlib.poetry.tunes import Tune, load_catalog
from nnlib.poetry.verse import (
    PLACEHOLDER,
    Clause,
    is_ideograph,
    is_line_end,
    join_clauses,
    split_clauses,
    to_simplified,
)

MAX_TEXT_LENGTH = 1_000_000
_MARKER_BY_KIND = {"tone": "声", "rhyme": "韵"}


class Report(NamedTuple):
    """The result of checking one poem. `str` formats the poem with a marker and a message for each violation.

    Parameters
    ----------
    tune : str
        The name of the tune.
    form : str
        The name of the form that the poem matches best, such as `蝶恋花 1`.
    text : str
        The poem, without its title.
    violations : list
        For each character in error, its `position`, counted from 0 without punctuation, its `kind`, which is "tone" or
        "rhyme", and a `message`.
    unknown_characters : str
        The characters that are not in the rhyme books, and are therefore not checked.
    omitted_lines : list of str
        The leading and trailing lines that were parsed as a subtitle, an author or a preface.

    Examples
    --------
    >>> (report,) = check_poems("白日依山尽，黄河入海流。欲穷千里目，更上一层台。", "五绝")
    >>> [(violation.position, violation.kind) for violation in report.violations]
    [(9, 'rhyme')]
    """

    tune: str
    form: str
    text: str
    violations: list[Violation]
    unknown_characters: str
    omitted_lines: list[str]

    def __str__(self) -> str:
        violations = {violation.position: violation for violation in self.violations}
        count = len(violations)
        lines = [f"{self.tune} (form {self.form}): {count or 'no'} error{'' if count == 1 else 's'}"]
        position = 0
        for line in re.sub("([。？！][”」』]?)", "\\1\n", self.text).splitlines():
            markers = ""
            messages = []
            for character in line.strip():
                is_counted = is_ideograph(character) or character == PLACEHOLDER
                if is_counted and position in violations:
                    markers += _MARKER_BY_KIND[violations[position].kind]
                    messages.append(violations[position].message)
                else:
                    markers += " " if character.isascii() else "\u3000"
                position += is_counted
            if messages:
                lines += [line.strip(), f"{markers}  {'; '.join(messages)}"]
            elif markers:
                lines.append(line.strip())
        if self.unknown_characters:
            lines.append(f"Not in the rhyme books, and not checked: {' '.join(self.unknown_characters)}")
        lines += [f"Not read as verse: {line}" for line in self.omitted_lines]
        return "\n".join(lines)


def _to_book_character(character: str) -> str:
    """Return the simplified form of `character` if only that form is common, or if `character` has no readings.

    This excludes the rare readings of traditional characters. Otherwise return `character`.
    """
    books = load_rhyme_books()
    if books.is_common(character) or character == PLACEHOLDER:
        return character
    simplified = to_simplified(character)
    return simplified if books.is_common(simplified) or not books.get_all_readings(character) else character


def match_form(clauses: list[Clause], forms: Sequence[Form]) -> tuple[Form, list[Violation]] | None:
    """Return the best match for `clauses` in `forms` and its violations, or None if no form has the same length.

    Forms are ranked by the number of violations and of mismatched clause boundaries.
    """
    characters = dict(enumerate(map(_to_book_character, join_clauses(clauses))))
    ends = [end - 1 for end in accumulate(len(clause.text) for clause in clauses)]
    full_stops = {end for end, clause in zip(ends, clauses, strict=True) if is_line_end(clause.mark)}

    def rank_match(match: tuple[Form, list[Violation]]) -> tuple[float, int, int]:
        form, violations = match
        different_break_count = len(set(ends) ^ set(form.clause_ends))
        different_stop_count = len(full_stops ^ set().union(*form.rhyme_sets))
        unusual_count = count_unusual_tones(characters, form, prosody)
        tie_breakers = (unusual_count, 0) if form.book == PINGSHUI else (different_stop_count, unusual_count)
        return len(violations) + different_break_count / 4, *tie_breakers

    prosody = load_prosody()
    matches = [
        (form, find_violations(characters, form, prosody)) for form in forms if len(form.tones) == len(characters)
    ]
    return min(matches, key=rank_match, default=None)


def _describe_length_mismatch(tune: Tune, forms: Sequence[Form], clauses: list[Clause]) -> str:
    lengths = [len(clause.text) for clause in clauses]
    nearest = min(forms, key=lambda form: abs(len(form.tones) - sum(lengths)))
    message = (
        f"The poem has {sum(lengths)} characters, but the nearest form of {tune.name} has {len(nearest.tones)}, "
        f"in clauses of {nearest.format_lengths()}"
    )
    for clause, length in zip(clauses, nearest.lengths, strict=False):
        if len(clause.text) != length:
            return f"{message} The first clause that differs is {clause.text[:20]}, which needs {length} characters."
    return message


def check_poems(text: str, tune: str | None = None, *, variant: int | None = None) -> list[Report]:
    """Find the tone and rhyme errors in one or more poems.

    A ci is checked against 钦定词谱 and 词林正韵, and a shi against 平水韵 and the tone rules of regulated verse.

    Parameters
    ----------
    text : str
        The poems, in simplified or traditional characters; at most a million characters. Each poem starts with a title
        line that names its tune, preceded by a blank line.
    tune : str, optional
        The tune of any poem without a title line, such as 蝶恋花 or 七律.
    variant : int, optional
        The number of the form to check against. By default it is the form that the poem matches best.

    Returns
    -------
    list of Report
        One report for each poem. A poem whose length matches no form of its tune raises `ValueError`.

    Examples
    --------
    >>> print(*check_poems("五绝\\n白日依山尽，黄河入海流。欲穷千里目，更上一层楼。"))
    五绝 (form 五绝 仄起仄收): no errors
    白日依山尽，黄河入海流。
    欲穷千里目，更上一层楼。
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a string of one or more poems, but is {text!r}.")
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"The text has over {MAX_TEXT_LENGTH:,} characters, which is the limit for checking.")
    catalog = load_catalog()
    default_tune = None if tune is None else catalog.find_tune(tune)
    reports = []
    is_shi = default_tune is not None and default_tune.forms[0].book == PINGSHUI
    for title_tune, lines in split_poems_at_titles(text, catalog):
        # The title is the subject of a shi, such as 江南春, not a tune name.
        if is_shi and title_tune and title_tune.forms[0].book != PINGSHUI:
            title_tune = None
        if not (poem_tune := title_tune or default_tune):
            raise ValueError(
                f"The poem {''.join(lines)[:10]!r} has no title that names a tune. Name one, such as 蝶恋花 or 七律."
            )
        if default_tune and poem_tune.name != default_tune.name:
            raise ValueError(f"The tune is {default_tune.name}, but a poem has the title {poem_tune.name}.")
        forms = poem_tune.select_forms(variant)
        verse, omitted_lines = separate_annotations(lines, forms)
        clauses = split_clauses(verse)
        if not (match := match_form(clauses, forms)):
            raise ValueError(_describe_length_mismatch(poem_tune, forms, clauses))
        form, violations = match
        characters = dict.fromkeys(join_clauses(clauses).replace(PLACEHOLDER, ""))
        unknown = "".join(c for c in characters if not load_prosody().get_valid_tones(_to_book_character(c)))
        reports.append(Report(poem_tune.name, form.name, verse, violations, unknown, omitted_lines))
    if not reports:
        raise ValueError("The text has no poem.")
    return reports
