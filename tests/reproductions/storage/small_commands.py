"""A script for test_source_edits.py, which runs it in an edited copy of the project.

`small_commands.py DIR,DIR NAME...` runs a small version of each command NAME, in each DIR/NAME.
With `--trace` first, it also prints each project file that ran but isn't part of a cache key.
"""

import functools
import gc
import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from reproductions.analysis import report
from reproductions.chain import table
from reproductions.chain.batch import RunBatch
from reproductions.chain.plan import build_plan
from reproductions.common.code_origin import is_project_file
from reproductions.data import load
from reproductions.experiments import (
    banana,
    chf_plateaus,
    gradient_tracking,
    local_minima,
    noise_floor,
)
from reproductions.methods.step_builder import build_step
from reproductions.problems.network import Network
from reproductions.storage import python_code
from reproductions.sweep.epoch import train_epoch
from reproductions.sweep.network_training import train
from reproductions.trained import trained

DATA = Path("small.npz")
# The functions that compute stored results. Whatever runs inside them must be in the cache key.
COMPUTING_FUNCTIONS = {train_epoch.__qualname__, RunBatch.advance.__qualname__, "compute_tables"}
# The exceptions inside those: two that only build graphs, and one that only reads a sweep.
EXEMPT_FUNCTIONS = {function.__name__ for function in (banana.build_updates, build_step, trained)}


def shrink_defaults():
    """Use a small network on a few images, with no figures and no disk syncs."""
    report.export_report = lambda *_: None
    os.fsync = lambda _: None
    Network.__init__.__defaults__ = ((6,), 32, *Network.__init__.__defaults__[2:])
    noise_floor.NoiseFloorConfig.__init__.__defaults__ = 1, 2, 2, (1e-3,), (1e-6,), 8, 50
    gradient_tracking.TrackingConfig.__init__.__defaults__ = 20, 2, 1, 100, 16, (6,)
    if not DATA.exists():
        sample = load(quick=True)
        np.savez(
            DATA,
            x_train=sample.train_images[:200],
            y_train=sample.train_labels[:200],
            x_test=sample.test_images[:50],
            y_test=sample.test_labels[:50],
        )


def run_sweep(directory, shuffle=False):
    options = {"data": DATA, "hidden": [6], "batch_size": 32, "dropout": "off", "epochs": 8}
    train(["chf", "minimize"], directory, shuffle=shuffle, **options)


def run_escape(directory):
    run_sweep(directory / "main")
    local_minima.run_measurement(directory, directory / "main", DATA, False, 1)


def run_parity_table(directory):
    jobs = build_plan(methods=["bop"], sizes=[8, 30], seeds=3, max_epochs=200)
    table.complete(directory, jobs=jobs)


COMMANDS = {
    "mnist": lambda directory: run_sweep(directory, shuffle=True),
    "banana": lambda directory: banana.run_measurement(directory, steps=20, seeds=1),
    "parity-table": run_parity_table,
    "stairs": lambda directory: chf_plateaus.run_measurement(directory, DATA, False, 1, 3),
    "settling": lambda directory: noise_floor.run_measurement(directory, DATA),
    "tracking": lambda directory: gradient_tracking.run_measurement(directory, DATA),
    "escape": run_escape,
}


def is_computing(frame):
    """Return whether the innermost listed caller of `frame` is in COMPUTING_FUNCTIONS."""
    while frame and frame.f_code.co_qualname not in COMPUTING_FUNCTIONS | EXEMPT_FUNCTIONS:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_qualname in COMPUTING_FUNCTIONS


def list_uncovered_files(command):
    """Call `command`, and return each file with a definition that computes but isn't in a key."""
    executed = set()  # pairs of a file and the name of a top-level function or class
    trees_by_source = defaultdict(set)
    is_project_code = functools.cache(is_project_file)
    read_module = python_code._read_module

    def record_call(code, _offset):
        if not is_project_code(code.co_filename):
            return sys.monitoring.DISABLE
        definition = code.co_filename, code.co_qualname.partition(".")[0]
        if definition not in executed and is_computing(sys._getframe(1)):
            executed.add(definition)
        return None

    def record_tree(source, *arguments):
        tree, imported_paths = read_module(source, *arguments)
        trees_by_source[source].add(tree)
        return tree, imported_paths

    def is_covered(file, name):
        is_anonymous = name.startswith("<")
        trees = trees_by_source[Path(file).read_bytes()]
        return any(is_anonymous or f"Def(name={name!r}" in tree for tree in trees)

    python_code._read_module = record_tree
    tool, event = sys.monitoring.PROFILER_ID, sys.monitoring.events.PY_START
    sys.monitoring.use_tool_id(tool, "cache key coverage")
    sys.monitoring.register_callback(tool, event, record_call)
    sys.monitoring.set_events(tool, event)
    command()
    sys.monitoring.free_tool_id(tool)
    python_code._read_module = read_module
    assert len({file for file, _ in executed}) > 2
    uncovered = {file for file, name in executed if not is_covered(file, name)}
    return [Path(file).relative_to(Path.cwd()).as_posix() for file in uncovered]


if __name__ == "__main__":
    is_tracing = sys.argv[1] == "--trace"
    directories, *names = sys.argv[1 + is_tracing :]
    shrink_defaults()
    gc.freeze()
    for directory in directories.split(","):
        for name in names:
            command = functools.partial(COMMANDS[name], Path(directory, name))
            if is_tracing:
                print(*list_uncovered_files(command))
            else:
                command()
