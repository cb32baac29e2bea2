"""Tests of the inputs and outputs of exported models, and of the errors that `export_onnx` raises."""

import json
import sys

import numpy as np
import pandas as pd
import pytensor.tensor as T
import pytest
from exported_models import ExportedModel
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support import draw_normal, run_code

import nnlib
from nnlib import layers as L
from nnlib.layers import Sequential
from nnlib.text import LanguageModel, Vocabulary

X = draw_normal(3, 2)


class TwoTowers(L.Layer):
    def apply(self, x, mask=None):
        pooled = L.GlobalAveragePool()(x["tokens"], mask["tokens"])
        return {"total": pooled + x["features"], "copy": x["features"]}


def get_input_shapes(exported):
    return [x.shape for x in exported.session.get_inputs()]


def insert_nan(model, parameter_index):
    """Set the first element of the parameter at `parameter_index` to NaN, and return `model`."""
    parameter = model.params[parameter_index]
    array = parameter.get_value()
    array.flat[0] = np.nan
    parameter.set_value(array)
    return model


def test_dict_keys_name_the_inputs_and_outputs():
    tokens = draw_normal(3, 4, 2)
    mask = np.arange(4) < np.full((3, 1), 2)
    exported = ExportedModel(TwoTowers(), {"tokens": tokens[:1, :2], "features": X[:1]}, {"tokens": mask[:1, :2]})

    total, copy = exported.session.run(["total", "copy"], {"tokens": tokens, "features": X, "mask_tokens": mask})

    np.testing.assert_allclose(total, tokens[:, :2].mean(axis=1) + X, atol=1e-6)
    np.testing.assert_array_equal(copy, X)


def test_output_keys_are_prefixed_if_an_input_has_the_same_key():
    exported = ExportedModel(Sequential(lambda x: {"image": -x["image"], "code": x["image"]}), {"image": X})

    negated, code = exported.session.run(["output_image", "output_code"], {"image": X})

    np.testing.assert_array_equal([negated, code], [-X, X])


def test_tuple_inputs_have_indexed_names_and_the_example_dtypes():
    exported = ExportedModel(Sequential(lambda x: (x[0] * 2, x[1] + 250)), (X, np.zeros(3, "uint8")))

    results = exported.run(X[:1], np.array([10], "uint8"))

    assert (exported.input_names, exported.output_names) == (["X_0", "X_1"], ["output_0", "output_1"])
    assert results[1].tolist() == [260]


def test_a_data_frame_example_records_the_fitted_column_order():
    model = L.Dense(2, 1, W=[[1], [10]])
    model.fitted_columns = {"X": ["age", "height"]}

    exported = ExportedModel(model, pd.DataFrame({"height": [1.0], "id": [7], "age": [2.0]}))

    assert {x.key: json.loads(x.value) for x in exported.proto.metadata_props} == {"columns": {"X": ["age", "height"]}}
    assert exported.run([[2.0, 1.0]])[0].tolist() == [[12]]


def test_function_inputs_have_the_variable_names_and_the_example_dtypes():
    x = T.matrix("x")
    index = T.iscalar("index")
    compiled = nnlib.function([x, index], {"row": x[index]})

    exported = ExportedModel(compiled, {"index": 0, "x": X})

    assert exported.session.run(["row"], {"x": X, "index": np.array(-1)})[0].tolist() == X[-1].tolist()
    with pytest.raises(InvalidArgument, match="index takes integers that fit int32"):
        exported.run(X, 2**32)


def test_a_function_can_slice_a_shared_variable():
    index = T.lscalar()
    compiled = nnlib.function([index], nnlib.shared(X)[index : index + 2])

    np.testing.assert_array_equal(ExportedModel(compiled).run(2)[0], X[2:])


