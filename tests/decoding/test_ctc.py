"""Tests of the CTC decoders against enumeration and a dictionary-based prefix search."""

from collections import Counter

import numpy as np
import pytest
from alignments import collapse_alignment, enumerate_labelings
from scipy.special import softmax
from support import draw_normal

from nnlib.decoding import decode_ctc_beam, decode_ctc_greedy

DECODERS = pytest.mark.parametrize("decode", [decode_ctc_greedy, decode_ctc_beam])


def draw_padded_logits(*shape):
    """Return logits with NaN at random padding positions, and their mask. The first row is fully padded."""
    mask = np.random.default_rng(0).random(shape[:2]) < 0.8
    mask[0] = False
    return np.where(mask[:, :, None], draw_normal(*shape), np.nan), mask


def search_with_counters(logits, beam_width):
    """Return the result of prefix beam search with the blank 0. A state is a prefix and its last class."""
    states = {((), 0): 1.0}
    for probabilities in softmax(logits.astype("float64"), axis=1):
        successors = Counter()
        totals = Counter()
        for (prefix, last_class), mass in states.items():
            for label, probability in enumerate(probabilities):
                successor = prefix if label in (0, last_class) else (*prefix, label)
                successors[successor, label] += mass * probability
                totals[successor] += mass * probability
        beam = dict(totals.most_common(beam_width))
        states = {state: mass for state, mass in successors.items() if state[0] in beam}
    return list(next(iter(beam)))


@pytest.mark.parametrize("blank", [0, 2])
def test_greedy_decoding_collapses_the_best_alignment(blank):
    logits, mask = draw_padded_logits(20, 6, 3)
    expected = [list(collapse_alignment(x[m].argmax(axis=1), blank)) for x, m in zip(logits, mask, strict=True)]

    assert decode_ctc_greedy(logits, mask, blank) == expected


@pytest.mark.parametrize("blank", [0, 2])
def test_a_wide_beam_finds_the_most_probable_labels(blank):
    logits, mask = draw_padded_logits(20, 5, 3)
    labelings = [enumerate_labelings(x[m], blank) for x, m in zip(logits, mask, strict=True)]
    expected = [list(max(totals, key=totals.get)) for totals in labelings]

    assert decode_ctc_beam(logits, mask, blank, beam_width=64) == expected


@pytest.mark.parametrize("beam_width", [1, 3, 6])
def test_a_narrow_beam_matches_the_reference_search(beam_width):
    logits = 2 * draw_normal(20, 30, 3)
    expected = [search_with_counters(x, beam_width) for x in logits]

    assert decode_ctc_beam(logits, beam_width=beam_width) == expected


def test_probabilities_decode_like_their_logits():
    logits, mask = draw_padded_logits(10, 6, 3)

    assert decode_ctc_beam(softmax(logits, axis=2), mask, from_logits=False) == decode_ctc_beam(logits, mask)


@pytest.mark.parametrize(
    ("scores", "from_logits", "message"),
    [([0.3, 0.7], None, "could be probabilities"), ([-1, 2], False, "must lie in")],
)
def test_scores_that_contradict_from_logits_raise(scores, from_logits, message):
    with pytest.raises(ValueError, match=message):
        decode_ctc_beam([[scores]], from_logits=from_logits)


@DECODERS
def test_zero_time_steps_decode_to_no_labels(decode):
    assert decode(np.zeros((2, 0, 3))) == [[], []]


@DECODERS
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": np.zeros((2, 3))}, r"has shape \(2, 3\)"),
        ({"logits": [[[0, 0], [0, np.nan]]]}, r"logits\[0, 1\] is nan"),
        ({"mask": [[1, 1, 1]]}, r"mask has shape \(1, 3\)"),
        ({"mask": [[1, 2]]}, "contains 2"),
        ({"blank": 3}, "blank must be at most 2"),
    ],
)
def test_invalid_arguments_raise(decode, arguments, message):
    with pytest.raises(ValueError, match=message):
        decode(**{"logits": np.zeros((1, 2, 3)), **arguments})
