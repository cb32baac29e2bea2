"""`Recurrence` and its gradient as kernel launches.

Thread blocks exchange h in the forward pass, and the gradient of h U in the backward pass.
"""

from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor
from triton import JITFunction

from nnlib.ops.graph_utils import split_into_groups
from nnlib.ops.recurrence.loop import Recurrence, RecurrenceGradient
from nnlib.ops.recurrence.step import RecurrenceInputs, RecurrenceStep
from nnlib.runtime.kernels.codegen import generate_step_function
from nnlib.runtime.kernels.launch import launch_recurrence
from nnlib.runtime.selection.interface import UnsupportedError
from nnlib.runtime.tracing import History


def _make_tiles(op: Recurrence, count: int) -> list[Tensor]:
    return [T.matrix(dtype=op.input_types[0].dtype) for _ in range(count)]


def _make_symbolic_step(op: Recurrence) -> RecurrenceStep:
    inputs = op.unpack_inputs([input_type() for input_type in op.input_types])
    mask = [T.matrix(dtype=x.dtype) for x in inputs.mask]
    return RecurrenceStep(op.cell, inputs, _make_tiles(op, op.cell.n_gates), mask, is_tiled=True)


def _get_common_symbols(step: RecurrenceStep) -> list[Tensor]:
    """Return the variables for the arrays of `_get_common_arrays`, in the same order."""
    return [*step.inputs.weights, *step.mask, *step.inputs.dropout_mask]


def _get_common_arrays(inputs: RecurrenceInputs[jax.Array]) -> list[jax.Array]:
    """Return the arrays that both the forward and the backward kernel read."""
    hidden_size = len(inputs.U)
    if any(x.dtype != "float32" or x.shape not in ((), (hidden_size,)) for x in inputs.weights):
        raise UnsupportedError("the weights of the cell must be float32 scalars or vectors")
    return [*inputs.weights, *(mask.astype("int8") for mask in inputs.expand_mask()), *inputs.dropout_mask]


@lru_cache(maxsize=256)
def _generate_forward_step(op: Recurrence) -> JITFunction:
    step = _make_symbolic_step(op)
    input_projection = _make_tiles(op, op.cell.n_gates)
    hidden_projection = _make_tiles(op, op.cell.n_gates)
    state = step.inputs.initial_state
    next_state, residual = step.run_forward(input_projection, hidden_projection, state)
    return generate_step_function(
        [hidden_projection, [*input_projection, *step.bias, *_get_common_symbols(step)], state],
        [[step.inputs.apply_dropout(next_state[0])], next_state, [*state, *next_state, *residual]],
        defer_sums=False,
    )


@lru_cache(maxsize=256)
def _generate_backward_step(op: RecurrenceGradient) -> JITFunction:
    forward = op.forward
    _generate_forward_step(forward)  # raises `UnsupportedError` if the cell contains a sum, which cannot be deferred
    step = _make_symbolic_step(forward)
    cell = step.cell
    state = step.inputs.initial_state
    input_projection = _make_tiles(forward, cell.n_gates)
    residual = _make_tiles(forward, cell.n_gates)
    product = _make_tiles(forward, 1)  # the gradient of the next step's h U, times Uᵀ
    output_grads = dict(zip(op.grad_indices, _make_tiles(forward, len(op.grad_indices)), strict=True))
    carry = _make_tiles(forward, cell.n_states + len(step.inputs.weights))

    d_next_state, d_weights = split_into_groups(carry, [cell.n_states, len(step.inputs.weights)])
    d_next_state[0] += step.inputs.apply_dropout(product[0])
    d_state, d_weights, d_gates = step.run_backward(
        input_projection, residual, state, d_next_state, output_grads, d_weights
    )
    input_terms = [] if cell.is_summed else [*input_projection, *step.bias]
    return generate_step_function(
        [product, [*input_terms, *residual, *state, *output_grads.values(), *_get_common_symbols(step)], carry],
        [d_gates[-cell.n_gates :], [*d_state, *d_weights], d_gates],
        defer_sums=True,
    )


def _compute_product(operand_dtype: str, subscripts: str, *factors: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, *(x.astype(operand_dtype) for x in factors), preferred_element_type=np.float32)


def run_forward(
    op: Recurrence, arrays: list[jax.Array], device: jax.Device, operand_dtype: str
) -> list[jax.Array | History]:
    """Return the outputs of `op` on the GPU `device`. Matrix products round their operands to `operand_dtype`."""
    inputs = op.unpack_inputs(arrays)
    state_count = op.cell.n_states
    input_projection = _compute_product(operand_dtype, "tbi,ig->tbg", inputs.x, inputs.W)
    step_inputs = [input_projection, inputs.b, *_get_common_arrays(inputs)]
    initial_h = inputs.apply_dropout(inputs.initial_state[0]).astype(operand_dtype)
    output_widths = [1] * (2 * state_count) + [op.cell.n_gates]
    outputs, final_state = launch_recurrence(
        _generate_forward_step(op),
        inputs.U,
        initial_h,
        step_inputs,
        inputs.initial_state,
        output_widths,
        device,
        backwards=False,
    )
    states, next_states, residuals = split_into_groups(outputs, [state_count, state_count, 1])
    return [*map(History, states, next_states, final_state), input_projection, *residuals]


def run_backward(
    op: RecurrenceGradient, arrays: list[jax.Array], device: jax.Device, operand_dtype: str
) -> list[jax.Array]:
    """Return the outputs of `op` on the GPU `device`. Matrix products round their operands to `operand_dtype`."""
    forward_inputs, (*histories, input_projection, residuals), grads = op.split_inputs(arrays)
    inputs = op.forward.unpack_inputs(forward_inputs)
    cell = op.forward.cell
    input_terms = [] if cell.is_summed else [input_projection, inputs.b]
    states = [history[:-1] for history in histories]
    step_inputs = [*input_terms, residuals, *states, *(grad[1:] for grad in grads), *_get_common_arrays(inputs)]
    initial_carry = [jnp.zeros_like(inputs.initial_state[0])] * (cell.n_states + len(inputs.weights))
    initial_grad = jnp.zeros(residuals.shape[1:], operand_dtype)
    output_widths = [cell.n_gates] * (1 if cell.is_summed else 2)
    d_projections, final_carry = launch_recurrence(
        _generate_backward_step(op),
        inputs.U,
        initial_grad,
        step_inputs,
        initial_carry,
        output_widths,
        device,
        backwards=True,
    )

    compute_product = partial(_compute_product, operand_dtype)
    d_state, d_weight_tiles = split_into_groups(final_carry, [cell.n_states, len(inputs.weights)])
    d_state[0] += inputs.apply_dropout(compute_product("bg,hg->bh", d_projections[-1][0], inputs.U))
    for index, grad in zip(op.grad_indices, grads, strict=True):
        d_state[index] += grad[0]
    d_x = compute_product("tbg,ig->tbi", d_projections[0], inputs.W)
    d_W = compute_product("tbi,tbg->ig", inputs.x, d_projections[0])
    d_U = compute_product("tbh,tbg->hg", inputs.apply_dropout(states[0]), d_projections[-1])
    d_weights = [grad.sum(axis=0 if x.ndim else None) for grad, x in zip(d_weight_tiles, inputs.weights, strict=True)]
    return [d_x, d_W, d_projections[0].sum(axis=(0, 1)), d_U, *d_state, *d_weights]
