"""Fixtures that speed up the modules that build and compile many graphs."""

import gc

import pytensor
import pytest
from pytensor.compile import Mode
from pytensor.link.vm import VMLinker
lazy import jax


@pytest.fixture(scope="module")
def fast_graph_construction():
    """Record no stack trace for each variable, and run the cyclic garbage collector less often."""
    previous = gc.get_threshold()
    gc.set_threshold(200_000)
    with pytensor.config.change_flags(traceback__limit=0):
        yield
    gc.set_threshold(*previous)


@pytest.fixture(scope="module")
def python_default_mode():
    """Evaluate in Python the inner graphs, as of scan and softmax, that Numba would compile."""
    mode = Mode(VMLinker(use_cloop=False, c_thunks=False), optimizer=None)
    with pytensor.config.change_flags(mode=mode, cxx=""):
        yield


@pytest.fixture(scope="module")
def unoptimized_jax():
    """Skip LLVM's optimisation of JAX's kernels. XLA still simplifies and fuses the graph."""
    previous = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", previous)
