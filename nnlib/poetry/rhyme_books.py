"""Character readings: classical readings from 词林正韵 and 平水韵, and modern readings from pinyin."""

import json
import lzma
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from nnlib._utils.extras import import_extra

DATA_DIRECTORY = Path(__file__).parent / "data"
LEVEL = "平"
OBLIQUE = "仄"
ANY_TONE = "中"
#: Groups 1 to 14 of 词林正韵 have level, rising and departing tones. Groups 15 and above have the entering tone.
FIRST_ENTERING_GROUP = 15
CILIN = "词林正韵"
PINGSHUI = "平水韵"
_PINGSHUI_NAMES = (
    "东冬江支微鱼虞齐佳灰真文元寒删先萧肴豪歌麻阳庚青蒸尤侵覃盐咸"
    "董肿讲纸尾语麌荠蟹贿轸吻阮旱潸铣筱巧皓哿马养梗迥有寝感俭豏"
    "送宋绛寘未御遇霁泰卦队震问愿翰谏霰啸效号个祃漾敬径宥沁勘艳陷"
    "屋沃觉质物月曷黠屑药陌锡职缉合叶洽"
)

#: Comma-separated groups of rhyming pinyin finals, which differ only in a glide before the vowel. The first final
#: of a group is the rhyme name, and v denotes ü.
MODERN_RHYMES = (
    "a ia ua, o uo io, e, ie ve, i, u, v, ai uai, ei uei, ao iao, ou iou, an ian uan van, en in uen vn, "
    "ang iang uang, eng ing ueng, ong iong, er"
)
_RHYME_BY_FINAL = {final: finals.split()[0] for finals in MODERN_RHYMES.split(",") for final in finals.split()}


class Reading(NamedTuple):
    """A classical reading: a `tone`, 平 or 仄, and a rhyme `group` number in 词林正韵 or 平水韵."""

    tone: str
    group: int

    def __str__(self) -> str:
        return f"{self.tone}{self.group}"


def format_rhyme(group: int, book: str) -> str:
    return f"{book} {_PINGSHUI_NAMES[group - 1]}韵" if book == PINGSHUI else f"{book} group {group}"


def read_data_file(name: str) -> Any:
    return json.loads(lzma.decompress((DATA_DIRECTORY / f"{name}.json.xz").read_bytes()))


class RhymeBooks:
    """The contents of the two rhyme books."""

    def __init__(self) -> None:
        self._common_readings: dict[str, list[Reading]] = defaultdict(list)
        self._reading_pairs: dict[str, list[dict[str, Reading]]] = defaultdict(list)  # each dict is keyed by book
        self._cilin_readings: dict[int, list[Reading]] = defaultdict(list)
        for row in read_data_file("rhymes_common"):
            reading = self._parse_reading(row, "cilin")
            for character in dict.fromkeys(row["characters"]):
                self._common_readings[character].append(reading)
        for row in read_data_file("rhymes_full"):
            pair = {CILIN: self._parse_reading(row, "cilin"), PINGSHUI: self._parse_reading(row, "pingshui")}
            self._cilin_readings[row["pingshui"]].append(pair[CILIN])
            for character in row["characters"]:
                self._reading_pairs[character].append(pair)

    @staticmethod
    def _parse_reading(row: dict[str, Any], group_key: str) -> Reading:
        return Reading(LEVEL if row["tone"] == LEVEL else OBLIQUE, row[group_key])

    def is_common(self, character: str) -> bool:
        return character in self._common_readings

    def get_readings(self, character: str, book: str = CILIN) -> list[Reading]:
        """Return the readings of `character`, without the rare readings of a common character."""
        readings = self._common_readings.get(character, [])
        if book == PINGSHUI:
            readings = [pair[book] for pair in self._reading_pairs.get(character, ()) if pair[CILIN] in readings]
        return readings or self.get_all_readings(character, book)

    def get_all_readings(self, character: str, book: str = CILIN) -> list[Reading]:
        common_readings = self._common_readings.get(character, ()) if book == CILIN else ()
        return list(dict.fromkeys([*common_readings, *(pair[book] for pair in self._reading_pairs.get(character, ()))]))

    def get_cilin_readings(self, pingshui_group: int) -> list[Reading]:
        """Return the readings of the one or two 词林正韵 groups that contain the 平水韵 rhyme `pingshui_group`."""
        return self._cilin_readings[pingshui_group]


@cache
def load_rhyme_books() -> RhymeBooks:
    return RhymeBooks()


@cache
def get_modern_rhyme(character: str) -> str | None:
    """Return the rhyme of the first reading of `character` in modern Mandarin, regardless of its tone."""
    pypinyin = import_extra("pypinyin", "poetry")
    return _RHYME_BY_FINAL.get(pypinyin.lazy_pinyin(character, pypinyin.Style.FINALS)[0])
