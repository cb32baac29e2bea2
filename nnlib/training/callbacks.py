"""The state of a training run, and the callbacks that receive the state from `fit`."""

import csv
import io
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from nnlib._utils.files import PathLike, add_path_to_errors, write_atomically
from nnlib._utils.validation import check_int, check_non_negative, check_positive_fraction
from nnlib.layers import Layer
from nnlib.layers.base import is_builtin

type History = dict[str, list[float]]


@dataclass
class Run:
    """The state of training, which `fit` passes to callbacks.

    Parameters
    ----------
    model : Layer
        The model being trained.
    learning_rates : list of scalar tensors
        The optimizer's rate for each parameter group. A rate that was passed as a number supports `set_value`.
    leads : bool
        Whether this is the primary process, which writes the files in distributed training.
    epoch, step : int
        The numbers of completed epochs and steps.
    history : dict
        For the loss and each metric, its value in each epoch. Validation keys start with `val_`.
    stopped : bool
        Whether `stop` has been called.

    Examples
    --------
    >>> model, X, Y = nnlib.layers.Logistic(2, 2), [[1, 0], [0, 1]], [0, 1]
    >>> _ = nnlib.fit(model, X, Y, epochs=2, callbacks=[lambda run: print(run.epoch, run.step)])
    1 1
    2 2
    """

    model: Layer
    learning_rates: list[TensorVariable]
    leads: bool = True
    epoch: int = 0
    step: int = 0
    history: History = field(default_factory=dict)
    stopped: bool = False

    @property
    def learning_rate(self) -> TensorVariable | None:
        """The first of `learning_rates`, or None if the update rule exposes none."""
        return next(iter(self.learning_rates), None)

    def stop(self) -> None:
        """Stop training before the next step."""
        self.stopped = True


class Callback:
    """The base class of callbacks. A subclass overrides any of the event methods.

    `fit` also accepts a function of the `Run`, which is called like `on_epoch`.

    Attributes
    ----------
    every : int or None
        The number of steps between calls of `on_steps`, or None to disable `on_steps`.

    Examples
    --------
    >>> class StopAtStep3(Callback):
    ...     every = 3
    ...     def on_steps(self, run):
    ...         run.stop()
    >>> model, X, Y = nnlib.layers.Logistic(2, 2), [[1, 0], [0, 1]], [0, 1]
    >>> len(nnlib.fit(model, X, Y, epochs=10, callbacks=[StopAtStep3()])["loss"])
    3
    """

    every: int | None = None

    def on_start(self, run: Run) -> None:
        """Called before the first step, and before a checkpoint is restored.

        Parameters
        ----------
        run : Run
            The state of training.
        """

    def on_resume(self, run: Run) -> None:
        """Called after a checkpoint has been restored.

        Parameters
        ----------
        run : Run
            The state of training.
        """

    def on_steps(self, run: Run) -> None:
        """Called whenever `run.step` is a multiple of `every`.

        Parameters
        ----------
        run : Run
            The state of training.
        """

    def on_epoch(self, run: Run) -> None:
        """Called after each epoch and its validation.

        Parameters
        ----------
        run : Run
            The state of training.
        """

    def on_end(self, run: Run) -> None:
        """Called when training ends without an exception.

        Parameters
        ----------
        run : Run
            The state of training.
        """

    def get_state(self) -> Mapping[str, ArrayLike]:
        """Return the state to store in a checkpoint.

        Returns
        -------
        dict
            Numbers and arrays, by name.
        """
        return {}

    def set_state(self, state: dict[str, NDArray]) -> None:
        """Restore the state from a checkpoint.

        Parameters
        ----------
        state : dict
            The result of `get_state`, with each value as an array.
        """


class _FunctionCallback(Callback):
    def __init__(self, function: Callable[[Run], Any]) -> None:
        self._function = function

    def on_epoch(self, run: Run) -> None:
        self._function(run)


def runs_user_code(callback: Callback) -> bool:
    return isinstance(callback, _FunctionCallback) or not is_builtin(type(callback))


