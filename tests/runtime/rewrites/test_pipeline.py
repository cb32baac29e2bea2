"""Tests that performance and numerical stability rewrites preserve a graph's values and runtime checks."""

import numpy as np
import pytensor.tensor as T
import pytest
from differential import Inputs, assert_same_array, build_scan, run_reference
from pytensor.gradient import pushforward
from scipy.special import expit, log_expit
from support import draw_normal

import nnlib

X = draw_normal(4, 3, dtype="float64")


def test_pushforward_through_scan_matches_finite_differences():
    x, weights = T.tensor(shape=X.shape), nnlib.shared(X[:3])
    final_state = build_scan(lambda row, h, W: T.tanh(W @ (row + h)), [x], [nnlib.shared(X[0])], [weights])[-1]
    function = nnlib.function([x], [final_state, pushforward(final_state, x, T.ones_like(x))])
    expected = (function(X + 1e-6)[0] - function(X - 1e-6)[0]) / 2e-6
    np.testing.assert_allclose(function(X)[1], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("select", "dtype"),
    [
        (lambda p: p, "float32"),
        (lambda p: p[:, 0], "float64"),
        (lambda p: p.flatten(), "float32"),
        (lambda p: p.T, "float64"),
        (lambda p: p[np.arange(5), 0], "float32"),
    ],
)
def test_a_manual_binary_cross_entropy_is_finite_for_saturated_logits(select, dtype):
    values, targets = np.array([[1], [18], [-900], [900], [40]], dtype), np.array([[1], [1], [1], [0], [0.25]], dtype)
    logits, t = T.matrix(dtype=dtype), select(targets)
    p = select(T.sigmoid(logits))
    cost = -(t * T.log(p) + (1 - t) * T.log(1 - p)).mean()
    loss, gradient = nnlib.function([logits], [cost, T.grad(cost, logits)])(values)
    np.testing.assert_allclose(loss, -(targets * log_expit(values) + (1 - targets) * log_expit(-values)).mean(), 1e-6)
    np.testing.assert_allclose(gradient, (expit(values) - targets) / 5, atol=1e-6)


def test_a_scan_with_loop_invariant_states_preserves_all_steps():
    inputs = Inputs()
    x, weight = inputs.add_input(X), inputs.add_input(2.0)
    outputs = [
        build_scan(
            lambda first_tap, second_tap, w: w + 1, [], [{"initial": x[0], "taps": [-3, -1]}], [weight], n_steps=5
        ),
        build_scan(lambda row, first_tap, second_tap: T.sin(row), [x], [{"initial": x[:3], "taps": [-3, -1]}]),
        build_scan(lambda row, state: T.cos(row), [x], [x[0]]),
    ]
    actual = nnlib.function(list(inputs), outputs)(*inputs.values())
    for pair in zip(actual, run_reference(inputs, outputs), strict=True):
        assert_same_array(*pair, 1e-12)


def test_a_division_by_another_sigmoid_is_not_cancelled():
    inputs = Inputs()
    x = inputs.add_input(X)
    p = T.sigmoid(x)
    output = (x / p[::-1] + x / (1 - T.sigmoid(2 * x)) + 1) * p * (1 - p)
    assert_same_array(nnlib.function([x], output)(X), run_reference(inputs, output), 1e-12)


def test_values_computed_from_the_cumsum_of_a_mask_have_64_bits():
    def compute_values(x):
        counts = (x > 0).cumsum()
        return [counts, counts - 1, counts[-1], counts.max(), x[counts - 1], (counts[::-1] * (x > 0)).sum()]

    x, data = T.vector(), np.tile([1.0, -1.0, 2.0], 200)
    for actual, expected in zip(nnlib.function([x], compute_values(x))(data), compute_values(data), strict=True):
        assert_same_array(actual, expected, 0)


def test_a_cumsum_that_is_stored_in_a_narrow_array_raises_on_overflow():
    x = T.bvector()
    function = nnlib.function([x], x[1:].set(x[1:].cumsum()))
    assert function([1, 2, 3]).tolist() == [1, 2, 5]
    with pytest.raises(OverflowError, match="int8"):
        function([1, 100, 100])


@pytest.mark.parametrize(
    "build_graph",
    [
        lambda x, i: x[:2][i[0] - 1],
        lambda x, i: x[1:][-4],
        lambda x, i: T.zeros(x.shape)[i],
        lambda x, i: x[i].set(1)[i],
        lambda x, i: x[i].inc(0),
        lambda x, i: x[None][i[0]],
        lambda x, i: x[None][i],
        lambda x, i: x[T.arange(x.shape[0] + 1)],
        lambda x, i: T.vectorize(lambda row, index: row[index], "(n),()->()")(x[:2], i),
        lambda x, i: build_scan(lambda row, h: h + row, [x[:0]], [x[0]])[-1],
    ],
)
def test_an_index_out_of_range_raises_after_rewriting(build_graph):
    x, i = T.matrix(), T.lvector()
    with pytest.raises(IndexError):
        nnlib.function([x, i], build_graph(x, i))(X, [4, 0])
