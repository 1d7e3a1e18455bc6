"""Does RMSprop work because all parameters have the same scale?

In a narrow version of the post's network, the first layer's initial weights are multiplied by c and
the second's are divided by c. Rectifiers are positively homogeneous, so the network computes the
same function, bit for bit when c is a power of two. There is no dropout. rescaled.csv has a row for
each run:

    lr    the learning rate, or 0 for the rule's default
    cost  the mean cost in the last epoch
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from fractions import Fraction
from itertools import product
from pathlib import Path

import pandas as pd

from plots.clipped_costs import MAX_COST, format_cost_caption, label_clipped_cost_axis
from plots.style import figure, get_line_style
from reproductions.data import load
from reproductions.experiments.claim import Claim, Origin, format_number
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.experiments.training import (
    NetworkRunner,
    build_narrow_network,
    list_cache_key_parts,
)
from reproductions.problems.network import Network
from reproductions.problems.problem import Problem
from reproductions.storage import measurement
from symbolic.graph.variables import as_list

NAME = "rescaled"
COLUMNS = {"rule": "str", "lr": "float64", "c": "float64", "seed": "int64", "cost": "float64"}
TUNED_RULES = ("rmsprop", "sgd")
HIDDEN_SIZES = (64, 64)


@dataclass(frozen=True)
class RescalingConfig:
    seeds: int = 3
    epochs: int = 3
    factors: tuple[float, ...] = (1 / 64, 1 / 16, 1 / 4, 1, 4, 16, 64)
    rules: tuple[str, ...] = (*TUNED_RULES, "chf", "chf2", "23mem", "smorms3", "adam", "nofuss")
    rates: tuple[float, ...] = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1)


QUICK_CONFIG = RescalingConfig(
    seeds=1, factors=(1 / 64, 1, 64), rules=TUNED_RULES, rates=(1e-3, 0.1)
)


def rescale_layers(problem: Problem, c: float) -> None:
    """Multiply the first layer of `problem` by `c` and divide the second by `c`, in place."""
    first, second, *_ = as_list(problem.params)
    first.set_value(first.get_value() * c)
    second.set_value(second.get_value() * (1 / c))


def compute_tables(network: Network, config: RescalingConfig) -> measurement.Tables:
    runner = NetworkRunner(network)
    methods = [*product(config.rules, [0.0]), *product(TUNED_RULES, config.rates)]
    rows = []
    for (rule, lr), c, seed in product(methods, config.factors, range(config.seeds)):
        problem = runner.build_problem(seed)
        rescale_layers(problem, c)
        spec = f"{rule}[lr={lr}]" if lr else rule
        rows.append((rule, lr, c, seed, runner.compute_final_cost(spec, problem, config.epochs)))
    return {NAME: pd.DataFrame(rows, columns=list(COLUMNS))}


def run_measurement(
    directory: Path, data: Path | None = None, quick: bool = False, label: str | None = None
) -> None:
    """Compute the table and store it in `directory`, unless it is up to date."""
    config = QUICK_CONFIG if quick else RescalingConfig()
    network = build_narrow_network(load(data, quick, label=label), HIDDEN_SIZES)
    settings = asdict(config) | network.settings
    graphs = list_cache_key_parts(config.rules, network)
    measurement.measure_if_needed(
        directory, NAME, settings, graphs, lambda: compute_tables(network, config)
    )


def read_table(directory: Path) -> pd.DataFrame:
    return measurement.read_table(directory, NAME, COLUMNS)


def _compute_medians(runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the median costs at the default and at the best lr, by c (rows) and rule (columns)."""
    medians = runs.groupby(["c", "rule", "lr"])["cost"].median()
    default_costs = medians.xs(0.0, level="lr").unstack()
    tuned_costs = medians.drop(0.0, level="lr").groupby(["c", "rule"]).min().unstack()
    return default_costs, tuned_costs


def _format_factor(c: float) -> str:
    """Format `c` as an integer or a fraction, such as 1/64."""
    return str(Fraction(c).limit_denominator(1000))


