import gzip
import hashlib
import json
import os
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from support import get_data_directory

from nnlib import datasets
from nnlib.datasets import idx

IMAGES = np.arange(3 * 28 * 28).reshape(3, 28, 28).astype("uint8")
LABELS = np.uint8([7, 0, 9])


def encode_idx(array):
    return struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()


def write_dataset(directory, map_name=str, compress=gzip.compress):
    for name in idx.MNIST_SHA256:
        path = directory / map_name(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(compress(encode_idx((IMAGES if "images" in name else LABELS)[: 3 if "train" in name else 2])))
    return directory


def assert_dataset_matches(splits):
    for (X, Y), row_count in zip(splits, (3, 2), strict=True):
        assert (X.dtype, Y.dtype) == (np.float32, np.int32)
        np.testing.assert_allclose(X * 255, IMAGES.reshape(3, 784)[:row_count], atol=1e-4)
        np.testing.assert_array_equal(Y, LABELS[:row_count])


@pytest.mark.parametrize(
    ("map_name", "compress"),
    [
        (str, gzip.compress),
        (str, bytes),
        (lambda name: name[:-3], bytes),
        (lambda name: name[:-3].replace("-idx", ".idx"), bytes),
        (lambda name: f"{name[:-3]}/{name[:-3]}", bytes),
        (lambda name: "emnist-digits-" + name.replace("t10k", "test"), gzip.compress),
    ],
    ids=["gzipped", "decompressed with .gz suffix", "decompressed", "dotted", "subdirectories", "prefixed"],
)
def test_mnist_reads_every_file_layout(tmp_path, map_name, compress):
    assert_dataset_matches(datasets.mnist(write_dataset(tmp_path, map_name, compress)))


def test_mnist_directory_without_idx_files_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"t10k-labels-idx1-ubyte.gz"):
        datasets.mnist(tmp_path)


