"""XLA's compiler options, and JAX's persistent compilation cache."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from nnlib._utils.files import get_cache_directory

_CACHE_BYTES = 2**30


def get_compiler_options(platform: str) -> dict[str, int]:
    return {"xla_cpu_prefer_vector_width": 512} if platform == "cpu" else {}


def _remove_incomplete_entries(directory: Path) -> None:
    """Delete cache entries in `directory` without an atime file. JAX writes that file last and needs it to evict."""
    for program in directory.glob("*-cache"):
        if not program.with_name(program.name.removesuffix("cache") + "atime").exists():
            with suppress(OSError):
                program.unlink()


@cache
def enable_disk_cache() -> None:
    """Enable JAX's persistent cache, unless `jax_compilation_cache_dir` is set or the directory is not writable."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    directory = get_cache_directory() / "programs"
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(directory, os.W_OK):
        _remove_incomplete_entries(directory)
        # Setting a size limit also enables JAX's directory lock.
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        compilation_cache.set_cache_dir(str(directory))
        compilation_cache.reset_cache()
