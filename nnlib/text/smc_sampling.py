"""Sequential Monte Carlo sampling under a constraint that is evaluated in NumPy."""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as T
from numpy.typing import ArrayLike, NDArray
from pytensor.tensor import TensorVariable
from scipy.special import log_softmax

from nnlib.layers import Sequential
from nnlib.ops.logits import get_sampling_logits

_MIN_TEMPERATURE = 1e-4  # sampling at this temperature is effectively greedy


def build_step_graph(model: Sequential) -> tuple[list[TensorVariable], list[TensorVariable]]:
    """Return the inputs (ids, temperature, *state) and outputs (log probabilities, *state) of one step."""
    ids = T.lvector("ids")
    temperature = T.fscalar("temperature")
    state = [T.tensor3(dtype=component.dtype) for component in model.zero_state(1)]
    output, next_state = model.step(ids, state)
    log_p = T.special.log_softmax(get_sampling_logits(output) / temperature, axis=1)
    return [ids, temperature, *state], [log_p, *next_state]


def sample_with_constraint(
    step: Callable[..., list[NDArray]],
    state: Sequence[NDArray],
    prompt: NDArray,
    length: int,
    allowed: Callable[[NDArray], ArrayLike],
    temperature: float,
    rng: np.random.Generator,
    bias: Callable[[NDArray], ArrayLike] | None = None,
) -> NDArray:
    """Return one sequence of `length` ids. Axis 1 of each array in `state` is the candidate axis."""
    candidate_count = state[0].shape[1]
    temperature = max(temperature, _MIN_TEMPERATURE)
    for token in prompt:
        log_p, *state = step(np.full(candidate_count, token), temperature, *state)
    ids = np.zeros((candidate_count, 0), np.int64)
    for position in range(length):
        if np.isnan(log_p[:, 0]).any():
            raise ValueError(f"The model output is NaN at position {position}.")
        if bias:
            log_p = log_softmax(log_p + _check_bias(bias(ids), log_p.shape) / np.float32(temperature), axis=1)
        log_p = np.where(_check_allowed_mask(allowed(ids), log_p.shape), log_p, -np.inf)
        log_p[:, 0] = -np.inf
        row_maxima = log_p.max(axis=1)
        maximum = row_maxima.max()
        if maximum == -np.inf:
            raise ValueError(f"No token is allowed at position {position}.")
        cumulative_probabilities = np.exp(log_p - np.where(row_maxima > -np.inf, row_maxima, 0)[:, None]).cumsum(axis=1)

        # Systematic resampling. A candidate's weight is the total probability of its allowed tokens.
        cumulative_weights = (np.exp(row_maxima - maximum) * cumulative_probabilities[:, -1]).cumsum(dtype=np.float64)
        quantiles = (np.arange(1, candidate_count + 1) - rng.random()) / candidate_count
        parents = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
        cumulative_probabilities = cumulative_probabilities[parents]
        thresholds = (1 - rng.random((candidate_count, 1))) * cumulative_probabilities[:, -1:]
        next_tokens = (cumulative_probabilities < thresholds).sum(axis=1)
        ids = np.column_stack([ids[parents], next_tokens])
        log_p, *state = step(next_tokens, temperature, *(component[:, parents] for component in state))
    return ids[rng.choice(candidate_count)]


def _check_bias(bias: ArrayLike, shape: tuple[int, ...]) -> NDArray:
    bias = np.asarray(bias, np.float32)
    if bias.shape not in (shape, shape[1:]):
        raise ValueError(f"bias must return an array of shape {shape} or {shape[1:]}, but returned {bias.shape}.")
    if not np.isfinite(bias).all():
        raise ValueError("bias returned NaN or infinity. To exclude tokens, use allowed.")
    return bias


def _check_allowed_mask(allowed: ArrayLike, shape: tuple[int, ...]) -> NDArray:
    allowed = np.asarray(allowed)
    if allowed.dtype != bool or allowed.shape not in (shape, shape[1:]):
        raise ValueError(
            f"allowed must return booleans of shape {shape} or {shape[1:]}, "
            f"but returned {allowed.dtype} of shape {allowed.shape}."
        )
    return allowed
