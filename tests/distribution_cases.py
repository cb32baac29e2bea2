"""Test parameters for each random variable, and the equivalent SciPy distribution."""

import numpy as np
from pytensor.tensor.random import basic as R
from scipy import stats

#: Each parameter is a list with one value per distribution in the tested batch.
SCALAR_DISTRIBUTIONS = [
    (R.bernoulli, [[0, 0.3, 1]], stats.bernoulli),
    (R.betabinom, [[3, 80], [0.5, 4], [2, 3]], stats.betabinom),
    (R.beta, [[0.5, 4], [2, 3]], stats.beta),
    (R.binomial, [[0, 5, 5, 100, 10**9], [0.5, 0.2, 1, 0.7, 0.4]], stats.binom),
    (R.binomial, [1, [0, 0.3, 1]], stats.binom),
    (R.cauchy, [[0, -2], [1, 3]], stats.cauchy),
    (R.exponential, [[0.5, 3]], lambda scale: stats.expon(scale=scale)),
    (R._gamma, [[0.3, 7], [2, 0.5]], lambda shape, scale: stats.gamma(shape, scale=scale)),
    (R.gengamma, [[1, 6], [0.5, 3], [2, 1]], lambda alpha, p, scale: stats.gengamma(alpha / p, p, scale=scale)),
    (R.geometric, [[0.01, 0.6]], stats.geom),
    (R.gumbel, [[0, -2], [1, 3]], stats.gumbel_r),
    (R.halfcauchy, [[0, -2], [1, 3]], stats.halfcauchy),
    (R.halfnormal, [[0, -2], [1, 3]], stats.halfnorm),
    (
        R.hypergeometric,
        [[5, 30], [4, 70], [6, 20]],
        lambda success_count, failure_count, n: stats.hypergeom(success_count + failure_count, success_count, n),
    ),
    (R.integers, [[0, -(2**40)], [3, 2**41]], stats.randint),
    (R.invgamma, [[0.7, 5], [2, 0.5]], lambda shape, scale: stats.invgamma(shape, scale=scale)),
    (R.laplace, [[0, -2], [1, 3]], stats.laplace),
    (R.logistic, [[0, -2], [1, 3]], stats.logistic),
    (R.lognormal, [[0, -2], [1, 0.3]], lambda mean, sigma: stats.lognorm(sigma, scale=np.exp(mean))),
    (R.nbinom, [[0.5, 30], [0.2, 0.6]], stats.nbinom),
    (R.normal, [[0, -2], [1, 3]], stats.norm),
    (R.pareto, [[0.8, 5], [1, 3]], lambda b, scale: stats.pareto(b, scale=scale)),
    (R.poisson, [[0, 0.4, 9.9, 10, 75, 1e10]], stats.poisson),
    (R.t, [[1.5, 20], [0, -2], [1, 3]], stats.t),
    (R.triangular, [[0, -2], [0, 1], [1, 2]], lambda a, mode, b: stats.triang((mode - a) / (b - a), a, b - a)),
    (R.truncexpon, [[0.5, 6], [0, -2], [1, 3]], stats.truncexpon),
    (R.uniform, [[0, -2], [1, 3]], lambda low, high: stats.uniform(low, high - low)),
    (R.vonmises, [[0, 0, 0, 1], [1e-9, 0.5, 4, 300]], lambda mu, kappa: stats.vonmises(kappa, mu)),
    (R.wald, [[1, 4], [3, 0.5]], lambda mean, scale: stats.invgauss(mean / scale, scale=scale)),
    (R.weibull, [[0.7, 4]], stats.weibull_min),
]
#: These distributions have dedicated tests in test_random.py.
OTHER_DISTRIBUTIONS = {
    R.CategoricalRV,
    R.ChoiceWithoutReplacement,
    R.DirichletRV,
    R.MultinomialRV,
    R.MvNormalRV,
    R.PermutationRV,
}
TESTED_DISTRIBUTIONS = {type(op) for op, _, _ in SCALAR_DISTRIBUTIONS} | OTHER_DISTRIBUTIONS
