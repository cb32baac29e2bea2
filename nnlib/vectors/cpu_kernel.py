"""The inner loop of word2vec with negative sampling, in Numba. Threads update shared matrices without locks (Hogwild).

All contexts of a window are scored against the same targets: the centre word, and negative samples drawn once per
window. A window then requires three small matrix products, and reads and writes each target row once (Ji et al., 2016).
The gradients of these contexts are computed from the same weights, so training diverges if too many gradients are
summed. A large window is therefore processed in several groups.
"""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np
from numpy.typing import NDArray

from nnlib._utils.numba_cache import make_cached_jit
from nnlib.vectors.encoded_corpus import END
from nnlib.vectors.simd import (
    LANES,
    Vector,
    broadcast_scalar,
    load_vector,
    prefetch_line,
    select_if_positive,
    store_vector,
    sum_lanes,
)

_PREFETCH_DISTANCE = 2  # the number of windows to prefetch ahead

# Reference counting (_nrt) is disabled to avoid contention between threads, so these functions cannot allocate.
_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
_inline_jit = numba.njit(forceinline=True, **_JIT_OPTIONS)


@_inline_jit
def _draw_bits(state: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return the next state, and 64 random bits (SplitMix64)."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state, bits ^ (bits >> np.uint64(31))


@_inline_jit
def _scale_to_range(bits: np.uint64, limit: int) -> np.int64:
    """Return an integer in [0, limit) from the upper 32 bits of `bits`."""
    return np.int64(((bits >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32))


@_inline_jit
def _compute_logistic_loss(margin: Vector) -> tuple[Vector, Vector]:
    """Return sigmoid(-margin) and the loss -log sigmoid(margin), each to about 1e-6."""
    magnitude = select_if_positive(margin, margin, 0 - margin)
    x = select_if_positive(magnitude - 20, 20, magnitude) * (-1 / 32)
    e = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    for _ in range(5):
        e = e * e  # after five squarings, `e` is exp(-magnitude)
    s = e / (2 + e)
    s2 = s * s
    log1p = s * (2 + s2 * (2 / 3 + s2 * (2 / 5 + s2 * (2 / 7 + s2 * (2 / 9)))))
    return select_if_positive(margin, e, 1) / (1 + e), log1p + select_if_positive(margin, 0, magnitude)


@make_cached_jit(**_JIT_OPTIONS)
def subsample_ids(ids: NDArray, table: NDArray, state: np.uint64, output: NDArray) -> int:
    """Append `table[id, 0]` to `output` with probability `table[id, 1]` / 2³¹, for each id.

    Return the output length.
    """
    count = 0
    for token_id in ids:
        state, bits = _draw_bits(state)
        output[count] = table[token_id, 0]  # END is -1, so it indexes the last row
        count += np.int64(bits >> np.uint64(33)) <= table[token_id, 1]
    return count


@_inline_jit
def _apply_sgd_step(
    inputs: NDArray,
    outputs: NDArray,
    contexts: NDArray,
    targets: NDArray,
    learning_rate: float,
    scratch: NDArray,
    sizes: tuple[int, int, bool],
) -> tuple[float, int]:
    """Apply one SGD step to the rows of `contexts` and `targets`. Return the summed loss and the hidden vector count.

    `contexts` and `targets` contain row offsets into the flattened matrices. The first target is the centre word.
    """
    width, n_targets, cbow = sizes
    n_hidden = 1 if cbow else len(contexts)

    # The offsets of the temporary arrays in `scratch`.
    hidden_offset = 0
    update_offset = n_hidden * width
    score_offset = update_offset + width
    sign_offset = score_offset + n_hidden * n_targets + LANES

    # Gather the hidden vectors: one per context for skip-gram, or the mean of the contexts for CBOW.
    if cbow:
        for j in range(0, width, LANES):
            mean = broadcast_scalar(0)
            for row in contexts:
                mean = mean + load_vector(inputs, row + j)
            store_vector(scratch, hidden_offset + j, mean * (1 / len(contexts)))
    else:
        for c, row in enumerate(contexts):
            for j in range(0, width, LANES):
                store_vector(scratch, hidden_offset + c * width + j, load_vector(inputs, row + j))

    # Compute the scores and their signs: 1 for the centre and -1 for a negative sample. The sign 0 masks padding and
    # negative samples that equal the centre. Unsigned indices avoid Numba's check for negative indices.
    store_vector(scratch, score_offset + n_hidden * n_targets, broadcast_scalar(0))
    store_vector(scratch, sign_offset + n_hidden * n_targets, broadcast_scalar(0))
    for k in range(n_targets):
        row = targets[k]
        sign = 1 if k == 0 else -1 if row != targets[0] else 0
        for c in range(n_hidden):
            product = load_vector(scratch, hidden_offset + c * width) * load_vector(outputs, row)
            for j in range(LANES, width, LANES):
                hidden = load_vector(scratch, hidden_offset + c * width + j)
                product = product + hidden * load_vector(outputs, row + j)
            scratch[np.uint64(score_offset + c * n_targets + k)] = sum_lanes(product)
            scratch[np.uint64(sign_offset + c * n_targets + k)] = sign

    # Replace each score by -learning_rate * d(loss)/d(score).
    losses = broadcast_scalar(0)
    for pair in range(0, n_hidden * n_targets, LANES):
        sign = load_vector(scratch, sign_offset + pair)
        grad, pair_losses = _compute_logistic_loss(sign * load_vector(scratch, score_offset + pair))
        store_vector(scratch, score_offset + pair, sign * grad * learning_rate)
        losses = losses + sign * sign * pair_losses

    # Update both matrices. Each gradient uses the values of the other matrix from before the update.
    for c in range(n_hidden):
        for j in range(0, width, LANES):
            update = broadcast_scalar(0)
            for k in range(n_targets):
                coefficient = scratch[np.uint64(score_offset + c * n_targets + k)]
                update = update + coefficient * load_vector(outputs, targets[k] + j)
            store_vector(scratch, update_offset + j, update)
        for row in contexts if cbow else contexts[c : c + 1]:
            for j in range(0, width, LANES):
                store_vector(inputs, row + j, load_vector(inputs, row + j) + load_vector(scratch, update_offset + j))
    for k in range(n_targets):
        row = targets[k]
        for j in range(0, width, LANES):
            value = load_vector(outputs, row + j)
            for c in range(n_hidden):
                coefficient = scratch[np.uint64(score_offset + c * n_targets + k)]
                value = value + coefficient * load_vector(scratch, hidden_offset + c * width + j)
            store_vector(outputs, row + j, value)
    return sum_lanes(losses), n_hidden


@cache
def build_training_loop(width: int, n_targets: int, cbow: bool) -> Callable[..., tuple[float, int]]:
    """Return the training loop for rows of `width` floats. Compile-time sizes let LLVM allocate a row to registers."""

    @make_cached_jit(**_JIT_OPTIONS)
    def train_windows(
        inputs: NDArray,  # the flattened input embedding matrix
        outputs: NDArray,  # the flattened output embedding matrix
        ids: NDArray,
        start: int,  # the centres are ids[start:stop]
        stop: int,
        window: int,
        group_size: int,  # the maximum number of contexts per SGD step
        alias_table: NDArray,  # the result of `build_alias_table`
        first_rate: float,
        last_rate: float,
        state: np.uint64,
        scratch: NDArray,  # `compute_scratch_sizes` returns the lengths of `scratch` and `row_offsets`
        row_offsets: NDArray,
    ) -> tuple[float, int]:
        # `row_offsets` contains a ring buffer of targets, followed by the contexts of the current window.
        contexts = row_offsets[(_PREFETCH_DISTANCE + 1) * n_targets :]
        loss = 0.0
        n_scored = 0
        for position in range(start - _PREFETCH_DISTANCE, stop):
            # Sample the targets of the window at `position + _PREFETCH_DISTANCE`, and prefetch the rows of `targets`
            # and `newest_context`.
            targets = row_offsets[(position + _PREFETCH_DISTANCE) % (_PREFETCH_DISTANCE + 1) * n_targets :]
            targets[0] = max(ids[min(position + _PREFETCH_DISTANCE, len(ids) - 1)], 0) * width
            for k in range(1, n_targets):
                state, bits = _draw_bits(state)
                row = _scale_to_range(bits, len(alias_table))
                # Select the row or its alias by indexing, because a branch would be mispredicted.
                column = np.uint64(1 + (np.uint32(bits) >= alias_table[row, 0]))
                targets[k] = np.int64(alias_table[row, column]) * width
            newest_context = max(ids[min(position + _PREFETCH_DISTANCE + window, len(ids) - 1)], 0) * width
            for j in range(0, width, LANES):
                prefetch_line(inputs, newest_context + j)
                for k in range(n_targets):
                    prefetch_line(outputs, targets[k] + j)
            if position < start or ids[position] == END:
                continue

            state, bits = _draw_bits(state)
            window_size = 1 + _scale_to_range(bits, window)
            n_contexts = 0
            for direction in (-1, 1):
                index = position + direction
                while 0 <= index < len(ids) and abs(index - position) <= window_size and ids[index] != END:
                    contexts[n_contexts] = ids[index] * width
                    n_contexts += 1
                    index += direction

            targets = row_offsets[position % (_PREFETCH_DISTANCE + 1) * n_targets :]
            learning_rate = first_rate + (last_rate - first_rate) * (position - start) / (stop - start)
            for group_start in range(0, n_contexts, group_size):
                group = contexts[group_start : min(group_start + group_size, n_contexts)]
                step_loss, count = _apply_sgd_step(
                    inputs, outputs, group, targets, learning_rate, scratch, (width, n_targets, cbow)
                )
                loss += step_loss
                n_scored += count
        return loss, n_scored

    return train_windows


def compute_scratch_sizes(width: int, n_targets: int, window: int) -> tuple[int, int]:
    """Return the lengths of the float32 `scratch` buffer and the int64 `row_offsets` buffer of the training loop."""
    scratch_size = (2 * window + 1) * width + 2 * (2 * window * n_targets + LANES)
    offset_count = (_PREFETCH_DISTANCE + 1) * n_targets + 2 * window
    return scratch_size, offset_count
