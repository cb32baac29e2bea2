"""The child process of a trial: `python -m nnlib.runtime.selection.worker DIRECTORY IMPLEMENTATION_NAME`.

The worker saves the outputs and gradients for seeded inputs, waits for a line on stdin, and then runs the benchmark.
"""

import faulthandler
import os
import pickle
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnlib.ops.fused import FusedGradient, FusedOp
from nnlib.runtime.devices import Placement, find_placement
from nnlib.runtime.selection.interface import Implementation, Operation, Problem, UnsupportedError
from nnlib.runtime.selection.selector import Selector
from nnlib.runtime.selection.trial import TIMEOUT_SECONDS, UNSUPPORTED_EXIT_CODE
from nnlib.runtime.tracing import Trace
from nnlib.runtime.xla_config import get_compiler_options

_TIMING_SECONDS = 0.1
_CALLS_PER_SAMPLE = 4


def _generate_input(rng: np.random.Generator, shape: tuple[int, ...], std: float, dtype: str) -> np.ndarray:
    if dtype == "bool":
        mask = np.asarray(rng.random(shape) < 0.8)
        if mask.ndim == 2 and min(shape) > 1:
            mask[0] = False  # include a fully padded sequence or time step
        return mask
    return np.asarray(std * rng.standard_normal(shape, "float32")).astype(dtype)


def build_trial_function(
    operation: Operation, implementation: Implementation, problem: Problem, placement: Placement
) -> tuple[Callable[..., list[Any]], tuple[list[np.ndarray], list[np.ndarray]]]:
    """Return a function that computes the results and gradients, and its arguments `(inputs, output_grads)`."""
    forward = problem.forward
    gradient = problem.gradient

    def run_lowering(lowering: Callable[..., list[Any]], op: FusedOp | FusedGradient, inputs: list[Any]) -> list[Any]:
        trace = Trace(problem.dtype, placement, problem.bfloat16, Selector(placement), as_written=True)
        with jax.default_matmul_precision("default" if problem.allows_tf32 else "highest"):
            return lowering(op, trace, inputs)

    def convert_outputs(op: FusedOp | FusedGradient, outputs: list[Any]) -> list[Any]:
        return converter.to_arrays(outputs, op.fgraph.outputs)

    def compute_results(inputs: list[Any], output_grads: list[Any]) -> list[Any]:
        outputs = run_lowering(implementation.forward, forward, inputs)
        if not gradient:
            return operation.get_results(outputs)
        gradient_inputs = [*inputs, *convert_outputs(forward, outputs), *output_grads]
        input_grads = run_lowering(implementation.backward, gradient, gradient_inputs)
        return [*operation.get_results(outputs), *convert_outputs(gradient, input_grads)]

    converter = Trace(problem.dtype, placement, problem.bfloat16, Selector(placement))
    rng = np.random.default_rng(0)
    specifications = zip(operation.get_workload(problem).trial_inputs, forward.fgraph.inputs, strict=True)
    inputs = [_generate_input(rng, shape, std, converter.get_dtype(x)) for (shape, std), x in specifications]
    symbols = [input_type() for input_type in forward.input_types]
    output_shapes = forward.infer_shape(forward.make_node(*symbols), [x.shape for x in inputs])
    grad_indices = gradient.grad_indices if gradient else ()
    output_grads = [_generate_input(rng, output_shapes[index], 1, inputs[0].dtype.name) for index in grad_indices]
    return compute_results, (inputs, output_grads)


def _measure_seconds(call_function: Callable[[], list[jax.Array]]) -> float:
    """Return the minimum run time of `call_function`, the statistic least affected by other processes on the device."""

    def run_sample() -> None:
        jax.block_until_ready([call_function() for _ in range(_CALLS_PER_SAMPLE)])

    samples: list[float] = []
    deadline = time.perf_counter() + _TIMING_SECONDS
    while len(samples) < 3 or time.perf_counter() < deadline:
        samples.append(timeit.timeit(run_sample, number=1))
    return min(samples) / _CALLS_PER_SAMPLE


def run_worker(directory: Path, name: str) -> None:
    faulthandler.dump_traceback_later(6 * TIMEOUT_SECONDS, exit=True)  # terminates a hung, orphaned worker
    operation, problem, device_name = pickle.loads((directory / "request.pickle").read_bytes())
    placement = find_placement(device_name, None)
    function, arguments = build_trial_function(operation, operation.implementations[name], problem, placement)
    compiled = jax.jit(function, compiler_options=get_compiler_options(placement.platform))
    call_function = partial(compiled, *jax.tree.map(placement.upload_array, arguments))
    np.savez(directory / "partial.npz", *call_function())
    (directory / "partial.npz").rename(directory / "results.npz")
    if sys.stdin.readline():
        (directory / "seconds").write_text(repr(_measure_seconds(call_function)))


if __name__ == "__main__":
    try:
        with jax.enable_x64(True):
            run_worker(Path(sys.argv[1]), sys.argv[2])
    except Exception as error:
        print(repr(error), file=sys.stderr)  # the parent process reports the last line of the log
        sys.exit(UNSUPPORTED_EXIT_CODE if isinstance(error, UnsupportedError) else 1)
    os._exit(0)  # skip the slow GPU teardown, which would delay the next worker
