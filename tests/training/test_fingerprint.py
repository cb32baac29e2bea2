"""Tests that a checkpoint resumes only the run that wrote it, regardless of how the run's graph is built."""

import itertools
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytensor.tensor as T
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import build_mlp, flatten_weights, make_blobs

import nnlib
from nnlib.costs import softmax_cross_entropy, squared_error
from nnlib.layers import GRU, BatchNorm, Dense, Dropout, Embedding, LastStep, Layer, Logistic, Sequential
from nnlib.ops import random
from nnlib.optimizers import adadelta, adam, adamw, by_group, clip_by_value, cosine_decay, muon, sgd
from nnlib.text import Buckets
from nnlib.training import Callback, fingerprint, fitting

X, Y = make_blobs(32)
OTHER_Y = np.append(Y[:-1], (Y[-1] + 1) % 3)
IDS = np.arange(160).reshape(32, 5) % 7

pytestmark = pytest.mark.filterwarnings("error:fit resumes from the checkpoint without verifying")


def fit_model(checkpoint, model=build_mlp, X=X, Y=Y, **settings):
    model = model()
    return model, nnlib.fit(model, X, Y, checkpoint=checkpoint, **settings)


@pytest.fixture
def open_checkpoint(tmp_path, monkeypatch):
    """Return `fit_model` bound to one checkpoint path. Training steps are skipped to avoid XLA compilation."""
    monkeypatch.setattr(fitting.Trainer, "run_epochs", lambda self, *_: self.checkpoint.restore_state())
    return partial(fit_model, tmp_path / "run")


def make_loss_settings(**settings):
    return {"loss": partial(softmax_cross_entropy, **settings)}


def make_rule_settings(rule, **settings):
    return {"optimizer": lambda params, grads: rule(params, grads, **settings)}


def make_layer_settings(layer):
    return {"model": lambda: Sequential(Dense(4, 4), layer, Logistic(4, 3))}


def make_many_class_settings(class_weights):
    return {
        "model": lambda: Logistic(4, 300),
        "Y": np.append(Y[1:], 299),
        **make_loss_settings(class_weights=class_weights),
    }


def make_embedding_settings(**settings):
    return {"model": lambda: Sequential(Embedding(7, 2), Logistic(2, 7)), "X": IDS, "Y": IDS, **settings}


def make_group_settings(momentum):
    return {"optimizer": lambda p, g: by_group(sgd, {p[-1]: partial(sgd, momentum=momentum)})(p, g)}


def make_noise_settings(std):
    return make_layer_settings(lambda x: x + nnlib.RandomStreams(0).normal(x.shape, std=std, dtype="float32"))


def build_partly_frozen_model():
    model = build_mlp()
    model[0].freeze()
    return model


class Difference(Logistic):
    def apply(self, x, mask=None):
        return super().apply(x["a"] - x["b"])


