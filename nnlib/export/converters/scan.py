"""PyTensor's `scan`, as ONNX's `Scan`, or as `Loop` if it has an `until` condition.

onnxruntime cannot run these operators for zero steps, so an empty loop runs one step on zeros and discards the results.
"""

from collections.abc import Sequence

from pytensor.graph import Apply
from pytensor.scan.op import Scan

from nnlib.export.arithmetic import (
    add,
    cast_value,
    combine_sizes,
    is_at_most,
    is_equal,
    logical_not,
    select_where,
    subtract_sizes,
)
from nnlib.export.arrays import (
    append_zeros,
    concatenate_values,
    insert_axes,
    make_range,
    slice_axis,
    take_indices,
    to_size,
    to_value,
)
from nnlib.export.checks import add_check, close_scope, get_outer_sizes
from nnlib.export.conversion import Conversion, convert_node
from nnlib.export.graph import Scope, Size, Value, emit_node
from nnlib.ops.graph_utils import split_into_groups


class _LoopBody:
    """The loop-carried state of a `Scan` node, and the conversion of one iteration.

    The state has three groups: the buffers of gradient loops, the last rows of each recurrent output, and the states
    without a history.
    """

    def __init__(self, conversion: Conversion, node: Apply, inputs: list[Value]) -> None:
        self._conversion = conversion
        self._node = node
        self._op = op = node.op
        self._non_sequences = op.outer_non_seqs(inputs)
        self._taps = [*op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]
        self.histories: list[Value] = op.outer_mitsot(inputs) + op.outer_sitsot(inputs)
        pairs = zip(self.histories, self._taps, strict=True)
        self.windows = [[_take_row(history, row) for row in range(-min(taps))] for history, taps in pairs]
        groups = [op.outer_mitmot(inputs), *self.windows, op.outer_untraced_sit_sot(inputs)]
        self._group_sizes = list(map(len, groups))
        self.initial_state = [x for group in groups for x in group]

    def split_state(self, state: Sequence[Value]) -> list[list[Value]]:
        """Return the buffers, then the window of each recurrent output, and then the states without a history."""
        return split_into_groups(state, self._group_sizes)

    def run_step(self, step: Value, rows: list[Value], state: list[Value]) -> tuple[list[Value], list[Value], Value]:
        """Return the next state, the rows of the stacked outputs, and the `until` condition, if `op` has one."""
        op = self._op
        buffers, *windows, untraced = self.split_state(state)
        arguments = list(rows)
        for buffer, taps in zip(buffers, op.info.normalized_mit_mot_in_slices, strict=True):
            arguments += [take_indices(buffer, add(step, tap), 0) for tap in taps]
        arguments += [window[tap] for window, taps in zip(windows, self._taps, strict=True) for tap in taps]
        results = self._conversion.convert_inner_graph(self._node, op, [*arguments, *untraced, *self._non_sequences])

        next_state = []
        for index, updates in enumerate(op.inner_mitmot_outs_grouped(results)):
            buffer = buffers[index]
            for tap, update in zip(op.info.normalized_mit_mot_out_slices[index], updates, strict=True):
                operands = [insert_axes(add(step, tap), [0]), cast_value(update, buffer.dtype)]
                buffer = emit_node("ScatterND", [buffer, *operands], buffer.shape)
            next_state.append(buffer)
        new_rows = op.inner_mitsot_outs(results) + op.inner_sitsot_outs(results)
        new_rows = [cast_value(row, window[0].dtype) for row, window in zip(new_rows, windows, strict=True)]
        next_state += [row for window, new_row in zip(windows, new_rows, strict=True) for row in (*window[1:], new_row)]
        next_state += op.inner_untraced_sit_sot_outs(results)
        next_state = [cast_value(x, previous.dtype) for x, previous in zip(next_state, state, strict=True)]
        return next_state, [*new_rows, *op.inner_nitsot_outs(results)], results[-1]


