"""Held-out metrics, evaluation parameters, error reports and the JAX back end."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from reproductions.analysis.pooling import read_directories
from reproductions.common.errors import InputError
from reproductions.data import load
from reproductions.methods.specs import parse_methods
from reproductions.methods.step_builder import build_step
from reproductions.plot import plot
from reproductions.problems.architecture import Architecture
from reproductions.problems.network import Network
from reproductions.problems.problem import BatchSplits, concatenate_flat
from reproductions.sweep import Problem, compare
from reproductions.sweep.trainer import Trainer
from reproductions.table import read_table
from reproductions.trained import trained
from symbolic import SGD, EvaluatedAt, fast_mode, jax_mode
from symbolic.methods import BUILT_IN


def build_regression(**fields):
    """Return a problem whose cost is mean((w·x − y)²), from w = 0, with these `fields` replaced."""
    w = pytensor.shared(np.zeros(1), name="w")
    x, y = pt.dvectors("x", "y")
    problem = Problem(
        ((w[0] * x - y) ** 2).mean(),
        w,
        [x, y],
        batches=[([1.0], [2.0])] * 2,
        test_batches=[([1.0, 1.0], [0.0, 0.0]), ([2.0], [0.0])],
        metrics={"gap": abs(w[0] * x - y).mean()},
        predictions=w[0] * x,
    )
    return replace(problem, **fields)


def read_step_costs(directory):
    return np.stack(read_directories([Path(directory)], steps=True)["step_costs"])


def test_empty_brackets_select_default_hyperparameters():
    compare(["sgd", "sgd[lr=0.25]"], build_regression(), "out", epochs=1)
    assert trained("out", "sgd").key.method == "sgd[lr=0.25]"  # the best one
    assert trained("out", "sgd[]").key.method == "sgd"


def test_held_out_metrics_step_costs_and_predictions():
    problem = build_regression(validation_batches=[([3.0], [0.0])])
    (row,) = compare(["sgd[lr=0.25]"], problem, "out", epochs=1).itertuples()  # w: 0, 1, 1.5
    assert (row.validation_cost, row.validation_gap) == (4.5**2, 4.5)
    assert (row.test_cost, row.test_gap) == pytest.approx(((2 * 1.5**2 + 9) / 3, 2))
    assert trained("out").predict([2.0, -1.0], problem=problem).tolist() == [3, -1.5]

    compare(["sgd[lr=0.25]"], problem, "out", epochs=2)
    assert read_step_costs("out").tolist() == [[4, 1], [1 / 4, 1 / 16]]
    (curve,) = plot("out", x="step").axes[0].lines
    assert curve.get_xydata().tolist() == [[step, 4.0 ** (1 - step)] for step in range(4)]


def test_edited_metric_is_recomputed():
    problem = build_regression()
    compare(["sgd[lr=0.25]"], problem, "out", epochs=1)
    edited = replace(problem, metrics={"gap": 2 * problem.metrics["gap"]})
    table = compare(["sgd[lr=0.25]"], edited, "out", epochs=1)
    assert table["test_gap"].item() == pytest.approx(4)


def test_rule_receives_total_steps():
    def Linear(cost, params, total_steps):
        return [(params[0], params[0] + 6 / total_steps)]

    for epochs in 1, 3, 1:
        compare([Linear], build_regression(), "out", epochs=epochs)
        assert_allclose(trained("out").weights["w"], [6])


def test_scheduled_rule_reports_restart(capsys):
    for epochs in 1, 2:
        compare(["adamw"], build_regression(), "out", epochs=epochs)
    assert "the run's length changed" in capsys.readouterr().err


def VectorRule(cost, x):
    return EvaluatedAt(SGD(cost, x, 0.25), {x: 2 * x})


def ListRule(cost, params):
    return VectorRule(cost, *params)


@pytest.mark.parametrize("rule", [VectorRule, ListRule])
def test_metrics_use_evaluation_parameters(rule):
    (row,) = compare([rule], build_regression(), "out", epochs=1).itertuples()
    assert (row.cost, row.test_gap) == pytest.approx((2.5, 4))
    assert trained("out").weights["w"].tolist() == [3]


def test_shuffle_regroups_examples():
    w, x = pytensor.shared(np.zeros(1), name="w"), pt.dvector()
    problem = Problem(x.sum() + 0 * w.sum(), w, [x], [([1.0, 2.0],), ([4.0, 8.0],), ([16.0],)])
    compare(["sgd"], problem, "out", epochs=6, shuffle=True)
    batch_sums = read_step_costs("out")
    assert set(batch_sums.sum(axis=1)) == {31}
    assert len(set(batch_sums.flat) - {3, 12, 16}) > 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"metrics": {"My gap": pt.constant(1)}}, "lowercase letters"),
        ({"test_batches": ()}, "no validation_batches"),
    ],
)
def test_reject_invalid_metrics(fields, message):
    with pytest.raises(InputError, match=message):
        compare(["sgd"], build_regression(**fields), "out")


def test_reject_params_dict():
    problem = build_regression()
    with pytest.raises(TypeError, match=r"list\(params.values\(\)\)"):
        compare(["sgd"], replace(problem, params={"w": problem.params}), "out")


def test_shape_error_reports_shapes(capsys):
    compare(["sgd"], build_regression(batches=[([1.0, 2.0], [1.0, 2.0, 3.0])]), "out", epochs=1)
    assert "A batch of x, y has the shapes ((2,), (3,))" in capsys.readouterr().err


def test_accuracy_out_of_range_fails_run(capsys):
    for _ in range(2):  # the directory can be reopened after the failure
        table = compare(["sgd"], build_regression(accuracy=pt.constant(9.3)), "out", epochs=1)
        assert table["status"].item() == "failed" and "is 9.3" in capsys.readouterr().err


@pytest.fixture
def unoptimized_xla():
    """Compile faster. The test of a resumed sweep keeps XLA's optimisations."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.mark.parametrize(
    ("dtype", "cost_tolerance", "step_tolerance"),
    [("float32", 1e-5, 1e-3), ("float64", 1e-10, 1e-7)],
    ids=["float32", "float64"],
)
@pytest.mark.parametrize("method", BUILT_IN)
def test_jax_matches_numba_and_preserves_dtype(
    small_data, method, dtype, cost_tolerance, step_tolerance, unoptimized_xla
):
    architecture = Architecture(biases=True)
    network = Network(load(small_data), hidden=(8,), dtype=dtype, architecture=architecture)
    splits = BatchSplits(network.get_splits(0).batches, test_batches=())
    costs, displacements = [], []
    for mode in fast_mode(), jax_mode():
        trainer = Trainer(build_step(parse_methods(method)[0], network.build_problem(0, True)))
        trainer.compile_functions(mode, splits, network.iterate_minibatches(0, 1))
        initial = concatenate_flat(trainer.get_evaluation_weights(trainer.get_state()).values())
        costs.append(trainer.train_epoch(network.iterate_minibatches(0, 1), splits.batches))
        state = trainer.get_state()
        final = concatenate_flat(trainer.get_evaluation_weights(state).values())
        displacements.append(final - initial)
        for name, value in state.items():
            assert value.dtype == trainer.variables[name].dtype
    assert_allclose(*costs, rtol=cost_tolerance)
    expected, actual = displacements
    assert np.linalg.norm(actual - expected) <= step_tolerance * np.linalg.norm(expected)


def test_resumed_jax_sweep_matches_numba_in_float64(mnist):
    options = "--method chf --hidden 8 --dropout on --dtype float64 --seeds 2"
    mnist(f"{options} --epochs 1 --backend jax --out jax")
    for backend in "numba", "jax":
        arguments = f"{options} --method minimize --epochs 2 --backend {backend} --out {backend}"
        assert mnist(arguments).exit_code == 0
    actual, expected = (
        read_table(Path(directory, "results.csv")).drop(columns=["run_key", "seconds"])
        for directory in ("jax", "numba")
    )
    assert_frame_equal(actual, expected, rtol=1e-9)
