"""Locating data set files in `$NNLIB_DATA`, or downloading them to the cache directory."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

from tqdm import TqdmWarning

from nnlib._utils.files import get_cache_directory
from nnlib._utils.progress import is_interactive

_MAX_LISTED_FILES = 25


def find_local_dataset(name: str) -> Path | None:
    """Return the directory `$NNLIB_DATA/name`, if it exists."""
    data_root = os.environ.get("NNLIB_DATA")
    return directory if data_root and (directory := Path(data_root).expanduser() / name).is_dir() else None


def find_or_download_dataset(name: str, url: str, checksums: Mapping[str, str], hint: str) -> Path:
    """Return `$NNLIB_DATA/name` if it exists, else a cache directory that contains the files in `checksums`."""
    if local_directory := find_local_dataset(name):
        return local_directory
    with warnings.catch_warnings(action="ignore", category=TqdmWarning):  # tqdm warns in notebooks without ipywidgets
        import pooch  # imported lazily, because the import is slow

    directory = get_cache_directory() / name
    for file_name, checksum in checksums.items():
        downloader = pooch.HTTPDownloader(progressbar=is_interactive(), timeout=(5, 30))
        try:
            pooch.retrieve(f"{url.rstrip('/')}/{file_name}", checksum, file_name, directory, downloader=downloader)
        except (OSError, ValueError) as error:
            files = ", ".join(checksums) if len(checksums) <= _MAX_LISTED_FILES else f"{file_name} and the other files"
            raise OSError(
                f"Could not download {name}. Put {files} from {url} into {directory}, or {hint}. Cause: {error}"
            ) from None
    return directory
