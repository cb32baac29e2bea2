"""The partition of a recurrence among the thread blocks of the kernel."""

from typing import NamedTuple

import jax
from triton import next_power_of_2

from nnlib._utils.math import ceil_divide
from nnlib.runtime.selection.interface import UnsupportedError

_TILE_UNITS = 16  # a tensor-core product covers 16 columns of the matrix and 8 rows of the batch
_MAX_TILE_ROWS = 64
_MAX_SPLIT_DEPTH = 256
_MAX_CHUNK_ELEMENTS = 2**13  # exchange-buffer elements that are staged in shared memory at once
_PREFETCH_ELEMENTS = 2**14  # exchange-buffer elements that a block prefetches into registers
_POLL_THRESHOLD_ELEMENTS = 2**13  # above this operand size, spin-waiting by recomputing the product is too slow


class Tiling(NamedTuple):
    """Each thread block computes `rows` by `units` state elements, and stores the matrix columns of those units.

    The product reduces over chunks of `split_count` · `split_depth` terms, with the splits distributed over
    `warp_count` warps, and loads `prefetch_count` chunks at once. If `polls_first`, a block spin-waits on one element
    from each other block before it computes the product.
    """

    rows: int
    units: int
    split_count: int
    split_depth: int
    warp_count: int
    prefetch_count: int
    polls_first: bool

    def compute_grid(self, batch_size: int, hidden_size: int) -> tuple[int, int]:
        return ceil_divide(hidden_size, self.units), ceil_divide(batch_size, self.rows)


def choose_tiling(
    device: jax.Device, batch_size: int, hidden_size: int, gate_count: int, exchange_tile_count: int, itemsize: int
) -> Tiling:
    """Return a tiling with at most one thread block per multiprocessor.

    The matrix maps `exchange_tile_count` · `hidden_size` inputs to `gate_count` · `hidden_size` outputs.
    """
    columns = next_power_of_2(gate_count) * _TILE_UNITS
    exchange_width = exchange_tile_count * hidden_size
    group_count = device.core_count // ceil_divide(hidden_size, _TILE_UNITS)
    if not group_count or (rows := max(next_power_of_2(ceil_divide(batch_size, group_count)), 8)) > _MAX_TILE_ROWS:
        raise UnsupportedError(
            f"batch_size={batch_size} and hidden_size={hidden_size} need more blocks than there are multiprocessors"
        )
    warp_count = 8 if (rows * exchange_width > 2**12 and columns < 64) or rows > 16 else 4
    split_count = 1 if columns >= 64 else warp_count
    min_chunk_size = 16 * split_count
    chunk_size = min(next_power_of_2(exchange_width), _MAX_CHUNK_ELEMENTS // rows, _MAX_SPLIT_DEPTH * split_count)
    chunk_size = max(chunk_size, min_chunk_size)
    while chunk_size >= min_chunk_size:
        # A smaller chunk needs less staging memory, and less padding of the matrix to a multiple of `chunk_size`.
        padding = -exchange_width % chunk_size
        staging_bytes = max(2 * rows * chunk_size * itemsize, 4 * split_count * columns * rows)
        matrix_bytes = columns * (exchange_width + padding) * itemsize
        fits_memory = matrix_bytes + staging_bytes <= device.shared_memory_per_block_optin
        if fits_memory and (padding <= exchange_width // 4 or chunk_size == min_chunk_size):
            # With more than 8 rows, prefetched chunks occupy shared memory instead of registers.
            prefetch_count = _PREFETCH_ELEMENTS // (rows * chunk_size) if rows == 8 else 2
            polls_first = rows * exchange_width > _POLL_THRESHOLD_ELEMENTS
            split_depth = chunk_size // split_count
            return Tiling(rows, _TILE_UNITS, split_count, split_depth, warp_count, prefetch_count, polls_first)
        chunk_size //= 2
    raise UnsupportedError(f"the weights for hidden_size={hidden_size} do not fit in shared memory")
