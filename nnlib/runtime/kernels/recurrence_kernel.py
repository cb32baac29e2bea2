"""A persistent Triton kernel for `operand, carry, outputs = STEP_FUNCTION(operand @ matrix, inputs, carry)`.

Each thread block computes one tile of hidden units and batch rows, and stores its columns of `matrix` on chip. Each
block of a row group reads the other blocks' operands from `exchange_buffer` at every step. The buffer is initialized
to NaN, so no grid barrier is needed: a block spin-waits by recomputing its product until the result contains no NaN.

The spin-wait has a timeout, because the other blocks may not be resident or the data may contain NaN. If any block
times out, the last block to finish recomputes the row group sequentially, without waiting. This fallback is slow but
correct.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# A row group's counter is finished_blocks + timed_out_blocks · _TIMEOUT_FLAG.
_TIMEOUT_FLAG: constexpr = constexpr(2**16)


@triton.jit
def _round_operand(x: tensor, dtype: constexpr) -> tensor:
    """Round `x` to the nearest `dtype`, or TF32 for float32. Tensor cores would truncate to TF32, which is biased."""
    if dtype == tl.float32:
        x = tl.where(x == x, ((x.to(tl.int32, bitcast=True) + 2**12) & -(2**13)).to(dtype, bitcast=True), x)
    return x.to(dtype)


@triton.jit
def _compute_addresses(arrays: tl.tuple, LAYOUTS: constexpr, time: tensor, units: tensor, rows: tensor) -> tl.tuple:
    """Return a tile of addresses for each layout: (array index, offset, time stride, unit stride, row stride)."""
    addresses = ()
    for index in tl.static_range(len(LAYOUTS)):
        offsets = LAYOUTS[index][1] + time * LAYOUTS[index][2] + units * LAYOUTS[index][3] + rows * LAYOUTS[index][4]
        addresses += (arrays[LAYOUTS[index][0]] + offsets,)
    return addresses


@triton.jit
def _load_tiles(addresses: tl.tuple, in_bounds: tensor) -> tl.tuple:
    tiles = ()
    for index in tl.static_range(len(addresses)):
        tiles += (tl.load(addresses[index], in_bounds, 0).to(tl.float32),)
    return tiles


@triton.jit
def _store_tiles(addresses: tl.tuple, tiles: tl.tuple, in_bounds: tensor) -> None:
    for index in tl.static_range(len(addresses)):
        tl.store(addresses[index], tiles[index], in_bounds)


@triton.jit
def _compute_chunk_addresses(
    vectors: tensor, chunk_index: constexpr, SPLIT_COUNT: constexpr, SPLIT_DEPTH: constexpr
) -> tensor:
    """Return the addresses of chunk `chunk_index` of each of `vectors`.

    The shape is (SPLIT_COUNT, len(vectors), SPLIT_DEPTH), without the first axis if SPLIT_COUNT is 1.
    """
    offsets = chunk_index * SPLIT_COUNT * SPLIT_DEPTH + tl.arange(0, SPLIT_DEPTH)
    if SPLIT_COUNT > 1:
        offsets = offsets + tl.arange(0, SPLIT_COUNT)[:, None, None] * SPLIT_DEPTH
    return vectors[:, None] + offsets


@triton.jit
def _compute_product(
    weights: tl.tuple,
    operand: tensor,
    row_mask: tensor,
    SPLIT_COUNT: constexpr,
    SPLIT_DEPTH: constexpr,
    PREFETCH_COUNT: constexpr,
) -> tensor:
    """Return each split's partial product, from the chunks of `weights` and the row addresses `operand`."""
    total = None
    slices = ()
    for chunk_index in tl.static_range(len(weights)):
        for prefetch_index in tl.static_range(len(slices), min(chunk_index + PREFETCH_COUNT, len(weights))):
            slices += (
                tl.load(
                    _compute_chunk_addresses(operand, prefetch_index, SPLIT_COUNT, SPLIT_DEPTH),
                    row_mask[:, None],
                    0,
                    volatile=True,
                ),
            )
        total = tl.dot(
            weights[chunk_index], tl.permute(slices[chunk_index], (0, 2, 1) if SPLIT_COUNT > 1 else (1, 0)), total
        )
    return total


