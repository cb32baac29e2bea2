"""Multi-head attention."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as T
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.types import TensorLike
from nnlib._utils.validation import check_fraction, check_int
from nnlib.layers.base import Layer
from nnlib.layers.dense import Dense
from nnlib.layers.positional_encoding import apply_rotary, compute_step_positions
from nnlib.metadata import get_metadata
from nnlib.ops.assertions import assert_condition, assert_shape, escape_braces
from nnlib.ops.attention import build_score_masks, compute_attention, compute_weights
from nnlib.ops.graph_utils import make_full, promote_dtype, to_float_tensor
from nnlib.ops.local_attention import LocalAttentionBlocks
from nnlib.ops.mask_propagation import mark_feature_axis, set_output_mask
from nnlib.ops.masks import apply_mask, left_align, to_mask
from nnlib.ops.random import apply_dropout


class MultiHeadAttention(Layer):
    """Multi-head attention on inputs of shape (batch, time, dim) (Vaswani et al., 2017).

    Each head computes::

        softmax(Q Kᵀ / √(dim / n_heads)) V

    The projections `query`, `key`, `value` and `output` are `Dense` layers. Calling the layer computes
    self-attention, and `attend` computes cross-attention. Masked keys have zero attention weight, and masked queries
    output zeros.

    Parameters
    ----------
    dim : int
        The number of input and output features: a multiple of `n_heads`, or of `2 · n_heads` with `rotary`.
    n_heads : int
        The number of heads.
    causal : bool
        Whether a time step attends only to itself and to preceding steps.
    window : int, optional
        The number of preceding steps that causal attention attends to. The layer then caches their keys and values
        as its state, and supports `zero_state`, `unroll` and `step` like a recurrent layer.
    rotary : bool
        Whether to apply rotary position embeddings to queries and keys (Su et al., 2021), so that scores depend on
        relative positions.
    dropout : float
        The dropout rate of the attention weights.
    n_context : int, optional
        The number of features of the context in `attend`, `dim` by default.

    Examples
    --------
    >>> MultiHeadAttention(8, 2, n_context=6).key.W.type.shape
    (6, 8)
    """

    mixes_steps = True

    def __init__(
        self,
        dim: int,
        n_heads: int,
        *,
        causal: bool = False,
        window: int | None = None,
        rotary: bool = False,
        dropout: float = 0.0,
        n_context: int | None = None,
    ) -> None:
        self.dim = check_int("dim", dim)
        self.n_heads = check_int("n_heads", n_heads)
        self.causal = bool(causal)
        self.rotary = bool(rotary)
        self.dropout = check_fraction("dropout", dropout)
        self.window = None if window is None else check_int("window", window)
        if self.rotary and dim % (2 * n_heads):
            raise ValueError(f"With rotary=True, dim ({dim}) must be a multiple of twice n_heads ({n_heads}).")
        if dim % n_heads:
            raise ValueError(f"dim ({dim}) must be a multiple of n_heads ({n_heads}).")
        if window and not causal:
            raise ValueError(f"window={window} counts preceding time steps, so it requires causal=True.")
        n_context = dim if n_context is None else check_int("n_context", n_context)
        self.query, self.key, self.value, self.output = (Dense(n, dim) for n in (dim, n_context, n_context, dim))

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.attend(x, x, mask, mask)

    def attend(
        self, x: TensorLike, context: TensorLike, mask: TensorLike | None = None, context_mask: TensorLike | None = None
    ) -> Tensor:
        """Compute cross-attention from `x` to `context`.

        Parameters
        ----------
        x : tensor of shape (batch, time, dim)
            The source of the queries.
        context : tensor of shape (batch, context_time, n_context)
            The source of the keys and values.
        mask : tensor of shape (batch, time), optional
            1 at time steps with data and 0 at padding.
        context_mask : tensor of shape (batch, context_time), optional
            The mask of `context`.

        Returns
        -------
        tensor of shape (batch, time, dim)
            The output for each query.
        """
        input_mask = None if mask is None else T.as_tensor_variable(mask)
        x, mask = self._validate_input(x, input_mask, self.dim)
        context, key_mask = self._validate_input(context, context_mask, self.key.n_in)
        message = f"{escape_braces(repr(self))} got input of shape {{}}, but a context of shape {{}}."
        context = assert_shape(context, [x.shape[0], None, None], message, x, context)
        query_positions = compute_step_positions(x, mask)
        key_positions = compute_step_positions(context, key_mask)
        keys = self.key(context, key_mask)
        values = self.value(context, key_mask)
        output = self._compute_output(x, mask, keys, values, key_mask, key_mask, query_positions, key_positions)
        get_metadata(output).is_non_causal = not self.causal
        return set_output_mask(output, input_mask, input_mask)

    def zero_state(self, batch_size: int | Variable) -> tuple[Any, ...]:
        """Return an empty key-value cache.

        Parameters
        ----------
        batch_size : int or scalar variable
            The number of sequences. The state consists of NumPy arrays for an integer, and of tensors for a variable.

        Returns
        -------
        tuple of arrays or tensors
            The keys and values, each of shape (window, batch, dim), and their mask, of shape (window, batch, 1). The
            tuple is empty if `window` is None.
        """
        full: Any = make_full if isinstance(batch_size, Variable) else np.full
        sizes = (self.dim, self.dim, 1) if self.window else ()
        return tuple(full((self.window, batch_size, size), 0, self.key.W.dtype) for size in sizes)

    def unroll(
        self, x: TensorLike, state: Sequence[TensorLike] | None = None, mask: TensorLike | None = None
    ) -> tuple[Tensor, tuple]:
        """Run the layer over sequences, starting from `state`. This requires `window`.

        Parameters
        ----------
        x : tensor of shape (batch, time, dim)
            The input sequences.
        state : tuple of tensors, optional
            The initial state, with the shapes of `zero_state(batch)`. Zeros by default.
        mask : tensor of shape (batch, time), optional
            1 at time steps with data and 0 at padding.

        Returns
        -------
        output : tensor of shape (batch, time, dim)
            The output at every time step.
        state : tuple of tensors
            The state after the last time step.
        """
        if not self.window:
            raise TypeError(f"{self!r} has no state, because window is None. Pass window to its constructor.")
        x, mask = self._validate_input(x, mask, self.dim)
        state = [to_float_tensor(part) for part in (self.zero_state(x.shape[0]) if state is None else state)]
        step_mask = make_full((x.shape[0], x.shape[1]), True, "bool") if mask is None else mask
        new_entries = self.key(x, mask), self.value(x, mask), step_mask[..., None]
        keys, values, key_flags = (
            T.concatenate([cached_entry.swapaxes(0, 1), promote_dtype(new_entry, cached_entry.dtype)], axis=1)
            for cached_entry, new_entry in zip(state, new_entries, strict=True)
        )
        cache = [keys, values, key_flags]
        key_mask = key_flags[..., 0] > 0
        position_mask = None if mask is None else key_mask
        positions = compute_step_positions(keys, position_mask)
        output = self._compute_output(
            x, mask, keys, values, key_mask, position_mask, positions[:, self.window :], positions
        )
        if mask is not None:  # right-align the cache, so that its last `window` entries are the latest unmasked steps
            cache = [left_align(part[:, ::-1], key_mask[:, ::-1])[:, ::-1] for part in cache]
        return output, tuple(part[:, -self.window :].swapaxes(0, 1) for part in cache)

    def step(self, x: TensorLike, state: Sequence[TensorLike] | None = None) -> tuple[Tensor, tuple]:
        """Run the layer for one time step.

        Parameters
        ----------
        x : tensor of shape (batch, dim)
            The input at this time step.
        state : tuple of tensors, optional
            The initial state, with the shapes of `zero_state(batch)`. Zeros by default.

        Returns
        -------
        output : tensor of shape (batch, dim)
            The output at this time step.
        state : tuple of tensors
            The next state.
        """
        output, state = self.unroll(self.features(to_float_tensor(x), self.dim, "batch")[:, None], state)
        return output[:, 0], state

    def _validate_input(self, x: TensorLike, mask: TensorLike | None, size: int) -> tuple[Tensor, Tensor | None]:
        x = self.features(to_float_tensor(x), size, "batch, time")
        return x, None if mask is None else to_mask(mask, x, 2)

    def _compute_output(
        self,
        x: Tensor,
        mask: Tensor | None,
        K: Tensor,
        V: Tensor,
        key_mask: Tensor | None,
        position_mask: Tensor | None,
        query_positions: Tensor,
        key_positions: Tensor,
    ) -> Tensor:
        """Project `x` to queries, attend to `K` and `V`, and apply the output projection.

        `key_mask` selects the valid keys. `position_mask`, `query_positions` and `key_positions` are as for
        `LocalAttentionBlocks`.
        """
        head_dim = self.dim // self.n_heads
        if self.window or self.dropout:
            message = (
                f"{escape_braces(repr(self))} requires at least one time step, but got {{}} queries and {{}} keys."
            )
            x = assert_condition(x, (x.shape[1] > 0) & (K.shape[1] > 0), message, x.shape[1], K.shape[1])

        def split_heads(x: Tensor) -> Tensor:
            return x.reshape((x.shape[0], x.shape[1], self.n_heads, head_dim)).swapaxes(1, 2)

        Q = self.query(x, mask) * np.asarray(1 / math.sqrt(head_dim), x.dtype)
        blocks = None
        if self.window and x.type.shape[1] != 1:
            blocks = LocalAttentionBlocks(x, self.window, query_positions, key_positions, position_mask)
            Q, query_positions = map(blocks.split_queries, (Q, query_positions))
            K, V, key_positions = map(blocks.split_keys, (K, V, key_positions))
            key_mask = None if key_mask is None else blocks.split_keys(key_mask)
        Q, K, V = map(split_heads, (Q, K, V))
        if self.rotary:
            Q = apply_rotary(Q, query_positions, head_dim)
            K = apply_rotary(K, key_positions, head_dim)
        if self.window or self.dropout:
            score_masks = build_score_masks(key_mask, query_positions, key_positions, self.causal, self.window)
            attended = (apply_dropout(compute_weights(Q, K, score_masks), self.dropout) @ V).swapaxes(1, 2)
            if self.window:  # if the context is shorter than `x`, a query's window may contain no key
                attended = T.switch(reduce(T.and_, score_masks).any(axis=2)[:, :, None, None], attended, 0)
        else:
            attended = compute_attention(Q, K, V, mask, key_mask, self.causal).swapaxes(1, 2)
        attended = (blocks.join_blocks(attended) if blocks else attended).reshape((x.shape[0], x.shape[1], self.dim))
        return mark_feature_axis(apply_mask(self.output(attended), mask))
