"""Shared variables whose value is resident on the device between calls."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pytensor.link.basic import Container
from pytensor.tensor import TensorType
from pytensor.tensor.sharedvar import TensorSharedVariable

from nnlib.metadata import get_metadata

#: Guards the program caches, and reads and replacements of device buffers. A step donates the buffers that it updates,
#: so no other thread may read a buffer between the launch of the step and the storing of its results.
DEVICE_LOCK = threading.RLock()


def floatX(array: ArrayLike) -> NDArray[np.float32]:
    """Convert data to float32, nnlib's default precision.

    Parameters
    ----------
    array : array-like
        Numbers, of any shape.

    Returns
    -------
    float32 array
        The same values and shape. A float32 array is not copied.

    Examples
    --------
    >>> floatX([1, 2]).dtype
    dtype('float32')
    """
    return np.asarray(array, dtype=np.float32)


class Storage(list):
    """PyTensor's one-element storage list, extended with a device buffer.

    The value is either on the host or on the device. Reading element 0 transfers the value to the host, where the
    caller may modify it in place. While the value is on the device, element 0 is None, so C code that bypasses
    `__getitem__` fails instead of reading stale data.
    """

    __slots__ = ("buffer", "device", "transposed")

    def __init__(self, value: NDArray) -> None:
        super().__init__([value])
        self.buffer: Any = None
        self.device: object = None
        self.transposed = False

    def __getitem__(self, index: Any) -> Any:
        with DEVICE_LOCK:
            if self._get_host_value() is None and self.buffer is not None:
                self[0] = self.copy_to_host()
            return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        with DEVICE_LOCK:
            super().__setitem__(index, value)
            self.buffer = None

    def __iter__(self) -> Iterator[NDArray]:
        yield self[0]

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return Storage, (self.copy_to_host(),)

    def _get_host_value(self) -> NDArray | None:
        return list.__getitem__(self, 0)

    def get_view(self) -> NDArray:
        """Return the value without a transfer. The result may alias the storage, and is valid until the next step."""
        with DEVICE_LOCK:
            if (value := self._get_host_value()) is not None:
                return value
            return np.asarray(self.buffer).T if self.transposed else np.asarray(self.buffer)

    def copy_to_host(self) -> NDArray:
        """Return a NumPy copy of the value, and retain the device buffer."""
        return np.array(self.get_view(), order="C")

    def get_buffer(self, device: object, upload: Callable[[NDArray], Any]) -> Any:
        """Return the value's buffer on `device`, calling `upload` if necessary. `upload` may transpose the value."""
        if self.device is not device or list.__getitem__(self, 0) is not None:
            value = self.copy_to_host()
            buffer = upload(value)
            self.buffer, self.device, self.transposed = buffer, device, buffer.shape != value.shape
            super().__setitem__(0, None)
        return self.buffer


class DeviceVariable(TensorSharedVariable):
    """A shared variable backed by a `Storage`. Use `shared` to create an instance."""

    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> NDArray:
        return self.container.value if borrow else self.container.storage.copy_to_host()


def shared(
    value: ArrayLike, name: str | None = None, *, trainable: bool | None = None, borrow: bool = False
) -> DeviceVariable:
    """Create a shared variable that is resident on the device between calls of `nnlib.function`.

    It behaves like `pytensor.shared`, except that its shape is fixed.

    Parameters
    ----------
    value : array-like
        The initial value, which is copied. A NumPy array's dtype is preserved; Python floats are converted to float32.
    name : str, optional
        The name in error messages and printed graphs.
    trainable : bool, optional
        False excludes the variable from a layer's `params`. It is still saved with the layer.
    borrow : bool
        Accepted for compatibility with Theano. It has no effect, because `value` is always copied.

    Returns
    -------
    shared variable
        A tensor with the shape of `value`, and the methods `get_value` and `set_value`.

    Examples
    --------
    >>> w = shared([1.0, 2.0])
    >>> w.set_value([3, 4])
    >>> w.get_value()
    array([3., 4.], dtype=float32)
    """
    array = np.array(value, order="C")
    if array.dtype.kind not in "biuf":
        raise TypeError(f"value must contain real numbers, but has dtype {array.dtype}.")
    if array.dtype.kind == "f" and not hasattr(value, "dtype"):
        array = floatX(array)
    tensor_type = TensorType(array.dtype.name, shape=array.shape)
    container = Container(tensor_type, Storage(array), allow_downcast=True, name=name)
    variable = DeviceVariable(type=tensor_type, value=None, strict=None, container=container, name=name)
    get_metadata(variable).trainable = trainable
    return variable


def get_value_view(variable: TensorSharedVariable) -> NDArray:
    """Return the value of `variable` without a copy. See `Storage.get_view`."""
    storage = variable.container.storage
    return storage.get_view() if isinstance(storage, Storage) else variable.get_value(borrow=True)


def get_trainable_flag(variable: TensorSharedVariable) -> bool | None:
    """Return the declared `trainable` flag of `variable`, or None if the flag is unset."""
    return get_metadata(variable).trainable


def get_value_shape(variable: TensorSharedVariable) -> tuple[int, ...]:
    """Return the shape of the value of `variable`."""
    return variable.type.shape if None not in variable.type.shape else variable.get_value(borrow=True).shape
