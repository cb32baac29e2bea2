from functools import cache

import numpy as np
import pytensor.tensor as T
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import evaluate_graph

import nnlib
from nnlib.metrics import accuracy, perplexity, top_k_accuracy


@cache
def compile_accuracies():
    scores, labels, mask = T.matrix(), T.lvector(), T.vector()
    metrics = [accuracy(scores, labels, mask), top_k_accuracy(scores, labels, mask, k=3)]
    return nnlib.function([scores, labels, mask], metrics)


@given(
    arrays("float64", (6, 5), elements=st.integers(0, 3)),
    arrays("int64", 6, elements=st.integers(0, 4)),
    arrays("bool", 6),
)
def test_accuracies_agree_with_a_stable_sort(scores, labels, mask):
    is_label = np.argsort(-scores, axis=1, kind="stable") == labels[:, None]
    expected = [is_label[mask, :k].sum() / max(mask.sum(), 1) for k in (1, 3)]
    assert compile_accuracies()(scores, labels, mask) == pytest.approx(expected)


@pytest.mark.parametrize(("row_count", "dtype"), [(41, "float32"), (49, "float64")])
def test_a_perfect_accuracy_equals_one(row_count, dtype):
    model = nnlib.layers.Logistic(2, 2)
    model.W.set_value(np.eye(2, dtype="float32"))
    labels = np.arange(row_count) % 2
    assert nnlib.evaluate(model, np.eye(2, dtype=dtype)[labels], labels)["accuracy"] == 1


def test_nan_scores_count_as_incorrect():
    assert compile_accuracies()(np.full((6, 5), np.nan), np.zeros(6), np.ones(6)) == [0, 0]


def test_the_perplexity_of_uniform_scores_is_the_class_count():
    assert evaluate_graph(perplexity(np.zeros((3, 7)), [0, 1, 6])) == pytest.approx(7)
