import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import stats

from reproductions.analysis.figure_rows import select_curves
from reproductions.analysis.report import print_summary
from reproductions.cli import descent
from reproductions.common.errors import InputError
from reproductions.plot import plot
from reproductions.summary import summary
from reproductions.table import write_table

LABELS = ["rmsprop[lr=0.001]", "rmsprop[lr=0.01]", "a[lr=1]", "a[lr=2]", "a[lr=4]"]
METRICS = ["cost", "validation_cost", "validation_accuracy", "test_cost", "test_accuracy"]


def make_results(random_seed=0, labels=LABELS, seed_count=5):
    """Return a table of three epochs, with random metrics."""
    rng = np.random.default_rng(random_seed)
    index = pd.MultiIndex.from_product(
        [labels, range(seed_count), [1, 2, 3]], names=["method", "seed", "epoch"]
    )
    table = index.to_frame(index=False).assign(dropout="off", status="ok", data="random")
    for metric in METRICS:
        table[metric] = rng.uniform(size=len(table))
    return table.assign(seconds=table["epoch"] * 10.0)


@pytest.mark.parametrize("random_seed", range(5))
@pytest.mark.parametrize("by", [None, "validation_cost"])
def test_selection_and_intervals_match_scipy(random_seed, by):
    y = "test_cost"
    table = make_results(random_seed)
    final = table[table["epoch"] == 3].pivot(index="seed", columns="method")
    losses = final[by].median() if by else -final["validation_accuracy"].median()
    baseline = losses[LABELS[:2]].idxmin()
    best = losses[LABELS[2:]].idxmin()
    assert set(select_curves(table, best_only=True, by=by)["method"]) == {baseline, best}

    rows = summary(table.sample(frac=1, random_state=0), y, by=by).set_index("method")
    assert set(rows.index) == {baseline, best}
    row = rows.loc[best]
    values = final[y]
    assert row["mean"] == pytest.approx(values[best].mean())
    expected = stats.ttest_1samp(values[best], 0).confidence_interval()
    assert [row["low"], row["high"]] == pytest.approx(expected)
    expected = stats.ttest_rel(values[best], values[baseline]).confidence_interval()
    assert [row["difference_low"], row["difference_high"]] == pytest.approx(expected)
    edges = {"a[lr=1]": "lr is the lowest tried", "a[lr=4]": "lr is the highest tried"}
    assert row["edge"] == edges.get(best, "")


def test_plot_selects_same_configurations():
    table = make_results()
    drawn = {line.get_label() for line in plot(table, best=True).axes[0].lines}
    assert {name.lower() for name in drawn} == set(summary(table, "test_accuracy")["method"])


def test_target_with_diverged_seed_and_unequal_lengths():
    table = make_results(labels=["rmsprop", "a"], seed_count=3)
    table["cost"] = [9, 1, 1, 9, 9, 1, 9, 9, 9, 1, 1, 1, 9, 1, 1, 9, 9, np.nan]
    table.loc[table["cost"].isna(), "status"] = "diverged"
    first, second = summary(table, "cost", target=2).itertuples()
    assert (first.reached, first.epochs_to_target, first.seconds_to_target) == (2, 3, 30)
    assert (second.lost, second.epochs_to_target) == (1, 2)
    assert np.isnan(second.mean)
    truncated = table[(table["method"] == "a") | (table["epoch"] < 3)]
    assert list(summary(truncated, "cost", epoch=2)["mean"]) == pytest.approx([19 / 3, 11 / 3])


def test_diverged_baseline_sets_no_target(capsys):
    table = make_results(labels=["rmsprop", "a"])
    table.loc[(table["method"] == "rmsprop") & (table["epoch"] == 3), "status"] = "diverged"
    rows = summary(table, "cost")
    assert set(rows["baseline"]) == {"a"}
    assert rows["reached"].iloc[1] == 5
    assert rows["target"][0] == table.query("method == 'a' and epoch == 3")["cost"].max()
    print_summary(summary(table, "cost", baseline="rmsprop"))
    output = " ".join(capsys.readouterr().out.split())
    assert "There is no target" in output
    assert "never" not in output and "nan" not in output


def test_metrics_share_one_configuration():
    table = make_results(1)
    rows = summary(table, ["test_accuracy", "test_cost"])
    assert rows.groupby("measure")["method"].agg(tuple).nunique() == 1
    expected = table[table["epoch"] == 3].groupby("method")["test_cost"].mean()
    cost_rows = rows[rows["measure"] == "test_cost"]
    assert list(cost_rows["mean"]) == pytest.approx(list(expected[cost_rows["method"]]))


def test_default_metric_without_test_data():
    table = make_results().drop(columns="test_cost").assign(test_accuracy=np.nan)
    assert set(summary(table)["measure"]) == {"validation_accuracy"}


@pytest.mark.parametrize(
    ("table_format", "expected"),
    [
        ("text", "=my_rule & 50%  5"),
        ("markdown", r"| =my_rule \& 50% |"),
        ("csv", "\n'=my_rule & 50%,"),
        ("latex", r"=my\_rule \& 50\% & 5 & $("),
    ],
)
def test_formats_escape_labels(table_format, expected, tmp_path):
    write_table(tmp_path / "results.csv", make_results(labels=["rmsprop", "a[lr=4]"]))
    arguments = ["summary", str(tmp_path), "--format", table_format]
    arguments += ["--rename", "a", "=my_rule & 50%", "--y", "test_accuracy", "--y", "cost"]
    result = CliRunner().invoke(descent, arguments, env={"COLUMNS": "30"})
    assert expected in re.sub("  +", "  ", result.stdout)
    assert ("Saved" in result.stdout) == (table_format == "text")


def test_command_backs_up_user_file(tmp_path):
    write_table(tmp_path / "results.csv", make_results())
    (tmp_path / "summary.csv").write_text("my notes")
    result = CliRunner().invoke(descent, ["summary", str(tmp_path), "--baseline", "a"])
    assert result.exit_code == 0
    assert "95% interval" in result.output
    assert (tmp_path / "backup/summary-1.csv").read_text() == "my notes"
    saved = pd.read_csv(tmp_path / "summary.csv")
    assert list(saved["chosen_by"]) == ["validation_accuracy"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"y": "loss"}, "cost, test_accuracy"), ({"baseline": "b"}, "rmsprop, a")],
)
def test_unknown_name_lists_alternatives(options, message, tmp_path):
    write_table(tmp_path / "results.csv", make_results())
    with pytest.raises(InputError, match=message):
        summary(tmp_path, **options)
