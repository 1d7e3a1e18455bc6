import functools
import gc

import numpy as np
import pytest
from click.testing import CliRunner

from reproductions.cli import descent
from reproductions.data import load
from reproductions.storage import digest

dump_module_trees_once = functools.cache(digest.dump_module_trees)


@pytest.fixture(autouse=True)
def fast_sweeps(tmp_path, monkeypatch, no_report):
    """Run in `tmp_path` with no figures, and don't rescan the project's source or the heap."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(digest, "dump_module_trees", dump_module_trees_once)
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """The path of a file with 300 training images and 100 test images."""
    sample = load(quick=True)
    path = tmp_path_factory.mktemp("data") / "mnist.npz"
    np.savez(
        path,
        x_train=sample.train_images[:300],
        y_train=sample.train_labels[:300],
        x_test=sample.test_images[:100],
        y_test=sample.test_labels[:100],
    )
    return path


@pytest.fixture
def mnist_options(small_data):
    """The options of `descent mnist` for a small network on `small_data`."""
    return ["--data", str(small_data), "--hidden", "90", "--batch-size", "32"]


@pytest.fixture
def mnist(mnist_options):
    """A function that runs `descent mnist` in this process, with further options as a string."""

    def run_command(options):
        arguments = ["mnist", *mnist_options, *options.split()]
        return CliRunner().invoke(descent, arguments, catch_exceptions=False)

    return run_command
