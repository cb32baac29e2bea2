import numpy as np

from nnlib.saving.file_format import Contents, read_contents, write_contents


def test_arrays_that_are_read_in_blocks_round_trip(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {"scalar": np.array(2.5), "empty": np.zeros((0, 3)), "flat": rng.integers(0, 2, 300_000).astype(bool)}
    arrays |= {"tall": rng.random((70_001, 3), "float32"), "wide": rng.random((2, 140_000), "float32")}
    write_contents(tmp_path / "file", Contents(arrays, {}))
    loaded_arrays = read_contents(tmp_path / "file").arrays
    assert loaded_arrays.keys() == arrays.keys()
    for key, array in arrays.items():
        np.testing.assert_array_equal(loaded_arrays[key], array, strict=True)
