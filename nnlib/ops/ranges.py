"""Estimation of a variable's range by evaluating its element-wise expression on random scalars.

Sampling detects a function with values in [0, 1] regardless of its algebraic form. A reduction is modelled with two
elements.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytensor.scalar as scalar
from numpy.typing import NDArray
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Max, Min, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from nnlib.ops.graph_utils import get_scalar_op

_SAMPLE_COUNT = 128
_MAGNITUDES = np.concatenate([np.geomspace(0.02, 100, _SAMPLE_COUNT - 16), np.geomspace(1e3, 1e9, 16)])
_TOLERANCE = 1e-3
_REDUCTIONS: dict[type, Callable] = {
    Max: np.maximum,
    Min: np.minimum,
    Sum: lambda a, b: np.copysign(abs(a) + abs(b), a),
}


class Samples(NamedTuple):
    """Sampled `values` of an element of a variable, and the independent variables (`sources`) that they depend on."""

    values: NDArray
    sources: frozenset[Variable]

    @property
    def fills_unit_interval(self) -> bool:
        """Whether `values` is within [0, 1] and, unlike a binary mask, has more than 4 distinct values."""
        values = np.unique(self.values[~np.isnan(self.values)])
        return len(values) > 4 and values[0] >= -_TOLERANCE and values[-1] <= 1 + _TOLERANCE

    @property
    def is_signed_function(self) -> bool:
        """Whether `sources` has exactly one variable and `values` includes negative values, as for SiLU."""
        return len(self.sources) == 1 and bool((self.values < -0.1).any())


class RangeSampler:
    """The `Samples` of the variables of one graph, whose nodes are added in topological order."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._samples: dict[Variable, Samples] = {}

    def get_samples(self, variable: Variable) -> Samples:
        """Return the samples of `variable`. They are drawn independently unless its node was passed to `add_node`."""
        if variable not in self._samples:
            self._samples[variable] = self._draw_samples(variable)
        return self._samples[variable]

    def add_bounded_variable(self, variable: Variable, lower_bound: float) -> None:
        """Assign samples in [lower_bound, 1] to `variable`, unless it already has samples."""
        if variable not in self._samples:
            values = self._generator.uniform(lower_bound, 1, _SAMPLE_COUNT)
            self._samples[variable] = Samples(values, frozenset([variable]))

    def add_node(self, node: Apply) -> Samples | None:
        """Compute and return the samples of the output of `node`, or return None if its operation is not modelled."""
        op, output = get_scalar_op(node) or node.op, node.outputs[0]
        if isinstance(op, scalar.Second):
            samples = self.get_samples(node.inputs[1])
        elif isinstance(op, Alloc | CheckAndRaise | DimShuffle | Reshape | SpecifyShape | ViewOp | scalar.Cast):
            samples = self.get_samples(node.inputs[0])
        elif isinstance(op, Subtensor | AdvancedSubtensor):
            samples = Samples(self._generator.permutation(self.get_samples(node.inputs[0]).values), frozenset([output]))
        elif type(op) in _REDUCTIONS:
            values, sources = self.get_samples(node.inputs[0])
            samples = Samples(_REDUCTIONS[type(op)](values, np.roll(values, 1)), sources | {output})
        elif isinstance(op, scalar.ScalarOp) and (results := self._evaluate_elementwise(op, node)) is not None:
            samples = Samples(results, frozenset().union(*(self.get_samples(x).sources for x in node.inputs)))
        else:
            return None
        self._samples[output] = samples
        return samples

    def _evaluate_elementwise(self, op: scalar.ScalarOp, node: Apply) -> NDArray | None:
        columns = [self.get_samples(x).values for x in node.inputs]
        try:
            values = np.array([op.impl(*row) for row in zip(*columns, strict=True)], "float64")
        except (ArithmeticError, NotImplementedError, TypeError, ValueError):
            return None
        return values if values.ndim == 1 else None

    def _draw_samples(self, variable: Variable) -> Samples:
        dtype = str(getattr(variable.type, "dtype", ""))
        if isinstance(variable, Constant) and np.size(variable.data) and not dtype.startswith("complex"):
            return Samples(self._generator.choice(variable.data.ravel(), _SAMPLE_COUNT).astype("float64"), frozenset())
        if "int" in dtype:  # an integer variable is typically a size or a count
            return Samples(np.full(_SAMPLE_COUNT, 2.0), frozenset())
        signs = self._generator.choice([-1.0, 1.0], _SAMPLE_COUNT)
        magnitudes = self._generator.permutation(_MAGNITUDES)
        return Samples(np.maximum(signs, 0) if dtype == "bool" else signs * magnitudes, frozenset([variable]))
