"""Which method reaches the lowest cost on the post's network, in epochs and in seconds?"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from plots.curves import draw_curves
from plots.names import get_rule_name
from reproductions.experiments.claim import Claim, Origin, format_count, format_number
from reproductions.experiments.experiment import Experiment
from reproductions.experiments.sweeps import (
    CHANCE_COST,
    EARLY_EPOCH,
    MAIN_SWEEP,
    Results,
    Sweep,
    SweepSizes,
    compute_final_costs,
    compute_median_costs,
    draw_with_baselines,
)
from reproductions.methods.specs import parse_methods

POST_METHODS = ["rmsprop", "chf", "chf[lr=0.9]", "23mem", "minimize"]
ADDED_METHODS = ["adam", "adam[epsilon=0.001]", "smorms3", "vsgd"]
# Hessian-free with full-batch gradients and long conjugate-gradient solves.
MARTENS_HF = "hf[damping=0.1,cg_iterations=250,gradient_batches=None]"
TIMED_METHODS = ["rmsprop", "chf", "23mem", "minimize", "hf", MARTENS_HF]
LONG_RUN_HIDDEN_SIZES = (48, 48)  # a thousand epochs then take minutes rather than hours


def plan_sweeps(sizes: SweepSizes) -> dict[str, Sweep]:
    epochs = sizes.long_epochs
    return {
        MAIN_SWEEP: Sweep(POST_METHODS, epochs, sizes.seed_count),
        "added": Sweep(ADDED_METHODS, sizes.medium_epochs, sizes.seed_count),
        "minimize": Sweep(["minimize"], 2 * epochs, sizes.seed_count, dropout="on"),
        "hessian-free": Sweep(["hf"], epochs, sizes.seed_count),
        # Seconds are comparable only among runs on the same machine.
        "clock": Sweep(TIMED_METHODS, epochs, seeds=1, dropout="off"),
        "nofuss": Sweep(["nofuss", "smorms3"], epochs, seeds=1),
        "long": Sweep(
            ["rmsprop", "chf", "chf[lr=0.9]", "minimize"],
            epochs=2 * epochs if sizes.quick else 10 * epochs,
            seeds=1,
            dropout="off",
            hidden=LONG_RUN_HIDDEN_SIZES,
        ),
        "float64": Sweep(
            ["rmsprop", "chf"], epochs=3 if sizes.quick else 30, seeds=1, dtype="float64"
        ),
    }


def draw_main_sweep(results: Results, output_directory: Path) -> None:
    draw_curves(results.read_sweep(), output_directory)


def draw_long_runs(results: Results, output_directory: Path) -> None:
    draw_curves(results.read_sweep("long"), output_directory, name_suffix="-long")


def draw_timed_runs(results: Results, output_directory: Path) -> None:
    """Draw both versions of Hessian-free and the post's methods, against epochs and seconds."""
    table = results.read_sweep("clock")
    looks = {parse_methods(MARTENS_HF)[0].label: {"label": "Martens's Hessian-free"}}
    for x in "epoch", "seconds":
        draw_curves(table, output_directory, x=x, name_suffix="-clock", looks=looks)


