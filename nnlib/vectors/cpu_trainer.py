"""The multithreaded word2vec trainer: its embedding matrices, and the training of one block by one thread."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nnlib._utils.buffers import allocate_aligned
from nnlib._utils.math import ceil_divide
from nnlib.vectors import cpu_kernel
from nnlib.vectors.encoded_corpus import END, EncodedCorpus
from nnlib.vectors.simd import LANES

#: The stability limit on the learning rate times the number of gradient terms that one step sums into a row.
MAX_STABLE_STEP = 0.55
_MARGIN = 1024  # tokens read on each side of a block, so that its windows are complete after subsampling
_MAX_GROUP_SIZE = 20
_MULTIPLICATIONS_PER_BLOCK = 2**28  # bounds the run time of a block to tens of milliseconds


def build_alias_table(weights: NDArray) -> NDArray[np.uint32]:
    """Return Walker's alias table for sampling indices in proportion to `weights`.

    Row i contains the acceptance probability of i scaled to 2³², the index i, and the alias to use on rejection.
    """
    probabilities = (weights * (len(weights) / weights.sum())).tolist()
    aliases = list(range(len(weights)))
    small = [row for row, probability in enumerate(probabilities) if probability < 1]
    large = [row for row, probability in enumerate(probabilities) if probability >= 1]
    while small and large:
        row = small.pop()
        aliases[row] = alias = large[-1]
        probabilities[alias] -= 1 - probabilities[row]
        if probabilities[alias] < 1:
            small.append(large.pop())
    thresholds = np.clip(probabilities, 0, 1) * (2**32 - 1)
    return np.column_stack([thresholds, range(len(weights)), aliases]).astype(np.uint32)


class CpuTrainer:
    """The input and output embedding matrices, with each row padded to a multiple of the cache line size.

    Attributes
    ----------
    inputs, outputs
        Views of shape (vocabulary, dim), initialized to zero.
    block_size
        The recommended number of tokens per call of `train_block`.
    """

    def __init__(self, counts: NDArray, dim: int, window: int, negatives: int, cbow: bool) -> None:
        width = ceil_divide(dim, LANES) * LANES
        self._padded_matrices = [allocate_aligned((len(counts), width), np.dtype(np.float32)) for _ in range(2)]
        for matrix in self._padded_matrices:
            matrix.fill(0)
        self.inputs, self.outputs = (matrix[:, :dim] for matrix in self._padded_matrices)
        self.block_size = _MULTIPLICATIONS_PER_BLOCK // (window * (1 + negatives) * dim)
        self._window = window
        self._cbow = cbow
        noise_weights = counts**0.75
        self._alias_table = build_alias_table(noise_weights)
        # The expected multiplicity of the most frequent token among the targets, if that token is the centre.
        self._max_multiplicity = 1 + negatives * noise_weights.max() / noise_weights.sum()
        self._train_windows = cpu_kernel.build_training_loop(width, 1 + negatives, cbow)
        self._scratch_size, self._offset_count = cpu_kernel.compute_scratch_sizes(width, 1 + negatives, window)

    def train_block(self, ids: NDArray, centres: range, rates: Sequence[float], seed: int) -> tuple[float, int]:
        """Train on the window around each index of `ids` in `centres`. Return the summed loss and its term count.

        The learning rate decays linearly from `rates[0]` to `rates[1]`.
        """
        if not len(centres):
            return 0.0, 0
        scratch = allocate_aligned((self._scratch_size,), np.dtype(np.float32))
        scratch.fill(0)
        if self._cbow:
            group_size = 2 * self._window
        else:
            stable_size = MAX_STABLE_STEP / (max(*rates, 1e-9) * self._max_multiplicity)
            group_size = int(np.clip(stable_size, 1, _MAX_GROUP_SIZE))
        return self._train_windows(
            *(matrix.ravel() for matrix in self._padded_matrices),
            ids,
            centres.start,
            centres.stop,
            self._window,
            group_size,
            self._alias_table,
            *map(float, rates),
            np.uint64(seed),
            scratch,
            np.zeros(self._offset_count, np.int64),
        )


class BlockReader:
    """Reads blocks of a corpus as embedding row indices, subsampled and without out-of-vocabulary tokens."""

    def __init__(self, corpus: EncodedCorpus, tokens: Sequence[str], counts: NDArray, sample: float) -> None:
        rows_by_token = {token: row for row, token in enumerate(tokens)}
        rows = np.array([rows_by_token.get(token, -1) for token in corpus.counts])
        ratio = sample * counts.sum() / counts if sample else np.ones(len(counts))
        keep_thresholds = np.minimum(np.sqrt(ratio) + ratio, 1) * (2**31 - 1)
        entries = np.column_stack([rows, np.where(rows < 0, -1, keep_thresholds[rows])])
        self._corpus = corpus
        self._table = np.vstack([entries, [END, 2**31 - 1]]).astype(np.int32)

    def read_block(self, start: int, stop: int, seed: int) -> tuple[NDArray, range]:
        """Return the subsampled ids of [start, stop) with both margins, and the index range without the margins."""
        ids = np.empty(stop - start + 2 * _MARGIN, np.int32)
        offsets = [0]
        for index, bounds in enumerate([(start - _MARGIN, start), (start, stop), (stop, stop + _MARGIN)]):
            state = np.uint64(seed + index)
            count = cpu_kernel.subsample_ids(self._corpus.read_ids(*bounds), self._table, state, ids[offsets[-1] :])
            offsets.append(offsets[-1] + count)
        return ids[: offsets[3]], range(offsets[1], offsets[2])
