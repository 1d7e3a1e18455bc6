"""Why does RMSprop converge without learning-rate decay?

Funk conjectures that near a minimum all parameters fluctuate independently and by about the same
amount, so that the cost has a noise floor that increases with the learning rate. The post's network
is trained without dropout at RMSprop's defaults, and then continued in a branch for each learning
rate and epsilon. The smaller epsilon is a control, in which steps do have a roughly fixed size.
settling.csv has a row for each branch and seed:

    floor      the mean cost of the branch's last two epochs
    step_10, step_50, step_90
               percentiles of the RMS step divided by lr, over the parameters that change
    damped     the fraction of those whose mean square gradient is below epsilon
    alignment  the RMS change of the logits caused by the weights' fluctuations, relative to that
               with a random sign for each weight: 1 if they fluctuate independently
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytensor

from plots.caption import format_seed_count
from plots.style import escape_text, figure, get_line_style
from reproductions.data import load
from reproductions.experiments.claim import (
    Claim,
    Origin,
    format_count,
    format_number,
    format_percent,
)
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.experiments.sweeps import compute_final_costs
from reproductions.experiments.training import NetworkRunner, build_training_step, get_weight_vector
from reproductions.problems.network import Network
from reproductions.problems.problem import concatenate_flat, flatten_parameters
from reproductions.storage import measurement
from reproductions.sweep.trainer import Trainer
from symbolic import fast_mode
from symbolic.full_batch.base import Batch
from symbolic.graph.variables import as_list

NAME = "settling"
_METRICS = ["floor", "step_10", "step_50", "step_90", "damped", "alignment"]
COLUMNS = {"seed": "int64", **dict.fromkeys(["lr", "epsilon", *_METRICS], "float64")}


@dataclass(frozen=True)
class NoiseFloorConfig:
    seeds: int = 3
    settling_epochs: int = 30  # before branching
    branch_epochs: int = 5
    rates: tuple[float, ...] = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
    epsilons: tuple[float, ...] = (1e-6, 1e-12)
    window: int = 32  # fluctuations are measured from the mean weights of this many steps
    probe_images: int = 500


QUICK_CONFIG = NoiseFloorConfig(seeds=1, branch_epochs=2, rates=(1e-4, 1e-3, 1e-2), window=8)


def compute_alignment(
    path: np.ndarray, compute_logits: Callable[[np.ndarray], np.ndarray], seed: int
) -> float:
    """Return the `alignment` column, given a `path` with one weight vector in each row."""
    rng = np.random.default_rng(seed)
    mean_weights = path.mean(axis=0, dtype="float64")
    mean_logits = compute_logits(mean_weights)

    def compute_squared_change(fluctuation: np.ndarray) -> float:
        return ((compute_logits(mean_weights + fluctuation) - mean_logits) ** 2).sum()

    observed = randomized = np.float64(0)
    for weights in path[::4]:
        fluctuation = weights - mean_weights
        observed += compute_squared_change(fluctuation)
        randomized += compute_squared_change(rng.choice([-1, 1], len(weights)) * fluctuation)
    return float(np.sqrt(observed / randomized))


def _compile_logit_function(
    network: Network, image_count: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from a weight vector to the float64 logits of the first images."""
    problem, _ = flatten_parameters(replace(network, dtype="float64").build_problem(0, False))
    (vector,) = as_list(problem.params)
    predict = pytensor.function(problem.inputs[:1], problem.outputs, mode=fast_mode())
    images = network.data.train_images[:image_count]

    def compute_logits(weights: np.ndarray) -> np.ndarray:
        vector.set_value(weights)
        return predict(images)

    return compute_logits


def _record_steps(
    trainer: Trainer, batches: Sequence[Batch], window: int
) -> tuple[np.ndarray, np.ndarray]:
    """Train for one epoch. Return the last `window` weight vectors and each weight's RMS step."""
    path = deque([get_weight_vector(trainer)], maxlen=window)
    squared_steps = np.zeros_like(path[0])
    for batch in batches:
        trainer.train_epoch([batch])
        path.append(get_weight_vector(trainer))
        squared_steps += (path[-1] - path[-2]) ** 2
    return np.array(path), np.sqrt(squared_steps / len(batches))


