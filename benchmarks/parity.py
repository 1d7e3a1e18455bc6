"""Time the parity chain beside the same loops in JAX.

    python benchmarks/parity.py

The first table is one run of Bop, compiled and warm. The solvers alternate from the same bits, and
each must solve the chain at the same epoch. The second is many seeds of the other three methods,
from the same initial parameters. Its first call is in a new process with an empty cache, and
includes building and compiling the graph. JAX runs `jit` of `vmap` of `while_loop`.

The problem is the post's: x₀ = 0 and every output 0. Only the library also counts flips and wrong
outputs, and checks for divergence.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import click
import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as pt

from reproductions.chain.batch import RunBatch, start_batch
from reproductions.chain.programs import PROGRAMS
from reproductions.chain.run_graph import Task, sample_instance
from reproductions.methods.specs import parse_methods

GAMMA, TAU, EPSILON = 1 - 1e-5, 0.1, 1e-7
# From the k − 1 free bits to a function that solves the chain from them, and returns the epoch.
Solver = Callable[[np.ndarray], Callable[[], int]]


def UserBop(cost, params, gamma=GAMMA, tau=TAU):
    """Bop as a reader of the post would write it, with no decorator."""
    updates = []
    for w, g in zip(params, pytensor.grad(cost, params), strict=True):
        m = pytensor.shared(w.get_value() * 0, name="m")
        m_ = gamma * m + (1 - gamma) * g
        flip = (abs(m_) > tau) & ((pt.eq(w, 1) & (m_ > 0)) | (pt.eq(w, 0) & (m_ < 0)))
        updates += [(w, pt.switch(flip, 1 - w, w)), (m, m_)]
    return updates


def compute_cost(xp, w):
    x = xp.concatenate([xp.zeros(1, "float32"), w])
    y = xp.roll(x, -1)
    return -xp.log(x * y + (1 - x) * (1 - y) + np.float32(EPSILON)).sum()


def bop(xp, w, m, g):
    m = np.float32(GAMMA) * m + np.float32(1 - GAMMA) * g
    return xp.where(xp.where(w > 0.5, m, -m) > np.float32(TAU), 1 - w, w), m


def build_library_solver(rule: object, k: int) -> Solver:
    batch = RunBatch(parse_methods([rule], is_boolean=True)[0], Task(PROGRAMS["chain"], k), [0])
    initial_state = batch.get_state()

    def solve() -> int:
        batch.advance(4 * k)
        return batch.get_state()["epochs"].item()

    def prepare(bits: np.ndarray) -> Callable[[], int]:
        batch.set_state(initial_state | {"w": np.pad(bits, (1, 0))[None]})
        return solve

    return prepare


def build_jax_solver() -> Solver:
    def step(state):
        w, m, epoch = state
        return *bop(jnp, w, m, jax.grad(lambda w: compute_cost(jnp, w))(w)), epoch + 1

    @jax.jit
    def solve(w):
        return jax.lax.while_loop(lambda state: state[0].any(), step, (w, jnp.zeros_like(w), 0))

    return lambda bits: lambda: int(solve(bits)[2])


def build_direct_port_solver() -> Solver:
    w, m = (pytensor.shared(np.zeros(2, "float32")) for _ in "wm")
    w_, m_ = bop(pt, w, m, pytensor.grad(compute_cost(pt, w), w))
    train = pytensor.function([], w_.any(), updates=[(w, w_), (m, m_)])

    def solve() -> int:
        epoch = 1
        while train():
            epoch += 1
        return epoch

    def prepare(bits: np.ndarray) -> Callable[[], int]:
        w.set_value(bits)
        m.set_value(np.zeros_like(bits))
        return solve

    return prepare


def print_bop_table(sizes: list[int], rounds: int) -> None:
    peers = {"JAX": build_jax_solver(), "Direct port": build_direct_port_solver()}
    columns = ["k", "Epochs", "Bop", "A user's Bop", *peers, "Speed against JAX"]
    print(f"Median of {rounds} rounds.\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for k in sizes:
        solvers = [build_library_solver("bop", k), build_library_solver(UserBop, k)]
        solvers += peers.values()
        bits = (np.random.default_rng(0).random(k)[1:] > 0.5).astype("float32")
        seconds: list[list[float]] = [[] for _ in solvers]
        epochs = set()
        for _ in range(1 + rounds):  # the first round compiles
            for prepare, times in zip(solvers, seconds, strict=True):
                solve = prepare(bits)
                started = time.perf_counter()
                epochs.add(solve())
                times.append(time.perf_counter() - started)
        if len(epochs) > 1:
            raise click.ClickException(f"At k = {k}, the solvers' epochs differ: {epochs}")
        medians = [statistics.median(times[1:]) for times in seconds]
        cells = " | ".join(f"{1000 * median:.3g} ms" for median in medians)
        print(f"| {k:,} | {epochs.pop():,} | {cells} | {medians[2] / medians[0]:.1f}× |")


def build_jax_batch(name: str, max_epochs: int) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """Return a function from each seed's parameter and key to its epochs and its success."""

    def compute_adam_cost(w, key, t):
        if name == "ste":
            passed = jnp.where((w >= 0) & (w <= 1), w, 0)
            return compute_cost(jnp, (w > 0.5) + (passed - jax.lax.stop_gradient(passed)))
        if name == "gumbel":
            noise = jax.random.gumbel(jax.random.fold_in(key, t), w.shape)
            w = (w + noise) / (2.5 * 0.9999**t)
        p = jnp.concatenate([jnp.array([[1.0], [0.0]]), jax.nn.softmax(w, axis=0)], axis=1)
        return -jnp.log((p * jnp.roll(p, -1, axis=1)).sum(axis=0) + 1e-30).sum()

    def is_unsolved(w):
        return (w > 0.5 if name == "ste" else w[1] >= w[0]).any()

    def solve(w, key):
        def step(state):
            w, m, v, t = state
            g = jax.grad(compute_adam_cost)(w, key, t)
            m, v, t = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2, t + 1
            lr = 0.001 * jnp.sqrt(1 - 0.999**t) / (1 - 0.9**t)
            return w - lr * m / (jnp.sqrt(v) + 1e-8), m, v, t

        w, _, _, t = jax.lax.while_loop(
            lambda state: is_unsolved(state[0]) & (state[3] < max_epochs),
            step,
            (w, jnp.zeros_like(w), jnp.zeros_like(w), 0),
        )
        return t, ~is_unsolved(w)

    return jax.jit(jax.vmap(solve))


