"""Tests that files of format version 1 load in every later release. Never regenerate these fixtures."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from format_1_cases import (
    CASES,
    CUSTOM_CLASSES,
    TOKENS,
    VECTOR_FILES,
    flatten_weights,
    make_data,
    make_vector_values,
    train_model,
)
from safetensors import safe_open

import nnlib
from nnlib import layers, training
from nnlib.text import Lanes

DIRECTORY = Path(__file__).parent / "format_1"
UNRELEASED_DIRECTORY = Path(__file__).parent / "unreleased"  # the fixtures of layers that no release contains yet
TEXT = "abcabd\n" * 20


def test_the_released_model_reproduces_its_loss_and_text():
    model = nnlib.load(DIRECTORY / "model.safetensors")
    assert nnlib.evaluate(model, Lanes(model.vocabulary.encode(TEXT), 2, 7))["loss"] == pytest.approx(
        0.001380, rel=1e-4
    )
    assert model.generate("abc", 3, temperature=0) == "abd"


def test_the_checkpoint_resumes(tmp_path):
    model = nnlib.load(checkpoint := shutil.copy(DIRECTORY / "checkpoint.safetensors", tmp_path))
    history = nnlib.fit(model, Lanes(model.vocabulary.encode(TEXT), 2, 7), epochs=2, checkpoint=checkpoint)
    assert history["loss"] == pytest.approx([1.789235, 1.783866], rel=1e-4)


def read_saved_objects(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["records"])["architecture"]["objects"]


def get_public_subclasses(module, base):
    members = (getattr(module, name) for name in module.__all__)
    return {member for member in members if inspect.isclass(member) and issubclass(member, base)} - {base}


def test_every_public_layer_has_a_fixture():
    """Each new layer class requires a fixture generated at the commit that adds the class."""
    classes = get_public_subclasses(layers, layers.Layer) | get_public_subclasses(nnlib.text, layers.Layer)
    expected = {f"nnlib.{cls.__name__}" for cls in classes - {layers.Cell}}  # Cell is abstract

    paths = [*(DIRECTORY / f"{name}.safetensors" for name in CASES), *UNRELEASED_DIRECTORY.glob("*.safetensors")]
    actual = {record["class"] for path in paths for record in read_saved_objects(path)}

    assert len(expected) >= 35
    assert expected - actual == set()


def test_every_callback_has_a_fixture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    actual = set(map(type, CASES["callbacks"].make_settings()["callbacks"]))

    assert actual == get_public_subclasses(training, training.Callback)


@pytest.mark.parametrize("name", CASES)
def test_a_released_file_reproduces_the_released_outputs(name):
    model = nnlib.load(DIRECTORY / f"{name}.safetensors", CUSTOM_CLASSES)

    actual = nnlib.predict(model, make_data(CASES[name])[0], precision="float32")

    np.testing.assert_allclose(actual, np.load(DIRECTORY / f"{name}.npz")["outputs"], atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_a_released_layer_has_every_attribute_of_a_new_one(name):
    """Loading does not call the constructor, so a new attribute requires a class-level default or a migration."""
    new_model = CASES[name].build_model()

    released_model = nnlib.load(DIRECTORY / f"{name}.safetensors", CUSTOM_CLASSES)

    assert find_missing_attributes(released_model, new_model) == []


def find_missing_attributes(actual, expected):
    if isinstance(expected, list | tuple):
        return [name for pair in zip(actual, expected, strict=True) for name in find_missing_attributes(*pair)]
    if not type(expected).__module__.startswith(("nnlib.layers", "nnlib.text", "nnlib.initializers")):
        return []
    missing_attributes = [f"{type(expected).__name__}.{name}" for name in vars(expected) if not hasattr(actual, name)]
    return missing_attributes or find_missing_attributes(
        [getattr(actual, name) for name in vars(expected)], [*vars(expected).values()]
    )


@pytest.mark.parametrize("name", CASES)
def test_resuming_a_released_checkpoint_matches_the_uninterrupted_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = shutil.copy(DIRECTORY / f"{name}.safetensors", tmp_path)
    expected = np.load(DIRECTORY / f"{name}.npz")

    # The fixture used `seed=0`, so with `seed=1` the results match only if `checkpoint` is restored.
    model, history = train_model(CASES[name], seed=1, checkpoint=checkpoint)

    np.testing.assert_allclose(history["loss"], expected["loss"], rtol=1e-4)
    np.testing.assert_allclose(flatten_weights(model), expected["weights"], atol=1e-4)


@pytest.mark.parametrize("name", VECTOR_FILES)
def test_released_vectors_load_exactly(name):
    vectors = nnlib.vectors.load(DIRECTORY / name)

    np.testing.assert_array_equal([vectors[token] for token in TOKENS], make_vector_values())
