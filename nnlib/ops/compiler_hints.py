"""Operations that `nnlib.function` lowers specially to control XLA's compilation. Other back ends inline them."""

import pytensor.tensor as T
from pytensor.compile.builders import SymbolicOp
from pytensor.graph import Apply
from pytensor.tensor import TensorVariable

from nnlib.ops.graph_utils import apply_op


class UnfoldedOp(SymbolicOp):
    """A symbolic operation that is excluded from constant folding, which would compile its inner graph."""

    def do_constant_folding(self, *_: object) -> bool:
        return False


class InlinedOp(UnfoldedOp):
    """A symbolic operation that PyTensor's back ends replace by its inner graph."""

    inline = True


class OptimizationBarrier(InlinedOp):
    def build_inner_graph(self, x: TensorVariable) -> list[TensorVariable]:
        return [x.copy()]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return shapes


def add_barrier(x: TensorVariable) -> TensorVariable:
    """Apply an optimization barrier to `x`, so that XLA materializes `x` instead of fusing it into each consumer."""
    return OptimizationBarrier()(x)


class DeviceSwitch(InlinedOp):
    def build_inner_graph(self, cpu_value: TensorVariable, gpu_value: TensorVariable) -> list[TensorVariable]:
        return [cpu_value.copy()]


def select_by_device(cpu_value: int, gpu_value: int) -> TensorVariable:
    """Return `gpu_value` on a GPU and `cpu_value` otherwise. The graph's result must not depend on the choice."""
    return apply_op(DeviceSwitch, [T.constant(size, dtype="int64") for size in (cpu_value, gpu_value)])[0]


class SumOfSquares(InlinedOp):
    def build_inner_graph(self, x: TensorVariable) -> list[TensorVariable]:
        return [T.square(x).sum()]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [()]


def sum_squares(x: TensorVariable) -> TensorVariable:
    """Return Σ x² in one pass. XLA would otherwise materialize x² to reuse it in an optimizer update."""
    return SumOfSquares()(x)


class TopK(InlinedOp):
    __props__ = ("k",)
    k: int

    def build_inner_graph(self, x: TensorVariable) -> list[TensorVariable]:
        return [T.argsort(-x, axis=1, kind="stable")[:, : self.k]]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [(shapes[0][0], self.k)]


def find_top_k(x: TensorVariable, k: int) -> TensorVariable:
    """Return the indices of the `k` largest values in each row of `x`. Ties resolve to the lower index.

    The XLA lowering does not sort the rows.
    """
    return TopK(k=k)(x)
