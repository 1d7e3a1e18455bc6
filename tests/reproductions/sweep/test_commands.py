"""Every command that stores runs handles an edit or an upgrade in the same way."""

import json
import re
from pathlib import Path
from textwrap import indent
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytensor
import pytest

from reproductions.chain import table, training
from reproductions.chain.plan import build_plan
from reproductions.recording.runner import RecordingPlan, record_script
from reproductions.scripts.script import Script
from reproductions.sweep import Problem, compare

OUT = Path("out")
RULE = """
import pytensor

def Rule(cost, params):
    return [(p, p - 0.25 * pytensor.grad(cost, p)) for p in params]
"""
IMPURE_RULE = """
import os
import numpy as np
from pytensor.compile.ops import wrap_py
import pytensor.tensor as pt

def Rule(cost, params):
    read_rate = wrap_py([], [pt.fscalar])(lambda: np.array(os.getenv("RATE", 0.5), "float32"))
    return [(p, p * read_rate()) for p in params]
"""
SCRIPT = """
import numpy as np
import pytensor
w = pytensor.shared(np.full(1, {variant}.0))
cost = (w**2).sum()
train = pytensor.function([], cost, updates=[(w, w - 0.1 * pytensor.grad(cost, w))])
for step in range(4):
    train()
"""
PROGRAM = "def pairs(xs):\n    return xs[:-{variant}] ^ xs[{variant}:]\n"


def run_compare(spec, variant):
    w = pytensor.shared(np.full(1, float(variant)))
    compare([spec], Problem((w**2).sum(), w), OUT, epochs=4)


def run_script(spec, variant):
    Path("script.py").write_text(SCRIPT.format(variant=variant))
    record_script(Script(Path("script.py")), [spec], OUT, RecordingPlan(steps_per_epoch=1))


def run_parity(spec, variant):
    Path("program.py").write_text(PROGRAM.format(variant=variant))
    training.train(f"relaxed+{spec}", OUT, program="program.py:pairs", k=16, epochs=4)


def run_parity_table(spec, variant):
    Path("program.py").write_text(PROGRAM.format(variant=variant))
    options = {"sizes": [16], "seeds": 1, "max_epochs": 4, "program": "program.py:pairs"}
    table.complete(OUT, jobs=build_plan(methods=[f"relaxed+{spec}"], **options))


class Step(NamedTuple):
    """A command, the state in which it runs, and its expected effect on the run of `Rule`."""

    is_current: bool
    message: str = ""  # a pattern for the only message on `Rule`'s run, apart from verification
    is_verifying: bool = False
    rule: str | None = RULE  # None if its file is missing
    variant: int = 1  # of the problem
    release: str = "1"
    spec: str = "sgd"
    changes_results: bool = False  # whether the stored results differ from this release's


EDITED_RULE = RULE.replace("0.25", "0.125")
EQUIVALENT_RULE = RULE.replace("p - 0.25", "p + -0.25")
SCENARIOS = {
    "edit and undo": [
        Step(False, "Superseded, since the rule changed", rule=EDITED_RULE),
        Step(True, "Restored"),
        Step(False, "Superseded, since its graph fails to build", rule="def Rule(:"),
        Step(True, "Restored"),
        Step(False, "Superseded, since the (cost graph|script)", variant=2),
        Step(True, "Restored"),
    ],
    "upgrade with equal results": [
        Step(True, is_verifying=True, release="2"),
        Step(True, release="2", spec="rule.py:Rule"),
        Step(True, is_verifying=True, release="3", rule=EQUIVALENT_RULE),
        Step(True, release="3", rule=EQUIVALENT_RULE),
    ],
    "upgrade with different results": [
        Step(False, "gives different results", True, release="2", changes_results=True),
        Step(False, release="2"),
    ],
    "undo with an upgrade": [
        Step(False, "since the rule changed", rule=EDITED_RULE, spec="rule.py:Rule"),
        Step(True, "Restored", is_verifying=True, release="2"),
    ],
    "unloadable rule": [
        Step(True, rule=None),
        Step(False, "Superseded, since the (cost graph|script)", rule=None, variant=2),
        Step(True, "Restored"),
        Step(True, is_verifying=True, rule=None, release="2"),
        Step(False, "Superseded, since the (cost graph|script)", rule=None, variant=3, release="2"),
    ],
}
COMMANDS = [run_compare, run_script, run_parity, run_parity_table]


