"""Conversion of the graph of a compiled function to ONNX values, one node at a time.

The input is the graph that `nnlib.function` runs: it has the same stabilizing rewrites, and the same precision plan,
which selects the float64 values that are downcast to float32.
"""

from collections.abc import Mapping, Sequence
from functools import singledispatch

from pytensor.compile import SharedVariable
from pytensor.compile.builders import SymbolicOp
from pytensor.conditional import IfElse
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.traversal import walk_toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.type_other import NoneTypeT

from nnlib.export.arithmetic import cast_value
from nnlib.export.graph import GraphBuilder, UnsupportedError, Value
from nnlib.runtime.lowerings.tables import find_table_key
from nnlib.runtime.precision import Plan, Scope, plan_precision
from nnlib.runtime.rewrites.pipeline import get_inner_graph


class Conversion:
    """The state of the conversion of one graph or inner graph.

    Attributes
    ----------
    values
        The ONNX value of each converted variable.
    plan
        The dtype in which each node computes its float64 values.
    as_written
        Whether inner graphs are converted without rewrites, as they are traced inside a `SymbolicOp`.
    """

    def __init__(
        self, builder: GraphBuilder, values: Mapping[Variable, Value], plan: Plan, as_written: bool = False
    ) -> None:
        self.builder = builder
        self.values = dict(values)
        self.plan = plan
        self.as_written = as_written

    def get_precision(self, node: Apply) -> Scope:
        return self.plan.node_scopes.get(node) or Scope(self.plan.scope.dtype)

    def get_output_dtype(self, node: Apply) -> str:
        """Return the dtype in which `node` computes its first output."""
        return self.get_precision(node).get_dtype(node.outputs[0])

    def get_operand(self, node: Apply, variable: Variable) -> Value:
        """Return the value of `variable`, in the dtype in which `node` uses it."""
        (value,) = self.convert_variables([variable])
        return cast_value(value, self.get_precision(node).get_dtype(variable))

    def convert_variables(self, variables: Sequence[Variable]) -> list[Value]:
        """Return the values of `variables`, after converting the nodes that they depend on."""
        if missing := [variable for variable in variables if variable not in self.values]:
            for variable in walk_toposort(missing, self._get_dependencies):
                if variable not in self.values:
                    self._convert_variable(variable)
        return [self.values[variable] for variable in variables]

    def convert_inner_graph(self, node: Apply, op: Op, arguments: Sequence[Value]) -> list[Value]:
        """Return the outputs of the inner graph of `op`, which is the operation of `node` or its scalar operation."""
        as_written = self.as_written or isinstance(op, SymbolicOp)
        graph = get_inner_graph(op, as_written=as_written)
        precision = self.get_precision(node)
        plan = Plan(Scope(precision.dtype))
        if precision.inner_origins is not None:
            origins = dict(zip(graph.inputs, precision.inner_origins, strict=True))
            plan = plan_precision(graph.outputs, origins, is_rewritten=True)
        values = dict(zip(graph.inputs, arguments, strict=True))
        return Conversion(self.builder, values, plan, as_written).convert_variables(graph.outputs)

    def _get_dependencies(self, variable: Variable) -> list[Variable]:
        if variable in self.values or variable.owner is None:
            return []
        return _get_eager_inputs(variable.owner)

    def _convert_variable(self, variable: Variable) -> None:
        node = variable.owner
        if isinstance(variable, Constant):
            self.values[variable] = self.builder.add_constant(variable.data, variable.type.dtype)
        elif isinstance(variable, SharedVariable):
            self.values[variable] = self.builder.add_weight(variable.get_value(borrow=True), variable.name or "")
        else:
            precision = self.get_precision(node)
            for output, result in zip(node.outputs, self._convert_node(node), strict=True):
                self.values[output] = cast_value(result, precision.get_dtype(output))

    def _convert_node(self, node: Apply) -> Sequence[Value]:
        try:
            if any("complex" in getattr(x.type, "dtype", "") for x in (*node.inputs, *node.outputs)):
                raise UnsupportedError("on complex numbers")
            if find_table_key(node.op, convert_node.registry) is None:  # a subclass that overrides the computation
                raise UnsupportedError
            inputs = [self.get_operand(node, variable) for variable in _get_eager_inputs(node)]
            results = convert_node(node.op, self, node, *inputs)
        except UnsupportedError as error:
            raise make_unsupported_error(node.op, str(error)) from None
        return [results] if isinstance(results, Value) else results


def _get_eager_inputs(node: Apply) -> list[Variable]:
    """Return the inputs of `node` to convert eagerly, which excludes None inputs and the branches of an `ifelse`."""
    inputs = node.inputs[:1] if isinstance(node.op, IfElse) else node.inputs
    return [variable for variable in inputs if not isinstance(variable.type, NoneTypeT)]


def make_unsupported_error(op: Op, detail: str) -> NotImplementedError:
    core_op = getattr(op, "core_op", op)
    name = type(core_op.scalar_op if isinstance(core_op, Elemwise) else core_op).__name__
    description = f"{name} {detail}".strip()
    return NotImplementedError(
        f"The operation {description} cannot be exported to ONNX. docs/export.md lists the operations that can."
    )


@singledispatch
def convert_node(op: Op, conversion: Conversion, node: Apply, *inputs: Value) -> Value | Sequence[Value]:
    """Return the outputs of `node` as ONNX values. The modules of converters/ register the operations."""
    raise UnsupportedError
