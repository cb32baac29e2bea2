"""A convolutional network and a transformer: training steps with Adam, and prediction."""

import os
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from harness import BenchmarkCase, configure_torch, format_row_count, make_keras_epoch, make_torch_variants


class CNNConfig(NamedTuple):
    """Blocks of convolution, pooling, batch normalisation and ReLU, then a hidden layer.

    The defaults match examples/mnist_cnn.py.
    """

    batch_size: int = 100
    batch_count: int = 20
    image_size: int = 28
    channel_counts: tuple[int, ...] = (1, 32, 64)
    kernel_size: int = 5

    def generate_data(self, row_count):
        rng = np.random.default_rng(0)
        X = rng.random((row_count, self.image_size, self.image_size, self.channel_counts[0]), "float32")
        Y = rng.integers(0, 10, row_count, "int32")
        return X, Y

    def compute_flattened_size(self):
        size = self.image_size
        for _ in self.channel_counts[1:]:
            size = (size - self.kernel_size + 1) // 2
        return size * size * self.channel_counts[-1]

    def build_nnlib_model(self):
        from nnlib import layers

        blocks = [
            [layers.Conv2D(n_in, n_out, self.kernel_size, b=None), layers.MaxPool2D(), layers.BatchNorm(n_out), "relu"]
            for n_in, n_out in pairwise(self.channel_counts)
        ]
        head = [layers.Flatten(), layers.Dense(self.compute_flattened_size(), 256, "relu"), layers.Logistic(256, 10)]
        return layers.Sequential(*(layer for block in blocks for layer in block), *head)

    def build_torch_model(self, torch):
        """Return the module and its forward function."""
        nn = torch.nn
        blocks = [
            [
                nn.Conv2d(n_in, n_out, self.kernel_size, bias=False),
                nn.MaxPool2d(2),
                nn.BatchNorm2d(n_out),
                nn.ReLU(True),
            ]
            for n_in, n_out in pairwise(self.channel_counts)
        ]
        head = [nn.Flatten(), nn.Linear(self.compute_flattened_size(), 256), nn.ReLU(True), nn.Linear(256, 10)]
        model = nn.Sequential(*(layer for block in blocks for layer in block), *head)
        return model.to(memory_format=torch.channels_last), lambda x: model(x.movedim(3, 1))

    def build_keras_model(self, keras):
        x = inputs = keras.Input((self.image_size, self.image_size, self.channel_counts[0]))
        for n_out in self.channel_counts[1:]:
            x = keras.layers.MaxPool2D()(keras.layers.Conv2D(n_out, self.kernel_size, use_bias=False)(x))
            x = keras.layers.ReLU()(keras.layers.BatchNormalization()(x))
        return keras.Model(inputs, keras.layers.Dense(10)(keras.layers.Dense(256, "relu")(keras.layers.Flatten()(x))))


