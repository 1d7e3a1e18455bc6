"""The suite's score: the first epoch at which a method reaches the final cost of tuned AdamW.

`runs` has the rows of a sweep on one problem, and `baseline` has those of tuned AdamW. Costs are
taken at the evaluation parameters, in the column `answer_cost`.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from plots.aggregation import FAILURE_STATUSES

BASELINE_EPOCHS = 10
MAX_EPOCHS = 15
SEED_COUNT = 3
MISSED_TARGET_EPOCHS = 2 * MAX_EPOCHS  # in a mean, the score of a run that misses the target


def compute_scores(baseline: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each method, with medians over seeds. docs/formats.md has the columns."""
    rows = []
    for method, seeds in compute_times_to_target(baseline, runs).groupby("method", sort=False):
        rows.append(
            {
                "method": method,
                **seeds[["target", "epochs", "seconds", "time_ratio", "validation_cost"]].median(),
                "slowest": seeds["epochs"].max(),
                "seeds": len(seeds),
                "lost": seeds["has_failed"].sum(),
            }
        )
    return pd.DataFrame(rows)


def compute_times_to_target(baseline: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each method and seed, with its time to the baseline's cost for that seed."""
    rows = [
        {"method": method, "seed": seed} | _score_run(baseline[baseline["seed"] == seed], run)
        for (method, seed), run in runs.groupby(["method", "seed"], sort=False)
    ]
    return pd.DataFrame(rows)


def _score_run(baseline: pd.DataFrame, run: pd.DataFrame) -> dict[str, float]:
    """Compare one seed's `run` with the `baseline` run of the same seed."""
    baseline_start, baseline_end = baseline.iloc[0], baseline.iloc[-1]
    target = baseline_end["answer_cost"]
    costs = get_evaluation_costs(run)
    has_reached = (costs <= target).any()
    row = run[costs <= target].iloc[0] if has_reached else run.iloc[-1]
    # The lower bound keeps a run that fails immediately from getting a good time ratio.
    seconds_per_epoch = max(
        row["seconds"] / row["epoch"], baseline_end["seconds"] / baseline_end["epoch"]
    )
    seconds = row["seconds"] if has_reached else MISSED_TARGET_EPOCHS * seconds_per_epoch
    validation_cost = row["validation_cost"]
    if np.isnan(validation_cost) and not np.isnan(baseline_end["validation_cost"]):
        validation_cost = np.inf
    return {
        "target": target,
        "epochs": row["epoch"] if has_reached else np.inf,
        "seconds": seconds if has_reached else np.inf,
        "time_ratio": seconds / baseline_end["seconds"],
        "validation_cost": validation_cost,
        "excess": (costs.min() - target) / (abs(baseline_start["answer_cost"] - target) or 1),
        "has_failed": has_failed_run(run),
    }


def get_evaluation_costs(runs: pd.DataFrame) -> pd.Series:
    """Return each epoch's cost at the evaluation parameters, with +inf if it is not finite."""
    return runs["answer_cost"].where(np.isfinite(runs["answer_cost"]), np.inf)


def has_failed_run(runs: pd.DataFrame) -> bool:
    """Return whether any of `runs` diverged or failed."""
    has_failure_status = runs["status"].isin(FAILURE_STATUSES).any()
    return bool(has_failure_status or np.isinf(get_evaluation_costs(runs)).any())


def rank_hyperparameters(times: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return each configuration's mean `epochs`, best first, from each problem's `times` to target.

    A tie goes to the lower median `excess`: the distance of a run's lowest cost above the target,
    as a fraction of the baseline's improvement after its first epoch.
    """
    groups = pd.concat(times).groupby("method", sort=False)
    table = groups.agg(epochs=("epochs", compute_mean_epochs), excess=("excess", "median"))
    # Round, so that floating-point error can't break a tie.
    return table.round({"epochs": 9}).sort_values(["epochs", "excess"]).reset_index()


def compute_mean_epochs(epochs: pd.Series) -> float:
    """Return the geometric mean of `epochs`, where a missed target is MISSED_TARGET_EPOCHS."""
    return compute_geometric_mean(epochs.clip(upper=MISSED_TARGET_EPOCHS))


def compute_geometric_mean(values: pd.Series) -> float:
    return float(np.exp(np.log(values).mean()))
