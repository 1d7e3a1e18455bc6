"""Is the ratio of gradient to curvature roughly constant, and does that fail in a deep network?

Narrow rectifier networks, shallow and deep, are trained without dropout. `init` is post for the
post's initialisation, with which each layer attenuates a signal, or he for He initialisation, which
preserves its variance.

With the post's initialisation, a deep network's gradients start far below the square root of
RMSprop's ε. That alone would stall RMSprop, whatever the curvature, so each run is repeated with a
negligible ε. costs.csv has the mean `cost` in the last epoch of each run.

ratios.csv is from the run with the default learning rate and the negligible ε. It has a row for
each layer at the start (epoch 0) and after each epoch. A weight's ratio is the RMS of its gradient
over some batches, divided by its mean curvature, which is bbprop's estimate of the Hessian's
diagonal. `ratio_10`, `ratio_50` and `ratio_90` are percentiles over the weights where both are
positive.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytensor
from matplotlib.axes import Axes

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
from reproductions.problems.architecture import Architecture
from reproductions.problems.network import Network
from reproductions.problems.problem import Problem
from reproductions.storage import measurement
from symbolic import fast_mode
from symbolic.autodiff.curvature import bbprop
from symbolic.full_batch.base import Batch
from symbolic.graph.variables import as_list

NAME = "depth"
DEFAULT_EPSILON = 1e-6
NEGLIGIBLE_EPSILON = 1e-30
PERCENTILES = (10, 50, 90)
_RUN_COLUMNS = {"depth": "int64", "init": "str", "seed": "int64"}
COLUMNS = {
    "costs": {**_RUN_COLUMNS, "epsilon": "float64", "lr": "float64", "cost": "float64"},
    "ratios": {
        **_RUN_COLUMNS,
        "epoch": "int64",
        "layer": "int64",
        **{f"ratio_{percentile}": "float64" for percentile in PERCENTILES},
    },
}


@dataclass(frozen=True)
class DepthConfig:
    seeds: int = 3
    epochs: int = 3
    width: int = 100
    depths: tuple[int, ...] = (2, 8)  # hidden layers
    rates: tuple[float, ...] = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
    probe_batches: int = 20


QUICK_CONFIG = DepthConfig(
    seeds=1, epochs=2, width=32, depths=(2, 4), rates=(1e-3,), probe_batches=4
)


def compile_ratio_function(problem: Problem) -> Callable[[Sequence[Batch]], list[np.ndarray]]:
    """Return a function from batches to each layer's ratios, at the current weights."""
    params = as_list(problem.params)
    assert problem.outputs is not None
    curvatures = bbprop(problem.outputs, problem.output_curvature, params)
    outputs = [*pytensor.grad(problem.cost, params), *curvatures]
    compute_derivatives = pytensor.function(list(problem.inputs), outputs, mode=fast_mode())

    def compute_ratios(batches: Sequence[Batch]) -> list[np.ndarray]:
        samples = [
            [array.astype("float64") for array in compute_derivatives(*batch)] for batch in batches
        ]
        stacks = [np.array(arrays) for arrays in zip(*samples, strict=True)]
        ratios = []
        for gradients, diagonals in zip(stacks[: len(params)], stacks[len(params) :], strict=True):
            rms_gradient = np.sqrt((gradients**2).mean(axis=0))
            curvature = diagonals.mean(axis=0)
            is_positive = (rms_gradient > 0) & (curvature > 0)
            ratios.append(rms_gradient[is_positive] / curvature[is_positive])
        return ratios

    return compute_ratios


def _measure_costs(runner: NetworkRunner, config: DepthConfig) -> Iterator[tuple[float, ...]]:
    epsilons = DEFAULT_EPSILON, NEGLIGIBLE_EPSILON
    for seed, epsilon, lr in product(range(config.seeds), epsilons, config.rates):
        spec = f"rmsprop[lr={lr},epsilon={epsilon}]"
        cost = runner.compute_final_cost(spec, runner.build_problem(seed), config.epochs)
        yield seed, epsilon, lr, cost


def _measure_ratios(runner: NetworkRunner, config: DepthConfig) -> Iterator[tuple[float, ...]]:
    spec = f"rmsprop[epsilon={NEGLIGIBLE_EPSILON}]"
    # All runs of a rule use one trainer's shared variables, so one compiled function serves them.
    shared_problem = runner.start_run(spec, runner.build_problem(0)).step.problem
    compute_ratios = compile_ratio_function(shared_problem)
    batches = runner.batches[: config.probe_batches]
    for seed in range(config.seeds):
        trainer = runner.start_run(spec, runner.build_problem(seed))
        for epoch in range(config.epochs + 1):
            if epoch > 0:
                runner.train_epochs(trainer, 1)
            for layer, ratios in enumerate(compute_ratios(batches), 1):
                if len(ratios):  # empty if every unit of some layer is inactive
                    yield seed, epoch, layer, *np.percentile(ratios, PERCENTILES)


