"""A user's rule may have any of the supported signatures, and may be part of a package."""

import functools
import importlib
import re
import sys
import textwrap

import numpy as np
import pytensor
import pytest
from numpy.testing import assert_allclose
from pytensor.compile import Mode

from reproductions.common.code_origin import PROJECT_ROOT
from reproductions.common.errors import InputError
from reproductions.methods.arguments import ARGUMENT_NAMES
from reproductions.methods.specs import parse_methods
from reproductions.methods.step_builder import build_step
from reproductions.sweep import Problem, compare
from symbolic import CHF, update_rule

# Each is gradient descent at the rate `lr`. The last statement defines `Rule`.
PAIRS = "[(p, p - lr * g) for p, g in zip(params, grads)]"
FROM_COST = PAIRS.replace("grads", "grad(cost, params)")
SIGNATURES = {
    "parameters first": f"def Rule(params, cost, lr): return {FROM_COST}",
    "gradients": f"def Rule(params, grads, lr=1): return dict({PAIRS})",
    "hyperparameter first": f"def Rule(lr, grads, cost, params): return OrderedDict({PAIRS})",
    "keywords only": f"def Rule(*, lr, grads, params): return dict({PAIRS}).items()",
    "positions only": f"def Rule(grads, params, /, lr): yield from {PAIRS}",
    "all with defaults": f"def Rule(lr=1, params=None, cost=None): return {FROM_COST}",
    "reserved names": f"def Rule(cost, params, lr, x=1, g=2): return {FROM_COST}",
    "cost or gradients": """
        def Rule(loss_or_grads, all_params, lr):
            return [(p, p - lr * grad(loss_or_grads, p)) for p in all_params]
        """,
    "vector": "def Rule(X, cost, lr): return [(X, X - lr * grad(cost, X))]",
    "vector and gradient": "def Rule(g, theta, lr): return [(theta, theta - lr * g)]",
    "decorated": f"""
        def decorate(rule):
            return functools.wraps(rule)(lambda a, b, **settings: rule(a, b, **settings))
        @decorate
        def Rule(params, grads, lr): return {PAIRS}
        """,
    "called instance": f"""
        class Rule:
            def __init__(self, **settings): self.lr = settings["lr"]
            def __call__(self, params, cost):
                lr = self.lr
                return {FROM_COST}
        """,
    "inherited get_updates": f"""
        class Base:
            def __call__(self): raise NotImplementedError
            def get_updates(self, params, grads):
                lr = self.lr
                return {PAIRS}
        class Rule(Base):
            def __init__(self, lr=1): self.lr = lr
        """,
    "parameters to the constructor": f"""
        class Rule:
            def __init__(self, params): self.params = params
            def updates(self, params, grads, lr):
                assert params == self.params
                return {PAIRS}
        """,
    "static method": f"""
        class Rule:
            @staticmethod
            def get_updates(params, grads, lr): return {PAIRS}
        """,
    "instance": f"""
        class Descent:
            def get_updates(self, params, grads, lr): return {PAIRS}
        Rule = Descent()
        """,
}
LIBRARIES = "theano", "pytensor"

pytestmark = pytest.mark.usefixtures("no_report")


def make_quadratic():
    a, b = pytensor.shared(np.array([1.0, 2.0]), name="a"), pytensor.shared(3.0, name="b")
    return Problem((a**2).sum() + b**2, [a, b])


def run_one_step(spec):
    """Return the state that the rule updates, by name, after one step on the quadratic."""
    step = build_step(*parse_methods([spec]), make_quadratic())
    return {p.name: value.eval(mode=Mode("py", None)) for p, value in step.updates}


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_file(name, *texts):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("\n".join(map(textwrap.dedent, texts)))

    return write_file


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("signature", SIGNATURES)
def test_signatures(write_file, signature, library):
    imports = f"import functools\nfrom collections import OrderedDict\nfrom {library} import grad"
    write_file("mine.py", imports, SIGNATURES[signature])
    state = run_one_step("mine.py:Rule[lr=0.25]")
    assert list(state) == (["x"] if signature.startswith("vector") else ["a", "b"])
    assert_allclose(np.hstack(list(state.values())), [0.5, 1, 1.5])


