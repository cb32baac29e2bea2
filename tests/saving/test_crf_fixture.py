"""Tests that a saved `CRF` keeps loading.

The fixture was written by the commit that added the layer, not by a release, with
`nnlib.save(CRF(2, **WEIGHTS), PATH)`. Never regenerate it.
"""

from pathlib import Path

import nnlib

PATH = Path(__file__).parent / "unreleased" / "crf.safetensors"
WEIGHTS = {"transitions": [[-4, 1], [2, -3]], "start": [0, 5], "end": [0.5, 0]}


def test_the_fixture_has_its_weights():
    layer = nnlib.load(PATH)

    assert {name: getattr(layer, name).get_value().tolist() for name in WEIGHTS} == WEIGHTS


def test_the_fixture_decodes_with_its_weights():
    layer = nnlib.load(PATH)

    assert nnlib.predict(layer, [[[1.0, 0.0]] * 3]).tolist() == [[1, 0, 1]]
