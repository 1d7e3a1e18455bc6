"""Mutation tests of the cache key: an edit that changes a result must change the key.

The mutations change each number and operator. Comments and a rule's names must not change the key.
"""

import ast
import importlib
import inspect
import io
import keyword
import pkgutil
import re
import sys
import tokenize
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from reproductions.experiments import banana_paths
from reproductions.methods.specs import parse_methods
from reproductions.problems.problem import Problem
from reproductions.problems.user_experiment import UserExperiment
from reproductions.storage import python_code
from reproductions.storage.digest import compute_digest
from reproductions.sweep.builder import RunBuilder
from reproductions.sweep.trainer import Trainer
from symbolic import HessianFree, Minimize
from symbolic.compiler.epochs import build_epoch_function
from symbolic.compiler.jax import epochs as jax_epochs
from symbolic.graph.evaluation import INTERPRETED_MODE

# A user's rule that gets its constants in as many ways as possible.
RULE_FILES = {
    "mine.py": """
import dataclasses, enum, functools, json, pathlib, types
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Apply, Op
import sibling
from symbolic import MRG_RandomStreams, Noise

FLOOR = pt.constant(0.011)
TABLE = np.linspace(0.9, 1.1, 2000)
TABLE[1000] = 1.25
GENERATOR = np.random.default_rng(3)
NOISE, STREAMS = Noise(4), MRG_RandomStreams(5)
OPTIONS = types.SimpleNamespace(gain=1.5, parts={"a": [0.5]})
np.random.seed(6)

class Base:
    rate = 0.02
    def scale_step(self, step):
        return self.rate * step

@dataclasses.dataclass
class Hyperparameters(Base):
    memory: float = 4.0
    @property
    def decay(self):
        return 1 - 1 / self.memory

class Constants(enum.Enum):
    SOFT = 0.3

class Squash(Op):
    limit = 7.0
    def __init__(self, slope):
        self.slope = slope
    def make_node(self, operand):
        return Apply(self, [operand], [operand.type()])
    def perform(self, node, operand, outputs):
        outputs[0][0] = self.limit * np.tanh(self.slope * operand[0] / sibling.get_width())

@functools.cache
def get_warm_up_steps():
    return 3

def double_result(function):
    def wrapper(value):
        return 2 * function(value)
    return wrapper

@double_result
def soften(value):
    return value / (abs(value) + Constants.SOFT.value)

def make_rule(extra):
    def rule(cost, params, decay=0.01):
        from late import SCALE
        stored = json.loads(pathlib.Path("numbers.json").read_text())[0]
        hyperparameters, count = Hyperparameters(), pytensor.shared(0, name="count")
        updates = [(count, count + 1)]
        for weight, gradient in zip(params, pytensor.grad(cost, params)):
            initial = GENERATOR.normal(size=3) + np.random.rand()
            mean = pytensor.shared(initial, name="mean")
            noisy = gradient + NOISE.uniform((3,)) - STREAMS.uniform((3,))
            blend = hyperparameters.decay * mean + Squash(0.8)(noisy)
            powers = pytensor.scan(
                lambda old: old * 0.9, None, [blend], n_steps=2, return_updates=False
            )
            factor = pt.switch(count < get_warm_up_steps(), FLOOR, pt.constant(TABLE)[count + 996])
            step = hyperparameters.scale_step(soften(powers[-1])) * factor * OPTIONS.gain
            step *= stored * SCALE * extra * OPTIONS.parts["a"][0]
            updates += [(mean, blend), (weight, weight * (1 - decay) - step)]
        return updates
    return rule

Rule = functools.partial(make_rule(1.2), decay=0.002)
""",
    "sibling.py": "HALF = 2.5\ndef get_width():\n    return 2 * HALF\n",
    "late.py": "SCALE = 0.7 + 0.1\n",
    "numbers.json": "[0.6]\n",
}
OP_TEMPLATE = """
import collections, functools, numba, numpy as np, pytensor, pytensor.tensor as pt
from pytensor.compile.ops import wrap_py
{}
def Rule(cost, params):
    op = wrap_py([pt.dvector], [pt.dvector])(scale)
    return [(p, p - op(pytensor.grad(cost, p))) for p in params]
"""
SCALE_DEFINITIONS = {
    "partial": "scale = functools.partial(np.clip, a_min=-0.01, a_max=0.02 + 0.01)",
    "bound method": "class A:\n def __init__(s, a): s.a = a * 2\n def f(s, g): return g * s.a / 3\n"
    "scale = A(0.01).f",
    "callable": "class A:\n b = 3\n def __call__(s, g): return g * s.a / s.b\n"
    "scale = A()\nscale.a = 0.01",
    "Numba": "K = 0.02\n@numba.njit\ndef inner(g): return g * K / 2\n"
    "@numba.njit\ndef scale(g): return inner(g) + 0.01",
    "attribute": "def k(): pass\nk.a = 0.02 - 0.01\ndef scale(g): return g * k.a",
    "namedtuple": "k = collections.namedtuple('K', ['a', 'b'][::-1])(0.01, 0.02)\n"
    "def scale(g): return g * k.a",
    "closure": "scale = (lambda a: lambda g, b=2: g * a / b)(0.01)",
    "exec": "exec('def scale(g): return g * %r' % (0.01 * 2))",
    "ufunc": "from scipy.special import erf\ndef scale(g): return 0.1 * erf(g / 300) + 0.01",
    "vectorize": "scale = np.vectorize(lambda g: min(g * 0.01, 0.03))",
}
OPERATOR_MUTATIONS = {
    "+": "-",
    "-": "+",
    "*": "/",
    "/": "*",
    "<": ">=",
    ">": "<=",
    "<=": "<",
    ">=": ">",
    "==": "!=",
    "and": "or",
    "or": "and",
    "min": "max",
    "max": "min",
    "not": "",
}
FULL_BATCH_PACKAGE = Minimize.__module__.rpartition(".")[0]
# The source of that package, as a user's package named `copied`.
FULL_BATCH_FILES = {
    f"copied/{path.name}": path.read_text(encoding="utf-8").replace(FULL_BATCH_PACKAGE, "copied")
    for path in files(FULL_BATCH_PACKAGE).iterdir()
    if path.name.endswith(".py")
}


