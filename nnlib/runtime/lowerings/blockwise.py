"""Lowering of `Blockwise`, which maps a core operation and its run-time checks over the leading axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph import Apply, Op
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from nnlib.runtime.lowerings.elementwise import check_broadcasting
from nnlib.runtime.lowerings.matmul import multiply_matrices
from nnlib.runtime.tracing import Trace, is_traced, lower_node, pack_results


def check_core_shapes(op: Op, signature: Sequence[Sequence[str]], inputs: Sequence[Any]) -> None:
    """Raise `ValueError` if trailing axes of `inputs` with the same name in `signature` differ in size."""
    shapes = [np.shape(x) for x in inputs]
    sizes: dict[str, int] = {}
    for names, shape in zip(signature, shapes, strict=True):
        for name, size in zip(reversed(names), reversed(shape), strict=False):
            if sizes.setdefault(name, size) != size:
                expected = ", ".join(f"({', '.join(names)})" for names in signature)
                raise ValueError(f"{op} needs shapes {expected}, but got {', '.join(map(str, shapes))}.")


def make_core_node(node: Apply) -> Apply:
    """Return a node that applies the core operation of a `Blockwise` to one element of the batch."""
    return node.op._create_dummy_core_node(node.inputs)


@lower_node.register
def _lower_batched_dot(op: BatchedDot, trace: Trace, node: Apply, *inputs: Any) -> Any:
    check_core_shapes(op, ["bmk", "bkn"], inputs)
    return multiply_matrices(trace, node, jnp.matmul, *trace.to_arrays(inputs, node.outputs * 2))


@lower_node.register
def _lower_blockwise(op: Blockwise, trace: Trace, node: Apply, *inputs: Any) -> Any:
    axis_count = op.batch_ndim(node)
    check_broadcasting(node, inputs, axis_count)
    if isinstance(op.core_op, Dot):
        check_core_shapes(op, op.inputs_sig, inputs)
        return multiply_matrices(trace, node, jnp.matmul, *trace.to_arrays(inputs, node.outputs * 2))

    core_node = make_core_node(node)
    batch_shape = np.broadcast_shapes(*(np.shape(x)[:axis_count] for x in inputs))
    batch_size = math.prod(batch_shape)
    first_index = (0,) * axis_count
    unbatched: dict[int, Any] = {}
    batched = {}
    static_results: dict[int, Any] = {}
    for index, (x, variable) in enumerate(zip(inputs, node.inputs, strict=True)):
        core_shape = np.shape(x)[axis_count:]
        if not is_traced(x) and np.size(x) and np.all(x == np.asarray(x)[first_index]):
            unbatched[index] = np.asarray(np.asarray(x)[first_index])  # a static value can be used as a shape
        elif math.prod(np.shape(x)[:axis_count]) == 1:
            unbatched[index] = trace.to_array(x, variable).reshape(core_shape)
        else:
            array = jnp.broadcast_to(trace.to_array(x, variable), batch_shape + core_shape)
            batched[index] = array.reshape(batch_size, *core_shape)

    def apply_core_op(elements: dict[int, Any]) -> tuple:
        arguments = unbatched | elements
        results = trace.evaluate_node(core_node, [arguments[index] for index in range(len(inputs))])
        static_results.update((index, y) for index, y in enumerate(results) if not is_traced(y))
        return trace.to_arrays(results, node.outputs), trace.get_check_outcomes()

    outer_checks, trace.checks = trace.checks, []
    try:
        results, outcomes = jax.vmap(apply_core_op, axis_size=batch_size)(batched)
    finally:
        inner_checks, trace.checks = trace.checks, outer_checks
    if batch_size:
        trace.add_stacked_checks(inner_checks, outcomes)
    results = [result.reshape(batch_shape + result.shape[1:]) for result in results]
    for index, result in static_results.items():
        results[index] = np.broadcast_to(result, results[index].shape)
    return pack_results(node, results)
