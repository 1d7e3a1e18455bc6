import numpy as np
import pandas as pd
import pytest

from plots.aggregation import SELECTION_NOTES
from reproductions.analysis.figure_rows import select_curves
from reproductions.analysis.report import export_summary, print_report
from reproductions.analysis.report_table import format_summary
from reproductions.common.errors import InputError
from reproductions.summary import summary
from reproductions.table import write_table


def make_table(costs_by_label, **columns):
    """Return a run for each label. A final cost of NaN marks the run as diverged."""
    rows = [
        (label, epoch, cost, "diverged" if epoch == len(costs) and np.isnan(cost) else "ok")
        for label, costs in costs_by_label.items()
        for epoch, cost in enumerate(costs, 1)
    ]
    table = pd.DataFrame(rows, columns=["method", "epoch", "cost", "status"])
    return table.assign(dropout="off", seed=0, data="MNIST", test_accuracy=np.nan).assign(**columns)


def test_best_ignores_test_metric_and_non_finite_runs():
    table = make_table(
        {"a[lr=1]": [1, 0.2], "a[lr=2]": [1, 0.1], "a[lr=3]": [0.01, np.nan], "b": [1, 0.5]},
        test_accuracy=[0.99] * 2 + [0.9] * 6,
    )
    non_finite = make_table({"a[lr=4]": [np.nan, np.nan]}, status="ok", test_accuracy=0.9)
    selected = select_curves(pd.concat([table, non_finite]), best_only=True)
    assert set(selected["method"]) == {"a[lr=2]", "b"}


def test_curve_limit_keeps_every_rule():
    table = make_table({"worst": [9, 8]} | {f"m[lr={lr}]": [2, 1 + lr / 99] for lr in range(70)})
    selected = select_curves(table)
    assert set(selected["method"]) == {"worst", *(f"m[lr={lr}]" for lr in range(59))}
    assert "60 of 71 configurations" in selected.attrs[SELECTION_NOTES]["off"]
    assert not table.attrs


def test_dropout_values_are_selected_separately():
    off = make_table({"a[lr=1]": [1], "a[lr=2]": [2]})
    on = make_table({"a[lr=1]": [2], "a[lr=2]": [1]}, dropout="on")
    selected = select_curves(pd.concat([off, on]), best_only=True)
    assert selected.set_index("dropout")["method"].to_dict() == {"off": "a[lr=1]", "on": "a[lr=2]"}


def make_seeds(label, costs_by_seed):
    tables = [make_table({label: costs}, seed=seed) for seed, costs in enumerate(costs_by_seed)]
    return pd.concat(tables)


def summarize(*tables, **options):
    table = pd.concat(tables)
    return summary(table.assign(seconds=table["epoch"]), **options).set_index("method")


def test_extended_winners_are_compared_at_their_last_epoch(tmp_path, capsys):
    """Adam leads after 2 epochs of tuning, and RMSprop after the winners are extended to 4."""
    table = pd.concat(
        [
            make_table({"adam[lr=1]": [9, 6], "rmsprop[lr=1]": [9, 8]}),
            make_seeds("adam[lr=2]", [[9, 5, 4, 3], [9, 7, 6, 5], [9, 7, 5, 4]]),
            make_seeds("rmsprop[lr=2]", [[9, 7, 4, 1], [9, 9, 6, 3], [9, 9, 5, 2]]),
        ]
    ).assign(seconds=1.0)
    write_table(tmp_path / "results.csv", table)
    rows = summary(tmp_path).set_index("method")
    assert rows.loc["adam[lr=2]", ["epoch", "seeds", "mean", "difference"]].tolist() == [4, 3, 4, 2]
    assert set(select_curves(table, best_only=True)["method"]) == set(rows.index)
    print_report(table[table["method"] == "adam[lr=2]"], tmp_path)
    assert format_summary(summary(tmp_path), "text", {}) in capsys.readouterr().out
    assert summary(tmp_path, epoch=2).set_index("method")["difference"].min() == -2


def test_shorter_rule_does_not_set_the_epoch_of_others():
    table = make_table({"rmsprop": [9, 8], "a": [7, 6, 5], "b": [7, 3, 1]})
    rows = summarize(table)
    assert rows[["epoch", "mean", "difference"]].to_numpy().tolist() == [
        [2, 8, 2],
        [3, 5, 0],
        [3, 1, -4],
    ]
    assert summarize(table, baseline="rmsprop")["difference"].isna().tolist() == [False, True, True]
    assert summarize(table, only="b").index.tolist() == ["b"]


def test_shorter_leader_of_widened_grid_is_reported():
    rows = summarize(make_table({"a[lr=1]": [9, 7], "a[lr=2]": [9, 6, 5], "a[lr=4]": [9, 4]}))
    assert rows["early_leader"].to_dict() == {"a[lr=2]": "a[lr=4]"}
    assert "a[lr=4] led" in format_summary(rows.reset_index(), "text", {})