@pytest.mark.parametrize("recurrent", [L.LSTM, lambda *sizes, **_: L.MultiHeadAttention(4, 1, causal=True, window=2)])
def test_steps_of_a_language_model_match_the_full_sequence_output(recurrent):
    model = LanguageModel(Vocabulary(["a", "b"]), 4, recurrent=recurrent)
    ids = np.random.default_rng(0).integers(0, 3, (2, 4))
    (expected,) = ExportedModel(model, ids).run(ids)
    exported = ExportedModel(model, ids[:1, 0], step=True)

    state = model.zero_state(2)
    for time in range(4):
        output, *state = exported.run(ids[:, time], *state)
        np.testing.assert_allclose(output, expected[:, time], atol=1e-6)
    assert (exported.input_names[:2], exported.output_names[:2]) == (["X", "state_0"], ["output", "next_state_0"])


def test_the_final_state_of_an_lstm_skips_masked_steps():
    lstm = L.LSTM(2, 3)
    x, h, c = T.ftensor3s(3)
    mask = T.matrix(dtype="bool")
    compiled = nnlib.function([x, h, c, mask], list(lstm.unroll(x, (h, c), mask)[1]))
    arrays = [draw_normal(3, 3, 2), *draw_normal(2, 1, 3, 3), np.array([[0, 0, 0], [1, 0, 1], [0, 1, 0]], bool)]

    exported = ExportedModel(compiled)

    np.testing.assert_allclose(exported.run(*arrays), compiled(*arrays), atol=1e-6)
    assert "Scan" not in exported.list_operators()


@pytest.fixture(scope="module")
def exported_gru():
    return ExportedModel(Sequential(L.GRU(2, 3), L.LastStep()), X[None])


@pytest.mark.parametrize(("batch_size", "step_count"), [(2, 0), (0, 2)])
def test_an_empty_input_returns_zeros(exported_gru, batch_size, step_count):
    (output,) = exported_gru.run(draw_normal(batch_size, step_count, 2))

    np.testing.assert_array_equal(output, np.zeros((batch_size, 3), "float32"), strict=True)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_recurrent_layer_rejects_non_finite_inputs(exported_gru, value):
    with pytest.raises(InvalidArgument, match="recurrent layer contains NaN"):
        exported_gru.run(np.full((1, 1, 2), value, "float32"))


def test_max_pooling_rejects_nan():
    exported = ExportedModel(L.MaxPool1D(2), X[None])

    with pytest.raises(InvalidArgument, match="max pooling contains NaN"):
        exported.run(np.array([[[1, 1], [np.nan, 1]]], "float32"))


def test_max_pooling_rejects_nan_from_a_convolution_weight():
    exported = ExportedModel(insert_nan(Sequential(L.Conv1D(2, 2, 1), L.MaxPool1D(2)), 0), X[None])

    with pytest.raises(InvalidArgument, match="max pooling contains NaN"):
        exported.run(X[None])


def test_a_recurrent_layer_rejects_nan_from_an_embedding_row():
    exported = ExportedModel(insert_nan(Sequential(L.Embedding(2, 2), L.GRU(2, 1)), 0), [[1]])

    with pytest.raises(InvalidArgument, match="recurrent layer contains NaN"):
        exported.run([[1, 0]])


def test_max_pooling_preserves_the_negative_infinity_of_a_custom_mask():
    exported = ExportedModel(Sequential(lambda x: T.switch(x > 0, x, np.float32(-np.inf)), L.MaxPool1D(2)), X[None])

    assert exported.run(np.array([[[-1, 2], [0, 0]]], "float32"))[0].tolist() == [[[-np.inf, 2]]]


@pytest.mark.parametrize("token_id", [-1, 3])
def test_an_invalid_id_raises_at_run_time(token_id):
    exported = ExportedModel(L.Embedding(3, 2), [[0]])

    with pytest.raises(InvalidArgument, match="out of data bounds"):
        exported.run([[1, token_id]])


def test_tied_weights_are_stored_once():
    exported = ExportedModel(LanguageModel(Vocabulary(list("abcdef")), 2, tied=True), [[0]])

    assert sum(sorted(tensor.dims) == [2, 7] for tensor in exported.proto.graph.initializer) == 1


def test_training_only_random_operations_are_omitted():
    model = Sequential(lambda x: L.in_training(x + nnlib.RandomStreams(0).normal(size=x.shape).astype(x.dtype), x))

    np.testing.assert_array_equal(ExportedModel(model, X).run(X)[0], X)


