"""Assertions, printing, conditionals and composite operations."""

from functools import partial, singledispatch

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional import IfElse
from pytensor.graph import Apply
from pytensor.printing import Print
from pytensor.raise_op import CheckAndRaise

from nnlib.ops.assertions import FormattedAssert
from nnlib.runtime.lowerings.sharding import shard_over_batch
from nnlib.runtime.lowerings.user_ops import find_user_dispatch, lower_user_op
from nnlib.runtime.tracing import Trace, Value, is_traced, lower_node, pack_results


def _make_assertion_error(message: str, condition: NDArray, *details: Value) -> ValueError:
    """Format `message` with `details`. If `condition` is an array, report the first failing element of `details[0]`."""
    values = [np.asarray(detail) for detail in details]
    if np.ndim(condition):
        values[0] = values[0][~condition][0]
    return ValueError(message.format(*(tuple(x.tolist()) if x.ndim else str(x[()]) for x in values)))


@lower_node.register
def _lower_formatted_assert(
    op: FormattedAssert, trace: Trace, node: Apply, condition: Value, *details: Value
) -> np.bool_:
    details = tuple(
        trace.to_array(x, variable) if is_traced(x) else x for x, variable in zip(details, node.inputs[1:], strict=True)
    )
    trace.add_check(condition.all(), partial(_make_assertion_error, op.message), condition, *details)
    return np.True_  # the check is recorded, so the `CheckAndRaise` that consumes this result must pass


@lower_node.register
def _lower_check_and_raise(op: CheckAndRaise, trace: Trace, node: Apply, value: Value, *conditions: Value) -> Value:
    for condition in conditions:
        trace.add_check(condition != 0, partial(op.exc_type, op.msg))
    return value


@lower_node.register
def _lower_print(op: Print, trace: Trace, node: Apply, x: Value) -> Value:
    """Print `x` in a callback. `x` is passed as bytes, because JAX would downcast it outside `jax.enable_x64`."""
    array = trace.to_array(x, node.inputs[0])
    dtype = array.dtype
    shape = array.shape

    def print_value(data: Array) -> None:
        op.global_fn(op, np.array(data).view(dtype).reshape(shape))

    jax.debug.callback(print_value, array.ravel().view("uint8"), ordered=trace.mesh is None)
    return x


@lower_node.register
def _lower_ifelse(op: IfElse, trace: Trace, node: Apply, condition: Value, *branches: Value) -> Value:
    then_values = branches[: op.n_outs]
    else_values = branches[op.n_outs :]
    if not is_traced(condition):
        return pack_results(node, then_values if condition else else_values)
    pairs = list(
        zip(trace.to_arrays(then_values, node.outputs), trace.to_arrays(else_values, node.outputs), strict=True)
    )
    for a, b in pairs:
        if a.shape != b.shape:
            raise NotImplementedError(
                f"XLA needs both branches of an ifelse to have the same shape, but got {a.shape} and {b.shape}."
            )
    results = [jnp.where(condition, a, b) for a, b in pairs]
    for index, (a, b) in enumerate(zip(then_values, else_values, strict=True)):
        if not is_traced(a) and not is_traced(b) and np.array_equal(a, b):
            results[index] = a  # a value that is equal in both branches, such as a shape, must remain static
    return pack_results(node, results)


@singledispatch
def lower_composite(op: OpFromGraph, trace: Trace, node: Apply, *inputs: Value) -> list[Value]:
    """Return the results of a composite operation on one device. The default traces its inner graph."""
    return trace.run_graph(trace.get_inner_graph(op), inputs)


@lower_node.register
def _lower_op_from_graph(op: OpFromGraph, trace: Trace, node: Apply, *inputs: Value) -> Value:
    if find_user_dispatch(op):
        return lower_user_op(op, trace, node, *inputs)
    if trace.mesh is None or not hasattr(op, "get_row_axes"):
        return pack_results(node, lower_composite(op, trace, node, *inputs))

    def compute_shard(*arrays: Array) -> list[Array]:
        return trace.to_arrays(lower_composite(op, trace, node, *arrays), node.outputs)

    arrays = trace.to_arrays(inputs, node.inputs)
    return pack_results(node, shard_over_batch(trace, compute_shard, arrays, *op.get_row_axes(node)))
