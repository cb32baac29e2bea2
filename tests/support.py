"""Test data, small models and reference formulas."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytensor.tensor as T
import pytest

import nnlib
from nnlib.layers import Dense, Dropout, Logistic, Sequential
from nnlib.optimizers import sgd

ROOT = Path(__file__).parent.parent


def get_data_directory(name):
    """Return the directory of the data set `name`, or skip the test if `NNLIB_DATA` is not set."""
    if not os.environ.get("NNLIB_DATA"):
        pytest.skip(f"needs NNLIB_DATA, a directory that holds {name}/")
    return Path(os.environ["NNLIB_DATA"]).resolve() / name


def make_blobs(n=50, features=4, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    Y = rng.integers(0, classes, n).astype("int32")
    return (rng.normal(size=(n, features)) + 2 * np.eye(classes, features)[Y]).astype("float32"), Y


def draw_normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def build_mlp(dropout=0.0):
    return Sequential(Dense(4, 8, "tanh"), Dropout(dropout), Logistic(8, 3))


def compile_training_step(model, rule=sgd):
    x, y = T.matrix("x"), T.ivector("y")
    cost = model.cost(x, y)
    return nnlib.function([x, y], cost, updates=rule(model.params, T.grad(cost, model.params)))


def evaluate_graph(outputs, **settings):
    return nnlib.function([], outputs, **settings)()


def flatten_weights(model):
    return np.concatenate([variable.get_value().ravel() for variable in model.variables().values()])


def compute_log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def compute_finite_differences(f, x, step=1e-6):
    gradient = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        delta = np.zeros(x.shape)
        delta[index] = step
        gradient[index] = (f(x + delta) - f(x - delta)) / (2 * step)
    return gradient


def run_python(*arguments, cwd=None, check=True, **environment):
    """Run Python with `arguments` in a subprocess that can import this module."""
    import_path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": import_path, **environment}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=cwd, env=environment, timeout=600)
    assert not check or result.returncode == 0, result.stderr
    return result


def run_code(code, **options):
    return run_python("-c", textwrap.dedent(code), **options).stdout.strip()


def find_python_blocks(markdown):
    return re.findall(r"```python\n(.*?)```", markdown, re.DOTALL)
