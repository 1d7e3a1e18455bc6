from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure

from reproductions.data import load
from reproductions.experiments.training import build_narrow_network, truncate_training_set


@pytest.fixture(scope="session")
def committed_results():
    return Path(__file__).parents[3] / "docs/results"


@pytest.fixture(scope="session")
def network():
    """A narrow network with two batches of training images."""
    return build_narrow_network(truncate_training_set(load(quick=True), 256), (16, 16))


@pytest.fixture
def product_table():
    """A function that returns the Cartesian product of its keyword arguments as a table."""

    def build_table(**columns):
        index = pd.MultiIndex.from_product(columns.values(), names=list(columns))
        return index.to_frame(index=False)

    return build_table


@pytest.fixture
def saved_figures(monkeypatch):
    """The figures that are saved during a test. Their files are empty, since rendering is slow."""
    figures = []

    def save_empty_file(figure, path, **_):
        figures.append(figure)
        Path(path).touch()

    monkeypatch.setattr(Figure, "savefig", save_empty_file)
    return figures
