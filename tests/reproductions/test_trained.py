"""`predict` scales its input as training did, and uses all the trained state."""

import json
from dataclasses import replace

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from reproductions.common.errors import InputError
from reproductions.data import load
from reproductions.storage.cache_key import get_versions
from reproductions.sweep import Problem, compare
from reproductions.sweep.network_training import train
from reproductions.trained import trained
from symbolic.ops.random.draw import set_default_update

LEVELS = np.uint8([[1, 0, 1], [0, 0, 0], [255, 0, 255], [5, 5, 4], [128, 64, 0]])

pytestmark = pytest.mark.usefixtures("no_report")


def train_autoencoder(directory, images):
    """Return the run, and a NumPy function from the network's input to its output."""
    labels = np.arange(len(images)) % 2
    path = directory / "data.npz"
    np.savez(path, x_train=images, y_train=labels, x_test=images, y_test=labels)
    options = {"hidden": [4], "batch_size": 5, "dropout": "off", "epochs": 1, "autoencoder": True}
    train(["sgd"], directory / "results", data=path, activation="tanh", **options)
    run = trained(directory / "results")
    return run, lambda x: np.tanh(x @ run.weights["w0"]) @ run.weights["w1"]


@pytest.fixture(scope="module")
def get_autoencoder(tmp_path_factory):
    """A cached `train_autoencoder`, which also returns the directory."""
    cache = {}

    def get_autoencoder(images):
        key = images.dtype, images.tobytes()
        if key not in cache:
            directory = tmp_path_factory.mktemp("autoencoder")
            cache[key] = *train_autoencoder(directory, images), directory
        return cache[key]

    return get_autoencoder


@pytest.mark.parametrize(
    ("images", "expected_input"),
    [
        (LEVELS.astype(int), LEVELS / 255),
        (LEVELS / 255, LEVELS / 255),
        (LEVELS / 256, LEVELS / 255),
        (LEVELS > 0, LEVELS > 0),
        (LEVELS - 0.5, LEVELS - 0.5),
    ],
    ids=["levels", "over_255", "over_256", "binary", "features"],
)
def test_scale_each_row_as_in_training(get_autoencoder, images, expected_input):
    run, network, directory = get_autoencoder(images)
    expected = network(expected_input)
    actual = [run.predict([row.tolist()])[0] for row in images]
    assert_allclose(actual, expected, atol=1e-5)
    assert_allclose(run.predict(load(directory / "data.npz").test_images), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("images", "query", "message"),
    [
        (LEVELS, [[0.5, 0, 1]], "fractions from 0 to 1"),
        (LEVELS, [[-1, 0, 9]], "from -1 to 9"),
        (LEVELS, [[np.nan, 0, 9]], "finite"),
        (LEVELS / 255, [[0, 0, 9]], "from 0 to 1, or uint8"),
        (LEVELS / 255, LEVELS[:1], "uint8 with only 0 and 1"),
    ],
)
def test_reject_other_units(get_autoencoder, images, query, message):
    run, _, _ = get_autoencoder(images)
    with pytest.raises(InputError, match=message):
        run.predict(query)


def test_directory_without_stored_scale(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(get_versions(), "symbolic-descent", "0.1")
        _, network = train_autoencoder(tmp_path, LEVELS)
    path = tmp_path / "results" / "experiment.json"
    manifest = json.loads(path.read_text())
    del manifest["layout"]["pixel_scale"]
    path.write_text(json.dumps(manifest))
    run = trained(tmp_path / "results")
    assert_allclose(run.predict(LEVELS.tolist()), network(LEVELS / 255), atol=1e-5)
    with pytest.raises(InputError, match="Run its training command again"):
        run.predict([[1, 0, 1]])
    run, _ = train_autoencoder(tmp_path, LEVELS)
    assert_allclose(run.predict([[1, 0, 1]]), network(LEVELS[:1] / 255), atol=1e-5)


def make_stateful_problem():
    """After n steps, the running mean is 4·(1 − 2⁻ⁿ), the total is 4n, and the count is n."""
    x = pt.lvector("x")
    w = pytensor.shared(np.ones(1), name="w")
    mean, total, count = pytensor.shared(0.0), pytensor.shared(0.0), pytensor.shared(0)
    set_default_update(count, count + 1)
    return Problem(
        (w**2).sum() + count,
        w,
        [x],
        [([3, 5],)] * 2,
        updates=[(mean, (mean + x.mean()) / 2), (total, total + x.mean())],
        predictions=pt.stack([mean, total, count]) + x[0],
    )


def descend_vector(cost, x):
    step_count = pytensor.shared(7.0)
    return [(step_count, step_count + 1), (x, x - pytensor.grad(cost, x) / step_count)]


@pytest.mark.parametrize("method", ["adam", descend_vector])
def test_use_trained_state(tmp_path, method):
    compare([method], make_stateful_problem(), tmp_path, epochs=2)
    run = trained(tmp_path)
    problem = make_stateful_problem()
    assert list(run.weights) == ["w"]
    for _ in range(2):
        assert run.predict([100], problem=problem).tolist() == [103.75, 116, 104]
    with pytest.raises(InputError, match=r"value 1\.9 for the input x"):
        run.predict([1.9], problem=problem)
    with pytest.raises(InputError, match="same variables"):
        run.predict([100], problem=replace(problem, updates=problem.updates[1:]))
    with pytest.raises(InputError, match="one more epoch"):
        replace(run, problem_state={}).predict([100], problem=problem)
