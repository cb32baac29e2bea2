"""word2vec on a GPU: thousands of windows per step, with window sizes and negatives sampled on the device.

The model is the same as in cpu_kernel.py. All gradients of a step are computed from the same weights, so the row of a
frequent token sums hundreds of correlated gradients. The learning rate of each row is therefore limited to
`MAX_STABLE_STEP` divided by its number of gradient terms.
"""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as T
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pytensor.tensor import TensorVariable

from nnlib._utils.math import ceil_divide
from nnlib.ops.random import RandomBits
from nnlib.runtime import function
from nnlib.variables import shared
from nnlib.vectors.cpu_trainer import MAX_STABLE_STEP, build_alias_table
from nnlib.vectors.encoded_corpus import END

_MAX_PAIRS_PER_STEP = 2**17  # the maximum number of (centre, context) pairs
_MIN_STEPS_PER_EPOCH = 2000  # this minimum reduces the windows per step for a small corpus
_STEPS_PER_BLOCK = 256
_WINDOWS_PER_SEGMENT = 16


def _scale_to_range(bits: TensorVariable, limit: int) -> TensorVariable:
    return (bits.astype("int64") * limit) // 2**32


def _apply_sparse_update(
    matrix: TensorVariable,
    rows: TensorVariable,
    gradient: TensorVariable,
    term_counts: TensorVariable,
    rate: TensorVariable,
) -> TensorVariable:
    """Return `matrix` after an SGD step on `rows`. Row i of `gradient` is a sum of `term_counts[i]` terms."""
    row_term_counts = T.zeros(matrix.type.shape[:1], "float32")[rows].inc(term_counts)[rows]
    row_rates = rate / T.maximum(rate * row_term_counts / np.float32(MAX_STABLE_STEP), 1)
    return matrix[rows].inc(-row_rates[:, None] * gradient)


