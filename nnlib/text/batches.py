"""Minibatches of sequences. `fit` and `evaluate` accept `Lanes` and `Buckets` instead of arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnlib._utils.math import ceil_divide
from nnlib._utils.validation import check_int, to_numeric_array
from nnlib.batching import row_order
from nnlib.columns import ColumnSelector, get_column_labels
from nnlib.training.data import Batches

_MIN_BUCKET_LENGTH = 8


def _to_sequences(sequences: Iterable[ArrayLike], name: str, selector: ColumnSelector) -> list[NDArray]:
    selected = (selector.select_columns(sequence, name) for sequence in sequences)
    arrays = [to_numeric_array(sequence, f"{name}[{index}]") for index, sequence in enumerate(selected)]
    shapes = {array.shape[1:] if array.ndim else None for array in arrays if array.size or array.ndim != 1}
    if not arrays or None in shapes or len(shapes) > 1:
        raise ValueError(f"{name} must be one or more sequences whose steps all have one shape.")
    return arrays


def pad(sequences: Iterable[ArrayLike], length: int | None = None) -> tuple[NDArray, NDArray[np.bool_]]:
    """Pad sequences with trailing zeros to a common length.

    Parameters
    ----------
    sequences : list of arrays of shape (time, ...)
        The sequences, whose lengths may differ.
    length : int, optional
        The padded length. By default, the length of the longest sequence.

    Returns
    -------
    padded : array of shape (len(sequences), length, ...)
        The padded sequences.
    mask : boolean array of shape (len(sequences), length)
        True for data and False for padding.

    Examples
    --------
    >>> padded, mask = pad([[4, 5], [6]])
    >>> padded.tolist(), mask.tolist()
    ([[4, 5], [6, 0]], [[True, True], [True, False]])
    """
    arrays = _to_sequences(sequences, "sequences", ColumnSelector())
    lengths = np.array([len(array) for array in arrays])
    length = int(lengths.max()) if length is None else check_int("length", length, minimum=int(lengths.max()))
    steps = np.concatenate([array for array in arrays if len(array)] or [arrays[0].astype(int)])
    mask = np.arange(length) < lengths[:, None]
    padded = np.zeros((*mask.shape, *steps.shape[1:]), steps.dtype)
    padded[mask] = steps
    return padded, mask


class Lanes(Batches):
    """Minibatches of one long text, for truncated backpropagation through time.

    The text is split into `batch_size` contiguous segments, the lanes, which are never shuffled. Each token is a target
    exactly once, with the previous token as its input; the first token's input is `UNK`. The recurrent state is carried
    from one minibatch to the next, and is zero at the start of an epoch. Iteration yields `(x, y, mask)`.

    Parameters
    ----------
    ids : integer array of shape (length,)
        The token ids of the text.
    batch_size : int
        The number of lanes.
    steps : int
        The number of time steps in a minibatch.

    Examples
    --------
    >>> [(x.tolist(), y.tolist()) for x, y, mask in Lanes(range(1, 9), batch_size=2, steps=2)]
    [([[0, 1], [4, 5]], [[1, 2], [5, 6]]), ([[2, 3], [6, 7]], [[3, 4], [7, 8]])]
    """

    carries_state = True

    def __init__(self, ids: ArrayLike, batch_size: int = 32, steps: int = 32) -> None:
        ids = to_numeric_array(ids, "ids")
        if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
            raise ValueError(f"Lanes takes one row of ids, but got {ids.dtype} values of shape {ids.shape}.")
        lane_count = check_int("batch_size", batch_size)
        self.steps = check_int("steps", steps)
        length = ceil_divide(len(ids), lane_count)

        def arrange_in_lanes(row: NDArray) -> NDArray:
            matrix = np.pad(row, (0, lane_count * length - len(row))).reshape(lane_count, length)
            matrix = np.pad(matrix, [(0, 0), (0, -length % self.steps)])
            return matrix.reshape(lane_count, -1, self.steps).swapaxes(0, 1).reshape(-1, self.steps)

        rows = {"X": np.pad(ids[:-1], (1, 0)), "Y": ids, "mask": np.ones(len(ids), bool)}
        super().__init__([{name: arrange_in_lanes(row) for name, row in rows.items()}], lane_count)

    def get_row_order(self, shuffle: bool) -> NDArray:
        return np.arange(self.row_count)


class Buckets(Batches):
    """Padded minibatches of sequences of similar length.

    Lengths are rounded up to 8, 12, 16, 24, 32, 48, ..., so that few shapes are compiled. Every minibatch but the last
    is full. Shuffling permutes the sequences within each bucket, and the minibatches of all buckets. Iteration yields
    `(x, y, mask)`.

    Parameters
    ----------
    sequences : list of arrays of shape (time,) or (time, features)
        Token ids or feature vectors.
    targets : list or array
        One target for each sequence, as a list of numbers or an array; or one target for each step, as a list of
        sequences.
    batch_size : int
        The number of sequences in a minibatch.

    Examples
    --------
    >>> [x.shape for x, y, mask in Buckets([[1] * 3, [2] * 5, [3] * 10, [4] * 11], [0, 1, 0, 1], batch_size=2)]
    [(2, 12), (2, 8)]
    """

    def __init__(self, sequences: Iterable[ArrayLike], targets: Sequence[Any] | NDArray, batch_size: int = 32) -> None:
        selector = ColumnSelector()
        inputs = _to_sequences(sequences, "sequences", selector)
        batch_size = check_int("batch_size", batch_size)
        if len(targets) != len(inputs):
            raise ValueError(f"Got {len(inputs)} sequences but {len(targets)} targets.")
        if get_column_labels(targets) is not None:
            targets = to_numeric_array(selector.select_columns(targets, "targets"), "targets")
        is_array = getattr(targets, "dtype", object) != object  # noqa: E721
        first = np.asarray(next(iter(targets)))
        are_tags = first.dtype.kind in "iu" and all(first.shape == sequence.shape[:1] for sequence in inputs)
        per_step = first.ndim > 0 and (are_tags or not is_array)
        target_arrays: Any = (
            _to_sequences(targets, "targets", selector) if per_step else to_numeric_array(targets, "targets")
        )
        for index, sequence in enumerate(inputs) if per_step else ():
            if len(target_arrays[index]) != len(sequence):
                raise ValueError(
                    f"Sequence {index} has {len(sequence)} steps but {len(target_arrays[index])} targets. "
                    "For one vector of targets a sequence, pass an array."
                )

        # Splitting the sorted rows into full batches first moves each bucket's remainder to the next longer bucket.
        by_length = np.argsort([len(sequence) for sequence in inputs], kind="stable")
        buckets: dict[int, list[int]] = {}
        for start in range(0, len(inputs), batch_size):
            rows = by_length[start : start + batch_size]
            buckets.setdefault(_round_up_length(len(inputs[rows[-1]])), []).extend(rows)
        groups = []
        for length, members in buckets.items():
            X, mask = pad([inputs[row] for row in members], length)
            Y = pad([target_arrays[row] for row in members], length)[0] if per_step else target_arrays[members]
            groups.append({"X": X, "Y": Y, "mask": mask})
        # Start with the longest sequences, so that the first group is non-empty and an out-of-memory error occurs
        # early.
        groups.reverse()
        super().__init__(groups, batch_size)
        self.columns = {"X" if name == "sequences" else "Y": labels for name, labels in selector.columns.items()}

    def get_row_order(self, shuffle: bool) -> NDArray:
        sizes = np.diff(self.starts)
        rows = np.concatenate(
            [start + row_order(int(n), shuffle) for start, n in zip(self.starts, sizes, strict=False)]
        )
        short, full = np.split(rows, [self.row_count % self.batch_size])
        batches = full.reshape(-1, self.batch_size)
        return np.concatenate([batches[row_order(len(batches), shuffle)].ravel() if len(full) else full, short])


def _round_up_length(length: int) -> int:
    """Return the smallest of 8, 12, 16, 24, ... that is at least `length`."""
    power = max(1 << (length - 1).bit_length(), _MIN_BUCKET_LENGTH)
    return power * 3 // 4 if _MIN_BUCKET_LENGTH < power * 3 // 4 >= length else power
