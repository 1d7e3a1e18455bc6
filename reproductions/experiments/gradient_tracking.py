"""Does CHF's gradient estimate track the true gradient better than a lagging average does?

CHF, at its default learning rate, determines the path. Three estimates average the same noisy
gradients g along it, starting from zero, with CHF's weight r = 1/mem:

    chf       mG_ of the post, the direction of CHF's step
    momentum  m ← (1 − r)·m + r·g
    short     s ← (1 − r)²·s + (1 − (1 − r)²)·g

CHF decays its average twice in each step, which halves both its memory and its norm. `short` has
that memory at the full norm, so it shows what a plain average gains from a faster decay.

tracking.csv has a row for each probe, which compares each estimate e with the true gradient ∇ at
the point where g was computed: `error` is ‖e − ∇‖/‖∇‖, `angle` is in degrees, and `length` is
‖e‖/‖∇‖. An estimate of zero has an error of 1, so shrinkage alone can lower an error to that.
It cannot change the angle.

The banana function has the starts and noise levels of banana.py. The network is the post's, in
float32 without dropout. Its batches are sampled with replacement from the first images of the
training set, and ∇ is over all of those, so it is exactly what g estimates. Its rows have noise 0
and start 0.
"""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytensor
from matplotlib.axes import Axes
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from plots.style import escape_text, figure, get_line_style
from reproductions.data import load
from reproductions.experiments.banana import format_noise_level
from reproductions.experiments.claim import Claim
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.experiments.training import build_training_step, compare_vectors
from reproductions.problems.banana import (
    NOISE_LEVELS,
    START_POINTS,
    NoisyBanana,
    compute_banana_cost,
    preserve_state,
)
from reproductions.problems.network import Network
from reproductions.problems.problem import concatenate_flat
from reproductions.storage import measurement
from symbolic import CHF, fast_mode
from symbolic.compiler.epochs import build_epoch_function
from symbolic.full_batch.base import Batch
from symbolic.graph.variables import as_list
from symbolic.updates.state import create_state, format_state_name

NAME = "tracking"
ESTIMATES = ("chf", "momentum", "short")
METRICS = ("error", "angle", "length")
COLUMNS = {
    "problem": "str",
    "noise": "float64",
    "start": "int64",
    "seed": "int64",
    "step": "int64",
    "mem": "float64",
    **{f"{estimate}_{metric}": "float64" for estimate in ESTIMATES for metric in METRICS},
}


@dataclass(frozen=True)
class TrackingConfig:
    steps: int = 2000
    probes: int = 30  # log-spaced from step 10
    seeds: int = 3
    images: int = 10_000
    batch: int = 128
    hidden: tuple[int, ...] = (625, 625)


QUICK_CONFIG = TrackingConfig(steps=150, probes=6, seeds=1, images=1000)


class GradientTracker:
    """Runs CHF, and updates two moving averages of the same gradients in each step."""

    def __init__(
        self,
        cost: TensorVariable,
        params: list[SharedVariable],
        inputs: Sequence[TensorVariable] = (),
    ) -> None:
        self._updates = CHF(cost, params)
        state = {variable.name: variable for variable, _ in self._updates}
        self._estimates = {"chf": [state[format_state_name("mG", param)] for param in params]}
        rn = 1 - 1 / state["mem"]
        gradients = pytensor.grad(cost, params)
        for name, decay in ("momentum", rn), ("short", rn**2):
            self._estimates[name] = [create_state(param, name) for param in params]
            for m, g in zip(self._estimates[name], gradients, strict=True):
                self._updates.append((m, m + (1 - decay).astype(m.dtype) * (g - m)))
        step = pytensor.function(
            list(inputs), state["mem"], updates=self._updates, mode=fast_mode()
        )
        self._take_steps = build_epoch_function(step)

    def iterate_probes(
        self,
        config: TrackingConfig,
        sample_batch: Callable[[], Batch],
        compute_true_gradient: Callable[[], list[np.ndarray]],
    ) -> Iterator[dict[str, float]]:
        """Train from the current parameters, yield a row for each probe, and reset the state."""
        probe_steps = np.unique(np.geomspace(10, config.steps, config.probes).round().astype(int))
        with preserve_state(self._updates):
            for previous_step, step in pairwise([0, *probe_steps.tolist()]):
                self._take_steps(sample_batch() for _ in range(previous_step + 1, step))
                true_gradient = concatenate_flat(compute_true_gradient(), "float64")
                mem = float(self._take_steps([sample_batch()])[0])
                row = {"step": step, "mem": mem}
                for name, parts in self._estimates.items():
                    estimate = concatenate_flat([part.get_value() for part in parts], "float64")
                    if name == "chf":
                        estimate /= 1 - 1 / mem  # recovers mG_ from the stored mG
                    for metric, value in compare_vectors(estimate, true_gradient).items():
                        row[f"{name}_{metric}"] = value
                yield row


def _probe_banana(config: TrackingConfig) -> Iterator[dict[str, object]]:
    problem = NoisyBanana()
    tracker = GradientTracker(problem.cost, [problem.x])
    gradient = pytensor.grad(compute_banana_cost(problem.x), [problem.x])
    compute_gradient = pytensor.function([], gradient, mode=fast_mode())
    for noise in NOISE_LEVELS:
        for run in problem.iterate_runs(noise, config.seeds):
            for row in tracker.iterate_probes(config, lambda: (), compute_gradient):
                yield {"problem": "banana", **run, **row}


