import numpy as np
import pytest
from support import build_mlp

import nnlib


@pytest.mark.parametrize(
    ("X", "message"),
    [(np.array([[1.5, 2, "male", 0]], object), "such as 'male'"), ([[1, 2, 3], [4]], "pad or Buckets")],
    ids=["a column of text", "ragged"],
)
def test_data_that_is_no_array_of_numbers_gets_the_value_or_the_way_out(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nnlib.predict(build_mlp(), X)
