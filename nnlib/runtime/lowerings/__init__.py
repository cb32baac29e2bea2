"""The translation of each supported operation to JAX.

The modules register with `tracing.lower_node`. They neither import nor modify PyTensor's JAX dispatch, which PyMC uses.
"""

from nnlib.runtime.lowerings import (
    attention,
    blockwise,
    compiler_hints,
    control,
    convolution,
    crf,
    elementwise,
    indexing,
    linalg,
    matmul,
    pooling,
    random,
    rearranging,
    recurrence,
    reductions,
    scan,
    shapes,
    user_ops,
)

__all__ = [
    "attention",
    "blockwise",
    "compiler_hints",
    "control",
    "convolution",
    "crf",
    "elementwise",
    "indexing",
    "linalg",
    "matmul",
    "pooling",
    "random",
    "rearranging",
    "recurrence",
    "reductions",
    "scan",
    "shapes",
    "user_ops",
]
