import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_matches_torch, assert_padding_invariant, call_module_channels_first, randomize_parameters
from support import draw_normal, evaluate_graph

import nnlib
from nnlib import layers
from nnlib.layers import Conv1D, Conv2D, Dense, Flatten, GlobalAveragePool, GlobalMaxPool, MaxPool2D, Sequential
from nnlib.ops import convolution
from nnlib.ops.convolution import WindowSpec
from nnlib.ops.graph_utils import apply_op

SETTINGS = [
    {},
    {"stride": 2, "padding": 1},
    {"dilation": 2, "groups": 2, "padding": 3},
    {"stride": 2, "dilation": 2, "padding": 5},
    {"stride": 3, "groups": 4, "dilation": 2},
]


@pytest.mark.parametrize("settings", [*SETTINGS, {"padding": "same", "dilation": 2}], ids=str)
@pytest.mark.parametrize("rank", [1, 2])
def test_convolution_matches_torch(torch, rank, settings):
    size = (3, 2)[:rank]
    module = getattr(torch.nn, f"Conv{rank}d")(4, 8, size, **settings)
    layer = getattr(layers, f"Conv{rank}D")(4, 8, size, **settings)
    assert_matches_torch(layer, module, draw_normal(2, *(9, 7)[:rank], 4), call_module_channels_first)


@pytest.mark.parametrize(
    "settings", [*SETTINGS[:3], SETTINGS[4], {"stride": 2, "padding": 2, "output_padding": 1}], ids=str
)
@pytest.mark.parametrize("rank", [1, 2])
def test_transposed_convolution_matches_torch(torch, rank, settings):
    size = (3, 2)[:rank]
    module = getattr(torch.nn, f"ConvTranspose{rank}d")(4, 8, size, **settings)
    layer = getattr(layers, f"ConvTranspose{rank}D")(4, 8, size, **settings)
    assert_matches_torch(layer, module, draw_normal(2, *(5, 6)[:rank], 4), call_module_channels_first)


@pytest.mark.parametrize(
    ("n_in", "settings"),
    [
        (2, {}),
        (16, {"stride": (2, 1, 2), "padding": 1}),
        (4, {"stride": (1, 2, 1), "dilation": (2, 1, 1), "groups": 2}),
    ],
    ids=str,
)
def test_3d_convolution_matches_torch(torch, n_in, settings):
    module = torch.nn.Conv3d(n_in, 4, (3, 2, 2), **settings)
    layer = layers.Conv3D(n_in, 4, (3, 2, 2), **settings)

    assert_matches_torch(layer, module, draw_normal(2, 6, 4, 5, n_in), call_module_channels_first)


def test_transposed_convolution_with_kernel_size_not_divisible_by_stride_matches_torch(torch):
    settings = {"stride": (3, 2), "padding": (5, 1), "output_padding": (2, 0)}
    layer = layers.ConvTranspose2D(3, 2, (5, 4), **settings)
    module = torch.nn.ConvTranspose2d(3, 2, (5, 4), **settings)
    assert_matches_torch(layer, module, draw_normal(2, 6, 4, 3), call_module_channels_first)


@pytest.mark.parametrize("prefix", ["Conv", "ConvTranspose"])
def test_depthwise_convolution_matches_torch(torch, prefix):
    settings = {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 3}
    layer = getattr(layers, f"{prefix}2D")(3, 3, 3, **settings)
    module = getattr(torch.nn, f"{prefix}2d")(3, 3, 3, **settings)
    assert_matches_torch(layer, module, draw_normal(2, 6, 7, 3), call_module_channels_first)


@pytest.mark.parametrize("layer_class", [layers.Conv1D, layers.ConvTranspose1D])
def test_an_empty_batch_has_a_gradient_of_zero(layer_class):
    layer = layer_class(3, 2, 3, stride=2)
    x = T.tensor3()
    x_grad, W_grad = nnlib.function([x], T.grad(layer(x).sum(), [x, layer.W]))(draw_normal(0, 8, 3))

    assert x_grad.shape == (0, 8, 3)
    np.testing.assert_array_equal(W_grad, np.zeros_like(layer.W.get_value()), strict=True)


def test_an_image_with_one_static_and_one_dynamic_size_is_accepted():
    x = T.tensor(dtype="float32", shape=(None, 8, None, 3))

    assert Conv2D(3, 4, 3)(x).type.shape == (None, 6, None, 4)


