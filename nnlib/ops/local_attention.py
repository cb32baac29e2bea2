"""Blocked sliding-window attention.

Each block of queries is reshaped to a row of the batch, so the complexity is linear in the sequence length instead of
quadratic.
"""

import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.math import ceil_divide
from nnlib.ops.masks import left_align

_MIN_BLOCK_CAPACITY = 64  # the number of queries; products of smaller matrices are slow


class LocalAttentionBlocks:
    """A partition of the queries of `x` into blocks, each with the keys within `window` positions of its queries.

    `query_positions` and `key_positions` have the shape (batch or 1, time). `position_mask` selects the keys that
    `key_positions` counts; None selects all. There must be at least one query and one key.
    """

    def __init__(
        self, x: Tensor, window: int, query_positions: Tensor, key_positions: Tensor, position_mask: Tensor | None
    ) -> None:
        key_count = key_positions.shape[1]
        self._batch_size = x.shape[0]
        self._query_count = x.shape[1]
        self._block_count = T.maximum(ceil_divide(self._query_count, max(window, _MIN_BLOCK_CAPACITY)), 1)
        self._block_size = ceil_divide(self._query_count, self._block_count)
        self._row_indices = T.arange(self._batch_size)[:, None, None]
        keys_per_block = T.minimum(window + self._block_size, key_count)
        block_starts = self._pad_queries(query_positions)[:, T.arange(self._block_count) * self._block_size]
        first_keys = T.clip(block_starts - window, 0, key_count - keys_per_block)
        self._key_indices = first_keys[..., None] + T.arange(keys_per_block)
        if position_mask is not None:
            unmasked_indices = left_align(T.second(position_mask, T.arange(key_count)), position_mask)
            self._key_indices = unmasked_indices[self._row_indices, self._key_indices]

    def split_queries(self, x: Tensor) -> Tensor:
        """Reshape `x` from (batch or 1, time, ...) to (batch · blocks, queries per block, ...)."""
        padded = self._pad_queries(self._broadcast_batch(x))
        return padded.reshape((self._batch_size * self._block_count, self._block_size, *_get_trailing_shape(x)))

    def split_keys(self, x: Tensor) -> Tensor:
        """Gather `x` from (batch or 1, time, ...) to (batch · blocks, keys per block, ...)."""
        keys = self._broadcast_batch(x)[self._row_indices, self._key_indices]
        return keys.reshape((self._batch_size * self._block_count, self._key_indices.shape[2], *_get_trailing_shape(x)))

    def join_blocks(self, x: Tensor) -> Tensor:
        """Invert `split_queries`."""
        padded = x.reshape((self._batch_size, self._block_count * self._block_size, *_get_trailing_shape(x)))
        return padded[:, : self._query_count]

    def _broadcast_batch(self, x: Tensor) -> Tensor:
        return T.second(self._row_indices[..., 0], x) if x.ndim == 2 and x.broadcastable[0] else x

    def _pad_queries(self, x: Tensor) -> Tensor:
        """Pad the time axis of `x` to a multiple of the block size. `join_blocks` removes the padding."""
        return T.concatenate([x, x[:, : self._block_count * self._block_size - self._query_count]], axis=1)


def _get_trailing_shape(x: Tensor) -> list[Tensor]:
    return [x.shape[axis] for axis in range(2, x.ndim)]
