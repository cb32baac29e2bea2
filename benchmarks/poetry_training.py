"""The time to a test loss of 3.92 on Song ci: the poetry example's quick recipe, and a tuned LSTM in PyTorch."""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import BenchmarkCase, Measurement, configure_torch

EXAMPLE_DIRECTORY = Path(__file__).parent.parent / "examples/poetry"
HIDDEN_SIZE = 256
BATCH_SIZE = 32
SEQUENCE_LENGTH = 32
EPOCH_COUNT = 3
DROPOUT_RATE = 0.1
LEARNING_RATE = 0.004


def set_up_nnlib_training():
    """Return a workload that times all of train.py, including imports, compilation, sampling, plots and checkpoints."""

    def run_training():
        with tempfile.TemporaryDirectory() as output_directory:
            start_time = time.perf_counter()
            command = [sys.executable, EXAMPLE_DIRECTORY / "train.py", "--out", output_directory]
            last_line = subprocess.check_output(command, encoding="utf-8").splitlines()[-1]
            return Measurement(time.perf_counter() - start_time, last_line.partition(" nats")[0])

    return run_training


def set_up_torch_training():
    """Return a workload that times only the training steps of a one-layer LSTM with tied embeddings.

    It uses AdamW with linear warm-up and decay, in float32.
    """
    from nnlib.datasets import song_ci
    from nnlib.poetry.training import VOCABULARY_SIZE
    from nnlib.poetry.training_data import split_poems
    from nnlib.text import Lanes, Vocabulary

    torch = configure_torch(os.cpu_count())
    nn = torch.nn
    F = torch.nn.functional
    torch.manual_seed(0)
    training_text, _, test_text = ("".join(poem + "\n\n" for poem in poems) for poems in split_poems(song_ci()))
    vocabulary = Vocabulary.from_counts(Counter(training_text), VOCABULARY_SIZE)
    embedding = nn.Embedding(VOCABULARY_SIZE, HIDDEN_SIZE)
    lstm = nn.LSTM(HIDDEN_SIZE, HIDDEN_SIZE)
    head = nn.Linear(HIDDEN_SIZE, VOCABULARY_SIZE)
    model = nn.ModuleList([embedding, lstm, head])
    head.weight = nn.init.uniform_(embedding.weight, -0.1, 0.1)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.1, fused=True)

    def iter_losses(batches, dropout_rate):
        """Yield the summed loss of each minibatch."""
        state = None
        for x, y, mask in batches:
            hidden, state = lstm(F.dropout(embedding(torch.tensor(x.T).long()), dropout_rate), state)
            state = tuple(tensor.detach() for tensor in state)
            y = torch.tensor(y.T).long().where(torch.tensor(mask.T), -100)
            yield F.cross_entropy(head(F.dropout(hidden, dropout_rate)).flatten(0, 1), y.flatten(), reduction="sum")

    def run_training():
        batches = Lanes(vocabulary.encode(training_text), BATCH_SIZE, SEQUENCE_LENGTH)
        step_count = EPOCH_COUNT * len(batches)
        start_time = time.perf_counter()
        for step, loss in enumerate(loss for _ in range(EPOCH_COUNT) for loss in iter_losses(batches, DROPOUT_RATE)):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, (step + 1) / 100, 2 * (1 - step / step_count))
            optimizer.zero_grad()
            (loss / (BATCH_SIZE * SEQUENCE_LENGTH)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        seconds = time.perf_counter() - start_time
        with torch.no_grad():
            test_loss = sum(iter_losses(Lanes(vocabulary.encode(test_text), 16, 64), 0)) / len(test_text)
        return Measurement(seconds, f"test loss {test_loss:.4f}")

    return run_training


CASES = [
    BenchmarkCase(
        "Poet, quick recipe", {"nnlib": set_up_nnlib_training, "PyTorch": set_up_torch_training}, round_count=0
    )
]