def compute_tables(
    networks: Mapping[tuple[int, str], Network], config: DepthConfig
) -> measurement.Tables:
    """Measure each network in `networks`, whose keys are (depth, init)."""
    rows: dict[str, list[tuple[object, ...]]] = {name: [] for name in COLUMNS}
    for key, network in networks.items():
        runner = NetworkRunner(network)
        rows["costs"] += [(*key, *row) for row in _measure_costs(runner, config)]
        rows["ratios"] += [(*key, *row) for row in _measure_ratios(runner, config)]
    return {name: pd.DataFrame(rows[name], columns=list(COLUMNS[name])) for name in COLUMNS}


def run_measurement(
    directory: Path, data: Path | None = None, quick: bool = False, label: str | None = None
) -> None:
    """Compute the tables and store them in `directory`, unless they are up to date."""
    config = QUICK_CONFIG if quick else DepthConfig()
    dataset = load(data, quick, label=label)
    networks: dict[tuple[int, str], Network] = {}
    for depth in config.depths:
        network = build_narrow_network(dataset, [config.width] * depth)
        networks[depth, "post"] = network
        networks[depth, "he"] = replace(network, architecture=Architecture(init="he"))
    settings = asdict(config) | {"data": dataset.name, "data_sha256": dataset.digest}
    graphs = [list_cache_key_parts(["rmsprop"], network) for network in networks.values()]
    measurement.measure_if_needed(
        directory, NAME, settings, graphs, lambda: compute_tables(networks, config)
    )


def read_table(directory: Path, name: str) -> pd.DataFrame:
    """Return the stored table `name`: costs or ratios."""
    return measurement.read_table(directory, name, COLUMNS[name])


_INIT_LABELS = {"post": "the post's", "he": "He"}


def draw_figures(directory: Path, output_directory: Path) -> list[Path]:
    """Draw a column for each network: RMSprop's cost by learning rate, and the ratio by layer."""
    settings = measurement.read_settings(directory)
    costs_by_network = read_table(directory, "costs").groupby(["depth", "init"])
    ratios = read_table(directory, "ratios")
    with figure(output_directory / "depth", (10.0, 6.0)) as fig:
        panels = fig.subplots(2, len(costs_by_network), sharey="row", squeeze=False)
        for (top, bottom), ((depth, init), runs) in zip(panels.T, costs_by_network, strict=True):
            top.set_title(f"{depth} hidden layers,\n{_INIT_LABELS[init]} initialisation")
            _plot_costs(top, runs)
            _plot_ratios(bottom, ratios[(ratios["depth"] == depth) & (ratios["init"] == init)])
        label_clipped_cost_axis(panels[0, 0])
        panels[1, 0].set_ylabel("Gradient / curvature\n(band: 10–90% of weights)")
        for axes in panels[:, -1]:
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        title = f"RMSprop on shallow and deep networks of width {settings['width']}"
        caption = format_cost_caption(settings["epochs"], settings["data"], settings["seeds"])
        fig.suptitle(f"{title}\n{caption}", size=11)
    return [output_directory / "depth.png"]


def _plot_costs(axes: Axes, runs: pd.DataFrame) -> None:
    for variant, (epsilon, rows) in enumerate(runs.groupby("epsilon", sort=False)):
        medians = rows.groupby("lr")["cost"].median().clip(upper=MAX_COST)
        axes.loglog(medians, label=f"ε = {epsilon:g}", **get_line_style("rmsprop", variant))
    axes.set_xlabel("Learning rate (lr)")
    axes.minorticks_off()


def _plot_ratios(axes: Axes, ratios: pd.DataFrame) -> None:
    for epoch, label, style in (
        (0, "at the start", get_line_style("sgd")),
        (ratios["epoch"].max(), "at the end", get_line_style("rmsprop")),
    ):
        medians = ratios[ratios["epoch"] == epoch].groupby("layer").median(numeric_only=True)
        axes.semilogy(medians["ratio_50"], label=label, **style)
        band = medians.index, medians["ratio_10"], medians["ratio_90"]
        axes.fill_between(*band, color=style["color"], alpha=0.15, linewidth=0)
    axes.set(xlabel="Weight layer", xticks=ratios["layer"].unique())


_SETUP = (
    "Narrow networks, shallow and deep, train for a few epochs without dropout. They use the "
    "post's initialisation, or He initialisation, which is designed for deep networks."
)
_RATIO_DEFINITION = (
    "A weight's ratio is its RMS gradient over its curvature, and a layer's is their median."
)


def _compute_spread(values: pd.Series) -> float:
    return float(values.max() / values.min())


