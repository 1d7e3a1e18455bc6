"""The executors that run epochs: this process, a process pool, or a Dask cluster."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

lazy import loky

from reproductions.common.console import propagate_interrupt
from reproductions.common.errors import InputError
from reproductions.sweep.epoch import clear_worker_cache
from symbolic.compiler.codegen.thread_pool import thread_pool

CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 600  # a batch queue can take minutes to start the first worker


class Pool(NamedTuple):
    """The interface that the executors share."""

    submit: Callable[..., Future]
    get_capacity: Callable[[], tuple[int, int]]  # the worker count, and the threads per worker


def open_pool(worker_count: int, scheduler: str | None) -> AbstractContextManager[Pool]:
    """Connect to the Dask cluster at `scheduler`, or else start `worker_count` local workers."""
    if scheduler:
        return _open_cluster(scheduler)
    return _open_serial_pool() if worker_count == 1 else _open_process_pool(worker_count)


@contextmanager
def _open_serial_pool() -> Iterator[Pool]:
    """Yield a pool whose `submit` calls the function synchronously, in this process."""

    def submit(function: Callable[..., object], *arguments: object) -> Future[object]:
        future: Future[object] = Future()
        with propagate_interrupt():  # otherwise Ctrl-C would only fail the current run
            future.set_result(function(*arguments))
        return future

    try:
        yield Pool(submit, lambda: (1, thread_pool.max_threads))
    finally:
        clear_worker_cache()


@contextmanager
def _open_process_pool(worker_count: int) -> Iterator[Pool]:
    """Yield a pool of `worker_count` processes, which divide the cores equally."""
    thread_count = max(1, min(loky.cpu_count(), thread_pool.max_threads) // worker_count)
    libraries = "NUMBA", "OMP", "OPENBLAS", "MKL"
    environment = {f"{library}_NUM_THREADS": str(thread_count) for library in libraries}
    executor = loky.ProcessPoolExecutor(
        worker_count, initializer=_initialize_worker, initargs=(os.getpid(),), env=environment
    )
    try:
        with warnings.catch_warnings():
            # loky restarts a worker whose memory has grown, which each compilation causes.
            warnings.filterwarnings("ignore", "A worker (was restarted|stopped) while", UserWarning)
            yield Pool(executor.submit, lambda: (worker_count, thread_count))
    except loky.BrokenProcessPool as error:
        raise InputError(
            "A worker process died, perhaps for lack of memory. Finished epochs are saved: "
            "run the command again to resume, with fewer --jobs if it happens again."
        ) from error
    finally:
        executor.shutdown(kill_workers=True)


def _initialize_worker(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent does, even by SIGKILL."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


@contextmanager
def _open_cluster(address: str) -> Iterator[Pool]:
    """Yield a pool that submits to the Dask scheduler at `address`."""
    try:
        import dask
        import distributed
    except ImportError as error:
        raise InputError('--scheduler needs Dask: pip install ".[dask]"') from error
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Can't connect to a Dask scheduler at {address}: {error}") from error

    def get_capacity() -> tuple[int, int]:
        if not (threads_by_worker := client.nthreads()):
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        return max(1, len(threads_by_worker)), min(threads_by_worker.values(), default=1)

    # Dask warns of large tasks, but each one must carry its run's state.
    with client, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        try:
            yield Pool(client.get_executor(pure=False).submit, get_capacity)
        except (distributed.KilledWorker, CancelledError) as error:
            raise InputError(
                f"The cluster failed to complete an epoch: {error}\n"
                "Finished epochs are saved: run the command again to resume."
            ) from error
