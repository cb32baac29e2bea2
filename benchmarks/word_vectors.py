"""word2vec in nnlib and gensim, with equal hyperparameters and thread counts. The training cases need NNLIB_DATA.

The gensim variants import this module under another interpreter, so they must not import nnlib.
"""

import itertools
import lzma
import os
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
from harness import BenchmarkCase, Measurement, run_gensim_code

DATA_DIRECTORY = Path(os.environ.get("NNLIB_DATA", "missing")).resolve()
EXAMPLE_PATH = Path(__file__).parent.parent / "examples/word2vec.py"
DEFAULT_HYPERPARAMETERS = {
    "dim": 100,
    "window": 5,
    "negatives": 5,
    "sample": 1e-4,
    "learning_rate": 0.05,
    "epochs": 3,
    "cbow": False,
}
SUBSET_LINE_COUNT = 340  # 20% of the English corpus
ANALOGY_VOCABULARY_SIZE = 30_000
QUALITY_FORMAT = "analogies {:.1%}, WordSim-353 {:.3f}"


@cache
def get_temporary_directory():
    return tempfile.TemporaryDirectory()


def write_corpus(name, line_count=None):
    """Write a corpus for both libraries: space-separated words, at most 10,000 per line, which is gensim's limit."""
    if name == "enwiki":
        words = lzma.decompress((DATA_DIRECTORY / "enwiki/enwiki2018-100m.txt.xz").read_bytes()).decode().split()
        lines = itertools.batched(words, 10_000)
    else:
        lines = (DATA_DIRECTORY / "songci/songci.txt").read_text("utf-8").split()
    path = Path(get_temporary_directory().name) / name
    path.write_text("".join(" ".join(line) + "\n" for line in itertools.islice(lines, line_count)), "utf-8")
    return path


def evaluate_nnlib_vectors(vectors):
    from nnlib.vectors import evaluate_analogies, evaluate_pairs

    directory = Path(run_gensim_code("from gensim.test.utils import datapath; print(datapath(''))"))
    accuracy = evaluate_analogies(vectors, directory / "questions-words.txt", ANALOGY_VOCABULARY_SIZE).accuracy
    return QUALITY_FORMAT.format(accuracy, evaluate_pairs(vectors, directory / "wordsim353.tsv").spearman)


def evaluate_gensim_vectors(vectors):
    """Return the metrics of `evaluate_nnlib_vectors` for gensim's `KeyedVectors`.

    Both libraries compute identical scores for the same `vectors`.
    """
    from gensim.test.utils import datapath

    accuracy, _ = vectors.evaluate_word_analogies(datapath("questions-words.txt"), ANALOGY_VOCABULARY_SIZE)
    _, spearman, _ = vectors.evaluate_word_pairs(datapath("wordsim353.tsv"))
    return QUALITY_FORMAT.format(accuracy, spearman.statistic)


def set_up_nnlib_training(corpus, hyperparameters, device=None):
    """Return a workload that reports the mean epoch duration.

    The first epoch is excluded, because it includes compilation.
    """
    from nnlib.vectors import train

    path = write_corpus(*corpus)

    def run_training():
        epoch_end_times = []

        def record_time(*_):
            epoch_end_times.append(time.perf_counter())

        vectors = train(path, **hyperparameters, device=device, progress=False, on_epoch=record_time)
        seconds = float(np.mean(np.diff(epoch_end_times)))
        return Measurement(seconds, evaluate_nnlib_vectors(vectors) if corpus == ("enwiki",) else "")

    return run_training


def build_gensim_model(hyperparameters):
    from gensim.models import Word2Vec

    gensim_names = {"dim": "vector_size", "negatives": "negative", "learning_rate": "alpha"}
    options = {gensim_names.get(name, name): value for name, value in hyperparameters.items() if name != "cbow"}
    return Word2Vec(**options, sg=not hyperparameters["cbow"], workers=os.cpu_count())


def set_up_gensim_training(corpus, hyperparameters, from_memory):
    path = write_corpus(*corpus)
    if from_memory:
        with path.open(encoding="utf-8") as file:
            source = {"corpus_iterable": [list(map(sys.intern, line.split())) for line in file]}
    else:
        source = {"corpus_file": str(path)}

    def run_training():
        model = build_gensim_model(hyperparameters)
        model.build_vocab(**source)
        start_time = time.perf_counter()
        model.train(
            **source, total_examples=model.corpus_count, total_words=model.corpus_total_words, epochs=model.epochs
        )
        seconds = (time.perf_counter() - start_time) / model.epochs
        return Measurement(seconds, evaluate_gensim_vectors(model.wv) if corpus == ("enwiki",) else "")

    return run_training


