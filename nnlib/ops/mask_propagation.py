"""Inferring the mask of a model's output from metadata that its layers record."""

from collections.abc import Iterator, Mapping
from typing import Any

from pytensor.graph.traversal import walk
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.special import Softmax

from nnlib._utils.types import Shape
from nnlib.metadata import Head, get_metadata
from nnlib.ops.masks import left_align, left_align_mask, to_mask

UNKNOWN_MASK: Any = object()


def mark_feature_axis(x: Tensor) -> Tensor:
    """Return `x`, with `has_features` set in its metadata to indicate that its last axis is a feature axis."""
    get_metadata(x).has_features = True
    return x


def mark_affine_output(x: Tensor) -> Tensor:
    """Return `x`, with `is_affine_output` set in its metadata, so that costs interpret `x` as logits."""
    get_metadata(x).is_affine_output = True
    return mark_feature_axis(x)


def set_output_mask(output: Any, input_mask: Any, output_mask: Tensor | None) -> Any:
    """Record that the layer that computed `output` maps `input_mask` to `output_mask`. Return `output`."""
    if isinstance(input_mask, Tensor) and isinstance(output, Tensor):
        metadata = get_metadata(output)
        metadata.output_masks = {**metadata.output_masks, input_mask: output_mask}
        if output_mask is not None and output_mask is not input_mask:
            get_metadata(output_mask).source_masks |= {input_mask, *get_metadata(input_mask).source_masks}
    return output


def set_layer_input(output: Any, x: Any) -> Any:
    """Record that a layer computed `output` from `x` without a mask. Return `output`."""
    if isinstance(x, Tensor) and isinstance(output, Tensor) and output is not x:
        get_metadata(output).layer_input = x
    return output


def _iter_elementwise_ancestors(x: Tensor) -> Iterator[Tensor]:
    """Yield `x`, and then its ancestors through position-wise operations, in breadth-first order."""
    queue = [x]
    visited = {x}
    for variable in queue:
        yield variable
        keeps_axes = variable.owner and isinstance(variable.owner.op, Elemwise | Softmax | SpecifyShape | CheckAndRaise)
        for source in [*(variable.owner.inputs if keeps_axes else ()), get_metadata(variable).layer_input]:
            if (
                isinstance(source, Tensor)
                and source not in visited
                and source.broadcastable[:-1] == x.broadcastable[:-1]
            ):
                queue.append(source)
                visited.add(source)


def has_features(x: Tensor) -> bool:
    return any(get_metadata(variable).has_features for variable in _iter_elementwise_ancestors(x))


def infer_output_mask(output: Tensor, mask: Tensor) -> Any:
    """Return the mask of `output` for the input mask `mask`: a tensor, None after pooling, or `UNKNOWN_MASK`."""
    for variable in _iter_elementwise_ancestors(output):
        for input_mask, output_mask in reversed(list(get_metadata(variable).output_masks.items())):
            if input_mask is mask or mask in get_metadata(input_mask).source_masks:
                return output_mask
    return UNKNOWN_MASK


def infer_target_mask(
    output: Tensor,
    targets: Tensor,
    masks: list[Tensor],
    shapes: Mapping[Tensor, Shape],
    head: Head | None,
    is_strict: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return `targets`, aligned with `output`, and the target mask, inferred from the model's input `masks`.

    `shapes` maps `targets` and each mask to the shape of its data. If `is_strict`, raise `ValueError` instead of using
    a mask that matches `targets` only by shape.
    """
    if head and head.mask is not None and not get_metadata(head.mask).source_masks:
        return targets, head.mask
    if head and output.ndim < head.logits.ndim:  # `output` contains decoded ids, at the positions of the logits
        output = head.logits
    # An `output` of shape (batch, features) has no time axis.
    if output.ndim == targets.ndim == 2 and has_features(output):
        masks = [mask for mask in masks if mask.ndim == 1]
    matching_masks = [mask for mask in masks if shapes[targets][: mask.ndim] == shapes[mask]]
    for mask in masks:
        output_mask = infer_output_mask(output, mask) if mask.ndim == 1 or output.ndim > mask.ndim else UNKNOWN_MASK
        if output_mask is UNKNOWN_MASK:
            continue
        if output_mask in (mask, None) or mask not in matching_masks:
            return targets, output_mask
        mask = to_mask(mask, targets, 2)  # a layer has left-aligned the sequences without changing their length
        return left_align(targets, mask), output_mask & left_align_mask(mask)
    if matching_masks and is_strict and (len(matching_masks) > 1 or matching_masks[0].ndim > 1):
        raise ValueError(
            f"It is unclear whether {matching_masks[0]} marks the padding of the targets too. Pass the targets' mask, "
            "which may be all ones, to the model's last layer, or give the model a method cost(x, y, mask)."
        )
    return targets, matching_masks[0] if len(matching_masks) == 1 else None


def mask_after(x: Any, output: Any, mask: Any) -> Any:
    """Return the mask of a layer's output.

    Parameters
    ----------
    x : tensor
        The layer's input, of shape (batch, time) for ids or (batch, time, features).
    output : tensor
        The result of `layer(x, mask)`.
    mask : tensor of shape (batch, time), or None
        The mask of `x`.

    Returns
    -------
    tensor or None
        A new mask if the layer changes the sequence length, `mask` if `output` has the positions of `x`, and None if
        the layer pools over the time axis.

    Examples
    --------
    >>> x, mask = T.ftensor3(), T.matrix(dtype="bool")
    >>> mask_after(x, nnlib.layers.Dense(3, 2)(x, mask), mask) is mask
    True
    >>> mask_after(x, nnlib.layers.GlobalAveragePool()(x, mask), mask) is None
    True
    """
    if not all(isinstance(part, Tensor) for part in (x, output, mask)) or mask.ndim == 1:
        return mask
    if output.ndim > mask.ndim:
        return mask if (inferred_mask := infer_output_mask(output, mask)) is UNKNOWN_MASK else inferred_mask
    return mask if output.ndim == x.ndim == mask.ndim and not output.dtype.startswith("float") else None


def is_bidirectional_output(x: Tensor) -> bool:
    """Return whether `x` is the output of a bidirectional layer, or an element-wise function of such an output."""

    def get_elementwise_inputs(variable: Tensor) -> list[Tensor]:
        is_elementwise = variable.owner and isinstance(variable.owner.op, Elemwise | SpecifyShape | CheckAndRaise)
        return variable.owner.inputs if is_elementwise else []

    return any(get_metadata(variable).is_bidirectional for variable in walk([x], get_elementwise_inputs))
