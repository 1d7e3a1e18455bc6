"""The figure and the log of a sweep that is still training."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytensor
import pytest

from reproductions.analysis import live_export, report
from reproductions.sweep import Problem, compare, progress


@pytest.fixture
def train(tmp_path, monkeypatch):
    """A function that trains for 3 epochs, with every throttled output due after each."""
    monkeypatch.setattr(live_export, "MAX_DRAWING_FRACTION", np.inf)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    w = pytensor.shared(np.ones(1), name="w")
    problem = Problem((w**2).sum(), w, [], [()])
    return lambda: compare(["sgd[lr=0.25]"], problem, tmp_path, epochs=3)


def test_each_epoch_is_drawn_and_logged(train, monkeypatch, capsys):
    drawn_epochs = []

    def record_epoch(runs, directory):
        drawn_epochs.append(runs["epoch"].max())
        return []

    monkeypatch.setattr(report, "draw_curves", record_epoch)
    train()
    assert drawn_epochs == [1, 2, 3, 3]
    assert "sgd[lr=0.25], seed 0: cost 0.25 at epoch 2 of 3" in capsys.readouterr().err


@pytest.mark.usefixtures("no_report")
def test_failure_to_draw_does_not_end_training(train, monkeypatch, capsys):
    def fail(runs, directory):
        raise OSError("no space")

    monkeypatch.setattr(report, "draw_curves", fail)
    assert train()["cost"].tolist() == [1, 1 / 4, 1 / 16]
    assert "no space" in capsys.readouterr().err


@pytest.mark.parametrize("slowdown", [1, 20])
@pytest.mark.parametrize("method_count", [1, 50])
def test_drawing_never_exceeds_two_percent(monkeypatch, slowdown, method_count):
    """On a simulated clock, with a new curve every 30 epochs, and an estimate that is 20% low."""
    clock = SimpleNamespace(seconds=0.0)
    export_end_times, export_durations = [], []

    def advance_clock(seconds):
        clock.seconds += slowdown * seconds

    def read_table():
        return pd.DataFrame({"method": range(method_count + epoch // 30), "dropout": "off"})

    def export(table):
        export_durations.append(slowdown * 0.075 * (len(table) + 4))
        clock.seconds += export_durations[-1]
        export_end_times.append(clock.seconds)

    monkeypatch.setattr(live_export, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(live_export, "select_curves", lambda _: advance_clock(0.02))
    exporter = live_export.LiveExport(read_table, export)
    for epoch in range(1000):  # noqa: B007
        advance_clock(1)
        exporter.export_if_due()

    fractions = np.cumsum(export_durations) / export_end_times
    assert len(fractions) >= 2
    assert 0.01 < fractions.min() <= fractions.max() < 0.02
