"""The form of a poem: its clause lengths, tone pattern, rhymes and refrains."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from nnlib.poetry.rhyme_books import CILIN, LEVEL, PINGSHUI
from nnlib.poetry.verse import is_line_end


class Form(NamedTuple):
    """One form of a tune. An index counts characters from 0, without punctuation."""

    name: str
    lengths: Sequence[int]  # the number of characters in each clause
    marks: Sequence[str]  # the punctuation after each clause
    tones: str  # 平, 仄 or 中 (either) for each character
    rhyme_sets: Sequence[Sequence[int]]  # the character indices of each rhyme
    book_tones: str = ""  # the pattern in 钦定词谱, before relaxation
    repeats: Sequence[Sequence[int]] = ()  # (index, source) pairs: `index` repeats the character at `source`
    entering_fraction: float | None = None  # the fraction of the oblique rhymes that have the entering tone
    alternatives: Sequence[tuple[int, str]] = ()  # other valid tone patterns, each with its start index
    book: str = CILIN

    @property
    def clause_ends(self) -> list[int]:
        """The index of the last character of each clause."""
        return [end - 1 for end in accumulate(self.lengths)]

    @property
    def line_starts(self) -> list[int]:
        """The index of the first character of each line. In a shi, every clause is a line."""
        ends = zip(self.clause_ends, self.marks, strict=True)
        return [0, *(end + 1 for end, mark in ends if is_line_end(mark) or self.book == PINGSHUI)][:-1]

    def format_lengths(self) -> str:
        return "".join(f"{length}{mark}" for length, mark in zip(self.lengths, self.marks, strict=True))


#: The tone patterns of the four line types of regulated verse, keyed by the tones of characters 4 and 7.
#: A five-character line omits the first two characters. The patterns exclude 孤平 and three final level tones.
_LINE_TONES = {"仄仄": "中平中仄平平仄", "平平": "中仄平平仄仄平", "平仄": "中仄中平平仄仄", "仄平": "中平中仄仄平平"}
#: The valid alternative patterns (拗救) of each line type. The 14-tone pattern spans a couplet, whose second line
#: compensates for the first line.
_LINE_ALTERNATIVES = {
    "仄仄": [["中平中仄仄平仄"], ["中平中仄中仄仄", "中仄中平平仄平"]],
    "平平": [["中仄中平平仄平"]],
    "平仄": [["中仄平平仄平仄"], ["中仄平平仄仄仄"]],
    "仄平": [],
}
_LINE_CYCLE = ["仄仄", "平平", "平仄", "仄平"]


def build_regulated_forms(name: str, line_length: int, line_count: int) -> list[Form]:
    """Return the four forms of a 绝句 or 律诗: a level or oblique opening, with a rhymed or unrhymed first line."""
    forms = []
    for offset in (0, 2):
        for is_first_line_rhymed in (False, True):
            line_types = [_LINE_CYCLE[(offset + index) % 4] for index in range(line_count)]
            if is_first_line_rhymed:
                line_types[0] = line_types[0][0] + LEVEL
            tones = "".join(_LINE_TONES[line_type][-line_length:] for line_type in line_types)
            alternatives = [
                (index * line_length, "".join(line[-line_length:] for line in lines))
                for index, line_type in enumerate(line_types)
                for lines in _LINE_ALTERNATIVES[line_type]
            ]
            rhyme_set = [index for index in range(line_length - 1, len(tones), line_length) if tones[index] == LEVEL]
            label = f"{name} {tones[1]}起{tones[line_length - 1]}收"
            lengths = [line_length] * line_count
            marks = "，。" * (line_count // 2)
            forms.append(
                Form(label, lengths, marks, tones, [rhyme_set], tones, alternatives=alternatives, book=PINGSHUI)
            )
    return forms
