import os
import shutil
from types import SimpleNamespace

import pytest

from covnet import CovnetError
from covnet.storage.cache import Cache, digest

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b"y" + b[1:]])
def test_a_damaged_entry_reads_as_missing(empty_cache, damage):
    cache = Cache()
    cache.put("slices", digest(1), b"x" * 100)
    assert cache.get("slices", digest(1)) == b"x" * 100
    (entry,) = empty_cache.rglob("*.entry")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get("slices", digest(1)) is None


def test_the_cap_drops_the_least_recently_used(empty_cache, monkeypatch):
    monkeypatch.setenv("COVNET_CACHE_GB", "5e-6")
    for number in range(4):
        Cache().put("features", digest(number), bytes(996))
        os.utime(next(empty_cache.rglob(f"{digest(number)}.entry")), (number, number))
    cache = Cache()
    assert cache.touch("features", digest(0))
    for number in (4, 5):
        cache.put("features", digest(number), bytes(996))
    assert [n for n in range(6) if cache.get("features", digest(n))] == [0, 3, 4, 5]


def test_a_run_that_cannot_fit_is_refused_before_writing(monkeypatch):
    with pytest.raises(CovnetError, match="COVNET_CACHE_GB"):
        Cache().reserve(10**12)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    with pytest.raises(CovnetError, match="to spare"):
        Cache().reserve(10**6)


def test_clearing_spares_other_files(empty_cache):
    cache = Cache()
    cache.put("slices", digest(1), b"x")
    (empty_cache / "slices" / "thesis.txt").write_text("mine")
    assert cache.usage()["slices"] == (1, 5)
    cache.clear()
    assert cache.usage()["slices"] == (0, 0)
    assert (empty_cache / "slices" / "thesis.txt").exists()
