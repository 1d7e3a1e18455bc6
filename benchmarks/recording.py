"""The overhead of recording a rule's state, and the time to save an early and a late one.

Usage: python benchmarks/recording.py MNIST [--figures]

With --figures, measure instead the fraction of the time that redrawing takes during training.
"""

import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from reproductions.analysis.report import create_live_export
from reproductions.data import load
from reproductions.experiments.training import build_training_step, compile_trainer
from reproductions.problems.network import Network
from reproductions.storage.cache_key import CacheKey
from reproductions.storage.checkpoint import Checkpoint
from reproductions.storage.history import Header
from reproductions.storage.runs import Run, open_sweep
from reproductions.sweep.trainer import Trainer

ROUNDS, EPOCHS = 21, 1000
TRAINING_SECONDS = 110
POST_RESULTS = Path(__file__).parents[1] / "docs/results/main"
RUN = Run("rule", "off", 0)


def time_call(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def measure_overhead(network: Network, rule: str) -> float:
    """Return the median, over pairs of epochs from the same state, of the relative overhead."""
    step = build_training_step(rule, network, 0)
    batches = list(network.iterate_minibatches(0, 1))
    recording = compile_trainer(step, network)
    plain = compile_trainer(replace(step, scalars={}), network)
    initial_state = plain.get_state()
    overheads = []

    def time_epoch(trainer: Trainer) -> float:
        trainer.set_state(initial_state)
        return time_call(lambda: trainer.train_epoch(batches))

    for _ in range(ROUNDS):
        plain_seconds = time_epoch(plain)
        recording_seconds = time_epoch(recording)
        final_state = recording.get_state()
        recording_seconds += time_call(
            lambda final_state=final_state: recording.build_record({}, initial_state, final_state)
        )
        overheads.append(recording_seconds / plain_seconds - 1)
    return statistics.median(overheads)


def time_saves(network: Network, rule: str) -> list[float]:
    """Return the median milliseconds to write each of the first 50 epochs, and of the last 50."""
    trainer = compile_trainer(build_training_step(rule, network, 0), network)
    trainer.train_epoch(network.iterate_minibatches(0, 1))
    state = trainer.get_state()
    times = []
    record = trainer.build_record({}, state, state)
    with tempfile.TemporaryDirectory() as directory:
        store = open_sweep(Path(directory))
        entry = store.select_entry(Header(RUN, CacheKey().bind_to(RUN)))
        for epoch in range(1, EPOCHS + 1):
            row = {"epoch": epoch, "cost": 1.0, "status": "ok"}
            started = time.perf_counter()
            line = record._replace(row=row).to_json()
            store.append_records(entry, [line], Checkpoint(epoch, state, {}))
            store.flush()
            times.append(1000 * (time.perf_counter() - started))
    return [statistics.median(part) for part in (times[:50], times[-50:])]


def measure_drawing_fractions(network: Network) -> list[float]:
    """Train, and redraw both of the post's figures when they are due.

    Return the fraction of the elapsed time that drawing has taken, after each epoch.
    """
    trainer = compile_trainer(build_training_step("rmsprop", network, 0), network)
    batches = list(network.iterate_minibatches(0, 1))
    fractions = []
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(POST_RESULTS, directory, dirs_exist_ok=True)
        export_if_due = create_live_export(open_sweep(Path(directory)))
        started, drawing_seconds = time.perf_counter(), 0.0
        while time.perf_counter() - started < TRAINING_SECONDS:
            trainer.train_epoch(batches)
            drawing_seconds += time_call(export_if_due)
            fractions.append(drawing_seconds / (time.perf_counter() - started))
        assert Path(directory, "cost-vs-epoch.png").exists()
    return fractions


def main() -> None:
    data = load(sys.argv[1])
    if "--figures" in sys.argv:
        fractions = measure_drawing_fractions(Network(data, (625, 625)))
        print(f"Drawing took {fractions[-1]:.2%} of the time, and at most {max(fractions):.2%}.")
        return
    for hidden in (625, 625), (64, 64):
        network = Network(data, hidden)
        overheads = [
            f"{measure_overhead(network, rule):+.1%}" for rule in ("rmsprop", "chf", "nofuss")
        ]
        times = [f"{milliseconds:.1f}" for milliseconds in time_saves(network, "chf")]
        print(f"| {hidden[0]} | {' | '.join([*overheads, *times])} |")


if __name__ == "__main__":
    main()
