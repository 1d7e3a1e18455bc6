"""Paths of rules on Rosenbrock's banana function, and their metrics, for three experiments.

The cost is (1 − x₀)² + 100·(x₁ − x₀²)², in float64. Its valley is x₁ = x₀², and its minimum is 0
at (1, 1). The noise is uniform, with the stated standard deviation in each component of the
gradient. The Hessian stays exact, and every recorded cost is noise-free.

runs.csv has a row for each method, noise level, start and seed. With the height d = x₁ − x₀²:

    trough_step      the first step at which d/d_start is 0.05 or less
    overshoot        the largest −d/d_start on the first excursion past the valley floor, or 0
    worst_overshoot  the same over the whole run
    arrival_step     the first step within 0.1 of the minimum
    final_cost       the median cost over the last tenth of the steps

costs.csv has the median over starts and seeds at log-spaced steps. paths.csv has a subsample of the
path from the first start and seed, for the methods in `PATH_METHODS`.
"""

from collections.abc import Callable
from itertools import product

import numpy as np
import pandas as pd
import pytensor
from pytensor.compile import SharedVariable

from reproductions.common.console import track_progress
from reproductions.problems.banana import (
    NOISE_LEVELS,
    NoisyBanana,
    compute_banana_cost,
    preserve_state,
)
from reproductions.storage import measurement
from symbolic import fast_mode
from symbolic.compiler.epochs import build_epoch_function
from symbolic.graph.variables import Updates

# Maps a format string for method labels to a rule and its learning rates.
type RuleGrid = dict[str, tuple[Callable[..., Updates], tuple[float, ...]]]

STEP_COUNT = 5000
SEED_COUNT = 5
DEFAULT_CHF = "chf[lr=0.1]"
FAST_CHF = "chf[lr=1]"
DEFAULT_RMSPROP = "rmsprop[lr=0.001]"
MOMENTUM = "sgd[lr=0.0001,momentum=0.9]"
PATH_METHODS = (DEFAULT_CHF, FAST_CHF, DEFAULT_RMSPROP, MOMENTUM, "adam[lr=0.1]")

_METHOD_COLUMNS = {"method": "str", "noise": "float64"}
_METRICS = ["trough_step", "overshoot", "worst_overshoot", "arrival_step", "final_cost"]
COLUMNS = {
    "runs": {
        **_METHOD_COLUMNS,
        "start": "int64",
        "seed": "int64",
        **dict.fromkeys(_METRICS, "float64"),
    },
    "costs": {**_METHOD_COLUMNS, "step": "int64", "cost": "float64"},
    "paths": {**_METHOD_COLUMNS, "step": "int64", "x0": "float64", "x1": "float64"},
}


def build_updates(grid: RuleGrid) -> tuple[NoisyBanana, SharedVariable, dict[str, Updates]]:
    """Return the problem, the shared learning rate, and the updates of each rule in `grid`."""
    problem = NoisyBanana()
    lr = pytensor.shared(0.0, name="lr")
    updates = {label: rule(problem.cost, problem.x, lr=lr) for label, (rule, _) in grid.items()}
    return problem, lr, updates


def compile_path_function(problem: NoisyBanana, updates: Updates) -> Callable[[int], np.ndarray]:
    """Return a function that takes n steps, returns the point before each, and resets the state."""
    step = pytensor.function([], problem.x, updates=updates, mode=fast_mode())
    take_steps = build_epoch_function(step)

    def compute_path(step_count: int) -> np.ndarray:
        with preserve_state(updates):
            return np.array(take_steps([()] * step_count))

    return compute_path


@np.errstate(all="ignore")
def compute_path_costs(path: np.ndarray) -> np.ndarray:
    """Return the cost at each point of `path`, with infinity for NaN."""
    return np.fmin(compute_banana_cost(path.T), np.inf)


@np.errstate(all="ignore")
def compute_path_metrics(path: np.ndarray) -> dict[str, float]:
    """Return the metrics of runs.csv, given the points before each step and after the last."""
    height = path[:, 1] - path[:, 0] ** 2
    overshoot = np.fmin(-height / height[0], np.inf)  # −1 at the start, and 0 on the valley floor
    has_crossed = np.maximum.accumulate(overshoot > 0)
    has_returned = np.maximum.accumulate(has_crossed & (overshoot <= 0))
    return {
        "trough_step": _find_first_step(overshoot >= -0.05),
        "overshoot": overshoot[has_crossed & ~has_returned].max(initial=0),
        "worst_overshoot": overshoot[has_crossed].max(initial=0),
        "arrival_step": _find_first_step(np.hypot(*(path - 1).T) < 0.1),
        "final_cost": float(np.median(compute_path_costs(path)[-max(1, len(path) // 10) :])),
    }


def _find_first_step(flags: np.ndarray) -> float:
    return float(flags.argmax()) if flags.any() else np.inf


@np.errstate(all="ignore")
def select_path_steps(path: np.ndarray) -> np.ndarray:
    """Return the steps to store: 70 evenly spaced by arc length, and 40 log-spaced by step."""
    path = path[np.isfinite(compute_path_costs(path))]
    arc_lengths = np.append(0, np.hypot(*np.diff(path, axis=0).T).cumsum())
    evenly_spaced = np.searchsorted(arc_lengths, np.linspace(0, arc_lengths[-1], 70))
    log_spaced = np.geomspace(1, len(path), 40).round().astype(int) - 1
    return np.union1d(evenly_spaced, log_spaced)


def compute_tables(step_count: int, seed_count: int, grid: RuleGrid) -> measurement.Tables:
    """Run each method in `grid` from every start, at every noise level."""
    problem, lr, updates = build_updates(grid)
    cost_steps = np.unique(np.geomspace(1, step_count, 36).round().astype(int))
    rows: dict[str, list[object]] = {name: [] for name in COLUMNS}
    for label, (_, learning_rates) in track_progress(list(grid.items()), "Minimising"):
        compute_path = compile_path_function(problem, updates[label])
        for learning_rate, noise in product(learning_rates, NOISE_LEVELS):
            method = label.format(learning_rate)
            lr.set_value(learning_rate)
            curves = []
            for run in problem.iterate_runs(noise, seed_count):
                path = compute_path(step_count + 1)
                rows["runs"].append({"method": method, **run, **compute_path_metrics(path)})
                curves.append(compute_path_costs(path)[cost_steps])
                if method in PATH_METHODS and run["start"] == run["seed"] == 0:
                    rows["paths"] += [(method, noise, t, *path[t]) for t in select_path_steps(path)]
            medians = zip(cost_steps, np.median(curves, axis=0), strict=True)
            rows["costs"] += [(method, noise, t, cost) for t, cost in medians]
    return {name: pd.DataFrame(rows[name], columns=list(COLUMNS[name])) for name in COLUMNS}
