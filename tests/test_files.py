import os
import stat

import numpy as np
import pytest
from support import build_mlp, flatten_weights

import nnlib
from nnlib._utils.files import write_atomically

pytestmark = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs FIFOs")


@pytest.mark.parametrize("name", ["fifo", "symlink"])
def test_a_model_saved_to_a_fifo_is_readable_from_it(tmp_path, name):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "symlink").symlink_to("fifo")
    model = build_mlp()

    with open(os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        nnlib.save(model, tmp_path / name)
        (tmp_path / "copy").write_bytes(reader.read())

    assert stat.S_ISFIFO((tmp_path / name).stat().st_mode)
    np.testing.assert_array_equal(flatten_weights(nnlib.load(tmp_path / "copy")), flatten_weights(model))


def test_an_anonymous_pipe_is_written_through_its_descriptor_path():
    read_descriptor, write_descriptor = os.pipe()

    with open(read_descriptor, "rb") as reader:
        with open(write_descriptor, "wb"):
            write_atomically(f"/dev/fd/{write_descriptor}", [b"ab", b"c"])

        assert reader.read() == b"abc"
