import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, get_data_directory, run_python

import nnlib
from nnlib.poetry import Poet, train_poet, write_poems
from nnlib.poetry.evaluation import compute_metrics
from nnlib.poetry.hints import insert_hints, is_hint, label_classical_rhymes
from nnlib.poetry.training import compute_character_loss
from nnlib.poetry.training_data import split_poems
from nnlib.poetry.tunes import load_catalog
from nnlib.poetry.verse import split_clauses

pytestmark = pytest.mark.optimized

FORMAT_1_DIRECTORY = Path(__file__).parent / "format_1"
POEMS = [
    "小曲\n春眠不觉晓。\n处处闻啼鸟。\n夜来风雨声，花落知多少。",
    "小曲\n千山鸟飞绝。\n万径人踪灭。\n孤舟蓑笠翁，独钓寒江雪。",
    "小曲\n床前明月光。\n疑是地上霜。\n举头望明月，低头思故乡。",
] * 20


@given(st.text("春风□，。\n", max_size=30))
def test_removing_the_hints_restores_the_poem(text):
    poem = f"题\n春{text}"

    assert "".join(token for token in insert_hints(poem, label_classical_rhymes) if not is_hint(token)) == poem


def test_hint_has_the_reading_that_rhymes_with_the_other_lines():
    assert [label_classical_rhymes(["看", other])[0] for other in "寒岸"] == ["平7", "仄7"]


def test_the_split_is_that_of_the_baselines():
    parts = split_poems(nnlib.datasets.song_ci(get_data_directory("songci")))

    assert [sum(len(poem) + 2 for poem in part) for part in parts] == [1_788_081, 98_705, 96_949]


def test_metrics_count_form_tone_rhyme_and_copy_errors():
    poem = "白日依山尽，黄河入海流。欲穷千里目，更上一层楼。"
    texts = [poem, poem.replace("更上", "更高"), poem.replace("楼", "台"), poem[:12]]
    poems = [(load_catalog().tunes["五绝"], split_clauses(text)) for text in texts]

    metrics = compute_metrics(poems, {"欲穷千里目"})

    expected = {"in_form": 3 / 4, "tones": 50 / 51, "rhymed": 2 / 3, "copied_clauses": 3 / 14}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_training_script_reduces_the_loss_and_resumes(tmp_path):
    (tmp_path / "poems.txt").write_text("\n\n".join(POEMS), "utf-8")
    command = [ROOT / "examples/poetry/train.py", tmp_path / "poems.txt", "--out", tmp_path, "--epochs", 3]

    first, second = (run_python(*command, PYTHONUTF8="1").stdout for _ in range(2))

    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)\n\n小曲\n", first)]
    assert losses[2] < losses[0] / 2
    assert second.splitlines()[1:] == first.splitlines()[-1:]


def test_classic_recipe_starts_from_word_vectors(tmp_path):
    nnlib.vectors.save(nnlib.vectors.WordVectors(list("。，"), 5 * np.eye(2, 128)), tmp_path / "vectors.txt")

    train_poet(POEMS, tmp_path, "classic", embedding=tmp_path, max_steps=1, log=lambda message: None)

    model = Poet.load(tmp_path).model
    assert model[0].W.get_value()[model.vocabulary.ids["。"]].argmax() == 0
    assert (tmp_path / "curves.png").exists()


@pytest.fixture(scope="module")
def fine_tuned_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("poet")
    train_poet(POEMS, directory, fine_tune=True, base=FORMAT_1_DIRECTORY, epochs=2, log=lambda message: None)
    return directory


def test_fine_tuning_reduces_the_loss(fine_tuned_directory):
    before, after = (
        compute_character_loss(Poet.load(path).model, POEMS) for path in (FORMAT_1_DIRECTORY, fine_tuned_directory)
    )

    assert after < before


@pytest.mark.parametrize(("tune", "length"), [("小曲", 20), ("自度曲", 42), ("如梦令", 33)])
def test_fine_tuning_keeps_every_tune(fine_tuned_directory, tune, length):
    (text,) = write_poems(tune, model=fine_tuned_directory, seed=0)

    assert len(re.findall(r"\w", text)) == length


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "ci"}, "base"),
        ({"recipe": "quick", "fine_tune": True}, "own recipe"),
        ({"recipe": "fast"}, "recipe"),
    ],
    ids=str,
)
def test_inconsistent_options_raise(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        train_poet(POEMS, tmp_path, **options)


def test_overwriting_the_base_raises(tmp_path):
    with pytest.raises(ValueError, match="overwritten"):
        train_poet(POEMS, tmp_path, fine_tune=True, base=tmp_path)
