"""The JAX call of the kernel in recurrence_kernel.py: array layouts and buffer allocation."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import numpy as np
from jax import lax
from jax.interpreters import partial_eval
from triton import JITFunction, next_power_of_2

from nnlib.runtime.kernels import recurrence_kernel as kernel
from nnlib.runtime.kernels.tiling import choose_tiling
from nnlib.runtime.selection.interface import UnsupportedError

_MAX_SPIN_COUNT = 20_000  # the spin-wait timeout, in polls; each poll costs at least one GPU cache read

# jax-triton 0.4.1 registers a dead-code rule with a signature that JAX 0.12.2 rejects. JAX's default rule suffices.
partial_eval.dce_rules.pop(jax_triton.triton_lib.triton_kernel_call_p, None)


def _compute_layouts(arrays: Sequence[jax.Array], hidden_size: int) -> tuple[tuple[int, ...], ...]:
    """Return (array index, offset, time stride, unit stride, row stride) for each gate of each of `arrays`.

    Each element of `arrays` must be broadcastable to (time, batch, gates · `hidden_size`).
    """
    shapes = [(1, 1, 1, *array.shape)[-3:] for array in arrays]
    return tuple(
        (
            array_index,
            offset,
            batch_size * width if step_count > 1 else 0,
            1 if width > 1 else 0,
            width if batch_size > 1 else 0,
        )
        for array_index, (step_count, batch_size, width) in enumerate(shapes)
        for offset in range(0, width, hidden_size)
    )


def launch_recurrence(
    step_function: JITFunction,
    matrix: jax.Array,
    initial_operand: jax.Array,
    inputs: Sequence[jax.Array],
    initial_carry: Sequence[jax.Array],
    output_widths: Sequence[int],
    device: jax.Device,
    backwards: bool,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Run `operand, carry, outputs = step_function(operand @ matrix, inputs, carry)` for `len(inputs[0])` steps.

    Return the outputs, of shape (time, batch, width · hidden) for each of `output_widths`, and the final carry. If
    `backwards`, time is reversed and the product uses `matrix.T`. The product's operands are rounded to the dtype of
    `initial_operand`, or to TF32 if that dtype is float32.
    """
    step_count = len(inputs[0])
    batch_size, hidden_size = initial_carry[0].shape
    exchange_width = initial_operand.shape[1]
    gate_count = matrix.size // exchange_width // hidden_size
    exchange_tile_count = exchange_width // hidden_size
    tiling = choose_tiling(
        device, batch_size, hidden_size, gate_count, exchange_tile_count, initial_operand.dtype.itemsize
    )
    chunk_size = tiling.split_count * tiling.split_depth
    grid = tiling.compute_grid(batch_size, hidden_size)
    padded_gate_count = next_power_of_2(gate_count)
    # Make each thread block's columns contiguous, ordered by gate.
    columns = (
        (matrix if backwards else matrix.T)
        .astype(initial_operand.dtype)
        .reshape(gate_count, hidden_size, exchange_width)
    )
    columns = jnp.pad(
        columns,
        [(0, padded_gate_count - gate_count), (0, -hidden_size % tiling.units), (0, -exchange_width % chunk_size)],
    )
    columns = columns.reshape(padded_gate_count, grid[0], tiling.units, -1).swapaxes(0, 1)
    if initial_operand.dtype == "float32":
        columns, initial_operand = (
            lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10) for x in (columns, initial_operand)
        )
    exchange_buffer = jnp.pad(initial_operand[None], [(0, step_count), (0, 0), (0, 0)], constant_values=np.nan)
    exchange_buffer = jnp.pad(exchange_buffer, [(0, 0), (0, 0), (0, -exchange_width % chunk_size)])
    if max(exchange_buffer.size, inputs[0].size) >= 2**31:  # the kernel uses int32 offsets
        raise UnsupportedError("an array has 2**31 or more elements")
    outputs = [lax.empty((step_count, batch_size, width * hidden_size), "float32") for width in output_widths]
    final_carry = [lax.empty(carry.shape, "float32") for carry in initial_carry]
    outputs, final_carry, _, _ = _call_kernel(
        (columns, tuple(inputs), tuple(initial_carry)),
        (tuple(outputs), tuple(final_carry), exchange_buffer, jnp.zeros(grid[1], "int32")),
        grid=grid,
        backend_options={"num_warps": tiling.warp_count, "num_stages": 1, "enable_fp_fusion": True},
        STEP_FUNCTION=step_function,
        INPUT_LAYOUTS=_compute_layouts(inputs, hidden_size),
        OUTPUT_LAYOUTS=_compute_layouts(outputs, hidden_size),
        CARRY_LAYOUTS=_compute_layouts(initial_carry, hidden_size),
        STEP_COUNT=step_count,
        BATCH_SIZE=batch_size,
        HIDDEN_SIZE=hidden_size,
        GATE_COUNT=gate_count,
        EXCHANGE_TILE_COUNT=exchange_tile_count,
        BACKWARDS=backwards,
        TILE_ROWS=tiling.rows,
        TILE_UNITS=tiling.units,
        SPLIT_COUNT=tiling.split_count,
        SPLIT_DEPTH=tiling.split_depth,
        MAX_SPIN_COUNT=_MAX_SPIN_COUNT,
        PREFETCH_COUNT=tiling.prefetch_count,
        POLLS_FIRST=tiling.polls_first,
    )
    return list(outputs), list(final_carry)


def _call_kernel(input_arrays: tuple, output_arrays: tuple, **options: Any) -> tuple:
    """Launch the kernel, and return the updated `output_arrays`."""
    refs = jax.tree.map(jax.new_ref, output_arrays)
    jax_triton.triton_call(
        *input_arrays, *refs, kernel=kernel.run_recurrence, out_type=(), name="recurrence", **options
    )
    return jax.tree.map(jax.freeze, refs)
