"""The word2vec training loop."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from nnlib import random
from nnlib._utils.files import NUMBA_CACHE, add_path_to_errors
from nnlib._utils.progress import create_progress_bar
from nnlib._utils.validation import check_fraction, check_int, check_positive
from nnlib.runtime import function
from nnlib.text import Corpus, Vocabulary
from nnlib.text.corpus import CorpusSource
from nnlib.vectors.encoded_corpus import EncodedCorpus
from nnlib.vectors.word_vectors import WordVectors

_FINAL_RATE_FRACTION = 0.002  # the final learning rate, as a fraction of the initial learning rate
_MAX_WINDOW = 1000
_MAX_NEGATIVES = 1000


def _get_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def train(
    source: Corpus | CorpusSource,
    dim: int | None = None,
    *,
    cbow: bool = False,
    window: int = 5,
    negatives: int = 5,
    sample: float | None = None,
    learning_rate: float = 0.05,
    min_count: int = 5,
    max_size: int | None = None,
    epochs: int = 5,
    start: WordVectors | None = None,
    threads: int | None = None,
    device: str | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    on_epoch: Callable[[int, float], object] | None = None,
) -> WordVectors:
    """Train word vectors by skip-gram or CBOW with negative sampling (Mikolov et al., 2013).

    Let h be the input vector of a context token, or for CBOW the mean over the window. With the output vector u of the
    centre token and the output vectors uₖ of the negative samples::

        loss = -log sigmoid(u · h) - Σₖ log sigmoid(-uₖ · h)

    Negatives are sampled in proportion to `count ** 0.75`.

    Parameters
    ----------
    source : Corpus, path or iterable
        A `Corpus`, or a source for one, such as a path or token lists, which is read as words with a document per line.
    dim : int, optional
        The vector size. The default is `start.dim`, or 100 without `start`.
    cbow : bool
        Whether to use CBOW instead of skip-gram.
    window : int
        The maximum number of context tokens on each side. Each centre token samples its window size from 1 to `window`.
        Windows do not cross document boundaries.
    negatives : int
        The number of negative samples per window.
    sample : float, optional
        The subsampling threshold: a token with frequency f is retained with probability √(sample / f) + sample / f, and
        0 disables subsampling. The default is max(0.0001, 2000 / tokens), which retains a larger fraction of a corpus
        of under 20 million tokens.
    learning_rate : float
        The initial learning rate. It decays linearly to 0.2% of this value.
    min_count, max_size : int
        The vocabulary limits, as in `Vocabulary.from_counts`. Excluded tokens are skipped and have no vector.
    epochs : int
        The number of passes over the corpus.
    start : WordVectors, optional
        Initial vectors, matched by token and exempt from `min_count`. Vectors of tokens absent from the corpus are
        copied to the result.
    threads : int, optional
        The number of threads; by default one per CPU. With one thread, a seed makes the result reproducible.
    device : str, optional
        A device such as "gpu", to train on in large batches instead of on threads. A CPU device is slower than threads.
    seed : int, optional
        The random seed. By default it is drawn from nnlib's global generator.
    progress : bool, optional
        Whether to show a progress bar. By default it is shown in interactive use.
    on_epoch : callable, optional
        Called after each epoch with the epoch number, starting at 1, and the mean loss.

    Returns
    -------
    WordVectors
        Vectors of shape (tokens, dim), with the mean loss of each epoch in `losses`.

    Examples
    --------
    >>> vectors = train([["to", "be", "or", "not", "to", "be"]] * 5, dim=8, min_count=10)
    >>> vectors.tokens, vectors["be"].shape
    (['be', 'to'], (8,))
    """
    # Both modules import Numba, which is slow, so they are imported lazily.
    from nnlib.vectors.cpu_trainer import BlockReader, CpuTrainer
    from nnlib.vectors.device_trainer import DeviceTrainer

    if not isinstance(start, WordVectors | None):
        raise TypeError(f"start must be WordVectors, such as the result of load, but got {start!r}.")
    dim = check_int("dim", (100 if start is None else start.dim) if dim is None else dim)
    if start is not None and start.dim != dim:
        raise ValueError(f"dim is {dim}, but the vectors in start have {start.dim} dimensions.")
    window = check_int("window", window, maximum=_MAX_WINDOW)
    negatives = check_int("negatives", negatives, maximum=_MAX_NEGATIVES)
    epochs = check_int("epochs", epochs)
    sample = None if sample is None else check_fraction("sample", sample)
    learning_rate = check_positive("learning_rate", learning_rate)
    threads = _get_cpu_count() if threads is None else check_int("threads", threads)
    if device is not None:
        function([], device=device)  # raises for an unavailable device before the corpus is read
        threads = 1
    Vocabulary.check_limits(max_size, min_count)
    entropy = random.get_entropy(seed)
    rng = np.random.default_rng(entropy)
    corpus = source if isinstance(source, Corpus) else Corpus(source, "word")

    with closing(EncodedCorpus(corpus)) as encoded_corpus:
        corpus_counts = encoded_corpus.counts
        pretrained_counts = {
            token: max(corpus_counts[token], min_count) for token in start or () if token in corpus_counts
        }
        vocabulary = Vocabulary.from_counts(corpus_counts | pretrained_counts, max_size, min_count, corpus.unit, end=())
        tokens = vocabulary.tokens[1:]
        counts = np.array([corpus_counts[token] for token in tokens])
        sample = max(1e-4, 2000 / counts.sum()) if sample is None else sample
        trainer_arguments = (counts, dim, window, negatives, bool(cbow))
        reader = BlockReader(encoded_corpus, tokens, counts, sample)
        trainer = CpuTrainer(*trainer_arguments) if device is None else DeviceTrainer(*trainer_arguments, device)
        for rows in np.array_split(trainer.inputs, 64):
            rows[:] = (2 * rng.random(rows.shape, np.float32) - 1) / dim
        if start is not None:
            start.copy_rows(tokens, trainer.inputs, trainer.outputs)

        block_size = max(min(trainer.block_size, encoded_corpus.length // (8 * threads)), 256)
        n_blocks = math.ceil(encoded_corpus.length / block_size)
        losses = []
        rates = np.linspace(learning_rate, learning_rate * _FINAL_RATE_FRACTION, epochs * n_blocks + 1).tolist()

        def train_block(rate_index: int, block_index: int, seed: int) -> tuple[float, int]:
            with add_path_to_errors(NUMBA_CACHE):  # the first call compiles the kernels and writes them to the cache
                ids, centres = reader.read_block(block_index * block_size, (block_index + 1) * block_size, seed)
                return trainer.train_block(ids, centres, rates[rate_index : rate_index + 2], seed + 3)

        pool = ThreadPoolExecutor(threads)
        try:
            with create_progress_bar("", epochs * encoded_corpus.length, 0, "token", progress) as bar:
                for epoch in range(epochs):
                    rate_indices = range(epoch * n_blocks, (epoch + 1) * n_blocks)
                    block_indices = rng.permutation(n_blocks).tolist()
                    seeds = rng.integers(2**62, size=n_blocks).tolist()
                    totals = np.zeros(2)
                    results = pool.map(train_block, rate_indices, block_indices, seeds)
                    for block_index, block_totals in zip(block_indices, results, strict=True):
                        totals += block_totals
                        bar.update(min(block_size, encoded_corpus.length - block_index * block_size))
                    losses.append(_compute_mean_loss(totals[0], totals[1], negatives, corpus))
                    bar.set_postfix(loss=losses[-1])
                    if on_epoch:
                        on_epoch(epoch + 1, losses[-1])
        finally:
            pool.shutdown(cancel_futures=True)

    result = WordVectors(tokens, trainer.inputs, outputs=trainer.outputs, losses=losses)
    return result if start is None else result.with_the_rest_of(start)


def _compute_mean_loss(total_loss: float, term_count: float, negatives: int, corpus: Corpus) -> float:
    """Return the mean loss of an epoch. Raise if the epoch had no training pairs or diverged."""
    if not term_count:
        raise ValueError(
            f"No window in {corpus.name} contains two tokens. A document needs at least two tokens after filtering by "
            "min_count and sample; for text without spaces use unit='char'."
        )
    mean_loss = total_loss / term_count
    untrained_loss = (1 + negatives) * math.log(2)
    if not mean_loss <= 3 * untrained_loss:
        raise FloatingPointError(f"Training diverged: the mean loss is {mean_loss:.3g}. Lower learning_rate.")
    return float(mean_loss)
