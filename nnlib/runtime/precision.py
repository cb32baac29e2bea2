"""Precision analysis: which float64 values of a graph are computed in float32.

`T.matrix()`, Python floats and divisions by a shape are float64 by PyTensor's default, so most graphs with float32
weights are unintentionally float64. A forward pass computes the `Origin` of each value, and downcasts the values that
are computed from float32 weights; merging a value into one array with a weight does not count as a computation. A
backward pass also downcasts the values that only float32 operations use, if earlier rounding gives the same result, so
that a float64 input can be passed as float32.

PyTensor's rewrites reassociate arithmetic and insert casts. The plan is therefore computed twice: on the user's graph,
to insert markers where the precision changes, and on the rewritten graph, where casts are ignored and markers are used.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from pytensor import scalar
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.conditional import IfElse
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import FillDiagonal, FillDiagonalOffset
from pytensor.tensor.linalg.constructors import BlockDiagonal
from pytensor.tensor.math import Sum
from pytensor.tensor.pad import Pad
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from nnlib.ops.assertions import FormattedAssert
from nnlib.ops.compiler_hints import InlinedOp
from nnlib.ops.graph_utils import get_cached_op, is_cast_to_float64
from nnlib.ops.modes import find_dependents
from nnlib.runtime.rewrites.pipeline import get_inner_graph

_INCREMENTS = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
_CONDITIONALS = (scalar.Switch, IfElse)
#: Operations, and scalar operations of `Elemwise`, whose results take each element from one of several operands.
_MERGING = (
    *_CONDITIONALS,
    basic.Join,
    basic.MakeVector,
    BlockDiagonal,
    FillDiagonal,
    FillDiagonalOffset,
    Pad,
    scalar.Clip,
    scalar.Maximum,
    scalar.Minimum,
)
#: Operations whose inputs after the first are indices, shapes or conditions of a check.
_INDEXING = (
    basic.Alloc,
    basic.Split,
    CheckAndRaise,
    FormattedAssert,
    Reshape,
    SpecifyShape,
    subtensor.AdvancedSubtensor,
    subtensor.Subtensor,
)
#: Operations that only select, rearrange or negate the elements of their operands.
_SELECTING = (
    *_MERGING,
    *_INDEXING,
    basic.AllocEmpty,
    DimShuffle,
    ViewOp,
    scalar.Cast,
    scalar.Identity,
    scalar.Neg,
    scalar.Second,
)
_WIDE_DTYPES = ("float64", "int32", "int64", "uint32", "uint64")
_SUMS = (scalar.Add, Sum, *_INCREMENTS)
_PRODUCTS = (scalar.Mul, scalar.TrueDiv)
#: Multiplying by a constant with a magnitude in [1 / _MAX_FACTOR, _MAX_FACTOR] cannot overflow a typical float32 value.
_MAX_FACTOR = 2.0**20


class Origin(enum.Flag):
    """Flags for the categories of source values on which a variable depends."""

    STATIC = 0  # shapes, and constants that may be rounded
    BOOLEAN = enum.auto()  # masks, comparisons and their counts
    INTEGER = enum.auto()  # integers that are not `STATIC` or `BOOLEAN`
    DATA = enum.auto()  # float inputs, and float constants that lose precision in float32
    SCALAR = enum.auto()  # a read-only float64 shared scalar, such as a learning rate
    WEIGHT = enum.auto()  # a float32 shared variable
    FLOAT64 = enum.auto()  # an updated float64 shared variable, or an explicit cast to float64


class _Marker(InlinedOp):
    """An identity operation that is opaque to rewrites."""

    def build_inner_graph(self, x: Variable) -> list[Variable]:
        return [x.copy()]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return shapes


class Narrow(_Marker):
    """A marker whose input is computed in float64, and whose output is float32."""


class Widen(_Marker):
    """A marker whose output and descendants are computed in float64."""


@dataclass(frozen=True)
class Scope:
    """The dtype in which a node computes its float64 inputs and outputs.

    Attributes
    ----------
    overrides
        The dtype of each variable whose dtype differs from `dtype`.
    inner_origins
        The `Origin` of each input of the node's inner graph. None if the entire inner graph is computed in `dtype`.
    """

    dtype: str
    overrides: Mapping[Variable, str] = field(default_factory=dict)
    inner_origins: Sequence[Origin] | None = None

    def get_dtype(self, variable: Variable) -> str:
        return self.overrides.get(variable, self.dtype) if _is_float64(variable) else variable.type.dtype


@dataclass(frozen=True)
class Plan:
    """The precision of a graph: `scope` stores each variable's dtype, and `node_scopes` each node's `Scope`."""

    scope: Scope
    node_scopes: Mapping[Apply, Scope] = field(default_factory=dict)
    origins: Mapping[Variable, Origin] = field(default_factory=dict)


def _get_declared_dtype(variable: Variable) -> str:
    return getattr(variable.type, "dtype", "")


def _is_float64(variable: Variable) -> bool:
    return _get_declared_dtype(variable) == "float64"


def _is_float(variable: Variable) -> bool:
    return _get_declared_dtype(variable).startswith(("float", "complex"))


def _is_float32_origin(origin: Origin) -> bool:
    return Origin.WEIGHT in origin and Origin.FLOAT64 not in origin


def _get_operation(node: Apply) -> Any:
    """Return the core operation if `node` is an `Elemwise` or a `Blockwise`, else `node.op`."""
    if isinstance(node.op, Blockwise):
        return node.op.core_op
    return node.op.scalar_op if isinstance(node.op, Elemwise) else node.op


def _get_operands(node: Apply) -> list[Variable]:
    """Return the inputs of `node` whose values, not only their shapes, determine its outputs."""
    if isinstance(node.op, Shape | Shape_i | basic.AllocEmpty):
        return []
    if isinstance(node.op, _INDEXING):
        return node.inputs[:1]
    if isinstance(node.op, _INCREMENTS):
        return node.inputs[:2]
    return node.inputs[1:] if isinstance(_get_operation(node), scalar.Second) else node.inputs


def _get_constant_origin(constant: Constant) -> Origin:
    """Return `STATIC` if `constant` is exact in float32, a literal such as 0.1, or a fill value.

    Otherwise return `DATA` for a float dtype and `INTEGER` for an integer dtype.
    """
    if _get_declared_dtype(constant) not in _WIDE_DTYPES:
        return Origin.STATIC
    values = np.asarray(constant.data, "float64")
    if values.size == 1 and not 2**24 < abs(values.item()) < 2**63:
        return Origin.STATIC
    with np.errstate(over="ignore"):
        if np.array_equal(values.astype("float32"), values, equal_nan=True):
            return Origin.STATIC
    return Origin.DATA if _is_float(constant) else Origin.INTEGER


def _is_wide_data(variable: Variable, origin: Origin) -> bool:
    """Return whether `variable` would lose precision in float32, and does not depend on a weight."""
    return (
        _get_declared_dtype(variable) in _WIDE_DTYPES
        and origin not in Origin.BOOLEAN
        and not _is_float32_origin(origin)
    )


def _get_merged_operands(node: Apply) -> list[Variable]:
    """Return the operands whose elements `node` may combine in one result without arithmetic."""
    operation = _get_operation(node)
    if isinstance(operation, _INCREMENTS):
        return node.inputs[: 2 if operation.set_instead_of_inc else 1]
    if isinstance(operation, _CONDITIONALS):
        return node.inputs[1:]
    return node.inputs if isinstance(operation, _MERGING) else []


class _CastClassifier:
    """Distinguishes explicit float64 casts from those that PyTensor inserts. Nodes are added in topological order."""

    def __init__(self, outputs: Sequence[Variable], leaves: Iterable[Variable]) -> None:
        self._gradients = find_dependents(outputs, leaves)[1]
        # The union of the origins of the weight-dependent values that the forward pass casts to float32.
        self._downcast_origin = Origin.STATIC

    def is_explicit_upcast(self, node: Apply, origins: Mapping[Variable, Origin]) -> bool:
        if not isinstance(_get_operation(node), scalar.Cast):
            return False
        operand, result = node.inputs[0], node.outputs[0]
        origin, is_gradient = origins.get(operand, Origin.STATIC), operand in self._gradients
        if _is_float64(operand) and _is_float(result) and Origin.WEIGHT in origin and not is_gradient:
            self._downcast_origin |= origin
        # `mean` casts shapes and counts. `grad` inverts each downcast, a no-op if the operand is computed in float32.
        is_inserted = origin in Origin.BOOLEAN or (is_gradient and _is_float32_origin(self._downcast_origin))
        return _is_float64(result) and not is_inserted


def _combine_origins(node: Apply, origins: Mapping[Variable, Origin]) -> Origin:
    """Return the `Origin` of the outputs of `node`, given its operands' `origins`. Inner graphs are not analysed."""
    if isinstance(node.op, Narrow):
        return Origin.WEIGHT
    origin = reduce(or_, (origins.get(x, Origin.STATIC) for x in _get_operands(node)), Origin.STATIC)
    if Origin.SCALAR in origin and origin & (Origin.WEIGHT | Origin.DATA):
        origin ^= Origin.SCALAR
        # Rounding a factor adds only float32's relative error, but an addend or a bound may require float64 precision.
        operation = _get_operation(node)
        if Origin.WEIGHT in origin and isinstance(operation, scalar.ScalarOp) and not isinstance(operation, _PRODUCTS):
            origin |= Origin.FLOAT64
    if _is_float32_origin(origin) and any(
        _is_wide_data(x, origins.get(x, Origin.STATIC)) for x in _get_merged_operands(node)
    ):
        return origin & ~Origin.WEIGHT | Origin.DATA
    return origin | Origin.FLOAT64 if isinstance(node.op, Widen) else origin


