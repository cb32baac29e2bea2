"""Run-time assertions in a graph, with error messages that include the invalid values."""

from collections.abc import Sequence

import pytensor.tensor as T
from pytensor.graph import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable

from nnlib._utils.types import TensorLike
from nnlib.ops.compiler_hints import InlinedOp


class FormattedAssert(InlinedOp):
    """A condition with an error message template and the values for its `{}` fields.

    PyTensor's back ends evaluate only `condition`; `nnlib.function` also formats `message`. If `condition` is an array,
    `format_args[0]` has the same shape, and is replaced by its first element at which `condition` is false.
    """

    def __init__(self, message: str, inputs: Sequence[TensorVariable]) -> None:
        self.message = message
        super().__init__([x.type for x in inputs], on_unused_input="ignore")

    def __eq__(self, other: object) -> bool:
        # PyTensor's `__eq__` compares only the inner graphs.
        return isinstance(other, FormattedAssert) and super().__eq__(other) and self.message == other.message

    def __hash__(self) -> int:
        return super().__hash__()

    def build_inner_graph(self, condition: TensorVariable, *format_args: TensorVariable) -> list[TensorVariable]:
        return [condition.all() if condition.ndim else condition.copy()]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [()]


def escape_braces(text: str) -> str:
    """Escape the braces in `text`, so that `str.format` reproduces it literally in an assertion message."""
    return text.replace("{", "{{").replace("}", "}}")


def assert_condition(
    value: TensorVariable, condition: TensorVariable, message: str, *format_args: TensorLike
) -> TensorVariable:
    """Return `value`. Evaluating it raises `ValueError(message.format(*format_args))` if `condition` is false."""
    inputs = [condition, *map(T.as_tensor_variable, format_args)]
    (formatted_condition,) = FormattedAssert(message, inputs).make_node(*inputs).outputs
    return CheckAndRaise(ValueError, message.format(*["?"] * len(format_args)))(value, formatted_condition)


def format_static_shape(x: TensorVariable) -> str:
    """Return the static shape of `x` as a string, with `?` for unknown sizes, such as `(?, 10)`."""
    return str(x.type.shape).replace("None", "?")


def assert_shape(
    x: TensorVariable, sizes: Sequence[int | TensorVariable | None], message: str, *reported_tensors: TensorVariable
) -> TensorVariable:
    """Return `x`, asserting that its shape is `sizes`, where None matches any size.

    `message` is formatted with the shapes of `reported_tensors`. A mismatch in the static shape raises `ValueError`
    during graph construction.
    """
    expected_sizes = [(axis, size) for axis, size in enumerate(sizes) if size is not None]
    if x.ndim != len(sizes) or any(
        isinstance(size, int) and x.type.shape[axis] not in (None, size) for axis, size in expected_sizes
    ):
        raise ValueError(message.format(*map(format_static_shape, reported_tensors)))
    dynamic_sizes = [
        (axis, size) for axis, size in expected_sizes if not isinstance(size, int) or x.type.shape[axis] is None
    ]
    if not dynamic_sizes:
        return x
    matches = T.all([T.eq(x.shape[axis], size) for axis, size in dynamic_sizes])
    return assert_condition(x, matches, message, *(variable.shape for variable in reported_tensors))


def get_shape(x: TensorVariable) -> list[int | TensorVariable]:
    """Return the size of each axis of `x`: an int if it is static, and otherwise a graph variable."""
    return [x.shape[axis] if size is None else size for axis, size in enumerate(x.type.shape)]


def assert_values(
    x: TensorVariable, is_valid: TensorVariable, message: str, *format_args: TensorLike
) -> TensorVariable:
    """Return `x`, asserting that all elements of `is_valid` are true.

    `message` is formatted with the first invalid element of `x` and with `format_args`.
    """
    return assert_condition(x, is_valid, message, x, *format_args)


def assert_ids(ids: TensorVariable, id_count: int | TensorVariable, message: str) -> TensorVariable:
    """Return `ids` as int64, asserting that they are integers in [0, id_count).

    `message` is formatted with the first invalid id and `id_count - 1`.
    """
    if ids.dtype.startswith("float"):
        is_valid = (ids >= 0) & (ids < id_count) & T.eq(ids, T.floor(ids))
    else:
        ids = ids.astype("int64")
        is_valid = (ids >= 0) & (ids < id_count)
    return assert_values(ids, is_valid, message, id_count - 1).astype("int64")
