"""Every form of input data for `fit`, `evaluate` and `predict`: arrays, iterables of batches, and validation splits."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as T
from numpy.typing import NDArray
from pytensor.tensor import TensorVariable

from nnlib._utils.math import ceil_divide
from nnlib._utils.nest import is_nested, map_structure, map_with_keys
from nnlib._utils.validation import check_int, get_row_count, to_numeric_array
from nnlib.batching import row_order
from nnlib.columns import Columns, ColumnSelector

#: For each of X, Y, mask and sample_weight: the name of its array, or a tuple or dict of names.
type Layout = dict[str, Any]

_ROLES = ("X", "Y", "mask", "sample_weight")


class Block(NamedTuple):
    """Consecutive minibatches: `rows` of `arrays`, taken `batch_size` at a time."""

    arrays: dict[str, NDArray]
    rows: NDArray
    batch_size: int


def name_arrays(
    selector: ColumnSelector, X: Any, Y: Any = None, mask: Any = None, sample_weight: Any = None
) -> tuple[dict[str, NDArray], Layout]:
    """Return the arrays by names such as X or X['image'], and the `Layout` of those names."""
    arrays: dict[str, NDArray] = {}

    def add_array(role: str, key: Any, value: Any) -> str:
        name = role if key is None else f"{role}[{key!r}]"
        arrays[name] = to_numeric_array(
            value if role == "sample_weight" else selector.select_columns(value, name), name
        )
        return name

    arguments = {"X": X, "Y": Y, "mask": mask, "sample_weight": sample_weight}
    layout = {
        role: map_with_keys(value, partial(add_array, role)) for role, value in arguments.items() if value is not None
    }
    if not layout.get("X"):
        raise TypeError(f"X must hold numbers, but is {X!r}.")
    return arrays, layout


class Batches:
    """Rows in one or more groups, each a dict of arrays by name.

    Row indices run across all groups. A minibatch is `batch_size` consecutive entries of a row order, from one group.
    Iteration yields the arrays of each minibatch, unshuffled.

    Attributes
    ----------
    carries_state
        Whether each minibatch continues the sequences of the previous minibatch. If so, the mask marks only trailing
        padding.
    columns
        The labels of the last axis of each array built from data frames, before matching to `fitted_columns`.
    """

    carries_state = False

    def __init__(self, groups: list[dict[str, NDArray]], batch_size: int, layout: Layout | None = None) -> None:
        self.groups = groups
        self.batch_size = check_int("batch_size", batch_size)
        self.layout = layout or {name: name for name in groups[0]}
        self.starts = np.array([0, *accumulate(map(get_row_count, groups))])
        self.row_count = int(self.starts[-1])
        self.columns: Columns = {}

    def __len__(self) -> int:
        return ceil_divide(self.row_count, self.batch_size)

    def __iter__(self) -> Iterator[tuple[NDArray, ...]]:
        for arrays, rows, size in self.iter_blocks(self.get_row_order(shuffle=False), 0, None):
            for start in range(0, len(rows), size):
                yield tuple(array[rows[start : start + size]] for array in arrays.values())

    def select_columns(self, selector: ColumnSelector) -> "Batches":
        """Return the batches with their columns selected and ordered by `selector`."""
        batches = self
        for name, labels in self.columns.items():
            if (indices := selector.find_indices(labels, name)) is not None:
                batches = copy.copy(batches)
                batches.groups = [group | {name: group[name][..., indices]} for group in batches.groups]
        return batches

    def get_row_order(self, shuffle: bool) -> NDArray:
        """Begin an epoch, and return the order of its rows."""
        return row_order(self.row_count, shuffle)

    def iter_blocks(self, order: NDArray, first_step: int, step_count: int | None) -> Iterator[Block]:
        """Yield `step_count` minibatches from the index `first_step`, or all remaining if `step_count` is None."""
        size = self.batch_size
        order = order[first_step * size :][: step_count and step_count * size]
        groups = np.searchsorted(self.starts, order[::size], side="right") - 1
        starts = [0, *np.flatnonzero(np.diff(groups)) + 1]
        for start, end in zip(starts, [*starts[1:], len(groups)], strict=True):
            yield Block(self.groups[groups[start]], order[start * size : end * size] - self.starts[groups[start]], size)

    def is_exhausted(self, step: int) -> bool:
        """Return whether the epoch has no more than `step` minibatches."""
        return step >= len(self)

    def prefetch_block(self) -> None:
        """Prepare the next block. This is called while the device is busy."""

    def get_types(self, float_dtype: str) -> dict[str, tuple[str, tuple]]:
        """Return the dtype and shape of each array's variable. Only a last axis of features has a static size."""
        arrays = self.groups[0]
        positions = max((array.ndim for name, array in arrays.items() if name.startswith("mask")), default=1)
        types = {}
        for name, array in arrays.items():
            shape: list[int | None] = [None] * array.ndim
            if array.dtype.kind in "fc" and array.ndim > positions and not name.startswith("sample_weight"):
                shape[-1] = array.shape[-1]
            dtype = "int64"
            if array.dtype.kind in "fc":  # the compiled function downcasts float64 if the weights are float32
                dtype = "float64" if array.dtype == "float64" else float_dtype
            types[name] = ("bool" if name.startswith("mask") and array.dtype == bool else dtype, tuple(shape))
        return types

    def make_cache_key(self) -> Hashable:
        """Return a hashable key of the variable types and the layout."""
        return *self.get_types("").items(), repr(self.layout)

    def create_variables(self, float_dtype: str) -> dict[str, TensorVariable]:
        types = self.get_types(float_dtype)
        return {name: T.tensor(name, dtype=dtype, shape=shape) for name, (dtype, shape) in types.items()}

    def restore_structure(self, values_by_name: dict[str, Any]) -> list[Any]:
        """Return X, Y, mask and sample_weight in their structure, with each array replaced from `values_by_name`."""
        return [map_structure(self.layout.get(role), values_by_name.__getitem__) for role in _ROLES]


