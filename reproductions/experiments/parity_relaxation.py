"""Do the parity chain's relaxations fail because variables stay undecided, with no gradient?

A variable is *undecided* when its probability of being 1 is between 0.4 and 0.6: the post's 50/50.
Its gradient is that of the relaxation's cost with respect to that probability. This is not the
gradient with respect to the logits, which also vanishes at 0 and 1, and it has no Gumbel noise. The
method `even` is the relaxation with every probability initialised to exactly 0.5. runs.csv has a
row for each chain:

    halves           the number of variables that end undecided
    wrong            the number of outputs that end wrong
    wrong_at_halves  the number of those with an undecided input
    first_gradient   the median magnitude of all variables' initial gradients
    last_gradient    the median magnitude of the undecided variables' final gradients, or 0

variables.csv has snapshots of each relaxation's first seed, with every variable's probability of
being 1 (`one`) and its `gradient`.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LinearSegmentedColormap
from scipy.special import softmax

from plots.style import figure
from reproductions.chain.batch import RunBatch, start_batch
from reproductions.chain.programs import load_program
from reproductions.chain.run_graph import Task
from reproductions.experiments.claim import Claim, format_number, format_percent
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.methods.specs import parse_methods
from reproductions.storage import measurement

NAME = "halves"
RELAXATIONS = ("relaxed", "gumbel")
UNDECIDED_RANGE = 0.4, 0.6
COLUMNS = {
    "runs": {
        "method": "str",
        **dict.fromkeys(["seed", "epochs", "halves", "wrong", "wrong_at_halves"], "int64"),
        **dict.fromkeys(["first_gradient", "last_gradient"], "float64"),
    },
    "variables": {
        "method": "str",
        "epoch": "int64",
        "variable": "int64",
        "one": "float64",
        "gradient": "float64",
    },
}


@dataclass(frozen=True)
class RelaxationConfig:
    k: int = 128
    seeds: int = 100
    epochs: int = 20_000
    looks: int = 24  # the number of snapshots, log-spaced from epoch 10


QUICK_CONFIG = RelaxationConfig(k=32, seeds=4, epochs=5000, looks=8)


class Snapshot(NamedTuple):
    """A batch of chains at one epoch. The arrays have the shape (chains, variables)."""

    epoch: int
    probabilities: np.ndarray  # of being 1
    gradients: np.ndarray


def compute_gradients(p0: np.ndarray, p1: np.ndarray) -> np.ndarray:
    """Return the cost's gradient with respect to `p1`, where `p0` is 1 − `p1`. It is 0 for x₀."""
    gradients = np.zeros_like(p1)
    for shift in -1, 1:
        neighbor_p0 = np.roll(p0, shift, axis=-1)
        neighbor_p1 = np.roll(p1, shift, axis=-1)
        gradients += (neighbor_p0 - neighbor_p1) / (p0 * neighbor_p0 + p1 * neighbor_p1)
    gradients[..., 0] = 0
    return gradients


def _create_batch(method: str, config: RelaxationConfig) -> RunBatch:
    is_even = method == "even"  # it is deterministic, so one seed is enough
    (parsed_method,) = parse_methods(["relaxed" if is_even else method], is_boolean=True)
    task = Task(load_program("chain"), config.k, config.epochs, max_ent=is_even)
    return start_batch(parsed_method, task, range(1 if is_even else config.seeds))


def _take_snapshot(chains: RunBatch, epoch: int) -> Snapshot:
    p0, p1 = softmax(chains.observe().parameters.astype("float64"), axis=1).swapaxes(0, 1)
    p0[:, 0] = 1  # x₀ is fixed at 0
    p1[:, 0] = 0
    return Snapshot(epoch, p1, compute_gradients(p0, p1))


def _train_chains(method: str, config: RelaxationConfig) -> tuple[list[Snapshot], np.ndarray]:
    """Train a chain for each seed. Return the snapshots, and each chain's epoch count."""
    chains = _create_batch(method, config)
    snapshots = [_take_snapshot(chains, 0)]
    for epoch in np.geomspace(10, config.epochs, config.looks).round().astype(int).tolist():
        chains.advance(epoch - snapshots[-1].epoch)
        snapshots.append(_take_snapshot(chains, epoch))
    return snapshots, chains.observe().epochs


def compute_chain_metrics(first: Snapshot, last: Snapshot) -> Iterator[dict[str, float]]:
    """Yield the metrics of runs.csv for each chain."""
    for p1, first_gradients, last_gradients in zip(
        last.probabilities, first.gradients, last.gradients, strict=True
    ):
        is_undecided = (UNDECIDED_RANGE[0] < p1) & (p1 < UNDECIDED_RANGE[1])
        bits = p1 > 0.5
        is_wrong = (bits != np.roll(bits, -1)) | (p1 == 0.5)
        has_undecided_input = is_undecided | np.roll(is_undecided, -1)
        undecided_gradients = abs(last_gradients[is_undecided])
        yield {
            "halves": is_undecided.sum(),
            "wrong": is_wrong.sum(),
            "wrong_at_halves": (is_wrong & has_undecided_input).sum(),
            "first_gradient": np.median(abs(first_gradients[1:])),
            "last_gradient": np.median(undecided_gradients) if is_undecided.any() else 0.0,
        }


