"""How well does each method of Lu's post solve the parity chain?

The measurement and the figures are those of `descent parity-table`, in chain/table.py. An epoch
count is the median over the solved runs.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from reproductions.chain import table as parity_table
from reproductions.experiments.claim import (
    Claim,
    Origin,
    format_count,
    format_number,
    format_percent,
)
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.experiments.sweeps import count_decades_near_best

NAME = "parity"


def read_summary(directory: Path) -> pd.DataFrame:
    """Return a row for each point of each study, with its success rate and its median epochs."""
    return parity_table.summarize(parity_table.read(directory))


def _select_default_points(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the points with the post's hyperparameters, indexed by method and k."""
    return summary[summary["study"] == "rates"].set_index(["method", "k"])


def evaluate_relaxations(summary: pd.DataFrame) -> Iterator[Claim]:
    points = _select_default_points(summary)
    for method, name in {"relaxed": "The relaxation", "gumbel": "Gumbel-softmax"}.items():
        success_rates = points.loc[method, "rate"]
        yield Claim(
            statement=f"{name} fails",
            test="It solves under 10% of chains at k = 128.",
            outcomes=[success_rates[128] < 0.1],
            finding=f"It solves {format_percent(success_rates[128])} of chains at k = 128.",
            table=success_rates.map(format_percent).to_frame("solved").T.rename_axis("k"),
            seed_count=points.loc[("relaxed", 128), "runs"],
            figure_name="parity-rates",
        )


def evaluate_discrete_methods(summary: pd.DataFrame) -> Claim:
    points = _select_default_points(summary).xs(128, level="k")
    success_rates = points["rate"]
    relaxation_rate = success_rates[["relaxed", "gumbel"]].max()
    return Claim(
        statement="A method that avoids undecided variables can learn the chain",
        origin=Origin.CONJECTURE,
        test="At k = 128, STE and Bop each solve more chains than either relaxation, by 20 "
        "percentage points.",
        outcomes=success_rates[["ste", "bop"]] >= relaxation_rate + 0.2,
        finding=f"STE solves {format_percent(success_rates['ste'])} of long chains and Bop "
        f"{format_percent(success_rates['bop'])}, against {format_percent(relaxation_rate)} for "
        "the better relaxation.",
        table=success_rates.map(format_percent).to_frame("solved at k = 128"),
        seed_count=points.loc["relaxed", "runs"],
        figure_name="parity-rates",
    )


def evaluate_ste_and_bop(summary: pd.DataFrame, runs: pd.DataFrame) -> Iterator[Claim]:
    points = _select_default_points(summary)
    ste = points.loc[("ste", 128)]
    bop = points.loc[("bop", 128)]

    ste_runs = runs.query("study == 'rates' and method == 'ste' and k == 128")
    early_success_rate = (ste_runs["solved"] & (ste_runs["epochs"] <= 4000)).mean()
    rows = {
        "epochs, when solved": format_number(ste["median_epochs"]),
        "solved by epoch 4,000": format_percent(early_success_rate),
        f"solved by epoch {ste['max_epochs']:,}": format_percent(ste["rate"]),
    }
    yield Claim(
        statement="STE solves k = 128 in about 2,000 epochs",
        test="The median of the solved runs is within a factor of 1.5 of that, and most runs are "
        "solved by epoch 4,000.",
        outcomes=[2000 / 1.5 <= ste["median_epochs"] <= 2000 * 1.5, early_success_rate > 0.5],
        finding=f"It solves {format_percent(ste['rate'])} of chains, and those take "
        f"{format_number(ste['median_epochs'])} epochs.",
        table=pd.Series(rows).to_frame("ste"),
        seed_count=ste["runs"],
        figure_name="parity-rates",
    )

    pair = points.xs(128, level="k").loc[["ste", "bop"]]
    flips = pair["flips_per_variable"]
    columns = {
        "flips per bit": flips,
        "epochs in which the errors increase": pair["rise_rate"].map(format_percent),
    }
    yield Claim(
        statement="STE's bits oscillate, so it is less stable than Bop",
        test="At k = 128 it flips each bit twice as often, and its error count increases in more "
        "of its epochs.",
        outcomes=[flips["ste"] > 2 * flips["bop"], ste["rise_rate"] > bop["rise_rate"]],
        finding=f"It flips each bit {format_number(flips['ste'])} times in a run, against Bop's "
        f"{format_number(flips['bop'])}.",
        table=pd.DataFrame(columns),
        seed_count=ste["runs"],
    )

    bop_points = points.loc["bop"].loc[[128, 1024]]
    epochs = bop_points["median_epochs"]
    success_rates = bop_points["rate"]
    yield Claim(
        statement="Bop takes about 100 epochs at k = 128, and 900 at k = 1,024",
        test="Every run is solved, and the median is within 25% of that.",
        outcomes=(success_rates == 1) & ((epochs / [100, 900] - 1).abs() <= 0.25),
        finding=f"It takes {format_number(epochs[128])} and {format_number(epochs[1024])} epochs, "
        f"and solves {format_percent(success_rates.mean())} of those chains.",
        table=pd.DataFrame({"epochs": epochs, "solved": success_rates.map(format_percent)}),
        seed_count=bop["runs"],
        figure_name="parity-rates",
    )


