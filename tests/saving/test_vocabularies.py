from pathlib import Path

import numpy as np
import pytest
from support import flatten_weights

import nnlib
from nnlib.layers import Embedding, Sequential
from nnlib.text import LanguageModel, Vocabulary


def build_language_model(tokens):
    return LanguageModel(Vocabulary(tokens), 2)


def build_nested_model(tokens):
    embedding = Embedding(4, 2)
    embedding.vocabularies = {"source": Vocabulary("xyz"), "target": [Vocabulary(tokens)]}
    return Sequential(embedding)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("build_model", [build_language_model, build_nested_model])
def test_weights_load_only_into_the_same_vocabulary(tmp_path, build_model, weights_only):
    nnlib.save(saved := build_model("abc"), tmp_path / "model", weights_only=weights_only)
    initial_weights = flatten_weights(reordered := build_model("acb"))

    with pytest.raises(ValueError, match="another vocabulary: id 2 is 'b' in the file, but 'c' in model"):
        nnlib.load(tmp_path / "model", into=reordered)

    np.testing.assert_array_equal(flatten_weights(reordered), initial_weights)
    np.testing.assert_array_equal(
        flatten_weights(nnlib.load(tmp_path / "model", into=build_model("abc"))), flatten_weights(saved)
    )


def test_the_vocabulary_of_a_released_file_is_checked():
    model = nnlib.load(path := Path(__file__).parent / "format_1/model.safetensors")
    model.vocabulary = Vocabulary(model.vocabulary.tokens[:0:-1])

    with pytest.raises(ValueError, match="another vocabulary"):
        nnlib.load(path, into=model)
