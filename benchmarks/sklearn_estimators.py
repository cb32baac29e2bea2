"""Benchmarks of nnlib's estimators against `MLPClassifier` and `MLPRegressor`. The MNIST cases require NNLIB_DATA.

Run as a script, this file prints the cross-validated scores of docs/sklearn.md.
"""

import multiprocessing
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from harness import BenchmarkCase, Measurement

MNIST_DIRECTORY = Path(os.environ.get("NNLIB_DATA", "missing")) / "mnist"
#: The approximate test accuracy of `MLPClassifier` at convergence.
TARGET_ACCURACY = 0.978
MAX_EPOCHS = 30
PARTIAL_FIT_CALLS = 200
SEED_COUNT = 5


def create_classifier(library, thread_count, **settings):
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    warnings.simplefilter("ignore", ConvergenceWarning)
    if library == "nnlib":
        from nnlib.sklearn import Classifier
    else:
        from sklearn.neural_network import MLPClassifier as Classifier
    threadpool_limits(thread_count)
    return Classifier(random_state=0, **settings)


def measure_mnist_fit(library, settings, thread_count=None):
    """Time one `fit` on float32 MNIST. nnlib's first `fit` in a process also imports JAX and compiles the model."""
    from nnlib.datasets import mnist

    training_data, test_data = mnist(MNIST_DIRECTORY)
    estimator = create_classifier(library, thread_count, **settings)
    start_time = time.perf_counter()
    estimator.fit(*training_data)
    seconds = time.perf_counter() - start_time
    return seconds, estimator.n_iter_, estimator.score(*test_data)


def measure_first_fit(*arguments):
    """Run `measure_mnist_fit` in a new process with an empty compilation cache."""
    os.environ["NNLIB_CACHE"] = tempfile.mkdtemp(dir=os.environ["NNLIB_CACHE"])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, epoch_count, accuracy = pool.submit(measure_mnist_fit, *arguments).result()
    return Measurement(seconds, f"{accuracy:.2%} after {epoch_count} epochs")


def set_up_fit_to_accuracy(library, thread_count=None):
    """Return a workload that fits with the smallest `max_iter` that reaches `TARGET_ACCURACY` on the test set.

    `MLPClassifier` uses its default learning rate of 0.001, because nnlib's 0.003 does not reduce its epoch count.
    """
    for epoch_count in range(1, MAX_EPOCHS + 1):
        arguments = library, {"max_iter": epoch_count}, thread_count
        if measure_mnist_fit(*arguments)[2] >= TARGET_ACCURACY:
            return partial(measure_first_fit, *arguments)
    raise RuntimeError(f"{library} did not reach an accuracy of {TARGET_ACCURACY} in {MAX_EPOCHS} epochs.")


def set_up_default_fit(library, thread_count=None):
    return partial(measure_first_fit, library, {}, thread_count)


def set_up_partial_fit(library, thread_count=None):
    from sklearn.datasets import load_digits

    X, y = load_digits(return_X_y=True)
    X = np.float32(X[:200] / 16)
    estimator = create_classifier(library, thread_count)

    def run_calls():
        for _ in range(PARTIAL_FIT_CALLS):
            estimator.partial_fit(X, y[:200], classes=np.arange(10))

    return run_calls


def set_up_sparse_fit(library, thread_count=None):
    from scipy.sparse import random_array
    from sklearn.preprocessing import normalize

    X = normalize(random_array((4000, 100_000), density=1e-3, format="csr", dtype=np.float32, rng=0))
    return partial(create_classifier(library, thread_count, max_iter=2).fit, X, np.arange(4000) % 20)


def make_variants(factory):
    """Return the variants of `factory`: nnlib, and `MLPClassifier` with 1 and with `os.cpu_count()` BLAS threads."""
    peers = {
        f"MLPClassifier #{count}": partial(factory, "MLPClassifier", count) for count in sorted({1, os.cpu_count()})
    }
    return {"nnlib": partial(factory, "nnlib")} | peers


MNIST_CASES = [
    BenchmarkCase(
        f"scikit-learn: MNIST fit to {TARGET_ACCURACY:.1%}, with compilation",
        make_variants(set_up_fit_to_accuracy),
        round_count=3,
    ),
    BenchmarkCase(
        "scikit-learn: MNIST fit with defaults, with compilation",
        make_variants(set_up_default_fit),
        round_count=0,
    ),
]
CASES = [
    *(MNIST_CASES if MNIST_DIRECTORY.is_dir() else []),
    BenchmarkCase(
        "scikit-learn: partial_fit, 200 rows", make_variants(set_up_partial_fit), iteration_count=PARTIAL_FIT_CALLS
    ),
    BenchmarkCase("scikit-learn: 40 steps on 100,000 sparse features", make_variants(set_up_sparse_fit), round_count=3),
]


def compute_mean_score(estimator_class, is_scaled, X, y):
    """Return the mean 5-fold cross-validation score over `SEED_COUNT` seeds.

    Each seed is the `random_state` of both the fold splitter and the estimator.
    """
    from sklearn.base import is_classifier
    from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    scores = []
    for seed in range(SEED_COUNT):
        estimator = estimator_class(random_state=seed)
        folds = (StratifiedKFold if is_classifier(estimator) else KFold)(5, shuffle=True, random_state=seed)
        pipeline = make_pipeline(StandardScaler() if is_scaled else None, estimator)
        scores.append(cross_val_score(pipeline, X, y, cv=folds, error_score="raise"))
    return np.mean(scores)


def print_score_table():
    from sklearn import datasets
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    from nnlib.sklearn import Classifier, Regressor

    warnings.simplefilter("ignore", ConvergenceWarning)
    classes_by_name = dict.fromkeys(["iris", "wine", "breast_cancer", "digits"], (Classifier, MLPClassifier))
    classes_by_name |= dict.fromkeys(["diabetes", "linnerud"], (Regressor, MLPRegressor))
    print("| Data set | nnlib, raw | MLP, raw | nnlib, scaled | MLP, scaled |\n|---|--:|--:|--:|--:|")
    for name, classes in classes_by_name.items():
        options = {"scaled": False} if name == "diabetes" else {}
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True, **options)
        scores = [compute_mean_score(each, is_scaled, X, y) for is_scaled in (False, True) for each in classes]
        print(f"| {name} | {' | '.join(f'{score:.3f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    print_score_table()