def make_training_case(name, corpus, gensim_modes=("corpus_file",), round_count=0, device=None, **overrides):
    hyperparameters = DEFAULT_HYPERPARAMETERS | overrides
    variants = {"nnlib": partial(set_up_nnlib_training, corpus, hyperparameters, device)}
    for mode in gensim_modes:
        variants[f"gensim, {mode}"] = partial(set_up_gensim_training, corpus, hyperparameters, mode == "from memory")
    return BenchmarkCase(f"word2vec, {name}: epoch", variants, round_count)


def run_gensim_example(corpus_path, output_directory):
    model = build_gensim_model(DEFAULT_HYPERPARAMETERS | {"epochs": 5})
    model.build_vocab(corpus_file=corpus_path)
    model.train(corpus_file=corpus_path, total_words=model.corpus_total_words, epochs=5)
    model.wv.save_word2vec_format(f"{output_directory}/vectors.txt")


def set_up_example_script(library):
    path = str(write_corpus("enwiki"))
    output_directory = get_temporary_directory().name
    arguments = {
        "nnlib": [EXAMPLE_PATH, path, "--out", output_directory, "--sample", "1e-4", "--no-plot"],
        "gensim": ["-c", f"import word_vectors; word_vectors.run_gensim_example({path!r}, {output_directory!r})"],
    }
    return partial(subprocess.check_output, [sys.executable, *arguments[library]], cwd=Path(__file__).parent)


def write_random_vectors(name):
    """Write 68,000 x 100 random vectors to the temporary file `name`, and return its path.

    The file has word2vec's text or binary format, and is byte-identical for both libraries.
    """
    matrix = np.random.default_rng(0).normal(size=(68_000, 100)).astype("<f4")
    with open(path := f"{get_temporary_directory().name}/{name}", "wb") as file:
        file.write(b"%d %d\n" % matrix.shape)
        for index, row in enumerate(matrix):
            values = row.tobytes() if name.endswith("bin") else " ".join(map(str, row)).encode()
            file.write(b"w%d %b\n" % (index, values))
    return path


def set_up_loading(library, name):
    path = write_random_vectors(name)
    if library == "nnlib":
        from nnlib.vectors import load

        return partial(load, path)
    from gensim.models import KeyedVectors

    return partial(KeyedVectors.load_word2vec_format, path, binary=name.endswith("bin"))


def set_up_neighbour_queries(variant_name):
    library = variant_name.partition(",")[0]
    vectors = set_up_loading(library, "vectors.bin")()
    tokens = [f"w{index}" for index in range(1000)]
    if variant_name == "nnlib, as a list":
        return partial(vectors.neighbours, tokens)
    return lambda: list(map(vectors.most_similar if library == "gensim" else vectors.neighbours, tokens))


def set_up_skipgram_layer(vocabulary_size):
    import nnlib

    model = nnlib.layers.SkipGram(vocabulary_size, 128)
    id_pairs = (vocabulary_size ** np.random.rand(2, 128 * 2000)).astype(int) - 1
    return partial(nnlib.fit, model, *id_pairs, optimizer=nnlib.optimizers.sgd, batch_size=128, progress=False)


LIBRARIES = ("nnlib", "gensim")
GENSIM_INPUT_MODES = ("from memory", "corpus_file")
CORPUS_CASES = [
    make_training_case("English", ("enwiki",), GENSIM_INPUT_MODES),
    make_training_case("Song ci", ("songci",), GENSIM_INPUT_MODES, sample=1e-3),
    make_training_case("CBOW", ("enwiki",), GENSIM_INPUT_MODES, cbow=True),
    *(
        make_training_case(
            f"a fifth of English, {name} {value}", ("enwiki", SUBSET_LINE_COUNT), epochs=2, **{name: value}
        )
        for name, value in (("dim", 50), ("dim", 300), ("negatives", 15), ("window", 10))
    ),
    BenchmarkCase(
        "word2vec, the whole example, 5 epochs",
        {library: partial(set_up_example_script, library) for library in LIBRARIES},
        round_count=0,
    ),
]
CASES = [
    *(CORPUS_CASES if DATA_DIRECTORY.is_dir() else []),
    *(
        BenchmarkCase(
            f"Loading 68,000 x 100 {file_name}",
            {library: partial(set_up_loading, library, file_name) for library in LIBRARIES},
            round_count=3,
        )
        for file_name in ("vectors.txt", "vectors.bin")
    ),
    BenchmarkCase(
        "1,000 neighbour queries",
        {name: partial(set_up_neighbour_queries, name) for name in ("nnlib", "nnlib, as a list", "gensim")},
        round_count=5,
    ),
    BenchmarkCase(
        "`SkipGram`, NCE, SGD: step",
        {f"nnlib, {size:,} rows": partial(set_up_skipgram_layer, size) for size in (5000, 500_000)},
        round_count=3,
        iteration_count=2000,
    ),
]
