"""Tests that concurrent calls from multiple threads are serializable."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest

import nnlib

pytestmark = pytest.mark.multicore


@pytest.mark.parametrize("make_shared", [nnlib.shared, pytensor.shared])
def test_concurrent_steps_epochs_and_reads_lose_no_update(make_shared):
    counter, x = make_shared(np.zeros(1000, "float32")), T.fvector()
    increment = nnlib.function([], updates={counter: counter + 1})
    add = nnlib.function([x], updates={counter: counter + x.sum()})
    read = nnlib.function([], counter.max() - counter.min())
    tasks = [increment, lambda: add.epoch([1, 1, 1], batch_size=1), read, lambda: np.ptp(counter.get_value())] * 150

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda task: task(), tasks))

    np.testing.assert_array_equal(counter.get_value(), 600)
    assert results[2::4] == results[3::4] == [0] * 150
    assert (increment.steps, add.steps) == (150, 450)
