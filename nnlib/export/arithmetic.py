"""Element-wise ONNX operators, with constant folding and the simplification of arithmetic on sizes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nnlib.export.graph import MAX_FOLDED_SIZE, Attribute, Size, Value, emit_node

#: A Python number is cast to the dtype of the first `Value` operand.
type Operand = Value | float


def _divide_arrays(x: NDArray, y: NDArray) -> NDArray:
    """Return `x / y`. Integer division rounds toward zero, as in ONNX."""
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


_PREDICATES: dict[str, Callable[..., NDArray]] = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "IsNaN": np.isnan,
    "IsInf": np.isinf,
}
_NUMPY_FUNCTIONS: dict[str, Callable[..., NDArray]] = _PREDICATES | {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide_arrays,
    "Max": np.maximum,
    "Min": np.minimum,
    "Abs": np.abs,
    "Neg": np.negative,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
}
_IDENTITY_ELEMENTS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "And": True, "Or": False}
_COMMUTATIVE_OPERATORS = ("Add", "Mul", "And", "Or", "Max", "Min", "Equal")


def broadcast_shapes(shapes: Sequence[Sequence[Size]]) -> list[Size]:
    """Return the broadcast of `shapes`, in which only a static size of 1 broadcasts."""
    ndim = max(map(len, shapes))
    padded_shapes: list[list[Size]] = [[*[1] * (ndim - len(shape)), *shape] for shape in shapes]
    return [next((size for size in sizes if size != 1), 1) for sizes in zip(*padded_shapes, strict=True)]


def _convert_operands(operands: Sequence[Operand]) -> list[Value]:
    first = next(x for x in operands if isinstance(x, Value))
    return [x if isinstance(x, Value) else first.builder.add_constant(x, first.dtype) for x in operands]


def _simplify_sizes(op_type: str, x: Value, y: Value) -> Value | None:
    """Return a simplified form of `op_type` applied to the int64 scalars `x` and `y`, or None."""
    if x is y and op_type in (*_PREDICATES, "Sub"):
        return x.builder.add_constant(0, "int64") if op_type == "Sub" else x.builder.add_constant(op_type != "Less")
    if op_type == "Sub" and y.data is not None:
        return add(x, -y.data.item())
    if op_type == "Add" and y.data is not None and (terms := x.get_operands("Add")) and terms[1].data is not None:
        return add(terms[0], add(terms[1], y))
    if y.data is not None and x.lower_bound is not None and x.lower_bound >= y.data:
        return {"Max": x, "Min": y, "Less": x.builder.add_constant(False)}.get(op_type)
    if op_type in ("Less", "LessOrEqual") and x.data is not None and y.lower_bound is not None:
        return x.builder.add_constant(True) if _PREDICATES[op_type](x.data, y.lower_bound) else None
    return None


def _simplify_binary(op_type: str, x: Value, y: Value) -> Value | None:
    if x is y and op_type in ("And", "Or", "Max", "Min"):
        return x
    if op_type in _IDENTITY_ELEMENTS and y.is_constant(_IDENTITY_ELEMENTS[op_type]) and y.ndim <= x.ndim:
        return x
    return _simplify_sizes(op_type, x, y) if x.dtype == y.dtype == "int64" and x.ndim == y.ndim == 0 else None


def _compute_lower_bound(op_type: str, operands: Sequence[Value]) -> int | None:
    bounds = [x.lower_bound for x in operands if x.lower_bound is not None]
    if op_type == "Max":
        return max(bounds, default=None)
    if len(bounds) < len(operands):
        return None
    if op_type in ("Mul", "Div"):
        return 0 if min(bounds) >= 0 else None
    return {"Add": sum(bounds), "Min": min(bounds)}.get(op_type)


def apply_operator(op_type: str, *operands: Operand, **attributes: Attribute) -> Value:
    """Apply the element-wise operator `op_type` to `operands`, which must have the same dtype."""
    values = _convert_operands(operands)
    builder = values[0].builder
    dtype = "bool" if op_type in _PREDICATES else values[0].dtype
    arrays = [x.data for x in values if x.data is not None]
    if op_type in _NUMPY_FUNCTIONS and len(arrays) == len(values) and np.broadcast(*arrays).size <= MAX_FOLDED_SIZE:
        with np.errstate(all="ignore"):
            return builder.add_constant(_NUMPY_FUNCTIONS[op_type](*arrays), dtype)
    if op_type == "Not" and (negated := values[0].get_operands("Not")):
        return negated[0]
    if op_type in _COMMUTATIVE_OPERATORS:
        values.sort(key=lambda x: x.data is not None)
    if len(values) == 2 and (simplified := _simplify_binary(op_type, *values)):
        return simplified
    result = emit_node(op_type, values, broadcast_shapes([x.shape for x in values]), dtype, **attributes)
    if dtype == "int64" and not result.ndim:
        result.lower_bound = _compute_lower_bound(op_type, values)
    return result


add = partial(apply_operator, "Add")
subtract = partial(apply_operator, "Sub")
multiply = partial(apply_operator, "Mul")
divide = partial(apply_operator, "Div")
maximum = partial(apply_operator, "Max")
minimum = partial(apply_operator, "Min")
is_equal = partial(apply_operator, "Equal")
is_less = partial(apply_operator, "Less")
is_at_most = partial(apply_operator, "LessOrEqual")
logical_and = partial(apply_operator, "And")
logical_or = partial(apply_operator, "Or")
logical_not = partial(apply_operator, "Not")


def cast_value(x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    if x.data is not None:
        return x.builder.add_constant(x.data, dtype)
    if (operands := x.get_operands("Cast")) and operands[0].dtype == "bool":
        return cast_value(operands[0], dtype)
    if operands := x.get_operands("Expand"):
        return emit_node("Expand", [cast_value(operands[0], dtype), operands[1]], x.shape)
    result = emit_node("Cast", [x], x.shape, dtype, to=dtype)
    result.elements = x.elements and [cast_value(element, dtype) for element in x.elements]
    return result


def select_where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Return `np.where(condition, if_true, if_false)`. `if_true` or `if_false` must be a `Value`."""
    x, y = _convert_operands([if_true, if_false])
    shape = broadcast_shapes([condition.shape, x.shape, y.shape])
    for truth_value, selected in ((True, x), (False, y)):
        if condition.is_constant(truth_value) and list(selected.shape) == shape:
            return selected
    if x.kind != "f" and x.dtype not in ("int32", "int64"):  # onnxruntime lacks some integer `Where` kernels
        return cast_value(select_where(condition, cast_value(x, "int64"), cast_value(y, "int64")), x.dtype)
    return emit_node("Where", [condition, x, y], shape, x.dtype)


