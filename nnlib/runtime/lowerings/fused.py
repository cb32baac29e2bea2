"""Lowering a `FusedOp` and its gradient with the implementation that the selector chooses."""

import logging
from typing import Any

import jax
from pytensor.graph import Apply

from nnlib.ops.fused import FusedGradient, FusedOp
from nnlib.runtime.lowerings.control import lower_composite
from nnlib.runtime.selection.interface import REFERENCE, Implementation, Operation, Problem, UnsupportedError
from nnlib.runtime.tracing import Trace

_logger = logging.getLogger("nnlib")


def run_inner_graph(op: FusedOp | FusedGradient, trace: Trace, inputs: list[Any]) -> list[Any]:
    """Trace the inner graph of `op` on `inputs` and return its outputs. XLA eliminates unused outputs."""
    return trace.run_graph(trace.get_inner_graph(op), inputs)


def is_always_applicable(problem: Problem, device: jax.Device) -> bool:
    return True


def get_compute_capability(device: jax.Device) -> float:
    """Return the compute capability of an NVIDIA GPU, or 0 for any other device."""
    is_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version
    return float(device.compute_capability) if is_nvidia else 0


REFERENCE_IMPLEMENTATION = Implementation(run_inner_graph, run_inner_graph, is_always_applicable)


def register_operation(op_type: type[FusedOp], operation: Operation) -> None:
    """Lower `op_type` and its gradient with the implementations of `operation`."""

    def run_implementation(name: str, trace: Trace, node: Apply, inputs: tuple[Any, ...]) -> list[Any]:
        if name != REFERENCE:
            implementation = operation.implementations[name]
            lowering = implementation.forward if isinstance(node.op, FusedOp) else implementation.backward
            try:
                return lowering(node.op, trace, trace.to_arrays(inputs, node.inputs))
            except UnsupportedError as error:  # the implementation was forced, or its trial used other shapes
                _logger.warning("The %s implementation %r is not supported here: %s", operation.name, name, error)
        return run_inner_graph(node.op, trace, list(inputs))

    def lower_forward(op: FusedOp, trace: Trace, node: Apply, *inputs: Any) -> list[Any]:
        clients = trace.graph.clients[node.outputs[-1]]
        gradient_nodes = [client for client, _ in clients if isinstance(client.op, FusedGradient)]
        gradient = max((client.op for client in gradient_nodes), key=lambda op: op.grad_indices, default=None)
        shapes = [tuple(x.shape) for x in inputs]
        problem = Problem(op, gradient, shapes, trace.dtype, trace.bfloat16, trace.allows_tf32)
        name = trace.selector.select_implementation(operation, problem)
        trace.gradient_implementations |= {client: name for client in gradient_nodes if client.op == gradient}
        return run_implementation(name, trace, node, inputs)

    def lower_gradient(op: FusedGradient, trace: Trace, node: Apply, *inputs: Any) -> list[Any]:
        return run_implementation(trace.gradient_implementations.get(node, REFERENCE), trace, node, inputs)

    lower_composite.register(op_type, lower_forward)
    lower_composite.register(op_type.gradient_type, lower_gradient)
