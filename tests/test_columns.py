"""Tests that data frame columns are selected by name. The reference is the same model applied to NumPy arrays."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytensor.tensor as T
import pytest
from support import draw_normal, flatten_weights, make_blobs

import nnlib
from nnlib.costs import squared_error
from nnlib.layers import Dense, GlobalAveragePool, Logistic, Sequential
from nnlib.optimizers import sgd
from nnlib.text import Buckets, pad

X, Y = make_blobs(32)
FRAME = pd.DataFrame(X, columns=list("abcd"))
SHUFFLED = FRAME[list("cadb")].assign(comment="text")


def fit_model(X=FRAME, Y=Y, model=None, **settings):
    nnlib.seed(0)
    model = Logistic(4, 3) if model is None else model
    return model, nnlib.fit(model, X, Y, optimizer=partial(sgd, learning_rate=1), **settings)


def assert_selects_by_name(model, frame=SHUFFLED):
    np.testing.assert_array_equal(nnlib.predict(model, frame), nnlib.predict(model, X))


LABELS = {
    "strings": list("abcd"),
    "default": range(4),
    "integers": np.array([7, 3, 5, 1]),
    "mixed": [1, "1", 2.5, np.nan],
    "tuples": pd.MultiIndex.from_product([["a", "b"], [0, 1]]),
    "dates": pd.date_range("2020-01-01", periods=4),
}


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_columns_are_selected_by_label_before_and_after_saving(tmp_path, labels):
    frame = pd.DataFrame(X, columns=labels)
    model, _ = fit_model(frame)
    nnlib.save(model, tmp_path / "model")

    for instance in (model, nnlib.load(tmp_path / "model"), copy.deepcopy(model)):
        assert_selects_by_name(instance, frame.iloc[:, [2, 0, 3, 1]])


def test_evaluate_and_summary_ignore_order_and_extra_columns():
    model, _ = fit_model()

    assert nnlib.evaluate(model, SHUFFLED, Y) == nnlib.evaluate(model, X, Y)
    assert nnlib.evaluate(model, [(SHUFFLED, Y)]) == nnlib.evaluate(model, [(X, Y)])
    assert nnlib.training.summary(model, SHUFFLED).rows[0].shapes == [(32, 3)]


@pytest.mark.parametrize("validation", [(SHUFFLED, Y), [(SHUFFLED, Y)], ((SHUFFLED, Y),)])
def test_validation_data_has_the_training_columns(validation):
    _, history = fit_model(validation=validation)

    assert history["val_loss"] == pytest.approx(fit_model(X, validation=(X, Y))[1]["val_loss"])


def test_the_first_batch_of_an_iterable_sets_the_columns():
    model, history = fit_model([(FRAME, Y), (SHUFFLED, Y)], None)

    assert history == fit_model([(X, Y), (X, Y)], None)[1]
    assert_selects_by_name(model)


class Difference(Dense):
    def apply(self, x, mask=None):
        return super().apply(x[0] - T.square(x[1]))


class Table:
    """A data frame with the Polars interface, which has no `ndim` or `iloc` attribute."""

    def __init__(self, frame):
        self.frame, self.columns, self.shape = frame, list(frame.columns), frame.shape

    def __getitem__(self, names):
        return Table(self.frame[names])

    def __array__(self, dtype=None, copy=None):
        return self.frame.to_numpy(dtype)


@pytest.mark.parametrize("convert", [pd.DataFrame, Table])
def test_each_input_and_the_targets_have_their_own_columns(convert):
    targets = pd.DataFrame(draw_normal(32, 2), columns=["u", "v"])
    inputs = convert(FRAME), convert(FRAME[list("dcba")])
    model, _ = fit_model(inputs, convert(targets), Difference(4, 2), loss=squared_error)

    actual = nnlib.evaluate(model, (convert(SHUFFLED),) * 2, convert(targets[["v", "u"]]), loss=squared_error)

    assert actual == nnlib.evaluate(model, (X, X[:, ::-1]), targets.to_numpy(), loss=squared_error)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.rename(columns={"b": "B"}), r"X lacks the columns \['b'\]"),
        (pd.DataFrame(X), "X lacks the columns.*pass an array"),
        (FRAME[list("abcdb")], r"\['b'\] occur more than once"),
    ],
)
def test_a_missing_or_ambiguous_column_raises(frame, message):
    model, _ = fit_model()

    with pytest.raises(ValueError, match=message):
        nnlib.predict(model, frame)


def test_duplicate_labels_work_only_in_the_fitted_order():
    frame = pd.DataFrame(X, columns=list("aabc"))
    model, _ = fit_model(frame)

    assert_selects_by_name(model, frame)
    with pytest.raises(ValueError, match=r"\['a'\] occur more than once"):
        nnlib.predict(model, frame.iloc[:, ::-1])


def test_an_unlabelled_frame_with_extra_columns_is_not_truncated():
    model, _ = fit_model(pd.DataFrame(X))

    with pytest.raises(ValueError, match=r"\(32, 5\)"):
        nnlib.predict(model, pd.DataFrame(draw_normal(32, 5)))


@pytest.mark.parametrize("second_X", [SHUFFLED, X])
def test_a_second_fit_keeps_the_columns(second_X):
    model, _ = fit_model(second_X, model=fit_model()[0])

    np.testing.assert_array_equal(flatten_weights(model), flatten_weights(fit_model(X, model=fit_model(X)[0])[0]))
    assert_selects_by_name(model)


def test_fitting_on_different_columns_requires_resetting_fitted_columns():
    model, _ = fit_model(model=Sequential(Logistic(4, 3)))
    with pytest.raises(ValueError, match="fitted_columns"):
        fit_model(FRAME.add_prefix("new_"), model=model)

    model.fitted_columns = {}
    fit_model(FRAME.add_prefix("new_"), model=model)

    assert_selects_by_name(model, SHUFFLED.add_prefix("new_"))


def test_a_fit_with_zero_steps_records_no_columns():
    with pytest.raises(FloatingPointError):
        fit_model(FRAME * np.nan, model=(model := Logistic(4, 3)))

    assert not model.fitted_columns


def test_a_slice_and_a_wrapper_of_a_sequential_have_its_input_columns():
    model, _ = fit_model(model=Sequential(Dense(4, 2), Logistic(2, 3)))

    assert_selects_by_name(model[:1])
    assert_selects_by_name(Sequential(model, T.log))


def test_loading_weights_replaces_the_columns(tmp_path):
    nnlib.save(fit_model()[0], tmp_path / "weights", weights_only=True)
    model, _ = fit_model(FRAME[list("dcba")])

    assert_selects_by_name(nnlib.load(tmp_path / "weights", into=model))


def test_a_resumed_run_reads_the_columns_of_its_checkpoint(tmp_path):
    fit_model(checkpoint=tmp_path / "run")

    model, history = fit_model(SHUFFLED, epochs=2, checkpoint=tmp_path / "run")

    assert history == fit_model(X, epochs=2)[1]
    assert_selects_by_name(model)
    assert_selects_by_name(nnlib.load(tmp_path / "run"))


def test_sequences_that_are_frames_are_read_by_name():
    model = Sequential(GlobalAveragePool(), Logistic(4, 3))
    fit_model(Buckets([FRAME[:3], SHUFFLED[:5]], [0, 1]), None, model)

    actual = nnlib.evaluate(model, Buckets([FRAME[list("dcba")][:3], FRAME[:5]], [0, 1]))

    assert actual == nnlib.evaluate(model, Buckets([X[:3], X[:5]], [0, 1]))
    np.testing.assert_array_equal(pad([FRAME, SHUFFLED])[0], [X, X])
    np.testing.assert_array_equal(nnlib.predict(model, [SHUFFLED, FRAME]), nnlib.predict(model, [X, X]))


def test_a_list_of_series_rows_is_read_by_name():
    model = Logistic(4, 3)
    nnlib.fit(model, FRAME, Y)

    actual = nnlib.predict(model, [FRAME[list("cadb")].iloc[index] for index in range(2)])

    np.testing.assert_allclose(actual, nnlib.predict(model, X[:2]), atol=1e-6)


def test_a_fitted_model_after_dropout_keeps_its_columns():
    model = Logistic(4, 3)
    nnlib.fit(model, FRAME, Y)

    actual = nnlib.predict(Sequential(nnlib.layers.Dropout(0.5), model), SHUFFLED)

    np.testing.assert_allclose(actual, nnlib.predict(model, X), atol=1e-6)


def test_class_weights_in_a_series_are_read_by_their_index():
    logits = draw_normal(32, 3)
    costs = [
        nnlib.costs.softmax_cross_entropy(logits, Y, class_weights=weights)
        for weights in (pd.Series({2: 5.0, 0: 1.0, 1: 3.0}), [1.0, 3.0, 5.0])
    ]

    actual, expected = nnlib.function([], costs)()

    assert actual == pytest.approx(expected)
