"""Language models: complete training steps (embedding, recurrent stack, softmax, clipping, Adam), and sampling."""

import os
import tempfile
import time
from functools import partial
from typing import NamedTuple

import numpy as np
from harness import BenchmarkCase, configure_torch, make_torch_variants


class LanguageModelConfig(NamedTuple):
    batch_size: int
    sequence_length: int
    layer_count: int
    hidden_size: int
    vocabulary_size: int
    batch_count: int  # the number of batches in each timed run
    architecture: str = "LSTM"
    precision: str | None = None
    is_masked: bool = False

    def generate_data(self):
        """Return Zipf-distributed inputs and targets, and a mask. With `is_masked`, rows have up to 50% padding."""
        rng = np.random.default_rng(0)
        row_count = self.batch_count * self.batch_size
        ids = (self.vocabulary_size ** rng.random((row_count, self.sequence_length + 1))).astype("int32") - 1
        min_length = self.sequence_length // 2 if self.is_masked else self.sequence_length
        lengths = rng.integers(min_length, self.sequence_length + 1, row_count)
        return ids[:, :-1], ids[:, 1:], np.arange(self.sequence_length) < lengths[:, None]


SMALL_LSTM = LanguageModelConfig(3, 32, 3, 128, 5000, batch_count=100)
POEM_LSTM = LanguageModelConfig(64, 64, 2, 256, 5000, batch_count=6)
WORD_LSTM = LanguageModelConfig(20, 35, 2, 650, 10_000, batch_count=6)
LARGE_LSTM = LanguageModelConfig(128, 64, 2, 1024, 10_000, batch_count=1)
HEAD_SIZE = 64  # the attention head size when `architecture` is "Transformer"
CLIP_NORM = 5
SAMPLED_TOKEN_COUNT = 1000