def compute_tables(config: RelaxationConfig) -> measurement.Tables:
    rows: dict[str, list[object]] = {name: [] for name in COLUMNS}
    for method in (*RELAXATIONS, "even"):
        snapshots, epoch_counts = _train_chains(method, config)
        for seed, metrics in enumerate(compute_chain_metrics(snapshots[0], snapshots[-1])):
            run = {"method": method, "seed": seed, "epochs": epoch_counts[seed]}
            rows["runs"].append(run | metrics)
        if method in RELAXATIONS:
            for epoch, probabilities, gradients in snapshots:
                rows["variables"] += [
                    (method, epoch, i, probabilities[0, i], gradients[0, i])
                    for i in range(config.k)
                ]
    return {name: pd.DataFrame(rows[name], columns=list(COLUMNS[name])) for name in COLUMNS}


def run_measurement(directory: Path, quick: bool = False) -> None:
    """Compute the tables and store them in `directory`, unless they are up to date."""
    config = QUICK_CONFIG if quick else RelaxationConfig()
    settings = asdict(config) | {"quick": quick}
    keys = [_create_batch(method, config).compute_key().to_json() for method in RELAXATIONS]
    measurement.measure_if_needed(directory, NAME, settings, keys, lambda: compute_tables(config))


def read_table(directory: Path, name: str = "runs") -> pd.DataFrame:
    """Return the stored table `name`: runs or variables."""
    return measurement.read_table(directory, name, COLUMNS[name])


_TITLES = {"relaxed": "Relaxation", "gumbel": "Gumbel-softmax"}
_UNDECIDED_COLOR = "#D55E00"
_DECIDED_COLOR = "#777777"
_MIN_GRADIENT = 1e-6


