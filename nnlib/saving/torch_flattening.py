"""Detecting reshapes whose element order differs between PyTorch and nnlib.

PyTorch flattens an image channel by channel, and nnlib pixel by pixel. A weight that reads or writes such a vector has
the same shape in both orders, so the difference is detectable only in the model's graph.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import pytensor.tensor as T
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape as ReshapeOp

from nnlib._utils.nest import flatten_with_keys
from nnlib.layers import (
    Dense,
    Dropout,
    Embedding,
    GlobalAveragePool,
    GlobalMaxPool,
    Layer,
    Logistic,
    MultiHeadAttention,
    Recurrent,
    Reshape,
)
from nnlib.layers.convolution import ConvolutionLayer
from nnlib.layers.normalization import Norm
from nnlib.layers.sliding_window import SlidingWindowLayer

_PROJECTIONS = ConvolutionLayer | Dense | Logistic | Recurrent | MultiHeadAttention | Embedding
_GLOBAL_POOLS = GlobalAveragePool | GlobalMaxPool
#: The layers whose effect on the feature axis is known. The graph of any other layer is inspected.
_KNOWN_LAYERS = _PROJECTIONS | _GLOBAL_POOLS | SlidingWindowLayer | Reshape | Norm | Dropout
_RESHAPE_OPS = ReshapeOp | JoinDims | SplitDims
_MAX_INPUT_RANK = 5


class LayerCall(NamedTuple):
    layer: Any
    input: Variable


def check_flattening(models: Sequence[tuple[Layer, Sequence[Layer]]]) -> None:
    """Raise if a reshape merges or splits a convolution's channels in an unspecified order."""
    all_leaves = [layer for _, leaves in models for layer in leaves]
    if not any(isinstance(layer, SlidingWindowLayer) for layer in all_leaves):
        return
    traces = [_trace_model(model, leaves) for model, leaves in models if len(leaves) > 1]
    for calls, outputs in filter(None, traces):
        consumers = [call for call in calls.values() if isinstance(call.layer, _PROJECTIONS)]
        for consumer, variable in [*consumers, *((None, output) for output in outputs)]:
            for producer in _find_reshaped_producers(variable, calls):
                _check_reshape_between(producer, consumer)
    if len(models) > 1 or None in traces:
        _check_layer_order(all_leaves)


def _check_reshape_between(producer: Any, consumer: Any) -> None:
    """Raise if a reshape between `producer` and `consumer` changes the feature axis of an image.

    `producer` is None for the model input, and `consumer` is None for the model output.
    """
    channel_count: float
    if isinstance(producer, ConvolutionLayer):
        channel_count = producer.n_out
        is_preserved = _get_feature_count(consumer, "n_in") == channel_count
    elif isinstance(consumer, ConvolutionLayer):
        channel_count = consumer.n_in
        is_preserved = _get_feature_count(producer, "n_out") == channel_count
    # `producer` is a pooling layer, whose channel count is unknown.
    elif isinstance(producer, SlidingWindowLayer) and consumer is not None:
        channel_count = math.inf
        is_preserved = False
    else:
        return
    if channel_count > 1 and not is_preserved:
        raise ValueError(
            f"The model reshapes between {producer or 'its input'} and {consumer or 'its output'} without stating the "
            "order, and PyTorch flattens an image channel by channel. Use Flatten or Reshape with channels_first=True, "
            "or with False where NumPy's order is correct."
        )


def _get_feature_count(layer: Any, attribute: str) -> int | None:
    return getattr(layer, attribute, getattr(layer, "dim", None))


def _check_layer_order(leaves: Sequence[Layer]) -> None:
    """Check each convolution in `leaves` against the next `Dense` layer, unless a layer specifies the channel order."""
    if any(isinstance(layer, _GLOBAL_POOLS) or _has_explicit_order(layer) for layer in leaves):
        return
    for producer, consumer in pairwise(layer for layer in leaves if isinstance(layer, _PROJECTIONS)):
        if isinstance(producer, ConvolutionLayer) and isinstance(consumer, Dense | Logistic):
            _check_reshape_between(producer, consumer)


