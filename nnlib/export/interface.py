"""The function that is exported, and the names and types of its inputs and outputs."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import pytensor.tensor as T
from numpy.typing import ArrayLike, NDArray

from nnlib._utils.nest import is_nested
from nnlib.columns import ColumnSelector, get_fitted_columns
from nnlib.layers.base import Layer
from nnlib.layers.sequential import count_state_arrays
from nnlib.runtime import function
from nnlib.runtime.compiled_function import Function
from nnlib.training.data import Batches, make_array_batches
from nnlib.training.inference import check_row_count
from nnlib.training.objective import add_shapes_to_errors, build_forward_graph, get_float_dtype

type Example = ArrayLike | tuple[ArrayLike, ...] | Mapping[str, ArrayLike]


class InputSpec(NamedTuple):
    """An input of the ONNX model. `shape` has an integer for each static axis and a name for each dynamic axis."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    example_shape: tuple[int, ...] | None = None


class Interface(NamedTuple):
    compiled: Function
    inputs: list[InputSpec]
    output_names: list[str]
    metadata: dict[str, str]


def _name_leaves(stem: str, structure: object, key_prefix: str = "") -> dict[str, object]:
    """Return the leaves of `structure` by name: `stem`, `stem_<index>` in a sequence, `<key_prefix><key>` in a dict."""
    if isinstance(structure, Mapping):
        parts = {f"{key_prefix}{key}": part for key, part in structure.items()}
    elif isinstance(structure, tuple | list):
        parts = {f"{stem}_{index}": part for index, part in enumerate(structure)}
    else:
        parts = {stem: structure}
    return {name: part for name, part in parts.items() if part is not None}


def _name_outputs(outputs: object, inputs: Sequence[InputSpec]) -> dict[str, object]:
    """Return the leaves of `outputs` by name. If a key is an input's name, prefix all keys with `output_`."""
    leaves = _name_leaves("output", outputs)
    return _name_leaves("output", outputs, "output_") if any(x.name in leaves for x in inputs) else leaves


def _name_axes(name: str, shape: tuple[int | None, ...], batch_axis: int | None) -> tuple[int | str, ...]:
    names = ["batch" if axis == batch_axis else f"{name}_axis_{axis}" for axis in range(len(shape))]
    return tuple(name if size is None else size for name, size in zip(names, shape, strict=True))


def _build_input_specs(
    data: Batches, variables: Mapping[str, T.TensorVariable]
) -> tuple[list[InputSpec], dict[str, str]]:
    """Return an `InputSpec` for each of `variables`, and a mapping from the array names in `data` to ONNX names."""
    parts = [
        *_name_leaves("X", data.layout["X"]).items(),
        *_name_leaves("mask", data.layout.get("mask"), "mask_").items(),
    ]
    names = {str(data_name): name for name, data_name in parts}
    inputs = []
    for data_name, variable in variables.items():
        example = data.groups[0][data_name]
        shape = _name_axes(names[data_name], variable.type.shape, 0)
        inputs.append(InputSpec(names[data_name], example.dtype.name, shape, example.shape))
    return inputs, names


def _describe_state(model: Layer) -> list[InputSpec]:
    """Return an `InputSpec` for each state array of `model`. An axis is dynamic if it depends on the batch size."""
    if not count_state_arrays(model) or not hasattr(model, "step"):
        raise TypeError(
            f"step=True needs a model with a recurrent state, but {model!r} has none. "
            "Attention has a state only with causal=True and a window, as in CausalTransformer."
        )
    inputs = []
    states = [model.zero_state(batch_size) for batch_size in (1, 2)]  # type: ignore[attr-defined]
    for index, (array, larger) in enumerate(zip(*states, strict=True)):
        shape = tuple(size if size == other else "batch" for size, other in zip(array.shape, larger.shape, strict=True))
        inputs.append(InputSpec(f"state_{index}", array.dtype.name, shape))
    return inputs


