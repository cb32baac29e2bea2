"""Upgrading the contents of a file from an earlier format version to the current version.

A file stores the instance attributes of its layers by name, and loading runs no constructor. A change that renames or
adds a stored attribute, key or class therefore appends a function to `MIGRATIONS`, which also increments the version.
"""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

#: A function that upgrades a file's arrays and JSON records by one version, in place.
type Migration = Callable[[dict[str, NDArray], dict[str, Any]], None]

#: The item at index i upgrades version i + 1 to version i + 2.
MIGRATIONS: list[Migration] = []


def get_format_version() -> int:
    """Return the format version that this release writes."""
    return len(MIGRATIONS) + 1


def migrate_contents(arrays: dict[str, NDArray], records: dict[str, Any], version: int) -> None:
    """Upgrade `arrays` and `records` from format `version` to the current version, in place."""
    for migration in MIGRATIONS[version - 1 :]:
        migration(arrays, records)
