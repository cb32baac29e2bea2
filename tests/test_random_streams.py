import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from scipy import stats

import nnlib


def test_samples_match_their_distributions():
    streams, size = nnlib.RandomStreams(0), (5000,)
    draws = [streams.uniform(size, -1, 3), streams.normal(size, 2, 3), streams.binomial(size, 1, 0.2, dtype="float32")]

    uniform, normal, binomial = nnlib.function([], draws)()

    assert stats.kstest(uniform, stats.uniform(-1, 4).cdf).pvalue > 1e-3
    assert stats.kstest(normal, stats.norm(2, 3).cdf).pvalue > 1e-3
    assert binomial.dtype == "float32"
    assert stats.binomtest(int(binomial.sum()), 5000, 0.2).pvalue > 1e-3


@pytest.mark.filterwarnings("ignore:Scan return signature")
def test_samples_differ_across_calls_and_scan_steps_and_repeat_after_reseeding():
    streams = nnlib.RandomStreams(1)
    draws, updates = pytensor.scan(lambda: streams.uniform((2,)), n_steps=3)
    function = nnlib.function([], draws, updates=updates)

    first, second = function(), function()
    streams.seed(1)

    assert len(np.unique([first, second])) == 12
    np.testing.assert_array_equal(function(), first)


def test_samples_are_disconnected_from_gradients():
    p = T.vector()
    mask = nnlib.RandomStreams(2).binomial(p=p, dtype="float64")

    actual, expected = nnlib.function([p], [T.grad((mask * p).sum(), p), mask])(np.full(20, 0.5))

    np.testing.assert_array_equal(actual, expected)
