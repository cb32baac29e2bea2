"""Running many steps in one XLA loop. The host prefetches the next chunk of minibatches during device execution."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpy.typing import NDArray

from nnlib.runtime.executable import Argument
from nnlib.variables import DEVICE_LOCK, Storage

if TYPE_CHECKING:
    from nnlib.runtime.compiled_function import Function

#: `_CHUNK_BYTES` fits the CPU cache; `_CHUNK_SECONDS` bounds the progress update interval.
_CHUNK_BYTES = 2**22
_MAX_CHUNK_STEPS = 1024
_CHUNK_SECONDS = 2.0
#: Each call incurs page faults for its temporary buffers, so `_MIN_CHUNK_STEPS` takes precedence over `_CHUNK_BYTES`.
_MIN_CHUNK_STEPS = 16
_MAX_CHUNK_BYTES = 2**26
#: Larger than `_CHUNK_BYTES`, because a GPU is idle between chunks and does not use the CPU cache.
_GPU_CHUNK_BYTES = 2**24
_PREFETCH_THREAD_COUNT = 4
_DEVICE_CACHE_BYTES = 2**30

_gather_rows = jax.jit(lambda buffer, rows: buffer.at[rows].get(mode="promise_in_bounds"))


def cache_on_device(function: "Function", values: list[NDArray]) -> None:
    """Cache the constant data set `values` on a single GPU, if within the size limit, to gather chunks on the GPU."""
    placement = function.placement
    if placement.platform == "cpu" or placement.is_sharded:
        return
    arrays = {index: x for index, x in enumerate(values) if x.ndim}
    size_bytes = sum(x.size * function.converters[index].dtype.itemsize for index, x in arrays.items())
    size_bytes += sum(buffer.nbytes for _, buffer in function.device_cache.values())
    memory_bytes = (placement.devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
    if size_bytes <= min(_DEVICE_CACHE_BYTES, memory_bytes / 16):
        with jax.enable_x64(True):
            for index, x in arrays.items():
                function.device_cache[index, id(x)] = (
                    x,
                    placement.upload_array(function.converters[index].cast_array(x)),
                )


def run_chunks(
    function: "Function",
    values: list[NDArray],
    order: NDArray,
    batch_size: int,
    prefetch_callback: Callable[[], object] = tuple,
) -> Generator[list[NDArray], None, None]:
    """Run a step on each `batch_size` rows of `values`, indexed by `order`, and yield each chunk's stacked outputs.

    `pytensor.shared` variables are updated when the generator is exhausted or closed. `prefetch_callback` is called
    while the device executes a chunk.
    """
    first_step = function.steps
    # The loop and the single step round differently, so a function with updates runs every full minibatch in the loop.
    uses_loop = function.updated_variables or len(order) >= 2 * batch_size
    looped_row_count = len(order) // batch_size * batch_size if uses_loop else 0
    try:
        if looped_row_count:
            yield from _run_loop(function, values, order[:looped_row_count].reshape(-1, batch_size), prefetch_callback)
        for start in range(looped_row_count, len(order), batch_size):
            outputs = function.run_step(function.select_batch(values, order[start : start + batch_size]))
            yield [output[None] for output in outputs]
    except (ValueError, IndexError, FloatingPointError) as error:
        rows = order[(function.steps - first_step) * batch_size :][:batch_size]
        error.add_note(f"The minibatch had the rows {np.array2string(np.sort(rows), threshold=128)} of the data.")
        raise


def _compute_chunk_capacity(step_bytes: int, platform: str) -> int:
    """Return the maximum number of steps per chunk on `platform`, for `step_bytes` of inputs and outputs per step."""
    target_bytes = _CHUNK_BYTES if platform == "cpu" else _GPU_CHUNK_BYTES
    step_count = min(max(target_bytes // step_bytes, _MIN_CHUNK_STEPS), _MAX_CHUNK_STEPS)
    return max(min(step_count, _MAX_CHUNK_BYTES // step_bytes), 1)


def _map_with_prefetch[Item, Result](function: Callable[[Item], Result], items: Iterator[Item]) -> Iterator[Result]:
    """Map `function` over `items` in order, on a thread pool. A single copying thread cannot saturate a GPU."""
    with ThreadPoolExecutor(_PREFETCH_THREAD_COUNT) as pool:
        pending = deque(pool.submit(function, item) for item in islice(items, _PREFETCH_THREAD_COUNT))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(function, item) for item in islice(items, 1))
            yield result


def _run_loop(
    function: "Function", values: list[NDArray], batches: NDArray, prefetch_callback: Callable[[], object]
) -> Iterator[list[NDArray]]:
    """Run the compiled loop over `batches`, the row indices of shape (steps, batch_size)."""
    spec = function.spec
    placement = function.placement
    first_batch = function.select_batch(values, batches[0])
    # `pytensor.shared` variables are staged on the device for the duration of the loop.
    storages = list(function.storages)
    staged_indices = [index for index, storage in enumerate(storages) if type(storage) is not Storage]
    for index in staged_indices:
        storages[index] = Storage(storages[index][0])
        with jax.enable_x64(True):
            storages[index].get_buffer(placement, placement.upload_array)
    updated_storages = storages[: len(spec.updated_variables)]

    program = function.specialize_program(storages, first_batch, len(batches))
    for variable, storage, new in zip(spec.updated_variables, updated_storages, program.state_types, strict=True):
        if (old_shape := storage.buffer.shape) != new.shape:
            raise ValueError(f"epoch needs fixed shapes, but a step takes {variable} from {old_shape} to {new.shape}.")
    has_step_axis = [False] * (len(storages) + len(spec.slices)) + [True] * len(spec.generators)
    loop = program.get_loop((*has_step_axis, *(value.ndim > 0 for value in values)))
    step_bytes = sum(x.size * x.dtype.itemsize for x in (*first_batch, *program.output_types))
    capacity = _compute_chunk_capacity(max(step_bytes, 1), placement.platform)

    def iter_chunk_rows() -> Iterator[NDArray]:
        remaining = batches
        while len(remaining):
            rows, remaining = np.split(remaining, [min(max(int(_CHUNK_SECONDS / loop.seconds_per_step), 1), capacity)])
            yield rows

    def gather_chunk(rows: NDArray) -> tuple[NDArray, list[Argument]]:
        chunk: list[Argument] = list(first_batch)
        for index, (converter, x) in enumerate(zip(function.converters, values, strict=True)):
            with jax.enable_x64(True):
                if cached := function.device_cache.get((index, id(x))):
                    chunk[index] = _gather_rows(cached[1], np.resize(rows, (capacity, rows.shape[1])))
                elif x.ndim:
                    shape = (capacity, *first_batch[index].shape)
                    chunk[index] = placement.upload_rows(shape, 1, partial(converter.gather_chunk, x, rows, capacity))
        return rows, chunk

    chunks: Iterator[tuple[NDArray, list[Argument]]]
    if placement.platform == "cpu":
        chunks = map(gather_chunk, iter_chunk_rows())
    else:
        chunks = _map_with_prefetch(gather_chunk, iter_chunk_rows())
    try:
        next_chunk = next(chunks, None)
        while next_chunk:
            rows, chunk = next_chunk
            step_count = len(rows)
            keys = [np.resize(keys, (capacity, 2)) for keys in function.draw_keys(step_count)]
            start_time = time.perf_counter()
            is_compiled = loop.has_run
            with DEVICE_LOCK, jax.enable_x64(True):
                arguments = [*function.collect_arguments(storages, chunk, keys), np.uint32(step_count)]
                *outputs, counter = loop.launch_computation(updated_storages, arguments)
            del arguments
            next_chunk = next(chunks, None)
            prefetch_callback()
            while step_count * loop.seconds_per_step > 0.1 and not counter.is_ready():  # type: ignore[attr-defined]
                time.sleep(0.002)  # a blocking wait would delay Ctrl-C
            applied_count = int(np.asarray(counter))
            function.steps += applied_count
            if applied_count < step_count:
                failed_batch = function.select_batch(values, rows[applied_count])
                raise function.diagnose_failure(program, storages, failed_batch, [key[applied_count] for key in keys])
            if is_compiled:
                seconds_per_step = (time.perf_counter() - start_time) / step_count
                loop.seconds_per_step = float(placement.broadcast_from_primary(seconds_per_step))
            yield [np.asarray(output)[:step_count].copy() for output in outputs]
    finally:
        for index in staged_indices:
            if index < len(updated_storages):
                spec.updated_variables[index].container.value = updated_storages[index].copy_to_host()
