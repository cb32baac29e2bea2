"""Tracing a PyTensor graph by evaluating it on JAX tracers.

Shapes are static during tracing. Shape arithmetic is constant-folded in NumPy, so a graph can compute the argument of
a reshape or the iteration count of a loop. `lower_node` lowers every other node.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce, singledispatch
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.compile.builders import SymbolicOp
from pytensor.conditional import IfElse
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.scalar import ScalarOp
from pytensor.tensor import basic, elemwise, extra_ops, subtensor
from pytensor.tensor.shape import Reshape

from nnlib._utils.types import Shape
from nnlib.ops.assertions import FormattedAssert
from nnlib.ops.graph_utils import perform_node
from nnlib.runtime.devices import Placement
from nnlib.runtime.layout import TransposedArray, apply_elementwise, to_row_major
from nnlib.runtime.precision import Plan, Scope, plan_precision
from nnlib.runtime.rewrites.pipeline import get_inner_graph
from nnlib.runtime.selection.selector import Selector

#: The value of a variable during tracing: a JAX array, a `TransposedArray`, a `History`, a static NumPy value, or a
#: non-tensor such as None. The class depends on the variable's type, so a union would need a cast in every lowering.
type Value = Any

#: Operations that are constant-folded if no input exceeds `_MAX_FOLDED_SIZE` elements. Output sizes are similar.
_FOLDABLE_OPS = (
    ScalarOp,
    basic.Join,
    basic.MakeVector,
    basic.ScalarFromTensor,
    basic.Split,
    basic.TensorFromScalar,
    elemwise.CAReduce,
    elemwise.DimShuffle,
    elemwise.Elemwise,
    extra_ops.CumOp,
    Reshape,
    subtensor.BaseSubtensor,
    subtensor.AdvancedSubtensor,
)
_MAX_FOLDED_SIZE = 64


class Check(NamedTuple):
    """A run-time assertion. If `passed` is false, the step raises `error(*details)`."""

    passed: Value
    error: Callable[..., Exception]
    details: Sequence[Value] = ()


class Values(dict):
    """A mapping from variables to their values. A constant maps to its data."""

    def __missing__(self, constant: Constant) -> Value:
        return constant.data


@dataclass
class History:
    """A loop's states, stored as the slices that graphs commonly read. JAX eliminates the unused slices."""

    before: jax.Array | None  # states[:-1], or None if the initial state has been sliced off
    after: jax.Array  # the states without the initial state
    last: jax.Array

    @property
    def shape(self) -> Shape:
        length = len(self.after) if self.before is None else len(self.after) + 1
        return (length, *self.last.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def to_array(self) -> jax.Array:
        return self.after if self.before is None else jnp.concatenate([self.before, self.last[None]])

    def find_stored_slice(self, index: Value) -> "jax.Array | History | None":
        """Return `to_array()[index]` if `index` selects `before`, `after` or `last`, else None."""
        positions = range(self.shape[0])
        if isinstance(index, int) and positions[index] == positions[-1]:
            return self.last
        if isinstance(index, slice) and self.before is not None:
            if positions[index] == positions[1:]:
                return History(None, self.after, self.last)
            if positions[index] == positions[:-1]:
                return self.before
        return None


class DynamicShapeError(Exception):
    """A shape depends on a value that is not static. `node` is the outermost node that was being lowered."""

    node: Apply


def is_traced(value: object) -> bool:
    return isinstance(value, jax.Array | TransposedArray | History)


def get_static_value(value: Value) -> Value:
    """Return `value` as Python numbers, for a shape or a bound. Raise `DynamicShapeError` if `value` is traced."""
    if is_traced(value):
        raise DynamicShapeError
    return None if value is None else np.asarray(value).tolist()


class Trace:
    """The state of tracing one graph. `precision` is the graph's `Plan`, or one dtype for all float64 variables.

    Attributes
    ----------
    mesh
        The device mesh over which a batch is sharded, or None for a single device.
    bfloat16
        Whether the operands of matrix products are cast to bfloat16.
    checks
        The checks whose outcome depends on the data, in topological order.
    graph
        The innermost graph that is being traced.
    selector, gradient_implementations
        The `Selector` for fused operations, and the name of the selected implementation for each gradient node.
    unroll_count
        The number of iterations of a `scan` in one iteration of XLA's loop.
    """

    graph: FunctionGraph

    def __init__(
        self, precision: Plan | str, placement: Placement, bfloat16: bool, selector: Selector, as_written: bool = False
    ) -> None:
        self._plan = precision if isinstance(precision, Plan) else Plan(Scope(precision))
        self._scope = self._plan.scope
        self.device = placement.devices[0]
        self.platform = placement.platform
        self.mesh = placement.mesh
        self.bfloat16 = bfloat16
        self.checks: list[Check] = []
        self.selector = selector
        self.gradient_implementations: dict[Apply, str] = {}
        self.unroll_count = 1
        self._has_branches = False
        self._as_written = as_written

    @property
    def dtype(self) -> str:
        """The dtype in which the current node computes its float64 variables."""
        return self._scope.dtype

    @property
    def allows_tf32(self) -> bool:
        """Whether JAX's current precision setting lets a GPU round the operands of float32 products to TF32."""
        return jax.config.values["jax_default_matmul_precision"] in (None, "default")

    def get_dtype(self, variable: Variable) -> str:
        """Return the compute dtype of `variable` or, during a lowering, its dtype in the current node's `Scope`."""
        return self._scope.get_dtype(variable)

    def to_array(self, value: Value, variable: Variable) -> jax.Array:
        """Convert `value` to a row-major JAX array of dtype `get_dtype(variable)`."""
        return to_row_major(self.cast_value(value, variable))

    def cast_value(self, value: Value, variable: Variable) -> Value:
        """Cast `value` to `get_dtype(variable)`. The layout of a `TransposedArray` is preserved."""
        if not hasattr(variable.type, "dtype"):
            return value
        if isinstance(value, TransposedArray):
            return apply_elementwise(lambda x: self.cast_value(x, variable), value)
        dtype = self.get_dtype(variable)
        if isinstance(value, History):
            value = value.to_array()
        if isinstance(value, jax.Array) and value.dtype == dtype and not value.weak_type:
            return value
        if isinstance(value, np.ndarray) and value.size > _MAX_FOLDED_SIZE and (value == value.flat[0]).all():
            return jnp.full(value.shape, value.flat[0], dtype)  # avoids embedding a large constant in the program
        with np.errstate(over="ignore"):
            return jnp.asarray(value if is_traced(value) else np.asarray(value, dtype), dtype)

    def to_arrays(self, values: Sequence[Value], variables: Sequence[Variable]) -> list[jax.Array]:
        return [self.to_array(value, variable) for value, variable in zip(values, variables, strict=True)]

    def add_check(self, passed: Value, error: Callable[..., Exception], *details: Value) -> None:
        """Raise `error(*details)` if `passed` is false: during tracing if `passed` is static, else at run time."""
        if is_traced(passed) or (not passed and (self._has_branches or any(map(is_traced, details)))):
            self.checks.append(Check(passed, error, details))
        elif not passed:
            raise error(*details)

    def replace_checks(self, checks: list[Check]) -> list[Check]:
        """Set `self.checks` to `checks`, and return the previous list."""
        previous_checks = self.checks
        self.checks = checks
        return previous_checks

    def get_check_outcomes(self) -> list[tuple]:
        """Return `(passed, details)` for each check, as a pytree that a JAX transformation can return."""
        return [(check.passed, check.details) for check in self.checks]

    def add_stacked_checks(self, checks: Sequence[Check], outcomes: Sequence[tuple]) -> None:
        """Add `checks` that ran once per loop iteration or per device. `outcomes` contains their stacked results."""
        for check, (passed, details) in zip(checks, outcomes, strict=True):
            self.add_check(passed.all(), check.error, *(detail[passed.argmin()] for detail in details))

    def run_graph(self, graph: FunctionGraph, arguments: Sequence[Value]) -> list[Value]:
        """Evaluate `graph` on `arguments`, and return the values of its outputs."""
        outer_plan = self._plan
        if (origins := self._scope.inner_origins) is not None:
            self._plan = plan_precision(graph.outputs, dict(zip(graph.inputs, origins, strict=True)), is_rewritten=True)
        try:
            values = self.compute_values(graph, arguments)
        finally:
            self._plan = outer_plan
        return [values[output] for output in graph.outputs]

    def compute_values(self, graph: FunctionGraph, arguments: Sequence[Value]) -> Values:
        """Evaluate `graph` on `arguments`, and return a mapping from every variable to its value."""
        values = Values(zip(graph.inputs, arguments, strict=True))
        nodes = graph.toposort()
        outer_has_branches = self._has_branches
        has_branches = any(isinstance(node.op, IfElse) for node in nodes)
        self._has_branches |= has_branches
        check_indices = {}
        errors: list[Exception] = []
        for node in nodes:
            if errors and not all(x in values or isinstance(x, Constant) for x in node.inputs):
                continue
            first_check_index = len(self.checks)
            self.graph = graph
            try:
                results = self.evaluate_node(node, [values[variable] for variable in node.inputs])
            except DynamicShapeError as error:
                error.node = node
                raise
            except Exception as error:
                # Rewrites can reorder an operation before the assertion that guards it.
                if isinstance(node.op, FormattedAssert):
                    raise
                errors.append(error)
                continue
            values.update(zip(node.outputs, results, strict=True))
            check_indices[node] = range(first_check_index, len(self.checks))
        if errors:
            raise errors[0]
        if has_branches:
            self._mask_untaken_checks(graph, check_indices, values)
        self._has_branches = outer_has_branches
        return values

    def evaluate_node(self, node: Apply, inputs: list[Value]) -> list[Value]:
        """Constant-fold or lower `node` on `inputs`, and return the values of its outputs."""
        if isinstance(node.op, _FOLDABLE_OPS) and not any(
            is_traced(x) or np.size(x) > _MAX_FOLDED_SIZE for x in inputs
        ):
            with np.errstate(all="ignore"):
                return perform_node(node, inputs)
        outer_as_written = self._as_written
        outer_scope = self._scope
        self._as_written |= isinstance(node.op, SymbolicOp)
        self._scope = self._plan.node_scopes.get(node) or Scope(outer_scope.dtype)
        try:
            results = lower_node(node.op, self, node, *self._cast_traced_values(inputs, node.inputs))
            results = results if isinstance(results, list | tuple) and len(node.outputs) > 1 else [results]
            return self._cast_traced_values(results, node.outputs)
        finally:
            self._as_written = outer_as_written
            self._scope = outer_scope

    def _cast_traced_values(self, values: Sequence[Value], variables: Sequence[Variable]) -> list[Value]:
        pairs = zip(values, variables, strict=True)
        return [
            self.cast_value(x, variable) if isinstance(x, jax.Array | TransposedArray) else x for x, variable in pairs
        ]

    def get_inner_graph(self, op: Op) -> FunctionGraph:
        """Return the inner graph of `op`, rewritten unless `as_written` is set or `op` is inside a `SymbolicOp`."""
        return get_inner_graph(op, as_written=self._as_written)

    def _mask_untaken_checks(self, graph: FunctionGraph, check_indices: dict[Apply, range], values: Values) -> None:
        """Disable the checks that belong only to the untaken branch of an `ifelse`; both branches are computed."""
        use_conditions: dict[Variable, list[Value]] = {output: [True] for output in graph.outputs}
        for node, indices in reversed(check_indices.items()):
            is_needed = reduce(operator.or_, [use for y in node.outputs for use in use_conditions.get(y, ())], False)
            for index in indices:
                check = self.checks[index]
                self.checks[index] = check._replace(passed=jnp.logical_or(check.passed, jnp.logical_not(is_needed)))
            for input_index, x in enumerate(node.inputs):
                is_taken = True
                if isinstance(node.op, IfElse) and input_index > 0:
                    is_taken = (values[node.inputs[0]] != 0) == (input_index <= len(node.outputs))
                use_conditions.setdefault(x, []).append(is_needed & is_taken)


def pack_results(node: Apply, results: Sequence[Value]) -> Value:
    """Return `results[0]` if `node` has one output, and otherwise a list, as `lower_node` requires."""
    return results[0] if len(node.outputs) == 1 else list(results)


@singledispatch
def lower_node(op: Op, trace: Trace, node: Apply, *inputs: Value) -> Value:
    """Lower `node` to JAX operations on `inputs`. The modules in lowerings/ register a lowering per `op` type."""
    raise NotImplementedError(f"nnlib.function does not support the operation {op}.")
