"""Generation of a Triton function on tiles from an element-wise graph, so that cells need no hand-written kernel."""

import hashlib
import linecache
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from pytensor import scalar
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar.math import Sigmoid
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum

from nnlib.runtime.selection.interface import UnsupportedError

_FORMULAS: dict[type, Callable[..., str]] = {
    scalar.Add: lambda *terms: " + ".join(terms),
    scalar.Mul: lambda *factors: " * ".join(factors),
    scalar.Sub: "{} - {}".format,
    scalar.TrueDiv: "{} / {}".format,
    scalar.Neg: "-{}".format,
    scalar.Sqr: "{0} * {0}".format,
    scalar.Abs: "tl.abs({})".format,
    scalar.Exp: "tl.exp({})".format,
    scalar.Tanh: "compute_tanh({})".format,
    Sigmoid: "tl.sigmoid({})".format,
    scalar.Maximum: "tl.maximum({}, {}, tl.PropagateNan.ALL)".format,
    scalar.Minimum: "tl.minimum({}, {}, tl.PropagateNan.ALL)".format,
    scalar.GT: "{} > {}".format,
    scalar.GE: "{} >= {}".format,
    scalar.LT: "{} < {}".format,
    scalar.LE: "{} <= {}".format,
    scalar.EQ: "{} == {}".format,
    scalar.Switch: "tl.where({} != 0, {}, {})".format,
    scalar.Second: "{1}".format,
    scalar.Identity: "{}".format,
}


@triton.jit
def compute_tanh(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.04, x - x * x * x * (1 / 3), 2 * tl.sigmoid(2 * x) - 1)


def _format_expression(node: Apply, operands: list[str], defer_sums: bool) -> str:
    """Return the Triton expression for `node`. Every value is a float32 tile, with 0 and 1 for booleans."""
    op = node.op
    result = node.outputs[0]
    if isinstance(op, Elemwise) and (result.dtype.startswith("float") or result.dtype == "bool"):
        if isinstance(op.scalar_op, scalar.Cast) and result.dtype in ("float32", "float64"):
            return operands[0]
        formula = _FORMULAS.get(type(op.scalar_op))
        if formula and (result.dtype != "bool" or isinstance(op.scalar_op, scalar.LogicalComparison)):
            return f"({formula(*operands)}).to(tl.float32)"
    adds_leading_axes = isinstance(op, DimShuffle) and op.is_left_expand_dims
    if adds_leading_axes or (defer_sums and isinstance(op, DimShuffle | Sum)):
        return operands[0]
    raise UnsupportedError(f"the kernel has no element-wise formula for {node.op}")


def generate_step_function(
    inputs: Sequence[Sequence[Variable]], outputs: Sequence[Sequence[Variable]], defer_sums: bool
) -> triton.JITFunction:
    """Return a Triton function with one tuple of tiles per group of `inputs`, which returns a tuple per output group.

    With `defer_sums`, reductions are omitted and the caller sums the outputs. The outputs must then be linear in each
    reduction, as gradients are.
    """
    names = {
        x: f"in{group_index}[{index}]" for group_index, group in enumerate(inputs) for index, x in enumerate(group)
    }

    def format_operand(x: Variable) -> str:
        if x in names:
            return names[x]
        if not isinstance(x, Constant) or np.size(x.data) != 1:
            raise UnsupportedError(f"the cell uses {x}, which is not a scalar constant")
        return f"tl.full(in0[0].shape, float('{x.data.item():.9e}'), tl.float32)"

    lines = [f"def run_step({', '.join(f'in{group_index}' for group_index in range(len(inputs)))}):"]
    for node in toposort([y for group in outputs for y in group], blockers=list(names)):
        formula = _format_expression(node, list(map(format_operand, node.inputs)), defer_sums)
        names[node.outputs[0]] = f"v{len(lines)}"
        lines.append(f"v{len(lines)} = {formula}")
    tuples = ("".join(f"{format_operand(y)}, " for y in group) for group in outputs)
    lines.append("return " + ", ".join(f"({elements})" for elements in tuples))
    return _compile_source("\n    ".join(lines) + "\n")


@cache
def _compile_source(source: str) -> triton.JITFunction:
    filename = f"<nnlib step {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    # Triton reads a function's source through linecache.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "compute_tanh": compute_tanh}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope["run_step"])
