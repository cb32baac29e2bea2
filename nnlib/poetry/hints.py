"""Hint tokens, which precede a clause and encode its length, punctuation mark and rhyme."""

from collections import Counter
from collections.abc import Callable, Sequence

from nnlib.poetry.rhyme_books import LEVEL, OBLIQUE, get_modern_rhyme, load_rhyme_books
from nnlib.poetry.verse import get_line_endings, is_line_end, parse_poem
from nnlib.text import Vocabulary

#: Maps the last character of each line of a poem to a rhyme label.
type RhymeLabeller = Callable[[list[str]], Sequence[str | None]]


def is_hint(token: str) -> bool:
    return len(token) > 2 and token[0] == "<"


def make_hints(length: int, mark: str, rhyme_label: str | None) -> list[str]:
    """Return the hints of a clause, such as `<7。>` and then `<平7>` or `<an>`."""
    return [f"<{length}{mark[:1]}>", *([f"<{rhyme_label}>"] if rhyme_label else [])]


def label_modern_rhymes(endings: list[str]) -> list[str | None]:
    return [get_modern_rhyme(character) for character in endings]


def label_classical_rhymes(endings: list[str]) -> list[str | None]:
    """Label each character in `endings` with its reading that is most frequent among all `endings`."""
    readings = [load_rhyme_books().get_readings(character) for character in endings]
    counts = Counter(reading for options in readings for reading in options)
    return [str(max(options, key=counts.__getitem__)) if options else None for options in readings]


def insert_hints(poem: str, label_rhymes: RhymeLabeller) -> list[str]:
    """Return the tokens of `poem`, with hint tokens before each clause."""
    title, clauses = parse_poem(poem)
    labels = iter(label_rhymes(get_line_endings(clauses)))
    tokens = [*title, "\n"]
    for text, mark in clauses:
        tokens += [*make_hints(len(text), mark, next(labels) if is_line_end(mark) else None), *text, *mark]
    return tokens


def predicts_hints(vocabulary: Vocabulary) -> bool:
    """Return whether `vocabulary` contains hint tokens, but no classical rhyme hints.

    A model with such a vocabulary generates the hint tokens itself.
    """
    hints = list(filter(is_hint, vocabulary))
    return bool(hints) and not any(hint[1] in (LEVEL, OBLIQUE) for hint in hints)
