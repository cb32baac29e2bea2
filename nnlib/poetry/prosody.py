"""The valid and the usual readings of characters, derived from the rhyme books and corpus frequencies."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from nnlib.poetry.rhyme_books import CILIN, LEVEL, OBLIQUE, Reading, load_rhyme_books, read_data_file

#: The minimum fraction of a character's occurrences for a tone or rhyme to be classified as usual.
MIN_USUAL_FRACTION = 0.25
#: The minimum occurrence count for a rare reading to be valid. The reading must also reach `MIN_USUAL_FRACTION`.
MIN_ATTESTED_COUNT = 5


class Usage(NamedTuple):
    """The corpus occurrence counts of each character, by tone and by the rhyme groups of each rhyme book."""

    tone_counts: Mapping[str, Mapping[str, int]]
    rhyme_counts: Mapping[str, Mapping[str, Mapping[str, int]]]  # keyed by book, character and `str(reading)`


def _is_usual(key: str, counts: Mapping[str, int], min_count: int = 0) -> bool:
    return counts.get(key, 0) >= max(MIN_USUAL_FRACTION * sum(counts.values()), min_count)


class Prosody:
    """A lookup of the valid readings, used for validation, and of the usual subset, used for generation."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._books = load_rhyme_books()
        self.get_valid_tones = cache(self._find_valid_tones)
        self.get_valid_rhymes = cache(self._find_valid_rhymes)

    def _find_valid_tones(self, character: str) -> frozenset[str]:
        counts = self._usage.tone_counts.get(character, {})
        all_tones = {reading.tone for reading in self._books.get_all_readings(character)}
        attested_tones = {tone for tone in all_tones if _is_usual(tone, counts, MIN_ATTESTED_COUNT)}
        return frozenset({reading.tone for reading in self.get_valid_rhymes(character, CILIN)} | attested_tones)

    def get_usual_tones(self, character: str) -> set[str]:
        counts = self._usage.tone_counts.get(character, {})
        return {reading.tone for reading in self._books.get_readings(character) if _is_usual(reading.tone, counts)}

    def _find_valid_rhymes(self, character: str, book: str) -> frozenset[Reading]:
        counts = self._usage.rhyme_counts.get(book, {}).get(character, {})
        all_readings = self._books.get_all_readings(character, book)
        attested_readings = {reading for reading in all_readings if _is_usual(str(reading), counts, MIN_ATTESTED_COUNT)}
        return frozenset(attested_readings.union(self._books.get_readings(character, book)))

    def get_usual_rhymes(self, character: str, book: str) -> set[Reading]:
        """Return the readings of `character` in `book` that reach `MIN_USUAL_FRACTION` of its rhyme occurrences.

        If `character` has no rhyme occurrences, return its reading if that is unique, else an empty set.
        """
        readings = self._books.get_readings(character, book)
        if counts := self._usage.rhyme_counts.get(book, {}).get(character):
            return {reading for reading in readings if _is_usual(str(reading), counts)}
        return set(readings) if len(readings) == 1 else set()

    def count_rhyme_uses(self, book: str) -> dict[str, Counter[int]]:
        """Return, for each tone, the number of rhymed characters in each group of `book`."""
        totals: dict[str, Counter[int]] = defaultdict(Counter)
        for counts in self._usage.rhyme_counts[book].values():
            for label, count in counts.items():
                totals[label[0]][int(label[1:])] += count
        return {tone: totals[tone] for tone in (LEVEL, OBLIQUE)}


@cache
def load_prosody() -> Prosody:
    return Prosody(Usage(*read_data_file("usage")))