def make_array_batches(parts: Sequence[Any], batch_size: int, selector: ColumnSelector) -> Batches:
    """Return the batches of `parts`, which are X and then optionally Y, mask and sample_weight."""
    arrays, layout = name_arrays(selector, *parts)
    return Batches([arrays], batch_size, layout)


_BLOCK_BYTES = 2**22
_BLOCK_STEPS = 64


class Stream(Batches):
    """The minibatches of an iterable, or of a function that returns an iterable for each epoch.

    Consecutive minibatches of equal shapes are copied into a block. The next block is prefetched while the device is
    busy, in the caller's thread, so the iterable need not be thread-safe.
    """

    def __init__(self, source: Any, selector: ColumnSelector) -> None:
        self._selector = selector
        self._source = source
        self.layout = {}
        self.start_pass()
        assert self._block is not None
        super().__init__([self._block.arrays], self._block.batch_size, self.layout)

    def __len__(self) -> int:
        """Return the number of minibatches, or 0 if the source has no length."""
        with suppress(TypeError):
            return len(self._source)
        return 0

    @property
    def is_one_shot(self) -> bool:
        return isinstance(self._source, Iterator)

    def get_row_order(self, shuffle: bool) -> NDArray:
        if self._first_step:
            self.start_pass()
        return np.zeros(0, int)

    def iter_blocks(self, order: NDArray, first_step: int, step_count: int | None) -> Iterator[Block]:
        step = first_step
        end = np.inf if step_count is None else first_step + step_count
        while step < end and (block := self._find_block(step)):
            size = block.batch_size
            steps = int(min(self._first_step + len(block.rows) // size, end)) - step
            yield block._replace(rows=block.rows[(step - self._first_step) * size :][: steps * size])
            step += steps

    def is_exhausted(self, step: int) -> bool:
        return self._find_block(step) is None

    def prefetch_block(self) -> None:
        if not self._prefetched:
            try:
                self._prefetched.append(next(self._blocks, None))
            except Exception as error:  # re-raised after the steps in progress have been counted
                self._prefetched.append(error)

    def observe_pass(self, observer: Callable[[Block | None], None]) -> None:
        """Call `observer` with the current block, each subsequent block of this pass, and finally None."""
        self._observer = observer
        observer(self._block)

    def start_pass(self) -> None:
        """Restart the iteration over the source."""
        self._observer = lambda block: None
        batches = self._source if isinstance(self._source, Iterable) else self._source()
        self._blocks = self._join_batches(batches)
        self._first_step = 0
        self._prefetched: list[Block | Exception | None] = []
        self._block: Block | None = next(self._blocks, None)
        if self._block is None:
            raise ValueError(f"There are no rows: {self._source!r} gave no batches.")

    def _find_block(self, step: int) -> Block | None:
        if step < self._first_step and not self.is_one_shot:  # the checkpoint comparison has consumed later batches
            self.start_pass()
        while self._block and step >= (end := self._first_step + len(self._block.rows) // self._block.batch_size):
            self.prefetch_block()
            if isinstance(next_block := self._prefetched.pop(), Exception):
                raise next_block
            self._block = next_block
            self._first_step = end
            self._observer(next_block)
        return self._block

    def _join_batches(self, batches: Iterable) -> Iterator[Block]:
        pending: list[dict[str, NDArray]] = []
        array_types = None
        for arrays in map(self._copy_batch, batches):
            previous_types = array_types
            array_types = [(array.shape, array.dtype) for array in arrays.values()]
            if pending and array_types != previous_types:
                yield _concatenate_batches(pending)
                pending = []
            pending.append(arrays)
            if len(pending) == _BLOCK_STEPS or len(pending) * sum(x.nbytes for x in arrays.values()) >= _BLOCK_BYTES:
                yield _concatenate_batches(pending)
                pending = []
        if pending:
            yield _concatenate_batches(pending)

    def _copy_batch(self, batch: Any) -> dict[str, NDArray]:
        """Return copies of the arrays in `batch`, because an iterable may reuse its buffers."""
        if not isinstance(self._source, list) and (hasattr(batch, "shape") or isinstance(batch, Mapping)):
            batch = (batch,)  # lists are excluded, because their elements could be rows of X
        if not isinstance(batch, tuple | list) or not 0 < len(batch) <= len(_ROLES) or np.isscalar(batch[0]):
            raise TypeError(
                "Y, the labels or targets, is missing. Without it, X must be an array, or give batches that are "
                "(X, Y), (X, Y, mask), (X, Y, mask, sample_weight) or, for a model that needs no targets, (X,). "
                f"It gives a {type(batch).__name__} that is none of these."
            )
        arrays, layout = name_arrays(self._selector, *batch)
        self.layout = self.layout or layout
        if layout != self.layout:
            raise ValueError(f"The first batch had the arrays {list(self.layout.values())}, but one has {[*arrays]}.")
        get_row_count(arrays)
        return {name: arrays[name].copy() for name in sorted(arrays)}


def _concatenate_batches(batches: list[dict[str, NDArray]]) -> Block:
    arrays = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    rows = get_row_count(arrays)
    return Block(arrays, np.arange(rows), rows // len(batches))


def _is_list_of_rows(X: Any) -> bool:
    """Return whether `X` is a list of numbers, or of lists or tuples of numbers, none of which can be a batch."""
    first = X[0] if isinstance(X, list) and X else None
    return np.isscalar(first[0] if isinstance(first, list | tuple) and first else first)


def to_batches(parts: Sequence[Any], batch_size: int | None, default_size: int, selector: ColumnSelector) -> Batches:
    """Return `Batches` for arrays, a `Stream` for an iterable, and `X` itself if it is `Batches`.

    `parts` are X, Y, mask and sample_weight.
    """
    X, Y, mask, sample_weight = parts
    is_data = hasattr(X, "shape") or is_nested(X) or _is_list_of_rows(X) or not (isinstance(X, Iterable) or callable(X))
    if not isinstance(X, Batches) and (Y is not None or is_data):
        return make_array_batches(parts, default_size if batch_size is None else batch_size, selector)
    if sample_weight is not None:
        raise TypeError(
            f"sample_weight needs X and Y as arrays, but X is a {type(X).__name__} of batches, or Y is missing. "
            "An iterable can give (X, Y, mask, sample_weight); the mask may be None."
        )
    if Y is not None or mask is not None or batch_size not in (None, getattr(X, "batch_size", None)):
        raise TypeError(f"Y is missing, or {type(X).__name__} has its own targets, mask and batch size.")
    return X.select_columns(selector) if isinstance(X, Batches) else Stream(X, selector)


def split_validation(validation: Any, data: Batches, selector: ColumnSelector) -> tuple[Batches, Batches | None]:
    """Return the training data and the validation data. If `validation` is a fraction, split `data`."""
    if validation is None:
        return data, None
    if not isinstance(validation, Real):
        return data, _convert_validation(validation, data, selector)
    fraction = float(validation)
    if not 0 < fraction < 1:
        raise ValueError(f"As a fraction of the rows, validation must be above 0 and below 1, but is {validation}.")
    if type(data) is not Batches:
        raise TypeError(f"validation={validation} splits arrays, but X is batches. Pass separate validation batches.")
    row_count = data.row_count - round(fraction * data.row_count)
    if not 0 < row_count < data.row_count:
        empty_split = "validation" if row_count else "training"
        raise ValueError(f"validation={validation} of {data.row_count} rows leaves none for {empty_split}.")
    training, validation_data = (
        Batches([{name: array[rows] for name, array in data.groups[0].items()}], data.batch_size, data.layout)
        for rows in (slice(row_count), slice(row_count, None))
    )
    return training, validation_data


def _matches_input_structure(value: Any, training: Batches) -> bool:
    """Return whether `value` has the structure and rank of the training X."""
    X = training.restore_structure(training.groups[0])[0]
    try:
        return map_structure(value, np.ndim) == map_structure(X, np.ndim)
    except ValueError:  # a list of batches is not rectangular
        return False


def _is_batch(part: Any, training: Batches) -> bool:
    """Return whether `part` is a tuple or list of arrays that starts with X."""
    min_length = 2 if "Y" in training.layout else 1
    is_sequence = isinstance(part, tuple | list) and min_length <= len(part) <= len(_ROLES)
    return is_sequence and _matches_input_structure(part[0], training)


def _convert_validation(validation: Any, training: Batches, selector: ColumnSelector) -> Batches:
    has_targets = "Y" in training.layout
    if not has_targets and _matches_input_structure(validation, training):
        validation = (validation,)
    is_listed = isinstance(validation, list) and any(hasattr(part, "shape") for part in validation)
    is_tuple = isinstance(validation, tuple) and not (validation and _is_batch(validation[0], training))
    is_batches = (isinstance(validation, Iterable) and not isinstance(validation, str | Mapping)) or callable(
        validation
    )
    if not is_tuple and not is_listed and not hasattr(validation, "shape") and is_batches:
        return to_batches((validation, None, None, None), None, training.batch_size, selector)
    y = "Y" if has_targets else "None"
    is_valid = (is_tuple or is_listed) and 1 + has_targets <= len(validation) <= len(_ROLES)
    if not is_valid or (not has_targets and len(validation) > 1 and validation[1] is not None):
        raise TypeError(
            f"validation must be {'a tuple (X, Y)' if has_targets else 'X, since training has no Y'}, "
            f"(X, {y}, mask), (X, {y}, mask, sample_weight), batches, or a fraction such as 0.2."
        )
    if "mask" in training.layout and len(validation) < 3:
        raise ValueError(f"The training data has a mask, so give validation=(X, {y}, mask); the mask may be None.")
    return make_array_batches(validation, training.batch_size, selector)
