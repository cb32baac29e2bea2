"""Recovery of the logits of a softmax or sigmoid output that has only been indexed or rearranged."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as scalar
import pytensor.tensor as T
from pytensor.conditional import IfElse
from pytensor.gradient import DisconnectedGrad, ZeroGrad
from pytensor.graph import Apply, Constant
from pytensor.graph.traversal import walk
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.basic import Alloc, Join, Split
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import Repeat
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from scipy.special import logit

from nnlib._utils.validation import check_from_logits
from nnlib.ops.assertions import assert_condition
from nnlib.ops.graph_utils import get_scalar_op
from nnlib.ops.inferred_logits import FROM_LOGITS_HINT, mark_inferred_logits
from nnlib.ops.labels import compute_log_probabilities
from nnlib.ops.masks import SelectStep, select_step, to_mask
from nnlib.ops.provenance import Kind, classify_outputs

_INDEXING_OPS = (Subtensor, AdvancedSubtensor)
_REARRANGING_OPS = (*_INDEXING_OPS, Alloc, DimShuffle, JoinDims, Repeat, Reshape, SelectStep, Split, SplitDims)


class Activation(NamedTuple):
    """A function from logits to probabilities, with a predicate for its nodes."""

    name: str
    matches: Callable[[Apply], bool]


SIGMOID = Activation("sigmoid", lambda node: isinstance(get_scalar_op(node), scalar.Sigmoid))
SOFTMAX = Activation("softmax", lambda node: isinstance(node.op, Softmax))


def _is_identity(node: Apply) -> bool:
    if isinstance(get_scalar_op(node), scalar.Cast):
        return all(x.dtype.startswith("float") for x in (*node.inputs, *node.outputs))
    is_copy = isinstance(get_scalar_op(node), scalar.Identity)
    return is_copy or isinstance(node.op, CheckAndRaise | DisconnectedGrad | SpecifyShape | ZeroGrad)


def _get_data_indices(node: Apply | None) -> Sequence[int]:
    """Return the indices of the inputs whose elements `node` selects or rearranges, or () for any other node."""
    if node is None:
        return ()
    if isinstance(node.op, _REARRANGING_OPS) or _is_identity(node):
        return (0,)
    if isinstance(node.op, IfElse) or isinstance(get_scalar_op(node), scalar.Switch | scalar.Second):
        return range(1, len(node.inputs))
    return range(len(node.inputs)) if isinstance(node.op, Join) else ()


def _preserves_last_axis(node: Apply) -> bool:
    """Return whether `node` is guaranteed to preserve the vectors along the last axis of its inputs."""
    op, source, output = node.op, node.inputs[0], node.outputs[0]
    if isinstance(op, DimShuffle):
        return op.new_order[-1:] == (source.ndim - 1,)
    if isinstance(op, _INDEXING_OPS):
        has_boolean_index = any(getattr(index, "dtype", None) == "bool" for index in node.inputs[1:])
        return not has_boolean_index and (len(op.idx_list) < source.ndim or op.idx_list[-1] == slice(None))
    if isinstance(op, Reshape):
        return source.type.shape[-1:] == output.type.shape[-1:] != (None,)
    return _is_identity(node)


def _walk_selections(x: Tensor) -> list[Tensor]:
    return list(walk([x], lambda each: [each.owner.inputs[index] for index in _get_data_indices(each.owner)]))


def _trace_selections(x: Tensor, activation: Activation) -> list[Apply] | None:
    """Return the ancestor nodes of `x` if they only select from `activation` outputs and constants in [0, 1].

    Otherwise, return None.
    """
    variables = _walk_selections(x)
    for variable in variables:
        if isinstance(variable, Constant):
            if not ((variable.data >= 0) & (variable.data <= 1)).all():
                return None
        elif not variable.owner or not (activation.matches(variable.owner) or _get_data_indices(variable.owner)):
            return None
    nodes = [variable.owner for variable in variables if variable.owner]
    return nodes if any(map(activation.matches, nodes)) else None


def _transform_elements(x: Tensor, transform_activation: Callable[[Apply], Tensor], transform: Callable) -> Tensor:
    """Return `transform(x)` by transforming the sources of `x` and reapplying the selections that compute `x`."""

    @cache
    def rebuild_selection(variable: Tensor) -> Tensor:
        if isinstance(variable, Constant):
            with np.errstate(divide="ignore"):
                return T.constant(np.asarray(transform(variable.data.astype("float64")), x.dtype))
        node = variable.owner
        if not (indices := _get_data_indices(node)):
            return transform_activation(node)
        inputs = [rebuild_selection(source) if index in indices else source for index, source in enumerate(node.inputs)]
        if isinstance(node.op, SelectStep):  # `SelectStep` fills masked rows with the probability 0
            return T.switch(inputs[1].any(axis=1)[:, None], select_step(*inputs), np.asarray(-np.inf, x.dtype))
        return node.op.make_node(*inputs).outputs[variable.index]

    return rebuild_selection(x).astype(x.dtype)


def _get_activation_input(node: Apply) -> Tensor:
    return node.inputs[0].astype(node.outputs[0].dtype)


def _recover_softmax_logits(x: Tensor, nodes: Sequence[Apply]) -> Tensor:
    if _has_complete_distributions(nodes):
        return _transform_elements(x, _get_activation_input, np.log)
    # Log-probabilities are valid logits if the last axis still contains a complete distribution.
    return _transform_elements(x, lambda node: T.special.log_softmax(_get_activation_input(node), node.op.axis), np.log)


def _has_complete_distributions(nodes: Sequence[Apply]) -> bool:
    return all(
        node.op.axis == (node.inputs[0].ndim - 1,) if isinstance(node.op, Softmax) else _preserves_last_axis(node)
        for node in nodes
    )


def recover_logits(x: Tensor, activation: Activation) -> Tensor | None:
    """Return the logits of `x`, or None unless `x` only selects from outputs of `activation`."""
    if (nodes := _trace_selections(x, activation)) is None:
        return None
    return (
        _recover_softmax_logits(x, nodes)
        if activation is SOFTMAX
        else _transform_elements(x, _get_activation_input, logit)
    )


def find_activation_inputs(x: Tensor, activation: Activation) -> list[Tensor]:
    """Return the distinct inputs of the `activation` nodes from whose outputs `x` is selected."""
    nodes = _trace_selections(x, activation) or []
    return list(dict.fromkeys(node.inputs[0] for node in nodes if activation.matches(node)))


def get_narrowest_dtype(x: Tensor) -> str:
    """Return the lowest-precision dtype among the nodes that select the elements of `x`."""
    dtypes = (variable.dtype for variable in _walk_selections(x) if not isinstance(variable, Constant))
    return min(dtypes, key=lambda dtype: np.dtype(dtype).itemsize)


def assert_distributions(x: Tensor, mask: Any) -> Tensor:
    """Return `x`, asserting that each unmasked row sums to 1 if `x` may be an incomplete slice of a softmax."""
    nodes = _trace_selections(x, SOFTMAX)
    if nodes is None or _has_complete_distributions(nodes):
        return x
    sums = x.sum(axis=-1)
    is_invalid = abs(sums - 1) > (1e-2 if get_narrowest_dtype(x) == "float16" else 1e-4)
    if mask is not None:
        is_invalid &= to_mask(mask, x, x.ndim - 1)
    message = (
        "The class scores are selected from a softmax, but one row sums to {}, not 1. Keep all classes on the last "
        "axis and mask the padding, or pass from_logits=False to use these probabilities as they are."
    )
    return assert_condition(x, ~is_invalid, message, sums)


def resolve_scores(
    x: Tensor, from_logits: bool | None, activation: Activation, mask: Any = None
) -> tuple[Tensor | None, Tensor | None]:
    """Return the probabilities and the logits for `x`; either may be None. Raise if the kind of `x` is ambiguous.

    For a softmax, only the rows where `mask` is true must sum to 1.
    """
    check_from_logits(from_logits)
    if from_logits is not None:
        return (None, x) if from_logits else (x, None)
    probabilities = assert_distributions(x, mask) if activation is SOFTMAX else x
    if (logits := recover_logits(probabilities, activation)) is not None:
        return probabilities, logits
    if classify_outputs([x], {})[0] >= Kind.PROBABILITY:
        raise ValueError(
            "The scores are computed from a softmax, a sigmoid or another function with values in [0, 1], but are not "
            f"a selection from the output of a {activation.name}, so they could be probabilities or logits. "
            + FROM_LOGITS_HINT
        )
    return None, mark_inferred_logits(x)


def get_sampling_logits(x: Tensor) -> Tensor:
    """Return logits for the language model output `x`, which contains either probabilities or logits."""
    if (logits := recover_logits(x, SOFTMAX)) is not None:
        return logits
    (kind,) = classify_outputs([x], {})
    if kind is Kind.AMBIGUOUS:
        is_distribution = (x >= 0).all(axis=-1, keepdims=True) & (abs(x.sum(axis=-1, keepdims=True) - 1) < 1e-2)
        return T.switch(is_distribution, compute_log_probabilities(x), x)
    return compute_log_probabilities(x) if kind is Kind.PROBABILITY else x
