"""Optimization barriers, device switches and top-k: the operations that control how XLA compiles a graph."""

from functools import partial

from jax import Array, lax
from pytensor.graph import Apply

from nnlib.ops.compiler_hints import DeviceSwitch, OptimizationBarrier, TopK
from nnlib.runtime.layout import apply_elementwise
from nnlib.runtime.tracing import Trace, Value, lower_node


def materialize_array(trace: Trace, x: Array) -> Array:
    """Apply an optimization barrier to `x` on CPU only. On a GPU, fusion is faster than another kernel launch."""
    return lax.optimization_barrier(x) if trace.platform == "cpu" else x


def materialize_row_major(x: Array) -> Array:
    """Apply an optimization barrier to `x.ravel()`, which forces XLA to store `x` in row-major layout."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


@lower_node.register
def _lower_barrier(op: OptimizationBarrier, trace: Trace, node: Apply, x: Value) -> Value:
    return apply_elementwise(partial(materialize_array, trace), trace.cast_value(x, node.outputs[0]))


@lower_node.register
def _lower_device_switch(op: DeviceSwitch, trace: Trace, node: Apply, cpu_value: Value, gpu_value: Value) -> Value:
    return cpu_value if trace.platform == "cpu" else gpu_value


@lower_node.register
def _lower_top_k(op: TopK, trace: Trace, node: Apply, x: Value) -> Array:
    _, indices = lax.top_k(trace.to_array(x, node.inputs[0]), op.k)
    return indices