def describe_model(model: Layer, example: Example | None, mask: Example | None, step: bool) -> Interface:
    """Return the interface of the function that `nnlib.predict` compiles, or of one step of `model`."""
    if example is None or isinstance(example, Batches):
        raise TypeError(f"example must be an input of the model, as for nnlib.predict, but is {example!r}.")
    if step and mask is not None:
        raise TypeError("With step=True, mask must be None: the caller skips the steps that are padding.")
    selector = ColumnSelector(get_fitted_columns(model))
    data = make_array_batches((example, None, mask), 1, selector)
    if step:
        state_inputs = _describe_state(model)
        variables = data.create_variables(get_float_dtype(model))
        state = [T.tensor(dtype=x.dtype, shape=[None if n == "batch" else n for n in x.shape]) for x in state_inputs]
        with add_shapes_to_errors(data):
            output, next_state = model.step(data.restore_structure(variables)[0], tuple(state))  # type: ignore[attr-defined]
    else:
        variables, output, _ = build_forward_graph(model, data)
        state_inputs = []
        state = []
        next_state = ()
    inputs, names = _build_input_specs(data, variables)
    inputs += state_inputs
    outputs = [*_name_outputs(output, inputs).items(), *_name_leaves("next_state", next_state).items()]
    compiled = function([*variables.values(), *state], [x for _, x in outputs], training=False)
    # Only a static shape is known without running the model. It detects an `example` without a batch axis.
    shapes = [x.type.shape for x in compiled.signature.outputs[: len(outputs) - len(next_state)]]
    check_row_count(data.row_count, [shape for shape in shapes if shape[:1] != (None,)])
    columns = {names[name]: labels for name, labels in selector.columns.items() if name in names}
    metadata = {"columns": json.dumps(columns, ensure_ascii=False)} if columns else {}
    return _validate_names(Interface(compiled, inputs, [name for name, _ in outputs], metadata))


def _bind_example(compiled: Function, example: Example) -> list[NDArray]:
    """Bind `example` (a sequence, a dict or a single argument) to `compiled`, and return one array per input."""
    signature = compiled.signature
    is_sequence = isinstance(example, tuple | list) and (len(signature.inputs) != 1 or is_nested(example))
    if isinstance(example, Mapping):
        arguments = signature.bind_arguments((), example)
    else:
        arguments = signature.bind_arguments(cast(Sequence[ArrayLike], example if is_sequence else [example]), {})
    pairs = zip(compiled.converters, arguments, strict=True)
    return [converter.validate_value(argument) for converter, argument in pairs]


def describe_function(compiled: Function, example: Example | None) -> Interface:
    """Return the interface of `compiled`. Input dtypes are those of `example`, by default the variables' dtypes."""
    if compiled.updated_variables:
        raise ValueError(
            f"The function updates {compiled.updated_variables}, but an ONNX model has no state. "
            "Export a function without updates and with training=False, and pass any state as inputs and outputs."
        )
    if compiled.program.precision == "bfloat16":
        raise ValueError("The function has precision='bfloat16', but ONNX would not round. Build it without precision.")
    signature = compiled.signature
    arrays = [None] * len(signature.inputs) if example is None else _bind_example(compiled, example)
    name_counts = Counter(signature.keywords)
    inputs = []
    for index, (variable, keyword, array) in enumerate(zip(signature.inputs, signature.keywords, arrays, strict=True)):
        name = keyword if keyword and name_counts[keyword] == 1 else f"input_{index}"
        dtype = variable.dtype if array is None else np.dtype(array.dtype).name
        inputs.append(InputSpec(name, dtype, _name_axes(name, variable.type.shape, None)))
    outputs = signature.pack_outputs(signature.outputs)
    if not signature.outputs:
        raise ValueError("The function has no outputs to export.")
    output_names = list(_name_outputs(outputs, inputs))
    return _validate_names(Interface(compiled, inputs, output_names, {}))


def _validate_names(interface: Interface) -> Interface:
    names = [*(x.name for x in interface.inputs), *interface.output_names]
    if invalid_names := [name for name, count in Counter(names).items() if count > 1 or not name]:
        raise ValueError(
            f"Each input and output of an ONNX model needs a unique name, but {invalid_names[0]!r} is empty or occurs "
            f"twice in {names}. Rename the key or the variable."
        )
    return interface
