"""The `TRAINING` flag, analysis of its dependents, and a check that rejects training with `pytensor.function`."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from traceback import walk_stack
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as T
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar import Second, Switch
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.sharedvar import TensorSharedVariable

from nnlib.ops.graph_utils import substitute_variables
from nnlib.variables import get_trainable_flag


class ModeVariable(TensorSharedVariable):
    """A shared variable that only `nnlib.function` can set to training mode."""

    @property
    def default_update(self) -> None:
        """Validate the updates of a calling `pytensor.function`, and return None.

        `pytensor.function` reads this property with every linker.
        """
        for frame, _ in walk_stack(sys._getframe()):
            if frame.f_code is pytensor.function.__code__:
                _check_pytensor_updates(
                    _get_symbolic_pairs(frame.f_locals["updates"]), _get_symbolic_pairs(frame.f_locals["givens"])
                )
                return


#: The training flag. It is False in `pytensor.function`; `nnlib.function` replaces it with a constant.
TRAINING = ModeVariable(T.TensorType("bool", shape=()), np.array(False), strict=False, name="training")


def _skip_broadcasts(variable: Variable) -> Variable:
    while variable.owner and isinstance(variable.owner.op, DimShuffle):
        variable = variable.owner.inputs[0]
    return variable


def _is_scalar_constant(variable: Variable, value: int) -> bool:
    data = getattr(_skip_broadcasts(variable), "data", None)
    return data is not None and data.ndim == 0 and data == value


def is_mode_switch(node: Apply) -> bool:
    """Return whether `node` is a switch whose condition is `TRAINING`."""
    return isinstance(getattr(node.op, "scalar_op", None), Switch) and _skip_broadcasts(node.inputs[0]) is TRAINING


def _is_gradient_node(node: Apply) -> bool:
    """Return whether `node` is the seed `ones_like(cost)` of `grad`, or the pullback of `in_training`."""
    if isinstance(node.op, Scan):
        is_pullback = node.op.info.n_mit_mot > 0
        return is_pullback or any(map(_is_gradient_node, toposort(node.op.inner_outputs)))
    if isinstance(getattr(node.op, "scalar_op", None), Second):
        return node.outputs[0].type.ndim == 0 and _is_scalar_constant(node.inputs[1], 1)
    return is_mode_switch(node) and any(_is_scalar_constant(branch, 0) for branch in node.inputs[1:])


def find_dependents(outputs: Sequence[Variable], sources: Iterable[Variable]) -> tuple[set[Variable], set[Variable]]:
    """Return the variables that depend on `sources`, and the subset that also depends on a gradient."""
    dependents, gradients = set(sources), set[Variable]()
    for node in toposort(outputs):
        if not dependents.isdisjoint(node.inputs):
            dependents.update(node.outputs)
            if not gradients.isdisjoint(node.inputs) or _is_gradient_node(node):
                gradients.update(node.outputs)
    return dependents, gradients


def _get_symbolic_pairs(argument: Any) -> dict[Variable, Variable]:
    """Return the symbolic entries of `argument`, which is `updates` or `givens`. PyTensor validates other entries."""
    pairs = argument.items() if isinstance(argument, Mapping) else argument or ()
    return {key: value for key, value in pairs if isinstance(key, Variable) and isinstance(value, Variable)}


def _check_pytensor_updates(updates: dict[Variable, Variable], givens: dict[Variable, Variable]) -> None:
    """Raise if an update depends on the mode, and either writes a parameter or is computed from a gradient."""
    values = substitute_variables(list(updates.values()), givens)
    dependents, gradients = find_dependents(values, (x for x in ancestors(values) if isinstance(x, ModeVariable)))
    for variable, value in zip(updates, values, strict=True):
        if value in gradients or (value in dependents and get_trainable_flag(variable)):
            raise ValueError(
                f"The update of '{variable}' trains a graph with dropout, sampled noise or batch statistics, which "
                "pytensor.function would run in inference mode. Compile the updates with nnlib.function."
            )
