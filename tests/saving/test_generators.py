import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from pytensor.tensor.random.utils import RandomStream
from support import flatten_weights, make_blobs

import nnlib
from nnlib.layers import Layer, Logistic, Sequential

X, Y = make_blobs(32)

pytestmark = pytest.mark.filterwarnings("ignore:RandomStream is deprecated")


class Noise(Layer):
    def __init__(self, source):
        self.source = source

    def apply(self, x, mask=None):
        if isinstance(self.source, pytensor.compile.SharedVariable):
            return x + T.random.normal(size=x.shape, rng=self.source, return_next_rng=True)[1]
        return x + self.source.normal(size=4)


class ConstructorNoise(Layer):
    def __init__(self):
        streams = self.streams = nnlib.RandomStreams()
        self.offset = streams.normal((4,))
        self.draw = lambda x: streams.uniform(x.shape)

    def apply(self, x, mask=None):
        return x + self.offset + self.draw(x)


LAYERS = {
    "RandomStreams": lambda: Noise(nnlib.RandomStreams()),
    "RandomStream": lambda: Noise(RandomStream()),
    "shared generator": lambda: Noise(pytensor.shared(np.random.default_rng())),
    "NumPy generator": lambda: Noise(np.random.Generator(np.random.MT19937())),
    "constructor": ConstructorNoise,
}


@pytest.mark.parametrize("build_layer", LAYERS.values(), ids=LAYERS)
def test_a_loaded_layer_resumes_its_random_stream(tmp_path, build_layer):
    layer = build_layer()
    layer(T.fmatrix())  # the call advances a random stream
    nnlib.save(layer, tmp_path / "model")

    loaded = nnlib.load(tmp_path / "model", [Noise, ConstructorNoise])

    np.testing.assert_array_equal(nnlib.predict(loaded, X), nnlib.predict(layer, X))


def test_a_stream_that_two_layers_share_stays_shared(tmp_path):
    streams = nnlib.RandomStreams()
    nnlib.save(Sequential(Noise(streams), Noise(streams), Noise(nnlib.RandomStreams())), tmp_path / "model")

    first, second, third = nnlib.load(tmp_path / "model", [Noise])

    assert first.source is second.source is not third.source


def test_a_run_with_a_random_stream_resumes_exactly(tmp_path):
    def fit_model(seed, **settings):
        nnlib.seed(seed)
        nnlib.fit(model := Sequential(Noise(nnlib.RandomStreams()), Logistic(4, 3)), X, Y, **settings)
        return flatten_weights(model)

    fit_model(0, checkpoint=tmp_path / "run")

    np.testing.assert_array_equal(fit_model(1, epochs=2, checkpoint=tmp_path / "run"), fit_model(0, epochs=2))


def test_a_non_serializable_stream_raises_with_a_hint(tmp_path):
    class CustomNoise(Noise):
        def __init__(self):
            super().__init__(RandomStream(0, rng_ctor=lambda seed: np.random.Generator(np.random.Philox(seed))))

    (layer := CustomNoise())(T.fmatrix())

    with pytest.raises(TypeError, match=r"CustomNoise\.source.*weights_only"):
        nnlib.save(layer, tmp_path / "model")
