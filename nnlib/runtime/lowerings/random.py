"""Lowerings of PyTensor's random variables. During tracing, a JAX PRNG key represents each generator."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, random
from pytensor.graph import Apply
from pytensor.tensor.random.basic import ChoiceWithoutReplacement, IntegersRV, MvNormalRV, PermutationRV
from pytensor.tensor.random.op import RandomVariable

from nnlib._utils.types import Shape
from nnlib.runtime.lowerings.blockwise import check_core_shapes
from nnlib.runtime.lowerings.distributions import DISTRIBUTIONS, SINGLE_TRIAL_SAMPLERS, is_normalized
from nnlib.runtime.lowerings.tables import find_table_key
from nnlib.runtime.lowerings.user_ops import find_user_dispatch
from nnlib.runtime.tracing import Trace, get_static_value, is_traced, lower_node


def _get_batch_shape(op: RandomVariable, size: Any, parameters: Sequence[Any]) -> Shape:
    """Return `size`, validated against the batch shapes of `parameters`, or their broadcast shape if `size` is None."""
    shapes = [np.shape(x)[: len(np.shape(x)) - ndim] for x, ndim in zip(parameters, op.ndims_params, strict=True)]
    if size is None:
        return np.broadcast_shapes(*shapes)
    shape = tuple(get_static_value(size))
    if np.broadcast_shapes(shape, *shapes) != shape:
        raise ValueError(f"The parameters of {op.name} have batch shapes {shapes}, which do not fit size={shape}.")
    return shape


def _check_parameters(op: RandomVariable, trace: Trace, is_valid: Array, requirement: str) -> None:
    trace.add_check(is_valid.all(), partial(ValueError, f"The {op.name} distribution needs {requirement}."))


@lower_node.register
def _lower_random_variable(op: RandomVariable, trace: Trace, node: Apply, key: Any, size: Any, *parameters: Any) -> Any:
    key, subkey = random.split(key)
    shape = _get_batch_shape(op, size, parameters)
    arrays = trace.to_arrays(parameters, node.inputs[2:])
    dtype = trace.get_dtype(node.outputs[1])
    if sample_with_user_code := find_user_dispatch(op, "jax_sample_fn"):
        return [key, sample_with_user_code(op, node=node)(subkey, None if size is None else shape, dtype, *arrays)]

    op_type: Any = find_table_key(op, DISTRIBUTIONS)
    sample, is_valid, requirement = DISTRIBUTIONS[op_type]
    if op_type in SINGLE_TRIAL_SAMPLERS and not is_traced(parameters[0]) and np.all(parameters[0] == 1):
        sample = SINGLE_TRIAL_SAMPLERS[op_type]
        parameter_dtype = np.promote_types(arrays[1].dtype, "float32")
    elif op_type is IntegersRV:
        parameter_dtype = np.dtype("int64")
    else:  # counts require the range of float64
        parameter_dtype = np.promote_types(dtype, "float32" if dtype.startswith("float") else "float64")
    arrays = [x.astype(parameter_dtype) for x in arrays]
    are_valid = is_valid(*arrays).all()
    _check_parameters(op, trace, are_valid, requirement)
    # Replace invalid parameters with 1: execution continues after a failed check, and a rejection loop might not
    # terminate.
    return [key, sample(subkey, shape, *(jnp.where(are_valid, x, 1) for x in arrays))]


@lower_node.register
def _lower_multivariate_normal(op: MvNormalRV, trace: Trace, node: Apply, key: Any, size: Any, *parameters: Any) -> Any:
    key, subkey = random.split(key)
    check_core_shapes(op, op.inputs_sig, parameters)
    shape = _get_batch_shape(op, size, parameters)
    mean, covariance = trace.to_arrays(parameters, [node.outputs[1]] * 2)
    if op.method == "cholesky":
        factor = jnp.linalg.cholesky(covariance, symmetrize_input=False)
        _check_parameters(op, trace, ~jnp.isnan(factor), "a positive definite cov with method='cholesky'")
    else:  # for a positive semidefinite matrix, the SVD equals the eigendecomposition
        vectors, values, _ = jnp.linalg.svd(covariance, hermitian=op.method == "eigh")
        factor = vectors * jnp.sqrt(values)[..., None, :]
    noise = random.normal(subkey, (*shape, mean.shape[-1]), mean.dtype)
    return [key, mean + jnp.einsum("...ij,...j->...i", factor, noise)]


def _get_population(op: RandomVariable, trace: Trace, node: Apply, shape: Shape, population: Any) -> Array:
    """Return `population` with shape `(*shape, item_count, ...)`. An integer n is expanded to `arange(n)`."""
    if op.ndims_params[0] > 0:
        population = trace.to_array(population, node.inputs[2])
        return jnp.broadcast_to(population, shape + population.shape[-op.ndims_params[0] :])
    counts = np.unique(get_static_value(population))
    if len(counts) != 1:
        raise ValueError(f"{op.name} needs one population size for the whole batch, but got {counts}.")
    return jnp.broadcast_to(jnp.arange(counts[0]), (*shape, counts[0]))


def _shuffle_items(key: Array, items: Array, axis: int, log_weights: Any = 0.0, count: int | None = None) -> Array:
    """Shuffle `items` along `axis` by the Gumbel top-k method with `log_weights`, and return the first `count`."""
    order = jnp.argsort(-log_weights - random.gumbel(key, items.shape[: axis + 1], "float64"))[..., :count]
    return jnp.take_along_axis(items, jnp.expand_dims(order, range(axis + 1, items.ndim)), axis)


@lower_node.register
def _lower_permutation(op: PermutationRV, trace: Trace, node: Apply, key: Any, size: Any, population: Any) -> Any:
    key, subkey = random.split(key)
    shape = _get_batch_shape(op, size, [population])
    return [key, _shuffle_items(subkey, _get_population(op, trace, node, shape, population), len(shape))]


@lower_node.register
def _lower_choice(op: ChoiceWithoutReplacement, trace: Trace, node: Apply, key: Any, size: Any, *inputs: Any) -> Any:
    key, subkey = random.split(key)
    shape = _get_batch_shape(op, size, inputs)
    axis = len(shape)
    items = _get_population(op, trace, node, shape, inputs[0])
    sample_shape = np.array(get_static_value(inputs[-1]), int)[(0,) * (np.ndim(inputs[-1]) - 1)].tolist()
    count = math.prod(sample_shape)
    if count > items.shape[axis]:
        raise ValueError(f"choice cannot draw {count} of {items.shape[axis]} items with replace=False.")
    log_weights: Any = 0.0
    if op.has_p_param:
        p = trace.to_array(inputs[1], node.inputs[3])
        is_valid = is_normalized(p) & ((p > 0).sum(axis=-1) >= count)
        _check_parameters(op, trace, is_valid, f"p >= 0 that sums to 1 and has at least {count} nonzero elements")
        log_weights = jnp.log(p)
    draws = _shuffle_items(subkey, items, axis, log_weights, count)
    return [key, draws.reshape((*shape, *sample_shape, *items.shape[axis + 1 :]))]
