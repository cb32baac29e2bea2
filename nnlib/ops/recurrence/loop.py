"""The time loop of a recurrent layer and its gradient, as scans.

The input projection x W is computed for all steps before the loop, and the hidden projection h U at each step. The
backward loop differentiates only the cell and multiplies by Uᵀ, so that it contains a single matrix product. The
gradients of x, W and U are each one product over all steps.
"""

from collections.abc import Sequence

import pytensor.tensor as T
from pytensor.graph import Apply
from pytensor.scalar import upcast
from pytensor.tensor import TensorVariable as Tensor

from nnlib.ops.compiler_hints import add_barrier
from nnlib.ops.fused import FusedGradient, FusedOp
from nnlib.ops.graph_utils import get_cached_op, get_unsized_type, promote_dtype, split_into_groups
from nnlib.ops.loops import build_scan
from nnlib.ops.recurrence.cell import CellFunction, CellGraph, build_cell_graph, split_gates
from nnlib.ops.recurrence.step import RecurrenceInputs, RecurrenceStep, select_by_mask
from nnlib.random import NOISE_STREAM


def _merge_time_and_batch(x: Tensor) -> Tensor:
    return x.reshape((x.shape[0] * x.shape[1], x.shape[2]))


def _project_sequence(x: Tensor, W: Tensor) -> Tensor:
    """Return x W for `x` of shape (time, batch, features), as one matrix product."""
    return T.dot(_merge_time_and_batch(x), W).reshape((x.shape[0], x.shape[1], W.shape[1]))


def _compute_weight_gradient(x: Tensor, d_projection: Tensor) -> Tensor:
    return T.dot(_merge_time_and_batch(x).T, _merge_time_and_batch(d_projection))


class RecurrenceGradient(FusedGradient):
    """Backpropagation through time: the gradients of x, W, b, U, the initial state and the cell's weights."""

    def build_inner_graph(self, *flat_inputs: Tensor) -> list[Tensor]:
        cell = self.forward.cell
        forward_inputs, (*histories, input_projection, residuals), grads = self.split_inputs(flat_inputs)
        inputs = self.forward.unpack_inputs(forward_inputs)
        sequence_groups = [
            [] if cell.is_summed else [input_projection],
            [residuals],
            [history[:-1] for history in histories],
            [grad[1:] for grad in grads],
            inputs.expand_mask(),
        ]
        float_weights = [weight for weight in inputs.weights if weight.dtype.startswith("float")]

        def run_step(*arguments: Tensor) -> list[Tensor]:
            sizes = [*map(len, sequence_groups), cell.n_states, len(float_weights)]
            projection, residual, state, step_grads, mask, d_next_state, d_weights = split_into_groups(arguments, sizes)
            output_grads = dict(zip(self.grad_indices, step_grads, strict=True))
            step = RecurrenceStep(cell, inputs, [inputs.b], mask, is_tiled=False)
            d_state, d_weights, d_preactivations = step.run_backward(
                projection, residual, state, d_next_state, output_grads, d_weights, U_transposed=arguments[-1]
            )
            return [*d_state, *d_weights, *d_preactivations]

        carry_histories, reversed_grads = build_scan(
            run_step,
            [sequence for group in sequence_groups for sequence in group],
            [T.zeros_like(x) for x in (*inputs.initial_state, *float_weights)],
            output_count=1 if cell.is_summed else 2,
            non_sequences=[add_barrier(inputs.U.T)],
            backwards=True,
        )
        final_carry = [history[-1] for history in carry_histories]
        d_projections = [grad[::-1] for grad in reversed_grads]
        for index, grad in zip(self.grad_indices, grads, strict=True):
            final_carry[index] += grad[0]
        d_x = _project_sequence(d_projections[0], inputs.W.T)
        d_W = _compute_weight_gradient(inputs.x, d_projections[0])
        d_b = _merge_time_and_batch(d_projections[0]).sum(axis=0)
        d_U = _compute_weight_gradient(inputs.apply_dropout(histories[0][:-1]), d_projections[-1])
        return [d_x, d_W, d_b, d_U, *final_carry]


