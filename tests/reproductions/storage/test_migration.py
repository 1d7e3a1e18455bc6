"""A directory of any released format can be read and resumed. See tests/data/README.md."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

from reproductions.analysis.pooling import append_superseded_runs, read_directories
from reproductions.chain import stored_runs
from reproductions.chain import table as parity
from reproductions.cli import descent
from reproductions.data import load
from reproductions.experiments import (
    banana,
    chf_plateaus,
    gradient_tracking,
    local_minima,
    noise_floor,
)
from reproductions.mnist import train
from reproductions.storage.measurement import open_measurement, read_files
from reproductions.storage.migration import read_manifest
from reproductions.storage.runs import export_tables, open_sweep
from reproductions.suite import suite
from reproductions.sweep import Problem, compare, epoch
from reproductions.table import COLUMNS, read_table, write_table
from reproductions.trained import trained

DATA = Path(__file__).parents[2] / "data"
FIXTURES = sorted(str(path.relative_to(DATA)) for path in DATA.glob("format?/*"))


@pytest.fixture(autouse=True)
def later_release(fast_store, set_release, no_report):
    """Run as a release that is later than any fixture's, beside a copy of mine.py."""
    shutil.copy(DATA / "mine.py", ".")
    set_release("99")
    # One of PyTensor 3.4's rewrites fails on mine.py's switch, and is then skipped.
    with pytensor.config.change_flags(on_opt_error="ignore"):
        yield


@pytest.fixture
def no_rendering(monkeypatch):
    """Save each figure as an empty file. The tests of `plots` cover rendering."""
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **options: Path(path).touch())


def copy_fixture(name):
    return Path(shutil.copytree(DATA / name, name))


