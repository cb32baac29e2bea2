import runpy

import numba
import pytest

SOURCE = """
from nnlib._utils.numba_cache import make_cached_jit

def make_kernel(size):
    @make_cached_jit()
    def get_size():
        return size
    return get_size
"""


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Return a function that re-executes a module, to simulate a new process, and returns its kernel for `size`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "kernel.py").write_text(SOURCE)
    return lambda size: runpy.run_path(str(tmp_path / "kernel.py"), run_name=__name__)["make_kernel"](size)


def test_a_failed_write_after_an_upgrade_does_not_select_another_kernel(tmp_path, monkeypatch, load_kernel):
    def raise_disk_full(*_):
        raise OSError("disk full")

    assert load_kernel(16)() == 16
    (tmp_path / "kernel.py").write_text(SOURCE + "# a later version\n")
    with monkeypatch.context() as patch:
        patch.setattr(numba.core.caching.IndexDataCacheFile, "_save_data", raise_disk_full)
        with pytest.raises(OSError, match="disk full"):
            load_kernel(64)()
    assert load_kernel(64)() == 64


def test_a_change_to_a_sibling_module_replaces_the_cached_kernel(tmp_path, load_kernel):
    def count_cache_hits():
        kernel = load_kernel(16)
        kernel()
        return sum(kernel.stats.cache_hits.values())

    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    (tmp_path / "inlined.py").write_text("LANES = 8\n")
    assert count_cache_hits() == 0
    assert len(list(tmp_path.rglob("*.nbc"))) == 1
