"""Monitoring of Linux's per-process memory mapping limit. XLA aborts if it cannot map a new executable."""

import time
from pathlib import Path

#: A safety margin: several times the number of mappings that the executables of one trace create.
_RESERVED_COUNT = 2000
#: `count_free_mappings` is linear in the mapping count. `_INTERVAL_FACTOR` limits its CPU overhead to 1%.
_INTERVAL_FACTOR = 100


def count_free_mappings() -> float:
    """Return `vm.max_map_count` minus the mapping count of this process, or infinity if /proc is unreadable."""
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_bytes())
        return limit - Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return float("inf")


class MappingMonitor:
    """Calls `count_free_mappings` periodically, and on every check while the count is below `_RESERVED_COUNT`."""

    def __init__(self) -> None:
        self._next_count_time = 0.0

    def is_near_limit(self) -> bool:
        if time.monotonic() < self._next_count_time:
            return False
        start_seconds = time.thread_time()
        if count_free_mappings() < _RESERVED_COUNT:
            return True
        self._next_count_time = time.monotonic() + _INTERVAL_FACTOR * (time.thread_time() - start_seconds)
        return False
