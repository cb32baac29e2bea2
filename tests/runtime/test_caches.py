"""Tests that cached programs never use stale constants, and that their memory usage is bounded."""

import gc
import sys
import weakref

import jax
import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from jax.extend.core import Jaxpr
from pytensor.compile.builders import OpFromGraph

import nnlib
from nnlib.runtime.lru import SizeLimitedCache
from nnlib.runtime.mappings import MappingMonitor
from nnlib.runtime.program import Program


def scale_input(x, factors):
    return x * factors


def scale_in_scan(x, factors):
    return pytensor.scan(lambda row: row * (T.constant(factors) + 1) - row, x, return_updates=False)


def scale_in_composite(x, factors):
    inner = x.type()
    return OpFromGraph([inner], [inner * (T.constant(factors) + 1) - inner])(x)


SCALINGS = pytest.mark.parametrize("scale", [scale_input, scale_in_scan, scale_in_composite])


@SCALINGS
def test_a_new_function_uses_the_current_contents_of_an_array(scale):
    x, factors = T.matrix(), np.array([1.0, 2.0, 3.0])
    nnlib.function([x], scale(x, factors))(np.ones((2, 3)))

    factors[:] = [3, 1, 2]  # PyTensor hashes a constant by its sum
    actual = nnlib.function([x], scale(x, factors))(np.ones((2, 3)))

    np.testing.assert_array_equal(actual, [[3, 1, 2]] * 2)


@SCALINGS
def test_an_existing_function_keeps_its_constants_when_it_compiles_another_shape(scale):
    x, factors = T.matrix(), np.array([4.0, 5.0, 6.0])
    function = nnlib.function([x], scale(x, factors))

    factors[:] = 0

    np.testing.assert_array_equal(function(np.ones((2, 3))), [[4, 5, 6]] * 2)


def test_swapping_the_contents_of_two_arrays_changes_the_program():
    x, first, second = T.vector(), np.array([1.0, 2.0]), np.array([2.0, 1.0])
    nnlib.function([x], x * first - second)([1, 1])

    first[:], second[:] = second.copy(), first.copy()

    np.testing.assert_array_equal(nnlib.function([x], x * first - second)([1, 1]), [1, -1])


def test_cache_keys_that_become_equal_do_not_block_later_functions():
    x = T.vector()
    for _ in range(3):
        offsets = np.array([7.0, 8.0])
        function = nnlib.function([x], x + offsets)
        offsets[:] = [8, 7]

    np.testing.assert_array_equal(function([0, 0]), [7, 8])
    np.testing.assert_array_equal(nnlib.function([x], x + offsets)([0, 0]), [8, 7])


def test_equal_graphs_share_a_program():
    functions = [nnlib.function([x], x * np.arange(3.0)) for x in (T.vector(), T.vector())]

    assert functions[0].program is functions[1].program


def test_evicted_specializations_are_freed_and_recompiled_on_demand(monkeypatch):
    # The cache capacity is sufficient for three small executables.
    monkeypatch.setattr(Program, "_specializations", SizeLimitedCache(31 * 10**6))
    x = T.vector()
    function, references = nnlib.function([x], x.sum()), []

    for length in range(1, 9):
        function(np.ones(length))
        references.append(weakref.ref(function.specialize_program([], [np.ones(length)])))
    gc.collect()

    assert [reference() is not None for reference in references] == [False] * 5 + [True] * 3
    assert function(np.ones(1)) == 1


def test_eviction_clears_library_traces_and_preserves_user_traces(monkeypatch):
    def count_traces():
        gc.collect()
        return sum(type(value) is Jaxpr for value in gc.get_referrers(Jaxpr))

    monkeypatch.setattr(Program, "_specializations", SizeLimitedCache(0))
    monkeypatch.setattr("nnlib.runtime.program._EVICTIONS_PER_CLEAR", 1)
    x, factors = T.vector(), [2]
    function, scale = nnlib.function([x], T.tanh(x * x + x).sum()), jax.jit(lambda value: value * factors[0])
    scale(1.0)
    factors[0] = 3  # `scale` reads the new `factors[0]` only if it is retraced

    trace_counts = []
    for lengths in (range(1, 4), range(4, 9)):
        for length in lengths:
            function(np.ones(length))
        trace_counts.append(count_traces())

    assert trace_counts[1] <= trace_counts[0]
    assert scale(1.0) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux reports memory mappings.")
def test_programs_are_evicted_near_the_limit_on_memory_mappings(monkeypatch):
    monkeypatch.setattr(Program, "_specializations", SizeLimitedCache(2**31))
    x = T.vector()
    function = nnlib.function([x], T.exp(x).sum())
    function(np.ones(1))
    reference = weakref.ref(function.specialize_program([], [np.ones(1)]))
    monkeypatch.setattr(Program, "_mapping_monitor", MappingMonitor())
    monkeypatch.setattr("nnlib.runtime.mappings._RESERVED_COUNT", 2**31)

    assert function(np.zeros(2)) == 2
    assert reference() is None
