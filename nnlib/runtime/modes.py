"""Inference of the training mode when `nnlib.function` is called with `training=None`."""

from collections.abc import Mapping, Sequence

from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor

from nnlib.metadata import get_metadata
from nnlib.ops.modes import find_dependents, is_mode_switch
from nnlib.ops.random import is_noise_variable
from nnlib.ops.state_updates import collect_state_updates
from nnlib.variables import get_trainable_flag


def is_in_layer(variable: Variable) -> bool:
    return get_metadata(variable).in_layer


def _is_float(variable: Variable) -> bool:
    return getattr(variable.type, "dtype", "").startswith("float")


def may_be_trained(variable: SharedVariable, update: Variable) -> bool:
    """Return whether `update` may be a training step for `variable`.

    If `variable` has no trainable flag, return True if `update` depends on it through a matrix product or a reduction,
    as a gradient does. The update of a counter or a running mean depends on `variable` only element-wise.
    """
    if (flag := get_trainable_flag(variable)) is not None:
        return flag
    reached = {variable}
    for node in toposort([update]) if _is_float(variable) else ():
        if not reached.isdisjoint(node.inputs) and _is_float(node.outputs[0]):
            if not isinstance(node.op, (Elemwise, DimShuffle, IncSubtensor, AdvancedIncSubtensor)):
                return True
            reached.update(node.outputs)
    return False


def _is_mode_source(leaf: Variable) -> bool:
    has_training_update = is_in_layer(leaf) and leaf.default_update is not None
    return is_noise_variable(leaf) or has_training_update


def _find_data_sets(givens: Mapping[Variable, Variable]) -> set[Variable]:
    """Return the unregistered shared arrays that are the only float source of a replacement in `givens`."""
    data_sets = set()
    for variable, value in givens.items():
        arrays = [x for x in ancestors([value]) if isinstance(x, SharedVariable) and _is_float(x) and x.ndim]
        if len(arrays) == 1 and not is_in_layer(arrays[0]) and not isinstance(variable, SharedVariable):
            data_sets.update(arrays)
    return data_sets


def _find_standalone_weights(
    results: Sequence[Variable], updates: Mapping[SharedVariable, Variable], givens: Mapping[Variable, Variable]
) -> set[Variable]:
    """Return the unregistered variables in `updates` that an update rule trains and that cannot be optimized inputs.

    The set is empty unless the graph of `results` has a data input and no read-only array that could be a weight. A
    variable to which dropout is applied directly is excluded, because it may be an input.
    """
    data_sets = _find_data_sets(givens)
    has_data = False
    for leaf in ancestors(results):
        if leaf.owner or leaf in updates or not getattr(leaf.type, "ndim", 0):
            continue
        if leaf in data_sets or not isinstance(leaf, SharedVariable | Constant):
            has_data = True
        elif _is_float(leaf) and (isinstance(leaf, SharedVariable) or leaf.data.squeeze().ndim > 1):
            return set()
    dropped = {node.inputs[2] for node in toposort(results) if is_mode_switch(node)}
    return set(filter(get_trainable_flag, updates)) - dropped if has_data else set()


def _make_mode_error(reason: str) -> ValueError:
    return ValueError(
        f"The function's results depend on the training mode, which cannot be inferred: {reason}. "
        "Pass training=True to use dropout, new noise and batch statistics, or training=False to predict."
    )


def _check_statistics_are_trained(results: Sequence[Variable], updates: Mapping[SharedVariable, Variable]) -> None:
    """Raise `ValueError` if training would update a layer's running statistics but `updates` omits its parameters."""
    for statistic in collect_state_updates(results):
        params = get_metadata(statistic).layer_params
        if params and updates.keys().isdisjoint(params):
            raise _make_mode_error(f"it would update the statistic '{statistic}', but no parameter of that layer")


def infer_training(
    outputs: Sequence[Variable], updates: Mapping[SharedVariable, Variable], givens: Mapping[Variable, Variable]
) -> bool:
    """Return the inferred training mode. Raise `ValueError` if the mode is ambiguous and affects the results.

    `givens` has been applied to `outputs` and `updates` already.
    """
    results = [*outputs, *updates.values()]
    candidates = [variable for variable, update in updates.items() if may_be_trained(variable, update)]
    sources = [leaf for leaf in ancestors(results) if isinstance(leaf, SharedVariable) and _is_mode_source(leaf)]
    if not sources:
        return bool(candidates)

    mode_dependent, gradients = find_dependents(results, sources)
    has_gradient = bool(gradients)
    standalone_weights = _find_standalone_weights(results, updates, givens)
    undeclared_arrays = []
    for variable, update in updates.items():
        flag = get_trainable_flag(variable)
        if update not in mode_dependent or flag is False or not _is_float(variable):
            continue
        if (flag or has_gradient) if is_in_layer(variable) else variable in standalone_weights:
            _check_statistics_are_trained(results, updates)
            return True
        if variable.ndim:
            undeclared_arrays.append(variable)

    if ambiguous := [*candidates, *undeclared_arrays]:
        reason = f"it updates '{ambiguous[0]}', which may be a parameter, an input, a state or a gradient buffer"
    elif has_gradient:
        reason = "it computes a gradient but updates no parameter of a layer"
    else:
        return False
    raise _make_mode_error(reason)
