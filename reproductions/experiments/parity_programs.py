"""Does Bop's lead hold on other Boolean programs, and does another rule rescue the relaxation?

Each method has a grid of six configurations, which includes its default. For each program and k,
the best one on the tuning seeds is run again on other seeds, and only those runs decide a claim.
points.csv has a row for each configuration that was run:

    is_tuning      whether its seeds are the tuning seeds
    runs, solved   the number of seeds, and of those that were solved
    median_epochs  the median epoch count of the solved runs, or inf if there are none
"""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from plots.style import figure, get_line_style
from reproductions.chain.batch import start_batch
from reproductions.chain.programs import load_program
from reproductions.chain.run_graph import Task
from reproductions.experiments.claim import Claim, Origin, format_number, format_percent
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.methods.specs import Method, parse_methods
from reproductions.storage import measurement

NAME = "programs"
FIGURE_NAME = "parity-programs"
PROGRAM_TITLES = {"chain": "parity chain", "3sat": "planted 3-SAT", "automaton": "automaton"}
METHOD_TITLES = {
    "bop": "Bop",
    "ste": "STE",
    "gumbel": "Gumbel-softmax",
    "relaxed": "Relaxation, Adam",
    "relaxed+rmsprop": "Relaxation, RMSprop",
    "relaxed+chf": "Relaxation, CHF",
}
LEARNING_RATES = "lr=0.0001,0.001,0.01,0.1,1,10"
# A wrong output changes Bop's m by (1 − γ)/ε. For a long and a short memory, τ is 0.001, 1.5 and
# 10 times that increment.
BOP_GRID = ["bop[gamma=0.99999,tau=0.1,150,1000]", "bop[gamma=0.99,tau=100,1.5e5,1e6]"]
COLUMNS = {
    "program": "str",
    "k": "int64",
    "method": "str",
    "configuration": "str",
    "is_tuning": "bool",
    "runs": "int64",
    "solved": "int64",
    "median_epochs": "float64",
}


@dataclass(frozen=True)
class ProgramsConfig:
    sizes: tuple[int, ...] = (8, 16, 32, 64)
    epochs: int = 5000
    tuning_seeds: int = 10
    seeds: int = 50


QUICK_CONFIG = ProgramsConfig(sizes=(8,), epochs=200, tuning_seeds=2, seeds=4)


def list_configurations(method_name: str) -> list[Method]:
    specs = BOP_GRID if method_name == "bop" else [f"{method_name}[{LEARNING_RATES}]"]
    return parse_methods(specs, is_boolean=True)


def _run_seeds(method: Method, task: Task, seeds: range) -> pd.DataFrame:
    batch = start_batch(method, task, seeds)
    batch.advance(task.max_epochs)
    return batch.get_results()


def select_configuration(runs_by_label: dict[str, pd.DataFrame]) -> str:
    """Return the label with the most solved runs, then the fewest epochs and wrong outputs."""

    def get_sort_key(label: str) -> tuple[int, int, int]:
        runs = runs_by_label[label]
        return -runs["solved"].sum(), runs["epochs"][runs["solved"]].sum(), runs["wrong"].sum()

    return min(runs_by_label, key=get_sort_key)


def _summarize_runs(runs: pd.DataFrame) -> tuple[int, int, float]:
    """Return the last three of COLUMNS."""
    epochs = runs["epochs"][runs["solved"]]
    return len(runs), len(epochs), epochs.median() if len(epochs) else np.inf


def compute_tables(config: ProgramsConfig) -> measurement.Tables:
    seeds = range(config.seeds)
    tuning_seeds = range(config.seeds, config.seeds + config.tuning_seeds)
    rows = []
    for program, name, k in itertools.product(PROGRAM_TITLES, METHOD_TITLES, config.sizes):
        task = Task(load_program(program), k, config.epochs)
        methods = {method.label: method for method in list_configurations(name)}
        tuning_runs = {label: _run_seeds(methods[label], task, tuning_seeds) for label in methods}
        for label, runs in tuning_runs.items():
            rows.append((program, k, name, label, True, *_summarize_runs(runs)))
        best_label = select_configuration(tuning_runs)
        runs = _run_seeds(methods[best_label], task, seeds)
        rows.append((program, k, name, best_label, False, *_summarize_runs(runs)))
    return {"points": pd.DataFrame(rows, columns=list(COLUMNS))}


def run_measurement(directory: Path, quick: bool = False) -> None:
    """Compute the table and store it in `directory`, unless it is up to date."""
    config = QUICK_CONFIG if quick else ProgramsConfig()
    keys = []
    for program, name in itertools.product(PROGRAM_TITLES, METHOD_TITLES):
        task = Task(load_program(program), config.sizes[0], config.epochs)
        keys.append(start_batch(list_configurations(name)[0], task, [0]).compute_key().to_json())
    settings = asdict(config) | {"quick": quick}
    measurement.measure_if_needed(directory, NAME, settings, keys, lambda: compute_tables(config))


