"""Selecting the columns of data frames by name, in the column order of the model's training data."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnlib.layers.base import Layer, is_builtin
from nnlib.layers.dropout import Dropout
from nnlib.layers.sequential import Sequential

#: The column labels of each argument that was a data frame, keyed by a name such as X, Y or X['image'].
type Columns = dict[str, list[Any]]

_MAX_LABELS_SHOWN = 10


def _normalize_label(label: Any) -> Any:
    """Return `label` in a form that is hashable, equal to itself, and unchanged by a round trip through JSON."""
    if type(label) in (str, int):
        return label
    if isinstance(label, tuple | list):
        return tuple(map(_normalize_label, label))
    if isinstance(label, np.number | np.bool_ | np.str_):
        label = label.item()
    return label if type(label) in (str, int, float, bool) and label == label else str(label)


def get_column_labels(value: Any) -> list[Any] | None:
    """Return the column labels of `value`, or None if `value` is not a data frame (pandas, Polars, Arrow, etc.)."""
    if not hasattr(value, "columns") or len(getattr(value, "shape", ())) != 2:
        return None
    # In Arrow, `columns` contains arrays, not labels.
    labels = getattr(type(value), "column_names", None) and value.column_names
    return [_normalize_label(label) for label in labels or list(value.columns)]


def _take_columns(frame: Any, indices: list[int], labels: list[Any]) -> Any:
    if hasattr(frame, "iloc"):
        return frame.iloc[:, indices]
    return frame.select(indices) if hasattr(frame, "column_names") else frame[[labels[index] for index in indices]]


def _format_labels(labels: list[Any]) -> str:
    hidden_count = len(labels) - _MAX_LABELS_SHOWN
    return f"{labels[:_MAX_LABELS_SHOWN]} and {hidden_count} more" if hidden_count > 0 else str(labels)


def _is_positional(labels: list[Any]) -> bool:
    """Return whether `labels` are 0, 1, 2, ..., the default column labels of pandas."""
    return labels == list(range(len(labels)))


def _is_named_row(value: Any) -> bool:
    """Return whether `value` is a pandas Series indexed by column labels, such as `frame.iloc[0]`."""
    return hasattr(value, "iloc") and value.ndim == 1 and not _is_positional(list(value.index))


class ColumnSelector:
    """A selector of data frame columns.

    `columns` maps each argument name to its expected labels. A missing entry is initialized from the first data frame
    that is passed for that argument.
    """

    def __init__(self, columns: Mapping[str, Any] | None = None) -> None:
        self.columns: Columns = {name: list(map(_normalize_label, labels)) for name, labels in (columns or {}).items()}

    def select_columns(self, value: Any, name: str) -> Any:
        """Select the expected columns if `value` is a data frame or a list of data frames; otherwise return `value`."""
        if isinstance(value, list) and value and get_column_labels(value[0]) is not None:
            return [self.select_columns(frame, name) for frame in value]
        if isinstance(value, list) and value and name in self.columns and all(map(_is_named_row, value)):
            return [self._select_from_row(row, name) for row in value]
        labels = get_column_labels(value)
        if labels is None or (indices := self.find_indices(labels, name)) is None:
            return value
        return _take_columns(value, indices, labels)

    def _select_from_row(self, row: Any, name: str) -> Any:
        indices = self.find_indices(list(map(_normalize_label, row.index)), name)
        return row if indices is None else row.iloc[indices]

    def find_indices(self, labels: list[Any], name: str) -> list[int] | None:
        """Return the index in `labels` of each expected column of `name`, or None if no selection is needed."""
        expected = self.columns.setdefault(name, labels)
        if labels == expected or (_is_positional(labels) and _is_positional(expected)):
            return None
        counts = Counter(labels)
        if missing := [label for label in expected if not counts[label]]:
            raise ValueError(
                f"{name} lacks the columns {_format_labels(missing)}: it has {_format_labels(labels)}, but "
                f"{_format_labels(expected)} are expected. Rename them, or pass an array to read them by position. "
                "To fit a model on other columns than before, set model.fitted_columns = {}."
            )
        if duplicates := [label for label, count in Counter(expected).items() if max(count, counts[label]) > 1]:
            raise ValueError(
                f"The columns of {name} cannot be selected by name, because {_format_labels(duplicates)} occur more "
                f"than once. Pass exactly the columns {_format_labels(expected)}, or an array."
            )
        indices = {label: index for index, label in enumerate(labels)}
        return [indices[label] for label in expected]


def _get_input_layer(model: Layer) -> Layer | None:
    """Return the first non-dropout layer of `model`, or None unless `model` uses a built-in `Sequential.apply`."""
    if not isinstance(model, Sequential) or not is_builtin(type(model).apply) or not model.layers:
        return None
    first_layer = next((layer for layer in model.layers if type(layer) is not Dropout), None)
    return first_layer if isinstance(first_layer, Layer) else None


def _filter_columns(columns: Columns | None, is_target: bool) -> Columns:
    return {name: labels for name, labels in (columns or {}).items() if name.startswith("Y") == is_target}


def get_fitted_columns(model: Layer) -> Columns:
    """Return `model.fitted_columns`. An unfitted `Sequential` inherits the input columns of its first layer."""
    if (columns := getattr(model, "fitted_columns", None)) is not None:
        return columns
    input_layer = _get_input_layer(model)
    return {} if input_layer is None else _filter_columns(get_fitted_columns(input_layer), is_target=False)


def set_fitted_columns(model: Layer, columns: Mapping[str, Any]) -> None:
    """Store `columns` in `model`, and the input columns in its first layer too, so that model slices inherit them."""
    model.fitted_columns = ColumnSelector(columns).columns
    if (input_layer := _get_input_layer(model)) is not None:
        target_columns = _filter_columns(input_layer.fitted_columns, is_target=True)
        set_fitted_columns(input_layer, _filter_columns(model.fitted_columns, is_target=False) | target_columns)
