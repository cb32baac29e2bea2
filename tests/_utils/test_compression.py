import gzip
import io
import os
import tarfile
import threading
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnlib._utils.compression import compress_chunks, open_input


def read_bytes(path):
    with open_input(path) as file:
        return file.stream.read()


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return path


@given(st.lists(st.binary()), st.sampled_from([".gz", ".bz2", ".xz", ".ZIP"]))
def test_compressed_bytes_round_trip(tmp_path_factory, chunks, suffix):
    path = tmp_path_factory.getbasetemp() / f"file{suffix}"
    path.write_bytes(b"".join(compress_chunks(path, chunks)))
    assert path.read_bytes() != b"".join(chunks)
    assert read_bytes(path) == b"".join(chunks)


def test_the_only_member_is_read_despite_directories_and_macos_metadata(tmp_path):
    members = {"data/": "", "data/a.txt": "text", "data/.DS_Store": "x", "__MACOSX/data/._a.txt": "x"}
    assert read_bytes(write_zip(tmp_path / "a.zip", members)) == b"text"


def test_a_path_selects_one_of_several_members(tmp_path):
    path = write_zip(tmp_path / "glove.zip", {"50d.txt": "first", "more/100d.txt": "second"})
    assert read_bytes(path / "more/100d.txt") == b"second"
    with pytest.raises(ValueError, match=r"archive of 2 files.*glove\.zip.50d\.txt"):
        read_bytes(path)
    with pytest.raises(ValueError, match="has no member '300d"):
        read_bytes(path / "300d.txt")


@pytest.mark.parametrize(
    ("method", "message"),
    [(zipfile.ZIP_DEFLATED, "over 100 times its size"), (zipfile.ZIP_BZIP2, "other than deflate")],
)
def test_a_zip_bomb_raises(tmp_path, method, message):
    with pytest.raises(ValueError, match=message):
        read_bytes(write_zip(tmp_path / "bomb.zip", {"zeros": bytes(20 * 2**20)}, method))


def test_a_truncated_zip_archive_raises(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"a.txt": "text"})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="truncated or damaged"):
        read_bytes(path)


def test_a_tar_archive_raises(tmp_path):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(buffer.getvalue()))
    with pytest.raises(ValueError, match="tar archive"):
        read_bytes(tmp_path / "a.tar.gz")


def test_a_gzip_stream_is_read_from_a_fifo(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    writer = threading.Thread(target=path.write_bytes, args=[gzip.compress(b"abc" * 1000)], daemon=True)
    writer.start()

    with open_input(path) as file:
        actual = file.stream.read()

    assert actual == b"abc" * 1000