def evaluate_long_chains(summary: pd.DataFrame) -> Claim:
    points = summary.query("study == 'size' and tau == 0.1 and k > 1024").set_index("k")
    success_rates = points["rate"].sort_index()
    failed_lengths = success_rates.index[success_rates < 1]
    if len(failed_lengths):
        finding = f"The shortest chain that it fails to solve has k = {failed_lengths[0]:,}."
    else:
        finding = f"It solves every chain up to k = {success_rates.index[-1]:,}, the longest tried."
    return Claim(
        statement="Bop works beyond k = 1,024",
        origin=Origin.CONJECTURE,
        test="With the post's hyperparameters, every run is solved at each larger k tried.",
        outcomes=success_rates == 1,
        finding=finding,
        table=success_rates.map(format_percent).to_frame("solved").T.rename_axis("k"),
        seed_count=points["runs"].min(),
        figure_name="parity-bop",
    )


def evaluate_threshold(summary: pd.DataFrame) -> Iterator[Claim]:
    points = summary[summary["study"] == "tau"].set_index("tau").sort_index()
    seed_count = points["runs"].min()

    flips = points["flips_per_variable"]
    yield Claim(
        statement="A τ above 0 stops Bop's bits from oscillating",
        test="At k = 128, each bit flips twice as often in a run with τ = 0 as with τ = 0.1.",
        outcomes=[flips[0.0] > 2 * flips[0.1]],
        finding=f"Each bit flips {format_number(flips[0.1])} times in a run at the post's τ, and "
        f"{format_number(flips[0.0])} times with no threshold.",
        table=flips.loc[:0.1].to_frame("flips per bit").T.rename_axis("τ"),
        seed_count=seed_count,
    )

    epochs = points["median_epochs"].loc[:0.1]
    is_slower = epochs.drop(0.1) > 1.1 * epochs[0.1]
    yield Claim(
        statement="A smaller τ is slower",
        test="At k = 128, each τ tried under 0.1 takes 10% more epochs than 0.1 does.",
        outcomes=is_slower,
        finding=f"It is slower at {format_count(is_slower, 'smaller values')}, by a factor of up "
        f"to {format_number(epochs.max() / epochs[0.1])}.",
        table=epochs.to_frame("epochs").T.rename_axis("τ"),
        seed_count=seed_count,
        figure_name="parity-bop",
    )

    bop = points.loc[0.0]
    ste = _select_default_points(summary).loc[("ste", 128)]
    columns = {
        name: [format_number(point["median_epochs"]), format_percent(point["rate"])]
        for name, point in {"bop with τ = 0": bop, "ste": ste}.items()
    }
    yield Claim(
        statement="With τ = 0, Bop behaves like STE",
        test="At k = 128, its epoch count is within a factor of two of STE's, and its success rate "
        "within 20 percentage points.",
        outcomes=[
            0.5 <= bop["median_epochs"] / ste["median_epochs"] <= 2,
            abs(bop["rate"] - ste["rate"]) <= 0.2,
        ],
        finding=f"It solves {format_percent(bop['rate'])} of chains in "
        f"{format_number(bop['median_epochs'])} epochs, and STE solves "
        f"{format_percent(ste['rate'])} in {format_number(ste['median_epochs'])}.",
        table=pd.DataFrame(columns, index=["epochs", "solved"]),
        seed_count=bop["runs"],
    )

    epochs = points["median_epochs"].where(points["rate"] == 1, np.inf).drop(0.0)
    decades = count_decades_near_best(epochs)
    yield Claim(
        statement="Bop's τ needs careful tuning",
        test="At k = 128, it solves every chain within twice its lowest epoch count over less than "
        "2 decades of τ.",
        outcomes=[decades < 2],
        finding=f"It stays within twice its lowest epoch count over {format_number(decades)} "
        "decades of τ.",
        table=epochs.to_frame("epochs to solve every chain").rename_axis("τ"),
        seed_count=seed_count,
        figure_name="parity-bop",
    )


EXPERIMENT = Experiment(
    measurement=Measurement(
        NAME,
        lambda directory, data, quick, label: parity_table.complete(directory, quick),
        parity_table.draw,
    ),
    claims=[
        lambda results: evaluate_relaxations(results.read(read_summary, NAME)),
        lambda results: evaluate_discrete_methods(results.read(read_summary, NAME)),
        lambda results: evaluate_ste_and_bop(
            results.read(read_summary, NAME), results.read(parity_table.read, NAME)
        ),
        lambda results: evaluate_long_chains(results.read(read_summary, NAME)),
        lambda results: evaluate_threshold(results.read(read_summary, NAME)),
    ],
)
