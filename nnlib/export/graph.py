"""A builder for ONNX graphs, which tracks the dtype and the symbolic shape of each value.

Equal nodes are deduplicated, and only the ancestors of an output are serialized. A converter can therefore replace a
value by an optimized equivalent, or compute an unused size, without adding nodes to the exported model.
"""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

#: The size of an axis: an integer, or an int64 scalar that the model computes.
type Size = int | Value
type Attribute = int | float | str | Sequence[int] | Sequence[str] | Scope

#: Constants with at most this many elements are deduplicated by value, and constant-folded in NumPy.
MAX_FOLDED_SIZE = 4096


class UnsupportedError(Exception):
    """A converter has no ONNX equivalent for its operands. The message completes "The operation X ..."."""


@dataclass(eq=False)
class Scope:
    """The main graph, or the subgraph of a loop or a branch, which can read the values of its `parent`.

    Attributes
    ----------
    checks
        A mapping from each boolean tensor that must be all true to its error message.
    size_aliases
        A mapping from a size to another size that a run-time check asserts to be equal.
    """

    parent: "Scope | None" = None
    inputs: "list[Value]" = field(default_factory=list)
    outputs: "list[Value]" = field(default_factory=list)
    nodes: "dict[Hashable, Node]" = field(default_factory=dict)
    checks: "dict[Value, str]" = field(default_factory=dict)
    size_aliases: "dict[Value, Size]" = field(default_factory=dict)

    def iter_ancestors(self) -> "Iterator[Scope]":
        """Yield this scope, and then each enclosing scope."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


@dataclass(eq=False)
class Node:
    """An ONNX operator. An optional input that is omitted is None."""

    op_type: str
    inputs: "Sequence[Value | None]"
    attributes: Mapping[str, Attribute]
    scope: Scope
    name: str = ""
    outputs: "list[Value]" = field(default_factory=list)

    @property
    def subgraphs(self) -> list[Scope]:
        return [attribute for attribute in self.attributes.values() if isinstance(attribute, Scope)]


@dataclass(eq=False, repr=False)
class Value:
    """A tensor: an input, an initializer, or the output of `node`.

    Attributes
    ----------
    sizes
        The size of each axis, or None where it must be read from the tensor. Use `shape`.
    data
        The contents of a constant.
    weight
        The contents of a shared variable. It is never constant-folded, so the file stores it once.
    is_static
        Whether the value depends only on initializers, so that a runtime computes it when it loads the model.
    is_finite
        Whether a run-time check guarantees that the value has no NaN or infinity.
    lower_bound
        An inclusive lower bound of an int64 scalar, or None if unknown.
    elements
        The scalars that a short vector, such as a shape, was stacked from.
    last_row
        A value that equals `value[-1]` and is cheaper to compute.
    index
        A counter that increases in creation order.
    """

    builder: "GraphBuilder"
    scope: Scope
    dtype: str
    sizes: Sequence[Size | None]
    node: Node | None = None
    name: str = ""
    data: NDArray | None = None
    weight: NDArray | None = None
    is_static: bool = False
    is_finite: bool = False
    lower_bound: int | None = None
    elements: "Sequence[Value] | None" = None
    last_row: "Value | None" = None
    index: int = field(default_factory=itertools.count().__next__)

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def kind(self) -> str:
        return np.dtype(self.dtype).kind

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.builder.get_size(self, axis) for axis in range(self.ndim))

    def get_operands(self, op_type: str) -> "list[Value]":
        """Return the inputs of `self.node` if its operator is `op_type`, and otherwise an empty list."""
        if self.node is None or self.node.op_type != op_type:
            return []
        return [x for x in self.node.inputs if x is not None]

    def get_attribute(self, name: str) -> list[int]:
        """Return the integer or integer-list attribute `name` of `self.node`, as a list."""
        assert self.node is not None
        return np.ravel(np.array(self.node.attributes[name])).tolist()

    def is_constant(self, number: float) -> bool:
        """Return whether this is a constant with one element, which equals `number`."""
        return self.data is not None and self.data.size == 1 and self.data.item() == number


class GraphBuilder:
    """Creates the values of one model. New nodes belong to `scope`."""

    def __init__(self) -> None:
        self.root = Scope()
        self.scope = self.root
        self._constants: dict[Hashable, Value] = {}

    def add_input(self, dtype: str, sizes: Sequence[Size | None], name: str = "") -> Value:
        """Add an input to the current scope."""
        self.scope.inputs.append(Value(self, self.scope, dtype, sizes, name=name))
        return self.scope.inputs[-1]

    def add_weight(self, array: NDArray, name: str) -> Value:
        return Value(self, self.root, array.dtype.name, array.shape, name=name, weight=array, is_static=True)

    def add_constant(self, contents: ArrayLike, dtype: str | None = None) -> Value:
        with np.errstate(all="ignore"):
            data = np.asarray(contents) if dtype is None else np.asarray(contents).astype(dtype, copy=False)
        key = (data.dtype, data.shape, data.tobytes()) if data.size <= MAX_FOLDED_SIZE else id(data)
        if key not in self._constants:
            constant = Value(self, self.root, data.dtype.name, data.shape, data=data, is_static=True)
            constant.lower_bound = int(data) if data.dtype == "int64" and not data.ndim else None
            self._constants[key] = constant
        return self._constants[key]

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        output_types: Sequence[tuple[str, Sequence[Size | None]]],
        attributes: Mapping[str, Attribute],
    ) -> list[Value]:
        """Add or reuse an `op_type` node, and return its outputs, which have the dtypes and sizes in `output_types`."""
        key = op_type, *inputs, *((name, tuple(x) if isinstance(x, list) else x) for name, x in attributes.items())
        for scope in self.scope.iter_ancestors():
            if key in scope.nodes:
                return scope.nodes[key].outputs
        node = Node(op_type, inputs, attributes, self.scope)
        is_static = not node.subgraphs and all(x is None or x.is_static for x in inputs)
        if is_static:
            node.scope = self.root
        node.outputs = [Value(self, node.scope, *each, node, is_static=is_static) for each in output_types]
        node.scope.nodes[key] = node
        return node.outputs

    def get_size(self, value: Value, axis: int) -> Size:
        """Return the size of `axis` of `value`. Sizes that are known to be equal are the same object."""
        size = value.sizes[axis]
        if size is None:
            with self.enter_scope(value.scope):
                shape = emit_node("Shape", [value], [value.ndim], "int64")
                size = emit_node("Gather", [shape, self.add_constant(axis, "int64")], [])
            size.lower_bound = 0
        return self.resolve_size(size)

    def resolve_size(self, size: Size) -> Size:
        """Return the representative of the sizes that are known to equal `size`."""
        if isinstance(size, int):
            return size
        if size.data is not None:
            return int(size.data)
        for scope in self.scope.iter_ancestors():
            if size in scope.size_aliases:
                return self.resolve_size(scope.size_aliases[size])
        return size

    @contextmanager
    def enter_scope(self, scope: Scope) -> Iterator[Scope]:
        outer_scope = self.scope
        self.scope = scope
        try:
            yield scope
        finally:
            self.scope = outer_scope


def emit_node(
    op_type: str, inputs: Sequence[Value], sizes: Sequence[Size | None], dtype: str = "", **attributes: Attribute
) -> Value:
    """Add an `op_type` node, and return its single output. `dtype` defaults to `inputs[0].dtype`."""
    return inputs[0].builder.add_node(op_type, inputs, [(dtype or inputs[0].dtype, sizes)], attributes)[0]
