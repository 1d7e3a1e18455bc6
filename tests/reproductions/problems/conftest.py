import pytensor
import pytest


@pytest.fixture(autouse=True)
def no_c_compiler():
    """Keep `scan` from compiling its inner function as C, even in the Python mode."""
    with pytensor.config.change_flags(cxx=""):
        yield