def draw_figures(directory: Path, output_directory: Path) -> list[Path]:
    """Draw the probabilities and gradients of one chain, with a column for each relaxation."""
    rows_by_method = read_table(directory, "variables").groupby("method", sort=False)
    with figure(output_directory / "parity-halves", (9.5, 8.0)) as fig:
        panels = fig.subplots(3, len(rows_by_method), sharey="row", height_ratios=[3, 2, 3])
        for (top, middle, bottom), (method, rows) in zip(panels.T, rows_by_method, strict=True):
            snapshots = rows.pivot(index="epoch", columns="variable").drop(0)
            final_probabilities = snapshots["one"].iloc[-1]
            is_undecided = final_probabilities.between(*UNDECIDED_RANGE, inclusive="neither")
            mesh = _plot_probabilities(top, snapshots["one"])
            top.set_title(_TITLES[method])
            _plot_final_probabilities(middle, final_probabilities, is_undecided)
            _plot_gradients(bottom, snapshots["gradient"], is_undecided)
        panels[0, 0].set_ylabel("Epoch")
        panels[1, 0].set_ylabel("Probability of 1\nat the end")
        panels[2, 0].set_ylabel("Gradient magnitude\nfor that probability")
        fig.colorbar(mesh, ax=panels[0], label="Probability of 1")
        fig.legend(*panels[1, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
        k = len(final_probabilities)
        fig.suptitle(f"One chain of {k} variables. In the solution, all of them are 0.")
    return [output_directory / "parity-halves.png"]


def _plot_probabilities(axes: Axes, probabilities: pd.DataFrame) -> QuadMesh:
    """Plot a heat map of `probabilities`, by epoch (rows) and variable (columns)."""
    colormap = LinearSegmentedColormap.from_list(NAME, ["#FFFFFF", _UNDECIDED_COLOR, "#111111"])
    epochs = probabilities.index
    mesh = axes.pcolormesh(
        probabilities.columns, epochs, probabilities, cmap=colormap, vmin=0, vmax=1
    )
    mesh.set_rasterized(True)
    axes.set(yscale="log", ylim=(epochs[-1], epochs[0]), xlabel="Variable")
    axes.grid(False)
    return mesh


def _plot_final_probabilities(
    axes: Axes, probabilities: pd.Series, is_undecided: pd.Series
) -> None:
    low, high = UNDECIDED_RANGE
    axes.axhspan(low, high, color=_UNDECIDED_COLOR, alpha=0.1, linewidth=0)
    axes.plot(probabilities, color="#CCCCCC", linewidth=0.7)
    label = f"ends between {low:g} and {high:g}"
    axes.plot(probabilities[is_undecided], "o", color=_UNDECIDED_COLOR, label=label)
    axes.plot(probabilities[~is_undecided], ".", color=_DECIDED_COLOR, label="the other variables")
    axes.set(xlabel="Variable", xlim=(-0.5, len(probabilities) - 0.5), yticks=[0, 0.5, 1])


def _plot_gradients(axes: Axes, gradients: pd.DataFrame, is_undecided: pd.Series) -> None:
    magnitudes = gradients.abs().clip(lower=_MIN_GRADIENT)
    for mask, color in (~is_undecided, _DECIDED_COLOR), (is_undecided, _UNDECIDED_COLOR):
        for variable in mask.index[mask].drop(0, errors="ignore"):  # x₀ is fixed
            axes.loglog(magnitudes[variable], color=color, linewidth=0.6, alpha=0.6)
    axes.set_xlabel("Epoch")
    axes.set_yticks([_MIN_GRADIENT, 1e-4, 1e-2, 1], ["≤ $10^{-6}$", "$10^{-4}$", "0.01", "1"])


class FailureSummary(NamedTuple):
    """Statistics of one method's failed chains."""

    chain_count: int
    chain_fraction: float  # of those, with an undecided variable
    undecided_count: float  # the median over those chains
    output_fraction: float  # of their wrong outputs, with an undecided input
    gradient_ratio: float  # the median of last_gradient / first_gradient

    @classmethod
    def from_runs(cls, runs: pd.DataFrame) -> FailureSummary:
        failed = runs[runs["wrong"] > 0]
        undecided = failed[failed["halves"] > 0]
        return cls(
            chain_count=len(failed),
            chain_fraction=(failed["halves"] > 0).mean(),
            undecided_count=failed["halves"].median(),
            output_fraction=failed["wrong_at_halves"].sum() / max(failed["wrong"].sum(), 1),
            gradient_ratio=(undecided["last_gradient"] / undecided["first_gradient"]).median(),
        )

    def to_table(self) -> pd.DataFrame:
        rows = {
            "chains that fail": format_number(self.chain_count),
            "of those, with an undecided variable": format_percent(self.chain_fraction),
            "undecided variables in such a chain": format_number(self.undecided_count),
            "wrong outputs with an undecided input": format_percent(self.output_fraction),
            "their gradient / the median initial gradient": format_number(self.gradient_ratio),
        }
        return pd.Series(rows).to_frame("at the end")


def evaluate_undecided_variables(runs: pd.DataFrame) -> Iterator[Claim]:
    test = (
        "A variable is undecided if its probability is between 0.4 and 0.6. Of the chains that "
        "fail at k = 128, at least 90% end with such a variable, and at least 90% of their wrong "
        "outputs have one as an input."
    )
    seed_count = runs["seed"].nunique()

    relaxed = FailureSummary.from_runs(runs[runs["method"] == "relaxed"])
    yield Claim(
        statement="The relaxation fails because variables stay undecided, at a probability near "
        "0.5, where their gradient vanishes",
        test=f"{test} The gradient of those variables is under 1% of the median initial gradient.",
        outcomes=[
            relaxed.chain_fraction >= 0.9,
            relaxed.output_fraction >= 0.9,
            relaxed.gradient_ratio < 0.01,
        ],
        finding=f"Of its wrong outputs, {format_percent(relaxed.output_fraction)} have an "
        f"undecided input, whose gradient is {format_number(relaxed.gradient_ratio)} times the "
        "initial one.",
        table=relaxed.to_table(),
        seed_count=seed_count,
        figure_name="parity-halves",
    )

    gumbel = FailureSummary.from_runs(runs[runs["method"] == "gumbel"])
    yield Claim(
        statement="Gumbel-softmax also ends with undecided variables",
        test=test,
        outcomes=[gumbel.chain_fraction >= 0.9, gumbel.output_fraction >= 0.9],
        finding=f"Of its failed chains, {format_percent(gumbel.chain_fraction)} end with an "
        f"undecided variable, and {format_percent(gumbel.output_fraction)} of its wrong outputs "
        "have one as an input.",
        table=gumbel.to_table(),
        seed_count=seed_count,
        figure_name="parity-halves",
    )

    even = runs[runs["method"] == "even"].iloc[0]
    status = "still unsolved" if even["wrong"] else "solved"
    rows = {"epoch": even["epochs"], "wrong outputs": even["wrong"]}
    yield Claim(
        statement="A probability of 0.5 is enough to make a variable's gradient vanish",
        test="A relaxed chain that starts with every probability at exactly 0.5 is never solved.",
        outcomes=[even["wrong"] > 0],
        finding=f"A chain that starts with every probability at 0.5 is {status} at epoch "
        f"{even['epochs']:,}.",
        table=pd.Series(rows).to_frame("at the end"),
        seed_count=1,
    )


EXPERIMENT = Experiment(
    measurement=Measurement(
        NAME, lambda directory, data, quick, label: run_measurement(directory, quick), draw_figures
    ),
    claims=[lambda results: evaluate_undecided_variables(results.read(read_table, NAME))],
)
