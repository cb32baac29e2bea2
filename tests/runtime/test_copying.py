"""Tests of copying and pickling compiled functions."""

import copy
import pickle

import numpy as np
import pytensor.tensor as T
import pytest
from support import compile_training_step, draw_normal, flatten_weights

import nnlib
from nnlib import layers
from nnlib.optimizers import adam


def round_trip_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, round_trip_pickle])
def test_a_copied_function_trains_independent_weights_identically(duplicate):
    recurrent = layers.Reshape(2, 2), layers.GRU(2, 4), layers.LastStep()
    model = layers.Sequential(*recurrent, layers.BatchNorm(4), layers.Dropout(0.5), layers.Logistic(4, 3))
    train, batch = compile_training_step(model, adam), (draw_normal(8, 4), np.arange(8) % 3)
    train(*batch)
    initial = flatten_weights(model)

    model_copy, train_copy = duplicate((model, train))
    nnlib.seed(1)
    actual = [train_copy(*batch) for _ in range(2)]

    np.testing.assert_array_equal(flatten_weights(model), initial)
    nnlib.seed(1)
    assert actual == [train(*batch) for _ in range(2)]
    np.testing.assert_array_equal(flatten_weights(model_copy), flatten_weights(model))
    assert train_copy.steps == 3


def test_pickling_a_deep_graph_preserves_givens_and_output_structure():
    x, offset = T.vector("x"), T.vector()
    total = x
    for _ in range(300):
        total = T.maximum(total, offset) + x

    restored = round_trip_pickle(nnlib.function([x], {"total": total}, givens=zip([offset], [2 * x], strict=True)))

    np.testing.assert_array_equal(restored(x=[1, 2])["total"], [302, 604])


@pytest.mark.parametrize("duplicate", [copy.copy, lambda function: function.copy()])
def test_a_shallow_copy_shares_the_variables(duplicate):
    counter = nnlib.shared(0.0)
    increment = nnlib.function([], updates={counter: counter + 1})

    duplicate(increment)()
    increment()

    assert counter.get_value() == 2


def test_a_second_order_gradient_leaves_a_recurrence_picklable():
    x = T.ftensor3()
    grad = T.grad(T.sin(layers.RNN(2, 2)(x)).sum(), x)
    T.grad(T.square(grad).sum(), x)
    function = nnlib.function([x], grad)

    np.testing.assert_array_equal(round_trip_pickle(function)(draw_normal(1, 3, 2)), function(draw_normal(1, 3, 2)))


@pytest.mark.parametrize("duplicate", [round_trip_pickle, lambda function: function.copy()])
def test_copying_a_function_with_a_mutated_constant_raises(duplicate):
    x, offsets = T.vector(), np.ones(3)
    function = nnlib.function([x], x + offsets)
    offsets[:] = 7

    with pytest.raises(ValueError, match="array in its graph has changed"):
        duplicate(function)