CHANGES = {
    "label_smoothing": (
        make_loss_settings(label_smoothing=0.1),
        make_loss_settings(label_smoothing=0.11),
        "'loss' differs",
    ),
    "one weight of 300": (
        make_many_class_settings(None),
        make_many_class_settings({123: 1.5}),
        "'loss over all labels'",
    ),
    "penalty": ({}, {"penalty": lambda output: 1e-8 * output.sum()}, "'penalty'"),
    "metric": (*({"metrics": {"m": lambda p, y, n=n: (p**n).mean()}} for n in (2, 3)), "'m'"),
    "lambda layer": (make_layer_settings(lambda x: 2 * x), make_layer_settings(lambda x: 2.01 * x), "'output'"),
    "dropout in a lambda": (
        make_layer_settings(lambda x: Dropout(0.1)(x)),
        make_layer_settings(lambda x: Dropout(0.2)(x)),
        "'output'",
    ),
    "noise": (make_noise_settings(0.1), make_noise_settings(0.2), "'output'"),
    "weight_decay": ({}, make_rule_settings(adam, weight_decay=1e-8), "optimizer"),
    "decoupled weight_decay": (
        make_rule_settings(adamw, weight_decay=1e-5),
        make_rule_settings(adamw, weight_decay=2e-5),
        "optimizer",
    ),
    "beta2": ({}, make_rule_settings(adam, beta2=0.998), "optimizer"),
    "epsilon": ({}, make_rule_settings(adam, epsilon=1e-7), "optimizer"),
    "adadelta's epsilon": (make_rule_settings(adadelta), make_rule_settings(adadelta, epsilon=1e-7), "optimizer"),
    "nesterov": (
        make_rule_settings(sgd, momentum=0.9),
        make_rule_settings(sgd, momentum=0.9, nesterov=True),
        "optimizer",
    ),
    "muon": (make_rule_settings(muon), make_rule_settings(muon, iterations=4), "optimizer"),
    "group": (make_group_settings(0.9), make_group_settings(0.8), "'layers.2.b'"),
    "clip_norm": ({"clip_norm": 100}, {"clip_norm": 101}, "clip_norm"),
    "clip_by_value": ({}, {"optimizer": lambda p, g: adam(p, clip_by_value(g, 50))}, "optimizer"),
    "sparse clip_norm": (*(make_embedding_settings(optimizer=sgd, clip_norm=norm) for norm in (1, 2)), "clip_norm"),
    "frozen layer": ({"optimizer": sgd}, {"optimizer": sgd, "model": build_partly_frozen_model}, "'layers.0.W'"),
    "mask": ({"mask": np.ones(32)}, {"mask": np.arange(32) > 0}, "mask had"),
    "large integers": (*({"Y": np.full((32, 3), 2**30 + n), "loss": squared_error} for n in (0, 1)), "Y had"),
    "swapped inputs": (*({"model": lambda: Difference(4, 3), "X": {a: X, b: -X}} for a, b in ("ab", "ba")), "X.'a'"),
    "Buckets": (
        *(make_embedding_settings(X=Buckets(list(IDS), list(targets)), Y=None) for targets in (IDS, IDS[::-1])),
        "Y had",
    ),
}


@pytest.mark.parametrize(("first", "second", "message"), CHANGES.values(), ids=CHANGES)
def test_only_an_unchanged_run_resumes(open_checkpoint, first, second, message):
    open_checkpoint(**first)

    open_checkpoint(**first)
    with pytest.raises(ValueError, match=f"is from a run whose .*{message}"):
        open_checkpoint(**second)


def compute_cross_entropy(probabilities, labels):
    return -T.log(probabilities[T.arange(labels.shape[0]), labels]).mean()


def apply_dense_sgd(params, grads):
    return sgd(params, [1 * grad for grad in grads])


EQUIVALENT_SETTINGS = {
    "loss": ({}, {"loss": compute_cross_entropy}),
    "layer": (make_layer_settings(lambda x: T.tanh(x)), make_layer_settings(lambda x: 2 * T.sigmoid(2 * x) - 1)),
    "default arguments": ({}, make_rule_settings(adam, beta1=0.9)),
    "order of updates": ({}, {"optimizer": lambda p, g: adam(p[::-1], g[::-1])}),
    "sparse and dense updates": (
        make_embedding_settings(optimizer=sgd),
        make_embedding_settings(optimizer=apply_dense_sgd),
    ),
    "schedule": ({}, make_rule_settings(adam, learning_rate=cosine_decay(0.1, 20))),
    "dtypes": ({}, {"X": X.astype("float64"), "Y": Y.astype("uint8")}),
    "precision": ({}, {"precision": "bfloat16"}),
}


@pytest.mark.parametrize(("first", "second"), EQUIVALENT_SETTINGS.values(), ids=EQUIVALENT_SETTINGS)
def test_the_same_computation_resumes_from_another_graph(open_checkpoint, first, second):
    expected, _ = open_checkpoint(**first)

    actual, _ = open_checkpoint(**second)

    np.testing.assert_array_equal(flatten_weights(actual), flatten_weights(expected))


def test_a_release_with_other_dropout_masks_and_layer_attributes_resumes(open_checkpoint, monkeypatch):
    def build_upgraded_model():
        model = build_mlp(0.5)
        vars(model[0]).update({"added": Dropout(0.1), **vars(model[0])})
        return model

    expected, _ = open_checkpoint(model=lambda: build_mlp(0.5))
    random_bits = random.generate_random_bits
    monkeypatch.setattr(random, "generate_random_bits", lambda count: random_bits(count + 1)[:0:-1])

    actual, _ = open_checkpoint(model=build_upgraded_model)

    np.testing.assert_array_equal(flatten_weights(actual), flatten_weights(expected))


