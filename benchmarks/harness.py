"""Measure nnlib and other libraries on the same workloads.

Each variant of a benchmark runs in its own worker process, so that thread pools are isolated. The runs of the variants
are interleaved, so that background load affects all of them equally. Variants whose names begin with "gensim" run under
the interpreter in NNLIB_GENSIM_PYTHON, which does not need nnlib.
"""

import multiprocessing
import os
import platform
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from itertools import groupby
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

#: The function that is timed. A float or `Measurement` return value overrides the elapsed time.
type Workload = Callable[[], object]

#: A function that performs the untimed setup of one variant, and returns the variant's workload.
type WorkloadFactory = Callable[[], Workload]

#: After a process wakes, Linux takes about 0.1 s to distribute its threads over the cores, and the previous worker's
#: threads may still spin-wait. A short workload therefore repeats for this duration, and only its last run is recorded.
_WARMUP_SECONDS = 0.2

TABLE_HEADER = "| Workload | Library | Median | Speedup | Compile time | Peak memory |\n|---|---|--:|--:|--:|--:|"


class Measurement(NamedTuple):
    seconds: float
    annotation: str


@dataclass
class BenchmarkCase:
    """A benchmark and its variants. Variants whose names begin with "nnlib" are compared with every other variant.

    Names that differ only after a `#` are configurations of one variant, and the fastest is reported. Consecutive cases
    with the same `worker_group` reuse their workers, which saves startup time but makes peak memory unavailable.
    """

    name: str
    variants: dict[str, WorkloadFactory]
    # The number of runs after the first run. If `round_count` is 0, the first run is reported.
    round_count: int = 9
    iteration_count: int = 1  # iterations in one run of a workload; times are reported per iteration
    worker_group: str = ""


@dataclass
class Timing:
    first_run_seconds: float
    peak_bytes: int
    annotation: str
    round_seconds: list[float] = field(default_factory=list)

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.round_seconds or [self.first_run_seconds])


def make_torch_variants(factory: Callable, *args: object) -> dict[str, WorkloadFactory]:
    """Return PyTorch variants that call `factory(*args, thread_count)`, for thread counts 1 and `os.cpu_count()`."""
    return {f"PyTorch #{count}": partial(factory, *args, count) for count in sorted({1, os.cpu_count()})}


def configure_torch(thread_count: int):
    import torch

    torch.set_num_threads(thread_count)
    torch.set_flush_denormal(True)  # XLA also flushes denormals to zero
    return torch


def make_keras_epoch(model, data, batch_size: int) -> Callable[[], float | None]:
    """Return a workload that reports the duration of one epoch within `fit`.

    The workload's first call returns None, so that the entire call is timed, including compilation.
    """
    import keras

    epoch_end_times = []
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: epoch_end_times.append(time.perf_counter()))

    def run_fit():
        is_first_call = not epoch_end_times
        model.fit(*data, batch_size=batch_size, epochs=1 if is_first_call else 2, verbose=0, callbacks=[callback])
        return None if is_first_call else epoch_end_times[-1] - epoch_end_times[-2]

    return run_fit


def get_gensim_python() -> str:
    """Return the path of the gensim interpreter, from `NNLIB_GENSIM_PYTHON`."""
    if not (interpreter := os.environ.get("NNLIB_GENSIM_PYTHON")):
        raise RuntimeError("NNLIB_GENSIM_PYTHON is not set. Use `make bench`, or set it to a Python that has gensim.")
    return interpreter


def run_gensim_code(code: str) -> str:
    """Run `code` with the `NNLIB_GENSIM_PYTHON` interpreter, and return the standard output."""
    return subprocess.check_output([get_gensim_python(), "-c", code], encoding="utf-8").strip()


def get_version(library: str) -> str:
    if library != "gensim":
        return version(library)
    if not os.environ.get("NNLIB_GENSIM_PYTHON"):
        return "not installed"
    return run_gensim_code("import gensim, platform; print(gensim.__version__, 'on Python', platform.python_version())")


def _get_peak_memory_bytes() -> int:
    scopes = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return 1024 * max(resource.getrusage(scope).ru_maxrss for scope in scopes)


def _run_worker(connection: Connection) -> None:
    """Process messages: a factory creates and runs a workload, True reruns the last workload, and False exits."""
    while message := connection.recv():
        if callable(message):
            workload = message()
        warmup_deadline = time.perf_counter() + (0 if callable(message) else _WARMUP_SECONDS)
        while True:
            start_time = time.perf_counter()
            result = workload()
            if (end_time := time.perf_counter()) >= warmup_deadline:
                break
        if isinstance(result, Measurement):
            measurement = result
        else:
            measurement = Measurement(result if type(result) is float else end_time - start_time, "")
        connection.send((measurement.seconds, _get_peak_memory_bytes(), measurement.annotation))


def _stop_worker(connection: Connection) -> None:
    with suppress(ConnectionError):  # the worker has already exited with an error
        connection.send(False)


