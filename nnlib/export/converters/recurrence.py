"""The built-in recurrent cells as ONNX's `LSTM`, `GRU` and `RNN`, and the selection of a sequence's last step.

A cell is matched by its graph, not by its class. Any other cell is converted to a `Scan` from its inner graph.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple, cast

from pytensor.graph import Apply, Variable

from nnlib.export.arithmetic import add, cast_value, is_less, maximum, select_where, subtract
from nnlib.export.arrays import (
    accumulate_sum,
    broadcast_value,
    concatenate_values,
    find_fill_value,
    insert_axes,
    make_filled,
    make_range,
    reduce_axes,
    remove_axes,
    reshape_value,
    slice_axis,
    split_elements,
    split_transpose,
    stack_scalars,
    take_indices,
    to_size,
    transpose_axes,
)
from nnlib.export.checks import add_branches, discard_checks
from nnlib.export.conversion import Conversion, convert_node
from nnlib.export.converters.indexing import gather_points
from nnlib.export.converters.nan_checks import reject_non_finite
from nnlib.export.graph import Attribute, Value, emit_node
from nnlib.layers.activations import relu, sigmoid, tanh
from nnlib.layers.cells import GRUCell, RNNCell
from nnlib.ops.masks import SelectStep
from nnlib.ops.recurrence.cell import CellGraph, advance_lstm, build_cell_graph
from nnlib.ops.recurrence.loop import Recurrence
from nnlib.ops.recurrence.step import RecurrenceInputs


class _RecurrentOperator(NamedTuple):
    op_type: str
    gate_order: list[int]  # the index in nnlib of each of ONNX's gates
    attributes: Mapping[str, Attribute]


def _iter_known_cells(weights: Sequence[Variable]) -> Iterator[tuple[CellGraph, _RecurrentOperator]]:
    """Yield the graph and ONNX operator of each built-in cell whose weights besides W, U and b match `weights`."""
    if len(weights) == 1 and weights[0].type.ndim == 1 and weights[0].type.dtype == "float32":
        gru = cast(GRUCell, SimpleNamespace(b_candidate=weights[0].type()))
        graph, _ = build_cell_graph(partial(GRUCell.advance, gru), 3, 1, "float32")
        yield graph, _RecurrentOperator("GRU", [1, 0, 2], {"linear_before_reset": 1})
    if not weights:
        yield build_cell_graph(advance_lstm, 4, 2, "float32")[0], _RecurrentOperator("LSTM", [0, 3, 1, 2], {})
        for name, activation in {"Tanh": tanh, "Relu": relu, "Sigmoid": sigmoid}.items():
            rnn = cast(RNNCell, SimpleNamespace(activation=activation))
            graph, _ = build_cell_graph(partial(RNNCell.advance, rnn), 1, 1, "float32")
            yield graph, _RecurrentOperator("RNN", [0], {"activations": [name]})


def _reorder_gates(weight: Value, gate_order: list[int]) -> Value:
    """Convert `weight` from shape (..., gates · hidden) to ONNX's (1, gates · hidden, ...), in `gate_order`.

    A runtime constant-folds these nodes when it loads the model.
    """
    weight = transpose_axes(weight, range(weight.ndim)[::-1])
    gates = reshape_value(weight, [len(gate_order), -1, *weight.shape[1:]])
    return reshape_value(take_indices(gates, stack_scalars(weight.builder, gate_order), 0), [1, *weight.shape])


def _is_filled(x: Value, number: float) -> bool:
    fill_value = find_fill_value(x)
    return fill_value is not None and fill_value.is_constant(number)


def _emit_operator(operator: _RecurrentOperator, inputs: RecurrenceInputs[Value], lengths: Value | None) -> list[Value]:
    """Return the output at each step and the final states, with ONNX's axis for the direction."""
    builder = inputs.x.builder
    step_count, batch_size, _ = inputs.x.shape
    hidden_size, gate_width = inputs.U.shape
    assert isinstance(hidden_size, int)
    assert isinstance(gate_width, int)
    W, U, b = (_reorder_gates(weight, operator.gate_order) for weight in (inputs.W, inputs.U, inputs.b))
    zeros = make_filled(builder, [gate_width - hidden_size * len(inputs.weights)], 0, "float32")
    hidden_bias = concatenate_values([zeros, *inputs.weights], 0)  # a GRU's b_candidate
    bias = concatenate_values([b, insert_axes(hidden_bias, [0])], 1)
    state_shape = [1, batch_size, hidden_size]
    shapes = [[step_count, *state_shape], *[state_shape] * len(inputs.initial_state)]

    def get_initial_state() -> list[Value | None]:
        return [None if _is_filled(x, 0) else insert_axes(x, [0]) for x in inputs.initial_state]

    def run_operator() -> list[Value]:
        operands = [inputs.x, W, U, bias, lengths, *get_initial_state()]
        attributes = {"hidden_size": hidden_size, **operator.attributes}
        return builder.add_node(operator.op_type, operands, [("float32", shape) for shape in shapes], attributes)

    def skip_operator() -> list[Value]:
        # `sizes` is computed inside this branch, so that its nodes do not execute with `run_operator`.
        sizes = split_elements(emit_node("Shape", [inputs.x], [2], "int64", end=2), 2)
        outputs = make_filled(builder, [sizes[0], 1, sizes[1], hidden_size], 0, "float32")
        zeros = make_filled(builder, outputs.shape[1:], 0, "float32")
        return [outputs, *(x or zeros for x in get_initial_state())]

    # onnxruntime terminates the process if the input of these operators is empty.
    results = add_branches(cast_value(emit_node("Size", [inputs.x], [], "int64"), "bool"), run_operator, skip_operator)
    for result, shape in zip(results, shapes, strict=True):
        result.sizes = shape
        result.is_finite = True
    return results


