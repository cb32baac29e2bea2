"""Clearing the trace caches of JAX's library functions.

Most of `jax.numpy` is jitted, and JAX caches a trace of each such function for every argument shape, without a limit.
`jax.clear_caches` would also evict the user's and nnlib's programs, which would then be retraced and recompiled.
"""

import gc
from typing import Any

import jax


def clear_library_traces() -> None:
    """Clear the caches of the jitted functions that JAX itself defines."""
    jitted_type: Any = type(jax.jit(abs))
    for function in gc.get_referrers(jitted_type):  # every instance is a referrer of its type
        if type(function) is jitted_type and str(function.__module__).startswith("jax."):
            function.clear_cache()
