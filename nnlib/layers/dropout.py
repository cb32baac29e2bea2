"""Dropout."""

from pytensor.tensor import TensorVariable

from nnlib._utils.validation import check_fraction
from nnlib.layers.base import Layer
from nnlib.ops.graph_utils import to_float_tensor
from nnlib.ops.random import apply_dropout


class Dropout(Layer):
    """In training, zero each element with probability `rate`, and divide the remaining elements by `1 - rate`.

    Outside training, the layer is the identity. Each call of the layer has an independent dropout mask, which is
    resampled at every training step.

    Parameters
    ----------
    rate : float
        The probability of zeroing an element, in [0, 1).
    variational : bool
        Whether all time steps of an input of shape (batch, time, features) use the same dropout mask.

    Examples
    --------
    >>> x = T.vector()
    >>> nnlib.function([x], Dropout(0.5)(x))([1, 2])
    array([1., 2.])
    >>> sorted(set(nnlib.function([x], Dropout(0.5)(x), training=True)([1] * 100).tolist()))
    [0.0, 2.0]
    """

    def __init__(self, rate: float, *, variational: bool = False) -> None:
        self.rate = check_fraction("rate", rate)
        self.variational = bool(variational)

    def apply(self, x: TensorVariable, mask: TensorVariable | None = None) -> TensorVariable:
        time_axis = 1 if self.variational and x.ndim > 2 else None
        return apply_dropout(to_float_tensor(x), check_fraction("rate", self.rate), time_axis)
