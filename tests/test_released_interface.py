"""Tests of backward compatibility with the released commit's documentation, which is read from the git history."""

import ast
import inspect
import re
import subprocess
from functools import reduce

import pytest
from support import ROOT, find_python_blocks

import nnlib

RELEASED_COMMIT = "82adc75"


def run_git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8", check=True).stdout


def read_released_pages():
    try:
        paths = run_git("ls-tree", "-r", "--name-only", RELEASED_COMMIT, "README.md", "docs").split()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git and commit {RELEASED_COMMIT}", allow_module_level=True)
    return {path: run_git("show", f"{RELEASED_COMMIT}:{path}") for path in paths if path.endswith(".md")}


PAGES = read_released_pages()


def has_changed_code(path):
    """Return whether the released code blocks of `path` differ from the current version, which test_docs.py runs."""
    current_text = (ROOT / path).read_text("utf-8") if (ROOT / path).exists() else ""
    blocks = find_python_blocks(PAGES[path])
    return bool(blocks) and blocks != find_python_blocks(current_text)[: len(blocks)]


@pytest.mark.parametrize("path", list(filter(has_changed_code, PAGES)))
def test_the_code_of_a_released_page_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(find_python_blocks(PAGES[path])), path, "exec"), {"__name__": "page"})


def find_released_signatures():
    """Yield the dotted name and the parsed parameters of each signature in the released docs/reference.md."""
    for module, section in re.findall(r"(?ms)^## (\S+)\n(.*?)(?=^## |\Z)", PAGES["docs/reference.md"]):
        for name, parameters in re.findall(r"(?m)^`([\w.]+)\((.*)\)`$", section):
            definition = ast.parse(f"def f({parameters.replace('<factory>', 'None')}): ...").body[0]
            yield f"{module}.{name}", definition.args


def accepts_released_parameters(name, parameters):
    definition = reduce(getattr, name.split(".")[1:], nnlib)
    signature = inspect.signature(definition.__init__ if inspect.isclass(definition) else definition)
    current_parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    positional = [
        parameter.name for parameter in current_parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    released_positional = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
    has_keywords = {parameter.arg for parameter in parameters.kwonlyargs} <= {
        parameter.name for parameter in current_parameters
    }
    return has_keywords and positional[: len(released_positional)] == released_positional


def test_every_released_name_accepts_its_released_parameters():
    signatures = dict(find_released_signatures())

    changed = [name for name, parameters in signatures.items() if not accepts_released_parameters(name, parameters)]

    assert len(signatures) > 150
    assert changed == []
