"""Serialization of the ancestors of a model's outputs to ONNX's protocol buffers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper
from pytensor.graph.traversal import walk_toposort

from nnlib.export.graph import Node, Scope, Size, Value

OPSET_VERSION = 21


def _get_element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _get_dependencies(value: Value) -> list[Value]:
    if value.node is None:
        return []
    subgraph_outputs = [output for subgraph in value.node.subgraphs for output in subgraph.outputs]
    return [*subgraph_outputs, *(x for x in value.node.inputs if x is not None)]


class _NameTable:
    """Makes names unique by a numeric suffix."""

    def __init__(self, reserved_names: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(reserved_names, 0)

    def make_name(self, stem: str) -> str:
        name = stem
        while name in self._counts:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._counts[name] = 0
        return name


class ModelSerializer:
    """Builds the model for the graph `root`. `axis_names` has the names of the dynamic axes of its inputs.

    Attributes
    ----------
    initializers
        The weights and constants, by name. `build_model` omits them, because they may require an external data file.
    """

    def __init__(self, root: Scope, output_names: Sequence[str], axis_names: Mapping[Size, str]) -> None:
        self.initializers: dict[str, NDArray] = {}
        self._root = root
        self._output_names = output_names
        self._axis_names = axis_names
        self._names = {x: x.name for x in root.inputs}
        self._value_names = _NameTable([*self._names.values(), *output_names])
        self._node_names = _NameTable()
        self._nodes: dict[Scope, dict[Node, None]] = defaultdict(dict)
        for value in walk_toposort(root.outputs, _get_dependencies):
            if value.node is not None:
                self._nodes[value.scope][value.node] = None
            elif (array := value.data if value.weight is None else value.weight) is not None:
                self.initializers[self._get_name(value)] = array

    def build_model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", OPSET_VERSION)]
        graph = self._build_graph(self._root, self._output_names)
        ir_version = helper.find_min_ir_version_for(opsets)
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="nnlib")

    def _get_name(self, value: Value) -> str:
        if value not in self._names:
            stem = value.name or (value.node.op_type.lower() if value.node else "constant" if value.is_static else "in")
            self._names[value] = self._value_names.make_name(stem)
        return self._names[value]

    def _describe_value(self, value: Value, name: str, scope: Scope) -> onnx.ValueInfoProto:
        axis_names = self._axis_names if scope is self._root else {}
        shape = [size if isinstance(size, int) else axis_names.get(size) for size in value.shape]
        return helper.make_tensor_value_info(name, _get_element_type(value.dtype), shape)

    def _build_graph(self, scope: Scope, output_names: Sequence[str]) -> onnx.GraphProto:
        copies = []
        for output, name in zip(scope.outputs, output_names, strict=True):
            if output.node is not None and output.scope is scope and output not in self._names:
                self._names[output] = name
            else:
                copies.append(helper.make_node("Identity", [self._get_name(output)], [name]))
        nodes = [*map(self._build_node, self._nodes[scope]), *copies]
        inputs = [self._describe_value(x, self._get_name(x), scope) for x in scope.inputs]
        outputs = [self._describe_value(x, name, scope) for x, name in zip(scope.outputs, output_names, strict=True)]
        return helper.make_graph(nodes, "model" if scope is self._root else "body", inputs, outputs)

    def _build_node(self, node: Node) -> onnx.NodeProto:
        inputs = ["" if x is None else self._get_name(x) for x in node.inputs]
        outputs = list(map(self._get_name, node.outputs))
        proto = helper.make_node(node.op_type, inputs, outputs, self._node_names.make_name(node.name or outputs[0]))
        for name, attribute in node.attributes.items():
            if isinstance(attribute, Scope):
                output_names = [self._value_names.make_name("out") for _ in attribute.outputs]
                proto.attribute.append(helper.make_attribute(name, self._build_graph(attribute, output_names)))
            else:
                is_dtype = (node.op_type, name) == ("Cast", "to")
                value = _get_element_type(str(attribute)) if is_dtype else attribute
                proto.attribute.append(helper.make_attribute(name, value))
        return proto


def evaluate_static(value: Value) -> NDArray:
    """Evaluate `value`, which must depend only on initializers."""
    from onnx.reference import ReferenceEvaluator  # imported lazily, because the import is slow

    root = value.builder.root
    root.outputs = [value]  # `close_scope` overwrites `root.outputs` later
    serializer = ModelSerializer(root, ["value"], {})
    (result,) = ReferenceEvaluator(serializer.build_model()).run(None, serializer.initializers)
    return np.asarray(result)
