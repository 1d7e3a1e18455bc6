"""CSV data sets are read exactly, or rejected with a message that names the cause."""

import csv
import io
import random

import numpy as np
import pytest

from reproductions.common import csv_files
from reproductions.common.errors import InputError
from reproductions.data import csv_dataset, load
from reproductions.sweep.network_training import train
from reproductions.trained import trained

COLUMN_NAMES = ["age", "größe", "price (€)", "a,b", "x1", "2019", "Rate %", "z", "é"]
CLASSES = [
    [0, 1],
    [-1, 1, 7],
    [20240101, 20240102, 20240103],
    [2**60, 2**60 + 1],
    ["cat", "dog", "red fox"],
    ["café", "naïve", "=1+1", 'a "b", c; d'],
    ["7", "A", "B"],
    ["y", "n"],
]
TEXT_LABELS = ["True", "NA", "007", "True"]  # pandas would convert each by default


def write_pair(directory, train_text, test_text=None):
    for name, text in ("train.csv", train_text), ("test.csv", test_text or train_text):
        (directory / name).write_text(text, encoding="utf-8")
    return directory


def make_random_column(rng, row_count):
    scale = rng.choice([1e-12, 1e-4, 1, 1, 1e3, 1e20])
    format_spec = rng.choice([".0f", ".2f", ".3f", ".6g", ".3e", ".17g", ".25f"])
    return [format(rng.uniform(-1, 3) * scale, format_spec) for _ in range(row_count)]


