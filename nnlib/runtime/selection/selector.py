"""Selection of a program's implementations: from NNLIB_IMPLEMENTATION, from the cache, or by a new trial."""

import hashlib
import json
import logging
import os
import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import jax
import pytensor

from nnlib._utils.files import get_cache_directory, write_atomically
from nnlib.runtime.devices import Placement
from nnlib.runtime.selection.interface import REFERENCE, Operation, Problem, Workload
from nnlib.runtime.selection.trial import run_trial

IMPLEMENTATION_NAMES = (REFERENCE, "unrolled", "cudnn", "triton")
#: The CPU is excluded, because its results must not depend on timing measurements.
TRIAL_PLATFORMS = {"gpu"}

#: A trial is deferred until the estimated cumulative run time of `REFERENCE` for a shape class reaches this threshold.
TRIAL_THRESHOLD_SECONDS = 3.0
_IMMEDIATE_TRIAL = "fastest"  # the NNLIB_IMPLEMENTATION value that ignores TRIAL_THRESHOLD_SECONDS
_VERSIONED_PACKAGES = ("jax", "jaxlib", "jax-triton", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "pytensor", "triton")

_logger = logging.getLogger("nnlib")
_choices: dict[Path, str] = {}  # in-memory choices by cache path, since the file may be unwritable
_elapsed_seconds: defaultdict[Path, float] = defaultdict(float)  # estimated run time by cache path


def get_implementation_setting() -> str | None:
    """Return the value of NNLIB_IMPLEMENTATION, or None if it is not set."""
    setting = os.environ.get("NNLIB_IMPLEMENTATION") or None
    allowed_settings = (*IMPLEMENTATION_NAMES, _IMMEDIATE_TRIAL)
    if setting not in (None, *allowed_settings):
        raise ValueError(f"NNLIB_IMPLEMENTATION must be one of {', '.join(allowed_settings)}, but is {setting!r}.")
    return setting


class Selector:
    """Chooses the implementations for one trace of a program."""

    def __init__(self, placement: Placement, setting: str | None = None) -> None:
        self._placement = placement
        self._is_immediate = setting == _IMMEDIATE_TRIAL
        self._forced_name = None if self._is_immediate else setting
        self._deferred_trials: list[tuple[Path, float]] = []  # pairs of (cache path, estimated seconds per step)

    def record_steps(self, step_count: int) -> bool:
        """Record `step_count` pending steps. Return True if a deferred trial is due, which requires retracing."""
        for path, step_seconds in self._deferred_trials:
            _elapsed_seconds[path] += step_count * step_seconds
        return bool(self._deferred_trials) and any(_is_trial_due(path) for path, _ in self._deferred_trials)

    def select_implementation(self, operation: Operation, problem: Problem) -> str:
        """Return the name of the implementation to use for `problem`."""
        placement = self._placement
        # All processes of a distributed run must compile the same program, and their trial results could differ.
        allows_trials = placement.platform in TRIAL_PLATFORMS and not placement.spans_processes
        if not (allows_trials or self._forced_name) or any(0 in shape for shape in problem.shapes):
            return REFERENCE
        device = placement.devices[0]
        names = [
            name
            for name, implementation in operation.implementations.items()
            if implementation.is_applicable(problem, device)
        ]
        if self._forced_name in names:
            return self._forced_name
        if self._forced_name:
            _logger.warning("NNLIB_IMPLEMENTATION=%s does not apply to this %s.", self._forced_name, operation.name)
        if self._forced_name or names == [REFERENCE]:
            return REFERENCE

        workload = operation.get_workload(problem)
        path = _get_cache_path(problem, workload, names, device)
        if choice := _choices.get(path) or _read_choice(path, names):
            return _choices.setdefault(path, choice)
        # Every trial is deferred to the first step, because some traces only compute shapes.
        if not _is_trial_due(path):
            is_immediate = self._is_immediate or workload.is_memory_critical
            self._deferred_trials.append((path, TRIAL_THRESHOLD_SECONDS if is_immediate else workload.step_seconds))
            return REFERENCE
        _choices[path] = _choose_by_trial(operation, problem, workload, names, device, path)
        return _choices[path]


def _is_trial_due(path: Path) -> bool:
    return _elapsed_seconds[path] >= TRIAL_THRESHOLD_SECONDS


def _choose_by_trial(
    operation: Operation, problem: Problem, workload: Workload, names: list[str], device: jax.Device, path: Path
) -> str:
    """Return the name of the fastest correct implementation, and cache it at `path`.

    The name is not cached if `REFERENCE` failed or an implementation ran out of memory.
    """
    print(f"nnlib compares {len(names)} implementations of {operation.name} on {device.device_kind}", file=sys.stderr)
    seconds, failures = run_trial(operation, problem, names, device)
    if REFERENCE not in seconds:
        return REFERENCE
    eligible = [name for name in seconds if name != REFERENCE or not workload.is_memory_critical]
    choice = min(eligible, key=seconds.__getitem__, default=REFERENCE)
    if not any("RESOURCE_EXHAUSTED" in failure for failure in failures.values()):  # out-of-memory can be transient
        record = {
            "operation": operation.name,
            "shapes": problem.shapes,
            "choice": choice,
            "outcomes": seconds | failures,
        }
        with suppress(OSError):
            write_atomically(path, [json.dumps(record).encode()])
    return choice


def _read_choice(path: Path, names: list[str]) -> str | None:
    """Return the implementation name cached at `path`, or None if the file is missing or corrupt."""
    try:
        choice = json.loads(path.read_bytes())["choice"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return choice if choice in names else None


@cache
def _get_versions() -> list[str]:
    """Return the versions of `_VERSIONED_PACKAGES`, and a digest of nnlib's source files to detect local edits."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    versions = [hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()]
    for name in _VERSIONED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return versions


def _get_cache_path(problem: Problem, workload: Workload, names: list[str], device: jax.Device) -> Path:
    key = (
        (device.device_kind, device.client.platform_version, _get_versions(), names),
        pytensor.dprint(problem.forward.fgraph.outputs, file="str", print_type=True),
        problem.gradient.grad_indices if problem.gradient else None,
        (workload.shape_class, workload.is_memory_critical, problem.dtype, problem.bfloat16, problem.allows_tf32),
    )
    return get_cache_directory() / "implementations" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
