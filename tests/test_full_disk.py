"""Tests of writes to a full disk, simulated by a file size limit."""

import resource
import tempfile
from contextlib import contextmanager

import numpy as np
import pytest
from support import build_mlp, run_code, run_python

import nnlib
from nnlib.training import CSVLogger, Run

WRITERS = {
    "model.safetensors": lambda path: nnlib.save(build_mlp(), path),
    "vectors.txt.gz": lambda path: nnlib.vectors.save(nnlib.vectors.WordVectors("ab", np.eye(2)), path),
    "log.csv": lambda path: CSVLogger(path).on_epoch(Run(build_mlp(), [], epoch=1, history={"loss": [0.5]})),
}


@contextmanager
def simulate_full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", WRITERS)
def test_a_failed_write_reports_the_path_and_preserves_the_previous_file(tmp_path, name):
    (tmp_path / name).write_text("old")
    with pytest.raises(OSError, match=f"Could not write to .*{name}: File too large"), simulate_full_disk():
        WRITERS[name](tmp_path / name)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "old"}


def test_word2vec_error_reports_its_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(OSError, match=f"{tmp_path}.*TMPDIR"), simulate_full_disk():
        nnlib.vectors.train([["a", "b"] * 5])
    assert not list(tmp_path.iterdir())


def test_word2vec_error_reports_the_numba_cache(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))"
    code = f"import nnlib.vectors.cpu_kernel; {limit}; nnlib.vectors.train([['a', 'b'] * 5])"
    assert (
        "Could not write to Numba's cache" in run_python("-c", code, check=False, NUMBA_CACHE_DIR=str(tmp_path)).stderr
    )


def test_an_incomplete_cache_entry_is_removed(tmp_path):
    (directory := tmp_path / "programs").mkdir()
    for name in ("whole-cache", "whole-atime", "short-cache"):
        (directory / name).write_text("program")
    run_code("import nnlib; nnlib.function([])", NNLIB_CACHE=str(tmp_path))
    assert sorted(file.name for file in directory.glob("*-*")) == ["whole-atime", "whole-cache"]
