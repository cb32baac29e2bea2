"""PyTensor's scalar operations, as functions of ONNX values that have one dtype.

Where ONNX lacks an operator, or onnxruntime lacks its float64 kernel, the function is composed from other operators.
"""

import math
from collections.abc import Callable
from functools import cache, partial, reduce

import numpy as np
import scipy.special
from pytensor.scalar import basic
from pytensor.scalar import math as scalar_math

from nnlib.export.arithmetic import (
    add,
    apply_operator,
    cast_value,
    divide,
    is_at_most,
    is_equal,
    is_less,
    logical_and,
    logical_not,
    logical_or,
    multiply,
    select_where,
    subtract,
)
from nnlib.export.arrays import is_nonnegative
from nnlib.export.checks import add_check
from nnlib.export.graph import Value

type ScalarFunction = Callable[..., Value]

_abs = partial(apply_operator, "Abs")
_exp = partial(apply_operator, "Exp")
_log = partial(apply_operator, "Log")
_sin = partial(apply_operator, "Sin")
_cos = partial(apply_operator, "Cos")
_sqrt = partial(apply_operator, "Sqrt")
_sign = partial(apply_operator, "Sign")


def _negate(x: Value) -> Value:
    return subtract(0, x) if x.kind == "u" else apply_operator("Neg", x)


def _make_variadic(op_type: str) -> ScalarFunction:
    return lambda *operands: reduce(partial(apply_operator, op_type), operands)


def _make_bitwise(op_type: str) -> ScalarFunction:
    return lambda *operands: _make_variadic(op_type if operands[0].kind == "b" else f"Bitwise{op_type}")(*operands)


def _make_extremum(op_type: str) -> ScalarFunction:
    """Return a variadic `op_type` that upcasts 16-bit integers, for which onnxruntime has no kernel."""
    function = _make_variadic(op_type)
    return lambda *operands: function(*(cast_value(x, "int32") if "int16" in x.dtype else x for x in operands))


def _make_rounding(function: ScalarFunction) -> ScalarFunction:
    return lambda x: function(x) if x.kind == "f" else x


def _make_predicate(op_type: str) -> ScalarFunction:
    return lambda x: apply_operator(op_type, x if x.kind == "f" else cast_value(x, "float32"))


def _make_float32_operator(op_type: str, compute_float64: ScalarFunction) -> ScalarFunction:
    """Return a function that applies `op_type`, or `compute_float64` for float64, which onnxruntime's kernel lacks."""
    return lambda x: compute_float64(x) if x.dtype == "float64" else apply_operator(op_type, x)


def _truncate(x: Value) -> Value:
    return select_where(is_less(x, 0), apply_operator("Ceil", x), apply_operator("Floor", x))


def _round_half_away_from_zero(x: Value) -> Value:
    integer_part = _truncate(x)
    return select_where(is_at_most(0.5, _abs(subtract(x, integer_part))), add(integer_part, _sign(x)), integer_part)


def _replace_trapping_divisors(y: Value) -> Value:
    """Replace 0 and -1 in `y` by 1. Integer division by 0, or of the dtype's minimum by -1, can crash the process."""
    if y.data is not None and (y.data > 0).all():
        return y
    return select_where(is_equal(y, 0) if y.kind == "u" else logical_or(is_equal(y, 0), is_equal(y, -1)), 1, y)


def _has_opposite_sign(remainder: Value, y: Value) -> Value:
    return is_less(multiply(_sign(remainder), _sign(y)), 0)


def _compute_modulo(x: Value, y: Value) -> Value:
    """Return `x % y`, which has the sign of `y`, as in NumPy."""
    if x.kind != "f":
        return apply_operator("Mod", x, _replace_trapping_divisors(y))
    remainder = apply_operator("Mod", x, y, fmod=1)
    return select_where(_has_opposite_sign(remainder, y), add(remainder, y), remainder)


def _floor_divide(x: Value, y: Value) -> Value:
    if x.kind == "f":
        remainder = apply_operator("Mod", x, y, fmod=1)
        quotient = subtract(divide(subtract(x, remainder), y), cast_value(_has_opposite_sign(remainder, y), x.dtype))
        return select_where(is_equal(y, 0), divide(x, y), apply_operator("Round", quotient))
    divisor = _replace_trapping_divisors(y)
    quotient = divide(x, divisor)  # rounded toward zero
    if x.kind == "i" and not (divisor is y and is_nonnegative(x)):
        remainder = subtract(x, multiply(quotient, divisor))
        quotient = subtract(quotient, cast_value(_has_opposite_sign(remainder, divisor), x.dtype))
    return quotient if divisor is y else select_where(is_equal(divisor, y), quotient, multiply(x, y))


