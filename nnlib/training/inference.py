"""Evaluation and prediction, which modify no shared variable or random stream."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nnlib._utils.buffers import join_chunks
from nnlib._utils.nest import flatten_with_keys, map_with_keys
from nnlib._utils.types import Shape
from nnlib.columns import ColumnSelector, get_fitted_columns
from nnlib.layers.base import Layer
from nnlib.runtime import function
from nnlib.training.data import Batches, make_array_batches, to_batches
from nnlib.training.function_cache import get_cached_function
from nnlib.training.objective import Objective, build_forward_graph
from nnlib.training.output_metrics import Metrics
from nnlib.training.results import EpochResults
from nnlib.training.steps import EpochRunner, compile_objective, preserve_generators

if TYPE_CHECKING:
    from nnlib.runtime.compiled_function import Function

_BATCH_SIZE = 256


def evaluate(
    model: Layer,
    X: Any,
    Y: Any = None,
    *,
    mask: Any = None,
    sample_weight: Any = None,
    loss: Any = None,
    metrics: Metrics = (),
    batch_size: int | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> dict[str, float]:
    """Compute the mean loss and metrics of a model, in inference mode.

    Parameters
    ----------
    model : Layer
        The model, which is not changed.
    X : array of shape (rows, ...), or a tuple or dict of them, or batches
        The inputs. Batches include their targets: `nnlib.text.Lanes` or `Buckets`, any iterable of `(X, Y)` or
        `(X, Y, mask)`, or a function that returns such an iterable.
    Y : array of shape (rows, ...), or a tuple or dict of them
        The targets. Omit `Y` if `X` consists of batches, or if the cost takes no targets.
    mask : array of shape (rows, time) or (rows,), optional
        1 at the positions of `X` that contain data, and 0 at padding.
    sample_weight : array of shape (rows,) or (rows, time), or a tuple or dict of them, optional
        The weight of each row or position in the loss and the metrics, as for `fit`.
    loss : callable, or a tuple or dict of them, optional
        `loss(output, y)`, also passed `mask=` if there is a mask. A final `Logistic` or `CRF` has a default.
        For several outputs, pass one shared function or one function per output.
    metrics : list or dict of callables
        Functions with the signature of `loss`. A classifier's accuracy is always reported.
    batch_size : int, optional
        The number of rows in a minibatch; 256 by default.
    device, precision : optional
        As for `nnlib.function`.

    Returns
    -------
    dict
        The loss and each metric over all of the data, by name.

    Examples
    --------
    >>> model = nnlib.layers.Logistic(2, 2, W=[[9, 0], [0, 9]])
    >>> evaluate(model, [[1, 0], [0, 1]], [0, 0])["accuracy"]
    0.5
    """
    data = to_batches((X, Y, mask, sample_weight), batch_size, _BATCH_SIZE, ColumnSelector(get_fitted_columns(model)))

    def compile_evaluation() -> tuple[Objective, "Function"]:
        objective = Objective(model, data, loss, metrics, precision)
        return objective, compile_objective(objective, device=device, precision=precision)

    # `key` includes `sizes`, which determine the target mask. Functions with recurrent state are not cached.
    sizes = tuple(array.shape[1:] for array in data.groups[0].values()) if "mask" in data.layout else None
    key = "evaluate", data.make_cache_key(), sizes, device, precision
    objective, compiled = (
        compile_evaluation()
        if data.carries_state
        else get_cached_function(model, key, compile_evaluation, (loss, metrics))
    )
    if type(data) is not Batches or data.row_count > data.batch_size:
        return EpochRunner(objective, data, compiled).compute_metrics()
    results = EpochResults(len(objective.results))
    with preserve_generators(compiled):
        results.add_chunk([output[None] for output in compiled(*data.groups[0].values())])
    return objective.reduce_metrics(results)


def predict(
    model: Layer,
    X: Any,
    *,
    mask: Any = None,
    batch_size: int = _BATCH_SIZE,
    device: str | None = None,
    precision: str | None = None,
) -> Any:
    """Compute a model's output for every row of `X`, in inference mode.

    Parameters
    ----------
    model : Layer
        The model, which is not changed.
    X : array of shape (rows, ...), or a tuple or dict of them
        The inputs.
    mask : array of shape (rows, time) or (rows,), optional
        1 at the positions of `X` that contain data, and 0 at padding.
    batch_size : int
        The number of rows in a minibatch.
    device, precision : optional
        As for `nnlib.function`.

    Returns
    -------
    array of shape (rows, ...), or a tuple or dict of them
        The outputs, in the model's structure. The values are probabilities if the model ends in `Logistic`.

    Examples
    --------
    >>> predict(nnlib.layers.Logistic(2, 2, W=np.zeros((2, 2))), [[1, 0]])
    array([[0.5, 0.5]], dtype=float32)
    """
    if isinstance(X, Batches):
        raise TypeError(f"predict takes arrays, not {type(X).__name__}. nnlib.text.pad makes them from sequences.")
    data = make_array_batches((X, None, mask), batch_size, ColumnSelector(get_fitted_columns(model)))

    def compile_forward() -> tuple["Function", Any]:
        variables, output, _ = build_forward_graph(model, data, precision)
        outputs = list(flatten_with_keys(output).values())
        return function(list(variables.values()), outputs, training=False, device=device, precision=precision), output

    key = "predict", data.make_cache_key(), device, precision
    compiled, output_structure = get_cached_function(model, key, compile_forward)
    with preserve_generators(compiled):
        if data.row_count > data.batch_size:
            has_row_axis = [True] * compiled.spec.output_count
            results = join_chunks(_iter_output_chunks(compiled, data), has_row_axis, data.row_count, len(data))
        else:
            results = compiled(*data.groups[0].values())
            check_row_count(data.row_count, [np.shape(result) for result in results])
    parts = iter(results)
    return map_with_keys(output_structure, lambda *_: next(parts))


def _iter_output_chunks(compiled: "Function", data: Batches) -> Iterator[list[NDArray]]:
    """Yield the outputs of each chunk, checked to have the shape (steps, batch, ...) with the same trailing axes."""
    values = compiled.validate_inputs(*data.groups[0].values())
    remaining_count = data.row_count
    row_shapes = None
    for chunk in compiled.run_chunks(values, np.arange(data.row_count), data.batch_size):
        batch_size = min(data.batch_size, remaining_count)
        check_row_count(batch_size, [outputs.shape[1:] for outputs in chunk])
        row_shapes = row_shapes or [outputs.shape[2:] for outputs in chunk]
        if row_shapes != [outputs.shape[2:] for outputs in chunk]:
            raise ValueError(f"The shape of a row of the model's output depends on batch_size={data.batch_size}.")
        remaining_count -= batch_size * len(chunk[0])
        yield chunk


def check_row_count(row_count: int, shapes: list[Shape]) -> None:
    """Raise unless the first axis of each output shape in `shapes` has size `row_count`."""
    for shape in shapes:
        if shape[:1] != (row_count,):
            raise ValueError(
                f"The model turned {row_count} rows into shape {shape}, not one for each. "
                "For a single row, pass X[None]."
            )
