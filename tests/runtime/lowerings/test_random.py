"""Statistical tests of PyTensor's random variables under `nnlib.function`. The seeds are fixed."""

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from differential import build_scan
from distribution_cases import SCALAR_DISTRIBUTIONS
from scipy import stats

import nnlib

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

DRAW_COUNT = 5000
#: By the Dvoretzky-Kiefer-Wolfowitz inequality, an empirical CDF's error exceeds `MAX_DISTANCE` with probability
#: at most 1e-5.
MAX_DISTANCE = np.sqrt(np.log(2 / 1e-5) / (2 * DRAW_COUNT))
P = np.array([[0.7, 0.2, 0.1], [0, 0.4, 0.6]])


@pytest.fixture
def rng():
    return pytensor.shared(np.random.default_rng(0))


def evaluate_outputs(outputs):
    return nnlib.function([], outputs)()


def assert_distribution(draws, distribution, label=""):
    """Compare each column of `draws` with the CDF of `distribution`, at 19 quantiles."""
    quantiles = distribution.ppf(np.linspace(0.05, 0.95, 19)[:, None])
    actual = (draws.reshape(DRAW_COUNT, 1, -1) <= quantiles).mean(axis=0)
    np.testing.assert_allclose(actual, distribution.cdf(quantiles), rtol=0, atol=MAX_DISTANCE, err_msg=label)


def assert_frequencies(draws, expected):
    actual = (draws[..., None] == np.arange(np.shape(expected)[-1])).mean(axis=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=MAX_DISTANCE)
    assert not actual[np.equal(expected, 0)].any()


def test_scalar_distributions_match_scipy(rng):
    outputs = [op(*values, size=(DRAW_COUNT, len(values[-1])), rng=rng) for op, values, _ in SCALAR_DISTRIBUTIONS]
    for draws, output, (op, values, reference) in zip(
        evaluate_outputs(outputs), outputs, SCALAR_DISTRIBUTIONS, strict=True
    ):
        assert (draws.shape, draws.dtype) == (output.type.shape, output.dtype)
        assert_distribution(draws, reference(*map(np.array, values)), op.name)


def test_categorical_frequencies_match_the_probabilities(rng):
    batched, unbatched = evaluate_outputs(
        [T.random.categorical(P, size=(DRAW_COUNT, 2), rng=rng), T.random.choice(3, DRAW_COUNT, p=P[1], rng=rng)]
    )
    assert_frequencies(batched, P)
    assert_frequencies(unbatched, P[1])


@pytest.mark.parametrize("trial_count", [1, 12])
def test_multinomial_counts_are_binomial_and_sum_to_n(rng, trial_count):
    counts = evaluate_outputs(T.random.multinomial(trial_count, P, size=(DRAW_COUNT, 2), rng=rng))
    assert (counts.sum(axis=-1) == trial_count).all()
    assert_distribution(counts, stats.binom(trial_count, P.ravel()))


def test_dirichlet_components_are_beta(rng):
    alphas = np.array([0.5, 2, 6])
    draws = evaluate_outputs(T.random.dirichlet(alphas, size=DRAW_COUNT, rng=rng))
    np.testing.assert_allclose(draws.sum(axis=1), 1)
    assert_distribution(draws, stats.beta(alphas, alphas.sum() - alphas))


def test_multivariate_normal_matches_its_mean_and_covariance(rng):
    mean = np.array([1.0, -2])
    covariance = np.array([[2, -1.2], [-1.2, 1]])
    directions = np.array([[1, 0, 1], [0, 1, 1]])
    methods = ["cholesky", "svd", "eigh"]
    expected = stats.norm(mean @ directions, np.sqrt(np.diag(directions.T @ covariance @ directions)))
    for draws in evaluate_outputs(
        [T.random.multivariate_normal(mean, covariance, DRAW_COUNT, name, rng=rng) for name in methods]
    ):
        assert_distribution(draws @ directions, expected)


def test_permutations_are_uniform(rng):
    rows = np.arange(6).reshape(3, 2)
    indices, shuffled = evaluate_outputs([T.random.permutation(x, size=DRAW_COUNT, rng=rng) for x in (3, rows)])
    assert (np.sort(indices) == [0, 1, 2]).all()
    assert (shuffled[..., 1] == shuffled[..., 0] + 1).all()
    assert_frequencies(indices, np.full((3, 3), 1 / 3))
    assert_frequencies(shuffled[..., 0] // 2, np.full((3, 3), 1 / 3))


def test_choice_without_replacement_renormalizes_after_each_draw(rng):
    def choose_pair(rng):
        next_rng, pair = T.random.choice(3, 2, replace=False, p=P[0], rng=rng, return_next_rng=True)
        return pair, next_rng

    pairs = evaluate_outputs(build_scan(choose_pair, outputs_info=[None, rng], n_steps=DRAW_COUNT)[0])
    expected = np.outer(P[0] / (1 - P[0]), P[0]) * (1 - np.eye(3))
    assert_frequencies(pairs @ [3, 1], expected.ravel())


def test_parameters_set_the_shape_without_size(rng):
    x = T.fmatrix()
    outputs = [T.random.uniform(0, 1, rng=rng), T.random.normal(x, 1, rng=rng), T.random.binomial(1, x, rng=rng)]
    scalar, normal, binary = nnlib.function([x], outputs)(np.full((2, 50), 0.5))
    assert (scalar.shape, normal.shape, binary.shape) == ((), (2, 50), (2, 50))
    assert (len(np.unique(normal)), len(np.unique(binary))) == (100, 2)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("poisson", np.nan, "0 <= lam"), ("categorical", 0.3, "sums to 1"), ("bernoulli", 1.5, "p <= 1")],
)
def test_invalid_parameters_raise(rng, name, value, message):
    x = T.vector()
    with pytest.raises(ValueError, match=message):
        nnlib.function([x], getattr(T.random, name)(x, rng=rng))([value, value])
