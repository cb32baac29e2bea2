"""Activation functions. A layer's `activation` is a function of one tensor or the name of a built-in activation."""

import math
from collections.abc import Callable

import numpy as np
import pytensor.tensor as T
from pytensor.tensor import TensorVariable

from nnlib.ops.graph_utils import to_float_tensor

Activation = Callable[[TensorVariable], TensorVariable]


def relu(x: TensorVariable) -> TensorVariable:
    """Apply the rectified linear unit, `max(x, 0)`. Its gradient at 0 is 0.

    Parameters
    ----------
    x : tensor of any shape
        The preactivations.

    Returns
    -------
    tensor
        The activations, with the shape of `x`.

    Examples
    --------
    >>> relu(T.matrix(shape=(2, 3))).type.shape
    (2, 3)
    """
    return T.switch(x <= 0, 0, x)


def leaky_relu(x: TensorVariable, slope: float = 0.01) -> TensorVariable:
    """Apply the leaky rectified linear unit: `x` where `x > 0`, and `slope · x` elsewhere.

    Parameters
    ----------
    x : tensor of any shape
        The preactivations.
    slope : float
        The gradient where `x ≤ 0`.

    Returns
    -------
    tensor
        The activations, with the shape of `x`.

    Examples
    --------
    >>> leaky_relu(T.matrix(shape=(2, 3))).type.shape
    (2, 3)
    """
    return T.switch(x <= 0, np.asarray(slope, x.dtype) * x, x)


def elu(x: TensorVariable) -> TensorVariable:
    """Apply the exponential linear unit: `x` where `x > 0`, and `exp(x) - 1` elsewhere.

    Parameters
    ----------
    x : tensor of any shape
        The preactivations.

    Returns
    -------
    tensor
        The activations, with the shape of `x`.

    Examples
    --------
    >>> elu(T.matrix(shape=(2, 3))).type.shape
    (2, 3)
    """
    return T.switch(x <= 0, T.expm1(T.switch(x <= 0, x, 0)), x)  # the inner switch prevents overflow in expm1


def gelu(x: TensorVariable) -> TensorVariable:
    """Apply the Gaussian error linear unit, `x · Φ(x)`, where Φ is the standard normal CDF.

    Parameters
    ----------
    x : tensor of any shape
        The preactivations.

    Returns
    -------
    tensor
        The activations, with the shape of `x`.

    Examples
    --------
    >>> gelu(T.matrix(shape=(2, 3))).type.shape
    (2, 3)
    """
    return x * (1 + T.erf(x * np.asarray(math.sqrt(0.5), x.dtype))) / 2


def gelu_tanh(x: TensorVariable) -> TensorVariable:
    """Apply the tanh approximation of `gelu`, as in GPT-2::

        x · (1 + tanh(√(2 / π) · (x + 0.044715 · x³))) / 2

    Parameters
    ----------
    x : tensor of any shape
        The preactivations.

    Returns
    -------
    tensor
        The activations, with the shape of `x`.

    Examples
    --------
    >>> gelu_tanh(T.matrix(shape=(2, 3))).type.shape
    (2, 3)
    """
    x = to_float_tensor(x)
    clipped = T.clip(x, -10, 10)  # tanh rounds to ±1 outside this range, where an overflow would make the gradient NaN
    polynomial = clipped * (1 + np.asarray(0.044715, x.dtype) * clipped * clipped)
    return x * ((1 + T.tanh(np.asarray(math.sqrt(2 / math.pi), x.dtype) * polynomial)) / 2)


def silu(x: TensorVariable) -> TensorVariable:
    """Apply the sigmoid linear unit, `x · sigmoid(x)`.

    Parameters
    ----------
    x : tensor of any shape
        The preactivations.

    Returns
    -------
    tensor
        The activations, with the shape of `x`.

    Examples
    --------
    >>> silu(T.matrix(shape=(2, 3))).type.shape
    (2, 3)
    """
    return x * T.sigmoid(x)


def sigmoid(x: TensorVariable) -> TensorVariable:
    """Apply the logistic sigmoid, `1 / (1 + exp(-x))`.

    Parameters
    ----------
    x : tensor of any shape
        The preactivations.

    Returns
    -------
    tensor
        The activations, with the shape of `x`.

    Examples
    --------
    >>> sigmoid(T.matrix(shape=(2, 3))).type.shape
    (2, 3)
    """
    return T.sigmoid(x)


def softplus(x: TensorVariable) -> TensorVariable:
    """Apply the softplus function, `log(1 + exp(x))`.

    Parameters
    ----------
    x : tensor of any shape
        The preactivations.

    Returns
    -------
    tensor
        The activations, with the shape of `x`.

    Examples
    --------
    >>> softplus(T.matrix(shape=(2, 3))).type.shape
    (2, 3)
    """
    return T.softplus(x)


def tanh(x: TensorVariable) -> TensorVariable:
    """Apply the hyperbolic tangent, `(exp(x) - exp(-x)) / (exp(x) + exp(-x))`.

    Parameters
    ----------
    x : tensor of any shape
        The preactivations.

    Returns
    -------
    tensor
        The activations, with the shape of `x`.

    Examples
    --------
    >>> tanh(T.matrix(shape=(2, 3))).type.shape
    (2, 3)
    """
    return T.tanh(x)


def softmax(x: TensorVariable) -> TensorVariable:
    """Apply the softmax over the last axis, `exp(x) / Σ exp(x)`.

    Parameters
    ----------
    x : tensor of shape (..., n_classes)
        The logits.

    Returns
    -------
    tensor
        The probabilities, with the shape of `x`.

    Examples
    --------
    >>> softmax(T.matrix(shape=(2, 3))).type.shape
    (2, 3)
    """
    return T.special.softmax(x, axis=-1)


ACTIVATIONS_BY_NAME = {
    f.__name__: f for f in (relu, leaky_relu, elu, gelu, gelu_tanh, silu, sigmoid, softplus, tanh, softmax)
}


def get_activation(activation: Activation | str) -> Activation:
    """Return `activation` if it is callable, or the built-in activation function with that name."""
    if isinstance(activation, str) and activation in ACTIVATIONS_BY_NAME:
        return ACTIVATIONS_BY_NAME[activation]
    if not callable(activation) or isinstance(activation, type):
        raise ValueError(
            f"Expected a function of one tensor, or one of {', '.join(ACTIVATIONS_BY_NAME)}, but got {activation!r}."
        )
    return activation
