"""Seconds of compilation from an empty cache, beside JAX and PyTensor's default mode.

    python benchmarks/compile_time.py

Each measurement has a new process, whose imports are not timed. It covers building the graph,
compiling it and one step.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import peers
import pytensor
from user_rules import prepare_spec

from reproductions.data import load
from reproductions.methods.specs import parse_methods
from reproductions.methods.step_builder import build_step
from reproductions.problems.network import Network
from reproductions.sweep.trainer import Trainer
from reproductions.table import RUN_COLUMNS, read_table
from symbolic import CHF, fast_mode

ROUND_COUNT = 3
CALL_COUNT = 5000
# For each user's rule, some of its source text and the replacement.
EDITS = {"listing": ("mHg_ * rn", "mHg_ * rn * rn"), "lion": ("0.99 * m", "0.99 * abs(m)")}
# The rule that JAX compiles for each case.
JAX_RULES = {
    "CHF with dropout": "chf",
    "listing, after an edit": "chf",
    "lion, after an edit": "lion",
    "lion, at another rate": "lion",
}


def time_fast_mode() -> dict[str, float]:
    network = Network(load(quick=True))

    def time_spec(spec: str) -> float:
        (method,) = parse_methods([spec])
        splits, batches = network.get_splits(0), network.iterate_minibatches(0, 1)
        started = time.perf_counter()
        trainer = Trainer(build_step(method, network.build_problem(0, True)))
        trainer.compile_functions(fast_mode(), splits, batches)
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as directory:
        seconds = {"CHF with dropout": time_spec("chf")}
        for rule, (old_text, new_text) in EDITS.items():
            spec = prepare_spec(rule, Path(directory))
            time_spec(spec)
            file = Path(spec.rpartition(":")[0])
            file.write_text(file.read_text().replace(old_text, new_text))
            seconds[f"{rule}, after an edit"] = time_spec(spec)
        seconds["lion, at another rate"] = time_spec(f"{spec}[lr=3e-4]")
    return seconds


def time_jax() -> dict[str, float]:
    import jax

    jax.numpy.zeros(1).block_until_ready()
    weights = [w.get_value() for w in Network(load(quick=True)).build_problem(0, True).params]
    X = np.zeros((2, 128, 784), "float32")
    Y = np.zeros((2, 128, 10), "float32")
    seconds = {}
    for case, rule in JAX_RULES.items():
        started = time.perf_counter()
        peers.build_jax_epoch(rule, True, weights, X, Y)()
        seconds[case] = time.perf_counter() - started
    return seconds


def time_banana(is_fast_mode: bool) -> dict[str, float]:
    x = pytensor.shared(np.array([-1.2, 1.0]))
    cost = (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
    started = time.perf_counter()
    mode = fast_mode() if is_fast_mode else None
    train = pytensor.function([], cost, updates=CHF(cost, x), mode=mode)
    train()
    compile_seconds = time.perf_counter() - started
    call_seconds = min(timeit.repeat(train, number=CALL_COUNT)) / CALL_COUNT
    return {"banana": compile_seconds, "banana, µs a call": 1e6 * call_seconds}


def time_quick_command() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "reproductions.mnist", "--quick", "--out", directory]
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        total_seconds = time.perf_counter() - started
        table = read_table(Path(directory, "results.csv"))
    training_seconds = table.groupby(RUN_COLUMNS)["seconds"].max().sum()
    return {"descent mnist --quick": total_seconds, "of which training": training_seconds}


def run_with_empty_cache[T](function: Callable[..., T], *arguments: object) -> T:
    """Return `function(*arguments)`, called in a new process with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={cache_directory}"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            return executor.submit(function, *arguments).result()


def format_median(rounds: list[dict[str, float]], case: str) -> str:
    if case not in rounds[0]:
        return ""
    return f"{statistics.median(seconds[case] for seconds in rounds):.3g}"


def main() -> None:
    fast_rounds, peer_rounds = [], []
    for _ in range(ROUND_COUNT):
        fast_rounds.append(
            run_with_empty_cache(time_fast_mode)
            | run_with_empty_cache(time_banana, True)
            | run_with_empty_cache(time_quick_command)
        )
        peer_rounds.append(
            run_with_empty_cache(time_jax) | run_with_empty_cache(time_banana, False)
        )
    print("| Median seconds | Fast mode | JAX, or the default mode for the banana |\n|---|---|---|")
    for case in fast_rounds[0]:
        cells = [case, format_median(fast_rounds, case), format_median(peer_rounds, case)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
