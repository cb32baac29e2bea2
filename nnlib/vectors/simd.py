"""A Numba type for a SIMD vector of 16 float32 lanes, with +, -, * and /.

Numba's auto-vectorizer cannot allocate a row of accumulators to registers across an outer loop. On CPUs with narrower
registers, LLVM splits these vectors.
"""

import operator
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model

#: The result of an `intrinsic` definition: the signature, and the function that emits the LLVM IR.
type Intrinsic = tuple[Signature, Callable[..., ir.Value | None]]
type Operands = Sequence[ir.Value]

LANES = 16
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("nnlib.vector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, numba_type: Vector) -> None:
        super().__init__(manager, numba_type, _LLVM_VECTOR)


_VECTOR = Vector()


def _broadcast_operands(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, operands: Operands
) -> list[ir.Value]:
    """Return `operands` as vectors, with each scalar broadcast to all lanes."""

    def broadcast_operand(operand: ir.Value, numba_type: types.Type) -> ir.Value:
        if numba_type is _VECTOR:
            return operand
        scalar = context.cast(builder, operand, numba_type, types.float32)
        vector = builder.insert_element(_LLVM_VECTOR(None), scalar, _INT32(0))
        return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, LANES), [0] * LANES))

    return list(map(broadcast_operand, operands, signature.args))


def _compute_address(context: BaseContext, builder: ir.IRBuilder, signature: Signature, operands: Operands) -> ir.Value:
    """Return a vector pointer to element `operands[1]` of the array `operands[0]`."""
    data = context.make_array(signature.args[0])(context, builder, operands[0]).data
    return builder.bitcast(builder.gep(data, [operands[1]]), _LLVM_VECTOR.as_pointer())


@intrinsic
def load_vector(_: Context, array: types.Array, index: types.Integer) -> Intrinsic:
    """Return `array[index : index + LANES]` of a 1-D array."""

    def emit_ir(context: BaseContext, builder: ir.IRBuilder, signature: Signature, operands: Operands) -> ir.Value:
        return builder.load(_compute_address(context, builder, signature, operands), align=4)

    return _VECTOR(array, types.intp), emit_ir


@intrinsic
def store_vector(_: Context, array: types.Array, index: types.Integer, x: Vector) -> Intrinsic:
    """Write `x` to `array[index : index + LANES]` of a 1-D array."""

    def emit_ir(context: BaseContext, builder: ir.IRBuilder, signature: Signature, operands: Operands) -> None:
        builder.store(operands[2], _compute_address(context, builder, signature, operands), align=4)

    return types.void(array, types.intp, _VECTOR), emit_ir


@intrinsic
def prefetch_line(_: Context, array: types.Array, index: types.Integer) -> Intrinsic:
    """Prefetch the cache line of `array[index]` for writing."""

    def emit_ir(context: BaseContext, builder: ir.IRBuilder, signature: Signature, operands: Operands) -> None:
        address = builder.bitcast(_compute_address(context, builder, signature, operands), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(1), _INT32(3), _INT32(1)])

    return types.void(array, types.intp), emit_ir


@intrinsic
def broadcast_scalar(_: Context, scalar: types.Number) -> Intrinsic:
    """Return a vector with `scalar` in every lane."""
    return _VECTOR(scalar), lambda *arguments: _broadcast_operands(*arguments)[0]


@intrinsic
def sum_lanes(_: Context, x: Vector) -> Intrinsic:
    """Return the sum of the lanes of `x`."""

    def emit_ir(context: BaseContext, builder: ir.IRBuilder, signature: Signature, operands: Operands) -> ir.Value:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _LLVM_VECTOR])
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, [ir.FloatType()(-0.0), operands[0]], fastmath=("reassoc",))

    return types.float32(_VECTOR), emit_ir


@intrinsic
def select_if_positive(_: Context, x: types.Type, if_true: types.Type, if_false: types.Type) -> Intrinsic:
    """Return `where(x > 0, if_true, if_false)` for each lane."""

    def emit_ir(context: BaseContext, builder: ir.IRBuilder, signature: Signature, operands: Operands) -> ir.Value:
        x, if_true, if_false = _broadcast_operands(context, builder, signature, operands)
        return builder.select(builder.fcmp_ordered(">", x, _LLVM_VECTOR(None)), if_true, if_false)

    return _VECTOR(x, if_true, if_false), emit_ir


def _register_operator(python_operator: Callable, instruction: str) -> None:
    @intrinsic
    def apply_instruction(_: Context, a: types.Type, b: types.Type) -> Intrinsic:
        def emit_ir(context: BaseContext, builder: ir.IRBuilder, signature: Signature, operands: Operands) -> ir.Value:
            vectors = _broadcast_operands(context, builder, signature, operands)
            return getattr(builder, instruction)(*vectors, flags=("contract",))

        return _VECTOR(a, b), emit_ir

    @overload(python_operator, jit_options={"forceinline": True})
    def overload_operator(a, b):  # type: ignore[no-untyped-def]  # Numba requires the same signature as the lambda's
        return (lambda a, b: apply_instruction(a, b)) if _VECTOR in (a, b) else None


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")