def _compute_power(x: Value, y: Value) -> Value:
    """Return `x ** y`. Integers use repeated squaring, because onnxruntime's `Pow` rounds them to float64."""
    if x.kind == "f":
        return apply_operator("Pow", x, y)
    add_check(is_at_most(0, y), "An integer cannot be raised to a negative power.")
    largest_exponent = np.iinfo(y.dtype).max if y.data is None else y.data.max(initial=1)
    result = x.builder.add_constant(1, x.dtype)
    for bit in range(int(largest_exponent).bit_length()):
        is_zero_bit = is_equal(apply_operator("BitwiseAnd", y, 2**bit), 0)
        result = multiply(result, select_where(is_zero_bit, 1, x))
        x = multiply(x, x)
    return result


def _compute_log1p(x: Value) -> Value:
    """Return log(1 + x), with a correction for the rounding error of 1 + x."""
    rounded = add(x, 1)
    correction = divide(subtract(x, subtract(rounded, 1)), rounded)
    return add(_log(rounded), select_where(is_less(_abs(x), 0.5), correction, 0))


def _compute_expm1(x: Value) -> Value:
    """Return exp(x) - 1. Near 0, it is computed as tanh(x / 2) (exp(x) + 1), which has no cancellation."""
    near_zero = multiply(apply_operator("Tanh", multiply(x, 0.5)), add(_exp(x), 1))
    return select_where(is_less(_abs(x), 0.5), near_zero, subtract(_exp(x), 1))


def _compute_softplus(x: Value) -> Value:
    return add(apply_operator("Relu", x), _compute_log1p(_exp(_negate(_abs(x)))))


def _compute_sigmoid(x: Value) -> Value:
    """Return 1 / (1 + exp(-x)). onnxruntime's `Sigmoid` has an absolute error of 1e-7, too large for small outputs."""
    return divide(1, add(_exp(_negate(x)), 1))


def _compute_log1mexp(x: Value) -> Value:
    return select_where(is_less(x, -math.log(2)), _compute_log1p(_negate(_exp(x))), _log(_negate(_compute_expm1(x))))


@cache
def _fit_erfcx(degree: int) -> list[float]:
    """Fit erfcx(x) (x + 3) for x ≥ 0 as a polynomial of (3 - x) / (3 + x). Coefficients are in descending degree."""
    chebyshev = np.polynomial.chebyshev
    u = chebyshev.chebpts1(degree + 1)
    x = 3 * (1 - u) / (1 + u)
    return chebyshev.cheb2poly(chebyshev.chebfit(u, scipy.special.erfcx(x) * (x + 3), degree))[::-1].tolist()


def _compute_erfc(x: Value) -> Value:
    """Return erfc(x) by a polynomial approximation, which has a small relative error for large `x`."""
    scale = divide(1, add(_abs(x), 3))
    u = subtract(multiply(scale, 6), 1)
    leading_coefficient, *coefficients = _fit_erfcx(22 if x.dtype == "float64" else 10)
    polynomial = x.builder.add_constant(leading_coefficient, x.dtype)
    for coefficient in coefficients:
        polynomial = add(multiply(polynomial, u), coefficient)
    tail = multiply(multiply(polynomial, scale), _exp(_negate(multiply(x, x))))
    return select_where(is_less(x, 0), subtract(2, tail), tail)


def _refine_arctan(x: Value) -> Value:
    """Return arctan(x) in float64, by refining a float32 estimate a.

    The error of a is arctan((x cos a - sin a) / (cos a + x sin a)).
    """
    is_large = is_less(1, _abs(x))
    reduced = select_where(is_large, divide(-1, x), x)
    estimate = cast_value(apply_operator("Atan", cast_value(reduced, "float32")), x.dtype)
    sine = _sin(estimate)
    cosine = _cos(estimate)
    angle = add(estimate, divide(subtract(multiply(reduced, cosine), sine), add(cosine, multiply(reduced, sine))))
    return select_where(is_large, add(angle, multiply(_sign(x), math.pi / 2)), angle)


_compute_arctan = _make_float32_operator("Atan", _refine_arctan)


def _compute_arcsin(x: Value) -> Value:
    return _compute_arctan(divide(x, _sqrt(multiply(subtract(1, x), add(x, 1)))))


def _compute_arccos(x: Value) -> Value:
    return multiply(_compute_arctan(_sqrt(divide(subtract(1, x), add(x, 1)))), 2)


def _compute_arccosh(x: Value) -> Value:
    return _compute_log1p(add(subtract(x, 1), multiply(_sqrt(subtract(x, 1)), _sqrt(add(x, 1)))))


def _compute_arcsinh(x: Value) -> Value:
    square = multiply(x, x)
    moderate = _compute_log1p(add(_abs(x), divide(square, add(_sqrt(add(square, 1)), 1))))
    return multiply(_sign(x), select_where(is_less(_abs(x), 1e9), moderate, add(_log(_abs(x)), math.log(2))))