def compute_tables(network: Network, config: NoiseFloorConfig) -> measurement.Tables:
    compute_logits = _compile_logit_function(network, config.probe_images)
    runner = NetworkRunner(network)
    rows = []
    for seed in range(config.seeds):
        trainer = runner.start_run("rmsprop", runner.build_problem(seed))
        runner.train_epochs(trainer, config.settling_epochs)
        converged_state = trainer.get_state()
        for lr, epsilon in product(config.rates, config.epsilons):
            trainer.set_state(converged_state | {"lr": np.array(lr), "epsilon": np.array(epsilon)})
            costs = runner.train_epochs(trainer, config.branch_epochs)
            path, rms_steps = _record_steps(trainer, runner.batches, config.window)
            has_moved = rms_steps > 0
            state = trainer.get_state()
            acc = concatenate_flat(state[name] for name in state if name.startswith("acc"))
            row = {
                "seed": seed,
                "lr": lr,
                "epsilon": epsilon,
                "floor": float(np.mean(costs[-2:])),
                **{f"step_{q}": np.percentile(rms_steps[has_moved], q) / lr for q in (10, 50, 90)},
                "damped": float(np.mean(acc[has_moved] < epsilon)),
                "alignment": compute_alignment(path, compute_logits, seed),
            }
            rows.append(row)
    return {NAME: pd.DataFrame(rows)}


def run_measurement(
    directory: Path, data: Path | None = None, quick: bool = False, label: str | None = None
) -> None:
    """Compute the table and store it in `directory`, unless it is up to date."""
    config = QUICK_CONFIG if quick else NoiseFloorConfig()
    network = Network(load(data, quick, label=label))
    settings = asdict(config) | network.settings
    steps = [build_training_step("rmsprop", network, seed) for seed in range(config.seeds)]
    graphs = [step.list_graphs() for step in steps]
    measurement.measure_if_needed(
        directory, NAME, settings, graphs, lambda: compute_tables(network, config)
    )


def read_table(directory: Path) -> pd.DataFrame:
    return measurement.read_table(directory, NAME, COLUMNS)


