"""Conversion of a compiled function to an ONNX model file."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import helper
from pytensor.graph.traversal import walk
from pytensor.tensor.random.type import RandomType

import nnlib.export.converters  # noqa: F401
from nnlib._utils.files import PathLike
from nnlib.export.arithmetic import cast_value, is_equal
from nnlib.export.checks import add_check, close_scope, split_conjunction
from nnlib.export.conversion import Conversion, make_unsupported_error
from nnlib.export.graph import GraphBuilder, Size, Value
from nnlib.export.interface import InputSpec, Interface
from nnlib.export.model_file import write_model
from nnlib.export.serialization import ModelSerializer
from nnlib.runtime.compiled_function import Function
from nnlib.runtime.precision import Plan, Scope

_IMAGE_NDIM = 4


def _reject_random_operations(compiled: Function) -> None:
    for node in compiled.program.graph.toposort():
        if any(isinstance(x.type, RandomType) for x in node.inputs):
            raise make_unsupported_error(node.op, "with a random generator")


def _cast_input(x: Value, dtype: str) -> Value:
    """Cast `x` to `dtype` as `nnlib.function` does: a float may be rounded, but an integer cast must be lossless."""
    result = cast_value(x, dtype)
    if result.kind != "f" and not np.can_cast(x.dtype, dtype):
        add_check(is_equal(cast_value(result, x.dtype), x), f"{x.name} takes integers that fit {dtype}.")
    return result


def _convert_function(compiled: Function, inputs: Sequence[InputSpec]) -> GraphBuilder:
    builder = GraphBuilder()
    spec = compiled.spec
    program = compiled.program
    arguments = {}
    for variable, (name, dtype, shape, _) in zip(spec.inputs, inputs, strict=True):
        x = builder.add_input(dtype, [size if isinstance(size, int) else None for size in shape], name)
        arguments[variable] = _cast_input(x, spec.get_input_dtype(variable))
    # The leaves are the arguments, the shared variables, and host-computed slices of shared variables.
    leaves = {x: leaf for x, leaf in zip(program.graph.inputs, spec.leaves, strict=True) if leaf not in spec.generators}
    leaf_values = Conversion(builder, arguments, Plan(Scope("float64"))).convert_variables(list(leaves.values()))
    get_dtype = program.plan.scope.get_dtype
    values = {x: cast_value(value, get_dtype(x)) for x, value in zip(leaves, leaf_values, strict=True)}
    outputs = Conversion(builder, values, program.plan).convert_variables(program.graph.outputs)
    pairs = zip(outputs, program.graph.outputs, strict=True)
    close_scope(builder, [cast_value(output, get_dtype(variable)) for output, variable in pairs])
    return builder


def _iter_constrained_sizes(builder: GraphBuilder) -> Iterator[Value]:
    """Yield each symbolic size that a run-time check compares with a constant, and the operands of that size."""

    def get_size_operands(size: Value) -> list[Value]:
        return [x for op_type in ("Add", "Mul", "Div", "Max") for x in size.get_operands(op_type)]

    for condition in builder.root.checks:
        for part in split_conjunction(condition):
            if (operands := part.get_operands("Equal")) and operands[1].data is not None:
                yield from walk(operands[:1], get_size_operands)


def _specialize_image_sizes(builder: GraphBuilder, inputs: Sequence[InputSpec]) -> list[InputSpec]:
    """Return `inputs` with the example's image height and width as static sizes, if the model constrains both.

    `Flatten` followed by `Dense` is such a constraint.
    """
    constrained_sizes = set(_iter_constrained_sizes(builder))
    results = []
    for spec, x in zip(inputs, builder.root.inputs, strict=True):
        if x.ndim == _IMAGE_NDIM and spec.example_shape and constrained_sizes.issuperset(x.shape[1:3]):
            spec = spec._replace(shape=(spec.shape[0], *spec.example_shape[1:3], spec.shape[3]))
        results.append(spec)
    return results


def export_interface(interface: Interface, path: PathLike) -> None:
    """Convert `interface.compiled` to ONNX, and write the model to `path`."""
    _reject_random_operations(interface.compiled)
    builder = _convert_function(interface.compiled, interface.inputs)
    inputs = _specialize_image_sizes(builder, interface.inputs)
    if inputs != interface.inputs:
        try:
            builder = _convert_function(interface.compiled, inputs)
        except ValueError as error:
            shapes = ", ".join(f"{spec.name} has shape {spec.example_shape}" for spec in inputs if spec.example_shape)
            raise ValueError(f"{error} In the example, {shapes}.") from None
    axis_names: dict[Size, str] = {}
    for spec, x in zip(inputs, builder.root.inputs, strict=True):
        for size, name in zip(x.shape, spec.shape, strict=True):
            axis_names.setdefault(size, str(name))
    serializer = ModelSerializer(builder.root, interface.output_names, axis_names)
    model = serializer.build_model()
    helper.set_model_props(model, interface.metadata)
    write_model(model, serializer.initializers, path)
