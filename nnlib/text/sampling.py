"""The text generation graph, which processes the prompts, then samples one token per iteration of a scan."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as T
from pytensor.tensor import TensorVariable

from nnlib.layers import Sequential
from nnlib.ops.assertions import assert_condition
from nnlib.ops.compiler_hints import find_top_k
from nnlib.ops.logits import get_sampling_logits
from nnlib.ops.random import RandomBits

#: `constraint(position, ids)` maps the generated ids, (batch, length), to the next-token mask, (batch, vocabulary).
Constraint = Callable[[TensorVariable, TensorVariable], TensorVariable]

_BISECTION_STEPS = 24
_MIN_LOGIT = -32.0  # relative to the maximum, after temperature scaling; the nucleus excludes lower logits


class SamplingConfig(NamedTuple):
    """The sampling options that determine the graph structure. All other options are graph inputs."""

    top_k: int | None
    has_top_p: bool
    has_penalty: bool
    is_greedy: bool
    has_constraint_mask: bool


def _compute_nucleus_mask(logits: TensorVariable, top_p: TensorVariable) -> TensorVariable:
    """Return the mask of the smallest set of most probable tokens whose total probability is at least `top_p`.

    The logit threshold is found by bisection, which is much faster than sorting.
    """
    logits = logits - logits.max(axis=1, keepdims=True)
    weights = T.exp(logits)
    target_mass = top_p * weights.sum(axis=1, keepdims=True)

    def bisect_threshold(
        width: TensorVariable,
        lower_bound: TensorVariable,
        logits: TensorVariable,
        weights: TensorVariable,
        target_mass: TensorVariable,
    ) -> TensorVariable:
        reaches_target = T.switch(logits >= lower_bound + width, weights, 0).sum(axis=1, keepdims=True) >= target_mass
        return T.switch(reaches_target, lower_bound + width, lower_bound)

    widths = (-_MIN_LOGIT * 0.5 ** np.arange(1, _BISECTION_STEPS + 1)).astype(logits.dtype)
    initial_bound = T.full_like(target_mass, _MIN_LOGIT)
    return (
        logits
        >= pytensor.scan(
            bisect_threshold, [widths], [initial_bound], [logits, weights, target_mass], return_updates=False
        )[-1]
    )


def _draw_gumbel_noise(key: TensorVariable, position: TensorVariable, logits: TensorVariable) -> TensorVariable:
    """Return Gumbel noise, so that argmax(logits + noise) is a sample from softmax(logits)."""
    bits = RandomBits()(key, position.astype("uint64"), logits.size.astype("int64")).reshape(logits.shape, ndim=2)
    uniform = ((bits // np.uint32(2**9)).astype(logits.dtype) + 0.5) / np.asarray(2**23, logits.dtype)
    return -T.log(-T.log(uniform))


def build_generation_graph(
    model: Sequential, config: SamplingConfig, constraint: Constraint | None
) -> tuple[list[TensorVariable], list[TensorVariable]]:
    """Return the inputs, which `LanguageModel.generate_ids` passes by name, and the outputs `[ids, mask]`."""
    prompts = T.lmatrix("prompts")  # token ids, left-padded to a common length
    prompt_mask = T.matrix("prompt_mask", dtype="bool")
    positions = T.lvector("positions")
    key = T.vector("key", dtype="uint64")
    token_mask = T.vector("token_mask", dtype="bool")  # False for banned tokens
    is_stop = T.vector("is_stop", dtype="bool")
    allowed = T.tensor3("allowed", dtype="bool")  # the constraint mask, of shape (length, 1 or batch, vocabulary)
    temperature, top_p, penalty = T.fscalars("temperature", "top_p", "penalty")

    batch_size = prompts.shape[0]
    token_ids = T.arange(token_mask.shape[0])
    _, state = model.unroll(prompts[:, :-1], None, prompt_mask[:, :-1])
    zero_counts = T.zeros((batch_size, token_mask.shape[0]), "int32")
    occurrence_mask = zero_counts[T.arange(batch_size)[:, None], prompts].inc(prompt_mask) > 0
    history = {"occurrence_mask": occurrence_mask} if config.has_penalty else {}
    if constraint:
        history["ids"] = T.zeros((batch_size, positions.shape[0]), "int64")

    def sample_token(logits: TensorVariable, position: TensorVariable) -> TensorVariable:
        if config.is_greedy:
            return logits.argmax(axis=1)
        if config.top_k:
            top_ids = find_top_k(logits, config.top_k)
            logits = logits[T.arange(batch_size)[:, None], top_ids]
        logits = (logits - logits.max(axis=1, keepdims=True)) / temperature
        if config.has_top_p:
            logits = T.switch(_compute_nucleus_mask(logits, top_p), logits, -np.inf)
        indices = (logits + _draw_gumbel_noise(key, position, logits)).argmax(axis=1)
        return top_ids[T.arange(batch_size), indices] if config.top_k else indices

    def generate_token(
        position: TensorVariable, token: TensorVariable, is_done: TensorVariable, *carry: TensorVariable
    ) -> list[TensorVariable]:
        previous_history = dict(zip(history, carry, strict=False))
        output, next_state = model.step(token, carry[len(history) :])
        logits = get_sampling_logits(output)
        candidate_mask = token_mask[None]
        logits = assert_condition(logits, ~T.isnan(logits.sum()), "The model output is NaN at position {}.", position)
        if config.has_constraint_mask:
            candidate_mask &= allowed[position][T.arange(batch_size) % allowed.shape[1]]
        if constraint:
            candidate_mask &= T.as_tensor_variable(constraint(position, previous_history["ids"])).astype("bool")
        if config.has_penalty:
            penalized = T.switch(logits > 0, logits / penalty, logits * penalty)
            logits = T.switch(previous_history["occurrence_mask"], penalized, logits)
        if config.has_constraint_mask or constraint:
            logits = assert_condition(
                logits, (candidate_mask.any(axis=1) | is_done).all(), "No token is allowed at position {}.", position
            )
        next_token = T.switch(is_done, 0, sample_token(T.switch(candidate_mask, logits, -np.inf), position))
        next_history = []
        if config.has_penalty:
            next_history.append(previous_history["occurrence_mask"] | T.eq(token_ids, next_token[:, None]))
        if constraint:
            next_history.append(previous_history["ids"][:, position].set(next_token))
        states = (new.astype(old.dtype) for new, old in zip(next_state, carry[len(history) :], strict=True))
        return [next_token, is_done | is_stop[next_token], *next_history, *states, ~is_done]

    initial_values = [prompts[:, -1], T.zeros((batch_size,), "bool"), *history.values(), *state, None]
    ids, *_, mask = pytensor.scan(generate_token, [positions], initial_values, return_updates=False)
    inputs = [prompts, prompt_mask, positions, key, token_mask, is_stop, allowed, temperature, top_p, penalty]
    return inputs, [ids.T, mask.T]
