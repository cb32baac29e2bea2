"""Checksums of the data of `fit`. The algorithms are part of the checkpoint file format and must not change."""

import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnlib.training.data import Batches, Block, Stream

_MAX_BYTES = 2**30
_MAX_STEPS = 2**16
_BLOCK_BYTES = 2**24
_ROW_SAMPLE_SIZE = 256


def _iter_blocks(array: NDArray) -> Iterator[NDArray]:
    """Yield the rows of `array` in blocks. If `array` exceeds `_MAX_BYTES`, yield only evenly spaced rows."""
    sample = array[:: 1 + array.nbytes // _MAX_BYTES]
    yield from np.array_split(sample, 1 + sample.nbytes // _BLOCK_BYTES)


def _split_float32(array: NDArray, float_dtype: str) -> tuple[NDArray, NDArray | None]:
    """Return `array` in float32, and its rounding error if `float_dtype` has a higher precision."""
    rounded = np.ascontiguousarray(array, np.float32)
    may_lose_digits = array.itemsize >= 4 if array.dtype.kind in "iu" else array.dtype == float_dtype == "float64"
    if may_lose_digits and (error := array - rounded).any():
        return rounded, np.ascontiguousarray(error, np.float32)
    return rounded, None


def describe_arrays(data: Batches, float_dtype: str) -> dict[str, str]:
    """Return the shape and the checksum of each array of `data`, by name."""
    descriptions = {}
    for name in data.groups[0]:
        checksum, error_checksum = 0, 0
        for block in (block for group in data.groups for block in _iter_blocks(group[name])):
            rounded, error = _split_float32(block, float_dtype)
            checksum = zlib.crc32(rounded.data, checksum)
            error_checksum = error_checksum if error is None else zlib.crc32(error.data, error_checksum)
        shape = (data.row_count, *data.groups[0][name].shape[1:])
        descriptions[name] = f"shape {shape} and checksum {checksum ^ error_checksum:08x}"
    return descriptions


def compute_checksum(array: NDArray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


def describe_legacy_data(data: Batches) -> str:
    """Return the setting "data" of a checkpoint that has no fingerprint."""
    if isinstance(data, Stream):
        return "an iterable"
    arrays, checksum = [array for group in data.groups for array in group.values()], 0
    for block in (block for array in arrays for block in _iter_blocks(array)):
        checksum = zlib.crc32(np.asarray(block, np.float32).tobytes(), checksum)
    return f"{' '.join(str(array.shape) for array in arrays[:3])} with checksum {checksum:08x}"


@lru_cache(maxsize=16)
def _make_multipliers(name: str, count: int) -> NDArray[np.uint64]:
    return np.frombuffer(np.random.RandomState(zlib.crc32(name.encode())).bytes(8 * count), "<u8") | np.uint64(1)


def _hash_rows(name: str, array: NDArray, float_dtype: str) -> NDArray[np.uint64]:
    """Return a linear hash of each row of `array`."""
    hashes = np.zeros(len(array), np.uint64)
    for index, part in enumerate(_split_float32(array, float_dtype)):
        if part is not None:
            words = part.reshape(len(part), -1).view(np.uint32)
            hashes += np.einsum("ij,j->i", words, _make_multipliers(f"{name} {index}", words.shape[1]))
    return hashes


def _mix_bits(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for _ in range(2):
        hashes = (hashes ^ (hashes >> 32)) * np.uint64(0xD6E8FEB86659FD93)
    return hashes


class StreamChecksums:
    """Checksums of the batches that `stream` reads in its current pass, up to `_MAX_BYTES` or `_MAX_STEPS`.

    "inputs" covers X, and "rows" all arrays. Both are sums over rows, so for a complete pass they are invariant to
    shuffling. "targets" covers Y and the mask, and depends on the row order.
    """

    def __init__(self, stream: Stream, float_dtype: str) -> None:
        self._stream = stream
        self._float_dtype = float_dtype
        self._blocks: list[NDArray[np.uint64]] = []  # each block has the shape (steps, 3 checksums)
        self._row_sample = np.zeros((0, 2), np.uint64)
        self._row_count = 0
        self._step_count = 0
        self._byte_count = 0
        self._is_complete = False
        stream.observe_pass(self._add_block)

    def get_step_limit(self) -> int:
        """Return the number of checksummed steps, plus 1 if the pass has ended, so that a longer pass differs."""
        return self._step_count + self._is_complete

    def summarize_steps(self, step_limit: int) -> dict[str, int]:
        """Return the checksums of the steps read so far, limited to the first `step_limit` steps."""
        checksums = np.concatenate(self._blocks)[:step_limit]
        totals = dict(zip(("inputs", "targets", "rows"), checksums.sum(axis=0).tolist(), strict=True))
        return {"step_limit": step_limit, "step_count": len(checksums), **totals}

    def get_row_sample(self) -> dict[str, int]:
        """Map the `_ROW_SAMPLE_SIZE` smallest input hashes to target hashes. The sample is independent of row order."""
        return {f"{input_hash:x}": target_hash for input_hash, target_hash in self._row_sample.tolist()}

    def read_and_summarize_steps(self, step_limit: int) -> dict[str, int]:
        """Read the first `step_limit` steps, and return their checksums."""
        self._stream.is_exhausted(max(step_limit - 1, 0))
        return self.summarize_steps(step_limit)

    def _add_block(self, block: Block | None) -> None:
        if self._step_count >= _MAX_STEPS or self._byte_count >= _MAX_BYTES:
            return
        if block is None:
            self._is_complete = True
            return
        hashes: Any = np.zeros((len(block.rows), 3), np.uint64)
        for name, array in block.arrays.items():
            hashes[:, 0 if name.startswith("X") else 1] += _hash_rows(name, array, self._float_dtype)
            self._byte_count += array.nbytes
        hashes[:, 2] = hashes[:, 0] + hashes[:, 1]
        hashes = _mix_bits(hashes)  # mixing makes the sum depend on the pairing of inputs and labels
        pairs = np.concatenate([self._row_sample, hashes[:, :2]])
        self._row_sample = pairs[np.lexsort(pairs.T[::-1])[:_ROW_SAMPLE_SIZE]]
        row_indices = np.arange(self._row_count, self._row_count + len(hashes), dtype=np.uint64)
        hashes[:, 1] = _mix_bits(hashes[:, 1] + row_indices)
        self._blocks.append(hashes.reshape(-1, block.batch_size, 3).sum(axis=1))
        self._row_count += len(hashes)
        self._step_count += len(self._blocks[-1])
