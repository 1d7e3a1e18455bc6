"""`trained` returns the weights of the epoch that `summary` reports, or raises an error."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from reproductions.common.errors import InputError
from reproductions.storage.checkpoint import read_checkpoint, write_checkpoint
from reproductions.summary import summary
from reproductions.sweep import Problem, compare
from reproductions.trained import trained
from symbolic import EvaluatedAt

pytestmark = pytest.mark.usefixtures("no_report")


def build_problem():
    """Return a problem whose validation cost is lowest at w = 2, and its accuracy highest at 3."""
    w = pytensor.shared(np.zeros(1), name="w")
    x = pt.dvector("x")
    cost = ((w[0] - x) ** 2).mean()
    metrics = {"accuracy": 1 / (1 + ((w[0] - x - 1) ** 2).mean())}
    return Problem(cost, w, [x], [([9.0],)], validation_batches=[([2.0],)], metrics=metrics)


def Increment(cost, params):
    return [(p, p + 1) for p in params]


def IncrementHalved(cost, params):
    return EvaluatedAt([(p, p + 2) for p in params], {p: p / 2 for p in params})


@pytest.mark.parametrize("rule", [Increment, IncrementHalved])
def test_best_weights_survive_resumption(tmp_path, rule):
    for epochs in 2, 4, 6:
        compare([rule], build_problem(), tmp_path, epochs=epochs)
    for by, expected in (None, 3), ("validation_cost", 2):
        run = trained(tmp_path, epoch="best", by=by)
        assert (run.epoch, run.weights["w"].tolist()) == (expected, [expected])
        assert summary(tmp_path, epoch="best", by=by)["best_epoch"].item() == expected
    assert trained(tmp_path).weights["w"] == [6]
    assert trained(tmp_path, epoch=2).weights["w"] == [2]
    with pytest.raises(InputError, match=r"epochs \[2, 3, 6\], but not of epoch 4"):
        trained(tmp_path, epoch=4)


def test_checkpoint_without_earlier_weights(tmp_path):
    compare([Increment], build_problem(), tmp_path, epochs=4)
    (path,) = tmp_path.glob("runs/*.npz")
    write_checkpoint(path, read_checkpoint(path)._replace(earlier_weights={}))
    compare([Increment], build_problem(), tmp_path, epochs=5)
    assert trained(tmp_path).weights["w"] == [5]
    with pytest.raises(InputError, match="not of epoch 3"):
        trained(tmp_path, epoch="best")