def test_a_model_with_a_fixed_batch_size_is_verified(open_checkpoint):
    open_checkpoint(**make_layer_settings(lambda x: x.reshape((32, 4))))

    with pytest.raises(ValueError, match="'output' differs"):
        open_checkpoint(**make_layer_settings(lambda x: -x.reshape((32, 4))))


def test_a_graph_that_fails_on_the_probe_resumes_with_a_warning(open_checkpoint, monkeypatch):
    expected, _ = open_checkpoint()
    monkeypatch.setattr(fingerprint, "probe_objective", lambda *_: 1 / 0)

    with pytest.warns(UserWarning, match="model or loss"):
        actual, _ = open_checkpoint()

    np.testing.assert_array_equal(flatten_weights(actual), flatten_weights(expected))


def split_batches(X=X, Y=Y, rows=range(32), repeat_count=1):
    return [(X[batch], Y[batch]) for batch in np.reshape(rows, (-1, 8))] * repeat_count


def shuffle_batches(Y=Y):
    return split_batches(Y=Y, rows=np.random.default_rng().permutation(32))


def generate_noisy_batches():
    return ((x + np.random.default_rng().normal(size=x.shape), y) for x, y in itertools.cycle(split_batches()))


DATA_CHANGES = {
    "list": lambda Y: {"X": split_batches(Y=Y), "Y": None},
    "late batch": lambda Y: {"X": split_batches(repeat_count=40) + split_batches(Y=Y), "Y": None},
    "appended batch": lambda labels: {"X": split_batches(repeat_count=1 if labels is Y else 2), "Y": None},
    "permuted labels": lambda labels: {"X": split_batches(Y=Y if labels is Y else Y[::-1]), "Y": None},
    "shuffling function": lambda Y: {"X": partial(shuffle_batches, Y), "Y": None},
    "generator": lambda Y: {"X": iter(split_batches(Y=Y)), "Y": None},
    "generator within its epoch": lambda Y: {"X": itertools.cycle(split_batches(Y=Y)), "Y": None, "max_steps": 70},
    "validation arrays": lambda Y: {"validation": (X, Y)},
    "validation batches": lambda Y: {"validation": split_batches(Y=Y)},
    "validation fraction": lambda Y: {"Y": Y, "validation": 0.25},
}


@pytest.mark.parametrize("make_settings", DATA_CHANGES.values(), ids=DATA_CHANGES)
def test_changed_data_raises_and_unchanged_data_resumes(tmp_path, make_settings):
    fit = partial(fit_model, tmp_path / "run", lambda: Logistic(4, 3), optimizer=sgd)
    expected, _ = fit(**make_settings(Y))

    np.testing.assert_array_equal(flatten_weights(fit(**make_settings(Y))[0]), flatten_weights(expected))
    with pytest.raises(ValueError, match="data was different"):
        fit(**make_settings(OTHER_Y))


@pytest.mark.parametrize("make_source", [generate_noisy_batches, lambda: generate_noisy_batches])
def test_a_random_iterable_resumes_with_a_warning(tmp_path, make_source):
    fit = partial(fit_model, tmp_path / "run", lambda: Logistic(4, 3), Y=None, optimizer=sgd)
    expected, _ = fit(make_source(), max_steps=3)

    with pytest.warns(UserWarning, match="training data.*may be random"):
        actual, _ = fit(make_source(), max_steps=3)

    np.testing.assert_array_equal(flatten_weights(actual), flatten_weights(expected))


@pytest.mark.parametrize(
    ("convert", "epochs", "max_steps"), [(iter, 1, 64), (iter, 1, 70), (list, 3, 160), (list, 3, 230)]
)
def test_verifying_an_iterable_does_not_change_the_resumed_run(tmp_path, convert, epochs, max_steps):
    def run_training(checkpoint, **settings):
        nnlib.seed(0)
        batches = convert(split_batches(rows=np.random.default_rng(0).integers(32, size=160 * 8)))
        return fit_model(checkpoint, lambda: Logistic(4, 3), batches, None, optimizer=sgd, epochs=epochs, **settings)[1]

    run_training(tmp_path / "run", max_steps=max_steps)
    run_training(tmp_path / "run", max_steps=max_steps + 1)

    assert run_training(tmp_path / "run") == run_training(None)


