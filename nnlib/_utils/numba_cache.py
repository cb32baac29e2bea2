"""Numba compilation with a concurrency-safe disk cache. Importing this module imports Numba, which is slow."""

import hashlib
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba


def make_cached_jit(**options: Any) -> Callable[[Callable], Any]:
    """Return `numba.njit`'s decorator, with the compiled code cached on disk if a directory is writable.

    Numba numbers a function's data files and writes its index first, so after a failed or concurrent write the index
    can refer to the code of another variant. Numba derives the file names from `__qualname__`, so digests are appended
    to `__qualname__`: each combination of source, closure and CPU then has separate files.
    """

    def compile_function(function: Callable) -> Any:
        source_path = Path(inspect.getfile(function))
        file_prefix = re.sub("[<>]", "", f"{source_path.stem}.{function.__qualname__}")
        # Numba checks only `source_path` for changes, but inlines code and constants from sibling modules.
        sources = [path.read_bytes() for path in sorted(source_path.parent.glob("*.py"))]
        version = _compute_digest(sources, numba.__version__)
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        function.__qualname__ += f".v{version}_{_compute_digest(closure, options, _get_cpu_description())}"
        dispatcher = numba.njit(**options)(function)
        with suppress(RuntimeError):
            dispatcher.enable_caching()
            _remove_other_versions(Path(dispatcher.stats.cache_path), file_prefix, version)
        return dispatcher

    return compile_function


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _get_cpu_description() -> tuple[str, str]:
    name = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    return name, numba.config.CPU_FEATURES or llvmlite.binding.get_host_cpu_features().flatten()


def _remove_other_versions(directory: Path, file_prefix: str, version: str) -> None:
    for path in directory.glob(f"{file_prefix}[.-]*.nb[ic]"):
        if version not in path.name:
            with suppress(OSError):
                path.unlink()
