"""A sampler for each distribution whose samples are scalars or vectors.

A sampler takes a PRNG `key`, the batch `shape` and the parameters, which have the same dtype and broadcast to `shape`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn, random
from jax.scipy.special import gammaln
from pytensor.tensor.random import basic

from nnlib._utils.types import Shape

_SUM_TOLERANCE = 1e-3  # the tolerance for a sum of probabilities, which may have been computed in float32
_POISSON_REJECTION_RATE = 10  # the minimum rate for the rejection method
_POISSON_TERM_COUNT = 64  # below `_POISSON_REJECTION_RATE`, larger counts have a probability under 1e-29
_MIN_CONCENTRATION = 1e-6  # a von Mises density with a lower kappa is uniform to within this relative error


class Distribution(NamedTuple):
    """A sampler, the predicate `is_valid` for its parameters, and the `requirement` text for error messages."""

    sample: Callable[..., Array]
    is_valid: Callable[..., Array]
    requirement: str


def _sample_by_rejection(
    key: Array, shape: Shape, propose_values: Callable[[Array], tuple], uniform_count: int = 2
) -> Array:
    """Return each element's first accepted proposal. `propose_values` maps uniforms to (value, is_rejected).

    Comparisons with NaN are false, so invalid parameters end the loop.
    """

    def resample_rejected(state: tuple) -> tuple:
        key, values, is_pending = state
        key, subkey = random.split(key)
        proposals, is_rejected = propose_values(random.uniform(subkey, (uniform_count, *shape), "float64"))
        return key, jnp.where(is_pending, proposals, values), is_pending & is_rejected

    initial_state = (key, jnp.zeros(shape), jnp.ones(shape, bool))
    _, values, _ = lax.while_loop(lambda state: state[2].any(), resample_rejected, initial_state)
    return values


def _sample_log_gamma(key: Array, shape: Shape, concentration: Array) -> Array:
    """Return the logarithm of gamma samples, by Marsaglia and Tsang's method.

    A sample for `concentration + 1` is multiplied by u^(1 / concentration), where u is uniform in (0, 1].
    """
    concentration = concentration.astype("float64")
    d = concentration + 2 / 3

    def propose_values(uniforms: Array) -> tuple[Array, Array]:
        logs = jnp.log1p(-uniforms)
        normal = jnp.sqrt(-2 * logs[0]) * jnp.cos(2 * math.pi * uniforms[1])
        v = (1 + normal / jnp.sqrt(9 * d)) ** 3
        is_rejected = (v <= 0) | (logs[2] > normal**2 / 2 + d * (1 - v + jnp.log(v)))
        return jnp.log(d * v) + logs[3] / concentration, is_rejected

    return _sample_by_rejection(key, shape, propose_values, uniform_count=4)


def _sample_gamma(key: Array, shape: Shape, concentration: Array) -> Array:
    return jnp.exp(_sample_log_gamma(key, shape, concentration))


def _sample_dirichlet(key: Array, shape: Shape, alphas: Array) -> Array:
    return nn.softmax(_sample_log_gamma(key, (*shape, alphas.shape[-1]), alphas))


def _sample_beta(key: Array, shape: Shape, a: Array, b: Array) -> Array:
    return _sample_dirichlet(key, shape, jnp.stack(jnp.broadcast_arrays(a, b), axis=-1))[..., 0]


def _sample_student_t(key: Array, shape: Shape, df: Array, location: Array, scale: Array) -> Array:
    normal_key, gamma_key = random.split(key)
    precision = _sample_gamma(gamma_key, shape, df / 2) * 2 / df
    return location + scale * random.normal(normal_key, shape, scale.dtype) / jnp.sqrt(precision)


def _sample_poisson(key: Array, shape: Shape, rate: Array) -> Array:
    """Sample by CDF inversion if `rate < _POISSON_REJECTION_RATE`, else by Hörmann's transformed rejection (PTRS).

    JAX's sampler computes in float32, which distorts the distribution at large rates.
    """
    inversion_key, rejection_key = random.split(key)
    rate = rate.astype("float64")

    def add_cdf_term(count: Array, state: tuple) -> tuple:
        remainder, mass, draws = state
        return remainder - mass, mass * rate / (count + 1), draws + (remainder >= mass)

    initial_state = (random.uniform(inversion_key, shape, "float64"), jnp.exp(-rate), jnp.zeros(shape))
    small_draws = lax.fori_loop(0, _POISSON_TERM_COUNT, add_cdf_term, initial_state)[2]

    large_rate = jnp.maximum(rate, _POISSON_REJECTION_RATE)
    b = 0.931 + 2.53 * jnp.sqrt(large_rate)
    a = -0.059 + 0.02483 * b

    def propose_values(uniforms: Array) -> tuple[Array, Array]:
        u = uniforms[0] - 0.5
        margin = 0.5 - jnp.abs(u)
        count = jnp.floor((2 * a / margin + b) * u + large_rate + 0.43)
        log_height = jnp.log(uniforms[1] * (1.1239 + 1.1328 / (b - 3.4)) / (a / margin**2 + b))
        return count, (count < 0) | (log_height > count * jnp.log(large_rate) - large_rate - gammaln(count + 1))

    return jnp.where(
        rate < _POISSON_REJECTION_RATE, small_draws, _sample_by_rejection(rejection_key, shape, propose_values)
    )


def _sample_binomial(key: Array, shape: Shape, n: Array, p: Array) -> Array:
    return random.binomial(key, n.astype("float64"), p.astype("float64"), shape, "float64")


def _sample_negative_binomial(key: Array, shape: Shape, n: Array, p: Array) -> Array:
    gamma_key, poisson_key = random.split(key)
    return _sample_poisson(poisson_key, shape, _sample_gamma(gamma_key, shape, n) * (1 - p) / p)


def _sample_beta_binomial(key: Array, shape: Shape, n: Array, a: Array, b: Array) -> Array:
    beta_key, binomial_key = random.split(key)
    return _sample_binomial(binomial_key, shape, n, _sample_beta(beta_key, shape, a, b))


def _sample_hypergeometric(key: Array, shape: Shape, good_count: Array, bad_count: Array, draw_count: Array) -> Array:
    def draw_item(index: Array, successes: Array) -> Array:
        position = random.uniform(random.fold_in(key, index), shape, "float64") * (good_count + bad_count - index)
        return successes + ((index < draw_count) & (position < good_count - successes))

    step_count = jnp.minimum(draw_count, good_count + bad_count).max(initial=0).astype("int64")
    return lax.fori_loop(0, step_count, draw_item, jnp.zeros(shape))


def _sample_von_mises(key: Array, shape: Shape, mu: Array, kappa: Array) -> Array:
    """Sample the von Mises distribution by Best and Fisher's rejection method, with a wrapped Cauchy envelope."""
    concentration = jnp.maximum(kappa.astype("float64"), _MIN_CONCENTRATION)
    tau = 1 + jnp.sqrt(1 + 4 * concentration**2)
    r = tau / (2 * concentration)

    def propose_values(uniforms: Array) -> tuple[Array, Array]:
        angle = math.pi * (2 * uniforms[0] - 1)
        cosine = (1 + r * jnp.cos(angle)) / (r + jnp.cos(angle))
        c = concentration * (r - cosine)
        return jnp.sign(angle) * jnp.arccos(jnp.clip(cosine, -1, 1)), jnp.log(c / uniforms[1]) + 1 < c

    return (_sample_by_rejection(key, shape, propose_values) + mu + math.pi) % (2 * math.pi) - math.pi


