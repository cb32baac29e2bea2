"""Tests of `CRF` against the enumeration of all tag sequences, differentiated by PyTorch."""

from functools import cache
from itertools import product

import numpy as np
import pytensor.tensor as T
import pytest
from support import draw_normal

import nnlib
from nnlib.layers import CRF

#: The rows are unpadded, right-padded, padded at the start and inside, of length 1, and fully padded.
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 0]], bool)


@cache
def compile_crf():
    """Return functions of the emissions, weights, tags and mask: for the cost and its gradients, and for decoding."""
    scores = [T.ftensor3(), T.fmatrix(), T.fvector(), T.fvector()]
    tags = T.lmatrix()
    mask = T.matrix(dtype="bool")
    layer = CRF(3, transitions=scores[1], start=scores[2], end=scores[3])
    cost = layer.cost(scores[0], tags, mask)
    compute_cost = nnlib.function([*scores, tags, mask], [cost, *T.grad(cost, scores)])
    return compute_cost, nnlib.function([*scores, mask], layer(scores[0], mask))


def draw_problem(seed, scale=1):
    """Return the emissions and weights, and the tags. Both have invalid values at padding."""
    shapes = [(*MASK.shape, 3), (3, 3), (3,), (3,)]
    scores = [scale * draw_normal(*shape, seed=4 * seed + index) for index, shape in enumerate(shapes)]
    scores[0][~MASK] = np.nan
    return scores, np.where(MASK, np.random.default_rng(seed).integers(0, 3, MASK.shape), -1)


def score_paths(paths, emissions, transitions, start, end):
    """Return the score of each row of `paths`, for the `emissions` of one sequence, as arrays or PyTorch tensors."""
    steps = emissions[np.arange(paths.shape[1]), paths].sum(1) + transitions[paths[:, :-1], paths[:, 1:]].sum(1)
    return start[paths[:, 0]] + steps + end[paths[:, -1]]


def list_paths(length):
    return np.array(list(product(range(3), repeat=length)))


def assert_cost_matches_enumeration(torch, scores, tags):
    emissions, *weights = tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in scores]
    losses = [
        score_paths(list_paths(mask.sum()), x[mask], *weights).logsumexp(0)
        - score_paths(y[None, mask], x[mask], *weights)
        for x, y, mask in zip(emissions, tags, MASK, strict=True)
        if mask.any()
    ]
    expected_cost = torch.cat(losses).mean()
    expected_results = [expected_cost.detach(), *torch.autograd.grad(expected_cost, tensors)]

    results = compile_crf()[0](*scores, tags, MASK)

    for actual, expected in zip(results, expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("scale", [0, 1, 10, 100])
@pytest.mark.parametrize("seed", range(3))
def test_cost_and_gradients_match_enumeration(torch, seed, scale):
    assert_cost_matches_enumeration(torch, *draw_problem(seed, scale))


def test_cost_is_exact_if_the_best_path_starts_with_a_probability_that_underflows(torch):
    scores, tags = draw_problem(0)
    scores[0][0, :2] = [[120, 0, 0], [0, 0, 240]]
    scores[1][0, 2] = -1e4

    assert_cost_matches_enumeration(torch, scores, tags)


def test_scores_of_minus_infinity_exclude_paths(torch):
    scores, tags = draw_problem(0)
    scores[0][0, 1, 2] = -np.inf
    scores[1][:, 2] = -np.inf

    assert_cost_matches_enumeration(torch, scores, tags.clip(max=1))


@pytest.mark.parametrize("seed", range(10))
def test_viterbi_finds_the_best_path(seed):
    (emissions, *weights), _ = draw_problem(seed)
    expected = np.zeros(MASK.shape, "int64")
    for row, mask in enumerate(MASK[:-1]):
        paths = list_paths(mask.sum())
        expected[row, mask] = paths[score_paths(paths, emissions[row, mask], *weights).argmax()]

    actual = compile_crf()[1](emissions, *weights, MASK)

    np.testing.assert_array_equal(actual, expected, strict=True)


def test_decoding_nan_raises():
    scores, _ = draw_problem(0)
    scores[0][0, 1, 1] = np.nan

    with pytest.raises(ValueError, match="best score is nan"):
        compile_crf()[1](*scores, MASK)


@pytest.mark.parametrize(("tag", "message"), [(3, "label 3, but its tags run from 0 to 2"), (2, "the score -inf")])
def test_an_impossible_tag_raises(tag, message):
    scores, tags = draw_problem(0)
    scores[0][0, 0, 2] = -np.inf
    tags[0, 0] = tag

    with pytest.raises(ValueError, match=message):
        compile_crf()[0](*scores, tags, MASK)


def test_an_input_with_another_tag_count_raises():
    with pytest.raises(ValueError, match=r"expected input of shape \(batch, time, 3\)"):
        CRF(3)(np.zeros((1, 2, 4)))