class Recurrence(FusedOp):
    """Apply `cell` at each time step. The outputs are the history of each state, x W, and the per-step residuals."""

    __props__ = ("cell", "group_sizes")
    cell: CellGraph
    group_sizes: tuple[int, ...]  # the lengths of the list fields of `RecurrenceInputs`
    gradient_type = RecurrenceGradient
    residual_count = 2

    def unpack_inputs[Value](self, flat_inputs: Sequence[Value]) -> RecurrenceInputs[Value]:
        x, W, b, U, *list_fields = flat_inputs
        return RecurrenceInputs(x, W, b, U, *split_into_groups(list_fields, self.group_sizes))

    def build_inner_graph(self, *flat_inputs: Tensor) -> list[Tensor]:
        inputs = self.unpack_inputs(flat_inputs)

        def run_step(*arguments: Tensor) -> list[Tensor]:
            projection, mask, state = split_into_groups(arguments, [1, len(inputs.mask), self.cell.n_states])
            hidden_projection = T.dot(inputs.apply_dropout(state[0]), inputs.U)
            step = RecurrenceStep(self.cell, inputs, [inputs.b], mask, is_tiled=False)
            next_state, residual = step.run_forward(projection, [hidden_projection], state)
            return [*next_state, *residual]

        input_projection = _project_sequence(inputs.x, inputs.W)
        sequences = [input_projection, *inputs.expand_mask()]
        histories, residuals = build_scan(run_step, sequences, inputs.initial_state, output_count=1)
        return [*histories, input_projection, *residuals]

    def get_differentiable_indices(self) -> list[int]:
        return [index for index in super().get_differentiable_indices() if index < 4 + sum(self.group_sizes[:2])]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        (step_count, batch_size, _), _, _, (hidden_size, gate_width), *_ = shapes
        history_shapes = [(step_count + 1, batch_size, hidden_size)] * self.cell.n_states
        return history_shapes + [(step_count, batch_size, gate_width)] * self.residual_count

    def get_row_axes(self, node: Apply) -> tuple[list, list]:
        list_axes = (axis for axis, size in zip([0, None, 1, 0], self.group_sizes, strict=True) for _ in range(size))
        return [1, None, None, None, *list_axes], [1] * len(self.output_types)


def _scan_unfused_cell(advance: CellFunction, n_gates: int, inputs: RecurrenceInputs) -> list[Tensor]:
    """Return the state histories from a `scan`, which resamples a cell's dropout at each step and preserves casts."""

    def run_step(*arguments: Tensor) -> list[Tensor]:
        sizes = [1, len(inputs.mask), len(inputs.initial_state), 1, len(inputs.dropout_mask)]
        (input_projection,), mask, state, (U,), dropout_mask = split_into_groups(arguments, sizes)
        hidden_projection = T.dot(inputs._replace(dropout_mask=dropout_mask).apply_dropout(state[0]), U)
        results = advance(split_gates(input_projection, n_gates), split_gates(hidden_projection, n_gates), tuple(state))
        return select_by_mask(mask, [promote_dtype(result, U.dtype) for result in results], state)

    sequences = [_project_sequence(inputs.x, inputs.W) + inputs.b, *inputs.expand_mask()]
    return build_scan(run_step, sequences, inputs.initial_state, 0, [inputs.U, *inputs.dropout_mask])[0]


def build_recurrence(advance: CellFunction, n_gates: int, inputs: RecurrenceInputs) -> list[Tensor]:
    """Return the history of each state, with shape (time + 1, batch, hidden).

    `inputs.weights` is ignored: the cell's weights are collected from the graph of `advance`.
    """
    dtype = upcast(*(x.dtype for x in (*inputs[:4], *inputs.initial_state)))
    cell, weights = build_cell_graph(advance, n_gates, len(inputs.initial_state), dtype)
    initial_state = [promote_dtype(x, dtype) for x in inputs.initial_state]
    dropout_mask = [promote_dtype(x, dtype) for x in inputs.dropout_mask]
    x, W, b, U = (promote_dtype(tensor, dtype) for tensor in inputs[:4])
    inputs = RecurrenceInputs(x, W, b, U, initial_state, weights, inputs.mask, dropout_mask)
    if NOISE_STREAM in weights or cell.has_float64_cast:
        return _scan_unfused_cell(advance, n_gates, inputs)
    types = [get_unsized_type(tensor) for tensor in inputs.flatten_fields()]
    weight_offset = 4 + len(initial_state)
    types[weight_offset : weight_offset + len(weights)] = [weight.type for weight in weights]
    op = get_cached_op(Recurrence, tuple(types), cell=cell, group_sizes=tuple(map(len, inputs[4:])))
    return op.make_node(*inputs.flatten_fields()).outputs[: cell.n_states]
