"""Compiling a function's graph to two XLA programs: one step, and a loop of steps.

Both programs apply a step's updates only if all checks pass, and report only a combined pass/fail status. A failed step
does not modify the variables, so a third, diagnostic program can rerun the step to identify the failed check.
"""

import gc
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, subjaxprs
from numpy.typing import NDArray
from pytensor.graph import FunctionGraph

from nnlib._utils.progress import report_slow_compilation
from nnlib.ops.graph_utils import find_value_sources, is_integer_scalar, substitute_variables
from nnlib.runtime.constants import copy_constants, find_constants, hash_constants
from nnlib.runtime.devices import Placement
from nnlib.runtime.executable import Argument, Executable
from nnlib.runtime.graph_analysis import FunctionSpec, is_device_variable
from nnlib.runtime.guarded_updates import check_updates, compute_next_state
from nnlib.runtime.jax_caches import clear_library_traces
from nnlib.runtime.layout import TransposedArray, prefers_transposed_layout, to_row_major
from nnlib.runtime.lru import SizeLimitedCache
from nnlib.runtime.mappings import MappingMonitor
from nnlib.runtime.rewrites.loss_fusion import fuse_softmax_losses
from nnlib.runtime.rewrites.pipeline import rewrite_graph
from nnlib.runtime.selection.selector import Selector, get_implementation_setting
from nnlib.runtime.support import check_operations
from nnlib.runtime.tracing import DynamicShapeError, Trace
from nnlib.runtime.xla_config import get_compiler_options
from nnlib.variables import DEVICE_LOCK

#: An executable's size is estimated from its equation count, as measured on CPU. `_EXECUTABLE_BYTES` limits the memory
#: mappings of a full cache, 70 to 200 per executable, to below half of Linux's default per-process limit of 65,530.
_EQUATION_BYTES = 5000
_EXECUTABLE_BYTES = 10**7
_SPECIALIZATION_CACHE_BYTES = 2**31
_PROGRAM_CACHE_BYTES = 2**28
#: JAX retains about 0.7 MB per evicted trace of a small recurrent model, until `clear_library_traces` is called.
_EVICTIONS_PER_CLEAR = 32


def _count_equations(jaxpr: Jaxpr) -> int:
    return len(jaxpr.eqns) + sum(map(_count_equations, subjaxprs(jaxpr)))


