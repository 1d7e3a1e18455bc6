"""Does CHF's cost alternate between plateaus and drops, and do they indicate turns into valleys?

CHF, as printed in the post, trains the post's network without dropout. stairs.csv has a row for
each seed and each epoch from the second:

    cost    the epoch's mean cost
    fall    its relative decrease from the previous epoch's
    mem     the memory at the end of the epoch
    newton  the length of the full Newton step along the mean gradient, at the epoch's last step
    step    newton/mem, which is the length of CHF's step
    turn    the angle, in degrees, between the weight changes of this epoch and the previous one
"""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator, NullFormatter

from plots.style import escape_text, figure
from reproductions.data import load
from reproductions.experiments.claim import Claim, Origin, format_number, format_percent
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.experiments.sweeps import EARLY_EPOCH, SweepSizes
from reproductions.experiments.training import NetworkRunner, build_training_step, compare_vectors
from reproductions.problems.network import Network
from reproductions.problems.problem import concatenate_flat
from reproductions.storage import measurement
from reproductions.storage.checkpoint import State

NAME = "stairs"
COLUMNS = {
    "seed": "int64",
    "epoch": "int64",
    **dict.fromkeys(["cost", "fall", "mem", "newton", "step", "turn"], "float64"),
}


def iterate_states(
    runner: NetworkRunner, seed: int, epoch_count: int
) -> Iterator[tuple[float, State]]:
    """Yield NaN with CHF's initial state, and then the cost and the state after each epoch."""
    trainer = runner.start_run("chf", runner.build_problem(seed))
    yield np.nan, trainer.get_state()
    for cost in runner.iterate_epochs(trainer, epoch_count):
        yield cost, trainer.get_state()


def _concatenate_state(state: State, prefix: str) -> np.ndarray:
    """Return the arrays whose names start with `prefix` as one float64 vector."""
    arrays = [state[name] for name in sorted(state) if name.startswith(prefix)]
    return concatenate_flat(arrays, "float64")


def compute_epoch_metrics(states: Iterable[tuple[float, State]]) -> Iterator[dict[str, float]]:
    """Yield the columns of stairs.csv, except the seed, given the output of `iterate_states`."""
    costs: deque[float] = deque(maxlen=2)
    weights: deque[np.ndarray] = deque(maxlen=3)
    for epoch, (cost, state) in enumerate(states):
        costs.append(cost)
        weights.append(_concatenate_state(state, "w"))
        if epoch < 2:
            continue
        mem = float(state["mem"])
        # Undo the second decay of the averages, which is by about 1 − 1/mem.
        mG = _concatenate_state(state, "mG[") / (1 - 1 / mem)
        mHg = _concatenate_state(state, "mHg[") / (1 - 1 / mem)
        newton = np.linalg.norm(mG) * (mG @ mG) / (abs(mG @ mHg) + 1e-8)
        previous_change, change = np.diff(weights, axis=0)
        yield {
            "epoch": epoch,
            "cost": cost,
            "fall": 1 - cost / costs[0],
            "mem": mem,
            "newton": newton,
            "step": newton / mem,
            "turn": compare_vectors(change, previous_change)["angle"],
        }


def compute_tables(network: Network, seed_count: int, epoch_count: int) -> measurement.Tables:
    runner = NetworkRunner(network)
    rows = []
    for seed in range(seed_count):
        for metrics in compute_epoch_metrics(iterate_states(runner, seed, epoch_count)):
            rows.append({"seed": seed, **metrics})
    return {NAME: pd.DataFrame(rows)}


def run_measurement(
    directory: Path,
    data: Path | None,
    quick: bool,
    seeds: int,
    epochs: int,
    label: str | None = None,
) -> None:
    """Compute the table and store it in `directory`, unless it is up to date."""
    network = Network(load(data, quick, label=label))
    settings = {"seeds": seeds, "epochs": epochs} | network.settings
    graphs = [build_training_step("chf", network, seed).list_graphs() for seed in range(seeds)]
    measurement.measure_if_needed(
        directory, NAME, settings, graphs, lambda: compute_tables(network, seeds, epochs)
    )


def run_at_main_sweep_size(
    directory: Path, data: Path | None, quick: bool, label: str | None
) -> None:
    """Call `run_measurement` with the seeds and epochs of the main sweep."""
    sizes = SweepSizes(quick)
    run_measurement(directory, data, quick, sizes.seed_count, sizes.long_epochs, label)


def read_table(directory: Path) -> pd.DataFrame:
    return measurement.read_table(directory, NAME, COLUMNS)


