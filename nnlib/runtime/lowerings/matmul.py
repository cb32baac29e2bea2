"""Matrix products, `einsum` and the convolution of vectors."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from pytensor.graph import Apply, Variable
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.signal.conv import Convolve1d

from nnlib.runtime.layout import MIN_VECTORIZED_WIDTH, TransposedArray, to_row_major
from nnlib.runtime.lowerings.compiler_hints import materialize_row_major
from nnlib.runtime.tracing import Trace, Value, get_static_value, lower_node


def _is_matrix_transpose(x: Variable) -> bool:
    return x.owner is not None and isinstance(x.owner.op, DimShuffle) and x.owner.op.is_matrix_transpose


def multiply_matrices(trace: Trace, node: Apply, multiply: Callable[..., Array], a: Array, b: Array) -> Array:
    """Return `multiply(a, b)`, with floating-point operands cast to bfloat16 if `trace.bfloat16` is set."""
    if not trace.bfloat16 or a.dtype.kind != "f":
        return multiply(a, b)
    operands = [a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)]
    if trace.platform == "cpu":
        # A product that is fused with a transpose falls back to float32, at half the throughput.
        for index, operand in enumerate(operands):
            if _is_matrix_transpose(node.inputs[index]):
                operands[index] = materialize_row_major(operand)
    return multiply(*operands, preferred_element_type=jnp.float32)


@lower_node.register
def _lower_dot(op: Dot, trace: Trace, node: Apply, left: Value, right: Value) -> Array | TransposedArray:
    a = trace.to_array(left, node.outputs[0])
    b = trace.cast_value(right, node.outputs[0])
    if a.shape[-1] != b.shape[0]:
        raise ValueError(f"Matrices of shapes {a.shape} and {b.shape} cannot be multiplied.")
    if trace.platform != "cpu" or not 1 < b.shape[-1] < MIN_VECTORIZED_WIDTH <= max(a.shape):
        return multiply_matrices(trace, node, jnp.dot, a, to_row_major(b))
    # The barrier prevents XLA from folding the transpose into the product.
    b_transposed = b.T if isinstance(b, TransposedArray) else lax.optimization_barrier(b.T)
    if _is_matrix_transpose(node.inputs[0]):
        return TransposedArray(multiply_matrices(trace, node, jnp.dot, b_transposed, a.T))
    return multiply_matrices(trace, node, jnp.inner, a, b_transposed)


@lower_node.register
def _lower_einsum(op: Einsum, trace: Trace, node: Apply, *inputs: Value) -> Array:
    """Lower `op` to `jnp.einsum`, which can optimize the contraction order because traced shapes are static."""
    return jnp.einsum(op.subscripts, *trace.to_arrays(inputs, node.outputs * len(inputs)), optimize="optimal")


@lower_node.register
def _lower_convolve(op: Convolve1d, trace: Trace, node: Apply, x: Value, kernel: Value, is_full: Value) -> Array:
    x, kernel = trace.to_arrays([x, kernel], node.outputs * 2)
    if x.dtype.kind in "biu":  # jnp.convolve would promote small integers to float32
        x = x.astype("float64")
        kernel = kernel.astype("float64")
    return jnp.convolve(x, kernel, mode="full" if get_static_value(is_full) else "valid")
