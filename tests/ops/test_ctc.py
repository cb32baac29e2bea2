"""Tests of `costs.ctc_loss` against PyTorch and the enumeration of all alignments."""

from functools import cache

import numpy as np
import pytensor.tensor as T
import pytest
from alignments import enumerate_labelings
from support import draw_normal, evaluate_graph

import nnlib
from nnlib.costs import ctc_loss
from nnlib.text import pad

BLANK = 1
LOGITS = draw_normal(4, 5, 3)
LABELS, LABEL_MASK = pad([[0, 2, 0], [2, 2], [], [0]])
MASK = np.arange(5) < np.array([5, 3, 4, 1])[:, None]


@cache
def compile_loss_and_gradient():
    logits = T.ftensor3()
    inputs = [logits, T.lmatrix(), T.matrix(dtype="bool"), T.matrix(dtype="bool")]
    loss = ctc_loss(*inputs, blank=BLANK)
    return nnlib.function(inputs, [loss, T.grad(loss, logits)])


def compute_torch_results(torch, logits, labels, mask, label_mask):
    """Return PyTorch's loss and gradient, computed in float64."""
    x = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    arguments = map(torch.tensor, [labels, mask.sum(1), label_mask.sum(1)])
    loss = torch.nn.functional.ctc_loss(x.log_softmax(2).transpose(0, 1), *arguments, BLANK, "none").mean()
    loss.backward()
    return loss.item(), x.grad.numpy()


@pytest.mark.parametrize("scale", [0, 1, 1000])
def test_loss_and_gradient_match_pytorch(torch, scale):
    arrays = scale * LOGITS, LABELS, MASK, LABEL_MASK
    expected_loss, expected_grad = compute_torch_results(torch, *arrays)

    loss, grad = compile_loss_and_gradient()(*arrays)

    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    np.testing.assert_allclose(grad, expected_grad, atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_loss_matches_enumeration_for_any_padding_positions(seed):
    rng = np.random.default_rng(seed)
    logits = draw_normal(4, 5, 3, seed=seed)
    mask = rng.permuted(MASK, axis=1)
    label_mask = rng.permuted(LABEL_MASK, axis=1)
    labels = np.full(LABELS.shape, -1)
    labels[label_mask] = LABELS[LABEL_MASK]
    logits[~mask] = np.nan
    rows = zip(logits, labels, mask, label_mask, strict=True)
    expected = -np.mean([enumerate_labelings(x[m], BLANK)[tuple(y[n])] for x, y, m, n in rows])

    loss, _ = compile_loss_and_gradient()(logits, labels, mask, label_mask)

    np.testing.assert_allclose(loss, expected, rtol=1e-5)


def test_padding_positions_do_not_change_the_gradient():
    mask = np.random.default_rng(0).permuted(MASK, axis=1)
    logits = np.full_like(LOGITS, np.nan)
    logits[mask] = LOGITS[MASK]
    expected = np.zeros_like(LOGITS)
    expected[mask] = compile_loss_and_gradient()(LOGITS, LABELS, MASK, LABEL_MASK)[1][MASK]

    _, grad = compile_loss_and_gradient()(logits, LABELS, mask, LABEL_MASK)

    np.testing.assert_allclose(grad, expected, atol=1e-6)


def test_a_fully_masked_sequence_is_not_counted():
    mask = MASK & np.array([True, False, False, False])[:, None]

    loss, _ = compile_loss_and_gradient()(LOGITS, LABELS, mask, LABEL_MASK)

    np.testing.assert_allclose(loss, -enumerate_labelings(LOGITS[0], BLANK)[0, 2, 0], rtol=1e-5)


def test_a_logit_of_minus_infinity_excludes_alignments(torch):
    logits = LOGITS.copy()
    logits[0, 1, :2] = -np.inf
    expected_loss, expected_grad = compute_torch_results(torch, logits.clip(-1e4), LABELS, MASK, LABEL_MASK)

    loss, grad = compile_loss_and_gradient()(logits, LABELS, MASK, LABEL_MASK)

    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    np.testing.assert_allclose(grad, expected_grad, atol=1e-6)


def test_a_softmax_output_is_read_as_probabilities():
    expected = -enumerate_labelings(500 * LOGITS[0], 0)[1, 2]

    loss = evaluate_graph(ctc_loss(T.special.softmax(500 * LOGITS[:1], axis=-1), [[1, 2]]))

    np.testing.assert_allclose(loss, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("row", "label", "message"),
    [
        (0, 3, "Got label 3, but the classes run from 0 to 2"),
        (0, BLANK, "labels contains 1, the id of the blank"),
        (1, 2, "is 2 time steps too short"),
    ],
)
def test_invalid_labels_raise(row, label, message):
    labels = LABELS.copy()
    labels[row] = label
    label_mask = LABEL_MASK.copy()
    label_mask[row] = True

    with pytest.raises(ValueError, match=message):
        compile_loss_and_gradient()(LOGITS, labels, MASK, label_mask)


def test_a_blank_outside_the_classes_raises():
    with pytest.raises(ValueError, match="blank is 3, but the classes run from 0 to 2"):
        evaluate_graph(ctc_loss(LOGITS[:1], [[1]], blank=3))


def test_two_label_masks_raise():
    with pytest.raises(TypeError, match="label_mask is given too"):
        ctc_loss(LOGITS, (LABELS, LABEL_MASK), label_mask=LABEL_MASK)
