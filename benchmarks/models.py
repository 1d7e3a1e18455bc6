"""Six small models beside the same in JAX: the time of a step, memory, and the time to compile.

    python benchmarks/models.py steps         a step of Adam, at a small and a large size
    python benchmarks/models.py nofuss        a step of NoFuss beside one of Adam
    python benchmarks/models.py compile-time  from an empty cache to the end of the first step
    python benchmarks/models.py growth        how our times grow with depth, filters and lengths

Each measurement has a new process, which imports this file. So JAX and the other benchmarks are
imported only where they are used, and add nothing to the memory of a process that has no need of
them.
"""

import functools
import math
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import click
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from reproductions.problems.groups import HELD_OUT
from reproductions.problems.problem import Problem
from reproductions.problems.small_models import MODELS
from reproductions.problems.small_models.images import load_mnist_sample
from reproductions.problems.small_models.layers import LayerBuilder, sparse_cross_entropy
from reproductions.problems.suite import get_suite_problems
from symbolic import BUILT_IN, conv2d, fast_mode
from symbolic.compiler.epochs import build_epoch_function
from symbolic.full_batch.base import Batch
from symbolic.network import rectify

Epoch = Callable[[], np.ndarray]  # It takes a step on each batch, and returns their costs.
Option = Callable[[Callable[..., None]], Callable[..., None]]
Model = tuple[Sequence[TensorVariable], TensorVariable, Sequence[SharedVariable], Sequence[Batch]]

# The unseen sizes are a check on the compiler, which should never be tuned on them.
SEEN, UNSEEN = ("small", "large"), ("unseen-small", "unseen-large")
# For each argument of a model, its value at each of those four sizes.
SIZES = {
    "transformer": {
        "batch": (8, 16, 7, 13),
        "length": (16, 64, 19, 57),
        "width": (32, 96, 39, 115),
        "heads": (4, 4, 3, 5),
        "vocabulary": (64, 256, 71, 311),
        "depth": (2, 2, 2, 2),
    },
    "lstm": {
        "batch": (16, 32, 13, 37),
        "length": (16, 48, 21, 43),
        "width": (32, 128, 37, 141),
        "vocabulary": (64, 256, 59, 233),
    },
    "factorisation": {
        "batch": (256, 4096, 301, 3571),
        "users": (1000, 20_000, 943, 23_117),
        "items": (500, 10_000, 677, 8693),
        "width": (16, 64, 19, 57),
    },
    "counts": {"batch": (4096, 32_768, 3779, 29_531), "features": (32, 128, 37, 139)},
    "residual": {"batch": (64, 256, 53, 277), "width": (64, 256, 75, 231), "depth": (2, 4, 3, 5)},
    "vae": {"batch": (32, 256, 41, 219), "width": (64, 512, 55, 571), "latent": (8, 32, 11, 27)},
}
STEPS = (100, 12, 100, 12)  # the batches in an epoch

CHECKED_STEPS = 4  # few enough that Adam hasn't yet amplified the rounding
ROUND_SECONDS = 0.3
WARM_UP_STEPS = 20  # NoFuss adapts in each of its first steps


def get_sizes(model: str, size: str) -> dict[str, int]:
    """Return the model's arguments at the size of this name."""
    column = (SEEN + UNSEEN).index(size)
    return {name: values[column] for name, values in (SIZES[model] | {"steps": STEPS}).items()}


def build_model(model: str, size: str = "small", **changes: int) -> Model:
    """Return the inputs, cost, parameters and batches of a model. `changes` replace its sizes."""
    problem = MODELS[model](**get_sizes(model, size) | changes)
    return problem.inputs, problem.cost, problem.params, problem.batches


class Epochs(NamedTuple):
    """Two ways to run one compiled step on every batch."""

    command: Epoch  # as `descent mnist` does, with the record of the rule's scalars
    python_loop: Epoch


def compile_epochs(model: Model, rule: str = "adam") -> Epochs:
    inputs, cost, params, batches = model
    updates = BUILT_IN[rule](cost, params)
    step = pytensor.function(inputs, cost, updates=updates, mode=fast_mode())
    scalars = [variable for variable, _ in updates if not variable.ndim]
    run_epoch = build_epoch_function(step, scalars)
    return Epochs(
        command=lambda: np.array(run_epoch(batches), "float64")[:: 1 + len(scalars)],
        python_loop=lambda: np.array([step(*batch) for batch in batches]),
    )


