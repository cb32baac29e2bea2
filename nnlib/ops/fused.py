"""Base classes for an operation whose gradient is also a single operation, so that both can be lowered together."""

from collections.abc import Sequence
from typing import Any

from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph import Apply
from pytensor.tensor import TensorVariable as Tensor

from nnlib.ops.compiler_hints import UnfoldedOp
from nnlib.ops.graph_utils import get_cached_op, get_unsized_type, promote_dtype


class FusedGradient(UnfoldedOp):
    """The gradients of the operation `forward` with respect to its differentiable inputs.

    The inputs are the inputs of `forward`, its outputs, and the gradients of the outputs at `grad_indices`.
    """

    __props__ = ("forward", "grad_indices")
    forward: Any  # a `FusedOp`; each gradient class reads attributes that are specific to its `FusedOp` subclass
    grad_indices: tuple[int, ...]

    def split_inputs[Value](self, inputs: Sequence[Value]) -> tuple[list[Value], list[Value], list[Value]]:
        """Return the inputs of `forward`, its outputs, and the output gradients."""
        output_start = len(self.forward.input_types)
        grad_start = len(inputs) - len(self.grad_indices)
        return list(inputs[:output_start]), list(inputs[output_start:grad_start]), list(inputs[grad_start:])

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [shapes[index] for index in self.forward.get_differentiable_indices()]

    def get_row_axes(self, node: Apply) -> tuple[list, list]:
        input_axes, output_axes = self.forward.get_row_axes(node)
        grad_axes = [output_axes[index] for index in self.grad_indices]
        result_axes = [input_axes[index] for index in self.forward.get_differentiable_indices()]
        return [*input_axes, *output_axes, *grad_axes], result_axes


class FusedOp(UnfoldedOp):
    """An operation whose last `residual_count` outputs are intermediate values for its `gradient_type`."""

    gradient_type: type  # a subclass of FusedGradient
    residual_count: int

    def get_differentiable_indices(self) -> list[int]:
        return [index for index, x_type in enumerate(self.input_types) if x_type.dtype.startswith("float")]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        indices = self.get_differentiable_indices()
        return [[index in indices] * len(node.outputs) for index in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        grad_indices = tuple(index for index, grad in enumerate(grads) if not isinstance(grad.type, DisconnectedType))
        indices = self.get_differentiable_indices()
        # Only a higher-order derivative has a gradient for a residual output.
        if any(index >= len(outputs) - self.residual_count for index in grad_indices):
            input_grads = dict(enumerate(super().pullback(inputs, outputs, grads)))
        else:
            values = [*outputs, *(promote_dtype(grads[index], outputs[index].dtype) for index in grad_indices)]
            types = (*self.input_types, *map(get_unsized_type, values))
            op = get_cached_op(self.gradient_type, types, forward=self, grad_indices=grad_indices)
            input_grads = dict(zip(indices, op.make_node(*inputs, *values).outputs, strict=True))
        return [input_grads[index] if index in indices else disconnected_type() for index in range(len(inputs))]
