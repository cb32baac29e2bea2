"""The compiler from PyTensor graphs to XLA programs. This is the only package that imports JAX.

docs/architecture.md describes the role of each module in a call of `nnlib.function`.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pytensor.compile import In, Mode, Out
from pytensor.graph import Variable

from nnlib._utils.types import TensorLike

if TYPE_CHECKING:
    from nnlib.runtime.compiled_function import Function

type Outputs = Variable | Out | Sequence[TensorLike | Out] | Mapping[Any, TensorLike | Out] | None
type Replacements = Mapping[Variable, TensorLike] | Iterable[tuple[Variable, TensorLike]] | None
type DeviceSelection = int | str | Sequence[str] | None


def function(
    inputs: Sequence[Variable | In],
    outputs: Outputs = None,
    updates: Replacements = None,
    givens: Replacements = None,
    *,
    training: bool | None = None,
    device: str | None = None,
    devices: DeviceSelection = None,
    precision: str | None = None,
    mode: Mode | str | None = None,
    allow_input_downcast: bool | None = None,
    on_unused_input: str | None = None,
    name: str | None = None,
) -> "Function":
    """Compile the graph from `inputs` to `outputs` and `updates`. The signature is that of `theano.function`.

    Parameters
    ----------
    inputs : list of tensors
        The graph variables whose values the caller passes.
    outputs : tensor, or list or dict of tensors, optional
        The results, which are returned as NumPy arrays in the same structure.
    updates : dict or list of pairs, optional
        The next value of each shared variable. A step that fails a check updates no variable.
    givens : dict or list of pairs, optional
        Substitutions: each key is a graph variable, and its value is the replacement expression.
    training : bool, optional
        Whether dropout and batch statistics are enabled. Defaults to True if `updates` trains a layer's parameter, and
        to False for inference. Required if the results depend on the mode and the mode cannot be inferred.
    device : str, optional
        "cpu" or "gpu", with an optional index, as in "gpu:1". Defaults to a GPU if one is available.
    devices : int, "all" or list of str, optional
        The devices for data parallelism. The rows of every batch are sharded equally across the devices.
    precision : str, optional
        "bfloat16" rounds the operands of matrix products to bfloat16; accumulation and other operations are unchanged.
        "float32" disables TF32, the default for matrix products on a GPU.
        "float64" disables the default downcast of float64 values that are combined with float32 weights.
    mode : str or Mode, optional
        Accepted for compatibility with Theano: "FAST_RUN", "FAST_COMPILE" and a `Mode` instance have no effect. A
        debugging mode raises `ValueError`, because XLA cannot run the checks of that mode.
    allow_input_downcast, on_unused_input, name : optional
        Accepted for compatibility with Theano, and ignored: floats are always cast, and unused inputs are allowed.

    Returns
    -------
    Function
        A callable that runs one step. Its method `epoch` runs a step on every minibatch of a data set.

    Examples
    --------
    >>> x, total = T.vector(), nnlib.shared(0.0)
    >>> add = function([x], x.max(), updates={total: total + x.sum()})
    >>> add([1, 2])
    array(2.)
    >>> add.epoch([1, 2, 3, 4, 5], batch_size=2)
    array([2., 4., 5.])
    >>> total.get_value()
    array(18., dtype=float32)
    """
    if type(mode) is not Mode and mode not in (None, "FAST_RUN", "FAST_COMPILE", "Mode"):
        raise ValueError(f"nnlib.function cannot run mode={mode!r}. Remove the argument, or use pytensor.function.")
    _disable_preallocation()
    from nnlib.runtime.compiled_function import Function  # imported lazily, so that `import nnlib` does not import JAX

    return Function(inputs, outputs, updates, givens, training, device, devices, precision)


def join(coordinator: str | None = None, processes: int | None = None, rank: int | None = None) -> int:
    """Connect this process to a distributed run, in which all processes train one model with `devices="all"`.

    Call `join` before compiling any function. Under Slurm or mpirun the arguments are detected automatically. If one
    process terminates abnormally, the other processes exit with an error within a minute.

    Parameters
    ----------
    coordinator : str, optional
        The "host:port" on which the process of rank 0 listens, on that address only. Connections are not authenticated,
        so use a trusted network.
    processes : int, optional
        The number of processes.
    rank : int, optional
        The index of this process, from 0.

    Returns
    -------
    int
        The rank of this process.

    Examples
    --------
    >>> rank = nnlib.join("10.0.0.1:5000", processes=2, rank=0)  # doctest: +SKIP
    """
    _disable_preallocation()
    from nnlib.runtime.distributed import connect_processes  # imported lazily, because it imports JAX

    return connect_processes(coordinator, processes, rank)


def _disable_preallocation() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # by default JAX reserves 75% of a GPU's memory
