"""Full-batch minimization of a cost graph with L-BFGS."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import numpy as np
import pytensor.tensor as T
from numpy.typing import ArrayLike, NDArray
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.validation import check_int, check_non_negative
from nnlib.metadata import get_metadata
from nnlib.optimizers.line_search import Evaluation
from nnlib.optimizers.quasi_newton import iter_lbfgs_steps
from nnlib.optimizers.updates import pair_gradients, to_variable_list
from nnlib.runtime import function
from nnlib.variables import get_trainable_flag, get_value_shape

type StopReason = Literal["gradient_tolerance", "line_search", "max_iterations"]


class MinimizationResult(NamedTuple):
    """The result of `minimize_lbfgs`, whose docstring describes the fields."""

    cost: float
    gradient_norm: float
    stop_reason: StopReason
    costs: list[float]
    evaluation_count: int


def _flatten_arrays(arrays: Iterable[NDArray]) -> NDArray:
    return np.concatenate([array.ravel() for array in arrays], dtype=np.float64)


def _build_gradients(cost: Tensor, params: Iterable[SharedVariable]) -> dict[SharedVariable, Tensor]:
    """Return the gradient of each trainable parameter in `params`, with zeros in an embedding's padding row."""
    params = [param for param in to_variable_list("params", params) if get_trainable_flag(param) is not False]
    gradients = pair_gradients(params, T.grad(cost, params))
    for param, gradient in gradients.items():
        if (frozen_row := get_metadata(param).frozen_row) is not None:
            gradients[param] = gradient[frozen_row].set(0)
    return gradients


class _CompiledCost:
    """The cost and its gradient as functions of one vector, which is the concatenation of the parameters."""

    def __init__(
        self,
        cost: Tensor,
        params: Iterable[SharedVariable],
        inputs: Mapping[Tensor, ArrayLike],
        training: bool,
        device: str | None,
        precision: str | None,
    ) -> None:
        gradients = _build_gradients(cost, params)
        self.params = list(gradients)
        self.evaluation_count = 0
        outputs = [cost, *gradients.values()]
        self._function = function(list(inputs), outputs, training=training, device=device, precision=precision)
        if state := [*self._function.updated_variables, *self._function.spec.generators]:
            raise ValueError(
                f"The line search requires a deterministic cost without state, but each evaluation updates {state}. "
                "Pass training=False to disable dropout and batch statistics, and pass other random values in inputs."
            )
        pairs = zip(self._function.converters, inputs.values(), strict=True)
        self._input_values = [converter.convert_value(value) for converter, value in pairs]

    def get_point(self) -> NDArray:
        return _flatten_arrays(param.get_value() for param in self.params)

    def set_point(self, point: NDArray) -> None:
        shapes = [get_value_shape(param) for param in self.params]
        parts = np.split(point, np.cumsum([np.prod(shape, dtype=int) for shape in shapes[:-1]], dtype=int))
        for param, shape, part in zip(self.params, shapes, parts, strict=True):
            param.set_value(part.reshape(shape).astype(param.dtype), borrow=True)

    def evaluate_point(self, point: NDArray) -> Evaluation:
        self.set_point(point)
        cost, *gradients = self._function(*self._input_values)
        self.evaluation_count += 1
        return Evaluation(point, float(cost), _flatten_arrays(gradients))


def minimize_lbfgs(
    cost: Tensor,
    params: Iterable[SharedVariable],
    inputs: Mapping[Tensor, ArrayLike] | None = None,
    *,
    max_iterations: int = 1000,
    gradient_tolerance: float = 1e-7,
    history_size: int = 10,
    training: bool = True,
    device: str | None = None,
    precision: str | None = None,
) -> MinimizationResult:
    """Minimize `cost` with L-BFGS and a strong Wolfe line search, and store the solution in `params`.

    Every iteration decreases the cost. After an exception or Ctrl-C, `params` have the values of the last completed
    iteration.

    Parameters
    ----------
    cost : scalar tensor
        A deterministic, differentiable function of `params` and `inputs`.
    params : list of shared variables
        The parameters, whose current values are the starting point. Frozen parameters do not change.
    inputs : dict from tensor to array, optional
        The value of each symbolic input of `cost`. Every evaluation uses all of the data.
    max_iterations : int
        The maximum number of iterations, each of which evaluates `cost` at least once.
    gradient_tolerance : float
        The iteration stops when no element of the gradient has a larger absolute value.
    history_size : int
        The number of iterations from which the inverse Hessian is estimated. Each takes 16 bytes per parameter element.
    training : bool
        False evaluates `cost` in inference mode. It is required if `cost` has dropout or batch statistics.
    device, precision : str, optional
        As for `nnlib.function`.

    Returns
    -------
    MinimizationResult
        A named tuple with these fields:

        - `cost`: the final cost.
        - `gradient_norm`: the largest absolute value in the final gradient.
        - `stop_reason`: "gradient_tolerance", "max_iterations", or "line_search" if no lower cost was found, which is
          usual at a minimum in float32.
        - `costs`: the initial cost, followed by the cost after each iteration.
        - `evaluation_count`: the number of evaluations of the cost and its gradient.

    Examples
    --------
    >>> w, target = nnlib.shared([0.0, 0.0]), T.fvector()
    >>> result = minimize_lbfgs(((w - target) ** 2).sum(), [w], {target: [3, -4]})
    >>> w.get_value().round(3)
    array([ 3., -4.], dtype=float32)
    """
    if not isinstance(cost, Tensor) or cost.ndim:
        raise TypeError(
            f"cost must be a scalar tensor, such as model.cost(x, y), but is {getattr(cost, 'type', cost)!r}. "
            "minimize_lbfgs is not an update rule, so call it instead of fit."
        )
    if not isinstance(inputs, Mapping | None):
        raise TypeError(f"inputs must be a dict such as {{x: X, y: Y}}, but has the type {type(inputs).__name__}.")
    max_iterations = check_int("max_iterations", max_iterations)
    gradient_tolerance = check_non_negative("gradient_tolerance", gradient_tolerance)
    history_size = check_int("history_size", history_size)
    compiled = _CompiledCost(cost, params, inputs or {}, training, device, precision)
    current = compiled.evaluate_point(compiled.get_point())
    if not current.is_finite:
        raise FloatingPointError(
            f"The initial cost and gradient must be finite, but the cost is {current.cost} and the gradient norm is "
            f"{current.gradient_norm}. Check inputs and the initial values of params."
        )

    costs = [current.cost]
    steps = iter_lbfgs_steps(compiled.evaluate_point, current, history_size)
    stop_reason: StopReason = "gradient_tolerance"
    try:
        with np.errstate(all="ignore"):  # the line search rejects non-finite values
            while current.gradient_norm > gradient_tolerance:
                if len(costs) > max_iterations:
                    stop_reason = "max_iterations"
                    break
                if (result := next(steps, None)) is None:
                    stop_reason = "line_search"
                    break
                current = result
                costs.append(current.cost)
    finally:
        compiled.set_point(current.point)
    return MinimizationResult(current.cost, current.gradient_norm, stop_reason, costs, compiled.evaluation_count)
