"""The cache directory, and atomic file writes."""

import os
import shutil
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

type PathLike = str | os.PathLike[str]

NUMBA_CACHE = "Numba's cache ($NUMBA_CACHE_DIR chooses another)"
_STALE_SECONDS = 600


def get_cache_directory() -> Path:
    """Return `$NNLIB_CACHE`, or else nnlib's user cache directory, for downloads and compiled programs."""
    return Path(os.environ.get("NNLIB_CACHE") or platformdirs.user_cache_dir("nnlib")).expanduser()


@contextmanager
def add_path_to_errors(path: PathLike) -> Iterator[None]:
    """Re-raise an `OSError` with `path` in the message. The original message has no path or a temporary path."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"Could not write to {path}: {error.strerror}") from None


def write_atomically(path: PathLike, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to `path` through `open_atomic_output`."""
    with open_atomic_output(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(chunks)


@contextmanager
def open_atomic_output(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` when the context exits. Missing directories are created.

    The temporary file is in a dedicated directory, because a library may create sibling temporary files. If `path` is a
    FIFO or a device, the complete file is copied to `path`.
    """
    target = Path(path).expanduser()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Give the name of a file.")
    # This check precedes `resolve`, which fails for a pipe at /dev/fd/N.
    if target.exists() and not target.is_file():
        with add_path_to_errors(path), tempfile.TemporaryDirectory() as directory_name:
            (temporary_path := Path(directory_name, "output")).touch()
            yield temporary_path
            with temporary_path.open("rb") as source, target.open("wb") as destination:
                shutil.copyfileobj(source, destination)
        return
    target = target.resolve()
    stem = f".{zlib.crc32(os.fsencode(target.name)):08x}"
    directory = target.with_name(f"{stem}-{uuid.uuid4().hex}.partial")
    with add_path_to_errors(path):
        _remove_stale_directories(target.parent.glob(f"{stem}-*.partial"))
        try:
            directory.mkdir(parents=True)
            (temporary_path := directory / "output").touch()
            mode = (target if target.exists() else temporary_path).stat().st_mode
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.chmod(mode)
            temporary_path.replace(target)
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def _remove_stale_directories(directories: Iterable[Path]) -> None:
    """Remove the `directories` of killed writer processes, identified by no modification for `_STALE_SECONDS`."""
    for directory in directories:
        with suppress(OSError):
            if time.time() - max(entry.stat().st_mtime for entry in [directory, *directory.iterdir()]) > _STALE_SECONDS:
                shutil.rmtree(directory)