def test_convolution_with_many_channels_matches_torch(torch):
    settings = {"stride": (2, 1), "padding": 1, "dilation": 2}
    assert_matches_torch(
        Conv2D(16, 2, 2, **settings),
        torch.nn.Conv2d(16, 2, 2, **settings),
        draw_normal(2, 5, 4, 16),
        call_module_channels_first,
    )


def test_convolution_of_a_multi_block_batch_matches_torch(torch):
    assert_matches_torch(
        Conv2D(8, 2, 9, dilation=(2, 1)),
        torch.nn.Conv2d(8, 2, 9, dilation=(2, 1)),
        draw_normal(20, 32, 32, 8) / 30,
        call_module_channels_first,
    )


@pytest.mark.parametrize("settings", [(9, 1, 4), (2, None, 0), (3, None, 0), (3, 2, 1), (2, 3, 1)], ids=str)
@pytest.mark.parametrize(("layer_prefix", "torch_prefix"), [("Max", "Max"), ("Average", "Avg")])
@pytest.mark.parametrize("rank", [1, 2])
def test_pooling_matches_torch_with_ties(torch, rank, layer_prefix, torch_prefix, settings):
    size, stride, padding = settings
    module = getattr(torch.nn, f"{torch_prefix}Pool{rank}d")(size, stride, padding)
    layer = getattr(layers, f"{layer_prefix}Pool{rank}D")(size, stride=stride, padding=padding)
    assert_matches_torch(layer, module, draw_normal(2, *(9, 8)[:rank], 3).round(), call_module_channels_first)


@pytest.mark.parametrize(("layer", "prefix"), [(GlobalMaxPool(), "Max"), (GlobalAveragePool(), "Avg")])
def test_global_pooling_matches_torch(torch, layer, prefix):
    module = torch.nn.Sequential(getattr(torch.nn, f"Adaptive{prefix}Pool2d")(1), torch.nn.Flatten())
    assert_matches_torch(layer, module, draw_normal(2, 4, 5, 3).round(), call_module_channels_first)


CONVOLUTION_SPECS = (WindowSpec(3, 2, 1, 2, 1, 1), WindowSpec(2, 1, 1, 0, 2, 1))
INPUT_DILATED_SPECS = (WindowSpec(3, 1, 2, -1, 2, 3),)
POOLING_SPECS = (WindowSpec(3, 2, 1, 1), WindowSpec(2, 2))