@triton.jit
def _split_gates(product: tensor, GATE_COUNT: constexpr, TILE_UNITS: constexpr, SPLIT_COUNT: constexpr) -> tl.tuple:
    """Split `product` into GATE_COUNT tiles. Each thread sums the SPLIT_COUNT partial products of its element."""
    PADDED_GATES: constexpr = product.shape[-2] // TILE_UNITS
    slices = tl.permute(tl.reshape(product, (SPLIT_COUNT, PADDED_GATES, TILE_UNITS, product.shape[-1])), (3, 2, 1, 0))
    slices = _split_columns(tl.reshape(slices, (product.shape[-1] * TILE_UNITS, PADDED_GATES * SPLIT_COUNT)))
    tiles = ()
    for gate in tl.static_range(GATE_COUNT):
        tiles += (_sum_tiles(slices[gate * SPLIT_COUNT : (gate + 1) * SPLIT_COUNT]),)
    return tiles


@triton.jit
def _split_columns(x: tensor) -> tl.tuple:
    if x.shape[1] == 1:
        return (tl.reshape(x, [x.shape[0]]),)
    else:
        left, right = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
        return _split_columns(left) + _split_columns(right)


@triton.jit
def _sum_tiles(tiles: tl.tuple) -> tensor:
    total = tiles[0]
    for index in tl.static_range(1, len(tiles)):
        total += tiles[index]
    return total


@triton.jit
def _has_nan(x: tensor) -> tensor:
    return tl.max((x != x).to(tl.int32)) != 0


