"""The trials that are drawn from the ranges in a SPEC."""

import math
from functools import partial
from textwrap import dedent
from typing import Annotated

import numpy as np
import pytest

from reproductions.common.errors import InputError
from reproductions.methods.search import parse_search
from reproductions.methods.specs import parse_methods
from symbolic import RMSprop
from symbolic.methods import ALIASES, BUILT_IN
from symbolic.rules.ranges import SearchRange


def Rule(cost, params, lr: Annotated[float, SearchRange(0.01, 100)] = 1.0, shift=0.0, k=1, kind=""):
    return []


def draw_values(spec, name, trials=16, tune=False):
    return [method.hyperparameters[name] for method in parse_search([spec], trials, tune)]


def list_labels(specs, trials=None, tune=False):
    return [method.label for method in parse_search(specs, trials, tune)]


@pytest.mark.parametrize(
    ("name", "bounds", "expected"),
    [
        ("lr", "1e-5..1e-1", [1e-4, 1e-3, 1e-2]),
        ("lr", "1..10", [1.8, 3.2, 5.6]),
        ("lr", "0.9..0.99999", [0.99, 0.999, 0.9999]),
        ("lr", SearchRange(1, 10_000), [10.0, 100.0, 1000.0]),
        ("shift", "0..1", [0.25, 0.5, 0.75]),
        ("shift", "-8 .. 4", [-5.0, -2.0, 1.0]),
        ("k", "1..10", [2, 3, 6]),
        ("k", "1.0..10", [1.8, 3.2, 5.6]),
    ],
)
def test_three_trials_are_the_quartiles(name, bounds, expected):
    assert repr(sorted(draw_values((Rule, {name: bounds}), name, trials=3))) == repr(expected)


def test_trials_are_distinct_rounded_and_within_bounds():
    rng = np.random.default_rng(0)
    for low, high in np.sort(10 ** rng.uniform(-9, 9, (30, 2))).tolist():
        values = draw_values((Rule, {"lr": f"{low}..{high}"}), "lr")
        assert len(set(values)) == len(values)
        assert all(low <= value <= high for value in values)
        assert all(value in (low, high, float(f"{value:.2g}")) for value in values)


def test_each_range_is_stratified():
    spec = "rmsprop[lr=1e-8..1,rho=0.8,epsilon=1e-8..1]"
    for name in "lr", "epsilon":
        exponents = [round(math.log10(value), 9) for value in draw_values(spec, name, trials=7)]
        assert sorted(exponents) == list(range(-7, 0))
    assert draw_values(spec, "rho", trials=7) == [0.8] * 7


def test_more_trials_extend_the_sequence_in_any_order_of_names():
    longer = list_labels("adam[lr=1e-5..0.1,beta1=0.5..0.99]", trials=20)
    assert list_labels("adam[beta1=0.5..0.99,lr=1e-5..0.1]", trials=5) == longer[:5]
    assert [method.label for method in parse_methods(longer)] == longer


def test_list_beside_range_shares_the_trials():
    kinds = draw_values((Rule, {"lr": "0.1..10", "kind": ["a", "b"]}), "kind")
    assert sorted(kinds) == ["a"] * 8 + ["b"] * 8


def test_narrow_range_gives_all_its_values(capsys):
    assert sorted(draw_values((Rule, {"k": "1..3"}), "k")) == [1, 2, 3]
    assert "only 3 distinct" in capsys.readouterr().err


def test_tune_fills_in_omitted_hyperparameters():
    assert sorted(draw_values(Rule, "lr", trials=3, tune=True)) == [0.1, 1, 10]
    assert draw_values("rmsprop[lr=0.5]", "lr", tune=True) == [0.5] * 16
    assert len(set(draw_values("rmsprop[lr=0.5]", "epsilon", tune=True))) == 16
    (method,) = parse_search([partial(RMSprop, lr=0.5)], trials=1, tune=True)
    assert list(method.hyperparameters) == ["epsilon"]


@pytest.mark.parametrize("name", ["Plain", "Decorated", "Bound"])
def test_tune_reads_postponed_annotations(tmp_path, name):
    source = """
        from __future__ import annotations
        from functools import partial
        from typing import Annotated
        from symbolic import update_rule
        from symbolic.rules.ranges import SearchRange

        def Plain(cost: Undefined, x, lr: Annotated[float, SearchRange(0.01, 100)] = 1.0, k=1):
            return []

        Decorated = update_rule(Plain)
        Bound = partial(Decorated, k=2)
    """
    path = tmp_path / "postponed.py"
    path.write_text(dedent(source))
    assert sorted(draw_values(f"{path}:{name}", "lr", trials=3, tune=True)) == [0.1, 1, 10]


def test_tune_gives_each_built_in_rule_the_same_trial_count():
    names = [*BUILT_IN, *ALIASES]
    methods = parse_search(names, trials=5, tune=True)
    counts = {name: sum(method.name == name for method in methods) for name in names}
    assert counts == dict.fromkeys(names, 5) | {"minimize": 1, "nofuss": 1}


@pytest.mark.parametrize("order", [1, -1])
def test_named_setting_belongs_to_no_search(order):
    methods = parse_search(["sgd[lr=0.01..1]", "sgd[lr=0.1]"][::order], trials=3, tune=False)
    assert [m.label for m in methods if m.search_index is None] == ["sgd[lr=0.1]"]
    assert len(methods) == 3


def test_path_is_not_a_range():
    (method,) = parse_methods([(Rule, {"kind": "../1..2"})])
    assert method.hyperparameters == {"kind": "../1..2"}


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("sgd[lr=1..0.1]", {}, "low first"),
        ("sgd[lr=1..1]", {}, "low first"),
        ("sgd[lr=1..1e999]", {}, "finite"),
        ("sgd[lr=1e-5...1e-1]", {}, "Can't parse the range"),
        ("sgd[lr=1e-5..]", {}, "Can't parse the range"),
        ("sgd[lr=0.1..1,5]", {}, "a range and other values"),
        ("sgd[momentum=0.5..1]", {}, "momentum is 1"),
        ("sgd[rate=0.1..1]", {}, "no hyperparameter rate"),
        ("sgd[lr=0.1..1]", {"trials": 0}, "trials is 0"),
        ("sgd[lr=0.1..1]", {"trials": 10**9}, "at most 10,000"),
        ("sgd", {"trials": 4}, "or use --tune"),
        ("minimize", {"tune": True}, "No method has a range"),
    ],
)
def test_reject_invalid_search(spec, options, message):
    with pytest.raises(InputError, match=message):
        list_labels(spec, **options)


def test_reject_range_where_nothing_searches():
    with pytest.raises(InputError, match="bop has a range"):
        parse_methods("bop[tau=0.01..1]", is_boolean=True)