def compare_with_rmsprop(
    statement: str,
    origin: Origin,
    table: pd.DataFrame,
    rules: Sequence[str],
    figure_name: str,
    expects_rmsprop_lower: bool = True,
) -> Claim:
    """Compare RMSprop's cost with the lowest among `rules`, at an early epoch and the last."""
    if not table["method"].map(get_rule_name).isin(rules).any():
        raise KeyError(rules[0])
    last_epoch = table["epoch"].max()
    cases = {}
    for epoch in min(EARLY_EPOCH, last_epoch // 2), last_epoch:
        for dropout, costs in compute_median_costs(table, epoch).items():
            others = costs[costs.index.map(get_rule_name).isin(rules)].dropna()
            if len(others):
                cases[f"epoch {epoch}, {dropout}"] = costs["rmsprop"], others.min(), others.idxmin()
    columns = ["RMSprop's cost", "lowest competing cost", "competing method"]
    comparison = pd.DataFrame(list(cases.values()), list(cases), columns)
    is_rmsprop_lower = comparison["RMSprop's cost"] < comparison["lowest competing cost"]
    outcomes = is_rmsprop_lower == expects_rmsprop_lower
    rmsprop_cost, other_cost, other_method = comparison.loc[f"epoch {last_epoch}, no dropout"]
    relation = "lower" if expects_rmsprop_lower else "higher"
    return Claim(
        statement=statement,
        origin=origin,
        test=f"RMSprop's cost is {relation} than the best competing method's in each case below.",
        outcomes=outcomes,
        finding=f"RMSprop's cost is {relation} in {format_count(outcomes)}, and without dropout it "
        f"ends at {format_number(rmsprop_cost)}, against {format_number(other_cost)} for "
        f"{get_rule_name(other_method)}.",
        table=comparison,
        seed_count=table[table["method"] != "rmsprop"]["seed"].nunique(),
        figure_name=figure_name,
    )


def build_comparison(
    statement: str, origin: Origin, sweep: str, rule: str, expects_rmsprop_lower: bool = True
) -> Callable[[Results], Claim]:
    """Return an evaluator that compares `rule` in `sweep` with RMSprop in the main sweep."""

    def evaluate(results: Results) -> Claim:
        table = results.read_with_baselines(sweep, ["rmsprop"])
        figure_name = f"cost-vs-epoch-{sweep}"
        return compare_with_rmsprop(
            statement, origin, table, [rule], figure_name, expects_rmsprop_lower
        )

    return evaluate


def evaluate_post_methods(main_sweep: pd.DataFrame) -> Claim:
    statement = "RMSprop outperforms every method that the post tried"
    rules = ["chf", "23mem", "minimize"]
    return compare_with_rmsprop(statement, Origin.STATEMENT, main_sweep, rules, "cost-vs-epoch")


def evaluate_martens_hf(timed_sweep: pd.DataFrame) -> Claim:
    statement = "RMSprop also outperforms Martens's full-batch version of Hessian-free"
    methods = ["rmsprop", parse_methods(MARTENS_HF)[0].label]
    table = timed_sweep[timed_sweep["method"].isin(methods)]
    return compare_with_rmsprop(
        statement, Origin.OPEN_QUESTION, table, ["hf"], "cost-vs-epoch-clock"
    )


def evaluate_wall_time(timed_sweep: pd.DataFrame) -> Claim:
    table = timed_sweep[timed_sweep["method"].isin(["rmsprop", "hf"])]
    seconds = table.groupby("method")["seconds"].max().min()
    min_costs = {
        f"within {limit:.0f} s": table[table["seconds"] <= limit].groupby("method")["cost"].min()
        for limit in (seconds / 2, seconds)
    }
    costs = pd.DataFrame(min_costs).T
    rmsprop_cost, hf_cost = costs.iloc[-1][["rmsprop", "hf"]]
    return Claim(
        statement="RMSprop also outperforms standard Hessian-free in wall-clock time",
        origin=Origin.ADDED,
        test="Without dropout, RMSprop has reached the lower cost when the faster of the two runs "
        "ends, and at half that time.",
        outcomes=costs["rmsprop"] < costs["hf"],
        finding=f"In the same time, RMSprop reaches a cost of {format_number(rmsprop_cost)} and "
        f"Hessian-free {format_number(hf_cost)}.",
        table=costs.add_prefix("lowest cost of "),
        seed_count=table["seed"].nunique(),
        figure_name="cost-vs-seconds-clock",
    )


def evaluate_minimize_failure(dropout_sweep: pd.DataFrame, main_sweep: pd.DataFrame) -> Claim:
    tables = {
        "dropout": dropout_sweep,
        "no dropout": main_sweep.query("method == 'minimize' and dropout == 'off'"),
    }
    has_stopped = {}
    columns = {}
    for name, table in tables.items():
        last_rows = table.groupby("seed").tail(1).set_index("seed")
        has_stopped[name] = last_rows["status"] == "stopped"
        descriptions = last_rows["epoch"].map("stops at epoch {}".format)
        columns[name] = descriptions.where(has_stopped[name], "does not stop")
    return Claim(
        statement="minimize fails under dropout",
        test="With dropout, each run stops after two consecutive failed line searches. Without "
        f"dropout, none stops in {main_sweep['epoch'].max()} epochs.",
        outcomes=has_stopped["dropout"] & (not has_stopped["no dropout"].any()),
        finding=f"It stops early in {format_count(has_stopped['dropout'], 'runs')} with dropout, "
        f"and in {has_stopped['no dropout'].sum()} without.",
        table=pd.DataFrame(columns),
        seed_count=dropout_sweep["seed"].nunique(),
        figure_name="cost-vs-epoch-dropout",
    )


def evaluate_minimize_progress(dropout_sweep: pd.DataFrame) -> Claim:
    min_costs = compute_final_costs(dropout_sweep).droplevel(["method", "dropout"])
    return Claim(
        statement="minimize still reduces the cost under dropout",
        test="For each seed, its lowest cost is under half of chance level.",
        outcomes=min_costs < CHANCE_COST / 2,
        finding=f"Its cost falls to {format_number(min_costs.median())}, where chance level is "
        f"{format_number(CHANCE_COST)}.",
        table=min_costs.to_frame("lowest cost"),
        seed_count=len(min_costs),
    )


def evaluate_long_runs(long_sweep: pd.DataFrame) -> Claim:
    last_epoch = long_sweep["epoch"].max()
    target_epoch = max(last_epoch // 10, 1)
    target_cost = compute_median_costs(long_sweep, target_epoch).loc["rmsprop", "no dropout"]
    other_methods = long_sweep[long_sweep["method"] != "rmsprop"].groupby("method")
    min_costs = other_methods["cost"].min()
    table = min_costs.to_frame("cost").assign(epochs=other_methods["epoch"].max())
    table.loc["rmsprop"] = target_cost, target_epoch
    return Claim(
        statement="Given enough epochs, CHF and minimize reach RMSprop's cost",
        origin=Origin.CONJECTURE,
        test=f"The network has {LONG_RUN_HIDDEN_SIZES[0]} units per layer, and no dropout. Within "
        f"{last_epoch:,} epochs, minimize, and CHF at lr 0.1 and at 0.9, each come within 10 times "
        f"RMSprop's cost at epoch {target_epoch}.",
        outcomes=min_costs <= 10 * target_cost,
        finding="With far more epochs, CHF at its better learning rate reaches "
        f"{format_number(min_costs.drop('minimize').min())} and minimize "
        f"{format_number(min_costs['minimize'])}, against RMSprop's {format_number(target_cost)}.",
        table=table,
        seed_count=long_sweep["seed"].nunique(),
        figure_name="cost-vs-epoch-long",
    )


def evaluate_precision(float32_sweep: pd.DataFrame, float64_sweep: pd.DataFrame) -> Claim:
    epoch = float64_sweep["epoch"].max()
    costs64 = compute_median_costs(float64_sweep, epoch)
    costs32 = compute_median_costs(float32_sweep, epoch).loc[costs64.index]
    is_rmsprop_lower32 = costs32.loc["rmsprop"] < costs32.loc["chf"]
    is_rmsprop_lower64 = costs64.loc["rmsprop"] < costs64.loc["chf"]
    is_same_order = is_rmsprop_lower32 == is_rmsprop_lower64
    columns = {"cost in float32": costs32.stack(), "cost in float64": costs64.stack()}
    return Claim(
        statement="float32 leaves the conclusion unchanged",
        origin=Origin.ADDED,
        test=f"At epoch {epoch}, RMSprop and CHF rank the same in float32 and float64, with and "
        "without dropout.",
        outcomes=is_same_order,
        finding=f"The ranking is the same at both precisions in {format_count(is_same_order)}.",
        table=pd.DataFrame(columns),
        seed_count=float64_sweep["seed"].nunique(),
    )


EXPERIMENT = Experiment(
    plan_sweeps=plan_sweeps,
    claims=[
        lambda results: evaluate_post_methods(results.read_sweep()),
        lambda results: evaluate_minimize_failure(
            results.read_sweep("minimize"), results.read_sweep()
        ),
        lambda results: evaluate_minimize_progress(results.read_sweep("minimize")),
        lambda results: evaluate_long_runs(results.read_sweep("long")),
        build_comparison(
            "RMSprop also outperforms standard Hessian-free",
            Origin.OPEN_QUESTION,
            sweep="hessian-free",
            rule="hf",
        ),
        lambda results: evaluate_martens_hf(results.read_sweep("clock")),
        lambda results: evaluate_wall_time(results.read_sweep("clock")),
        build_comparison(
            "RMSprop also outperforms LeCun's vSGD",
            Origin.OPEN_QUESTION,
            sweep="added",
            rule="vsgd",
        ),
        build_comparison(
            "A rule with no hyperparameters to tune can outperform RMSprop",
            Origin.OPEN_QUESTION,
            sweep="nofuss",
            rule="nofuss",
            expects_rmsprop_lower=False,
        ),
        build_comparison(
            "RMSprop also outperforms Adam, at either ε", Origin.ADDED, sweep="added", rule="adam"
        ),
        build_comparison(
            "RMSprop also outperforms SMORMS3", Origin.ADDED, sweep="added", rule="smorms3"
        ),
        lambda results: evaluate_precision(results.read_sweep(), results.read_sweep("float64")),
    ],
    sweep_figures=[
        draw_main_sweep,
        partial(draw_with_baselines, name="added", baselines=["rmsprop"]),
        partial(draw_with_baselines, name="hessian-free", baselines=POST_METHODS),
        partial(draw_with_baselines, name="nofuss", baselines=["rmsprop"]),
        draw_long_runs,
        draw_timed_runs,
    ],
)
