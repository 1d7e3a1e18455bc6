"""After an edit to a copy of the project, each command gives the same results as a first run.

An edit wraps a function that is located by importing it, so no test depends on its source text.
"""

import ast
import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytensor
import pytest

import symbolic.methods
from reproductions.chain.batch import RunBatch
from reproductions.common.code_origin import PROJECT_PACKAGES, PROJECT_ROOT
from reproductions.experiments import noise_floor
from reproductions.problems.network import Network
from reproductions.sweep.trainer import Trainer
from symbolic import CHF, Bop, RMSprop
from symbolic.compiler.epochs import build_epoch_function
from symbolic.methods import BUILT_IN

SCRIPT = Path(__file__).with_name("small_commands.py")
COMMAND_NAMES = "mnist", "banana", "parity-table", "stairs", "settling", "tracking", "escape"
WRAPPER_TEMPLATE = """

import functools
def wrap(original):
    @functools.wraps(original)
    def edited(*args, **kwargs):
        return {expression}
    return edited
{name} = wrap({name})
"""
CALL = "original(*args, **kwargs)"
DAMPED_UPDATES = f"[(v, ((v + new) / 2).astype(v.dtype)) for v, new in {CALL}]"
FROZEN_UPDATES = f"[(v, v + 0) for v, _ in {CALL}]"
REPEATED_EPOCH = f"(lambda f: lambda b, **k: [f(b := list(b), **k), f(b, **k)][1])({CALL})"
# It acts only from epoch 7, so verifying the first epochs wouldn't detect it.
LATE_SHUFFLE = "original(*args[:2], min(args[2], 6))"


class Edit(NamedTuple):
    function: object
    expression: str  # the wrapper's result
    command_names: str  # the commands whose results it changes


# Each case costs a process, so it has several edits. No command runs code from two of them.
CASES = {
    "chf and bop": [
        Edit(CHF, DAMPED_UPDATES, "banana stairs tracking escape"),
        Edit(Bop, FROZEN_UPDATES, "parity-table"),
        Edit(noise_floor.compute_alignment, f"2 * {CALL}", "settling"),
    ],
    "rmsprop and loops": [
        Edit(RMSprop, DAMPED_UPDATES, "settling"),
        Edit(RunBatch.advance, "original(args[0], 3)", "parity-table"),
        Edit(Network.iterate_minibatches, LATE_SHUFFLE, "mnist"),
    ],
    "epoch function": [
        Edit(build_epoch_function, REPEATED_EPOCH, "mnist banana stairs tracking escape"),
    ],
    # Verification would accept this difference as a rounding error.
    "trainer": [Edit(Trainer.train_epoch, f"{CALL} * (1 + 1e-12)", "mnist")],
}


def run_python(*arguments, directory=".", **variables):
    """Run Python in `directory`, with the project's copy there first on its path."""
    environment = os.environ | {"PYTHONPATH": "."} | variables
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment, cwd=directory
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def traced_project(tmp_path_factory):
    """A copy of the project with each command's results in out/, and the uncovered files."""
    directory = tmp_path_factory.mktemp("project")
    for package in PROJECT_PACKAGES:
        shutil.copytree(PROJECT_ROOT / package, directory / package)
    result = run_python(SCRIPT, "--trace", "out", *COMMAND_NAMES, directory=directory)
    return directory, set(result.stdout.split())


