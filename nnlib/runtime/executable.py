"""Launching a compiled XLA program that updates shared variables in place."""

import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat, starmap

import jax
import numpy as np
from numpy.typing import NDArray

from nnlib._utils.progress import report_slow_compilation
from nnlib.variables import Storage

#: An argument of an executable: a device buffer, or a host value that JAX uploads.
type Argument = jax.Array | NDArray | np.generic

_POLL_SECONDS = 1e-3
_yield_processor = getattr(os, "sched_yield", tuple)


@dataclass
class Executable:
    """A jitted function whose leading arguments and results are the updated variables.

    The buffers of the first `donated_count` arguments are donated.
    """

    run: Callable[..., tuple]
    donated_count: int
    has_run: bool = False
    seconds_per_step: float = float("inf")

    def launch_computation(self, storages: Sequence[Storage], arguments: list[Argument]) -> list[jax.Array]:
        """Call `run` on `arguments`, store the leading results in `storages`, and return the remaining results.

        The call donates the old buffers, so a `KeyboardInterrupt` before the new buffers are stored would lose the
        weights. Python handles signals only between bytecodes, so C iterators perform both the call and the stores.
        JAX's first call runs Python code, and is therefore passed copies of the buffers.
        """
        results: Iterator[jax.Array]
        if self.has_run:
            results = chain.from_iterable(starmap(self.run, [arguments]))
        else:
            results = iter(self._compile_and_run(arguments))
        deque(map(setattr, storages, repeat("buffer"), results), maxlen=0)
        other_results = list(results)
        self.has_run = True
        return other_results

    def wait_for_result(self, result: jax.Array) -> NDArray:
        """Copy `result` to the host. Poll if a step is faster than `_POLL_SECONDS`, to avoid thread wake-up latency."""
        start_time = time.perf_counter()
        if self.seconds_per_step < _POLL_SECONDS:
            is_ready = result.is_ready  # type: ignore[attr-defined]
            deadline = start_time + _POLL_SECONDS
            while not is_ready() and time.perf_counter() < deadline:
                _yield_processor()  # an XLA thread may be runnable on this core
        value = np.asarray(result)
        self.seconds_per_step = time.perf_counter() - start_time
        return value

    def _compile_and_run(self, arguments: list) -> tuple:
        """Run synchronously on copies of the donated buffers, so that the originals remain valid on `MemoryError`."""
        try:
            copies = [jax.device_put(x, x.sharding, may_alias=False) for x in arguments[: self.donated_count]]
            with report_slow_compilation():
                results = self.run(*copies, *arguments[self.donated_count :])
            return jax.block_until_ready(results)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not re.search("RESOURCE_EXHAUSTED|Out of memory|YNNPACK operation failed", str(error)):
                raise
            raise MemoryError(
                "The device ran out of memory in this step, and the model is unchanged. Use a smaller batch; "
                f"fit(accumulate=) combines the gradients of several. XLA reports: {str(error).splitlines()[0]}"
            ) from None
