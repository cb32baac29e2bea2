"""Transformer blocks, and a stack of them for language models."""

from typing import Any

from nnlib._utils.validation import check_int
from nnlib.layers.activations import Activation
from nnlib.layers.attention import MultiHeadAttention
from nnlib.layers.base import Layer
from nnlib.layers.dense import Dense
from nnlib.layers.dropout import Dropout
from nnlib.layers.normalization import LayerNorm
from nnlib.layers.sequential import Residual, Sequential


class TransformerBlock(Sequential):
    """Self-attention and a two-layer feed-forward network, each with a residual connection and a `LayerNorm`.

    Parameters
    ----------
    dim : int
        The number of features of the input and output, which have shape (batch, time, dim).
    n_heads : int
        The number of attention heads.
    n_hidden : int, optional
        The hidden size of the feed-forward network, `4 · dim` by default.
    activation : callable or str
        The activation function of the feed-forward network.
    dropout : float
        The dropout rate at the end of each residual branch.
    norm_first : bool
        True computes `x + f(norm(x))`, which trains more stably. False computes the original `norm(x + f(x))`.
    **attention
        `causal`, `window` and `rotary`, as for `MultiHeadAttention`.

    Examples
    --------
    >>> TransformerBlock(8, 2)[1][1]
    Dense(n_in=8, n_out=32, activation=gelu)
    """

    def __init__(
        self,
        dim: int,
        n_heads: int,
        n_hidden: int | None = None,
        activation: Activation | str = "gelu",
        dropout: float = 0.0,
        norm_first: bool = True,
        **attention: Any,
    ) -> None:
        n_hidden = 4 * check_int("dim", dim) if n_hidden is None else n_hidden
        branches: list[list[Layer]] = [
            [MultiHeadAttention(dim, n_heads, **attention), Dropout(dropout)],
            [Dense(dim, n_hidden, activation), Dense(n_hidden, dim), Dropout(dropout)],
        ]
        if norm_first:
            super().__init__(*(Residual(LayerNorm(dim), *branch) for branch in branches))
        else:
            super().__init__(*(layer for branch in branches for layer in (Residual(*branch), LayerNorm(dim))))


class CausalTransformer(Sequential):
    """Causal transformer blocks with rotary position embeddings, followed by a `LayerNorm`.

    The stack maps (batch, time, n_in) to (batch, time, n_hidden). Its state is the key-value cache of each block, so
    it can replace a recurrent layer, as in `LanguageModel(vocabulary, recurrent=CausalTransformer)`.

    Parameters
    ----------
    n_in, n_hidden : int
        The numbers of input and output features. If they differ, a `Dense` layer projects the input.
    n_layers : int
        The number of blocks.
    n_heads : int
        The number of attention heads.
    window : int
        The number of preceding time steps that each block attends to.
    **settings
        Passed to each `TransformerBlock`.

    Examples
    --------
    >>> [array.shape for array in CausalTransformer(8, 8, window=16).zero_state(2)]
    [(16, 2, 8), (16, 2, 8), (16, 2, 1)]
    """

    def __init__(
        self, n_in: int, n_hidden: int, n_layers: int = 1, n_heads: int = 4, window: int = 64, **settings: Any
    ) -> None:
        blocks = [
            TransformerBlock(n_hidden, n_heads, causal=True, window=window, rotary=True, **settings)
            for _ in range(check_int("n_layers", n_layers))
        ]
        super().__init__(*([Dense(n_in, n_hidden)] if n_in != n_hidden else []), *blocks, LayerNorm(n_hidden))
