"""The graph of one step of a recurrent cell, which can be applied to any tensors and differentiated."""

from collections.abc import Callable, Sequence

import pytensor
import pytensor.scalar as scalar
import pytensor.tensor as T
from pytensor.graph import Apply, Constant, FunctionGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import TensorVariable as Tensor

from nnlib.ops.graph_utils import (
    find_value_sources,
    is_cast_to_float64,
    make_graph_key,
    promote_dtype,
    split_into_groups,
    substitute_variables,
)

#: Maps (x W + b, h U, state) to the next state. Each projection is a list of one (batch, hidden) tensor per gate.
CellFunction = Callable[[list[Tensor], list[Tensor], tuple[Tensor, ...]], Sequence[Tensor]]


class CellGraph:
    """A cell's equations, with placeholders for its weights, so that cells with the same equations compare equal.

    Attributes
    ----------
    is_summed
        Whether each gate uses only the sum of its input and hidden projections, as in an LSTM. The graph then takes
        that sum as its argument.
    """

    def __init__(
        self,
        input_gates: list[Tensor],
        hidden_gates: list[Tensor],
        state_and_weights: list[Tensor],
        results: list[Tensor],
    ) -> None:
        """`state_and_weights` lists the state and then the weight placeholders. `results` is the next state."""
        self.n_gates = len(input_gates)
        self.n_states = len(results)
        self._results = results
        clients = FunctionGraph([*input_gates, *hidden_gates, *state_and_weights], results, clone=False).clients
        gate_clients = [
            [node for x in pair for node, _ in clients[x]] for pair in zip(input_gates, hidden_gates, strict=True)
        ]
        self.is_summed = all(
            len(nodes) == 2 and nodes[0] is nodes[1] and _is_pair_sum(nodes[0]) for nodes in gate_clients
        )
        gates = [nodes[0].outputs[0] for nodes in gate_clients] if self.is_summed else [*input_gates, *hidden_gates]
        self._arguments = [*gates, *state_and_weights]
        leaves = {x: (index, x.type) for index, x in enumerate(self._arguments)}
        self._key = make_graph_key(results, leaves), self.n_gates

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CellGraph) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def has_float64_cast(self) -> bool:
        """Whether the equations cast a value, other than a mask or a shape, to float64."""
        operands = (node.inputs[0] for node in toposort(self._results) if is_cast_to_float64(node))
        return any(x.dtype != "bool" and find_value_sources([x]) for x in operands)

    def __call__(self, gates: Sequence[Tensor], state: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """Return the next state. `gates` lists the input and then the hidden gates, or their sums if `is_summed`."""
        return substitute_variables(self._results, dict(zip(self._arguments, [*gates, *state, *weights], strict=True)))

    def compute_gradients(
        self, gates: Sequence[Tensor], state: Sequence[Tensor], weights: Sequence[Tensor], grads: list[Tensor]
    ) -> list[list[Tensor]]:
        """Return the gradients of `gates`, `state` and the floating-point `weights`, given next-state `grads`."""
        grad_placeholders = [result.type() for result in self._results]
        float_arguments = [x for x in self._arguments if x.dtype.startswith("float")]
        known_grads = dict(zip(self._results, grad_placeholders, strict=True))
        input_grads = pytensor.grad(None, float_arguments, known_grads=known_grads, disconnected_inputs="ignore")
        input_grads = [grad.astype(x.dtype) for grad, x in zip(input_grads, float_arguments, strict=True)]
        values = [*gates, *state, *weights, *grads]
        input_grads = substitute_variables(
            input_grads, dict(zip([*self._arguments, *grad_placeholders], values, strict=True))
        )
        return split_into_groups(input_grads, [len(gates), len(state), len(float_arguments) - len(gates) - len(state)])


def build_cell_graph(advance: CellFunction, n_gates: int, n_states: int, dtype: str) -> tuple[CellGraph, list[Tensor]]:
    """Return the graph of `advance` and its weights, which are the graph inputs other than its arguments."""
    input_gates, hidden_gates, state = (
        [T.matrix(dtype=dtype) for _ in range(count)] for count in (n_gates, n_gates, n_states)
    )
    results = advance(input_gates, hidden_gates, tuple(state))
    if not isinstance(results, tuple | list) or [result.ndim for result in results] != [2] * n_states:
        raise ValueError(
            f"A cell must return a tuple of {n_states} matrices, its next state, but returned {results!r}."
        )
    # Without `copy()`, the known gradient of c would replace the gradient through h instead of being added to it.
    results = [promote_dtype(result, dtype).copy() for result in results]
    arguments = {*input_gates, *hidden_gates, *state}
    weights = [x for x in ancestors(results) if x.owner is None and x not in arguments and not isinstance(x, Constant)]
    placeholders = {weight: weight.type() for weight in weights}
    results = substitute_variables(results, placeholders)
    return CellGraph(input_gates, hidden_gates, [*state, *placeholders.values()], results), weights


def advance_lstm(x: list[Tensor], h: list[Tensor], state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Return the next (h, c) of the standard LSTM, whose gates are input, forget, candidate and output."""
    i, f, g, o = (x_term + h_term for x_term, h_term in zip(x, h, strict=True))
    c = T.sigmoid(f) * state[1] + T.sigmoid(i) * T.tanh(g)
    return T.sigmoid(o) * T.tanh(c), c


def _is_pair_sum(node: Apply) -> bool:
    return isinstance(getattr(node.op, "scalar_op", None), scalar.Add) and len(node.inputs) == 2


def split_gates(projection: Tensor, n_gates: int) -> list[Tensor]:
    """Split `projection`, of shape (batch, gates · hidden), into one (batch, hidden) matrix per gate."""
    hidden_size = projection.shape[1] // n_gates
    return [projection[:, gate * hidden_size : (gate + 1) * hidden_size] for gate in range(n_gates)]