def combine_sizes(op_type: str, first: Size, second: Size) -> Size:
    """Apply the binary operator `op_type` to the sizes `first` and `second`."""
    if isinstance(first, int) and isinstance(second, int):
        return int(_NUMPY_FUNCTIONS[op_type](np.int64(first), np.int64(second)))
    result = apply_operator(op_type, first, second)
    return result.builder.resolve_size(result)


def subtract_sizes(first: Size, second: Size) -> Size:
    """Return `max(first - second, 0)`."""
    return combine_sizes("Max", combine_sizes("Sub", first, second), 0)


def multiply_sizes(sizes: Iterable[Size]) -> Size:
    product: Size = 1
    for size in sizes:
        product = combine_sizes("Mul", product, size)
    return product


def _factorize_sizes(sizes: Iterable[Size]) -> tuple[int, Counter[Value]]:
    """Return the constant factor and the symbolic factors of the product of `sizes`."""
    factors: list[Size] = []
    stack = list(sizes)
    while stack:
        size = stack.pop()
        size = size if isinstance(size, int) else size.builder.resolve_size(size)
        if isinstance(size, Value) and (operands := size.get_operands("Mul")):
            stack += operands
        else:
            factors.append(size)
    return math.prod(x for x in factors if isinstance(x, int)), Counter(x for x in factors if isinstance(x, Value))


def divide_sizes(numerators: Iterable[Size], denominators: Iterable[Size]) -> Size | None:
    """Return `prod(numerators) / prod(denominators)` if all `denominators` cancel, and otherwise None."""
    dividend, dividend_factors = _factorize_sizes(numerators)
    divisor, divisor_factors = _factorize_sizes(denominators)
    if not divisor or dividend % divisor or not divisor_factors <= dividend_factors:
        return None
    return multiply_sizes([*(dividend_factors - divisor_factors).elements(), dividend // divisor])
