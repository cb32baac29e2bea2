"""Conversion of call arguments, and of slices of shared variables, to the input arrays of a program."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar import Cast
from pytensor.tensor.subtensor import Subtensor

from nnlib._utils.buffers import acquire_buffer
from nnlib._utils.validation import to_numeric_array
from nnlib.ops.graph_utils import find_value_sources, is_integer_scalar, perform_node

_BLOCK_BYTES = 2**24


class InputConverter:
    """Validates and casts the values of one input."""

    def __init__(self, variable: Variable, name: str, dtype: str) -> None:
        self.name = name
        self.shape = variable.type.shape
        self.dtype = np.dtype(dtype)

    def validate_value(self, value: ArrayLike, is_data_set: bool = False) -> NDArray:
        """Return `value` as an array whose cast to `dtype` is exact up to rounding.

        If `is_data_set`, the length of axis 0 is not checked.
        """
        array = value if type(value) is np.ndarray and value.dtype == self.dtype else to_numeric_array(value, self.name)
        if array.ndim != len(self.shape):
            raise self._make_shape_error(array)
        for axis in range(is_data_set, array.ndim):
            if self.shape[axis] is not None and self.shape[axis] != array.shape[axis]:
                raise self._make_shape_error(array)
        if array.dtype != self.dtype and not np.can_cast(array.dtype, self.dtype):
            if array.dtype.kind == "c" and self.dtype.kind != "c":
                raise TypeError(f"{self.name} takes {self.dtype} values, but got {array.dtype}.")
            if self.dtype.kind in "biu":
                self._check_lossless_cast(np.atleast_1d(array))
        return array

    def convert_value(self, value: ArrayLike) -> NDArray:
        """Validate `value` and cast it to `dtype`."""
        return self.cast_array(self.validate_value(value))

    def cast_array(self, array: NDArray) -> NDArray:
        if array.dtype == self.dtype:
            return array
        with np.errstate(over="ignore", invalid="ignore"):  # the step's finiteness check reports an overflow
            return array.astype(self.dtype)

    def gather_chunk(self, array: NDArray, rows: NDArray, capacity: int, shard: slice) -> NDArray:
        """Return a buffer for `capacity` minibatches that starts with `array[rows[:, shard]]`."""
        rows = rows[:, shard]
        # XLA reads `chunk` without a copy.
        chunk = acquire_buffer((capacity, rows.shape[1], *array.shape[1:]), self.dtype)
        if array.dtype == self.dtype and array.flags.c_contiguous and array.flags.aligned:
            # `np.take` would copy a non-contiguous `array`.
            np.take(array, rows, axis=0, out=chunk[: len(rows)], mode="clip")
        else:
            with np.errstate(over="ignore"):
                chunk[: len(rows)] = array[rows]
        return chunk

    def _make_shape_error(self, array: NDArray) -> ValueError:
        expected = str(self.shape).replace("None", "?")
        hint = " For one-hot rows, pass .argmax(axis=-1)." if self.dtype.kind in "iu" and array.ndim > 1 else ""
        return ValueError(f"{self.name} needs an array of shape {expected}, but got shape {array.shape}.{hint}")

    def _check_lossless_cast(self, array: NDArray) -> None:
        block_length = max(1, _BLOCK_BYTES // max(1, array[:1].nbytes))
        for start in range(0, len(array), block_length):
            block = array[start : start + block_length]
            if (changed := self.cast_array(block) != block).any():
                raise ValueError(f"{self.name} takes integers that fit {self.dtype}, but got {block[changed][0]}.")


class HostSlice:
    """A slice of a shared variable, or of its cast, whose bounds depend on integer arguments.

    Theano programs select a minibatch with `givens={x: data[i * size:(i + 1) * size]}`. XLA cannot compile a slice
    whose length depends on an argument, so the host computes the slice and passes it to the program.
    """

    def __init__(self, variable: Variable, source: SharedVariable) -> None:
        self.variable = variable
        self._source = source
        self._nodes = list(toposort(variable.owner.inputs[1:]))

    def compute_value(self, arguments: dict[Variable, Any]) -> np.ndarray:
        """Return the slice for one call's `arguments`, in the shared variable's dtype."""
        values = dict(arguments)

        def get_value(x: Variable) -> Any:
            return values[x] if x in values else x.data if isinstance(x, Constant) else x.get_value(borrow=True)

        for node in self._nodes:
            values.update(zip(node.outputs, perform_node(node, [get_value(x) for x in node.inputs]), strict=True))
        return perform_node(
            self.variable.owner, [get_value(x) for x in [self._source, *self.variable.owner.inputs[1:]]]
        )[0]


def find_host_slices(
    outputs: Sequence[Variable], inputs: list[Variable], updated_variables: list[Variable]
) -> list[HostSlice]:
    """Return a `HostSlice` for each slice in the graph of `outputs` that must be computed on the host."""

    def is_known_on_host(leaf: Variable) -> bool:
        if isinstance(leaf, SharedVariable):
            return leaf not in updated_variables
        return isinstance(leaf, Constant) or (leaf in inputs and is_integer_scalar(leaf))

    slices = []
    for node in toposort(outputs):
        if not isinstance(node.op, Subtensor) or not any(isinstance(index, slice) for index in node.op.idx_list):
            continue
        source, *bounds = node.inputs
        while source.owner and isinstance(getattr(source.owner.op, "scalar_op", None), Cast):
            source = source.owner.inputs[0]
        leaves = (leaf for leaf in ancestors([source, *bounds]) if leaf.owner is None)
        if isinstance(source, SharedVariable) and find_value_sources(bounds) and all(map(is_known_on_host, leaves)):
            slices.append(HostSlice(node.outputs[0], source))
    return slices
