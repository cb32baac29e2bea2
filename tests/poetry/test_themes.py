import numpy as np
import pytest

from nnlib.poetry.themes import Theme, learn_associations, split_keywords
from nnlib.text import Vocabulary


@pytest.mark.parametrize(
    ("theme", "expected"),
    [("梅花 雪", ["梅花", "雪"]), ("西湖的明月", ["西湖", "明月"]), ("酒，酒", ["酒"]), ("爱江南", ["爱", "江南"])],
)
def test_theme_is_split_into_keywords(theme, expected):
    assert split_keywords(theme) == expected


def test_associations_are_the_characters_that_accompany_a_word():
    poems = ["题\n梅雪，人。", "题\n荷雨，人。"] * 100

    associations = learn_associations(poems, [1] * len(poems))

    assert (associations["梅"].characters, associations["荷"].characters) == ("雪", "雨")


def test_keyword_has_a_bias_until_it_appears():
    vocabulary = Vocabulary("梅花甲")
    ids = np.array([vocabulary.encode(text) for text in ["甲甲", "甲梅", "梅花"]])

    absent, started, present = Theme(["梅花"], vocabulary, 20).get_bias(ids)[:, vocabulary.encode("梅花")] > 0

    assert (absent.tolist(), started.tolist(), present.tolist()) == ([True, False], [True, True], [False, False])
