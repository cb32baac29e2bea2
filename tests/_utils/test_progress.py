import time

import nbformat
import numpy as np
import pytensor.tensor as T
import pytest
from nbclient import NotebookClient

import nnlib
from nnlib._utils import progress

NOTICE = "nnlib is compiling...\n"


@pytest.fixture
def short_notice_delay(monkeypatch):
    monkeypatch.setattr(progress, "COMPILE_NOTICE_SECONDS", 0.001)
    monkeypatch.setattr(progress, "_compilation", progress._Compilation())


@pytest.mark.multicore
def test_a_notebook_displays_progress_bars_without_warnings(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    sources = [
        "import sys; sys.modules['ipywidgets'] = None; import numpy as np, nnlib",
        "arguments = nnlib.layers.Logistic(4, 3), np.ones((64, 4)), np.arange(64) % 3",
        "history = nnlib.fit(*arguments, epochs=2)",
        "history = nnlib.fit(*arguments, epochs=2, progress=False)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))

    NotebookClient(notebook, timeout=300, startup_timeout=300).execute()

    texts = ["".join(output["text"] for output in cell.outputs) for cell in notebook.cells]
    assert "Warning" not in texts[0]
    assert "epoch 2/2: 100%" in texts[2]
    assert texts[3] == ""


@pytest.mark.usefixtures("short_notice_delay")
def test_a_slow_compilation_is_reported_once(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_MAX_PHASE_GAP_SECONDS", 1000)
    x = T.fvector()

    nnlib.function([x], T.cos(x * 17.25).sum())(np.ones(3))

    assert capsys.readouterr().err == NOTICE


@pytest.mark.usefixtures("short_notice_delay")
def test_fit_without_progress_reports_no_compilation(capsys):
    nnlib.fit(nnlib.layers.Logistic(5, 7), np.ones((3, 5)), np.arange(3), progress=False)

    assert NOTICE not in capsys.readouterr().err


@pytest.mark.parametrize(("gap_seconds", "expected"), [(0.5, NOTICE), (5, "")])
def test_only_consecutive_phases_count_as_one_compilation(capsys, monkeypatch, gap_seconds, expected):
    monkeypatch.setattr(progress, "COMPILE_NOTICE_SECONDS", 100)
    monkeypatch.setattr(progress, "_compilation", progress._Compilation(100, time.monotonic() - gap_seconds))

    with progress.report_slow_compilation():
        time.sleep(0.3)

    assert capsys.readouterr().err == expected