def run_command(arguments):
    result = CliRunner().invoke(descent, arguments.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def read_superseded_rows(directory):
    table = append_superseded_runs(read_directories([directory]), [directory], False, [])
    return table[table["source"] != ""].reset_index(drop=True).drop(columns="source")


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_tables(paths):
    return {path.name: pd.read_csv(path).drop(columns="run_key", errors="ignore") for path in paths}


def list_state_arrays(paths):
    arrays = []
    for path in paths:
        with np.load(path) as archive:
            arrays += [(name, archive[name].tobytes()) for name in archive if "state/" in name]
    return sorted(arrays)


def line(seed, slope=3.0):
    """Return the fixtures' regression. The suite's fixtures record this function's name."""
    w = pytensor.shared(np.array([float(seed)]), name="w")
    x, y = pt.dvectors(2)
    return Problem(((w[0] * x - y) ** 2).mean(), w, [x, y], [([1.0, -1.0], [slope, -slope])] * 2)


def bind_mnist_sweep(*methods, dropout="on", **options):
    return partial(train, methods, quick=True, hidden=[2], dropout=dropout, **options)


def bind_regression_sweep(*methods):
    return partial(compare, methods, line, seeds=2)


MNIST_METHODS = "chf", "minimize", "rmsprop", "adam", "mine.py:Momentum"
# The call that created each fixture, with 2 epochs. format3/mnist also has hf and vsgd, which have
# changed since.
SWEEPS = {
    "format1/built-in": bind_mnist_sweep("chf", "minimize", "rmsprop"),
    "format1/mnist": bind_mnist_sweep(
        "mine.py:Momentum", "mine.py:Momentum[decay=0.9]", dropout="off"
    ),
    "format1/compare": bind_regression_sweep("sgd", "adam", "23mem", "smorms3"),
    "format2/mnist": bind_mnist_sweep(*MNIST_METHODS),
    "format2/compare": bind_regression_sweep("sgd", "adam"),
    "format3/mnist": bind_mnist_sweep(*MNIST_METHODS, validation=100),
    "format3/compare": bind_regression_sweep("sgd", "adam", "minimize"),
    "format4/mnist": bind_mnist_sweep(*MNIST_METHODS, validation=100),
    "format4/compare": bind_regression_sweep("sgd", "adam", "minimize"),
    "format5/mnist": bind_mnist_sweep(*MNIST_METHODS, validation=100),
    "format5/compare": bind_regression_sweep("sgd", "adam", "minimize"),
}


def measure_escape(directory):
    main_sweep = Path("../escape-main-sweep")  # beside `tmp_path`, so that the tests share it
    if not main_sweep.exists():
        train(["chf", "minimize"], main_sweep, quick=True, dropout="off", epochs=2)
    local_minima.run_measurement(directory, main_sweep, None, True, 1)


def bind_command(arguments):
    return lambda directory: run_command(f"{arguments} --out {directory}")


# The call that created each other fixture, by the name of its directory.
MEASUREMENTS = {
    "banana": partial(banana.run_measurement, steps=3, seeds=1),
    "banana-edited": partial(banana.run_measurement, steps=3, seeds=1),
    "parity": bind_command("parity-table --method bop --k 4 --seeds 2"),
    "parity-edited": bind_command("parity-table --method bop --k 4 --seeds 4"),
    "settling": partial(noise_floor.run_measurement, quick=True),
    "tracking": partial(gradient_tracking.run_measurement, quick=True),
    "stairs": lambda directory: chf_plateaus.run_measurement(directory, None, True, 1, 2),
    "escape": measure_escape,
}
tables_by_module = {}


@pytest.fixture
def cached_measurements(monkeypatch):
    """Use the fixtures' sizes, and compute each experiment's tables once for all the formats."""
    noise_floor_config = noise_floor.NoiseFloorConfig(1, 1, 1, (1e-3,), (1e-6,), 8)
    tracking_config = gradient_tracking.TrackingConfig(12, 2, 1, 200, hidden=(16, 16))
    monkeypatch.setattr(noise_floor, "QUICK_CONFIG", noise_floor_config)
    monkeypatch.setattr(gradient_tracking, "QUICK_CONFIG", tracking_config)

    def compute_once(module, compute_tables, *arguments):
        if module not in tables_by_module:
            tables_by_module[module] = compute_tables(*arguments)
        return tables_by_module[module]

    for module in banana, chf_plateaus, gradient_tracking, local_minima, noise_floor:
        cached = partial(compute_once, module, module.compute_tables)
        monkeypatch.setattr(module, "compute_tables", cached)


@pytest.mark.parametrize("name", FIXTURES)
def test_plot_leaves_directory_unchanged(name, no_rendering):
    directory = copy_fixture(name)
    files = read_all_files(directory)
    output = run_command(f"plot {directory} --pdf --out figures")
    figure_path = Path(output.split()[1])
    assert figure_path.suffix == ".pdf" and figure_path.exists()
    assert read_all_files(directory) == files


@pytest.mark.parametrize("name", [name for name in FIXTURES if "compare" in name or name in SWEEPS])
def test_migration_keeps_every_row_and_array(name):
    """The expected values come from the old files, read with pandas and NumPy alone."""
    directory = copy_fixture(name)
    expected_rows = pd.concat(map(pd.read_csv, sorted(directory.rglob("results.csv"))))
    expected_rows["method"] = expected_rows["method"].str.removeprefix("'")
    expected_arrays = list_state_arrays(directory.rglob("*.npz"))
    export_tables(open_sweep(directory))
    shutil.rmtree(directory / "earlier", ignore_errors=True)
    (directory / "results.csv").unlink()

    rows = pd.concat([read_directories([directory]), read_superseded_rows(directory)])
    columns = list(COLUMNS)
    assert len(rows) == len(expected_rows) == len(rows[columns].merge(expected_rows[columns]))
    checkpoints = list(directory.glob("runs/*"))
    assert list_state_arrays(checkpoints) == expected_arrays
    history_keys = {path.stem for path in directory.glob("history/*")}
    assert {path.stem for path in checkpoints} == history_keys


@pytest.mark.parametrize("format_version", [2, 3, 4])
def test_longer_run_is_verified_for_two_epochs(format_version, trained_epochs):
    directory = copy_fixture(f"format{format_version}/compare-edited")
    stored = read_table(directory / "results.csv")
    run_sweep = bind_regression_sweep("sgd", "adam")
    assert run_sweep(directory, epochs=4)["seconds"].equals(stored["seconds"])
    assert trained_epochs == [1, 2] * 4
    assert_allclose(trained(directory, "sgd").weights["w"], 3 * (1 - 0.8**8))

    trained_epochs.clear()
    extended = run_sweep(directory, epochs=5)
    # Before format 4, no digest shows that a checkpoint's state has the current layout.
    assert trained_epochs == ([5] if format_version == 4 else [1, 2, 3, 4, 5]) * 4
    assert_allclose(extended["cost"], run_sweep("new", epochs=5)["cost"], rtol=1e-12)
    assert len(read_superseded_rows(directory)) == len(stored)


def test_longer_run_of_user_rule_needs_digest_to_resume():
    table = pd.DataFrame({"epoch": [1, 2, 3], "cost": [9.0, 9.0, 1.0], "seconds": 1.0})
    table = table.assign(method="Still", dropout="off", seed=0, test_accuracy=np.nan, status="ok")
    directory = Path("out")
    directory.mkdir()
    write_table(directory / "results.csv", table.assign(data="your problem"))

    def Still(cost, params):
        return [(p, p + 0) for p in params]

    assert compare([Still], line, directory, epochs=3)["cost"].tolist() == [9, 9, 9]
    assert read_superseded_rows(directory)["cost"].tolist() == [9, 9, 1]


@pytest.mark.parametrize("name", SWEEPS)
def test_unchanged_runs_resume(name, capsys):
    directory = copy_fixture(name)
    stored = read_table(directory / "results.csv").drop(columns="run_key", errors="ignore")
    stored_superseded = read_superseded_rows(directory)[list(COLUMNS)]
    resumed = SWEEPS[name](directory, epochs=3)
    assert "Verifying" in capsys.readouterr().err
    SWEEPS[name](directory, epochs=3)
    assert not capsys.readouterr().err.strip()

    expected = SWEEPS[name]("new", epochs=3)
    assert_allclose(resumed["cost"], expected["cost"], rtol=1e-4)
    assert list(resumed["run_key"]) == list(expected["run_key"])
    assert json.loads((directory / "experiment.json").read_text())["format"] == 5

    # Training never reproduces the stored seconds, so these merges match only stored rows.
    current = read_table(directory / "results.csv")[list(stored)]
    assert set(current.merge(stored)["method"]) >= set(resumed["method"])
    superseded = read_superseded_rows(directory)
    assert len(pd.concat([current, superseded])[list(stored)].merge(stored)) == len(stored)
    old_row_count = len(stored_superseded)
    assert_frame_equal(superseded[:old_row_count][list(COLUMNS)], stored_superseded)
    assert set(superseded["method"][old_row_count:]) <= {"hf", "vsgd"}
    assert "hf" not in set(current["method"])  # its default damping was 45


@pytest.mark.parametrize(
    "name", ["format1/built-in", "format2/mnist", "format3/mnist", "format4/mnist", "format5/mnist"]
)
def test_weights_predict_and_survive_verification(name):
    directory = copy_fixture(name)
    data = load(quick=True)
    stored = read_table(directory / "results.csv").query("method == 'rmsprop'")
    before = trained(directory, "rmsprop")
    accuracy = np.mean(before.predict(data.test_images) == data.test_labels)
    assert accuracy == stored["test_accuracy"].iloc[-1]
    SWEEPS[name](directory, epochs=2)
    for weight_name, weights in trained(directory, "rmsprop").weights.items():
        assert_array_equal(weights, before.weights[weight_name])


def test_recorded_state_survives_verification():
    directory = copy_fixture("format4/mnist")
    before = trained(directory, "chf")
    steps, state = before.steps, before.state
    SWEEPS["format4/mnist"](directory, epochs=3)
    after = trained(directory, "chf")
    assert "mem" in steps and list(after.state.index) == [1, 2, 3]
    assert_frame_equal(after.steps.query("epoch <= 2"), steps, rtol=1e-4)
    assert_frame_equal(after.state.loc[:2], state, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in FIXTURES if Path(name).name in MEASUREMENTS])
