"""Classical and modern rhyme systems, which map tones and rhymes to vocabulary masks."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from nnlib.poetry.checking import count_unusual_tones, find_majority_group, find_violations, get_rhyme_groups
from nnlib.poetry.corpus_forms import CorpusTunes
from nnlib.poetry.forms import Form
from nnlib.poetry.prosody import load_prosody
from nnlib.poetry.rhyme_books import (
    ANY_TONE,
    FIRST_ENTERING_GROUP,
    LEVEL,
    OBLIQUE,
    PINGSHUI,
    Reading,
    get_modern_rhyme,
    load_rhyme_books,
)
from nnlib.poetry.verse import is_ideograph
from nnlib.text import Vocabulary

MIN_RHYME_SIZE = 20  # the minimum character count of a rhyme; smaller rhymes overconstrain sampling
#: The fraction of oblique rhymes that have the entering tone, for a form with no poem in the corpus.
_DEFAULT_ENTERING_FRACTION = 0.2


class RhymeSystem[Rhyme](ABC):
    """The tones and rhymes of the tokens in `vocabulary`."""

    def __init__(self, vocabulary: Vocabulary, corpus: CorpusTunes) -> None:
        self.vocabulary = vocabulary
        self.corpus = corpus
        self.is_character = np.array([is_ideograph(token) for token in vocabulary])

    def adapt_form(self, form: Form) -> Form:
        """Return `form` with only the constraints that this rhyme system enforces."""
        return form

    def fit_characters(self, characters: Mapping[int, str], form: Form) -> tuple[Form, tuple[int, int]]:
        """Return `form` adapted to `characters`, and the numbers of violations and unusual tones."""
        return form, (0, 0)

    def get_tone_mask(self, tone: str) -> NDArray[np.bool_]:
        return self.is_character

    @abstractmethod
    def get_rhyme_mask(self, rhyme: Rhyme, tone: str, book: str) -> NDArray[np.bool_]:
        """Return the mask of the tokens that may end a line of `rhyme` and `tone`."""

    @abstractmethod
    def find_rhyme(self, endings: Mapping[int, str], form: Form) -> Rhyme | None:
        """Return the rhyme that `endings` determine, or None.

        `endings` maps the indices of one rhyme set to user-supplied characters.
        """

    @abstractmethod
    def get_rhyme_weights(self, tune_name: str, form: Form, tones: set[str]) -> Mapping[Rhyme, float]:
        """Return the relative frequency of each rhyme, for a rhyme set whose lines end in `tones`."""

    @abstractmethod
    def is_large_rhyme(self, rhyme: Rhyme, tones: set[str], book: str) -> bool:
        """Return whether `rhyme` has at least `MIN_RHYME_SIZE` characters."""

    @abstractmethod
    def format_label(self, rhyme: Rhyme, tone: str, book: str) -> str:
        """Return the label of `rhyme` in a hint."""

    def choose_rhymes(
        self, tune_name: str, form: Form, characters: Mapping[int, str], rng: np.random.Generator
    ) -> list[Rhyme]:
        """Return one rhyme per set in `form.rhyme_sets`.

        If `characters` do not determine a rhyme, sample an unused rhyme with `rng`.
        """
        fixed_rhymes = [
            self.find_rhyme({index: characters[index] for index in indices if index in characters}, form)
            for indices in form.rhyme_sets
        ]
        rhymes: list[Rhyme] = []
        for indices, rhyme in zip(form.rhyme_sets, fixed_rhymes, strict=True):
            if rhyme is None:
                rhyme = self._draw_rhyme(tune_name, form, indices, [*fixed_rhymes, *rhymes], rng)
            rhymes.append(rhyme)
        return rhymes

    def _draw_rhyme(
        self, tune_name: str, form: Form, indices: Sequence[int], used_rhymes: list, rng: np.random.Generator
    ) -> Rhyme:
        line_tones = [form.tones[index] for index in indices]
        tones = set(line_tones)
        weights = self.get_rhyme_weights(tune_name, form, tones)
        rhymes = [
            rhyme
            for rhyme in weights
            if all(self.get_rhyme_mask(rhyme, tone, form.book).sum() >= 2 * line_tones.count(tone) for tone in tones)
        ]
        if not rhymes:
            raise ValueError(f"The model knows too few characters to rhyme {len(indices)} lines.")
        rhymes = [rhyme for rhyme in rhymes if self.is_large_rhyme(rhyme, tones, form.book)] or rhymes
        rhymes = [rhyme for rhyme in rhymes if rhyme not in used_rhymes] or rhymes
        probabilities = np.array([weights[rhyme] for rhyme in rhymes])
        return rhymes[rng.choice(len(rhymes), p=probabilities / probabilities.sum())]


class ClassicalRhymes(RhymeSystem[int]):
    """A rhyme system based on the usual readings in 词林正韵, or in 平水韵 for a shi."""

    def __init__(self, vocabulary: Vocabulary, corpus: CorpusTunes) -> None:
        super().__init__(vocabulary, corpus)
        self._prosody = load_prosody()
        usual_tones = [self._prosody.get_usual_tones(token) for token in vocabulary]
        self._tone_masks = {tone: np.array([tone in tones for tones in usual_tones]) for tone in (LEVEL, OBLIQUE)}
        self._tone_masks[ANY_TONE] = self._tone_masks[LEVEL] | self._tone_masks[OBLIQUE]
        self._get_rhyme_masks = cache(self._build_rhyme_masks)
        self._count_rhyme_uses = cache(self._prosody.count_rhyme_uses)

    def _build_rhyme_masks(self, book: str) -> dict[Reading, NDArray[np.bool_]]:
        masks: dict[Reading, NDArray[np.bool_]] = defaultdict(lambda: np.zeros(len(self.vocabulary), bool))
        for token_id, token in enumerate(self.vocabulary):
            for reading in self._prosody.get_usual_rhymes(token, book):
                masks[reading][token_id] = self._tone_masks[reading.tone][token_id]
        return masks

    def adapt_form(self, form: Form) -> Form:
        """Replace `ANY_TONE` at each rhyme index of `form` with the first fixed tone of the rhyme set, or `LEVEL`."""
        tones = list(form.tones)
        for indices in form.rhyme_sets:
            set_tone = next((tones[index] for index in indices if tones[index] != ANY_TONE), LEVEL)
            for index in indices:
                tones[index] = set_tone if tones[index] == ANY_TONE else tones[index]
        return form._replace(tones="".join(tones))

    def fit_characters(self, characters: Mapping[int, str], form: Form) -> tuple[Form, tuple[int, int]]:
        """Replace a line's tones by one of `form.alternatives` if `characters` satisfy only that pattern."""

        def satisfies_tones(start: int, tones: str) -> bool:
            return all(
                tone == ANY_TONE or index not in characters or tone in self._prosody.get_valid_tones(characters[index])
                for index, tone in enumerate(tones, start)
            )

        unusual_count = count_unusual_tones(characters, form, self._prosody)
        for start, tones in form.alternatives:
            stop = start + len(tones)
            if not satisfies_tones(start, form.tones[start:stop]) and satisfies_tones(start, tones):
                form = form._replace(tones=form.tones[:start] + tones + form.tones[stop:])
        return form, (len(find_violations(characters, form, self._prosody)), unusual_count)

    def get_tone_mask(self, tone: str) -> NDArray[np.bool_]:
        return self._tone_masks[tone]

    def get_rhyme_mask(self, rhyme: int, tone: str, book: str) -> NDArray[np.bool_]:
        return self._get_rhyme_masks(book)[Reading(tone, rhyme)]

    def find_rhyme(self, endings: Mapping[int, str], form: Form) -> int | None:
        group_lists = []
        for index, character in endings.items():
            groups = get_rhyme_groups(character, form.tones[index], form.book, self._prosody)
            usual_groups = {reading.group for reading in self._prosody.get_usual_rhymes(character, form.book)}
            group_lists.append(sorted(groups, key=lambda group: group not in usual_groups))
        return find_majority_group(group_lists)

    def get_rhyme_weights(self, tune_name: str, form: Form, tones: set[str]) -> dict[int, float]:
        counts = self._count_rhyme_uses(form.book)[LEVEL if LEVEL in tones else OBLIQUE]
        if LEVEL in tones:
            return dict(counts)
        fraction = _DEFAULT_ENTERING_FRACTION if form.entering_fraction is None else form.entering_fraction
        weights: dict[int, float] = {}
        for is_entering, weight in [(True, fraction), (False, 1 - fraction)]:
            groups = [group for group in counts if (group >= FIRST_ENTERING_GROUP) == is_entering]
            total = sum(counts[group] for group in groups)
            weights |= {group: max(weight, 1e-6) * counts[group] / total for group in groups}
        return weights

    def is_large_rhyme(self, rhyme: int, tones: set[str], book: str) -> bool:
        return all(self.get_rhyme_mask(rhyme, tone, book).sum() >= MIN_RHYME_SIZE for tone in tones)

    def format_label(self, rhyme: int, tone: str, book: str) -> str:
        """Return the 词林正韵 label of `rhyme`.

        If the vocabulary has no hint token for that label, return the group's most frequent modern rhyme.
        """
        label = str(load_rhyme_books().get_cilin_readings(rhyme)[0] if book == PINGSHUI else Reading(tone, rhyme))
        if f"<{label}>" in self.vocabulary:
            return label
        characters = {self.vocabulary.tokens[index] for index in np.flatnonzero(self.get_rhyme_mask(rhyme, tone, book))}
        counts = {modern: len(characters.intersection(text)) for modern, text in self.corpus.rhyme_characters.items()}
        return max(counts, key=counts.__getitem__, default=label)


