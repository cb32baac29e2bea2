"""A NumPy interpreter for the probes in probes.py. It requires no compilation and is device-independent.

Assertions are skipped, so a probe need not be valid data. Random draws are replaced by fixed values, so a result does
not depend on the generator or on the order of the draws.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.conditional import IfElse
from pytensor.graph import Apply, Constant, Variable
from pytensor.printing import Print
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import Identity, Second, Softplus
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import SpecifyShape

from nnlib.ops.graph_utils import perform_node
from nnlib.ops.random import RandomBits

CORNER_SIZE = 4
_FIXED_BITS = 0xFFFF0000  # dropout then retains every element, and its scale factor encodes the dropout rate
_IDENTITY_OPS = CheckAndRaise, Print, SpecifyShape, ViewOp
#: Scalar operations that PyTensor would run in a Python loop over the elements.
_VECTORIZED: dict[type, Callable[..., Any]] = {
    Identity: lambda x: x,
    Second: lambda x, y: np.broadcast_arrays(x, y)[1],
    Softplus: lambda x: np.logaddexp(0, x),
}


def get_corner(array: NDArray) -> NDArray:
    """Return a view of the first `CORNER_SIZE` indices of each axis."""
    index: Any = (*[slice(CORNER_SIZE)] * array.ndim, ...)
    return array[index]


class Interpreter:
    """Evaluates variables from the given `values`, and from `get_leaf_value` for other variables without an owner."""

    def __init__(self, values: Iterable[tuple[Variable, Any]], get_leaf_value: Callable[[Variable], Any]) -> None:
        self._values = dict(values)
        self._corners: dict[Variable, Any] = {}
        self._get_leaf_value = get_leaf_value

    def evaluate(self, output: Variable) -> Any:
        """Return the value of `output`."""
        values, stack = self._values, [output]
        while stack:
            variable = stack.pop()
            if variable in values:
                continue
            if (node := variable.owner) is None:
                values[variable] = variable.data if isinstance(variable, Constant) else self._get_leaf_value(variable)
                continue
            inputs = _get_value_inputs(node)
            if missing := [x for x in inputs if x not in values]:
                stack += [variable, *missing]
                continue
            for x, value in zip(node.outputs, self._run_node(node, [values[x] for x in inputs]), strict=True):
                values.setdefault(x, value)
        return values[output]

    def evaluate_corner(self, output: Variable) -> NDArray:
        """Return `get_corner(evaluate(output))`. Elementwise operations compute only that slice."""
        if output not in self._corners:
            node = None if output in self._values else output.owner
            if node and isinstance(node.op, (Elemwise, DimShuffle, *_IDENTITY_OPS)):
                inputs = [self.evaluate_corner(x) for x in _get_value_inputs(node)]
                self._corners[output] = self._run_node(node, inputs)[output.index]
            else:
                self._corners[output] = get_corner(np.asarray(self.evaluate(output)))
        return self._corners[output]

    def _run_node(self, node: Apply, inputs: list[Any]) -> Sequence[Any]:
        op = node.op
        if isinstance(op, _IDENTITY_OPS):
            return inputs
        if isinstance(op, Elemwise) and (function := _VECTORIZED.get(type(op.scalar_op))):
            return [np.asarray(function(*inputs), node.outputs[0].dtype)]
        if isinstance(getattr(op, "core_op", op), Dot) and all(x.ndim == 2 for x in inputs):
            return [_multiply_matrices(*inputs).astype(node.outputs[0].dtype, copy=False)]
        if isinstance(op, RandomBits):
            return [np.full(inputs[-1], _FIXED_BITS, np.uint32)]
        if isinstance(op, RandomVariable):
            return _replace_draws(node, inputs)
        if isinstance(op, IfElse):
            return inputs[1 : 1 + len(node.outputs)] if inputs[0] else inputs[1 + len(node.outputs) :]
        if isinstance(op, Scan):
            return self._run_scan(op, inputs)
        if isinstance(op, OpFromGraph):
            return self._run_inner_graph(op, inputs)
        return perform_node(node, inputs)

    def _run_inner_graph(self, op: OpFromGraph | Scan, inputs: list[Any]) -> list[Any]:
        inner = Interpreter(zip(op.inner_inputs, inputs, strict=True), self._get_leaf_value)
        return [inner.evaluate(output) for output in op.inner_outputs]

    def _run_scan(self, op: Scan, inputs: list[Any]) -> list[Any]:
        """Run a `Scan` without memory rewrites: each recurrent output has a buffer with one row per step."""
        info = op.info
        buffers = [np.array(x) for x in (*op.outer_mitmot(inputs), *op.outer_mitsot(inputs), *op.outer_sitsot(inputs))]
        offsets = [-min(taps) for taps in info.tap_array]
        output_taps = [*info.mit_mot_out_slices, *[(0,)] * (info.n_mit_sot + info.n_sit_sot)]
        reads, writes = (
            [(buffer, offset + tap) for buffer, offset, taps in zip(buffers, offsets, x, strict=True) for tap in taps]
            for x in (info.tap_array, output_taps)
        )
        states, step_outputs = op.outer_untraced_sit_sot(inputs), []
        for step in range(int(inputs[0])):
            rows = [np.asarray(x[step]) for x in op.outer_seqs(inputs)]
            rows += [np.array(buffer[step + offset]) for buffer, offset in reads]
            results = self._run_inner_graph(op, [*rows, *states, *op.outer_non_seqs(inputs)])
            for (buffer, offset), result in zip(writes, results, strict=False):
                buffer[step + offset] = result
            step_outputs.append(op.inner_nitsot_outs(results))
            states = op.inner_untraced_sit_sot_outs(results)
            if info.as_while and results[-1]:
                buffers = [buffer[: offset + step + 1] for buffer, offset in zip(buffers, offsets, strict=True)]
                break
        return [*buffers, *map(np.stack, zip(*step_outputs, strict=True)), *states]


def _get_value_inputs(node: Apply) -> list[Variable]:
    return node.inputs[:1] if isinstance(node.op, _IDENTITY_OPS) else node.inputs


def _multiply_matrices(a: NDArray, b: NDArray) -> NDArray:
    """Return a @ b, skipping the zero rows and columns of `a`, which are frequent in update rule probes."""
    rows, columns = np.flatnonzero(a.any(axis=1)), np.flatnonzero(a.any(axis=0))
    if 4 * len(rows) * len(columns) > a.size:
        return a @ b
    product = np.zeros((len(a), b.shape[1]), np.result_type(a, b))
    product[rows] = a[np.ix_(rows, columns)] @ b[columns]
    return product


def _replace_draws(node: Apply, inputs: list[Any]) -> list[Any]:
    """Return the generator, and deterministic draws: a function of the distribution's parameters, or 0 for indices."""
    generator, draws = perform_node(node, [np.random.default_rng(0), *inputs[1:]])
    if draws.dtype.kind != "f" and node.op.name not in ("bernoulli", "binomial", "poisson"):
        return [generator, np.zeros_like(draws)]
    value = 1 + sum(np.mean(parameter) / (2 + index) for index, parameter in enumerate(inputs[2:]))
    return [generator, np.full(draws.shape, value)]
