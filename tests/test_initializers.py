import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnlib
from nnlib.initializers import (
    Constant,
    GlorotNormal,
    GlorotUniform,
    HeNormal,
    HeUniform,
    Initializer,
    Normal,
    Orthogonal,
    Uniform,
)


@pytest.mark.parametrize(
    ("initializer", "shape", "mean", "std"),
    [
        (Constant(3), (300, 100), 3, 0),
        (Normal(), (300, 100), 0, 0.01),
        (Normal(2, 3), (300, 100), 2, 3),
        (Uniform(1, 4), (300, 100), 2.5, 0.75**0.5),
        (GlorotNormal(), (300, 100), 0, 0.005**0.5),
        (GlorotUniform(gain=2), (300, 100), 0, 0.02**0.5),
        (HeNormal(), (200, 150), 0, 0.1),
        (HeUniform(), (200, 150), 0, 0.1),
        (HeNormal(), (150, 8, 5, 5), 0, 0.1),
    ],
)
def test_values_have_the_documented_mean_and_std(initializer, shape, mean, std):
    values = initializer(shape, shared=False)
    assert (values.shape, values.dtype) == (shape, np.float32)
    assert values.mean() == pytest.approx(mean, abs=0.03 * std)
    assert values.std() == pytest.approx(std, rel=0.02)


@given(st.integers(1, 30), st.integers(1, 30))
def test_orthogonal_has_equal_singular_values(rows, columns):
    values = Orthogonal(gain=2)((rows, columns), shared=False)
    np.testing.assert_allclose(np.linalg.svd(values, compute_uv=False), 2, rtol=1e-5)


def test_seeded_values_match_numpy():
    nnlib.NumpyRNG.set_rng(7)
    expected = np.random.RandomState(7).normal(0, 0.01, 5).astype("float32")
    np.testing.assert_array_equal(Normal()(5).get_value(), expected)


class Identity(Initializer):
    def create_param(self, size):
        return np.eye(size[0])


def test_a_subclass_that_implements_only_create_param_is_usable():
    np.testing.assert_array_equal(Identity()((2, 2)).get_value(), np.eye(2))


def test_a_subclass_that_returns_the_wrong_shape_raises():
    with pytest.raises(ValueError, match=r"\(2, 3\), but returned \(2, 2\)"):
        Identity()((2, 3))


def test_the_base_class_is_abstract():
    with pytest.raises(TypeError, match="abstract"):
        Initializer()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Normal(std=-1), "std.*-1"),
        (lambda: Uniform(2, 1), r"low \(2\)"),
        (lambda: Constant(np.nan), "finite"),
        (lambda: Normal()((2, -1)), "-1"),
        (lambda: HeNormal()(5), r"\(5,\)"),
        (lambda: nnlib.seed(-1), "seed.*-1"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
