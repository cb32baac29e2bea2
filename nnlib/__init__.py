"""Neural networks as symbolic graphs, compiled for CPU and GPU."""

from importlib import import_module
from types import ModuleType

from nnlib import (
    batching,
    costs,
    datasets,
    decoding,
    initializers,
    layers,
    metrics,
    optimizers,
    plots,
    text,
    training,
    vectors,
)
from nnlib.export import export_onnx
from nnlib.random import NumpyRNG, seed
from nnlib.random_streams import RandomStreams
from nnlib.runtime import function, join
from nnlib.saving import load, register, save
from nnlib.saving.torch_import import load_torch
from nnlib.training import evaluate, fit, minimize_lbfgs, predict, summary
from nnlib.variables import floatX, shared

__version__ = "0.1.0"

__all__ = [
    "NumpyRNG",
    "RandomStreams",
    "batching",
    "costs",
    "datasets",
    "decoding",
    "evaluate",
    "export_onnx",
    "fit",
    "floatX",
    "function",
    "initializers",
    "join",
    "layers",
    "load",
    "load_torch",
    "metrics",
    "minimize_lbfgs",
    "optimizers",
    "plots",
    "predict",
    "register",
    "save",
    "seed",
    "shared",
    "summary",
    "text",
    "training",
    "vectors",
]

#: Public modules that are imported lazily. `__all__` omits them, so that `import *` requires no optional dependencies.
_LAZY_MODULES = ("poetry", "sklearn")


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY_MODULES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
