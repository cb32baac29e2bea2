"""Assigning the characters of `start`, `acrostic` and `template` to indices in a form."""

import re
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import NamedTuple

from nnlib.poetry.forms import Form
from nnlib.poetry.verse import PLACEHOLDER, is_ideograph, join_clauses, split_clauses

_PLACEHOLDERS = str.maketrans(dict.fromkeys("_\uff3f*\uff0a\u3007○\u00d7", PLACEHOLDER))
_VALID_MARK = re.compile(r"[\s“”「」『』\"']*[，。、；：？！,.;:?!]?[\s“”「」『』\"']*")


def normalize_placeholders(template: str) -> str:
    """Normalize the placeholders in `template` to `PLACEHOLDER`. Raise `ValueError` for an unrecognized symbol."""
    template = re.sub(f"(?<={PLACEHOLDER}) (?={PLACEHOLDER})", "", template.translate(_PLACEHOLDERS))
    for mark in re.findall(f"[^\\w{PLACEHOLDER}]+", template):
        if not _VALID_MARK.fullmatch(mark):
            raise ValueError(f"The template has {mark.strip()[:10]!r}. Write _ or □ for each character to generate.")
    return template


class UserText(NamedTuple):
    """The text that a poem must contain. In `start` and `template`, `PLACEHOLDER` matches any character."""

    start: str = ""
    acrostic: str = ""
    template: str = ""

    def choose_form(
        self,
        tune_name: str,
        forms: list[Form],
        fit_characters: Callable[[Mapping[int, str], Form], tuple[Form, tuple[int, int]]],
    ) -> list[tuple[Form, dict[int, str]]]:
        """Return the best-matching `forms`, each with a mapping from indices to user-supplied characters.

        The selected length is the length of `template` if a compatible form has that length, else the length of the
        first compatible form. The result contains the forms of that length with the fewest violations.
        """
        placements = [(form, characters) for form in forms if (characters := self._assign_indices(form)) is not None]
        if not placements:
            raise ValueError(
                f"The words do not fit {tune_name}, whose {len(forms[0].line_starts)} lines have the lengths "
                f"{forms[0].format_lengths()}"
            )
        lengths = [len(form.tones) for form, _ in placements]
        template_length = len(join_clauses(split_clauses(self.template)))
        length = template_length if template_length in lengths else lengths[0]
        fits = [(*fit_characters(text, form), text) for form, text in placements if len(form.tones) == length]
        min_counts = min(counts for _, counts, _ in fits)
        return [(form, characters) for form, counts, characters in fits if counts == min_counts]

    def _assign_indices(self, form: Form) -> dict[int, str] | None:
        """Map indices in `form` to user-supplied characters, or return None if the text is incompatible with `form`."""
        initials = list(filter(is_ideograph, self.acrostic))
        if len(initials) > len(form.line_starts):
            return None
        characters_by_option = {"acrostic": dict(zip(form.line_starts, initials, strict=False))}
        for option, text in [("start", self.start), ("template", self.template)]:
            clauses = split_clauses(text)
            ends = accumulate(len(clause.text) for clause in clauses)
            breaks = {end - 1 for end, clause in zip(ends, clauses, strict=True) if clause.mark}
            characters = join_clauses(clauses)
            # Clause boundaries vary between editions, so a complete poem must match only at `form.rhyme_sets`.
            is_whole_poem = len(characters) == len(form.tones) and breaks.union([len(characters) - 1]).issuperset(
                index for indices in form.rhyme_sets for index in indices
            )
            if len(characters) > len(form.tones) or not (is_whole_poem or breaks.issubset(form.clause_ends)):
                return None
            characters_by_option[option] = dict(enumerate(characters))
        merged: dict[int, tuple[str, str]] = {}
        for option, option_characters in characters_by_option.items():
            for index, character in option_characters.items():
                if character != PLACEHOLDER and merged.setdefault(index, (character, option))[0] != character:
                    raise ValueError(
                        f"The {option} has {character} where the {merged[index][1]} needs {merged[index][0]}."
                    )
        return {index: character for index, (character, _) in sorted(merged.items())}

    def apply_punctuation(self, form: Form) -> Form:
        """Return `form` with the clause boundaries of `template`, if that is a complete poem with other boundaries."""
        clauses = split_clauses(self.template)
        lengths = [len(clause.text) for clause in clauses]
        ends = [end - 1 for end in accumulate(lengths)]
        if sum(lengths) != len(form.tones) or set(ends).issubset(form.clause_ends):
            return form
        marks = dict(zip(form.clause_ends, form.marks, strict=True))
        return form._replace(lengths=lengths, marks=[marks.get(end, "，") for end in ends])
