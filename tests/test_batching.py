import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnlib.batching import generate_batch, get_minibatches_idx


@given(st.integers(1, 200), st.integers(1, 50), st.booleans())
def test_minibatches_cover_every_row_once(n, size, shuffle):
    batches = get_minibatches_idx(n, size, shuffle)
    assert [index for index, _ in batches] == list(range(math.ceil(n / size)))
    assert all(len(rows) == size for _, rows in batches[:-1])
    row_indices = np.concatenate([rows for _, rows in batches]).tolist()  # iterates over `batches` again
    assert (sorted(row_indices) if shuffle else row_indices) == list(range(n))


def test_each_call_draws_a_new_permutation():
    assert get_minibatches_idx(50, 50, True)[0][1].tolist() != get_minibatches_idx(50, 50, True)[0][1].tolist()


@pytest.mark.parametrize(("n", "size"), [(0, 2), (5, 0), (5, -1)])
def test_non_positive_sizes_raise(n, size):
    with pytest.raises(ValueError, match="must be at least 1"):
        get_minibatches_idx(n, size)


def test_a_fractional_minibatch_size_raises():
    with pytest.raises(TypeError, match="minibatch_size"):
        get_minibatches_idx(5, 2.5)


@given(st.lists(st.integers(0, 12), max_size=4), st.integers(1, 4), st.data())
def test_every_position_is_paired_with_distinct_neighbours_in_its_document(lengths, window, data):
    skip_count = data.draw(st.integers(1, 2 * window))
    documents = np.split(np.arange(2 + sum(lengths)), np.cumsum(lengths, dtype=int))
    batches = list(generate_batch(documents, 3 * skip_count, skip_count, window))
    assert all(len(centers) == 3 * skip_count for centers, _ in batches[:-1])
    centers, contexts = np.hstack(batches)
    for document in documents:
        for center in document:
            neighbours = {other for other in document if 0 < abs(other - center) <= window}
            sampled = contexts[centers == center]
            assert len(sampled) == len(set(sampled) & neighbours) == min(skip_count, len(neighbours))


def test_context_offsets_are_uniform_in_a_long_corpus():
    centers, contexts = np.hstack(list(generate_batch(np.arange(100_000), 1000, 1, 2)))
    assert centers.tolist() == list(range(100_000))
    assert np.bincount(contexts - centers + 2) / 100_000 == pytest.approx([0.25, 0.25, 0, 0.25, 0.25], abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([1, 2], 6, 3, 1), "only 2 positions"), (([1, 2], 5, 2, 1), "multiple"), (([1], 2, 2, 1), "two or more")],
)
def test_invalid_arguments_raise_before_iteration(arguments, message):
    with pytest.raises(ValueError, match=message):
        generate_batch(*arguments)
