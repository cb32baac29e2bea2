"""Operations whose JAX implementation the user supplies, with `wrap_jax` or by registering it with PyTensor.

nnlib never imports PyTensor's JAX dispatch, because that import sets `jax_enable_x64` for the whole process. A program
that registers an implementation has imported it already.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.graph import Apply, Op
from pytensor.link.jax.ops import JAXOp
from pytensor.tensor import TensorType

from nnlib.runtime.tracing import Trace, is_traced, lower_node


def find_user_dispatch(op: Op, name: str = "jax_funcify") -> Callable[..., Any] | None:
    """Return the third-party implementation of `op` in `jax_funcify` or `jax_sample_fn`, or None."""
    # `pytensor.link.jax.dispatch.random` exposes both `jax_funcify` and `jax_sample_fn`.
    module = sys.modules.get("pytensor.link.jax.dispatch.random")
    if module is None:
        return None
    function = getattr(module, name).dispatch(type(op))
    return None if function.__module__.startswith("pytensor.") else function


@lower_node.register
def lower_user_op(op: Op, trace: Trace, node: Apply, *inputs: Any) -> Any:
    """Call the user's JAX implementation of `op`. Static integer `inputs` are passed as constants, usable as shapes."""
    funcify = find_user_dispatch(op)
    if funcify is None:
        raise NotImplementedError(f"nnlib.function does not support the operation {op}.")
    variables, arguments = [], []
    for value, variable in zip(inputs, node.inputs, strict=True):
        is_static = isinstance(variable.type, TensorType) and "int" in variable.dtype and not is_traced(value)
        variables.append(variable.type.make_constant(value) if is_static else variable)
        arguments.append(np.asarray(value)[()] if is_static else trace.to_array(value, variable))
    return funcify(op, node=Apply(op, variables, [output.type() for output in node.outputs]))(*arguments)


@lower_node.register
def _lower_wrapped_function(op: JAXOp, trace: Trace, node: Apply, *inputs: Any) -> Any:
    return op.perform_jax(*trace.to_arrays(inputs, node.inputs))
