"""Weight initializers.

Calling an initializer with a shape draws values from `nnlib.NumpyRNG`. For `fan_in` and `fan_out`, a matrix has the
shape (inputs, outputs), and a convolution kernel `(outputs, inputs, *window)`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnlib import variables
from nnlib._utils.types import Shape
from nnlib._utils.validation import check_finite, check_int, check_non_negative, check_positive
from nnlib.random import NumpyRNG

__all__ = [
    "Constant",
    "GlorotNormal",
    "GlorotUniform",
    "HeNormal",
    "HeUniform",
    "Initializer",
    "Normal",
    "Orthogonal",
    "Uniform",
]


class Initializer(ABC):
    """The base class of initializers. A subclass implements `create_param`.

    Examples
    --------
    >>> class Identity(Initializer):
    ...     def create_param(self, size):
    ...         return np.eye(*size)
    >>> Identity()((2, 2)).get_value()
    array([[1., 0.],
           [0., 1.]], dtype=float32)
    """

    @abstractmethod
    def create_param(self, size: Shape) -> ArrayLike:
        """Create the initial values.

        Parameters
        ----------
        size : tuple of int
            The shape of the weight.

        Returns
        -------
        array of shape `size`
            The values, in any real dtype.
        """

    def __call__(self, size: int | Sequence[int], shared: bool = True) -> variables.DeviceVariable | NDArray:
        """Create a float32 weight.

        Parameters
        ----------
        size : int or tuple of int
            The shape of the weight.
        shared : bool
            Whether to return a shared variable instead of a NumPy array.

        Returns
        -------
        shared variable or array, of shape `size`
            The values of `create_param`.
        """
        shape = tuple(check_int("Each size", n, minimum=0) for n in (size if np.iterable(size) else [size]))
        values = variables.floatX(self.create_param(shape))
        if values.shape != shape:
            raise ValueError(
                f"{type(self).__name__}.create_param must return shape {shape}, but returned {values.shape}."
            )
        return variables.shared(values) if shared else values

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class Constant(Initializer):
    """Fill the weight with the constant `scale`.

    Parameters
    ----------
    scale : float
        The value of every element.

    Examples
    --------
    >>> Constant(0.5)(2, shared=False)
    array([0.5, 0.5], dtype=float32)
    """

    def __init__(self, scale: float = 0.0) -> None:
        self.scale = check_finite("scale", scale)

    def create_param(self, size: Shape) -> NDArray:
        return np.full(size, self.scale)


class Normal(Initializer):
    """Draw from the normal distribution N(mean, std²).

    Parameters
    ----------
    mean : float
        The mean.
    std : float
        The standard deviation.

    Examples
    --------
    >>> print(f"{Normal(std=0.1)((100, 100), shared=False).std():.2f}")
    0.10
    """

    def __init__(self, mean: float = 0.0, std: float = 0.01) -> None:
        self.mean = check_finite("mean", mean)
        self.std = check_non_negative("std", std)

    def create_param(self, size: Shape) -> NDArray:
        return NumpyRNG.get_rng().normal(self.mean, self.std, size)


class Uniform(Initializer):
    """Draw from the uniform distribution U(low, high).

    Parameters
    ----------
    low, high : float
        The bounds of the interval.

    Examples
    --------
    >>> values = Uniform(2, 3)(100, shared=False)
    >>> bool(2 <= values.min() < values.max() <= 3)
    True
    """

    def __init__(self, low: float, high: float) -> None:
        self.low = check_finite("low", low)
        self.high = check_finite("high", high)
        if low > high:
            raise ValueError(f"low ({low}) must not exceed high ({high}).")

    def create_param(self, size: Shape) -> NDArray:
        return NumpyRNG.get_rng().uniform(self.low, self.high, size)


class _ScaledToShape(Initializer):
    """The base of initializers whose standard deviation is `gain` times a function of the shape."""

    def __init__(self, gain: float = 1.0) -> None:
        self.gain = check_positive("gain", gain)

    def _compute_fans(self, size: Shape) -> tuple[int, int]:
        if len(size) < 2 or 0 in size:
            raise ValueError(f"{type(self).__name__} needs two or more non-empty axes, but got shape {size}.")
        if len(size) == 2:
            return size[0], size[1]
        window_size = math.prod(size[2:])
        return size[1] * window_size, size[0] * window_size


def _draw_uniform(std: float, size: Shape) -> NDArray:
    return Uniform(-math.sqrt(3) * std, math.sqrt(3) * std).create_param(size)


class GlorotNormal(_ScaledToShape):
    """Draw from a zero-mean normal distribution scaled by `fan_in` and `fan_out` (Glorot and Bengio, 2010)::

        variance = gain² · 2 / (fan_in + fan_out)

    Parameters
    ----------
    gain : float
        A positive factor on all values.

    Examples
    --------
    >>> print(f"{GlorotNormal()((50, 150), shared=False).std():.2f}")
    0.10
    """

    def create_param(self, size: Shape) -> NDArray:
        return Normal(std=self.gain * math.sqrt(2 / sum(self._compute_fans(size)))).create_param(size)


class GlorotUniform(_ScaledToShape):
    """Draw from a zero-mean uniform distribution scaled by `fan_in` and `fan_out` (Glorot and Bengio, 2010)::

        variance = gain² · 2 / (fan_in + fan_out)

    Parameters
    ----------
    gain : float
        A positive factor on all values.

    Examples
    --------
    >>> print(f"{GlorotUniform()((50, 150), shared=False).std():.2f}")
    0.10
    """

    def create_param(self, size: Shape) -> NDArray:
        return _draw_uniform(self.gain * math.sqrt(2 / sum(self._compute_fans(size))), size)


class HeNormal(_ScaledToShape):
    """Draw from a zero-mean normal distribution scaled for ReLU layers (He et al., 2015)::

        variance = gain² · 2 / fan_in

    Parameters
    ----------
    gain : float
        A positive factor on all values.

    Examples
    --------
    >>> print(f"{HeNormal()((200, 50), shared=False).std():.2f}")
    0.10
    """

    def create_param(self, size: Shape) -> NDArray:
        return Normal(std=self.gain * math.sqrt(2 / self._compute_fans(size)[0])).create_param(size)


class HeUniform(_ScaledToShape):
    """Draw from a zero-mean uniform distribution scaled for ReLU layers (He et al., 2015)::

        variance = gain² · 2 / fan_in

    Parameters
    ----------
    gain : float
        A positive factor on all values.

    Examples
    --------
    >>> print(f"{HeUniform()((200, 50), shared=False).std():.2f}")
    0.10
    """

    def create_param(self, size: Shape) -> NDArray:
        return _draw_uniform(self.gain * math.sqrt(2 / self._compute_fans(size)[0]), size)


class Orthogonal(_ScaledToShape):
    """Draw a random matrix with orthonormal rows or columns, whichever are fewer (Saxe et al., 2014).

    All axes after the first are flattened into one axis.

    Parameters
    ----------
    gain : float
        A positive factor on all values.

    Examples
    --------
    >>> W = Orthogonal()((5, 3), shared=False)
    >>> np.allclose(W.T @ W, np.eye(3), atol=1e-6)
    True
    """

    def create_param(self, size: Shape) -> NDArray:
        self._compute_fans(size)
        row_count = size[0]
        column_count = math.prod(size[1:])
        q, r = np.linalg.qr(
            NumpyRNG.get_rng().normal(size=(max(row_count, column_count), min(row_count, column_count)))
        )
        q *= np.sign(np.diag(r))  # the sign correction makes `q` uniformly distributed over orthogonal matrices
        return self.gain * (q if row_count >= column_count else q.T).reshape(size)
