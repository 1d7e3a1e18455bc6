from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from plots import style
from reproductions.chain import table
from reproductions.chain.batch import RunBatch
from reproductions.chain.plan import build_plan
from reproductions.chain.stored_runs import COLUMNS, build_table, decode_point, open_table
from reproductions.common.errors import InputError
from reproductions.parity_table import main

STORED_DIRECTORY = Path(__file__).parents[2] / "docs" / "results" / "parity"
HEADER = ",".join(COLUMNS)
ROWS = [
    "rates,False,ste,16,zeros,100,,,1e-07,0.001,,,0,True,10,0,15,2",
    "rates,False,ste,16,zeros,100,,,1e-07,0.001,,,1,True,40,0,30,8",
    "rates,False,ste,16,zeros,100,,,1e-07,0.001,,,2,False,100,2,90,20",
]
CSV_TEXT = "\n".join([HEADER, *ROWS, ""])


def make_jobs(**options):
    return build_plan(methods=["bop"], sizes=[8, 20], **options)


@pytest.fixture(scope="module")
def stored_entries():
    return open_table(STORED_DIRECTORY).list_current_entries()


@pytest.fixture(scope="module")
def stored_runs(stored_entries):
    return build_table(stored_entries)[COLUMNS]


@pytest.fixture
def saved_figures(monkeypatch):
    """The figures that would have been saved, by their path without extension."""
    figures = {}
    monkeypatch.setattr(style, "save_figure", lambda figure, stem: figures.update({stem: figure}))
    return figures


def intercept_results(monkeypatch, change_flips=lambda runs, k: 0):
    """Add `change_flips` to each batch's flips, and return a list of each batch's k and seeds."""
    requested = []
    get_results = RunBatch.get_results

    def record_and_change(batch):
        k = batch.solutions.shape[1]
        requested.append((k, list(batch.seeds)))
        runs = get_results(batch)
        return runs.assign(flips=runs["flips"] + change_flips(runs, k))

    monkeypatch.setattr(RunBatch, "get_results", record_and_change)
    return requested


def test_run_only_missing_seeds(tmp_path, monkeypatch):
    expected = table.complete(tmp_path / "uninterrupted", jobs=make_jobs(seeds=5))
    table.complete(tmp_path, jobs=make_jobs(seeds=3))
    requested = intercept_results(monkeypatch)
    resumed = table.complete(tmp_path, jobs=make_jobs(seeds=5))
    assert requested == [(8, [3, 4]), (20, [3, 4])]
    pd.testing.assert_frame_equal(resumed.sort_values(["k", "seed"], ignore_index=True), expected)


def test_new_release_verifies_or_supersedes(tmp_path, monkeypatch, set_release):
    before = table.complete(tmp_path, jobs=make_jobs(seeds=5))
    requested = intercept_results(monkeypatch, lambda runs, k: k == 20)
    set_release("99")
    after = table.complete(tmp_path, jobs=make_jobs(seeds=5))
    assert requested == [(8, [0, 1]), (20, [0, 1]), (20, [0, 1, 2, 3, 4])]
    assert (after["flips"] - before["flips"]).tolist() == [0] * 5 + [1] * 5
    assert pd.read_csv(tmp_path / "earlier/runs.csv")["flips"].tolist() == list(before["flips"][5:])


def test_new_graph_verifies_every_seed(tmp_path, monkeypatch, set_release):
    table.complete(tmp_path, jobs=make_jobs(seeds=5))
    compute_key = RunBatch.compute_key
    intercept_results(monkeypatch, lambda runs, k: (runs["seed"] == 4) & (k == 20))
    monkeypatch.setattr(
        RunBatch, "compute_key", lambda self: replace(compute_key(self), rule="new")
    )
    set_release("99")
    table.complete(tmp_path, jobs=make_jobs(seeds=5))
    assert pd.read_csv(tmp_path / "earlier/runs.csv")["k"].tolist() == [20] * 5


def test_user_rule_and_grid(tmp_path):
    path = tmp_path / "rule.py"
    path.write_text("import symbolic\n\nMine = lambda cost, params: symbolic.Bop(cost, params)\n")
    jobs = build_plan(
        methods=[f"{path}:Mine", "bop[tau=0.1,1e9]"], sizes=[20], seeds=3, max_epochs=99
    )
    epochs = table.complete(tmp_path, jobs=jobs).groupby("method")["epochs"].agg(list)
    assert epochs["bits+rule.py:Mine"] == epochs["bop[tau=0.1]"]
    assert epochs["bop[tau=1000000000.0]"] == [99] * 3