def _probe_network(network: Network, config: TrackingConfig) -> Iterator[dict[str, object]]:
    images = network.data.train_images[: config.images]
    labels = network.encode_labels(network.data.train_labels[: config.images])
    problem = network.build_problem(0, dropout=False)
    params = as_list(problem.params)
    inputs = list(problem.inputs)
    tracker = GradientTracker(problem.cost, params, inputs)
    gradient = pytensor.function(inputs, pytensor.grad(problem.cost, params), mode=fast_mode())
    compute_gradient = partial(gradient, images, labels)

    def sample_batch(rng: np.random.Generator) -> Batch:
        indices = rng.integers(len(images), size=config.batch)
        return images[indices], labels[indices]

    for seed in range(config.seeds):
        initial_params = as_list(network.build_problem(seed, dropout=False).params)
        for param, initial_param in zip(params, initial_params, strict=True):
            param.set_value(initial_param.get_value())
        rng = np.random.default_rng([seed, 1])  # independent of the stream of initial weights
        for row in tracker.iterate_probes(config, partial(sample_batch, rng), compute_gradient):
            yield {"problem": "network", "noise": 0.0, "start": 0, "seed": seed, **row}


def compute_tables(network: Network, config: TrackingConfig) -> measurement.Tables:
    rows = [*_probe_banana(config), *_probe_network(network, config)]
    return {NAME: pd.DataFrame(rows, columns=list(COLUMNS))}


def run_measurement(
    directory: Path, data: Path | None = None, quick: bool = False, label: str | None = None
) -> None:
    """Compute the table and store it in `directory`, unless it is up to date."""
    config = QUICK_CONFIG if quick else TrackingConfig()
    dataset = load(data, quick, label=label)
    network = Network(dataset, config.hidden)
    settings = asdict(config) | {
        "quick": quick,
        "images": min(config.images, len(dataset.train_images)),
        "data": dataset.name,
        "noises": NOISE_LEVELS,
        "starts": START_POINTS,
    }
    banana = NoisyBanana()
    steps = [build_training_step("chf", network, seed) for seed in range(config.seeds)]
    inputs = dataset.digest, [step.list_graphs() for step in steps], CHF(banana.cost, banana.x)
    measurement.measure_if_needed(
        directory, NAME, settings, inputs, lambda: compute_tables(network, config)
    )


def read_table(directory: Path) -> pd.DataFrame:
    return measurement.read_table(directory, NAME, COLUMNS)


_AXIS_LABELS = {"error": "Relative error", "angle": "Angle (degrees)", "length": "Relative length"}


def draw_figures(directory: Path, output_directory: Path) -> list[Path]:
    """Draw each metric against the step, with a column for each problem and noise level."""
    cases = read_table(directory).groupby(["problem", "noise"])
    data_name = measurement.read_settings(directory).get("data", "the data")
    with figure(output_directory / "tracking", (9.0, 6.4)) as fig:
        panels = fig.subplots(len(METRICS), len(cases), squeeze=False, sharex=True, sharey="row")
        for column, ((problem, noise), rows) in zip(panels.T, cases, strict=True):
            medians = rows.groupby("step").median(numeric_only=True)
            for axes, metric in zip(column, METRICS, strict=True):
                _plot_estimates(axes, medians, metric)
            if problem == "network":
                title = textwrap.fill(f"Network on {data_name}", 26)
            else:
                title = f"Banana\n{format_noise_level(noise)}"
            column[0].set_title(escape_text(title), fontsize=10)
            column[-1].set_xlabel("Step")
        for axes, metric in zip(panels[:, 0], METRICS, strict=True):
            axes.set_ylabel(_AXIS_LABELS[metric])
        fig.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
        fig.suptitle("Estimates against the true gradient along CHF's path: median over runs")
    return [output_directory / "tracking.png"]


def _plot_estimates(axes: Axes, medians: pd.DataFrame, metric: str) -> None:
    short_style = get_line_style("sgd", 2)
    short_style["color"] = "black"
    for estimate, label, style in (
        ("chf", "CHF", get_line_style("chf")),
        ("momentum", "Momentum, same weight 1/mem", get_line_style("sgd")),
        ("short", "Momentum, half the memory", short_style),
    ):
        axes.plot(medians[f"{estimate}_{metric}"], label=label, markevery=3, **style)
    axes.set_xscale("log")
    if metric != "angle":
        axes.set_yscale("log")
        axes.axhline(1, color="#999999", linewidth=0.7, zorder=1)


def evaluate_tracking(table: pd.DataFrame) -> Claim:
    labels = {
        "chf_angle": "CHF",
        "momentum_angle": "momentum, same weight",
        "short_angle": "momentum, half the memory",
    }
    angles = table.groupby("problem").median()[list(labels)]
    chf_angle, momentum_angle, short_angle = angles.loc["network"]
    return Claim(
        statement="CHF's estimate tracks the current gradient better than a lagging average",
        test="On the banana function and the network, its angle to the true gradient is 5% less "
        "than that of momentum with the same weight, and of momentum with half the memory.",
        outcomes=[
            *(angles["chf_angle"] < 0.95 * angles["momentum_angle"]),
            *(angles["chf_angle"] < 0.95 * angles["short_angle"]),
        ],
        finding=f"On the network it is {chf_angle:.1f}° from the true gradient, against "
        f"{momentum_angle:.1f}° for momentum, and {short_angle:.1f}° for momentum with half the "
        "memory.",
        table=angles.rename(columns=labels).map("{:.1f}°".format),
        seed_count=table["seed"].nunique(),
        figure_name="tracking",
    )


EXPERIMENT = Experiment(
    measurement=Measurement(NAME, run_measurement, draw_figures),
    claims=[lambda results: evaluate_tracking(results.read(read_table, NAME))],
)
