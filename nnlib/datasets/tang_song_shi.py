"""Tang and Song shi, cleaned for training together with the Song ci."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from nnlib._utils.compression import open_input
from nnlib._utils.extras import import_extra
from nnlib._utils.files import PathLike, get_cache_directory, write_atomically
from nnlib._utils.text_files import iter_lines
from nnlib.datasets.download import find_local_dataset, find_or_download_dataset
from nnlib.datasets.poetry import COLLECTION_URL, song_ci

SHI_URL = f"{COLLECTION_URL}/%E5%85%A8%E5%94%90%E8%AF%97/"
SHA256_PATH = Path(__file__).with_name("shi_sha256.txt")

_MIN_CLAUSE_COUNT = 4
_MAX_CLAUSE_LENGTH = 12
_MAX_SONG_CLAUSE_COUNT = 8
_POEM_PATTERN = re.compile("[\u3400-\u9fff\U00020000-\U0003ffff，。？！]+。")
_ANNOTATION_PATTERN = re.compile(r"\uff08[^\uff09]*\uff09|\([^)]*\)|\s")
#: Maps variant characters that OpenCC does not convert to the characters that the ci corpus uses.
_VARIANT_CHARACTERS = str.maketrans(
    "隠疎鴈簷鶑慙頼劒髪徧粧浄鬰猨鬭蘂媿鬬臯僊嬾櫂巵馿鼇賸煖髙牋隣妬閙罇斾歛覩隄褭堦椀餠茆懃鉏"
    "寛慇怱毬懽筯彊撚秪祇檝廻缾埽飜髣髴踈燄鳯畧鏁犂峩拏穉邉麤暎悮遯俛栢欵逈桮竝磵潄緜餘",
    "隐疏雁檐莺惭赖剑发遍妆净郁猿斗蕊愧斗皋仙懒棹卮驴鳌剩暖高笺邻妒闹樽旆敛睹堤袅阶碗饼茅勤锄"
    "宽殷匆球欢箸强捻只只楫回瓶扫翻仿佛疏焰凤略锁犁峨拿稚边粗映误遁俯柏款迥杯并涧漱绵馀",
)
_TITLE_BY_SHAPE = {(5,) * 4: "五绝", (7,) * 4: "七绝", (5,) * 8: "五律", (7,) * 8: "七律"}


def shi(
    path: PathLike | None = None, *, encoding: str = "utf-8", errors: str = "strict", url: str = SHI_URL
) -> list[str]:
    """Load 252,738 Tang and Song shi in simplified characters, or a file with one poem per line.

    The collection is from chinese-poetry, by JackeyGao and contributors (MIT licence). It excludes damaged poems,
    duplicates, Song poems of more than 8 clauses, and poems that share two consecutive clauses with a `song_ci` poem.

    Parameters
    ----------
    path : path, optional
        A text file with one punctuated poem on each line. By default the poems are read from
        `$NNLIB_DATA/shi/shi.txt.xz` if that directory exists. Otherwise 135 MB are downloaded and converted once, which
        needs the `poetry` extra.
    encoding, errors : str
        The text encoding and the handler for decoding errors, as in `Corpus`.
    url : str
        The base URL of the download.

    Returns
    -------
    list of str
        The poems, in the layout of `song_ci`. The first line of each is 五绝, 七绝, 五律 or 七律 if the poem has the
        clause lengths of that form, and otherwise 古诗.

    Examples
    --------
    >>> len(shi())  # doctest: +SKIP
    252738
    """
    if path is None:
        directory = find_local_dataset("shi")
        path = directory / "shi.txt.xz" if directory else _download_and_convert_poems(url)
    poems = []
    with open_input(path) as file:
        for line_number, line in iter_lines(file, encoding, errors):
            text = line.strip()
            shape = tuple(map(len, _split_clauses(text)))
            if len(shape) < 2:
                raise ValueError(f"Line {line_number} of {path}, {text[:40]!r}, is not a whole poem with punctuation.")
            lines = text.replace("。", "。\n").rstrip()
            poems.append(f"{_TITLE_BY_SHAPE.get(shape, '古诗')}\n{lines}")
    if not poems:
        raise ValueError(f"There is no text in {path}.")
    return poems


def _split_clauses(text: str) -> list[str]:
    return re.findall(r"[^，。、？！；\s]+", text)


def _download_and_convert_poems(url: str) -> Path:
    """Return the path of the cached `shi.txt`.

    If the file is missing, download the collection from `url` and convert it.
    """
    path = get_cache_directory() / "shi" / "shi.txt"
    if not path.exists():
        import_extra("opencc", "poetry")  # fail before the download if OpenCC is not installed
        checksums = {name: checksum for checksum, name in map(str.split, SHA256_PATH.read_text("ascii").splitlines())}
        directory = find_or_download_dataset("shi", url, checksums, "pass the path of a poem file")
        poems = _iter_clean_poems([directory / name for name in checksums], song_ci())
        write_atomically(path, (f"{poem}\n".encode() for poem in poems))
    return path


def _iter_clean_poems(files: Iterable[Path], ci_poems: list[str]) -> Iterator[str]:
    """Yield the poems in the JSON `files` that pass the filters of `shi`, converted to the script of `ci_poems`."""
    converter = import_extra("opencc", "poetry").OpenCC("t2s")
    ci_characters = set("".join(ci_poems))
    ci_pairs = {pair for poem in ci_poems for pair in pairwise(_split_clauses(poem.partition("\n")[2]))}
    previous_pairs: set[tuple[str, str]] = set()

    def choose_character_variant(traditional: str, simplified: str) -> str:
        """Return `traditional` if only that variant is in `ci_characters`, else `simplified`.

        餘 is always preserved, because the ci corpus distinguishes 餘 (written 馀) from 余.
        """
        is_traditional_in_ci = traditional in ci_characters and simplified not in ci_characters
        return traditional if traditional == "餘" or is_traditional_in_ci else simplified

    for file in files:
        for record in json.loads(file.read_bytes()):
            source = _ANNOTATION_PATTERN.sub("", "".join(record["paragraphs"]))
            text = "".join(map(choose_character_variant, source, converter.convert(source))).translate(
                _VARIANT_CHARACTERS
            )
            clauses = _split_clauses(text)
            if not _POEM_PATTERN.fullmatch(text) or len(clauses) < _MIN_CLAUSE_COUNT:
                continue
            is_long_song_poem = ".song." in file.name and len(clauses) > _MAX_SONG_CLAUSE_COUNT
            if is_long_song_poem or max(map(len, clauses)) > _MAX_CLAUSE_LENGTH:
                continue
            pairs = set(pairwise(clauses))
            is_duplicate = len(pairs & previous_pairs) >= len(pairs) / 3
            if not is_duplicate and pairs.isdisjoint(ci_pairs):
                previous_pairs |= pairs
                yield text
