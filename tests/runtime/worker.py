"""The training script that the subprocesses of test_devices.py run."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytensor.tensor as T
import pytest

import nnlib
from nnlib import layers
from nnlib.text import Lanes, LanguageModel, Vocabulary

RULE = partial(nnlib.optimizers.sgd, learning_rate=0.05, momentum=0.5)
rng = np.random.default_rng(0)
X, Y, MASK = rng.normal(size=(41, 6, 2)), rng.integers(3, size=41), np.arange(6) < rng.integers(7, size=(41, 1))


def build_classifier():
    features = layers.Conv1D(2, 4, 2), layers.BatchNorm(4), layers.Dropout(0.2), layers.GlobalAveragePool()
    return layers.Sequential(*features, layers.Logistic(4, 3))


def train_classifier(devices):
    model, settings = build_classifier(), {"mask": MASK, "validation": (X, Y, MASK), "devices": devices}
    metrics = [partial(metric, average="macro") for metric in (nnlib.metrics.f1, nnlib.metrics.roc_auc)]
    settings |= {"sample_weight": np.arange(41) % 4, "metrics": metrics}
    return model, list(nnlib.fit(model, X, Y, optimizer=RULE, batch_size=6, epochs=2, **settings).values())


def train_language_model(devices):
    stack = partial(layers.GRU, variational_dropout=0.1)
    model = LanguageModel(Vocabulary(map(str, range(300))), 4, recurrent=stack, dropout=0.1)
    return model, nnlib.fit(model, Lanes(np.arange(290), 6, 5), optimizer=RULE, devices=devices)["loss"]


def run_single_steps(devices):
    model, x, y = layers.Logistic(2, 3), T.matrix(), T.ivector()
    updates = RULE(model.params, T.grad(model.cost(x, y), model.params))
    step = nnlib.function([x, y], model(x), updates, devices=devices)
    with pytest.raises(ValueError, match="label 7"):
        step(X[:3, 0], [0, 1, 7])
    return model, np.concatenate([step(X[:rows, 0], Y[:rows]) for rows in (9, 4)])


def compare_device_counts():
    for job in (train_classifier, train_language_model, run_single_steps):
        results = []
        for devices in (None, "all"):
            nnlib.seed(0)
            model, outputs = job(devices)
            results.append([outputs, *(variable.get_value() for variable in model.variables().values())])
        for expected, actual in zip(*results, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
        print(job.__name__)


def train_with_checkpoint(rank, directory, epochs):
    nnlib.seed(rank)  # the weights and row order of process 0 must take precedence
    settings = {"checkpoint": Path(directory) / "run", "callbacks": [lambda run: print(run.epoch, flush=True)]}
    nnlib.fit(
        build_classifier(), X, Y, mask=MASK, optimizer=RULE, batch_size=6, epochs=int(epochs), devices="all", **settings
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["compare"]:
            compare_device_counts()
        case ["alone", directory, epochs]:
            train_with_checkpoint(0, directory, epochs)
        case ["join", directory, epochs, *join_arguments]:
            train_with_checkpoint(nnlib.join(*join_arguments[:1], *map(int, join_arguments[1:])), directory, epochs)
