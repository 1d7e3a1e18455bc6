"""Training with an unmodified Theano listing as the update rule."""

import textwrap
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from pytensor.graph import ancestors

from reproductions.cli import descent
from reproductions.common.errors import InputError
from reproductions.data import load
from reproductions.methods.specs import parse_methods
from reproductions.problems.network import Network
from reproductions.sweep.builder import RunBuilder
from reproductions.table import read_table

IMPORTS = "import theano\nimport theano.tensor as T\n"
SCRIPT = """
from load import mnist
{}
images = mnist()
step = theano.function([], [])
print 1 / 0
"""
FORMATTERS = {
    "imports": lambda text: IMPORTS + text,
    "python 2": lambda text: text.replace("100.", "float(201 / 2)") + "print 'loaded'\n",
    "complete script": lambda text: IMPORTS + SCRIPT.format(text),
    "script with main": lambda text: (
        f"from theano.sandbox import absent\n{text}\ndef main(): theano.function(1 / 0)\nmain()"
    ),
    "star import": lambda text: "from numpy import *\n" + text,
    "pasted from html": lambda text: textwrap.indent(text, "  ").replace(" ", "\xa0"),
    "windows": lambda text: "\ufeff" + text.replace("    ", "\t").replace("\n", "\r\n"),
    "with pytensor rule": lambda text: f"import pytensor\ndef Other(): return 1 / 2\n{text}",
}


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    """A data set of 96 training images, subsampled to 7 × 7 pixels."""
    sample = load(quick=True)
    path = tmp_path_factory.mktemp("data") / "mnist.npz"
    np.savez(
        path,
        x_train=sample.train_images[:96].reshape(-1, 28, 28)[:, ::4, ::4],
        y_train=sample.train_labels[:96],
        x_test=sample.test_images[:32].reshape(-1, 28, 28)[:, ::4, ::4],
        y_test=sample.test_labels[:32],
    )
    return path


@pytest.fixture(scope="module")
def build_run(data_path):
    """A function that saves `text` next to the data, and builds a run of its CHF."""
    path = data_path.with_name("mine.py")
    network = Network(load(data_path), hidden=(8,), batch_size=16)

    def save_and_build(text):
        path.write_bytes(text.encode())
        (method,) = parse_methods([f"{path}:CHF"])
        return RunBuilder(network).build_run(method, "on", 0)

    return save_and_build


@pytest.fixture(scope="module")
def chf_run(build_run, listings):
    return build_run(listings["CHF"])


@pytest.fixture
def run_mnist(data_path, tmp_path, monkeypatch, no_report):
    """A function that runs `descent mnist` in `tmp_path`, on a small network."""
    monkeypatch.chdir(tmp_path)
    arguments = ["mnist", "--data", str(data_path), "--hidden", "8", "--batch-size", "16"]
    return lambda options: CliRunner().invoke(
        descent, [*arguments, "--out", "out", *options.split()], catch_exceptions=False
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-4)])
def test_costs_match_port(run_mnist, write, listings, trained_epochs, dtype, tolerance):
    write("mine.py", "\n".join(listings.values()))
    methods = "--method mine.py:CHF --method mine.py:RMSprop --method chf --method rmsprop"
    for epoch_count in 1, 2:
        result = run_mnist(f"{methods} --dropout on --dtype {dtype} --epochs {epoch_count}")
        assert result.exit_code == 0, result.output
    assert len(trained_epochs) == 4 * 2  # the second command resumed every run
    table = read_table(Path("out/results.csv"))
    assert list(table["method"].unique()) == ["mine.py:CHF", "mine.py:RMSprop", "chf", "rmsprop"]
    actual, expected = table[["cost", "test_accuracy"]].to_numpy().reshape(2, -1)
    assert_allclose(actual, expected, rtol=tolerance)


@pytest.mark.parametrize("format_file", FORMATTERS.values(), ids=FORMATTERS)
def test_cache_key_ignores_file_format(build_run, chf_run, listings, format_file):
    assert build_run(format_file(listings["CHF"])).key == chf_run.key


def test_theano_imported_by_sibling_module(build_run, chf_run, listings, data_path):
    data_path.with_name("theano_sibling.py").write_text(IMPORTS + listings["CHF"])
    assert build_run("from theano_sibling import CHF").graph_digest == chf_run.graph_digest


def test_preserve_float32(chf_run):
    updates = chf_run.trainer.step.updates
    variables = ancestors([value for _, value in updates])
    arrays = [v for v in variables if not all(getattr(v, "broadcastable", ()))]
    assert "float64" not in {array.dtype for array in arrays}
    assert chf_run.trainer.get_state()["x"].shape == (49 * 8 + 8 * 10,)
    mem, _ = updates[-1]
    assert mem.dtype == "float64"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("T.sum", "T.total", "theano.tensor.total is not in the table"),
        ("100.", "float(201 / 2)", "#!python2 or #!python3"),
        ("gg = mG_", "gg = mG__", "gg = mG__.dot(mG_)\nNameError"),
    ],
)
def test_error_has_line_number(run_mnist, write, listings, old, new, message):
    write("mine.py", listings["CHF"].replace(old, new))
    result = run_mnist("--method mine.py:CHF --dropout off --epochs 1")
    assert result.exit_code == 1
    assert message in result.stderr
    assert "mine.py, line" in result.stderr


def test_syntax_error(build_run):
    with pytest.raises(InputError, match="line 2"):
        build_run("def CHF(cost, x):\n    g = = 1\n")
