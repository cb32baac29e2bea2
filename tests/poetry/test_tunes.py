"""Tests of the bundled catalog and of learning forms from poems."""

import json
import lzma

import pytest
from support import get_data_directory

from nnlib.poetry.catalog_learning import CatalogLearner
from nnlib.poetry.corpus_forms import CorpusForm, CorpusTunes
from nnlib.poetry.poet import to_poet
from nnlib.poetry.tunes import load_catalog


def test_catalog_has_every_form_of_the_book():
    book = json.loads(lzma.decompress((get_data_directory("prosody") / "tunes.json.xz").read_bytes()))
    catalog = to_poet(None).get_catalog()

    for name, entry in book.items():
        forms = catalog.find_tune(name).forms
        assert [(form.lengths, set().union(*form.rhyme_sets)) for form in forms[: len(entry["qinding"])]] == [
            (variant["clause_lengths"], set().union(*variant["rhyme_sets"])) for variant in entry["qinding"]
        ]
        assert forms[0].book_tones == entry["qinding"][0]["tones"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("江神子", "江城子"),
        ("蝶戀花", "蝶恋花"),
        ("《鵲踏枝》", "蝶恋花"),
        ("念奴娇·赤壁怀古", "念奴娇"),
        ("闲中好", "閒中好"),
    ],
)
def test_tune_is_found_by_another_name(query, expected):
    assert load_catalog().find_tune(query).name == expected


def test_unknown_tune_raises_with_similar_names():
    with pytest.raises(ValueError, match="Nearest: 蝶恋花"):
        load_catalog().find_tune("蝶恋华")


@pytest.mark.parametrize(("name", "length"), [("江城子", 70), ("浪淘沙", 54), ("蝶恋花", 60)])
def test_usual_form_is_that_of_song_poets(name, length):
    assert len(load_catalog().find_tune(name).select_forms()[0].tones) == length


def test_often_violated_tone_is_relaxed():
    form = load_catalog().find_tune("水调歌头").forms[0]

    assert (form.book_tones[12], form.tones[12]) == ("平", "中")


@pytest.fixture(scope="module")
def learned_form():
    """Return a form learned from poems that all repeat the second clause, and half of which violate the first tone."""
    book = {
        "小令": {
            "aliases": [],
            "qinding": [{"tones": "平平仄平仄平仄", "clause_lengths": [3, 2, 2], "rhyme_sets": [[2, 4, 6]]}],
        }
    }
    poems = [
        f"小令\n{first}{second}月。\n{word}。\n{word}。"
        for first, second, word in zip("春秋夜晓", "江山云林", ["飞雪", "离别", "清绝", "时节"], strict=True)
    ]
    return CatalogLearner(book, poems).adapt_forms()["小令 1"]


def test_relaxed_tones_are_learned_from_poems(learned_form):
    assert learned_form.tones == "中平仄平仄平仄"


def test_refrain_is_learned_from_poems(learned_form):
    assert learned_form.repeats == [(5, 3), (6, 4)]


def test_entering_tone_rhymes_are_learned_from_poems(learned_form):
    assert learned_form.entering_fraction == 1


def test_a_form_and_its_modern_rhymes_are_learned_from_poems_alone():
    rhymes = ["山天前", "花家涯", "楼秋愁", "东风红", "香长乡"] * 2
    poems = [
        f"小令\n一二，三{a[0]}。\n四五{b[0]}。\n六{a[1]}。\n七{b[2]}。"
        for a, b in zip(rhymes[1:], rhymes, strict=False)
    ]

    tunes = CorpusTunes.from_poems([*poems, "小令\n残缺。", "孤调\n一二三。"]).by_name

    assert {name: tune.forms for name, tune in tunes.items()} == {
        "小令": [CorpusForm([2, 2, 3, 2, 2], list("，。。。。"), [1, 2, 1, 2])]
    }
