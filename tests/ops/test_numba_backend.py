"""Tests of the fused operations on PyTensor's default Numba back end, against NumPy formulas and finite differences."""

import numpy as np
import pytensor
import pytensor.tensor as T
from scipy.special import log_softmax, softmax
from support import draw_normal, run_python

from nnlib.ops.attention import compute_attention
from nnlib.ops.convolution import Convolution, WindowSpec
from nnlib.ops.cross_entropy import CrossEntropy, SoftmaxLoss
from nnlib.ops.graph_utils import apply_op
from nnlib.ops.recurrence.loop import build_recurrence
from nnlib.ops.recurrence.step import RecurrenceInputs

LABELS = np.array([2, 0, 1])
ROW_WEIGHTS = np.array([0.5, 0.0, 2.0])


def estimate_gradient(compute_cost, arrays, array_index, epsilon=1e-6):
    """Return the central-difference gradient of `compute_cost(*arrays)` with respect to `arrays[array_index]`."""
    grad = np.zeros_like(arrays[array_index])
    for index in np.ndindex(grad.shape):
        for sign in (1, -1):
            perturbed = [array.copy() for array in arrays]
            perturbed[array_index][index] += sign * epsilon
            grad[index] += sign * compute_cost(*perturbed) / (2 * epsilon)
    return grad


def assert_numba_matches_numpy(build_graph, compute_cost, shapes):
    """Assert that the cost and gradients from `build_graph` match `compute_cost` for random inputs of `shapes`."""
    arrays = [draw_normal(*shape, seed=seed, dtype="float64") for seed, shape in enumerate(shapes)]
    inputs = [T.tensor(dtype="float64", shape=shape) for shape in shapes]
    expected = [
        compute_cost(*arrays),
        *(estimate_gradient(compute_cost, arrays, index) for index in range(len(arrays))),
    ]

    actual = pytensor.function(inputs, build_graph(*inputs), mode="NUMBA")(*arrays)

    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-7)


def build_cost_and_gradients(output, inputs):
    cost = T.sin(output).sum()
    return [cost, *T.grad(cost, inputs)]


def make_loss_constants():
    """Return the `labels`, `weights` and `cap` inputs of a cross-entropy operation."""
    return [T.constant(LABELS), T.constant(ROW_WEIGHTS), T.constant(np.inf, dtype="float64")]


def compute_cross_entropy(logits):
    return -ROW_WEIGHTS @ log_softmax(logits, axis=1)[np.arange(len(LABELS)), LABELS]


def check_recurrence():
    def advance_rnn(x_gates, h_gates, state):
        return [T.tanh(x_gates[0] + h_gates[0])]

    def build_graph(x, W, b, U, h):
        (history,) = build_recurrence(advance_rnn, 1, RecurrenceInputs(x, W, b, U, [h], [], [], []))
        return build_cost_and_gradients(history, [x, W, b, U, h])

    def compute_cost(x, W, b, U, h):
        history = [h]
        for x_step in x:
            history.append(np.tanh(x_step @ W + b + history[-1] @ U))
        return np.sin(history).sum()

    assert_numba_matches_numpy(build_graph, compute_cost, [(3, 2, 2), (2, 2), (2,), (2, 2), (2, 2)])


def check_causal_attention():
    def build_graph(Q, K, V):
        return build_cost_and_gradients(compute_attention(Q, K, V, None, None, causal=True), [Q, K, V])

    def compute_cost(Q, K, V):
        scores = np.where(np.tri(3, dtype=bool), Q @ K.swapaxes(2, 3), -np.inf)
        return np.sin(softmax(scores, axis=-1) @ V).sum()

    assert_numba_matches_numpy(build_graph, compute_cost, [(2, 2, 3, 2)] * 3)


def check_cross_entropy():
    def build_graph(logits):
        loss, _ = apply_op(CrossEntropy, [logits, *make_loss_constants()])
        return [loss, T.grad(loss, logits)]

    assert_numba_matches_numpy(build_graph, compute_cross_entropy, [(3, 4)])


def check_softmax_loss():
    def build_graph(x, W, b):
        loss, _, *grads = apply_op(SoftmaxLoss, [x, W, b, *make_loss_constants()])
        return [loss, *grads]

    assert_numba_matches_numpy(build_graph, lambda x, W, b: compute_cross_entropy(x @ W + b), [(3, 2), (2, 4), (4,)])


def check_strided_convolution():
    def build_graph(x, W):
        (output,) = apply_op(Convolution, [x, W], axes=(WindowSpec(size=2, stride=2, before=1),), groups=1)
        return build_cost_and_gradients(output, [x, W])

    def compute_cost(x, W):
        windows = np.pad(x, [(0, 0), (1, 0), (0, 0)]).reshape(2, 2, 2, 2)
        return np.sin(np.einsum("btki,oik->bto", windows, W)).sum()

    assert_numba_matches_numpy(build_graph, compute_cost, [(2, 3, 2), (3, 2, 2)])


def test_fused_operations_match_numpy_on_the_numba_back_end():
    """Compilation dominates the run time. Numba reads NUMBA_OPT on import, so the checks run in a subprocess."""
    run_python(__file__, NUMBA_OPT="0")


if __name__ == "__main__":
    pytensor.config.numba__cache = False  # populating the disk cache increases the run time when the cache is empty
    check_recurrence()
    check_causal_attention()
    check_cross_entropy()
    check_softmax_loss()
    check_strided_convolution()
