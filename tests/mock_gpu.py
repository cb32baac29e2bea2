"""A mock GPU, for running and lowering GPU implementations on a CPU."""

from types import SimpleNamespace

import jax
import pytensor.tensor as T
from pytensor.graph.traversal import toposort

from nnlib.ops.fused import FusedGradient
from nnlib.runtime.lru import SizeLimitedCache
from nnlib.runtime.program import Program
from nnlib.runtime.selection.interface import Problem
from nnlib.runtime.selection.worker import build_trial_function

H100 = SimpleNamespace(
    platform="gpu",
    client=SimpleNamespace(platform_version="cuda 13000"),
    compute_capability="9.0",
    core_count=132,
    shared_memory_per_block_optin=232_448,
)


def force_implementation_on_cpu(monkeypatch, operation, name):
    implementation = operation.implementations[name]

    def is_applicable(problem, device):
        return implementation.is_applicable(problem, H100)

    monkeypatch.setitem(operation.implementations, name, implementation._replace(is_applicable=is_applicable))
    monkeypatch.setattr(Program, "_programs", SizeLimitedCache(2**28))
    monkeypatch.setenv("NNLIB_IMPLEMENTATION", name)


def build_problem(compute_output, shapes, bfloat16=False):
    x = T.ftensor3()
    (gradient,) = (
        node.op for node in toposort([T.grad(compute_output(x).sum(), x)]) if isinstance(node.op, FusedGradient)
    )
    return Problem(gradient.forward, gradient, shapes, "float32", bfloat16, allows_tf32=True)


def lower_for_cuda(operation, name, problem):
    placement = SimpleNamespace(devices=[H100], platform="gpu", mesh=None)
    implementation = operation.implementations[name]
    assert implementation.is_applicable(problem, H100)
    function, arguments = build_trial_function(operation, implementation, problem, placement)
    with jax.enable_x64(True):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
