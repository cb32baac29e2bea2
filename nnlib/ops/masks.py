"""Padding masks, which are 1 at the positions of a batch that contain data and 0 at padding."""

from collections.abc import Sequence

import pytensor.tensor as T
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply
from pytensor.tensor import TensorVariable

from nnlib._utils.types import TensorLike
from nnlib.ops.assertions import assert_condition, assert_shape, assert_values, get_shape
from nnlib.ops.compiler_hints import InlinedOp
from nnlib.ops.graph_utils import apply_op


def to_mask(mask: TensorLike, x: TensorVariable, axes: int) -> TensorVariable:
    """Return `mask` as booleans, asserting that its shape is `x.shape[:axes]`."""
    mask = T.as_tensor_variable(mask)
    message = f"A mask of shape {{}} does not match the first {axes} axes of an array of shape {{}}."
    mask = assert_shape(mask, get_shape(x)[:axes], message, mask, x)
    if mask.dtype == "bool":
        return mask
    return T.neq(
        assert_values(mask, T.eq(mask, 0) | T.eq(mask, 1), "A mask must contain only 0 and 1, but contains {}."), 0
    )


def to_leading_mask(mask: TensorLike | None, x: TensorVariable) -> TensorVariable | None:
    """Return `mask` as booleans, asserting that its shape is a prefix of the shape of `x`.

    Return None if `mask` is None. `mask` must not include the last (feature) axis.
    """
    return None if mask is None else to_mask(mask, x, min(T.as_tensor_variable(mask).ndim, x.ndim - 1))


def left_align(x: TensorVariable, mask: TensorVariable) -> TensorVariable:
    """Stably partition each row of `x`, of shape (batch, time, ...), so that unmasked steps precede masked steps."""
    rank = mask.astype("int64").cumsum(axis=1)
    indices = T.switch(mask, rank - 1, mask.sum(axis=1, keepdims=True) + T.arange(mask.shape[1]) - rank)
    return T.zeros_like(x)[T.arange(x.shape[0])[:, None], indices].inc(x)


def left_align_mask(mask: TensorVariable) -> TensorVariable:
    """Return the mask for the result of `left_align(x, mask)`."""
    return T.arange(mask.shape[1]) < mask.sum(axis=1, keepdims=True)


def apply_mask(x: TensorVariable, mask: TensorVariable | None) -> TensorVariable:
    """Return `x` with zeros where `mask` is false, including at NaN elements."""
    if mask is None:
        return x
    return T.switch(T.shape_padright(mask, x.ndim - mask.ndim), x, T.zeros((), x.dtype))


class SelectStep(InlinedOp):
    """Select the step of each sequence at which `one_hot` is true, or zeros if that row of `one_hot` is all false."""

    def build_inner_graph(self, x: TensorVariable, one_hot: TensorVariable) -> list[TensorVariable]:
        return [apply_mask(x, one_hot).sum(axis=1)]

    def pullback(
        self, inputs: Sequence[TensorVariable], outputs: Sequence[TensorVariable], grads: Sequence[TensorVariable]
    ) -> list[TensorVariable]:
        return [T.specify_shape(apply_mask(grads[0][:, None], inputs[1]), inputs[0].type.shape), disconnected_type()]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False]]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        batch_size, _, feature_count = shapes[0]
        return [(batch_size, feature_count)]


def select_step(x: TensorVariable, one_hot: TensorVariable) -> TensorVariable:
    """Apply `SelectStep` to `x` of shape (batch, time, features) and a boolean `one_hot` of shape (batch, time)."""
    return T.specify_shape(apply_op(SelectStep, [x, one_hot])[0], x.type.shape[::2])


def assert_has_rows(result: TensorVariable, batch: TensorVariable) -> TensorVariable:
    """Return `result` with a run-time assertion that `batch` is a scalar or has at least one row."""
    if batch.ndim == 0:
        return result
    return assert_condition(result, batch.shape[0] > 0, "A batch of shape {} has no rows.", batch.shape)


def count_unmasked(values: TensorVariable, mask: TensorVariable | None) -> TensorVariable:
    """Return the number of elements of `values` where the boolean `mask` is true, clamped to a minimum of 1."""
    count = values.size if mask is None else mask.sum() * T.prod(values.shape[mask.ndim :])
    return T.maximum(assert_has_rows(count, values), 1)


def compute_masked_mean(values: TensorVariable, mask: TensorVariable | None) -> TensorVariable:
    """Return the mean of `values` where the boolean `mask` is true, or 0 if `mask` is all false."""
    return apply_mask(values, mask).sum() / count_unmasked(values, mask).astype(values.dtype)
