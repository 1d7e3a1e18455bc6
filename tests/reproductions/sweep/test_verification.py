"""Under another release, two epochs are verified. Any other change of a key starts a new run."""

import errno
import os
from pathlib import Path

import filelock
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py

from reproductions.storage.runs import Record
from reproductions.sweep import Problem, compare
from reproductions.sweep.epoch import EpochResult
from reproductions.sweep.trainer import Trainer
from reproductions.sweep.verification import VerificationRun, verify_rows
from reproductions.table import read_table
from reproductions.trained import trained


def build_quadratic(initial_value=1.0):
    w = pytensor.shared(np.full(1, initial_value), name="w")
    return Problem((w**2).sum(), w)


def create_halving_rule(step_count):
    """Return a rule that halves the weight in each of its first `step_count` steps."""

    def Rule(cost, params):
        t = pytensor.shared(0, name="t")
        return [(t, t + 1), (params[0], params[0] * pt.switch(t < step_count, 0.5, 1))]

    return Rule


def scale_costs(monkeypatch, factor):
    """Change the costs as another processor or compiler would, without changing the cache key."""
    train_epoch = Trainer.train_epoch
    monkeypatch.setattr(Trainer, "train_epoch", lambda *args: factor * train_epoch(*args))


def test_new_release_verifies_once_within_tolerance(monkeypatch, set_release, trained_epochs):
    before = compare([create_halving_rule(9)], build_quadratic(), "out", epochs=5)
    set_release("99")
    scale_costs(monkeypatch, 1 + 1e-8)
    trained_epochs.clear()
    for _ in range(2):
        after = compare([create_halving_rule(9)], build_quadratic(), "out", epochs=6)
    assert trained_epochs == [1, 2, 6]
    assert after["cost"].tolist() == [*before["cost"], 4.0**-5 * (1 + 1e-8)]
    assert after["seconds"][:5].equals(before["seconds"]) and not Path("out/earlier").exists()
    (key,) = set(after["run_key"])
    assert {path.stem for path in Path("out").glob("*/k*")} == {key} != set(before["run_key"])


def test_different_results_supersede_every_run(monkeypatch, set_release):
    before = compare(["sgd", "adam"], build_quadratic(), "out", epochs=4)
    set_release("99")
    scale_costs(monkeypatch, 1.01)
    after = compare(["sgd"], build_quadratic(), "out", epochs=4)
    assert after["cost"].tolist() == (1.01 * before["cost"][:4]).tolist()
    assert len(read_table(Path("out/results.csv"))) == 4
    superseded = read_table(Path("out/earlier/results.csv"))
    assert sorted(superseded["seconds"]) == sorted(before["seconds"])


def test_new_release_detects_edit_after_verified_epochs(set_release):
    compare([create_halving_rule(9)], build_quadratic(), "out", epochs=6)
    set_release("99")
    assert (
        compare([create_halving_rule(4)], build_quadratic(), "out", epochs=6)["cost"].iloc[-1]
        == 4.0**-4
    )
    assert read_table(Path("out/earlier/results.csv"))["cost"].iloc[-1] == 4.0**-5


def test_new_release_restores_run_after_undo(set_release):
    before = compare([create_halving_rule(9)], build_quadratic(), "out", epochs=4)
    compare([create_halving_rule(3)], build_quadratic(), "out", epochs=4)
    set_release("99")
    assert compare([create_halving_rule(9)], build_quadratic(), "out", epochs=4)["seconds"].equals(
        before["seconds"]
    )
    assert trained("out").weights["w"] == 1 / 16


READERS = {
    "open": lambda: float(Path.read_text(Path("rate"))),
    "numpy": lambda: float(np.loadtxt("rate")),
    "renamed": lambda read=np.loadtxt: float(read("rate")),
    "environment": lambda: float(os.environ["RATE"]),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_impure_op_is_uncacheable(read, monkeypatch, capsys):
    def Rule(cost, params, unused=0):
        scale = wrap_py([pt.dvector], [pt.dvector])(lambda w: w * (read() if w < 0.2 else 0.5))
        return [(params[0], scale(params[0]))]

    for rate, unused in (0.5, [1, 2]), (0.25, [1]):
        Path("rate").write_text(str(rate))
        monkeypatch.setenv("RATE", str(rate))
        table = compare([(Rule, {"unused": unused})], build_quadratic(), "out", epochs=5)
        assert set(table.query("epoch == 5")["cost"]) == {(rate / 8) ** 2}
    assert "uncacheable: Rule[unused=1]." in capsys.readouterr().err
    assert read_table(Path("out/results.csv"))["method"].nunique() == 2


@pytest.mark.parametrize(("sensitivity", "expected"), [(1, False), (1e5, True)])
def test_tolerance_grows_with_rounding_sensitivity(sensitivity, expected):
    run = VerificationRun(None, 0, {"w": np.ones(99, "float32")})
    verification = verify_rows([{"cost": 1.01, "status": "ok"}], run)
    with pytest.raises(StopIteration) as stop:
        request = next(verification)
        while True:
            cost = 1 + sensitivity * float(np.abs(request.state["w"] - 1).mean())
            record = Record({"cost": cost, "status": "ok"})
            request = verification.send(EpochResult(record, 0, {}, {}))
    assert stop.value.value is expected


def Gamma(cost, params):
    """A rule with a complex cast, which is compiled by Numba and so uses its cache."""
    return [(params[0], pt.gamma(params[0] + 2).astype("complex128").real)]


def test_held_compile_lock_does_not_block():
    with filelock.FileLock(Path(pytensor.config.base_compiledir, "symbolic-descent.lock")):
        assert compare([Gamma], build_quadratic(), "out", epochs=2)[
            "cost"
        ].tolist() == pytest.approx([1, 4])


def test_cache_without_lock_support(monkeypatch):
    acquire = filelock.FileLock.acquire

    def acquire_outside_the_cache(lock, **options):
        if Path(lock.lock_file).is_relative_to(pytensor.config.base_compiledir):
            raise OSError(errno.ENOLCK, "No locks available")
        return acquire(lock, **options)

    monkeypatch.setattr(filelock.FileLock, "acquire", acquire_outside_the_cache)
    assert compare([Gamma], build_quadratic(), "out", epochs=2)["cost"].tolist() == pytest.approx(
        [1, 4]
    )
