"""Recurrence implementations: an XLA loop, an unrolled XLA loop, cuDNN's LSTM, and the Triton kernel."""

import dataclasses
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnlib._utils.types import Shape
from nnlib.ops.recurrence.cell import CellGraph, advance_lstm, build_cell_graph
from nnlib.ops.recurrence.loop import Recurrence, RecurrenceGradient
from nnlib.ops.recurrence.step import RecurrenceInputs
from nnlib.runtime.lowerings.fused import (
    REFERENCE_IMPLEMENTATION,
    get_compute_capability,
    is_always_applicable,
    register_operation,
    run_inner_graph,
)
from nnlib.runtime.selection.interface import REFERENCE, Implementation, Operation, Problem, Workload, round_up_size
from nnlib.runtime.tracing import History, Trace

_UNROLL_COUNT = 16
_TIME_STEP_SECONDS = 30e-6  # XLA's forward and backward step takes 21 to 54 µs on an H100, for up to 650 units
_TRIAL_STEP_RANGE = (8, 64)
_MAX_TRIAL_GATES = 2**25  # the maximum element count of x W in a trial
_MIN_TRITON_CAPABILITY = 8.0  # the minimum compute capability with TF32 and bfloat16 tensor cores


def _run_unrolled_loop(op: Recurrence | RecurrenceGradient, trace: Trace, inputs: list[Any]) -> list[Any]:
    outer_count = trace.unroll_count
    trace.unroll_count = _UNROLL_COUNT
    try:
        return run_inner_graph(op, trace, inputs)
    finally:
        trace.unroll_count = outer_count


@cache
def _get_lstm_graph(dtype: str) -> CellGraph:
    return build_cell_graph(advance_lstm, 4, 2, dtype)[0]


def _is_cudnn_applicable(problem: Problem, device: jax.Device) -> bool:
    """Return whether `problem` is a standard float32 LSTM and `device` is an NVIDIA GPU.

    cuDNN does not support masks, dropout on h, or an output gradient for the history of c.
    """
    op = problem.forward
    inputs = op.unpack_inputs(problem.shapes)
    is_standard_lstm = op.cell == _get_lstm_graph(op.input_types[0].dtype) and not (inputs.mask or inputs.dropout_mask)
    has_supported_gradient = not problem.gradient or problem.gradient.grad_indices == (0,)
    return get_compute_capability(device) > 0 and problem.is_float32 and is_standard_lstm and has_supported_gradient


def _call_cudnn(
    trace: Trace, x: jax.Array, W: jax.Array, b: jax.Array, U: jax.Array, initial_h: jax.Array, initial_c: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Run cuDNN's LSTM, and return the history of the hidden state h and the final cell state c."""
    from jax.experimental import rnn

    step_count, batch_size, input_size = x.shape
    weights = jnp.concatenate([W.T.ravel(), U.T.ravel(), b, jnp.zeros_like(b)])
    lengths = jnp.full(batch_size, step_count, "int32")
    precision = lax.Precision.HIGH if trace.bfloat16 or trace.allows_tf32 else lax.Precision.HIGHEST
    arrays = x.swapaxes(0, 1), initial_h[None], initial_c[None], weights, lengths
    outputs, _, final_c = rnn.lstm(*arrays, input_size, len(U), 1, 0.0, False, precision)
    return jnp.concatenate([initial_h[None], outputs.swapaxes(0, 1)]), final_c[0]


def _run_cudnn_forward(op: Recurrence, trace: Trace, inputs: list[Any]) -> list[Any]:
    h, final_c = _call_cudnn(trace, *inputs)
    _, c, *residuals = run_inner_graph(op, trace, inputs)
    return [History(h[:-1], h[1:], h[-1]), dataclasses.replace(c, last=final_c), *residuals]


def _run_cudnn_backward(op: RecurrenceGradient, trace: Trace, inputs: list[Any]) -> list[Any]:
    """Return the input gradients. XLA eliminates the repeated forward call as a common subexpression."""
    forward_inputs, _, (d_history,) = op.split_inputs(inputs)
    _, pullback, _ = jax.vjp(partial(_call_cudnn, trace), *forward_inputs, has_aux=True)
    return list(pullback(d_history))


def _is_triton_applicable(problem: Problem, device: jax.Device) -> bool:
    has_tensor_cores = get_compute_capability(device) >= _MIN_TRITON_CAPABILITY
    return has_tensor_cores and problem.allows_rounding and find_spec("jax_triton") is not None


def _run_triton(op: Recurrence | RecurrenceGradient, trace: Trace, inputs: list[Any]) -> list[Any]:
    from nnlib.runtime.kernels import recurrence  # a lazy import, because Triton is an optional dependency

    run_kernel = recurrence.run_forward if isinstance(op, Recurrence) else recurrence.run_backward
    return run_kernel(op, inputs, trace.device, "bfloat16" if trace.bfloat16 else "float32")


def _get_workload(problem: Problem) -> Workload:
    shapes = problem.forward.unpack_inputs(problem.shapes)
    step_count, batch_size, input_size = shapes.x
    hidden_size, gate_width = shapes.U
    minimum, maximum = _TRIAL_STEP_RANGE
    trial_steps = min(step_count, maximum, max(_MAX_TRIAL_GATES // (batch_size * gate_width), minimum))
    trial_inputs = RecurrenceInputs[tuple[Shape, float]](
        x=((trial_steps, batch_size, input_size), 1.0),
        W=(shapes.W, input_size**-0.5),
        b=(shapes.b, 0.5),
        U=(shapes.U, 0.5 * hidden_size**-0.5),  # a contracting recurrence does not amplify rounding errors
        initial_state=[(shape, 0.5) for shape in shapes.initial_state],
        weights=[(shape, 0.5 * shape[0] ** -0.5 if len(shape) > 1 else 0.5) for shape in shapes.weights],
        mask=[((trial_steps, batch_size), 1.0) for _ in shapes.mask],
        dropout_mask=[(shape, 1.0) for shape in shapes.dropout_mask],
    )
    # `batch_size` is not rounded, because it determines the kernel's tiling, which the trial must verify.
    shape_class = round_up_size(min(step_count, maximum)), batch_size, shapes.W, shapes.U, shapes.weights
    step_seconds = step_count * _TIME_STEP_SECONDS / (1 if problem.gradient else 2)
    return Workload(shape_class, step_seconds, trial_inputs.flatten_fields())


def _get_results(outputs: list[Any]) -> list[Any]:
    histories = outputs[: -Recurrence.residual_count]
    return [histories[0].after, *(history.last for history in histories)]


RECURRENCE = Operation(
    "recurrence",
    {
        REFERENCE: REFERENCE_IMPLEMENTATION,
        "unrolled": Implementation(_run_unrolled_loop, _run_unrolled_loop, is_always_applicable),
        "cudnn": Implementation(_run_cudnn_forward, _run_cudnn_backward, _is_cudnn_applicable),
        "triton": Implementation(_run_triton, _run_triton, _is_triton_applicable),
    },
    _get_workload,
    _get_results,
)
register_operation(Recurrence, RECURRENCE)
