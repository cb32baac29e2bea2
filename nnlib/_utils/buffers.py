"""Host buffers for chunks of minibatches.

Buffers are pooled, because page faults in a new allocation cost more than copying the data.
"""

import math
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_MIN_POOLED_BYTES = 2**20  # malloc reuses smaller blocks without page faults
_MAX_POOLED_BYTES = 2**26
_free_buffers: deque[NDArray] = deque(maxlen=4)  # input and target buffers of the current and next chunks


def acquire_buffer(shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
    """Return an uninitialized, aligned array.

    A pooled buffer is released to `_free_buffers` when no view references it.
    """
    size = math.prod(shape) * dtype.itemsize
    if not _MIN_POOLED_BYTES <= size <= _MAX_POOLED_BYTES:
        return allocate_aligned(shape, dtype)
    memory = _pop_free_buffer(size)
    # The base of each view is `array`, because `array.base` is not an ndarray.
    array = np.frombuffer(memory.data, dtype)
    weakref.finalize(array, _free_buffers.append, memory)
    return array.reshape(shape)


def _pop_free_buffer(size: int) -> NDArray:
    with suppress(IndexError):  # another thread emptied the pool
        for _ in range(len(_free_buffers)):
            if len(memory := _free_buffers.popleft()) == size:
                return memory
            _free_buffers.append(memory)
    return allocate_aligned((size,), np.dtype("uint8"))


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
    """Return an uninitialized array that is aligned to a cache line."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def join_chunks(
    chunks: Iterable[list[NDArray]], has_row_axis: Sequence[bool], row_count: int, step_count: int
) -> list[NDArray | list[NDArray]]:
    """Concatenate the arrays of each output over `chunks`. Each array has shape (steps, ...).

    If `has_row_axis[i]` is True, output i has shape (steps, batch, ...) and its result has `row_count` rows; otherwise
    the result has `step_count` entries. Chunks are copied incrementally, so only one copy of the results is in memory.
    If the entries of an output differ in shape, as with a partial last minibatch, the result is a list.
    """
    results: list = [None] * len(has_row_axis)
    offsets = [0] * len(has_row_axis)
    for chunk in chunks:
        for index, part in enumerate(chunk):
            if has_row_axis[index]:
                part = part.reshape(part.shape[0] * part.shape[1], *part.shape[2:])
            if results[index] is None:
                length = row_count if has_row_axis[index] else step_count
                results[index] = np.empty((length, *part.shape[1:]), part.dtype)
            start = offsets[index]
            offsets[index] += len(part)
            if isinstance(results[index], np.ndarray) and results[index].shape[1:] == part.shape[1:]:
                results[index][start : offsets[index]] = part
            else:
                results[index] = [*results[index][:start], *part]
    return [result[:end] if end < len(result) else result for result, end in zip(results, offsets, strict=True)]