def _sample_wald(key: Array, shape: Shape, mean: Array, scale: Array) -> Array:
    """Sample the Wald distribution by Michael, Schucany and Haas's method.

    The smaller root is computed as `mean / ratio` to avoid catastrophic cancellation.
    """
    normal_key, uniform_key = random.split(key)
    y = mean * random.normal(normal_key, shape, mean.dtype) ** 2 / (2 * scale)
    ratio = 1 + y + jnp.sqrt(y * (y + 2))
    is_smaller = random.uniform(uniform_key, shape, mean.dtype) * (1 + ratio) <= ratio
    return jnp.where(is_smaller, mean / ratio, mean * ratio)


def _sample_triangular(key: Array, shape: Shape, left: Array, mode: Array, right: Array) -> Array:
    position = random.uniform(key, shape, left.dtype) * (right - left)
    rising = left + jnp.sqrt(position * (mode - left))
    falling = right - jnp.sqrt((right - left - position) * (right - mode))
    return jnp.where(position < mode - left, rising, falling)


def _sample_categorical(key: Array, shape: Shape, p: Array) -> Array:
    cumulative = jnp.cumsum(p.astype("float64"), axis=-1)
    position = random.uniform(key, shape, "float64") * cumulative[..., -1]
    if p.size == p.shape[-1]:
        return jnp.searchsorted(cumulative.ravel(), position, side="right")
    return (cumulative <= position[..., None]).sum(axis=-1)


