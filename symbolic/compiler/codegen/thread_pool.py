"""The pool of worker threads that run kernel tasks, and the choice of the thread count.

Workers spin between kernel calls, and sleep when no plan has run for a while.
"""

import ctypes
import functools
import math
import os
import queue
import threading
from collections.abc import Callable, Sequence

import loky
import numba
import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that threadpoolctl finds it)
from threadpoolctl import ThreadpoolController

from symbolic.compiler.codegen.runner import (
    SCHED_YIELD_ADDRESS,
    TASK_QUEUE_BYTES,
    compile_plan_runner,
    compile_steps_runner,
    compile_worker_loop,
)

_MIN_THREADED_LAPACK_SIZE = 2**18  # elements
_TUNING_PERIOD = 256  # calls
_TRIAL_CALLS = 4
_MAX_TUNED_KERNEL_SECONDS = 20e-6  # longer kernel calls always gain from threads
_get_blas_controller = functools.cache(ThreadpoolController)


def _wrap_native_function(address: int, argument_count: int) -> Callable[..., int]:
    """Return a callable for the int64 function at `address`. ctypes releases the GIL in it."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * argument_count)(address)


@functools.cache
def get_plan_runner() -> Callable[..., int]:
    """Return the function that `compile_plan_runner` compiles, as a Python callable."""
    return _wrap_native_function(compile_plan_runner(), 4)


@functools.cache
def get_steps_runner() -> Callable[..., int]:
    """Return the function that `compile_steps_runner` compiles, as a Python callable."""
    return _wrap_native_function(compile_steps_runner(), 3)


class ThreadPool:
    """Worker threads that serve one caller at a time. A concurrent caller runs single-threaded."""

    def __init__(self) -> None:
        self.max_threads = numba.config.NUMBA_NUM_THREADS
        if "NUMBA_NUM_THREADS" not in os.environ:  # Numba's default ignores a container's CPU quota
            self.max_threads = min(self.max_threads, loky.cpu_count())
        self.thread_count = self.max_threads
        self._task_queue_memory = np.zeros(TASK_QUEUE_BYTES + 64, "uint8")
        self._task_queue = self._task_queue_memory.ctypes.data // 64 * 64 + 64
        self._lock = threading.Lock()
        # Each worker sleeps on a queue of signals: True wakes it, and False stops it.
        self._workers: dict[threading.Thread, queue.SimpleQueue[bool]] = {}
        self._sleeping_workers: list[tuple[int, queue.SimpleQueue[bool]]] = []

    def run(self, run_plan: Callable[[int, int], int]) -> int:
        """Wake the workers, and return `run_plan(task_queue_address, thread_count)`."""
        if self.thread_count == 1 or self._lock.locked():
            return run_plan(0, 1)
        with self._lock:
            thread_count = self.thread_count
            while len(self._workers) < thread_count - 1:
                self._start_worker()
            for thread_index, signals in self._sleeping_workers.copy():
                if thread_index < thread_count:
                    self._sleeping_workers.remove((thread_index, signals))
                    signals.put(True)
            return run_plan(self._task_queue, thread_count)

    def _start_worker(self) -> None:
        signals: queue.SimpleQueue[bool] = queue.SimpleQueue()
        worker_loop = _wrap_native_function(compile_worker_loop(), 3)
        thread_index = len(self._workers) + 1
        worker = threading.Thread(
            target=self._run_worker, args=(worker_loop, thread_index, signals), daemon=True
        )
        worker.start()
        self._workers[worker] = signals

    def _run_worker(
        self, worker_loop: Callable[..., int], thread_index: int, signals: queue.SimpleQueue[bool]
    ) -> None:
        while True:
            worker_loop(self._task_queue, thread_index, SCHED_YIELD_ADDRESS)
            self._sleeping_workers.append((thread_index, signals))
            if not signals.get():
                return

    def stop_before_fork(self) -> None:
        """Lock the pool and join the worker threads before `fork()`. They restart on demand."""
        self._lock.acquire()
        for worker, signals in self._workers.items():
            signals.put(False)
            worker.join()
        self._workers.clear()
        self._sleeping_workers.clear()

    def unlock_after_fork(self) -> None:
        self._lock.release()


thread_pool = ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=thread_pool.stop_before_fork,
        after_in_parent=thread_pool.unlock_after_fork,
        after_in_child=thread_pool.unlock_after_fork,
    )


def set_threads(count: int) -> None:
    """Run kernels on `count` threads, up to NUMBA_NUM_THREADS. Results don't depend on it."""
    thread_pool.thread_count = max(1, min(count, thread_pool.max_threads))


def call_lapack[Result](
    function: Callable[[Sequence[np.ndarray]], Result], arrays: Sequence[np.ndarray]
) -> Result:
    """Return `function(arrays)`, with BLAS limited to one thread unless an array is large.

    BLAS's threads would keep spinning after the call, and compete with the thread pool.
    """
    if max(map(np.size, arrays)) >= _MIN_THREADED_LAPACK_SIZE:
        return function(arrays)
    with _get_blas_controller().limit(limits=1, user_api="blas"):
        return function(arrays)


class ThreadCountTuner:
    """Measures whether a plan of short kernel calls is faster on one thread or on all threads.

    That depends on the latency between cores, which changes when the OS migrates threads. So every
    `_TUNING_PERIOD` calls, it times the current setting and then the other, and keeps the faster.
    The results are bitwise identical under both.
    """

    def __init__(self, parallel_call_count: int) -> None:
        self.is_parallel = True
        self._max_tuned_seconds = parallel_call_count * _MAX_TUNED_KERNEL_SECONDS
        self._call_count = 0
        self._best_seconds = math.inf
        self._baseline_seconds = math.inf

    def record_time(self, seconds: float) -> None:
        """Record the duration of one run of the plan, and set `is_parallel` for the next."""
        self._call_count = self._call_count % _TUNING_PERIOD + 1
        if self._call_count > 2 * _TRIAL_CALLS:
            return
        self._best_seconds = min(self._best_seconds, seconds)
        if self._call_count == _TRIAL_CALLS:
            self._baseline_seconds = self._best_seconds
            self._best_seconds = math.inf
            if self.is_parallel and self._baseline_seconds > self._max_tuned_seconds:
                self._call_count = 2 * _TRIAL_CALLS  # skip the single-threaded trial
            else:
                self.is_parallel = not self.is_parallel
        elif self._call_count == 2 * _TRIAL_CALLS:
            if self._best_seconds > self._baseline_seconds:
                self.is_parallel = not self.is_parallel
            self._best_seconds = math.inf
