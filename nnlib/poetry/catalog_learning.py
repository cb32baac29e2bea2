"""Adapting the forms of 钦定词谱 to a corpus: frequencies, punctuation, relaxed tones, refrains and usual readings."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from nnlib.poetry.checking import find_majority_group, find_violations, get_rhyme_groups
from nnlib.poetry.corpus_forms import NON_TUNE_TITLES, CorpusTunes, parse_tune_names
from nnlib.poetry.forms import Form
from nnlib.poetry.prosody import Prosody, Usage
from nnlib.poetry.rhyme_books import (
    ANY_TONE,
    CILIN,
    FIRST_ENTERING_GROUP,
    LEVEL,
    OBLIQUE,
    PINGSHUI,
    Reading,
    load_rhyme_books,
)
from nnlib.poetry.tunes import build_regulated_tunes
from nnlib.poetry.verse import PLACEHOLDER, Clause, is_line_end, join_clauses, parse_poem, to_simplified

#: A tone constraint is removed if at least this fraction of a form's poems, and at least `MIN_EVIDENCE_COUNT` poems,
#: violate the constraint.
MIN_VIOLATION_FRACTION = 0.2
#: An index is part of a refrain if its character equals the character at a fixed earlier index in at least this
#: fraction of a form's poems.
MIN_REPEAT_FRACTION = 0.5
MIN_EVIDENCE_COUNT = 2
#: The minimum poem count for a single-character refrain within a longer clause. This threshold is higher than
#: `MIN_EVIDENCE_COUNT`, because poets imitated each other's wording.
MIN_ISOLATED_REPEAT_COUNT = 10
#: The minimum poem count for a tune to default to a form other than its first form in 钦定词谱.
MIN_POEM_COUNT = 3
#: The minimum poem count for a tune of 钦定词谱 to include a form that is listed under another tune name.
MIN_OTHER_NAME_POEM_COUNT = 10
#: The maximum per-character mismatch between a poem and a form with the same tune name, and with a different name.
MAX_MISMATCH = 0.25
MAX_MISMATCH_OF_OTHER_NAME = 0.12


class Poem(NamedTuple):
    """A poem's unpunctuated `text`, and `marks`, which maps each clause's last index to its punctuation mark."""

    text: str
    marks: dict[int, str]

    @classmethod
    def from_clauses(cls, clauses: list[Clause]) -> "Poem":
        ends = accumulate(len(clause.text) for clause in clauses)
        return cls(join_clauses(clauses), {end - 1: clause.mark[:1] for end, clause in zip(ends, clauses, strict=True)})


def parse_book_forms(name: str, variants: Sequence[Mapping[str, Any]]) -> list[Form]:
    """Return the forms of one entry of 钦定词谱, with a full stop after each rhyme and a comma after other clauses."""
    forms: list[Form] = []
    for number, variant in enumerate(variants, 1):
        rhyme_sets: list[list[int]] = []
        for indices in variant["rhyme_sets"]:
            # Correct a transcription error in 西江月: this index belongs to the previous rhyme set.
            if len(indices) == 1:
                rhyme_sets[-1] += indices
            else:
                rhyme_sets.append(list(indices))
        form = Form(f"{name} {number}", variant["clause_lengths"], "", variant["tones"], rhyme_sets)
        line_ends = {len(form.tones) - 1}.union(*form.rhyme_sets)
        marks = "".join("。" if end in line_ends else "，" for end in form.clause_ends)
        tones = _inherit_free_tones(form, forms[0]) if forms else form.tones
        forms.append(form._replace(marks=marks, tones=tones, book_tones=tones))
    return forms


def _split_tones(form: Form) -> list[str]:
    return [form.tones[end + 1 - length : end + 1] for end, length in zip(form.clause_ends, form.lengths, strict=True)]


def _inherit_free_tones(variant: Form, standard: Form) -> str:
    """Return `variant.tones`, with `ANY_TONE` positions copied from the nearest compatible clause of `standard`.

    钦定词谱 specifies `ANY_TONE` in the standard form, but lists only one example's tones for most other variants.
    """
    standard_clauses = _split_tones(standard)
    clauses = []
    for index, clause in enumerate(_split_tones(variant)):
        compatible = [
            (abs(index - other_index), other)
            for other_index, other in enumerate(standard_clauses)
            if len(other) == len(clause)
            and other[-1] == clause[-1]
            and all(ANY_TONE in pair or pair[0] == pair[1] for pair in zip(clause, other, strict=True))
        ]
        nearest = min(compatible)[1] if compatible else clause
        clauses.append("".join(ANY_TONE if ANY_TONE in pair else pair[0] for pair in zip(clause, nearest, strict=True)))
    return "".join(clauses)


def _measure_mismatch(poem: Poem, form: Form, prosody: Prosody) -> float:
    """Return the number of violations and punctuation differences between `poem` and `form`, per character."""
    full_stops = {index for index, mark in poem.marks.items() if is_line_end(mark)}
    difference_count = len(full_stops ^ set().union(*form.rhyme_sets)) + len(poem.marks.keys() ^ form.clause_ends) / 2
    return (len(find_violations(dict(enumerate(poem.text)), form, prosody)) + difference_count) / len(poem.text)


def _match_form(poem: Poem, forms: Iterable[Form], max_mismatch: float, prosody: Prosody) -> Form | None:
    candidates = [form for form in forms if len(form.tones) == len(poem.text)]
    mismatches = [_measure_mismatch(poem, form, prosody) for form in candidates]
    return candidates[np.argmin(mismatches)] if candidates and min(mismatches) <= max_mismatch else None


def _count_tones(texts: Sequence[str], index: int, prosody: Prosody) -> Counter[str]:
    """Count `texts` by the tone of the character at `index`, ignoring characters without exactly one valid tone."""
    tone_sets = (prosody.get_valid_tones(text[index]) for text in texts)
    return Counter(tone for tones in tone_sets if len(tones) == 1 for tone in tones)


def relax_tones(form: Form, texts: Sequence[str], prosody: Prosody) -> str:
    """Return `form.tones` with `ANY_TONE` at each non-rhyme index whose tone `texts` frequently violate."""
    tones = list(form.tones)
    for index in set(range(len(tones))).difference(*form.rhyme_sets):
        counts = _count_tones(texts, index, prosody)
        if counts.total() - counts[tones[index]] >= max(MIN_VIOLATION_FRACTION * len(texts), MIN_EVIDENCE_COUNT):
            tones[index] = ANY_TONE
    return "".join(tones)


def _learn_tones(form: Form, texts: Sequence[str], prosody: Prosody) -> str:
    """Return the majority tones of `texts`, after `relax_tones`, for a `form` that is not in 钦定词谱."""
    counts = [_count_tones(texts, index, prosody) for index in range(len(form.tones))]
    majority_tones = "".join(LEVEL if count[LEVEL] > count[OBLIQUE] else OBLIQUE for count in counts)
    return relax_tones(form._replace(tones=majority_tones), texts, prosody)


def learn_repeats(form: Form, texts: Sequence[str]) -> list[tuple[int, int]]:
    """Return the `(index, source)` pairs, with `source < index`, at which most of `texts` have equal characters."""
    if not (texts := [text for text in dict.fromkeys(texts) if PLACEHOLDER not in text]):
        return []
    codes = np.array([[ord(character) for character in text] for text in texts])
    counts = np.tril((codes[:, :, None] == codes[:, None, :]).sum(axis=0), -1)
    rhyme_numbers = {index: number for number, rhyme_set in enumerate(form.rhyme_sets) for index in rhyme_set}
    repeats = []
    for index, source in enumerate(counts.argmax(axis=1).tolist()):
        is_frequent = counts[index, source] >= max(MIN_REPEAT_FRACTION * len(texts), MIN_EVIDENCE_COUNT)
        has_two_tones = {form.tones[index], form.tones[source]} == {LEVEL, OBLIQUE}
        has_two_rhymes = len({rhyme_numbers.get(index), rhyme_numbers.get(source)} - {None}) == 2
        if is_frequent and not has_two_tones and not has_two_rhymes:
            repeats.append((index, source))
    indices = {index for index, _ in repeats}
    one_character_clauses = {end for end, length in zip(form.clause_ends, form.lengths, strict=True) if length == 1}
    return [
        (index, source)
        for index, source in repeats
        if {index - 1, index + 1} & indices
        or index in one_character_clauses
        or counts[index, source] >= MIN_ISOLATED_REPEAT_COUNT
    ]


def _find_rhyme_group(text: str, rhyme_set: Sequence[int], form: Form, prosody: Prosody) -> int | None:
    return find_majority_group([get_rhyme_groups(text[i], form.tones[i], form.book, prosody) for i in rhyme_set])


def _measure_entering_fraction(form: Form, texts: Sequence[str], prosody: Prosody) -> float | None:
    oblique_sets = [indices for indices in form.rhyme_sets if all(form.tones[index] == OBLIQUE for index in indices)]
    groups = [_find_rhyme_group(text, indices, form, prosody) for text in texts for indices in oblique_sets]
    is_entering = [group >= FIRST_ENTERING_GROUP for group in groups if group]
    return round(float(np.mean(is_entering)), 2) if is_entering else None


def _get_clause_contexts(form: Form) -> list[tuple[int, int, str, str]]:
    """Return `(length, next length, previous mark, next mark)` for each clause of `form`."""
    return list(
        zip(form.lengths, [*form.lengths[1:], 0], ["。", *form.marks[:-1]], [*form.marks[1:], "。"], strict=True)
    )


def _learn_marks(forms: Sequence[Form], poems_by_form: Mapping[str, list[Poem]]) -> dict[str, str]:
    """Return the punctuation marks of `forms` by form name, with ， replaced by 、 where 、 is more frequent.

    The counts are from the form's poems in `poems_by_form`, or else from clauses with the same context.
    """
    context_counts: dict[tuple, Counter[str]] = defaultdict(Counter)
    clause_counts: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for form in forms:
        for end, context in zip(form.clause_ends, _get_clause_contexts(form), strict=True):
            marks = [poem.marks[end] for poem in poems_by_form.get(form.name, ()) if end in poem.marks]
            clause_counts[form.name, end].update(marks)
            context_counts[context].update(set(marks))

    def choose_mark(form: Form, end: int, mark: str, context: tuple) -> str:
        counts = clause_counts[form.name, end] or context_counts[context]
        return "、" if mark == "，" and counts["、"] > counts["，"] else mark

    return {
        form.name: "".join(
            choose_mark(form, *clause)
            for clause in zip(form.clause_ends, form.marks, _get_clause_contexts(form), strict=True)
        )
        for form in forms
    }


def count_usage(examples: Iterable[tuple[str, Form]], prosody: Prosody) -> Usage:
    """Count the occurrences of each character in `examples`, by tone and by rhyme group."""
    books = load_rhyme_books()
    tone_counts: dict[str, Counter[str]] = defaultdict(Counter)
    rhyme_counts: dict[str, dict[str, Counter[str]]] = {book: defaultdict(Counter) for book in (CILIN, PINGSHUI)}
    for text, form in examples:
        for character, tone in zip(text, form.tones, strict=True):
            if tone != ANY_TONE and form.book == CILIN:
                tone_counts[character][tone] += 1
        for rhyme_set in form.rhyme_sets:
            for index in rhyme_set:
                group = _find_rhyme_group(text, [other for other in rhyme_set if other != index], form, prosody)
                if (reading := Reading(form.tones[index], group or 0)) in books.get_all_readings(
                    text[index], form.book
                ):
                    rhyme_counts[form.book][text[index]][str(reading)] += 1
    return Usage(tone_counts, rhyme_counts)


class CatalogLearner:
    """A catalog builder that matches the ci in `poems` to the forms in `book` (钦定词谱)."""

    def __init__(self, book: Mapping[str, Mapping[str, Any]], poems: list[str]) -> None:
        self._prosody = Prosody(Usage({}, {}))
        self._corpus = CorpusTunes.from_poems(poems)
        self._book_forms = {name: parse_book_forms(name, entry["qinding"]) for name, entry in book.items()}
        self._forms = {form.name: form for forms in self._book_forms.values() for form in forms}
        self._book_names: dict[str, list[str]] = defaultdict(list)  # maps each name or alias to its keys in `book`
        for name, entry in book.items():
            for alias in dict.fromkeys([name, to_simplified(name), *entry["aliases"]]):
                self._book_names[alias].append(name)
        self._poems_by_form: dict[str, list[Poem]] = defaultdict(list)
        self._form_counts: dict[str, Counter[str]] = defaultdict(Counter)  # keyed by the tune name in the poem title
        poems_by_name = defaultdict(list)
        for title, clauses in map(parse_poem, poems):
            poems_by_name[parse_tune_names(title)[-1]].append(Poem.from_clauses(clauses))
        for name, tune_poems in poems_by_name.items():
            if name not in NON_TUNE_TITLES:
                self._match_poems(name, tune_poems)

    def _match_poems(self, name: str, poems: list[Poem]) -> None:
        """Assign each of `poems` to a form of tune `name`, else to any similar form, else to a learned form."""
        book_names = self._book_names.get(name, [])
        named_forms = [form for book_name in book_names for form in self._book_forms[book_name]]
        all_forms = [form for forms in self._book_forms.values() for form in forms]
        unmatched_poems = []
        for poem in poems:
            form = _match_form(poem, named_forms, MAX_MISMATCH, self._prosody)
            if form := form or _match_form(poem, all_forms, MAX_MISMATCH_OF_OTHER_NAME, self._prosody):
                self._add_example(name, form, poem)
            else:
                unmatched_poems.append(poem)
        if name in self._corpus.by_name:
            form = self._corpus.by_name[name].forms[0].to_form(f"{name} (corpus)")
            if all(len(self._forms[other].tones) != len(form.tones) for other in self._form_counts[name]):
                examples = [poem for poem in unmatched_poems if len(poem.text) == len(form.tones)]
                tones = _learn_tones(form, [poem.text for poem in examples], self._prosody)
                self._forms[form.name] = form._replace(tones=tones)
                for poem in examples:
                    self._add_example(name, form, poem)

    def _add_example(self, name: str, form: Form, poem: Poem) -> None:
        self._poems_by_form[form.name].append(poem)
        self._form_counts[name][form.name] += 1

    def adapt_forms(self) -> dict[str, Form]:
        """Return all forms by name, with `marks`, `tones`, `repeats` and `entering_fraction` learned from the poems."""
        marks = _learn_marks(list(self._forms.values()), self._poems_by_form)
        adapted_forms = {}
        for name, form in self._forms.items():
            texts = [poem.text for poem in self._poems_by_form.get(name, ())]
            form = form._replace(marks=marks[name], tones=relax_tones(form, texts, self._prosody))
            entering_fraction = _measure_entering_fraction(form, texts, self._prosody)
            adapted_forms[name] = form._replace(repeats=learn_repeats(form, texts), entering_fraction=entering_fraction)
        return adapted_forms

    def _count_poems_by_form(self, name: str) -> dict[str, int]:
        """Return the poem count of each form of tune `name`, with the tune's forms in 钦定词谱 first."""
        counts = self._form_counts[name]
        is_in_book = name in self._book_forms
        book_name = name if is_in_book else counts.most_common(1)[0][0].split()[0]
        has_evidence = not is_in_book or max(counts.values(), default=0) >= MIN_POEM_COUNT
        book_counts = {
            form.name: counts[form.name] if has_evidence or index == 0 else 0
            for index, form in enumerate(self._book_forms.get(book_name, ()))
        }
        min_count = MIN_OTHER_NAME_POEM_COUNT if is_in_book else 1
        return book_counts | {form_name: count for form_name, count in counts.most_common() if count >= min_count}

    def build_catalog(self) -> list[Any]:
        """Return the contents of the file that `load_catalog` reads."""
        forms = self.adapt_forms()
        form_indices = {name: index for index, name in enumerate(forms)}
        other_names = {alias: names[0] for alias, names in self._book_names.items()} | self._corpus.other_names
        tunes = []
        for name in dict.fromkeys([*self._corpus.by_name, *self._book_forms]):
            counts = self._count_poems_by_form(name)
            tunes.append([name, [form_indices[form_name] for form_name in counts], list(counts.values())])
            other_names.pop(name, None)
        for name, counts in self._form_counts.items():
            if counts and name not in self._book_forms and name not in self._corpus.by_name:
                form_name, count = counts.most_common(1)[0]
                if count >= MIN_EVIDENCE_COUNT:
                    other_names.setdefault(name, form_name.split()[0])
        return [list(forms.values()), tunes, other_names]

    def learn_usage(self, shi_poems: Iterable[str]) -> Usage:
        """Return the `Usage` counts of the matched ci, and of the rhymes of the regulated poems in `shi_poems`."""
        examples = [
            (poem.text, form) for name, form in self.adapt_forms().items() for poem in self._poems_by_form.get(name, ())
        ]
        regulated_tunes = build_regulated_tunes()
        for title, clauses in map(parse_poem, shi_poems):
            if title in regulated_tunes:
                form = regulated_tunes[title].forms[0]  # the rhyme indices of `forms[0]` are common to all four forms
                examples.append((join_clauses(clauses), form))
        return count_usage(examples, self._prosody)
