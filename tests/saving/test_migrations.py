"""Tests of format migrations that rename an attribute of a user-defined layer."""

import numpy as np
import pytest

import nnlib
from nnlib.saving import migrations


class Scale(nnlib.layers.Layer):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def apply(self, x, mask=None):
        return x * self.gain


def make_rename_migration(old_name, new_name):
    def rename_attribute(arrays, records):
        for record in records["architecture"]["objects"]:
            record["attributes"][new_name] = record["attributes"].pop(old_name)

    return rename_attribute


ALL_MIGRATIONS = [make_rename_migration("factor", "scale"), make_rename_migration("scale", "gain")]


@pytest.mark.parametrize(("version", "attribute"), [(1, "factor"), (2, "scale"), (3, "gain")])
def test_only_migrations_after_the_file_version_are_applied(version, attribute, tmp_path, monkeypatch):
    monkeypatch.setattr(migrations, "MIGRATIONS", ALL_MIGRATIONS[: version - 1])
    nnlib.save(Scale(**{attribute: 3.0}), tmp_path / "model")
    monkeypatch.setattr(migrations, "MIGRATIONS", ALL_MIGRATIONS)

    model = nnlib.load(tmp_path / "model", custom=[Scale])

    np.testing.assert_array_equal(nnlib.predict(model, [[2.0]]), [[6]])
