"""The interface between the selector and a `FusedOp` with several implementations."""

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from nnlib._utils.types import Shape
from nnlib.ops.fused import FusedGradient, FusedOp

if TYPE_CHECKING:
    from nnlib.runtime.tracing import Trace

type Lowering = Callable[[Any, "Trace", list[Any]], list[Any]]

REFERENCE = "xla"  # the name of the implementation that lowers the operation's inner graph


class UnsupportedError(Exception):
    """An implementation does not support this operation, shape or device."""


class Problem(NamedTuple):
    """One application of a fused operation. `dtype`, `bfloat16` and `allows_tf32` are copied from the `Trace`."""

    forward: FusedOp
    gradient: FusedGradient | None  # None if the graph does not differentiate the operation
    shapes: list[Shape]
    dtype: str
    bfloat16: bool
    allows_tf32: bool

    @property
    def is_float32(self) -> bool:
        input_dtype = self.forward.input_types[0].dtype
        return (self.dtype if input_dtype == "float64" else input_dtype) == "float32"

    @property
    def allows_rounding(self) -> bool:
        """Whether the operands of products may be rounded to 10 bits of mantissa."""
        return self.is_float32 and (self.bfloat16 or self.allows_tf32)


class Implementation(NamedTuple):
    """The lowerings of an operation and of its gradient. `forward` and `backward` may raise `UnsupportedError`.

    `forward` returns every output, residuals included, so it can be combined with any `backward`.
    `is_applicable(problem, device)` returns False to skip a trial that cannot succeed.
    """

    forward: Lowering
    backward: Lowering
    is_applicable: Callable[[Problem, jax.Device], bool]


class Workload(NamedTuple):
    """The shape class, estimated cost and trial inputs of a `Problem`.

    Attributes
    ----------
    shape_class
        A key that is equal for problems that use the same cached choice.
    step_seconds
        The estimated run time per step of the `REFERENCE` implementation on a GPU.
    trial_inputs
        The shape and the standard deviation of each input in a trial.
    is_memory_critical
        Whether `REFERENCE` uses so much memory that any other correct implementation is preferred, even for one step.
    """

    shape_class: Hashable
    step_seconds: float
    trial_inputs: list[tuple[Shape, float]]
    is_memory_critical: bool = False


class Operation(NamedTuple):
    """A fused operation's `implementations` by name. `get_results` extracts the output arrays that layers use."""

    name: str
    implementations: Mapping[str, Implementation]
    get_workload: Callable[[Problem], Workload]
    get_results: Callable[[list[Any]], list[Any]]


def round_up_size(size: int) -> int:
    """Return the smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()
