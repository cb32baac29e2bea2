import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from support import draw_normal, evaluate_graph

import nnlib
from nnlib.layers import BatchNorm, Dense, Dropout, Sequential, in_training
from nnlib.optimizers import accumulated, adam, by_group, sgd

X = 5 + draw_normal(8, 4)
PYTHON_MODE = pytensor.Mode("py", None)
MODELS = {
    "input dropout": lambda: Sequential(Dropout(0.5), Dense(4, 4)),
    "hidden dropout": lambda: Sequential(Dense(4, 4), Dropout(0.5)),
    "batch norm": lambda: BatchNorm(4),
}


def optimize_input(model, rule=None):
    image = nnlib.shared(X)
    grad = T.grad((model(image) ** 2).sum(), image)
    return {"updates": rule([image], [grad]) if rule else {image: image - 0.01 * grad}}


def compute_gradients(model):
    return T.grad((model(X) ** 2).sum(), model.params)


def fill_buffers(model, **settings):
    buffers = [nnlib.shared(param.get_value(), **settings) for param in model.params]
    return {"updates": list(zip(buffers, compute_gradients(model), strict=True))}


def carry_state(model, **settings):
    state = nnlib.shared(X, **settings)
    return {"updates": {state: model(state)}}


def train_extra_weight(model):
    weight = pytensor.shared(np.ones(4, "float32"))
    return {"updates": {weight: weight - T.grad((model(X) @ weight).sum() ** 2, weight)}}


def supply_model_through_givens(model):
    features, weight = T.fmatrix(), nnlib.shared(X[0])
    return {"outputs": T.grad((features @ weight).sum(), weight), "givens": {features: model(X)}}


AMBIGUOUS_MODE_CASES = {
    "input, by hand": optimize_input,
    "input, by a rule": lambda model: optimize_input(model, adam),
    "input of a frozen model": lambda model: optimize_input(Sequential(model.freeze(), Dropout(0.1)), adam),
    "gradient buffers": fill_buffers,
    "non-trainable gradient buffers": lambda model: fill_buffers(model, trainable=False),
    "accumulated": lambda model: {"updates": accumulated(model.params, compute_gradients(model)).add},
    "gradient outputs": lambda model: {"outputs": compute_gradients(model)},
    "undeclared state": carry_state,
    "weight outside the layers": train_extra_weight,
    "givens": supply_model_through_givens,
    "weight decay alone": lambda model: {"outputs": model(X), "updates": {p: 0.5 * p for p in model.params}},
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("case", AMBIGUOUS_MODE_CASES)
def test_an_ambiguous_mode_requires_the_training_argument(case, model):
    with pytest.raises(ValueError, match=r"training=True.*training=False"):
        nnlib.function([], **AMBIGUOUS_MODE_CASES[case](MODELS[model]()))


def test_a_pullback_without_a_cost_requires_the_training_argument():
    x = T.fmatrix()
    with pytest.raises(ValueError, match="computes a gradient"):
        nnlib.function([x], T.grad(None, x, known_grads={Dropout(0.5)(x): x}))


@pytest.mark.parametrize("case", ["input, by a rule", "gradient buffers", "undeclared state"])
def test_a_mode_independent_graph_does_not_require_the_training_argument(case):
    assert nnlib.function([], **AMBIGUOUS_MODE_CASES[case](Dense(4, 4)))() == []


def test_optimizing_an_input_in_inference_mode_keeps_the_statistics():
    layer = BatchNorm(4, epsilon=1e-12)
    updates = optimize_input(layer)["updates"]
    evaluate_graph([], updates=updates, training=False)
    np.testing.assert_array_equal(layer.running_mean.get_value(), 0)
    np.testing.assert_allclose(next(iter(updates)).get_value(), 0.98 * X, rtol=1e-6)


@pytest.mark.parametrize("model", MODELS)
def test_updating_a_layer_parameter_infers_training_mode(model):
    model = MODELS[model]()
    assert nnlib.function([], updates=sgd(model.params, compute_gradients(model))).training


def test_a_manual_layer_update_infers_training_mode():
    layer, dropped = Dense(4, 1), Dropout(0.5)(X)
    assert (evaluate_graph(dropped, updates={layer.W: layer.W - T.grad(layer(dropped).sum(), layer.W)}) == 0).any()


@pytest.mark.parametrize("source", ["input", "data set", "slice of a data set"])
def test_an_update_rule_on_all_standalone_weights_infers_training_mode(source):
    x, index, data, weight = T.fmatrix(), T.lscalar(), nnlib.shared(X), pytensor.shared(np.zeros(4, "float32"))
    inputs, arguments, givens = {
        "input": ([x], [X], {}),
        "data set": ([], [], {x: data}),
        "slice of a data set": ([index], [0], {x: data[index * 8 : (index + 1) * 8]}),
    }[source]
    dropped = Dropout(0.5)(x)
    updates = sgd([weight], [T.grad((dropped @ weight).sum(), weight)], learning_rate=1)

    rows = nnlib.function(inputs, dropped, updates, givens)(*arguments)

    assert (rows == 0).any()
    np.testing.assert_allclose(weight.get_value(), -rows.sum(axis=0), rtol=1e-5)


INPUT_COSTS = {
    "no weights or data": lambda image, target: Dropout(0.5)(T.tanh(image)).sum(),
    "no weights": lambda image, target: ((Dropout(0.5)(image) - target) ** 2).sum(),
    "constant weights": lambda image, target: Dropout(0.5)((image + target) @ X[:4]).sum(),
}


@pytest.mark.parametrize("build_cost", INPUT_COSTS.values(), ids=INPUT_COSTS)
def test_optimizing_an_input_without_shared_weights_requires_the_training_argument(build_cost):
    image, target = nnlib.shared(X), T.fmatrix()
    with pytest.raises(ValueError, match="may be a parameter, an input"):
        nnlib.function([target], updates=sgd([image], [T.grad(build_cost(image, target), image)]))


def test_updating_only_a_data_set_requires_the_training_argument():
    x, perturbation = T.fmatrix(), nnlib.shared(X)
    cost = MODELS["hidden dropout"]()(x + perturbation).sum()
    with pytest.raises(ValueError, match="may be a parameter, an input"):
        nnlib.function([], updates=sgd([perturbation], [T.grad(cost, perturbation)]), givens={x: nnlib.shared(X)})


def test_non_trainable_state_updates_infer_inference_mode():
    state, total = nnlib.shared(X, trainable=False), nnlib.shared(0.0)
    output = Dropout(0.5)(state @ np.eye(4, dtype="float32")) + in_training(T.constant(1), T.constant(0))
    evaluate_graph([], updates={state: 2 * output, total: total + output.sum()})
    np.testing.assert_array_equal(state.get_value(), 2 * X)
    assert total.get_value() == pytest.approx(X.sum())


def test_batch_norm_inside_givens_updates_its_statistics():
    layer, features = BatchNorm(4), T.fmatrix()
    evaluate_graph(features.sum(), givens={features: layer(X)}, training=True)
    np.testing.assert_allclose(layer.running_mean.get_value(), 0.1 * X.mean(axis=0), rtol=1e-5)


def build_manual_sgd_updates(params, grads):
    return [(param, param - 0.1 * grad) for param, grad in zip(params, grads, strict=True)]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "rule", [sgd, by_group(adam, {}), lambda params, grads: accumulated(params, grads).add, build_manual_sgd_updates]
)
def test_pytensor_function_rejects_updates_that_depend_on_the_mode(model, rule):
    model = MODELS[model]()
    with pytest.raises(ValueError, match=r"Compile the updates with nnlib\.function"):
        pytensor.function([], updates=rule(model.params, compute_gradients(model)))


