"""The .npz layouts of other data sets, and the numeric headers that pandas writes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from reproductions.common.errors import InputError
from reproductions.data import load

KMNIST_NAMES = "train-imgs", "train-labels", "test-imgs", "test-labels"


def assert_arrays_equal(dataset, expected):
    actual = dataset.train_images, dataset.train_labels, dataset.test_images, dataset.test_labels
    for actual_array, array in zip(actual, expected, strict=True):
        assert_array_equal(actual_array, array.reshape(actual_array.shape))


def save_kmnist(directory, prefix, arrays):
    for name, array in zip(KMNIST_NAMES, arrays, strict=True):
        np.savez_compressed(directory / f"{prefix}-{name}.npz", array)


def test_kmnist_from_directory_or_any_file(tmp_path, arrays):
    save_kmnist(tmp_path, "k49", arrays)
    (tmp_path / "k49_classmap.csv").write_text("index,codepoint,char\n0,U+3042,a\n")
    for path in tmp_path, *tmp_path.glob("*.npz"):
        assert_arrays_equal(load(path), arrays)


def test_kmnist_errors(tmp_path, arrays):
    save_kmnist(tmp_path, "kmnist", arrays)
    save_kmnist(tmp_path, "k49", [array[::-1] for array in arrays])
    with pytest.raises(InputError, match="different data sets"):
        load(tmp_path)
    assert_arrays_equal(load(tmp_path / "kmnist-test-imgs.npz"), arrays)
    np.savez(tmp_path / "k49-test-labels.npz", a=arrays[3], b=arrays[3])
    with pytest.raises(InputError, match="should contain one array, but has a, b"):
        load(tmp_path / "k49-train-imgs.npz")
    (tmp_path / "k49-test-labels.npz").unlink()
    with pytest.raises(InputError, match=r"lacks k49-test-labels\.npz"):
        load(tmp_path / "k49-train-imgs.npz")


@pytest.mark.parametrize("train_count", [24, 30])
def test_medmnist_appends_validation_to_training(tmp_path, arrays, train_count):
    x, y, test_x, test_y = arrays
    splits = {"train": (x[:train_count], y[:train_count]), "test": (test_x, test_y)}
    if train_count < len(x):
        splits["val"] = x[train_count:], y[train_count:]
    contents = {}
    for name, (images, labels) in splits.items():
        contents |= {f"{name}_images": images, f"{name}_labels": labels[:, None]}
    np.savez(tmp_path / "organmnist.npz", **contents)
    assert_arrays_equal(load(tmp_path), arrays)


@pytest.mark.parametrize("spelling", ["Ill", "ill ", "ill.", "ｉll"])
def test_npz_rejects_two_spellings(tmp_path, arrays, spelling):
    x, labels = arrays[0], np.array(["ill", "well"] * 15)
    path = tmp_path / "a.npz"
    np.savez(path, x_train=x, y_train=labels, x_test=x[:2], y_test=["well", "ill"])
    assert load(path).classes.tolist() == ["ill", "well"]
    np.savez(path, x_train=x, y_train=labels, x_test=x[:2], y_test=["well", spelling])
    with pytest.raises(InputError, match=r"y_test\), image 2: the label .* differs from 'ill'"):
        load(path)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("width", "divisor"), [(4, 1), (30, 1), (30, 255)])
def test_rejects_example_that_pandas_read_as_header(tmp_path, seed, width, divisor):
    rng, path = np.random.default_rng(seed), tmp_path / "a.csv"
    pixels = rng.integers(0, 256, (28, width))
    pixels[0, rng.permutation(width)[: width // 2]] = 0
    np.savetxt(path, np.c_[np.arange(28) % 3, pixels / divisor], fmt="%.17g", delimiter=",")
    assert_array_equal(load(path).train_images, pixels[:24])
    pd.read_csv(path).to_csv(path, index=False)
    with pytest.raises(InputError, match="header from pandas"):
        load(path)


@pytest.mark.parametrize(
    "header",
    [[0, 1], [0, 1, 2], [0, *range(20)], [*range(20), 0], range(1, 22), [0, 0.1, *range(1, 20)]],
)
def test_rejects_column_numbers_that_may_be_an_example(tmp_path, header):
    rows = np.random.default_rng(0).integers(0, 3, (28, len(header)))
    pd.DataFrame(rows, columns=list(map(str, header))).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="header from pandas"):
        load(tmp_path / "a.csv")


def test_reads_first_row_of_tenths_above_other_fractions(tmp_path):
    (tmp_path / "a.csv").write_text("0,0.1,0.2\n1,0.7,0.3\n" * 7)
    assert_array_equal(load(tmp_path / "a.csv").train_images[0], np.float32([0.1, 0.2]))
