"""Copying and hashing of graph constants, which share memory with their mutable source NumPy arrays."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import TensorConstant


class _InnerConstant(TensorConstant):
    """A constant with a distinct signature, so that PyTensor's inner graph interning does not restore the original."""

    def signature(self) -> tuple:
        return _InnerConstant, super().signature()


def _iterate_constants(outputs: Sequence[Variable], visited_ops: set[int]) -> Iterator[TensorConstant]:
    for variable in ancestors(outputs):
        if type(variable) is TensorConstant:  # subclasses are markers with private values
            yield variable
        elif variable.owner and isinstance(op := variable.owner.op, HasInnerGraph) and id(op) not in visited_ops:
            visited_ops.add(id(op))
            yield from _iterate_constants(op.inner_outputs, visited_ops)


def find_constants(outputs: Sequence[Variable]) -> list[TensorConstant]:
    """Return the tensor constants in the graph of `outputs` and its inner graphs, in deterministic traversal order."""
    return list(_iterate_constants(outputs, set()))


def hash_constants(constants: Sequence[TensorConstant]) -> tuple[bytes, ...]:
    """Return digests of the current contents of `constants`."""
    return tuple(hashlib.sha256(np.ascontiguousarray(constant.data)).digest() for constant in constants)


def _copy_inner_constants(op: Any) -> Any:
    if all(constant.data.size <= 1 for constant in find_constants(op.inner_outputs)):
        return op
    graph = op.fgraph.unfreeze()
    outputs = copy_constants(graph.outputs, is_inner=True)
    return op.clone_with_inner_graph(FunctionGraph(graph.inputs, outputs, clone=False))


def copy_constants(outputs: Sequence[Variable], is_inner: bool = False) -> list[Variable]:
    """Clone the graph of `outputs` and copy the data of each constant. If `is_inner`, scalars are not copied."""
    copies: dict[Variable, Variable] = {}

    def get_copy(variable: Variable) -> Variable:
        if variable not in copies and type(variable) is TensorConstant and (variable.data.size > 1 or not is_inner):
            constant_type = _InnerConstant if is_inner else TensorConstant
            copies[variable] = constant_type(variable.type, variable.data.copy(), variable.name)
        return copies.get(variable, variable)

    for node in toposort(outputs):
        op = _copy_inner_constants(node.op) if isinstance(node.op, HasInnerGraph) else node.op
        copy = Apply(op, list(map(get_copy, node.inputs)), [output.type(name=output.name) for output in node.outputs])
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    return list(map(get_copy, outputs))