def test_learning_rates_are_restored_by_group_not_by_their_order_in_the_graph(tmp_path):
    class Record(Callback):
        def on_epoch(self, run):
            run.learning_rates[1].set_value(0.5)

        def on_resume(self, run):
            self.rates = [float(rate.get_value()) for rate in run.learning_rates]

    callback = Record()
    settings = {"model": lambda: Logistic(4, 3), "callbacks": [callback], **make_group_settings(0)}
    fit_model(path := tmp_path / "run", **settings)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    records = json.loads(metadata["records"])
    for values in records["training"]["dials"].values():
        values.reverse()
    save_file(load_file(path), path, metadata | {"records": json.dumps(records)})

    fit_model(path, **settings)

    assert callback.rates == [0.01, 0.5]


class Scale(Layer):
    def apply(self, x, mask=None):
        return 2 * x


def make_fixture_settings():
    """Return the settings of format_1/fingerprint.safetensors, which must not be regenerated."""
    layers = Embedding(7, 4), GRU(4, 4), LastStep(), BatchNorm(4), Dropout(0.25), Scale(), Logistic(4, 3)
    batches = [(IDS[:16], np.arange(16) % 3), (IDS[16:], np.arange(16) % 2)]
    return {"model": lambda: Sequential(*layers), "X": batches, "Y": None, "validation": batches[0], "clip_norm": 1}


def test_a_checkpoint_from_the_first_release_with_fingerprints_resumes(tmp_path, open_checkpoint):
    shutil.copy(Path(__file__).parents[1] / "saving/format_1/fingerprint.safetensors", tmp_path / "run")

    actual, _ = open_checkpoint(**make_fixture_settings())

    np.testing.assert_array_equal(flatten_weights(actual), flatten_weights(nnlib.load(tmp_path / "run", [Scale])))


def make_huber_settings(delta):
    return {"model": lambda: Dense(4, 1), "Y": X[:, :1] / 10, "loss": partial(nnlib.costs.huber, delta=delta)}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (make_huber_settings(5), make_huber_settings(10)),
        (make_loss_settings(), make_loss_settings(min_probability=1e-2)),
        (make_layer_settings(lambda x: T.maximum(x, 0)), make_layer_settings(lambda x: T.clip(x, 0, 6))),
    ],
    ids=["huber", "min_probability", "relu6"],
)
def test_a_changed_threshold_raises(open_checkpoint, first, second):
    open_checkpoint(**first)

    with pytest.raises(ValueError, match="for large"):
        open_checkpoint(**second)


def make_frozen_settings(scale):
    embedding = Embedding(7, 2, W=scale * np.eye(7, 2), trainable=False)
    return make_embedding_settings(model=lambda: Sequential(embedding, Logistic(2, 7)))


def test_a_different_frozen_embedding_raises(open_checkpoint):
    open_checkpoint(**make_frozen_settings(1))
    open_checkpoint(**make_frozen_settings(1))

    with pytest.raises(ValueError, match=r"other values in 'layers\.0\.W'"):
        open_checkpoint(**make_frozen_settings(2))


def make_random_source(labels, drops_rows, seed):
    rng = np.random.default_rng(seed)
    if drops_rows:
        return lambda: [(X[rows], labels[rows]) for rows in rng.permutation(32)[:28].reshape(4, 7)]
    return lambda: split_batches(X + rng.normal(size=X.shape), labels)


@pytest.mark.parametrize("drops_rows", [True, False], ids=["shuffled with drop_last", "augmented"])
def test_changed_labels_of_a_random_iterable_raise(tmp_path, drops_rows):
    fit = partial(fit_model, tmp_path / "run", lambda: Logistic(4, 3), Y=None, optimizer=sgd)
    fit(make_random_source(Y, drops_rows, seed=0))
    with pytest.warns(UserWarning, match="may be random"):
        fit(make_random_source(Y, drops_rows, seed=1))

    with pytest.raises(ValueError, match="data was different"):
        fit(make_random_source((Y + 1) % 3, drops_rows, seed=2))
