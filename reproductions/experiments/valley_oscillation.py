"""Does RMSprop oscillate across a valley, while CHF stays on its floor?

Let v be the Hessian's eigenvector with the largest eigenvalue λ, which points across the valley. A
point's `offset` from the floor is v·∇/λ, the Newton step along v, where ∇ is the exact gradient.
trough.csv has the offset at each `step` of a short window of each run, with both rules at their
defaults.

On the banana function, the window starts some steps after the run reaches the valley, and v is
recomputed at each point. The network is a narrow version of the post's, without dropout, on the
first images of the training set. Its v is computed once, at the start of the window, and its rows
have noise 0. `run` is the index of the start on the banana function, and the seed on the network.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytensor
from scipy.optimize import rosen_der, rosen_hess
from scipy.sparse.linalg import LinearOperator, eigsh

from plots.style import escape_text, figure, get_line_style
from reproductions.data import load
from reproductions.experiments import banana_paths
from reproductions.experiments.banana import format_noise_level
from reproductions.experiments.claim import Claim, Origin, format_number, format_percent
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.experiments.training import (
    NetworkRunner,
    build_narrow_network,
    get_full_batch,
    get_weight_vector,
    list_cache_key_parts,
    truncate_training_set,
)
from reproductions.problems.banana import NOISE_LEVELS, NoisyBanana
from reproductions.problems.network import Network
from reproductions.problems.problem import flatten_parameters
from reproductions.storage import measurement
from symbolic import fast_mode
from symbolic.autodiff.operators import Rop
from symbolic.graph.variables import as_list
from symbolic.methods import BUILT_IN

NAME = "trough"
RULES = ("rmsprop", "chf")
COLUMNS = {
    "problem": "str",
    "method": "str",
    "noise": "float64",
    "run": "int64",
    "step": "int64",
    "offset": "float64",
}


@dataclass(frozen=True)
class ValleyConfig:
    seeds: int = 3
    stretch: int = 100  # the steps in the window
    banana_steps: int = 5000  # the length of a run
    banana_wait: int = 200  # the steps from reaching the valley to the window
    images: int = 5000
    epochs: int = 10  # before the window
    hidden: tuple[int, ...] = (64, 64)


QUICK_CONFIG = ValleyConfig(seeds=1, stretch=20, banana_steps=2000, images=1000, hidden=(16, 16))


def compute_banana_offset(point: np.ndarray) -> float:
    """Return the offset of `point` on the banana function, which is positive if x₁ > x₀²."""
    eigenvalues, eigenvectors = np.linalg.eigh(rosen_hess(point))
    v = eigenvectors[:, -1] * np.sign(eigenvectors[1, -1])
    return float(v @ rosen_der(point) / eigenvalues[-1])


def _measure_banana_offsets(rule: str, config: ValleyConfig) -> Iterator[tuple[object, ...]]:
    problem = NoisyBanana()
    compute_path = banana_paths.compile_path_function(
        problem, BUILT_IN[rule](problem.cost, problem.x)
    )
    for noise in NOISE_LEVELS:
        for run in problem.iterate_runs(noise, seeds=1):
            path = compute_path(config.banana_steps)
            valley_step = banana_paths.compute_path_metrics(path)["trough_step"]
            start = int(min(valley_step + config.banana_wait, len(path) - config.stretch))
            for step, point in enumerate(path[start : start + config.stretch]):
                yield "banana", rule, noise, run["start"], step, compute_banana_offset(point)


class FullBatchCost:
    """The derivatives of the cost over the whole training set, at a given weight vector."""

    def __init__(self, network: Network) -> None:
        problem, _ = flatten_parameters(network.build_problem(0, dropout=False))
        (self._x,) = as_list(problem.params)
        self._batch = get_full_batch(network)
        inputs = list(problem.inputs)
        g = pytensor.grad(problem.cost, self._x)
        v = self._x.type("v")
        self._gradient = pytensor.function(inputs, g, mode=fast_mode())
        self._hessian_product = pytensor.function(
            [*inputs, v], Rop(g, self._x, v), mode=fast_mode()
        )

    def compute_gradient(self, weights: np.ndarray) -> np.ndarray:
        self._x.set_value(weights)
        return self._gradient(*self._batch)

    def compute_top_eigenpair(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the Hessian's largest eigenvalue at `weights`, and its unit eigenvector."""
        self._x.set_value(weights)

        def multiply_by_hessian(v: np.ndarray) -> np.ndarray:
            return self._hessian_product(*self._batch, v.astype(weights.dtype)).astype("float64")

        hessian = LinearOperator((len(weights), len(weights)), multiply_by_hessian, dtype="float64")
        initial_vector = np.random.default_rng(0).normal(size=len(weights))
        eigenvalues, eigenvectors = eigsh(hessian, k=1, which="LA", v0=initial_vector, tol=1e-4)
        return float(eigenvalues[0]), eigenvectors[:, 0]


