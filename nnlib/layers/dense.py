"""Fully connected layers."""

from functools import partial

import pytensor.tensor as T
from pytensor.tensor import TensorVariable

from nnlib._utils.types import TensorLike
from nnlib._utils.validation import check_int
from nnlib.costs import softmax_cross_entropy
from nnlib.initializers import Constant, GlorotUniform, Normal
from nnlib.layers.activations import Activation, get_activation, softmax
from nnlib.layers.base import Layer, Weight
from nnlib.metadata import Head, get_metadata
from nnlib.ops.assertions import get_shape
from nnlib.ops.mask_propagation import mark_affine_output, set_output_mask
from nnlib.ops.masks import apply_mask, to_leading_mask


class _Affine(Layer):
    def __init__(self, n_in: int, n_out: int, W: Weight, b: Weight | None) -> None:
        self.n_in = check_int("n_in", n_in)
        self.n_out = check_int("n_out", n_out)
        self.W = self.weight(W, (self.n_in, self.n_out), "W")
        self.b = None if b is None else self.weight(b, (self.n_out,), "b")

    def _apply_affine(self, x: TensorLike, mask: TensorLike | None = None) -> TensorVariable:
        """Return `x W + b`. Masked inputs are zeroed, so that NaN in the padding cannot propagate to the gradient."""
        x = self.features(T.as_tensor_variable(x), self.n_in)
        x = apply_mask(x, to_leading_mask(mask, x))
        if not x.dtype.startswith("float"):
            x = x.astype(self.W.dtype)
        # A single matmul over the flattened leading axes is faster than a batched matmul.
        flat_input = x if x.ndim == 2 else x.reshape((-1, self.n_in))
        y = T.dot(flat_input, self.W) if self.b is None else T.dot(flat_input, self.W) + self.b
        y = y if y.type.shape[-1] == self.n_out else T.specify_shape(y, (None, self.n_out))
        y = y if x.ndim == 2 else y.reshape((*get_shape(x)[:-1], self.n_out))
        return set_output_mask(mark_affine_output(y), mask, mask)


class Dense(_Affine):
    """A fully connected layer, `activation(x W + b)`, from shape (..., n_in) to (..., n_out).

    Parameters
    ----------
    n_in, n_out : int
        The numbers of input and output features.
    activation : callable, str or None
        A function of one tensor, the name of one in `nnlib.layers`, or None for no activation.
    W : initializer, array or variable of shape (n_in, n_out)
        The weights, Glorot uniform by default.
    b : initializer, array or variable of shape (n_out,)
        The bias, zeros by default. None omits it.

    Examples
    --------
    >>> layer = Dense(2, 1, "relu", W=[[1.0], [-1.0]])
    >>> nnlib.predict(layer, [[3, 1], [1, 3]])
    array([[2.],
           [0.]], dtype=float32)
    """

    def __init__(
        self,
        n_in: int,
        n_out: int,
        activation: Activation | str | None = None,
        *,
        W: Weight = GlorotUniform(),
        b: Weight | None = Constant(),
    ) -> None:
        super().__init__(n_in, n_out, W, b)
        self.activation = None if activation is None else get_activation(activation)

    def apply(self, x: TensorVariable, mask: TensorVariable | None = None) -> TensorVariable:
        y = self._apply_affine(x, mask)
        return y if self.activation is None else self.activation(y)


class Logistic(_Affine):
    """A softmax classifier, `softmax(x W + b)`, from shape (..., n_in) to probabilities of shape (..., n_out).

    Parameters
    ----------
    n_in : int
        The number of input features.
    n_out : int
        The number of classes, at least 2.
    W : initializer, array or variable of shape (n_in, n_out)
        The weights, drawn from N(0, 0.01²) by default.
    b : initializer, array or variable of shape (n_out,)
        The bias, zeros by default. None omits it.

    Examples
    --------
    >>> Logistic(4, 3)(np.ones((2, 4), "float32")).type.shape
    (2, 3)
    """

    def __init__(self, n_in: int, n_out: int, *, W: Weight = Normal(), b: Weight | None = Constant()) -> None:
        super().__init__(n_in, n_out, W, b)
        if n_out == 1:
            raise ValueError(
                "Logistic with n_out=1 would always give probability 1. "
                "For two classes use n_out=2, or Dense(n_in, 1) with costs.binary_cross_entropy."
            )

    def cost(
        self, x: TensorLike, label: TensorLike, mask: TensorLike | None = None, min_probability: float | None = None
    ) -> TensorVariable:
        """Return the mean cross-entropy, computed from the logits.

        Parameters
        ----------
        x : tensor of shape (..., n_in)
            The input.
        label : tensor of shape (batch, ...)
            The target classes, as for `costs.softmax_cross_entropy`.
        mask : tensor of shape (batch,) or (batch, time), optional
            1 at positions with data and 0 at padding.
        min_probability : float, optional
            A lower bound on the predicted probabilities, as for `costs.softmax_cross_entropy`.

        Returns
        -------
        scalar tensor
            The mean loss over the unmasked positions.
        """
        logits = self.logits(x, mask)
        return softmax_cross_entropy(logits, label, mask, from_logits=True, min_probability=min_probability)

    def logits(self, x: TensorLike, mask: TensorLike | None = None) -> TensorVariable:
        """Return the logits, `x W + b`.

        Parameters
        ----------
        x : tensor of shape (..., n_in)
            The input.
        mask : tensor of shape (batch,) or (batch, time), optional
            1 at positions with data and 0 at padding.

        Returns
        -------
        tensor of shape (..., n_out)
            The unnormalized log-probabilities.
        """
        return self._apply_affine(x, mask)

    def apply(self, x: TensorVariable, mask: TensorVariable | None = None) -> TensorVariable:
        logits = self.logits(x, mask)
        output = softmax(logits)
        custom_cost = None if type(self).cost is Logistic.cost else partial(self.cost, x)
        get_metadata(output).head = Head(output, logits, mask, custom_cost)
        return output
