import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as T
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from support import build_mlp, draw_normal, flatten_weights, make_blobs, run_python

import nnlib
from nnlib.initializers import Normal
from nnlib.layers import Dense, Layer, Logistic, Sequential, leaky_relu

X, Y = make_blobs()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "模型.safetensors"


def save_and_load(model, path, **options):
    nnlib.save(model, path)
    streams = nnlib.random.get_state()
    loaded = nnlib.load(path, **options)
    assert nnlib.random.get_state() == streams
    assert [param.name for param in loaded.params] == [param.name for param in model.params]
    np.testing.assert_array_equal(nnlib.predict(loaded, X), nnlib.predict(model, X))
    return loaded


def rewrite_file(path, change):
    """Rewrite the file at `path` with `change(arrays, metadata)`, using only the safetensors library."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    arrays = safetensors.numpy.load_file(path)
    change(arrays, metadata)
    safetensors.numpy.save_file(arrays, path, metadata)


def test_a_loaded_model_continues_training(path):
    model = Sequential(
        Dense(4, 20, partial(leaky_relu, slope=0.3)), T.tanh, Dense(20, 4, b=None), build_mlp(dropout=0.25)
    )
    nnlib.fit(model, X, Y)
    loaded = save_and_load(model, path)
    for instance in (model, loaded):
        nnlib.seed(1)
        nnlib.fit(instance, X, Y)
    np.testing.assert_array_equal(flatten_weights(loaded), flatten_weights(model))


def test_tied_variables_are_saved_once_and_stay_tied(path):
    first = Dense(4, 4)
    model = Sequential(first, Dense(4, 4), Dense(4, 4, W=first.W.T), first)
    model[1].W = first.W
    loaded = save_and_load(model, path)
    assert loaded[0] is loaded[3]
    assert loaded[0].W is loaded[1].W is loaded[2].W.owner.inputs[0]
    assert [key for key in safetensors.numpy.load_file(path) if key.endswith("W")] == ["weights/layers.0.W"]


def compute_cube(x):
    return x**3


class Mine(Layer):
    def __init__(self, n):
        self.parts = {"dense": Dense(4, n, compute_cube), 7: (np.float32(0.5), draw_normal(n), None, Normal(std=2))}
        self.shift = pytensor.shared(draw_normal(n, dtype="float64"), "shift")
        self.frozen = nnlib.shared(2.0, trainable=False)

    def apply(self, x, mask=None):
        return self.parts["dense"](x) * self.parts[7][0] + self.parts[7][1] + self.shift * self.frozen


def test_custom_classes_and_functions_load_when_passed(path):
    save_and_load(Sequential(Mine(3)), path, custom=[Mine, compute_cube])
    with pytest.raises(ValueError, match=r"custom=\[compute_cube\]"):
        nnlib.load(path, [Mine])


@nnlib.register
class WithLambda(Layer):
    def __init__(self, n, *, power=1):
        self.inner = Dense(4, n)
        weight = self.W = Normal(std=1)((n, n))
        self.mix = lambda x: (x @ weight) ** power
        self.scale = 1.0

    def apply(self, x, mask=None):
        return self.scale * self.mix(self.inner(x))


def test_a_registered_class_reconstructs_unserializable_attributes(path):
    model = Sequential(WithLambda(3, power=2))
    model[0].scale = 5.0
    save_and_load(save_and_load(model, path), path)


def test_a_class_that_has_changed_since_saving_raises(path):
    nnlib.save(WithLambda(3), path)
    modified_class = type("WithLambda", (WithLambda,), {"__init__": lambda self, n: WithLambda.__init__(self, n + 1)})
    with pytest.raises(ValueError, match=r"\(4, 3\).*\(4, 4\)"):
        nnlib.load(path, [modified_class])


def test_saving_a_lambda_raises_with_a_hint(path):
    model, other = (Dense(4, 3, lambda x: x) for _ in range(2))
    with pytest.raises(TypeError, match="weights_only"):
        nnlib.save(model, path)
    assert not path.exists()
    nnlib.save(model, path, weights_only=True)
    with pytest.raises(ValueError, match="into=model"):
        nnlib.load(path)
    np.testing.assert_array_equal(flatten_weights(nnlib.load(path, into=other)), flatten_weights(model))


def test_weights_of_another_architecture_leave_the_model_unchanged(path):
    nnlib.save(Sequential(Dense(4, 8), Logistic(8, 3)), path)
    initial_weights = flatten_weights(model := Sequential(Dense(4, 8), Logistic(8, 5)))
    with pytest.raises(ValueError, match=r"another architecture.*\(8, 3\), not \(8, 5\)"):
        nnlib.load(path, into=model)
    np.testing.assert_array_equal(flatten_weights(model), initial_weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays, metadata: metadata.update(format_version="2"), "version 2.*Upgrade"),
        (lambda arrays, metadata: metadata.pop("format"), "nnlib did not write it"),
        (lambda arrays, metadata: metadata.update(records="{"), "damaged"),
        (lambda arrays, metadata: arrays.pop("weights/b"), "damaged.*weights/b"),
        (lambda arrays, metadata: arrays.update({"weights/W": draw_normal(5, 3)}), r"\(5, 3\).*\(4, 3\)"),
        (lambda _, metadata: metadata.update(records=metadata["records"].replace("nnlib.Logistic", "exit")), "'exit'"),
    ],
)
def test_an_invalid_file_raises_with_its_cause(path, change, message):
    nnlib.save(Logistic(4, 3), path)
    rewrite_file(path, change)
    with pytest.raises(ValueError, match=message):
        nnlib.load(path)


@given(st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_raises(tmp_path_factory, fraction):
    path = tmp_path_factory.mktemp("cut") / "model"
    nnlib.save(build_mlp(), path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match="truncated"):
        nnlib.load(path)


@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"], ids=["disk full", "killed"])
def test_an_interrupted_save_preserves_the_previous_file(path, handler):
    nnlib.save(model := build_mlp(), path)
    code = (
        "import resource, signal, nnlib; model = nnlib.layers.Dense(500, 500);"
        f"signal.signal(signal.SIGXFSZ, signal.{handler}); resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)); nnlib.save(model, {json.dumps(str(path))})"
    )
    result = run_python("-c", code, check=False)
    assert "File too large" in result.stderr if handler == "SIG_IGN" else result.returncode < 0
    np.testing.assert_array_equal(flatten_weights(nnlib.load(path)), flatten_weights(model))
    assert len(list(path.parent.iterdir())) == (1 if handler == "SIG_IGN" else 2)


class Helper:
    def __init__(self):
        self.W = Normal(std=1)((4, 4))
        self.params = [self.W]


@nnlib.register
class Indirect(Layer):
    def __init__(self, hides_random_numbers=False):
        self.constant, self.helper = T.constant(Normal(std=1)((4, 4), shared=False)), Helper()
        self.masked = Normal(std=1)((4, 4)) * (self.constant if hides_random_numbers else np.tri(4, dtype="float32"))
        self.finish = lambda x: x

    def apply(self, x, mask=None):
        return self.finish(x @ self.constant @ self.helper.W @ self.masked)


def test_weights_inside_expressions_and_helper_objects_are_trained_and_saved(path):
    assert [param.name for param in Indirect().params] == ["helper.0", "masked"]
    save_and_load(Indirect(), path)


def test_saving_an_attribute_that_the_constructor_does_not_reproduce_raises(path):
    (changed := Indirect()).finish = lambda x: -x
    for model, name in ((Indirect(hides_random_numbers=True), "masked"), (changed, "finish")):
        with pytest.raises(TypeError, match=f"Indirect.{name}"):
            nnlib.save(model, path)


def test_half_precision_rounds_the_file_and_loads_as_float32(tmp_path):
    model = Dense(100, 100)
    nnlib.save(model, tmp_path / "half", half=True)
    assert (tmp_path / "half").stat().st_size < 2.2 * 100 * 100
    expected = model.W.get_value().astype("float16").astype("float32")
    np.testing.assert_array_equal(nnlib.load(tmp_path / "half").W.get_value(), expected, strict=True)
    with pytest.raises(ValueError, match="overflows float16"):
        nnlib.save(Dense(1, 1, W=[[1e5]]), tmp_path / "half", half=True)


def test_stale_temporary_files_of_a_killed_save_are_removed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *_: None)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        for name in ("model", "other"):
            nnlib.save(Dense(1, 1), tmp_path / name)
        for temporary_path in tmp_path.rglob("*"):
            os.utime(temporary_path, (0, 0))
        nnlib.save(Dense(1, 1), tmp_path / "model")
    nnlib.save(Dense(1, 1), tmp_path / "model")
    assert sorted(temporary_path.stat().st_mtime > 0 for temporary_path in tmp_path.glob("*.partial")) == [False, True]


def test_a_new_file_gets_default_permissions_and_an_existing_one_keeps_them(tmp_path):
    (reference_path := tmp_path / "usual").touch()
    nnlib.save(Dense(1, 1), path := tmp_path / "model")
    assert path.stat().st_mode == reference_path.stat().st_mode
    path.chmod(0o440)
    nnlib.save(Dense(1, 1), path)
    assert path.stat().st_mode & 0o777 == 0o440