def _measure_network_offsets(
    network: Network, config: ValleyConfig
) -> Iterator[tuple[object, ...]]:
    runner = NetworkRunner(network)
    cost = FullBatchCost(network)
    for rule, seed in product(RULES, range(config.seeds)):
        trainer = runner.start_run(rule, runner.build_problem(seed))
        runner.train_epochs(trainer, config.epochs)
        eigenvalue, v = cost.compute_top_eigenpair(get_weight_vector(trainer))
        for step, batch in zip(range(config.stretch), cycle(runner.batches)):
            gradient = cost.compute_gradient(get_weight_vector(trainer))
            yield "network", rule, 0.0, seed, step, v @ gradient / eigenvalue
            trainer.train_epoch([batch])


def compute_tables(network: Network, config: ValleyConfig) -> measurement.Tables:
    rows = [row for rule in RULES for row in _measure_banana_offsets(rule, config)]
    rows += _measure_network_offsets(network, config)
    return {NAME: pd.DataFrame(rows, columns=list(COLUMNS))}


def run_measurement(
    directory: Path, data: Path | None = None, quick: bool = False, label: str | None = None
) -> None:
    """Compute the table and store it in `directory`, unless it is up to date."""
    config = QUICK_CONFIG if quick else ValleyConfig()
    dataset = truncate_training_set(load(data, quick, label=label), config.images)
    network = build_narrow_network(dataset, config.hidden)
    settings = asdict(config) | network.settings
    graphs = list_cache_key_parts(RULES, network)
    measurement.measure_if_needed(
        directory, NAME, settings, graphs, lambda: compute_tables(network, config)
    )


def read_table(directory: Path) -> pd.DataFrame:
    return measurement.read_table(directory, NAME, COLUMNS)


def draw_figures(directory: Path, output_directory: Path) -> list[Path]:
    """Draw the offsets of each rule's first run, with a panel for each problem and noise level."""
    cases = read_table(directory).query("run == 0").groupby(["problem", "noise"])
    data_name = measurement.read_settings(directory)["data"]
    with figure(output_directory / "trough", (9.0, 5.6)) as fig:
        panels = fig.subplots(2, len(cases) // 2, sharex=True)
        for axes, ((problem, noise), rows) in zip(panels.flat, cases, strict=True):
            axes.axhline(0, color="#999999", linewidth=0.7)
            for method, run in rows.groupby("method", sort=False):
                style = get_line_style(method) | {"markersize": 2.5, "linewidth": 0.9}
                axes.plot(run["step"], run["offset"], label=method, **style)
            if problem == "banana":
                axes.set_title(f"Banana: {format_noise_level(noise).lower()}")
            else:
                axes.set_title("A narrow network")
        fig.supxlabel("Step in the window", size=10)
        fig.supylabel("Offset from the valley floor, along the top eigenvector", size=10)
        fig.legend(*axes.get_legend_handles_labels(), loc="outside right center")
        title = f"One run of each rule along a valley. The network is trained on {data_name}."
        fig.suptitle(escape_text(title), size=11)
    return [output_directory / "trough.png"]


def evaluate_oscillation(table: pd.DataFrame) -> Iterator[Claim]:
    setup = (
        "Each rule runs along a valley at its defaults: on the banana function at each noise "
        "level, and on a narrow network with a subset of the images. Its offset from the valley "
        "floor is the Newton step along the Hessian's top eigenvector."
    )
    seed_count = table[table["problem"] == "network"]["run"].nunique()
    medians = (
        table.sort_values("step")
        .groupby(["method", "problem", "noise", "run"])["offset"]
        .agg(
            minority_side=lambda offsets: min((offsets > 0).mean(), (offsets < 0).mean()),
            crossings=lambda offsets: np.diff(offsets > 0).mean(),
            rms_offset=lambda offsets: np.sqrt((offsets**2).mean()),
        )
        .groupby(["method", "problem", "noise"])
        .median()
        .unstack("method")
    )

    crossings = medians["crossings", "rmsprop"].map(format_percent)
    columns = [
        medians["minority_side"].add_suffix(": steps on the less frequent side"),
        medians["crossings"].add_suffix(": steps that cross"),
    ]
    yield Claim(
        statement="RMSprop visits both sides of a valley",
        origin=Origin.CONJECTURE,
        test=f"{setup} In each case, RMSprop spends a quarter of its steps or more on each side.",
        outcomes=medians["minority_side", "rmsprop"] >= 0.25,
        finding=f"It crosses the valley floor in {crossings['network', 0]} of its steps on the "
        f"network, and in {crossings['banana', 0]} on the banana function without noise.",
        table=pd.concat(columns, axis=1).map(format_percent),
        seed_count=seed_count,
        figure_name="trough",
    )

    rms_offsets = medians["rms_offset"]
    ratios = (rms_offsets["chf"] / rms_offsets["rmsprop"]).map(format_number)
    yield Claim(
        statement="CHF stays on the floor of a valley",
        test=f"{setup} In each case, CHF's RMS offset is at most a third of RMSprop's.",
        outcomes=rms_offsets["chf"] <= rms_offsets["rmsprop"] / 3,
        finding=f"Its RMS offset is {ratios['network', 0]} times RMSprop's on the network, and "
        f"{ratios['banana', 0]} times on the banana function without noise.",
        table=rms_offsets.add_suffix(": RMS offset"),
        seed_count=seed_count,
        figure_name="trough",
    )


EXPERIMENT = Experiment(
    measurement=Measurement(NAME, run_measurement, draw_figures),
    claims=[lambda results: evaluate_oscillation(results.read(read_table, NAME))],
)