def to_callback(callback: Callback | Callable[[Run], Any]) -> Callback:
    if not isinstance(callback, Callback):
        if not callable(callback) or isinstance(callback, type):
            raise TypeError(f"A callback is a Callback object or a function of the run, but one is {callback!r}.")
        return _FunctionCallback(callback)
    if callback.every is not None:
        check_int("A callback's every", callback.every)
    return callback


class _MetricMonitor(Callback):
    def __init__(self, patience: int, monitor: str, maximize: bool | None, min_delta: float) -> None:
        self.patience = check_int("patience", patience)
        self.monitor = monitor
        self.min_delta = check_non_negative("min_delta", min_delta)
        if maximize is None and re.search(r"(^|_)(precision|recall|f1|roc_auc)$", monitor):
            maximize = True
        if maximize is None and not any(word in monitor for word in ("accuracy", "loss", "perplexity")):
            raise ValueError(f"Pass maximize=True if a higher '{monitor}' is better, or else maximize=False.")
        self._sign = -1 if maximize or (maximize is None and "accuracy" in monitor) else 1

    def on_start(self, run: Run) -> None:
        if self.monitor not in run.history:
            hint = " Give fit validation data." if self.monitor.removeprefix("val_") in run.history else ""
            class_name = type(self).__name__
            raise ValueError(f"{class_name} monitors '{self.monitor}', but the history has {list(run.history)}.{hint}")
        self.best = self._sign * math.inf
        self.best_epoch = 0

    def _update_best(self, run: Run) -> bool:
        value = run.history[self.monitor][-1]
        if is_better := self._sign * value < self._sign * self.best - self.min_delta:
            self.best = value
            self.best_epoch = run.epoch
        return is_better

    def get_state(self) -> Mapping[str, ArrayLike]:
        return {"best": self.best, "best_epoch": self.best_epoch}

    def set_state(self, state: dict[str, NDArray]) -> None:
        self.best = float(state["best"])
        self.best_epoch = int(state["best_epoch"])


class EarlyStopping(_MetricMonitor):
    """Stop training when a metric stops improving, and restore the weights of the best epoch.

    Parameters
    ----------
    patience : int
        The number of consecutive epochs without improvement after which training stops.
    monitor : str
        The key of a metric in the history.
    maximize : bool, optional
        Whether higher values are better. By default True if `monitor` contains "accuracy" or ends in "precision",
        "recall", "f1" or "roc_auc", and False if it contains "loss" or "perplexity".
    min_delta : float
        The change that an improvement must exceed.

    Attributes
    ----------
    best : float
        The best value so far.
    best_epoch : int
        The epoch of `best`, counted from 1.

    Examples
    --------
    >>> model, X, Y = nnlib.layers.Logistic(2, 2), [[1, 0], [0, 1]], [0, 1]
    >>> history = nnlib.fit(model, X, Y, epochs=10, callbacks=[EarlyStopping(2, "loss", min_delta=1)])
    >>> len(history["loss"])
    3
    """

    def __init__(
        self, patience: int = 3, monitor: str = "val_loss", *, maximize: bool | None = None, min_delta: float = 0.0
    ) -> None:
        super().__init__(patience, monitor, maximize, min_delta)

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._weights: dict[str, NDArray] = {}

    def on_epoch(self, run: Run) -> None:
        if self._update_best(run):
            self._weights = {name: variable.get_value() for name, variable in run.model.variables().items()}
        self.on_resume(run)

    def on_resume(self, run: Run) -> None:
        if run.epoch - self.best_epoch >= self.patience:
            run.stop()

    def on_end(self, run: Run) -> None:
        variables = run.model.variables()
        for name, value in self._weights.items():
            variables[name].set_value(value)

    def get_state(self) -> Mapping[str, ArrayLike]:
        return {**super().get_state(), **{f"/{name}": value for name, value in self._weights.items()}}

    def set_state(self, state: dict[str, NDArray]) -> None:
        super().set_state(state)
        self._weights = {name[1:]: value for name, value in state.items() if name.startswith("/")}


