import tracemalloc

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import build_mlp, compile_training_step, draw_normal, flatten_weights, make_blobs

import nnlib
from nnlib.batching import get_minibatches_idx
from nnlib.layers import Logistic
from nnlib.optimizers import adadelta


@given(st.integers(1, 3000), st.sampled_from([1, 3]), st.booleans())
def test_every_row_is_visited_once_in_order(n, batch_size, shuffle):
    x = T.lvector()
    nnlib.seed(n)
    rows, sums = nnlib.function([x], [x, x.sum()]).epoch(np.arange(n), batch_size=batch_size, shuffle=shuffle)
    nnlib.seed(n)
    batches = [rows for _, rows in get_minibatches_idx(n, batch_size, shuffle)]
    assert rows.tolist() == np.concatenate(batches).tolist()
    assert sums.tolist() == [rows.sum() for rows in batches]


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: build_mlp(dropout=0.3),
        lambda: Logistic(20, 3),
        lambda: Logistic(20, 3, W=pytensor.shared(draw_normal(20, 3))),
    ],
    ids=["dropout", "narrow", "plain variable"],
)
def test_epoch_matches_sequential_single_steps(make_model):
    results = []
    for uses_epoch in (True, False):
        nnlib.seed(1)
        model = make_model()
        train, (X, Y) = compile_training_step(model, adadelta), make_blobs(50, len(model.params[0].get_value()))
        costs = []
        for _ in range(2):
            if uses_epoch:
                costs.extend(train.epoch(X, Y, batch_size=8, shuffle=True))
            else:
                costs.extend(train(X[rows], Y[rows]) for _, rows in get_minibatches_idx(50, 8, shuffle=True))
        results.append([*costs, *flatten_weights(model)])
    np.testing.assert_allclose(*results, atol=1e-5)


def test_per_row_outputs_are_concatenated_and_others_are_stacked():
    x, scale = T.matrix(), T.scalar()
    f = nnlib.function([x, scale], {"rows": x * scale, "columns": x.sum(axis=0), "flipped": x.T})
    X = draw_normal(5, 2, dtype="float64")
    results = f.epoch(X, 3, batch_size=2)
    np.testing.assert_allclose(results["rows"], 3 * X)
    np.testing.assert_allclose(results["columns"], [X[:2].sum(0), X[2:4].sum(0), X[4]])
    assert [batch.shape for batch in results["flipped"]] == [(2, 2), (2, 2), (2, 1)]


def test_an_epoch_reads_data_that_was_modified_in_place():
    x, X, factor = T.vector(), np.ones(100), pytensor.shared(np.ones(1))
    total = nnlib.function([x], x.sum() * factor[0])
    assert total.epoch(X, batch_size=10).sum() == 100
    X *= 2
    factor.get_value(borrow=True)[0] = 3
    assert total.epoch(X, batch_size=10).sum() == 600


@pytest.mark.parametrize("is_pytensor_shared", [False, True])
@pytest.mark.parametrize(("row", "step"), [(0, 1), (29, 4), (49, 7)])
def test_nan_aborts_the_epoch_and_preserves_earlier_updates(row, step, is_pytensor_shared):
    X, Y = make_blobs(50)
    reference_model, aborted_model = (
        Logistic(4, 3, W=pytensor.shared(draw_normal(4, 3)) if is_pytensor_shared else draw_normal(4, 3))
        for _ in range(2)
    )
    if step > 1:
        compile_training_step(reference_model).epoch(X[: 8 * (step - 1)], Y[: 8 * (step - 1)], batch_size=8)
    X[row, 1] = np.nan
    with pytest.raises(FloatingPointError, match=f"Step {step} was not applied") as exception_info:
        compile_training_step(aborted_model).epoch(X, Y, batch_size=8)
    assert str(row) in exception_info.value.__notes__[0]
    np.testing.assert_allclose(flatten_weights(aborted_model), flatten_weights(reference_model), atol=1e-6)


def test_a_memory_mapped_array_is_read_in_chunks(tmp_path):
    X = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", "float64", (50_000, 1000))  # a sparse file of 400 MB
    X[::5000, 0] = 1
    x = T.fmatrix()
    total = nnlib.function([x], x.sum(), device="cpu")  # on a GPU, `epoch` prefetches several larger chunks
    total.epoch(X[:200], batch_size=100)
    tracemalloc.start()
    try:
        assert total.epoch(X, batch_size=100, shuffle=True).sum() == 10
        assert tracemalloc.get_traced_memory()[1] < X.nbytes / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("batch_size", [0, -1])
def test_a_non_positive_batch_size_raises(batch_size):
    with pytest.raises(ValueError, match="batch_size"):
        compile_training_step(build_mlp()).epoch(*make_blobs(), batch_size=batch_size)


def test_an_unknown_keyword_raises():
    with pytest.raises(TypeError, match="shufle"):
        compile_training_step(build_mlp()).epoch(*make_blobs(), batch_size=8, shufle=True)
