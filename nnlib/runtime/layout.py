"""A transposed memory layout for matrices with few columns, such as the weights of a ten-class softmax.

On CPU, XLA vectorizes a product along the rows of its right operand, so short rows leave SIMD lanes unused. XLA would
fold a transpose in the program into the product, so the runtime transposes the device buffer itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from nnlib._utils.types import Shape

MIN_VECTORIZED_WIDTH = 16  # shorter rows underuse the SIMD lanes
_MAX_TRANSPOSED_SIZE = 2**17  # for more elements, conversion to row-major order is too expensive


def prefers_transposed_layout(shape: Shape, dtype: DTypeLike, platform: str) -> bool:
    """Return whether a variable of this `shape` and `dtype` is stored transposed on `platform`."""
    is_cpu_float_matrix = platform == "cpu" and len(shape) == 2 and np.dtype(dtype).kind == "f"
    return (
        is_cpu_float_matrix
        and 1 < shape[1] < MIN_VECTORIZED_WIDTH <= shape[0]
        and shape[0] * shape[1] <= _MAX_TRANSPOSED_SIZE
    )


@jax.tree_util.register_dataclass
@dataclass
class TransposedArray:
    """A traced float matrix, stored as its transpose `T`. Element-wise operations and products preserve the layout."""

    T: jax.Array

    @property
    def shape(self) -> Shape:
        return self.T.shape[::-1]

    @property
    def size(self) -> int:
        return self.T.size

    @property
    def dtype(self) -> np.dtype:
        return self.T.dtype


def to_row_major[Other](value: TransposedArray | Other) -> jax.Array | Other:
    """Convert a `TransposedArray` to a JAX array, and return any other `value` unchanged."""
    return value.T.T if isinstance(value, TransposedArray) else value


def apply_elementwise(function: Callable[..., Any], *arrays: Any) -> Any:
    """Return `function(*arrays)`, as a `TransposedArray` if any of `arrays` is transposed and the result is float."""
    if not any(isinstance(x, TransposedArray) for x in arrays):
        return function(*arrays)
    result = function(*(x.T for x in arrays))
    return TransposedArray(result) if jnp.issubdtype(result.dtype, jnp.floating) else result.T