def _set_last_probability(p: Array) -> Array:
    """Return `p` with `p[..., -1]` set to 1 minus the sum of `p[..., :-1]`, as in NumPy's `multinomial`."""
    return p.at[..., -1].set(jnp.maximum(1 - p[..., :-1].sum(axis=-1), 0))


def _sample_multinomial(key: Array, shape: Shape, n: Array, p: Array) -> Array:
    """Sample each category's count from a binomial distribution, conditioned on the preceding counts."""
    p = _set_last_probability(p)
    tails = lax.cumsum(p, p.ndim - 1, reverse=True)
    ratios = jnp.where(tails > 0, jnp.minimum(p / tails, 1), 0)

    def draw_count(remaining: Array, category: tuple) -> tuple[Array, Array]:
        count = _sample_binomial(category[0], shape, remaining, category[1])
        return remaining - count, count

    categories = (random.split(key, p.shape[-1]), jnp.moveaxis(ratios, -1, 0))
    return jnp.moveaxis(lax.scan(draw_count, jnp.broadcast_to(n, shape), categories)[1], 0, -1)


def _sample_one_hot(key: Array, shape: Shape, n: Array, p: Array) -> Array:
    return _sample_categorical(key, shape, _set_last_probability(p))[..., None] == jnp.arange(p.shape[-1])


def _sample_bernoulli(key: Array, shape: Shape, p: Array) -> Array:
    return random.uniform(key, shape, p.dtype) < p


def _sample_geometric(key: Array, shape: Shape, p: Array) -> Array:
    return jnp.floor(random.exponential(key, shape, p.dtype) / -jnp.log1p(-p)) + 1


def _make_location_scale_distribution(sample_standard: Callable[..., Array]) -> Distribution:
    def sample_values(key: Array, shape: Shape, location: Array, scale: Array) -> Array:
        return location + scale * sample_standard(key, shape, scale.dtype)

    return Distribution(sample_values, lambda location, scale: ~(scale < 0), "scale >= 0")


def _make_positive_parameter_distribution(sample: Callable[..., Array]) -> Distribution:
    def is_valid(*parameters: Array) -> Array:
        return jnp.array([(parameter > 0).all() for parameter in parameters])

    return Distribution(sample, is_valid, "parameters > 0")


def _is_probability(p: Array) -> Array:
    return (p >= 0) & (p <= 1)


def is_normalized(p: Array) -> Array:
    """Return whether each vector along the last axis of `p` is non-negative and sums to 1."""
    return (p >= 0).all(axis=-1) & (jnp.abs(p.sum(axis=-1) - 1) <= _SUM_TOLERANCE)


