import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from plots import curves, style
from reproductions.analysis.pooling import read_directories
from reproductions.cli import descent
from reproductions.common.errors import InputError
from reproductions.plot import plot
from reproductions.table import write_table

POST_MANIFEST = {"settings": {"hidden": [625, 625]}}
LABELS = ["chf", "chf[lr=0.9]", "rmsprop", "a.py:Mine[c=1]", "a.py:Mine[c=2]", "b.py:CHF"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def figure_texts(monkeypatch):
    """The texts of each figure by its path without extension. The figures are not rendered."""
    texts_by_stem = {}

    def record_texts(figure, stem):
        texts = figure.texts + [text for axes in figure.axes for text in axes.texts]
        texts_by_stem[stem.as_posix()] = [text.get_text() for text in texts]

    monkeypatch.setattr(curves, "save_figure", record_texts)
    return texts_by_stem


def make_run(costs=(0.5, 0.2), **columns):
    epochs = range(1, len(costs) + 1)
    defaults = {"method": "chf", "dropout": "off", "seed": 0, "epoch": epochs, "cost": costs}
    defaults |= {"test_accuracy": 0.9, "seconds": epochs, "status": "ok", "data": "MNIST"}
    return pd.DataFrame(defaults | columns)


def make_sweep():
    return pd.concat(make_run(method=label) for label in LABELS)


def make_directory(name, manifest=None, table=None, **columns):
    directory = Path(name)
    directory.mkdir(parents=True)
    write_table(directory / "results.csv", make_run(**columns) if table is None else table)
    if manifest is not None:
        (directory / "experiment.json").write_text(json.dumps(manifest))
    return directory


def run_command(*arguments):
    return CliRunner().invoke(descent, ["plot", *map(str, arguments)], catch_exceptions=False)


def test_single_directory_output():
    directory = make_directory("a", dropout="on")
    result = run_command(directory, "--y", "test_accuracy", "--x", "seconds", "--best")
    stem = Path("a/test-accuracy-vs-seconds-dropout")
    assert result.output.split() == [f"{stem}.png", f"{stem}.svg"]
    assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_multiple_directories_output(figure_texts):
    run_command(make_directory("a"), make_directory("b", data="Fashion-MNIST"))
    run_command("a", "b/results.csv", "--out", "mine")
    assert list(figure_texts) == ["results/comparison/cost-vs-epoch", "mine/cost-vs-epoch"]
    assert {"a, MNIST", "b, Fashion-MNIST"} <= {*figure_texts["results/comparison/cost-vs-epoch"]}


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        ("tests/data/format5/suite", "suite"),
        ("docs/results/banana-rates", "banana-rates"),
    ],
)
def test_dispatch_by_directory_kind(directory, expected, monkeypatch):
    monkeypatch.setattr(style, "_save_atomically", lambda *_, **__: None)
    shutil.copytree(Path(__file__).parents[2] / directory, "copy")
    assert str(Path("copy", f"{expected}.png")) in run_command("copy").output
    assert "is drawn alone" in run_command("copy", "--best").stderr


def test_pool_seeds_without_duplicates():
    directories = [
        make_directory("a", POST_MANIFEST),
        make_directory("b", POST_MANIFEST, costs=(0.5, 0.2, 0.1), seconds=[10, 20, 30]),
        make_directory("c", POST_MANIFEST, seed=1),
        Path("a"),
    ]
    table = read_directories(directories)
    assert "source" not in table
    assert table.groupby("seed")["seconds"].agg(list).to_dict() == {0: [10, 20, 30], 1: [1, 2]}


@pytest.mark.parametrize(
    "other",
    [
        {"manifest": None, "seed": 1},
        {"manifest": {"settings": {"hidden": [100]}}, "seed": 1},
        {"manifest": POST_MANIFEST, "seed": 1, "data": "Fashion-MNIST"},
        {"manifest": POST_MANIFEST, "costs": (0.5, 0.3)},
    ],
)
def test_different_experiments_are_not_pooled(other):
    directories = [make_directory("x/run", POST_MANIFEST), make_directory("y/run", **other)]
    table = read_directories(directories)
    assert table["source"].tolist() == [str(Path("x/run"))] * 2 + [str(Path("y/run"))] * 2


def test_invalid_directories():
    Path("bare").mkdir()
    (make_directory("corrupt") / "experiment.json").write_text("{")
    for arguments, message in [
        (["bare"], "results.csv does not exist"),
        (["corrupt"], "experiment.json is damaged"),
        ([make_directory("empty", costs=())], "no finished epoch"),
        ([make_directory("a", test_accuracy=None), "--y", "test_accuracy"], "no test_accuracy"),
    ]:
        result = run_command(*arguments)
        assert result.exit_code == 1
        assert message in result.output


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["CHF", "CHF[lr=0.9]", "RMSprop", "Mine[c=1]", "Mine[c=2]", "b.py:CHF"]),
        ({"only": ["CHF", "rmsprop"]}, ["CHF", "CHF[lr=0.9]", "RMSprop"]),
        ({"only": ["chf[]", "a.py:Mine[c=2]"]}, ["CHF", "Mine[c=2]"]),
        ({"only": "b.py:CHF"}, ["CHF"]),
        ({"only": "Mine", "rename": {"Mine[c=2]": "two", "Mine": "X"}}, ["X[c=1]", "two"]),
        ({"only": "rmsprop", "looks": {"rmsprop": {"label": "$base$"}}}, [r"\$base\$"]),
    ],
)
def test_filter_and_rename(options, expected):
    (axes,) = plot(make_sweep(), **options).axes
    assert [text.get_text() for text in axes.texts] == expected


@pytest.mark.parametrize(
    "options", [{"only": "adam"}, {"rename": {"adam": "x"}}, {"looks": {"adam": {"lw": 3}}}]
)
def test_unknown_method(options):
    with pytest.raises(InputError, match=r"No method is named adam. Available: CHF, CHF\[lr"):
        plot(make_sweep(), **options)


def test_command_filters_renames_and_selects(figure_texts):
    directory = make_directory("a", table=make_sweep())
    options = "--only rmsprop --only Mine --rename rmsprop Baseline --best"
    run_command(directory, *options.split())
    _, subtitle, *labels = figure_texts["a/cost-vs-epoch"]
    assert labels == ["Baseline", "Mine[c=1]"]
    assert "2 of 3 configurations" in subtitle


def test_subtitle_lists_deviations_from_post(figure_texts):
    settings = {"hidden": [64], "batch_size": 32, "shuffle": False, "activation": "tanh"}
    run_command(make_directory("other", {"settings": settings}))
    run_command(make_directory("post", POST_MANIFEST))
    expected = "Unlike the post: one hidden layer of 64, tanh units, batches of 32."
    assert expected in " ".join(figure_texts["other/cost-vs-epoch"])
    assert "Unlike" not in " ".join(figure_texts["post/cost-vs-epoch"])
