"""The compiled evaluation and training steps, and their execution over batches."""

import math
from collections import ChainMap
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor.tensor as T
from numpy.typing import NDArray
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.validation import check_int
from nnlib.ops.state_updates import collect_state_updates
from nnlib.optimizers import accumulated, averaged
from nnlib.runtime import function
from nnlib.training.data import Batches
from nnlib.training.objective import Objective
from nnlib.training.results import EpochResults

if TYPE_CHECKING:
    from nnlib.runtime.compiled_function import Function


@contextmanager
def preserve_generators(compiled: "Function") -> Iterator[None]:
    """Restore the state of the generators of `compiled` when the context exits."""
    generators = [variable.get_value(borrow=True).bit_generator for variable in compiled.spec.generators]
    states = [generator.state for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.state = state


def compile_objective(objective: Objective, updates: Any = None, **options: Any) -> "Function":
    all_updates = dict(updates or {}) | objective.state_updates
    outputs = [*objective.results, *objective.records]
    return function(objective.inputs, outputs, all_updates, training=bool(updates), **options)


class EpochRunner:
    """Runs `compiled`, the result of `compile_objective(objective)`, on the batches of `data`."""

    def __init__(self, objective: Objective, data: Batches, compiled: "Function") -> None:
        self.objective = objective
        self.data = data
        self.function = compiled
        self._values = {id(group): compiled.validate_inputs(*group.values()) for group in data.groups}

    def cache_on_device(self) -> None:
        """Allow the data to be cached in GPU memory. The arrays must not change afterwards."""
        for values in self._values.values():
            self.function.cache_on_device(values)

    def reset_state(self) -> None:
        """Set the recurrent state that is carried between batches to zero."""
        for variable in self.objective.state_updates:
            variable.set_value(np.zeros(variable.type.shape, variable.dtype))

    def run_steps(
        self, order: NDArray, first_step: int, step_count: int | None
    ) -> Generator[list[NDArray], None, None]:
        """Run the steps of `Batches.iter_blocks`, and yield the outputs of each chunk, whose first axis is the step."""
        for arrays, rows, batch_size in self.data.iter_blocks(order, first_step, step_count):
            values = self._values.get(id(arrays)) or self.function.validate_inputs(*arrays.values())
            with closing(self.function.run_chunks(values, rows, batch_size, self.data.prefetch_block)) as chunks:
                yield from chunks

    def compute_metrics(self) -> dict[str, float]:
        """Return the loss and metrics over all of the data."""
        return self.objective.reduce_metrics(self._run_without_side_effects(None))

    def check_first_batch(self) -> None:
        """Run one step, so that invalid shapes raise before training."""
        self._run_without_side_effects(1)

    def _run_without_side_effects(self, step_count: int | None) -> EpochResults:
        results = EpochResults(len(self.objective.results))
        self.reset_state()
        with preserve_generators(self.function):
            for outputs in self.run_steps(self.data.get_row_order(shuffle=False), 0, step_count):
                results.add_chunk(outputs)
        return results


def _check_params_used(cost: Tensor, params: list[Tensor]) -> None:
    if not params:
        raise ValueError("There are no params to update: the model has none, or all are frozen.")
    used = set(ancestors([cost]))
    if unused := [param for param in params if param not in used]:
        raise ValueError(f"The loss does not depend on {unused}. Remove them from the model, or freeze them.")


class TrainStep(EpochRunner):
    """Minimizes the sum of `terms`, from `Objective.build_terms`. `rule(grads)` returns the `updates`.

    With `accumulate > 1`, a step only accumulates gradients, and `_apply_gradients` applies the update. The argument
    `step_count` of the methods counts from the start of the epoch.
    """

    def __init__(
        self,
        objective: Objective,
        data: Batches,
        params: list[Tensor],
        terms: list[tuple[Tensor, Tensor]],
        rule: Callable[[list[Tensor]], Any],
        accumulate: int,
        average: float | None,
        **options: Any,
    ) -> None:
        self._accumulate = check_int("accumulate", accumulate)
        cost = T.add(*(term for term, _ in terms))
        _check_params_used(cost, params)
        accumulators = [
            accumulated(params, T.grad(term, params, disconnected_inputs="ignore"), weight)
            for term, weight in (terms if accumulate > 1 else ())
        ]
        mean_grads = [T.add(*parts) for parts in zip(*(each.grads for each in accumulators), strict=True)]
        grads = mean_grads or T.grad(cost, params)
        self.grads = dict(zip(params, grads, strict=True))
        self.updates = rule(grads)
        updates = dict(self.updates)
        self._averages: dict[Tensor, Tensor] = {}
        if average is not None:  # running statistics are averaged too, for consistency with the weights
            statistics = {statistic: statistic for statistic in collect_state_updates([cost])}
            self._averages, average_updates = averaged([*params, *statistics], statistics | updates, average)
            updates |= average_updates
        self._apply_gradients = None
        if accumulators:
            resets = (each.reset for each in accumulators)
            self._apply_gradients = function([], updates=ChainMap(updates, *resets), training=True, **options)
        step_updates = ChainMap(*(each.add for each in accumulators)) or updates
        super().__init__(objective, data, compile_objective(objective, step_updates, **options))
        self.functions = [self.function, *([self._apply_gradients] if self._apply_gradients else [])]

    def count_steps_until_update(self, step_count: int) -> float:
        """Return the number of steps until the next required call of `apply_due_gradients`."""
        return self._accumulate - step_count % self._accumulate if self._apply_gradients else math.inf

    def apply_due_gradients(self, step_count: int) -> None:
        if self._apply_gradients and step_count % self._accumulate == 0:
            self._apply_gradients()

    def apply_remaining_gradients(self, step_count: int) -> None:
        """Apply a partial accumulation at the end of an epoch or of training."""
        if self._apply_gradients and step_count % self._accumulate:
            self._apply_gradients()

    def swap_with_averages(self) -> None:
        for param, average in self._averages.items():
            value = param.get_value()
            param.set_value(average.get_value(), borrow=True)
            average.set_value(value, borrow=True)

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        """Replace the model's weights by their moving averages, if there are any, inside the context."""
        self.swap_with_averages()
        try:
            yield
        finally:
            self.swap_with_averages()