def time_step(epoch: Epoch) -> float:
    """Return the mean time of a step, over whole epochs that last at least ROUND_SECONDS."""
    count = 0
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < ROUND_SECONDS:
        count += len(epoch())
    return elapsed / count


def get_peak_megabytes() -> float:
    """Return the most memory that this process has had resident."""
    if sys.platform == "linux":  # Here `getrusage` would count the parent's peak too.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def print_row(*cells: str | float) -> None:
    """Print a row of a Markdown table. NaN stands for a measurement that timed out."""
    texts = [c if isinstance(c, str) else f"{c:.3g}".replace("nan", "timed out") for c in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_means(rows: Sequence[Sequence[float]], blank_count: int = 0) -> None:
    """Print the geometric mean of each column, and then `blank_count` empty cells."""
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    print_row("Geometric mean", *means, *[""] * blank_count)


class Contender:
    """The compiled epochs that a worker process keeps between rounds."""

    epochs: Sequence[Epoch]
    megabytes_at_start: float

    @classmethod
    def prepare_fast_mode(cls, model: str, size: str) -> np.ndarray:
        """Compile our step, and return the costs of the first epoch."""
        cls.megabytes_at_start = get_peak_megabytes()
        cls.epochs = compile_epochs(build_model(model, size))
        return cls.epochs[0]()

    @classmethod
    def prepare_jax(cls, model: str, size: str) -> np.ndarray:
        """Compile JAX's step, and return the costs of the first epoch."""
        import model_peers

        model_peers.initialize_backend()
        cls.megabytes_at_start = get_peak_megabytes()
        sizes = get_sizes(model, size)
        cls.epochs = [model_peers.build_epoch(model, sizes, MODELS[model](**sizes), use_scan=True)]
        return cls.epochs[0]()

    @classmethod
    def time_round(cls, epoch_index: int) -> float:
        return time_step(cls.epochs[epoch_index])

    @classmethod
    def get_memory(cls) -> tuple[float, float]:
        """Return the peak in megabytes, and the part of it that came after the imports."""
        return get_peak_megabytes(), get_peak_megabytes() - cls.megabytes_at_start


def compare_with_jax(model: str, size: str, rounds: int) -> tuple[list[float], list[str]]:
    """Return the median seconds a step of our `Epochs` and of JAX, and two cells of memory."""
    from mnist_steps import COOLDOWN_SECONDS

    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as fast, ProcessPoolExecutor(1, spawn) as peer:
        futures = [
            fast.submit(Contender.prepare_fast_mode, model, size),
            peer.submit(Contender.prepare_jax, model, size),
        ]
        fast_costs, peer_costs = (item.result()[:CHECKED_STEPS] for item in futures)
        if not np.allclose(fast_costs, peer_costs, rtol=1e-3, atol=0):
            raise click.ClickException(
                f"The costs differ in {model}, {size}: ours {fast_costs}, JAX's {peer_costs}"
            )
        contenders = [(fast, 0), (fast, 1), (peer, 0)]  # each worker, with an index of its epochs
        times: list[list[float]] = [[] for _ in contenders]
        for _ in range(rounds):
            for (worker, epoch_index), samples in zip(contenders, times, strict=True):
                time.sleep(COOLDOWN_SECONDS)
                samples.append(worker.submit(Contender.time_round, epoch_index).result())
        memories = [worker.submit(Contender.get_memory).result() for worker in (fast, peer)]
    medians = list(map(statistics.median, times))
    return medians, [f"{peak:.0f} ({added:.0f})" for peak, added in memories]


def time_rules(
    build_problem: Callable[[], Problem], rules: Sequence[str], rounds: int
) -> list[float]:
    """Return the median seconds a step of each of `rules`, as the command runs them."""
    epochs = []
    for rule in rules:
        problem = build_problem()
        model = problem.inputs, problem.cost, problem.params, problem.batches
        epochs.append(compile_epochs(model, rule).command)
        for _ in range(math.ceil(WARM_UP_STEPS / len(problem.batches))):
            epochs[-1]()
    return np.median([list(map(time_step, epochs)) for _ in range(rounds)], axis=0).tolist()


def time_first_step(rule: str, build: Callable[..., Model], *arguments: str | int) -> float:
    """Return the seconds from building the graph with `build` to the end of its one step."""
    load_mnist_sample()
    started = time.perf_counter()
    compile_epochs(build(*arguments), rule).python_loop()
    return time.perf_counter() - started


def time_jax_first_step(model: str) -> float:
    """Return the seconds that JAX takes to trace, compile and run one step at the small size."""
    import model_peers

    model_peers.initialize_backend()
    sizes = get_sizes(model, "small") | {"steps": 1}
    problem = MODELS[model](**sizes)
    started = time.perf_counter()
    model_peers.build_epoch(model, sizes, problem, use_scan=False)()
    return time.perf_counter() - started


class MeasurementTimeout(BaseException):
    """Raised when a measurement times out. PyTensor's rewriter would swallow an `Exception`."""


def run_with_timeout(timeout: int, measure: Callable[..., float], *arguments: object) -> float:
    """Return the measurement, or NaN if it takes more than `timeout` seconds."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise MeasurementTimeout

    signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(timeout)
    try:
        return measure(*arguments)
    except MeasurementTimeout:
        return math.nan
    finally:
        signal.alarm(0)


def measure_cold_median(
    rounds: int, timeout: int, measure: Callable[..., float], *arguments: object
) -> float:
    """Return the median of a measurement, made each time in a new process with an empty cache."""
    from compile_time import run_with_empty_cache

    return float(
        np.median(
            [
                run_with_empty_cache(run_with_timeout, timeout, measure, *arguments)
                for _ in range(rounds)
            ]
        )
    )


def build_one_batch(model: str) -> Model:
    return build_model(model, steps=1)


def build_transformer(depth: int) -> Model:
    return build_model("transformer", steps=1, depth=depth)


def build_convolutional(depth: int, filter_columns: int = 3, filters: int = 8) -> Model:
    """Return a classifier with `depth` layers of filters, and one batch of noise for it."""
    rng = np.random.default_rng(0)
    layers = LayerBuilder(rng)
    images, labels = pt.ftensor4("images"), pt.ivector("labels")
    h = images
    for i in range(depth):
        shape = filters, filters if i else 1, 3, filter_columns
        h = rectify(conv2d(h, layers.add_normal_parameter(f"{i}.filters", shape, 0.1)))
    cost = sparse_cross_entropy(layers.add_dense("out", h.mean(axis=(2, 3)), filters, 10), labels)
    pixels = rng.random((16, 1, 16, 16 + depth * filter_columns), dtype="float32")
    batch = pixels, rng.integers(10, size=16, dtype="int32")
    return [images, labels], cost, layers.params, [batch]


def build_one_filter(columns: int) -> Model:
    return build_convolutional(1, columns, filters=1)


def time_variable_lengths(count: int) -> float:
    """Return the milliseconds of an LSTM step, as batches cycle through `count` lengths.

    The lengths are consecutive, and their mean is 20.5 for any even count.
    """
    inputs, cost, params, batches = build_model("lstm", length=40, steps=40)
    lengths = 21 - count // 2 + np.arange(len(batches)) % count
    shortened = [
        tuple(array[:, :length].copy() for array in batch)
        for batch, length in zip(batches, lengths, strict=True)
    ]
    epoch = compile_epochs((inputs, cost, params, shortened)).python_loop
    epoch()
    return 1000 * statistics.median(time_step(epoch) for _ in range(3))


def make_only_option(names: Sequence[str]) -> Option:
    """Return the option that chooses among `names`, and by default takes them all."""
    return click.option(
        "--only",
        type=click.Choice(names),
        multiple=True,
        default=names,
        help="Run just this model. Repeatable.",
    )


def make_rounds_option(default: int) -> Option:
    return click.option(
        "--rounds",
        type=click.IntRange(1),
        default=default,
        show_default=True,
        help="Repetitions of each measurement. The median is reported.",
    )


timeout_option = click.option(
    "--timeout",
    type=click.IntRange(0),
    default=120,
    show_default=True,
    help="Abandon a measurement after this many seconds, or never if 0.",
)


@click.group()
def main() -> None:
    """Measure six small models beside the same in JAX."""


@main.command()
@make_only_option(list(MODELS))
@click.option("--size", type=click.Choice(SEEN), help="Run just this size.")
@click.option("--unseen", is_flag=True, help="Use the odd sizes that nothing was tuned on.")
@click.option("--avx2", is_flag=True, help="Restrict every contender to AVX2.")
@make_rounds_option(3)
def steps(only: Sequence[str], size: str | None, unseen: bool, avx2: bool, rounds: int) -> None:
    """Time a step of Adam, and measure the peak memory."""
    from mnist_steps import AVX2

    os.environ.update(AVX2 if avx2 else {})
    names = [name for name in (UNSEEN if unseen else SEEN) if name.endswith(size or "")]
    times = "Command, ms", "Python loop, ms", "JAX's scan, ms"
    print_header("Model", *times, "Command's speed-up", "Loop's speed-up", "Ours, MB", "JAX, MB")
    rows = []
    for model in only:
        for name in names:
            (command, loop, peer), memories = compare_with_jax(model, name, rounds)
            rows.append([1000 * command, 1000 * loop, 1000 * peer, peer / command, peer / loop])
            print_row(f"{model}, {name}", *rows[-1], *memories)
    print_means(rows, blank_count=2)
    print("\nTimes are medians. Memory is the resident peak, and in brackets its rise since the")
    print("imports. JAX's process imports PyTensor too, to make the same weights and batches,")
    print("and it holds copies of the batches.")


@main.command()
@click.option("--size", type=click.Choice(SEEN + UNSEEN), default=UNSEEN[0], show_default=True)
@make_rounds_option(3)
def nofuss(size: str, rounds: int) -> None:
    """Time a step of NoFuss and of Adam, on the six models and the suite's held-out problems."""
    groups = [
        {name: functools.partial(MODELS[name], **get_sizes(name, size)) for name in MODELS},
        {
            name: functools.partial(entry.build_problem, 0)
            for name, entry in get_suite_problems({}).items()
            if entry.group == HELD_OUT
        },
    ]
    print_header("Model", "Adam, ms", "NoFuss, ms", "NoFuss / Adam")
    for builders in groups:
        rows = []
        for name, build_problem in builders.items():
            adam, nofuss = time_rules(build_problem, ["adam", "nofuss"], rounds)
            rows.append([1000 * adam, 1000 * nofuss, nofuss / adam])
            print_row(name, *rows[-1])
        print_means(rows)


@main.command()
@make_only_option(list(MODELS))
@click.option(
    "--rule",
    "rules",
    type=click.Choice(["adam", "chf", "nofuss"]),
    multiple=True,
    default=["chf", "nofuss"],
    help="Compile just this rule, besides Adam. Repeatable.",
)
@make_rounds_option(1)
@timeout_option
def compile_time(only: Sequence[str], rules: Sequence[str], rounds: int, timeout: int) -> None:
    """Time building, compiling and one step, from an empty cache."""
    others = [rule for rule in rules if rule != "adam"]
    times = [f"{name}, s" for name in ("JAX adam", "adam", *others)]
    print_header("Model", *times, "adam / JAX", *(f"{rule} / adam" for rule in others))
    rows = []
    for model in only:
        peer = measure_cold_median(rounds, timeout, time_jax_first_step, model)
        adam, *rest = (
            measure_cold_median(rounds, timeout, time_first_step, rule, build_one_batch, model)
            for rule in ("adam", *others)
        )
        rows.append([peer, adam, *rest, adam / peer, *(seconds / adam for seconds in rest)])
        print_row(model, *rows[-1])
    print_means(rows)


@main.command()
@make_only_option(["transformer", "conv2d", "filter", "lstm"])
@make_rounds_option(1)
@timeout_option
def growth(only: Sequence[str], rounds: int, timeout: int) -> None:
    """Show how our times grow with depth, a filter's size and the number of lengths."""
    compiled = time_first_step, "adam"
    series = {
        "transformer": ("Transformer of depth {}, s", (1, 2, 4, 8), (*compiled, build_transformer)),
        "conv2d": ("Convolutions of depth {}, s", (1, 2, 4), (*compiled, build_convolutional)),
        "filter": ("One filter of 3 × {}, s", (3, 30, 300), (*compiled, build_one_filter)),
        "lstm": ("LSTM over {} lengths, ms a step", (8, 20), (time_variable_lengths,)),
    }
    print_header("Case", "Time", "Over the first of its kind")
    ratios = []
    for name in only:
        title, values, measurement = series[name]
        times = []
        for value in values:
            times.append(measure_cold_median(rounds, timeout, *measurement, value))
            print_row(title.format(value), times[-1], times[-1] / times[0])
        ratios.append(times[-1] / times[0])
    print_row("Geometric mean of the last of each kind", "", statistics.geometric_mean(ratios))
    print("\nSeconds are those to build, compile and take one step of Adam, from an empty cache.")


if __name__ == "__main__":
    main()
