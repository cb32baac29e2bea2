import numpy as np
import pytensor.tensor as T
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import nnlib
from nnlib.optimizers import clip_by_global_norm, clip_by_value, sgd


@given(arrays("float32", 5, elements=st.floats(-100, 100, width=32)))
def test_clipping_matches_numpy(g):
    x = T.fvector()
    (head, tail), norm = clip_by_global_norm([x[:2], x[2:]], 3)
    outputs = [T.concatenate([head, tail]), norm, clip_by_value([x], 3)[0]]
    assert {output.dtype for output in outputs} == {"float32"}
    scaled, norm, clipped = nnlib.function([x], outputs)(g)
    assert norm == pytest.approx(np.linalg.norm(g), rel=1e-5, abs=1e-12)
    np.testing.assert_allclose(scaled, g * 3 / max(np.linalg.norm(g), 3), rtol=1e-5, atol=1e-12)
    np.testing.assert_allclose(clipped, g.clip(-3, 3), atol=1e-12)


@pytest.mark.parametrize("shape", [(33,), (50, 3), (63, 65), (2, 40, 7), (4096,)], ids=str)
def test_the_global_norm_includes_every_element(shape):
    g, x = np.random.default_rng(0).uniform(1, 2, shape).astype("float32"), T.tensor(dtype="float32", shape=shape)
    assert nnlib.function([x], clip_by_global_norm([x], 1)[1])(g) == pytest.approx(np.linalg.norm(g), rel=1e-5)


@pytest.mark.parametrize("invalid_value", [np.inf, np.nan])
@pytest.mark.parametrize("clip", [list, lambda g: clip_by_global_norm(g, 1)[0], lambda g: clip_by_value(g, 1)])
def test_a_non_finite_gradient_is_not_applied(clip, invalid_value):
    w, g = nnlib.shared([0.0, 0.0], "w"), T.vector()
    updates = sgd([w], clip([g]), 1)
    step = nnlib.function([g], updates=updates)
    step([0, 1])
    with pytest.raises(FloatingPointError, match=r"Step 2 was not applied.*'w'"):
        step([invalid_value, 1])
    assert (w.get_value().tolist(), updates.step.get_value()) == ([0, -1], 1)


@pytest.mark.parametrize("clip", [clip_by_global_norm, clip_by_value])
@pytest.mark.parametrize("limit", [-1, 0])
def test_limits_must_be_positive(clip, limit):
    with pytest.raises(ValueError, match=f"above 0, but is {limit}"):
        clip([T.vector()], limit)
