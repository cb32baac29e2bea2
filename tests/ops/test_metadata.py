import pickle

import pytensor.tensor as T

from nnlib.metadata import get_metadata


def test_a_clone_gets_an_independent_copy_of_the_metadata():
    original = T.matrix()
    get_metadata(original).frozen_row = 3

    clone = original.clone()
    get_metadata(clone).is_non_causal = True

    assert get_metadata(clone).frozen_row == 3
    assert not get_metadata(original).is_non_causal


def test_metadata_is_pickled_with_its_variable():
    x, mask = T.tensor3("x"), T.matrix("mask")
    get_metadata(x).output_masks = {mask: None}

    restored_x, restored_mask = pickle.loads(pickle.dumps([x, mask]))

    assert get_metadata(restored_x).output_masks == {restored_mask: None}
