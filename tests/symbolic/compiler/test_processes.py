"""Compiled functions across processes and threads: pickling, forking, caching and thread counts."""

import hashlib
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import loky.backend.context
import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reproductions.problems.small_models import MODELS
from symbolic import Adam, fast_mode
from symbolic.compiler.codegen import jit
from symbolic.compiler.codegen.thread_pool import ThreadCountTuner, ThreadPool, thread_pool

MODEL_SIZES = {
    "transformer": {
        "batch": 9,
        "length": 33,
        "width": 66,
        "heads": 3,
        "vocabulary": 70,
        "depth": 1,
    },
    "lstm": {"batch": 40, "length": 5, "width": 70, "vocabulary": 90},
    "factorisation": {"batch": 900, "users": 700, "items": 300, "width": 30},
    "residual": {"batch": 150, "width": 130, "depth": 1},
}


def test_unpickled_function_resumes_from_its_state():
    state = pytensor.shared(np.zeros(2))
    new_state = pytensor.ifelse(state[0] < 2, state + 1, state * 10)
    step = pytensor.function([], (state * state).sum(), fast_mode(), {state: new_state})
    step()
    copied_state, copied_step = pickle.loads(pickle.dumps((state, step)))
    assert [copied_step() for _ in range(2)] == [2, 8]
    assert copied_state.get_value()[0] == 20
    assert state.get_value()[0] == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="The platform has no fork.")
def test_fork_after_parallel_call():
    script = """
import multiprocessing, numpy as np, pytensor, pytensor.tensor as pt, symbolic

A = pt.dmatrix()
function = pytensor.function([A], (A @ A).sum(), mode=symbolic.fast_mode())

def sum_square(fill_value):
    return float(function(np.full((300, 300), fill_value)))

assert sum_square(1) == 300**3
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(sum_square, [2, 3]) == [4 * 300**3, 9 * 300**3]
assert sum_square(1) == 300**3
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_concurrent_calls_from_several_threads():
    def compile_function():
        A = pt.dmatrix()
        return pytensor.function([A], pt.tanh(A @ A), mode=fast_mode())

    matrix = np.random.default_rng(0).normal(size=(300, 300))
    expected = compile_function()(matrix)
    assert_allclose(expected, np.tanh(matrix @ matrix), atol=1e-12)

    def call_repeatedly(function):
        for _ in range(50):
            assert_array_equal(function(matrix), expected)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(call_repeatedly, [compile_function() for _ in range(4)]))


def test_corrupt_cache_file_is_not_loaded(tmp_path):
    path = tmp_path / "kernel"
    object_code = b"object code" * 99
    jit._write_cache_file(path, object_code)
    assert jit._read_cache_file(path) == object_code
    path.write_bytes(path.read_bytes()[:-1])
    assert jit._read_cache_file(path) is None


@pytest.mark.parametrize(("is_variable_set", "expected"), [(False, 1), (True, 3)])
def test_cpu_quota_limits_threads_unless_overridden(is_variable_set, expected, monkeypatch):
    monkeypatch.setattr(loky.backend.context, "_cpu_count_cgroup", lambda _: 1)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    if not is_variable_set:
        monkeypatch.delenv("NUMBA_NUM_THREADS")
    pool = ThreadPool()
    assert pool.max_threads == pool.thread_count == expected


@pytest.mark.parametrize("name", MODEL_SIZES)
def test_results_are_bitwise_identical_on_any_thread_count(name, monkeypatch):
    model = MODELS[name](**MODEL_SIZES[name], steps=3)
    updates = Adam(model.cost, model.params)
    initial_values = {state: state.get_value() for state, _ in updates}
    digests = set()
    for thread_count in 1, 2, 7:
        monkeypatch.setattr(thread_pool, "max_threads", thread_count)
        monkeypatch.setattr(thread_pool, "thread_count", thread_count)
        for state, value in initial_values.items():
            state.set_value(value)
        # Plans depend on `max_threads`, so each count needs a new function.
        step = pytensor.function(model.inputs, model.cost, fast_mode(), updates)
        results = [step(*batch) for batch in model.batches]
        results += [param.get_value() for param in model.params]
        digests.add(hashlib.sha256(b"".join(x.tobytes() for x in results)).hexdigest())
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("parallel_seconds", "serial_seconds", "expected_serial_calls"),
    [(1e-5, 2e-5, 8), (2e-5, 1e-5, 504), (1e-3, 1e-4, 0)],
    ids=["parallel is faster", "serial is faster", "too long to try serial"],
)
def test_thread_count_tuner(parallel_seconds, serial_seconds, expected_serial_calls):
    tuner = ThreadCountTuner(parallel_call_count=3)
    serial_calls = 0
    for _ in range(512):
        serial_calls += not tuner.is_parallel
        tuner.record_time(parallel_seconds if tuner.is_parallel else serial_seconds)
    assert serial_calls == expected_serial_calls
