"""Gradient clipping. NaN and infinity remain non-finite, so the finiteness check of each step still detects them."""

from collections.abc import Iterable

import numpy as np
import pytensor.tensor as T
from pytensor.tensor import TensorVariable

from nnlib._utils.validation import check_positive
from nnlib.metadata import get_metadata
from nnlib.ops.compiler_hints import sum_squares
from nnlib.ops.graph_utils import to_float_tensor
from nnlib.ops.sparse_gradients import get_sparse_gradient
from nnlib.optimizers.updates import to_variable_list


class _Gradient:
    """The stored values of a gradient: the indexed rows of a sparse gradient, or all elements of a dense one."""

    def __init__(self, grad: TensorVariable) -> None:
        grad = to_float_tensor(grad)
        self.sparse = get_sparse_gradient(grad)
        self.values = self.sparse.values if self.sparse else grad

    def replace_values(self, values: TensorVariable) -> TensorVariable:
        values = values.astype(self.values.dtype)
        return self.sparse.to_dense(values) if self.sparse else values


def clip_by_global_norm(
    grads: Iterable[TensorVariable], clip_norm: float
) -> tuple[list[TensorVariable], TensorVariable]:
    """Scale gradients so that their joint L2 norm is at most `clip_norm`::

        norm = √(Σ g²), over all elements of all gradients
        g ← g · clip_norm / max(norm, clip_norm)

    Parameters
    ----------
    grads : list of tensors
        The gradients, of any shapes.
    clip_norm : float
        The positive maximum of the norm.

    Returns
    -------
    grads : list of tensors
        The scaled gradients.
    norm : scalar tensor
        The norm before scaling.

    Examples
    --------
    >>> grads, norm = clip_by_global_norm([T.constant([3.0, 4.0])], 1.0)
    >>> nnlib.function([], [grads[0], norm])()
    [array([0.6, 0.8]), array(5.)]
    """
    clip_norm = check_positive("clip_norm", clip_norm)
    gradients = [_Gradient(grad) for grad in to_variable_list("grads", grads)]
    norm = T.sqrt(sum(sum_squares(gradient.values) for gradient in gradients))
    scale = T.switch(T.isinf(norm), np.nan, clip_norm / T.maximum(norm, clip_norm))
    clipped = [gradient.replace_values(gradient.values * scale) for gradient in gradients]
    for grad in clipped:
        get_metadata(grad).squared_norm_bound = (grad, T.square(norm * scale))  # update rules reuse this squared norm
    return clipped, norm


def clip_by_value(grads: Iterable[TensorVariable], limit: float) -> list[TensorVariable]:
    """Clip every finite element of every gradient to [-limit, limit].

    Parameters
    ----------
    grads : list of tensors
        The gradients, of any shapes.
    limit : float
        The positive maximum of an element's absolute value.

    Returns
    -------
    list of tensors
        The clipped gradients.

    Examples
    --------
    >>> nnlib.function([], clip_by_value([T.constant([-3.0, 0.5])], 1.0))()
    [array([-1. ,  0.5])]
    """
    limit = check_positive("limit", limit)

    def clip_elements(g: TensorVariable) -> TensorVariable:
        return T.switch((abs(g) > limit) & ~T.isinf(g), T.sign(g) * limit, g)

    return [
        gradient.replace_values(clip_elements(gradient.values))
        for gradient in map(_Gradient, to_variable_list("grads", grads))
    ]