class SpecializedProgram:
    """A program traced for one set of argument shapes.

    `static_values` maps the index of each integer argument that determines a shape to its value.
    """

    @report_slow_compilation()
    def __init__(self, program: "Program", arguments: Sequence[Argument], static_values: dict[int, NDArray]) -> None:
        self._program = program
        self._static_values = static_values
        self._run_step = jax.jit(self._trace_step, inline=True)
        traced = self._run_step.trace(*arguments)
        self.state_types, self.output_types, _, _ = traced.out_info
        self._equation_count = _count_equations(traced.jaxpr)
        self.single_step = self._create_executable(self._trace_single_step, program.donated_count)
        self._loops: dict[tuple, Executable] = {}

    @property
    def size_bytes(self) -> int:
        """An estimate of the host memory that the trace and its executables retain."""
        executable_bytes = _EXECUTABLE_BYTES + _EQUATION_BYTES * self._equation_count + self._program.constant_bytes
        return executable_bytes * max(self.single_step.has_run + len(self._loops), 1)

    def get_loop(self, has_step_axis: tuple[bool, ...]) -> Executable:
        """Return the loop executable. Each argument flagged in `has_step_axis` has an additional leading step axis.

        The executable's last argument is the step count, and its last result is the count of steps that were applied.
        """
        if has_step_axis not in self._loops:
            trace_loop = partial(self._trace_loop, has_step_axis)
            self._loops[has_step_axis] = self._create_executable(trace_loop, len(self.state_types))
        return self._loops[has_step_axis]

    def find_failed_check(self, arguments: Sequence[Argument]) -> Exception:
        """Return the error of the first check that fails in a step on `arguments`."""
        run_checks = jax.jit(lambda *args: self._run_step(*args)[3], out_shardings=self._program.placement.replicated)
        outcomes = zip(self._errors, jax.device_get(run_checks(*arguments)), strict=True)
        errors = (make_error(*details) for make_error, (passed, details) in outcomes if not passed)
        # The diagnostic program can round differently from the step, so a borderline overflow may not recur.
        return next(errors, FloatingPointError("A value overflowed."))

    def _create_executable(self, function: Callable[..., tuple], donated_count: int) -> Executable:
        placement = self._program.placement
        jitted = jax.jit(
            function,
            donate_argnums=tuple(range(donated_count)),
            out_shardings=placement.replicated,
            compiler_options=get_compiler_options(placement.platform),
        )
        return Executable(jitted, donated_count)

    def _trace_step(self, *buffers: jax.Array) -> tuple:
        """Return the next state, the outputs, whether all checks passed, and the outcome of each check."""
        program = self._program
        graph = program.graph
        self.selector = Selector(program.placement, program.implementation_setting)
        trace = Trace(program.plan, program.placement, program.precision == "bfloat16", self.selector)
        arguments = [
            TransposedArray(x) if index in program.transposed_indices else x for index, x in enumerate(buffers)
        ]
        cast_arguments = map(trace.cast_value, arguments, graph.inputs)
        leaves = [self._static_values.get(index, x) for index, x in enumerate(cast_arguments)]
        with jax.default_matmul_precision("highest") if program.precision == "float32" else nullcontext():
            values = trace.compute_values(graph, leaves)
        results = [trace.cast_value(values[output], output) for output in graph.outputs]

        check_updates(trace, program.update_specs, results, leaves)
        checks_passed = reduce(jnp.logical_and, [check.passed for check in trace.checks], jnp.array(True))
        state = compute_next_state(graph, program.update_specs, trace, values, results, arguments, checks_passed)
        state = [x.T if index in program.transposed_indices else x for index, x in enumerate(state)]
        self._errors = [check.error for check in trace.checks]
        outputs = [to_row_major(output) for output in results[: program.output_count]]
        return state, outputs, checks_passed, trace.get_check_outcomes()

    def _trace_single_step(self, *arguments: jax.Array) -> tuple:
        state, outputs, checks_passed, _ = self._run_step(*arguments)
        return (*state, *outputs, checks_passed)

    def _trace_loop(self, has_step_axis: tuple[bool, ...], *arguments_and_count: jax.Array) -> tuple:
        *arguments, step_count = arguments_and_count
        state_count = len(self.state_types)
        inputs = list(zip(arguments, has_step_axis, strict=True))[state_count:]

        def has_next_step(carry: tuple) -> jax.Array:
            step_index, checks_passed, _, _ = carry
            return (step_index < step_count) & checks_passed

        def run_iteration(carry: tuple) -> tuple:
            step_index, _, state, buffers = carry
            batch = [lax.dynamic_index_in_dim(x, step_index, keepdims=False) if varies else x for x, varies in inputs]
            state, outputs, checks_passed, _ = self._run_step(*state, *batch)
            pairs = zip(buffers, outputs, strict=True)
            buffers = [lax.dynamic_update_index_in_dim(buffer, output, step_index, 0) for buffer, output in pairs]
            return step_index + checks_passed, checks_passed, state, buffers

        capacity = len(arguments[has_step_axis.index(True)])
        buffers = [jnp.zeros((capacity, *each.shape), each.dtype) for each in self.output_types]
        # `pytensor.shared` matrices arrive in row-major layout, and are transposed for the duration of the loop.
        platform = self._program.placement.platform
        state = [
            TransposedArray(x.T) if prefers_transposed_layout(x.shape, x.dtype, platform) else x
            for x in arguments[:state_count]
        ]
        carry = (np.uint32(0), np.True_, state, buffers)
        applied_count, _, state, buffers = lax.while_loop(has_next_step, run_iteration, carry)
        return (*map(to_row_major, state), *buffers, applied_count)


