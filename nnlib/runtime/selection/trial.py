"""Verification and timing of implementations, each in a child process that isolates crashes and hangs.

The workers compile concurrently and save their results. Workers that match `REFERENCE` are then timed sequentially.
"""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np

from nnlib.ops.graph_utils import clear_gradient_caches
from nnlib.runtime.selection.interface import REFERENCE, Operation, Problem

TIMEOUT_SECONDS = 120.0  # applies to compilation plus the first run, and separately to the benchmark
UNSUPPORTED_EXIT_CODE = 3

_logger = logging.getLogger("nnlib")


class _TrialError(Exception):
    """Raised to exclude an implementation from the trial."""

    def __init__(self, message: str, log_level: int = logging.WARNING) -> None:
        super().__init__(message)
        self.log_level = log_level


class _Worker:
    """A child process that runs worker.py for the implementation `name`, with its input and output in `directory`."""

    def __init__(self, request: bytes, name: str, directory: Path) -> None:
        directory.mkdir()
        (directory / "request.pickle").write_bytes(request)
        self._directory = directory
        self._deadline = time.monotonic() + TIMEOUT_SECONDS
        command = [sys.executable, "-P", "-m", "nnlib.runtime.selection.worker", str(directory), name]
        overrides = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment = os.environ | overrides | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        with (directory / "log").open("wb") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def wait_for_results(self) -> list[np.ndarray]:
        path = self._directory / "results.npz"
        while not path.exists():
            if self._process.poll() is not None:
                raise self._make_exit_error()
            if time.monotonic() > self._deadline:
                raise _TrialError(f"timed out after {TIMEOUT_SECONDS:g} s")
            time.sleep(0.02)
        with np.load(path) as arrays:
            return list(arrays.values())

    def measure_seconds(self) -> float:
        try:
            self._process.communicate(b"\n", TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise _TrialError(f"timed out after {TIMEOUT_SECONDS:g} s") from None
        if self._process.returncode:
            raise self._make_exit_error()
        return float((self._directory / "seconds").read_text())

    def _make_exit_error(self) -> _TrialError:
        last_line = (self._directory / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        if self._process.returncode == UNSUPPORTED_EXIT_CODE:
            return _TrialError(f"is not supported: {last_line}", logging.INFO)
        return _TrialError(f"exited with code {self._process.returncode}: {last_line}")


def _get_tolerance(problem: Problem) -> float:
    """Return the relative tolerance for `problem`: the maximum ratio of the error norm to the reference norm."""
    if problem.bfloat16:
        return 5e-2
    return 1e-2 if problem.allows_rounding else 1e-4


def _compare_results(actual: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> None:
    actual_shapes = [array.shape for array in actual]
    expected_shapes = [array.shape for array in expected]
    if actual_shapes != expected_shapes:
        raise _TrialError(f"returned shapes {actual_shapes}, expected {expected_shapes}")
    for index, (result, reference) in enumerate(zip(actual, expected, strict=True)):
        error = np.linalg.norm(result - reference)
        norm = np.linalg.norm(reference)
        if not error <= tolerance * norm:
            raise _TrialError(f"has an error of {error:.3g} in result {index}, whose norm is {norm:.3g}")


def run_trial(
    operation: Operation, problem: Problem, names: list[str], device: jax.Device
) -> tuple[dict[str, float], dict[str, str]]:
    """Return the run time of each correct implementation in `names`, and the failure message of each excluded one.

    `names[0]` must be `REFERENCE`. If `REFERENCE` fails, no implementation is verified or timed.
    """
    device_name = f"{device.platform}:{jax.local_devices(backend=device.platform).index(device)}"
    seconds: dict[str, float] = {}
    failures: dict[str, str] = {}
    workers: dict[str, _Worker] = {}

    def exclude_implementation(name: str, error: _TrialError) -> None:
        workers.pop(name).close()
        failures[name] = str(error)
        _logger.log(error.log_level, "The %s implementation %r is not used. It %s", operation.name, name, error)

    with ExitStack() as stack:
        try:
            clear_gradient_caches(filter(None, [problem.forward, problem.gradient]))
            request = pickle.dumps((operation, problem, device_name))
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nnlib-trial-")))
            for name in names:
                workers[name] = _Worker(request, name, directory / name)
                stack.callback(workers[name].close)
        # `pickle.dumps` can raise `PicklingError`, `AttributeError` or `TypeError`.
        except (OSError, pickle.PicklingError, AttributeError, TypeError) as error:
            _logger.warning("The %s implementations could not be compared: %s", operation.name, error)
            return {}, {}
        for name in names:
            try:
                actual = workers[name].wait_for_results()
                if name == REFERENCE:
                    expected = actual  # comparing the reference with itself detects NaN, because NaN != NaN
                _compare_results(actual, expected, _get_tolerance(problem))
            except _TrialError as error:
                exclude_implementation(name, error)
                if name == REFERENCE:
                    return {}, failures
        for name in list(workers):
            try:
                seconds[name] = workers[name].measure_seconds()
            except _TrialError as error:
                exclude_implementation(name, error)
    _logger.info("Seconds for the %s of shape %s: %s", operation.name, problem.shapes[0], seconds)
    return seconds, failures
