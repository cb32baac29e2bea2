"""The training runs that generated tests/saving/format_1. They use only the public API of release 82adc75.

The fixtures were written with `PYTHONPATH=<82adc75 checkout> python tests/format_1_cases.py <directory>`. For each run,
NAME.safetensors is a checkpoint after `SAVED_STEP_COUNT` steps, and NAME.npz contains the results of that release.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytensor.tensor as T

import nnlib
from nnlib import initializers, layers, optimizers, training
from nnlib.layers import Dense, Logistic, Sequential
from nnlib.text import LanguageModel, Vocabulary

ROW_COUNT = 16
BATCH_SIZE = 4
SAVED_STEP_COUNT = 11  # in the third epoch, between two gradient accumulation boundaries
EPOCH_COUNT = 5
TOKENS = ["the", "naïve", "词", "\U00020000", "1", "</s>"]
VECTOR_FILES = {"vectors.txt": "word2vec", "vectors.bin": "binary", "glove.txt.gz": "glove"}


class Case(NamedTuple):
    build_model: Callable
    input_shape: tuple = (3,)
    has_id_inputs: bool = False
    target_shape: tuple = ()
    make_settings: Callable = dict  # returns the keyword arguments of `fit`
    make_optimizer: Callable | None = None  # receives the model


class HasInitializers(layers.Layer):
    """A user-defined layer whose attributes reference every initializer and activation."""

    def __init__(self):
        names = ["Constant", "Normal", "GlorotNormal", "GlorotUniform", "HeNormal", "HeUniform", "Orthogonal"]
        self.initializers = [initializers.Uniform(-1, 2), *(getattr(initializers, name)() for name in names)]
        names = ["elu", "gelu", "leaky_relu", "relu", "sigmoid", "silu", "softmax", "softplus", "tanh"]
        self.activations = [T.sin, *(getattr(layers, name) for name in names)]

    def apply(self, x, mask=None):
        return sum(activation(x) for activation in self.activations)


CUSTOM_CLASSES = [HasInitializers]


def build_dense_model():
    residual = layers.Residual(Dense(4, 2, "relu"), shortcut=Dense(4, 2, b=None))
    normalization = layers.LayerNorm(4), layers.RMSNorm(4), layers.BatchNorm(4, momentum=0.2)
    return Sequential(Dense(3, 4), HasInitializers(), *normalization, layers.Dropout(0.25), residual, Logistic(2, 3))


def build_image_model():
    return Sequential(
        layers.Conv2D(2, 4, (3, 2), "tanh", padding="same", groups=2),
        layers.MaxPool2D(3, stride=2, padding=1),
        layers.ConvTranspose2D(4, 2, 2, stride=2, output_padding=1),
        layers.AveragePool2D(),
        layers.Flatten(channels_first=True),
        layers.Reshape(4, 2),
        layers.GlobalMaxPool(),
        Logistic(2, 3),
    )


def build_signal_model():
    return Sequential(
        layers.Conv1D(2, 3, 2, padding="causal", dilation=2),
        layers.MaxPool1D(),
        layers.ConvTranspose1D(3, 2, 3, stride=2),
        layers.AveragePool1D(),
        layers.GlobalAveragePool(),
        Logistic(2, 3),
    )


def build_recurrent_model():
    return Sequential(
        layers.Embedding(3, 4, padding_id=0),
        layers.RNN(4, 4, activation="relu", weight_dropout=0.25),
        layers.GRU(4, 4, variational_dropout=0.25),
        layers.Recurrent(layers.GRUCell, 4, 4),
        layers.LSTM(4, 2, bidirectional=True),
        layers.LastStep(bidirectional=True),
        Logistic(4, 3),
    )


def build_attention_model():
    embedding = layers.Embedding(3, 4)
    return Sequential(
        embedding,
        layers.SinusoidalPositions(4),
        layers.LearnedPositions(6, 4),
        layers.MultiHeadAttention(4, 2, dropout=0.25),
        layers.TransformerBlock(4, 2, 4, norm_first=False),
        layers.CausalTransformer(4, 4, n_heads=2, window=3),
        Logistic(4, 3, W=embedding.W.T),
    )


def build_language_model():
    return LanguageModel(Vocabulary(TOKENS, "word"), 4, tied=True, dropout=0.25)


def build_small_model():
    return Sequential(Dense(3, 4, "tanh"), Logistic(4, 3))


def make_callback_settings():
    X, Y = make_data(Case(None))
    plateau = training.ReduceOnPlateau(1, factor=0.5, min_delta=1.0)
    callbacks = [training.EarlyStopping(3, min_delta=1.0), plateau, training.CSVLogger("history.csv")]
    return {"callbacks": [*callbacks, training.TensorBoard("logs")], "validation": (X[:4], Y[:4])}


def make_optimizer_case(name, **settings):
    optimizer = partial(getattr(optimizers, name), **settings)
    return Case(build_small_model, make_settings=lambda: {"optimizer": optimizer})


def make_group_optimizer(model):
    return optimizers.by_group(optimizers.adam, {model[0]: partial(optimizers.sgd, momentum=0.5)})


def make_sgd_settings():
    """Return `fit` settings for SGD. Adam would amplify rounding errors in gradients that are analytically zero."""
    return {"optimizer": partial(optimizers.sgd, learning_rate=0.05, momentum=0.5)}


CASES = {
    "dense": Case(build_dense_model, make_settings=make_sgd_settings),
    "image": Case(build_image_model, (4, 4, 2), make_settings=make_sgd_settings),
    "signal": Case(build_signal_model, (6, 2), make_settings=make_sgd_settings),
    "recurrent": Case(build_recurrent_model, (5,), True, make_settings=make_sgd_settings),
    "attention": Case(build_attention_model, (5,), True, (5,), make_sgd_settings),
    "language_model": Case(build_language_model, (5,), True, (5,)),
    "skipgram": Case(lambda: layers.SkipGram(3, 4, n_samples=2, counts=[5, 3, 1]), (), True),
    "accumulate": Case(build_small_model, make_settings=lambda: {"accumulate": 2, "clip_norm": 0.5}),
    "average": Case(build_small_model, make_settings=lambda: {"average": 0.9}),
    "callbacks": Case(build_small_model, make_settings=make_callback_settings),
    "adadelta": make_optimizer_case("adadelta"),
    "adagrad": make_optimizer_case("adagrad"),
    "adamw": make_optimizer_case("adamw", learning_rate=optimizers.warmup(optimizers.cosine_decay(0.1, 20), 3)),
    "by_group": Case(build_small_model, make_optimizer=make_group_optimizer),
    "muon": make_optimizer_case("muon"),
    "rmsprop": make_optimizer_case("rmsprop"),
}


def make_data(case):
    rng = np.random.RandomState(0)  # `RandomState` streams are identical in every NumPy release
    shape = ROW_COUNT, *case.input_shape
    X = rng.randint(0, 3, shape).astype("int32") if case.has_id_inputs else rng.normal(size=shape).astype("float32")
    return X, rng.randint(0, 3, (ROW_COUNT, *case.target_shape)).astype("int32")


def train_model(case, seed=0, **settings):
    """Train the model of `case`, and return the model and its history. Logs are written to the working directory."""
    nnlib.seed(seed)
    model = case.build_model()
    settings |= {"batch_size": BATCH_SIZE, "epochs": EPOCH_COUNT, "progress": False, **case.make_settings()}
    if case.make_optimizer:
        settings["optimizer"] = case.make_optimizer(model)
    return model, nnlib.fit(model, *make_data(case), **settings)


def flatten_weights(model):
    return np.concatenate([variable.get_value().ravel() for variable in model.variables().values()])


def make_vector_values():
    return np.random.RandomState(0).normal(size=(len(TOKENS), 3)).astype("float32")


def write_fixtures(directory):
    for name, case in CASES.items():
        path = directory / f"{name}.safetensors"
        train_model(case, checkpoint=path, max_steps=SAVED_STEP_COUNT)
        outputs = nnlib.predict(nnlib.load(path, CUSTOM_CLASSES), make_data(case)[0])
        model, history = train_model(case)
        np.savez(path.with_suffix(".npz"), outputs=outputs, weights=flatten_weights(model), loss=history["loss"])
    for name, format in VECTOR_FILES.items():
        nnlib.vectors.save(nnlib.vectors.WordVectors(TOKENS, make_vector_values()), directory / name, format)


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
