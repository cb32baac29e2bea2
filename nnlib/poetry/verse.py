"""Parsing poems into titles and clauses."""

import re
from collections.abc import Container
from functools import cache
from typing import Any, NamedTuple

from nnlib._utils.extras import import_extra

IDEOGRAPHS = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
#: Denotes a missing character in the corpus, and a character to generate in a template.
PLACEHOLDER = "□"


class Clause(NamedTuple):
    """A clause's `text`, and its `mark`: the trailing punctuation and line break."""

    text: str
    mark: str


@cache
def _load_script_converter() -> Any:
    return import_extra("opencc", "poetry").OpenCC("t2s")


def to_simplified(text: str) -> str:
    return _load_script_converter().convert(text)


def simplify_unknown_characters(text: str, vocabulary: Container[str]) -> str:
    """Return `text`, with each character simplified if only its simplified form is in `vocabulary`."""
    unknown = {character for character in set(text) if is_ideograph(character) and character not in vocabulary}
    return text.translate({ord(old): new for old in unknown if (new := to_simplified(old)) in vocabulary})


def is_ideograph(token: str) -> bool:
    return re.fullmatch(f"[{IDEOGRAPHS}]", token) is not None


def is_line_end(mark: str) -> bool:
    """Return whether `mark` contains sentence-final punctuation, which follows each rhyme in the corpus."""
    return not set(mark).isdisjoint("。？！.?!")


def split_clauses(text: str) -> list[Clause]:
    """Split `text`, a poem without its title, into clauses. `PLACEHOLDER` is treated as a character."""
    characters = IDEOGRAPHS + PLACEHOLDER
    return [Clause(*parts) for parts in re.findall(f"([{characters}]+)([^{characters}]*)", text)]


def join_clauses(clauses: list[Clause]) -> str:
    """Concatenate the text of `clauses`, without punctuation."""
    return "".join(clause.text for clause in clauses)


def parse_poem(poem: str) -> tuple[str, list[Clause]]:
    title, _, text = poem.partition("\n")
    return title, split_clauses(text)


def get_line_endings(clauses: list[Clause]) -> list[str]:
    """Return the last character of each clause in `clauses` that ends a line."""
    return [clause.text[-1] for clause in clauses if is_line_end(clause.mark)]
