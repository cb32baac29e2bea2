import numpy as np
import pytensor.tensor as T
import pytest
from support import compute_log_softmax, draw_normal, evaluate_graph

import nnlib
from nnlib.layers import SkipGram
from nnlib.ops.sparse_gradients import get_scatter_node
from nnlib.optimizers import adagrad, sgd

CENTERS = np.array([0, 3, 3])
CONTEXTS = np.array([1, 2, 5])
NOISE = np.array([4, 2, 4, 0])
COUNTS = np.array([0, 50, 20, 9, 3, 1, 0])
LOG_UNIFORM = np.diff(np.log(np.arange(1, 9))) / np.log(8)


@pytest.mark.parametrize("loss", ["softmax", "nce", "negative_sampling"])
def test_loss_matches_numpy(loss):
    model = SkipGram(7, 4, loss)
    scores = model.embedding.W.get_value()[CENTERS] @ model.output.W.get_value().T
    if loss != "negative_sampling":
        model.bias.set_value(draw_normal(7))
        scores += draw_normal(7) - (np.log(4 * LOG_UNIFORM) if loss == "nce" else 0)
    noise_mask = CONTEXTS[:, None] != NOISE if loss == "negative_sampling" else 1
    sampled_loss = np.logaddexp(0, -scores[range(3), CONTEXTS]) + (np.logaddexp(0, scores[:, NOISE]) * noise_mask).sum(
        axis=1
    )
    expected = -compute_log_softmax(scores)[range(3), CONTEXTS] if loss == "softmax" else sampled_loss
    assert evaluate_graph(model.cost(CENTERS, CONTEXTS, noise=NOISE)) == pytest.approx(expected.mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("counts", "probabilities"), [(None, LOG_UNIFORM), (COUNTS, COUNTS**0.75 / (COUNTS**0.75).sum())]
)
def test_each_step_resamples_from_the_noise_distribution(counts, probabilities):
    sample_noise = nnlib.function([], SkipGram(7, 4, counts=counts).draw(50_000), training=True)
    first = sample_noise()
    second = sample_noise()
    assert (first != second).any()
    assert (abs(np.bincount(first, minlength=7) / 50_000 - probabilities) <= 4 * np.sqrt(probabilities / 50_000)).all()


@pytest.mark.parametrize("optimizer", [sgd, adagrad])
@pytest.mark.parametrize("loss", ["nce", "negative_sampling"])
def test_sampled_loss_updates_are_sparse(loss, optimizer):
    model = SkipGram(1000, 4, loss)
    updates = optimizer(model.params, T.grad(model.cost(T.ivector(), T.ivector()), model.params))

    assert updates.keys() >= set(model.params)
    assert all(get_scatter_node(update) for variable, update in updates.items() if variable.ndim)


@pytest.mark.parametrize("loss", ["softmax", "nce", "negative_sampling"])
def test_training_learns_the_context_of_each_center(loss, tmp_path):
    model = SkipGram(8, 8, loss, n_samples=4, counts=np.ones(8))
    centers = np.arange(4000) % 8
    nnlib.fit(model, centers, (centers + 3) % 8, optimizer=lambda params, grads: sgd(params, grads, 1.0), epochs=3)
    nnlib.save(model, tmp_path / "model")
    scores = nnlib.predict(nnlib.load(tmp_path / "model"), np.arange(8)) @ model.output.W.get_value().T
    if model.bias is not None:
        scores = scores + model.bias.get_value()

    assert scores.argmax(axis=1).tolist() == [3, 4, 5, 6, 7, 0, 1, 2]


@pytest.mark.parametrize(("contexts", "message"), [([1, 7], "context id 7"), ([1], r"\(2,\) and \(1,\)")])
def test_invalid_pairs_raise(contexts, message):
    with pytest.raises(ValueError, match=message):
        evaluate_graph(SkipGram(7, 4).cost([0, 1], contexts))