def test_measurement_is_checked_once_and_keeps_tables(
    name, cached_measurements, no_rendering, capsys
):
    directory = copy_fixture(name)
    measure = MEASUREMENTS[directory.name]
    stored_tables = read_tables(directory.glob("*.csv"))
    superseded_tables = read_tables(directory.glob("earlier/1/*.csv"))
    measure(directory)
    for filename, stored in stored_tables.items():
        current = pd.read_csv(directory / filename)
        assert current["run_key"].str.fullmatch("k[0-9a-f]{12}").all()
        assert_frame_equal(current[list(stored)], stored, rtol=0.05, check_dtype=False)
        # In float32, a network's fourth digit depends on the release and on the processor.
        if not current[list(stored)].equals(stored):
            assert directory.name in ("settling", "tracking", "stairs", "escape")
            superseded_tables[filename] = stored
    exported = read_tables(directory.glob("earlier/*.csv"))
    actual = {filename.replace("-1.", "."): table.to_csv() for filename, table in exported.items()}
    assert actual == {filename: table.to_csv() for filename, table in superseded_tables.items()}
    run_command(f"plot {directory} --out figures")

    files = read_all_files(directory)
    capsys.readouterr()
    measure(directory)
    assert read_all_files(directory) == files and "again" not in capsys.readouterr().err


