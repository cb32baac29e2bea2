"""Tests that `evaluate` averages the CTC loss and the CRF cost over sequences, with the mask of the model's output."""

import numpy as np
import pytest
from alignments import enumerate_labelings
from support import compute_log_softmax, draw_normal

import nnlib
from nnlib.layers import CRF, MaxPool1D, Sequential
from nnlib.metrics import tag_accuracy
from nnlib.text import pad

X = draw_normal(4, 6, 3)
MASK = np.array([[1] * 6, [0, 0, 0, 0, 1, 1], [1, 1, 1, 1, 0, 0], [0] * 6], bool)


def test_ctc_loss_is_a_weighted_mean_over_the_downsampled_sequences():
    transcripts = [[1, 2], [2], [1], []]
    weights = [1, 2, 4, 8]
    pooled = [x[mask].reshape(-1, 2, 3).max(axis=1) for x, mask in zip(X[:3], MASK[:3], strict=True)]
    losses = [-enumerate_labelings(x, 0)[tuple(y)] for x, y in zip(pooled, transcripts[:3], strict=True)]

    results = nnlib.evaluate(
        MaxPool1D(2), X, pad(transcripts), mask=MASK, sample_weight=weights, loss=nnlib.costs.ctc_loss, batch_size=2
    )

    assert results["loss"] == pytest.approx(np.average(losses, weights=weights[:3]), rel=1e-5)


def test_the_crf_cost_is_a_mean_over_sequences_and_its_accuracy_over_time_steps():
    """With zero weights, the tags are independent. The pooling layer moves the left padding to the end."""
    tags = np.random.default_rng(0).integers(0, 3, MASK.shape)
    log_p = np.take_along_axis(compute_log_softmax(X), tags[:, :, None], axis=2)
    expected = {"loss": -log_p[MASK].sum() / 3, "tag_accuracy": (X.argmax(axis=2) == tags)[MASK].mean()}

    results = nnlib.evaluate(Sequential(MaxPool1D(1), CRF(3)), X, tags, mask=MASK, metrics=[tag_accuracy], batch_size=2)

    assert results == pytest.approx(expected, rel=1e-5)