_AXIS_LABELS = {
    "cost": "Training cost",
    "mem": "Memory (steps)",
    "step": "Step length",
    "turn": "Turn (degrees)",
}
_SEED_STYLES = [
    {"color": "#D55E00", "linestyle": "-"},
    {"color": "#0072B2", "linestyle": (0, (4, 1.2))},
    {"color": "#333333", "linestyle": (0, (1, 1))},
]


def draw_figures(directory: Path, output_directory: Path) -> list[Path]:
    """Draw a line for each seed against the epoch, since a median would smooth out the drops."""
    table = read_table(directory)
    data_name = measurement.read_settings(directory)["data"]
    with figure(output_directory / "chf-stairs", (8.0, 7.2)) as fig:
        panels = fig.subplots(len(_AXIS_LABELS), sharex=True)
        for axes, (column, axis_label) in zip(panels, _AXIS_LABELS.items(), strict=True):
            for seed, rows in table.groupby("seed"):
                style = _SEED_STYLES[seed % len(_SEED_STYLES)]
                axes.plot(rows["epoch"], rows[column], linewidth=1.2, label=f"seed {seed}", **style)
            axes.set(ylabel=axis_label, yscale="linear" if column == "turn" else "log")
        for axes, tick_multiples in (panels[0], (1, 2, 3, 5)), (panels[1], (1, 3)):
            axes.yaxis.set_major_locator(LogLocator(subs=tick_multiples))
            axes.yaxis.set_major_formatter("{x:,g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
        panels[0].legend(ncols=3)
        panels[-1].set(xlabel="Epoch", ylim=(0, None))
        fig.suptitle(escape_text(f"CHF as printed, on {data_name} without dropout"), size=11)
    return [output_directory / "chf-stairs.png"]


def _find_drops(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """Return the rows after the early epochs, and whether each is in its seed's steepest fifth."""
    rows = table[table["epoch"] > min(EARLY_EPOCH, table["epoch"].max() // 2)]
    return rows, rows.groupby("seed")["fall"].rank(pct=True) > 0.8


def evaluate_plateaus(table: pd.DataFrame) -> Claim:
    rows, is_drop = _find_drops(table)
    log_decreases = -np.log1p(-rows["fall"].clip(lower=0))
    totals = log_decreases.groupby(rows["seed"]).sum()
    fractions = (log_decreases * is_drop).groupby(rows["seed"]).sum() / totals
    return Claim(
        statement="CHF's cost alternates between plateaus and drops",
        test="For each seed, without dropout and after the early epochs, the steepest fifth of the "
        "epochs account for over half of the decrease in the logarithm of the cost.",
        outcomes=fractions > 0.5,
        finding=f"The steepest fifth of its epochs account for {format_percent(fractions.median())}"
        " of the decrease.",
        table=fractions.map(format_percent).to_frame("decrease in the steepest fifth"),
        seed_count=len(fractions),
        figure_name="chf-stairs",
    )


def evaluate_turns(table: pd.DataFrame) -> Claim:
    rows, is_drop = _find_drops(table)
    follows_drop = is_drop.groupby(rows["seed"]).shift(fill_value=False)
    phases = np.select([is_drop, follows_drop], ["drop", "end of a drop"], "plateau")
    medians = rows.assign(phase=phases).groupby(["phase", "seed"]).median()
    turns = medians["turn"].unstack("phase").reindex(columns=["drop", "end of a drop", "plateau"])
    drop_turn, end_turn, plateau_turn = map(format_number, turns.median())
    labels = {"turn": "turn, in degrees", "mem": "mem", "step": "step length"}
    return Claim(
        statement="CHF's plateaus and drops indicate turns into valleys",
        origin=Origin.CONJECTURE,
        test="A drop is an epoch in the steepest fifth, the end of a drop is the epoch after one, "
        "and the other epochs are plateaus. For each seed, after the early epochs, the path of the "
        "weights turns most at the end of a drop.",
        outcomes=(turns["end of a drop"] > turns["drop"])
        & (turns["end of a drop"] > turns["plateau"]),
        finding=f"The path turns by {end_turn}° at the end of a drop, {drop_turn}° during one, and "
        f"{plateau_turn}° on a plateau.",
        table=medians.groupby("phase").median()[list(labels)].rename(columns=labels),
        seed_count=table["seed"].nunique(),
        figure_name="chf-stairs",
    )


EXPERIMENT = Experiment(
    measurement=Measurement(NAME, run_at_main_sweep_size, draw_figures),
    claims=[
        lambda results: evaluate_plateaus(results.read(read_table, NAME)),
        lambda results: evaluate_turns(results.read(read_table, NAME)),
    ],
)