@pytest.fixture(autouse=True)
def importable_directory(fast_store, tmp_path, monkeypatch):
    """Put `tmp_path` on the import path, and unload its modules after the test."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    imported = set(sys.modules)
    yield
    for name in set(sys.modules) - imported:
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


def mutate_token(token, factor):
    """Return a replacement for a number or an operator, or None for any other token."""
    if token.type != tokenize.NUMBER:
        return OPERATOR_MUTATIONS.get(token.string)
    number = ast.literal_eval(token.string)
    return repr(number + 1 if type(number) is int else number * factor or 1)


def generate_mutations(source, factor):
    """Yield each mutable token with the mutated `source`. A float is multiplied by `factor`."""
    line_offsets = np.cumsum([0, *map(len, source.splitlines(keepends=True))])
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if (replacement := mutate_token(token, factor)) is None:
            continue
        start, end = (line_offsets[line - 1] + column for line, column in (token.start, token.end))
        mutated = source[:start] + replacement + source[end:]
        try:
            ast.parse(mutated)
        except SyntaxError:
            continue
        yield token, mutated


def iterate_defined_names(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Name(name, ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
                yield name
            case ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                yield name


def generate_renamings(sources, excluded_names):
    """Yield each name that `sources` define, with the sources in which it is renamed."""
    names = {name for source in sources.values() for name in iterate_defined_names(source)}
    for name in sorted(names - excluded_names):
        if not name.startswith("__") and not keyword.issoftkeyword(name):
            pattern = re.compile(rf"(?<!!)\b{name}\b")
            yield name, {path: pattern.sub(f"a{name}z", source) for path, source in sources.items()}


def add_comments(source):
    """Reformat `source`, with a comment on each line and a docstring in each definition."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            node.body[: bool(ast.get_docstring(node))] = [ast.Expr(ast.Constant("Words."))]
    return "\n\n" + ast.unparse(tree).replace("\n", "  # a comment\n\n")


def write_sources(sources):
    for name, source in sources.items():
        Path(name).write_text(source, encoding="utf-8")


def build_problem(seed):
    w = pytensor.shared(np.array([1.0, -2.0, 0.5]), name="w")
    return Problem(pt.sum(w**4), w)


@pytest.fixture
def compute_key():
    """A function that returns the cache key of mine.py:Rule, as the files are at the call."""
    builder = RunBuilder(UserExperiment("", build_problem, [0]))
    return lambda: builder.build_run(parse_methods(["mine.py:Rule"])[0], "off", 0).key


def train_reference():
    """Return the weights after 6 steps of mine.py:Rule, or None if it raises an error.

    This uses only Python's import system and PyTensor's interpreter, and nothing of the sweep's.
    """
    for name in "mine", "sibling", "late":
        sys.modules.pop(name, None)
    problem = build_problem(0)
    try:
        updates = importlib.import_module("mine").Rule(problem.cost, [problem.params])
        step = pytensor.function([], updates=updates, mode=INTERPRETED_MODE)
        for _ in range(6):
            step()
    except Exception:
        return None
    return problem.params.get_value().tolist()


def count_detected_mutations(sources, compute_key):
    """Count the mutations that change the rule's digest. No other may change the result."""
    write_sources(sources)
    original_key, original_weights = compute_key(), train_reference()
    assert original_weights and not original_key.nonce and compute_key() == original_key
    detected_count = 0
    for name, source in sources.items():
        for token, mutated in generate_mutations(source, factor=1 + 1e-9):
            write_sources(sources | {name: mutated})
            try:
                is_detected = compute_key().rule != original_key.rule
            except Exception:
                is_detected = False
            detected_count += is_detected
            assert is_detected or train_reference() in (original_weights, None), token
    return detected_count


