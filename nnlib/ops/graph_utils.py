"""Utilities for traversing, copying, comparing and constructing PyTensor graphs."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor.tensor as T
from pytensor.compile.builders import OpFromGraph, SymbolicOp
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.scalar import Cast, ScalarOp
from pytensor.tensor import TensorType, TensorVariable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from nnlib._utils.types import TensorLike


def substitute_variables(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """Return a copy of the graph with each key of `replacements` replaced by its value, which has the same type."""
    copies = dict(replacements)
    for node in toposort(outputs, blockers=replacements):
        copy = Apply(node.op, [copies.get(x, x) for x in node.inputs], [y.type(name=y.name) for y in node.outputs])
        for original_output, copied_output in zip(node.outputs, copy.outputs, strict=True):
            copies.setdefault(original_output, copied_output)
    return [copies.get(output, output) for output in outputs]


def find_value_sources(variables: Iterable[Variable]) -> list[Variable]:
    """Return the inputs and shared variables whose values, not just their shapes, `variables` depend on."""
    visited: dict[Variable, None] = {}
    stack = list(variables)
    while stack:
        if (variable := stack.pop()) not in visited:
            visited[variable] = None
            if variable.owner and not isinstance(variable.owner.op, Shape | Shape_i):
                stack.extend(variable.owner.inputs)
    return [variable for variable in visited if variable.owner is None and not isinstance(variable, Constant)]


def promote_dtype(x: TensorVariable, dtype: str) -> TensorVariable:
    """Cast `x` to `dtype`. Unlike `astype("float64")`, this cast allows `nnlib.function` to compute in float32."""
    if dtype == "float64" and x.dtype != dtype:
        return x * T.constant(1, dtype=dtype)
    return x.astype(dtype)


def is_cast_to_float64(node: Apply) -> bool:
    return isinstance(getattr(node.op, "scalar_op", node.op), Cast) and node.outputs[0].dtype == "float64"


def is_integer_scalar(variable: Variable) -> bool:
    return getattr(variable.type, "ndim", None) == 0 and "int" in variable.type.dtype


def make_graph_key(outputs: Sequence[Variable], leaves: Mapping[Variable, Hashable]) -> Hashable:
    """Return a key that is equal for graphs that apply the same operations to `leaves` with equal keys."""
    variable_keys: dict[Variable, Hashable] = dict(leaves)

    def get_variable_key(variable: Variable) -> Hashable:
        return variable_keys[variable] if variable in variable_keys else variable.signature()

    nodes = []
    for index, node in enumerate(toposort(outputs, blockers=leaves)):
        nodes.append((node.op, *map(get_variable_key, node.inputs), *(output.type for output in node.outputs)))
        variable_keys.update((output, (index, output.index)) for output in node.outputs)
    return tuple(nodes), tuple(map(get_variable_key, outputs))


def make_full(sizes: Sequence[int | TensorVariable], value: float, dtype: str) -> TensorVariable:
    """Return a tensor of shape `sizes` filled with `value`.

    Unlike `T.full`, this does not rewrite the graph of `sizes` to infer a static shape.
    """
    sizes = [T.as_tensor_variable(size, ndim=0) for size in sizes]
    static_sizes = [T.get_scalar_constant_value(size, raise_not_constant=False) for size in sizes]
    shape = [None if isinstance(size, Variable) else int(size) for size in static_sizes]
    return Apply(T.alloc, [T.constant(value, dtype=dtype), *sizes], [TensorType(dtype, shape)()]).outputs[0]


def get_unsized_type(x: Variable) -> TensorType:
    """Return the type of `x` without static sizes, so that an axis of length 1 is not broadcastable."""
    return TensorType(x.dtype, (None,) * x.ndim)


@lru_cache(maxsize=256)
def get_cached_op(op_type: type, types: tuple[TensorType, ...], **props: Hashable) -> SymbolicOp:
    """Return an `op_type` instance for the input `types`, cached because building its inner graph is slow."""
    return op_type(types, on_unused_input="ignore", **props)


def apply_op(op_type: type, inputs: Sequence[Variable], **props: Hashable) -> list[TensorVariable]:
    """Apply `op_type`, built without static input sizes, to `inputs` and return its outputs."""
    return list(get_cached_op(op_type, tuple(map(get_unsized_type, inputs)), **props).make_node(*inputs).outputs)


def clear_gradient_caches(ops: Iterable[Op]) -> None:
    """Make `ops` and their inner operations picklable: `OpFromGraph` caches its derivatives as local functions."""
    for op in {id(op): op for op in ops}.values():
        if isinstance(op, OpFromGraph):
            op._lop_op_cache = {}
            op._rop_op_cache = None
        if isinstance(op, HasInnerGraph):
            clear_gradient_caches(node.op for node in toposort(op.inner_outputs))


def perform_node(node: Apply, values: Sequence[Any]) -> list[Any]:
    """Evaluate `node` on the input `values` with NumPy."""
    if isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, Cast):
        return [np.asarray(values[0]).astype(node.outputs[0].dtype)]  # integers wrap on overflow, as in XLA
    if isinstance(node.op, Elemwise) and (dtype := node.outputs[0].dtype).startswith("float"):
        # Elemwise.perform may pass integers to NumPy uncast, and NumPy's reciprocal of an integer is 0.
        values = [x.astype(dtype) if x.dtype.kind in "iu" else x for x in map(np.asarray, values)]
    results: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.perform(node, list(values), results)
    return [result for (result,) in results]


def split_into_groups[Value](values: Iterable[Value], sizes: Iterable[int]) -> list[list[Value]]:
    """Split `values` into consecutive lists whose lengths are `sizes`."""
    items = iter(values)
    return [[next(items) for _ in range(size)] for size in sizes]


def to_float_tensor(x: TensorLike) -> TensorVariable:
    """Return `x` as a floating-point tensor. Other dtypes are cast to float32."""
    x = T.as_tensor_variable(x)
    return x if x.dtype.startswith("float") else x.astype("float32")


def get_scalar_op(node: Apply | None) -> ScalarOp | None:
    """Return the scalar operation of `node`, or None if `node` is None or is not an `Elemwise` node."""
    return node.op.scalar_op if node is not None and isinstance(node.op, Elemwise) else None