def _has_explicit_order(layer: Layer) -> bool:
    return isinstance(layer, Reshape) and layer.channels_first is not None


def _trace_model(model: Layer, leaves: Sequence[Layer]) -> tuple[dict[Variable, LayerCall], list[Variable]] | None:
    """Return the call that computed each known layer's output, and the model's outputs.

    `model` does not declare its input shape, so each rank up to `_MAX_INPUT_RANK` is tried. The result is None if
    `model` raises for every rank.
    """
    dtype = "int32" if any(isinstance(layer, Embedding) for layer in leaves) else "float32"
    for rank in range(2, _MAX_INPUT_RANK + 1):
        with _record_calls(leaves) as calls, suppress(Exception):  # a user's `apply` may raise any exception
            outputs = model(T.tensor(dtype=dtype, shape=[None] * rank))
            return calls, list(flatten_with_keys(outputs).values())
    return None


@contextmanager
def _record_calls(leaves: Sequence[Layer]) -> Iterator[dict[Variable, LayerCall]]:
    """Shadow the methods of the `_KNOWN_LAYERS` in `leaves` with wrappers that record each call, keyed by output."""
    calls: dict[Variable, LayerCall] = {}

    def record_call(layer: Layer, method: Callable, x: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(x, *args, **kwargs)
        output = result[0] if isinstance(result, tuple) else result
        if output is not x:
            calls[output] = LayerCall(layer, x)
        return result

    wrappers = [
        (layer, name, partial(record_call, layer, getattr(layer, name)))
        for layer in leaves
        for name in ("apply", "unroll", "step", "_apply_affine")
        if isinstance(layer, _KNOWN_LAYERS) and hasattr(layer, name) and name not in vars(layer)
    ]
    for layer, name, wrapper in wrappers:
        vars(layer)[name] = wrapper
    try:
        yield calls
    finally:
        for layer, name, _ in wrappers:
            vars(layer).pop(name, None)


def _find_reshaped_producers(start: Variable, calls: dict[Variable, LayerCall]) -> Iterator[Any]:
    """Yield each projection or pooling layer that is connected to `start` by a reshape of unspecified order.

    None denotes the model input.
    """
    stack = [(start, False)]
    visited = set()
    while stack:
        state = variable, is_reshaped = stack.pop()
        if state in visited:
            continue
        visited.add(state)
        node = variable.owner
        if variable in calls:
            layer, layer_input = calls[variable]
            if isinstance(layer, _PROJECTIONS):
                if is_reshaped:
                    yield layer
            elif not (isinstance(layer, _GLOBAL_POOLS) or _has_explicit_order(layer)):
                is_reshape = isinstance(layer, Reshape)
                if is_reshape and layer_input.owner is None:
                    yield None
                elif is_reshaped and isinstance(layer, SlidingWindowLayer) and not _has_projection(layer_input, calls):
                    yield layer
                stack.append((layer_input, is_reshaped or is_reshape))
        elif node and isinstance(node.op, _RESHAPE_OPS):
            stack.append((node.inputs[0], True))
        elif node and not _converts_channel_order(node.op, is_reshaped):
            stack += [(x, is_reshaped) for x in node.inputs if getattr(x.type, "dtype", "").startswith("float")]


def _has_projection(variable: Variable, calls: dict[Variable, LayerCall]) -> bool:
    return any(x in calls and isinstance(calls[x].layer, _PROJECTIONS) for x in ancestors([variable]))


def _converts_channel_order(op: Any, precedes_reshape: bool) -> bool:
    """Return whether `op` moves the last axis to axis 1 if `precedes_reshape`, or otherwise axis 1 to the last axis."""
    if not isinstance(op, DimShuffle) or len(op.new_order) < 3:
        return False
    last_axis = len(op.new_order) - 1
    expected = [0, last_axis, *range(1, last_axis)] if precedes_reshape else [0, *range(2, last_axis + 1), 1]
    return list(op.new_order) == expected