def _restrict_origin(origin: Origin, variable: Variable) -> Origin:
    """Return the flags of `origin` that apply to the dtype of `variable`."""
    if not origin or _get_declared_dtype(variable) in ("float64", "complex128"):
        return origin
    if not _is_float(variable):
        return Origin.BOOLEAN if _get_declared_dtype(variable) == "bool" or origin in Origin.BOOLEAN else Origin.INTEGER
    float64_origins = Origin.SCALAR | Origin.FLOAT64
    return origin & ~float64_origins | Origin.DATA if origin & float64_origins else origin


def _is_bounded(variable: Variable, bounded: set[Variable]) -> bool:
    """Return whether `variable` is an integer, a constant of bounded magnitude, or a member of `bounded`."""
    if variable in bounded or not _is_float(variable):
        return True
    if not isinstance(variable, Constant) or np.size(variable.data) != 1:
        return False
    magnitude = abs(variable.data.item())
    return magnitude == 0 or 1 / _MAX_FACTOR <= magnitude <= _MAX_FACTOR


def _commutes_with_rounding(node: Apply, origins: Mapping[Variable, Origin], bounded: set[Variable]) -> bool:
    """Return whether rounding the operands of `node` to float32 is as accurate as rounding its results."""
    operation = _get_operation(node)
    if isinstance(operation, _INCREMENTS) and operation.set_instead_of_inc:
        return True
    if isinstance(operation, _SUMS):  # these sums occur in the gradient of a mean over labels or a mask
        terms = filter(_is_float, node.inputs) if isinstance(operation, _INCREMENTS) else node.inputs
        return all(_is_bounded(x, bounded) and origins.get(x, Origin.STATIC) in Origin.BOOLEAN for x in terms)
    if isinstance(operation, _PRODUCTS):
        return sum(not _is_bounded(x, bounded) for x in node.inputs) <= 1
    return isinstance(operation, _SELECTING)


