"""Random variables with the interface of Theano's `RandomStreams` and `MRG_RandomStreams`."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as T
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from nnlib import random
from nnlib.ops.graph_utils import promote_dtype


class RandomStreams:
    """A source of random variables that are resampled at each function call and at each step of a `scan`.

    The methods take Theano's arguments: `size` comes first, and defaults to the shape of the parameters. The default
    `dtype` is PyTensor's `floatX`, or int64 for counts. Draws have no gradient, and do not depend on the training mode.
    PyTensor cannot differentiate a `scan` whose step function samples these variables; `Dropout` supports that case.

    Parameters
    ----------
    seed : int, optional
        By default, the seed is drawn from `nnlib.NumpyRNG`.

    Examples
    --------
    >>> draw = nnlib.function([], RandomStreams(0).binomial((2, 3), p=0.5, dtype="float32"))
    >>> draw().shape
    (2, 3)
    """

    def __init__(self, seed: int | None = None) -> None:
        self._generators: list[SharedVariable] = []
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        """Reseed every random variable of this instance with `seed`, including in compiled functions.

        Parameters
        ----------
        seed : int, optional
            By default, the seed is drawn from `nnlib.NumpyRNG`.
        """
        self._seeds = np.random.SeedSequence(random.get_entropy(seed))
        for generator in self._generators:
            generator.set_value(self._spawn_generator())

    def uniform(self, size: Any = None, low: Any = 0.0, high: Any = 1.0, *, dtype: str | None = None) -> TensorVariable:
        """Draw from the uniform distribution.

        Parameters
        ----------
        size : tuple of int, optional
            The shape of the result. By default, the broadcast shape of the parameters.
        low, high : float or tensor
            The bounds of the interval.
        dtype : str, optional
            The dtype of the result.

        Returns
        -------
        tensor of shape `size`
            A variable with new values at each call.
        """
        return self._draw_values(T.random.uniform, (low, high), size, dtype or pytensor.config.floatX)

    def normal(self, size: Any = None, avg: Any = 0.0, std: Any = 1.0, *, dtype: str | None = None) -> TensorVariable:
        """Draw from the normal distribution.

        Parameters
        ----------
        size : tuple of int, optional
            The shape of the result. By default, the broadcast shape of the parameters.
        avg, std : float or tensor
            The mean and the standard deviation.
        dtype : str, optional
            The dtype of the result.

        Returns
        -------
        tensor of shape `size`
            A variable with new values at each call.
        """
        return self._draw_values(T.random.normal, (avg, std), size, dtype or pytensor.config.floatX)

    def binomial(self, size: Any = None, n: Any = 1, p: Any = 0.5, *, dtype: str = "int64") -> TensorVariable:
        """Draw from the binomial distribution.

        Parameters
        ----------
        size : tuple of int, optional
            The shape of the result. By default, the broadcast shape of the parameters.
        n : int or tensor
            The number of trials.
        p : float or tensor
            The probability of success in a trial.
        dtype : str
            The dtype of the result.

        Returns
        -------
        tensor of shape `size`
            A variable with new values at each call.
        """
        return self._draw_values(T.random.binomial, (n, p), size, dtype)

    def _spawn_generator(self) -> np.random.Generator:
        return np.random.default_rng(self._seeds.spawn(1)[0])

    def _draw_values(
        self, distribution: Callable[..., Any], parameters: tuple, size: Any, dtype: str
    ) -> TensorVariable:
        generator = pytensor.shared(self._spawn_generator())
        next_generator, values = distribution(*parameters, size=size, rng=generator, return_next_rng=True)
        # `default_update` is deprecated, but is the only way for `scan` to update a generator that is not an argument.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            generator.default_update = next_generator
        self._generators.append(generator)
        return pytensor.gradient.disconnected_grad(promote_dtype(values, dtype))