class ReduceOnPlateau(_MetricMonitor):
    """Reduce every learning rate when a metric stops improving.

    Parameters
    ----------
    patience : int
        The number of consecutive epochs without improvement between reductions.
    monitor : str
        The key of a metric in the history.
    factor : float in (0, 1]
        The factor of each reduction.
    min_rate : float
        The lower bound of the reductions.
    maximize : bool, optional
        Whether higher values are better. By default True if `monitor` contains "accuracy" or ends in "precision",
        "recall", "f1" or "roc_auc", and False if it contains "loss" or "perplexity".
    min_delta : float
        The change that an improvement must exceed.

    Examples
    --------
    >>> model, X, Y = nnlib.layers.Logistic(2, 2), [[1, 0], [0, 1]], [0, 1]
    >>> def print_rate(run):
    ...     print(run.learning_rate.get_value())
    >>> _ = nnlib.fit(model, X, Y, epochs=2, callbacks=[ReduceOnPlateau(1, "loss", 0.5, min_delta=1), print_rate])
    0.001
    0.0005
    """

    def __init__(
        self,
        patience: int = 2,
        monitor: str = "val_loss",
        factor: float = 0.1,
        min_rate: float = 0.0,
        *,
        maximize: bool | None = None,
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(patience, monitor, maximize, min_delta)
        self.factor = check_positive_fraction("factor", factor)
        self.min_rate = check_non_negative("min_rate", min_rate)

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        if not run.learning_rates or not all(isinstance(rate, SharedVariable) for rate in run.learning_rates):
            raise ValueError(
                "ReduceOnPlateau needs learning rates that are numbers or shared variables, not schedules."
            )

    def on_epoch(self, run: Run) -> None:
        if not self._update_best(run) and (run.epoch - self.best_epoch) % self.patience == 0:
            for rate in dict.fromkeys(run.learning_rates):
                value = float(rate.get_value())
                rate.set_value(np.asarray(max(value * self.factor, min(value, self.min_rate)), rate.dtype))


def _escape_formula(name: str) -> str:
    """Escape `name`, to prevent its evaluation as a spreadsheet formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


class CSVLogger(Callback):
    """Write the history to a CSV file, with a row for each epoch, including epochs restored from a checkpoint.

    Parameters
    ----------
    path : path
        The file, which is replaced after each epoch.

    Examples
    --------
    >>> model, X, Y = nnlib.layers.Logistic(2, 2), [[1, 0], [0, 1]], [0, 1]
    >>> _ = nnlib.fit(model, X, Y, callbacks=[CSVLogger("history.csv")])
    >>> Path("history.csv").read_text().splitlines()[0]
    'epoch,loss,accuracy'
    """

    def __init__(self, path: PathLike) -> None:
        self.path = path

    def on_epoch(self, run: Run) -> None:
        if run.leads:
            buffer = io.StringIO()
            rows = zip_longest(range(1, run.epoch + 1), *run.history.values())
            csv.writer(buffer).writerows([["epoch", *map(_escape_formula, map(str, run.history))], *rows])
            write_atomically(self.path, [buffer.getvalue().encode()])


class TensorBoard(Callback):
    """Log each metric of the history for TensorBoard, with the epoch as its step. Requires tensorboardX.

    Parameters
    ----------
    folder : path
        The directory to pass to `tensorboard --logdir`.

    Examples
    --------
    >>> model, X, Y = nnlib.layers.Logistic(2, 2), [[1, 0], [0, 1]], [0, 1]
    >>> _ = nnlib.fit(model, X, Y, callbacks=[TensorBoard("logs")])
    >>> len(list(Path("logs").iterdir()))
    1
    """

    def __init__(self, folder: PathLike) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            raise ImportError(
                "TensorBoard logs need tensorboardX. Install it, or nnlib's 'tensorboard' extra."
            ) from None
        self.folder = Path(folder).expanduser()
        self._create_writer = SummaryWriter
        self._writer: Any = None

    def on_epoch(self, run: Run) -> None:
        if not run.leads:
            return
        with add_path_to_errors(self.folder):
            # `purge_step` hides the later epochs of an interrupted run.
            self._writer = self._writer or self._create_writer(str(self.folder), purge_step=run.epoch)
            for name, values in run.history.items():
                self._writer.add_scalar(name, values[-1], run.epoch)
            self._writer.flush()

    def on_end(self, run: Run) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
