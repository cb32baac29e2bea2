"""The operations that `nnlib.function` supports, and the check that a graph uses no others.

`SUPPORTED_OPERATIONS` is the union of the registrations in lowerings/. Each entry has a differential test case.
"""

from typing import Any

from pytensor.compile.builders import OpFromGraph, SymbolicOp
from pytensor.graph import Apply, Constant, FunctionGraph, Op
from pytensor.scalar import Composite, ScalarOp
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.linalg.decomposition.eigen import Eigh, Eigvalsh
from pytensor.tensor.linalg.decomposition.qr import QR
from pytensor.tensor.linalg.decomposition.schur import Schur
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.random.op import RandomVariable

from nnlib.runtime.lowerings.blockwise import make_core_node
from nnlib.runtime.lowerings.distributions import DISTRIBUTIONS
from nnlib.runtime.lowerings.reductions import REDUCERS
from nnlib.runtime.lowerings.scalars import SCALAR_FUNCTIONS
from nnlib.runtime.lowerings.tables import find_table_key
from nnlib.runtime.lowerings.user_ops import find_user_dispatch
from nnlib.runtime.rewrites.pipeline import get_inner_graph
from nnlib.runtime.tracing import lower_node

#: Classes whose lowering only dispatches to another table or to a user's registration.
_DISPATCHING_TYPES = frozenset({object, Op, ScalarOp, RandomVariable})

SUPPORTED_OPERATIONS = (
    frozenset({*lower_node.registry, *SCALAR_FUNCTIONS, *DISTRIBUTIONS, Composite}) - _DISPATCHING_TYPES
)


def _has_user_lowering(op: Op) -> bool:
    lowering = lower_node.dispatch(type(op))
    if lowering is lower_node.registry[RandomVariable]:
        return find_user_dispatch(op, "jax_sample_fn") is not None
    is_overridable = any(lowering is lower_node.registry[op_type] for op_type in (Op, ScalarOp, OpFromGraph))
    return is_overridable and find_user_dispatch(op) is not None


def _find_unsupported_option(op: Any, node: Apply) -> str | None:
    if isinstance(op, Eigh | Eigvalsh) and len(node.inputs) > 1:
        return "a second matrix b"
    if isinstance(op, QR) and op.mode == "raw":
        return "mode='raw'"
    if isinstance(op, Schur) and op.sort is not None:
        return f"sort={op.sort!r}"
    if isinstance(op, Solve) and op.assume_a not in ("gen", "sym", "her", "pos", "tridiagonal", "banded"):
        return f"assume_a={op.assume_a!r}"
    if isinstance(op, RandomVariable) and isinstance(node.inputs[0], Constant):
        return "a constant rng. Pass a shared generator"
    if find_table_key(op, SUPPORTED_OPERATIONS) is CAReduce and type(op.scalar_op) not in REDUCERS:
        return f"the scalar operation {op.scalar_op}"
    return None


def _check_node_support(op: Any, node: Apply, as_written: bool, op_types: set[type]) -> None:
    if _has_user_lowering(op):
        return
    name = type(op).__name__
    op_type = find_table_key(op, SUPPORTED_OPERATIONS)
    if op_type is None:
        description = name if str(op) == name else f"{name} ({op})"
        raise NotImplementedError(
            f"nnlib.function does not support the operation {description}. docs/operations.md lists those it supports."
        )
    if option := _find_unsupported_option(op, node):
        raise NotImplementedError(f"nnlib.function does not support the operation {name} with {option}.")
    op_types.add(op_type)
    if op_type is Elemwise:
        _check_node_support(op.scalar_op, node, as_written, op_types)
    elif op_type is Blockwise:
        core_node = make_core_node(node)
        _check_node_support(core_node.op, core_node, as_written, op_types)
    elif op_type in (Scan, OpFromGraph, Composite):
        as_written |= isinstance(op, SymbolicOp)
        op_types |= check_operations(get_inner_graph(op, as_written=as_written), as_written)


def check_operations(graph: FunctionGraph, as_written: bool = False) -> set[type]:
    """Return the entries of `SUPPORTED_OPERATIONS` that a rewritten `graph` and its inner graphs use.

    Raise `NotImplementedError` with the name of any unsupported operation. If `as_written`, inner graphs are checked
    without rewriting, which is how they are traced inside a `SymbolicOp`.
    """
    op_types: set[type] = set()
    for node in graph.toposort():
        _check_node_support(node.op, node, as_written, op_types)
    return op_types
