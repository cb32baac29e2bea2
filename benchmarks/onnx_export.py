"""Prediction in onnxruntime, with models exported from nnlib and the same architectures exported from PyTorch.

Both files have dynamic batch and time axes and return probabilities. PyTorch has two exporters, and the faster file is
reported. The PyTorch CNN takes channels-first input, so its graph has no transpose.
"""

import os
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cnn_and_transformer import CNNConfig, TransformerConfig
from harness import BenchmarkCase, format_row_count


class MLPConfig(NamedTuple):
    input_size: int = 784
    hidden_size: int = 256

    def generate_data(self, row_count):
        return np.random.default_rng(0).random((row_count, self.input_size), "float32"), None

    def build_nnlib_model(self):
        from nnlib import layers

        hidden_layers = [layers.Dense(n_in, self.hidden_size, "relu") for n_in in (self.input_size, self.hidden_size)]
        return layers.Sequential(*hidden_layers, layers.Logistic(self.hidden_size, 10))

    def build_torch_model(self, torch):
        """Return the module and its forward function."""
        nn = torch.nn
        blocks = [[nn.Linear(n_in, self.hidden_size), nn.ReLU()] for n_in in (self.input_size, self.hidden_size)]
        model = nn.Sequential(*blocks[0], *blocks[1], nn.Linear(self.hidden_size, 10))
        return model, model


class LSTMConfig(NamedTuple):
    """An embedding, an LSTM, and a classifier with ten classes on the last step."""

    sequence_length: int = 32
    hidden_size: int = 128
    layer_count: int = 2

    def generate_data(self, row_count):
        return np.random.default_rng(0).integers(0, 1000, (row_count, self.sequence_length)), None

    def build_nnlib_model(self):
        from nnlib import layers

        size = self.hidden_size
        encoder = [layers.Embedding(1000, size), layers.LSTM(size, size, self.layer_count), layers.LastStep()]
        return layers.Sequential(*encoder, layers.Logistic(size, 10))

    def build_torch_model(self, torch):
        """Return the module and its forward function."""
        nn = torch.nn
        size = self.hidden_size
        embedding = nn.Embedding(1000, size)
        lstm = nn.LSTM(size, size, self.layer_count, batch_first=True)
        head = nn.Linear(size, 10)
        return nn.ModuleList([embedding, lstm, head]), lambda x: head(lstm(embedding(x))[1][0][-1])


def export_nnlib(config, path, X):
    import nnlib

    nnlib.export_onnx(config.build_nnlib_model(), path, X)
    return X


def export_torch(uses_dynamo, config, path, X):
    import torch

    module, compute_logits = config.build_torch_model(torch)
    if isinstance(config, CNNConfig):
        compute_logits = module.to(memory_format=torch.contiguous_format)
        X = np.ascontiguousarray(np.moveaxis(X, 3, 1))

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, x):
            return compute_logits(x).softmax(1)

    axis_names = {0: "batch", 1: "time"} if X.dtype.kind == "i" else {0: "batch"}
    options = {"dynamic_shapes": [axis_names]} if uses_dynamo else {"dynamic_axes": {"X": axis_names}}
    example = torch.from_numpy(np.concatenate([X[:1]] * 3))  # PyTorch treats a size of 1 as static
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Classifier().eval(), (example,), path, input_names=["X"], dynamo=uses_dynamo, verbose=False, **options
        )
    return X


def set_up_session(export_model, config, row_count, call_count, thread_count):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Stop idle threads from spin-waiting, which would slow the next variant.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        inputs = {"X": export_model(config, path, config.generate_data(row_count)[0])}
        session = onnxruntime.InferenceSession(path, options)
    return lambda: [session.run(None, inputs) for _ in range(call_count)]


EXPORTERS = {
    "nnlib #": export_nnlib,
    "PyTorch #dynamo": partial(export_torch, True),
    "PyTorch #TorchScript": partial(export_torch, False),
}


def make_case(name, config, row_count, call_count):
    thread_counts = sorted({1, os.cpu_count()}) if row_count == 1 else [os.cpu_count()]
    variants = {
        f"{library} {count}": partial(set_up_session, export_model, config, row_count, call_count, count)
        for library, export_model in EXPORTERS.items()
        for count in thread_counts
    }
    return BenchmarkCase(f"ONNX, {name}: {format_row_count(row_count)}", variants, 7, call_count, worker_group="ONNX")


#: Maps each model name to its configuration and its call counts per run for 1 row and for 1,000 rows.
MODELS = {
    "MLP": (MLPConfig(), 2000, 20),
    "CNN": (CNNConfig(), 1000, 2),
    "LSTM": (LSTMConfig(), 300, 1),
    "transformer": (TransformerConfig(sequence_length=32, hidden_size=128, layer_count=2), 200, 1),
}
CASES = [
    make_case(name, config, row_count, call_count)
    for name, (config, *call_counts) in MODELS.items()
    for row_count, call_count in zip((1, 1000), call_counts, strict=True)
]