class DeviceTrainer:
    """The input and output embedding matrices on a device, with the interface of `CpuTrainer`."""

    def __init__(self, counts: NDArray, dim: int, window: int, negatives: int, cbow: bool, device: str) -> None:
        centres_per_step = min(int(counts.sum()) // _MIN_STEPS_PER_EPOCH, _MAX_PAIRS_PER_STEP // (2 * window))
        centres_per_step = max(centres_per_step, 16)
        self._window = window
        self._segment_length = min(centres_per_step, _WINDOWS_PER_SEGMENT * window)
        self._segments_per_step = centres_per_step // self._segment_length
        self.block_size = centres_per_step * _STEPS_PER_BLOCK
        self._matrices = [shared(np.zeros((len(counts), dim), np.float32), name) for name in ("inputs", "outputs")]
        inputs, outputs = self._matrices
        alias_table = shared(build_alias_table(counts**0.75), "aliases")

        # Each input has batch size 1. Its row concatenates segments, each with a margin of `window` tokens per side.
        centre_count = self._segments_per_step * (self._segment_length + 2 * window) - 2 * window
        offsets = np.r_[-window:0, 1 : window + 1]
        step_inputs = [
            T.imatrix("ids"),
            T.matrix("is_centre", dtype="bool"),
            T.fvector("rate"),
            T.matrix("key", dtype="uint64"),
        ]
        ids, is_centre, rate, key = (batch[0] for batch in step_inputs)
        context_indices = window + T.arange(centre_count)[:, None] + offsets
        centre_slice = slice(window, window + centre_count)
        bits = RandomBits()(
            key, T.constant(np.uint64(0)), T.constant(centre_count * (1 + 2 * negatives), dtype="int64")
        )
        bits = bits.reshape((centre_count, 1 + 2 * negatives))
        window_bits = bits[:, :1]
        row_bits = bits[:, 1 : 1 + negatives]
        alias_bits = bits[:, 1 + negatives :]

        is_token = T.neq(ids, END)
        document_ids = T.eq(ids, END).astype("int32").cumsum()
        rows = T.maximum(ids, 0)
        in_window = abs(offsets) <= 1 + _scale_to_range(window_bits, window)
        is_context = in_window & T.eq(document_ids[context_indices], document_ids[centre_slice, None])
        is_pair = is_context & is_token[context_indices] & (is_centre & is_token)[centre_slice, None]
        context_mask = is_pair.astype("float32")
        sampled_rows = _scale_to_range(row_bits, len(counts))
        is_accepted = alias_bits < alias_table[sampled_rows, 0]
        negative_samples = T.switch(is_accepted, sampled_rows, alias_table[sampled_rows, 2].astype("int64"))
        targets = T.concatenate([rows[centre_slice, None], negative_samples], axis=1)
        signs = T.switch(T.arange(1 + negatives), -T.neq(targets, targets[:, :1]).astype("int8"), 1).astype("float32")

        context_vectors = inputs[rows][context_indices]
        target_vectors = outputs[targets]
        hidden = context_vectors
        hidden_mask = context_mask
        if cbow:
            context_count = context_mask.sum(axis=1, keepdims=True)
            hidden = context_mask[:, None] @ context_vectors / T.maximum(context_count, 1)[..., None]
            hidden_mask = T.minimum(context_count, 1)
        margins = signs[:, None] * (hidden @ target_vectors.mT)
        term_mask = hidden_mask[..., None] * abs(signs)[:, None]
        score_grad = -signs[:, None] * term_mask * T.sigmoid(-margins)

        def sum_by_position(values: TensorVariable) -> TensorVariable:
            return T.zeros((centre_count + 2 * window, values.shape[-1]), "float32")[context_indices].inc(values)

        input_grad = sum_by_position(context_mask[..., None] * (score_grad @ target_vectors))
        input_term_counts = sum_by_position(context_mask[..., None])[:, 0]
        output_grad = (score_grad.mT @ hidden).reshape((-1, dim))
        updates = {
            inputs: _apply_sparse_update(inputs, rows, input_grad, input_term_counts, rate),
            outputs: _apply_sparse_update(outputs, targets.ravel(), output_grad, term_mask.sum(axis=1).ravel(), rate),
        }
        loss = (term_mask * T.softplus(-margins)).sum()
        self._step = function(step_inputs, [loss, hidden_mask.sum()], updates, training=True, device=device)

    @property
    def inputs(self) -> NDArray:
        return self._matrices[0].get_value(borrow=True)

    @property
    def outputs(self) -> NDArray:
        return self._matrices[1].get_value(borrow=True)

    def train_block(self, ids: NDArray, centres: range, rates: Sequence[float], seed: int) -> tuple[float, int]:
        """Train on one block of `ids`. See `CpuTrainer.train_block` for the parameters and the return value."""
        if not len(centres):
            return 0.0, 0
        window = self._window
        segment_length = self._segment_length
        step_count = ceil_divide(len(centres), self._segments_per_step * segment_length)
        segment_count = step_count * self._segments_per_step
        padded_length = segment_count * segment_length
        padded = np.pad(ids, (window, padded_length + window), constant_values=END)[centres.start :]
        segments = sliding_window_view(padded, segment_length + 2 * window)[::segment_length][:segment_count]
        centre_mask = np.arange(padded_length).reshape(segment_count, segment_length) < len(centres)
        centre_mask = np.pad(centre_mask, [(0, 0), (window, window)])
        # Interleave the segments, so that each step samples the entire block, because topic-specific tokens are
        # clustered.
        rows, is_centre = (
            x.reshape(self._segments_per_step, step_count, -1).swapaxes(0, 1).reshape(step_count, -1)
            for x in (segments, centre_mask)
        )
        keys = np.random.default_rng(seed).integers(2**63, size=(step_count, 3), dtype=np.uint64)
        step_rates = np.linspace(rates[0], rates[1], step_count, endpoint=False)
        losses, counts = self._step.epoch(rows, is_centre, step_rates, keys, batch_size=1)
        return float(losses.sum(dtype=np.float64)), int(counts.sum(dtype=np.float64))
