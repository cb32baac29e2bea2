"""Device placement: one device, or data parallelism over several devices in one or more processes."""

import re
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from nnlib._utils.validation import check_int
from nnlib.runtime.layout import prefers_transposed_layout


class Placement:
    """A set of devices. Variables are replicated, batches are sharded by rows, and XLA inserts the collectives.

    Attributes
    ----------
    replicated
        The sharding that replicates an array on every device.
    spans_processes
        Whether the devices belong to several processes, all of which must then make the same calls.
    """

    def __init__(self, devices: tuple[jax.Device, ...]) -> None:
        self.devices = devices
        self.platform = devices[0].platform
        self.is_sharded = len(devices) > 1
        self.spans_processes = any(device.process_index != jax.process_index() for device in devices)
        self.is_primary_process = not self.spans_processes or jax.process_index() == 0
        self.mesh: Any = Mesh(np.array(devices), ("rows",)) if self.is_sharded else None
        self._is_logged = False
        single = jax.sharding.make_single_device_sharding(devices[0])
        self.replicated = NamedSharding(self.mesh, PartitionSpec()) if self.mesh is not None else single

    def log_devices(self) -> None:
        """Print the training devices to stderr, at most once per process."""
        if self._is_logged:
            return
        self._is_logged = True
        description = self.devices[0].device_kind
        if self.is_sharded:
            description = f"{len(self.devices)} x {description}"
        if self.spans_processes:
            description += f" in {jax.process_count()} processes"
        print(f"nnlib trains on {description}", file=sys.stderr)

    def upload_array(self, array: NDArray) -> jax.Array:
        """Upload `array` to a replicated device buffer. On CPU, the buffer may share memory with `array`."""
        if self.spans_processes:
            return jax.make_array_from_callback(array.shape, self.replicated, array.__getitem__)
        return jax.device_put(array, self.replicated)

    def upload_variable(self, array: NDArray) -> jax.Array:
        """Upload a variable's value `array`, transposed if `prefers_transposed_layout` returns True."""
        return self.upload_array(
            array.T.copy() if prefers_transposed_layout(array.shape, array.dtype, self.platform) else array
        )

    def upload_rows(self, shape: tuple[int, ...], axis: int, get_shard: Callable[[slice], NDArray]) -> jax.Array:
        """Return an array that is sharded along `axis`. `get_shard(rows)` returns the data for one local device.

        If `shape[axis]` is not a multiple of the device count, the array is replicated.
        """
        if not self.is_sharded or shape[axis] % len(self.devices) or 0 in shape:
            return self.upload_array(get_shard(slice(None)))
        sharding = NamedSharding(self.mesh, PartitionSpec(*[None] * axis, "rows"))
        return jax.make_array_from_callback(shape, sharding, lambda index: get_shard(index[axis]))  # type: ignore[index]

    def broadcast_from_primary(self, value: Any) -> Any:
        """Return the `value` of process 0. `value` must have the same shape in every process."""
        if not self.spans_processes or not np.size(value):
            return value
        array = np.array(value, order="C")
        received = multihost_utils.broadcast_one_to_all(array.reshape(-1).view(np.uint8))
        return np.array(received, np.uint8).view(array.dtype).reshape(array.shape)


_get_placement = cache(Placement)


def _find_device(name: str) -> jax.Device:
    if not (match := re.fullmatch(r"(cpu|gpu|cuda)(?::(\d+))?", str(name))):
        raise ValueError(f"device must be 'cpu', 'gpu' or an indexed name such as 'gpu:1', but is {name!r}.")
    try:
        return jax.local_devices(backend=match[1])[int(match[2] or 0)]
    except (RuntimeError, IndexError):
        raise ValueError(
            f"There is no device {name!r}: JAX sees {jax.local_devices()}. An NVIDIA GPU needs nnlib's 'cuda' extra."
        ) from None


def find_placement(device: str | None, devices: int | str | Sequence[str] | None) -> Placement:
    """Return the `Placement` for `device` and `devices`. The default is a GPU, if one is available."""
    default_device = jax.local_devices()[0] if device is None else _find_device(device)
    if devices is None:
        return _get_placement((default_device,))
    if isinstance(devices, list | tuple):
        if not devices or len({_find_device(name) for name in devices}) < len(devices) or device is not None:
            raise ValueError(f"devices must name one or more devices, each once and without device=, but is {devices}.")
        return _get_placement(tuple(map(_find_device, devices)))
    available = jax.devices(default_device.platform)
    count = len(available) if devices == "all" else check_int("devices, unless it is 'all' or a list,", devices)
    if count > len(available) or (jax.process_count() > 1 and count < len(available)):
        raise ValueError(f"devices is {count}, but JAX sees {available}. Several processes need devices='all'.")
    return _get_placement(tuple(available[:count]))
