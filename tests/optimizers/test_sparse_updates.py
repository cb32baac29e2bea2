"""Tests of sparse updates of embedding matrices."""

from functools import cache, partial

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import draw_normal

import nnlib
from nnlib.ops.sparse_gradients import get_scatter_node, get_sparse_gradient
from nnlib.optimizers import adagrad, adam, clip_by_global_norm, clip_by_value, make_updates, sgd

INITIAL_WEIGHTS = draw_normal(20, 3)
RULES = {
    "sgd": partial(sgd, learning_rate=0.1),
    "adagrad": partial(adagrad, learning_rate=0.1),
    "norm": lambda params, grads: adagrad(params, clip_by_global_norm(grads, 0.5)[0], 0.1),
    "value": lambda params, grads: sgd(params, clip_by_value(grads, 0.5), 0.1),
    "adam": lambda params, grads: adam(params, clip_by_global_norm(grads, 0.5)[0]),
    "decay": partial(sgd, weight_decay=0.1),
}


@cache
def compile_step(rule, is_sparse):
    """Return an embedding matrix, its updates under `rule`, and a compiled training step with two lookups.

    The lookups use indexing if `is_sparse` is true, and one-hot matrix products otherwise.
    """
    table, ids = nnlib.shared(INITIAL_WEIGHTS), T.lmatrix()
    gather_rows = table.__getitem__ if is_sparse else lambda ids: T.dot(T.eye(20, dtype="float32")[ids], table)
    cost = (gather_rows(ids) ** 2).sum() + T.sin(gather_rows(ids[0])).sum()
    updates = RULES[rule]([table], T.grad(cost, [table]))
    return table, updates, nnlib.function([ids], updates=updates)


@pytest.mark.parametrize("rule", RULES)
@given(arrays("int64", (3, 2, 4), elements=st.integers(-20, 19)))
def test_row_updates_equal_dense_updates(rule, batches):
    tables = []
    for is_sparse in (True, False):
        table, updates, train = compile_step(rule, is_sparse)
        for variable in updates:
            variable.set_value(INITIAL_WEIGHTS if variable is table else 0 * variable.get_value())
        for ids in batches:
            train(ids)
        tables.append(table.get_value())
    np.testing.assert_allclose(*tables, atol=1e-4)


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "norm", "value"])
def test_only_indexed_rows_are_written(rule):
    table, updates, _ = compile_step(rule, True)
    assert all(get_scatter_node(new).inputs[0] is old for old, new in updates.items() if old.ndim == table.ndim)


@pytest.mark.parametrize("invalid_id", [20, -21, 2**32 + 1])
def test_an_invalid_id_changes_no_row(invalid_id):
    table, _, train = compile_step("sgd", True)
    table.set_value(INITIAL_WEIGHTS)
    with pytest.raises(IndexError, match=f"Index {invalid_id} .* size 20"):
        train([[0, 1, 2, 3], [4, 5, 6, invalid_id]])
    np.testing.assert_array_equal(table.get_value(), INITIAL_WEIGHTS)


def test_a_manual_sparse_update_sums_duplicate_ids_and_is_checked():
    table, ids, increment = nnlib.shared(np.zeros((3, 1), "float32")), T.lvector(), T.fscalar()
    add = nnlib.function([ids, increment], updates={table: T.inc_subtensor(table[ids], increment)})
    add([0, 0, 2], 1)
    with pytest.raises(FloatingPointError):
        add([1, 1, 1], np.inf)
    assert table.get_value().ravel().tolist() == [2, 0, 1]


def test_duplicate_gradients_are_summed_before_rounding_into_the_weights():
    table = nnlib.shared([[1.0], [1.0]])
    cost = table[np.zeros(4096, int)].mean()
    nnlib.function([], updates=sgd([table], [T.grad(cost, table)], 1e-5))()
    np.testing.assert_allclose(1 - table.get_value(), [[1e-5], [0]], atol=1e-7)


@pytest.mark.usefixtures("use_python_linker")
@pytest.mark.parametrize("compiler", [nnlib.function, pytensor.function], ids=["nnlib", "pytensor"])
@pytest.mark.parametrize("rows", [7, 50_000])
def test_duplicate_ids_are_summed_at_one_index(compiler, rows):
    table, ids = nnlib.shared(np.zeros((rows, 1), "float32")), T.lvector()
    sums = compiler([ids], get_sparse_gradient(T.grad(table[ids].sum(), table)).values)
    assert sorted(sums([5, -1, 2, 2, rows - 1, 2]).ravel()) == [0, 0, 0, 1, 2, 3]


def test_a_duplicated_row_with_infinity_is_updated_once():
    def apply_projected_step(p, g, lr, t):
        return [T.minimum(p - lr * g, 0.5)]

    table = nnlib.shared([[-np.inf, 4.0], [0.0, 0.0]])
    grad = T.grad(T.exp(table[[0, 0, 0]]).sum(), table)
    updates = make_updates(apply_projected_step, [table], [grad], 1e-3, rests_without_gradient=True, keeps_finite=True)
    nnlib.function([], updates=updates)()
    assert table.get_value().tolist() == [[-np.inf, 0.5], [0, 0]]