def _take_row(history: Value, index: int) -> Value:
    """Return `history[index]`. Slicing first avoids allocating the buffer that PyTensor reserves for all steps."""
    return take_indices(slice_axis(history, 0, index, index + 1), 0, 0)


def _emit_loop(
    body: _LoopBody, sequences: list[Value], step_count: Size, is_empty: Value, has_condition: bool
) -> tuple[list[Value], list[Value]]:
    """Return the final state and the stacked outputs of `step_count` steps, which is at least 1."""
    builder = is_empty.builder
    with builder.enter_scope(Scope(builder.scope)) as scope:
        if has_condition:
            step = builder.add_input("int64", [])
            builder.add_input("bool", [])
        state = [builder.add_input(x.dtype, x.shape) for x in body.initial_state]
        if has_condition:
            rows = [take_indices(sequence, step, 0) for sequence in sequences]
        else:
            step = builder.add_input("int64", [])
            rows = [builder.add_input(x.dtype, x.shape[1:]) for x in sequences]
        next_state, output_rows, last_result = body.run_step(step, rows, state)
        conditions = [logical_not(cast_value(last_result, "bool"))] if has_condition else []
        close_scope(builder, [*conditions, *next_state, *output_rows], is_exempt=is_empty)

    length = None if has_condition else step_count
    output_types: list[tuple[str, Sequence[Size | None]]] = [(x.dtype, x.shape) for x in body.initial_state]
    output_types += [(row.dtype, [length, *get_outer_sizes(row, scope)]) for row in output_rows]
    if has_condition:
        inputs = [to_value(builder, step_count), builder.add_constant(True), *body.initial_state]
        outputs = builder.add_node("Loop", inputs, output_types, {"body": scope})
    else:
        inputs = [*body.initial_state, make_range(builder, step_count), *sequences]
        outputs = builder.add_node("Scan", inputs, output_types, {"body": scope, "num_scan_inputs": 1 + len(sequences)})
    return outputs[: len(state)], outputs[len(state) :]


def _slice_last_rows(rows: Value, length: Size, is_padded: bool) -> Value:
    """Return the last `length` rows of `rows`, where `length` is the size of PyTensor's output buffer."""
    if rows.shape[0] == length:
        return rows
    rows = slice_axis(rows, 0, subtract_sizes(rows.shape[0], length), None)
    return append_zeros(rows, length) if is_padded else rows


@convert_node.register
def _convert_scan(op: Scan, conversion: Conversion, node: Apply, *inputs: Value) -> list[Value]:
    builder = conversion.builder
    add_check(is_at_most(0, to_value(builder, to_size(inputs[0]))), "scan needs n_steps >= 0.")
    step_count = combine_sizes("Max", to_size(inputs[0]), 0)
    padded_count = combine_sizes("Max", step_count, 1)
    is_empty = is_equal(to_value(builder, step_count), 0)
    sequences = []
    for sequence in op.outer_seqs(list(inputs)):
        add_check(is_at_most(to_value(builder, step_count), sequence.shape[0]), "A sequence is shorter than n_steps.")
        sequences.append(append_zeros(slice_axis(sequence, 0, None, step_count), padded_count))

    body = _LoopBody(conversion, node, list(inputs))
    state, stacks = _emit_loop(body, sequences, padded_count, is_empty, op.info.as_while)
    state = [select_where(is_empty, initial, final) for initial, final in zip(body.initial_state, state, strict=True)]
    buffers, *_, untraced = body.split_state(state)
    stacks = [slice_axis(stack, 0, None, step_count) for stack in stacks]

    outputs = []
    for index, history in enumerate(body.histories):
        rows = concatenate_values([*(insert_axes(row, [0]) for row in body.windows[index]), stacks[index]], 0)
        outputs.append(_slice_last_rows(rows, history.shape[0], not op.info.as_while))
    for stack, length in zip(stacks[len(outputs) :], op.outer_nitsot(list(inputs)), strict=True):
        outputs.append(_slice_last_rows(stack, combine_sizes("Max", to_size(length), 0), not op.info.as_while))
    return [*buffers, *outputs, *untraced]
