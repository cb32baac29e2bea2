"""Plots of training and its results. Each function returns a matplotlib figure, which `savefig` writes to a file."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["confusion_matrix", "learning_curves", "token_map", "weight_images"]

_MAX_ANNOTATED_CLASSES = 20
_MAX_CLASSES = 2000
_MAX_TOKENS = 5000
_LABEL_FONT_SIZE = 12


def _create_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("Plots need matplotlib. Install it, or nnlib's 'examples' extra.") from None
    return Figure(figsize=(width, height), layout="constrained")


def _escape_mathtext(text: object) -> str:
    """Escape the dollar signs in `text`, which matplotlib would parse as mathtext."""
    return str(text).replace("$", r"\$")


def learning_curves(history: Mapping[str, Sequence[float]]) -> "Figure":
    """Plot each metric against the epoch.

    Parameters
    ----------
    history : dict
        The values of each metric, as `nnlib.fit` returns them. Names that differ only in a `val_` or `test_` prefix
        share a panel.

    Returns
    -------
    matplotlib.figure.Figure
        The plot.

    Examples
    --------
    >>> figure = learning_curves({"loss": [0.9, 0.5], "val_loss": [1.0, 0.7]})
    >>> [line.get_label() for line in figure.axes[0].lines]
    ['training', 'validation']
    """
    panels: dict[str, dict[str, Sequence[float]]] = {}
    for name, values in history.items():
        split, _, metric = name.partition("_")
        if split not in ("val", "test"):
            split = "training"
            metric = name
        panels.setdefault(metric, {})["validation" if split == "val" else split] = values
    if not panels:
        raise ValueError("The history is empty.")
    figure = _create_figure(4.5 * len(panels), 3.5)
    for axes, (metric, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for split, values in curves.items():
            axes.plot(range(1, len(values) + 1), values, marker=".", label=split)
        axes.set(xlabel="epoch", ylabel=_escape_mathtext(metric))
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.legend()
    return figure


def weight_images(weights: ArrayLike, shape: tuple[int, int]) -> "Figure":
    """Plot each column of a weight matrix as an image, with positive values red and negative values blue.

    Parameters
    ----------
    weights : array of shape (n_in, n_out)
        The weight matrix.
    shape : (int, int)
        The height and width of an image, whose product is `n_in`.

    Returns
    -------
    matplotlib.figure.Figure
        The plot.

    Examples
    --------
    >>> len(weight_images(np.ones((4, 3)), (2, 2)).axes)
    3
    """
    weights = np.asarray(weights)
    if weights.ndim != 2 or len(weights) != math.prod(shape):
        raise ValueError(f"Images of shape {shape} need weights of shape ({math.prod(shape)}, ?), not {weights.shape}.")
    count = weights.shape[1]
    limit = float(np.percentile(np.abs(weights), 99.5)) or 1.0
    column_count = math.ceil(math.sqrt(2 * count)) if count > 5 else count
    row_count = math.ceil(count / column_count)
    figure = _create_figure(1.6 * column_count, 1.8 * row_count)
    for index, column in enumerate(weights.T):
        axes = figure.add_subplot(row_count, column_count, index + 1, xticks=[], yticks=[], title=str(index))
        axes.imshow(column.reshape(shape), cmap="RdBu_r", vmin=-limit, vmax=limit)
    return figure


def confusion_matrix(labels: ArrayLike, predicted: ArrayLike) -> "Figure":
    """Plot how often each true class (row) is predicted as each class (column), for up to 2,000 classes.

    Parameters
    ----------
    labels : array
        The true classes, of any shape.
    predicted : array
        The predicted classes, in the shape of `labels`.

    Returns
    -------
    matplotlib.figure.Figure
        The plot.

    Examples
    --------
    >>> figure = confusion_matrix([0, 0, 1], [0, 1, 1])
    >>> [text.get_text() for text in figure.axes[0].texts]
    ['1', '1', '0', '1']
    """
    labels = np.asarray(labels)
    predicted = np.asarray(predicted)
    if labels.shape != predicted.shape or not labels.size:
        raise ValueError(f"Got labels of shape {labels.shape} and predicted classes of shape {predicted.shape}.")
    classes, ids = np.unique(np.stack([labels, predicted]), return_inverse=True)
    if len(classes) > _MAX_CLASSES:
        raise ValueError(f"There are {len(classes)} different classes, and the limit is {_MAX_CLASSES}.")
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, tuple(ids.reshape(2, -1)), 1)
    figure = _create_figure(5.5, 5.2)
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
    intensities = np.log1p(counts)  # a log scale makes small off-diagonal counts visible
    axes.imshow(intensities, cmap="Blues")
    if len(classes) <= _MAX_ANNOTATED_CLASSES:
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(range(len(classes)), [_escape_mathtext(name) for name in classes])
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if intensities[row, column] > 0.6 * intensities.max() else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=8)
    return figure


def _find_font(characters: set[str]) -> tuple[str, set[str]]:
    """Return the path of the font that covers the most `characters`, and the unsupported characters.

    On equal coverage, return the default font.
    """
    from matplotlib import font_manager

    def find_missing_characters(path: str) -> set[str]:
        try:
            return characters - set(map(chr, font_manager.get_font(path).get_charmap()))
        except (OSError, RuntimeError):  # matplotlib cannot load the font at `path`
            return characters

    default_font = font_manager.findfont(font_manager.FontProperties())
    # matplotlib's font cache omits fonts that were installed after the cache was built.
    system_fonts = (
        sorted(font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, path))
        if find_missing_characters(default_font)
        else []
    )
    best = min([default_font, *system_fonts], key=lambda path: len(find_missing_characters(path)))
    return best, find_missing_characters(best)


def _compute_label_offsets(labels: Sequence[str], positions: np.ndarray) -> list[tuple[float, float]]:
    """Return, for each of `labels`, the smallest offset in points from `positions` that overlaps no preceding label."""
    widths = [sum(1.1 if unicodedata.east_asian_width(c) in "WF" else 0.62 for c in label) for label in labels]
    sizes = _LABEL_FONT_SIZE * np.column_stack([widths, np.full(len(labels), 1.1)])
    spiral_steps = np.arange(120)
    spiral = (8 + spiral_steps / 3)[:, None] * np.column_stack([np.sin(2.4 * spiral_steps), np.cos(2.4 * spiral_steps)])
    centres = np.empty_like(positions)
    offsets = []
    for index, position in enumerate(positions):
        overlaps = (abs((position + spiral)[:, None] - centres[:index]) < (sizes[index] + sizes[:index]) / 2).all(
            axis=2
        )
        offset = spiral[overlaps.sum(axis=1).argmin()]
        centres[index] = position + offset
        offsets.append(tuple(offset))
    return offsets


def token_map(tokens: Sequence[str], vectors: ArrayLike) -> "Figure":
    """Plot tokens at the t-SNE embedding of their vectors, by cosine distance.

    A character that no installed font covers is shown as its code point. If that affects more than a tenth of the
    tokens, an `OSError` names a font to install.

    Parameters
    ----------
    tokens : list of str
        2 to 5,000 labels.
    vectors : array of shape (len(tokens), dim)
        The vector of each token.

    Returns
    -------
    matplotlib.figure.Figure
        The plot.

    Examples
    --------
    >>> figure = token_map(["cat", "dog", "car"], np.eye(3))
    >>> [text.get_text() for text in figure.axes[0].texts]
    ['cat', 'dog', 'car']
    """
    vectors = np.asarray(vectors, np.float32)
    if vectors.ndim != 2 or not 2 <= len(vectors) == len(tokens) <= _MAX_TOKENS:
        raise ValueError(
            f"Expected 2 to {_MAX_TOKENS} tokens with a vector each, but got {len(tokens)} and {vectors.shape}."
        )
    figure_size = min(max(0.7 * math.sqrt(len(tokens)), 5), 30)
    figure = _create_figure(figure_size, figure_size)
    from matplotlib.font_manager import FontProperties
    from sklearn.manifold import TSNE

    labels = [token if token.isprintable() and token.strip() else repr(token) for token in tokens]
    font, missing_characters = _find_font(set("".join(labels)))
    if sum(not missing_characters.isdisjoint(label) for label in labels) > len(labels) / 10:
        raise OSError(
            f"No installed font has {''.join(sorted(missing_characters)[:5])}. For Chinese, Japanese and Korean, "
            "install Noto Sans CJK (on Debian and Ubuntu, fonts-noto-cjk)."
        )
    tsne = TSNE(perplexity=min(30, max((len(tokens) - 1) / 3, 1)), metric="cosine", init="random", random_state=0)
    points = tsne.fit_transform(vectors)
    axes = figure.add_subplot(xticks=[], yticks=[])
    axes.scatter(points[:, 0], points[:, 1], s=4, alpha=0.5)
    labels = ["".join(f"U+{ord(c):04X}" if c in missing_characters else c for c in label) for label in labels]
    page_positions = (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-9) * 0.88 * 72 * figure_size
    properties = FontProperties(fname=font, size=_LABEL_FONT_SIZE)
    for label, point, offset in zip(labels, points, _compute_label_offsets(labels, page_positions), strict=True):
        axes.annotate(
            _escape_mathtext(label),
            point,
            offset,
            textcoords="offset points",
            ha="center",
            va="center",
            fontproperties=properties,
        )
    return figure
