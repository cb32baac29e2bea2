"""Song-dynasty ci, and other poems in the same formats."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from nnlib._utils.compression import open_input
from nnlib._utils.files import PathLike
from nnlib._utils.text_files import iter_text
from nnlib.datasets.download import find_or_download_dataset
from nnlib.text import Corpus

COLLECTION_URL = (
    "https://raw.githubusercontent.com/chinese-poetry/chinese-poetry/99ebbef7e1345c0985c44b9fd96a3f9e776f117b"
)
SONG_CI_URL = f"{COLLECTION_URL}/%E5%AE%8B%E8%AF%8D/"
SONG_CI_SHA256 = {
    "ci.song.0.json": "7761bc5ef50305753ea3dcea9e1ef3164e153e3ee366169e9c5a9a7d85b21b22",
    "ci.song.1000.json": "5f79a2d9011e6d414f04e51176c5d4f4c762fd784dce98b035968367b6f2ef4e",
    "ci.song.2000.json": "f700d8e14df62d371dfba7ce18bf1641c304540907b26b68d356c4b6b256fe8d",
    "ci.song.3000.json": "1791391a8a2ca855e133f7ea48bf0c104b3890d628ae2929f9378960a66c1427",
    "ci.song.4000.json": "48c3e33bab920e17929ea08300c4c5ca72b246669ed5767e5cb985d894514150",
    "ci.song.5000.json": "1e10ee4be18e225c2efa0bb8d58691ebb6d40cd83588f308d9635a37392bdadd",
    "ci.song.6000.json": "8ff2b21b4e92a435f72da04fcb935a6a3498e839cde5c837ea418871f133c248",
    "ci.song.7000.json": "8fe3f7ac40ab7d6c80cdd42305e848c1dc51cff26bc42b335ddfdfaccd48d1ba",
    "ci.song.8000.json": "8d9c26a4aa62264d2eea853944e47a1420dd94e7465bee7c3e52cec2cf8bd653",
    "ci.song.9000.json": "bd6a4d90b17ef195f32e38dfa483b0d39d671db3cdd5b462b292aac6916f26a6",
    "ci.song.10000.json": "8d37b015132bf9776fb41c44d445572d2cd9bf5e250dde213596c480e5962545",
    "ci.song.11000.json": "9a4f5082638f82339afbde99f1af7bae1719207f77d5516cb8f6d370c9c1d0c9",
    "ci.song.12000.json": "a89094fed6b3003c171a9036052ff6a289367b4dd68d97c000b5f5e90ea2df2f",
    "ci.song.13000.json": "dd51b268dec508d44a18e2d4a84edd109ff8c532b6eace4160ea88674f62515c",
    "ci.song.14000.json": "9d7410bcaebc31685e3d999c6af218a3583fd8e9f57cacf640c66607121e2dbf",
    "ci.song.15000.json": "5e441c85494955290138ed8561decb3f302d3628fe390cea3477e1d446039525",
    "ci.song.16000.json": "d003d66c58e40fab1d2a40f17f6149eef53a126c7e54b035153ceae4fe707742",
    "ci.song.17000.json": "b46b9f908b5bb0a3b4dd18f268c233a50b8b794d6ab1ec79afcb3612792f0574",
    "ci.song.18000.json": "751cf8ee2a925f4957d010e6f4bf46cc9e0a90a176cfb731185ba43ecb72b14b",
    "ci.song.19000.json": "c6becb6a81cc04e25564f501ff768482b6c328d976c48e2003c8b8bd94ef4612",
    "ci.song.20000.json": "1dfc08051969ab2ecdfa3eea8b29bf79d3dfe9ad1133127f25f622c2b14348c2",
    "ci.song.21000.json": "3344ba453ae7840339944ce29e4295b5b668d79f79210a99e6e1a58ee874dbc5",
}
#: Matches the final punctuation of a verse line. Does not match titles that end in an ASCII "?" or "!", or that
#: consist of a numeral and a period.
_VERSE_ENDING = re.compile(r"([。，、；？！,;]|[a-z]\.|[\u3400-\u9fff][.\uff0e?!])[”」』\"']*$")
#: Matches a line of verse clauses that has no final punctuation mark.
_VERSE_CLAUSES = re.compile(r"[\u3400-\u9fff]{3,}([，；。][\u3400-\u9fff]{3,})+")


def song_ci(
    path: PathLike | None = None, *, encoding: str = "utf-8", errors: str = "strict", url: str = SONG_CI_URL
) -> list[str]:
    """Load the 21,050 poems of the Quan Song Ci, or other poems in the same formats.

    The collection is from chinese-poetry, by JackeyGao and contributors (MIT licence).

    Parameters
    ----------
    path : path, optional
        A text file with a blank line between poems, a .json file with a list of
        `{"rhythmic": tune, "paragraphs": lines}`, or a directory with `songci.txt` or the files
        `ci.song.<number>.json`. By default the poems are read from `$NNLIB_DATA/songci` if that exists, and are
        otherwise downloaded once.
    encoding, errors : str
        The text encoding and the handler for decoding errors, as in `Corpus`.
    url : str
        The base URL of the download.

    Returns
    -------
    list of str
        The poems. The first line of each poem is its tune name.

    Examples
    --------
    >>> len(song_ci())  # doctest: +SKIP
    21050
    """
    source = Path(
        path or find_or_download_dataset("songci", url, SONG_CI_SHA256, "pass the path of a poem file")
    ).expanduser()
    poems: list[str] = []
    for file in _find_poem_files(source) if source.is_dir() else [source]:
        with open_input(file) as input_file:
            is_json = ".json" in map(str.lower, Path(input_file.name).suffixes)
            text = "".join(iter_text(input_file, encoding, errors))
        poems += _parse_json(text, file) if is_json else _parse_blocks(text, file)
    return poems


def _find_poem_files(directory: Path) -> list[Path]:
    if (text_path := directory / "songci.txt").exists():
        return [text_path]
    matches = ((re.fullmatch(r"ci\.song\.(\d+)\.json", file.name), file) for file in directory.iterdir())
    if not (numbered_files := sorted((int(match[1]), file) for match, file in matches if match)):
        raise FileNotFoundError(
            f"{directory} has neither songci.txt nor files such as ci.song.0.json. Pass a file path."
        )
    return [file for _, file in numbered_files]


def _strip_lines(text: str) -> list[str]:
    return [stripped for line in text.splitlines() if (stripped := line.strip())]


def _parse_blocks(text: str, path: Path) -> Iterator[str]:
    corpus = Corpus(io.StringIO(text), "char", "blocks")
    corpus.name = str(path)
    for block_number, characters in enumerate(corpus, 1):
        title, *verses = _strip_lines("".join(characters))
        if not verses or _VERSE_ENDING.search(title) or _VERSE_CLAUSES.fullmatch(title):
            problem = "starts with a line of verse" if verses else "has only one line"
            raise ValueError(
                f"Block {block_number} of {path} {problem}, {title[:40]!r}, but a poem is a title and its lines. "
                "A blank line ends a poem: remove those inside a poem, add the missing title, or use a .json file."
            )
        yield "\n".join([title, *verses])


def _parse_json(text: str, path: Path) -> Iterator[str]:
    try:
        records = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(records, list) or not records:
        raise ValueError(f"{path} must contain a list of one or more poems.")
    for poem_number, record in enumerate(records, 1):
        match record:
            case {"rhythmic": str(tune), "paragraphs": list(lines)} if tune.strip() and {*map(type, lines)} <= {str}:
                yield "\n".join(_strip_lines("\n".join([tune, *lines])))
            case _:
                raise ValueError(
                    f'Poem {poem_number} of {path} needs a string "rhythmic" and a string list "paragraphs".'
                )