def draw_figures(directory: Path, output_directory: Path) -> list[Path]:
    """Draw the noise floor, the step sizes and the alignment against the learning rate."""
    table = read_table(directory)
    data_name = measurement.read_settings(directory)["data"]
    with figure(output_directory / "settling", (8.0, 3.4)) as fig:
        panels = fig.subplots(1, 3, sharex=True)
        floor_axes, step_axes, alignment_axes = panels
        for variant, (epsilon, rows) in enumerate(table.groupby("epsilon", sort=False)):
            style = get_line_style("rmsprop", variant)
            medians = rows.groupby("lr").median()
            minima = rows.groupby("lr").min()
            maxima = rows.groupby("lr").max()
            for axes, line, band in [
                (floor_axes, medians["floor"], (minima["floor"], maxima["floor"])),
                (step_axes, medians["step_50"], (medians["step_10"], medians["step_90"])),
                (alignment_axes, medians["alignment"], (minima["alignment"], maxima["alignment"])),
            ]:
                axes.loglog(line, label=f"ε = {epsilon:g}", **style)
                axes.fill_between(line.index, *band, color=style["color"], alpha=0.12, linewidth=0)
        floor_axes.set_ylabel("Training cost")
        step_axes.set_ylabel("RMS step / lr\n(band: 10–90% of weights)")
        alignment_axes.set_ylabel("Effect on the logits\n(1 if independent)")
        alignment_axes.set_yscale("linear")
        alignment_axes.set_ylim(0)
        for axes in panels:
            axes.set_xlabel("Learning rate (lr)")
        for axes in step_axes, alignment_axes:
            axes.axhline(1, color="#999999", linewidth=0.7, zorder=1)
        fig.legend(*floor_axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
        seeds = format_seed_count(table["seed"].nunique())
        title = f"RMSprop near a minimum, on {data_name}: median of {seeds}"
        fig.suptitle(escape_text(title), size=11)
    return [output_directory / "settling.png"]


def evaluate_convergence(main_sweep: pd.DataFrame) -> Claim:
    epoch = main_sweep["epoch"].max()
    costs = compute_final_costs(main_sweep)["rmsprop", "off"]
    return Claim(
        statement="RMSprop converges to high precision without learning-rate decay",
        test=f"For each seed, its cost without dropout is under 0.0001 at epoch {epoch}.",
        outcomes=costs < 1e-4,
        finding=f"Without dropout, its cost is {format_number(costs.median())} at epoch {epoch}.",
        table=costs.to_frame("cost"),
        seed_count=len(costs),
        figure_name="cost-vs-epoch",
    )


def _pivot_by_epsilon(values: pd.Series, quantity: str) -> pd.DataFrame:
    """Return `values` by learning rate (rows) and descending ε (columns)."""
    table = values.unstack("epsilon").sort_index(axis=1, ascending=False)
    return table.rename(columns=lambda epsilon: f"{quantity} at ε = {epsilon:g}")


def evaluate_fluctuations(table: pd.DataFrame) -> Iterator[Claim]:
    seed_count = table["seed"].nunique()
    medians = table.groupby(["epsilon", "lr"]).median()
    default = medians.loc[(1e-6, 1e-3)]

    rows = {
        "RMS step / lr, 10th percentile": format_number(default["step_10"]),
        "RMS step / lr, 90th percentile": format_number(default["step_90"]),
        "weights with a mean square gradient under ε": f"{default['damped']:.1%}",
    }
    yield Claim(
        statement="After RMSprop converges, every weight fluctuates by about the same amount",
        origin=Origin.CONJECTURE,
        test="At its defaults, the 90th percentile of the weights' RMS steps is at most 3 times "
        "the 10th.",
        outcomes=[default["step_90"] <= 3 * default["step_10"]],
        finding=f"Its larger steps are {format_number(default['step_90'] / default['step_10'])} "
        f"times its smaller ones, and ε damps {format_percent(default['damped'])} of the weights.",
        table=pd.Series(rows).to_frame("at the defaults"),
        seed_count=seed_count,
        figure_name="settling",
    )

    yield Claim(
        statement="The weights fluctuate independently",
        origin=Origin.CONJECTURE,
        test="At RMSprop's defaults, the fluctuations change the logits as much as they would with "
        "random signs, within a factor of 1.5.",
        outcomes=[1 / 1.5 <= default["alignment"] <= 1.5],
        finding=f"They change the logits {format_number(default['alignment'])} times as much as "
        "independent fluctuations would.",
        table=_pivot_by_epsilon(medians["alignment"], "factor"),
        seed_count=seed_count,
        figure_name="settling",
    )

    floors = _pivot_by_epsilon(medians["floor"], "noise floor")
    is_increase = np.diff(floors, axis=0) > 0
    yield Claim(
        statement="The cost's noise floor increases with the learning rate",
        origin=Origin.CONJECTURE,
        test="The noise floor increases with every increment of lr, at the default ε and at a "
        "negligible one.",
        outcomes=is_increase.all(axis=0),
        finding=f"It increases in {format_count(is_increase[:, 0], 'increments')} of lr at the "
        f"default ε, and in {is_increase[:, -1].sum()} with a negligible ε.",
        table=floors,
        seed_count=seed_count,
        figure_name="settling",
    )


EXPERIMENT = Experiment(
    measurement=Measurement(NAME, run_measurement, draw_figures),
    claims=[
        lambda results: evaluate_convergence(results.read_sweep()),
        lambda results: evaluate_fluctuations(results.read(read_table, NAME)),
    ],
)
