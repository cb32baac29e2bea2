"""Random number generation in a graph, and dropout."""

import itertools
import sys
from pkgutil import resolve_name
from traceback import walk_stack

import numpy as np
import pytensor
import pytensor.tensor as T
from pytensor.compile.builders import SymbolicOp
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorConstant, TensorVariable

from nnlib.ops.modes import TRAINING, ModeVariable
from nnlib.random import NOISE_STREAM

_site_counter = itertools.count()


def _pickle_by_name(variable: Variable, name: str) -> None:
    """Make graph copies and pickles refer to the module-level `variable`, which the runtime compares by identity."""
    variable.__reduce_ex__ = lambda protocol: (resolve_name, (f"{__name__}:{name}",))


_pickle_by_name(TRAINING, "TRAINING")
_pickle_by_name(NOISE_STREAM, "NOISE_STREAM")


class CallSiteId(ModeVariable):
    """An integer that identifies one call of `generate_random_bits` in a graph.

    `nnlib.function` renumbers a graph's ids from 0, so the samples do not depend on other graphs in the process.
    The id is a shared variable so that `scan` passes it as a loop input, which can vary by iteration.

    Attributes
    ----------
    loop_depth
        The number of `scan` calls on the call stack when the id was created. The graph does not record this depth,
        because `scan` copies every outer expression that the step function uses into its inner graph.
    """

    loop_depth = 0


def _create_call_site_id() -> CallSiteId:
    site = CallSiteId(T.TensorType("uint64", shape=()), np.uint64(next(_site_counter)), strict=False, name="noise site")
    scans = [frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code is pytensor.scan.__code__]
    # A `scan` with `n_steps=1` creates no loop.
    site.loop_depth = sum(not frame.f_locals.get("single_step_requested") for frame in scans)
    return site


def is_noise_variable(variable: Variable) -> bool:
    """Return whether `variable` is `NOISE_STREAM` or a `ModeVariable`."""
    return variable is NOISE_STREAM or isinstance(variable, ModeVariable)


def _mix_bits(x: TensorVariable, rounds: list[tuple[int, int]]) -> TensorVariable:
    """Hash the unsigned integers `x`: each `(shift, factor)` in `rounds` computes `(x ^ (x >> shift)) * factor`."""
    word = np.dtype(x.dtype).type
    for shift, factor in rounds:
        x = (x ^ (x // word(2**shift))) * word(factor)
    return x


_SPLITMIX64 = [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]
_MURMUR32 = [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]


class RandomBits(SymbolicOp):
    """Compute `count` random 32-bit words by hashing the key and step of `stream`, `site`, and each word's index.

    A hash produces the same bits on every device, and fuses with the operations that consume them.
    """

    def build_inner_graph(
        self, stream: TensorVariable, site: TensorVariable, count: TensorVariable
    ) -> list[TensorVariable]:
        key = _mix_bits(_mix_bits(stream[0] + stream[2], _SPLITMIX64) ^ (stream[1] + site), _SPLITMIX64)
        low, high = key.astype("uint32"), (key // np.uint64(2**32)).astype("uint32")
        position = T.arange(count).astype("uint32")
        return [_mix_bits(_mix_bits(position + low, _MURMUR32) ^ high, _MURMUR32)]

    def do_constant_folding(self, *_: object) -> bool:
        return False  # constant folding would round the 64-bit factors and change the result

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False]] * 3

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [(node.inputs[2],)]


class IterationSites(SymbolicOp):
    """Compute a call site id for each of `count` loop iterations: consecutive integers starting at a hash of `site`."""

    def build_inner_graph(self, site: TensorVariable, count: TensorVariable) -> list[TensorVariable]:
        return [_mix_bits(~site, _SPLITMIX64) + T.arange(count).astype("uint64")]

    def do_constant_folding(self, *_: object) -> bool:
        return False  # constant folding would round the 64-bit factors

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [(node.inputs[1],)]


def generate_random_bits(count: int | TensorVariable) -> TensorVariable:
    """Return `count` random 32-bit words. They are resampled at each training step, and are constant in inference."""
    return RandomBits()(NOISE_STREAM, _create_call_site_id(), T.as_tensor_variable(count).astype("int64"))


def in_training(training: TensorVariable, otherwise: TensorVariable) -> TensorVariable:
    """Select an expression by the mode of the compiled function.

    Parameters
    ----------
    training : tensor
        The value in training mode.
    otherwise : tensor
        The value in inference mode, with the same shape as `training`.

    Returns
    -------
    tensor
        `training` in training mode, and `otherwise` in inference mode. Gradients follow the same selection.

    Examples
    --------
    >>> x = T.scalar()
    >>> float(nnlib.function([x], in_training(2 * x, x), training=True)(1))
    2.0
    """
    # Copy constants, because `ops.modes` identifies the pullback of this switch by its constant branch.
    branches = [x.copy() if isinstance(x, TensorConstant) else x for x in map(T.as_tensor, (training, otherwise))]
    # A switch in the graph, unlike a later substitution, also selects the matching gradient.
    return T.specify_shape(T.switch(TRAINING, *branches), otherwise.type.shape)


def apply_dropout(x: TensorVariable, rate: float, shared_axis: int | None = None) -> TensorVariable:
    """In training mode, zero each element of `x` with probability `rate`, and divide the others by `1 - rate`.

    The dropout mask is broadcast along `shared_axis`.
    """
    if rate == 0:
        return x
    shape = [T.constant(1) if axis == shared_axis else x.shape[axis] for axis in range(x.ndim)]
    bits = generate_random_bits(T.prod([1, *shape])).reshape(shape, ndim=x.ndim)
    dropped = T.switch(bits >= np.uint32(rate * 2**32), x * np.asarray(1 / (1 - rate), x.dtype), 0)
    return in_training(dropped, x)
