"""Identities, assertions, conditionals, and operations that are defined by an inner graph."""

from collections.abc import Sequence
from functools import partial

from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.conditional import IfElse
from pytensor.graph import Apply, Op, Variable
from pytensor.printing import Print
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import ScalarFromTensor, TensorFromScalar

from nnlib.export.arithmetic import cast_value
from nnlib.export.checks import add_branches, add_check
from nnlib.export.conversion import Conversion, convert_node
from nnlib.export.graph import Value
from nnlib.export.serialization import evaluate_static


@convert_node.register(DeepCopyOp)
@convert_node.register(Print)
@convert_node.register(ScalarFromTensor)
@convert_node.register(TensorFromScalar)
@convert_node.register(TypeCastingOp)
def _convert_identity(op: Op, conversion: Conversion, node: Apply, x: Value) -> Value:
    return x


def _remove_conjunction(condition: Value) -> Value:
    """Return x if `condition` is `x.all()`, else `condition`. `add_check` reduces x with fewer operators."""
    x = condition
    for op_type in ("Cast", "ReduceMin", "Cast"):
        if not (operands := x.get_operands(op_type)):
            return condition
        x = operands[0]
    return x if x.kind == "b" else condition


@convert_node.register
def _convert_assertion(op: CheckAndRaise, conversion: Conversion, node: Apply, x: Value, *conditions: Value) -> Value:
    for condition in conditions:
        add_check(_remove_conjunction(cast_value(condition, "bool")), op.msg)
    return x


@convert_node.register
def _convert_ifelse(op: IfElse, conversion: Conversion, node: Apply, condition: Value) -> list[Value]:
    def convert_branch(variables: Sequence[Variable]) -> list[Value]:
        outer_values = conversion.values
        conversion.values = dict(outer_values)  # a branch's values are local to its subgraph
        results = [conversion.get_operand(node, variable) for variable in variables]
        conversion.values = outer_values
        return results

    branches = node.inputs[1 : 1 + op.n_outs], node.inputs[1 + op.n_outs :]
    condition = cast_value(condition, "bool")
    if condition.is_static and condition.data is None:  # onnxruntime can fail to constant-fold an `If`
        condition = conversion.builder.add_constant(evaluate_static(condition))
    return add_branches(condition, *(partial(convert_branch, branch) for branch in branches))


@convert_node.register
def _convert_composite(op: OpFromGraph, conversion: Conversion, node: Apply, *inputs: Value) -> list[Value]:
    return conversion.convert_inner_graph(node, op, inputs)
