"""Evaluation, text generation, corpus encoding, saving and loading at a small and a large size, and import time."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

import feedforward
import numpy as np
from feedforward import MLPConfig
from harness import BenchmarkCase, configure_torch, make_torch_variants

SAMPLING_OPTIONS = {"plain": {}, "top_k 40": {"top_k": 40}, "top_p 0.9": {"top_p": 0.9}}


def make_temporary_path(name):
    """Return a path in a new subdirectory of NNLIB_CACHE, which the harness deletes."""
    return Path(tempfile.mkdtemp(dir=os.environ["NNLIB_CACHE"])) / name


def repeat_workload(workload, call_count):
    """Return a workload that calls `workload` `call_count` times and discards each result."""

    def run_calls():
        for _ in range(call_count):
            workload()

    return run_calls


def set_up_nnlib_evaluation(config, call_count):
    import nnlib

    model = feedforward.build_nnlib_model(config)
    workload = partial(nnlib.evaluate, model, *config.load_data(), batch_size=config.batch_size)
    return repeat_workload(workload, call_count)


def set_up_torch_evaluation(config, call_count, thread_count):
    import torch

    model = feedforward.build_torch_model(config, thread_count)
    X, Y = map(torch.from_numpy, config.load_data())

    @torch.inference_mode()
    def evaluate_model():
        total_loss = 0
        correct_count = 0
        for x, y in zip(X.split(config.batch_size), Y.long().split(config.batch_size), strict=True):
            logits = model(x)
            total_loss += torch.nn.functional.cross_entropy(logits, y, reduction="sum")
            correct_count += (logits.argmax(1) == y).sum()
        return float(total_loss / len(X)), float(correct_count / len(X))

    return repeat_workload(evaluate_model, call_count)


class GenerationConfig(NamedTuple):
    batch_size: int
    hidden_size: int
    vocabulary_size: int
    token_count: int
    top_k: int | None = None
    top_p: float = 1.0


def set_up_nnlib_generation(config):
    from nnlib.text import LanguageModel, Vocabulary

    model = LanguageModel(Vocabulary(map(str, range(config.vocabulary_size - 1)), "word"), config.hidden_size)
    prompts = ["1"] * config.batch_size
    return partial(model.generate_ids, prompts, config.token_count, top_k=config.top_k, top_p=config.top_p)


def set_up_torch_generation(config, thread_count):
    """Return a generation workload that uses inverse-CDF sampling, which is faster than `multinomial`.

    If `config.top_k` is set, the CDF sums only `config.top_k` probabilities.
    """
    torch = configure_torch(thread_count)
    embedding = torch.nn.Embedding(config.vocabulary_size, config.hidden_size)
    head = torch.nn.Linear(config.hidden_size, config.vocabulary_size)
    cell = torch.nn.LSTMCell(config.hidden_size, config.hidden_size)

    @torch.inference_mode()
    def sample_tokens():
        tokens = torch.ones(config.batch_size, dtype=int)
        state = None
        sampled_tokens = []
        for uniform in torch.rand(config.token_count, config.batch_size, 1) * 0.9999:
            state = cell(embedding(tokens), state)
            logits = head(state[0])
            sorted_ids = None
            if config.top_k or config.top_p < 1:
                logits, sorted_ids = logits.topk(config.top_k) if config.top_k else logits.sort(descending=True)
            cdf = logits.softmax(1).cumsum(1)
            if config.top_p < 1:
                uniform *= cdf.gather(1, torch.searchsorted(cdf, torch.full_like(uniform, config.top_p)))
            indices = torch.searchsorted(cdf, uniform)
            tokens = (indices if sorted_ids is None else sorted_ids.gather(1, indices))[:, 0]
            sampled_tokens.append(tokens)
        return torch.stack(sampled_tokens, 1).numpy()

    return sample_tokens


class CorpusConfig(NamedTuple):
    """A synthetic corpus with 30 Zipf-distributed tokens per line."""

    unit: str
    token_count: int

    def write_corpus(self):
        if self.unit == "char":
            vocabulary = [chr(0x4E00 + index) for index in range(6000)]
            separator = ""
        else:
            vocabulary = [f"w{index}" for index in range(self.token_count // 20)]
            separator = " "
        ids = (len(vocabulary) ** np.random.default_rng(0).random((self.token_count // 30, 30))).astype(int) - 1
        path = make_temporary_path("corpus.txt")
        path.write_text("".join(separator.join(line) + "\n" for line in np.array(vocabulary, object)[ids]), "utf-8")
        return path


def set_up_nnlib_encoding(config, call_count):
    from nnlib.text import Corpus, Vocabulary

    corpus = Corpus(config.write_corpus(), config.unit)
    return repeat_workload(lambda: Vocabulary.from_corpus(corpus, min_count=2).encode(corpus).size, call_count)


def set_up_python_encoding(config, call_count):
    """Return a workload that counts the tokens in one pass over the file and encodes them in a second pass.

    As in nnlib, only the token ids are stored in memory.
    """
    path = config.write_corpus()

    def iter_tokenized_lines():
        with path.open(encoding="utf-8") as file:
            yield from file if config.unit == "char" else ([*line.split(), "\n"] for line in file)

    def encode_corpus():
        counts = Counter(chain.from_iterable(iter_tokenized_lines())).most_common()
        ids = {token: index for index, (token, count) in enumerate(counts, 1) if count >= 2}
        return np.fromiter(map(ids.get, chain.from_iterable(iter_tokenized_lines()), repeat(0)), np.int32).size

    return repeat_workload(encode_corpus, call_count)


def set_up_nnlib_serialization(config, call_count, operation):
    import nnlib

    model = feedforward.build_nnlib_model(config)
    path = make_temporary_path("model")
    nnlib.save(model, path)
    workload = partial(nnlib.load, path, into=model) if operation == "load" else partial(nnlib.save, model, path)
    return repeat_workload(workload, call_count)


def set_up_torch_serialization(config, call_count, operation, library):
    """Return a workload that saves or loads a model with `library`, according to `operation`.

    Saving is atomic, as in nnlib: write `temporary_path`, call `os.fsync`, then rename the file to `path`.
    """
    import safetensors.torch
    import torch

    model = feedforward.build_torch_model(config, os.cpu_count())
    path = make_temporary_path("model")
    temporary_path = make_temporary_path("temporary")
    write_file, read_file = {
        "torch.save": (torch.save, partial(torch.load, mmap=True)),
        "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
    }[library]

    def save_model():
        write_file(model.state_dict(), temporary_path)
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)

    def load_model():
        model.load_state_dict(read_file(path))

    save_model()
    return repeat_workload(load_model if operation == "load" else save_model, call_count)


def set_up_import(module_name):
    return partial(subprocess.run, [sys.executable, "-c", f"import {module_name}"], check=True)


def format_mlp_name(config):
    return f"MLP {'-'.join(map(str, config.layer_sizes))}"


def make_case(name, variants, iteration_count=1):
    return BenchmarkCase(f"Feature: {name}", variants, 5, iteration_count, worker_group="inference_and_io")


def make_evaluation_case(config, call_count):
    variants = {
        "nnlib": partial(set_up_nnlib_evaluation, config, call_count),
        **make_torch_variants(set_up_torch_evaluation, config, call_count),
    }
    return make_case(f"`evaluate`, {format_mlp_name(config)}: {config.row_count:,} rows", variants, call_count)


def make_generation_case(name, config):
    variants = {
        "nnlib": partial(set_up_nnlib_generation, config),
        **make_torch_variants(set_up_torch_generation, config),
    }
    sizes = f"batch {config.batch_size}, LSTM {config.hidden_size}, vocabulary {config.vocabulary_size:,}"
    return make_case(f"generation, {name}, {sizes}: step", variants, config.token_count)


def make_encoding_case(config, call_count):
    variants = {
        "nnlib": partial(set_up_nnlib_encoding, config, call_count),
        "Python": partial(set_up_python_encoding, config, call_count),
    }
    return make_case(f"counting and encoding {config.token_count:,} {config.unit}s", variants, call_count)


def make_serialization_case(operation, layer_sizes, call_count):
    config = MLPConfig(layer_sizes, "", 1)
    variants = {"nnlib": partial(set_up_nnlib_serialization, config, call_count, operation)}
    for library in ("torch.save", "safetensors"):
        variants[library] = partial(set_up_torch_serialization, config, call_count, operation, library)
    return make_case(f"`{operation}`, {format_mlp_name(config)}", variants, call_count)


CASES = [
    make_evaluation_case(MLPConfig((41, 70, 6), "", 1024, 900), call_count=20),
    make_evaluation_case(MLPConfig((300, 700, 400, 130), "", 1024, 30_000), call_count=1),
    *(
        make_generation_case(name, config)
        for name, options in SAMPLING_OPTIONS.items()
        for config in (GenerationConfig(1, 90, 700, 500, **options), GenerationConfig(24, 300, 12_000, 20, **options))
    ),
    *(
        make_encoding_case(CorpusConfig(unit, token_count), call_count)
        for unit in ("char", "word")
        for token_count, call_count in ((30_000, 10), (3_000_000, 1))
    ),
    *(
        make_serialization_case(operation, layer_sizes, call_count)
        for operation in ("save", "load")
        for layer_sizes, call_count in (((41, 70, 6), 20), ((3000, 4000, 3000, 500), 1))
    ),
    make_case("import", {"nnlib": partial(set_up_import, "nnlib"), "PyTorch": partial(set_up_import, "torch")}),
]