class Program:
    """A rewritten graph without references to shared variables, and its specializations to argument shapes."""

    _programs: "SizeLimitedCache[Program]" = SizeLimitedCache(_PROGRAM_CACHE_BYTES)
    _specializations: SizeLimitedCache[SpecializedProgram] = SizeLimitedCache(_SPECIALIZATION_CACHE_BYTES)
    _mapping_monitor = MappingMonitor()

    @classmethod
    def get_or_create(cls, spec: FunctionSpec, placement: Placement, precision: str | None) -> "Program":
        """Return the cached or a new program for `spec`. The cache key excludes the values of shared variables."""
        settings = placement, precision, get_implementation_setting(), hash_constants(find_constants(spec.results))
        key = spec.make_cache_key(), *settings
        with DEVICE_LOCK:
            return cls._programs.get(key) or cls._programs.add(key, cls(spec, *settings))

    @report_slow_compilation()
    def __init__(
        self,
        spec: FunctionSpec,
        placement: Placement,
        precision: str | None,
        implementation_setting: str | None,
        constant_digests: tuple[bytes, ...],
    ) -> None:
        self.constant_digests = constant_digests
        self.implementation_setting = implementation_setting
        self.placement = placement
        self.precision = precision
        self.update_specs = spec.update_specs
        self.output_count = spec.output_count
        self.donated_count = spec.donated_count
        self.transposed_indices = {  # the indices of the transposed arguments
            index
            for index, x in enumerate([*spec.updated_variables, *spec.read_only_variables])
            if is_device_variable(x) and prefers_transposed_layout(x.type.shape, x.dtype, placement.platform)
        }
        leaves = {leaf: leaf.type() for leaf in spec.leaves}
        results = copy_constants(substitute_variables(spec.results, leaves | spec.constants))
        self.constant_bytes = sum(constant.data.nbytes for constant in find_constants(results))
        self.graph = rewrite_graph(fuse_softmax_losses(FunctionGraph(list(leaves.values()), results, clone=False)))
        check_operations(self.graph)
        self.plan = spec.plan_precision(self.graph)
        self._static_indices: list[int] = []  # the indices of the integer arguments that determine shapes

    @property
    def size_bytes(self) -> int:
        """An estimate of the host memory that the graph and its cache key retain."""
        return _EQUATION_BYTES * len(self.graph.variables) + 2 * self.constant_bytes

    def specialize_shapes(self, arguments: Sequence[Argument], step_count: int) -> SpecializedProgram:
        """Return the specialization for the shapes of `arguments`, and record `step_count` pending steps."""
        values = {index: np.array(arguments[index])[()] for index in self._static_indices}
        key: tuple = (self, *[argument.shape for argument in arguments[self.donated_count :]], *values.values())
        try:
            specialized = self._specializations.get(key) or self._add_specialization(key, arguments, values)
            if specialized.selector.record_steps(step_count):
                specialized = self._add_specialization(key, arguments, values)
            return specialized
        except DynamicShapeError as error:
            integers = [x for x in error.node.inputs if "int" in getattr(x.type, "dtype", "")]
            sources = {self.graph.inputs.index(x) for x in find_value_sources(integers) if is_integer_scalar(x)}
            sources -= {*self._static_indices, *range(len(self.update_specs))}
            if not sources:
                raise NotImplementedError(
                    f"The shape that {error.node.op} gives depends on the data, which XLA cannot compile. "
                    "Keep the shape fixed and use a mask, as in T.switch(mask, x, 0)."
                ) from None
        self._static_indices += sorted(sources)
        return self.specialize_shapes(arguments, step_count)

    def _add_specialization(
        self, key: tuple, arguments: Sequence[Argument], values: dict[int, NDArray]
    ) -> SpecializedProgram:
        while self._specializations and self._mapping_monitor.is_near_limit():
            self._specializations.evict_half()
            gc.collect()  # each `SpecializedProgram` is part of a reference cycle
        if self._specializations.eviction_count >= _EVICTIONS_PER_CLEAR:
            self._specializations.eviction_count = 0
            clear_library_traces()
        return self._specializations.add(key, SpecializedProgram(self, arguments, values))