class WorkerPool(ExitStack):
    """A pool with one worker process per variant name.

    Each worker starts on first use and stops at the end of the `with` block.
    """

    def __init__(self) -> None:
        super().__init__()
        self._connections: dict[str, Connection] = {}

    def _start_worker(self, name: str) -> Connection:
        """Start the process for variant `name`, and return the connection to it."""
        context = multiprocessing.get_context("spawn")
        connection, child_connection = context.Pipe()
        with child_connection:
            if name.startswith("gensim"):
                # multiprocessing would pass this interpreter's `sys.path` and main module to gensim's interpreter.
                descriptor = child_connection.fileno()
                code = (
                    f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); "
                    f"import harness; harness._run_worker(harness.Connection({descriptor}))"
                )
                command = [get_gensim_python(), "-c", code]
                self.enter_context(subprocess.Popen(command, pass_fds=[descriptor]))
            else:
                process = context.Process(target=_run_worker, args=(child_connection,))
                process.start()
                self.callback(process.join)
        self.callback(_stop_worker, connection)
        return connection

    def run_workload(self, name: str, factory: WorkloadFactory | None = None) -> tuple[float, int, str]:
        """Run the workload of `factory` in worker `name`, or rerun that worker's last workload if `factory` is None.

        Return the duration in seconds, the peak memory in bytes and the annotation.
        """
        if name not in self._connections:
            self._connections[name] = self._start_worker(name)
        self._connections[name].send(factory or True)
        return self._connections[name].recv()


def measure_first_run(workers: WorkerPool, name: str, factory: WorkloadFactory) -> Timing:
    """Create the workload of `factory` in worker `name`, and time its first run."""
    return Timing(*workers.run_workload(name, factory))


def measure_rounds(case: BenchmarkCase, workers: WorkerPool, timings: dict[str, Timing]) -> dict[str, Timing]:
    """Add `case.round_count` runs to each of `timings`. Return the timing of each variant's fastest configuration."""
    for _ in range(case.round_count):
        for name, timing in timings.items():
            seconds, timing.peak_bytes, timing.annotation = workers.run_workload(name)
            timing.round_seconds.append(seconds)
    fastest_timings: dict[str, Timing] = {}
    for name, timing in timings.items():
        name = name.partition("#")[0].strip()
        previous_timing = fastest_timings.get(name, timing)
        fastest_timings[name] = min(previous_timing, timing, key=lambda candidate: candidate.median_seconds)
    return fastest_timings


def measure_case(case: BenchmarkCase, workers: WorkerPool) -> dict[str, Timing]:
    timings = {name: measure_first_run(workers, name, factory) for name, factory in case.variants.items()}
    return measure_rounds(case, workers, timings)


def _format_duration(seconds: float) -> str:
    if seconds >= 1:
        scale, unit = 1, "s"
    elif seconds >= 1e-3:
        scale, unit = 1e3, "ms"
    else:
        scale, unit = 1e6, "µs"
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def format_row_count(row_count: int) -> str:
    return "1 row" if row_count == 1 else f"{row_count:,} rows"


def format_table_rows(case: BenchmarkCase, timings: dict[str, Timing]) -> str:
    """Return the Markdown table rows of `case`. Compile time is the first run's duration minus the median."""
    nnlib_medians = [timing.median_seconds for name, timing in timings.items() if name.startswith("nnlib")]
    lines = []
    for name, timing in timings.items():
        speedups = [f"{timing.median_seconds / nnlib_median:.2f}x" for nnlib_median in nnlib_medians]
        compile_seconds = max(timing.first_run_seconds - timing.median_seconds, 0)
        cells = [
            "" if lines else case.name,
            f"{name} ({timing.annotation})" if timing.annotation else name,
            _format_duration(timing.median_seconds / case.iteration_count),
            "" if name.startswith("nnlib") else " / ".join(speedups),
            f"{compile_seconds:.1f} s" if timing.round_seconds else "",
            "" if case.worker_group else f"{timing.peak_bytes / 1e9:.2f} GB",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def describe_environment(baseline_libraries: Iterable[str]) -> str:
    libraries = ", ".join(f"{name} {get_version(name)}" for name in ("pytensor", "jax", *baseline_libraries))
    return f"Python {platform.python_version()}, {libraries}; {os.cpu_count()} cores."


def filter_cases(cases: Iterable[BenchmarkCase], keywords: list[str]) -> list[BenchmarkCase]:
    """Return the `cases` whose names contain any of `keywords`, or all `cases` if `keywords` is empty."""
    return [case for case in cases if not keywords or any(keyword.lower() in case.name.lower() for keyword in keywords)]


def run_benchmarks(cases: Iterable[BenchmarkCase], keywords: list[str]) -> None:
    """Measure the cases that match `keywords`, and print the results as a Markdown table."""
    print(f"{describe_environment(['torch', 'keras', 'gensim'])}\n\n{TABLE_HEADER}", flush=True)
    for _, group in groupby(filter_cases(cases, keywords), lambda case: case.worker_group or case.name):
        # An empty cache directory forces nnlib to compile.
        with tempfile.TemporaryDirectory() as os.environ["NNLIB_CACHE"], WorkerPool() as workers:
            for case in group:
                print(format_table_rows(case, measure_case(case, workers)), flush=True)
