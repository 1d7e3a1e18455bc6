import gzip
import hashlib
import io
import os
import pickle
import struct
import subprocess
import sys
import tracemalloc

import click
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from reproductions.common.errors import InputError
from reproductions.data import data_options, load
from reproductions.data import dataset as dataset_module
from reproductions.data.labels import is_grouped_by_class, split_held_out

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
HEADER = "label," + ",".join(f"pixel{n}" for n in range(784))
HTML = b"\n<!DOCTYPE html><html><body>403 Forbidden</body></html>"


def write_files(directory, files):
    for name, contents in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        contents = contents.encode() if isinstance(contents, str) else contents
        (directory / name).write_bytes(contents)
    return directory


def assert_dataset_equal(dataset, arrays):
    actual_arrays = (
        dataset.train_images,
        dataset.train_labels,
        dataset.test_images,
        dataset.test_labels,
    )
    flat = [a.reshape(len(a), -1) if a.ndim > 1 else a for a in arrays]
    for actual, expected in zip(actual_arrays, flat, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.c_contiguous
    stream = b"".join("x".join(map(str, a.shape)).encode() + b":" + a.tobytes() for a in flat)
    assert dataset.digest == hashlib.sha256(stream).hexdigest()


def serialize_npz(*arrays):
    file = io.BytesIO()
    np.savez(file, **dict(zip(["x_train", "y_train", "x_test", "y_test"], arrays, strict=False)))
    return file.getvalue()


def make_frame(images, labels, scale=None):
    table = pd.DataFrame(images.reshape(len(images), -1), columns=HEADER.split(",")[1:])
    table = table / scale if scale else table
    return pd.concat([pd.Series(labels, name="label"), table], axis=1)


def serialize_csv(images, labels):
    return make_frame(images, labels).to_csv(index=False, header=False, lineterminator="\n")


def make_tutorial_splits(arrays):
    x, y, test_x, test_y = arrays
    parts = (x[:25], y[:25]), (x[25:], y[25:]), (test_x, test_y)
    return [((x.reshape(len(x), -1) / 256).astype("<f4"), y.astype("<i8")) for x, y in parts]


def serialize_python2_pickle(splits):
    """Return the opcodes that Python 2 writes for `splits`, with array contents as a `str`."""

    def serialize_array(a):
        shape = b"(" + b"".join(b"J" + struct.pack("<i", n) for n in a.shape) + b"t"
        return (
            b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
            + shape
            + b"cnumpy\ndtype\nU\x02"
            + a.dtype.str[1:].encode()
            + b"K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
            + struct.pack("<i", a.nbytes)
            + a.tobytes()
            + b"q\x01tb"
        )

    return (
        b"\x80\x02"
        + b"".join(serialize_array(x) + serialize_array(y) + b"\x86" for x, y in splits)
        + b"\x87."
    )


@pytest.mark.parametrize(
    "layout",
    [
        ["{name}"],
        ["{name}.gz"],
        ["{dotted}", "._{dotted}"],
        ["MNIST/raw/{name}", "MNIST/raw/{name}.gz"],
        ["{name}/{name}", "{dotted}"],
        ["archive/{name}/{dotted}"],
        ["emnist-digits-{name}.gz"],
    ],
    ids=" ".join,
)
def test_idx_layouts(tmp_path, arrays, idx_files, layout):
    files = {
        pattern.format(name=name, dotted=name.replace("-idx", ".idx")): (
            gzip.compress(contents) if pattern.endswith(".gz") else contents
        )
        for pattern in layout
        for name, contents in idx_files.items()
    }
    assert_dataset_equal(load(write_files(tmp_path, files)), arrays)
    assert_dataset_equal(load(tmp_path / list(files)[2]), arrays)


def test_gzip_is_detected_by_contents(tmp_path, arrays, idx_files):
    idx_files[IMAGES] = gzip.compress(idx_files[IMAGES])
    idx_files[f"{LABELS}.gz"] = idx_files.pop(LABELS)
    assert_dataset_equal(load(write_files(tmp_path, idx_files)), arrays)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: np.asfortranarray(x.reshape(len(x), -1)),
        lambda x: x[..., None].astype(np.int64),
        lambda x: x / 255,
        lambda x: (x / 255).astype(np.float16),
        lambda x: x.astype(np.float32) / 256,
    ],
)
def test_npz(tmp_path, arrays, convert):
    x, y, test_x, test_y = arrays
    write_files(
        tmp_path,
        {
            "mnist.npz": serialize_npz(convert(x), y, convert(test_x), test_y),
            "other.npz": serialize_npz(),
        },
    )
    assert_dataset_equal(load(tmp_path), arrays)


