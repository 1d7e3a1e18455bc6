"""End-to-end tests of `fast_mode`, against NumPy and PyTensor's Python implementations."""

import subprocess
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile import Mode
from scipy.special import i0

from symbolic import CHF, Noise, describe_plan, fast_mode
from symbolic.compiler.codegen.thread_pool import set_threads, thread_pool
from symbolic.network import cross_entropy, init_weights, model

REFERENCE_MODE = Mode(linker="py", optimizer="merge")


def test_graph_with_kernels_and_fallback_nodes():
    integers = pt.lmatrix()
    row = pt.dvector()
    batch = pt.dtensor3()
    outputs = [integers @ integers, integers * row, pt.i0(row), batch @ batch, batch.sum(axis=1)]
    function = pytensor.function([integers, row, batch], outputs, mode=fast_mode())

    rng = np.random.default_rng(3)
    n = rng.integers(9, size=(3, 3))
    r = rng.random(3)
    b = rng.random((2, 3, 3))
    expected_outputs = [n @ n, n * r, i0(r), b @ b, b.sum(axis=1)]
    for actual, expected in zip(function(n, r, b), expected_outputs, strict=True):
        assert_allclose(actual, expected)


@pytest.mark.parametrize("seed", range(4))
def test_random_update_list_matches_numpy(seed):
    """Swaps, transposes and common inputs are the hazards of updating in place."""
    rng = np.random.default_rng(seed)
    operations = [
        lambda xp, a, b: a + b,
        lambda xp, a, b: a * b.T,
        lambda xp, a, b: xp.maximum(a, 0) @ b / 10,
        lambda xp, a, b: xp.tanh(a) - b * (a * a).sum() / 1e4,
        lambda xp, a, b: xp.where(a > b, a[::-1], 0.5),
        lambda xp, a, b: a - b.mean(axis=0),
        lambda xp, a, b: a.T,
    ]
    program = [(rng.choice(operations), *rng.integers(3 + i, size=2)) for i in range(8)]
    new_state_indices = rng.choice(range(1, 11), 3, replace=False)

    def run_program(xp, states):
        values = list(states)
        for operation, i, j in program:
            values.append(operation(xp, values[i], values[j]))
        return values[-1], [values[i] for i in new_state_indices]

    state_values = list(rng.normal(size=(3, 97, 97)))
    states = [pytensor.shared(value) for value in state_values]
    output, new_states = run_program(pt, states)
    step = pytensor.function([], output, fast_mode(), list(zip(states, new_states, strict=True)))
    for _ in range(2):
        expected_output, state_values = run_program(np, state_values)
        actual = [step(), *(state.get_value() for state in states)]
        assert_allclose(actual, [expected_output, *state_values], rtol=1e-8, atol=1e-9)


def test_matmul_inside_scan():
    A = pt.dmatrix()
    states = pytensor.scan(lambda P: pt.tanh(P @ A), None, [A], n_steps=2, return_updates=False)
    a = np.random.default_rng(5).normal(size=(50, 50))
    actual = pytensor.function([A], states[-1], mode=fast_mode())(a)
    assert_allclose(actual, np.tanh(np.tanh(a @ a) @ a), atol=1e-12)


def test_chf_with_dropout_matches_reference_on_any_thread_count():
    def train_network(mode, thread_count):
        rng = np.random.default_rng(4)
        weights = init_weights([150, 170, 90, 10], 0, "float64")
        X, Y = pt.dmatrices(2)
        cost = cross_entropy(model(X, weights, Noise(0)), Y)
        step = pytensor.function([X, Y], cost, updates=CHF(cost, weights), mode=mode)
        set_threads(thread_count)
        for _ in range(5):
            images = rng.normal(size=(70, 150)) * (rng.random((70, 150)) < 0.2)
            step(images, np.eye(10)[rng.integers(10, size=70)])
        return np.concatenate([weight.get_value().ravel() for weight in weights]), step

    serial_weights, step = train_network(fast_mode(), 1)
    parallel_weights, _ = train_network(fast_mode(), thread_pool.max_threads)
    reference_weights, _ = train_network(REFERENCE_MODE, thread_pool.max_threads)
    assert_array_equal(serial_weights, parallel_weights)
    assert_allclose(serial_weights, reference_weights, rtol=1e-9, atol=1e-14)
    # 3 forward and 5 backward, then 5 and 9 for Rop. The ReLU's zero curvature needs none.
    assert describe_plan(step, np.ones((70, 150)), np.ones((70, 10))).count("matmul") == 22


def test_global_settings_are_unchanged():
    script = """
import numpy, pytensor, pytensor.tensor as pt, scipy.linalg, threadpoolctl

def get_settings():
    pools = threadpoolctl.threadpool_info()
    blas_thread_counts = [pool["num_threads"] for pool in pools if pool["user_api"] == "blas"]
    denormal = float(numpy.float32(1e-30) * numpy.float32(1e-10))
    return str(pytensor.config), blas_thread_counts, denormal

initial_settings = get_settings()
import symbolic
A = pt.fmatrix()
pytensor.function([A], A @ A, mode=symbolic.fast_mode())(numpy.eye(99, dtype="float32"))
assert get_settings() == initial_settings
"""
    subprocess.run([sys.executable, "-c", script], check=True)