def time_seeds(name: str, k: int, seed_count: int, max_epochs: int) -> str:
    """Return a table row: the runs solved and the times of two calls, for the library and JAX."""
    (method,) = parse_methods([name], is_boolean=True)
    task, seeds = Task(PROGRAMS["chain"], k), range(seed_count)
    parameters = np.stack([sample_instance(method, task, seed).parameter for seed in seeds])
    solve_with_jax = build_jax_batch(name, max_epochs)

    def run_library() -> int:
        batch = start_batch(method, task, seeds)
        batch.advance(max_epochs)
        return int(batch.observe().is_solved.sum())

    def run_jax() -> int:
        keys = jax.random.split(jax.random.key(0), seed_count)
        return int(solve_with_jax(parameters[..., 1:], keys)[1].sum())

    cells = [name]
    for run in run_library, run_jax:
        for _ in range(2):
            started = time.perf_counter()
            solved_count = run()
            cells.append(f"{time.perf_counter() - started:.2f} s")
        cells.append(str(solved_count))
    return f"| {' | '.join(cells)} |"


def print_seeds_table(k: int, seed_count: int, max_epochs: int) -> None:
    print(f"\n{seed_count} seeds at k = {k}, for up to {max_epochs:,} epochs.\n")
    print("| Method | First call | Second | Solved | JAX's first | JAX's second | Solved |")
    print(f"|{'---|' * 7}")
    for name in "ste", "relaxed", "gumbel":
        with (
            tempfile.TemporaryDirectory() as cache,
            patch.dict(os.environ, PYTENSOR_FLAGS=f"base_compiledir={cache}"),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
        ):
            print(executor.submit(time_seeds, name, k, seed_count, max_epochs).result())


@click.command(help=__doc__)
@click.option("--k", "sizes", multiple=True, default=[1024, 16384], type=click.IntRange(16, 32768))
@click.option("--rounds", default=5, type=click.IntRange(1))
@click.option("--batch-k", default=32, type=click.IntRange(2), help="k in the second table.")
@click.option("--seeds", default=100, type=click.IntRange(1))
@click.option("--epochs", default=20_000, type=click.IntRange(1))
def main(sizes: list[int], rounds: int, batch_k: int, seeds: int, epochs: int) -> None:
    print(f"PyTensor {pytensor.__version__}, JAX {jax.__version__}.", end=" ")
    print_bop_table(sizes, rounds)
    print_seeds_table(batch_k, seeds, epochs)


if __name__ == "__main__":
    main()
