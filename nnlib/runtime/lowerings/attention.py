"""Attention implementations: XLA, which materializes the weights, and cuDNN flash attention, which does not."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from nnlib.ops.attention import Attention, AttentionGradient
from nnlib.runtime.lowerings.fused import (
    REFERENCE_IMPLEMENTATION,
    get_compute_capability,
    register_operation,
    run_inner_graph,
)
from nnlib.runtime.selection.interface import REFERENCE, Implementation, Operation, Problem, Workload, round_up_size
from nnlib.runtime.tracing import Trace

_HEAD_SIZE_MULTIPLE = 8  # cuDNN requires the head size to be a multiple of this value
# The forward and backward time per attention weight: about ten float32 memory accesses at 2 TB/s.
_WEIGHT_SECONDS = 2e-11
_CRITICAL_WEIGHT_COUNT = 2**28
_MAX_TRIAL_LENGTH = 1024
_MAX_TRIAL_WEIGHT_COUNT = 2**26


def _compute_max_exponent(x: jax.Array) -> jax.Array:
    """Return the binary exponent of `max(abs(x))` per batch row and head, clipped to float32's normal range."""
    return jnp.clip(jnp.frexp(jnp.abs(x).max(axis=(1, 3), keepdims=True))[1], -126, 126)


def _compute_power_of_two(exponent: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type((exponent.astype("int32") + 127) << 23, jnp.float32)


def _run_flash_forward(
    dtype: str, causal: bool, Q: jax.Array, K: jax.Array, V: jax.Array, lengths: dict[str, jax.Array | None]
) -> tuple[jax.Array, tuple]:
    """Return cuDNN's output for `Q`, `K` and `V` cast to `dtype`, and the residuals.

    The arrays have shape (batch, time, heads, head size). float16 has the mantissa of TF32 but a narrow range, so each
    head is scaled by powers of two: `Q` and `K` to equal magnitudes, which preserves their product, and `V` and the
    output gradient to a maximum of 1.
    """
    query_scale = jnp.float32(1)
    value_scale = jnp.float32(1)
    if dtype == "float16":
        query_scale = _compute_power_of_two((_compute_max_exponent(K) - _compute_max_exponent(Q)) // 2)
        value_scale = _compute_power_of_two(_compute_max_exponent(V))
    call_cudnn = partial(jax.nn.dot_product_attention, scale=1.0, is_causal=causal, implementation="cudnn", **lengths)
    output, pullback = jax.vjp(
        call_cudnn, *(x.astype(dtype) for x in (Q * query_scale, K / query_scale, V / value_scale))
    )
    return output.astype("float32") * value_scale, (pullback, query_scale, value_scale)


def _run_flash_backward(dtype: str, causal: bool, residuals: tuple, d_output: jax.Array) -> tuple:
    pullback, query_scale, value_scale = residuals
    grad_scale = _compute_power_of_two(_compute_max_exponent(d_output)) if dtype == "float16" else jnp.float32(1)
    d_Q, d_K, d_V = (grad.astype("float32") * grad_scale for grad in pullback((d_output / grad_scale).astype(dtype)))
    return d_Q * value_scale * query_scale, d_K * value_scale / query_scale, d_V, None


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run_flash_attention(*arguments: Any) -> jax.Array:
    return _run_flash_forward(*arguments)[0]


_run_flash_attention.defvjp(_run_flash_forward, _run_flash_backward)


def _gather_steps(x: jax.Array, indices: jax.Array, mask: jax.Array) -> jax.Array:
    """Permute the time axis of each row of `x` by `indices`, and set the result to 0 where `mask` is false."""
    steps = x.at[jnp.arange(len(x))[:, None], indices].get(mode="promise_in_bounds", unique_indices=True)
    return jnp.where(mask[:, :, None, None], steps, 0)


def _left_align_steps(x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
    """Return `x`, left-aligned by `mask` and padded to sizes that cuDNN supports, and the length of each row."""
    batch_size, step_count, _, head_size = x.shape
    lengths = jnp.full(batch_size, step_count, "int32") if step_count % 2 else None
    if mask is not None:
        lengths = mask.sum(axis=1, dtype="int32")
        x = _gather_steps(x, jnp.argsort(~mask, axis=1, stable=True), jnp.arange(step_count) < lengths[:, None])
        lengths = jnp.maximum(lengths, 1)
    return jnp.pad(x, [(0, 0), (0, step_count % 2), (0, 0), (0, -head_size % _HEAD_SIZE_MULTIPLE)]), lengths


def _call_cudnn(op: Attention, trace: Trace, *inputs: jax.Array) -> jax.Array:
    """Return the attention output. cuDNN takes lengths, not masks, so sequences are left-aligned first.

    After alignment, cuDNN's causal mask by index equals the causal mask by unmasked position.
    """
    *arrays, query_mask, key_mask = op.unpack_inputs(inputs)
    Q, K, V = (x.swapaxes(1, 2) for x in arrays)
    aligned_Q, query_lengths = _left_align_steps(Q, query_mask)
    aligned_K, key_lengths = _left_align_steps(K, key_mask)
    aligned_V, _ = _left_align_steps(V, key_mask)
    lengths = {"query_seq_lengths": query_lengths, "key_value_seq_lengths": key_lengths}
    dtype = "bfloat16" if trace.bfloat16 else "float16"
    output = _run_flash_attention(dtype, op.causal, aligned_Q, aligned_K, aligned_V, lengths)[
        :, : Q.shape[1], :, : Q.shape[3]
    ]
    if key_mask is not None:
        output = jnp.where(key_mask.any(axis=1)[:, None, None, None], output, V.mean(axis=1, keepdims=True))
    if query_mask is not None:
        output = _gather_steps(output, jnp.argsort(jnp.argsort(~query_mask, axis=1, stable=True), axis=1), query_mask)
    return output.swapaxes(1, 2)


def _run_cudnn_forward(op: Attention, trace: Trace, inputs: list[jax.Array]) -> list[jax.Array]:
    return [_call_cudnn(op, trace, *inputs), *run_inner_graph(op, trace, inputs)[1:]]


def _run_cudnn_backward(op: AttentionGradient, trace: Trace, inputs: list[jax.Array]) -> list[jax.Array]:
    """Return the input gradients. XLA eliminates the repeated forward call as a common subexpression."""
    (Q, K, V, *masks), _, (d_output,) = op.split_inputs(inputs)
    _, pullback = jax.vjp(lambda *arrays: _call_cudnn(op.forward, trace, *arrays, *masks), Q, K, V)
    return list(pullback(d_output))


def _is_cudnn_applicable(problem: Problem, device: jax.Device) -> bool:
    capability = get_compute_capability(device)
    max_head_size = 256 if capability >= 9 else 128
    return capability >= 8 and problem.allows_rounding and problem.shapes[0][3] <= max_head_size


def _get_workload(problem: Problem) -> Workload:
    op = problem.forward
    (batch_size, head_count, query_count, head_size), (_, _, key_count, _), *_ = problem.shapes
    weight_count = batch_size * head_count * query_count * key_count
    step_seconds = weight_count * _WEIGHT_SECONDS / (1 if problem.gradient else 3)
    parities = query_count % 2, key_count % 2  # cuDNN runs odd lengths with padding, which the trial must verify
    query_count, key_count = (min(count, _MAX_TRIAL_LENGTH - count % 2) for count in (query_count, key_count))
    batch_size = min(batch_size, max(_MAX_TRIAL_WEIGHT_COUNT // (head_count * query_count * key_count), 2))
    trial_inputs: list[tuple[tuple, float]] = [((batch_size, head_count, query_count, head_size), head_size**-0.5)]
    trial_inputs += [((batch_size, head_count, key_count, head_size), 1.0)] * 2
    if op.has_query_mask:
        trial_inputs.append(((batch_size, query_count), 1.0))
    if op.has_key_mask:
        trial_inputs.append(((batch_size, key_count), 1.0))
    shape_class = head_count, head_size, parities, *map(round_up_size, (batch_size, query_count, key_count))
    return Workload(shape_class, step_seconds, trial_inputs, weight_count >= _CRITICAL_WEIGHT_COUNT)


def _get_results(outputs: list[jax.Array]) -> list[jax.Array]:
    return outputs[: -Attention.residual_count]


ATTENTION = Operation(
    "attention",
    {
        REFERENCE: REFERENCE_IMPLEMENTATION,
        "cudnn": Implementation(_run_cudnn_forward, _run_cudnn_backward, _is_cudnn_applicable),
    },
    _get_workload,
    _get_results,
)
register_operation(Attention, ATTENTION)
