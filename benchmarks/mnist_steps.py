"""Milliseconds a training step, beside JAX, PyTorch and a direct PyTensor port.

    python benchmarks/mnist_steps.py main --data MNIST            the four main cases
    python benchmarks/mnist_steps.py rules --data MNIST           other rules, by each interface
    python benchmarks/mnist_steps.py newton --data MNIST          CHF2 and Hessian-free
    python benchmarks/mnist_steps.py shapes --data FASHION_MNIST  other sizes, on other data
    python benchmarks/mnist_steps.py jax --data MNIST             our JAX back end

Each contender has a process of its own, with every core. They alternate, a few epochs at a time,
so that variations in the machine's load affect them equally.
"""

import functools
import itertools
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import interfaces
import numpy as np
from peers import PEERS

from reproductions.data import load
from reproductions.problems.network import CHUNK_SIZE, Network
from symbolic import jax_mode

INTERFACES = {
    "command": interfaces.make_command_timer,
    "library": interfaces.make_library_timer,
    "descent theano": interfaces.make_theano_timer,
    "command, JAX": functools.partial(interfaces.make_command_timer, backend="jax"),
    "library, JAX": functools.partial(interfaces.make_library_timer, mode=jax_mode),
}
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+popcnt,+lzcnt",
    "OPENBLAS_CORETYPE": "Haswell",
    # JAX's usual library for matmuls ignores the limit, so it is disabled.
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type=",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
CHECKED_STEPS = 40  # few enough that CHF hasn't yet amplified the rounding
COOLDOWN_SECONDS = 0.3  # for the last contender's threads to stop spinning


@dataclass(frozen=True)
class Case:
    name: str
    data: Path | None
    rule: str = "rmsprop"
    dropout: bool = False
    steps: int = 468
    batch: int = 128
    hidden: tuple[int, ...] = (625, 625)
    dtype: str = "float32"
    dense: bool = False


def build_timer(contender: str, case: Case) -> interfaces.Timer:
    data = load(case.data)
    image_count = case.steps * case.batch
    images, labels = data.train_images[:image_count], data.train_labels[:image_count]
    if case.dense:
        images = np.maximum(images, np.random.default_rng(0).integers(1, 32, images.shape, "uint8"))
    data = replace(data, train_images=images, train_labels=labels)
    network = Network(data, case.hidden, case.batch, dtype=case.dtype)
    if contender in INTERFACES:
        return INTERFACES[contender](network, case.rule, case.dropout)
    X = images.reshape(case.steps, case.batch, -1).astype(case.dtype) / 255
    Y = np.eye(10, dtype=case.dtype)[labels].reshape(case.steps, case.batch, -1)
    weights = [w.get_value() for w in network.build_problem(0, False).params]
    rule = case.rule.replace("listing", "chf")
    return interfaces.make_timer(PEERS[contender](rule, case.dropout, weights, X, Y))


def time_case(contender: str, case: Case, epochs: int) -> tuple[float, float]:
    """Return the milliseconds for each step, and the first epoch's cost.

    Every call starts from the initial weights, since training changes the sparsity.
    """
    seconds, cost = build_timer(contender, case)(epochs)
    return seconds * 1000 / case.steps, cost


def compare_contenders(
    cases: list[Case], workers: dict[str, ProcessPoolExecutor], rounds: int, epochs: int
) -> None:
    print(f"| Case | {' | '.join(workers)} | Speed-up |\n|{'---|' * (len(workers) + 2)}")
    speedups = []
    for case in cases:
        short_case = replace(case, steps=min(case.steps, CHECKED_STEPS))
        costs = {
            name: w.submit(time_case, name, short_case, 0).result()[1]
            for name, w in workers.items()
        }
        if max(costs.values()) > (1.05 if case.dropout else 1.02) * min(costs.values()):
            raise click.ClickException(f"The costs differ in {case.name}: {costs}")
        times: dict[str, list[float]] = {name: [] for name in workers}
        for _, (name, worker) in itertools.product(range(rounds), workers.items()):
            time.sleep(COOLDOWN_SECONDS)
            times[name].append(worker.submit(time_case, name, case, epochs).result()[0])
        ms = {name: statistics.median(samples) for name, samples in times.items()}
        speedups.append(min(t for name, t in ms.items() if name in PEERS) / next(iter(ms.values())))
        cells = " | ".join(f"{t:.3g}" for t in ms.values())
        print(f"| {case.name} | {cells} | {speedups[-1]:.2f} |", flush=True)
    print("\nMedian ms a step. Speed-up is the first column's, over the fastest peer.")
    print(f"Geometric mean {statistics.geometric_mean(speedups):.2f}, minimum {min(speedups):.2f}")


def get_suite(name: str, data: Path | None) -> tuple[list[str], list[Case]]:
    """Return the contenders and the cases of the suite called `name`."""
    if name == "rules":
        sizes = [((300, 200), 96), ((1100, 500), 250)]
        cases = [
            Case(f"{rule}, {hidden}", data, rule, steps=60_000 // batch, batch=batch, hidden=hidden)
            for hidden, size in sizes
            for rule in ("adam", "smorms3", "minimize", "lion", "listing")
            for batch in [CHUNK_SIZE if rule == "minimize" else size]
        ]
        return ["command", "library", "descent theano", "JAX"], cases
    if name == "shapes":
        shapes: dict[str, dict[str, Any]] = {
            "as given": {},
            "dense inputs": {"dense": True},
            "batch 1": {"batch": 1},
            "batch 1,024": {"batch": 1024, "steps": 20},
            "width 64": {"hidden": (64, 64), "steps": 468},
            "width 2,048": {"hidden": (2048, 2048), "steps": 15},
            "float64": {"dtype": "float64", "steps": 50},
        }
        cases = [
            replace(Case(f"{rule}, {shape}", data, rule, steps=100), **changes)
            for shape, changes in shapes.items()
            for rule in ("rmsprop", "chf")
        ]
        return ["library", "JAX", "direct port"], cases
    cases = [
        Case(rule + ", dropout" * dropout, data, rule, dropout)
        for rule in (("chf2", "hf") if name == "newton" else ("rmsprop", "chf"))
        for dropout in (False, True)
    ]
    contenders = {
        "main": ["command", "library", *PEERS],
        "newton": ["command", "library", "JAX"],
        "jax": ["library, JAX", "command, JAX", "JAX"],
    }
    return contenders[name], cases


@click.command()
@click.argument("name", type=click.Choice(["main", "rules", "newton", "shapes", "jax"]))
@click.option("--data", type=click.Path(path_type=Path), help="The images.  [default: download]")
@click.option("--avx2", is_flag=True, help="Restrict every contender to AVX2.")
@click.option("--only", multiple=True, help="Run just these contenders. Repeatable.")
@click.option("--rounds", default=3, show_default=True, help="Rounds for each contender.")
@click.option("--epochs", default=3, show_default=True, help="Timed epochs in a round.")
def main(
    name: str, data: Path | None, avx2: bool, only: tuple[str, ...], rounds: int, epochs: int
) -> None:
    os.environ.update(AVX2 if avx2 else {})
    contenders, cases = get_suite(name, data)
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {
            c: stack.enter_context(ProcessPoolExecutor(1, context)) for c in only or contenders
        }
        compare_contenders(cases, workers, rounds, epochs)


if __name__ == "__main__":
    main()
