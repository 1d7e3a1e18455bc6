import struct

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("DESCENT_MIRRORS", "file:///no-mirror")
    monkeypatch.setenv("DESCENT_DATA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def arrays():
    """Training images and labels, then test images and labels. Every grey level occurs."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (35, 28, 28), dtype=np.uint8)
    labels = (np.arange(35, dtype=np.uint8) * 3 + 5) % 10
    return images[:30], labels[:30], images[30:], labels[30:]


@pytest.fixture
def idx_files(arrays):
    """The four IDX files' contents, by name."""
    names = "train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1"
    return {
        f"{name}-ubyte": struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        + array.tobytes()
        for name, array in zip(names, arrays, strict=True)
    }
