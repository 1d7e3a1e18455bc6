import functools
from dataclasses import replace

import pytest

from reproductions.common.errors import InputError
from reproductions.methods.specs import StoredMethodLoader, parse_methods
from symbolic import CHF, Bop


def parse_labels(*specs):
    return [method.label for method in parse_methods(specs)]


def test_grids_and_aliases():
    assert parse_labels(
        "RMSprop", "mem23", "chf[lr=0.1, 1]", "chf[lr=1.0]", (CHF, {"lr": [0.5]})
    ) == [
        "rmsprop",
        "23mem",
        "chf[lr=0.1]",
        "chf[lr=1.0]",
        "chf[lr=0.5]",
    ]
    assert parse_labels("adam[epsilon=1e-3,1e-8,lr=0.1]") == [
        "adam[lr=0.1,epsilon=0.001]",
        "adam[lr=0.1,epsilon=1e-08]",
    ]


def test_user_hyperparameters_keep_types():
    def Rule(cost, params, betas=None, nesterov=False, kind=""): ...

    (method,) = parse_methods([(Rule, {"betas": (0.9, 0.99), "nesterov": True, "kind": "a"})])
    assert method.label == "Rule[betas=(0.9, 0.99),kind=a,nesterov=True]"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("rmsporp", "Unknown method 'rmsporp'. Choose from rmsprop, chf"),
        ("chf[lr=0.1", "Unknown method"),
        ("chf[rate=1]", "no hyperparameter rate. It has: lr"),
        ("chf[lr=-1]", "lr is -1.*zero or more"),
        ("chf[lr=fast]", "lr must be a number"),
        ("chf[0.1]", "Name each once"),
        ("chf[lr=1,lr=2]", "Name each once"),
        ("hf[fraction=2]", "fraction is 2"),
        ("nowhere.py:Lion", "no file nowhere.py"),
        ((CHF, {"lr": []}), "from 1 to"),
        (3, "a name or a function"),
    ],
)
def test_invalid_spec_errors(spec, message):
    with pytest.raises(InputError, match=message):
        parse_methods([spec])


def test_invalid_file_errors(write, tmp_path):
    write("good.py", "def Lion(cost, params, lr=1): ...")
    write("syntax.py", "x = 1\ndef Lion(:")
    write("raises.py", "x = 1\nimport absent_module")
    for spec, message in [
        ("good.py:Tiger", "no function Tiger. It has: Lion"),
        ("good.py:Lion[rate=1]", "unexpected keyword argument 'rate'"),
        ("syntax.py:Lion", "line 2"),
        ("raises.py:Lion", "line 2: import absent_module"),
    ]:
        with pytest.raises(InputError, match=message):
            parse_methods([f"{tmp_path}/{spec}"])


def test_rejects_two_rules_with_one_label():
    def Rule(cost, params, lr): ...

    with pytest.raises(InputError, match="Two different rules are called Rule"):
        parse_methods([functools.partial(Rule, lr=1), functools.partial(Rule, lr=2)])


def Flip(cost, params, rate=1): ...


@pytest.mark.parametrize(
    ("spec", "label", "representation"),
    [
        ("relaxed+adam", "relaxed", "relaxed"),
        ("Gumbel[lr=1]", "gumbel[lr=1.0]", "gumbel"),
        (("relaxed", CHF, {"lr": 1}), "relaxed+chf[lr=1.0]", "relaxed"),
        (("ste", {"lr": 1}), "ste[lr=1.0]", "ste"),
        (("ste", "sgd"), "ste+sgd", "ste"),
        (Bop, "bop", "bits"),
        (Flip, "bits+Flip", "bits"),
        (("ste", Flip, {"rate": 2}), "ste+Flip[rate=2]", "ste"),
        (f"{__file__}:Flip", "bits+test_specs.py:Flip", "bits"),
    ],
)
def test_boolean_specs(spec, label, representation):
    (method,) = parse_methods([spec], is_boolean=True)
    assert (method.label, method.representation) == (label, representation)
    loader = StoredMethodLoader([replace(method, label="another")], is_boolean=True)
    assert loader.load_method(label, method.spec) == method


def test_bop_defaults_depend_on_problem():
    assert parse_methods("bop", is_boolean=True)[0].hyperparameters == {
        "gamma": 0.99999,
        "tau": 0.1,
    }
    assert parse_methods("bop")[0].hyperparameters == {"gamma": 0.9999, "tau": 1e-7}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("chf", r"needs a representation of the bits. Use relaxed\+chf"),
        ("bopp", r"Choose from relaxed, gumbel, bop, ste, bits\+RULE"),
        ("gumbel+bop", "bop updates only bits"),
        ("relaxed+hf", "hf is a full-batch method"),
        (("soft", Flip), "The representations are bits, ste, relaxed, gumbel"),
    ],
)
def test_invalid_boolean_spec_errors(spec, message):
    with pytest.raises(InputError, match=message):
        parse_methods([spec], is_boolean=True)