def test_class_or_instance_from_python():
    class Descent:
        def __init__(self, lr):
            self.lr = lr

        def get_updates(self, params, grads):
            return {p: p - self.lr * g for p, g in zip(params, grads, strict=True)}

    assert run_one_step((Descent, {"lr": 0.25}))["b"] == run_one_step(Descent(0.25))["b"] == 1.5


def test_hyperparameter_with_reserved_name():
    def Rule(params, grads, w):
        return [(p, p - w * g) for p, g in zip(params, grads, strict=True)]

    assert run_one_step((Rule, {"w": 0.25}))["b"] == 1.5


def test_update_rule_is_positional():
    @update_rule
    def Rule(f, x):
        return [(p, p - 0.25 * pytensor.grad(f, p)) for p in x]

    assert run_one_step(Rule)["b"] == 1.5
    step = build_step(*parse_methods([functools.partial(CHF, lr=1.0)]), make_quadratic())
    assert {"a", "b"} <= set(step.variables)


@pytest.mark.parametrize(
    ("rule", "cause", "call"),
    [
        ("def Rule(cost, a): ...", "no argument is named for the param", "Rule(cost=..., a=..., "),
        ("def Rule(params, d): ...", "no argument is named for the cost", "Rule(params=..., d="),
        (
            "def Rule(*args): ...",
            "no argument is named for the param",
            "Rule(..., **hyperparameters)",
        ),
        ("def Rule(cost, params, x): ...", "both params and x are", "x=..., **hyperparameters)"),
        ("def Rule(cost, params, lr): ...", '"mine.py:Rule[lr=0.1]"', "lr=..., **hyperparameters)"),
        (
            "class Rule:\n    def get_updates(self, a, b): ...",
            "no argument is named for the param",
            "Rule(**hyperparameters).get_updates(a=..., b=...)",
        ),
    ],
)
def test_ambiguous_signature_suggests_wrapper(write_file, rule, cause, call):
    write_file("mine.py", rule)
    with pytest.raises(InputError, match=re.escape(cause)) as raised:
        parse_methods(["mine.py:Rule"])
    definition, body = str(raised.value).splitlines()[-2:]
    assert definition.strip() == "def wrapped(cost, params, **hyperparameters):"
    assert call in body


@pytest.mark.parametrize(
    ("rule", "hint"),
    [
        ("Rule(cost, params): return params.get_value()", "One named x is one flat vector."),
        ("Rule(cost, x): return [(p, p) for p in x]", "One named params is a list"),
    ],
)
def test_wrong_parameter_form_hint(write_file, capsys, rule, hint):
    write_file("mine.py", f"def {rule}")
    table = compare(["mine.py:Rule"], make_quadratic(), "o", epochs=1)
    assert table["status"].tolist() == ["failed"]
    assert hint in capsys.readouterr().err


def test_invalid_result_shows_return_line(write_file, capsys):
    write_file("mine.py", "class Rule:\n    def get_updates(self, params, cost):\n        return 7")
    compare(["mine.py:Rule"], make_quadratic(), "o", epochs=1)
    assert "line 3: return 7\nTypeError: A rule must return" in capsys.readouterr().err


def test_manual_lists_argument_names():
    manual = (PROJECT_ROOT / "docs/own-rule.md").read_text()
    for names in ARGUMENT_NAMES.values():
        assert f"| {', '.join(f'`{name}`' for name in names)} |" in manual