def _run_unmasked(operator: _RecurrentOperator, inputs: RecurrenceInputs[Value]) -> tuple[Value, list[Value]]:
    outputs, *final_state = _emit_operator(operator, inputs, None)
    return remove_axes(outputs, [1]), [remove_axes(x, [0]) for x in final_state]


def _run_masked(operator: _RecurrentOperator, inputs: RecurrenceInputs[Value]) -> tuple[Value, list[Value]]:
    """Run `operator` on left-aligned sequences with their lengths, and restore the time indices of the outputs."""
    builder = inputs.x.builder
    (mask,) = inputs.mask
    flags = cast_value(mask, "int64")
    counts = accumulate_sum(flags, 0)
    lengths = reduce_axes("ReduceSum", flags, [0])
    steps = insert_axes(make_range(builder, mask.shape[0]), [1])
    rows = make_range(builder, mask.shape[1])
    targets = select_where(mask, subtract(counts, 1), add(lengths, subtract(steps, counts)))
    operands = [targets, targets, broadcast_value(steps, mask.shape)]
    x = gather_points(inputs.x, {0: emit_node("ScatterElements", operands, mask.shape), 1: rows})

    # A length of 0 is invalid for some runtimes. The outputs of a fully masked row are discarded.
    outputs, *final_state = _emit_operator(operator, inputs._replace(x=x), cast_value(maximum(lengths, 1), "int32"))
    history = concatenate_values([insert_axes(inputs.initial_state[0], [0]), remove_axes(outputs, [1])], 0)
    has_steps = insert_axes(is_less(0, lengths), [1])
    pairs = zip(final_state, inputs.initial_state, strict=True)
    final_state = [select_where(has_steps, remove_axes(final, [0]), initial) for final, initial in pairs]
    return gather_points(history, {0: counts, 1: rows}), final_state


def _find_operator(op: Recurrence, node: Apply, inputs: RecurrenceInputs[Value]) -> _RecurrentOperator | None:
    """Return the ONNX operator that computes `node`, or None. onnxruntime's recurrent kernels require float32."""
    hidden_size, gate_width = inputs.U.shape
    if inputs.x.dtype != "float32" or not isinstance(hidden_size, int) or not isinstance(gate_width, int):
        return None
    if any(x.shape != (hidden_size,) for x in inputs.weights) or not all(_is_filled(x, 1) for x in inputs.dropout_mask):
        return None
    known_cells = _iter_known_cells(op.unpack_inputs(op.inner_inputs).weights)
    return next((operator for cell, operator in known_cells if cell == op.cell), None)


@convert_node.register
def _convert_recurrence(op: Recurrence, conversion: Conversion, node: Apply, *values: Value) -> list[Value]:
    inputs = op.unpack_inputs(values)
    operator = _find_operator(op, node, inputs)
    if operator is None:
        return conversion.convert_inner_graph(node, op, values)
    for x in (inputs.x, *inputs.initial_state, inputs.W, inputs.U, inputs.b, *inputs.weights):
        reject_non_finite(x, "a recurrent layer")
    outputs, final_state = (_run_masked if inputs.mask else _run_unmasked)(operator, inputs)
    # The inner graph computes the outputs that `operator` lacks: an LSTM's intermediate c, and a gradient's residuals.
    with discard_checks(conversion.builder):
        results = conversion.convert_inner_graph(node, op, values)
    results[0] = concatenate_values([insert_axes(inputs.initial_state[0], [0]), outputs], 0)
    for history, state in zip(results, final_state, strict=False):
        history.last_row = state
    return results


def _find_selected_slice(one_hot: Value) -> slice | None:
    """Return the slice of the first or last step if `one_hot` is the selector of an unmasked `LastStep`, else None."""
    operands = one_hot.get_operands("Equal")
    summed = operands[0].get_operands("CumSum") if operands else []
    if not summed or not _is_filled(summed[0], 1) or not summed[1].is_constant(1) or operands[1].ndim:
        return None
    count = to_size(operands[1])
    return slice(None, 1) if count == 1 else slice(-1, None) if count == one_hot.shape[1] else None


@convert_node.register
def _convert_select_step(op: SelectStep, conversion: Conversion, node: Apply, x: Value, one_hot: Value) -> Value:
    if (steps := _find_selected_slice(one_hot)) is None:
        return conversion.convert_inner_graph(node, op, [x, one_hot])[0]
    source, order = split_transpose(slice_axis(x, 1, steps.start, steps.stop))
    selected = reduce_axes("ReduceSum", source, [order[1]])  # returns zeros for an empty time axis
    return transpose_axes(selected, [0, 1] if order[0] < order[2] else [1, 0])
