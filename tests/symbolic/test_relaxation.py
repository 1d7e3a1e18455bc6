import itertools

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from symbolic import fast_mode, parity_problem
from symbolic.binary import Probabilities
from symbolic.graph.evaluation import evaluate_variables
from symbolic.ops.roll import Roll
from symbolic.relaxation import BooleanProgram, RelaxationError

K = 6
ASSIGNMENTS = np.array(list(itertools.product([False, True], repeat=K)))
MASK = np.array([1, 0, 0, 1, 1, 0], bool)


def evaluate(*variables):
    values = evaluate_variables(variables)
    return [values[v] for v in variables]


def relax(program, one):
    return evaluate(*program.relax(Probabilities(pt.as_tensor(1 - one), pt.as_tensor(one))))


def set_middle(xp, xs):
    return xs[1:3].set(xs[4:]) if xp is pt else np.r_[xs[0], xs[4:], xs[3:]]


# No output reads a bit twice. `xp` is NumPy or PyTensor.
@pytest.mark.parametrize(
    "function",
    [
        lambda xp, xs: (xs[:2] ^ xs[2:4]) | ~xs[4:],
        lambda xp, xs: xp.where(xs[0], xs[1:3], xs[3:5]) & xs[-1],
        lambda xp, xs: (
            xp.where(MASK, xp.roll(xs, 2), np.array(True)) ^ xs[::-1][np.array([0, 0, 0, 1, 0, 1])]
        ),
        lambda xp, xs: xp.stack([xs[1:].all(), (~xs).any(), xs[0]]),
        lambda xp, xs: xs.reshape((-1, xs.shape[0] // 2)).T.any(axis=0),
        lambda xp, xs: xp.concatenate([xs[3:], [True], xp.where(xs[:2], 0, 1)]),
        lambda xp, xs: getattr(xp, "eq", np.equal)(xs[:3, None], xs[3:]),
        lambda xp, xs: xp.ones_like(xs) ^ xs,
        lambda xp, xs: xp.stack([xs[:0].any() ^ xs[0], xs[:0].all() ^ xs[1]]),
        set_middle,
    ],
)
def test_probabilities_match_enumeration(function):
    p = np.random.default_rng(0).random(K)
    outputs = np.array([np.ravel(function(np, xs)) for xs in ASSIGNMENTS])
    expected = np.where(ASSIGNMENTS, p, 1 - p).prod(axis=1) @ outputs
    zero, one = relax(BooleanProgram(lambda xs: function(pt, xs), K), p)
    np.testing.assert_allclose(one, expected, rtol=1e-12)
    np.testing.assert_allclose(zero, 1 - expected, atol=1e-12)


def test_nested_outputs_are_concatenated():
    def compute_outputs(xs):
        return xs[0], [xs[1:3], [xs[3]]], (~x for x in xs[4:]), xs[:2, None]

    p = np.arange(1, K + 1) / 8
    _, one = relax(BooleanProgram(compute_outputs, K), p)
    np.testing.assert_array_equal(8 * one, [1, 2, 3, 4, 3, 2, 1, 2])


def run_random_program(xp, xs, seed):
    rng = np.random.default_rng(seed)
    values = [xs, MASK ^ xs]
    for _ in range(8):
        a, b, c = (values[i] for i in rng.integers(len(values), size=3))
        indices, start = rng.integers(-K, K, size=K), int(rng.integers(1, K))
        candidates = [a ^ b, a & ~b, a | b[start], xp.where(a, b, c), a[indices]]
        candidates += [xp.roll(a, start), xp.concatenate([a[start:], b[:start]]), a[::-1]]
        values.append(candidates[rng.integers(len(candidates))])
    return xp.concatenate(values)


@pytest.mark.parametrize("seed", range(5))
def test_random_program_is_exact_on_bits(seed):
    program = BooleanProgram(lambda xs: run_random_program(pt, xs, seed), K)
    one = pt.tensor(shape=(K,))
    outputs = [*program.relax(Probabilities.from_bits(one)), program.evaluate(one > 0)]
    function = pytensor.function([one], outputs, fast_mode())
    for xs in ASSIGNMENTS:
        expected = run_random_program(np, xs, seed)
        np.testing.assert_array_equal(function(xs), [~expected, expected, expected])


def test_tiny_probability_keeps_precision():
    program = BooleanProgram(lambda xs: xs.all(), K)
    zero, one = (pt.as_tensor(np.full(K, p, "float32")) for p in (1e-20, 1))
    assert evaluate(program.relax(Probabilities(zero, one)).zero)[0] == pytest.approx(
        6e-20, abs=1e-26
    )


def test_chain_indexing_becomes_roll():
    xs = pt.tensor(dtype="bool", shape=(K,))
    ys = BooleanProgram(lambda xs: parity_problem(xs[0], xs[1:]), K).evaluate(xs)
    assert pytensor.graph.basic.equal_computations([ys], [xs ^ Roll(-1)(xs)])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda xs: xs.sum() > 2, "The Op Sum can't be relaxed"),
        (lambda xs: xs[1:] * xs[:-1], "The Op Mul can't be relaxed"),
        (lambda xs: xs[xs[0].astype("int64")], "index or a shape depends on the bits"),
        (lambda xs: xs[: xs[xs].shape[0]], "index or a shape depends on the bits"),
        (lambda xs: ~pt.switch(xs, 0, 1), "~ on int"),
        (lambda xs: pt.switch(xs, 2, 0), "neither Boolean nor"),
        (lambda xs: pytensor.scan(lambda x: ~x, xs, return_updates=False), "can't be relaxed"),
        (lambda xs: None, "returns None"),
        (lambda xs: xs[K:], "no outputs for k = 6"),
        (lambda xs: MASK, "don't depend on its bits"),
    ],
)
def test_unsupported_program_errors(function, message):
    with pytest.raises(RelaxationError, match=message):
        relax(BooleanProgram(function, K), np.full(K, 0.5))
