"""The results of the steps of an epoch, from which its loss and metrics are computed."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

_MIN_MERGE_SIZE = 2**20


def _merge_duplicates(records: NDArray) -> NDArray:
    """Merge the rows of `records` that are equal except for the weight in column 0, and sum their weights."""
    records = records[np.lexsort(records.T[1:])]
    starts = np.flatnonzero(np.append(True, (records[1:, 1:] != records[:-1, 1:]).any(axis=1)))
    return np.column_stack([np.add.reduceat(records[:, 0], starts, dtype=np.float64), records[starts, 1:]])


class _RecordBuffer:
    """A buffer of metric records. To limit memory use, duplicates are merged whenever the buffer size doubles."""

    def __init__(self) -> None:
        self._parts: list[NDArray] = []
        self._size = 0
        self._merge_size = _MIN_MERGE_SIZE

    def add_records(self, records: NDArray) -> None:
        records = records.reshape(-1, records.shape[-1])
        self._parts.append(records[records[:, 0] > 0])
        self._size += self._parts[-1].size
        if self._size > self._merge_size:
            self._parts = [_merge_duplicates(self.get_records())]
            self._size = self._parts[0].size
            self._merge_size = max(_MIN_MERGE_SIZE, 2 * self._size)

    def get_records(self) -> NDArray:
        return np.concatenate(self._parts)


class EpochResults:
    """The outputs of consecutive steps: `scalar_count` scalars, followed by any records."""

    def __init__(self, scalar_count: int) -> None:
        self.step_count = 0
        self._scalar_count = scalar_count
        self._scalars: list[NDArray] = []
        self._buffers: list[_RecordBuffer] = []

    def add_chunk(self, outputs: Sequence[NDArray]) -> NDArray:
        """Add `outputs`, whose first axis is the step. Return the scalar outputs, of shape (steps, scalars)."""
        self._scalars.append(np.column_stack(outputs[: self._scalar_count]))
        self.step_count += len(outputs[0])
        all_records = outputs[self._scalar_count :]
        self._buffers = self._buffers or [_RecordBuffer() for _ in all_records]
        for buffer, records in zip(self._buffers, all_records, strict=True):
            buffer.add_records(records)
        return self._scalars[-1]

    def get_scalars(self) -> NDArray:
        """Return the scalars of all steps, of shape (steps, scalars)."""
        return np.concatenate(self._scalars)

    def get_records(self) -> list[NDArray]:
        """Return each output's records of all steps, of shape (records, columns)."""
        return [buffer.get_records() for buffer in self._buffers]

    def get_state(self) -> dict[str, NDArray]:
        records = {f"records.{index}": array for index, array in enumerate(self.get_records())}
        return {"results": self.get_scalars(), **records}

    @classmethod
    def from_state(cls, state: Mapping[str, NDArray]) -> "EpochResults":
        """Restore an instance from the `get_state` entries of `state`. Other entries are ignored."""
        record_count = sum(name.startswith("records.") for name in state)
        results = cls(state["results"].shape[1])
        results.add_chunk([*state["results"].T, *(state[f"records.{index}"] for index in range(record_count))])
        return results
