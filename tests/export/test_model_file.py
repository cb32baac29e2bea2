"""Tests of atomic writes, and of external data with a reduced `MAX_EMBEDDED_BYTES`."""

import errno

import numpy as np
import onnx
import pytest
from exported_models import create_session
from support import draw_normal

import nnlib
from nnlib.export import model_file
from nnlib.layers import Dense, Sequential

X = draw_normal(2, 30)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "MAX_EMBEDDED_BYTES", 4000)
    monkeypatch.setattr(model_file, "_CHUNK_LENGTH", 256)
    return tmp_path / "model.onnx"


def export_model(path, seed, hidden_size=40):
    """Export a model with two dense layers to `path`, and return its expected output for `X`."""
    first = draw_normal(30, hidden_size, seed=seed)
    second = draw_normal(10, hidden_size, seed=seed).T
    nnlib.export_onnx(Sequential(Dense(30, hidden_size, W=first), Dense(hidden_size, 10, W=second)), path, X)
    return X @ first @ second


def assert_predicts(path, expected):
    np.testing.assert_allclose(create_session(path).run(None, {"X": X})[0], expected, atol=1e-4)


def list_suffixes(path):
    return sorted(file.suffix for file in path.parent.iterdir())


def test_a_large_model_has_external_data(path):
    expected = export_model(path, 0)

    onnx.checker.check_model(path, full_check=True)
    assert_predicts(path, expected)
    assert path.stat().st_size < 1000
    assert list_suffixes(path) == [".data", ".onnx"]


@pytest.mark.parametrize(
    ("seed", "hidden_size", "suffixes"), [(0, 40, [".data", ".onnx"]), (1, 40, [".data", ".onnx"]), (1, 2, [".onnx"])]
)
def test_overwriting_deletes_the_previous_data_file(path, seed, hidden_size, suffixes):
    export_model(path, 0)

    expected = export_model(path, seed, hidden_size)

    assert_predicts(path, expected)
    assert list_suffixes(path) == suffixes


def test_the_data_file_of_a_renamed_model_is_not_deleted(path):
    expected = export_model(path, 0)
    renamed_path = path.rename(path.with_name("previous.onnx"))

    export_model(path, 1)
    export_model(path, 2)

    assert_predicts(renamed_path, expected)


@pytest.mark.parametrize(("seed", "failing_suffix"), [(1, ".data"), (1, ".onnx"), (0, ".onnx")])
def test_a_failed_write_preserves_the_previous_model(path, monkeypatch, seed, failing_suffix):
    expected = export_model(path, 0)
    write_atomically = model_file.write_atomically

    def iter_chunks_until_disk_full(chunks):
        yield next(iter(chunks))[:10]
        raise OSError(errno.ENOSPC, "No space left on device")

    def write_to_full_disk(target, chunks):
        write_atomically(target, iter_chunks_until_disk_full(chunks) if target.suffix == failing_suffix else chunks)

    monkeypatch.setattr(model_file, "write_atomically", write_to_full_disk)
    with pytest.raises(OSError, match="No space left"):
        export_model(path, seed)

    assert_predicts(path, expected)
    assert list_suffixes(path) == [".data", ".onnx"]
