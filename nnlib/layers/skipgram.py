"""The skip-gram model as a graph. `nnlib.vectors.train` trains the same model much faster."""

import math

import numpy as np
import pytensor.tensor as T
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.types import TensorLike
from nnlib._utils.validation import check_choice, check_int
from nnlib.costs import softmax_cross_entropy
from nnlib.initializers import Constant, Normal, Uniform
from nnlib.layers.base import Layer, Weight
from nnlib.layers.dense import Logistic
from nnlib.layers.embedding import Embedding
from nnlib.ops.assertions import assert_ids, assert_shape
from nnlib.ops.masks import compute_masked_mean
from nnlib.ops.random import generate_random_bits


class SkipGram(Layer):
    """The skip-gram model, which predicts a context token from a center token.

    The score of a pair is::

        embedding[center] · output[context] + bias[context]

    Calling the layer returns the embeddings of the center ids. With a sampled loss, `sgd` and `adagrad` update only
    the rows that the batch uses.

    Parameters
    ----------
    vocab_size : int
        The number of ids.
    dim : int
        The size of each vector.
    loss : str
        "softmax" scores every token. "nce" discriminates the context from noise tokens that are shared across the
        batch, and corrects the scores for the noise probability. "negative_sampling" omits the correction and the
        bias, and samples noise for each pair.
    n_samples : int
        The number of noise tokens that each pair is compared with.
    counts : array of shape (vocab_size,), optional
        The frequency of each id. Noise is sampled in proportion to `counts^0.75`. By default it is log-uniform,
        which assumes ids in order of decreasing frequency.
    W : initializer, array or variable of shape (vocab_size, dim)
        The input embedding matrix. The output matrix is drawn from N(0, 1 / dim).

    Examples
    --------
    >>> list(SkipGram(100, 8).variables())
    ['embedding.W', 'output.W', 'bias']
    """

    def __init__(
        self,
        vocab_size: int,
        dim: int,
        loss: str = "nce",
        n_samples: int = 64,
        counts: ArrayLike | None = None,
        *,
        W: Weight = Uniform(-1, 1),
    ) -> None:
        self.loss = check_choice("loss", loss, ["softmax", "nce", "negative_sampling"])
        self.n_samples = check_int("n_samples", n_samples)
        self.embedding = Embedding(vocab_size, dim, W=W)
        self.output = Embedding(vocab_size, dim, W=Normal(std=dim**-0.5))
        self.bias = None if loss == "negative_sampling" else Constant()(vocab_size)
        self.noise_shares = None
        if counts is not None:
            counts = np.asarray(counts, np.float64)
            if counts.shape != (vocab_size,) or not ((counts >= 0).all() and 0 < counts.sum() < np.inf):
                raise ValueError(f"counts must be {vocab_size} non-negative numbers, but has shape {counts.shape}.")
            self.noise_shares = counts**0.75 / (counts**0.75).sum()

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.embedding(x, mask)

    def cost(self, centres: TensorLike, contexts: TensorLike, *, noise: TensorLike | None = None) -> Tensor:  # type: ignore[override]
        """Return the mean loss of (center, context) pairs.

        Parameters
        ----------
        centres, contexts : integer tensors of shape (batch,)
            The center and context ids.
        noise : integer tensor of shape (n_samples,), optional
            Fixed noise ids. By default, each training step samples new ids, and other functions reuse one sample.

        Returns
        -------
        scalar tensor
            The mean loss.
        """
        centres = T.as_tensor_variable(centres)
        contexts = T.as_tensor_variable(contexts)
        message = "SkipGram expected two id vectors of equal length, but got shapes {} and {}."
        centres = assert_shape(centres, [None], message, centres, contexts)
        contexts = assert_shape(contexts, [centres.shape[0]], message, centres, contexts)
        vocab_size = self.embedding.vocab_size
        hidden = self.embedding(centres)
        if self.loss == "softmax":
            logits = Logistic(self.output.dim, vocab_size, W=self.output.W.T, b=self.bias).logits(hidden)
            return softmax_cross_entropy(logits, contexts)

        contexts = assert_ids(contexts, vocab_size, "SkipGram got the context id {}, but valid ids are 0 to {}.")
        if noise is not None:
            noise_ids = T.as_tensor_variable(noise)
        elif self.loss == "negative_sampling":
            noise_ids = self.draw(self.n_samples * centres.shape[0]).reshape((-1, self.n_samples))
        else:
            noise_ids = self.draw(self.n_samples)
        positive_scores = (hidden * self.output(contexts)).sum(axis=1)
        negative_scores = (
            T.dot(hidden, self.output(noise_ids).T)
            if noise_ids.ndim == 1
            else (hidden[:, None] * self.output(noise_ids)).sum(axis=2)
        )
        if self.bias is None:
            # Exclude noise ids that equal the context id.
            negative_scores = T.switch(T.eq(noise_ids, contexts[:, None]), -np.inf, negative_scores)
        else:
            positive_scores, negative_scores = (
                scores
                + self.bias[ids]
                - T.log(noise_ids.shape[-1] * self._compute_noise_probability(ids)).astype(scores.dtype)
                for scores, ids in ((positive_scores, contexts), (negative_scores, noise_ids))
            )
        return compute_masked_mean(T.softplus(-positive_scores) + T.softplus(negative_scores).sum(axis=1), None)

    def draw(self, count: TensorLike) -> Tensor:
        """Sample ids from the noise distribution.

        Parameters
        ----------
        count : int or scalar variable
            The number of ids.

        Returns
        -------
        integer tensor of shape (count,)
            The sampled ids.
        """
        vocab_size = self.embedding.vocab_size
        bits = generate_random_bits(count)
        if self.noise_shares is not None:
            cumulative_bounds = (np.cumsum(self.noise_shares[:-1]) * 2**32).astype(np.int64)
            return T.searchsorted(cumulative_bounds, bits.astype("int64"), side="right")
        uniform = bits.astype("float32") * np.float32(2**-32)
        return T.minimum(T.expm1(uniform * np.float32(math.log(vocab_size + 1))).astype("int64"), vocab_size - 1)

    def _compute_noise_probability(self, ids: Tensor) -> Tensor:
        """Return the probability of each of `ids` under the noise distribution."""
        if self.noise_shares is not None:
            return T.as_tensor_variable(np.maximum(self.noise_shares, 1e-12).astype("float32"))[ids]
        return T.log1p(1 / (ids.astype("float32") + 1)) / math.log(self.embedding.vocab_size + 1)
