"""Tests of `check_poems`, on poems whose prosody is documented in reference works."""

import pytest

from nnlib.poetry import check_poems
from nnlib.poetry.report import MAX_TEXT_LENGTH

RU_MENG_LING = "昨夜雨疏风骤，浓睡不消残酒。试问卷帘人，却道海棠依旧。知否？知否？应是绿肥红瘦。"
DENG_GAO = (
    "风急天高猿啸哀，渚清沙白鸟飞回。无边落木萧萧下，不尽长江滚滚来。"
    "万里悲秋常作客，百年多病独登台。艰难苦恨繁霜鬓，潦倒新停浊酒杯。"
)
PU_SA_MAN = "郁孤台下清江水，中间多少行人泪。西北望长安，可怜无数山。青山遮不住，毕竟东流去。江晚正愁余，山深闻鹧鸪。"


def list_violations(text, tune=None):
    (report,) = check_poems(text, tune)
    return [(violation.position, violation.kind) for violation in report.violations]


@pytest.mark.parametrize(
    ("tune", "text"),
    [
        ("如梦令", RU_MENG_LING),
        ("菩萨蛮", PU_SA_MAN),
        ("七律", DENG_GAO),
        ("七绝", "朝辞白帝彩云间，千里江陵一日还。两岸猿声啼不住，轻舟已过万重山。"),
        ("七绝", "岐王宅里寻常见，崔九堂前几度闻。正是江南好风景，落花时节又逢君。"),
        ("五绝", "向晚意不适，驱车登古原。夕阳无限好，只是近黄昏。"),
        ("七绝", "清明时节雨纷纷，路上行人欲断魂。借问酒家何处有，牧童遥指杏花村。"),
    ],
    ids=["refrain", "four rhymes", "律诗", "绝句", "拗 in one line", "拗 in a couplet", "neighbouring rhyme"],
)
def test_classic_poem_has_no_violation(tune, text):
    assert list_violations(text, tune) == []


@pytest.mark.parametrize(
    ("tune", "text", "expected"),
    [
        ("如梦令", RU_MENG_LING.replace("昨夜", "昨天"), [(1, "tone")]),
        ("如梦令", RU_MENG_LING.replace("残酒", "残梦"), [(11, "rhyme")]),
        ("如梦令", RU_MENG_LING.replace("红瘦", "红愁"), [(32, "tone")]),
        ("七律", DENG_GAO.replace("登台", "登楼"), [(41, "rhyme")]),
        ("七律", DENG_GAO.replace("悲秋", "悲雪"), [(31, "tone")]),
        ("五绝", "白日依山尽，大河入海流。欲穷千里目，更上一层楼。", [(5, "tone")]),
        ("五绝", "白日依山尽，黄河入海流。欲穷千里目，更上高层楼。", [(17, "tone")]),
    ],
    ids=["tone", "rhyme", "tone of a rhyme", "平水韵", "entering tone", "孤平", "three level tones"],
)
def test_altered_character_is_the_only_violation(tune, text, expected):
    assert list_violations(text, tune) == expected


@pytest.mark.parametrize(
    "layout",
    [
        "如梦令\n{}\n",
        "\ufeff《如夢令·春晚》\r\n宋 李清照\r\n\r\n{}",
        "# 如梦令\n\n{}\n\n",
        "春晚\n如梦令\n{}",
        "李清照《如梦令》\n{}",
        "1. **如梦令‧春晚**\n{}\n——李清照",
        "如梦令\n其一\n暮春酒醒，因作此词。\n{}",
    ],
)
def test_headings_do_not_change_the_result(layout):
    assert list_violations(layout.format(RU_MENG_LING.replace("昨夜", "昨天"))) == [(1, "tone")]


@pytest.mark.parametrize("mark", ["\n", " ", ",", "。\n\n"])
def test_punctuation_does_not_change_the_result(mark):
    text = RU_MENG_LING.replace("昨夜", "昨天").translate(dict.fromkeys(map(ord, "，。？"), mark))

    assert list_violations(f"如梦令\n{text}") == [(1, "tone")]


def test_traditional_characters_have_the_readings_of_simplified_ones():
    assert list_violations("白日依山盡，黃河入海流。欲窮千里目，更風一層樓。", "五绝") == [(16, "tone")]


def test_text_with_several_poems_has_a_report_for_each():
    reports = check_poems(f"如梦令\n{RU_MENG_LING}\n\n七言律诗\n{DENG_GAO}")

    assert [report.tune for report in reports] == ["如梦令", "七律"]


def test_numbered_poem_has_the_previous_tune():
    assert len(check_poems(f"如梦令\n{RU_MENG_LING}\n其二\n{RU_MENG_LING}")) == 2


def test_partly_punctuated_poem_is_read_completely():
    text = "昨夜雨疏风骤\n浓睡不消残酒\n试问卷帘人\n却道海棠依旧\n知否，知否\n应是绿肥红瘦"

    assert check_poems(f"如梦令\n李清照\n{text}")[0].omitted_lines == ["李清照"]


def test_usual_reading_selects_the_form_of_a_shi():
    (report,) = check_poems("江南春\n毕竟西湖六月中，风光不与四时同。接天莲叶无穷碧，映日荷花别样红。", "七绝")

    assert report.form == "七绝 仄起平收"


def test_last_rhyme_of_xi_jiang_yue_is_checked():
    text = "明月别枝惊鹊，清风半夜鸣蝉。稻花香里说丰年，听取蛙声一片。"
    text += "七八个星天外，两三点雨山前。旧时茅店社林边，路转溪桥忽路。"

    assert list_violations(text, "西江月") == [(49, "rhyme")]


def test_marker_is_below_the_character():
    (report,) = check_poems(RU_MENG_LING.replace("残酒", "残梦"), "如梦令")

    _, line, markers, *_ = str(report).splitlines()

    assert line[markers.index("韵")] == "梦"


@pytest.mark.parametrize(
    ("text", "tune", "message"),
    [
        (RU_MENG_LING.replace("试问", "试"), "如梦令", "has 32 characters.* differs is 试卷帘人, which needs 5"),
        (DENG_GAO, None, "no title"),
        (f"七律\n{DENG_GAO}", "如梦令", "has the title 七律"),
        (" \n", "如梦令", "no poem"),
        ("春" * (MAX_TEXT_LENGTH + 1), "如梦令", "limit"),
    ],
    ids=["length", "no tune", "two tunes", "empty", "too long"],
)
def test_unusable_text_raises(text, tune, message):
    with pytest.raises(ValueError, match=message):
        check_poems(text, tune)
