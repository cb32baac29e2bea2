"""Inference of whether a variable that is not a selection from a softmax or sigmoid may contain probabilities.

The result never changes the value of a cost. It only determines whether the cost raises an error that requires
`from_logits`.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

import numpy as np
import pytensor.scalar as scalar
from numpy.typing import NDArray
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.traversal import ancestors, toposort, walk
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Join
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax

from nnlib.metadata import get_metadata
from nnlib.ops.convolution import Convolution
from nnlib.ops.graph_utils import find_value_sources, get_scalar_op
from nnlib.ops.ranges import RangeSampler, Samples
from nnlib.ops.recurrence.loop import Recurrence


class Kind(IntEnum):
    """The category of a variable's values. By default, a node's output has the maximum kind of its inputs."""

    CONSTANT = 0  # a constant, or any non-float variable
    DATA = 1
    WEIGHT = 2  # a shared or random array, or a constant with negative elements
    PARAMETER = 3  # a trainable array that a layer registers
    BOUNDED_SCORE = 4  # a score in [-1, 1], such as the output of tanh
    SCORE = 5  # a projection by weights
    LOGARITHM = 6  # a score whose exponential is a probability
    EXPONENTIAL = 7
    PROBABILITY = 8
    AMBIGUOUS = 9  # probabilities combined with weights or scores; the result may be probabilities or logits


type Kinds = dict[Variable, Kind]

_SCORE_KINDS = (Kind.BOUNDED_SCORE, Kind.SCORE, Kind.LOGARITHM)
_UNIT_SUM_TOLERANCE = 0.05
_LOWER_BOUNDS = {Kind.BOUNDED_SCORE: -1, Kind.PROBABILITY: 0}


def _is_float(variable: Variable) -> bool:
    return str(getattr(variable.type, "dtype", "")).startswith("float")


def _classify_leaf(variable: Variable) -> Kind:
    if not _is_float(variable):
        return Kind.CONSTANT
    if isinstance(variable, Constant):
        return Kind.WEIGHT if variable.data.size > 1 and (variable.data < 0).any() else Kind.CONSTANT
    if isinstance(variable, SharedVariable) and variable.ndim:
        metadata = get_metadata(variable)
        is_parameter = metadata.in_layer and (metadata.trainable is not False or metadata.frozen)
        return Kind.PARAMETER if is_parameter else Kind.WEIGHT
    return Kind.DATA


def _combine_kinds(kinds: Sequence[Kind]) -> Kind:
    is_ambiguous = Kind.PROBABILITY in kinds and any(Kind.WEIGHT <= kind < Kind.PROBABILITY for kind in kinds)
    return Kind.AMBIGUOUS if is_ambiguous else max(kinds, default=Kind.CONSTANT)


def _classify_elementwise(node: Apply, kinds: list[Kind], samples: Samples | None) -> Kind:
    op = get_scalar_op(node)
    if isinstance(op, scalar.Sigmoid) or (samples and samples.fills_unit_interval and max(kinds) > Kind.CONSTANT):
        return Kind.PROBABILITY
    if isinstance(op, scalar.Log | scalar.Log1p | scalar.Log2 | scalar.Log10):
        return Kind.LOGARITHM if kinds[0] >= Kind.EXPONENTIAL else Kind.SCORE
    if isinstance(op, scalar.Sign):
        return Kind.DATA
    if isinstance(op, scalar.Exp):
        return Kind.PROBABILITY if kinds[0] in (Kind.LOGARITHM, Kind.PROBABILITY) else Kind.EXPONENTIAL
    if isinstance(op, scalar.TrueDiv | scalar.Reciprocal) and kinds[-1] is Kind.EXPONENTIAL:
        # 1 / (1 + exp(-x)) and exp(x) / sum(exp(x)) are probabilities, but x / exp(log_temperature) is not.
        is_normalised = len(kinds) == 1 or kinds[0] in (Kind.CONSTANT, Kind.EXPONENTIAL)
        return Kind.PROBABILITY if is_normalised else kinds[0]
    if isinstance(op, scalar.TrueDiv) and kinds[0] in _SCORE_KINDS and all(node.inputs[1].broadcastable):
        return kinds[0]  # the divisor is a temperature
    if isinstance(op, scalar.Tanh) and kinds[0] < Kind.PROBABILITY:
        return Kind.BOUNDED_SCORE
    kind = _combine_kinds(kinds[1:] if isinstance(op, scalar.Switch | scalar.Second) else kinds)
    if samples and kind >= Kind.PROBABILITY and samples.is_signed_function and Kind.AMBIGUOUS not in kinds:
        return Kind.SCORE
    if samples and kind is Kind.BOUNDED_SCORE and (abs(samples.values) > 1).any():
        return Kind.SCORE
    if samples and kind is Kind.PARAMETER and not (samples.values < 0).any():
        return Kind.WEIGHT
    if kind is Kind.EXPONENTIAL and isinstance(op, scalar.Mul | scalar.Add | scalar.Sub):
        return max((each for each in kinds if each in _SCORE_KINDS), default=kind)
    return kind


def _may_be_normalised(probabilities: Variable, axis: int, kinds: Kinds) -> bool:
    """Return whether `probabilities` may sum to 1 along `axis`, like attention weights."""

    def get_axis_sources(pair: tuple[Variable, int]) -> list[tuple[Variable, int]]:
        variable, axis = pair
        node = variable.owner
        if isinstance(variable.owner_op, DimShuffle) and node.op.new_order[axis] != "x":
            return [(node.inputs[0], node.op.new_order[axis])]
        if get_scalar_op(node) is not None or (isinstance(variable.owner_op, Join) and node.op.axis != axis):
            return [(x, axis) for x in node.inputs if kinds.get(x) is Kind.PROBABILITY]
        return []

    def is_normalising(variable: Variable, axis: int) -> bool:
        node, op = variable.owner, get_scalar_op(variable.owner)
        if isinstance(variable.owner_op, Softmax):
            return axis in node.op.axis
        if isinstance(op, scalar.TrueDiv):
            return node.inputs[1].broadcastable[axis] and not all(node.inputs[1].broadcastable)
        # The analysis does not track the axis through other operations.
        return op is None and not isinstance(variable.owner_op, DimShuffle | Join)

    return any(is_normalising(*pair) for pair in walk([(probabilities, axis % probabilities.ndim)], get_axis_sources))


def _may_be_mixture(value: NDArray) -> bool:
    """Return whether `value` may be mixture weights or a transition matrix, which preserve distributions."""
    if value.ndim > 1 and not value.any():
        return False
    has_unit_sums = any(np.allclose(value.sum(axis=axis), 1, atol=_UNIT_SUM_TOLERANCE) for axis in range(value.ndim))
    return has_unit_sums or not (value < 0).any()


def _is_projection_weight(weight: Variable) -> bool:
    values = [x.get_value(borrow=True) for x in find_value_sources([weight]) if _classify_leaf(x) is Kind.PARAMETER]
    return not values or not all(map(_may_be_mixture, values))


def _classify_contraction(factors: Sequence[Variable], axes: Sequence[Sequence[int] | None], kinds: Kinds) -> Kind:
    """Return the kind of a sum of products of `factors`. `axes[i]` lists the summed axes of `factors[i]`.

    `axes[i]` is None if the summed axes are unknown.
    """
    factor_kinds = [kinds[factor] for factor in factors]
    if max(factor_kinds) < Kind.PROBABILITY:
        return Kind.SCORE if any(Kind.WEIGHT <= kind <= Kind.LOGARITHM for kind in factor_kinds) else max(factor_kinds)
    if any(kinds[factor] is Kind.PARAMETER and _is_projection_weight(factor) for factor in factors):
        return Kind.SCORE
    are_attention_weights = (
        summed is None or any(_may_be_normalised(factor, axis, kinds) for axis in summed)
        for factor, summed in zip(factors, axes, strict=True)
        if kinds[factor] is Kind.PROBABILITY
    )
    has_values = any(kind in _SCORE_KINDS for kind in factor_kinds)
    is_attention = has_values and Kind.AMBIGUOUS not in factor_kinds and any(are_attention_weights)
    return Kind.SCORE if is_attention else _combine_kinds(factor_kinds)


@lru_cache(maxsize=256)
def _classify_inner_outputs(op: Op, input_kinds: tuple[Kind, ...]) -> list[Kind]:
    return classify_outputs(op.inner_outputs, dict(zip(op.inner_inputs, input_kinds, strict=True)))


def classify_inner_inputs(op: Op, outer_kinds: list[Kind]) -> list[Kind]:
    """Return the kinds of the inner inputs of `op`. For a `Scan`, the state kinds are iterated to a fixed point."""
    if not isinstance(op, Scan):
        return outer_kinds
    mappings = op.get_oinp_iinp_iout_oout_mappings()
    kinds = [outer_kinds[mappings["outer_inp_from_inner_inp"][index]] for index in range(len(op.inner_inputs))]
    while True:
        output_kinds = _classify_inner_outputs(op, tuple(kinds))
        next_kinds = [
            max([kind, *(output_kinds[source] for source in mappings["inner_out_from_inner_inp"][index])])
            for index, kind in enumerate(kinds)
        ]
        if next_kinds == kinds:
            return kinds
        kinds = next_kinds


def _classify_scan(op: Scan, outer_kinds: list[Kind]) -> list[Kind]:
    output_kinds = _classify_inner_outputs(op, tuple(classify_inner_inputs(op, outer_kinds)))
    sources = op.get_oinp_iinp_iout_oout_mappings()["inner_out_from_outer_out"]
    return [max(output_kinds[source] for source in sources[index]) for index in range(len(sources))]


def _classify_node(node: Apply, known: Kinds, samples: Samples | None) -> list[Kind]:
    op, kinds = getattr(node.op, "core_op", node.op), [known[x] for x in node.inputs]
    if get_scalar_op(node) is not None:
        kind = _classify_elementwise(node, kinds, samples)
    elif isinstance(op, Softmax):
        kind = Kind.PROBABILITY
    elif isinstance(op, LogAddExp | LogSoftmax | LogSumExp):
        kind = Kind.LOGARITHM
    elif isinstance(op, Dot | Einsum | Convolution):
        axes = [[-1], [-2]] if isinstance(op, Dot) else [None] * len(kinds)
        kind = _classify_contraction(node.inputs, axes, known)
    elif isinstance(op, Sum) and kinds == [Kind.AMBIGUOUS] and _is_known_product(node.inputs[0], known):
        factors = node.inputs[0].owner.inputs
        kind = _classify_contraction(factors, [op.axis] * len(factors), known)
    elif isinstance(op, RandomVariable):
        kind = Kind.WEIGHT
    elif isinstance(op, Scan):
        return _classify_scan(op, kinds)
    elif isinstance(op, OpFromGraph):
        output_kinds = _classify_inner_outputs(op, tuple(kinds))
        is_cell = isinstance(op, Recurrence)  # a cell's sigmoids are gates, unless they are its output
        return [Kind.BOUNDED_SCORE if is_cell and kind is Kind.AMBIGUOUS else kind for kind in output_kinds]
    else:
        kind = _combine_kinds(kinds)
    return [kind] * len(node.outputs)


def _is_known_product(variable: Variable, kinds: Kinds) -> bool:
    return isinstance(get_scalar_op(variable.owner), scalar.Mul) and all(x in kinds for x in variable.owner.inputs)


def classify_outputs(outputs: Sequence[Variable], known: Kinds) -> list[Kind]:
    """Return the kind of each of `outputs`, given the `known` kinds.

    An output with a kind >= `Kind.PROBABILITY` may contain probabilities.
    """
    kinds = {x: Kind.SCORE for x in ancestors(outputs) if get_metadata(x).is_affine_output} | known
    sampler = RangeSampler()
    for node in toposort(outputs, blockers=list(kinds)):
        for x in node.inputs:
            if kinds.setdefault(x, _classify_leaf(x)) in _LOWER_BOUNDS:
                sampler.add_bounded_variable(x, _LOWER_BOUNDS[kinds[x]])
        has_floats = any(map(_is_float, node.outputs))
        with np.errstate(all="ignore"):
            samples = sampler.add_node(node) if has_floats or any(map(_is_float, node.inputs)) else None
        if has_floats:
            for output, kind in zip(node.outputs, _classify_node(node, kinds, samples), strict=True):
                kinds.setdefault(output, kind if _is_float(output) else Kind.CONSTANT)
    return [kinds.get(output, _classify_leaf(output)) for output in outputs]
