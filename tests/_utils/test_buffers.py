import numpy as np
import pytensor.tensor as T

import nnlib
from nnlib._utils.buffers import acquire_buffer

SHAPE, DTYPE = (513, 517), np.dtype("float32")


def test_memory_is_used_again_only_when_no_view_of_it_is_left():
    view = acquire_buffer(SHAPE, DTYPE)[:1].T
    address, other = view.ctypes.data, acquire_buffer(SHAPE, DTYPE)
    assert address % 64 == 0
    assert other.ctypes.data != address
    view[0] = 7
    del view
    again = acquire_buffer(SHAPE, DTYPE)
    assert (again.ctypes.data, again[0, 0]) == (address, 7)


def test_large_chunks_in_a_row_keep_their_own_data():
    x, X = T.fmatrix(), np.arange(80, dtype="float32")[:, None].repeat(20_000, axis=1)
    sums = nnlib.function([x], x.sum(axis=0)[-1])
    for scale in (1, 2):
        np.testing.assert_array_equal(sums.epoch(scale * X, batch_size=2), scale * np.arange(1, 160, 4))
