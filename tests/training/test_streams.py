import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import build_mlp, flatten_weights, make_blobs

import nnlib
from nnlib.columns import ColumnSelector
from nnlib.training.data import Stream

X, Y = make_blobs(303)


def generate_batches():
    """Yield minibatches of 4 rows that reuse one buffer."""
    buffer = np.empty((4, 4), "float32")
    for start in range(0, len(X), 4):
        rows = len(X[start : start + 4])
        buffer[:rows] = X[start : start + 4]
        yield buffer[:rows], Y[start : start + 4]


def train_model(*data, **settings):
    nnlib.seed(0)
    model = build_mlp(0.2)
    return nnlib.fit(model, *data, shuffle=False, **settings), flatten_weights(model)


@pytest.mark.parametrize(
    "source", [generate_batches, [[x.copy(), y] for x, y in generate_batches()]], ids=["function", "list"]
)
def test_training_and_validation_on_an_iterable_match_arrays(source):
    history, result = train_model(source, epochs=2, validation=source)
    expected_history, expected = train_model(X, Y, batch_size=4, epochs=2, validation=(X, Y))
    np.testing.assert_allclose(result, expected, atol=1e-5)
    np.testing.assert_allclose(list(history.values()), list(expected_history.values()), atol=1e-5)


def test_a_tuple_of_two_batches_is_not_read_as_x_and_y():
    history, _ = train_model(X[:4], Y[:4], batch_size=4, validation=((X[:4], Y[:4]), (X[4:8], Y[4:8])))
    expected, _ = train_model(X[:4], Y[:4], batch_size=4, validation=(X[:8], Y[:8]))
    assert history["val_loss"] == pytest.approx(expected["val_loss"])


def test_a_resumed_run_skips_consumed_batches(tmp_path):
    train_model(generate_batches, epochs=2, max_steps=76 + 70, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(
        train_model(generate_batches, epochs=2, checkpoint=tmp_path / "run")[1],
        train_model(generate_batches, epochs=2)[1],
    )


def test_an_infinite_iterator_stops_at_max_steps():
    steps = []
    train_model(itertools.repeat((X[:4], Y[:4])), max_steps=150, callbacks=[lambda run: steps.append(run.step)])
    assert steps == [150]


def test_training_on_a_torch_data_loader_matches_a_generator(torch):
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), 4)
    np.testing.assert_array_equal(train_model(loader)[1], train_model(generate_batches)[1])


def test_the_next_block_is_prefetched_before_callbacks_run():
    batch_reads, read_counts = [], []

    class Recorder(nnlib.training.Callback):
        every = 1

        def on_steps(self, run):
            read_counts.append(len(batch_reads))

    train_model((batch_reads.append(1) or (X[:4], Y[:4]) for _ in range(200)), max_steps=1, callbacks=[Recorder()])
    assert read_counts == [128]


@given(st.lists(st.integers(1, 3), min_size=1, max_size=150), st.integers(0, 150))
def test_iter_blocks_yields_each_batch_once_from_any_start_step(sizes, first):
    stream = Stream([(np.full(size, index), np.zeros(size)) for index, size in enumerate(sizes)], ColumnSelector())
    actual = [
        (arrays["X"][row], size) for arrays, rows, size in stream.iter_blocks(None, first, None) for row in rows[::size]
    ]
    assert actual == list(enumerate(sizes))[first:]


def generate_batches_then_raise():
    yield from itertools.repeat((X[:4], Y[:4]), 100)
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("source", "error_type", "message"),
    [
        (generate_batches(), TypeError, "only once"),
        ([], ValueError, "no batches"),
        ([X], TypeError, "Y, the labels"),
        (generate_batches_then_raise, OSError, "the disk is gone"),
    ],
)
def test_an_invalid_iterable_raises(source, error_type, message):
    with pytest.raises(error_type, match=message):
        train_model(source, epochs=2)