def test_other_program(tmp_path):
    jobs = build_plan(methods=["bop"], sizes=[8], seeds=2, max_epochs=20, program="3sat")
    (point,) = table.summarize(table.complete(tmp_path, jobs=jobs)).itertuples()
    assert point.runs == 2 and pd.isna(point.published_rate)
    with pytest.raises(InputError, match="program was 3sat"):
        table.complete(tmp_path, jobs=make_jobs())
    with pytest.raises(InputError, match="only study"):
        build_plan(studies=["tau"], program="3sat")


def test_reject_incompatible_jobs(tmp_path):
    table.complete(tmp_path, jobs=make_jobs(seeds=2))
    contents = (tmp_path / "runs.csv").read_bytes()
    with pytest.raises(InputError, match="holds a full table"):
        table.complete(tmp_path, quick=True)
    with pytest.raises(InputError, match="end at epoch 20000, not 7"):
        table.complete(tmp_path, jobs=make_jobs(seeds=2, max_epochs=7))
    assert (tmp_path / "runs.csv").read_bytes() == contents


@pytest.mark.parametrize("delimiter_and_decimal", [",.", ";,", "\t."])
def test_summarize_spreadsheet_export(tmp_path, delimiter_and_decimal):
    text = CSV_TEXT.replace("True", "TRUE").replace("False", "FALSE").replace("1e-07", "1.00E-07")
    text = (text + "," * 17 + "\n").translate(str.maketrans(",.", delimiter_and_decimal))
    (tmp_path / "runs.csv").write_text(text, "utf-8-sig", newline="\r\n")
    (point,) = table.summarize(table.read(tmp_path)).itertuples()
    assert (point.solved, point.runs, point.published_rate, point.epsilon) == (2, 3, 1, 1e-7)
    assert (point.fastest, point.median_epochs, point.slowest) == (10, 25, 40)
    assert (point.flips_per_variable, point.rise_rate) == (3, 0.2)
    assert (point.rate_low, point.rate_high) == pytest.approx((0.2077, 0.9385), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column study"),
        (CSV_TEXT[:-4], "line 4: rises is ''"),
        (CSV_TEXT.replace("True,40", "yes,40"), "solved is"),
        (CSV_TEXT.replace("True,40", "False,40"), "line 3: solved must be"),
        (CSV_TEXT.replace("1e-07", "0"), "epsilon is 0.0"),
        (CSV_TEXT.replace("1e-07", ""), "has no epsilon"),
        (CSV_TEXT + ROWS[0], "line 5: an earlier line"),
    ],
    ids=["empty", "truncated", "type", "inconsistent", "range", "missing", "duplicate"],
)
def test_reject_corrupt_table(tmp_path, text, message):
    (tmp_path / "runs.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        table.complete(tmp_path, jobs=make_jobs())
    assert (tmp_path / "runs.csv").read_text() == text


def test_reject_table_without_rows(tmp_path):
    (tmp_path / "runs.csv").write_text(HEADER)
    with pytest.raises(InputError, match="no rows"):
        table.read(tmp_path)


def test_command_labels_quick_results(saved_figures, tmp_path):
    arguments = ["--quick", "--method", "bop", "--k", "16", "--out", str(tmp_path)]
    output = CliRunner().invoke(main, arguments, catch_exceptions=False).stdout
    assert output.startswith("Quick form")
    assert "10/10" in output and "72%-100%" in output
    assert "Quick form" in saved_figures[tmp_path / "parity-rates"].get_suptitle()


def test_stored_table_covers_plan(stored_entries):
    stored_jobs = set()
    for entry in stored_entries:
        study, _, settings = decode_point(entry.header.run)
        stored_jobs.add((study, settings, len(entry.rows)))
    assert stored_jobs == {job[:3] for job in build_plan()}


def test_draw_stored_table_without_running(stored_runs, saved_figures, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "read", lambda directory: stored_runs)
    monkeypatch.setattr(RunBatch, "advance", lambda *arguments: pytest.fail(f"ran {arguments}"))
    paths = table.draw(STORED_DIRECTORY, tmp_path)
    assert [path.stem for path in paths] == ["parity-rates", "parity-bop", "parity-range"]
    for path in paths:
        figure = saved_figures[path.with_suffix("")]
        figure.set_layout_engine(None)  # the layout would double the time
        figure.draw_without_rendering()


def test_bop_reproduces_stored_runs(stored_runs, tmp_path):
    expected = stored_runs.query("study == 'tau' and seed < 3").reset_index(drop=True)
    actual = table.complete(tmp_path, jobs=build_plan(studies=["tau"], seeds=3))
    pd.testing.assert_frame_equal(actual, expected)
