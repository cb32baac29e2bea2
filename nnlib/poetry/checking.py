"""Finding the tone and rhyme errors of a poem."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from nnlib.poetry.forms import Form
from nnlib.poetry.prosody import Prosody
from nnlib.poetry.rhyme_books import ANY_TONE, CILIN, PINGSHUI, format_rhyme, load_rhyme_books


class Violation(NamedTuple):
    """A character that does not satisfy the form. `position` counts characters from 0, without punctuation."""

    position: int
    kind: Literal["tone", "rhyme"]
    message: str


def find_violations(characters: Mapping[int, str], form: Form, prosody: Prosody) -> list[Violation]:
    """Return the violations of `form` by `characters`, which maps indices to characters and may be incomplete.

    A character that is not in the rhyme books satisfies every constraint.
    """
    tones = {index: valid for index, character in characters.items() if (valid := prosody.get_valid_tones(character))}
    known_characters = {index: characters[index] for index in tones}
    pattern = _apply_alternatives(tones, form)
    violations = {
        index: Violation(index, "tone", f"{characters[index]} is {''.join(valid)}, but {pattern[index]} is required")
        for index, valid in tones.items()
        if pattern[index] != ANY_TONE and pattern[index] not in valid
    }
    for rhyme_set in form.rhyme_sets:
        endings = {index: known_characters[index] for index in rhyme_set if index in known_characters}
        for violation in _find_rhyme_violations(endings, form, prosody):
            violations.setdefault(violation.position, violation)
    return sorted(violations.values())


def count_unusual_tones(characters: Mapping[int, str], form: Form, prosody: Prosody) -> int:
    """Return the number of `characters` whose usual tones do not include the tone that `form` requires."""
    return sum(
        form.tones[index] not in {ANY_TONE, *prosody.get_usual_tones(character)}
        for index, character in characters.items()
    )


def _apply_alternatives(tones: Mapping[int, frozenset[str]], form: Form) -> list[str]:
    """Return `form.tones`, with `ANY_TONE` in each line whose `tones` satisfy a pattern in `form.alternatives`."""
    pattern = list(form.tones)
    for start, alternative in form.alternatives:
        if all(tone == ANY_TONE or tone in tones.get(index, ()) for index, tone in enumerate(alternative, start)):
            pattern[start : start + len(alternative)] = ANY_TONE * len(alternative)
    return pattern


def get_rhyme_groups(character: str, tone: str, book: str, prosody: Prosody) -> list[int]:
    """Return the groups of `book` in which `character` has `tone`."""
    return sorted(
        {rhyme.group for rhyme in prosody.get_valid_rhymes(character, book) if tone in (rhyme.tone, ANY_TONE)}
    )


def find_majority_group(group_lists: Sequence[Sequence[int]]) -> int | None:
    """Return the most frequent group in `group_lists`, or None if there is no group.

    On equal counts, prefer the group in the last list.
    """
    counts = Counter(group for groups in reversed(group_lists) for group in groups)
    return counts.most_common(1)[0][0] if counts else None


def _find_rhyme_violations(endings: Mapping[int, str], form: Form, prosody: Prosody) -> list[Violation]:
    groups = {index: get_rhyme_groups(text, form.tones[index], form.book, prosody) for index, text in endings.items()}
    expected_group = find_majority_group(list(groups.values()))
    violations = []
    for index, character in endings.items():
        if expected_group is None or expected_group in groups[index]:
            continue
        is_first_shi_line = form.book == PINGSHUI and index == form.clause_ends[0]
        if is_first_shi_line and _is_neighbouring_rhyme(character, expected_group, prosody):
            continue
        actual = " and ".join(format_rhyme(group, form.book) for group in groups[index]) or "another rhyme"
        message = f"{character} is in {actual}, but the rhyme is {format_rhyme(expected_group, form.book)}"
        violations.append(Violation(index, "rhyme", message))
    return violations


def _is_neighbouring_rhyme(character: str, pingshui_group: int, prosody: Prosody) -> bool:
    """Return whether `character` shares a 词林正韵 group with `pingshui_group`.

    Such a rhyme is valid in the first line of a shi.
    """
    neighbours = load_rhyme_books().get_cilin_readings(pingshui_group)
    return not prosody.get_valid_rhymes(character, CILIN).isdisjoint(neighbours)
