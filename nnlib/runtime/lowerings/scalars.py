"""The element-wise JAX function for each PyTensor scalar operation."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special
from pytensor.scalar import basic
from pytensor.scalar import math as scalar_math

_NEWTON_STEP_COUNT = 4


def _floor_divide(x: Array, y: Array) -> Array:
    """Return `x // y`. As in NumPy, where `y` is 0 the result is 0 for integers, and infinity or NaN for floats."""
    return jnp.where(y == 0, x / y if jnp.issubdtype(x.dtype, jnp.floating) else 0, jnp.floor_divide(x, y))


def _round_half_away_from_zero(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _compute_softplus(x: Array) -> Array:
    return jnp.where(x >= 0, x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


def _compute_log1mexp(x: Array) -> Array:
    return jnp.where(x < -math.log(2), jnp.log1p(-jnp.exp(x)), jnp.log(-jnp.expm1(x)))


def _compute_ndtri_exp(x: Array) -> Array:
    """Return `ndtri(exp(x))`. Where `exp(x)` could underflow, solve `log_ndtr(z) = x` by Newton's method."""

    def refine_estimate(_: Array, z: Array) -> Array:
        return z + (special.log_ndtr(z, series_order=8) - x) / (z + 1 / z)

    z = lax.fori_loop(0, _NEWTON_STEP_COUNT, refine_estimate, -jnp.sqrt(-2 * x - jnp.log(-4 * math.pi * x)))
    central = jnp.where(x > -math.log(2), -1, 1) * special.ndtri(jnp.minimum(jnp.exp(x), -jnp.expm1(x)))
    return jnp.where((x < -60) & jnp.isfinite(x), z, central)


def _compute_digamma(x: Array) -> Array:
    return jnp.where(x == 0, -1 / x, special.digamma(x))


def _compute_polygamma(order: Any, x: Array) -> Array:
    """Return `polygamma(order, x)`. Negative `x` is reflected to positive arguments, where XLA's series is accurate."""
    order, x = jnp.broadcast_arrays(order, x)
    is_reflected = (x < 0) & (x != jnp.floor(x))
    fraction = jnp.where(is_reflected, x - jnp.floor(x), x)
    value, head, tail = special.polygamma(order, jnp.stack([fraction, 1 - fraction, 1 - x]))
    reflected = value + jnp.where(order % 2, head - tail, tail - head)
    return jnp.where(order == 0, _compute_digamma(x), jnp.where(is_reflected, reflected, value))


SCALAR_FUNCTIONS: dict[type, Callable[..., Any]] = {
    basic.LT: jnp.less,
    basic.GT: jnp.greater,
    basic.LE: jnp.less_equal,
    basic.GE: jnp.greater_equal,
    basic.EQ: jnp.equal,
    basic.NEQ: jnp.not_equal,
    basic.IsNan: jnp.isnan,
    basic.IsInf: jnp.isinf,
    basic.Switch: jnp.where,
    basic.OR: lambda *operands: reduce(jnp.bitwise_or, operands),
    basic.XOR: lambda *operands: reduce(jnp.bitwise_xor, operands),
    basic.AND: lambda *operands: reduce(jnp.bitwise_and, operands),
    basic.Invert: jnp.invert,
    basic.Maximum: lambda *operands: reduce(jnp.maximum, operands),
    basic.Minimum: lambda *operands: reduce(jnp.minimum, operands),
    basic.Add: lambda *terms: reduce(jnp.add, terms),
    basic.Mul: lambda *factors: reduce(jnp.multiply, factors),
    basic.Sub: jnp.subtract,
    basic.TrueDiv: jnp.true_divide,
    basic.IntDiv: _floor_divide,
    basic.Mod: jnp.mod,
    basic.Pow: jnp.power,
    basic.Clip: lambda x, low, high: jnp.where(x < low, low, jnp.where(x > high, high, x)),
    basic.Second: lambda x, y: jnp.broadcast_arrays(x, y)[1],
    basic.Identity: lambda x: x,
    basic.Cast: lambda x: x,  # `Trace` casts every result to its dtype
    basic.Abs: jnp.abs,
    basic.Sign: jnp.sign,
    basic.Ceil: jnp.ceil,
    basic.Floor: jnp.floor,
    basic.Trunc: jnp.trunc,
    basic.RoundHalfToEven: jnp.round,
    basic.RoundHalfAwayFromZero: _round_half_away_from_zero,
    basic.Neg: jnp.negative,
    basic.Reciprocal: jnp.reciprocal,
    basic.Log: jnp.log,
    basic.Log2: jnp.log2,
    basic.Log10: jnp.log10,
    basic.Log1p: jnp.log1p,
    basic.Exp: jnp.exp,
    basic.Exp2: jnp.exp2,
    basic.Expm1: jnp.expm1,
    basic.Sqr: jnp.square,
    basic.Sqrt: jnp.sqrt,
    basic.Cos: jnp.cos,
    basic.ArcCos: jnp.arccos,
    basic.Sin: jnp.sin,
    basic.ArcSin: jnp.arcsin,
    basic.Tan: jnp.tan,
    basic.ArcTan: jnp.arctan,
    basic.ArcTan2: jnp.arctan2,
    basic.Cosh: jnp.cosh,
    basic.ArcCosh: jnp.arccosh,
    basic.Sinh: jnp.sinh,
    basic.ArcSinh: jnp.arcsinh,
    basic.Tanh: jnp.tanh,
    basic.ArcTanh: jnp.arctanh,
    basic.Real: jnp.real,
    basic.Imag: jnp.imag,
    basic.Complex: lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real.real, imaginary.real)),
    basic.Conj: jnp.conj,
    scalar_math.Erf: special.erf,
    scalar_math.Erfc: special.erfc,
    scalar_math.Erfcx: special.erfcx,
    scalar_math.Erfinv: special.erfinv,
    scalar_math.Erfcinv: lambda x: -special.ndtri(x / 2) / math.sqrt(2),
    scalar_math.NdtriExp: _compute_ndtri_exp,
    scalar_math.Owens_t: special.owens_t,
    scalar_math.Gamma: special.gamma,
    scalar_math.GammaLn: lambda x: jnp.where(x == -math.inf, x, special.gammaln(x)),
    scalar_math.Psi: _compute_digamma,
    scalar_math.TriGamma: lambda x: _compute_polygamma(1, x),
    scalar_math.PolyGamma: _compute_polygamma,
    scalar_math.GammaInc: lambda a, x: jnp.where((a == 0) & (x > 0), 1, special.gammainc(a, x)),
    scalar_math.GammaIncC: special.gammaincc,
    scalar_math.I0: special.i0,
    scalar_math.I1: special.i1,
    scalar_math.Sigmoid: lax.logistic,
    scalar_math.Softplus: _compute_softplus,
    scalar_math.Log1mexp: _compute_log1mexp,
    scalar_math.BetaInc: special.betainc,
}
