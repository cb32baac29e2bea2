"""The ONNX equivalent of each PyTensor operation. Importing a module registers its converters with `convert_node`."""

from nnlib.export.converters import (
    control,
    convolution,
    elementwise,
    indexing,
    products,
    recurrence,
    reductions,
    scan,
    shapes,
)

__all__ = [
    "control",
    "convolution",
    "elementwise",
    "indexing",
    "products",
    "recurrence",
    "reductions",
    "scan",
    "shapes",
]
