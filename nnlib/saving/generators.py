"""Serializing the state of the random streams and generators in layer attributes."""

import warnings
from typing import Any

import numpy as np
import pytensor
from pytensor.compile import SharedVariable
from pytensor.tensor.random import basic
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.random.utils import RandomStream

from nnlib.random_streams import RandomStreams

_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


def get_random_kind(value: Any) -> str | None:
    """Return the serialized type name of `value`, or None if `value` is not a random stream or generator."""
    if type(value) is RandomStreams:
        return "RandomStreams"
    if type(value) is RandomStream and value.rng_ctor is np.random.default_rng and value.namespaces[0][0] is basic:
        return "RandomStream"
    if isinstance(value, SharedVariable) and isinstance(value.type, RandomGeneratorType):
        return "shared"
    return "Generator" if type(value) is np.random.Generator else None


def _get_generators(value: Any, kind: str) -> list[np.random.Generator]:
    """Return the NumPy generators in `value`. A stream has one generator per random variable that it created."""
    if kind == "Generator":
        return [value]
    if kind == "RandomStream":
        variables = [variable for variable, _ in value.state_updates]
    else:
        variables = value._generators if kind == "RandomStreams" else [value]
    return [variable.get_value(borrow=True) for variable in variables]


def get_random_state(value: Any, kind: str) -> dict[str, Any]:
    """Return the state of `value`, whose `get_random_kind` is `kind`, in numbers, strings, arrays and containers."""
    state: dict[str, Any] = {"kind": kind, "generators": [x.bit_generator.state for x in _get_generators(value, kind)]}
    if kind == "RandomStreams":
        state["seeds"] = value._seeds.state
    elif kind == "RandomStream":
        state["seeds"] = value.gen_seedgen.state
        state["default_seed"] = value.default_instance_seed
    return state


def _create_random_source(state: dict[str, Any]) -> Any:
    if state["kind"] == "RandomStreams":
        return RandomStreams(0)
    if state["kind"] == "RandomStream":
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # PyTensor deprecates the class
            return RandomStream()
    generator = np.random.Generator(_BIT_GENERATORS[state["generators"][0]["bit_generator"]]())
    return generator if state["kind"] == "Generator" else pytensor.shared(generator)


def restore_random_state(state: dict[str, Any], instance: Any) -> Any:
    """Return a stream or generator with `state`. Reuse `instance` if its kind equals `state["kind"]`."""
    kind = state["kind"]
    if get_random_kind(instance) != kind:
        instance = _create_random_source(state)
    # Any additional generators of a stream belong to graphs built after construction, which are not saved.
    for generator, generator_state in zip(_get_generators(instance, kind), state["generators"], strict=False):
        generator.bit_generator.state = generator_state
    if "seeds" in state:
        seeds = state["seeds"]
        sequence = np.random.SeedSequence(seeds["entropy"], n_children_spawned=seeds["n_children_spawned"])
        if kind == "RandomStreams":
            instance._seeds = sequence
        else:
            instance.gen_seedgen = sequence
            instance.default_instance_seed = state["default_seed"]
    return instance
