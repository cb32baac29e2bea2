"""The random streams for weight initialization, shuffling and dropout, all controlled by one seed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import pytensor
from numpy.typing import NDArray

from nnlib._utils.validation import check_int

#: A 128-bit key and a step counter, as three uint64 words. Dropout masks are a function of these words.
NOISE_STREAM = pytensor.shared(np.zeros(3, np.uint64), "noise stream", shape=(3,))

_local_generator: ContextVar[np.random.RandomState | None] = ContextVar("local_generator", default=None)


class NumpyRNG:
    """The random number generator that nnlib uses on the host.

    Examples
    --------
    >>> NumpyRNG.set_rng(0)
    >>> NumpyRNG.get_rng().randint(100)
    44
    """

    _rng = np.random.RandomState()

    @classmethod
    def get_rng(cls) -> np.random.RandomState:
        """Return the generator.

        Returns
        -------
        numpy.random.RandomState
            The same object before and after seeding.
        """
        return _local_generator.get() or cls._rng

    @classmethod
    def set_rng(cls, seed: int | None) -> None:
        """Seed every random stream. This is equivalent to `nnlib.seed`.

        Parameters
        ----------
        seed : int in [0, 2³²) or None
            The seed. None seeds from the operating system.
        """
        if seed is not None:
            check_int("seed", seed, minimum=0, maximum=2**32 - 1)
        cls._rng.seed(seed)
        NOISE_STREAM.set_value(np.append(np.random.SeedSequence(seed).generate_state(2, np.uint64), np.uint64(0)))


def seed(seed: int | None) -> None:
    """Seed every random stream of nnlib, including the streams of compiled functions.

    Parameters
    ----------
    seed : int in [0, 2³²) or None
        The seed. None seeds from the operating system.

    Examples
    --------
    >>> seed(1)
    >>> first = nnlib.batching.row_order(10, shuffle=True)
    >>> seed(1)
    >>> np.array_equal(nnlib.batching.row_order(10, shuffle=True), first)
    True
    """
    NumpyRNG.set_rng(seed)


@contextmanager
def use_generator(generator: np.random.RandomState) -> Iterator[None]:
    """Make `NumpyRNG.get_rng` return `generator` inside the context. Other threads are not affected."""
    token = _local_generator.set(generator)
    try:
        yield
    finally:
        _local_generator.reset(token)


def get_entropy(seed: int | None) -> int | NDArray:
    """Return the seed for a separate generator: `seed`, or a sample from `NumpyRNG` if `seed` is None."""
    return NumpyRNG.get_rng().randint(2**31, size=4) if seed is None else check_int("seed", seed, minimum=0)


def get_state() -> dict[str, Any]:
    """Return the state of every stream, in JSON-serializable types."""
    name, key, *rest = NumpyRNG.get_rng().get_state()
    return {"host": [name, np.asarray(key).tolist(), *rest], "noise": NOISE_STREAM.get_value().tolist()}


def set_state(state: dict[str, Any]) -> None:
    """Restore every random stream from `state`, a result of `get_state`."""
    NumpyRNG.get_rng().set_state(tuple(state["host"]))
    NOISE_STREAM.set_value(np.array(state["noise"], np.uint64))


seed(None)
