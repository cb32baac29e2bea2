"""Tests of the plateau, logging and summary callbacks."""

import csv
import struct
from functools import partial

import numpy as np
import pytest
from support import build_mlp, make_blobs

import nnlib
from nnlib.layers import LSTM, Conv2D, Dense, Embedding, Flatten, Layer, Logistic, MaxPool2D, Sequential, relu
from nnlib.metrics import accuracy
from nnlib.optimizers import by_group, linear_decay, sgd
from nnlib.training import CSVLogger, ReduceOnPlateau, TensorBoard

X, Y = make_blobs()


def test_reduce_on_plateau_reduces_every_learning_rate_after_resuming(tmp_path):
    rates = []
    for epochs in (4, 8):
        model = build_mlp()
        rule = by_group(partial(sgd, learning_rate=0.8), {model[0]: partial(sgd, learning_rate=0.4)})
        plateau = ReduceOnPlateau(2, "loss", factor=0.5, min_rate=0.1, min_delta=100)
        callbacks = [plateau, lambda run: rates.append([float(rate.get_value()) for rate in run.learning_rates])]
        nnlib.fit(model, X, Y, optimizer=rule, epochs=epochs, callbacks=callbacks, checkpoint=tmp_path / "run")
    assert rates == [[0.8, 0.4]] * 2 + [[0.4, 0.2]] * 2 + [[0.2, 0.1]] * 2 + [[0.1, 0.1]] * 2


def test_reduce_on_plateau_raises_for_a_schedule():
    rule = partial(sgd, learning_rate=linear_decay(0.1, 10))
    with pytest.raises(ValueError, match="not schedules"):
        nnlib.fit(build_mlp(), X, Y, optimizer=rule, callbacks=[ReduceOnPlateau(monitor="loss")])


def read_events(directory):
    from tensorboardX.proto.event_pb2 import Event

    for file in sorted(directory.iterdir()):
        data = file.read_bytes()
        while data:
            (length,) = struct.unpack("<Q", data[:8])
            yield Event.FromString(data[12 : 12 + length])
            data = data[16 + length :]


def test_loggers_write_the_history(tmp_path):
    logs = [CSVLogger(tmp_path / "log.csv"), TensorBoard(tmp_path / "board")]
    history = nnlib.fit(build_mlp(), X, Y, epochs=3, metrics={"=1,2": accuracy}, callbacks=logs)
    header, *rows = csv.reader((tmp_path / "log.csv").read_text().splitlines())
    assert header == ["epoch", "loss", "accuracy", "'=1,2"]
    assert np.array(rows, float).T.tolist() == [[1, 2, 3], *history.values()]
    events = read_events(tmp_path / "board")
    losses = {
        event.step: summary_value.simple_value
        for event in events
        for summary_value in event.summary.value
        if summary_value.tag == "loss"
    }
    assert losses == pytest.approx(dict(enumerate(history["loss"], 1)))


def test_a_summary_has_shapes_and_counts():
    model = Sequential(Sequential(Conv2D(1, 2, 3), relu, MaxPool2D()).freeze(), Flatten(), Logistic(18, 3))
    summary = nnlib.summary(model, np.ones((5, 8, 8, 1)))
    assert [(row.kind, *row.shapes, row.parameters) for row in summary.rows] == [
        ("Sequential", (5, 3), 77),
        ("Sequential", (5, 3, 3, 2), 20),
        ("Conv2D", (5, 6, 6, 2), 20),
        ("MaxPool2D", (5, 3, 3, 2), 0),
        ("Flatten", (5, 18), 0),
        ("Logistic", (5, 3), 57),
    ]
    assert str(summary).endswith("77 parameters: 57 trainable, 20 frozen")


def test_a_summary_counts_tied_weights_once_and_escapes_names():
    class Named(Layer):
        def __init__(self):
            embedding = Embedding(5, 2)
            self.parts = {"<b>": embedding, "stack": LSTM(2, 2), "head": Logistic(2, 5, W=embedding.W.T)}

        def apply(self, x, mask=None):
            return Sequential(*self.parts.values())(x, mask)

    summary = nnlib.summary(Named(), [[1, 2, 3]])
    assert summary.trainable == 10 + 40 + 5
    assert "parts.&lt;b&gt;" in summary._repr_html_()


def test_a_model_prints_as_a_tree():
    assert str(Sequential(Sequential(Dense(2, 3, "tanh"), relu), Logistic(3, 2))).splitlines() == [
        "Sequential",
        "  0: Sequential",
        "    0: Dense(n_in=2, n_out=3, activation=tanh)",
        "    1: relu",
        "  1: Logistic(n_in=3, n_out=2)",
    ]
