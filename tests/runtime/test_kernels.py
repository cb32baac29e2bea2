"""Tests of the recurrence kernel on a CPU. tests/test_gpu.py tests the kernel on a GPU."""

from functools import partial
from importlib.util import find_spec
from unittest.mock import Mock

import jax
import numpy as np
import pytensor.tensor as T
import pytest
from mock_gpu import H100, build_problem, force_implementation_on_cpu, lower_for_cuda
from recurrences import LAYER_FACTORIES, assert_close, compute_recurrence_results
from support import draw_normal, run_python

import nnlib
from nnlib.layers import LSTM, RNN
from nnlib.runtime.lowerings.recurrence import RECURRENCE

pytestmark = pytest.mark.skipif(not find_spec("jax_triton"), reason="needs jax-triton")


@pytest.fixture(autouse=True)
def _default_matmul_precision():
    with jax.default_matmul_precision("default"):
        yield


def mock_kernel_launch(monkeypatch, call_kernel):
    """Force the Triton implementation with the tiling of an H100, and replace the kernel launch with `call_kernel`."""
    from nnlib.runtime.kernels import launch, tiling

    monkeypatch.setattr(launch, "choose_tiling", lambda _, *sizes: tiling.choose_tiling(H100, *sizes))
    monkeypatch.setattr(launch, "_call_kernel", call_kernel)
    force_implementation_on_cpu(monkeypatch, RECURRENCE, "triton")


def interpret_kernel(grids, input_arrays, output_arrays, grid, backend_options, **constants):
    """Run the kernel in Triton's interpreter. Blocks run sequentially, so they time out and the fallback runs."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    from nnlib.runtime.kernels.recurrence_kernel import run_recurrence

    def make_pointer(array):
        pointer_type = tl.pointer_type(getattr(tl, array.dtype.name))
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), pointer_type), pointer_type)

    def run_kernel(*arrays):
        arrays = jax.tree.map(partial(np.array, order="C"), arrays)
        run_recurrence[grid](*jax.tree.map(make_pointer, arrays), **constants | {"MAX_SPIN_COUNT": 2})
        grids.append(grid)
        return arrays[len(input_arrays) :]

    return jax.pure_callback(run_kernel, output_arrays, *input_arrays, *output_arrays)


def check_interpreted_kernel():
    grids = []
    mock_kernel_launch(pytest.MonkeyPatch(), partial(interpret_kernel, grids))
    for case in [("lstm", 9, 3, 18), ("gru", 3, 3, 7), ("relu", 1, 1, 1, False), ("custom", 2, 4, 20, False)]:
        for pair in zip(
            compute_recurrence_results(*case), compute_recurrence_results(*case, precision="float32"), strict=True
        ):
            assert_close(*pair, 3e-3)
    assert len(grids) == 2 * len(LAYER_FACTORIES)
    assert min(grids[0]) > 1


def test_interpreted_kernel_matches_the_scan():
    """Triton reads TRITON_INTERPRET on import, so the check runs in a subprocess."""
    run_python(__file__, TRITON_INTERPRET="1", JAX_PLATFORMS="cpu", JAX_DEFAULT_MATMUL_PRECISION="default")


@pytest.mark.parametrize(
    ("layer_type", "batch_size", "hidden_size", "bfloat16"),
    [(LSTM, 20, 650, False), (LAYER_FACTORIES["custom"], 40, 300, True)],
)
def test_the_kernel_lowers_for_an_h100_and_fits_its_shared_memory(
    monkeypatch, layer_type, batch_size, hidden_size, bfloat16
):
    """A mock replaces the CUDA plugin's container for the compiled kernel."""
    from jax_triton import triton_lib

    plugin = Mock(**{"get_compute_capability.return_value": 90})
    plugin.TritonKernelCall.return_value.to_proto.return_value = b""
    monkeypatch.setattr(triton_lib, "triton_kernel_call_lib", plugin)
    monkeypatch.setattr(triton_lib.TritonFunction, "_kernel_cache", {})
    layer = layer_type(8, hidden_size)
    cell = layer.cells[0]
    shapes = [(2, batch_size, 8), *(x.type.shape for x in (cell.W, cell.b, cell.U)), *[(batch_size, hidden_size)] * 2]
    shapes += [] if layer_type is LSTM else [(hidden_size,), ()]

    text = lower_for_cuda(RECURRENCE, "triton", build_problem(layer, shapes, bfloat16))

    assert text.count("triton_kernel_call") == 2
    shared_bytes = [call.args[3] for call in plugin.TritonKernel.call_args_list]
    assert len(shared_bytes) == 2
    assert 2**14 < max(shared_bytes) <= H100.shared_memory_per_block_optin


@pytest.mark.parametrize(
    ("activation", "hidden_size"),
    [(T.arcsinh, 4), (lambda x: T.tanh(x - x.sum(axis=1, keepdims=True)), 4), (T.tanh, 3000)],
)
def test_unsupported_cell_or_size_falls_back_to_the_scan(monkeypatch, activation, hidden_size):
    mock_kernel_launch(monkeypatch, lambda *_, **__: pytest.fail("The kernel was launched."))
    layer = RNN(2, hidden_size, activation=activation, U=nnlib.initializers.Normal())
    grad = T.grad(T.sin(layer(draw_normal(2, 3, 2))).sum(), layer.cells[0].W)
    expected = nnlib.function([], grad, precision="float32", device="cpu")()

    actual = nnlib.function([], grad, device="cpu")()

    assert_close(actual, expected, 1e-6)


if __name__ == "__main__":
    check_interpreted_kernel()
