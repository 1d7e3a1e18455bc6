"""The dtypes and the example axis of a user's batches, and weights that aren't finite."""

from dataclasses import replace

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reproductions.common.errors import InputError
from reproductions.problems.user_experiment import ShuffledExperiment, UserExperiment
from reproductions.sweep import Problem, compare
from reproductions.trained import trained
from symbolic import EvaluatedAt, Noise


def make_problem(batches, **fields):
    """Return a problem with an input of the right rank for each value of a batch."""
    w = pytensor.shared(0.0, name="w")
    inputs = [pt.tensor(dtype="float64", shape=[None] * np.ndim(value)) for value in batches[0]]
    return Problem(sum(((w - x) ** 2).mean() for x in inputs), w, inputs, batches, **fields)


def make_batches(*shapes):
    rng = np.random.default_rng(0)
    return [tuple(rng.normal(size=shape) for shape in batch) for batch in shapes]


@pytest.mark.parametrize("field", ["batches", "test_batches", "validation_batches"])
@pytest.mark.parametrize(
    ("dtype", "valid", "invalid"),
    [
        ("int64", 2.0, 1.9),
        ("int64", 2.0, np.nan),
        ("int32", 2**31 - 1, 2**31),
        ("uint8", 255, 256),
        ("uint8", 0, -1),
        ("bool", 1.0, 0.5),
        ("float32", 0.1, 1e39),
        ("float64", 1 + 0j, 1j),
    ],
)
def test_rejects_lossy_cast(tmp_path, field, dtype, valid, invalid):
    w, y = pytensor.shared(0.0), pt.vector("y", dtype=dtype)
    problem = Problem(((w - y) ** 2).mean(), w, [y], [([valid],)], test_batches=[([valid],)])
    assert UserExperiment("", lambda _: problem, [0]).get_splits(0).batches == [([valid],)]
    invalid_problem = replace(problem, **{field: [([valid],), ([invalid],)]})
    with pytest.raises(InputError, match=rf"^{field}\[1\] .* input y, whose dtype {dtype}"):
        compare(["sgd"], invalid_problem, tmp_path / "o")
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize(
    "shapes",
    [[(12, 32), (12, 32)], [(12, 32, 3), (12, 32, 2)], [(8, 8), (8,)], [(12, 32)], [(5, 1)] * 2],
)
def test_shuffle_rejects_ambiguous_axis(tmp_path, shapes):
    with pytest.raises(InputError, match=r"shuffle them.*example_axis"):
        compare(["sgd"], make_problem(make_batches(shapes, shapes)), tmp_path, shuffle=True)


@pytest.mark.parametrize(
    ("shapes", "example_axis"),
    [([(6, 3), (6,)], None), ([(6, 3), (6, 2)], None), ([(6, 3)], 0), ([(6, 6), (6,)], [0, -1])],
)
def test_shuffle_permutes_examples(shapes, example_axis):
    batches = make_batches(shapes, shapes)
    problem = make_problem(batches, example_axis=example_axis)
    shuffled = ShuffledExperiment("", lambda _: problem, [3]).iterate_minibatches(3, 2)
    order = np.random.default_rng([3, 2]).permutation(12)
    for actual, values in zip(zip(*shuffled), zip(*batches), strict=True):  # noqa: B905
        assert_array_equal(np.concatenate(actual), np.concatenate(values)[order])


@pytest.mark.parametrize(
    ("shapes", "example_axis"),
    [([(6, 4), (4,)], None), ([(6,), ()], None), ([(6,), (6,)], [0, None])],
)
def test_shuffle_keeps_batches_whole(shapes, example_axis):
    batches = make_batches(*[shapes] * 5)
    problem = make_problem(batches, example_axis=example_axis)
    shuffled = ShuffledExperiment("", lambda _: problem, [0]).iterate_minibatches(0, 1)
    order = np.random.default_rng([0, 1]).permutation(5)
    assert [id(batch[0]) for batch in shuffled] == [id(batches[index][0]) for index in order]


def test_shuffle_keeps_time_order(tmp_path):
    """The target is the input of the previous time step, so w = 1 fits unscrambled sequences."""
    batches = [(x, np.roll(x, 1, axis=0)) for (x,) in make_batches(*[[(12, 32)]] * 10)]
    X, Y, w = pt.dmatrix("X"), pt.dmatrix("Y"), pytensor.shared(0.0, name="w")
    noisy = w * X * (Noise(0).uniform(X.shape) >= 0)
    cost = ((noisy[:-1] - Y[1:]) ** 2).mean()
    problem = Problem(cost, w, [X, Y], batches, example_axis=1, predictions=w * X[-1])
    table = compare(["sgd[lr=0.25]"], problem, tmp_path, epochs=3, shuffle=True)
    assert table["cost"].iloc[-1] < 1e-9
    x = batches[0][0]
    assert_allclose(trained(tmp_path).predict(x, problem=problem), x[-1], rtol=1e-6)


def test_means_weight_batches_by_example_count(tmp_path):
    batches = [(np.ones(7), np.full((3, 9), 1.0)), (np.ones(7), np.full((3, 1), 11.0))]
    w, scale, X = pytensor.shared(0.0, name="w"), pt.dvector(), pt.dmatrix()
    problem = Problem(((w - X) ** 2).mean() * scale.mean(), w, [scale, X], batches)
    table = compare(["minimize"], problem, tmp_path / "failed", epochs=1)
    assert table["status"].tolist() == ["failed"]
    problem = replace(problem, test_batches=batches, metrics={"mean": X.mean()})
    with pytest.raises(InputError, match=r"weight each batch.*example_axis"):
        compare(["minimize"], problem, tmp_path / "o")
    table = compare(
        ["minimize"], replace(problem, example_axis=[None, 1]), tmp_path / "o", epochs=8
    )
    assert table["test_mean"].iloc[-1] == pytest.approx(2)
    assert trained(tmp_path / "o").weights["w"] == pytest.approx(2)


@pytest.mark.parametrize("example_axis", [1, [0], [0, 1], [None, None], "time", 0.5, [1, 0]])
def test_rejects_invalid_example_axis(tmp_path, example_axis):
    problem = make_problem(make_batches([(6, 3), (6,)]), example_axis=example_axis)
    with pytest.raises(InputError, match="example_axis"):
        compare(["sgd"], problem, tmp_path)


def step_to_nan(cost, params):
    return [(p, p - pt.sqrt(-pytensor.grad(cost, p))) for p in params]


def step_to_infinity(cost, x):
    return [(x, x * np.inf)]


def evaluate_at_nan(cost, params):
    return EvaluatedAt([(p, p / 2) for p in params], {p: pt.sqrt(-p) for p in params})


def test_non_finite_weights_diverge(tmp_path):
    w = pytensor.shared(np.ones(2))
    rules = [step_to_nan, step_to_infinity, evaluate_at_nan]
    table = compare(rules, Problem((w**2).sum(), w), tmp_path, epochs=1)
    assert table[["status", "cost"]].to_numpy().tolist() == [["diverged", 2]] * 3


def test_initial_infinity_is_not_divergence(tmp_path):
    w = pytensor.shared(np.array([0, -np.inf]))
    table = compare(["sgd"], Problem(pt.exp(w).sum(), w), tmp_path, epochs=2)
    assert table["status"].tolist() == ["ok", "ok"]