@pytest.fixture
def project(traced_project, tmp_path, monkeypatch):
    """Run in a copy of `traced_project` that the test may edit."""
    shutil.copytree(traced_project[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def get_copy_path(definition):
    """Return the path of the file that has `definition`, relative to the project's root."""
    return Path(inspect.getfile(inspect.unwrap(definition))).relative_to(PROJECT_ROOT)


def append_source(definition, source):
    with get_copy_path(definition).open("a", encoding="utf-8") as file:
        file.write(source)


def rename_local_variables(function):
    path = get_copy_path(function)
    tree = ast.parse(path.read_bytes())
    (definition,) = [node for node in tree.body if getattr(node, "name", "") == function.__name__]
    name_nodes = [node for node in ast.walk(definition) if isinstance(node, ast.Name)]
    local_names = {node.id for node in name_nodes if isinstance(node.ctx, ast.Store)}
    local_names -= inspect.signature(function).parameters.keys()
    assert local_names
    for node in name_nodes:
        if node.id in local_names:
            node.id += "_renamed"
    path.write_text(ast.unparse(tree), encoding="utf-8")


def read_results(directory):
    """Return each table in `directory` as text, sorted and without its times and keys."""
    results = []
    for path in sorted(Path(directory).glob("*.csv")):
        table = pd.read_csv(path).filter(regex="^(?!seconds|run_key)")
        results.append(table.sort_values(list(table)).to_csv(index=False))
    return results


def test_cache_key_covers_every_executed_module(traced_project):
    """Modules that build graphs are covered through the graphs. Storage computes no results."""
    _, uncovered_files = traced_project
    exempt = (
        "symbolic/rules/",
        "symbolic/updates/",
        "reproductions/methods/",
        "reproductions/storage/",
    )
    assert {file for file in uncovered_files if not file.startswith(exempt)} == set()


@pytest.mark.parametrize("edits", CASES.values(), ids=CASES)
def test_edit_invalidates_results(edits, project):
    names = [name for edit in edits for name in edit.command_names.split()]
    old_results = {name: read_results(f"out/{name}") for name in names}
    for function, expression, _ in edits:
        wrapper = WRAPPER_TEMPLATE.format(name=function.__qualname__, expression=expression)
        append_source(function, wrapper)
    run_python(SCRIPT, "out,new", *names)
    for name in names:
        assert old_results[name] != read_results(f"new/{name}") == read_results(f"out/{name}"), name
        assert any(Path(f"out/{name}/earlier").glob("*.csv")), name


def test_comments_new_rules_and_local_names_invalidate_nothing(project):
    for package in PROJECT_PACKAGES:
        for path in Path(package).rglob("*.py"):
            source = path.read_text(encoding="utf-8").replace('"""', '"""More words. ', 1)
            path.write_text(f"# A comment\n\n{source}", encoding="utf-8")
    for rule in CHF, RMSprop:
        rename_local_variables(rule)
    append_source(symbolic.methods, "\nnew_rule = None\n")
    assert run_python(SCRIPT, "out", "mnist", "banana", "parity-table", "settling").stderr == ""


KEYS_PROGRAM = """
from reproductions.data import load
from reproductions.methods.specs import parse_methods
from reproductions.problems.network import Network
from reproductions.storage.digest import compute_digest
from reproductions.sweep.builder import RunBuilder
from symbolic import BUILT_IN, fast_mode

network = Network(load(quick=True), hidden=(2,))
for method in parse_methods(list(BUILT_IN)):
    trainer, key, _ = RunBuilder(network).build_run(method, "on", 0)
    print(key.nonce or key.name)
    if should_compile:
        splits, minibatches = network.get_splits(0), network.iterate_minibatches(0, 1)
        trainer.compile_functions(fast_mode(), splits, minibatches)
print(compute_digest(lambda word: word in {'a set', 'of strings', 'has no', 'fixed order'}).text)
"""


def test_key_is_independent_of_process_state_and_library_path(tmp_path, capsys):
    """Compare this process, which compiles each rule, with a new one on a copy of PyTensor."""
    exec(KEYS_PROGRAM, {"should_compile": True, "__name__": "__main__"})
    expected = capsys.readouterr().out.split()
    assert len({name for name in expected if name.startswith("k")}) == len(BUILT_IN)

    shutil.copytree(Path(pytensor.__file__).parent, tmp_path / "clone/pytensor")
    prefix = "import pytensor; assert 'clone' in pytensor.__file__; should_compile = False"
    path = os.pathsep.join(["clone", str(PROJECT_ROOT)])
    result = run_python(
        "-c", prefix + KEYS_PROGRAM, directory=tmp_path, PYTHONPATH=path, PYTHONHASHSEED="2"
    )
    assert result.stdout.split() == expected
