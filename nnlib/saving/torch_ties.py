"""Assigning a file's tensors to weights that may be tied, so that no tensor is dropped."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor
from numpy.typing import NDArray
from pytensor.compile import Mode, SharedVariable
from pytensor.tensor.elemwise import DimShuffle

from nnlib._utils.files import PathLike
from nnlib.variables import get_value_shape


class Assignment(NamedTuple):
    """A `weight` (a shared variable or an expression) and its `value` in the PyTorch `module`."""

    weight: Any
    value: NDArray
    module: str


def resolve_ties(assignments: Sequence[Assignment], path: PathLike) -> dict[SharedVariable, NDArray]:
    """Return the value of each shared variable. Raise if tied weights have different values in the file."""
    sources: dict[SharedVariable, Assignment] = {}
    expressions = []
    for assignment in map(_undo_transposes, assignments):
        if not isinstance(assignment.weight, SharedVariable):
            expressions.append(assignment)
            continue
        source = sources.setdefault(assignment.weight, assignment)
        if source is not assignment and not np.array_equal(source.value, assignment.value, equal_nan=True):
            raise ValueError(
                f"The model ties '{assignment.weight}' between '{source.module}' and '{assignment.module}', but "
                f"their tensors in {path} differ. Give each layer its own weight."
            )
    values = {variable: source.value.astype(variable.dtype) for variable, source in sources.items()}
    for expression, value, module in expressions:
        givens = {variable: variable.type.filter_variable(array) for variable, array in values.items()}
        computed = pytensor.function([], expression, givens=givens, mode=Mode("py", None))()
        if computed.shape != value.shape or not np.allclose(computed, value, rtol=1e-3, atol=1e-6):
            raise ValueError(
                f"The model computes a weight of '{module}' from other variables, but its tensor in {path} differs "
                "from the result. Give the layer its own weight."
            )
    return values


def get_expected_shape(weight: Any) -> tuple[int, ...] | None:
    """Return the shape of `weight` if `weight` is a shared variable or a transposed shared variable, otherwise None."""
    if _is_transpose(weight):
        shape = get_expected_shape(weight.owner.inputs[0])
        return shape and tuple(shape[axis] for axis in weight.owner.op.new_order)
    return get_value_shape(weight) if isinstance(weight, SharedVariable) else None


def _is_transpose(weight: Any) -> bool:
    op = weight.owner and weight.owner.op
    return isinstance(op, DimShuffle) and not (op.drop or op.augment)


def _undo_transposes(assignment: Assignment) -> Assignment:
    weight, value, module = assignment
    while _is_transpose(weight):
        value = value.transpose(np.argsort(weight.owner.op.new_order))
        weight = weight.owner.inputs[0]
    return Assignment(weight, value, module)
