"""Rules with user-defined Python that runs during training, and other unusual source files."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytensor
import pytest
from numpy.testing import assert_allclose

from reproductions.sweep import Problem, compare

IMPORTS = """
import numba, numpy as np, pytensor, pytensor.tensor as pt
from pytensor.compile.ops import wrap_py
from pytensor.link.numba.dispatch import numba_funcify
"""
RULE = """
def Rule(cost, params):
    return [(p, p - Scale()(pytensor.grad(cost, p))) for p in params]
"""
OP_TEMPLATE = """
class Scale(pytensor.graph.Op):
    itypes = otypes = [pt.dvector]
    def perform(self, node, inputs, outputs):
        {statement}
        outputs[0][0] = inputs[0] * {factor}
"""


def format_op(factor, statement="pass"):
    return OP_TEMPLATE.format(factor=factor, statement=statement)


# Each defines a `Scale` that multiplies by RATE, which the test substitutes in both files.
SCALE_DEFINITIONS = {
    "attribute named name": format_op("float(self.name)")
    + "    def __init__(self): self.name = 'RATE'",
    "global": "rate = RATE" + format_op("rate", "global rate; rate *= 1"),
    "module object": "from package import sibling" + format_op("getattr(sibling, 'rate')"),
    "lazy import": "lazy from package.sibling import rate" + format_op("rate"),
    "frozendict": "rates = frozendict(only=RATE)" + format_op("rates['only']"),
    "Numba kernel": format_op("np.nan")
    + "@numba_funcify.register(Scale)\ndef kernel(op, **_): return numba.njit(lambda g: g * RATE)",
    "wrap_py": "def Scale(): return wrap_py([pt.dvector], [pt.dvector])(lambda g: g * RATE)",
    "argument named T": "class Cosine:\n    def rate(self, T): return 1 / 2 * T\n"
    "def Scale(): return lambda g: g * Cosine().rate(2 * RATE)",
}
SCRIPT_BODY = """
from reproductions.sweep import Problem, compare
w = pytensor.shared(np.ones(1), name="w")
table = compare([Rule], Problem((w**2).sum(), w), "out", epochs=2)
"""
ANNOTATED_RULE = """
import pytensor
from symbolic import update_rule
{decorator}
def Rule(cost: Unknown, params: list[Unknown], lr: Unknown = 0.1) -> Unknown:
    return [(p, p - lr * pytensor.grad(cost, p)) for p in params]
"""


def build_quadratic(seed=0):
    w = pytensor.shared(np.ones(1), name="w")
    return Problem((w**2).sum(), w)


@pytest.mark.parametrize("source", SCALE_DEFINITIONS.values(), ids=SCALE_DEFINITIONS)
def test_edited_op_changes_costs(source):
    Path("package").mkdir()
    for rate in 0.25, 0.125:
        Path("package/sibling.py").write_text(f"rate = {rate}")
        Path("mine.py").write_text(IMPORTS + source.replace("RATE", str(rate)) + RULE)
        table = compare(["mine.py:Rule"], build_quadratic(), "out", epochs=2)
        assert_allclose(table["cost"], [1, (1 - 2 * rate) ** 2])


def test_lazy_import_in_main_script(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    script = tmp_path / "script.py"
    op = format_op("lazy_rates.rate")
    script.write_text(IMPORTS + "lazy import lazy_rates" + op + RULE + SCRIPT_BODY)
    for rate in 0.25, 0.125:
        Path("lazy_rates.py").write_text(f"rate = {rate}")
        table = runpy.run_path(str(script), run_name="__main__")["table"]
        sys.modules.pop("lazy_rates", None)
        assert table["cost"].tolist() == [1, (1 - 2 * rate) ** 2]


@pytest.mark.parametrize("decorator", ["", "@update_rule"])
def test_annotations_with_undefined_names(decorator):
    Path("mine.py").write_text(ANNOTATED_RULE.format(decorator=decorator))
    table = compare(["mine.py:Rule[lr=0.25]"], build_quadratic(), "out", epochs=2)
    assert table["cost"].tolist() == [1, 0.25]


def test_op_state_is_reset_for_each_run():
    counting_op = format_op("self.calls / 100", "self.calls = getattr(self, 'calls', 0) + 1")
    Path("mine.py").write_text(IMPORTS + counting_op + RULE)
    table = compare(["mine.py:Rule"], build_quadratic, "out", epochs=3, seeds=2)
    assert table["cost"][:3].tolist() == table["cost"][3:].tolist()


def test_rule_with_seeded_global_generator_resumes(capsys):
    def Rule(cost, params):
        return [(p, p * np.random.uniform(0.5, 1)) for p in params]

    for epochs in 2, 3:
        np.random.seed(0)
        table = compare([Rule], build_quadratic(), "out", epochs=epochs)
    assert_allclose(table["cost"], np.random.RandomState(0).uniform(0.5, 1) ** np.array([0, 2, 4]))
    assert "Superseded" not in capsys.readouterr().err
