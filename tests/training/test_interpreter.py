from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from pytensor.scan.utils import until
from support import draw_normal

import nnlib
from nnlib.layers import LSTM
from nnlib.training.interpreter import Interpreter

scan = partial(pytensor.scan, return_updates=False)


def build_second_order_recurrence(x):
    return scan(lambda row, a, b: T.tanh(row + a * b), [x], [{"initial": x[:2], "taps": [-2, -1]}])


GRAPHS = {
    "LSTM": lambda x: LSTM(6, 2)(x[None]),
    "taps": build_second_order_recurrence,
    "gradient of a scan": lambda x: T.grad(build_second_order_recurrence(x).sum(), x),
    "until": lambda x: scan(lambda total: (total + x[0], until(abs(total).max() > 1)), None, x[0], n_steps=9)[-1],
    "sparse product": lambda x: (x * T.eq(T.arange(5), 3)[:, None]) @ x.T,
    "elementwise": lambda x: T.softplus(x.T) / x.sum() + T.ones_like(x.T),
}


@pytest.mark.parametrize("build_graph", GRAPHS.values(), ids=GRAPHS)
def test_full_and_partial_evaluation_match_a_compiled_function(build_graph):
    x, array = T.fmatrix(), draw_normal(5, 6)
    output = build_graph(x)
    expected = nnlib.function([x], output, training=False)(array)
    interpreter = Interpreter([(x, array)], lambda variable: variable.get_value())

    corner, actual = interpreter.evaluate_corner(output), interpreter.evaluate(output)

    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_allclose(corner, expected[(slice(4),) * expected.ndim], atol=1e-5)
