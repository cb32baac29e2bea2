"""A table of a model's layers, with their shapes and numbers of parameters."""

import html
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.traversal import ancestors

from nnlib._utils.nest import flatten_with_keys
from nnlib.columns import ColumnSelector, get_fitted_columns
from nnlib.layers.base import OUTPUTS, Layer, is_frozen
from nnlib.runtime import function
from nnlib.training.data import make_array_batches
from nnlib.training.objective import build_forward_graph, get_float_dtype
from nnlib.variables import get_value_shape

_HEADER = ("Layer", "Kind", "Output shape", "Parameters")


class Row(NamedTuple):
    """A layer's path, class, output shapes, parameter count including sublayers, and nesting depth."""

    path: str
    kind: str
    shapes: list[tuple[int, ...]]
    parameters: int
    depth: int

    def format_cells(self) -> tuple[str, ...]:
        return self.path, self.kind, ", ".join(map(str, self.shapes)), f"{self.parameters:,}"


class Summary:
    """The `rows` and the `trainable` and `frozen` parameter counts, rendered as a text or HTML table."""

    def __init__(self, rows: list[Row], trainable: int, frozen: int) -> None:
        self.rows = rows
        self.trainable = trainable
        self.frozen = frozen

    def _format_totals(self) -> str:
        return f"{self.trainable + self.frozen:,} parameters: {self.trainable:,} trainable, {self.frozen:,} frozen"

    def __repr__(self) -> str:
        table = [_HEADER, *(row._replace(path="  " * row.depth + row.path).format_cells() for row in self.rows)]
        *left_widths, right_width = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = ("  ".join([*map(str.ljust, cells, left_widths), cells[-1].rjust(right_width)]) for cells in table)
        return "\n".join([*lines, self._format_totals()])

    def _repr_html_(self) -> str:
        def format_row(tag: str, cells: Iterable[str], depth: int = 0) -> str:
            styles = [f"text-align:left;padding-left:{depth + 0.5}em", *["text-align:left"] * 2, "text-align:right"]
            pairs = zip(styles, cells, strict=True)
            return "<tr>" + "".join(f'<{tag} style="{s}">{html.escape(cell)}</{tag}>' for s, cell in pairs) + "</tr>"

        rows = "".join(format_row("td", row.format_cells(), row.depth) for row in self.rows)
        header = format_row("th", _HEADER)
        return f"<table><thead>{header}</thead><tbody>{rows}</tbody></table><p>{self._format_totals()}</p>"


def _iter_layers(layer: Layer, path: str, depth: int, visited_ids: set[int]) -> Iterator[tuple[Layer, str, int]]:
    yield layer, path, depth
    visited_ids.add(id(layer))
    for name, child in layer.children().items():
        if id(child) not in visited_ids:
            yield from _iter_layers(child, name.removeprefix("layers."), depth + 1, visited_ids)


def _count_parameters(layer: Layer) -> tuple[int, int]:
    frozen = set(filter(is_frozen, layer.variables().values()))
    trainable_count, frozen_count = (
        sum(math.prod(get_value_shape(x)) for x in part) for part in ({*layer.params} - frozen, frozen)
    )
    return trainable_count, frozen_count


def _compute_output_shapes(model: Layer, X: Any, mask: Any) -> dict[int, list[tuple[int, ...]]]:
    """Return the output shapes of each called layer, keyed by `id(layer)`."""
    data = make_array_batches((X, None, mask), 1, ColumnSelector(get_fitted_columns(model)))
    outputs: dict[int, Any] = {}
    token = OUTPUTS.set(outputs)
    try:
        variables, model_output, _ = build_forward_graph(model, data)
    finally:
        OUTPUTS.reset(token)
    used = set(ancestors(flatten_with_keys(model_output).values()))  # this excludes the inner graph of a scan
    parts = [
        (key, part) for key, output in outputs.items() for part in flatten_with_keys(output).values() if part in used
    ]
    sizes = function(list(variables.values()), [part.shape for _, part in parts])(*data.groups[0].values())
    shapes: dict[int, list[tuple[int, ...]]] = {}
    for (key, _), shape in zip(parts, sizes, strict=True):
        shapes.setdefault(key, []).append(tuple(np.ravel(shape).tolist()))
    return shapes


def summary(model: Layer, X: Any = None, *, mask: Any = None) -> Summary:
    """List the layers of a model with their parameter counts and output shapes.

    Parameters
    ----------
    model : Layer
        The model.
    X : array of shape (rows, ...), or a tuple or dict of them, optional
        A few rows of input. Without `X`, the output shapes are omitted.
    mask : array of shape (rows, time) or (rows,), optional
        1 at the positions of `X` that contain data, and 0 at padding.

    Returns
    -------
    Summary
        An object that is rendered as a text table, or as an HTML table in notebooks.

    Examples
    --------
    >>> from nnlib.layers import Dense, Logistic, Sequential
    >>> summary(Sequential(Dense(4, 8, "relu"), Logistic(8, 3)), np.ones((5, 4)))
    Layer  Kind        Output shape  Parameters
    model  Sequential  (5, 3)                67
      0    Dense       (5, 8)                40
      1    Logistic    (5, 3)                27
    67 parameters: 67 trainable, 0 frozen
    """
    get_float_dtype(model)
    shapes = {} if X is None else _compute_output_shapes(model, X, mask)
    rows = [
        Row(path, type(layer).__name__, shapes.get(id(layer), []), sum(_count_parameters(layer)), depth)
        for layer, path, depth in _iter_layers(model, "model", 0, set())
    ]
    return Summary(rows, *_count_parameters(model))