@pytest.mark.parametrize("gain", [[2, 3], [2, -3]])
def test_batch_normalization_after_pooling_is_correct_for_positive_and_negative_gains(gain):
    convolution = L.Conv1D(2, 2, 1, W=np.eye(2)[..., None])
    model = Sequential(convolution, L.MaxPool1D(3), L.BatchNorm(2, gain=gain, b=[1, 9]), "relu")

    (output,) = ExportedModel(model, X[None]).run(X[None])

    np.testing.assert_allclose(output[0, 0], np.maximum(X.max(axis=0) * gain + [1, 9], 0), atol=1e-4)


def test_a_convolutional_network_has_no_transposes_between_its_layers():
    blocks = [L.Conv2D(2, 2, 2, "relu"), L.MaxPool2D(), L.BatchNorm(2), L.Conv2D(2, 2, 2), "relu"]

    exported = ExportedModel(Sequential(*blocks, L.Flatten(), L.Dense(8, 1)), draw_normal(1, 7, 7, 2))

    assert exported.list_operators().count("Transpose") == 2
    assert "Shape" not in exported.list_operators()
    assert get_input_shapes(exported) == [["batch", 7, 7, 2]]


def test_an_unconstrained_image_size_is_dynamic():
    exported = ExportedModel(L.Conv2D(2, 1, 2), draw_normal(1, 3, 3, 2))

    assert exported.run(draw_normal(2, 5, 4, 2))[0].shape == (2, 4, 3, 1)


def build_image_classifier():
    return Sequential(L.Flatten(), L.Dense(4, 1))


def build_function(**options):
    x = T.fmatrix("x")
    return nnlib.function([x], {options.pop("key", "y"): L.Dropout(0.5)(L.Dense(2, 2)(x))}, **options)


@pytest.mark.parametrize(
    ("build_model", "options", "error", "message"),
    [
        (lambda: np.tanh, {}, TypeError, "model must be a Layer"),
        (lambda: L.Dense(2, 1), {}, TypeError, "example must be an input"),
        (lambda: L.Dense(3, 1), {"example": X}, ValueError, r"expected input of shape \(\.\.\., 3\)"),
        (lambda: L.Dense(2, 1), {"example": X[0]}, ValueError, r"For a single row, pass X\[None\]"),
        (build_image_classifier, {"example": np.ones((1, 3, 3, 1))}, ValueError, r"X has shape \(1, 3, 3, 1\)"),
        (lambda: insert_nan(L.GRU(2, 1), 1), {"example": X[None]}, ValueError, "U' of a recurrent layer contains NaN"),
        (lambda: L.Dense(2, 1), {"example": X, "step": True}, TypeError, "needs a model with a recurrent state"),
        (lambda: L.GRU(2, 1), {"example": X, "mask": [1] * 3, "step": True}, TypeError, "mask must be None"),
        (build_function, {"step": True}, TypeError, "apply only to a Layer"),
        (build_function, {"example": X[0]}, ValueError, "needs an array of shape"),
        (lambda: build_function(training=True), {}, ValueError, "an ONNX model has no state"),
        (lambda: build_function(precision="bfloat16"), {}, ValueError, "precision='bfloat16'"),
        (lambda: build_function(key=""), {}, ValueError, "needs a unique name"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(build_model, options, error, message, tmp_path):
    model = build_model()

    with pytest.raises(error, match=message):
        nnlib.export_onnx(model, tmp_path / "model.onnx", **options)


def test_onnx_is_imported_lazily_and_onnxruntime_is_not_required(tmp_path):
    code = """
        import sys, nnlib
        print("onnx" in sys.modules)
        sys.modules["onnxruntime"] = None
        nnlib.export_onnx(nnlib.layers.Dense(1, 1), "model.onnx", [[1.0]])
    """

    assert run_code(code, cwd=tmp_path) == "False"


def test_a_missing_onnx_package_raises_with_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnx", None)

    with pytest.raises(ImportError, match=r"nnlib\[onnx\]"):
        nnlib.export_onnx(L.Dense(2, 1), tmp_path / "model.onnx", X)
