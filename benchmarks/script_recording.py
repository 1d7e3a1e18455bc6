"""The overhead of `descent theano --out` on a script's training loop, and its fixed cost.

Usage: python benchmarks/script_recording.py

The script times its own loop, which includes the storing of each epoch. The fastest round counts.
Plain and recorded runs alternate in two processes, since recording installs an audit hook that
can't be removed.
"""

import io
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from reproductions.recording.runner import RecordingPlan, record_script
from reproductions.scripts.script import Script

ROUNDS = 9
# The hidden layer's width, the batch size, the steps in an epoch, and the epochs.
CASES = [(1, 1, 50_000, 3), (30, 10, 500, 20), (100, 128, 400, 2)]
SCRIPT = """
import sys, time
import numpy as np
import theano
import theano.tensor as T

width, batch_size, steps, epochs = map(int, sys.argv[1:])
data = np.random.rand(10, batch_size, 784 if width > 1 else 1)
X = T.matrix()
params = [theano.shared(0.01 * np.random.randn(n, width)) for n in (data.shape[2], width)]
cost = T.mean((T.dot(T.tanh(T.dot(X, params[0])), params[1]) - 1) ** 2)
train = theano.function([X], cost, updates=[(p, p - 0.01 * T.grad(cost, p)) for p in params])
evaluate = theano.function([X], cost)
batches = [data[i % 10] for i in range(steps)]
evaluate(data[0]), train(data[0])
start = time.process_time()
for epoch in xrange(epochs):
    for batch in batches:
        train(batch)
    evaluate(data[0])
print time.process_time() - start
"""


def time_script(script: Script, is_recorded: bool) -> tuple[float, float]:
    """Return the CPU seconds of the script's loop, and of everything else."""
    start = time.process_time()
    with (
        tempfile.TemporaryDirectory() as directory,
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()),
    ):
        if is_recorded:
            record_script(script, [], Path(directory), RecordingPlan())
        else:
            script.run()
    loop_seconds = float(output.getvalue())
    return loop_seconds, time.process_time() - start - loop_seconds


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    plain, recorded = [], []
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, spawn) as plain_worker,
        ProcessPoolExecutor(1, spawn) as recording_worker,
    ):
        path = Path(directory, "script.py")
        path.write_text(SCRIPT)
        for case in CASES:
            script = Script(path, list(map(str, case)))
            plain_times, recorded_times = [], []
            for _ in range(ROUNDS):
                plain_times.append(plain_worker.submit(time_script, script, False).result())
                recorded_times.append(recording_worker.submit(time_script, script, True).result())
            plain.append(min(plain_times))
            recorded.append(min(recorded_times))
    print("| Step (µs) | Steps per epoch | Overhead in the loop | Added outside the loop (s) |")
    for (*_, steps, epochs), before, after in zip(CASES, plain, recorded, strict=True):
        step_microseconds = 1e6 * before[0] / (steps * epochs)
        overhead = after[0] / before[0] - 1
        print(
            f"| {step_microseconds:.1f} | {steps} | {overhead:+.1%} | {after[1] - before[1]:.1f} |"
        )


if __name__ == "__main__":
    main()