def _plan_inner_graph(node: Apply, origins: dict[Variable, Origin], is_rewritten: bool) -> Scope:
    """Return the `Scope` of a `Scan` or `OpFromGraph` `node`, and add the origins of its outputs to `origins`."""
    graph = get_inner_graph(node.op, as_written=not is_rewritten)
    outer_origins = [origins.get(x, Origin.STATIC) for x in node.inputs]
    input_indices, feedback_indices, output_indices = list(range(len(node.inputs))), {}, None
    if isinstance(node.op, Scan):
        mappings = node.op.get_oinp_iinp_iout_oout_mappings()
        input_indices = [mappings["outer_inp_from_inner_inp"][index] for index in range(len(graph.inputs))]
        feedback_indices = mappings["outer_inp_from_inner_out"]
        output_indices = mappings["outer_inp_from_outer_out"]

    previous_origins = None
    wide_states: set[int] = set()  # the indices of the states that a step assigns float64 data to
    # Iterate to a fixed point: each state inherits the origins of its next value.
    while outer_origins != previous_origins:
        previous_origins = list(outer_origins)
        inner_origins = [outer_origins[index] for index in input_indices]
        plan = plan_precision(graph.outputs, dict(zip(graph.inputs, inner_origins, strict=True)), is_rewritten)
        result_origins = [plan.origins.get(y, Origin.STATIC) for y in graph.outputs]
        for inner_index, outer_index in feedback_indices.items():
            origin = result_origins[inner_index]
            outer_origins[outer_index] |= origin
            if _is_float32_origin(outer_origins[outer_index]) and _is_wide_data(graph.outputs[inner_index], origin):
                wide_states.add(outer_index)
            if outer_index in wide_states:
                outer_origins[outer_index] &= ~Origin.WEIGHT
    for index, y in enumerate(node.outputs):
        origins[y] = result_origins[index] if output_indices is None else outer_origins[output_indices[index]]

    wide_inputs = {
        node.inputs[index]
        for index, x in zip(input_indices, graph.inputs, strict=True)
        if _is_float64(x) and plan.scope.get_dtype(x) == "float64"
    }
    has_wide_output = any(_is_float64(y) and not _is_float32_origin(origins[y]) for y in node.outputs)
    if has_wide_output or any(node.inputs[index] in wide_inputs for index in feedback_indices.values()):
        return Scope("float64", {}, inner_origins)
    return Scope("float32", dict.fromkeys(wide_inputs, "float64"), inner_origins)


