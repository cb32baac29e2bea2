"""Lowering of `Scan`. The run-time checks of its inner graph are propagated to the enclosing trace."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.subtensor import Subtensor, indices_from_subtensor

from nnlib.runtime.lowerings.compiler_hints import materialize_array
from nnlib.runtime.lowerings.while_loops import run_until
from nnlib.runtime.tracing import History, Trace, Value, get_static_value, lower_node, pack_results

_MIN_ALIASED_BYTES = 2**22  # the minimum size of a sequence whose buffer is reused for a result


def _take_last_rows(history: Array, length: int) -> Array:
    """Return the last `length` rows of `history`, padded with trailing zeros if `len(history) < length`."""
    padding_length = max(0, length - len(history))
    return jnp.pad(history[max(0, len(history) - length) :], [(0, padding_length)] + [(0, 0)] * (history.ndim - 1))


def _is_reversed(sequence: Variable) -> bool:
    while sequence.owner and isinstance(sequence.owner.op, Subtensor):
        first_index = indices_from_subtensor(sequence.owner.inputs[1:], sequence.owner.op.idx_list)[0]
        if isinstance(first_index, slice) and first_index.step is not None:
            return bool(getattr(first_index.step, "data", 1) < 0)
        sequence = sequence.owner.inputs[0]
    return False


def _run_scan(
    trace: Trace,
    run_iteration: Callable[[tuple, list[Array]], tuple],
    carry: tuple,
    sequences: list[Array],
    step_count: int,
    is_reversed: bool,
    dependencies: list[set[int]],
) -> tuple:
    """Return `lax.scan(run_iteration, carry, sequences)`, computed with fewer copies.

    If `is_reversed`, the sequences and results are reversed and the loop runs backwards, since XLA cancels double
    reversals. A large result overwrites a sequence of the same shape, instead of a new buffer that XLA would zero-fill.
    For result `i`, that sequence's index must be in `dependencies[i]`, so that XLA orders the read before the write.
    """

    def reverse_if_needed[Tree](arrays: Tree) -> Tree:
        return jax.tree.map(lambda x: x[::-1], arrays) if is_reversed else arrays

    if step_count == 1:  # without a loop, XLA can eliminate additions to an initial state of zeros
        carry, results = run_iteration(carry, [sequence[0] for sequence in sequences])
        return carry, jax.tree.map(lambda x: jnp.asarray(x)[None], results)
    buffers = {
        index: x for index, x in enumerate(reverse_if_needed(sequences)) if x.size * x.itemsize >= _MIN_ALIASED_BYTES
    }
    buffer_aliases: dict[int, int] = {}  # maps the index of a result to the index of the sequence that it overwrites

    def run_iteration_in_place(state: tuple, step_inputs: tuple) -> tuple[tuple, tuple]:
        carry, buffers = state
        step, rows = step_inputs
        for index, buffer in buffers.items():
            rows[index] = materialize_array(trace, lax.dynamic_index_in_dim(buffer, step, keepdims=False))
        carry, (results, *other_outputs) = run_iteration(carry, rows)
        buffer_aliases.clear()
        for result_index, result in enumerate(results):
            for index in buffers:
                is_available = index in dependencies[result_index] and index not in buffer_aliases.values()
                if is_available and (rows[index].shape, rows[index].dtype) == (result.shape, result.dtype):
                    buffer_aliases[result_index] = index
                    buffers[index] = lax.dynamic_update_index_in_dim(buffers[index], result, step, 0)
                    break
        results = [None if index in buffer_aliases else result for index, result in enumerate(results)]
        return (carry, buffers), (results, *other_outputs)

    small_sequences = [None if index in buffers else x for index, x in enumerate(reverse_if_needed(sequences))]
    scan_inputs = (jnp.arange(step_count, dtype="uint32"), small_sequences)
    (carry, buffers), (results, *other_outputs) = lax.scan(
        run_iteration_in_place, (carry, buffers), scan_inputs, reverse=is_reversed, unroll=trace.unroll_count
    )
    for result_index, index in buffer_aliases.items():
        results[result_index] = buffers[index]
    return carry, reverse_if_needed((results, *other_outputs))


def _check_step_count(step_count: int, sequences: list[Array]) -> None:
    if step_count < 0:
        raise ValueError(f"scan needs n_steps >= 0, but got {step_count}.")
    for index, sequence in enumerate(sequences):
        if len(sequence) < step_count:
            raise ValueError(f"scan has n_steps={step_count}, but its sequence {index} has {len(sequence)} rows.")


@lower_node.register
def _lower_scan(op: Scan, trace: Trace, node: Apply, *inputs: Value) -> Value:
    """Lower a `Scan` to a JAX loop. `op` has four categories of output.

    - mit-mot: a buffer that is read and written at several offsets (taps) from the step; used by gradients.
    - mit-sot and sit-sot: a state that is read at negative taps. Its input buffer starts with the initial states.
    - nit-sot: one result for each step. Its input is the number of results to store.
    - untraced: a state of which only the final value is returned.
    """
    info = op.info
    graph = trace.get_inner_graph(op)
    step_count = get_static_value(inputs[0])
    arrays = trace.to_arrays(inputs, node.inputs)
    _check_step_count(step_count, op.outer_seqs(arrays))
    histories = op.outer_mitsot(arrays) + op.outer_sitsot(arrays)
    state_taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    buffer_taps = info.normalized_mit_mot_in_slices
    initial_states = [history[: -min(taps)] for history, taps in zip(histories, state_taps, strict=True)]
    has_condition = info.as_while and step_count > 0
    outer_checks = trace.replace_checks([])

    def run_iteration(carry: tuple, rows: list[Array]) -> tuple:
        step, buffers, windows, untraced = carry
        arguments = [
            *rows,
            *(buffer[step + tap] for buffer, taps in zip(buffers, buffer_taps, strict=True) for tap in taps),
            *(window[tap] for window, taps in zip(windows, state_taps, strict=True) for tap in taps),
            *untraced,
            *op.outer_non_seqs(list(inputs)),
        ]
        trace.checks = []
        results = trace.to_arrays(trace.run_graph(graph, arguments), graph.outputs)
        buffers = list(buffers)
        for index, values in enumerate(op.inner_mitmot_outs_grouped(results)):
            for tap, value in zip(info.normalized_mit_mot_out_slices[index], values, strict=True):
                buffers[index] = lax.dynamic_update_index_in_dim(buffers[index], value, step + tap, 0)
        next_states = op.inner_mitsot_outs(results) + op.inner_sitsot_outs(results)
        previous_states = [window[-1] for window in windows]
        windows = [[*window[1:], state] for window, state in zip(windows, next_states, strict=True)]
        carry = (step + 1, buffers, windows, op.inner_untraced_sit_sot_outs(results))
        outcomes = trace.get_check_outcomes()
        if has_condition:
            return carry, ([*next_states, *op.inner_nitsot_outs(results)], results[-1] != 0, outcomes)
        return carry, (op.inner_nitsot_outs(results), previous_states, next_states, outcomes)

    initial_windows = [list(states) for states in initial_states]
    carry = (np.int32(0), op.outer_mitmot(arrays), initial_windows, op.outer_untraced_sit_sot(arrays))
    sequences = [sequence[:step_count] for sequence in op.outer_seqs(arrays)]
    result_lengths = [get_static_value(length) for length in op.outer_nitsot(list(inputs))]
    if has_condition:
        prefixes = initial_states + [None] * len(result_lengths)
        capacities = [*map(len, histories), *result_lengths]
        (_, buffers, _, untraced), results, outcomes = run_until(
            run_iteration, carry, sequences, step_count, prefixes, capacities
        )
        inner_checks = trace.replace_checks(outer_checks)
        for check, (passed, details) in zip(inner_checks, outcomes, strict=True):
            trace.add_check(passed, check.error, *details)
        return pack_results(node, [*buffers, *results, *untraced])

    ancestor_sets = (set(ancestors([result])) for result in op.inner_nitsot_outs(graph.outputs))
    dependencies = [
        {index for index in range(len(sequences)) if graph.inputs[index] in variables} for variables in ancestor_sets
    ]
    is_reversed = any(map(_is_reversed, op.outer_seqs(node.inputs)))
    (_, buffers, windows, untraced), (results, previous_states, next_states, outcomes) = _run_scan(
        trace, run_iteration, carry, sequences, step_count, is_reversed, dependencies
    )

    inner_checks = trace.replace_checks(outer_checks)
    if step_count:
        trace.add_stacked_checks(inner_checks, outcomes)

    def build_history(index: int) -> Array | History:
        length = len(histories[index])
        window = windows[index]
        if length <= len(window):
            return jnp.stack(window[-length:])
        if len(window) == 1 and length == step_count + 1:
            return History(previous_states[index], next_states[index], window[0])
        return _take_last_rows(jnp.concatenate([initial_states[index], next_states[index]]), length)

    results = [_take_last_rows(result, length) for result, length in zip(results, result_lengths, strict=True)]
    return pack_results(node, [*buffers, *map(build_history, range(len(histories))), *results, *untraced])
