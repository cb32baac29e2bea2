"""Tests of models with multiple inputs and outputs."""

from functools import partial

import numpy as np
import pytensor.tensor as T
import pytest
from support import compute_log_softmax, draw_normal, make_blobs

import nnlib
from nnlib.costs import squared_error
from nnlib.layers import Conv1D, Dense, GlobalMaxPool, Layer, Logistic
from nnlib.metrics import top_k_accuracy

X, Y = make_blobs(30)
EXTRA_FEATURES, SIZES = draw_normal(30, 2), draw_normal(30, 1, seed=1)


@nnlib.register
class TwoHeads(Layer):
    def __init__(self):
        self.kind, self.size = Logistic(6, 3), Dense(6, 1)

    def apply(self, x, mask=None):
        concatenated = T.concatenate([x["main"], x["extra"]], axis=1)
        return {"kind": self.kind(concatenated), "size": self.size(concatenated)}


def test_each_output_has_its_metrics_and_the_losses_are_summed(tmp_path):
    model, inputs, targets = TwoHeads(), {"main": X, "extra": EXTRA_FEATURES}, {"size": SIZES, "kind": Y}
    model.kind.b.set_value([0, 0, -9])  # class 2 is never among the top 2 predictions
    settings = {"loss": {"size": squared_error}, "metrics": {"kind": [partial(top_k_accuracy, k=2)]}, "batch_size": 7}
    history = nnlib.fit(model, inputs, targets, epochs=3, validation=(inputs, targets), **settings)
    nnlib.save(model, tmp_path / "model")
    outputs = nnlib.predict(nnlib.load(tmp_path / "model"), inputs, batch_size=7)
    kind, size = -np.log(outputs["kind"][np.arange(30), Y]).mean(), np.mean((outputs["size"] - SIZES) ** 2)
    expected = {"loss": kind + size, "kind_loss": kind, "size_loss": size}
    # With 3 classes, top-2 accuracy is the fraction of labels that differ from the argmin.
    expected["kind_top_k_accuracy"] = np.mean(outputs["kind"].argmin(axis=1) != Y)
    assert 0 < expected["kind_top_k_accuracy"] < 1
    expected["kind_accuracy"] = np.mean(outputs["kind"].argmax(axis=1) == Y)
    assert nnlib.evaluate(model, inputs, targets, **settings) == pytest.approx(expected, rel=1e-5)
    assert history["val_loss"][-1] == pytest.approx(kind + size, rel=1e-5)
    assert history["val_kind_loss"][-1] < history["val_kind_loss"][0]


class Tagger(Layer):
    def __init__(self):
        self.tags, self.convolution, self.topic = Logistic(2, 3), Conv1D(2, 2, 2), Logistic(2, 3)

    def apply(self, x, mask=None):
        y = self.convolution(x, mask)
        return self.tags(x, mask), self.topic(GlobalMaxPool()(y, nnlib.layers.mask_after(x, y, mask)))


def test_each_output_is_weighted_by_its_position_count():
    model, steps, mask = Tagger(), draw_normal(30, 5, 2), np.arange(5) < 2 + np.arange(30)[:, None] // 8
    tags = np.where(mask, Y[:, None], -1)
    tag_log_p, topic_log_p = (compute_log_softmax(np.log(p)) for p in nnlib.predict(model, steps, mask=mask))
    result = nnlib.evaluate(model, steps, (tags, Y), mask=mask, batch_size=4)
    assert result["0_loss"] == pytest.approx(-tag_log_p[mask][np.arange(mask.sum()), tags[mask]].mean(), rel=1e-6)
    assert result["1_loss"] == pytest.approx(-topic_log_p[np.arange(30), Y].mean(), rel=1e-6)


def test_the_loss_uses_the_output_mask_of_a_downsampling_layer():
    model, steps = Conv1D(1, 1, 2, W=[[[1, 1]]]), np.ones((1, 4, 1))
    result = nnlib.evaluate(model, steps, [[[0.0], [0.0], [np.nan]]], mask=[[1, 1, 1, 0]], loss=squared_error)
    assert result == {"loss": 4}


@pytest.mark.parametrize(
    ("change", "error_type", "message"),
    [
        ({"Y": {"kind": Y}}, ValueError, r"outputs \['kind', 'size'\], but Y has \['kind'\]"),
        ({"loss": None}, TypeError, "'size' does not come from Logistic"),
        ({"loss": {"sizes": squared_error}}, ValueError, "'sizes'"),
        ({"X": {"main": X, "extra": EXTRA_FEATURES[:5]}}, ValueError, r"X\['extra'\] has shape \(5, 2\)"),
    ],
)
def test_mismatched_structures_raise(change, error_type, message):
    arguments = {
        "X": {"main": X, "extra": EXTRA_FEATURES},
        "Y": {"size": SIZES, "kind": Y},
        "loss": {"size": squared_error},
    }
    with pytest.raises(error_type, match=message):
        nnlib.fit(TwoHeads(), **arguments | change)