def read_points(directory: Path) -> pd.DataFrame:
    """Return the rows of the selected configurations, with `rate` and `max_epochs`."""
    points = measurement.read_table(directory, "points", COLUMNS)
    points = points[~points["is_tuning"]]
    max_epochs = measurement.read_settings(directory)["epochs"]
    return points.assign(rate=points["solved"] / points["runs"], max_epochs=max_epochs)


def draw_figures(directory: Path, output_directory: Path) -> list[Path]:
    """Draw each method's success rate and epochs against k, with a column for each program."""
    points = read_points(directory)
    seed_count, max_epochs = points[["runs", "max_epochs"]].min()
    with figure(output_directory / FIGURE_NAME, (10.0, 6.4)) as fig:
        panels = fig.subplots(2, len(PROGRAM_TITLES), sharex=True, sharey="row")
        for (rate_axes, epoch_axes), program in zip(panels.T, PROGRAM_TITLES, strict=True):
            for method, rows in points[points["program"] == program].groupby("method", sort=False):
                style = get_line_style(str(method).removeprefix("relaxed+"))
                rate_axes.plot(rows["k"], 100 * rows["rate"], label=METHOD_TITLES[method], **style)
                epoch_axes.plot(rows["k"], rows["median_epochs"].clip(lower=1), **style)
            rate_axes.set_title(PROGRAM_TITLES[program])
            epoch_axes.set_xscale("log", base=2)
            epoch_axes.set(xlabel="k", yscale="log")
            epoch_axes.xaxis.set_major_formatter("{x:,.0f}")
        panels[0, 0].set_ylabel(f"% of {seed_count} seeds solved\nby epoch {max_epochs:,}")
        panels[1, 0].set_ylabel("median epochs\nof the solved runs")
        fig.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
        fig.suptitle("Each method at the best of its six configurations for that program and k")
    return [output_directory / f"{FIGURE_NAME}.png"]


def has_lead(method: pd.Series, competitor: pd.Series) -> bool:
    """Return whether `method` solves far more runs, or about as many in far fewer epochs."""
    difference = round(method["rate"] - competitor["rate"], 6)
    is_faster = 2 * method["median_epochs"] <= competitor["median_epochs"]
    return difference >= 0.2 or (difference >= -0.05 and method["rate"] > 0 and is_faster)


def _format_points(points: pd.DataFrame) -> pd.DataFrame:
    columns = {"solved": points["rate"].map(format_percent), "epochs": points["median_epochs"]}
    return points[["configuration"]].assign(**columns)


def evaluate_programs(points: pd.DataFrame) -> Iterator[Claim]:
    k = points["k"].max()
    points = points[points["k"] == k].set_index(["program", "method"])
    seed_count = points["runs"].min()
    tuning = (
        f"A run has {points['max_epochs'].min():,} epochs. Each method has the best of six "
        "configurations, selected on other seeds."
    )

    competitors = ["ste", "gumbel", "relaxed"]
    outcomes, clauses = [], []
    for program in "3sat", "automaton":
        rows = points.loc[program]
        bop = rows.loc["bop"]
        outcomes.append(all(has_lead(bop, rows.loc[name]) for name in competitors))
        clauses.append(
            f"{format_percent(bop['rate'])} of runs on the {PROGRAM_TITLES[program]}, against "
            f"{format_percent(rows.loc[competitors, 'rate'].max())}"
        )
    yield Claim(
        statement="Bop's lead holds on other Boolean programs",
        origin=Origin.ADDED,
        test=f"On a planted 3-SAT and on an automaton, at k = {k}, Bop leads each of the post's "
        "other three methods. It leads a method if it solves 20 percentage points more runs, or "
        f"at most 5 points fewer in at most half the median epochs. {tuning}",
        outcomes=outcomes,
        finding=f"Bop solves {clauses[0]} for the next best method, and {clauses[1]}.",
        table=_format_points(points.query("method in @competitors or method == 'bop'")),
        seed_count=seed_count,
        figure_name=FIGURE_NAME,
    )

    rows = points.loc["chain"].loc[["relaxed", "relaxed+rmsprop", "relaxed+chf"]]
    adam_rate, rmsprop_rate, chf_rate = rows["rate"]
    yield Claim(
        statement="RMSprop and CHF escape the relaxation's local minima",
        origin=Origin.ADDED,
        test=f"On the relaxed chain at k = {k}, each solves at least half of the runs, and 20 "
        f"percentage points more than Adam. {tuning}",
        outcomes=[
            rate >= 0.5 and round(rate - adam_rate, 6) >= 0.2 for rate in (rmsprop_rate, chf_rate)
        ],
        finding=f"At k = {format_number(k)}, RMSprop solves {format_percent(rmsprop_rate)} of "
        f"relaxed chains and CHF {format_percent(chf_rate)}, against Adam's "
        f"{format_percent(adam_rate)}.",
        table=_format_points(rows),
        seed_count=seed_count,
        figure_name=FIGURE_NAME,
    )


EXPERIMENT = Experiment(
    measurement=Measurement(
        NAME, lambda directory, data, quick, label: run_measurement(directory, quick), draw_figures
    ),
    claims=[lambda results: evaluate_programs(results.read(read_points, NAME))],
)