@pytest.mark.parametrize(
    ("op_class", "shapes", "props"),
    [
        (convolution.Convolution, [(2, 5, 6, 4), (6, 2, 3, 2)], {"axes": CONVOLUTION_SPECS, "groups": 2}),
        (convolution.Convolution, [(2, 5, 4), (3, 4, 3)], {"axes": INPUT_DILATED_SPECS, "groups": 1}),
        (convolution.WindowMax, [(2, 5, 7, 3)], {"axes": POOLING_SPECS}),
        (convolution.WindowSum, [(2, 5, 7, 3)], {"axes": POOLING_SPECS}),
    ],
)
def test_inner_graph_matches_the_lowering(op_class, shapes, props):
    inputs = [T.tensor(dtype="float32", shape=[None] * len(shape)) for shape in shapes]
    (lowered_output,) = apply_op(op_class, inputs, **props)
    (inner_output,) = lowered_output.owner.op.build_inner_graph(*inputs)
    outputs = [tensor for y in (lowered_output, inner_output) for tensor in (y, *T.grad(T.sin(y).sum(), inputs))]
    results = nnlib.function(inputs, outputs)(*(draw_normal(*shape).round() for shape in shapes))
    for actual, expected in zip(results[: len(results) // 2], results[len(results) // 2 :], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


@pytest.mark.usefixtures("use_python_linker")
def test_pytensor_function_matches_the_gradient():
    model = Sequential(Conv2D(2, 4, 3, padding=1), MaxPool2D())
    x = T.ftensor4()
    X = draw_normal(2, 5, 4, 2)
    grad = T.grad((model(x) ** 2).sum(), model[0].W)
    np.testing.assert_allclose(pytensor.function([x], grad)(X), nnlib.function([x], grad)(X), atol=1e-4)


def test_second_order_gradient_matches_the_analytic_value():
    layer = Conv1D(1, 1, 2, W=[[[2, 3]]], b=None)
    x = T.constant(draw_normal(1, 2, 1))
    grad = T.grad(layer(x).sum(), x)
    np.testing.assert_allclose(evaluate_graph(T.grad((grad**2).sum(), layer.W)), [[[4, 6]]])


LAYER_FACTORIES = {
    "same": lambda: Conv1D(2, 3, 4, "tanh", padding="same"),
    "valid": lambda: Sequential(Conv1D(2, 3, 3), layers.tanh, layers.MaxPool1D(2), Conv1D(3, 3, 1)),
    "strided": lambda: layers.Residual(Conv1D(2, 3, 3, stride=2, padding=1), shortcut=Conv1D(2, 3, 1, stride=2)),
    "pools": lambda: Sequential(layers.MaxPool1D(3, stride=1, padding=1), layers.AveragePool1D(3, stride=2, padding=1)),
    "transposed": lambda: layers.ConvTranspose1D(2, 3, 3, stride=2),
}


@pytest.mark.parametrize("pool", [GlobalMaxPool, GlobalAveragePool])
@pytest.mark.parametrize("layer_name", LAYER_FACTORIES)
def test_outputs_and_gradients_are_invariant_to_left_and_right_padding(layer_name, pool):
    model = randomize_parameters(Sequential(Dense(2, 2), LAYER_FACTORIES[layer_name](), pool()))
    X = draw_normal(1, 7, 2)

    assert_padding_invariant(model, X, padded_length=12)


@settings(max_examples=8)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 2), st.sampled_from([Conv1D, layers.ConvTranspose1D]))
def test_causal_padding_is_causal_and_has_the_length_of_same_padding(size, stride, dilation, layer_class):
    layer = layer_class(1, 1, size, stride=stride, dilation=dilation, padding="causal")
    X = draw_normal(2, 6, 1)
    X[1, :3] = X[0, :3]
    same_padding_layer = layer_class(1, 1, size, stride=stride, dilation=dilation, padding="same")
    causal, shape = evaluate_graph([layer(X), same_padding_layer(X).shape])
    scale = 1 / stride if layer_class is Conv1D else stride
    assert causal.shape == tuple(shape) == (2, np.ceil(6 * scale), 1)
    np.testing.assert_allclose(*causal[:, : int(np.ceil(3 * scale))], atol=1e-6)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (Conv2D(3, 4, 3), (5, 8, 8), r"Conv2D\(n_in=3.*\(batch, height, width, 3\).*\(5, 8, 8\)"),
        (Conv2D(3, 4, 3), (5, 3, 8, 8), r"Conv2D\(n_in=3.*\(batch, height, width, 3\).*\(5, 3, 8, 8\)"),
        (Conv1D(3, 4, 5), (5, 4, 3), r"Conv1D.*window is larger than the padded input.*\(5, 4, 3\)"),
        (layers.Conv3D(3, 4, 1), (5, 8, 8, 3), r"Conv3D.*\(batch, depth, height, width, 3\).*\(5, 8, 8, 3\)"),
        (MaxPool2D(), (5, 8, 8), r"MaxPool2D.*\(batch, height, width, channels\).*\(5, 8, 8\)"),
        (GlobalMaxPool(), (5, 8), r"GlobalMaxPool.*\(5, 8\)"),
        (Sequential(Flatten(), Dense(10, 2)), (5, 4, 3), r"Dense\(n_in=10.*\(5, 12\)"),
        (layers.Reshape(5, -1), (2, 4, 3), r"Reshape\(shape=\(5, -1\)\).*\(2, 4, 3\)"),
        (layers.Residual(Dense(3, 4)), (2, 3), r"Residual.*4\).*3\).*shortcut"),
    ],
)
def test_shape_error_reports_the_layer_and_both_shapes(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        nnlib.predict(layer, np.ones(shape))


@pytest.mark.parametrize("settings", [{"groups": 2}, {"stride": 0}, {"padding": "full"}, {"dilation": (1, 2, 3)}])
def test_invalid_arguments_raise(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Conv2D(3, 4, 3, **settings)


def test_the_global_maximum_of_many_channels_matches_torch_with_ties(torch):
    module = torch.nn.Sequential(torch.nn.AdaptiveMaxPool1d(1), torch.nn.Flatten())
    assert_matches_torch(GlobalMaxPool(), module, draw_normal(2, 9, 32).round(), call_module_channels_first)


def test_multi_block_depthwise_convolution_matches_torch(torch):
    module = torch.nn.Conv1d(3, 3, 3, padding=1, groups=3)
    assert_matches_torch(Conv1D(3, 3, 3, padding=1, groups=3), module, draw_normal(6, 5, 3), call_module_channels_first)
