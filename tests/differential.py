"""Helpers that compare `nnlib.function` with PyTensor's Python linker, without rewrites."""

import warnings

import numpy as np
import pytensor
import pytensor.tensor as T
from pytensor.compile.builders import OpFromGraph


class Inputs(dict):
    """A mapping from each symbolic input of a graph to its test value."""

    def add_input(self, value, dtype=None, is_static=False):
        """Add and return a symbolic input for `value`. The input has a static shape only if `is_static` is true."""
        value = np.asarray(value, dtype)
        variable = T.tensor(dtype=value.dtype.name, shape=value.shape if is_static else (None,) * value.ndim)
        self[variable] = value
        return variable


def run_reference(inputs, outputs, **options):
    """Evaluate `outputs`, including inner graphs, with PyTensor's Python linker."""
    mode = pytensor.Mode("py", None)
    with pytensor.config.change_flags(mode=mode, cxx=""), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        function = pytensor.function(list(inputs), outputs, mode=mode, on_unused_input="ignore", **options)
        return function(*inputs.values())


def assert_same_array(actual, expected, tolerance, label=""):
    """Assert that `actual` matches `expected` in shape, dtype and values.

    `tolerance` does not apply to integer and boolean arrays, which must be equal.
    """
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, err_msg=label)
    else:
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=label)


def apply_in_composite(function, x):
    """Return `function(x)`, computed inside an `OpFromGraph`."""
    inner = x.type()
    return OpFromGraph([inner], [function(inner)])(x)


def build_scan(*args, **kwargs):
    return pytensor.scan(*args, **kwargs, return_updates=False)
