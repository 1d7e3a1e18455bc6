import functools
import gc
import os

import pytest

from reproductions.storage import digest
from reproductions.sweep import epoch

dump_module_trees_once = functools.cache(digest.dump_module_trees)


class PersistentCache(dict):
    def clear(self):
        """Keep the entries."""


@pytest.fixture(scope="session")
def trainer_cache():
    """Compiled trainers by graph digest. The tests in ../sweep cover compilation and eviction."""
    return PersistentCache()


@pytest.fixture
def fast_store(tmp_path, monkeypatch, trainer_cache):
    """Run in `tmp_path`, compile each graph once, and skip disk syncs and rescans of the source."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(epoch, "_trainer_cache", trainer_cache)
    monkeypatch.setattr(epoch, "MAX_CACHED_TRAINERS", 1000)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(digest, "dump_module_trees", dump_module_trees_once)
    gc.freeze()
    yield
    gc.unfreeze()