class ModernRhymes(RhymeSystem[str]):
    """A rhyme system based on the finals of modern Mandarin, with no tone constraints."""

    def __init__(self, vocabulary: Vocabulary, corpus: CorpusTunes) -> None:
        super().__init__(vocabulary, corpus)
        self._get_rhyme_mask = cache(self._build_rhyme_mask)

    def _build_rhyme_mask(self, rhyme: str) -> NDArray[np.bool_]:
        """Return the mask of the characters that are attested for `rhyme` in the corpus.

        If fewer than `MIN_RHYME_SIZE` are attested, include every character whose modern rhyme is `rhyme`.
        """
        attested = set(self.corpus.rhyme_characters.get(rhyme, ""))
        mask = np.array([token in attested for token in self.vocabulary])
        if mask.sum() < MIN_RHYME_SIZE:
            mask = np.array([is_ideograph(token) and get_modern_rhyme(token) == rhyme for token in self.vocabulary])
        return mask

    def adapt_form(self, form: Form) -> Form:
        return form._replace(tones=ANY_TONE * len(form.tones), repeats=())

    def get_rhyme_mask(self, rhyme: str, tone: str, book: str) -> NDArray[np.bool_]:
        return self._get_rhyme_mask(rhyme)

    def find_rhyme(self, endings: Mapping[int, str], form: Form) -> str | None:
        return next(filter(None, map(get_modern_rhyme, endings.values())), None)

    def get_rhyme_weights(self, tune_name: str, form: Form, tones: set[str]) -> Mapping[str, float]:
        if tune_name in self.corpus.by_name:
            return self.corpus.by_name[tune_name].rhymes
        return {rhyme: len(characters) for rhyme, characters in self.corpus.rhyme_characters.items()}

    def is_large_rhyme(self, rhyme: str, tones: set[str], book: str) -> bool:
        return len(self.corpus.rhyme_characters.get(rhyme, "")) >= MIN_RHYME_SIZE

    def format_label(self, rhyme: str, tone: str, book: str) -> str:
        return rhyme
