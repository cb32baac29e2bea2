"""Checkpoints: model files that also contain the state that `fit` needs to resume exactly."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pytensor.compile import SharedVariable

from nnlib import random
from nnlib._utils.files import PathLike
from nnlib.saving import add_model_state, assign_variables, check_variables_match, file_format, get_value_views
from nnlib.saving.comparison import find_architecture_difference
from nnlib.saving.encoding import UnsupportedAttributeError, encode_model
from nnlib.saving.vocabularies import check_vocabularies
from nnlib.training.callbacks import Callback, Run
from nnlib.training.checksums import compute_checksum
from nnlib.training.fingerprint import Fingerprint, RunMismatch
from nnlib.training.probes import make_unique_names
from nnlib.training.results import EpochResults

if TYPE_CHECKING:
    from nnlib.runtime.compiled_function import Function

_WRITE_INTERVAL_SECONDS = 60
_MISMATCH_HINT = "To start a new run, name another file; to start from its weights, use nnlib.load."


class EpochProgress(NamedTuple):
    """The progress of an epoch: its row order, and the results of the completed steps."""

    order: NDArray
    results: EpochResults

    @property
    def step_count(self) -> int:
        return self.results.step_count


def read_checkpoint(path: PathLike | None) -> file_format.Contents | None:
    """Return the contents of the checkpoint at `path`, or None if there is no such file."""
    if path is None or not Path(path).expanduser().exists():
        return None
    contents = file_format.read_contents(path)
    if "training" not in contents.records:
        raise ValueError(f"{path} is a saved model, not a checkpoint. Give the checkpoint a file of its own.")
    return contents


def _rekey_by_name(state: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each key `index.name` of `state` by `name`, because the indices may differ between releases."""
    keys = sorted(state, key=lambda key: int(key.partition(".")[0]))
    names = make_unique_names(key.partition(".")[2] for key in keys)
    return {name: state[key] for name, key in zip(names, keys, strict=True)}


