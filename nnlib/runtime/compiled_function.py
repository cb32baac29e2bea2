"""The callable that `nnlib.function` returns, and the execution of one step."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import chain
from typing import Any

import jax
import numpy as np
import pytensor.tensor as T
from numpy.typing import ArrayLike, NDArray
from pytensor.compile import In, Out, SharedVariable
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort

from nnlib._utils.buffers import join_chunks
from nnlib._utils.math import ceil_divide
from nnlib._utils.signals import preserve_interrupts
from nnlib._utils.types import TensorLike
from nnlib._utils.validation import check_int, get_row_count
from nnlib.batching import row_order
from nnlib.ops.graph_utils import clear_gradient_caches
from nnlib.runtime import DeviceSelection, Outputs, Replacements, function
from nnlib.runtime.constants import find_constants, hash_constants
from nnlib.runtime.devices import find_placement
from nnlib.runtime.epoch import cache_on_device, run_chunks
from nnlib.runtime.executable import Argument
from nnlib.runtime.graph_analysis import FunctionSpec
from nnlib.runtime.guarded_updates import NonFiniteUpdateError
from nnlib.runtime.inputs import InputConverter
from nnlib.runtime.program import Program, SpecializedProgram
from nnlib.runtime.xla_config import enable_disk_cache
from nnlib.variables import DEVICE_LOCK, Storage

#: Serializes functions that update a `pytensor.shared` variable, because the new value is stored after the step ends.
_HOST_VARIABLE_LOCK = threading.RLock()


class Signature:
    """The names of the inputs, and whether the outputs are one variable, a list or a dict."""

    def __init__(self, inputs: Sequence[Variable | In], outputs: Outputs) -> None:
        if not isinstance(inputs, list | tuple):
            raise TypeError(f"inputs must be a list, but is {inputs!r}. Write [{inputs}].")
        self.inputs = [spec.variable if isinstance(spec, In) else spec for spec in inputs]
        for x in self.inputs:
            if not isinstance(x, T.TensorVariable) or isinstance(x, SharedVariable | Constant):
                raise TypeError(f"Inputs must be symbolic tensors, such as T.matrix(), but one is {x!r}.")
            if self.inputs.count(x) > 1:
                raise ValueError(f"inputs names {x} more than once.")
        if any(isinstance(spec, In) and spec.update is not None for spec in inputs):
            raise NotImplementedError("In(update=...) is not supported. Use a shared variable and updates.")
        self.keywords = [spec.name for spec in inputs]
        self.names = [
            f"Input {index} ({name})" if name else f"Input {index}" for index, name in enumerate(self.keywords)
        ]

        self._keys = list(outputs) if isinstance(outputs, Mapping) else None
        self._is_single = isinstance(outputs, Variable | Out)
        specs: Iterable = (
            outputs.values() if isinstance(outputs, Mapping) else [outputs] if self._is_single else outputs or ()
        )
        self.outputs = [T.as_tensor_variable(spec.variable if isinstance(spec, Out) else spec) for spec in specs]

    def bind_arguments(self, args: Sequence[ArrayLike], kwargs: Mapping[str, Any]) -> Sequence[ArrayLike]:
        """Bind the call arguments to the function's inputs, and return one value per input."""
        if len(args) == len(self.inputs) and not kwargs:
            return args
        if len(args) > len(self.inputs):
            raise TypeError(f"The function takes {len(self.inputs)} inputs, but got {len(args)}.")
        remaining_keywords = self.keywords[len(args) :]
        if unknown := [name for name in kwargs if remaining_keywords.count(name) != 1]:
            raise TypeError(f"Got an unexpected keyword {unknown[0]!r}. The inputs are {self.inputs}.")
        keyword_values: list = [kwargs.get(name) for name in remaining_keywords]
        if missing := [
            name for name, value in zip(self.names[len(args) :], keyword_values, strict=True) if value is None
        ]:
            raise TypeError(f"{missing[0]} is missing: the function takes {len(self.inputs)} inputs.")
        return [*args, *keyword_values]

    def pack_outputs(self, results: list) -> Any:
        """Return `results` in the structure of the outputs: a single value, a list or a dict."""
        if self._keys is not None:
            return dict(zip(self._keys, results, strict=True))
        return results[0] if self._is_single else results