def test_detect_mutations_of_user_rule(compute_key):
    assert count_detected_mutations(RULE_FILES, compute_key) >= 50


@pytest.mark.parametrize("definition", SCALE_DEFINITIONS.values(), ids=SCALE_DEFINITIONS)
def test_detect_mutations_of_user_op(definition, compute_key):
    assert count_detected_mutations({"mine.py": OP_TEMPLATE.format(definition)}, compute_key) >= 4


def test_ignore_comments_and_names_in_user_rule(compute_key):
    write_sources(RULE_FILES)
    original_key = compute_key()
    modules = {name: source for name, source in RULE_FILES.items() if name.endswith(".py")}
    looked_up_names = {"Rule", "cost", "params", "make_node", "perform", "value"}
    # A name in an Op's code may be part of the key.
    op_names = {"limit", "slope", "self", "operand", "node", "outputs", "get_width", "HALF"}
    edits = [
        ("comments", {name: add_comments(source) for name, source in modules.items()}),
        *generate_renamings(modules, looked_up_names | op_names),
    ]
    assert len(edits) > 35
    for description, sources in edits:
        write_sources(sources)
        assert compute_key() == original_key, description


def compute_full_batch_digest(sources):
    """Return the digest of Minimize and HessianFree, imported from `sources`."""
    Path("copied").mkdir(exist_ok=True)
    write_sources(sources)
    importlib.invalidate_caches()
    for name in [name for name in sys.modules if name.partition(".")[0] == "copied"]:
        del sys.modules[name]
    minimize_class, hessian_free_class = (
        pkgutil.resolve_name(
            f"{cls.__module__}:{cls.__name__}".replace(FULL_BATCH_PACKAGE, "copied")
        )
        for cls in (Minimize, HessianFree)
    )
    problem = build_problem(0)
    cost, params = problem.cost, problem.params
    return compute_digest(minimize_class(cost, params), hessian_free_class(cost, params, cost))


def iterate_unused_lines(source):
    """Yield the lines that no run uses: errors, annotations, ranges and `minimize` itself."""
    for node in ast.walk(ast.parse(source)):
        unused = [getattr(node, "annotation", None), getattr(node, "returns", None)]
        if (
            isinstance(node, ast.Raise | ast.TypeAlias)
            or getattr(node, "name", "") == "minimize"
            or (isinstance(node, ast.Assign) and "Annotated" in ast.unparse(node))
        ):
            unused.append(node)
        for unused_node in filter(None, unused):
            yield from range(unused_node.lineno, unused_node.end_lineno + 1)


def map_lines_to_function_bodies(source):
    """Return, for each line in a function's body, the innermost such function."""
    functions = {}
    for node in ast.walk(ast.parse(source)):  # breadth first, so inner functions come last
        if isinstance(node, ast.FunctionDef):
            functions.update(dict.fromkeys(range(node.body[0].lineno, node.end_lineno + 1), node))
    return functions


@pytest.mark.parametrize("name", [name for name in FULL_BATCH_FILES if "__init__" not in name])
def test_detect_mutations_of_full_batch_methods(name):
    """A function's body is hashed as a whole, so one mutation of each suffices."""
    source = FULL_BATCH_FILES[name]
    original_digest = compute_full_batch_digest(FULL_BATCH_FILES)
    unused_lines = set(iterate_unused_lines(source))
    functions_by_line = map_lines_to_function_bodies(source)
    checked = set()  # functions, and the tokens outside them
    for token, mutated in generate_mutations(source, factor=1.01):
        line, _ = token.start
        unit = functions_by_line.get(line, token)
        if line in unused_lines or unit in checked:
            continue
        try:
            mutated_digest = compute_full_batch_digest(FULL_BATCH_FILES | {name: mutated})
        except TypeError, ValueError, IndexError, AttributeError:
            continue
        assert mutated_digest != original_digest, token
        checked.add(unit)
    assert checked


def test_ignore_comments_in_full_batch_methods():
    commented = {name: add_comments(source) for name, source in FULL_BATCH_FILES.items()}
    assert compute_full_batch_digest(commented) == compute_full_batch_digest(FULL_BATCH_FILES)


def test_detect_attribute_of_full_batch_method(compute_key):
    keys = set()
    for value in 1, 2:
        body = f"method = Minimize(cost, params); method.option = {value}; return method"
        write_sources({"mine.py": f"from symbolic import Minimize\ndef Rule(cost, params): {body}"})
        keys.add(compute_key())
    assert len(keys) == 2


def dump_tree(source):
    return python_code._read_module(source.encode())[0]


@pytest.mark.parametrize("definition", [build_epoch_function, jax_epochs, Trainer, banana_paths])
def test_detect_mutations_and_ignore_comments_in_training_loops(definition):
    source = Path(inspect.getfile(definition)).read_text(encoding="utf-8")
    tree = dump_tree(source)
    mutations = [mutated for _, mutated in generate_mutations(source, factor=1.01)]
    assert mutations and all(dump_tree(mutated) != tree for mutated in mutations)
    assert dump_tree(add_comments(source)) == tree
