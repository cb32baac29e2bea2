"""The linear-chain conditional random field."""

from functools import partial

import pytensor.tensor as T
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.types import TensorLike
from nnlib._utils.validation import check_int
from nnlib.initializers import Constant
from nnlib.layers.base import Layer, Weight
from nnlib.metadata import Head, get_metadata
from nnlib.ops.crf import CRFWeights, compute_crf_cost, decode_viterbi
from nnlib.ops.graph_utils import to_float_tensor
from nnlib.ops.mask_propagation import mark_feature_axis, set_output_mask


class CRF(Layer):
    """A linear-chain conditional random field (Lafferty et al., 2001), the last layer of a sequence tagger.

    The input `x`, of shape (batch, time, n_tags), contains unnormalized emission scores. Over the unmasked time steps
    of one sequence, the tags `y` have::

        score(y) = start[y[0]] + Σ_t x[t, y[t]] + Σ_t transitions[y[t - 1], y[t]] + end[y[-1]]
        p(y) = exp(score(y)) / Σ_y' exp(score(y'))

    Calling the layer returns the most probable tags by Viterbi decoding, as int64 ids of shape (batch, time), with 0 at
    padding. A model that ends in this layer has `cost` as its default cost.

    Parameters
    ----------
    n_tags : int
        The number of tags.
    transitions : initializer, array or variable of shape (n_tags, n_tags)
        The score of each transition, from the tag of the row to the tag of the column. Zeros by default.
    start, end : initializer, array or variable of shape (n_tags,)
        The scores of the first and the last tag of a sequence. Zeros by default.

    Examples
    --------
    >>> layer = CRF(2, transitions=[[0, -5], [-5, 0]])
    >>> nnlib.predict(layer, [[[2.0, 0.0], [0.0, 1.0], [2.0, 0.0]]])
    array([[0, 0, 0]])
    """

    mixes_steps = True

    def __init__(
        self, n_tags: int, *, transitions: Weight = Constant(), start: Weight = Constant(), end: Weight = Constant()
    ) -> None:
        self.n_tags = check_int("n_tags", n_tags)
        self.transitions = self.weight(transitions, (self.n_tags, self.n_tags), "transitions")
        self.start = self.weight(start, (self.n_tags,), "start")
        self.end = self.weight(end, (self.n_tags,), "end")

    def apply(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        weights = self._get_weights()
        emissions = set_output_mask(self._to_emissions(x), mask, mask)
        tags = decode_viterbi(weights, emissions, mask)
        # A bound method would keep the layer alive in the cache of compiled functions.
        cost = partial(compute_crf_cost, weights, emissions) if type(self).cost is CRF.cost else partial(self.cost, x)
        metadata = get_metadata(tags)
        metadata.head = Head(tags, emissions, mask, cost)
        metadata.is_non_causal = True
        return tags

    def cost(self, x: TensorLike, label: TensorLike, mask: TensorLike | None = None) -> Tensor:  # type: ignore[override]
        """Return the mean negative log-likelihood of tag sequences, `-log p(label)`.

        Parameters
        ----------
        x : tensor of shape (batch, time, n_tags)
            The emission scores.
        label : tensor of shape (batch, time)
            The tag ids.
        mask : tensor of shape (batch, time) or (batch,), optional
            1 at positions with data and 0 at padding.

        Returns
        -------
        scalar tensor
            The mean loss over the sequences that have an unmasked time step, in nats.
        """
        return compute_crf_cost(self._get_weights(), self._to_emissions(x), label, mask)

    def _get_weights(self) -> CRFWeights:
        return CRFWeights(self.transitions, self.start, self.end)

    def _to_emissions(self, x: TensorLike) -> Tensor:
        """Return a validated copy of `x`, whose metadata belongs to this layer."""
        x = self.features(to_float_tensor(x), self.n_tags, "batch, time")
        return mark_feature_axis(T.specify_shape(x, (None, None, self.n_tags)).copy())
