"""The registered experiments agree with the committed results, and with the module convention."""

import ast
import inspect
import re
import shutil
from operator import attrgetter

import pandas as pd
import pytest
from click.testing import CliRunner

from reproductions import plot
from reproductions.common.errors import InputError
from reproductions.experiments import parity_chain, registry
from reproductions.experiments.sweeps import Results
from reproductions.methods.search import parse_search
from reproductions.storage import measurement
from reproductions.sweep.halving import plan_rounds
from reproductions.sweep.network_training import DROPOUT_CHOICES
from reproductions.sweep.runner import SweepPlan
from reproductions.table import RUN_COLUMNS


@pytest.fixture(scope="module")
def results(committed_results):
    return Results(committed_results)


@pytest.fixture(scope="module")
def claims(results):
    claims_by_post, missing_inputs = registry.evaluate_claims(results)
    assert not missing_inputs
    return [claim for claims in claims_by_post.values() for claim in claims]


@pytest.mark.parametrize("name", registry.plan_sweeps(quick=False))
def test_committed_sweep_matches_plan(name, results):
    sweep = registry.plan_sweeps(quick=False)[name]
    table = results.read_sweep(name)
    methods = parse_search(sweep.methods, sweep.trials, sweep.tune)
    assert set(table["method"]) == {method.label for method in methods}
    assert table["seed"].nunique() == sweep.seeds
    planned_runs = SweepPlan(DROPOUT_CHOICES[sweep.dropout], seeds=sweep.seeds).list_runs(methods)
    *_, (final_runs, _) = plan_rounds(
        planned_runs,
        {method.label: method for method in methods},
        sweep.epochs,
        read_rows=lambda runs: pd.DataFrame(runs).merge(table),
    )
    last_rows = pd.DataFrame(final_runs).merge(table).groupby(RUN_COLUMNS).tail(1)
    assert len(last_rows) == len(final_runs)
    has_ended_early = last_rows["status"].isin(["diverged", "stopped"])
    assert (has_ended_early | (last_rows["epoch"] == sweep.epochs)).all()


@pytest.mark.parametrize("name", ["main", "stairs"])
def test_missing_directory_omits_only_its_claims(name, claims, committed_results, tmp_path):
    shutil.copytree(committed_results, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / name)
    claims_by_post, missing_inputs = registry.evaluate_claims(Results(tmp_path))
    assert missing_inputs and all(str(tmp_path / name) in message for message in missing_inputs)

    remaining = [claim for post_claims in claims_by_post.values() for claim in post_claims]
    get_summary = attrgetter("statement", "verdict", "finding")
    assert len(remaining) > 10
    assert set(map(get_summary, remaining)) < set(map(get_summary, claims))


def test_statements_are_unique(claims):
    assert len({claim.statement for claim in claims}) == len(claims)


def test_finding_is_one_short_sentence(claims):
    for claim in claims:
        assert re.fullmatch(r"[^.]*(\.\d[^.]*)*\.", claim.finding)
        assert len(claim.finding) < 140, claim.finding


def test_claim_figures_are_committed(claims, committed_results):
    figure_names = {path.stem for path in (committed_results.parent / "figures").glob("*.png")}
    assert {claim.figure_name for claim in claims} - {None} <= figure_names


def test_run_every_experiment_with_committed_setting_names(
    committed_results, tmp_path, monkeypatch
):
    """A renamed setting would make every stored directory look like another experiment's."""
    names = []

    def record_sweep(out, **_):
        names.append(out.name)
        return pd.DataFrame({"status": ["ok"]})

    def record_measurement(directory, kind, settings, *_):
        names.append(directory.name)
        assert kind == directory.name
        assert settings.keys() == measurement.read_settings(committed_results / kind).keys()

    monkeypatch.setattr(registry.network_training, "train", record_sweep)
    monkeypatch.setattr(measurement, "measure_if_needed", record_measurement)
    monkeypatch.setattr(parity_chain.parity_table, "complete", lambda out, _: record_sweep(out))
    shutil.copytree(committed_results / "main", tmp_path / "main")
    registry.run_experiments(tmp_path, data=None, quick=True, label=None, jobs=1)
    expected = {path.name for path in committed_results.glob("*/")} - {"suite", "binary"}
    assert sorted(names) == sorted(expected)


def test_stop_at_failed_run(tmp_path, monkeypatch):
    failed_run = pd.DataFrame({"status": ["failed"]})
    monkeypatch.setattr(registry.network_training, "train", lambda **_: failed_run)
    with pytest.raises(InputError, match="main failed"):
        registry.run_experiments(tmp_path, data=None, quick=True, label=None, jobs=1)


@pytest.mark.parametrize("registered", registry.MEASUREMENTS, ids=lambda value: value.name)
def test_plot_command(registered, committed_results, tmp_path, saved_figures):
    arguments = [str(committed_results / registered.name), "--out", str(tmp_path)]
    result = CliRunner().invoke(plot.main, arguments, catch_exceptions=False)
    if registered.draw_figures:
        assert result.exit_code == 0 and saved_figures
    else:
        assert result.exit_code == 1 and "has no figure" in result.stderr


def test_measurement_uses_only_code_in_its_cache_key():
    """The key omits what follows `run_measurement`, in its own module and in those it imports."""
    omitted_names = set()
    used_names = set()
    for module in filter(inspect.ismodule, vars(registry).values()):
        if not hasattr(module, "run_measurement"):
            continue
        body = ast.parse(inspect.getsource(module)).body
        end = [getattr(node, "name", None) for node in body].index("run_measurement") + 1
        for node in ast.walk(ast.Module(body[:end])):
            if isinstance(node, ast.Name | ast.Attribute):
                used_names.add(node.id if isinstance(node, ast.Name) else node.attr)
        for node in body[end:]:
            if isinstance(node, ast.Assign):
                omitted_names.update(target.id for target in node.targets)
            else:
                omitted_names.add(node.name)
    assert "draw_figures" in omitted_names and "compute_tables" in used_names
    assert not omitted_names & used_names
