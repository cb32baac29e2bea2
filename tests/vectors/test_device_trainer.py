"""Tests of `DeviceTrainer` on JAX's default device."""

import jax
import numpy as np
import pytest
from support import draw_normal

from nnlib import vectors
from nnlib.vectors.cpu_trainer import CpuTrainer
from nnlib.vectors.device_trainer import DeviceTrainer
from nnlib.vectors.encoded_corpus import END

DEVICE = jax.default_backend()


@pytest.mark.parametrize("cbow", [False, True])
def test_small_steps_match_the_cpu_trainer(cbow):
    """Training is deterministic with window=1 and a noise distribution concentrated on one token."""
    counts = np.array([1, 1e-30, 1e-30, 1e-30])
    ids = np.array([3, 1, 0, 2, END, 1, END, 2, 3, 3, 1], "int32")
    results = []
    for trainer in (CpuTrainer(counts, 4, 1, 2, cbow), DeviceTrainer(counts, 4, 1, 2, cbow, DEVICE)):
        trainer.inputs[:], trainer.outputs[:] = initial_weights = draw_normal(2, 4, 4)
        loss = trainer.train_block(ids, range(1, 10), [1e-3, 1e-3], 0)
        results.append([*loss, *(1e3 * (np.stack([trainer.inputs, trainer.outputs]) - initial_weights)).ravel()])
    np.testing.assert_allclose(*results, rtol=0.03, atol=0.03)


def test_training_is_stable_when_one_token_is_half_of_the_corpus():
    rng = np.random.default_rng(0)
    topics = [[f"{topic}{index}" for index in range(5)] + ["the"] * 5 for topic in "ab"]
    sentences = [rng.choice(topics[index % 2], 20).tolist() for index in range(10_000)]
    trained = vectors.train(sentences, 8, sample=0, epochs=1, learning_rate=0.2, device=DEVICE)
    assert [token[0] for token, _ in trained.neighbours("a0", 4)] == ["a"] * 4
    assert abs(trained.vectors).max() < 5
