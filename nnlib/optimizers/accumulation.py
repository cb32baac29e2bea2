"""Gradient accumulation, for batches that exceed memory, and moving averages of weights."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pytensor.tensor as T
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.types import TensorLike
from nnlib._utils.validation import check_positive_fraction
from nnlib.metadata import get_metadata
from nnlib.ops.sparse_gradients import find_embedding_matrices
from nnlib.optimizers.updates import pair_gradients, to_variable_list
from nnlib.variables import get_value_shape, shared


class Accumulated(NamedTuple):
    """The result of `accumulated`."""

    add: dict[SharedVariable, Tensor]
    grads: list[Tensor]
    reset: dict[SharedVariable, Tensor]


def accumulated(params: Iterable[Tensor], grads: Iterable[Tensor], weight: TensorLike = 1.0) -> Accumulated:
    """Accumulate gradients over calls of one function, so that another function can apply their weighted mean::

        mean = Σ weight · g / Σ weight

    Parameters
    ----------
    params : list of shared variables
        The parameters to update.
    grads : list of tensors
        The gradient of each parameter, in the parameter's shape.
    weight : float or scalar tensor
        The weight of the current batch in the mean, such as its row count.

    Returns
    -------
    add : dict
        The updates that add the current gradients to the sums.
    grads : list of tensors
        The mean gradient of each parameter, to pass to an update rule.
    reset : dict
        The updates that set the sums to zero. All three are fields of a named tuple.

    Examples
    --------
    >>> from nnlib.optimizers import sgd
    >>> w, x = nnlib.shared(0.0), T.fscalar()
    >>> sums = accumulated([w], [T.grad(w * x, w)])
    >>> add = nnlib.function([x], updates=sums.add, training=True)
    >>> update = nnlib.function([], updates=sgd([w], sums.grads, learning_rate=1) | sums.reset)
    >>> add(1), add(5), update(), float(w.get_value())
    ([], [], [], -3.0)
    """
    params = to_variable_list("params", params)
    gradients = pair_gradients(params, grads)
    batch_weight = T.as_tensor_variable(weight)
    embedding_matrices = find_embedding_matrices(gradients.values())
    total_weight = shared(0.0, "summed weight", trainable=False)
    add = {total_weight: total_weight + batch_weight.astype(total_weight.dtype)}
    means = {}
    for param, grad in gradients.items():
        accumulator = shared(np.zeros(get_value_shape(param), param.dtype), f"{param.name}.summed", trainable=False)
        if param in embedding_matrices:
            get_metadata(accumulator).embedding_matrix = param
        add[accumulator] = accumulator + batch_weight.astype(param.dtype) * grad
        means[param] = accumulator / T.switch(total_weight > 0, total_weight, 1)
    return Accumulated(
        add, [means[param] for param in params], {accumulator: T.zeros_like(accumulator) for accumulator in add}
    )


def averaged(
    params: Iterable[Tensor], updates: Mapping[SharedVariable, Tensor], decay: float = 0.999
) -> tuple[dict[SharedVariable, SharedVariable], dict[SharedVariable, Tensor]]:
    """Track a bias-corrected exponential moving average of each parameter.

    The initial value of a parameter has no weight. With `p[i]` its value after step `i`, after step `t`::

        average = Σ decay^(t - i) · p[i] / Σ decay^(t - i)

    Parameters
    ----------
    params : list of shared variables
        The parameters to average. Parameters that are not keys of `updates` are skipped.
    updates : dict
        The result of an update rule.
    decay : float in (0, 1]
        The decay rate. 1 computes the arithmetic mean (Polyak and Juditsky, 1992).

    Returns
    -------
    averages : dict
        For each parameter, a shared variable of the same shape that stores the average.
    average_updates : dict
        The updates of `averages`, to merge with `updates`.

    Examples
    --------
    >>> w = nnlib.shared(0.0)
    >>> updates = {w: w + 1}
    >>> averages, average_updates = averaged([w], updates, decay=1)
    >>> step = nnlib.function([], updates=updates | average_updates)
    >>> _ = step(), step(), step()
    >>> float(averages[w].get_value())
    2.0
    """
    decay = check_positive_fraction("The moving average's decay", decay)
    total_weight = shared(np.float64(0), "averaged steps", trainable=False)
    averages = {}
    average_updates: dict[SharedVariable, Tensor] = {total_weight: decay * total_weight + 1}
    for param in filter(updates.__contains__, to_variable_list("params", params)):
        averages[param] = mean = shared(param.get_value(), f"{param.name}.average", trainable=False)
        average_updates[mean] = mean + (updates[param] - mean) / average_updates[total_weight].astype(param.dtype)
    return averages, average_updates
