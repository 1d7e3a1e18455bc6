"""Errors and input conversion in an epoch that runs as one JAX call."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_array_equal

from reproductions.sweep import Problem, compare
from symbolic import jax_mode
from symbolic.compiler.epochs import build_epoch_function

pytestmark = pytest.mark.usefixtures("unoptimized_jax")


def build_label_counter(**options):
    """Return the counts of three labels, and an epoch whose steps return the total so far."""
    counts = pytensor.shared(np.zeros(3))
    labels = pt.lvector("labels")
    updates = [(counts, counts[labels].inc(1))]
    step = pytensor.function([labels], counts.sum(), jax_mode(), updates, **options)
    return counts, build_epoch_function(step)


def create_batches(*label_lists):
    return [(np.array(labels),) for labels in label_lists]


@pytest.mark.parametrize(
    "label_lists",
    [([3, 0], [1, 1]), ([0, 1], [3, 2], [4, 0], [0, 0]), ([0, 1], [1, 2], [3])],
    ids=["first batch", "middle batch", "shorter last batch"],
)
def test_failed_epoch_makes_no_update(label_lists):
    counts, run_epoch = build_label_counter()
    with pytest.raises(IndexError, match="index 3 is out of bounds for axis 0 with size 3"):
        run_epoch(create_batches(*label_lists))
    assert_array_equal(counts.get_value(), [0, 0, 0])
    assert run_epoch(create_batches([0, 2], [2, 2], [1])) == [0, 2, 4]
    assert_array_equal(counts.get_value(), [1, 1, 3])


@pytest.mark.parametrize("backend", ["numba", "jax"])
def test_label_out_of_range_fails_the_run(tmp_path, capsys, backend):
    X, labels = pt.dmatrix("X"), pt.lvector("labels")
    w = pytensor.shared(np.zeros((4, 3)))
    cost = -pt.special.log_softmax(X @ w, axis=-1)[pt.arange(X.shape[0]), labels].mean()
    problem = Problem(cost, w, [X, labels], [(np.eye(3, 4), np.array([1, 2, 3]))])
    table = compare(["sgd"], problem, tmp_path, epochs=1, backend=backend)
    assert table["status"].tolist() == ["failed"]
    assert "IndexError: index 3 is out of bounds for axis 1 with size 3" in capsys.readouterr().err


@pytest.mark.parametrize("label", [1.5, np.nan])
def test_fractional_label_is_rejected(label):
    _, run_epoch = build_label_counter(allow_input_downcast=True)
    batches = create_batches([0.0, 1.0], [label])
    for _ in range(2):
        with pytest.raises(TypeError, match="labels has dtype int64"):
            run_epoch(batches)


def test_integral_floats_need_allow_input_downcast():
    batches = create_batches([0.0, 2.0])
    with pytest.raises(TypeError):
        build_label_counter()[1](batches)
    counts, run_epoch = build_label_counter(allow_input_downcast=True)
    run_epoch(batches)
    assert_array_equal(counts.get_value(), [1, 0, 1])
