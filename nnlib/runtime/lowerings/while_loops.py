"""Lowering of `scan` with `until`. The step count is data-dependent, so results are buffers with a traced length."""

from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnlib.runtime.tracing import History, Value


class PaddedHistory(History):
    """The first `length` rows of `buffer`. It supports indexing, sums and shape queries, but not `to_array`."""

    def __init__(self, buffer: Array, length: Array) -> None:
        self.buffer = buffer
        self.length = length

    @property
    def shape(self) -> NoReturn:
        self.to_array()

    def to_array(self) -> NoReturn:
        raise NotImplementedError(
            "The length of the result of a scan with until() depends on the data, which XLA cannot compile. Take one "
            "step of it, as in result[-1]. For all steps or for a gradient, use a fixed n_steps and a mask."
        )

    def fill_padding(self, value: float) -> Array:
        """Return `buffer` with the rows at indices >= `length` set to `value`."""
        is_valid = lax.broadcasted_iota("int64", self.buffer.shape, 0) < self.length
        return jnp.where(is_valid, self.buffer, value)

    def slice_rows(self, rows: slice) -> "PaddedHistory":
        """Return `self[rows]`, for bounds that may be traced."""
        if rows.step not in (None, 1):
            self.to_array()

        def clip_bound(bound: Value) -> Array:
            return jnp.clip(jnp.where(bound < 0, bound + self.length, bound), 0, self.length)

        start = 0 if rows.start is None else clip_bound(rows.start)
        stop = self.length if rows.stop is None else clip_bound(rows.stop)
        return PaddedHistory(jnp.roll(self.buffer, -start, axis=0), jnp.maximum(stop - start, 0))


def run_until(
    run_iteration: Callable[[tuple, list[Array]], tuple],
    carry: tuple,
    sequences: list[Array],
    max_steps: int,
    prefixes: list[Array | None],
    capacities: list[int],
) -> tuple:
    """Call `run_iteration` until `should_stop` is true, a check fails, or the step count reaches `max_steps`.

    `run_iteration(carry, rows)` returns the next carry and `(results, should_stop, check_outcomes)`. `results[i]` is
    appended to `prefixes[i]`, which may be None, and the last `capacities[i]` rows are stored as a history. Return the
    final carry, the histories, and the check outcomes of the last step.
    """

    def run_step(step: Array, carry: tuple) -> tuple:
        return run_iteration(
            carry, [lax.dynamic_index_in_dim(sequence, step, keepdims=False) for sequence in sequences]
        )

    # `jax.jit` caches the trace, so `jax.eval_shape` and `lax.while_loop` trace `run_step` only once in total.
    run_step = jax.jit(run_step, inline=True)
    result_types, _, outcome_types = jax.eval_shape(run_step, np.int64(0), carry)[1]
    offsets = [0 if prefix is None else len(prefix) for prefix in prefixes]
    buffers = []
    for prefix, capacity, result_type in zip(prefixes, capacities, result_types, strict=True):
        buffer = jnp.zeros((capacity, *result_type.shape), result_type.dtype)
        buffers.append(buffer if prefix is None else buffer.at[: len(prefix)].set(prefix))

    def should_continue(state: tuple) -> Array:
        step, should_stop, *_ = state
        return (step < max_steps) & ~should_stop

    def advance_state(state: tuple) -> tuple:
        step, _, carry, buffers, _ = state
        carry, (results, should_stop, outcomes) = run_step(step, carry)
        buffers = [
            lax.dynamic_update_index_in_dim(buffer, result, (step + offset) % len(buffer), 0)
            for buffer, result, offset in zip(buffers, results, offsets, strict=True)
        ]
        for passed, _ in outcomes:
            should_stop |= ~passed
        return step + 1, should_stop, carry, buffers, outcomes

    outcomes = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), outcome_types)
    initial_state = (np.int64(0), np.False_, carry, buffers, outcomes)
    step_count, _, carry, buffers, outcomes = lax.while_loop(should_continue, advance_state, initial_state)

    histories = []
    for buffer, offset in zip(buffers, offsets, strict=True):
        length = jnp.minimum(step_count + offset, len(buffer))
        chronological = jnp.roll(buffer, length - step_count - offset, axis=0)
        histories.append(chronological if len(buffer) <= offset + 1 else PaddedHistory(chronological, length))
    return carry, histories, outcomes