@pytest.mark.parametrize(("cost", "expected"), [(1, "a[lr=1]"), (2, "a[lr=2]"), (3, "a[lr=2]")])
def test_unequal_seeds_are_compared_on_shared_seeds(cost, expected):
    rows = summarize(make_seeds("a[lr=1]", [[cost]]), make_seeds("a[lr=2]", [[2], [5], [6]]))
    assert rows.index.tolist() == [expected]


@pytest.mark.parametrize("random_seed", range(5))
def test_halving_on_random_costs_selects_best_finalist(random_seed):
    rng = np.random.default_rng(random_seed)
    costs = {f"a[lr={lr}]": rng.integers(1, 9, (3, 4)) for lr in range(8)}
    remaining, tables = list(costs), []
    for epoch in 1, 2:
        remaining.sort(key=lambda label, epoch=epoch: costs[label][0, epoch - 1])
        dropped, remaining = remaining[len(remaining) // 2 :], remaining[: len(remaining) // 2]
        tables += [make_table({label: costs[label][0, :epoch]}) for label in dropped]
    (row,) = summarize(*tables, *(make_seeds(x, costs[x]) for x in remaining)).itertuples()
    assert np.median(costs[row.Index][:, -1]) == min(np.median(costs[x][:, -1]) for x in remaining)
    assert (row.epoch, row.seeds, row.early_leader) == (4, 3, "")


def test_best_epoch_of_each_seed_ignores_test_data():
    table = make_seeds("a", [[1, 1, 1, 1], [1, 1, 1, np.nan]])
    table["validation_cost"] = [5, 2, 2, 3, 5, 4, 3, np.nan]
    table["test_cost"] = [1, 20, 2, 3, 1, 2, 30, np.nan]
    (row,) = summarize(table, epoch="best").itertuples()
    assert (row.measure, row.mean, row.best_epoch, row.lost) == ("test_cost", 25, 2.5, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": "best"}, "Train with validation data"),
        ({"epoch": 3}, "integer in 1..2"),
        ({"epoch": "last"}, "integer in 1..2"),
        ({"by": "test_accuracy"}, "would bias"),
        ({"by": "validation_cost"}, "no validation_cost"),
    ],
)
def test_reject_invalid_selection(options, message):
    with pytest.raises(InputError, match=message):
        summarize(make_table({"a": [2, 1]}, test_accuracy=0.5), **options)


def test_solved_runs_with_thinned_epochs():
    def make_run(label, seed, last_epoch, wrong_outputs):
        table = make_table({label: [9, 9, 9]}, seed=seed, epoch=[0, 10, last_epoch])
        status = ["ok", "ok", "ok" if wrong_outputs else "solved"]
        return table.assign(wrong_outputs=[9, 5, wrong_outputs], status=status)

    rows = summarize(
        *(make_run("a[lr=1]", 0, 11, 0), make_run("a[lr=1]", 1, 100, 1)),
        *(make_run("a[lr=2]", 0, 52, 0), make_run("a[lr=2]", 1, 56, 0)),
        *(make_run("a[lr=3]", 0, 60, 0), make_run("a[lr=3]", 1, 70, 0)),
        *(make_run("b", 0, 100, 4), make_run("b", 1, 100, 2)),
    )
    assert rows.loc["a[lr=2]", ["reached", "epochs_to_target", "mean"]].tolist() == [2, 54, 0]
    assert rows.loc["b", ["reached", "epoch", "difference"]].tolist() == [0, 100, 3]


def test_accuracy_interval_is_clipped():
    rows = summarize(make_seeds("a", [[1], [1]]).assign(test_accuracy=[0.97, 0.99]))
    assert rows[["low", "high"]].to_numpy().tolist() == [[pytest.approx(0.98 - 0.127062), 1]]
    assert "98% [85%, 100%]" in format_summary(rows.reset_index(), "text", {})


def test_printed_median_counts_infinite_cost(tmp_path, capsys):
    table = make_seeds("a", [[1], [np.inf], [np.inf]]).assign(seconds=2.0)
    write_table(tmp_path / "results.csv", table)
    print_report(table, tmp_path)
    assert capsys.readouterr().out.splitlines()[1].split() == ["a", "off", "1", "inf", "2.0"]


def test_summary_file_has_an_empty_cell_without_early_leader(tmp_path):
    path = export_summary(summarize(make_table({"a": [2, 1]})).reset_index(), tmp_path)
    assert pd.read_csv(path)["early_leader"].isna().all()


def test_caption_gives_the_direction_of_a_custom_criterion():
    table = make_table({"a[lr=1]": [1], "a[lr=2]": [1]}, validation_error=[0.3, 0.2])
    rows = summarize(table, by="validation_error").reset_index()
    assert rows["method"].tolist() == ["a[lr=2]"]
    assert "by lowest validation error" in " ".join(format_summary(rows, "text", {}).split())
