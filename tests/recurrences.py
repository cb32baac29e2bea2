"""Recurrent layers that cover every feature of the GPU kernel, and helpers that compute their outputs and gradients."""

from functools import partial

import numpy as np
import pytensor.tensor as T
from support import draw_normal

import nnlib
from nnlib.initializers import Normal
from nnlib.layers import GRU, LSTM, RNN, Cell, Recurrent


class PeepholeCell(Cell):
    """A custom cell with one vector parameter and one scalar parameter."""

    n_gates = 2
    n_states = 2

    def __init__(self, n_in, n_hidden, **weights):
        super().__init__(n_in, n_hidden, **weights)
        self.peephole = Normal(std=0.5)(n_hidden)
        self.leak = nnlib.shared(0.3)

    def advance(self, x, h, state):
        gate = T.sigmoid(x[0] + h[0] + T.tanh(self.peephole) * state[1])
        c = gate * state[1] * T.exp(-self.leak) + T.tanh(x[1] * h[1]) / 2
        return T.tanh(c), c


LAYER_FACTORIES = {
    "lstm": partial(LSTM, variational_dropout=0.2),
    "gru": GRU,
    "relu": partial(RNN, activation="relu"),
    "custom": partial(Recurrent, PeepholeCell),
}


def compute_recurrence_results(layer_name, batch_size, step_count, hidden_size, masked=True, **settings):
    """Return the outputs, the final state, and the gradients of the input, the initial state and the weights."""
    nnlib.seed(0)
    layer = LAYER_FACTORIES[layer_name](5, hidden_size)
    x = T.ftensor3()
    state = [T.ftensor3() for _ in layer.zero_state(1)]
    outputs, final_state = layer.unroll(
        x, state, draw_normal(batch_size, step_count, seed=1) > -0.5 if masked else None
    )
    cost = T.sin(outputs).sum() + sum((index + 1) * T.cos(tensor).sum() for index, tensor in enumerate(final_state))
    results = [outputs, *final_state, *T.grad(cost, [x, *state, *layer.params])]
    initial_state = (draw_normal(1, batch_size, hidden_size, seed=2 + index) for index in range(len(state)))
    return nnlib.function([x, *state], results, training=True, **settings)(
        draw_normal(batch_size, step_count, 5), *initial_state
    )


def assert_close(actual, expected, tolerance):
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)