@triton.jit
def run_recurrence(
    matrix: tensor,
    inputs: tl.tuple,
    initial_carry: tl.tuple,
    outputs: tl.tuple,
    final_carry: tl.tuple,
    exchange_buffer: tensor,
    counters: tensor,
    STEP_FUNCTION: constexpr,
    INPUT_LAYOUTS: constexpr,
    OUTPUT_LAYOUTS: constexpr,
    CARRY_LAYOUTS: constexpr,
    STEP_COUNT: constexpr,
    BATCH_SIZE: constexpr,
    HIDDEN_SIZE: constexpr,
    GATE_COUNT: constexpr,
    EXCHANGE_TILE_COUNT: constexpr,
    BACKWARDS: constexpr,
    TILE_ROWS: constexpr,
    TILE_UNITS: constexpr,
    SPLIT_COUNT: constexpr,
    SPLIT_DEPTH: constexpr,
    MAX_SPIN_COUNT: constexpr,
    PREFETCH_COUNT: constexpr,
    POLLS_FIRST: constexpr,
) -> None:
    """Run `STEP_FUNCTION` for STEP_COUNT time steps. `launch_recurrence` and `Tiling` document the arguments.

    A tile is a vector of TILE_ROWS · TILE_UNITS elements. At each step a block's product has GATE_COUNT tiles, and the
    block writes EXCHANGE_TILE_COUNT tiles of the next operand to `exchange_buffer`.
    """
    TILE_COUNT: constexpr = (HIDDEN_SIZE + TILE_UNITS - 1) // TILE_UNITS
    CHUNK_COUNT: constexpr = (EXCHANGE_TILE_COUNT * HIDDEN_SIZE + SPLIT_COUNT * SPLIT_DEPTH - 1) // (
        SPLIT_COUNT * SPLIT_DEPTH
    )
    EXCHANGE_WIDTH: constexpr = CHUNK_COUNT * SPLIT_COUNT * SPLIT_DEPTH
    PADDED_GATES: constexpr = triton.next_power_of_2(GATE_COUNT)
    OPERAND_DTYPE: constexpr = exchange_buffer.dtype.element_ty
    group_rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS * TILE_UNITS) // TILE_UNITS
    job_index = 0
    job_count = 1
    # Job 0 computes this block's tile at all steps. Each fallback job computes one tile at one step.
    while job_index < job_count:
        tile_index = tl.where(job_index == 0, tl.program_id(0), (job_index - 1) % TILE_COUNT)
        first_step = tl.where(job_index == 0, 0, (job_index - 1) // TILE_COUNT)
        spin_limit = tl.where(job_index == 0, MAX_SPIN_COUNT, 0)

        columns = (
            matrix + (tile_index * PADDED_GATES * TILE_UNITS + tl.arange(0, PADDED_GATES * TILE_UNITS)) * EXCHANGE_WIDTH
        )
        weights = ()
        for chunk_index in tl.static_range(CHUNK_COUNT):
            weights += (tl.load(_compute_chunk_addresses(columns, chunk_index, SPLIT_COUNT, SPLIT_DEPTH)),)

        units = tile_index * TILE_UNITS + tl.arange(0, TILE_ROWS * TILE_UNITS) % TILE_UNITS
        in_bounds = (units < HIDDEN_SIZE) & (rows < BATCH_SIZE)
        if first_step == 0:
            carry = _load_tiles(_compute_addresses(initial_carry, CARRY_LAYOUTS, 0, units, rows), in_bounds)
        else:
            carry = _load_tiles(_compute_addresses(final_carry, CARRY_LAYOUTS, 0, units, rows), in_bounds)
        for step in range(first_step, tl.where(job_index == 0, STEP_COUNT, first_step + 1)):
            time = STEP_COUNT - 1 - step if BACKWARDS else step
            step_inputs = _load_tiles(_compute_addresses(inputs, INPUT_LAYOUTS, time, units, rows), in_bounds)
            operand = exchange_buffer + step * BATCH_SIZE * EXCHANGE_WIDTH
            if POLLS_FIRST:
                poll_addresses = (
                    operand + tl.program_id(1) * TILE_ROWS * EXCHANGE_WIDTH + (EXCHANGE_TILE_COUNT - 1) * HIDDEN_SIZE
                )
                poll_addresses += (
                    tl.minimum(tl.arange(0, triton.next_power_of_2(TILE_COUNT)), TILE_COUNT - 1) * TILE_UNITS
                )
                spin_count = 0
                while _has_nan(tl.load(poll_addresses, volatile=True)) & (spin_count < spin_limit):
                    spin_count += 1
            projections = (tl.zeros(units.shape, tl.float32),) * GATE_COUNT
            spin_count = 0
            is_waiting = spin_count == 0
            while is_waiting:
                product = _compute_product(
                    weights,
                    operand + group_rows * EXCHANGE_WIDTH,
                    group_rows < BATCH_SIZE,
                    SPLIT_COUNT,
                    SPLIT_DEPTH,
                    PREFETCH_COUNT,
                )
                projections = _split_gates(product, GATE_COUNT, TILE_UNITS, SPLIT_COUNT)
                spin_count += 1
                is_waiting = _has_nan(projections[0]) & (spin_count <= spin_limit)
            spin_limit = tl.where(spin_count > spin_limit, 0, spin_limit)

            next_operand, carry, step_outputs = STEP_FUNCTION(projections, step_inputs, carry)
            for index in tl.static_range(EXCHANGE_TILE_COUNT):
                next_addresses = operand + (BATCH_SIZE + rows) * EXCHANGE_WIDTH + index * HIDDEN_SIZE + units
                tl.store(next_addresses, _round_operand(next_operand[index], OPERAND_DTYPE), in_bounds)
            _store_tiles(_compute_addresses(outputs, OUTPUT_LAYOUTS, time, units, rows), step_outputs, in_bounds)
        _store_tiles(_compute_addresses(final_carry, CARRY_LAYOUTS, 0, units, rows), carry, in_bounds)

        tl.debug_barrier()
        if job_index == 0:
            increment = 1 + tl.where(spin_limit == 0, _TIMEOUT_FLAG, 0)
            counter = tl.atomic_add(counters + tl.program_id(1), increment) + increment
            job_count = tl.where(
                (counter > _TIMEOUT_FLAG) & (counter % _TIMEOUT_FLAG == TILE_COUNT), 1 + STEP_COUNT * TILE_COUNT, 1
            )
        job_index += 1