def test_binary_images_are_scaled_to_255(tmp_path, arrays):
    x, y = arrays[0] > 127, arrays[1]
    dataset = load(write_files(tmp_path, {"mine.npz": serialize_npz(x, y, x.astype(np.uint8), y)}))
    assert_dataset_equal(dataset, [x * np.uint8(255), y] * 2)


@pytest.mark.parametrize("protocol", ["Python 2", 2, 4, 5])
def test_pickle(tmp_path, arrays, protocol):
    splits = make_tutorial_splits(arrays)
    contents = (
        serialize_python2_pickle(splits)
        if protocol == "Python 2"
        else pickle.dumps(splits, protocol)
    )
    assert_dataset_equal(
        load(write_files(tmp_path, {"mnist.pkl.gz": gzip.compress(contents)})), arrays
    )


def test_pickle_cannot_execute_code(tmp_path):
    class CallsMkdir:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match=r"mnist\.pkl.*would call \w+\.mkdir"):
        load(write_files(tmp_path, {"mnist.pkl": pickle.dumps(CallsMkdir())}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "serialize",
    [
        serialize_csv,
        lambda x, y: f"{HEADER}\n{serialize_csv(x, y)}",
        lambda x, y: gzip.compress(serialize_csv(x, y).encode()),
        lambda x, y: "\ufeff" + serialize_csv(x, y).replace("\n", ",\r\n,,\r\n"),
        lambda x, y: f"My digits, 2015\n\n{HEADER}\n{serialize_csv(x, y)}".replace(",", "\t"),
        lambda x, y: make_frame(x, y).to_csv(),
        lambda x, y: make_frame(x, y).to_csv(index_label="id"),
        lambda x, y: make_frame(x, y).iloc[:, [*range(1, 785), 0]].to_csv(index=False),
        lambda x, y: make_frame(x, y).to_csv(index=False, quoting=1),
        lambda x, y: make_frame(x, y).set_axis(range(785), axis=1).to_csv(index=False),
        lambda x, y: make_frame(x, y).set_axis(range(785), axis=1).to_csv(),
        lambda x, y: make_frame(x, y).set_axis(["label", *range(784)], axis=1).to_csv(index=False),
        lambda x, y: make_frame(x, y).astype(float).to_csv(index=False, float_format="%.18e"),
        lambda x, y: make_frame(x, y, 255).to_csv(index=False, sep=";", decimal=","),
        lambda x, y: make_frame(x, y, 256).to_csv(index=False),
        lambda x, y: serialize_csv(x, y).encode("utf-16"),
    ],
)
def test_csv(tmp_path, arrays, serialize):
    files = {"mnist_train.csv": serialize(*arrays[:2]), "mnist_test.csv": serialize(*arrays[2:])}
    assert_dataset_equal(load(write_files(tmp_path, files)), arrays)


def test_csv_pair_from_either_file(tmp_path, arrays):
    files = {
        "mnist_train_small.csv": serialize_csv(*arrays[:2]),
        "mnist_test.csv": serialize_csv(*arrays[2:]),
    }
    write_files(
        tmp_path, files | {"housing_train.csv": "a,b\n1,2\n", "housing_test.csv": "a,b\n1,2\n"}
    )
    for name in files:
        assert_dataset_equal(load(tmp_path / name), arrays)


@pytest.mark.parametrize("unlabelled_test", [False, True])
def test_single_csv_holds_out_last_seventh(tmp_path, arrays, capsys, unlabelled_test):
    write_files(tmp_path, {"train.csv": serialize_csv(*arrays[:2]) + serialize_csv(*arrays[2:])})
    if unlabelled_test:
        make_frame(*arrays[2:]).drop(columns="label").to_csv(tmp_path / "test.csv", index=False)
    assert_dataset_equal(load(tmp_path), arrays)
    assert "first 30 images" in capsys.readouterr().err


def make_idx_header(*shape):
    return struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape)


