import json
import re

import pytest
from support import ROOT, run_python

from nnlib.poetry import run_command

pytestmark = pytest.mark.optimized

POEM = "五绝\n白日依山尽，黄河入海流。\n欲穷千里目，更上一层楼。\n"


def get_readme_example():
    return re.search(r"\$ nnlib-poet (.*)\n([^`]*)```", (ROOT / "README.md").read_text("utf-8")).groups()


def test_example_script_writes_a_poem_of_the_form_in_the_readme():
    """Compare only the form, because floating-point rounding on another CPU may change the sampled characters."""
    arguments, poem = get_readme_example()

    record = json.loads(run_python(ROOT / "examples/poetry/write.py", *arguments.split(), "--json").stdout)

    assert re.sub(r"\w", "字", f"{record['tune']}\n{record['text']}\n") == re.sub(r"\w", "字", poem)


def test_readme_poem_passes_the_check(tmp_path):
    (tmp_path / "poem.txt").write_text(get_readme_example()[1], "utf-8")

    assert run_command(["--check", str(tmp_path / "poem.txt")]) == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_check_reports_an_error_with_status_1(tmp_path, capsys, encoding):
    (tmp_path / "poem.txt").write_text(POEM.replace("更上", "更高"), encoding)

    status = run_command(["--check", str(tmp_path / "poem.txt"), "--json"])

    assert (status, json.loads(capsys.readouterr().out)["violations"][0]["position"]) == (1, 16)


def test_template_is_read_from_a_file(tmp_path, capsys):
    (tmp_path / "poem.txt").write_text(POEM.replace("千里", "__"), "utf-8")

    run_command(["五绝", "--template", str(tmp_path / "poem.txt")])

    assert re.fullmatch(POEM.replace("千里", ".."), capsys.readouterr().out)


def test_user_text_that_violates_the_form_is_reported(capsys):
    run_command(["如梦令", "--start", "昨天", "--seed", "0"])

    assert "天 is 平, but 仄 is required" in capsys.readouterr().err


def test_list_has_every_tune(capsys):
    run_command(["--list-tunes"])

    assert len(capsys.readouterr().out.splitlines()) > 817


def test_missing_file_gives_a_message(tmp_path, capsys):
    status = run_command(["--check", str(tmp_path / "poem.txt")])

    assert (status, "poem.txt" in capsys.readouterr().err) == (1, True)
