"""Tests that softmax loss fusion preserves values. The reference is the unfused formula on PyTensor's Python linker."""

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from pytensor.compile import Mode
from pytensor.gradient import disconnected_grad, pushforward
from pytensor.graph import FunctionGraph
from pytensor.graph.replace import graph_replace
from support import draw_normal

import nnlib
from nnlib.costs import softmax_cross_entropy
from nnlib.layers import Logistic
from nnlib.metrics import accuracy
from nnlib.ops.cross_entropy import CrossEntropy, CrossEntropyGradient, SoftmaxLoss
from nnlib.runtime.rewrites.logits import rewrite_probability_losses
from nnlib.runtime.rewrites.loss_fusion import fuse_softmax_losses

CLASS_COUNT = 256
X, LABELS = draw_normal(2, 3, 4), np.array([[0, 1, 2], [255, 7, 7]])


def compute_reference_loss(logits, labels):
    return -(T.special.log_softmax(logits, axis=-1) * np.eye(CLASS_COUNT, dtype="float32")[labels]).sum(-1).mean()


# Each case maps (cost, logits, W, b, x) to outputs and givens.
GRAPH_TOOLS = {
    "gradient for logits": lambda cost, z, W, b, x: (T.grad(cost, [z, W]), {}),
    "second term": lambda cost, z, W, b, x: (T.grad(cost + (z**2).mean(), [z, W, b, x]), {}),
    "function of the cost": lambda cost, z, W, b, x: (T.grad(cost**2, [W, b, x]), {}),
    "consider_constant": lambda cost, z, W, b, x: (
        [T.grad(cost + W.sum(), W, consider_constant=[z])],
        {},
    ),
    "givens for logits": lambda cost, z, W, b, x: ([cost, *T.grad(cost, [W, b])], {z: 3 * T.dot(x, W)}),
    "givens for weights": lambda cost, z, W, b, x: ([cost, T.grad(cost, x)], {W: 2 * W}),
    "graph_replace": lambda cost, z, W, b, x: ([graph_replace(cost, {z: z * disconnected_grad(z)})], {}),
    "pushforward": lambda cost, z, W, b, x: ([pushforward(cost, z, z * z)], {}),
}


@pytest.mark.usefixtures("use_python_linker")
@pytest.mark.parametrize("build_outputs", GRAPH_TOOLS.values(), ids=GRAPH_TOOLS)
def test_graph_transformations_apply_to_the_logits(build_outputs):
    layer, x = Logistic(4, CLASS_COUNT, W=draw_normal(4, CLASS_COUNT), b=draw_normal(CLASS_COUNT, seed=1)), T.ftensor3()
    logits = layer.logits(x)
    outputs, givens = build_outputs(compute_reference_loss(logits, LABELS), logits, layer.W, layer.b, x)
    expected = pytensor.function([x], outputs, givens=givens, mode=Mode("py", None), on_unused_input="ignore")(X)

    outputs, givens = build_outputs(softmax_cross_entropy(logits, LABELS), logits, layer.W, layer.b, x)
    actual = nnlib.function([x], outputs, givens=givens)(X)

    for actual_value, expected_value in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_value, expected_value, rtol=1e-4, atol=1e-5)


WEIGHTS = {
    "default": dict,
    "no bias": lambda: {"b": None},
    "tied": lambda: {"W": nnlib.shared(draw_normal(CLASS_COUNT, 4)).T},
    "unknown shapes": lambda: {
        "W": pytensor.shared(draw_normal(4, CLASS_COUNT)),
        "b": pytensor.shared(draw_normal(CLASS_COUNT)),
    },
    "float64 bias": lambda: {"b": nnlib.shared(np.zeros(CLASS_COUNT))},
}


@pytest.mark.parametrize("make_weights", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize(("dtype", "ndim"), [("float64", 2), ("float32", 3)])
def test_a_training_graph_is_fused(make_weights, dtype, ndim):
    layer, x = Logistic(4, CLASS_COUNT, **make_weights()), T.tensor(dtype=dtype, shape=[None] * ndim)
    labels, mask = (T.tensor(dtype=kind, shape=[None] * (ndim - 1)) for kind in ("int32", "bool"))
    probabilities = layer(x, mask)
    cost = softmax_cross_entropy(probabilities, labels, mask)
    outputs = [cost, accuracy(probabilities, labels, mask), *T.grad(cost, [x, *layer.params])]
    graph = FunctionGraph(outputs=rewrite_probability_losses(outputs))

    op_types = {type(node.op) for node in fuse_softmax_losses(graph).apply_nodes}

    assert op_types & {SoftmaxLoss, CrossEntropy, CrossEntropyGradient} == {SoftmaxLoss}


def test_a_row_of_nan_affects_no_other_row():
    layer, x = Logistic(1, CLASS_COUNT, W=np.eye(1, CLASS_COUNT)), T.fmatrix()
    logits = layer.logits(x)
    gradient = T.grad(softmax_cross_entropy(logits, [0, 0], mask=[1, 0]), layer.b)

    actual_accuracy, actual_gradient = nnlib.function([x], [accuracy(logits, [0, 0]), gradient])([[1], [np.nan]])

    assert actual_accuracy == 0.5
    np.testing.assert_allclose(actual_gradient[:2], np.array([np.e, 1]) / (np.e + 255) - [1, 0], rtol=1e-5)
