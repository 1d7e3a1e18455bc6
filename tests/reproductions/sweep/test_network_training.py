"""The network's costs, metrics and predictions, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

from reproductions.common.errors import InputError
from reproductions.data import load
from reproductions.mnist import train
from reproductions.problems.network import Network
from reproductions.summary import summary
from reproductions.table import read_table
from reproductions.trained import trained


def compute_logits(images, w0, w1):
    return np.maximum(images / 255 @ w0, 0) @ w1


def compute_cross_entropy(logits, labels):
    return -log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean()


def test_cost_and_accuracy_match_numpy(small_data):
    options = {"hidden": [90], "batch_size": 32, "dropout": "off", "epochs": 1, "seed": 3}
    (row,) = train(["sgd[lr=0]"], "out", data=small_data, **options).itertuples()
    data = load(small_data)
    rng = np.random.default_rng(3)
    weights = [0.01 * rng.standard_normal(shape) for shape in [(784, 90), (90, 10)]]
    image_count = 300 // 32 * 32  # the last, partial batch is dropped
    logits = compute_logits(data.train_images[:image_count], *weights)
    cost = compute_cross_entropy(logits, data.train_labels[:image_count])
    predictions = compute_logits(data.test_images, *weights).argmax(axis=1)
    accuracy = np.mean(predictions == data.test_labels)
    assert_allclose([row.cost, row.test_accuracy], [cost, accuracy], rtol=1e-6)


def test_shuffle_is_seeded_and_preserves_labels(small_data):
    data = load(small_data)
    network = Network(data, batch_size=100, shuffle=True)
    labels_by_image = dict(zip(map(bytes, data.train_images), data.train_labels, strict=True))

    def list_labels(seed, epoch):
        batches = network.iterate_minibatches(seed, epoch)
        images, labels = map(np.concatenate, zip(*batches, strict=True))
        assert dict(zip(map(bytes, images), labels, strict=True)) == labels_by_image
        return labels.tolist()

    assert list_labels(0, 1) == list_labels(0, 1) != list_labels(0, 2) != list_labels(1, 2)


def test_selection_ignores_test_labels(small_data):
    arrays = dict(np.load(small_data))
    np.savez("permuted.npz", **arrays | {"y_test": np.roll(arrays["y_test"], 1)})
    options = {"hidden": [8], "batch_size": 10, "dropout": "off", "epochs": 2, "seeds": 2}
    grids = ["sgd[lr=0.01,0.3,30]", "rmsprop[lr=1e-5,0.01]"]
    tables = [
        train(grids, directory, data=data, validation=100, **options)
        for directory, data in [("original", small_data), ("permuted", "permuted.npz")]
    ]
    expected_labels = ["sgd[lr=0.3]", "rmsprop[lr=0.01]"]
    for metric in "test_accuracy", "test_cost":
        original, permuted = (summary(table, metric) for table in tables)
        assert list(original["method"]) == list(permuted["method"]) == expected_labels
        assert (original["mean"] != permuted["mean"]).all()


def test_validation_uses_last_images_without_dropout(small_data):
    options = {"hidden": [8], "dropout": "on", "epochs": 2, "validation": 44}
    last_row = train(["rmsprop"], "out", data=small_data, **options).iloc[-1]
    data, run = load(small_data), trained("out")
    images, labels = data.train_images[-44:], data.train_labels[-44:]
    logits = compute_logits(images, *run.weights.values())
    assert last_row["validation_cost"] == pytest.approx(compute_cross_entropy(logits, labels))
    assert last_row["validation_accuracy"] == pytest.approx(np.mean(logits.argmax(1) == labels))
    assert_array_equal(run.predict(images.reshape(-1, 28, 28) * 1.0), logits.argmax(1))


@pytest.mark.parametrize(
    "options",
    [
        "--activation tanh --biases",
        "--activation sigmoid --init 0.1",
        "--conv 4,4 --biases --init he",
    ],
)
def test_other_architectures_learn_and_predict(mnist, small_data, tmp_path, options):
    result = mnist(f"--method rmsprop[lr=0.003] --dropout off --epochs 8 --out out {options}")
    assert result.exit_code == 0
    data = load(small_data)
    stored_accuracy = read_table(tmp_path / "out/results.csv")["test_accuracy"].iloc[-1]
    accuracy = np.mean(trained("out").predict(data.test_images) == data.test_labels)
    assert accuracy == stored_accuracy > 0.6
    assert "another experiment" in mnist("--method sgd --epochs 1 --out out").stderr


def test_autoencoder(mnist, small_data, tmp_path):
    result = mnist("--autoencoder --biases --method adam --dropout off --epochs 9 --out out")
    assert result.exit_code == 0
    images, run = load(small_data).test_images, trained("out")
    w0, w1, b0, b1 = run.weights.values()
    reconstruction = np.maximum(images / 255 @ w0 + b0, 0) @ w1 + b1
    expected_cost = ((reconstruction - images / 255) ** 2).sum() / (2 * len(images))
    costs = read_table(tmp_path / "out/results.csv")["test_cost"]
    assert costs.iloc[-1] == pytest.approx(expected_cost, rel=1e-5)
    assert costs.iloc[-1] < 0.7 * costs.iloc[0]
    assert_allclose(run.predict(images), reconstruction, atol=1e-5)


def test_csv_features_grouped_by_class_with_labels_from_one(capsys):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(1, 27), 100)
    features = 3 * rng.normal(size=(27, 12))[labels] + rng.normal(size=(2600, 12))
    np.savetxt("letters.csv", np.column_stack([labels, features]), delimiter=",")
    options = {"hidden": [32], "dropout": "off", "epochs": 3, "validation": 300, "batch_size": 16}
    last_row = train(["rmsprop[lr=0.01]"], "out", data="letters.csv", **options).iloc[-1]
    assert min(last_row["test_accuracy"], last_row["validation_accuracy"]) > 0.95
    assert "grouped by class" in capsys.readouterr().err
    assert np.mean(trained("out").predict(features) == labels) > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": 5000}, "smaller `validation`"),
        ({"batch_size": 9999}, "smaller `batch_size`"),
        ({"init": 0}, "above 0"),
        ({"methods": ["sgd[lr={{}}]"]}, "lr must be a number"),
        ({"methods": [f"sgd[lr={'9' * 400}]"]}, "finite number"),
        ({"seed": 2**63 - 1, "seeds": 2}, "the last seed"),
    ],
)
def test_errors_name_keyword_arguments(small_data, options, message):
    with pytest.raises(InputError, match=message):
        train(data=small_data, **options)
