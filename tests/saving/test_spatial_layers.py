"""Tests that a saved model with `Conv3D`, `GroupNorm`, resampling layers and `gelu_tanh` keeps loading.

The fixture was written by the commit that added these layers, not by a release, with `nnlib.save(model, PATH)` for
`model = oracle.randomize_parameters(build_model())`. Never regenerate it.
"""

from pathlib import Path

import numpy as np
from support import draw_normal

import nnlib
from nnlib import layers

PATH = Path(__file__).parent / "unreleased" / "spatial_layers.safetensors"


def build_model():
    return layers.Sequential(
        layers.ReflectionPad1D((1, 2)),
        layers.Upsample1D(2, "linear", align_corners=True),
        layers.Reshape(3, 4, 2),
        layers.ReflectionPad2D((1, 0)),
        layers.Upsample2D((1, 2), "linear"),
        layers.Reshape(5, 4, 2, 2),
        layers.ReflectionPad3D((0, 0, 1)),
        layers.Upsample3D((1, 1, 2)),
        layers.Conv3D(2, 4, 2, "gelu_tanh", stride=2),
        layers.GroupNorm(4, 2),
        layers.GlobalAveragePool(),
    )


def test_the_fixture_reproduces_its_outputs():
    model = nnlib.load(PATH)

    actual = nnlib.predict(model, draw_normal(1, 3, 2), precision="float32")

    np.testing.assert_allclose(actual, [[0.984062, -1.378475, 0.039026, 0.721064]], atol=1e-5)