DISTRIBUTIONS: dict[type, Distribution] = {
    basic.BernoulliRV: Distribution(_sample_bernoulli, _is_probability, "0 <= p <= 1"),
    basic.BetaBinomialRV: Distribution(
        _sample_beta_binomial, lambda n, a, b: (n >= 0) & (a > 0) & (b > 0), "n >= 0, a > 0 and b > 0"
    ),
    basic.BetaRV: _make_positive_parameter_distribution(_sample_beta),
    basic.BinomialRV: Distribution(
        _sample_binomial, lambda n, p: (n >= 0) & _is_probability(p), "n >= 0 and 0 <= p <= 1"
    ),
    basic.CategoricalRV: Distribution(_sample_categorical, is_normalized, "p >= 0 that sums to 1"),
    basic.CauchyRV: _make_location_scale_distribution(random.cauchy),
    basic.DirichletRV: Distribution(_sample_dirichlet, lambda alphas: alphas >= 0, "alphas >= 0"),
    basic.ExponentialRV: Distribution(
        lambda key, shape, scale: scale * random.exponential(key, shape, scale.dtype),
        lambda scale: scale >= 0,
        "scale >= 0",
    ),
    basic.GammaRV: Distribution(
        lambda key, shape, concentration, scale: scale * _sample_gamma(key, shape, concentration),
        lambda concentration, scale: (concentration >= 0) & (scale >= 0),
        "shape >= 0 and scale >= 0",
    ),
    basic.GenGammaRV: Distribution(
        lambda key, shape, alpha, p, scale: scale * _sample_gamma(key, shape, alpha / p) ** (1 / p),
        lambda alpha, p, scale: (alpha * p > 0) & (scale >= 0),
        "alpha / p > 0 and lambd >= 0",
    ),
    basic.GeometricRV: Distribution(_sample_geometric, lambda p: (p > 0) & (p <= 1), "0 < p <= 1"),
    basic.GumbelRV: _make_location_scale_distribution(random.gumbel),
    basic.HalfCauchyRV: _make_location_scale_distribution(lambda *arguments: jnp.abs(random.cauchy(*arguments))),
    basic.HalfNormalRV: _make_location_scale_distribution(lambda *arguments: jnp.abs(random.normal(*arguments))),
    basic.HyperGeometricRV: Distribution(
        _sample_hypergeometric,
        lambda good, bad, count: (good >= 0) & (bad >= 0) & (count >= 0) & (count <= good + bad),
        "ngood >= 0, nbad >= 0 and 0 <= nsample <= ngood + nbad",
    ),
    basic.IntegersRV: Distribution(
        lambda key, shape, low, high: random.randint(key, shape, low, high, "int64"), jnp.less, "low < high"
    ),
    basic.InvGammaRV: _make_positive_parameter_distribution(
        lambda key, shape, alpha, scale: scale / _sample_gamma(key, shape, alpha)
    ),
    basic.LaplaceRV: _make_location_scale_distribution(random.laplace),
    basic.LogisticRV: _make_location_scale_distribution(random.logistic),
    basic.LogNormalRV: Distribution(
        lambda key, shape, mean, sigma: jnp.exp(mean + sigma * random.normal(key, shape, sigma.dtype)),
        lambda mean, sigma: ~(sigma < 0),
        "sigma >= 0",
    ),
    basic.MultinomialRV: Distribution(
        _sample_multinomial,
        lambda n, p: (n >= 0) & _is_probability(p).all(axis=-1) & (p[..., :-1].sum(axis=-1) <= 1 + _SUM_TOLERANCE),
        "n >= 0, 0 <= p <= 1 and sum(p[:-1]) <= 1",
    ),
    basic.NegBinomialRV: Distribution(
        _sample_negative_binomial, lambda n, p: (n > 0) & (p > 0) & (p <= 1), "n > 0 and 0 < p <= 1"
    ),
    basic.NormalRV: _make_location_scale_distribution(random.normal),
    basic.ParetoRV: _make_positive_parameter_distribution(
        lambda key, shape, b, scale: scale * random.pareto(key, b, shape, b.dtype)
    ),
    basic.PoissonRV: Distribution(_sample_poisson, lambda rate: (rate >= 0) & (rate <= 1e12), "0 <= lam <= 1e12"),
    basic.StudentTRV: Distribution(
        _sample_student_t,
        lambda df, location, scale: (df > 0) & (df < np.inf) & (scale >= 0),
        "0 < df < inf and scale >= 0",
    ),
    basic.TriangularRV: Distribution(
        _sample_triangular,
        lambda left, mode, right: (left <= mode) & (mode <= right) & (left < right),
        "left <= mode <= right and left < right",
    ),
    basic.TruncExponentialRV: Distribution(
        lambda key, shape, b, location, scale: (
            location - scale * jnp.log1p(random.uniform(key, shape, b.dtype) * jnp.expm1(-b))
        ),
        lambda b, location, scale: (b > 0) & (scale >= 0),
        "b > 0 and scale >= 0",
    ),
    basic.UniformRV: Distribution(
        lambda key, shape, low, high: random.uniform(key, shape, low.dtype, low, high), jnp.less_equal, "low <= high"
    ),
    basic.VonMisesRV: Distribution(
        _sample_von_mises, lambda mu, kappa: (kappa >= 0) & (kappa < np.inf), "0 <= kappa < inf"
    ),
    basic.WaldRV: _make_positive_parameter_distribution(_sample_wald),
    basic.WeibullRV: _make_positive_parameter_distribution(
        lambda key, shape, k: random.exponential(key, shape, k.dtype) ** (1 / k)
    ),
}

#: Faster samplers for distributions whose first parameter, the number of trials, is the constant 1.
SINGLE_TRIAL_SAMPLERS: dict[type, Callable[..., Array]] = {
    basic.BinomialRV: lambda key, shape, n, p: _sample_bernoulli(key, shape, p),
    basic.MultinomialRV: _sample_one_hot,
}