@pytest.mark.parametrize(
    ("name", "corrupt", "cause"),
    [
        (IMAGES, lambda b: b[:-1000], "truncated.*declares 30 images, but it has 28"),
        (IMAGES, lambda b: b[:9], "truncated"),
        (IMAGES, lambda b: gzip.compress(b)[:-1000], "truncated"),
        (IMAGES, lambda b: gzip.compress(b)[:-8] + bytes(8), "damaged gzip"),
        (IMAGES, lambda b: b + b"x", "has more"),
        (IMAGES, lambda b: b"", "empty"),
        (IMAGES, lambda b: HTML, "web page"),
        (IMAGES, lambda b: gzip.compress(HTML), "web page"),
        (IMAGES, lambda b: b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (IMAGES, lambda b: b"Not Found", "not an IDX file"),
        (
            IMAGES,
            lambda b: make_idx_header(4 * 10**9, 28, 28) + b[16:],
            "declares 4,000,000,000 images",
        ),
        (
            IMAGES,
            lambda b: make_idx_header(5 * 10**6, 28, 28) + b[16:],
            "declares 5,000,000 images",
        ),
        (IMAGES, lambda b: make_idx_header(0, 28, 28), "no images"),
        (IMAGES, lambda b: make_idx_header(30, 2, 2) + b[16:136], "4 pixels per image"),
        (IMAGES, lambda b: make_idx_header(1) + b"\0", "should contain images"),
        (LABELS, lambda b: make_idx_header(29) + b[9:], "has 29 labels"),
    ],
)
def test_invalid_idx_fails_in_bounded_memory(tmp_path, idx_files, name, corrupt, cause):
    write_files(tmp_path, idx_files | {name: corrupt(idx_files[name])})
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            load(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "serialize", "cause"),
    [
        ("a.npz", lambda x, y: HTML, "web page"),
        ("a.npz", lambda x, y: serialize_npz(x, y, x, y)[:-500], "truncated"),
        ("a.npz", lambda x, y: serialize_npz(x, y), "x_test.*but has x_train, y_train"),
        ("a.npz", lambda x, y: serialize_npz(), "x_test.*but has none"),
        ("a.npz", lambda x, y: serialize_npz(x, y[1:], x, y), "30 images.*29 labels"),
        ("a.npz", lambda x, y: serialize_npz(x, y - 0.5, x, y), "label 4.5"),
        (
            "a.npz",
            lambda x, y: serialize_npz(x, np.eye(10)[y] / 2, x, y),
            "one number for each label",
        ),
        ("a.npz", lambda x, y: serialize_npz(x, np.arange(30), x, y), "30 different labels"),
        ("a.npz", lambda x, y: serialize_npz(x * np.nan, y, x, y), "from nan"),
        ("a.npz", lambda x, y: serialize_npz(x.astype(object), y, x, y), "not an .npz of numbers"),
        ("a.pkl.gz", lambda x, y: HTML, "web page"),
        ("a.pkl", lambda x, y: pickle.dumps([(x, y)] * 2)[:9000], "truncated"),
        ("a.pkl", lambda x, y: pickle.dumps({"x": x}), "pairs"),
        ("a.pkl", lambda x, y: pickle.dumps([(x, y)]), "it has 1"),
        ("a.csv", lambda x, y: HTML, "web page"),
        ("a.csv", lambda x, y: HEADER, "no rows"),
        ("a.csv", lambda x, y: serialize_csv(x, y)[:-500], "line 30, .*truncated"),
        ("a.csv", lambda x, y: "x" + serialize_csv(x, y)[1:], "starts with 'x'"),
        ("a.csv", lambda x, y: serialize_csv(x, y)[1:], "line 1, column 1: the cell is empty"),
        (
            "a.csv",
            lambda x, y: serialize_csv(x, y).replace("\n8,", "\n?,"),
            r"line 2: the label is '\?'",
        ),
        ("a.csv", lambda x, y: serialize_csv(x, 0 * y), "doesn't hold classes"),
        (
            "a.csv",
            lambda x, y: make_frame(x, y).iloc[:, 1:].to_csv(index=False),
            "no recognised label column",
        ),
        ("archive.zip", lambda x, y: b"PK", "Extract"),
    ],
)
def test_invalid_file_errors(tmp_path, arrays, name, serialize, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        load(write_files(tmp_path, {name: serialize(*arrays[:2])}) / name)


def test_truncated_file_errors(tmp_path, arrays):
    small = [a[:, :2, :2] if a.ndim > 1 else a for a in arrays]
    files = {
        "a.npz": serialize_npz(*small),
        "a.pkl": serialize_python2_pickle(make_tutorial_splits(small)),
    }
    files["a.pkl.gz"] = gzip.compress(files["a.pkl"])
    for name, contents in files.items():
        for end in range(0, len(contents), 7):
            with pytest.raises(InputError, match=name):
                load(write_files(tmp_path, {name: contents[:end]}) / name)


def test_missing_files(tmp_path, idx_files):
    with pytest.raises(InputError, match="no such file"):
        load(tmp_path / "nothing")
    with pytest.raises(InputError, match="found no data"):
        load(tmp_path)
    del idx_files[LABELS]
    with pytest.raises(InputError, match=f"lacks {LABELS}"):
        load(write_files(tmp_path, idx_files))


def test_selects_preferred_dataset(tmp_path, idx_files, monkeypatch):
    write_files(tmp_path / "KMNIST/raw", idx_files)
    write_files(tmp_path / "MNIST/raw", idx_files | {LABELS: idx_files[LABELS][:-1] + b"\0"})
    with pytest.raises(InputError, match="different data sets"):
        load(tmp_path)
    for directory, name in ("MNIST", "MNIST"), ("KMNIST", "Fashion-MNIST"):
        monkeypatch.setitem(
            dataset_module._NAMES_BY_DIGEST, load(tmp_path / directory).digest, name
        )
    assert load(tmp_path).name == "MNIST"
    assert load(tmp_path, dataset="fashion").name == "Fashion-MNIST"


def test_name_depends_on_digest(tmp_path, idx_files):
    dataset = load(write_files(tmp_path / "MNIST", idx_files))
    assert dataset.name == f"other data (30 images, hash {dataset.digest[:8]})"
    with pytest.raises(InputError, match="not Fashion-MNIST"):
        load(tmp_path, dataset="fashion")


def test_sample_is_prefix_of_mnist():
    sample = load(quick=True)
    assert sample.name == "a 5,000-image sample of MNIST (--quick)"
    assert (sample.train_images.shape, sample.test_images.shape) == ((5000, 784), (1000, 784))
    assert sample.train_labels[:10].tolist() == [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]
    assert sample.test_labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]
    assert sample.train_images[0].sum() == 27525


