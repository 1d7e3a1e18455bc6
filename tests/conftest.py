"""Configures each test process. PyTensor reads its flags when it is first imported."""

import gc
import os
from pathlib import Path


def create_compile_directory(worker_name):
    """Return a cache directory for one worker, in which only the kernels are shared.

    Concurrent writers can corrupt Numba's cache. The kernel cache is content-addressed, so they
    can share that.
    """
    root = Path(os.environ.get("DESCENT_TEST_CACHE", Path.home() / ".pytensor")).absolute()
    shared_kernels = root / "symbolic-descent"
    worker_kernels = root / worker_name / shared_kernels.name
    shared_kernels.mkdir(parents=True, exist_ok=True)
    worker_kernels.parent.mkdir(exist_ok=True)
    if not worker_kernels.exists():
        worker_kernels.symlink_to(shared_kernels)
    return worker_kernels.parent


# By default, PyTensor only logs an error in a rewrite.
flags = [os.environ.get("PYTENSOR_FLAGS", ""), "on_opt_error=raise"]
if worker_name := os.environ.get("PYTEST_XDIST_WORKER"):
    flags.append(f"base_compiledir={create_compile_directory(worker_name)}")
os.environ["PYTENSOR_FLAGS"] = ",".join(filter(None, flags))

# Graphs are many small cyclic objects, so the default threshold spends a quarter of the time in gc.
gc.set_threshold(100_000)
