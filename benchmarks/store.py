"""The CPU time that a results directory adds to `descent mnist`, for one or more installations.

Usage: python benchmarks/store.py [DESCENT...]

Each DESCENT is the path of a `descent` executable, such as that of an older release. Their rounds
alternate. Each figure is the median, in seconds, of the user and system time of a whole command.
"""

import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from reproductions.data import load

ROUNDS = 7
IMAGE_COUNT = 256  # so few that training hides none of the cost of the store
COMMON = "mnist --hidden 32 --dropout off"
ADD_ONE = "--method rmsprop --epochs 20"


def make_grid(setting_count: int, seed_count: int) -> str:
    rates = ",".join(f"{index + 1}e-5" for index in range(setting_count))
    return f"--method adam[lr={rates}] --seeds {seed_count} --epochs 20"


# For each case, the options that fill the directory, and the options of the timed command.
CASES = {
    "Add one run to an empty directory": (None, ADD_ONE),
    "Add one beside 50 settings × 20 seeds": (make_grid(50, 20), ADD_ONE),
    "Add one beside 1,000 settings": (make_grid(1000, 1), ADD_ONE),
    "Repeat a finished sweep of 120 runs": (make_grid(12, 10), make_grid(12, 10)),
    "Train one run for 1,000 epochs": (None, "--method rmsprop --epochs 1000"),
}


def write_data(path: Path) -> None:
    sample = load(quick=True)
    images, labels = sample.train_images[:IMAGE_COUNT], sample.train_labels[:IMAGE_COUNT]
    np.savez(path, x_train=images, y_train=labels, x_test=images, y_test=labels)


def measure_cpu_seconds(descent: str, options: str, directory: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [descent, *COMMON.split(), *options.split(), "--out", str(directory)]
    command += ["--data", str(directory.parent / "data.npz")]
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    executables = sys.argv[1:] or ["descent"]
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch, "data.npz"))
        starts = {}
        for descent in executables:
            measure_cpu_seconds(descent, ADD_ONE, Path(tempfile.mkdtemp(dir=scratch)))  # compiles
            for case, (setup, _) in CASES.items():
                starts[case, descent] = Path(tempfile.mkdtemp(dir=scratch))
                if setup:
                    measure_cpu_seconds(descent, setup, starts[case, descent])
        for _ in range(ROUNDS):
            for case, (_, options) in CASES.items():
                for descent in executables:
                    copy = shutil.copytree(starts[case, descent], Path(scratch, "copy"))
                    times[case, descent].append(measure_cpu_seconds(descent, options, copy))
                    shutil.rmtree(copy)
    print(f"| Command | {' | '.join(executables)} |")
    for case in CASES:
        medians = [f"{statistics.median(times[case, descent]):.1f}" for descent in executables]
        print(f"| {case} | {' | '.join(medians)} |")


if __name__ == "__main__":
    main()
