"""Tests that every reader returns or raises `ValueError` for randomly corrupted files, with bounded memory usage."""

import bz2
import gzip
import json
import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import build_mlp

import nnlib
from nnlib.saving import file_format
from nnlib.text import Corpus, LanguageModel, Vocabulary

VECTORS = nnlib.vectors.WordVectors(["一", "two", "3"], np.eye(3))
POEMS = json.dumps([{"rhythmic": "题", "paragraphs": ["一。", "二。"]}])
READERS = {
    "model.safetensors": (lambda path: nnlib.save(build_mlp(), path), nnlib.load),
    "digits": (lambda path: path.write_bytes(struct.pack(">3sB2I6x", b"\0\0\x08", 2, 2, 3)), nnlib.datasets.read_idx),
    "vectors.txt": (lambda path: nnlib.vectors.save(VECTORS, path), nnlib.vectors.load),
    "vectors.bin": (lambda path: nnlib.vectors.save(VECTORS, path), nnlib.vectors.load),
    "vectors.zip": (lambda path: nnlib.vectors.save(VECTORS, path), nnlib.vectors.load),
    "table.csv": (lambda path: path.write_text("word,0,1\na,0.5,1\nb,2,3\n"), nnlib.vectors.load),
    "corpus.gz": (lambda path: nnlib.vectors.save(VECTORS, path), lambda path: list(Corpus(path, "word"))),
    "poems.json": (lambda path: path.write_text(POEMS), nnlib.datasets.song_ci),
}
INSERTED_BYTES = st.binary(max_size=4) | st.sampled_from(
    [b"9" * 12, b"9" * 5000, b"\xff" * 8, b"\n", b" ", b"-", b"[" * 5000]
)
VALUES = st.sampled_from([None, -1, 10**12, 1.5, "x", [], {}, [10**9, 10**9], {"object": 0}, {"variable": "x"}, True])


def read_file_with_limits(read, path):
    tracemalloc.start()
    try:
        with suppress(ValueError):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def assert_raises_within_limits(read, path, message):
    def assert_read_raises(path):
        with pytest.raises(ValueError, match=message):
            read(path)

    read_file_with_limits(assert_read_raises, path)


@pytest.mark.parametrize("name", READERS)
@settings(max_examples=100)
@given(
    edits=st.lists(st.tuples(st.integers(0, 30) | st.integers(0, 3000), st.integers(0, 4), INSERTED_BYTES), max_size=3)
)
def test_damaged_bytes_load_or_raise_in_bounded_memory(tmp_path_factory, name, edits):
    (write, read), path = READERS[name], tmp_path_factory.getbasetemp() / name
    write(path)
    data = bytearray(path.read_bytes())
    for index, length, inserted_bytes in edits:
        data[index % (len(data) + 1) : index % (len(data) + 1) + length] = inserted_bytes
    path.write_bytes(data)
    read_file_with_limits(read, path)


def iter_entries(record):
    """Recursively yield a (container, key) pair for each entry of the JSON value `record`."""
    for key, value in record.items() if isinstance(record, dict) else enumerate(record):
        yield record, key
        if isinstance(value, dict | list):
            yield from iter_entries(value)


@settings(max_examples=200)
@given(index=st.integers(0, 10**4), value=VALUES)
def test_a_damaged_architecture_loads_or_raises_in_bounded_memory(tmp_path_factory, index, value):
    path = tmp_path_factory.getbasetemp() / "architecture"
    nnlib.save(LanguageModel(Vocabulary("ab"), 2, tied=True), path)
    contents = file_format.read_contents(path)
    entries = list(iter_entries(contents.records))
    container, key = entries[index % len(entries)]
    container[key] = value
    file_format.write_contents(path, contents)
    read_file_with_limits(nnlib.load, path)


@pytest.mark.parametrize("dtype", ["U1000000", "(1000000,)f8"])
def test_a_huge_dtype_raises_before_allocation(tmp_path, dtype):
    nnlib.save(build_mlp(), tmp_path / "model")
    contents = file_format.read_contents(tmp_path / "model")
    contents.records["architecture"]["variables"]["weights/layers.0.W"]["dtype"] = dtype
    file_format.write_contents(tmp_path / "model", contents)
    assert_raises_within_limits(nnlib.load, tmp_path / "model", "is damaged")


@pytest.mark.parametrize(
    ("name", "head", "repeated_bytes", "read"),
    [
        ("digits.gz", struct.pack(">3sB2I", b"\0\0\x08", 2, 2**15, 2**15), b"\0", nnlib.datasets.read_idx),
        ("vectors.txt.bz2", b"a", b"0", nnlib.vectors.load),
        ("vectors.bin.gz", b"1 999999999999\na ", b"\0", nnlib.vectors.load),
        ("poems.json.gz", b"[", b"[],", nnlib.datasets.song_ci),
        ("corpus.gz", b"", b"a", lambda path: list(Corpus(path).stream(""))),
    ],
    ids=["idx", "text vectors", "binary vectors", "poems", "corpus"],
)
def test_a_compression_bomb_raises_early(tmp_path, name, head, repeated_bytes, read):
    compress = bz2.compress if name.endswith("bz2") else gzip.compress
    (tmp_path / name).write_bytes(compress(head) + compress(repeated_bytes * 2**20) * 2**10)
    assert_raises_within_limits(read, tmp_path / name, f"{name} decompresses to over 100 times its size")


def test_a_large_file_with_a_typical_compression_ratio_is_read(tmp_path):
    block = np.random.default_rng(0).bytes(2**14).ljust(2**18)
    (tmp_path / "digits").write_bytes(
        gzip.compress(struct.pack(">3sB2I", b"\0\0\x08", 2, 2**7, 2**18)) + gzip.compress(block) * 2**7
    )
    assert nnlib.datasets.read_idx(tmp_path / "digits")[-1].tobytes() == block