def _find_argument_checks(nodes: Sequence[Apply], outputs: Sequence[Variable]) -> set[Apply]:
    """Return the comparisons in `nodes` that only `FormattedAssert` uses. They do not constrain operand dtypes."""
    used = set(outputs)
    for node in reversed(nodes):
        if not isinstance(node.op, FormattedAssert) and not used.isdisjoint(node.outputs):
            used.update(node.inputs)
    comparisons = (node for node in nodes if isinstance(_get_operation(node), scalar.LogicalComparison))
    return {node for node in comparisons if node.outputs[0] not in used}


def plan_precision(outputs: Sequence[Variable], leaf_origins: Mapping[Variable, Origin], is_rewritten: bool) -> Plan:
    """Return the `Plan` of the graph of `outputs`. The origin of a leaf not in `leaf_origins` defaults to `STATIC`."""
    nodes, origins = list(toposort(outputs, blockers=leaf_origins)), dict(leaf_origins)
    node_scopes: dict[Apply, Scope] = {}
    narrow_scope, wide_scope = Scope("float32"), Scope("float64")
    bounded: set[Variable] = set()
    commuting: set[Apply] = set()
    casts = None if is_rewritten else _CastClassifier(outputs, leaf_origins)
    for node in nodes:
        constants = [x for x in node.inputs if isinstance(x, Constant) and x not in origins]
        origins.update((x, _get_constant_origin(x)) for x in constants)
        if isinstance(node.op, Scan) or type(node.op) is OpFromGraph:
            node_scopes[node] = _plan_inner_graph(node, origins, is_rewritten)
            continue
        origin = _combine_origins(node, origins)
        if casts and casts.is_explicit_upcast(node, origins):
            origin |= Origin.FLOAT64
        node_scopes[node] = narrow_scope if _is_float32_origin(origin) else wide_scope
        origins.update((y, _restrict_origin(origin, y)) for y in node.outputs)
        if Origin.FLOAT64 not in origin and _commutes_with_rounding(node, origins, bounded):
            commuting.add(node)
            if all(_is_bounded(x, bounded) for x in _get_operands(node)):
                bounded.update(node.outputs)

    narrowed = {x: "float32" for x, origin in origins.items() if _is_float64(x) and _is_float32_origin(origin)}
    scope = Scope("float64", narrowed)
    if not any(Origin.WEIGHT in origin for origin in leaf_origins.values()):
        return Plan(scope, node_scopes, origins)

    checks = _find_argument_checks(nodes, outputs)
    used_in_float64 = set(filter(_is_float64, outputs))
    for node in reversed(nodes):
        is_float = all(_get_declared_dtype(y) in ("float32", "float64") for y in node.outputs)
        if node in commuting and is_float and used_in_float64.isdisjoint(node.outputs):
            node_scopes[node] = narrow_scope
            narrowed.update((y, "float32") for y in node.outputs)
        operands = _get_operands(node) if node not in checks else []
        used_in_float64.update(x for x in operands if _is_float64(x) and node_scopes[node].get_dtype(x) == "float64")
        if isinstance(node.op, Shape | Shape_i | FormattedAssert):
            node_scopes[node] = scope  # the node does not cast its inputs
    for x in leaf_origins.keys() - used_in_float64:
        if _is_float64(x) and Origin.FLOAT64 not in leaf_origins[x]:
            narrowed[x] = "float32"
    for node in checks:
        if all(scope.get_dtype(x) != "float64" for x in node.inputs if origins.get(x)):
            node_scopes[node] = narrow_scope
    return Plan(scope, node_scopes, origins)


