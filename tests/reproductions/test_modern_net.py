"""Comparison with Theano 0.7's costs on the post's network. See tests/data/README.md.

The packaged sample holds the first 39 batches. With DESCENT_TEST_MNIST set to a copy of MNIST,
these tests check all 468.
"""

import os
import re
import runpy
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytensor
import pytest
from numpy.testing import assert_allclose

DATA = Path(__file__).parents[1] / "data"
MNIST_PATH = os.environ.get("DESCENT_TEST_MNIST")


def assert_costs_match_theano(costs, curve):
    with np.load(DATA / "theano07-epoch.npz") as recorded:
        assert_allclose(costs, recorded[curve][: 468 if MNIST_PATH else 39], rtol=1e-9)


def run_modern_net(listing="", **constants):
    """Run a copy of modern_net.py with `listing` and these `constants`, and return its costs."""
    source = (files("reproductions") / "modern_net.py").read_text(encoding="utf-8")
    source = source.replace("\nRULES = ", f"\n{listing}\nRULES = ")
    for name, value in constants.items():
        source, count = re.subn(rf"(?m)^{name} = .*", f"{name} = {value}", source)
        assert count == 1
    Path("copy.py").write_text(source, encoding="utf-8")
    with pytensor.config.change_flags(floatX="float64"):
        return runpy.run_path("copy.py", run_name="__main__")["costs"]


@pytest.mark.parametrize("suffix", ["", "_dropout"])
def test_costs_match_theano(suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = f"load({MNIST_PATH!r})" if MNIST_PATH else "load(quick=True)"
    costs = run_modern_net(DROPOUT=bool(suffix), EPOCHS=1, DATA=data)
    for name in "RMSprop", "CHF":
        assert_costs_match_theano(costs[name][0], name.lower() + suffix)
    svg = Path("results/modern_net.svg").read_text(encoding="utf-8")
    assert all(f">{name}<" in svg for name in ("RMSprop", "CHF", "23mem"))


def test_pasted_listing_matches_theano(listings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = f"load({MNIST_PATH!r})" if MNIST_PATH else "load(quick=True)"
    rules = "{'pasted': adapt_rule(CHF)}"
    costs = run_modern_net(listings["CHF"], RULES=rules, DROPOUT=True, EPOCHS=1, DATA=data)
    assert_costs_match_theano(costs["pasted"][0], "chf_dropout")


def test_23mem_in_float32(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (costs,) = run_modern_net(
        RULES="{'23mem': symbolic.mem23}",
        DROPOUT=True,
        EPOCHS=2,
        DATA="load(quick=True)",
        floatX="'float32'",
    ).values()
    assert costs[0][0].dtype == "float32"
    assert np.mean(costs[1]) < 0.6


@pytest.mark.parametrize("curve", ["rmsprop", "rmsprop_dropout", "chf", "chf_dropout"])
def test_equivalent_theano_script(curve, run, listings):
    script = "\n".join([*listings.values(), (DATA / "theano_scripts/one_epoch.py").read_text()])
    data = ["--data", MNIST_PATH] if MNIST_PATH else ["--quick"]
    rule, _, dropout = curve.partition("_")
    result = run("theano", script, *data, "--", rule, "on" if dropout else "off")
    assert result.exit_code == 0, result.output
    assert_costs_match_theano(np.loadtxt(result.stdout.splitlines()), curve)
