"""`fit` and its loop: epochs of compiled steps, interrupted for callbacks and checkpoints."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from pytensor.tensor import TensorVariable
from tqdm import tqdm

from nnlib._utils.files import PathLike
from nnlib._utils.nest import flatten_with_keys
from nnlib._utils.progress import apply_progress_argument, create_progress_bar
from nnlib._utils.signals import preserve_interrupts
from nnlib._utils.validation import check_int
from nnlib.columns import ColumnSelector, get_fitted_columns, set_fitted_columns
from nnlib.layers import Layer
from nnlib.layers.registration import check_outputs_registered
from nnlib.optimizers import adam, clip_by_global_norm
from nnlib.optimizers.updates import Rate
from nnlib.training.callbacks import Callback, History, Run, runs_user_code, to_callback
from nnlib.training.checkpoints import Checkpoint, EpochProgress, read_checkpoint
from nnlib.training.class_weights import ClassWeight
from nnlib.training.data import split_validation, to_batches
from nnlib.training.fingerprint import Fingerprint
from nnlib.training.learning_rate import bind_learning_rate, describe_learning_rate
from nnlib.training.objective import Objective
from nnlib.training.output_metrics import Metrics
from nnlib.training.results import EpochResults
from nnlib.training.steps import EpochRunner, TrainStep, compile_objective


@dataclass
class Trainer:
    """The training loop."""

    run: Run
    train_step: TrainStep
    validation: EpochRunner | None
    shuffle: bool
    callbacks: Sequence[Callback]
    checkpoint: Checkpoint | None

    def run_epochs(self, epochs: int, max_steps: float, show_progress: bool | None) -> None:
        run = self.run
        train_step = self.train_step
        data = train_step.data
        self._dispatch_event("on_start")
        progress = self.checkpoint.restore_state() if self.checkpoint else None
        if run.step:
            self._dispatch_event("on_resume")
        train_step.function.steps = run.step
        if epochs > 1 and not any(map(runs_user_code, self.callbacks)):  # user code may modify the data in place
            for runner in filter(None, [train_step, self.validation]):
                runner.cache_on_device()
        while run.epoch < epochs and run.step < max_steps and not run.stopped:
            if progress is None:
                order = train_step.function.placement.broadcast_from_primary(data.get_row_order(self.shuffle))
                progress = EpochProgress(order, EpochResults(len(train_step.objective.results)))
                train_step.reset_state()
            description = f"epoch {run.epoch + 1}/{epochs}"
            is_enabled = show_progress if run.leads else False
            with create_progress_bar(description, len(data), progress.step_count, "step", is_enabled) as bar:
                self._run_steps(progress, max_steps, bar)
                is_complete = data.is_exhausted(progress.step_count)
                if self.checkpoint and not is_complete:  # a resumed run completes the partial epoch
                    self.checkpoint.write_state(progress)
                train_step.apply_remaining_gradients(progress.step_count)
                with train_step.use_averaged_weights():
                    bar.set_postfix(self._record_epoch(progress, is_complete))
                    bar.close()
                    self._dispatch_event("on_epoch")
            progress = None
            if self.checkpoint and is_complete:
                self.checkpoint.write_state(None)
        train_step.swap_with_averages()
        self._dispatch_event("on_end")

    def _dispatch_event(self, event: str) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self.run)

    def _run_steps(self, progress: EpochProgress, max_steps: float, bar: tqdm) -> None:
        """Run steps until the epoch ends or training stops."""
        run = self.run
        train_step = self.train_step
        periods = [each.every for each in (*self.callbacks, self.checkpoint) if each and each.every]
        while run.step < max_steps and not run.stopped and not train_step.data.is_exhausted(progress.step_count):
            steps_until_event = min(
                max_steps - run.step,
                train_step.count_steps_until_update(progress.step_count),
                *(period - run.step % period for period in periods),
            )
            step_limit = None if steps_until_event == math.inf else int(steps_until_event)
            with closing(train_step.run_steps(progress.order, progress.step_count, step_limit)) as chunks:
                for outputs in chunks:
                    batch_results = progress.results.add_chunk(outputs)
                    run.step += len(batch_results)
                    bar.set_postfix(loss=train_step.objective.reduce_loss(batch_results), refresh=False)
                    bar.update(len(batch_results))
                    if self.checkpoint and self.checkpoint.is_due():
                        break
            train_step.apply_due_gradients(progress.step_count)
            for callback in self.callbacks:
                if callback.every and run.step % callback.every == 0:
                    callback.on_steps(run)
            if self.checkpoint and self.checkpoint.is_due():
                self.checkpoint.write_state(progress)

    def _record_epoch(self, progress: EpochProgress, is_complete: bool) -> dict[str, float]:
        """Validate the model, append the epoch's metrics to `run.history`, and return the metrics."""
        means = self.train_step.objective.reduce_metrics(progress.results, is_complete)
        if self.validation:
            means |= {f"val_{name}": value for name, value in self.validation.compute_metrics().items()}
            if math.isnan(means["val_loss"]):
                raise FloatingPointError("The validation loss is NaN. Look for NaN or infinity in the validation data.")
        for name, value in means.items():
            self.run.history.setdefault(name, []).append(value)
        self.run.epoch += 1
        return means