def _compute_arctan2(y: Value, x: Value) -> Value:
    is_diagonal = is_equal(_abs(y), _abs(x))  # includes 0 / 0 and inf / inf
    angle = _compute_arctan(select_where(is_diagonal, _abs(_sign(y)), _abs(divide(y, x))))
    angle = select_where(_has_sign_bit(x), subtract(math.pi, angle), angle)
    return select_where(_has_sign_bit(y), _negate(angle), angle)


def _has_sign_bit(x: Value) -> Value:
    return logical_or(is_less(x, 0), logical_and(is_equal(x, 0), is_less(divide(1, x), 0)))


SCALAR_FUNCTIONS: dict[type, ScalarFunction] = {
    basic.LT: is_less,
    basic.GT: lambda x, y: is_less(y, x),
    basic.LE: is_at_most,
    basic.GE: lambda x, y: is_at_most(y, x),
    basic.EQ: is_equal,
    basic.NEQ: lambda x, y: logical_not(is_equal(x, y)),
    basic.IsNan: _make_predicate("IsNaN"),
    basic.IsInf: _make_predicate("IsInf"),
    basic.Switch: select_where,
    basic.OR: _make_bitwise("Or"),
    basic.XOR: _make_bitwise("Xor"),
    basic.AND: _make_bitwise("And"),
    basic.Invert: lambda x: apply_operator("Not" if x.kind == "b" else "BitwiseNot", x),
    basic.Maximum: _make_extremum("Max"),
    basic.Minimum: _make_extremum("Min"),
    basic.Add: _make_variadic("Add"),
    basic.Mul: _make_variadic("Mul"),
    basic.Sub: subtract,
    basic.TrueDiv: divide,
    basic.IntDiv: _floor_divide,
    basic.Mod: _compute_modulo,
    basic.Pow: _compute_power,
    basic.Clip: lambda x, low, high: select_where(is_less(x, low), low, select_where(is_less(high, x), high, x)),
    basic.Second: lambda _, y: y,
    basic.Identity: lambda x: x,
    basic.Cast: lambda x: x,
    basic.Real: lambda x: x,  # the identity for real dtypes; `norm` uses it
    basic.Conj: lambda x: x,
    basic.Imag: lambda x: x.builder.add_constant(0, x.dtype),
    basic.Abs: _abs,
    basic.Sign: _sign,
    basic.Neg: _negate,
    basic.Ceil: _make_rounding(partial(apply_operator, "Ceil")),
    basic.Floor: _make_rounding(partial(apply_operator, "Floor")),
    basic.Trunc: _make_rounding(_truncate),
    basic.RoundHalfToEven: _make_rounding(partial(apply_operator, "Round")),
    basic.RoundHalfAwayFromZero: _make_rounding(_round_half_away_from_zero),
    basic.Reciprocal: partial(divide, 1),
    basic.Sqr: lambda x: multiply(x, x),
    basic.Sqrt: _sqrt,
    basic.Log: _log,
    basic.Log2: lambda x: divide(_log(x), math.log(2)),
    basic.Log10: lambda x: divide(_log(x), math.log(10)),
    basic.Log1p: _compute_log1p,
    basic.Exp: _exp,
    basic.Exp2: partial(apply_operator, "Pow", 2),
    basic.Expm1: _compute_expm1,
    basic.Cos: _cos,
    basic.Sin: _sin,
    basic.Tan: _make_float32_operator("Tan", lambda x: divide(_sin(x), _cos(x))),
    basic.ArcCos: _make_float32_operator("Acos", _compute_arccos),
    basic.ArcSin: _make_float32_operator("Asin", _compute_arcsin),
    basic.ArcTan: _compute_arctan,
    basic.ArcTan2: _compute_arctan2,
    basic.Cosh: _make_float32_operator("Cosh", lambda x: multiply(add(_exp(x), _exp(_negate(x))), 0.5)),
    basic.Sinh: _make_float32_operator(
        "Sinh", lambda x: multiply(subtract(_compute_expm1(x), _compute_expm1(_negate(x))), 0.5)
    ),
    basic.Tanh: partial(apply_operator, "Tanh"),
    basic.ArcCosh: _make_float32_operator("Acosh", _compute_arccosh),
    basic.ArcSinh: _make_float32_operator("Asinh", _compute_arcsinh),
    basic.ArcTanh: _make_float32_operator(
        "Atanh", lambda x: multiply(subtract(_compute_log1p(x), _compute_log1p(_negate(x))), 0.5)
    ),
    scalar_math.Erf: _make_float32_operator("Erf", lambda x: multiply(_sign(x), subtract(1, _compute_erfc(_abs(x))))),
    scalar_math.Erfc: _compute_erfc,
    scalar_math.Sigmoid: _compute_sigmoid,
    scalar_math.Softplus: _compute_softplus,
    scalar_math.Log1mexp: _compute_log1mexp,
}
