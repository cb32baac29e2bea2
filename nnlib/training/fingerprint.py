"""The fingerprint of a run of `fit`, and its comparison with the fingerprint in a checkpoint."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnlib.layers.base import Layer
from nnlib.training.checksums import StreamChecksums, describe_arrays, describe_legacy_data
from nnlib.training.data import Batches, Stream
from nnlib.training.objective import get_float_dtype
from nnlib.training.output_metrics import unwrap_partial
from nnlib.training.probes import Summaries, describe_inputs, probe_objective, probe_rule
from nnlib.training.steps import TrainStep

_OBJECTIVE_TOLERANCE = 2e-5
_RULE_TOLERANCE = 1e-3  # float32 has a relative error of 6e-4 in 1 - 0.9999
_PERTURBED_WEIGHT_SCALE = 1 + 1e-6
_SMALL_ROW_SIZE = 2**12
_MIN_ROW_COUNT = 16  # with fewer rows, two random passes could be equal by chance


class RunMismatch(Exception):
    """A checkpoint belongs to a different run. The message describes the difference."""


def _warn_unverified_run(subject: str, reason: str) -> None:
    message = f"fit resumes from the checkpoint without verifying that its {subject} is the same: {reason}."
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),), stacklevel=1)


def _run_probe(probe: Callable[..., Summaries], **options: Any) -> Summaries | None:
    """Return the result of `probe`, or None if `probe` raises, for example in a user-defined operation."""
    with suppress(Exception), np.errstate(all="ignore"):
        return probe(**options)
    return None


def _find_difference(saved: Summaries, actual: Summaries, perturbed: Summaries, tolerance: float) -> str | None:
    """Return the name of the first result whose difference exceeds the rounding error estimated from `perturbed`."""
    for name in actual | saved:
        if name not in actual or name not in saved:
            return name
        pairs = saved[name], actual[name], perturbed.get(name, actual[name])
        old, new, nearby = (np.reshape(values, (-1, 2)) for values in pairs)
        with np.errstate(invalid="ignore"):
            sensitivity = abs(new - nearby).max(axis=1, keepdims=True)
            limit = tolerance * np.maximum(old, new)[:, :1] + 10 * sensitivity + 1e-30
            if (abs(old - new) > limit).any():  # False where a result is not finite
                return name
    return None


def _check_probe(
    subject: str, saved: Summaries | None, probe: Callable[..., Summaries], tolerance: float
) -> Summaries | None:
    """Return the result of `probe`. Raise `RunMismatch` if the result differs from `saved`."""
    actual = _run_probe(probe)
    if saved is None or actual is None:
        _warn_unverified_run(subject, "NumPy cannot evaluate its graph on a probe")
    elif _find_difference(saved, actual, actual, tolerance):
        perturbed = _run_probe(probe, weight_scale=_PERTURBED_WEIGHT_SCALE) or actual
        if name := _find_difference(saved, actual, perturbed, tolerance):
            raise RunMismatch(f"whose {subject} computed something else: on a fixed probe, '{name}' differs")
    return actual


def _get_function_names(setting: Any) -> Any:
    """Return the name that release 0.1.0 recorded for the function `setting`, or a list of names for a collection."""
    if isinstance(setting, Mapping | tuple | list):
        return list(map(_get_function_names, setting.values() if isinstance(setting, Mapping) else setting))
    name: Any = getattr(unwrap_partial(setting), "__name__", None)
    return "grouped" if name == "apply_group_rules" else name  # the rule that `by_group` returns


def _has_same_rows(first: dict[str, int], second: dict[str, int]) -> bool:
    return all(first[key] == second[key] for key in ("step_count", "inputs", "rows"))


def _has_changed_targets(saved: dict[str, int], first: dict[str, int], second: dict[str, int]) -> bool:
    """Return whether `first` and `second` map common inputs to equal targets, but `saved` has different targets."""
    common_inputs = first.keys() & second.keys()
    if len(common_inputs) < _MIN_ROW_COUNT or any(first[key] != second[key] for key in common_inputs):
        return False
    return any(saved[key] != first[key] for key in common_inputs & saved.keys())


class _DataFingerprint:
    """The fingerprint of the training or validation data, which `subject` names in messages."""

    def __init__(self, subject: str, data: Batches, dtype: str) -> None:
        self._subject = subject
        self._data = data
        self._dtype = dtype
        if isinstance(data, Stream):
            self._checksums = StreamChecksums(data, dtype)
            self._arrays = {name: f"{array.ndim} axes, in an iterable" for name, array in data.groups[0].items()}
        else:
            self._arrays = describe_arrays(data, dtype)

    def make_record(self, max_step_count: float = np.inf) -> dict[str, Any]:
        if not isinstance(self._data, Stream):
            return {"arrays": self._arrays}
        step_limit = self._checksums.get_step_limit()
        batches = self._checksums.summarize_steps(int(min(step_limit, max_step_count)))
        return {"arrays": self._arrays, "batches": batches, "rows": self._checksums.get_row_sample()}

    def check_record(self, record: dict[str, Any]) -> None:
        for name in record["arrays"] | self._arrays:
            saved, actual = (x.get(name, "no array") for x in (record["arrays"], self._arrays))
            if saved != actual:
                raise RunMismatch(f"whose {self._subject} was different: {name} had {saved}, but now has {actual}")
        if isinstance(self._data, Stream):
            self._check_batches(self._data, record["batches"], record["rows"])

    def _check_batches(self, stream: Stream, saved: dict[str, int], saved_rows: dict[str, int]) -> None:
        """Raise if the batches do not match the `saved` checksums, unless the iterable may be random."""
        actual = self._checksums.read_and_summarize_steps(saved["step_limit"])
        if _has_same_rows(actual, saved):
            return
        if stream.is_one_shot:  # no second pass is possible, but equal inputs imply a deterministic iterator
            is_different = actual["inputs"] == saved["inputs"]
        else:
            rows = self._checksums.get_row_sample()
            stream.start_pass()
            self._checksums = StreamChecksums(stream, self._dtype)
            repeated = self._checksums.read_and_summarize_steps(saved["step_limit"])
            is_different = (
                _has_same_rows(repeated, actual)
                or (len(rows) >= _MIN_ROW_COUNT and saved["targets"] != actual["targets"] == repeated["targets"])
                or _has_changed_targets(saved_rows, rows, self._checksums.get_row_sample())
            )
        if is_different:
            raise RunMismatch(f"whose {self._subject} was different: the iterable gave other batches")
        _warn_unverified_run(self._subject, "the iterable gives other batches than before, and may be random")


class Fingerprint:
    """The settings, data and computation of a run.

    Parameters
    ----------
    penalty
        The graph variable of the penalty, or None.
    settings
        The arguments of `fit` that a resumed run must not change, as JSON-serializable values.
    functions
        The optimizer and the loss. A checkpoint that has no fingerprint identifies both by name.
    """

    def __init__(
        self,
        model: Layer,
        train_step: TrainStep,
        penalty: Any,
        validation: Batches | None,
        settings: dict[str, Any],
        functions: dict[str, Any],
    ) -> None:
        self._data = train_step.data
        self._settings = {"batch_size": None if isinstance(self._data, Stream) else self._data.batch_size, **settings}
        self._functions = functions
        self._probe_objective = partial(probe_objective, model, train_step, penalty)
        self._probe_rule = partial(probe_rule, model, train_step)
        dtype = get_float_dtype(model)
        self._training = _DataFingerprint("training data", self._data, dtype)
        self._validation = None if validation is None else _DataFingerprint("validation data", validation, dtype)
        self._probes: dict[str, Any] = {}

    def make_records(self, max_step_count: float) -> dict[str, Any]:
        """Return the checkpoint record "training". Data checksums cover at most `max_step_count` steps."""
        self._probes = self._probes or self._run_probes()
        data = {"data": self._training.make_record(max_step_count)}
        if self._validation:
            data["validation"] = self._validation.make_record()
        return {"settings": self._settings, "fingerprint": data | self._probes}

    def check_records(self, records: dict[str, Any]) -> None:
        """Raise `RunMismatch` unless `records`, from `make_records` or release 0.1.0, match this run."""
        settings, saved = self._settings, records.get("fingerprint")
        if saved is None:
            function_names = {name: _get_function_names(function) for name, function in self._functions.items()}
            settings = {"data": describe_legacy_data(self._data), **settings, **function_names}
        for name, value in settings.items():
            if (saved_value := records["settings"].get(name)) != value:
                raise RunMismatch(f"whose {name} was {saved_value}, but now it is {value}")
        if saved is None:
            self._probes = self._run_probes()
            return
        self._training.check_record(saved["data"])
        if self._validation:  # the `history` setting matched, so `records` has validation data
            self._validation.check_record(saved["validation"])
        probe = partial(self._probe_objective, saved["inputs"])
        self._probes = {
            "inputs": saved["inputs"],
            "objective": _check_probe("model or loss", saved["objective"], probe, _OBJECTIVE_TOLERANCE),
            "rule": _check_probe("optimizer or clip_norm", saved["rule"], self._probe_rule, _RULE_TOLERANCE),
        }

    def _run_probes(self) -> dict[str, Any]:
        row_size = max(array[0].size for array in self._data.groups[0].values())
        # A model may require a fixed batch size.
        for row_count in (4 if row_size <= _SMALL_ROW_SIZE else 2, self._data.batch_size):
            inputs = describe_inputs(self._data, row_count)
            if objective := _run_probe(self._probe_objective, specs=inputs):
                break
        return {"inputs": inputs, "objective": objective, "rule": _run_probe(self._probe_rule)}
