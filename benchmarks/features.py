"""Times loading, training and reporting at a usual size and at ten times that size.

Usage: python benchmarks/features.py MNIST
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from reproductions.data import Dataset, load
from reproductions.data.labels import is_grouped_by_class
from reproductions.plot import plot
from reproductions.summary import summary
from reproductions.sweep.network_training import train
from reproductions.table import read_table, write_table
from reproductions.trained import trained


def generate_results(seeds: int) -> pd.DataFrame:
    labels = [f"rule{i}[lr={10.0**-j}]" for i in range(5) for j in range(4)]
    names = ["method", "seed", "epoch"]
    index = pd.MultiIndex.from_product([labels, range(seeds), range(1, 101)], names=names)
    table = index.to_frame(index=False).assign(dropout="off", status="ok", data="d", seconds=1.0)
    names = ["cost", "test_accuracy", "validation_accuracy"]
    return table.assign(**{name: np.random.default_rng(0).random(len(table)) for name in names})


def write_csv_copies(data: Dataset, directory: Path, scale: int) -> None:
    """Write the data as a pair of CSV files that hold each row `scale` times."""
    directory.mkdir()
    parts = (data.train_labels, data.train_images), (data.test_labels, data.test_images)
    for name, part in zip(["train.csv", "test.csv"], parts, strict=True):
        rows = pd.DataFrame(np.column_stack(part)).to_csv(header=False, index=False)
        with (directory / name).open("w") as file:
            file.writelines([rows] * scale)


def generate_cases(data: Dataset, scale: int) -> Iterator[tuple[str, Callable[[], object]]]:
    write_table(Path("results.csv"), table := generate_results(5 * scale))
    yield "read 10,000 rows of results", lambda: read_table(Path("results.csv"))
    yield "summarise them", lambda: summary(table)
    yield "draw their best settings", lambda: plot(table, best=True).savefig("best.pdf")

    images, labels = data.train_images[: 6000 * scale], data.train_labels[: 6000 * scale]
    np.savetxt("train.csv", np.hstack([np.eye(10, dtype="uint8")[labels], images]), "%d", ",")
    yield "load a one-hot CSV of 6,000 images", lambda: load("train.csv")
    write_csv_copies(data, Path("mnist"), scale)
    yield "load all of MNIST from CSV", lambda: load("mnist")
    yield (
        "test whether 60,000 labels are grouped",
        lambda: is_grouped_by_class(np.tile(data.train_labels, scale)),
    )

    np.savez("d.npz", x_train=images, y_train=labels, x_test=images[:100], y_test=labels[:100])
    run = partial(train, ["rmsprop"], data="d.npz", dropout="off", epochs=2)
    yield "2 epochs of 6,000 images", lambda: run("plain")
    yield "  with a sixth for validation", lambda: run("validation", validation=1000 * scale)
    yield "  with tanh and biases", lambda: run("tanh", activation="tanh", biases=True)
    yield "  as an autoencoder", lambda: run("auto", autoencoder=True)
    yield "  with two convolutions", lambda: run("conv", conv=[8, 16])
    yield "draw their steps", lambda: plot("plain", x="step").savefig("steps.png")
    yield "predict their labels", lambda: trained("plain").predict(images)


def main() -> None:
    data = load(sys.argv[1])
    seconds = {}
    for scale in 1, 1, 10:  # the first round fills the caches
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            for name, case in generate_cases(data, scale):
                started = time.perf_counter()
                case()
                seconds[name, scale] = time.perf_counter() - started
    for name in dict.fromkeys(name for name, _ in seconds):
        print(f"| {name} | {seconds[name, 1]:.2g} | {seconds[name, 10]:.2g} |")


if __name__ == "__main__":
    main()
