"""`plot` with a hyperparameter as `x`, with several `y`, and on the runs of a search."""

import numpy as np
import pandas as pd
import pytensor
import pytest

from plots.aggregation import set_settings
from reproductions.common.errors import InputError
from reproductions.plot import plot
from reproductions.sweep import Problem, compare


def make_run(method, costs, status="ok", **columns):
    epochs = np.arange(1, len(costs) + 1)
    defaults = {"method": method, "dropout": "off", "seed": 0, "epoch": epochs, "cost": costs}
    defaults |= {"test_accuracy": 0.9, "seconds": epochs, "data": "MNIST"}
    return pd.DataFrame(defaults | {"status": ["ok"] * (len(costs) - 1) + [status]} | columns)


def get_points(axes, **properties):
    """Return the points of the lines of `axes` that have these `properties`."""
    lines = [
        line
        for line in axes.lines
        if all(getattr(line, f"get_{name}")() == value for name, value in properties.items())
    ]
    return sorted(point for line in lines for point in line.get_xydata().tolist())


def test_grid_has_a_line_for_each_other_hyperparameter():
    table = pd.concat(
        make_run(f"a[lr={lr},c={c}]", [9, lr + c + seed**2], seed=seed)
        for lr in (4, 0.25, 1)
        for c in (0, 2)
        for seed in range(3)
    )
    (axes,) = plot(table, x="lr", rename={"a": "Mine"}).axes
    assert get_points(axes, label="Mine[c=0]") == [[0.25, 1.25], [1, 2], [4, 5]]
    assert get_points(axes, label="Mine[c=2]") == [[0.25, 3.25], [1, 4], [4, 7]]
    assert get_points(axes, markersize=12) == [[0.25, 1.25]]
    assert axes.get_xscale() == "log"


def test_search_separates_dropped_and_diverged_trials():
    table = pd.concat(
        [
            make_run("a[lr=1]", [5]),
            make_run("a[lr=2]", [4, 3]),
            make_run("a[lr=3]", [3, 2]),
            make_run("a[lr=4]", [np.nan], "diverged"),
        ]
    )
    (axes,) = plot(table, x="lr").axes
    assert get_points(axes, label="a") == [[2, 3], [3, 2]]
    assert get_points(axes, markerfacecolor="none", markersize=4.5) == [[1, 5]]
    assert get_points(axes, marker="x") == [[4, axes.get_ylim()[1]]]
    (axes,) = plot(table[table["status"] == "ok"], x="lr", epoch=1).axes
    assert get_points(axes, label="a") == [[1, 5], [2, 4], [3, 3]]
    with pytest.raises(InputError, match="can be: epoch, seconds, step, lr"):
        plot(table, x="rate")


def test_default_figure_of_search_labels_only_finalists():
    lengths = [1] * 8 + [2] * 4 + [4] * 2 + [8] * 2
    table = pd.concat(
        make_run(f"{rule}[lr={lr}]", np.linspace(2, 1 + lr, 8)[:length])
        for rule in "abcde"
        for lr, length in enumerate(lengths)
    )
    (axes,) = plot(table, magnify=False).axes
    labels = {text.get_text() for text in axes.texts}
    assert labels == {f"{rule}[lr={lr}]" for rule in "abcde" for lr in (14, 15)}
    assert len(axes.lines) == 80


def test_metrics_of_one_quantity_share_a_panel():
    table = make_run("a", [3, 1], validation_cost=[4, 5], test_accuracy=[0.5, 0.75])
    costs, accuracy = plot(table, ["cost", "test_accuracy", "validation_cost"]).axes
    assert [line.get_ydata().tolist() for line in costs.lines] == [[3, 1], [4, 5]]
    assert [line.get_linestyle() for line in costs.lines] == ["-", "--"]
    assert get_points(accuracy) == [[1, 0.5], [2, 0.75]]
    assert (costs.get_ylabel(), accuracy.get_ylabel()) == ("Cost", "Test accuracy")


@pytest.mark.parametrize("x", ["epoch", "lr"])
def test_rule_keeps_color_under_only(x):
    table = pd.concat(make_run(f"{rule}[lr=1]", [2, 1]) for rule in ("a", "b", "rmsprop"))

    def get_color(**options):
        lines = plot(table, x=x, **options).axes[0].lines
        return next(line.get_color() for line in lines if line.get_label().startswith("b"))

    assert get_color(only="b") == get_color()
    assert not table.attrs


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"hidden": [9]}, "Training cost without dropout"), ({"problem": "mine"}, "Training cost")],
)
def test_title_mentions_dropout_only_for_built_in_network(settings, expected):
    table = set_settings(make_run("a", [2, 1]), {"": settings})
    assert plot(table).texts[0].get_text() == expected


def test_solved_seeds_with_thinned_epochs():
    table = pd.concat(
        [
            make_run("a", [8, 4, 0], "solved", epoch=[0, 10, 13], seed=0),
            make_run("a", [8, 6, 2], epoch=[0, 10, 20], seed=1),
            make_run("b", [8, 8, 8], epoch=[0, 10, 20]),
        ]
    )
    (axes,) = plot(table.assign(wrong_outputs=table["cost"])).axes
    assert get_points(axes, label="a") == [[0, 8], [10, 5], [13, 3], [20, 1]]
    assert {"1 of 2 solved at epoch 13", "not solved"} <= {text.get_text() for text in axes.texts}
    assert axes.get_xscale() == "symlog"


@pytest.mark.usefixtures("no_report")
def test_scalar_and_array_of_one_name_have_separate_panels(tmp_path):
    def Scalar(cost, params):
        mem = pytensor.shared(1.0, name="mem")
        return [(mem, mem + 1), *((p, p / 2) for p in params)]

    def Array(cost, params):
        mem = pytensor.shared(np.ones(2), name="mem")
        return [(mem, mem * 3), *((p, p / 2) for p in params)]

    w = pytensor.shared(np.ones(2), name="w")
    compare([Scalar, Array], Problem((w**2).sum(), w, [], [()]), tmp_path, epochs=1)
    _, *panels = plot(tmp_path, watch="mem").axes
    assert {axes.get_ylabel(): axes.lines[0].get_ydata().item() for axes in panels} == {
        "mem": 2,
        "RMS of mem": pytest.approx(3),
    }