@pytest.mark.parametrize("build_arguments", [fill_buffers, train_extra_weight])
def test_pytensor_function_rejects_gradient_updates_of_undeclared_variables(build_arguments):
    with pytest.raises(ValueError, match="would run in inference mode"):
        pytensor.function([], **build_arguments(MODELS["input dropout"]()), mode=PYTHON_MODE)


def test_pytensor_function_rejects_training_on_dropout_in_givens():
    x, layer = T.fmatrix(), Dense(4, 1)
    updates = build_manual_sgd_updates(layer.params, T.grad(layer(x).sum(), layer.params))
    with pytest.raises(ValueError, match="The update of 'W'"):
        pytensor.function([], updates=updates, givens=[(x, Dropout(0.5)(X))], mode=PYTHON_MODE)


def test_pytensor_function_accepts_state_updates_and_gradient_outputs():
    state = nnlib.shared(X)
    output = 2 * Dropout(0.5)(state)

    gradient = pytensor.function([], T.grad(output.sum(), state), updates={state: output}, mode=PYTHON_MODE)()

    np.testing.assert_array_equal(gradient, 2)
    np.testing.assert_array_equal(state.get_value(), 2 * X)


def test_updating_only_an_embedding_before_batch_norm_requires_the_training_argument():
    embedding = nnlib.layers.Embedding(2, 4)
    classifier = nnlib.layers.Sequential(nnlib.layers.BatchNorm(4), nnlib.layers.Logistic(4, 2))
    ids = T.ivector()
    grads = T.grad(classifier.cost(embedding(ids), ids), embedding.params)

    with pytest.raises(ValueError, match=r"statistic .* training="):
        nnlib.function([ids], updates=nnlib.optimizers.sgd(embedding.params, grads))
