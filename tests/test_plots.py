import io

import numpy as np
import pytest

from nnlib import plots


def test_curves_of_one_metric_share_a_panel():
    figure = plots.learning_curves({"loss": [3, 2], "val_loss": [4, 3], "accuracy": [1, 1]})
    assert [[list(line.get_ydata()) for line in axes.lines] for axes in figure.axes] == [[[3, 2], [4, 3]], [[1, 1]]]


def test_metric_names_are_not_parsed_as_mathtext():
    figure = plots.learning_curves({r"$\oops$": [1, 1]})

    figure.savefig(io.BytesIO())  # `savefig` raises an error if a label contains invalid mathtext

    assert figure.axes[0].get_ylabel() == r"\$\oops\$"


def test_each_column_of_weights_is_an_image():
    weights = np.arange(12).reshape(6, 2)
    images = [axes.images[0].get_array().tolist() for axes in plots.weight_images(weights, (2, 3)).axes]
    assert images == [[[0, 2, 4], [6, 8, 10]], [[1, 3, 5], [7, 9, 11]]]


def test_true_classes_are_the_rows_of_the_confusion_matrix():
    (axes,) = plots.confusion_matrix([0, 0, 0, 1], [0, 1, 1, 1]).axes
    assert [text.get_text() for text in axes.texts] == ["1", "2", "0", "1"]


def test_a_confusion_matrix_of_mismatched_shapes_raises():
    with pytest.raises(ValueError, match=r"\(2,\).*\(2, 2\)"):
        plots.confusion_matrix([0, 1], np.eye(2))


@pytest.mark.parametrize("count", [2, 10])
def test_token_map_renders_each_token_as_literal_text(count):
    tokens = [r"$\oops$", "\n", *"abcdefgh"][:count]
    figure = plots.token_map(tokens, np.random.default_rng(0).normal(size=(count, 5)))
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in figure.axes[0].texts] == [r"\$\oops\$", r"'\n'", *tokens[2:]]


def test_a_missing_cjk_font_is_reported_with_an_install_hint(monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    with pytest.raises(OSError, match="fonts-noto-cjk"):
        plots.token_map("春夏秋冬", np.eye(4))