def test_load_avoids_slow_imports():
    code = "import sys, reproductions.data as d; d.load(quick=True); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"requests", "pandas", "rich", "pytensor", "matplotlib"} & set(modules)


def test_options():
    @click.command()
    @data_options
    def command(data, label, quick):
        click.echo(load(data, quick, label=label).name)

    assert "sample" in CliRunner().invoke(command, ["--quick"]).output
    conflict = CliRunner().invoke(command, ["--quick", "--data", "."])
    assert conflict.exit_code == 1 and "conflicts with --data" in conflict.output
    with pytest.raises(InputError, match="conflicts with `dataset` fashion"):
        load(quick=True, dataset="fashion")
    with pytest.raises(InputError, match="mnist or fashion"):
        load(dataset="cifar")


@pytest.mark.parametrize("is_last", [False, True])
def test_one_hot_labels(tmp_path, arrays, is_last):
    x, y, test_x, test_y = (a.reshape(len(a), -1) if a.ndim > 1 else a for a in arrays)
    x[:, 0] = test_x[:, 0] = 0  # as in MNIST
    for name, images, labels in ("train", x, y), ("test", test_x, test_y):
        parts = [np.eye(10)[labels], images][:: -1 if is_last else 1]
        np.savetxt(tmp_path / f"{name}.csv", np.hstack(parts), "%d", ",")
    assert_dataset_equal(load(tmp_path), [x, y, test_x, test_y])
    write_files(tmp_path, {"a.npz": serialize_npz(x, np.eye(10)[y], test_x, np.eye(10)[test_y])})
    assert_dataset_equal(load(tmp_path / "a.npz"), [x, y, test_x, test_y])


@pytest.mark.parametrize("header", [True, False])
def test_unlabelled_test_file_is_ignored(tmp_path, arrays, header):
    write_files(tmp_path, {"train.csv": serialize_csv(*arrays[:2]) + serialize_csv(*arrays[2:])})
    unlabelled = make_frame(*arrays[:2]).drop(columns="label")
    unlabelled.to_csv(tmp_path / "test.csv", index_label="id", header=header)
    assert_dataset_equal(load(tmp_path), arrays)


def test_non_pixel_features_are_not_scaled(tmp_path, arrays):
    x, y = arrays[0].reshape(30, -1), arrays[1].astype(int) * 100 - 1
    dataset = load(write_files(tmp_path, {"a.npz": serialize_npz(x / 127.5 - 1, y, x / 255, y)}))
    np.testing.assert_allclose(dataset.train_images, x / 127.5 - 1, atol=1e-7)
    np.testing.assert_allclose(dataset.test_images, x / 255, atol=1e-7)
    assert dataset.classes.tolist() == list(range(-1, 900, 100))


def test_is_grouped_by_class():
    labels, rng = load(quick=True).train_labels, np.random.default_rng(0)
    for key in labels, labels // 5, labels + 10 * (np.arange(5000) // 2500):
        assert is_grouped_by_class(grouped := labels[np.argsort(key, kind="stable")])
        assert len(set(grouped[split_held_out(grouped, 500)[1]])) == 10
    mixed = [rng.integers(k, size=n) for k in (2, 10, 300) for n in (500, 5000)]
    assert not any(map(is_grouped_by_class, [labels, np.arange(5000) % 10, *mixed]))


def test_columns_are_matched_by_name(tmp_path):
    files = {"train.csv": "label,a,b\n0,1,2\n1,3,4\n", "test.csv": "b,label,a\n6,1,5\n8,0,7\n"}
    dataset = load(write_files(tmp_path, files))
    assert dataset.test_images.tolist() == [[5, 6], [7, 8]]
    assert dataset.test_labels.tolist() == [1, 0]