def test_committed_results_migrate_unchanged():
    shutil.copytree(DATA.parents[1] / "docs/results", "committed")
    for directory in Path("committed").glob("*/"):
        tables, manifest = read_tables(directory.glob("*.csv")), read_manifest(directory)
        if manifest.kind == "sweep":
            store = open_sweep(directory)
        elif manifest.kind == stored_runs.KIND:
            store = stored_runs.open_table(directory)
        else:
            store = open_measurement(directory, manifest.kind, manifest.settings)
        store.flush()
        for name, table in tables.items():
            (directory / name).unlink()
            if manifest.kind == "sweep":
                export_tables(open_sweep(directory))
            elif manifest.kind == stored_runs.KIND:
                stored_runs.export_tables(stored_runs.open_table(directory))
            else:
                (directory / name).write_bytes(read_files(directory)[name])
            assert_frame_equal(read_tables([directory / name])[name], table, check_exact=True)


@pytest.mark.parametrize("name", ["format4/suite", "format5/suite"])
def test_suite_keeps_scores_and_accepts_new_method(name, no_rendering, monkeypatch):
    # The other tests' trainers for this problem were compiled without the suite's metrics.
    monkeypatch.setattr(epoch, "_trainer_cache", {})
    directory = copy_fixture(name)
    stored = pd.read_csv(directory / "scores.csv").drop(columns="run_key")
    suite(["sgd", "adam"], directory, problems=[line], quick=True)
    current = pd.read_csv(directory / "scores.csv")
    assert list(current["method"]) == [*stored["method"], "adam"]
    assert_frame_equal(current.loc[stored.index, list(stored)], stored, check_dtype=False)