def draw_figures(directory: Path, output_directory: Path) -> list[Path]:
    """Draw each rule's cost against c, at its defaults and at the best learning rate."""
    tables = _compute_medians(read_table(directory))
    settings = measurement.read_settings(directory)
    titles = "Each rule at its defaults", "With the best learning rate for each c"
    with figure(output_directory / "rescaled", (9.0, 4.4)) as fig:
        panels = fig.subplots(1, 2, sharex=True, sharey=True)
        for axes, costs, title in zip(panels, tables, titles, strict=True):
            for rule in costs:
                axes.loglog(costs[rule].clip(upper=MAX_COST), label=rule, **get_line_style(rule))
            axes.set_xticks(costs.index, map(_format_factor, costs.index))
            axes.set(title=title, xlabel="c: the first layer × c, and the second ÷ c")
            axes.minorticks_off()
        label_clipped_cost_axis(panels[0])
        fig.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
        widths = "-".join(map(str, settings["hidden"]))
        title = f"The same initial function at several scales, with hidden layers of {widths}"
        caption = format_cost_caption(settings["epochs"], settings["data"], settings["seeds"])
        fig.suptitle(f"{title}\n{caption}", size=11)
    return [output_directory / "rescaled.png"]


def evaluate_rescaling(runs: pd.DataFrame) -> Iterator[Claim]:
    setup = (
        "A narrow version of the post's network trains for a few epochs, without dropout. Its "
        "first layer is multiplied by c and its second is divided by c, which leaves its function "
        "unchanged."
    )
    seed_count = runs["seed"].nunique()
    default_costs, tuned_costs = _compute_medians(runs)

    costs = pd.DataFrame(
        {"default lr": default_costs["rmsprop"], "best lr": tuned_costs["rmsprop"]}
    )
    ratios = costs.loc[[costs.index.min(), costs.index.max()]] / costs.loc[1.0]
    yield Claim(
        statement="RMSprop works because all parameters have the same scale",
        origin=Origin.CONJECTURE,
        test=f"{setup} At the smallest c and at the largest, RMSprop's cost is at least twice that "
        "at c = 1, both at its default learning rate and at the best for each c.",
        outcomes=(ratios >= 2).stack(),
        finding="Rescaling two layers multiplies its cost by up to "
        f"{format_number(ratios['default lr'].max())}, or by up to "
        f"{format_number(ratios['best lr'].max())} with a retuned learning rate.",
        table=costs.add_prefix("cost at the ").rename(_format_factor),
        seed_count=seed_count,
        figure_name="rescaled",
    )

    is_extreme = (tuned_costs.index <= 1 / 16) | (tuned_costs.index >= 16)
    ratios = (tuned_costs / tuned_costs.loc[1.0])[is_extreme]
    yield Claim(
        statement="It is harder to design an architecture for plain SGD than for RMSprop",
        test=f"{setup} Each rule has its best learning rate for each c. At each c that differs "
        "from 1 by a factor of 16 or more, SGD's cost has increased by the larger factor.",
        outcomes=ratios["sgd"] > ratios["rmsprop"],
        finding="With retuned learning rates, rescaling multiplies SGD's cost by up to "
        f"{format_number(ratios['sgd'].max())}, and RMSprop's by up to "
        f"{format_number(ratios['rmsprop'].max())}.",
        table=tuned_costs.add_prefix("cost of ").rename(_format_factor),
        seed_count=seed_count,
        figure_name="rescaled",
    )

    max_ratios = default_costs.max() / default_costs.loc[1.0]
    rule = max_ratios.idxmin()
    yield Claim(
        statement="Some rule is insensitive to the parameters' scales",
        origin=Origin.ADDED,
        test=f"{setup} At its defaults, one rule's cost stays within twice its cost at c = 1.",
        outcomes=[max_ratios.min() <= 2],
        finding=f"The least affected is {rule}, whose cost is "
        f"{format_number(default_costs.loc[1.0, rule])} before rescaling and "
        f"{format_number(default_costs[rule].max())} at its worst.",
        table=default_costs.rename(_format_factor),
        seed_count=seed_count,
        figure_name="rescaled",
    )


EXPERIMENT = Experiment(
    measurement=Measurement(NAME, run_measurement, draw_figures),
    claims=[lambda results: evaluate_rescaling(results.read(read_table, NAME))],
)