class Checkpoint:
    """A checkpoint file, written every `every` steps, or once a minute if `every` is None.

    `generators` lists the random generators of training, then of validation. `contents` comes from `read_checkpoint`.
    """

    def __init__(
        self,
        path: PathLike,
        every: int | None,
        run: Run,
        functions: Sequence["Function"],
        generators: Sequence[SharedVariable],
        callbacks: Sequence[Callback],
        fingerprint: Fingerprint,
        contents: file_format.Contents | None,
    ) -> None:
        self.path = path
        self.every = every
        self._run = run
        self._generators = generators
        self._fingerprint = fingerprint
        self._contents = contents
        self._broadcast_from_primary = functions[0].placement.broadcast_from_primary
        self._callbacks = callbacks
        self._last_write_time = time.monotonic()
        saved_elsewhere = {*run.model.variables().values(), random.NOISE_STREAM}
        state = dict.fromkeys(
            x for function in functions for x in function.updated_variables if x not in saved_elsewhere
        )
        self._state = {f"{index}.{variable.name}": variable for index, variable in enumerate(state)}
        # Restoring also overwrites non-trainable arrays, such as a frozen embedding matrix.
        updated = {x for function in functions for x in function.updated_variables}
        constants = {name: x for name, x in run.model.variables().items() if x.ndim and x not in updated}
        self._constant_checksums = {name: compute_checksum(x) for name, x in get_value_views(constants).items()}
        # Callbacks may modify the read-only scalars of a step, such as the learning rate.
        self._hyperparameters = [
            x
            for function in functions
            for x in function.spec.read_only_variables
            if x.ndim == 0 and x not in saved_elsewhere
        ]
        self._initial_hyperparameters = self._get_hyperparameter_values()
        rate_names = {rate: f"learning_rates.{index}" for index, rate in enumerate(run.learning_rates)}
        self._hyperparameter_names = make_unique_names(rate_names.get(x, x.name) for x in self._hyperparameters)

    def is_due(self) -> bool:
        if self.every:
            return self._run.step % self.every == 0
        return bool(self._broadcast_from_primary(time.monotonic() - self._last_write_time > _WRITE_INTERVAL_SECONDS))

    def write_state(self, progress: EpochProgress | None) -> None:
        """Write the state of the run, within an epoch at `progress`, or between epochs if `progress` is None."""
        run = self._run
        if not run.leads:
            return
        contents = self._encode_architecture()
        add_model_state(contents, run.model)
        contents.add_group("optimizer", get_value_views(self._state))
        if progress:
            contents.add_group("position", {"order": progress.order, **progress.results.get_state()})
        for group, callback in self._name_callbacks().items():
            contents.add_group(group, callback.get_state())
        contents.records["training"] = {
            # An iterator cannot be rewound, so a resumed run can compare only the batches that it skips.
            **self._fingerprint.make_records(math.inf if run.epoch else run.step),
            "run": {"epoch": run.epoch, "step": run.step, "history": run.history},
            "dials": {
                "names": self._hyperparameter_names,
                "first": self._initial_hyperparameters,
                "now": self._get_hyperparameter_values(),
            },
            "constants": self._constant_checksums,
            "streams": random.get_state(),
            "generators": [variable.get_value(borrow=True).bit_generator.state for variable in self._generators],
        }
        file_format.write_contents(self.path, contents)
        self._last_write_time = time.monotonic()

    def restore_state(self) -> EpochProgress | None:
        """Restore the state in the file, and return the progress of an incomplete epoch, if there is one.

        If the file does not exist, write it, so that an unwritable path raises before training starts.
        """
        contents, self._contents = self._contents, None
        if not self._broadcast_from_primary(contents is not None):
            self.write_state(None)
            return None
        if contents is None:
            raise FileNotFoundError(
                f"The first process has {self.path}, but this one has not. All must share the file."
            )
        self._check_same_run(contents)
        return self._assign_state(contents)

    def _check_same_run(self, contents: file_format.Contents) -> None:
        model = self._run.model
        record = contents.records["training"]
        check_variables_match(model.variables(), contents.get_group("weights"), self.path)
        check_variables_match(_rekey_by_name(self._state), _rekey_by_name(contents.get_group("optimizer")), self.path)
        check_vocabularies(model, contents, self.path)
        saved, actual = (each.records.get("architecture") for each in (contents, self._encode_architecture()))
        difference = find_architecture_difference(saved, actual) if saved and actual else None
        if difference or (saved and not actual and "fingerprint" not in record):
            raise ValueError(
                f"{self.path} was written for another architecture: {difference or 'model'} differs. {_MISMATCH_HINT}"
            )
        try:
            self._fingerprint.check_records(record)
        except RunMismatch as mismatch:
            raise ValueError(f"{self.path} is from a run {mismatch}. {_MISMATCH_HINT}") from None
        saved_checksums = record.get("constants", {})
        weights = contents.get_group("weights")
        for name, checksum in self._constant_checksums.items():
            if saved_checksums.get(name, checksum) != checksum != compute_checksum(weights[name]):
                raise ValueError(
                    f"{self.path} is from a run with other values in '{name}', which is not trained. To resume with "
                    "the saved values, call nnlib.load(path, into=model) first; to start a new run, name another file."
                )
        self._constant_checksums |= saved_checksums

    def _assign_state(self, contents: file_format.Contents) -> EpochProgress | None:
        run = self._run
        record = contents.records["training"]
        assign_variables(run.model.variables(), contents.get_group("weights"), self.path)
        assign_variables(_rekey_by_name(self._state), _rekey_by_name(contents.get_group("optimizer")), self.path)
        vars(run).update(record["run"])
        hyperparameters = record["dials"]
        names = hyperparameters.get("names", self._hyperparameter_names)
        saved_values = dict(
            zip(names, zip(hyperparameters["first"], hyperparameters["now"], strict=True), strict=False)
        )
        for name, variable, initial_value in zip(
            self._hyperparameter_names, self._hyperparameters, self._initial_hyperparameters, strict=True
        ):
            # A different initial value means that the user has overridden the hyperparameter for the resumed run.
            if name in saved_values and saved_values[name][0] == initial_value:
                variable.set_value(np.asarray(saved_values[name][1], variable.dtype))
        random.set_state(record["streams"])
        for variable, state in zip(self._generators, record["generators"], strict=False):
            variable.get_value(borrow=True).bit_generator.state = state
        for group, callback in self._name_callbacks().items():
            if state := contents.get_group(group):
                callback.set_state(state)
        progress = contents.get_group("position")
        return EpochProgress(progress["order"], EpochResults.from_state(progress)) if progress else None

    def _get_hyperparameter_values(self) -> list[Any]:
        return [variable.get_value().item() for variable in self._hyperparameters]

    def _encode_architecture(self) -> file_format.Contents:
        try:
            return encode_model(self._run.model)
        except UnsupportedAttributeError:  # resuming does not require the architecture
            return file_format.Contents({}, {})

    def _name_callbacks(self) -> dict[str, Callback]:
        """Name each callback by its class and occurrence, so that adding another class does not change the names."""
        class_names = [type(callback).__name__ for callback in self._callbacks]
        return {
            f"callback.{class_name}.{class_names[:index].count(class_name)}": self._callbacks[index]
            for index, class_name in enumerate(class_names)
        }
