import gc
import json
import signal
import sys
import time
from functools import partial

import numpy as np
import pytest
from support import build_mlp, flatten_weights, make_blobs, run_code

import nnlib
from nnlib.layers import Logistic, Sequential
from nnlib.optimizers import adam, cosine_decay, sgd
from nnlib.training import Callback, EarlyStopping

X, Y = make_blobs(50)


def train_model(seed=0, **settings):
    nnlib.seed(seed)
    model = build_mlp(dropout=0.3)
    settings = {"optimizer": partial(adam, learning_rate=0.05), "epochs": 4, "batch_size": 16, **settings}
    history = nnlib.fit(model, X, Y, validation=make_blobs(16, seed=1), **settings)
    return flatten_weights(model).tolist(), history


def test_resuming_in_a_new_process_matches_an_uninterrupted_run(tmp_path):
    code = f"""
        import functools, json, nnlib, support
        from nnlib.optimizers import adam, cosine_decay
        model = support.build_mlp(dropout=0.3)  # unseeded: all must come from the file
        optimizer = functools.partial(adam, learning_rate=cosine_decay(0.1, 10))
        history = nnlib.fit(model, *support.make_blobs(50), validation=support.make_blobs(16, seed=1),
                            optimizer=optimizer, epochs=4, batch_size=16, max_steps=10, device="cpu",
                            checkpoint={str(tmp_path / "run")!r})
        print(json.dumps([support.flatten_weights(model).tolist(), history]))
    """
    optimizer = partial(adam, learning_rate=cosine_decay(0.1, 10))
    train_model(optimizer=optimizer, max_steps=5, device="cpu", checkpoint=tmp_path / "run")
    assert tuple(json.loads(run_code(code))) == train_model(optimizer=optimizer, max_steps=10, device="cpu")


class InterruptAtStep(Callback):
    every = 1

    def __init__(self, step):
        self.step = step

    def on_steps(self, run):
        if run.step == self.step:
            raise KeyboardInterrupt


def halve_rate(run):
    run.learning_rate.set_value(run.learning_rate.get_value() / 2)


@pytest.mark.parametrize("every", [None, 1, 3])
@pytest.mark.parametrize("step", [1, 4, 5, 11])
def test_a_run_that_was_interrupted_resumes_exactly(tmp_path, step, every):
    expected = train_model(callbacks=[halve_rate, EarlyStopping(1, min_delta=0.1)], epochs=9)
    assert 3 <= len(expected[1]["loss"]) < 9
    settings = {"checkpoint": tmp_path / "run", "checkpoint_every": every, "epochs": 9}
    with pytest.raises(KeyboardInterrupt):
        train_model(callbacks=[halve_rate, EarlyStopping(1, min_delta=0.1), InterruptAtStep(step)], **settings)
    for _ in range(2):  # the second call resumes a completed run
        assert train_model(seed=9, callbacks=[halve_rate, EarlyStopping(1, min_delta=0.1)], **settings) == expected


def test_keyboard_interrupt_during_garbage_collection_is_propagated():
    def send_sigint(*_):
        gc.callbacks.remove(send_sigint)
        signal.raise_signal(signal.SIGINT)

    def generate_batches_with_gc():
        gc.callbacks.append(send_sigint)
        gc.collect(0)
        for _ in range(500):
            time.sleep(0.01)
        yield X, Y

    hook, handler = sys.unraisablehook, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            nnlib.fit(build_mlp(), generate_batches_with_gc)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert sys.unraisablehook is hook


def test_a_finished_run_can_be_extended_and_loaded(tmp_path):
    train_model(epochs=2, checkpoint=tmp_path / "run")
    assert train_model(seed=9, checkpoint=tmp_path / "run") == train_model()
    assert flatten_weights(nnlib.load(tmp_path / "run")).tolist() == train_model()[0]


def test_a_new_learning_rate_takes_effect_on_resuming(tmp_path):
    initial_weights, _ = train_model(epochs=1, checkpoint=tmp_path / "run")
    assert train_model(optimizer=partial(adam, learning_rate=0), checkpoint=tmp_path / "run")[0] == initial_weights


def test_a_model_that_cannot_be_saved_can_still_resume(tmp_path):
    models = [Sequential(lambda x: 2 * x, Logistic(4, 3)) for _ in range(2)]
    for model in models:
        nnlib.fit(model, X, Y, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(*map(flatten_weights, models))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": Logistic(4, 3)}, "another architecture"),
        ({"optimizer": sgd}, "optimizer"),
        ({"batch_size": 5}, "batch_size was 32, but now it is 5"),
        ({"Y": np.append(Y[:-1], (Y[-1] + 1) % 3)}, "data was"),
        ({"model": build_mlp(dropout=0.5)}, "another architecture"),
        ({"optimizer": nnlib.optimizers.adamw}, "optimizer or clip_norm computed something else"),
    ],
)
def test_the_checkpoint_of_another_run_raises_and_is_not_modified(tmp_path, change, message):
    nnlib.fit(build_mlp(), X, Y, checkpoint=tmp_path / "run")
    settings = {"model": build_mlp(), "X": X, "Y": Y, "checkpoint": tmp_path / "run", **change}
    file, initial_weights = (tmp_path / "run").read_bytes(), flatten_weights(settings["model"])
    with pytest.raises(ValueError, match=message):
        nnlib.fit(**settings)
    assert (tmp_path / "run").read_bytes() == file
    np.testing.assert_array_equal(flatten_weights(settings["model"]), initial_weights)


def test_a_saved_model_is_not_overwritten_by_a_checkpoint(tmp_path):
    nnlib.save(build_mlp(), tmp_path / "model")
    with pytest.raises(ValueError, match="not a checkpoint"):
        nnlib.fit(build_mlp(), X, Y, checkpoint=tmp_path / "model")


def test_a_run_that_a_callback_stopped_resumes_without_that_callback(tmp_path):
    train_model(callbacks=[lambda run: run.stop()], checkpoint=tmp_path / "run")
    assert train_model(seed=9, checkpoint=tmp_path / "run") == train_model()


def test_a_scalar_that_a_callback_changes_is_restored(tmp_path):
    def train_with_annealing(**settings):
        beta = nnlib.shared(0.0)
        raise_beta = [lambda run: beta.set_value(beta.get_value() + 1)]
        return train_model(penalty=lambda output: beta * output[:, 0].mean(), callbacks=raise_beta, **settings)

    train_with_annealing(epochs=2, checkpoint=tmp_path / "run")
    assert train_with_annealing(checkpoint=tmp_path / "run") == train_with_annealing()
