"""Helpers that compare a layer with a reference implementation."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import pytensor.tensor as T
from support import draw_normal, evaluate_graph

import nnlib


def randomize_parameters(model):
    """Set every parameter of `model` to random values, and return `model`."""
    for seed, param in enumerate(model.params):
        param.set_value(0.5 * draw_normal(*param.type.shape, seed=seed))
    return model


def load_torch_state(model, state):
    from safetensors.torch import save_file

    with tempfile.TemporaryDirectory() as directory:
        save_file({name: x.contiguous() for name, x in state.items()}, Path(directory) / "state.safetensors")
        return nnlib.load_torch(Path(directory) / "state.safetensors", model)


def call_module_channels_first(module, x):
    return module(x.movedim(-1, 1)).movedim(1, -1)


def assert_matches_torch(layer, module, X, call=lambda module, x: module(x), mask=None, training=False):
    """Load the weights of `module` into `layer`, and compare the outputs and the input and weight gradients."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for param in module.parameters():
        param.data = 0.5 * torch.randn(param.shape, generator=generator)
    load_torch_state(layer, module.state_dict())
    x = T.tensor(dtype="float32", shape=[None] * X.ndim)
    torch_x = torch.tensor(X, requires_grad=True)
    module.zero_grad()
    torch_output = call(module.train(training), torch_x)
    output_grad = draw_normal(*torch_output.shape, seed=1)
    output = layer(x, mask)
    (torch_output * torch.tensor(output_grad)).sum().backward()
    actual_results = nnlib.function(
        [x], [output, *T.grad((output * output_grad).sum(), [x, *layer.params])], training=training
    )(X)

    grads = module.state_dict() | {name: param.grad for name, param in module.named_parameters()}
    # Importing the gradients as weights converts them to the weight layout of `layer`.
    gradient_layer = copy.deepcopy(layer)
    load_torch_state(gradient_layer, grads)
    expected_results = [torch_output.detach(), torch_x.grad, *(param.get_value() for param in gradient_layer.params)]
    for actual, expected in zip(actual_results, expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def assert_padding_invariant(model, X, padded_length):
    """Assert that left and right NaN padding of the sequence `X` preserves the pooled output and the gradients."""
    _, length, feature_count = X.shape
    padded = np.full((3, padded_length, feature_count), np.nan, "float32")  # the last row is fully masked
    padded[0, :length] = X
    padded[1, -length:] = X

    (expected, *expected_grads), (actual, *actual_grads) = (
        evaluate_graph([y, *T.grad(y.sum(), model.params)])
        for y in (model(X), model(padded, ~np.isnan(padded[..., 0])))
    )

    np.testing.assert_allclose(actual, [expected[0], expected[0], np.zeros_like(expected[0])], atol=1e-5)
    for actual_grad, expected_grad in zip(actual_grads, expected_grads, strict=True):
        np.testing.assert_allclose(actual_grad, 2 * expected_grad, atol=1e-4)
