"""Lowering of the CRF's log-partition function and its gradient to matrix products of probabilities.

The definitions in `ops.crf` need tags² exponentials for each row and time step. These lowerings need one for each tag,
but the terms of a product can underflow. If that could change a sum, they run the definition instead.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from pytensor.graph import Apply

from nnlib.ops.crf import LogPartition, LogPartitionGradient
from nnlib.ops.sequence_losses import MIN_LOGARITHM
from nnlib.runtime.lowerings.control import lower_composite
from nnlib.runtime.lowerings.fused import run_inner_graph
from nnlib.runtime.tracing import Trace, Value

#: A float32 term that underflows is below 1.2e-38, so it is negligible in a sum of at least this value.
_MIN_ACCURATE_SUM = 1e-25

_multiply_matrices = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def _exponentiate_transitions(transitions: Array) -> tuple[Array, Array]:
    """Return exp(transitions), with each column scaled to a maximum of 1, and the logarithms of the divisors."""
    shifts = jnp.maximum(transitions.max(axis=0), MIN_LOGARITHM)
    return jnp.exp(transitions - shifts), shifts


def _convert_inputs(trace: Trace, node: Apply, inputs: tuple[Value, ...]) -> list[Array]:
    """Return `inputs` as arrays, with the floating-point arrays in the dtype of the outputs."""
    return trace.to_arrays(inputs, [x if x.dtype == "bool" else node.outputs[0] for x in node.inputs])


def _replace_if_inaccurate(
    trace: Trace, node: Apply, arrays: list[Array], results: list[Array], sums: Array
) -> list[Array]:
    """Return `results` if all `sums` are accurate, and otherwise the results of the definition of `node`."""

    def run_definition() -> list[Array]:
        return trace.to_arrays(run_inner_graph(node.op, trace, arrays), node.outputs)

    return lax.cond((sums >= _MIN_ACCURATE_SUM).all(), lambda: results, run_definition)


@lower_composite.register
def _lower_log_partition(op: LogPartition, trace: Trace, node: Apply, *inputs: Value) -> list[Array]:
    scores, transitions, has_transition = arrays = _convert_inputs(trace, node, inputs)
    factors, column_shifts = _exponentiate_transitions(transitions)

    def run_step(carry: tuple[Array, Array], rows: tuple[Array, Array]) -> tuple[tuple, tuple]:
        state, min_sums = carry
        step_scores, has_transition = rows
        sums = jnp.where(has_transition, _multiply_matrices(jnp.exp(state), factors), 1)
        totals = step_scores + jnp.where(has_transition, jnp.log(sums) + column_shifts, state)
        shift = totals.max(axis=1)
        return (totals - shift[:, None], jnp.minimum(min_sums, sums)), (state, shift)

    zeros = jnp.zeros(scores.shape[::2], scores.dtype)
    sequences = scores.swapaxes(0, 1), has_transition.T[:, :, None]
    (final_state, min_sums), (states, shifts) = lax.scan(run_step, (zeros, zeros + 1), sequences)
    log_partitions = shifts.sum(axis=0) + jax.nn.logsumexp(final_state, axis=1)
    results = [log_partitions, jnp.concatenate([states, final_state[None]])]
    return _replace_if_inaccurate(trace, node, arrays, results, min_sums)


@lower_composite.register
def _lower_log_partition_gradient(op: LogPartitionGradient, trace: Trace, node: Apply, *inputs: Value) -> list[Array]:
    arrays = _convert_inputs(trace, node, inputs)
    (_, transitions, has_transition), (_, states), (grad,) = op.split_inputs(arrays)
    factors, _ = _exponentiate_transitions(transitions)
    transposed_factors = lax.optimization_barrier(factors.T)
    has_transition = has_transition.T[:, :, None]
    probabilities = jnp.exp(states[:-1])
    sums = jnp.where(has_transition, _multiply_matrices(probabilities, factors), 1)

    def run_step(marginals: Array, rows: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        probabilities, sums, has_transition = rows
        previous_marginals = probabilities * _multiply_matrices(marginals / sums, transposed_factors)
        return jnp.where(has_transition, previous_marginals, marginals), marginals

    sequences = probabilities, sums, has_transition
    _, marginals = lax.scan(run_step, jax.nn.softmax(states[-1]), sequences, reverse=True)
    d_scores = marginals * grad[:, None]
    ratios = jnp.where(has_transition, d_scores / sums, 0)
    tag_count = len(transitions)
    pair_totals = _multiply_matrices(probabilities.reshape(-1, tag_count).T, ratios.reshape(-1, tag_count))
    return _replace_if_inaccurate(trace, node, arrays, [d_scores.swapaxes(0, 1), factors * pair_totals], sums)
