"""Tracing of conditional updates, which are applied only if all checks of the step pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.graph import FunctionGraph, Variable
from pytensor.scalar import Cast
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import SpecifyShape

from nnlib.runtime import lowerings
from nnlib.runtime.graph_analysis import UpdateSpec
from nnlib.runtime.layout import TransposedArray, apply_elementwise, to_row_major
from nnlib.runtime.tracing import Trace, Values


class NonFiniteUpdateError(FloatingPointError):
    """The update of the variable with the index `variable_index` contains NaN or infinity."""

    def __init__(self, variable_index: int) -> None:
        self.variable_index = variable_index


def check_updates(
    trace: Trace, update_specs: Sequence[UpdateSpec], results: list[Any], old_values: Sequence[Any]
) -> None:
    """Add checks to `trace` that the row ids in `results` are in range and that the new values are finite."""
    for variable_index, (update, old) in enumerate(zip(update_specs, old_values, strict=False)):
        if update.ids_index is not None:
            results[update.ids_index] = lowerings.indexing.check_bounds(
                trace, results[update.ids_index], 0, old.shape[0]
            )
        if update.finite_check_index is not None:
            checked_value = results[update.finite_check_index]
            if (
                update.finite_check_index == update.value_index
                and update.ids_index is None
                and checked_value.shape == old.shape
            ):
                # Unchanged elements may be infinite, as in a running minimum.
                checked_value = apply_elementwise(lambda new, old: jnp.where(new == old, 0, new), checked_value, old)
            finite = jnp.isfinite(checked_value.T)
            trace.add_check(finite.all(), partial(NonFiniteUpdateError, variable_index))


def _strip_noop_casts(trace: Trace, variable: Variable) -> Variable:
    """Return `variable` without trailing casts that are no-ops in the dtypes of `trace`."""
    while (node := variable.owner) and isinstance(getattr(node.op, "scalar_op", node.op), Cast | SpecifyShape):
        if trace.get_dtype(node.inputs[0]) != trace.get_dtype(variable):
            break
        variable = node.inputs[0]
    return variable


def compute_next_state(
    graph: FunctionGraph,
    update_specs: Sequence[UpdateSpec],
    trace: Trace,
    values: Values,
    results: list[Any],
    old_values: Sequence[Any],
    checks_passed: jax.Array,
) -> list[Any]:
    """Return each updated variable's next value: its update if `checks_passed`, and otherwise its old value.

    An update that depends on another update, as Adam's weights depend on the new moments, is retraced from the selected
    value. XLA can then update each buffer in place, without retaining or recomputing the value before the selection.
    """
    state = [
        _apply_update(update, results[update.value_index], old, results, checks_passed)
        for update, old in zip(update_specs, old_values, strict=False)
    ]
    dense_update_indices = {
        _strip_noop_casts(trace, graph.outputs[update.value_index]): index
        for index, update in enumerate(update_specs)
        if update.ids_index is None
    }
    retraced: set[Variable] = set()
    for node in graph.toposort():
        variable = node.outputs[0]
        if isinstance(node.op, Elemwise) and not retraced.isdisjoint(node.inputs):
            values[variable] = trace.evaluate_node(node, [values[x] for x in node.inputs])[0]
            retraced.add(variable)
        if (index := dense_update_indices.get(variable)) is not None and results[
            update_specs[index].value_index
        ].shape == old_values[index].shape:
            state[index] = _apply_update(
                update_specs[index],
                trace.cast_value(values[variable], variable),
                old_values[index],
                results,
                checks_passed,
            )
            values[variable] = trace.cast_value(state[index], variable)
            retraced.add(variable)
    return state


def _apply_update(update: UpdateSpec, new: Any, old: Any, results: list[Any], checks_passed: jax.Array) -> Any:
    new = apply_elementwise(lambda x: x.astype(old.dtype), new)
    if update.ids_index is not None:
        rows = to_row_major(old).at[jnp.where(checks_passed, results[update.ids_index], old.shape[0])]
        new = (rows.add if update.is_increment else rows.set)(to_row_major(new), mode="drop")
    elif new.shape == old.shape:  # if the shapes differ, the host stores `new` after the checks pass
        new = apply_elementwise(partial(jnp.where, checks_passed), new, old)
    return TransposedArray(new.T) if isinstance(old, TransposedArray) else to_row_major(new)