def _compute_ratio_spreads(ratios: pd.DataFrame) -> pd.DataFrame:
    """Return the factors by which the ratio varies, with a row for each network."""

    def compute_run_spreads(run: pd.DataFrame) -> pd.Series:
        final_rows = run[run["epoch"] == run["epoch"].max()]
        spreads = {
            "among weights": (final_rows["ratio_90"] / final_rows["ratio_10"]).max(),
            "among layers": _compute_spread(final_rows["ratio_50"]),
            "over time": run.groupby("layer")["ratio_50"].agg(_compute_spread).max(),
            "over layers and time": _compute_spread(run["ratio_50"]),
        }
        return pd.Series(spreads)

    runs = ratios.groupby(list(_RUN_COLUMNS)).apply(compute_run_spreads, include_groups=False)
    return runs.groupby(["depth", "init"]).median()


def _label_networks(table: pd.DataFrame) -> pd.DataFrame:
    table = table.rename(index=_INIT_LABELS, level="init")
    return table.rename_axis(["hidden layers", "initialisation"])


def evaluate_constant_ratio(ratios: pd.DataFrame) -> Claim:
    spreads = _compute_ratio_spreads(ratios).drop(columns="over layers and time")
    shallow_spreads = spreads.loc[(ratios["depth"].min(), "post")]
    factors = shallow_spreads.map(format_number)
    return Claim(
        statement="The ratio of gradient to curvature is very roughly constant",
        origin=Origin.CONJECTURE,
        test=f"{_SETUP} {_RATIO_DEFINITION} In the shallow network with the post's initialisation, "
        "the ratio varies by a factor of 10 at most: from the 10th to the 90th percentile of any "
        "layer's weights at the end, among the layers at the end, and in any layer from the start "
        "to the end.",
        outcomes=shallow_spreads <= 10,
        finding=f"In a shallow network it varies by a factor of {factors['among layers']} among "
        f"layers, {factors['among weights']} among a layer's weights, and {factors['over time']} "
        "over time.",
        table=_label_networks(spreads.add_prefix("factor ")),
        seed_count=ratios["seed"].nunique(),
        figure_name="depth",
    )


def evaluate_depth(costs: pd.DataFrame, ratios: pd.DataFrame) -> Iterator[Claim]:
    seed_count = costs["seed"].nunique()
    shallow_post = costs["depth"].min(), "post"
    deep_post = costs["depth"].max(), "post"
    deep_he = costs["depth"].max(), "he"
    medians = costs.groupby(["depth", "init", "epsilon", "lr"])["cost"].median()

    best_costs = medians.groupby(["depth", "init", "epsilon"]).min().unstack()
    spreads = _compute_ratio_spreads(ratios)["over layers and time"]
    table = best_costs.rename(columns="best cost at ε = {:g}".format)
    table["factor by which the ratio varies"] = spreads
    yield Claim(
        statement="RMSprop's assumption fails in a deep network that is not designed for it",
        origin=Origin.CONJECTURE,
        test=f"{_SETUP} {_RATIO_DEFINITION} Over layers and time, the ratio varies 10 times as "
        "much in the deep network with the post's initialisation as in the shallow one, and as "
        "with He initialisation. At its best learning rate, RMSprop's cost there is at least twice "
        "that with He initialisation: at its default ε, and at one so small that vanishing "
        "gradients cannot stall it.",
        outcomes=[
            spreads[deep_post] >= 10 * spreads[shallow_post],
            spreads[deep_post] >= 10 * spreads[deep_he],
            *(best_costs.loc[deep_post] >= 2 * best_costs.loc[deep_he]),
        ],
        finding="With the post's initialisation, a deep network's best cost is "
        f"{format_number(best_costs.loc[deep_post, DEFAULT_EPSILON])}, or "
        f"{format_number(best_costs.loc[deep_post, NEGLIGIBLE_EPSILON])} with a negligible ε, "
        f"against {format_number(best_costs.loc[deep_he, DEFAULT_EPSILON])} with He's.",
        table=_label_networks(table),
        seed_count=seed_count,
        figure_name="depth",
    )

    default_costs = medians.xs((DEFAULT_EPSILON, 1e-3), level=["epsilon", "lr"])
    yield Claim(
        statement="An architecture can be designed to suit RMSprop",
        test=f"{_SETUP} At RMSprop's defaults, the deep network with He initialisation ends within "
        "twice the cost of the shallow one with the post's.",
        outcomes=[default_costs[deep_he] <= 2 * default_costs[shallow_post]],
        finding="At the defaults, a deep network with He initialisation reaches a cost of "
        f"{format_number(default_costs[deep_he])}, and a shallow one with the post's "
        f"{format_number(default_costs[shallow_post])}.",
        table=_label_networks(default_costs.to_frame("cost at the defaults")),
        seed_count=seed_count,
        figure_name="depth",
    )


EXPERIMENT = Experiment(
    measurement=Measurement(NAME, run_measurement, draw_figures),
    claims=[
        lambda results: evaluate_constant_ratio(results.read(read_table, NAME, "ratios")),
        lambda results: evaluate_depth(
            results.read(read_table, NAME, "costs"), results.read(read_table, NAME, "ratios")
        ),
    ],
)
