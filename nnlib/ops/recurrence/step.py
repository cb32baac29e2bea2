"""The forward and backward time step of a recurrence, which both the scan and the GPU kernel execute."""

from collections.abc import Sequence
from typing import NamedTuple

import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor

from nnlib.ops.compiler_hints import add_barrier
from nnlib.ops.graph_utils import split_into_groups
from nnlib.ops.recurrence.cell import CellGraph, split_gates


class RecurrenceInputs[Value](NamedTuple):
    """The inputs of a recurrence, as graph variables, arrays or shapes."""

    x: Value  # (time, batch, features)
    W: Value  # (features, gates · hidden)
    b: Value  # (gates · hidden,)
    U: Value  # (hidden, gates · hidden)
    initial_state: list[Value]  # (batch, hidden) for each state tensor
    weights: list[Value]  # the cell's parameters other than W, b and U
    mask: list[Value]  # empty, or one (time, batch) padding mask
    dropout_mask: list[Value]  # empty, or one (batch, hidden) factor that multiplies h in h U

    def flatten_fields(self) -> list[Value]:
        return [self.x, self.W, self.b, self.U, *self.initial_state, *self.weights, *self.mask, *self.dropout_mask]

    def expand_mask(self: "RecurrenceInputs[Tensor]") -> list[Tensor]:
        """Return `mask` with the shape (time, batch, 1)."""
        return [mask[:, :, None] for mask in self.mask]

    def apply_dropout(self: "RecurrenceInputs[Tensor]", h: Tensor) -> Tensor:
        return h * self.dropout_mask[0] if self.dropout_mask else h


def select_by_mask(mask: list[Tensor], if_true: Sequence[Tensor], if_false: Sequence[Tensor]) -> list[Tensor]:
    """Select each row from `if_true` or `if_false` by `mask[0]`. An empty `mask` list selects `if_true`."""
    return [T.switch(mask[0], a, b) if mask else a for a, b in zip(if_true, if_false, strict=True)]


def _add_pairwise(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    return [a + b for a, b in zip(first, second, strict=True)]


class RecurrenceStep(NamedTuple):
    """One time step of `cell`.

    Projections, `bias` and residuals are lists. If `is_tiled`, as in the GPU kernel, each has one tile per gate.
    Otherwise each has a single tensor with the gates concatenated along the last axis.
    `mask` is the padding mask at this step, and replaces `inputs.mask`.
    """

    cell: CellGraph
    inputs: RecurrenceInputs
    bias: list[Tensor]
    mask: list[Tensor]
    is_tiled: bool

    def run_forward(
        self, input_projection: list[Tensor], hidden_projection: list[Tensor], state: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the next state and the residual, from `input_projection` (x W) and `hidden_projection` (h U).

        The residual, which `run_backward` requires, is x W + b + h U if `cell.is_summed`, and h U otherwise.
        """
        biased_projection = _add_pairwise(input_projection, self.bias)
        if self.cell.is_summed:
            residual = self._add_barriers(_add_pairwise(biased_projection, hidden_projection))
            preactivations = residual
        else:
            residual = hidden_projection
            preactivations = [*self._add_barriers(biased_projection), *residual]
        next_state = self.cell(self._split_gates(preactivations), state, self.inputs.weights)
        return select_by_mask(self.mask, next_state, state), residual

    def run_backward(
        self,
        input_projection: list[Tensor],
        residual: list[Tensor],
        state: list[Tensor],
        d_next_state: list[Tensor],
        output_grads: dict[int, Tensor],
        d_weight_sums: list[Tensor],
        U_transposed: Tensor | None = None,
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Return the gradient of `state`, the updated `d_weight_sums`, and the gradients of the preactivations.

        `d_next_state` is the gradient from the next time step. `output_grads` maps a state index to its gradient from
        outside the recurrence. `input_projection` is unused if `cell.is_summed`. If `U_transposed` is None, the
        gradient of h omits the term through h U, which the caller must add.
        """
        preactivations = residual
        if not self.cell.is_summed:
            preactivations = [*_add_pairwise(input_projection, self.bias), *residual]
        d_next_state = list(d_next_state)
        for index, grad in output_grads.items():
            d_next_state[index] += grad
        d_gates, d_state, d_weights = self.cell.compute_gradients(
            self._split_gates(preactivations), state, self.inputs.weights, self._mask_gradients(d_next_state)
        )
        # The cell's derivative can be NaN at a padded step, so also mask `d_gates`.
        d_preactivations = self._mask_gradients(self._concatenate_gates(d_gates))
        if U_transposed is not None:
            d_state[0] += self.inputs.apply_dropout(T.dot(d_preactivations[-1], U_transposed))
        d_state = select_by_mask(self.mask, d_state, d_next_state)
        return d_state, _add_pairwise(d_weight_sums, d_weights), d_preactivations

    def _mask_gradients(self, grads: list[Tensor]) -> list[Tensor]:
        return select_by_mask(self.mask, grads, [0 for _ in grads])

    def _add_barriers(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors if self.is_tiled else [add_barrier(tensor) for tensor in tensors]

    def _split_gates(self, preactivations: list[Tensor]) -> list[Tensor]:
        if self.is_tiled:
            return preactivations
        return [gate for tensor in preactivations for gate in split_gates(tensor, self.cell.n_gates)]

    def _concatenate_gates(self, gates: list[Tensor]) -> list[Tensor]:
        if self.is_tiled:
            return gates
        groups = split_into_groups(gates, [self.cell.n_gates] * (len(gates) // self.cell.n_gates))
        return [T.concatenate(group, axis=1) for group in groups]
