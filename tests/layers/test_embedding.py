from functools import partial

import numpy as np
import pytensor.tensor as T
import pytest
from support import draw_normal, evaluate_graph

import nnlib
from nnlib.layers import Embedding, Logistic, Sequential
from nnlib.ops.sparse_gradients import get_scatter_node
from nnlib.optimizers import adagrad, adamw, sgd

IDS = np.array([[0, 1, 2], [3, 0, 0]])
INVALID_IDS = [5000, -1, 2**32 + 1, 1.5]


def test_default_weights_are_uniform_in_minus_one_to_one():
    weights = Embedding(500, 20).W.get_value()
    assert (weights.min(), weights.max(), weights.std()) == pytest.approx((-1, 1, 3**-0.5), abs=0.01)


def test_repeated_ids_accumulate_gradients():
    layer = Embedding(3, 2)
    assert evaluate_graph(T.grad(layer([0, 0]).sum(), layer.W)).tolist() == [[2, 2], [0, 0], [0, 0]]


@pytest.mark.parametrize("padding_id", [None, 0])
def test_sgd_update_is_sparse(padding_id):
    layer = Embedding(9, 2, padding_id=padding_id)
    assert get_scatter_node(sgd([layer.W], [T.grad(layer(T.imatrix(), T.matrix()).sum(), layer.W)])[layer.W])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("optimizer", [adagrad, adamw, partial(sgd, weight_decay=0.1, momentum=0.9)])
def test_the_padding_row_is_never_updated_even_after_loading(optimizer, tied, tmp_path):
    embedding = Embedding(4, 3, W=draw_normal(4, 3), padding_id=0)
    nnlib.save(
        Sequential(embedding, Logistic(3, 4, W=embedding.W.T if tied else draw_normal(3, 4))), tmp_path / "model"
    )
    model = nnlib.load(tmp_path / "model")
    nnlib.fit(model, IDS, IDS, optimizer=optimizer, epochs=2)
    assert (model[0].W.get_value() != draw_normal(4, 3)).any(axis=1).tolist() == [False, True, True, True]


def test_padding_row_is_initialized_to_zero():
    assert not Embedding(4, 3, padding_id=1).W.get_value()[1].any()


def test_frozen_embedding_is_never_updated():
    embedding = Embedding(4, 3, W=draw_normal(4, 3), trainable=False)
    nnlib.fit(Sequential(embedding, Logistic(3, 4, W=embedding.W.T)), IDS, IDS, optimizer=adamw)
    evaluate_graph([], updates=adamw([embedding.W], [embedding.W]))
    np.testing.assert_array_equal(embedding.W.get_value(), draw_normal(4, 3))


def test_freezing_an_expression_raises():
    embedding = Embedding(4, 3)

    with pytest.raises(ValueError, match="expression"):
        Embedding(3, 4, W=embedding.W.T, trainable=False)


@pytest.mark.parametrize("invalid_id", INVALID_IDS)
def test_error_reports_the_invalid_id(invalid_id):
    layer = Embedding(5000, 2, name="chars")
    with pytest.raises(ValueError, match=rf"Embedding 'chars' got id {invalid_id}, but valid ids are 0 to 4999"):
        nnlib.predict(layer, [[1, invalid_id]])


@pytest.mark.parametrize("invalid_id", INVALID_IDS)
def test_masked_invalid_id_outputs_zeros(invalid_id):
    layer = Embedding(5000, 2)

    assert not nnlib.predict(layer, [[1, invalid_id]], mask=[[1, 0]])[0, 1].any()
