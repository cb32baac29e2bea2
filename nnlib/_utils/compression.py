"""Reading and writing files that are compressed with gzip, bzip2, xz or zip."""

import bz2
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple

from nnlib._utils.files import PathLike

BLOCK_SIZE = 2**16

_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_COMPRESSORS: dict[str, Any] = {
    ".gz": partial(zlib.compressobj, wbits=31),
    ".bz2": bz2.BZ2Compressor,
    ".xz": lzma.LZMACompressor,
}
_DECOMPRESSION_ERRORS = (OSError, EOFError, NotImplementedError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
_UNCHECKED_BYTES = 2**24
_MAX_COMPRESSION_RATIO = 100


class InputFile(NamedTuple):
    """A decompressed `stream`, the `path` for error messages, and the `name` of the file or zip archive member."""

    stream: "io.BufferedReader[Any]"
    path: PathLike
    name: str


class _CountingFile(io.FileIO):
    """A file whose `tell` returns the number of bytes read if the file is not seekable, such as a pipe."""

    _byte_count = 0

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self._byte_count += count
        return count

    def tell(self) -> int:
        return super().tell() if self.seekable() else self._byte_count


class _RatioLimitedReader(io.RawIOBase):
    """A reader of `decompressed` that raises `ValueError` if the compression ratio exceeds `_MAX_COMPRESSION_RATIO`."""

    def __init__(self, decompressed: Any, source: "io.BufferedReader[Any]", path: PathLike) -> None:
        self._decompressed = decompressed
        self._source = source
        self._path = path
        self._start = source.tell()
        self._byte_count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._decompressed.read(min(len(buffer), BLOCK_SIZE))
        self._byte_count += len(data)
        if self._byte_count > _UNCHECKED_BYTES + _MAX_COMPRESSION_RATIO * (self._source.tell() - self._start):
            raise ValueError(
                f"{self._path} decompresses to over {_MAX_COMPRESSION_RATIO} times its size, which could exhaust "
                "the memory. If you trust it, decompress it first."
            )
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def open_input(path: PathLike) -> Iterator[InputFile]:
    """Open `path` for reading, with decompression if the file has a gzip, bzip2, xz or zip signature.

    A `path` of the form `archive.zip/member` selects one member of a multi-member archive.
    """
    file_path, member_name = _split_archive_path(Path(path).expanduser())
    with io.BufferedReader(_CountingFile(os.fspath(file_path)), BLOCK_SIZE) as source:
        prefix = source.peek()
        open_stream = next((opener for pattern, opener in _DECOMPRESSORS.items() if re.match(pattern, prefix)), None)
        if not (open_stream or member_name or prefix.startswith(_ZIP_SIGNATURES)):
            yield InputFile(source, path, file_path.name)
            return
        try:
            with open_stream(source) if open_stream else _open_member(source, file_path, member_name) as decompressed:
                stream = io.BufferedReader(_RatioLimitedReader(decompressed, source, path), BLOCK_SIZE)
                if stream.peek()[257:263] in (b"ustar\0", b"ustar "):
                    raise ValueError(f"{path} is a tar archive. Extract it first.")
                yield InputFile(stream, path, file_path.name if open_stream else decompressed.name)
        except _DECOMPRESSION_ERRORS as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None


def _split_archive_path(path: Path) -> tuple[Path, str | None]:
    """Split `path` into a zip archive path and a member name. Return `(path, None)` if no parent is a zip file."""
    for parent in path.parents:
        if parent.suffix.lower() == ".zip" and parent.is_file():
            return parent, path.relative_to(parent).as_posix()
    return path, None


def _open_member(source: "io.BufferedReader[Any]", path: Path, member_name: str | None) -> Any:
    """Open `member_name` in the zip archive `source`, or the only non-hidden member if `member_name` is None."""
    archive = zipfile.ZipFile(source)
    names = [name for name in archive.namelist() if not name.endswith("/") and PurePosixPath(name).name[:1] != "."]
    if member_name is None and len(names) != 1:
        hint = f" Select one with a path such as '{path / names[0]}'." if names else ""
        raise ValueError(f"{path} is a zip archive of {len(names)} files: {names[:10]}.{hint}")
    if member_name is not None and member_name not in archive.namelist():
        raise ValueError(f"The zip archive {path} has no member {member_name!r}. Its members include {names[:10]}.")
    member = archive.getinfo(member_name or names[0])
    is_encrypted = member.flag_bits & 1
    # zipfile limits the decompressed size of a read only for ZIP_STORED and ZIP_DEFLATED.
    if is_encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"The zip archive {path} is encrypted or uses a method other than deflate. Extract it first.")
    return archive.open(member)


def compress_chunks(path: PathLike, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield `chunks`, compressed if `path` ends in .gz, .bz2, .xz or .zip."""
    suffix = Path(path).suffix.lower()
    if suffix == ".zip":
        yield from _compress_zip(Path(path).stem, chunks)
    elif suffix in _COMPRESSORS:
        compressor = _COMPRESSORS[suffix]()
        yield from map(compressor.compress, chunks)
        yield compressor.flush()
    else:
        yield from chunks


def _compress_zip(member_name: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
    output = io.BytesIO()
    unseekable_output: Any = SimpleNamespace(write=output.write, flush=output.flush)
    with (
        zipfile.ZipFile(unseekable_output, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open(member_name.lstrip("."), "w", force_zip64=True) as member,
    ):
        for chunk in chunks:
            member.write(chunk)
            yield output.getvalue()
            output.seek(0)
            output.truncate()
    yield output.getvalue()
