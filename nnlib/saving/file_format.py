"""The safetensors file format of models and checkpoints: arrays in named groups, JSON records and a format version."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from nnlib._utils.files import PathLike, open_atomic_output
from nnlib.saving.migrations import get_format_version, migrate_contents

_BLOCK_ELEMENTS = 2**17
#: The ml_dtypes name of each 8-bit float type, which safetensors cannot convert to NumPy.
_FLOAT8_DTYPES = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class Contents(NamedTuple):
    """The contents of a file: `arrays`, keyed by `group/name`, and JSON `records`."""

    arrays: dict[str, NDArray]
    records: dict[str, Any]

    def add_group(self, group: str, arrays: Mapping[str, ArrayLike]) -> None:
        self.arrays.update({f"{group}/{name}": np.asarray(array, order="C") for name, array in arrays.items()})

    def get_group(self, group: str) -> dict[str, NDArray]:
        prefix = f"{group}/"
        return {key.removeprefix(prefix): array for key, array in self.arrays.items() if key.startswith(prefix)}


def write_contents(path: PathLike, contents: Contents) -> None:
    metadata = {"format": "nnlib", "format_version": str(get_format_version()), "records": json.dumps(contents.records)}
    with open_atomic_output(path) as temporary_path:
        try:
            safetensors.numpy.save_file(contents.arrays, temporary_path, metadata)
        except safetensors.SafetensorError as error:
            if code := re.search(r"\(os error (\d+)\)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
            raise


@contextmanager
def _open_safetensors(path: PathLike) -> Iterator[Any]:
    file = Path(path).expanduser()
    if file.exists() and not (file.is_file() or file.is_dir()):
        raise OSError(f"{path} is not a regular file, and safetensors cannot read a pipe. Copy it to a file first.")
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(file, "numpy") as reader:
            yield reader
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a safetensors file: {error}") from None


def _read_array(reader: Any, key: str) -> NDArray:
    """Read the tensor `key`, in blocks if it has more than `_BLOCK_ELEMENTS` elements.

    NumPy allocates the result in huge pages, which is several times faster than allocation by safetensors.
    """
    stored = reader.get_slice(key)
    if re.match("F[468](_|$)", stored.get_dtype()):
        raise TypeError(f"'{key}' has the unsupported dtype {stored.get_dtype()}")
    shape = stored.get_shape()
    if math.prod(shape) <= _BLOCK_ELEMENTS:
        return reader.get_tensor(key)
    array = np.empty(shape, stored[:1].dtype)
    block_length = max(_BLOCK_ELEMENTS // math.prod(shape[1:]), 1)
    for start in range(0, len(array), block_length):
        array[start : start + block_length] = stored[start : min(start + block_length, len(array))]
    return array


def _read_arrays(reader: Any) -> dict[str, NDArray]:
    return {key: _read_array(reader, key) for key in reader.keys()}  # noqa: SIM118


def read_contents(path: PathLike) -> Contents:
    with _open_safetensors(path) as reader:
        metadata = reader.metadata() or {}
        version = _read_version(metadata, path)
        records = dict(json.loads(metadata["records"]))
        arrays = _read_arrays(reader)
        migrate_contents(arrays, records, version)
        return Contents(arrays, records)


def read_tensors(path: PathLike) -> Contents:
    """Return the tensors and the metadata of a safetensors file that another library wrote."""
    import ml_dtypes  # noqa: F401  (registers bfloat16 and the float8 types with NumPy)

    with _open_safetensors(path) as reader:
        float8_keys = [key for key in reader.keys() if reader.get_slice(key).get_dtype() in _FLOAT8_DTYPES]  # noqa: SIM118
        arrays = _read_float8(Path(path).expanduser(), float8_keys)
        arrays |= {key: _read_array(reader, key) for key in reader.keys() if key not in arrays}  # noqa: SIM118
        return Contents(arrays, reader.metadata() or {})


def _read_float8(path: Path, keys: list[str]) -> dict[str, NDArray]:
    """Read the float8 tensors `keys` from `path`, at the offsets in the header, which safetensors has validated."""
    arrays = {}
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size)) if keys else {}
        for key in keys:
            start, stop = header[key]["data_offsets"]
            file.seek(8 + header_size + start)
            dtype = _FLOAT8_DTYPES[header[key]["dtype"]]
            arrays[key] = np.frombuffer(file.read(stop - start), dtype).reshape(header[key]["shape"])
    return arrays


def _read_version(metadata: dict[str, str], path: PathLike) -> int:
    version = metadata.get("format_version", "")
    if metadata.get("format") != "nnlib" or not version.isdecimal() or not int(version):
        raise ValueError(f"{path} is a safetensors file, but nnlib did not write it. For PyTorch's, use load_torch.")
    if int(version) > get_format_version():
        raise ValueError(
            f"{path} has format version {version}, newer than this nnlib's {get_format_version()}. Upgrade nnlib."
        )
    return int(version)
