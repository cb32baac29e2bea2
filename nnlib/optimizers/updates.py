"""The logic common to all update rules: validation, state variables, the step count and the learning rate."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pytensor.tensor as T
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from nnlib._utils.validation import check_non_negative
from nnlib.metadata import get_metadata
from nnlib.ops.assertions import assert_shape, escape_braces, get_shape
from nnlib.ops.compiler_hints import sum_squares
from nnlib.ops.sparse_gradients import get_sparse_gradient
from nnlib.variables import get_trainable_flag, get_value_shape, shared

type Rate = float | TensorVariable | Callable[[TensorVariable], TensorVariable]


class Updates(dict):
    """The result of an update rule: a dictionary from each shared variable to its next value.

    Parameters
    ----------
    learning_rate : float, scalar tensor or schedule
        The rule's learning rate.

    Attributes
    ----------
    step : shared variable
        The number of steps applied.
    learning_rate : scalar tensor
        The current rate. A number passed to the rule becomes a shared variable, which `set_value` changes.
    learning_rates : list of scalar tensors
        `learning_rate`, followed by the rates of any other parameter groups.

    Examples
    --------
    >>> w = nnlib.shared(1.0)
    >>> updates = nnlib.optimizers.sgd([w], [2 * w], learning_rate=0.25)
    >>> updates.learning_rate.set_value(0.125)
    >>> w in updates, int(updates.step.get_value())
    (True, 0)
    """

    def __init__(self, learning_rate: Rate) -> None:
        super().__init__()
        self.step: SharedVariable = shared(np.int64(0), "step", trainable=False)
        self[self.step] = self.step + 1
        if isinstance(learning_rate, Variable):
            self.learning_rate = learning_rate
        elif callable(learning_rate):
            try:
                self.learning_rate = T.as_tensor_variable(learning_rate(self.step))
            except TypeError as error:
                error.add_note(
                    "A schedule receives the step as a graph variable. Use T.switch(step < 10, a, b) instead of if."
                )
                raise
        else:
            rate = np.float64(check_non_negative("learning_rate", learning_rate))
            self.learning_rate = shared(rate, "learning_rate", trainable=False)
        if self.learning_rate.ndim:
            raise ValueError(f"learning_rate must be a scalar, but has {self.learning_rate.ndim} axes.")
        self.learning_rates = [self.learning_rate]


def to_variable_list(name: str, variables: Iterable[Variable]) -> list[Variable]:
    """Return `variables` as a list. Raise `TypeError` for a single variable, which would iterate over its rows."""
    if isinstance(variables, Variable):
        raise TypeError(f"{name} must be a list, but is the single variable {variables}. Write [{variables}].")
    return list(variables)


def pair_gradients(params: Iterable[Variable], grads: Iterable[Variable]) -> dict[SharedVariable, TensorVariable]:
    """Return a dictionary from each parameter to its gradient."""
    params = to_variable_list("params", params)
    grads = to_variable_list("grads", grads)
    if len(params) != len(grads):
        raise ValueError(f"Got {len(params)} params but {len(grads)} grads. Use T.grad(cost, params).")
    if not params:
        raise ValueError("There are no params to update.")
    for param in params:
        if not isinstance(param, SharedVariable) or not param.dtype.startswith("float"):
            raise TypeError(f"Params must be shared variables of floats, but one is {param!r}.")
    # T.grad returns the full gradient for each occurrence of a duplicated parameter, so duplicates are dropped.
    return {param: T.as_tensor_variable(grad) for param, grad in zip(params, grads, strict=True)}


def make_updates(
    equations: Callable[..., Sequence[TensorVariable]],
    params: Iterable[SharedVariable],
    grads: Iterable[TensorVariable],
    learning_rate: Rate,
    *,
    state: Sequence[str] | Callable[[SharedVariable], Sequence[str]] = (),
    weight_decay: float = 0.0,
    rests_without_gradient: bool = False,
    keeps_finite: bool = False,
) -> Updates:
    """Build an update rule's result by applying `equations` to every parameter.

    Parameters
    ----------
    equations : callable
        `equations(p, g, lr, t, *state)` returns the next `p`, followed by the next value of each state array. `t` is 1
        at the first step.
    params : list of shared variables
        The parameters to update.
    grads : list of tensors
        The gradient of each parameter, in the parameter's shape.
    learning_rate : float, scalar tensor or schedule
        The step size `lr`. A number becomes a shared variable, so it can change without recompilation.
    state : list of str, or callable
        The names of each parameter's state arrays, or a function from the parameter to those names. Each array has the
        parameter's shape and starts at zero.
    weight_decay : float
        The L2 coefficient: `weight_decay · p` is added to the gradient.
    rests_without_gradient : bool
        True if `equations` is element-wise and changes nothing where the gradient is zero. Only the indexed rows of an
        embedding matrix are then updated.
    keeps_finite : bool
        True if a gradient with a finite squared norm always produces finite results. `nnlib.function` then checks only
        that norm instead of every result.

    Returns
    -------
    Updates
        The next value of each parameter and state variable, for `nnlib.function`.

    Examples
    --------
    >>> def sign_sgd(params, grads, learning_rate=0.5):
    ...     return make_updates(lambda p, g, lr, t: [p - lr * T.sign(g)], params, grads, learning_rate)
    >>> w = nnlib.shared([3.0, -3.0])
    >>> nnlib.function([], updates=sign_sgd([w], [2 * w]))()
    []
    >>> w.get_value()
    array([ 2.5, -2.5], dtype=float32)
    """
    weight_decay = check_non_negative("weight_decay", weight_decay)
    updates = Updates(learning_rate)
    gradients = pair_gradients(params, grads)
    for index, (param, grad) in enumerate(gradients.items()):
        if get_trainable_flag(param) is False:
            continue
        name = param.name or f"param{index}"
        shape = get_value_shape(param)
        keys = state(param) if callable(state) else state
        variables = [param, *(shared(np.zeros(shape, param.dtype), f"{name}.{key}", trainable=False) for key in keys)]
        rows = get_sparse_gradient(grad) if rests_without_gradient and not weight_decay else None
        if rows:
            g = rows.values[rows.first_indices]
            current = [variable[rows.ids] for variable in variables]
        else:
            message = f"The gradient of '{escape_braces(name)}' has shape {{}}, but the parameter has shape {{}}."
            g = assert_shape(grad, get_shape(param), message, grad, param)
            current = variables
        g = (g + weight_decay * param if weight_decay else g).astype(param.dtype)
        lr = updates.learning_rate.astype(param.dtype)
        t = (updates.step + 1).astype(param.dtype)

        results = equations(current[0], g, lr, t, *current[1:])
        if (frozen_row := get_metadata(param).frozen_row) is not None:
            is_frozen = T.shape_padright(T.eq(rows.ids if rows else T.arange(shape[0]), frozen_row), param.ndim - 1)
            results = [T.switch(is_frozen, current[0], results[0]), *results[1:]]
        clipped, squared_norm = get_metadata(grad).squared_norm_bound
        squared_norm = (squared_norm if clipped is grad and not weight_decay else sum_squares(g)) * (1 + lr * lr)
        for variable, old, new in zip(variables, current, results, strict=True):
            new = new.astype(param.dtype)
            updates[variable] = new = old.set(new) if rows else variable.type.filter_variable(new)
            if keeps_finite and param.dtype != "float16":  # a rule's epsilon may underflow in float16
                get_metadata(new).finite_check = (new, squared_norm)
        if get_trainable_flag(param) is None:
            get_metadata(param).trainable = True
    return updates
