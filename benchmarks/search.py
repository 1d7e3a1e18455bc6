"""Does a search of 16 trials find as good a learning rate as a 16-point grid, in fewer epochs?

Usage: python benchmarks/search.py OUTPUT_DIRECTORY

Both cover five decades on seed 0, and select by validation cost. The two selected settings then
train on other seeds. The search is within noise if its mean cost there exceeds the grid's by at
most twice the standard deviation of the grid's. Repeating the command resumes it.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from reproductions.analysis.selection import rank_labels
from reproductions.problems.small_models import MODELS
from reproductions.sweep import Problem, compare

POINT_COUNT = 16
EPOCHS = 20
SEED_COUNT = 5
LR_RANGES = {"rmsprop": (1e-5, 1), "adam": (1e-5, 1), "chf": (1e-4, 10)}
MODEL_SIZES = {
    "lstm": {"batch": 32, "length": 16, "width": 32, "vocabulary": 32},
    "vae": {"batch": 64, "width": 32, "latent": 8},
}


def build_model(name: str, seed: int) -> Problem:
    return MODELS[name](**MODEL_SIZES[name], steps=50, seed=seed)


def compare_with_grid(
    rule: str, build_problem: Callable[[int], Problem], directory: Path
) -> dict[str, object]:
    """Return the best trial of the grid and of the search, and their costs on the other seeds."""
    train = partial(compare, problem=build_problem, epochs=EPOCHS)
    low, high = LR_RANGES[rule]
    rates = [float(f"{rate:.2g}") for rate in np.geomspace(low, high, POINT_COUNT)]
    grid = train([(rule, {"lr": rates})], out=directory / "grid")
    search = train([f"{rule}[lr={low}..{high}]"], out=directory / "search", trials=POINT_COUNT)

    labels = [rank_labels(rows, EPOCHS)[0] for rows in (grid, search)]
    repeats = train(labels, out=directory / "seeds", seed=1, seeds=SEED_COUNT)
    last_rows = repeats.groupby(["method", "seed"]).tail(1).set_index("method")
    costs = last_rows["validation_cost"].fillna(np.inf)
    grid_costs, search_costs = (costs[label] for label in labels)
    return {
        "grid's best": labels[0],
        "search's best": labels[1],
        "grid's cost": grid_costs.mean(),
        "standard deviation": grid_costs.std(),
        "search's cost": search_costs.mean(),
        "within noise": search_costs.mean() - grid_costs.mean() <= 2 * grid_costs.std(),
        "grid's epochs": len(grid),
        "search's epochs": len(search),
    }


def main(output_directory: Path) -> None:
    rows = {
        (model, rule): compare_with_grid(
            rule, partial(build_model, model), output_directory / model / rule
        )
        for model in MODEL_SIZES
        for rule in LR_RANGES
    }
    print(pd.DataFrame.from_dict(rows, orient="index").to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
