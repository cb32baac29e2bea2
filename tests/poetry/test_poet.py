"""Tests of generation with the bundled model. Tones and rhymes are compared directly with the rhyme book data."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from pypinyin import Style, pinyin

from nnlib.poetry import Poet, write_poems
from nnlib.poetry.constraints import PoemConstraint
from nnlib.poetry.poet import to_poet
from nnlib.poetry.rhyme_books import read_data_file
from nnlib.poetry.rhyme_systems import ClassicalRhymes
from nnlib.poetry.tunes import load_catalog

pytestmark = pytest.mark.optimized

FORMAT_1_DIRECTORY = Path(__file__).parent / "format_1"
HUAN_XI_SHA = "漠漠轻寒上小楼。\n晓阴无赖似穷秋。\n淡烟流水画屏幽。\n自在飞花轻似梦，无边丝雨细如愁。\n宝帘闲挂小银钩。"


@cache
def index_book(name, key):
    """Map each character in the data file `name` to its set of `(is_level, group)` pairs."""
    readings = defaultdict(set)
    for row in read_data_file(name):
        for character in row["characters"]:
            readings[character].add((row["tone"] == "平", row[key]))
    return readings


def get_readings(character):
    return index_book("rhymes_common", "cilin")[character] or index_book("rhymes_full", "cilin")[character]


def has_tones(text, pattern):
    characters = re.findall(r"\w", text)
    return all(
        tone == "中" or any(is_level == (tone == "平") for is_level, _ in get_readings(character))
        for character, tone in zip(characters, pattern, strict=True)
    )


def get_common_readings(characters):
    return set.intersection(*map(get_readings, characters))


def get_modern_vowel(character):
    final = pinyin(character, Style.FINALS)[0][0]
    return {"in": "en", "vn": "en", "ing": "eng"}.get(final) or re.sub("^[iuv](?=[aeo])", "", final)


@pytest.fixture(scope="module")
def die_lian_hua():
    return write_poems("蝶恋花", 2, seed=0)


def test_poem_has_the_clause_lengths(die_lian_hua):
    assert [[*map(len, re.findall(r"\w+", text))] for text in die_lian_hua] == [[7, 4, 5, 7, 7] * 2] * 2


def test_poem_has_the_tone_pattern(die_lian_hua):
    stanza = "中仄中平平仄仄" + "中仄平平中仄平平仄" + "中仄中平平仄仄" + "中平中仄平平仄"

    assert all(has_tones(text, stanza * 2) for text in die_lian_hua)


def test_lines_end_in_different_characters_of_one_oblique_rhyme(die_lian_hua):
    for text in die_lian_hua:
        endings = re.findall("(.)。", text)
        assert len(set(endings)) == 8
        assert any(not is_level for is_level, _ in get_common_readings(endings))


def test_rhyme_changes_where_the_tune_requires_it():
    (text,) = write_poems("菩萨蛮", seed=0)

    endings = re.findall("(.)。", text)
    readings = [get_common_readings(endings[index : index + 2]) for index in range(0, 8, 2)]

    assert all(any(is_level == bool(index % 2) for is_level, _ in pair) for index, pair in enumerate(readings))
    assert readings[0] != readings[2]


@pytest.mark.parametrize(
    ("tune", "pattern"),
    [("如梦令", r"。\n(..)。\n\1。"), ("钗头凤", r"(.)。\n\1。\n\1。$"), ("忆秦娥", r"^...。\n....(...)。\n\1。")],
)
def test_poem_has_the_refrain(tune, pattern):
    assert re.search(pattern, *write_poems(tune, seed=0))


def test_acrostic_character_in_a_refrain_is_repeated():
    (text,) = write_poems("如梦令", acrostic="春风得意", seed=0)

    assert "".join(line[0] for line in text.splitlines()[:5]) == "春风得意意"


def test_acrostic_overrides_a_refrain_that_it_contradicts():
    (text,) = write_poems("如梦令", acrostic="春风得意马蹄", seed=0)

    assert "".join(line[0] for line in text.splitlines()) == "春风得意马蹄"


@pytest.mark.parametrize(("tune", "line_length", "line_count"), [("五绝", 5, 4), ("七律", 7, 8)])
def test_shi_has_one_level_rhyme_and_alternating_tones(tune, line_length, line_count):
    lines = re.findall(r"\w+", *write_poems(tune, seed=0))

    rhymes = set.intersection(*(index_book("rhymes_full", "pingshui")[line[-1]] for line in lines[1::2]))
    patterns = ["中平中仄中平中"[:line_length], "中仄中平中仄中"[:line_length]]

    assert [len(line) for line in lines] == [line_length] * line_count
    assert any(is_level for is_level, _ in rhymes)
    assert any(
        all(has_tones(line, patterns[((index + 1) // 2 + offset) % 2]) for index, line in enumerate(lines))
        for offset in (0, 1)
    )


def test_every_tune_has_candidates_for_each_position():
    poet = to_poet(None)
    system = ClassicalRhymes(poet.model.vocabulary, poet.corpus)
    rng = np.random.default_rng(0)
    for tune in load_catalog().tunes.values():
        form = system.adapt_form(tune.select_forms()[0])
        rhymes = system.choose_rhymes(tune.name, form, {}, rng)
        slots = PoemConstraint(form, {}, rhymes, system, system.is_character).slots
        assert min(slot.mask.sum() for slot in slots if slot.mask is not None) >= 20, tune.name


def test_modern_rhyme_follows_pinyin():
    (text,) = write_poems("渔家傲", rhyme="modern", seed=0)

    assert len(set(map(get_modern_vowel, re.findall("(.)。", text)))) == 1


def test_start_sets_the_rhyme():
    (text,) = write_poems("浣溪沙", start="漠漠輕寒上小樓。晓阴", seed=0)

    assert text.startswith("漠漠轻寒上小楼。\n晓阴")
    assert get_common_readings(re.findall("(.)。", text)) == {(True, 12)}


def test_template_keeps_the_other_characters_and_the_rhyme():
    template = HUAN_XI_SHA.replace("漠漠轻寒上小楼", "_" * 7).replace("帘", "幰").replace("宝", "𢅥")

    (text,) = write_poems("浣溪沙", template=f"浣溪沙\n{template}", seed=0)

    assert re.fullmatch(template.replace("_", r"\w"), text)
    assert (True, 12) in get_readings(text[6])
    assert text[6] not in "秋幽愁钩"


def test_template_with_unpunctuated_lines_and_spaced_placeholders_is_preserved():
    (text,) = write_poems("五绝", template="白日依山尽\n黄河入海流\n_ _ _ _ _，更上一层楼。", seed=0)

    assert re.fullmatch("白日依山尽，黄河入海流。\n.....，更上一层楼。", text)


def test_oblique_first_character_is_compensated_by_a_level_third():
    (text,) = write_poems("五绝", start="白日依山尽，大", seed=0)

    assert has_tones(text[6:11], "仄平平仄平")


def test_template_selects_the_form_of_its_length():
    (text,) = write_poems("忆江南", template="江南好，□□□□□。日出江花红胜火，春来江水绿如蓝。能不忆江南？", seed=0)

    assert len(re.findall(r"\w", text)) == 27


def test_theme_keyword_appears():
    assert sum("梅" in text for text in write_poems("忆江南", 3, theme="梅花", variant=1, seed=0)) >= 2


def test_free_poem_continues_the_start():
    assert write_poems("浣溪沙", start="春风", free=True, seed=0)[0].startswith("春风")


def test_seed_determines_the_poem():
    first, second, third = (write_poems("五绝", seed=seed) for seed in (1, 1, 2))

    assert first == second != third


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "春风，"}, "do not fit"),
        ({"acrostic": "春" * 9}, "do not fit"),
        ({"template": "_" * 99}, "do not fit"),
        ({"template": "漠漠轻寒上小楼。？？？"}, "Write _ or"),
        ({"start": "spring"}, "Chinese"),
        ({"start": "春", "acrostic": "秋"}, "start has 春 where the acrostic needs 秋"),
        ({"theme": "，"}, "theme must have"),
        ({"theme": "梅", "free": True}, "theme is a constraint"),
        ({"variant": 99}, "variant of 浣溪沙 must be at most"),
        ({"rhyme": "pinyin"}, "rhyme"),
    ],
    ids=str,
)
def test_unusable_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        write_poems("浣溪沙", **options)


@pytest.mark.parametrize("options", [{}, {"rhyme": "modern"}], ids=str)
def test_format_1_directory_writes_in_its_own_tune(options):
    (text,) = write_poems("自度曲", model=FORMAT_1_DIRECTORY, seed=0, **options)

    assert [*map(len, re.findall(r"\w+", text))] == [7] * 6


def test_truncated_tunes_file_raises_with_its_name(tmp_path):
    (tmp_path / "model.safetensors").write_bytes((FORMAT_1_DIRECTORY / "model.safetensors").read_bytes())
    (tmp_path / "tunes.json").write_bytes((FORMAT_1_DIRECTORY / "tunes.json").read_bytes()[:100])

    with pytest.raises(ValueError, match=r"tunes\.json is truncated"):
        Poet.load(tmp_path)
