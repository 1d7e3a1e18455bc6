import numpy as np
import pandas as pd
import pytest

from reproductions.analysis.scores import (
    compute_mean_epochs,
    compute_scores,
    compute_times_to_target,
    rank_hyperparameters,
)


def make_runs(curves_by_method, seconds_per_epoch=2.0):
    """Return a sweep's rows, given each method's costs for each seed. NaN marks a divergence."""
    rows = [
        (method, seed, epoch, cost)
        for method, curves in curves_by_method.items()
        for seed, costs in enumerate(curves)
        for epoch, cost in enumerate(costs, 1)
    ]
    runs = pd.DataFrame(rows, columns=["method", "seed", "epoch", "answer_cost"])
    return runs.assign(
        seconds=seconds_per_epoch * runs["epoch"],
        validation_cost=runs["answer_cost"] + 1,
        status=np.where(runs["answer_cost"].isna(), "diverged", "ok"),
    )


BASELINE = make_runs({"adamw": [[9] * 9 + [target] for target in (2, -1, 5)]})  # 20 seconds each


def test_target_is_per_seed():
    runs = make_runs({"a": [[3, 2, 1], [2, 0, -3], [9, 9, 9]]}, seconds_per_epoch=4)
    (row,) = compute_scores(BASELINE, runs).itertuples()
    assert (row.target, row.epochs, row.slowest, row.lost) == (2, 3, np.inf, 0)
    assert (row.seconds, row.time_ratio, row.validation_cost) == (12, 0.6, 3)


@pytest.mark.parametrize(("seconds_per_epoch", "expected_ratio"), [(4, 6), (0, 3)])
def test_missed_target_penalty(seconds_per_epoch, expected_ratio):
    scores = compute_scores(BASELINE, make_runs({"a": [[9, 9]] * 3}, seconds_per_epoch))
    assert scores["time_ratio"][0] == expected_ratio
    assert compute_mean_epochs(pd.Series([7.5, scores["epochs"][0]])) == pytest.approx(15)


def test_non_finite_costs_are_failures():
    runs = make_runs({"a": [[1, np.nan], [-np.inf], [np.nan]]})
    times = compute_times_to_target(BASELINE, runs)
    assert list(times["epochs"]) == [1, np.inf, np.inf]
    assert times["has_failed"].all()


def test_rank_by_mean_then_lowest_cost():
    common = {"even": [[9, 2]], "far": [[8]], "near": [[3]]}
    problems = [make_runs(common | {"deep": [costs]}) for costs in ([9, 9, 9, -5], [1])]
    ranked = rank_hyperparameters([compute_times_to_target(BASELINE, runs) for runs in problems])
    assert list(ranked["method"]) == ["deep", "even", "near", "far"]
    assert list(ranked["epochs"]) == [2, 2, 30, 30]
