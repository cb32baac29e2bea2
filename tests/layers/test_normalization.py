from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from oracle import assert_matches_torch, call_module_channels_first, randomize_parameters
from support import draw_normal, evaluate_graph, flatten_weights, make_blobs

import nnlib
from nnlib.layers import BatchNorm, Dense, GroupNorm, LayerNorm, Logistic, RMSNorm, Sequential


def test_layer_norm_matches_torch(torch):
    assert_matches_torch(LayerNorm(5), torch.nn.LayerNorm(5), 3 + draw_normal(2, 3, 5))


def test_rms_norm_matches_torch(torch):
    assert_matches_torch(RMSNorm(5), torch.nn.RMSNorm(5, 1e-6), 3 + draw_normal(2, 3, 5))


@pytest.mark.parametrize("shape", [(6, 3), (2, 5, 3), (2, 4, 5, 3)], ids=str)
def test_batch_norm_matches_torch_in_training_and_inference(torch, shape):
    layer = BatchNorm(3)
    module = (torch.nn.BatchNorm2d if len(shape) == 4 else torch.nn.BatchNorm1d)(3)
    assert_matches_torch(layer, module, 2 + 3 * draw_normal(*shape), call_module_channels_first, training=True)
    np.testing.assert_allclose(layer.running_mean.get_value(), module.running_mean, rtol=1e-5)
    np.testing.assert_allclose(layer.running_variance.get_value(), module.running_var, rtol=1e-5)
    assert_matches_torch(layer, module, draw_normal(*shape, seed=2), call_module_channels_first)


@pytest.mark.parametrize("layer_class", [BatchNorm, LayerNorm, RMSNorm])
def test_padding_changes_neither_values_nor_gradients_nor_statistics(layer_class):
    X = draw_normal(3, 4, 2)
    mask = np.arange(4) < np.array([[4], [1], [0]])
    X[~mask] = np.nan
    unmasked_layer = randomize_parameters(layer_class(2))
    masked_layer = randomize_parameters(layer_class(2))
    outputs = {unmasked_layer: unmasked_layer(X[mask]), masked_layer: masked_layer(X, mask)[np.nonzero(mask)]}
    unmasked_results, masked_results = (
        evaluate_graph([y, *T.grad((y**3).sum(), layer.params)], training=True) for layer, y in outputs.items()
    )
    for expected, actual in zip(
        [*unmasked_results, flatten_weights(unmasked_layer)],
        [*masked_results, flatten_weights(masked_layer)],
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_only_training_updates_the_running_statistics():
    model = Sequential(BatchNorm(4), Logistic(4, 3))
    (X, Y) = make_blobs(201)
    nnlib.fit(model, 5 + X, Y, epochs=20, batch_size=50, validation=(X - 100, Y))
    np.testing.assert_allclose(model[0].running_mean.get_value(), 5 + X.mean(axis=0), atol=0.1)
    initial_weights = flatten_weights(model)
    nnlib.predict(model, X)
    nnlib.evaluate(model, X, Y)
    np.testing.assert_array_equal(flatten_weights(model), initial_weights)


def test_reused_batch_norm_averages_both_updates():
    layer = BatchNorm(1, momentum=1)
    evaluate_graph([layer([[0.0], [2.0]]), layer([[4.0], [6.0]])], training=True)
    assert layer.running_mean.get_value() == 3


def test_frozen_layer_is_not_updated_until_unfrozen(tmp_path):
    nnlib.save(Sequential(Sequential(Dense(4, 5), BatchNorm(5)).freeze(), Logistic(5, 3)), tmp_path / "model")
    model = nnlib.load(tmp_path / "model")
    initial_weights = flatten_weights(model[0])
    fit = partial(nnlib.fit, model, *make_blobs(), optimizer=nnlib.optimizers.adamw)
    fit()
    np.testing.assert_array_equal(flatten_weights(model[0]), initial_weights)
    assert len(model.params) == 2

    model.unfreeze()
    assert len(model.params) == 6
    fit()
    assert (flatten_weights(model[0]) != initial_weights).mean() > 0.8


def test_fitting_a_fully_frozen_model_raises():
    model = Sequential(BatchNorm(4), Logistic(4, 3)).freeze()

    with pytest.raises(ValueError, match="frozen"):
        nnlib.fit(model, *make_blobs())


def test_batch_norm_inside_scan_raises_in_training():
    outputs = pytensor.scan(BatchNorm(2), [T.as_tensor(draw_normal(3, 4, 2))], return_updates=False)
    assert evaluate_graph(outputs).shape == (3, 4, 2)
    with pytest.raises(ValueError, match="BatchNorm inside scan"):
        evaluate_graph(outputs, training=True)


def test_running_statistics_are_saved(tmp_path):
    layer = BatchNorm(2)
    layer.running_mean.set_value(np.float32([1, 2]))
    layer.running_variance.set_value(np.float32([4, 16]))

    nnlib.save(layer, tmp_path / "model")

    np.testing.assert_allclose(nnlib.predict(nnlib.load(tmp_path / "model"), [[3.0, 10.0]]), [[1, 2]], atol=1e-5)


@pytest.mark.parametrize(("shape", "groups"), [((3, 6), 2), ((2, 3, 4, 6), 3)], ids=str)
def test_group_norm_matches_torch(torch, shape, groups):
    module = torch.nn.GroupNorm(groups, 6)

    assert_matches_torch(GroupNorm(6, groups), module, 3 + draw_normal(*shape), call_module_channels_first)


def test_group_norm_of_masked_rows_matches_torch_on_the_cropped_image(torch):
    X = draw_normal(1, 4, 3, 4)
    X[:, [0, 3]] = np.nan
    expected = call_module_channels_first(torch.nn.GroupNorm(2, 4), torch.tensor(X[:, 1:3])).detach()

    actual = evaluate_graph(GroupNorm(4, 2)(X, np.array([[False, True, True, False]])))

    np.testing.assert_allclose(actual[:, 1:3], expected, atol=1e-5)


def test_group_norm_rejects_the_argument_order_of_torch():
    with pytest.raises(ValueError, match=r"groups \(8\) must divide n \(2\).*GroupNorm\(n, groups\)"):
        GroupNorm(2, 8)