def write_random_dialect(rng, path, header, rows, has_decimal_comma):
    """Write `rows` in a random dialect and encoding."""
    delimiter = ";" if has_decimal_comma else rng.choice(",,\t")
    convert_case = rng.choice([str, str.upper, str.title, " {} ".format])
    trailing_cells = rng.choice([[], [], ["", ""]])
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=delimiter,
        lineterminator=rng.choice(["\n", "\r\n", "\r"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    writer.writerows(rng.choice([[], [["My table"], []]]))
    writer.writerow([*map(convert_case, header), *trailing_cells])
    for row in rows:
        if has_decimal_comma:
            row = [str(cell).replace(".", ",") for cell in row]
        writer.writerows([[*row, *trailing_cells], *rng.choice([[], [], [], [[]]])])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    path.write_bytes(text.getvalue().encode(encoding))


@pytest.mark.parametrize("seed", range(150))
def test_random_dialects(tmp_path, seed):
    rng = random.Random(seed)
    row_count = 24
    features = {
        name: make_random_column(rng, row_count)
        for name in rng.sample(COLUMN_NAMES, rng.randint(1, 5))
    }
    next(iter(features.values()))[0] = "-1.5"  # so that these are not pixels
    label_name = rng.choice(["label", "class", "target", "y", "outcome", "espèce"])
    classes = rng.choice(CLASSES)
    labels = [classes[i % len(classes)] for i in range(row_count)]
    table = (
        features
        | {label_name: labels}
        | rng.choice([{}, {"id": [f"r{i}" for i in range(row_count)]}])
    )
    orders = [rng.sample(list(table), len(table)) for _ in range(2)]
    for name, order, rows in zip(
        ["train", "test"], orders, [slice(16), slice(16, 24)], strict=True
    ):
        cells = list(zip(*(table[column][rows] for column in order), strict=True))
        write_random_dialect(
            rng, tmp_path / f"{name}.csv", order, cells, has_decimal_comma=rng.random() < 0.3
        )

    is_recognised = label_name not in ("outcome", "espèce")
    if not is_recognised:
        with pytest.raises(
            InputError, match=f"(?i)(no recognised label column.*|starts with .){label_name}"
        ):
            load(tmp_path)
    data = load(tmp_path, label=None if is_recognised else label_name)
    expected = np.array([features[name] for name in orders[0] if name in features], float).T
    actual = np.concatenate([data.train_images, data.test_images])
    np.testing.assert_array_equal(actual, expected.astype("float32"), strict=True)
    assert [*data.train_labels.tolist(), *data.test_labels.tolist()] == labels


@pytest.mark.parametrize(
    ("text", "label", "features", "labels"),
    [
        ("x,y,label\n1,10,0\n2,11,1\n", None, [[1, 10], [2, 11]], [0, 1]),
        ("x,y,label\n1,10,0\n2,11,1\n", "Y", [[1, 0], [2, 1]], [10, 11]),
        ("x,y\n5,0\n6,1\n", None, [[5], [6]], [0, 1]),
        ("5,6,cat\n7,8,dog\n9,2,cat\n", 3, [[5, 6], [7, 8], [9, 2]], ["cat", "dog", "cat"]),
        ("b,5,6\na,7,8\nb,9,2\n", None, [[5, 6], [7, 8], [9, 2]], ["b", "a", "b"]),
        ("a,is_1,is_2\n5,0,1\n6,1,0\n", "is_*", [[5], [6]], [1, 0]),
        ("a,label\n5,A\n6,a\n7,A+\n", None, [[5], [6], [7]], ["A", "a", "A+"]),
        ('a, label\n5, "cat"\n6, dog\n', None, [[5], [6]], ["cat", "dog"]),
        ("a,label\n5,True\n6,NA\n7,007\n8,True\n", None, [[5], [6], [7], [8]], TEXT_LABELS),
        ("label,a\n0,0.5\n1,0.25\n", None, [[0.5], [0.25]], [0, 1]),
        ('label,a\n0,"1,200.5"\n1,50%\n', None, [[1200.5], [0.5]], [0, 1]),
        ('label,a\n0,"1,5"\n1,"1,250"\n', None, [[1.5], [1.25]], [0, 1]),
        ("label;a\n0,0;1.200,5\n1,0;−2\n", None, [[1200.5], [-2]], [0, 1]),
    ],
)
def test_small_tables(tmp_path, text, label, features, labels):
    data = load(write_pair(tmp_path, text), label=label)
    assert data.train_images.tolist() == data.test_images.tolist() == features
    assert data.train_labels.tolist() == data.test_labels.tolist() == labels


@pytest.mark.parametrize(
    ("text", "label", "cause"),
    [
        ("age,bmi,outcome\n20,1.5,0\n", None, "columns are age, bmi, outcome"),
        ("x,y,outcome\n1,2,0\n", None, "no recognised label column"),
        ("label,class,a\n1,2,3\n", None, "more than one recognised"),
        ("label,a\n1,2\n", "kind", "no column 'kind'"),
        ('label,a\n0,950\n1,"1,200"\n', None, "line 3, column 2: '1,200' is ambiguous"),
        ("label;a\n0;950\n1;1.200\n", None, "line 3, column 2: '1.200' is ambiguous"),
        ("label,a\n0,1\n1,red\n", None, "line 3, column 2: 'red' is not a number"),
        ("label,a\n0,True\n1,False\n", None, "line 2, column 2: 'True' is not a number"),
        ("label,a\n0,1\n1,2\n0,3,4\n1,5\n", None, "line 4, has more than 2 cells"),
        ("label,a\n0,1e-60\n1,2\n", None, "line 2, column 2: .* range of float32"),
        ("label,a\n0,1\n,2\n", None, "line 3, column 1: the cell is empty"),
        ("label,a\n0,1\n1,2\nNA,3\n", None, "line 4: the label is 'NA'"),
        ("label,a\n0,1\n1.5,2\n", None, "line 3: the label is '1.5'"),
        ("label,a\nill,1\nwell,2\nIll,3\n", None, "line 4: the label 'Ill' differs from 'ill'"),
        ("label,a\nill,1\nill.,2\n", None, "line 3: the label 'ill.' differs"),
        ("label,a\nred fox,1\nred\xa0fox,2\n", None, r"line 3: the label 'red\\xa0fox'"),
        ("label,a\ncaf\xe9,1\ncafe\u0301,2\n", None, "line 3: the label 'cafe\u0301'"),
        ("id,label,a\n1,1,2\n2,0,3\nTotal,1,5\n", None, "line 4, has totals"),
        ("kind,400,410\na,1,2\na,3,4\n", None, "may be a header or an example"),
        ("y,1,2\nn,3,4\ny,5,6\n", None, "may be a header or an example"),
        ("a,p,q\n5,1,1\n", "[pq]", "line 2: one-hot"),
    ],
)
def test_invalid_tables(tmp_path, text, label, cause):
    with pytest.raises(InputError, match=cause):
        load(write_pair(tmp_path, text), label=label)


def test_rejects_different_column_names(tmp_path):
    with pytest.raises(InputError, match="only one has b, c"):
        load(write_pair(tmp_path, "label,a,b\n0,1,2\n", "label,a,c\n0,1,2\n"))


def test_rejects_different_spelling_in_test_file(tmp_path):
    with pytest.raises(InputError, match=r"test\.csv, line 2: the label 'CAT' differs from 'cat'"):
        load(write_pair(tmp_path, "label,a\ncat,1\ndog,2\n", "label,a\nCAT,1\nDOG,2\n"))


def test_both_files_share_one_scale(tmp_path):
    data = load(write_pair(tmp_path, "label,a\n0,1\n1,200\n", "label,a\n0,1\n1,0\n"))
    assert data.test_images.tolist() == [[1], [0]]


def test_reports_inferred_label_column(tmp_path, capsys):
    load(write_pair(tmp_path, "0,5\n1,6\n"))
    assert "labels are taken from column 1" in capsys.readouterr().err


def test_non_ascii_label_in_last_row(tmp_path):
    text = "label,a\n" + "tea,1\n" * 30_000 + "café,2\n"
    for encoding in "cp1252", "utf-8", "utf-16":
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        assert load(tmp_path).classes.tolist() == ["café", "tea"]


@pytest.mark.parametrize("block_bytes", [4, 8, 12, 20])
def test_character_across_blocks(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(csv_files, "_ENCODING_BLOCK_BYTES", block_bytes)
    path = tmp_path / "a.csv"
    text = "label,a\n" + "茶茶,1\nété,2\n" * 4
    for encoding in "utf-8", "utf-16":
        path.write_bytes(text.encode(encoding))
        assert load(path).classes.tolist() == ["été", "茶茶"]


def test_blocks_of_different_dtypes(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_dataset, "_CELLS_PER_BLOCK", 3)
    text = "label,a,b\n0,1,2\n1,3,4\n\n\n0,50%,6\n1,7,8\n0,9,10\n"
    dataset = load(write_pair(tmp_path, text))
    assert dataset.train_images.tolist() == [[1, 2], [3, 4], [0.5, 6], [7, 8], [9, 10]]
    with pytest.raises(InputError, match="line 9, column 3: the cell is empty"):
        load(write_pair(tmp_path, text + "1,2,\n"))


def test_label_requires_csv(tmp_path):
    (tmp_path / "a.npz").touch()
    for data in None, tmp_path:
        with pytest.raises(InputError, match="names a column of a CSV"):
            load(data, label="kind")


@pytest.mark.usefixtures("no_report")
def test_text_labels_in_results_directory(tmp_path):
    rows = [f"{i % 2 - 0.5},{1 - i % 2},{['cat', 'dog'][i % 2]}\n" for i in range(24)]
    write_pair(tmp_path, "a,b,kind\n" + "".join(rows))
    options = {"data": tmp_path, "hidden": [8], "batch_size": 4, "dropout": "off", "validation": 4}
    train(["sgd[lr=1]"], tmp_path / "o", label="kind", epochs=4, **options)
    table = train(["sgd[lr=1]"], tmp_path / "o", label="Kind", epochs=8, **options)
    assert table["epoch"].tolist() == list(range(1, 9))
    assert trained(tmp_path / "o").predict([[-0.5, 1], [0.5, 0]]).tolist() == ["cat", "dog"]

    write_pair(tmp_path, "a,b,kind\n" + "0.5,1,0\n1.5,0,1\n" * 12)
    with pytest.raises(InputError, match="labels were column kind, not column b"):
        train(["sgd[lr=1]"], tmp_path / "o", label="b", epochs=8, **options)
