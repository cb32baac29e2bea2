import gc
import weakref
from functools import partial, wraps

import numpy as np
import pytest
from support import draw_normal

import nnlib
from nnlib.costs import huber
from nnlib.layers import Dense, Logistic, Sequential, leaky_relu, relu
from nnlib.training import inference


def test_evaluate_reuses_its_graph_for_new_weights_and_data(monkeypatch):
    model = Logistic(2, 2, W=9 * np.eye(2))
    assert nnlib.evaluate(model, np.eye(2), [0, 1])["accuracy"] == 1
    monkeypatch.setattr(inference, "Objective", None)
    model.W.set_value(-np.eye(2))
    assert nnlib.evaluate(model, np.eye(2), [1, 1])["accuracy"] == 0.5


def test_a_changed_loss_invalidates_the_evaluate_cache():
    model, X, scale = Dense(1, 1, W=[[1.0]]), [[4.0]], [1]
    losses = [nnlib.evaluate(model, X, [[0.0]], loss=partial(huber, delta=delta))["loss"] for delta in (1, 2)]
    assert losses == [3.5, 6]

    def compute_loss(output, y):
        return scale[0] * output.sum()

    wrapped_loss = wraps(huber)(lambda output, y, mask=None: compute_loss(output, y))
    for scale[0] in (1, 2):
        assert nnlib.evaluate(model, X, [[0.0]], loss=compute_loss)["loss"] == 4 * scale[0]
        assert nnlib.evaluate(model, X, [[0.0]], loss=wrapped_loss)["loss"] == 4 * scale[0]


@pytest.mark.parametrize("run_inference", [nnlib.evaluate, lambda model, X, _: nnlib.predict(model, X)])
def test_the_cache_holds_no_reference_to_the_model_or_the_data(run_inference):
    model, X = Logistic(2, 2), draw_normal(2, 2).astype("float64")
    run_inference(model, X, [0, 1])
    references = weakref.ref(X), weakref.ref(model)
    del X
    gc.collect()
    assert references[0]() is None
    del model
    gc.collect()
    assert references[1]() is None


def test_model_changes_invalidate_the_predict_cache():
    model, X = Sequential(Dense(1, 1, W=[[1.0]])), [[-2.0]]
    assert nnlib.predict(model, X) == -2
    model[0].activation = partial(leaky_relu, slope=0.5)
    assert nnlib.predict(model, X) == -1
    model.layers.append(relu)
    assert nnlib.predict(model, X) == 0


def test_a_subclass_without_methods_reuses_its_graph(monkeypatch):
    class Identity(Dense):
        """A subclass with only a docstring and annotations."""

        n_in: int

        def __init__(self):
            super().__init__(1, 1, W=[[1.0]])

    class Model(Sequential):
        pass

    model = Model(Identity())
    nnlib.predict(model, [[1.0]])
    monkeypatch.setattr(inference, "function", None)

    assert nnlib.predict(model, [[2.0]]) == 2


def test_adding_a_method_to_a_subclass_invalidates_the_predict_cache():
    class Scaled(Dense):
        pass

    model, scales = Scaled(1, 1, W=[[1.0]]), [2]
    outputs = [nnlib.predict(model, [[1.0]]).item()]

    Scaled._apply_affine = lambda self, x, mask: scales[0] * x
    for scales[0] in (2, 3):
        outputs.append(nnlib.predict(model, [[1.0]]).item())

    assert outputs == [1, 2, 3]


def test_predict_uses_the_current_value_of_a_mutated_constant():
    weight_mask = np.ones((2, 1), "float32")
    model = Dense(2, 1, W=nnlib.shared(np.ones((2, 1), "float32")) * weight_mask)
    nnlib.predict(model, [[1.0, 1.0]])

    weight_mask[0] = 0

    assert nnlib.predict(model, [[1.0, 1.0]]) == 1