def write_package(write_file, library, import_statement, rate=0.25, sign="-"):
    guarded = f"try:\n    import {library}\nexcept ImportError:\n    raise ImportError('Get it.')"
    write_file("kit/__init__.py", guarded)
    write_file("kit/settings.py", f"RATE = {rate}")
    write_file("kit/optim/__init__.py")
    write_file(
        "kit/optim/rules.py",
        import_statement,
        f"""
        class Rule:
            def get_updates(self, params, grads):
                return [(p, p {sign} settings.RATE * g) for p, g in zip(params, grads)]
        """,
    )
    write_file("outside.py", "from kit.optim.rules import Rule")


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "import_statement", ["from .. import settings", "from kit import settings"]
)
@pytest.mark.parametrize("file", ["kit/optim/rules.py", "outside.py"])
def test_package_edit_changes_cache_key(write_file, library, import_statement, file):
    def train_edited_package(**edit):
        write_package(write_file, library, import_statement, **edit)
        table = compare([f"{file}:Rule"], make_quadratic(), "o", epochs=2)
        return table["run_key"].iloc[-1], table["cost"].iloc[-1]

    keys, costs = zip(
        train_edited_package(),
        train_edited_package(rate=0.75),
        train_edited_package(rate=0.5),
        train_edited_package(sign="+"),
        strict=True,
    )
    assert len(set(keys)) == 4
    assert_allclose(costs, [14 / 4, 14 / 4, 0, 14 * 9 / 4])
    assert train_edited_package()[0] == keys[0]
    assert "kit" not in sys.modules


def test_imported_package_is_reloaded(write_file, tmp_path, monkeypatch):
    write_package(write_file, "pytensor", "from .. import settings", rate=1)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    try:
        imported = importlib.import_module("kit.optim.rules")
        write_package(write_file, "pytensor", "from .. import settings")
        assert run_one_step("kit/optim/rules.py:Rule")["b"] == 1.5
        assert sys.modules["kit.optim.rules"] is imported
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "kit"]:
            del sys.modules[name]


def test_python2_package(write_file):
    write_file("kit/__init__.py", "import rules")
    write_file("kit/settings.py", "RATE = 1 / 2 + 0.25")
    write_file(
        "kit/rules.py",
        """
        from . import settings
        print "loaded"
        def Rule(params, grads):
            return zip(params, map(lambda p, g: p - settings.RATE * g, params, grads))
        """,
    )
    assert run_one_step("kit/rules.py:Rule")["b"] == 1.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("from . import settings", "relative import with no known parent package"),
        ("print 'old'\nfrom absent import Rule", "No module named 'absent'"),
        ("class Other:\n    def get_updates(self, params, cost): ...", "It has: Other."),
    ],
)
def test_missing_rule_errors(write_file, text, message):
    write_file("mine.py", text)
    with pytest.raises(InputError, match=message):
        parse_methods(["mine.py:Rule"])


@pytest.mark.parametrize("location", ["sibling", "PYTHONPATH", "installed"])
def test_library_with_circular_imports(write_file, tmp_path, monkeypatch, location):
    directory = "." if location == "sibling" else "../libraries"
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    lock = "" if location == "sibling" else "import threading; lock = threading.Lock()"
    write_file(f"project/{directory}/schedules/__init__.py", "from . import rates", lock)
    write_file(f"project/{directory}/schedules/rates.py", "import schedules", "RATE = 0.25")
    if location == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "libraries"))
    elif location == "installed":
        records = "schedules/__init__.py,,", "schedules/rates.py,,"
        write_file("libraries/schedules-1.dist-info/RECORD", *records)
    monkeypatch.syspath_prepend(tmp_path / "libraries")
    rule = f"def Rule(cost, params):\n    lr = schedules.rates.RATE\n    return {FROM_COST}"
    write_file("project/mine.py", "import schedules; from pytensor import grad", rule)
    try:
        assert run_one_step("mine.py:Rule")["b"] == 1.5
    finally:
        for name in "schedules", "schedules.rates":
            sys.modules.pop(name, None)
