"""Seeded random update lists on each back end, against PyTensor's Python with no rewrites.

They test the order of reads and writes: fused kernels, reused memory, overwritten states and loops,
with axes of length 0 and 1 and empty slices. For a larger sample on one back end, run

    DESCENT_TEST_SEEDS="0 400" pytest tests/symbolic/compiler/test_random_programs.py -k "fast-"
"""

import functools
import os

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile import Mode
from pytensor.link.vm import VMLinker

from symbolic import fast_mode, jax_mode

pytestmark = pytest.mark.usefixtures(
    "fast_graph_construction", "python_default_mode", "unoptimized_jax"
)

REFERENCE_MODE = Mode(VMLinker(use_cloop=False, c_thunks=False), optimizer=None)
MODES = {"fast": fast_mode, "jax": jax_mode}
SEEDS = range(*map(int, os.environ.get("DESCENT_TEST_SEEDS", "0 13").split()))
# Seed k has shape k modulo 13, so that the default sample covers every shape.
SHAPES = [(0, 0), (1, 1), (3, 3), (16, 16), (37, 37), (140, 140)]
SHAPES += [(0, 5), (5, 0), (1, 19), (19, 1), (2, 3), (7, 40), (150, 33)]
SLICE_BOUNDS = [None, None, 0, 1, 2, -1, -2, 1000, -1000]


def build_scan(step, sequence, a, b):
    """Return the last value of the first state plus the sum of the second state over the steps."""
    states = pytensor.scan(step, pt.stack(sequence), [b, a], [b], return_updates=False)
    return states[0][-1] + states[1].sum(axis=0)


def build_unrolled_loop(step, sequence, a, b):
    states = [b, a]
    total = 0
    for x in sequence:
        states = step(x, *states, b)
        total += states[1]
    return states[0] + total


def draw_slice(rng):
    """Return a random slice. About half of them are empty."""
    return slice(rng.choice(SLICE_BOUNDS), rng.choice(SLICE_BOUNDS), rng.choice([None, 2, -1]))


def list_operations(rng, shape, i, j, build_loop):
    """Return functions from two matrices of `shape` to a third, with row and column indices."""
    rows, columns = draw_slice(rng), draw_slice(rng)
    is_square = shape[0] == shape[1]

    def transpose(a):
        return a.T if is_square else a.T.reshape(a.shape)

    def multiply(a, b):
        return a @ b if is_square else a @ (b.T @ a) / 9

    def run_loop(step, a, b):
        return pt.tanh(build_loop(step, [a, b, transpose(a)], a, b))

    def advance_linear_state(x, s, t, w):
        return [t + multiply(x, transpose(w)) / 9, s]

    def advance_nonlinear_state(x, s, t, w):
        return [s + multiply(transpose(x), t) / 9, pt.sin(multiply(t, w))]

    operations = [
        lambda a, b: a + b,
        lambda a, b: a * transpose(b) - 1,
        lambda a, b: pt.tanh(a) * pt.maximum(b, 0),
        lambda a, b: a,
        lambda a, b: transpose(a),
        lambda a, b: a[::-1] * 1,
        lambda a, b: pt.tanh(multiply(a, b)),
        lambda a, b: a / (1 + (b**2).sum() / (1 + b.size)),
        lambda a, b: a.zeros_like(),
        lambda a, b: a[i] + b[:, j],
        lambda a, b: a[i].inc(b),
        lambda a, b: a[1:].inc(b[:-1]),
        lambda a, b: a[:, :2].set(b[:, -2:])[:, 2:].inc((a + b)[:, :-2]),
        lambda a, b: a + a.zeros_like()[i[:, None], j].inc(b) + b.zeros_like()[::2].inc(1),
        lambda a, b: pt.concatenate([(a + b)[:, 2:], b[:, :2] * 2], axis=1),
        lambda a, b: (a.T.flatten() + b.flatten()).reshape(a.shape),
        lambda a, b: pt.tanh(pt.cumsum(a, axis=0)) + b,
        lambda a, b: pytensor.ifelse(i.sum() % 2, pt.sin(a) * b.shape[0] / 50, transpose(b)),
        lambda a, b: run_loop(advance_linear_state, a, b),
        lambda a, b: run_loop(advance_nonlinear_state, a, b),
        lambda a, b: a[rows, columns].set(pt.tanh(a + b)[rows, columns]),
        lambda a, b: a[i[rows]].inc(pt.sin(b)[rows]),
        lambda a, b: a + pt.tanh(pt.cos(b)[rows].sum(axis=0)),
        lambda a, b: a + pt.tanh(pt.sin(a)[:, columns] @ (pt.cos(b)[:, columns].T @ b)),
    ]
    nonempty_operations = [
        lambda a, b: a - b.mean(axis=0) + b.max(axis=1, keepdims=True),
        lambda a, b: pt.second(a, b[0]),
        lambda a, b: a[i[0]].set(b[-1]),
        lambda a, b: a + a.zeros_like()[i[: j.size], j[: i.size]].inc(b[0, : i.size]),
        lambda a, b: pt.special.softmax(a, axis=0) + pt.special.log_softmax(b, axis=1) / 9,
    ]
    return operations if 0 in shape else operations + nonempty_operations


def build_program(rng, initial_values, build_loop):
    """Return the index inputs, the outputs and the updates. The first output is a gradient."""
    states = [pytensor.shared(value) for value in initial_values]
    shape = initial_values[0].shape
    i, j = pt.lvectors("i", "j")
    values = list(states)

    def draw_value():
        return values[rng.integers(len(values))]

    for _ in range(9):
        operation = rng.choice(list_operations(rng, shape, i, j, build_loop))
        values.append(operation(draw_value(), draw_value()))
    cost = pt.sin(values[-1]).sum() + (values[-2] ** 2).sum() / (1 + np.prod(shape))
    gradient = pytensor.grad(cost, states[0], disconnected_inputs="ignore")
    values.append(gradient / (1 + np.prod(shape)))
    sliced_temporary = pt.tanh(draw_value())[draw_slice(rng), draw_slice(rng)]
    outputs = [values[-1], draw_value(), draw_value(), sliced_temporary, (draw_value() + 1)[:0]]
    return [i, j], outputs, [(state, draw_value()) for state in states]


def run_program(seed, mode, build_loop):
    """Return the outputs and the states after each of three calls."""
    rng = np.random.default_rng(seed)
    shape = SHAPES[seed % len(SHAPES)]
    scale = max(1, *shape) ** -0.5
    initial_values = [rng.normal(0, scale, shape).copy(order=order) for order in "CCF"]
    inputs, outputs, updates = build_program(rng, initial_values, build_loop)
    step = pytensor.function(inputs, outputs, mode, updates, on_unused_input="ignore")
    results = []
    for _ in range(3):
        results += step(*(rng.integers(-length, length, length) for length in shape))
        results += [state.get_value() for state, _ in updates]
    return results


@functools.lru_cache(len(SHAPES))
def compute_expected(seed):
    return run_program(seed, REFERENCE_MODE, build_unrolled_loop)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("backend", MODES)
def test_random_program_matches_reference(backend, seed):
    actual_results = run_program(seed, MODES[backend](), build_scan)
    for actual, expected in zip(actual_results, compute_expected(seed), strict=True):
        assert_allclose(actual, expected, rtol=1e-6, atol=1e-8, strict=True)
