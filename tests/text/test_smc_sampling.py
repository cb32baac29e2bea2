from collections import Counter
from itertools import product

import numpy as np
import pytest
from oracle import randomize_parameters

import nnlib
from nnlib.text import LanguageModel, Vocabulary


def test_samples_match_the_distribution_conditioned_on_the_constraint():
    """Without resampling, constraining the last token would not change the distribution of the first two tokens."""
    model = randomize_parameters(LanguageModel(Vocabulary("abc"), dim=4))
    model[-1].W.set_value(12 * model[-1].W.get_value())
    texts = np.array([(1, *pair, 2) for pair in product([1, 2, 3], repeat=2)])
    token_probabilities = np.take_along_axis(nnlib.predict(model, texts[:, :-1]), texts[:, 1:, None], 2)[..., 0]
    expected, unconditioned = (
        p / p.sum() for p in (token_probabilities.prod(axis=1), token_probabilities[:, :2].prod(axis=1))
    )

    def get_allowed_mask(ids):
        return np.arange(4) == 2 if ids.shape[1] == 2 else np.ones(4, bool)

    sample_counts = Counter(
        tuple(model.generate_guided("a", 3, get_allowed_mask, candidates=200, seed=seed)) for seed in range(500)
    )
    actual = np.array([sample_counts[tuple(text[1:])] for text in texts]) / 500
    assert abs(actual - expected).sum() < 0.15 < abs(unconditioned - expected).sum() / 2


@pytest.mark.parametrize(("mask", "message"), [(np.zeros(3, bool), "No token is allowed"), (np.ones(3), "booleans")])
def test_invalid_or_empty_mask_raises(mask, message):
    with pytest.raises(ValueError, match=message):
        LanguageModel(Vocabulary("ab"), dim=4).generate_guided("a", 2, lambda ids: mask)


def test_bias_is_added_to_the_logits():
    model = LanguageModel(Vocabulary("ab"), dim=4)
    bias = np.array([-50, 0, 1.5], "float32")
    options = {"allowed": lambda ids: np.ones(3, bool), "temperature": 0.7, "seed": 0}

    actual = model.generate_guided("a", 40, bias=lambda ids: bias, **options)

    model[-1].b.set_value(model[-1].b.get_value() + bias)
    np.testing.assert_array_equal(actual, model.generate_guided("a", 40, **options))
