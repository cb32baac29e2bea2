"""Settings and fixtures for all tests and docstring examples."""

import os
import tempfile

import jax
import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
from hypothesis import settings

import nnlib

# Tests use an empty cache directory instead of the user's.
_cache = tempfile.TemporaryDirectory(prefix="nnlib-tests-")
os.environ["NNLIB_CACHE"] = _cache.name
# On a GPU, the test tolerances require full-precision matmuls, and preallocation would exhaust the memory.
os.environ.update(JAX_DEFAULT_MATMUL_PRECISION="highest", XLA_PYTHON_CLIENT_PREALLOCATE="false")
jax.config.update("jax_default_matmul_precision", "highest")  # JAX has already read the environment
# PyTensor records a stack trace for each variable, which takes a tenth of the tests' time, in subprocesses too.
pytensor.config.traceback__limit = 0
os.environ["PYTENSOR_FLAGS"] = f"traceback__limit=0,{os.environ.get('PYTENSOR_FLAGS', '')}"

settings.register_profile("quick", max_examples=20, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


# With one xdist worker per core, XLA threads contend for the CPU. Setting the affinity reduces the run time by 10%.
_ALL_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
_IS_PINNED = os.environ.get("PYTEST_XDIST_WORKER_COUNT") == str(len(_ALL_CORES))
if _IS_PINNED:
    _WORKER_CORE = _ALL_CORES[int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")) % len(_ALL_CORES)]
    os.sched_setaffinity(0, [_WORKER_CORE])
    jax.devices()  # initializes XLA's thread pools with the current affinity


@pytest.fixture(autouse=True)
def _set_cpu_affinity(request):
    """Extend the CPU affinity to all cores for a test with the `multicore` marker."""
    if _IS_PINNED:
        os.sched_setaffinity(0, _ALL_CORES if request.node.get_closest_marker("multicore") else [_WORKER_CORE])


@pytest.fixture(autouse=True)
def _set_llvm_optimization(request, monkeypatch):
    """Disable LLVM's optimizations on CPU, in subprocesses too, unless the test has the `optimized` marker.

    Most tests run tiny arrays, so compilation dominates, and this halves it. XLA's own passes and fusions still run.
    """
    is_disabled = jax.default_backend() == "cpu" and not request.node.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", is_disabled)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_disabled))


@pytest.fixture(autouse=True)
def _seed_streams():
    nnlib.seed(0)


@pytest.fixture(autouse=True)
def _set_up_doctest(request, doctest_namespace, monkeypatch):
    """Add the common imports to the doctest namespace, and change to a temporary working directory."""
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(nnlib=nnlib, np=np, T=T)
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))


@pytest.fixture
def use_python_linker():
    """Make `pytensor.function` use the Python linker by default: Numba takes a minute to compile a large graph."""
    with pytensor.config.change_flags(linker="py", cxx=""):
        yield


@pytest.fixture
def enable_x64():
    """Enable `jax_enable_x64`, so that a JAX reference implementation computes in float64."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch
