import numpy as np
import pandas as pd
import pytest

from reproductions.experiments import parity_programs
from reproductions.experiments.parity_programs import METHOD_TITLES, has_lead, list_configurations
from reproductions.methods.specs import parse_methods


@pytest.mark.parametrize("name", METHOD_TITLES)
def test_grid_has_six_points_with_default(name):
    grid = [method.hyperparameters for method in list_configurations(name)]
    assert len(grid) == 6
    assert pytest.approx(parse_methods([name], is_boolean=True)[0].hyperparameters) in grid


@pytest.mark.parametrize(
    ("method", "competitor", "expected"),
    [
        ((0.7, 900), (0.5, 10), True),
        ((0.96, 50), (1.0, 100), True),
        ((1.0, 51), (1.0, 100), False),
        ((0.9, 10), (1.0, 100), False),
        ((0.0, np.inf), (0.0, np.inf), False),
    ],
)
def test_has_lead(method, competitor, expected):
    points = (pd.Series(values, ["rate", "median_epochs"]) for values in (method, competitor))
    assert has_lead(*points) == expected


def test_evaluation_uses_selected_configuration(monkeypatch):
    monkeypatch.setattr(parity_programs, "PROGRAM_TITLES", {"chain": ""})
    monkeypatch.setattr(parity_programs, "METHOD_TITLES", {"bop": ""})
    config = parity_programs.ProgramsConfig(sizes=(16,), epochs=100, tuning_seeds=3, seeds=5)
    points = parity_programs.compute_tables(config)["points"]
    assert points["runs"].tolist() == [3] * 6 + [5]
    # With the post's τ, Bop solves a chain in fewer than about k epochs.
    assert points.iloc[-1]["solved"] == 5 and points.iloc[-1]["median_epochs"] < 20
