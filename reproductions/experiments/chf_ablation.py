"""Which component makes CHF worse than RMSprop? An ablation, with one change at a time."""

from functools import partial

import pandas as pd
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from reproductions.experiments.claim import (
    Claim,
    Origin,
    format_count,
    format_number,
    format_percent,
)
from reproductions.experiments.experiment import Experiment
from reproductions.experiments.sweeps import (
    CHANCE_COST,
    Sweep,
    SweepSizes,
    compute_median_costs,
    draw_with_baselines,
)
from reproductions.methods.specs import Spec
from symbolic.full_batch.hessian_free import build_gauss_newton_product
from symbolic.rules.chf import nonzero
from symbolic.updates import blocks
from symbolic.updates.blocks import Blocks, as_one_vector
from symbolic.updates.decorator import update_rule

NAME = "altered"
BASELINES = ["rmsprop", "chf"]


@update_rule
@as_one_vector
def chf_with(
    cost: TensorVariable,
    x: Blocks,
    outputs: TensorVariable,
    mem: float | None = None,
    decays: int = 2,
    direction: str = "mG",
    curvature: str = "hessian",
) -> list[tuple[Blocks | SharedVariable, Blocks | TensorVariable]]:
    """Return the updates of CHF at lr 0.1, with the changes that the arguments select.

    `mem` fixes the memory at that many steps. `decays=1` omits the second decay of the averages.
    `direction="rms"` divides mG by the square root of mG2, as RMSprop does.
    `curvature="gauss-newton"` replaces the Hessian by the Gauss-Newton matrix at `outputs`.
    """
    g = blocks.grad(cost=cost, wrt=x)
    memory: SharedVariable = pytensor.shared(float(mem or 100), name="mem")
    r = 1.0 / memory
    rn = 1.0 - r
    mG = blocks.shared(x.get_value() * 0.0, name="mG")
    mG2 = blocks.shared(x.get_value() * 0.0, name="mG2")
    mHd = blocks.shared(x.get_value() * 0.0, name="mHd")

    mG_ = rn * mG + r * g
    mG2_ = rn * mG2 + r * g * g
    normalized = (m / pt.sqrt(v + 1e-6) for m, v in zip(mG_.parts, mG2_.parts, strict=True))
    d = {"mG": mG_, "rms": Blocks(normalized, x.params)}[direction]
    Gd = Blocks(build_gauss_newton_product(cost, [outputs], x.parts, d.parts), x.params)
    mHd_ = rn * mHd + r * {"hessian": blocks.Rop(g, x, d), "gauss-newton": Gd}[curvature]
    l_ = mG_.dot(d) / (abs(d.dot(mHd_)) + 1e-8)

    second_decay = {1: 1, 2: rn}[decays]
    adapted_memory = 1.0 + memory * (1.0 - 0.1 * mG_.dot(mG_) / nonzero(blocks.sum(mG2_)))
    return [
        (x, x - r * l_ * d),
        (mG, mG_ * second_decay),
        (mHd, mHd_ * second_decay),
        (mG2, mG2_ * second_decay),
        (memory, memory if mem else adapted_memory),
    ]


def plan_sweeps(sizes: SweepSizes) -> dict[str, Sweep]:
    methods: list[Spec] = [
        (chf_with, {"mem": [3, 10]}),
        (chf_with, {"decays": 1}),
        (chf_with, {"direction": "rms"}),
        (chf_with, {"curvature": "gauss-newton"}),
        (chf_with, {"mem": 10, "direction": "rms", "curvature": "gauss-newton"}),
        "chf[lr=1.0]",
    ]
    return {NAME: Sweep(methods, sizes.short_epochs, sizes.seed_count)}


def evaluate_high_learning_rates(main_sweep: pd.DataFrame, ablation: pd.DataFrame) -> Claim:
    cases = {}
    spike_flags = []
    for label, table in ("chf[lr=0.9]", main_sweep), ("chf[lr=1.0]", ablation):
        epoch = table["epoch"].max()
        rows = table[table["method"] == label].query("epoch > 1")
        is_spike = ~(rows["cost"] < CHANCE_COST)  # also true for NaN
        spike_flags.append(is_spike.groupby([rows["dropout"], rows["seed"]]).any())
        for dropout, medians in compute_median_costs(table, epoch).items():
            cases[f"{label}, epoch {epoch}, {dropout}"] = medians[label], medians["chf"]
    costs = pd.DataFrame(cases, index=["cost", "cost at lr 0.1"]).T
    is_no_higher = costs["cost"] <= costs["cost at lr 0.1"]
    return Claim(
        statement="CHF can run at lr 0.9 or 1",
        test="With and without dropout, its final cost is no higher than at lr 0.1. After epoch 1, "
        "no run's cost spikes above chance level.",
        outcomes=[*is_no_higher, *(not flags.any() for flags in spike_flags)],
        finding=f"Its final cost is no higher than at its default in {format_count(is_no_higher)}, "
        f"and {format_percent(pd.concat(spike_flags).mean())} of its runs spike.",
        table=costs,
        seed_count=main_sweep["seed"].nunique(),
        figure_name="cost-vs-epoch",
    )


def evaluate_memory_update(ablation: pd.DataFrame) -> Claim:
    epoch = ablation["epoch"].max()
    costs = compute_median_costs(ablation, epoch)
    single_changes = costs.filter(regex=r"^chf_with[^,]*$", axis=0)
    best_method = single_changes["no dropout"].idxmin()
    best_change = best_method.removeprefix("chf_with").strip("[]")
    return Claim(
        statement="Of CHF's components, the update of its memory harms it most",
        origin=Origin.ADDED,
        test=f"At epoch {epoch}, with and without dropout, the single change that lowers the cost "
        "most is to fix CHF's memory, mem, at a constant number of steps. chf_with is CHF with the "
        "changes in its brackets.",
        outcomes=single_changes.idxmin().str.contains("mem="),
        finding=f"The best single change, {best_change}, takes the cost from "
        f"{format_number(costs.loc['chf', 'no dropout'])} to "
        f"{format_number(costs.loc[best_method, 'no dropout'])} without dropout.",
        table=costs.drop("chf[lr=1.0]").add_prefix("cost, "),
        seed_count=ablation["seed"].nunique(),
        figure_name="cost-vs-epoch-altered",
    )


EXPERIMENT = Experiment(
    plan_sweeps=plan_sweeps,
    claims=[
        lambda results: evaluate_high_learning_rates(
            results.read_sweep(), results.read_with_baselines(NAME, BASELINES)
        ),
        lambda results: evaluate_memory_update(results.read_with_baselines(NAME, BASELINES)),
    ],
    sweep_figures=[partial(draw_with_baselines, name=NAME, baselines=BASELINES)],
)
