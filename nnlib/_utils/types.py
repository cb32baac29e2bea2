"""Type aliases that several packages share."""

from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable

#: A graph variable, or array-like data that is converted to a graph constant.
type TensorLike = TensorVariable | ArrayLike
type Shape = tuple[int, ...]
