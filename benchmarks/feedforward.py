"""Dense classifiers. Every variant reads NumPy arrays, shuffles the rows and computes in float32."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import BenchmarkCase, configure_torch, format_row_count, make_keras_epoch, make_torch_variants


class MLPConfig(NamedTuple):
    layer_sizes: tuple[int, ...]
    optimizer: str
    batch_size: int
    row_count: int = 60_000

    def load_data(self):
        """Return MNIST if it is available and matches `row_count` and `layer_sizes`, else random data.

        The step time is the same for both data sets.
        """
        directory = Path(os.environ.get("NNLIB_DATA", "")) / "mnist"
        feature_count = self.layer_sizes[0]
        class_count = self.layer_sizes[-1]
        if directory.is_dir() and (self.row_count, feature_count, class_count) == (60_000, 784, 10):
            from nnlib.datasets import mnist

            return mnist(directory)[0]
        rng = np.random.default_rng(0)
        X = rng.random((self.row_count, feature_count), "float32")
        Y = rng.integers(0, class_count, self.row_count, "int32")
        return X, Y

    def iter_batch_indices(self):
        indices = np.random.permutation(self.row_count)
        return (indices[start : start + self.batch_size] for start in range(0, self.row_count, self.batch_size))


SOFTMAX = MLPConfig((784, 10), "adadelta", 32)
MLP = MLPConfig((784, 512, 512, 10), "adam", 128)
TABULAR_MLP = MLPConfig((23, 50, 50, 3), "adam", 20, row_count=20_000)
WIDE_MLP = MLPConfig((1500, 2000, 1000, 300), "adam", 500, row_count=10_000)


def build_nnlib_model(config):
    from nnlib.layers import Dense, Logistic, Sequential

    *hidden_shapes, output_shape = itertools.pairwise(config.layer_sizes)
    return Sequential(*(Dense(*shape, "relu") for shape in hidden_shapes), Logistic(*output_shape))


def build_nnlib_step(config):
    import pytensor.tensor as T

    import nnlib

    model = build_nnlib_model(config)
    x = T.matrix()
    y = T.ivector()
    cost = model.cost(x, y)
    updates = getattr(nnlib.optimizers, config.optimizer)(model.params, T.grad(cost, model.params))
    return nnlib.function([x, y], cost, updates=updates)


def set_up_nnlib_epoch(config):
    return partial(build_nnlib_step(config).epoch, *config.load_data(), batch_size=config.batch_size, shuffle=True)


def set_up_nnlib_fit(config, epoch_count):
    """Return a workload that reports the duration of `fit` per epoch, including graph construction."""
    import nnlib

    model = build_nnlib_model(config)
    data = config.load_data()
    optimizer = getattr(nnlib.optimizers, config.optimizer)
    call_counter = itertools.count()

    def run_fit():
        # The first call runs one epoch, so that it measures compile time.
        epochs = epoch_count if next(call_counter) else 1
        start_time = time.perf_counter()
        nnlib.fit(model, *data, optimizer=optimizer, batch_size=config.batch_size, epochs=epochs, progress=False)
        return (time.perf_counter() - start_time) / epochs

    return run_fit


def set_up_batch_loop(build_step, config, synchronize_each_step=True):
    step = build_step(config)
    X, Y = config.load_data()

    def run_epoch():
        for indices in config.iter_batch_indices():
            cost = step(X[indices], Y[indices])
            if synchronize_each_step:
                float(cost)
        return np.asarray(cost)  # blocks until asynchronously dispatched steps finish

    return run_epoch


def build_pytensor_step(config, mode):
    import pytensor
    import pytensor.tensor as T

    warnings.simplefilter("ignore")
    pytensor.config.floatX = "float32"
    x = T.matrix()
    y = T.ivector()
    W = pytensor.shared(np.zeros(config.layer_sizes, "float32"))
    b = pytensor.shared(np.zeros(config.layer_sizes[1:], "float32"))
    cost = -T.special.log_softmax(x @ W + b, axis=1)[T.arange(y.shape[0]), y].mean()
    rho = np.float32(0.95)
    epsilon = np.float32(1e-6)
    updates = {}
    for param, grad in zip([W, b], T.grad(cost, [W, b]), strict=True):
        mean_squared_grad = pytensor.shared(param.get_value())
        mean_squared_delta = pytensor.shared(param.get_value())
        updates[mean_squared_grad] = rho * mean_squared_grad + (1 - rho) * grad * grad
        delta = grad * T.sqrt((mean_squared_delta + epsilon) / (updates[mean_squared_grad] + epsilon))
        updates[param] = param - delta
        updates[mean_squared_delta] = rho * mean_squared_delta + (1 - rho) * delta * delta
    return pytensor.function([x, y], cost, updates=updates, mode=mode, trust_input=True)


def build_torch_model(config, thread_count):
    torch = configure_torch(thread_count)
    layers = []
    for shape in itertools.pairwise(config.layer_sizes):
        layers += [torch.nn.Linear(*shape), torch.nn.ReLU(True)]
    return torch.nn.Sequential(*layers[:-1])


def set_up_torch_epoch(config, thread_count):
    import torch

    model = build_torch_model(config, thread_count)
    X, Y = map(torch.from_numpy, config.load_data())
    Y = Y.long()
    optimizers = {"adam": partial(torch.optim.Adam, fused=True), "adadelta": partial(torch.optim.Adadelta, rho=0.95)}
    optimizer = optimizers[config.optimizer](model.parameters())

    def run_epoch():
        for indices in torch.randperm(config.row_count).split(config.batch_size):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(X.index_select(0, indices)), Y[indices]).backward()
            optimizer.step()

    return run_epoch


def set_up_keras_fit(config, steps_per_execution):
    import keras

    sizes = config.layer_sizes
    hidden_layers = [keras.layers.Dense(size, "relu") for size in sizes[1:-1]]
    model = keras.Sequential([keras.Input(sizes[:1]), *hidden_layers, keras.layers.Dense(sizes[-1])])
    optimizer = keras.optimizers.Adam() if config.optimizer == "adam" else keras.optimizers.Adadelta(1.0, epsilon=1e-6)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, steps_per_execution=steps_per_execution, jit_compile=True)
    return make_keras_epoch(model, config.load_data(), config.batch_size)


def set_up_nnlib_prediction(config, row_count, call_count):
    import nnlib

    model = build_nnlib_model(config)
    X = config.load_data()[0][:row_count]
    return lambda: [nnlib.predict(model, X) for _ in range(call_count)]


def set_up_torch_prediction(config, row_count, call_count, thread_count):
    import torch

    model = build_torch_model(config, thread_count)
    X = config.load_data()[0][:row_count]

    @torch.inference_mode()
    def predict_probabilities():
        return torch.cat([model(batch).softmax(1) for batch in torch.from_numpy(X).split(1024)]).numpy()

    return lambda: [predict_probabilities() for _ in range(call_count)]


FIRST_STEP_CODE = {
    "nnlib": "step = feedforward.build_nnlib_step(config); step(*config.load_data())",
    "Keras": "feedforward.set_up_keras_fit(config, 1)()",
}


def set_up_first_step(library, use_empty_cache):
    """Return a workload that starts a new process and waits for the end of its first training step."""
    code = f"import feedforward; config = feedforward.SOFTMAX._replace(row_count=32); {FIRST_STEP_CODE[library]}"

    def run_process():
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = dict(os.environ)
            if use_empty_cache:
                environment["NNLIB_CACHE"] = cache_directory
                environment["PYTENSOR_FLAGS"] = f"base_compiledir={cache_directory}"
            subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, env=environment, check=True)

    return run_process


def make_epoch_case(name, config, keras_step_counts, fit_epoch_count=3, round_count=5, **extra_variants):
    variants = {
        "nnlib `.epoch`": partial(set_up_nnlib_epoch, config),
        "nnlib `fit`": partial(set_up_nnlib_fit, config, fit_epoch_count),
        **make_torch_variants(set_up_torch_epoch, config),
        **{f"Keras #{count}": partial(set_up_keras_fit, config, count) for count in keras_step_counts},
    }
    return BenchmarkCase(name, variants | extra_variants, round_count)


def make_prediction_case(row_count, call_count):
    variants = {
        "nnlib": partial(set_up_nnlib_prediction, MLP, row_count, call_count),
        **make_torch_variants(set_up_torch_prediction, MLP, row_count, call_count),
    }
    name = f"`predict`, MLP 784-512-512-10: {format_row_count(row_count)}"
    return BenchmarkCase(name, variants, iteration_count=call_count)


PYTENSOR_NUMBA_FACTORY = partial(set_up_batch_loop, partial(build_pytensor_step, mode="NUMBA"), SOFTMAX)
PYTENSOR_JAX_FACTORY = partial(set_up_batch_loop, partial(build_pytensor_step, mode="JAX"), SOFTMAX)
PYTENSOR_VARIANTS = {
    "PyTensor on Numba": PYTENSOR_NUMBA_FACTORY,
    "PyTensor on JAX, costs unread": partial(PYTENSOR_JAX_FACTORY, synchronize_each_step=False),
}

CASES = [
    make_epoch_case(
        "Softmax 784-10, Adadelta, batch 32: epoch",
        SOFTMAX,
        (25, 125, 625),
        fit_epoch_count=30,
        round_count=9,
        **PYTENSOR_VARIANTS,
    ),
    BenchmarkCase(
        "Softmax, one call a minibatch: epoch",
        {
            "nnlib": partial(set_up_batch_loop, build_nnlib_step, SOFTMAX),
            "PyTensor on JAX": PYTENSOR_JAX_FACTORY,
            **PYTENSOR_VARIANTS,
        },
        round_count=21,
    ),
    make_epoch_case("MLP 784-512-512-10, Adam, batch 128: epoch", MLP, (1, 67)),
    make_epoch_case("MLP 23-50-50-3, batch 20: 20,000 rows", TABULAR_MLP, (100,), fit_epoch_count=30),
    make_epoch_case("MLP 1500-2000-1000-300, batch 500: 10,000 rows", WIDE_MLP, (1, 10)),
    make_prediction_case(row_count=1, call_count=1000),
    make_prediction_case(row_count=10_000, call_count=5),
    BenchmarkCase(
        "Start to first step, softmax",
        {
            "nnlib, cold": partial(set_up_first_step, "nnlib", True),
            "nnlib, cached": partial(set_up_first_step, "nnlib", False),
            "Keras": partial(set_up_first_step, "Keras", False),
        },
        round_count=5,
    ),
]