def read_rule_rows(directory):
    """Return the exported rows of `Rule` in `directory`, without their cache keys."""
    paths = [*directory.glob("results.csv"), *directory.glob("runs.csv")]
    rows = pd.concat(map(pd.read_csv, paths)).drop(columns="run_key")
    return rows[rows["method"].str.endswith("Rule")].reset_index(drop=True)


def change_stored_results():
    """Add 1 to each stored cost and count of flips, as if another release had computed them."""
    for path in OUT.glob("history/*.jsonl"):
        lines = list(map(json.loads, path.read_text().splitlines()))
        for row in (line["row"] for line in lines if "row" in line):
            row["cost" if "cost" in row else "flips"] += 1
        path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


@pytest.mark.parametrize("steps", SCENARIOS.values(), ids=SCENARIOS)
@pytest.mark.parametrize("run_command", COMMANDS)
def test_scenario(run_command, steps, set_release, capsys):
    set_release("1")
    Path("rule.py").write_text(RULE)
    run_command("rule.py:Rule", variant=1)
    original = read_rule_rows(OUT)  # training never reproduces its seconds
    for step in steps:
        Path("rule.py").unlink(missing_ok=True)
        if step.rule:
            Path("rule.py").write_text(step.rule)
        if step.changes_results:
            change_stored_results()
        set_release(step.release)
        capsys.readouterr()
        run_command(step.spec, step.variant)

        log = capsys.readouterr().err
        messages = re.findall(r"(?m)^(?:Superseded|Restored).*Rule.*", log)
        assert len(messages) == bool(step.message), step
        assert re.search(step.message, "".join(messages)), step
        assert ("Verifying" in log) == step.is_verifying, step
        if step.is_current:
            pd.testing.assert_frame_equal(read_rule_rows(OUT), original)
        else:
            assert read_rule_rows(OUT).empty == (step.spec == "sgd"), step
            assert len(read_rule_rows(OUT / "earlier")) == len(original), step


@pytest.mark.parametrize("run_command", COMMANDS)
def test_uncacheable_run_restarts_only_if_requested(run_command, capsys):
    Path("rule.py").write_text(IMPURE_RULE)
    for spec in "rule.py:Rule", "sgd", "rule.py:Rule":
        assert "Superseded" not in capsys.readouterr().err
        run_command(spec, variant=1)
        assert not read_rule_rows(OUT).empty
    assert "uncacheable" in capsys.readouterr().err


def test_check_and_verification_keep_files_of_script(set_release):
    source = SCRIPT.format(variant=1) + "    print(step, file=log)\n"
    Path("script.py").write_text(f"with open('log.txt', 'w') as log:{indent(source, '    ')}")
    for release in "1", "1", "2":
        set_release(release)
        record_script(Script(Path("script.py")), [], OUT, RecordingPlan(steps_per_epoch=1))
        assert Path("log.txt").read_text().split() == ["0", "1", "2", "3"]


def test_upgrade_with_longer_script_restarts_its_run(set_release):
    for step_count in 2, 4:
        set_release(str(step_count))
        Path("script.py").write_text(SCRIPT.format(variant=1).replace("(4)", f"({step_count})"))
        rows = record_script(Script(Path("script.py")), [], OUT, RecordingPlan(steps_per_epoch=1))
        assert rows["cost"].tolist() == pytest.approx(0.64 ** np.arange(step_count))


@pytest.mark.parametrize(("sensitivity", "is_kept"), [(0, False), (1e15, True)])
def test_tolerance_of_script_grows_with_rounding_sensitivity(sensitivity, is_kept, set_release):
    source = SCRIPT.replace("(1, {variant}.0)", "(9, 1.0)").replace("0.1", "0.0")
    cost = f"(w + {sensitivity} * abs(w - 1)).mean()"
    Path("script.py").write_text(source.replace("(w**2).sum()", cost))
    arguments = Script(Path("script.py")), [], OUT, RecordingPlan(steps_per_epoch=1)
    record_script(*arguments)
    change_stored_results()
    set_release("99")
    assert set(record_script(*arguments)["cost"]) == {2 if is_kept else 1}
