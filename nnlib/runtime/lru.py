"""A least-recently-used cache that is bounded by the total byte size of its values, not by the entry count."""

import itertools
from collections.abc import Hashable
from typing import Any, Protocol


class Sized(Protocol):
    @property
    def size_bytes(self) -> int: ...


class SizeLimitedCache[Value: Sized]:
    """An LRU cache of at most `capacity_bytes`, which always retains the latest entry. Entry sizes may change.

    Keys may contain graph constants whose arrays are mutated, so that two keys become equal. Iteration over an
    `OrderedDict` would then not terminate, so each entry records its last access time instead.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.eviction_count = 0
        self._entries: dict[Hashable, list[Any]] = {}  # maps each key to [last access time, value]
        self._clock = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Value | None:
        if (entry := self._entries.get(key)) is None:
            return None
        entry[0] = next(self._clock)
        return entry[1]

    def add(self, key: Hashable, value: Value) -> Value:
        """Store `value` under `key` and return it. Evict least recently used entries to satisfy `capacity_bytes`."""
        self._entries[key] = [next(self._clock), value]
        self._evict_to_size(self.capacity_bytes, min_count=1)
        return value

    def evict_half(self) -> None:
        """Evict least recently used entries until the total size is at most half of its current value."""
        self._evict_to_size(sum(value.size_bytes for _, value in self._entries.values()) // 2, min_count=0)

    def _evict_to_size(self, size_bytes: int, min_count: int) -> None:
        items = sorted(self._entries.items(), key=lambda item: -item[1][0])
        totals = itertools.accumulate(stored.size_bytes for _, (_, stored) in items)
        kept_count = max(sum(total <= size_bytes for total in totals), min_count)
        if kept_count < len(items):
            self._entries = dict(items[:kept_count])
            self.eviction_count += len(items) - kept_count
