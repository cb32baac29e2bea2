import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from support import build_mlp, evaluate_graph, make_blobs

import nnlib
from nnlib.initializers import Constant
from nnlib.layers import Dense, Layer, Logistic, Sequential


class NestedModel(Layer):
    def __init__(self):
        self.gain = Constant(1)(4)
        self.blocks = {"first": [Dense(4, 4)], "head": Logistic(4, 3)}
        self.host_variable = pytensor.shared(np.zeros(4, "float32"))
        self.count = nnlib.shared(0)
        self.frozen = nnlib.shared([1.0], trainable=False)

    def apply(self, x, mask=None):
        return self.blocks["head"](self.blocks["first"][0](x * self.gain * self.frozen + self.host_variable))


def test_layer_without_apply_is_abstract():
    class IncompleteLayer(Layer):
        pass

    with pytest.raises(TypeError, match="apply"):
        IncompleteLayer()


def test_attributes_register_variables_under_their_paths():
    names = ["gain", "blocks.first.0.W", "blocks.first.0.b", "blocks.head.W", "blocks.head.b", "host_variable"]
    assert [param.name for param in NestedModel().params] == names
    assert list(NestedModel().variables()) == [*names, "count", "frozen"]


def test_a_layer_appended_later_is_registered():
    model = Sequential(Dense(2, 2))
    model.layers.append(Dense(2, 2))
    assert len(model.params) == 4


def test_a_tied_variable_is_listed_and_updated_once():
    first = Dense(1, 1, W=[[3.0]], b=None)
    model = Sequential(first, Dense(1, 1, W=first.W, b=None), Dense(1, 1, W=first.W.T, b=None))
    assert model.params == [first.W]
    cost = model([[1.0]]).sum()  # `cost` is W³, so its gradient at W = 3 is 27
    evaluate_graph([], updates=nnlib.optimizers.sgd(model.params, T.grad(cost, model.params), 0.1))
    assert first.W.get_value() == pytest.approx(3 - 2.7)


def test_explicit_params_list_selects_the_trained_variables():
    class TheanoStyleLayer(Layer):
        def __init__(self):
            self.W = pytensor.shared(np.ones((4, 4), "float32"), "W")
            self.fixed = pytensor.shared(np.float32(2))
            self.params = [self.W]
            self.params.append(pytensor.shared(np.zeros(4, "float32"), "b"))

        def apply(self, x):
            return T.dot(x, self.W) / self.fixed + self.params[1]

    model = Sequential(TheanoStyleLayer(), Logistic(4, 3))
    assert [param.name for param in model.params] == ["W", "b", "layers.1.W", "layers.1.b"]
    nnlib.fit(model, *make_blobs())
    assert model[0].fixed.get_value() == 2
    assert (model[0].W.get_value() != 1).all()


def test_default_cost_is_the_mean_cross_entropy():
    model = NestedModel()
    (X, Y) = make_blobs()
    cost, probabilities = evaluate_graph([model.cost(X, Y), model(X)])
    assert cost == pytest.approx(-np.log(probabilities[np.arange(len(Y)), Y]).mean(), rel=1e-5)


def test_cost_requires_a_final_logistic_layer():
    X, Y = make_blobs()

    with pytest.raises(TypeError, match="loss="):
        Sequential(build_mlp(), T.log).cost(X, Y)


def test_assigning_a_set_of_layers_raises():
    with pytest.raises(TypeError, match="in a set"):
        NestedModel().sublayers = {Dense(1, 1)}


def test_mutating_discovered_params_raises():
    layer = Dense(2, 2)
    with pytest.raises(TypeError, match="assign"):
        layer.params.remove(layer.W)


def test_params_supports_augmented_assignment():
    layer = Dense(2, 2)
    layer.params += [nnlib.shared(1.0)]
    assert len(layer.params) == 3


def test_model_uses_the_overridden_cost_of_a_logistic_subclass():
    class ScaledLogistic(Logistic):
        def cost(self, x, label):
            return 100 * super().cost(x, label)

    losses = [
        nnlib.evaluate(Sequential(T.tanh, layer_class(4, 3, W=np.eye(4, 3))), *make_blobs())["loss"]
        for layer_class in (Logistic, ScaledLogistic)
    ]
    assert losses[1] == pytest.approx(100 * losses[0])


def test_in_training_selects_by_training_mode():
    output = nnlib.layers.in_training(T.ones(()), T.zeros(()))
    assert [evaluate_graph(output), evaluate_graph(output, training=True)] == [0, 1]