def _convert_to_dict(name: str, replacements: Replacements) -> dict[Variable, TensorLike]:
    pairs = list(replacements.items() if isinstance(replacements, Mapping) else replacements or ())
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], Variable):
            raise TypeError(f"{name} must be a dict or pairs of (variable, expression), but holds {pair!r}.")
    if len(result := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"{name} names {next(key for key in keys if keys.count(key) > 1)} more than once.")
    return result


class Function:
    """A compiled graph. A call runs one step, and `epoch` runs a step on every minibatch of a data set.

    A step that fails a check raises an exception and updates no variable; earlier steps are not rolled back. NaN or
    infinity in an update raises `FloatingPointError`.

    Attributes
    ----------
    training : bool
        Whether dropout and batch statistics are enabled.
    devices : tuple
        The JAX devices that run the function.
    steps : int
        The number of steps applied. Error messages derive the index of the failed step from this count.
    """

    # Every method that calls JAX runs under `jax.enable_x64`, to preserve 64-bit integers. Tracing downcasts floats.

    def __init__(
        self,
        inputs: Sequence[Variable | In],
        outputs: Outputs,
        updates: Replacements,
        givens: Replacements,
        training: bool | None,
        device: str | None,
        devices: DeviceSelection,
        precision: str | None,
    ) -> None:
        if training not in (None, True, False):
            raise TypeError(f"training must be True, False or None, but is {training!r}.")
        if precision not in (None, "float64", "float32", "bfloat16"):
            raise ValueError(f"precision must be 'float64', 'float32' or 'bfloat16', but is {precision!r}.")
        self.signature = signature = Signature(inputs, outputs)
        updates = _convert_to_dict("updates", updates)
        givens = _convert_to_dict("givens", givens)
        self.spec = spec = FunctionSpec(signature.inputs, signature.outputs, updates, givens, training, precision)
        self.placement = placement = find_placement(device, devices)
        self.training = spec.training
        self.devices = placement.devices
        self.updated_variables = spec.updated_variables
        self.steps = 0
        self._constructor_arguments: dict[str, Any] = {
            "inputs": list(inputs),
            "outputs": signature.pack_outputs(signature.outputs),
            "updates": updates,
            "givens": givens,
            "training": spec.training,
            "device": device,
            "devices": devices,
            "precision": precision,
        }

        variables = [*spec.updated_variables, *spec.read_only_variables]
        if placement.spans_processes:  # initialize all processes with the weights of process 0
            for variable in variables:
                variable.set_value(placement.broadcast_from_primary(variable.get_value()))
        if spec.training and spec.updated_variables:
            placement.log_devices()
        enable_disk_cache()
        self.program = Program.get_or_create(spec, placement, precision)

        self.converters = [
            InputConverter(x, name, spec.get_input_dtype(x))
            for x, name in zip(spec.inputs, signature.names, strict=True)
        ]
        self._slice_converters = {
            each: InputConverter(each.variable, str(each.variable), spec.get_input_dtype(each.variable))
            for each in spec.slices
        }
        self.storages = [variable.container.storage for variable in variables]
        self._donated_storages = self.storages[: spec.donated_count]
        self._updated_host_variables = spec.updated_variables[spec.donated_count :]
        #: Maps (input index, array id) to the array and its device buffer.
        self.device_cache: dict[tuple[int, int], tuple[NDArray, jax.Array]] = {}
        self._call_lock: AbstractContextManager = threading.RLock() if spec.updated_variables else nullcontext()
        if self._updated_host_variables:
            self._call_lock = _HOST_VARIABLE_LOCK

    def __call__(self, /, *args: ArrayLike, **kwargs: ArrayLike) -> Any:
        """Run one step: compute the outputs and apply the updates.

        Parameters
        ----------
        *args, **kwargs : array-like
            The value of each input, by position or by its variable's name.

        Returns
        -------
        array, or list or dict of arrays
            The outputs, computed from the variables before the updates, in the structure of `outputs`.
        """
        pairs = zip(self.converters, self.signature.bind_arguments(args, kwargs), strict=True)
        values = [converter.convert_value(value) for converter, value in pairs]
        with self._call_lock:
            return self.signature.pack_outputs(self.run_step(values))

    @preserve_interrupts()
    def epoch(self, /, *args: ArrayLike, batch_size: int, shuffle: bool = False, **kwargs: ArrayLike) -> Any:
        """Run a step on every minibatch in a compiled loop, with the same result as one call for each minibatch.

        Parameters
        ----------
        *args, **kwargs : array-like
            The data of each input. An array of shape (rows, ...) is split along its first axis, and a scalar is
            passed to every step.
        batch_size : int
            The number of rows in a minibatch. The last minibatch may have fewer rows.
        shuffle : bool
            Whether to iterate over the rows in a random order.

        Returns
        -------
        array, or list or dict of arrays
            Each output, with a new first axis for the minibatches. An output with one row for each row of the batch,
            such as a prediction, is concatenated instead, to the shape (rows, ...) and in iteration order.

        Examples
        --------
        >>> x = T.vector()
        >>> nnlib.function([x], [x.sum(), 2 * x]).epoch([1, 2, 3], batch_size=2)
        [array([3., 3.]), array([2., 4., 6.])]
        """
        values = self.validate_inputs(*self.signature.bind_arguments(args, kwargs))
        batch_size = check_int("batch_size", batch_size)
        arrays = {each.name: value for each, value in zip(self.converters, values, strict=True) if value.ndim}
        if not arrays:
            raise TypeError("epoch splits arrays into minibatches, but none of this function's inputs is an array.")
        row_count = get_row_count(arrays)
        order = self.placement.broadcast_from_primary(row_order(row_count, shuffle))
        with self._call_lock, closing(self.run_chunks(values, order, batch_size)) as chunks:
            first_chunk = next(chunks)
            has_row_axis = self._find_row_outputs(values, first_chunk, min(batch_size, row_count))
            step_count = ceil_divide(row_count, batch_size)
            results = join_chunks(chain([first_chunk], chunks), has_row_axis, row_count, step_count)
        return self.signature.pack_outputs(results)

    def copy(self) -> "Function":
        """Return a shallow copy of the function. `copy.deepcopy` also copies the shared variables.

        Returns
        -------
        Function
            A function that reads and updates the same variables.
        """
        return _restore_function([], self._get_constructor_arguments(), self.steps)

    def __reduce__(self) -> tuple:
        """Serialize the graph and its shared variables for `pickle` and `copy.deepcopy`. The copy is recompiled."""
        arguments = self._get_constructor_arguments()
        expressions = [*self.signature.outputs, *arguments["updates"].values(), *arguments["givens"].values()]
        # Pickling the nodes first, in topological order, bounds the recursion depth.
        nodes = list(toposort([x for x in expressions if isinstance(x, Variable)]))
        clear_gradient_caches(node.op for node in nodes)
        return _restore_function, (nodes, arguments, self.steps)

    # The methods below are internal. `fit` and epoch.py use them.

    cache_on_device = cache_on_device
    run_chunks = run_chunks

    def validate_inputs(self, *values: ArrayLike) -> list[NDArray]:
        """Validate `values` for `run_chunks`, and return one array per input. NumPy arrays are not copied."""
        pairs = zip(self.converters, values, strict=True)
        return [converter.validate_value(value, is_data_set=True) for converter, value in pairs]

    def select_batch(self, values: list[NDArray], rows: NDArray) -> list[NDArray]:
        """Return the converted inputs of one step. Arrays in `values` are indexed by `rows`; scalars are not."""
        pairs = zip(self.converters, values, strict=True)
        return [converter.convert_value(value[rows] if value.ndim else value) for converter, value in pairs]

    def draw_keys(self, step_count: int) -> list[NDArray]:
        """Draw JAX keys of shape (step_count, 2) from each NumPy generator of the graph."""
        generators = (variable.get_value(borrow=True).bit_generator for variable in self.spec.generators)
        draws = (self.placement.broadcast_from_primary(generator.random_raw(step_count)) for generator in generators)
        return [words.view(np.uint32).reshape(-1, 2) for words in draws]

    def collect_arguments(self, storages: Sequence[list], values: Sequence[Argument], keys: list[NDArray]) -> list:
        """Return the program's arguments: one value per variable in `spec.leaves`."""
        placement = self.placement
        upload = placement.upload_variable
        arguments = [each.get_buffer(placement, upload) if type(each) is Storage else each[0] for each in storages]
        for host_slice, converter in self._slice_converters.items():
            rows = host_slice.compute_value(dict(zip(self.spec.inputs, values, strict=True)))
            if self.training and not len(rows):
                raise ValueError(f"There are no rows in the slice that the arguments {values} select.")
            arguments.append(converter.cast_array(rows))
        return [*arguments, *keys, *values]

    def specialize_program(
        self, storages: Sequence[list], values: list[NDArray], step_count: int = 0
    ) -> SpecializedProgram:
        """Return the program specialized to the shapes of `values`, and record `step_count` pending steps."""
        with DEVICE_LOCK, jax.enable_x64(True):
            keys = [np.zeros(2, np.uint32)] * len(self.spec.generators)
            return self.program.specialize_shapes(self.collect_arguments(storages, values, keys), step_count)

    def run_step(self, values: list[NDArray]) -> list[NDArray]:
        """Run one step on the converted inputs `values`, and return the list of outputs."""
        if self.training and values and values[0].shape[:1] == (0,):
            raise ValueError(f"There are no rows: {self.converters[0].name} has shape {values[0].shape}.")
        keys = [keys[0] for keys in self.draw_keys(1)] if self.spec.generators else []
        with DEVICE_LOCK, jax.enable_x64(True):
            arguments = self.collect_arguments(self.storages, values, keys)
            program = self.program.specialize_shapes(arguments, 1)
            if self.placement.is_sharded and values:
                shards = (self.placement.upload_rows(x.shape, 0, x.__getitem__) if x.ndim else x for x in values)
                arguments[-len(values) :] = shards
            *buffers, checks_passed = program.single_step.launch_computation(self._donated_storages, arguments)
        if not program.single_step.wait_for_result(checks_passed):
            raise self.diagnose_failure(program, self.storages, values, keys)
        results = [np.array(buffer) for buffer in buffers]
        for variable, value in zip(self._updated_host_variables, results, strict=False):
            variable.container.value = value
        self.steps += 1
        return results[len(self._updated_host_variables) :]

    def diagnose_failure(
        self, program: SpecializedProgram, storages: Sequence[list], values: list[NDArray], keys: list[NDArray]
    ) -> Exception:
        """Rerun the failed step on `values` and `keys`, and return the exception of the first failed check."""
        with DEVICE_LOCK, jax.enable_x64(True):
            error = program.find_failed_check(self.collect_arguments(storages, values, keys))
        if isinstance(error, NonFiniteUpdateError):
            error = FloatingPointError(
                f"The update of '{self.updated_variables[error.variable_index]}' is not finite. "
                "Look for NaN or infinity in the data, or lower the learning rate."
            )
        if self.updated_variables:
            error.args = (f"Step {self.steps + 1} was not applied. {error}",)
        return error

    def _get_constructor_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of `nnlib.function` that reconstruct this function."""
        if hash_constants(find_constants(self.spec.results)) != self.program.constant_digests:
            raise ValueError(
                "The function cannot be copied, because a NumPy array in its graph has changed since it was built. "
                "Build the graph from a copy of that array."
            )
        return self._constructor_arguments

    def _find_row_outputs(self, values: list[NDArray], chunk: list[NDArray], batch_size: int) -> list[bool]:
        """Return whether each output's first axis is the batch axis, by tracing a batch of `batch_size + 1` rows."""
        candidates = [output.shape[1:2] == (batch_size,) for output in chunk]
        if not any(candidates):
            return candidates
        try:
            larger_batch = self.select_batch(values, np.zeros(batch_size + 1, int))
            output_types = self.specialize_program(self.storages, larger_batch).output_types
        except (ValueError, TypeError, IndexError):  # the graph accepts only this batch size
            return candidates
        pairs = zip(candidates, output_types, strict=True)
        return [is_candidate and output_type.shape[0] == batch_size + 1 for is_candidate, output_type in pairs]


def _restore_function(nodes: list[Apply], arguments: dict[str, Any], step_count: int) -> Function:
    restored = function(**arguments)
    restored.steps = step_count
    return restored
