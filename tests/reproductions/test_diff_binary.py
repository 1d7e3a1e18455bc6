"""`descent diff` on rules for bits, on pseudocode and on equations."""

import re

import pytest

from reproductions.listings import execution

BOP_LISTING = """\
import numpy as np, pytensor, pytensor.tensor as T
def Flips(cost, params, gamma=1-1e-5, tau=0.1):
    ups = []
    for w, g in zip(params, pytensor.grad(cost, params)):
        m = pytensor.shared(w.get_value()*0)
        new = gamma*m + (1-gamma)*g
        flip = (abs(new)>tau) & ((T.eq(w,1)&(new>0)) | (T.eq(w,0)&(new<0)))
        ups += [(w, T.switch(flip, 1-w, w)), (m, new)]
    return ups
"""
POST = r"""Some prose, and then a listing that isn't Python.

def parity_problem(x_0):
    xs = x_0 followed by xs
    ys = [xs[i] ^ xs[(i + 1) % k] for i in range(k)]
    return ys

Round with \[ \hat{w} = [w > 1/2] \] or average with $$m = m + (1 - \gamma)(\nabla - m)$$ and set
\[ w = w \text{ xor } (m (2 w - 1) > \tau) \] but note that \[ E = m c^2 \] is unrelated.
"""


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(execution, "STEP_COUNT", 5)


@pytest.mark.parametrize("library", ["pytensor", "theano"])
def test_bop_agrees_with_port_on_bits(run, library):
    result = run("diff", BOP_LISTING.replace("pytensor", library), "--run")
    assert result.exit_code == 0
    assert "Flips, compared with the built-in Bop: no difference of substance" in result.output
    assert "Flips on a parity chain of 32 bits" in result.output
    assert "agrees with the port: the largest relative error is 0." in result.output


def test_edited_bop_differs_from_second_file(run, write):
    write("b.py", BOP_LISTING)
    result = run("diff", BOP_LISTING.replace("m, new)", "m, new * ~flip)"), "b.py", "--run")
    assert result.exit_code == 1
    assert "1 difference of substance" in result.output
    assert re.search(r"chain of 32 bits.*\n  w .*same graph\n  m +1  different", result.output)


@pytest.mark.parametrize("template", ["{}", "<html><pre>{}</pre>"])
def test_pseudocode_and_equations_are_beside_port(run, template):
    result = run("diff", template.format(POST), "--html", "page.html", name="post.txt")
    assert result.exit_code == 0
    pairs = dict(re.findall(r"^- *(.*)\n\+ *(\w+ =.{8})", result.output, re.MULTILINE))
    assert pairs["xs = x_0 followed by xs"] == "xs = pt.conc"
    assert pairs[r"\hat{w} = [w > 1/2]"].startswith("w_hat =")
    assert pairs[r"m = m + (1 - \gamma)(\nabla - m)"].startswith("m_ =")
    assert pairs[r"w = w \text{ xor } (m (2 w - 1) > \tau)"].startswith("flip =")
    assert "Bop: 2 equations" in result.output
    assert "E = m" not in result.output


@pytest.mark.parametrize(("word", "verdict"), [("followed", "no"), ("preceded", "1")])
def test_pseudocode_is_compared_as_text(run, write, word, verdict):
    write("b.txt", POST.replace("followed", word))
    assert f"parity_problem: {verdict} difference of" in run("diff", POST, "b.txt").output


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (POST, ["--run"], "has no update rule to execute"),
        (POST, ["b.py"], "has a counterpart in b.py"),
        (BOP_LISTING, ["b.txt"], "has a counterpart in b.txt"),
        (POST.replace("(x_0):", "(x_0)"), [], "line 3: cannot parse the parity_problem listing"),
    ],
    ids=["run", "no program", "no rule", "header"],
)
def test_invalid_input(run, write, contents, options, message):
    write("b.py", BOP_LISTING)
    write("b.txt", POST)
    result = run("diff", contents, *options)
    assert result.exit_code == 2
    assert message in result.output