@preserve_interrupts()
@apply_progress_argument
def fit(
    model: Layer,
    X: Any,
    Y: Any = None,
    *,
    optimizer: Callable = adam,
    learning_rate: Rate | None = None,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = True,
    mask: Any = None,
    sample_weight: Any = None,
    class_weight: ClassWeight | Mapping[Any, ClassWeight] | None = None,
    loss: Any = None,
    penalty: Callable[[TensorVariable], TensorVariable] | None = None,
    metrics: Metrics = (),
    clip_norm: float | None = None,
    accumulate: int = 1,
    average: float | None = None,
    validation: Any = None,
    callbacks: Iterable[Callback | Callable[[Run], Any]] = (),
    max_steps: int | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: int | None = None,
    progress: bool | None = None,
    device: str | None = None,
    devices: Any = None,
    precision: str | None = None,
) -> History:
    """Train a model.

    Parameters
    ----------
    model : Layer
        The model, whose parameters are updated in place.
    X : array of shape (rows, ...), or a tuple or dict of them, or batches
        The inputs. Batches include their targets: `nnlib.text.Lanes` or `Buckets`, any iterable of `(X, Y)` or
        `(X, Y, mask)`, or a function that returns such an iterable. The column names of data frames are recorded in
        `model.fitted_columns`, and later frames are read by name.
    Y : array of shape (rows, ...), or a tuple or dict of them
        The targets. Omit `Y` if `X` consists of batches, or if the cost takes no targets.
    optimizer : callable
        An update rule, configured with `functools.partial`. Each call of `fit` starts with new optimizer state.
    learning_rate : float, shared variable or schedule, optional
        The learning rate of `optimizer`, which must not already set a rate. Defaults to the rule's default rate.
    epochs : int
        The total number of epochs, including those restored from `checkpoint`.
    batch_size : int, optional
        The number of rows in a minibatch; 32 by default.
    shuffle : bool
        Whether each epoch visits the rows in a new random order.
    mask : array of shape (rows, time) or (rows,), optional
        1 at the positions of `X` that contain data, and 0 at padding.
    sample_weight : array of shape (rows,) or (rows, time), or a tuple or dict of them, optional
        The weight of each row or position. The loss and the metrics become weighted means, `Σ w · value / Σ w`.
        For several outputs, pass one shared array or one array per output.
    class_weight : dict, array of shape (classes,) or "balanced", optional
        A factor on the weight of each position in the training and validation loss, chosen by its label. Classes that
        a dict omits have the factor 1, and "balanced" equalizes the total weights of the classes. For several outputs,
        pass a dict from output keys to class weights.
    loss : callable, or a tuple or dict of them, optional
        `loss(output, y)`, also passed `mask=` if there is a mask. A final `Logistic` or `CRF` has a default.
        For several outputs, pass one shared function or one function per output.
    penalty : callable, optional
        `penalty(output)`, a scalar that is added to the loss for optimization but not in the history. `mask=` is
        passed if `penalty` has that parameter.
    metrics : list or dict of callables
        Functions with the signature of `loss`. A classifier's accuracy is always reported.
    clip_norm : float, optional
        The maximum global L2 norm of the gradients.
    accumulate : int
        The number of minibatches whose gradients are averaged for each update.
    average : float in (0, 1], optional
        The decay of a moving average of the weights, such as 0.999; 1 selects the arithmetic mean. Validation and
        end-of-epoch callbacks use the average, which replaces the weights after training.
    validation : tuple, batches or float, optional
        `(X, Y)`, `(X, Y, mask)`, `(X, Y, mask, sample_weight)` or batches, evaluated after each epoch. A number in
        (0, 1) holds out that fraction of the rows, from the end of the training arrays.
    callbacks : list
        `Callback` objects, or functions that receive the `Run` after each epoch.
    max_steps : int, optional
        The total number of steps after which training stops, even within an epoch.
    checkpoint : path, optional
        A file from which training resumes if it exists. It is written after each epoch, and within epochs.
    checkpoint_every : int, optional
        The number of steps between writes of `checkpoint`. By default, the file is written once a minute.
    progress : bool, optional
        Whether to show a progress bar; by default, only on a terminal or in a notebook. False also suppresses the
        notice of a slow compilation.
    device, devices, precision : optional
        As for `nnlib.function`. Validation always uses full precision.

    Returns
    -------
    dict
        The history: for the loss and each metric, its value over each epoch. Validation keys start with `val_`.

    Examples
    --------
    >>> model = nnlib.layers.Logistic(2, 2)
    >>> history = fit(model, [[1, 0], [0, 1]], [0, 1], epochs=50)
    >>> history["accuracy"][-1]
    1.0
    """
    epochs = check_int("epochs", epochs)
    step_limit = math.inf if max_steps is None else check_int("max_steps", max_steps)
    if checkpoint_every is not None and checkpoint is None:
        raise ValueError("checkpoint_every needs checkpoint, the file to write.")
    every = None if checkpoint_every is None else check_int("checkpoint_every", checkpoint_every)
    if not callable(optimizer):
        raise TypeError(f"optimizer must be a rule, such as partial(adam, learning_rate=0.01), but is {optimizer!r}.")
    rule = bind_learning_rate(optimizer, learning_rate)
    callback_list = [to_callback(callback) for callback in callbacks]

    def build_updates(grads: list[TensorVariable]) -> Any:
        return rule(model.params, grads if clip_norm is None else clip_by_global_norm(grads, clip_norm)[0])

    contents = read_checkpoint(checkpoint)
    selector = ColumnSelector(get_fitted_columns(model) | (contents.records.get("columns", {}) if contents else {}))
    data = to_batches((X, Y, mask, sample_weight), batch_size, 32, selector)
    placement = {"device": device, "devices": devices}
    columns = dict(selector.columns)  # a copy, since validation data does not define the model's columns
    data, validation_data = split_validation(validation, data, selector)
    if epochs > 1 and any(getattr(part, "is_one_shot", False) for part in (data, validation_data)):
        raise TypeError(
            "An iterator yields its batches only once. For several epochs, pass the function that creates it."
        )
    metrics = metrics if isinstance(metrics, Mapping) else list(metrics)
    objective = Objective(model, data, loss, metrics, precision, class_weight)
    check_outputs_registered(model, flatten_with_keys(objective.output).values())
    (first, weight), *others = objective.build_terms(data)
    penalty_term = None if penalty is None else objective.build_penalty(penalty, data)
    terms = [(first if penalty_term is None else first + penalty_term, weight), *others]
    train_step = TrainStep(
        objective, data, model.params, terms, build_updates, accumulate, average, precision=precision, **placement
    )

    history: History = {name: [] for name in objective.names}
    run = Run(
        model,
        getattr(train_step.updates, "learning_rates", []),
        train_step.function.placement.is_primary_process,
        history=history,
    )
    validation_runner = None
    if validation_data is not None:
        full_precision = precision if precision == "float64" else None
        validation_objective = Objective(
            model, validation_data, loss, metrics, full_precision, objective.get_class_weight()
        )
        validation_runner = EpochRunner(
            validation_objective,
            validation_data,
            compile_objective(validation_objective, precision=full_precision, **placement),
        )
        validation_objective.check_weights(validation_data)
        validation_runner.check_first_batch()
        run.history |= {f"val_{name}": [] for name in validation_objective.names}
    checkpointer = None
    if checkpoint is not None:
        settings = {
            "accumulate": accumulate if accumulate > 1 else None,
            "shuffle": bool(shuffle),
            "average": average,
            "learning_rate": describe_learning_rate(learning_rate),
            "class_weight": objective.describe_class_weight(),
            "history": list(run.history),
        }
        functions = {"optimizer": optimizer, "loss": loss}
        fingerprint = Fingerprint(model, train_step, penalty_term, validation_data, settings, functions)
        generators = [x for each in (train_step, validation_runner) if each for x in each.function.spec.generators]
        checkpointer = Checkpoint(
            checkpoint, every, run, train_step.functions, generators, callback_list, fingerprint, contents
        )
        del contents  # `checkpointer` frees the arrays of `contents` after restoring the state
    previous_columns = get_fitted_columns(model)
    set_fitted_columns(model, columns)
    try:
        Trainer(run, train_step, validation_runner, shuffle, callback_list, checkpointer).run_epochs(
            epochs, step_limit, progress
        )
    finally:
        if not train_step.function.steps:  # no step ran, so the weights are unchanged
            set_fitted_columns(model, previous_columns)
    return run.history