@pytest.mark.parametrize("name", [name for name in FIXTURES if "chain" in name])
def test_single_chain_becomes_sweep(name, no_rendering):
    """The expected values come from the old files, read with pandas alone."""
    directory = copy_fixture(name)
    old_files = {path: path.read_bytes() for path in directory.glob("parity*")}
    expected = pd.read_csv(directory / "parity-cost.csv")
    superseded = [pd.read_csv(path) for path in directory.glob("earlier/1/parity-cost.csv")]

    for is_migrated in False, True:
        if is_migrated:
            run_command(f"parity --k 8 --seeds 2 --out {directory}")
        rows = read_directories([directory]).query("seed == 0")
        assert_array_equal(rows[["epoch", "wrong_outputs"]], expected[["epoch", "wrong"]])
        assert_allclose(rows["cost"], expected["cost"], rtol=1e-15, atol=1e-6)
        assert rows["seconds"].isna().all()  # so they weren't trained again
        bits = pd.read_csv(directory / "parity-bits.csv")["x"]
        assert_array_equal(trained(directory, "bop").weights["xs"], bits)
        superseded_counts = read_superseded_rows(directory).get("wrong_outputs", [])
        assert list(superseded_counts) == [
            count for table in superseded for count in table["wrong"]
        ]
    assert old_files.items() <= read_all_files(directory).items()
    assert trained(directory, "bop", seed=1).epoch > 0


def test_parity_table_accepts_new_seed(no_rendering):
    directory = copy_fixture("format1/parity")
    stored = parity.read(directory)
    run_command(f"parity-table --method bop --k 4 --seeds 3 --out {directory}")
    extended = parity.read(directory)
    assert len(extended) == 3 and extended[:2].equals(stored)


@pytest.mark.parametrize("edit", [("rate = 0.1", "rate = 0.2"), ("t < 50", "t < 60")])
def test_edited_rule_restarts(edit, capsys):
    """The second edit acts only in epoch 2. The run that isn't requested is also verified."""
    directory = copy_fixture("format1/mnist")
    Path("mine.py").write_text(Path("mine.py").read_text().replace(*edit))
    run_sweep = bind_mnist_sweep("mine.py:Momentum", dropout="off", epochs=3)
    assert run_sweep(directory)["cost"].tolist() == run_sweep("new")["cost"].tolist()
    assert "this release gives different results" in capsys.readouterr().err
    assert read_table(directory / "results.csv")["method"].nunique() == 1
    superseded = read_superseded_rows(directory)[list(COLUMNS)]
    assert_frame_equal(superseded, read_table(DATA / "format1/mnist/results.csv"))


def test_unavailable_rule_is_verified_once_requested(capsys):
    directory = copy_fixture("format2/mnist")
    stored = read_table(directory / "results.csv").query("method == 'mine.py:Momentum'")
    for method, is_verified in ("adam", False), ("mine.py:Momentum", True):
        bind_mnist_sweep(method)(directory, epochs=2)
        assert len(read_directories([directory]).merge(stored)) == 2
        assert ("Momentum, dropout, seed 0: verified" in capsys.readouterr().err) == is_verified


def test_changed_data_of_later_seed_is_detected():
    directory = copy_fixture("format1/compare")
    table = compare(["sgd"], lambda seed: line(seed, 3.0 + seed), directory, seeds=2, epochs=1)
    assert_allclose(table["cost"], [9 * (1 + 0.8**2) / 2] * 2)
    assert set(read_table(directory / "results.csv").query("seed == 1")["method"]) == {"sgd"}


@pytest.mark.parametrize("name", ["format3/compare", "format4/compare", "format5/compare"])
def test_imported_superseded_run_is_plotted_separately(name):
    directory = copy_fixture(name)
    SWEEPS[name](directory, epochs=3)
    run_command(f"plot {directory} --earlier")
    assert "earlier 1" in (directory / "cost-vs-epoch-with-earlier.svg").read_text()
    assert read_directories([directory, directory / "earlier"])["source"].nunique() == 2


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("parity", "format2/banana"),
        ("banana", "format2/parity"),
        ("parity-table", "format2/banana"),
        ("mnist --quick", "format2/parity"),
    ],
)
def test_reject_directory_of_another_kind(command, name):
    arguments = f"{command} --out {copy_fixture(name)}".split()
    assert "kind was" in CliRunner().invoke(descent, arguments).output
