"""Sweeps in a process pool and on a cluster, and sweeps that are interrupted by a signal."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytensor
import pytest
from pandas.testing import assert_frame_equal

from reproductions.storage.checkpoint import read_checkpoint
from reproductions.sweep import Problem, compare
from reproductions.sweep.progress import TerminalProgress
from reproductions.sweep.trainer import Trainer
from reproductions.table import RUN_COLUMNS, read_table

pytestmark = pytest.mark.skipif(os.name != "posix", reason="These tests send POSIX signals.")

TIMEOUT_SECONDS = 300
UNPICKLABLE_RULES = """
    import pytensor, pytensor.tensor as pt
    from pytensor.compile.ops import wrap_py

    def Wrapped(cost, params):
        scale = wrap_py([pt.dvector], [pt.dvector])(lambda g: g * 0.25)
        return [(p, p - scale(pytensor.grad(cost, p))) for p in params]

    def Deep(cost, params):
        new = params[0] / 2
        for _ in range(400):
            new = new.copy()
        return [(params[0], new)]
"""
RULE_WITH_IMPORT = """
    import pytensor, local_rates

    def Plain(cost, params):
        return [(p, p - local_rates.get_rate() * pytensor.grad(cost, p)) for p in params]
"""


@pytest.fixture
def start_mnist(mnist_options):
    """A function that starts `descent mnist` in a new process group, as a shell would."""
    processes = []

    def start_process(options):
        command = [sys.executable, "-m", "reproductions.mnist", *mnist_options, *options.split()]
        # A child would inherit an ignored SIGINT, as when the tests run in the background.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        processes.append(subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE))
        signal.signal(signal.SIGINT, previous_handler)
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


def build_quadratic():
    w = pytensor.shared(np.ones(1), name="w")
    return Problem((w**2).sum(), w)


def assert_same_results(*directories):
    first, second = (
        read_table(Path(directory, "results.csv"))
        .drop(columns="seconds")
        .sort_values([*RUN_COLUMNS, "epoch"], ignore_index=True)
        for directory in directories
    )
    assert_frame_equal(first, second, check_exact=True)


def assert_aborted(process):
    assert process.communicate(timeout=TIMEOUT_SECONDS)[1].decode().strip() == "Aborted!"


def wait_until(condition, process):
    """Poll until `condition()` is true. Fail if `process` exits first."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.stderr.read().decode()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stat_checkpoints(directory):
    return {(path, path.stat().st_mtime_ns) for path in Path(directory).glob("runs/k*.npz")}


def wait_for_checkpoints(process, directory, count):
    """Wait until `process` has written or replaced `count` checkpoints."""
    before = stat_checkpoints(directory)
    wait_until(lambda: len(stat_checkpoints(directory) - before) >= count, process)


def test_pool_receives_local_functions_and_deep_graphs(write):
    write("mine.py", UNPICKLABLE_RULES)
    table = compare(["mine.py:Wrapped", "mine.py:Deep"], build_quadratic(), "out", epochs=2, jobs=2)
    assert table["cost"].tolist() == [1, 0.25] * 2


def test_sigint_ends_sweep_despite_exception_translation(monkeypatch):
    """Numba translates a KeyboardInterrupt inside a compiled call into a SystemError."""

    def interrupt_epoch(*_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise SystemError from None

    monkeypatch.setattr(Trainer, "train_epoch", interrupt_epoch)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            compare(["sgd", "adam"], build_quadratic(), "out")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert "failed" not in Path("out/results.csv").read_text()


def test_sigint_during_compiled_step(start_mnist):
    process = start_mnist("--method chf --dropout on --hidden 1000,1000 --epochs 9999 --out out")
    wait_for_checkpoints(process, "out", 1)
    # Wait for CPU time, so that the signal arrives during training even on a busy machine.
    get_cpu_times = psutil.Process(process.pid).cpu_times
    target_seconds = get_cpu_times().user + 0.15
    wait_until(lambda: get_cpu_times().user >= target_seconds, process)
    process.send_signal(signal.SIGINT)
    assert_aborted(process)
    assert set(read_table(Path("out/results.csv"))["status"]) == {"ok"}


def test_serial_full_batch_run_resumes_exactly_after_sigkill(mnist, start_mnist):
    options = "--method minimize --dropout off"  # with dropout, it could stop before the signal
    process = start_mnist(f"{options} --epochs 99999 --out killed")
    # The history is written after the first checkpoint.
    wait_until(lambda: any(Path("killed/history").glob("k*.jsonl")), process)
    process.kill()
    assert process.wait() == -signal.SIGKILL

    (history,) = Path("killed/history").glob("k*.jsonl")
    epoch_count = len(history.read_bytes().splitlines()) + 5
    for directory in "killed", "uninterrupted":
        assert mnist(f"{options} --epochs {epoch_count} --out {directory}").exit_code == 0
    assert_same_results("uninterrupted", "killed")


def test_pool_exits_on_sigint_and_sigkill_and_resumes_exactly(mnist, start_mnist):
    options = "--method chf --method rmsprop --dropout on --hidden 8"
    for signal_number in signal.SIGINT, signal.SIGKILL:
        process = start_mnist(f"{options} --epochs 99999 --jobs 2 --out parallel")
        wait_for_checkpoints(process, "parallel", 2)
        children = psutil.Process(process.pid).children(recursive=True)
        if signal_number == signal.SIGINT:
            os.killpg(process.pid, signal.SIGINT)
            assert_aborted(process)
        else:
            process.kill()
            assert process.wait() == -signal.SIGKILL
        _, survivors = psutil.wait_procs(children, timeout=20)
        assert len(children) >= 2 and not survivors

    # A history may be ahead of its checkpoint, and has one line for each epoch.
    line_counts = [len(path.read_bytes().splitlines()) for path in Path("parallel").glob("*/k*l")]
    assert all(read_checkpoint(path).epoch for path, _ in stat_checkpoints("parallel"))
    for directory in "parallel", "serial":
        assert mnist(f"{options} --epochs {max(line_counts) + 5} --out {directory}").exit_code == 0
    assert_same_results("serial", "parallel")


@pytest.fixture
def cluster(tmp_path_factory):
    """The address of a local Dask scheduler, and its two workers, which lack the user's files."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    directory = tmp_path_factory.mktemp("cluster")
    options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker_command = ["worker", address, "--nthreads", "1", "--no-nanny"]
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *command, *options], cwd=directory)
        for command in (["scheduler", "--port", str(port)], worker_command, worker_command)
    ]
    yield address, processes[1:]
    for process in processes:
        process.kill()
        process.wait()


def test_cluster_survives_worker_death(cluster, mnist, write, monkeypatch):
    address, workers = cluster
    write("local_rates.py", "def get_rate(): return 0.1")
    write("mine.py", RULE_WITH_IMPORT)
    options = "--method chf --method minimize --method mine.py:Plain --hidden 8 --dropout on"
    mnist(f"{options} --epochs 8 --out local")

    epoch_counter = itertools.count(1)

    def kill_worker_at_third_epoch(*_):
        if next(epoch_counter) == 3:
            workers[0].kill()

    monkeypatch.setattr(TerminalProgress, "finish_epoch", kill_worker_at_third_epoch)
    assert mnist(f"{options} --epochs 8 --scheduler {address} --out remote").exit_code == 0
    assert workers[0].wait(TIMEOUT_SECONDS) == -signal.SIGKILL
    assert_same_results("local", "remote")
