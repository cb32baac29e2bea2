"""Tests of upsampling and reflection padding."""

import numpy as np
import pytensor.tensor as T
import pytest
from oracle import assert_matches_torch, call_module_channels_first, load_torch_state
from support import draw_normal

import nnlib
from nnlib import layers
from nnlib.layers import ReflectionPad1D, ReflectionPad2D, Sequential, Upsample1D, Upsample2D


@pytest.mark.parametrize(
    ("layer", "torch_mode"),
    [
        (Upsample2D((2, 3)), "nearest"),
        (Upsample2D((3, 2), "linear"), "bilinear"),
        (layers.Upsample3D((2, 1, 3), "linear", align_corners=True), "trilinear"),
    ],
    ids=repr,
)
def test_upsampling_matches_torch(torch, layer, torch_mode):
    module = torch.nn.Upsample(scale_factor=layer.scale, mode=torch_mode, align_corners=layer.align_corners or None)

    assert_matches_torch(layer, module, draw_normal(2, *(3, 4, 2)[: layer.rank], 2), call_module_channels_first)


def test_asymmetric_reflection_padding_matches_torch(torch):
    module = torch.nn.ReflectionPad3d((0, 1, 3, 3, 2, 0))
    layer = layers.ReflectionPad3D(((2, 0), 3, (0, 1)))

    assert_matches_torch(layer, module, draw_normal(2, 3, 4, 2, 2), call_module_channels_first)


def test_a_padded_convolution_loads_a_module_with_reflect_padding_mode(torch):
    module = torch.nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect")
    model = Sequential(ReflectionPad2D(1), layers.Conv2D(2, 3, 3))

    assert_matches_torch(model, module, draw_normal(2, 3, 4, 2), call_module_channels_first)


def test_masked_sequences_match_torch_and_numpy_on_each_unpadded_sequence(torch):
    """The batch has every mask of 4 steps, so the sequences are padded on either side, in the interior, or empty."""
    masks = np.array(list(np.ndindex(2, 2, 2, 2)), bool)
    X = draw_normal(16, 4, 2)
    X[~masks] = np.nan
    references = {
        Upsample1D(2): torch.nn.Upsample(scale_factor=2),
        Upsample1D(3, "linear"): torch.nn.Upsample(scale_factor=3, mode="linear"),
        Upsample1D(2, "linear", align_corners=True): torch.nn.Upsample(None, 2, "linear", align_corners=True),
        ReflectionPad1D((5, 1)): lambda x: x[..., np.pad(np.arange(x.shape[-1]), (5, 1), "reflect")],
        layers.GroupNorm(2, 1): torch.nn.GroupNorm(1, 2),
    }
    x = T.ftensor3()
    mask = T.matrix(dtype="bool")
    graphs = []
    for layer in references:
        output = layer(x, mask)
        output_mask = layers.mask_after(x, output, mask)
        graphs += [output, output_mask, T.grad((T.sin(output) * output_mask[..., None]).sum(), x)]

    results = nnlib.function([x, mask], graphs)(X, masks)

    for index, reference in enumerate(references.values()):
        outputs, output_masks, gradients = results[3 * index : 3 * index + 3]
        assert not output_masks[0].any()
        assert not gradients[~masks].any()
        for row in range(1, 16):
            sequence = torch.tensor(X[None, row, masks[row]], requires_grad=True)
            expected = call_module_channels_first(reference, sequence)
            expected.sin().sum().backward()
            np.testing.assert_allclose(outputs[row, output_masks[row]], expected.detach()[0], atol=1e-4)
            np.testing.assert_allclose(gradients[row, masks[row]], sequence.grad[0], atol=1e-4)


def test_load_torch_rejects_flattening_an_upsampled_image_in_an_unspecified_order(torch):
    model = Sequential(Upsample2D(), layers.Flatten(), layers.Dense(8, 1))

    with pytest.raises(ValueError, match="channels_first=True"):
        load_torch_state(model, {"2.weight": torch.ones(1, 8)})


@pytest.mark.parametrize("layer", [Upsample2D(), ReflectionPad2D(1)], ids=repr)
def test_a_per_pixel_mask_raises(layer):
    with pytest.raises(ValueError, match=r"mask must have shape \(batch,\)"):
        layer(T.ftensor4(), T.tensor3(dtype="bool"))


@pytest.mark.parametrize("layer", [Upsample1D(), ReflectionPad1D(1), layers.GroupNorm(2, 1)], ids=repr)
def test_a_layer_that_mixes_steps_rejects_a_carried_state(layer):
    model = Sequential(layer, layers.RNN(2, 2))

    with pytest.raises(TypeError, match="has no state"):
        model.unroll(T.ftensor3(), model.zero_state(1))


@pytest.mark.parametrize(
    ("layer_class", "settings"),
    [
        (Upsample2D, {"scale": 0}),
        (Upsample2D, {"mode": "bilinear"}),
        (Upsample2D, {"align_corners": True}),
        (ReflectionPad2D, {"padding": -1}),
        (ReflectionPad2D, {"padding": (1, 1, 2, 2)}),
        (ReflectionPad1D, {"padding": (1, 2, 3)}),
    ],
)
def test_invalid_arguments_raise(layer_class, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        layer_class(**settings)
