import numpy as np
import pytest
from support import make_blobs

import nnlib
from nnlib.layers import Logistic

X, Y = make_blobs(40)
MASK = np.arange(40) % 3 > 0


def fit_model(*data, **settings):
    nnlib.seed(0)
    return nnlib.fit(Logistic(4, 3), *data, **settings)


@pytest.mark.parametrize("fraction", [0.2, np.float32(0.2)])
def test_a_validation_fraction_holds_out_the_last_rows(fraction):
    expected = fit_model(X[:32], Y[:32], mask=MASK[:32], validation=(X[32:], Y[32:], MASK[32:]))

    assert fit_model(X, Y, mask=MASK, validation=fraction) == expected


@pytest.mark.parametrize("fraction", [0, 1, True, 20, -0.1, np.nan, 0.001, 0.999])
def test_a_validation_fraction_with_an_empty_split_raises(fraction):
    with pytest.raises(ValueError, match=f"validation.*{fraction}"):
        fit_model(X, Y, validation=fraction)


@pytest.mark.parametrize(("data", "validation"), [([[(X, Y)]], 0.2), ((X, Y), "0.2"), ((X, Y), {"X": X, "Y": Y})])
def test_an_invalid_argument_is_reported(data, validation):
    with pytest.raises(TypeError, match=r"^validation"):
        fit_model(*data, validation=validation)
