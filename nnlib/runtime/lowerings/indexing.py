"""Indexing, with the bounds checks that XLA omits."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray
from pytensor.graph import Apply
from pytensor.tensor import subtensor
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.extra_ops import RavelMultiIndex, UnravelIndex

from nnlib._utils.types import Shape
from nnlib.ops.sparse_gradients import FirstOccurrence
from nnlib.runtime.lowerings.while_loops import PaddedHistory
from nnlib.runtime.rewrites.boolean_masks import has_single_mask
from nnlib.runtime.tracing import (
    DynamicShapeError,
    History,
    Trace,
    Value,
    get_static_value,
    is_traced,
    lower_node,
    pack_results,
)

type ReadOp = subtensor.Subtensor | subtensor.AdvancedSubtensor
type WriteOp = subtensor.IncSubtensor | subtensor.AdvancedIncSubtensor

_SORT_TO_FILL_COST_RATIO = 1000  # XLA's time per integer for a sort, divided by its time per integer for a fill


def _make_index_error(axis: int, size: int, index: NDArray, is_valid: NDArray) -> IndexError:
    return IndexError(f"Index {np.asarray(index)[~is_valid][0]} is out of bounds for axis {axis} with size {size}.")


def check_bounds(trace: Trace, index: Value, axis: int, size: int) -> Value:
    """Return `index` as int64, and add a check that `-size <= index < size`."""
    xp = jnp if is_traced(index) else np
    index = xp.asarray(index).astype("int64")
    is_valid = (index >= -size) & (index < size)
    trace.add_check(is_valid.all(), partial(_make_index_error, axis, size), index, is_valid)
    return index


def _check_mask_shape(mask_shape: Shape, shape: Shape, axis: int) -> None:
    """Raise `IndexError` unless `mask_shape` equals the sizes of `shape` starting at `axis`."""
    if mask_shape != shape[axis : axis + len(mask_shape)]:
        raise IndexError(f"A boolean index of shape {mask_shape} does not match shape {shape} at axis {axis}.")


def _resolve_indices(entries: Sequence[Value], trace: Trace, shape: Shape, inputs: tuple[Value, ...]) -> tuple:
    """Return the bounds-checked index tuple for an array of `shape`. `entries` contains indices into `inputs`."""
    inputs = tuple(x.to_array() if isinstance(x, History) else x for x in inputs)
    indices: list[Value] = []
    axis = 0
    for entry in entries:
        if isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            indices.append(slice(*(None if bound is None else get_static_value(inputs[bound]) for bound in bounds)))
        elif inputs[entry].dtype == bool:
            if is_traced(inputs[entry]):
                raise DynamicShapeError
            _check_mask_shape(inputs[entry].shape, shape, axis)
            indices.append(inputs[entry])
            axis += inputs[entry].ndim - 1
        else:
            index = check_bounds(trace, inputs[entry], axis, shape[axis])
            indices.append(index if is_traced(index) or index.ndim else int(index))
        axis += 1
    index_shapes = [np.shape(x) for x in indices if not isinstance(x, slice | int) and x.dtype != bool]
    try:
        np.broadcast_shapes(*index_shapes)
    except ValueError:
        raise IndexError(f"Index arrays of shapes {index_shapes} cannot be broadcast together.") from None
    return tuple(indices)


def _get_selection_shape(shape: Shape, indices: tuple) -> Shape:
    """Return the shape of `x[indices]`, where `x.shape == shape`. JAX cannot index an empty axis, even abstractly."""
    if 0 not in shape:
        return jax.eval_shape(lambda x: x[indices], jax.ShapeDtypeStruct(shape, bool)).shape
    zeros = tuple(np.zeros(index.shape, int) if is_traced(index) else index for index in indices)
    return np.empty(shape)[zeros].shape


def _index_padded_history(op: ReadOp, trace: Trace, node: Apply, x: PaddedHistory, inputs: tuple[Value, ...]) -> Value:
    """Index the result of a scan with `until`, whose first axis has a traced length."""
    first_entry, *other_entries = op.idx_list
    if isinstance(first_entry, slice):
        if not isinstance(op, subtensor.Subtensor):
            x.to_array()
        bounds = (first_entry.start, first_entry.stop, first_entry.step)
        start, stop, step = (None if bound is None else inputs[bound] for bound in bounds)
        x = x.slice_rows(slice(start, stop, get_static_value(step)))
        indices = _resolve_indices([slice(None), *other_entries], trace, x.buffer.shape, inputs)
        return PaddedHistory(x.buffer[indices], x.length)
    if inputs[first_entry].dtype == bool:
        x.to_array()
    index = jnp.asarray(inputs[first_entry]).astype("int64")
    is_valid = (index >= -x.length) & (index < x.length)
    trace.add_check(is_valid.all(), partial(_make_index_error, 0), x.length, index, is_valid)
    other_indices = _resolve_indices(other_entries, trace, x.buffer.shape[1:], inputs)
    return x.buffer.at[(jnp.where(index < 0, index + x.length, index), *other_indices)].get(mode="clip")


@lower_node.register(subtensor.Subtensor)
@lower_node.register(subtensor.AdvancedSubtensor)
def _lower_subtensor(op: ReadOp, trace: Trace, node: Apply, x: Value, *inputs: Value) -> Value:
    if isinstance(x, PaddedHistory):
        return _index_padded_history(op, trace, node, x, inputs)
    indices = _resolve_indices(op.idx_list, trace, np.shape(x), inputs)
    if isinstance(x, History) and len(indices) == 1 and (stored_slice := x.find_stored_slice(indices[0])) is not None:
        return stored_slice
    x = trace.to_array(x, node.inputs[0])
    if x.size == 0:  # JAX cannot gather from an empty axis
        return jnp.zeros(_get_selection_shape(x.shape, indices), x.dtype)
    return x.at[indices].get(mode="clip")


def _update_slice(x: Array, indices: tuple, block: Array) -> Array:
    """Return `x` with the contiguous selection `x[indices]` set to `block`. This is much faster than a scatter."""
    start_indices: list[Array | np.int64] = [np.int64(0)] * x.ndim
    for axis, index in enumerate(indices):
        if isinstance(index, slice):
            positions = range(x.shape[axis])[index]
            start_indices[axis] = np.int64(min(positions[0], positions[-1]) if positions else 0)
            block = jnp.flip(block, axis) if positions.step < 0 else block
        else:
            start_indices[axis] = jnp.int64(index)
            block = jnp.expand_dims(block, axis)
    return lax.dynamic_update_slice(x, block, start_indices)


def _is_initial_state_write(op: WriteOp, node: Apply, indices: tuple) -> bool:
    """Return whether `node` is `empty[:n].set(y)`, with which scan initializes a state buffer."""
    is_empty = node.inputs[0].owner and isinstance(node.inputs[0].owner.op, AllocEmpty)
    is_prefix = len(indices) == 1 and isinstance(indices[0], slice) and indices[0] == slice(indices[0].stop)
    return bool(is_empty and is_prefix and op.set_instead_of_inc)


def _broadcast_value(y: Array, shape: Shape) -> Array:
    sizes = zip(reversed(y.shape), reversed(shape), strict=False)
    if y.ndim > len(shape) or any(size not in (1, target) for size, target in sizes):
        raise ValueError(f"An array of shape {y.shape} cannot be written to a selection of shape {shape}.")
    return jnp.broadcast_to(y, shape)


def _update_masked_elements(op: WriteOp, x: Array, y: Array, mask: Array) -> Array:
    """Set or increment `x[:, ..., mask]`. `y` must broadcast along the masked axis, which has no static size."""
    axis = next(axis for axis, entry in enumerate(op.idx_list) if not isinstance(entry, slice))
    _check_mask_shape(mask.shape, x.shape, axis)
    trailing_shape = x.shape[axis + mask.ndim :]
    selection_shape = (*x.shape[:axis], 1, *trailing_shape)
    if y.ndim > len(trailing_shape) and y.shape[-1 - len(trailing_shape)] != 1:
        raise DynamicShapeError
    y = _broadcast_value(y, selection_shape).reshape(x.shape[:axis] + (1,) * mask.ndim + trailing_shape)
    return jnp.where(mask.reshape(mask.shape + (1,) * len(trailing_shape)), y if op.set_instead_of_inc else x + y, x)


@lower_node.register(subtensor.IncSubtensor)
@lower_node.register(subtensor.AdvancedIncSubtensor)
def _lower_inc_subtensor(op: WriteOp, trace: Trace, node: Apply, x: Value, y: Value, *inputs: Value) -> Array:
    x, y = trace.to_arrays([x, y], node.outputs * 2)
    if has_single_mask(node) and is_traced(inputs[0]):
        return _update_masked_elements(op, x, y, inputs[0])
    indices = _resolve_indices(op.idx_list, trace, x.shape, inputs)
    selection_shape = _get_selection_shape(x.shape, indices)
    y = _broadcast_value(y, selection_shape)
    if 0 in selection_shape:
        return x
    selection = x.at[indices]
    if all(index.step in (None, 1, -1) if isinstance(index, slice) else np.ndim(index) == 0 for index in indices):
        # XLA can simplify `jnp.pad`, which eliminates an addition to zeros.
        if _is_initial_state_write(op, node, indices):
            return jnp.pad(y, [(0, a - b) for a, b in zip(x.shape, y.shape, strict=True)])
        return _update_slice(x, indices, y if op.set_instead_of_inc else selection.get(mode="clip") + y)
    if op.set_instead_of_inc:
        return selection.set(y)
    if x.dtype == bool:  # boolean addition is a logical OR, which equals the maximum
        return selection.max(y)
    return selection.set(selection.get() + y) if getattr(op, "ignore_duplicates", False) else selection.add(y)


@lower_node.register
def _lower_first_occurrence(op: FirstOccurrence, trace: Trace, node: Apply, ids: Value, limit: Value) -> Value:
    """Scatter the minimum index of each id into a table of `limit` entries, unless sorting `ids` is faster."""
    if is_traced(limit) or not 0 < limit <= _SORT_TO_FILL_COST_RATIO * len(ids):
        return trace.run_graph(trace.get_inner_graph(op), [ids, limit])[0]
    table = jnp.full(get_static_value(limit), len(ids) - 1, "int32").at[ids].min(jnp.arange(len(ids), dtype="int32"))
    return table.at[ids].get(mode="clip")


def _check_index_range(trace: Trace, index: Array, size: Array, axis: int) -> None:
    is_valid = (index >= 0) & (index < size)
    trace.add_check(
        is_valid.all(), lambda *details: ValueError(*_make_index_error(axis, *details).args), size, index, is_valid
    )


def _sort_axes_by_stride(op: RavelMultiIndex | UnravelIndex, axis_count: int) -> range:
    """Return the axis indices, ordered from fastest-varying to slowest-varying in a flat index with `op.order`."""
    return range(axis_count) if op.order == "F" else range(axis_count)[::-1]


@lower_node.register
def _lower_unravel_index(op: UnravelIndex, trace: Trace, node: Apply, *inputs: Value) -> Value:
    index, sizes = (x.astype("int64") for x in trace.to_arrays(inputs, node.inputs))
    _check_index_range(trace, index, sizes.prod(), 0)
    coordinates = [index] * len(sizes)
    for axis in _sort_axes_by_stride(op, len(sizes)):
        index, coordinates[axis] = jnp.divmod(index, sizes[axis])
    return pack_results(node, coordinates)


@lower_node.register
def _lower_ravel_multi_index(op: RavelMultiIndex, trace: Trace, node: Apply, *inputs: Value) -> Array:
    *coordinates, sizes = (x.astype("int64") for x in trace.to_arrays(inputs, node.inputs))
    if len(coordinates) != len(sizes):
        raise ValueError(f"ravel_multi_index got {len(coordinates)} index arrays for {len(sizes)} dims.")
    index = jnp.zeros(np.broadcast_shapes(*(x.shape for x in coordinates)), "int64")
    for axis in reversed(_sort_axes_by_stride(op, len(sizes))):
        coordinate, size = coordinates[axis], sizes[axis]
        if op.mode == "raise":
            _check_index_range(trace, coordinate, size, axis)
        index = index * size + (coordinate % size if op.mode == "wrap" else jnp.clip(coordinate, 0, size - 1))
    return index