def test_mnist_directory_with_two_datasets_raises(tmp_path):
    with pytest.raises(ValueError, match="several data sets"):
        datasets.mnist(write_dataset(write_dataset(tmp_path), lambda name: "fashion-" + name))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "truncated"),
        (encode_idx(IMAGES)[:-1], "truncated"),
        (encode_idx(IMAGES) + b"\0", "damaged"),
        (gzip.compress(encode_idx(IMAGES))[:-20], "truncated"),
        (b"<html>Forbidden</html>", "not an IDX file"),
        (struct.pack(">3sB2I", b"\0\0\x08", 2, 2**31, 2**31), "exceeds the limit"),
    ],
    ids=["empty", "short", "long", "short gzip", "a web page", "huge"],
)
def test_malformed_idx_file_raises_with_its_path(tmp_path, contents, message):
    (tmp_path / "digits").write_bytes(contents)
    with pytest.raises(ValueError, match=f"digits.*{message}"):
        datasets.read_idx(tmp_path / "digits")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Yield a loopback HTTP server with a small data set, and its URL. The cache directory is empty."""
    monkeypatch.delenv("NNLIB_DATA", raising=False)
    monkeypatch.setenv("NNLIB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    directory = write_dataset(tmp_path / "served")
    checksums = {name: hashlib.sha256((directory / name).read_bytes()).hexdigest() for name in idx.MNIST_SHA256}
    monkeypatch.setattr(idx, "MNIST_SHA256", checksums)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_is_cached(mirror, tmp_path):
    assert_dataset_matches(datasets.mnist(url=mirror[1]))
    for file in (tmp_path / "served").iterdir():
        file.unlink()
    assert_dataset_matches(datasets.mnist(url=mirror[1]))


def test_download_with_a_wrong_checksum_is_not_cached(mirror, tmp_path):
    write_dataset(tmp_path / "served", compress=bytes)
    with pytest.raises(OSError, match="SHA256"):
        datasets.mnist(url=mirror[1])
    assert not list((tmp_path / "cache" / "mnist").iterdir())


def test_failed_download_reports_the_files_and_the_cache_directory(mirror, tmp_path):
    server, url = mirror
    server.shutdown()
    server.server_close()
    with pytest.raises(OSError, match=r"Put train-images-idx3-ubyte.gz, ") as exception_info:
        datasets.mnist(url=url)
    assert str(tmp_path / "cache" / "mnist") in str(exception_info.value)


def test_song_ci_is_downloaded_and_joined_in_numeric_order(mirror, tmp_path, monkeypatch):
    files = {f"ci.song.{n}.json": json.dumps([{"rhythmic": str(n), "paragraphs": ["一。"]}]) for n in (10000, 2000)}
    for name, text in files.items():
        (tmp_path / "served" / name).write_text(text)
    checksums = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}
    monkeypatch.setattr(datasets.poetry, "SONG_CI_SHA256", checksums)
    assert datasets.song_ci(url=mirror[1]) == ["2000\n一。", "10000\n一。"]


def test_shi_is_downloaded_simplified_and_filtered(mirror, tmp_path, monkeypatch):
    couplets = ["白日依山盡，黃河入海流。", "欲窮千里目，更上一層樓。"]
    other_couplets = ["千山鳥飛絕，萬徑人蹤滅。", "孤舟蓑笠翁，獨釣寒江雪。"]
    poems = [couplets, couplets, other_couplets, ["春眠不覺曉，處處聞啼鳥。"], ["床前□月光，疑是地上霜。"] * 2]
    contents = json.dumps([{"paragraphs": poem} for poem in poems]).encode()
    (tmp_path / "served/poet.tang.0.json").write_bytes(contents)
    (tmp_path / "sha256.txt").write_text(f"{hashlib.sha256(contents).hexdigest()}  poet.tang.0.json")
    monkeypatch.setattr(datasets.tang_song_shi, "SHA256_PATH", tmp_path / "sha256.txt")
    monkeypatch.setattr(datasets.tang_song_shi, "song_ci", lambda: ["词\n千山鸟飞绝，万径人踪灭。"])

    assert datasets.shi(url=mirror[1]) == ["五绝\n白日依山尽，黄河入海流。\n欲穷千里目，更上一层楼。"]


def test_shi_file_with_a_title_line_raises(tmp_path):
    (tmp_path / "poems.txt").write_text("登鹳雀楼\n白日依山尽，黄河入海流。", "utf-8")

    with pytest.raises(ValueError, match=r"Line 1 .* is not a whole poem"):
        datasets.shi(tmp_path / "poems.txt")


POEMS = ["如梦令\n昨夜雨疏风骤。\n浓睡不消残酒。", "渔家傲\n塞下秋来风景异。"]
RECORDS = [{"rhythmic": title, "paragraphs": lines} for title, *lines in map(str.split, POEMS)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gb18030", "utf-16"])
@pytest.mark.parametrize("name", ["poems.txt", "poems.JSON"])
def test_song_ci_reads_every_format_and_encoding(tmp_path, name, encoding):
    irregular_text = "\n" + "\n \n\n".join(POEMS).replace("。", "。 ").replace("\n浓", "\n\u3000浓")
    text = irregular_text if name.endswith("txt") else json.dumps(RECORDS, ensure_ascii=False, indent=1)
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert datasets.song_ci(tmp_path / name, encoding=encoding.removesuffix("-sig")) == POEMS
    if encoding != "gb18030":
        assert datasets.song_ci(tmp_path / name) == POEMS
    else:
        with pytest.raises(ValueError, match=f"{name} is not utf-8"):
            datasets.song_ci(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("浣溪沙\n一曲新词酒一杯。\n\n无可奈何花落去，\n似曾相识燕归来。", "Block 2 .* starts with a line of verse"),
        ("Fog\nThe fog comes.\n\nIt sits looking,\nand moves on.", "Block 2 .* starts with a line of verse"),
        ("浣溪沙\n\n一曲新词酒一杯。", "Block 1 .* has only one line"),
        ("浣溪沙\n一曲新词酒一杯\n\n无可奈何花落去，似曾相识燕归来\n小园香径独徘徊", "Block 2 .* line of verse"),
    ],
    ids=["stanzas", "english stanzas", "after the title", "no final mark"],
)
def test_blank_line_inside_a_poem_raises(tmp_path, text, message):
    (tmp_path / "poems.txt").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=message):
        datasets.song_ci(tmp_path / "poems.txt")


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", "[1]", '[{"rhythmic": "a", "paragraphs": [1]}]', "[" * 10**5], ids=len
)
def test_json_without_poems_raises_with_its_path(tmp_path, text):
    (tmp_path / "poems.json").write_text(text)
    with pytest.raises(ValueError, match=r"poems\.json"):
        datasets.song_ci(tmp_path / "poems.json")


def test_song_ci_json_matches_the_text_file():
    json_poems = datasets.song_ci(get_data_directory("songci") / "ci.song.0.json")
    all_poems = datasets.song_ci()
    assert (len(all_poems), json_poems) == (21_050, all_poems[:1000])


def test_mnist_sample_is_balanced_shuffled_and_disjoint():
    (X, Y), (X_test, Y_test) = datasets.mnist(sample=True)
    assert (np.bincount(Y).tolist(), np.bincount(Y_test).tolist()) == ([400] * 10, [100] * 10)
    assert len(set(Y[:100])) == 10
    assert (X.min(), X.max()) == (0, 1)
    assert not {row.tobytes() for row in X} & {row.tobytes() for row in X_test}


def test_mnist_files_match_the_published_checksums_and_contents():
    for name, checksum in idx.MNIST_SHA256.items():
        assert hashlib.sha256((get_data_directory("mnist") / name).read_bytes()).hexdigest() == checksum
    (X, Y), (X_test, Y_test) = datasets.mnist()
    assert (X.shape, X_test.shape) == ((60000, 784), (10000, 784))
    assert (Y[:5].tolist(), Y_test[:5].tolist()) == ([5, 0, 4, 1, 9], [7, 2, 1, 0, 4])
    assert X.mean() == pytest.approx(0.1307, abs=1e-4)


def test_song_ci_reads_a_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, "浣溪沙\n一曲新词酒一杯。\n".encode())
    os.close(write_descriptor)

    with os.fdopen(read_descriptor):
        assert datasets.song_ci(f"/dev/fd/{read_descriptor}") == ["浣溪沙\n一曲新词酒一杯。"]
