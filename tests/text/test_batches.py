from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnlib
from nnlib.layers import GRU, Embedding, LastStep, Logistic, Sequential
from nnlib.optimizers import adam
from nnlib.text import Buckets, Lanes, pad


@given(st.integers(1, 100), st.integers(1, 7), st.integers(1, 9))
def test_lanes_are_contiguous_and_predict_every_token_once(n, batch_size, steps):
    ids = np.arange(1, n + 1)
    x, y, mask = (np.hstack(batch_arrays) for batch_arrays in zip(*Lanes(ids, batch_size, steps), strict=True))
    assert x.shape[0] == batch_size
    assert (y[mask].tolist(), x[mask].tolist()) == (ids.tolist(), (ids - 1).tolist())


@given(st.lists(st.integers(0, 300), min_size=1, max_size=60), st.integers(1, 7))
def test_buckets_contain_every_sequence_once_with_few_distinct_shapes(lengths, batch_size):
    buckets = Buckets([[number] * n for number, n in enumerate(lengths)], range(len(lengths)), batch_size)
    order, yielded_labels = buckets.get_row_order(shuffle=True), []
    for arrays, rows, _ in buckets.iter_blocks(order, 0, None):
        x, y, mask = (array[rows] for array in arrays.values())
        assert x.shape[1] in (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)
        assert mask.sum(axis=1).tolist() == [lengths[number] for number in y]
        assert (x == y[:, None])[mask].all()
        yielded_labels.extend(y)
    assert sorted(yielded_labels) == list(range(len(lengths)))
    assert [len(y) for _, y, _ in buckets][:-1] == [batch_size] * (len(buckets) - 1)


@pytest.mark.parametrize("per_step", [False, True])
def test_evaluation_on_buckets_matches_a_padded_array_after_training(per_step):
    rng = np.random.default_rng(0)
    sequences = [rng.integers(0, 2, rng.integers(1, 13)) for _ in range(40)]
    targets = [np.full(len(sequence), sequence[0]) if per_step else sequence[0] for sequence in sequences]
    model = Sequential(Embedding(2, 4), GRU(4, 8), *([] if per_step else [LastStep()]), Logistic(8, 2))
    buckets = Buckets(sequences, targets, batch_size=8)
    history = nnlib.fit(model, buckets, optimizer=partial(adam, learning_rate=0.03), epochs=30, validation=buckets)
    X, mask = pad(sequences)
    full_batch_metrics = nnlib.evaluate(model, X, pad(targets)[0] if per_step else targets, mask=mask)
    assert full_batch_metrics == pytest.approx({"loss": history["val_loss"][-1], "accuracy": 1}, rel=1e-3)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: Lanes([]), ValueError, "one row of ids"),
        (lambda: Lanes("text"), TypeError, "numbers"),
        (lambda: Lanes([1, 2], steps=0), ValueError, "steps"),
        (lambda: Buckets([[1], [2]], [0]), ValueError, "2 sequences but 1 targets"),
        (lambda: Buckets([[1], [2, 3]], [[1], [2]]), ValueError, "Sequence 1 has 2 steps but 1"),
        (lambda: pad([[1, 2, 3]], length=2), ValueError, "at least 3"),
        (lambda: pad([1, 2]), ValueError, "sequences"),
        (lambda: nnlib.fit(Logistic(2, 2), Lanes([1, 0]), batch_size=5), TypeError, "its own"),
    ],
)
def test_invalid_arguments_raise(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call()