class TransformerConfig(NamedTuple):
    """An embedding, pre-norm blocks with GELU, average pooling over time, and a classifier with ten classes."""

    batch_size: int = 32
    batch_count: int = 4
    sequence_length: int = 64
    hidden_size: int = 256
    layer_count: int = 4
    head_count: int = 4

    def generate_data(self, row_count):
        rng = np.random.default_rng(0)
        X = rng.integers(0, 1000, (row_count, self.sequence_length), "int32")
        Y = rng.integers(0, 10, row_count, "int32")
        return X, Y

    def build_nnlib_model(self):
        from nnlib import layers

        blocks = (layers.TransformerBlock(self.hidden_size, self.head_count) for _ in range(self.layer_count))
        head = [layers.GlobalAveragePool(), layers.Logistic(self.hidden_size, 10)]
        return layers.Sequential(layers.Embedding(1000, self.hidden_size), *blocks, *head)

    def build_torch_model(self, torch):
        """Return the module and its forward function."""
        nn = torch.nn
        options = {"batch_first": True, "norm_first": True}
        blocks = (
            nn.TransformerEncoderLayer(self.hidden_size, self.head_count, 4 * self.hidden_size, 0.0, "gelu", **options)
            for _ in range(self.layer_count)
        )
        encoder = nn.Sequential(nn.Embedding(1000, self.hidden_size), *blocks)
        head = nn.Linear(self.hidden_size, 10)
        return nn.ModuleList([encoder, head]), lambda x: head(encoder(x).mean(1))

    def build_keras_model(self, keras):
        layers = keras.layers
        inputs = keras.Input((self.sequence_length,), dtype="int32")
        size = self.hidden_size
        x = layers.Embedding(1000, size)(inputs)
        for _ in range(self.layer_count):
            normalized = layers.LayerNormalization()(x)
            x += layers.MultiHeadAttention(self.head_count, size // self.head_count)(normalized, normalized)
            x += layers.Dense(size)(layers.Dense(4 * size, "gelu")(layers.LayerNormalization()(x)))
        return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def generate_training_data(config):
    return config.generate_data(config.batch_size * config.batch_count)


def set_up_nnlib_epoch(config):
    import pytensor.tensor as T

    import nnlib

    model = config.build_nnlib_model()
    X, Y = generate_training_data(config)
    x = T.tensor(dtype=X.dtype.name, shape=[None] * X.ndim)
    y = T.ivector()
    cost = model.cost(x, y)
    step = nnlib.function([x, y], cost, updates=nnlib.optimizers.adam(model.params, T.grad(cost, model.params)))
    return partial(step.epoch, X, Y, batch_size=config.batch_size)


def set_up_torch_epoch(config, thread_count):
    torch = configure_torch(thread_count)
    model, forward = config.build_torch_model(torch)
    X, Y = map(torch.from_numpy, generate_training_data(config))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def run_epoch():
        for x, y in zip(X.split(config.batch_size), Y.long().split(config.batch_size), strict=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(forward(x), y).backward()
            optimizer.step()

    return run_epoch


def set_up_keras_epoch(config):
    import keras

    model = config.build_keras_model(keras)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=True)
    return make_keras_epoch(model, generate_training_data(config), config.batch_size)


def set_up_nnlib_prediction(config, row_count, call_count):
    import nnlib

    model = config.build_nnlib_model()
    X = config.generate_data(row_count)[0]
    return lambda: [nnlib.predict(model, X) for _ in range(call_count)]


def set_up_torch_prediction(config, row_count, call_count, thread_count):
    torch = configure_torch(thread_count)
    model, forward = config.build_torch_model(torch)
    X = config.generate_data(row_count)[0]
    model.eval()

    @torch.inference_mode()
    def predict_probabilities():
        return torch.cat([forward(batch).softmax(1) for batch in torch.from_numpy(X).split(config.batch_size)]).numpy()

    return lambda: [predict_probabilities() for _ in range(call_count)]


def set_up_keras_prediction(config, row_count, call_count):
    import keras

    model = config.build_keras_model(keras)
    X = config.generate_data(row_count)[0]
    if row_count == 1:
        predict_logits = model.predict_on_batch
    else:
        predict_logits = partial(model.predict, batch_size=config.batch_size, verbose=0)
    return lambda: [predict_logits(X) for _ in range(call_count)]


def make_step_case(name, config):
    variants = {
        "nnlib `.epoch`": partial(set_up_nnlib_epoch, config),
        "PyTorch": partial(set_up_torch_epoch, config, os.cpu_count()),
        "Keras": partial(set_up_keras_epoch, config),
    }
    return BenchmarkCase(f"{name}: step", variants, round_count=5, iteration_count=config.batch_count)


def make_prediction_case(name, config, row_count, call_count, round_count):
    arguments = (config, row_count, call_count)
    if row_count == 1:
        torch_variants = make_torch_variants(set_up_torch_prediction, *arguments)
    else:
        torch_variants = {"PyTorch": partial(set_up_torch_prediction, *arguments, os.cpu_count())}
    variants = {
        "nnlib": partial(set_up_nnlib_prediction, *arguments),
        **torch_variants,
        "Keras": partial(set_up_keras_prediction, *arguments),
    }
    return BenchmarkCase(f"`predict`, {name}: {format_row_count(row_count)}", variants, round_count, call_count)


CASES = [
    make_step_case("CNN", CNNConfig()),
    make_step_case("CNN 3-48-96-192, kernel 3, 32 x 64 x 64", CNNConfig(32, 4, 64, (3, 48, 96, 192), 3)),
    make_step_case("Transformer", TransformerConfig()),
    make_step_case("Transformer 2 x 96, 8 x 300", TransformerConfig(8, 6, 300, 96, 2, 3)),
    make_prediction_case("CNN", CNNConfig(), row_count=1, call_count=500, round_count=7),
    make_prediction_case("CNN", CNNConfig(), row_count=10_000, call_count=1, round_count=5),
    make_prediction_case("transformer", TransformerConfig(), row_count=1, call_count=50, round_count=7),
    make_prediction_case(
        "transformer, 16 steps",
        TransformerConfig(sequence_length=16, batch_size=128),
        row_count=10_000,
        call_count=1,
        round_count=2,
    ),
]