def _apply_marker(kind: type, x: Variable) -> Variable:
    return get_cached_op(kind, (x.type,)).make_node(x).outputs[0]


def _mark_inner_graph(op: Any, inner_origins: Sequence[Origin]) -> Any:
    graph = get_inner_graph(op, as_written=True)
    plan = plan_precision(graph.outputs, dict(zip(graph.inputs, inner_origins, strict=True)), is_rewritten=False)
    outputs = insert_markers(graph.outputs, plan)
    return op if outputs == graph.outputs else op.clone_with_inner_graph(FunctionGraph(graph.inputs, outputs))


def insert_markers(outputs: Sequence[Variable], plan: Plan) -> list[Variable]:
    """Return `outputs` with `Widen` after each explicit upcast, and `Narrow` where `plan` downcasts a result."""
    copies: dict[Variable, Variable] = {}
    for node, scope in plan.node_scopes.items():
        inputs = [copies.get(x, x) for x in node.inputs]
        # Rewrites preserve casts and comparisons, so nodes without a float64 output need no marker.
        operands = _get_operands(node) if any(map(_is_float64, node.outputs)) else []
        for index, x in enumerate(node.inputs):
            is_computed = _is_float64(x) and x.owner in plan.node_scopes and plan.origins[x] and x in operands
            if is_computed and (plan.scope.get_dtype(x), scope.get_dtype(x)) == ("float64", "float32"):
                inputs[index] = _apply_marker(Narrow, inputs[index])
        op = node.op if scope.inner_origins is None else _mark_inner_graph(node.op, scope.inner_origins)
        results = node.outputs
        if op is not node.op or inputs != node.inputs:
            results = Apply(op, inputs, [y.type(name=y.name) for y in node.outputs]).outputs
        if is_cast_to_float64(node) and Origin.FLOAT64 in plan.origins[node.outputs[0]]:
            results = [_apply_marker(Widen, results[0])]
        copies.update(zip(node.outputs, results, strict=True))
    return [copies.get(y, y) for y in outputs]
