"""Successive halving, on a quadratic on which each step of SGD multiplies w by 1 − lr."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pandas.testing import assert_frame_equal

from reproductions.summary import summary
from reproductions.sweep import Problem, compare
from reproductions.sweep.progress import TerminalProgress
from reproductions.table import RUN_COLUMNS, read_table

SEARCH = "sgd[lr=0..0.8]"  # its first 7 trials are 0.1, 0.2, ..., 0.7


def build_quadratic(seed=0, validation_target=None):
    w = pytensor.shared(np.float64(1 + seed), name="w")
    target = pt.dvector("target")
    validation = [] if validation_target is None else [(np.array([validation_target]),)]
    cost = ((w - target) ** 2).mean() / 2
    return Problem(cost, w, [target], [(np.zeros(1),)] * 2, validation_batches=validation)


def run_search(methods=SEARCH, out="out", problem=build_quadratic, **options):
    return compare(methods, problem, out, **{"epochs": 8, "trials": 7} | options)


def get_last_epochs(table):
    """Return the last epoch of each trial, by the value in its label."""
    epochs = table.groupby("method")["epoch"].max()
    return {float(label.partition("=")[2][:-1]): epoch for label, epoch in epochs.items()}


def assert_same_runs(first, second):
    columns = [*RUN_COLUMNS, "epoch", "cost", "status"]
    assert_frame_equal(first[columns], second[columns], check_exact=True)


def test_each_round_drops_the_worse_half():
    table = run_search()
    assert get_last_epochs(table) == {0.1: 1, 0.2: 1, 0.3: 1, 0.4: 2, 0.5: 2, 0.6: 8, 0.7: 8}
    assert set(table["status"]) == {"ok"}


def test_rank_by_validation_cost():
    """The validation data favours the trials that train least."""
    table = run_search(problem=build_quadratic(validation_target=1.0))
    assert get_last_epochs(table) == {0.1: 8, 0.2: 8, 0.3: 2, 0.4: 2, 0.5: 1, 0.6: 1, 0.7: 1}


def test_only_finalists_and_named_settings_get_every_seed():
    table = run_search([SEARCH, "sgd[lr=0.1]"], seed=3, seeds=2)
    other_seed = table[table["seed"] == 4]
    assert get_last_epochs(other_seed) == {0.1: 8, 0.6: 8, 0.7: 8}


def test_drop_failed_and_diverged_trials():
    def Fragile(cost, params, lr=0.1):
        if lr == 0.7:
            raise ValueError("Unsupported rate")
        (w,) = params
        return [(w, w * (np.nan if lr == 0.6 else 1 - lr))]

    table = run_search([(Fragile, {"lr": "0..0.8"})])
    assert get_last_epochs(table) == {0.1: 1, 0.2: 2, 0.3: 2, 0.4: 8, 0.5: 8, 0.6: 1, 0.7: 1}


def test_dropped_trials_replace_finalists_that_diverge():
    def Unstable(cost, params, lr=0.1):
        (w,) = params
        step = pytensor.shared(0)
        factor = pt.switch(step < (10 if lr > 0.45 else 100), 1 - lr, np.nan)
        return [(w, w * factor), (step, step + 1)]

    table = run_search([(Unstable, {"lr": "0..0.8"})], seeds=2)
    assert get_last_epochs(table) == {0.1: 1, 0.2: 1, 0.3: 1, 0.4: 8, 0.5: 6, 0.6: 6, 0.7: 6}
    assert summary("out")[["method", "seeds"]].values.tolist() == [["Unstable[lr=0.4]", 2]]


def test_earlier_finalist_gets_every_seed():
    run_search(trials=3)  # 0.4 and 0.6 remain
    table = run_search(seeds=2)
    assert get_last_epochs(table[table["seed"] == 1]) == {0.4: 8, 0.6: 8, 0.7: 8}


def test_trial_follows_the_full_schedule():
    def Linear(cost, params, total_steps, scale=1.0):
        return [(w, w - scale / total_steps) for w in params]

    table = run_search([(Linear, {"scale": "0..1"})], trials=3).set_index("method")
    dropped = table.loc[["Linear[scale=0.25]"]]
    assert dropped["cost"].tolist() == pytest.approx([(1 + (1 - 0.25 / 16) ** 2) / 4])


def test_resume_after_interrupt(monkeypatch):
    trained_epochs = []

    def interrupt_tenth_epoch(progress, run, row):
        trained_epochs.append((run, row["epoch"]))
        if len(trained_epochs) == 10:
            raise KeyboardInterrupt

    expected = run_search(out="uninterrupted")
    monkeypatch.setattr(TerminalProgress, "finish_epoch", interrupt_tenth_epoch)
    with pytest.raises(KeyboardInterrupt):
        run_search()
    assert_same_runs(run_search(), expected)
    assert_same_runs(run_search(), expected)
    assert len(trained_epochs) == len(set(trained_epochs)) == len(expected)


def test_extend_trials_and_epochs():
    first = run_search(trials=3, epochs=2)
    extended = run_search()
    assert_same_runs(extended.query("epoch > 2"), run_search(out="new").query("epoch > 2"))
    assert len(first[["method", "epoch", "seconds"]].merge(extended)) == len(first)


def test_same_result_in_process_pool():
    assert_same_runs(run_search(epochs=2, jobs=2), run_search(epochs=2, out="serial"))


def test_command_searches_each_method_and_dropout_value(mnist):
    result = mnist("--tune --trials 3 --epochs 2 --method sgd --method rmsprop --out out")
    assert result.exit_code == 0
    table = read_table("out/results.csv")
    rule_names = table["method"].str.partition("[")[0]
    counts = table.groupby([rule_names, "dropout", "epoch"]).size()
    assert counts.tolist() == [3, 2] * 4
