"""Atomic writing of an ONNX model, with an external data file if the weights exceed the protocol buffer size limit.

The name of that data file contains a hash of its contents. Replacing the model file therefore switches from one
complete model to another, and the previous data file is deleted afterwards.
"""

import hashlib
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from nnlib._utils.files import PathLike, write_atomically

#: A protocol buffer is limited to less than 2 GiB. The margin is for the names and shapes of the initializers.
MAX_EMBEDDED_BYTES = 2**31 - 2**26
#: Smaller arrays are always embedded in the model file, because shape inference reads them.
_MIN_EXTERNAL_BYTES = 1024
#: Offsets with this alignment allow a runtime to memory-map the weights on every platform.
_ALIGNMENT_BYTES = 2**16
_HASH_LENGTH = 16
_CHUNK_LENGTH = 2**20


def _iter_chunks(arrays: Mapping[str, NDArray]) -> Iterator[bytes]:
    """Yield the bytes of `arrays` with alignment padding, in chunks, to avoid a full copy of a large array."""
    for array in arrays.values():
        elements = array.reshape(-1) if array.flags.c_contiguous else array.flat
        for start in range(0, array.size, _CHUNK_LENGTH):
            yield elements[start : start + _CHUNK_LENGTH].astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        yield bytes(-array.nbytes % _ALIGNMENT_BYTES)


def _make_data_name(target: Path, arrays: Mapping[str, NDArray]) -> str:
    digest = hashlib.sha256()
    for chunk in _iter_chunks(arrays):
        digest.update(chunk)
    return f"{target.name}.{digest.hexdigest()[:_HASH_LENGTH]}.data"


def _add_external_initializers(model: onnx.ModelProto, arrays: Mapping[str, NDArray], data_name: str) -> None:
    offset = 0
    for name, array in arrays.items():
        data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = model.graph.initializer.add(name=name, data_type=data_type, dims=array.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": data_name, "offset": offset, "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        offset += array.nbytes + -array.nbytes % _ALIGNMENT_BYTES


def _find_data_files(target: Path) -> set[Path]:
    """Return the exported data files that the existing model at `target` references."""
    if not target.is_file():
        return set()
    pattern = re.compile(rf"{re.escape(target.name)}\.[0-9a-f]{{{_HASH_LENGTH}}}\.data")
    candidates = {file for file in target.parent.iterdir() if pattern.fullmatch(file.name)}
    if not candidates:
        return set()
    try:
        tensors = onnx.load(target, format="protobuf", load_external_data=False).graph.initializer
    except DecodeError:
        return set()
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return {file for file in candidates if file.name in locations}


def write_model(model: onnx.ModelProto, initializers: Mapping[str, NDArray], path: PathLike) -> None:
    """Add `initializers` to `model`, and write it to `path`."""
    target = Path(path).expanduser().resolve()
    external_arrays = {}
    if model.ByteSize() + sum(array.nbytes for array in initializers.values()) > MAX_EMBEDDED_BYTES:
        external_arrays = {name: array for name, array in initializers.items() if array.nbytes >= _MIN_EXTERNAL_BYTES}
    for name, array in initializers.items():
        if name not in external_arrays:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))

    previous_files = _find_data_files(target)
    if external_arrays:
        data_path = target.with_name(_make_data_name(target, external_arrays))
        _add_external_initializers(model, external_arrays, data_path.name)
        _write_with_external_data(model, external_arrays, path, data_path)
        previous_files.discard(data_path)
    else:
        write_atomically(path, [model.SerializeToString()])
    for file in previous_files:
        file.unlink(missing_ok=True)


def _write_with_external_data(
    model: onnx.ModelProto, arrays: Mapping[str, NDArray], path: PathLike, data_path: Path
) -> None:
    target = Path(path).expanduser()
    if target.exists() and not target.is_file():
        raise ValueError(f"The model needs a second file for its weights, but path={path!r} is not a regular file.")
    is_new_file = not data_path.exists()
    try:
        write_atomically(data_path, _iter_chunks(arrays))
        if target.exists():
            shutil.copymode(target, data_path)
        write_atomically(path, [model.SerializeToString()])
    except BaseException:
        # An interrupt can arrive after the model file has been replaced.
        if is_new_file and data_path not in _find_data_files(target.resolve()):
            data_path.unlink(missing_ok=True)
        raise
