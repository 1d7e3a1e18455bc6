import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

from reproductions.chain import records
from reproductions.chain.batch import RunBatch
from reproductions.chain.records import get_next_recorded_epoch
from reproductions.chain.run_graph import RuleError
from reproductions.chain.training import train
from reproductions.common.errors import InputError
from reproductions.table import read_table
from reproductions.trained import trained
from symbolic import Bop

pytestmark = pytest.mark.usefixtures("no_report")
OUT = Path("out")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def advanced_epochs(monkeypatch):
    """For each call of `RunBatch.advance`, its epoch count times its seed count."""
    counts = []
    advance = RunBatch.advance

    def record_and_advance(batch, epochs):
        counts.append(epochs * len(batch.seeds))
        advance(batch, epochs)

    monkeypatch.setattr(RunBatch, "advance", record_and_advance)
    return counts


def drop_seconds(table):
    return table.drop(columns="seconds")


def test_recorded_epochs():
    epochs = [0]
    while epochs[-1] < 20_000:
        epochs.append(get_next_recorded_epoch(epochs[-1]))
    assert epochs == [*range(200), *range(200, 2000, 10), *range(2000, 20_001, 100)]
    assert get_next_recorded_epoch(205) == 210


def test_rows_end_at_solution():
    table = train("bop", OUT, k=300, seeds=3, target="random")
    assert_frame_equal(
        read_table(OUT / "results.csv"), table[list(read_table(OUT / "results.csv"))]
    )
    for seed, rows in table.groupby("seed"):
        *epochs, last_epoch = rows["epoch"]
        assert last_epoch > 200 and epochs == [*range(200), *range(200, last_epoch, 10)]
        assert list(rows["status"]) == ["ok"] * len(epochs) + ["solved"]
        assert rows["cost"].iloc[-1] == 0
        assert_allclose(rows["cost"], -np.log(1e-7) * rows["wrong_outputs"], rtol=1e-5, atol=1e-3)
        run = trained(OUT, seed=seed)
        assert run.epoch == last_epoch and run.weights["xs"].shape == (300,)
        assert run.state["step"].loc[[199, 210]].between(1, 300**0.5).all()
        assert run.state["m"].iloc[0] == 0 < run.state["m"].iloc[1]
        assert_allclose(run.state["w"].iloc[-1] ** 2, run.weights["xs"].mean())


def test_solution_at_epoch_zero():
    last_rows = train("bop", OUT, k=2, seeds=6).groupby("seed").tail(1)
    assert set(last_rows["status"]) == {"solved"} and last_rows["epoch"].min() == 0
    assert_array_equal(trained(OUT, seed=last_rows["seed"].iloc[0]).weights["xs"], [0, 0])


@pytest.mark.parametrize("method", ["bop", "gumbel"])
def test_resume_and_extend(method, advanced_epochs):
    expected = train(method, "uninterrupted", k=64, seeds=3, epochs=9)
    train(method, OUT, k=64, seeds=2, epochs=4)
    advanced_epochs.clear()
    extended = train(method, OUT, k=64, seeds=3, epochs=9)
    assert sum(advanced_epochs) == 2 * 5 + 9
    assert_frame_equal(drop_seconds(extended), drop_seconds(expected))
    assert extended.groupby("seed")["seconds"].is_monotonic_increasing.all()

    advanced_epochs.clear()
    assert train(method, OUT, k=64, seeds=3, epochs=5)["epoch"].max() == 5
    assert not advanced_epochs
    shutil.rmtree(OUT / "runs")
    restarted = train(method, OUT, k=64, seeds=3, epochs=10).query("epoch <= 9")
    assert restarted["cost"].tolist() == expected["cost"].tolist()


def test_interrupt_loses_no_epoch(monkeypatch):
    expected = train("bop", "uninterrupted", k=64, seeds=2)
    with monkeypatch.context() as patch:
        patch.setattr(records, "get_next_recorded_epoch", lambda epoch: {0: 1, 1: 2}[epoch])
        with pytest.raises(KeyError):
            train("bop", OUT, k=64, seeds=2)
    assert trained(OUT).epoch == 2
    assert train("bop", OUT, k=64, seeds=2)["cost"].tolist() == expected["cost"].tolist()


def test_new_release_verifies_and_continues(set_release, advanced_epochs):
    train("bop", OUT, k=64, epochs=8)
    set_release("99")
    advanced_epochs.clear()
    table = train("bop", OUT, k=64, epochs=9)
    assert sum(advanced_epochs) == 2 + 1
    assert_frame_equal(drop_seconds(table), drop_seconds(train("bop", "new", k=64, epochs=9)))


def chain(xs):
    """A user's program with the name of a built-in one."""
    return ~xs


@pytest.mark.parametrize(
    "options",
    [{"k": 9}, {"target": "random"}, {"program": "3sat"}, {"program": chain, "target": "zeros"}],
)
def test_reject_another_experiment(options):
    table = train("bop", OUT, k=8)
    with pytest.raises(InputError, match="holds another experiment"):
        train("bop", OUT, **{"k": 8} | options)
    assert pd.read_csv(OUT / "results.csv")["epoch"].tolist() == table["epoch"].tolist()


def test_diverged_run_ends():
    def Overflow(cost, params):
        return [(p, p * np.float32(1e30)) for p in params]

    rows = train([("relaxed", Overflow)], OUT, k=8, epochs=9)
    assert rows["status"].tolist() == ["ok", "ok", "diverged"]


def test_failed_rules_leave_other_methods_running(capsys):
    def Undefined(cost, params):
        raise NameError("gamma")

    def NotBits(cost, params):
        return [(p, p + 2) for p in params]

    def ShortSchedule(cost, params):
        t = pytensor.shared(0, name="t")
        return [*Bop(cost, params, tau=pt.constant([0.1, 0.1])[t]), (t, t + 1)]

    for _ in range(2):
        table = train([Undefined, NotBits, ShortSchedule, "bop"], OUT, k=16)
        last_rows = table.groupby("method", sort=False).tail(1)
        assert last_rows["status"].tolist() == ["failed"] * 3 + ["solved"]
        assert last_rows["epoch"].tolist()[:3] == [0, 1, 3]
        errors = capsys.readouterr().err
        assert "NameError: gamma" in errors and "0 or 1" in errors and "IndexError" in errors


def test_success_replaces_failed_row_between_recorded_epochs(monkeypatch):
    def raise_error(batch, epochs):
        raise RuleError("another seed failed")

    train("bop", OUT, k=300, epochs=200)
    with monkeypatch.context() as patch:
        patch.setattr(RunBatch, "advance", raise_error)
        assert train("bop", OUT, k=300)["status"].iloc[-1] == "failed"
    assert set(train("bop", OUT, k=300)["status"]) == {"ok", "solved"}