def build_nnlib_model(config):
    from nnlib import layers

    size = config.hidden_size
    if config.architecture == "Transformer":
        stack = [layers.TransformerBlock(size, size // HEAD_SIZE, causal=True) for _ in range(config.layer_count)]
    else:
        stack = [getattr(layers, config.architecture)(size, size, config.layer_count)]
    embedding = layers.Embedding(config.vocabulary_size, size)
    head = layers.Logistic(size, config.vocabulary_size)
    return layers.Sequential(embedding, *stack, head)


def build_nnlib_step(config):
    import pytensor.tensor as T

    import nnlib
    from nnlib.optimizers import adam, clip_by_global_norm

    model = build_nnlib_model(config)
    x = T.imatrix()
    y = T.imatrix()
    mask = T.matrix(dtype="bool")
    cost = model.cost(x, y, mask if config.is_masked else None)
    updates = adam(model.params, clip_by_global_norm(T.grad(cost, model.params), CLIP_NORM)[0])
    return nnlib.function([x, y, mask], cost, updates=updates, precision=config.precision)


def set_up_nnlib_epoch(config):
    return partial(build_nnlib_step(config).epoch, *config.generate_data(), batch_size=config.batch_size)


def set_up_nnlib_batch_loop(config):
    step = build_nnlib_step(config)
    split_arrays = [np.split(array, config.batch_count) for array in config.generate_data()]
    return lambda: [step(*batch) for batch in zip(*split_arrays, strict=True)]


def build_torch_stack(torch, config):
    """Return the layers between the embedding and the softmax, and their forward function.

    The forward function takes input of shape (time, batch, features).
    """
    nn = torch.nn
    size = config.hidden_size
    if config.architecture != "Transformer":
        stack = getattr(nn, config.architecture)(size, size, config.layer_count)
        return stack, lambda x: stack(x)[0]
    block = nn.TransformerEncoderLayer(size, size // HEAD_SIZE, 4 * size, 0.0, "gelu", norm_first=True)
    stack = nn.TransformerEncoder(block, config.layer_count, enable_nested_tensor=False)
    causal_mask = nn.Transformer.generate_square_subsequent_mask(config.sequence_length)
    return stack, partial(stack, mask=causal_mask, is_causal=True)


def build_torch_step(torch, config, **optimizer_options):
    """Return a function that runs one training step, and the list of its input batches."""
    nn = torch.nn
    stack, apply_stack = build_torch_stack(torch, config)
    embedding = nn.Embedding(config.vocabulary_size, config.hidden_size)
    head = nn.Linear(config.hidden_size, config.vocabulary_size)
    model = nn.ModuleList([embedding, stack, head])
    optimizer = torch.optim.Adam(model.parameters(), fused=True, **optimizer_options)

    def run_step(x, y, mask):
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, config.precision == "bfloat16", cache_enabled=False):
            # Sequences are right-padded, so the stack runs unpacked, which is faster; the loss excludes the padding.
            hidden = apply_stack(embedding(x))
            if config.is_masked:
                hidden = hidden[mask.bool()]
                y = y[mask.bool()]
            else:
                hidden = hidden.flatten(0, 1)
                y = y.flatten()
            loss = nn.functional.cross_entropy(head(hidden), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        return loss.detach()

    split_tensors = [torch.tensor(array.T).long().split(config.batch_size, dim=1) for array in config.generate_data()]
    return run_step, list(zip(*split_tensors, strict=True))


def set_up_torch_epoch(config, thread_count):
    run_step, batches = build_torch_step(configure_torch(thread_count), config)
    return lambda: [run_step(*batch) for batch in batches]


def set_up_nnlib_sampling(config, token_count):
    from nnlib.text import LanguageModel, Vocabulary

    vocabulary = Vocabulary(chr(0x4E00 + index) for index in range(config.vocabulary_size - 1))
    model = LanguageModel(vocabulary, config.hidden_size, n_layers=config.layer_count)
    return partial(model.generate, "一", token_count)


def set_up_torch_cell_sampling(config, token_count, thread_count):
    """Return a sampling workload that uses `LSTMCell` and inverse-CDF sampling.

    For single time steps, `LSTMCell` is faster than `nn.LSTM`, and inverse-CDF sampling is faster than `multinomial`.
    """
    torch = configure_torch(thread_count)
    embedding = torch.nn.Embedding(config.vocabulary_size, config.hidden_size)
    head = torch.nn.Linear(config.hidden_size, config.vocabulary_size)
    cells = [torch.nn.LSTMCell(config.hidden_size, config.hidden_size) for _ in range(config.layer_count)]

    @torch.inference_mode()
    def sample_tokens():
        token = torch.tensor([1])
        states = [None] * config.layer_count
        sampled_tokens = []
        for uniform in torch.rand(token_count, 1) * 0.9999:
            hidden = embedding(token)
            for layer_index, cell in enumerate(cells):
                states[layer_index] = cell(hidden, states[layer_index])
                hidden = states[layer_index][0]
            token = torch.searchsorted(head(hidden)[0].softmax(0).cumsum(0), uniform)
            sampled_tokens.append(token)
        return torch.cat(sampled_tokens).tolist()

    return sample_tokens


def set_up_torch_lstm_sampling(config, token_count):
    torch = configure_torch(1)
    embedding = torch.nn.Embedding(config.vocabulary_size, config.hidden_size)
    head = torch.nn.Linear(config.hidden_size, config.vocabulary_size)
    stack = torch.nn.LSTM(config.hidden_size, config.hidden_size, config.layer_count)

    @torch.inference_mode()
    def sample_tokens():
        token = torch.tensor([[1]])
        state = None
        for _ in range(token_count):
            hidden, state = stack(embedding(token), state)
            token = torch.multinomial(head(hidden[0]).softmax(1), 1)

    return sample_tokens


def set_up_cold_compilation(config):
    """Return a workload that times graph construction and the first step. Only its first run has empty caches."""
    import nnlib  # noqa: F401

    def run_first_step():
        with tempfile.TemporaryDirectory() as os.environ["NNLIB_CACHE"]:
            start_time = time.perf_counter()
            build_nnlib_step(config)(*config.generate_data())
            return time.perf_counter() - start_time

    return run_first_step


def make_step_case(name, config, include_batch_loop=False):
    variants = {"nnlib `.epoch`": partial(set_up_nnlib_epoch, config)}
    if include_batch_loop:
        variants["nnlib, one call a step"] = partial(set_up_nnlib_batch_loop, config)
    if config.batch_size < 8:
        variants |= make_torch_variants(set_up_torch_epoch, config)
    else:
        variants["PyTorch"] = partial(set_up_torch_epoch, config, os.cpu_count())
    return BenchmarkCase(f"{name}: step", variants, round_count=5, iteration_count=config.batch_count)


def make_sampling_case(name, config):
    cell_variants = make_torch_variants(set_up_torch_cell_sampling, config, SAMPLED_TOKEN_COUNT)
    variants = {
        "nnlib": partial(set_up_nnlib_sampling, config, SAMPLED_TOKEN_COUNT),
        "PyTorch, `nn.LSTM`": partial(set_up_torch_lstm_sampling, config, SAMPLED_TOKEN_COUNT),
        **{variant_name.replace(" #", ", cells #"): factory for variant_name, factory in cell_variants.items()},
    }
    return BenchmarkCase(f"Sampling, {name}: token", variants, iteration_count=SAMPLED_TOKEN_COUNT)


def make_compilation_case(sequence_length):
    config = SMALL_LSTM._replace(sequence_length=sequence_length, batch_count=1)
    name = f"Cold compile, LSTM small, {sequence_length:,} steps"
    return BenchmarkCase(name, {"nnlib": partial(set_up_cold_compilation, config)}, round_count=0)


CASES = [
    make_step_case("LSTM small", SMALL_LSTM, include_batch_loop=True),
    make_step_case("LSTM poem", POEM_LSTM, include_batch_loop=True),
    make_step_case("LSTM poem, bfloat16", POEM_LSTM._replace(precision="bfloat16")),
    make_step_case("LSTM word", WORD_LSTM),
    make_step_case("LSTM poem, 65 characters", POEM_LSTM._replace(vocabulary_size=65, batch_count=12)),
    make_step_case("GRU poem", POEM_LSTM._replace(architecture="GRU")),
    make_step_case("LSTM poem, masked", POEM_LSTM._replace(is_masked=True)),
    make_step_case(
        "LSTM 1 x 100, batch 10 x 200, vocabulary 300", LanguageModelConfig(10, 200, 1, 100, 300, batch_count=40)
    ),
    make_step_case("LSTM poem, vocabulary 50,000", POEM_LSTM._replace(vocabulary_size=50_000, batch_count=1)),
    make_sampling_case("small", SMALL_LSTM),
    make_sampling_case("poem", POEM_LSTM),
    make_compilation_case(sequence_length=32),
    make_compilation_case(sequence_length=1000),
]
