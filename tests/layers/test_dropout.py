import numpy as np
import pytensor.tensor as T
import pytest

import nnlib
from nnlib.layers import Dropout

ONES = np.ones((200, 100), "float32")


def compile_mask_sampler(rate=0.5, build_outputs=lambda x, dropout: dropout(x)):
    x = T.fmatrix()
    f = nnlib.function([x], build_outputs(x, Dropout(rate)), training=True)
    return lambda: f(ONES)


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_mask_has_the_expected_rate_and_scale(rate):
    mask = compile_mask_sampler(rate)()
    assert np.unique(mask) == pytest.approx([0, 1 / (1 - rate)])
    assert (mask == 0).mean() == pytest.approx(rate, abs=4 * (rate * (1 - rate) / mask.size) ** 0.5)


def test_masks_are_uncorrelated_across_steps_call_sites_and_elements():
    sample_masks = compile_mask_sampler(build_outputs=lambda x, dropout: [dropout(x), dropout(x)])
    samples = [mask.ravel() for _ in range(5) for mask in sample_masks()]
    samples += [np.roll(samples[0], shift) for shift in (1, 2, 64, 100)]
    assert np.abs(np.corrcoef(samples) - np.eye(len(samples))).max() < 4.5 / ONES.size**0.5


def test_reseeding_reproduces_the_masks():
    sample_masks = compile_mask_sampler()
    first = sample_masks()
    second = sample_masks()
    assert (first != second).any()
    nnlib.seed(0)
    # The random stream does not depend on when the graph was built.
    np.testing.assert_array_equal([sample_masks(), compile_mask_sampler()()], [first, second])


def test_different_seeds_give_different_masks():
    sample_masks = compile_mask_sampler()
    nnlib.seed(0)
    first = sample_masks()

    nnlib.seed(1)
    assert (sample_masks() != first).any()


def test_the_gradient_uses_the_mask_of_the_output():
    output, gradient = compile_mask_sampler(build_outputs=lambda x, dropout: [y := dropout(x), T.grad(y.sum(), x)])()
    assert (output == 0).any()
    np.testing.assert_array_equal(gradient, output)


@pytest.mark.parametrize("rate", [1, -0.1, 50])
def test_out_of_range_rate_raises(rate):
    with pytest.raises(ValueError, match=str(rate)):
        Dropout(rate)
