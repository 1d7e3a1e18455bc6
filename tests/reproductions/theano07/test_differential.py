"""Comparison of expressions with Theano 0.7.0's recorded results. See tests/data/README.md."""

import gc
import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytensor
import pytest

from reproductions.theano07.theano.names import THEANO

DATA = Path(__file__).parents[2] / "data"
RECORD_LINES = gzip.decompress((DATA / "theano07-expressions.jsonl.gz").read_bytes()).splitlines()
# Each record is [expression, {"DTYPE QUANTITY": list of [dtype, value], or an error's name}].
RECORDS = [json.loads(line) for line in RECORD_LINES]
SHARD_COUNT = 8


@pytest.fixture
def fast_graph_building():
    """Disable garbage collection and PyTensor's stack traces, which slow down graph building."""
    gc.disable()
    with pytensor.config.change_flags(traceback__limit=0):
        yield
    gc.enable()


def find_differences(expression, key, expected_outputs, actual_outputs):
    """Yield each difference between the outputs, except those that docs/theano.md lists."""
    if isinstance(actual_outputs, str):  # the name of an error
        yield actual_outputs
        return
    input_dtype, quantity = key.split()
    tolerance = 1e-9 if input_dtype == "float64" and "32" not in expression else 1e-4
    is_log_derivative = re.search("log(2|10)", expression) and quantity != "value"
    has_cast = not input_dtype.startswith("float") or "astype" in expression
    for (expected_dtype, expected), (dtype, actual) in zip(
        expected_outputs, actual_outputs, strict=True
    ):
        expected, actual = np.array(expected, float), np.array(actual, float)
        if actual.shape != expected.shape:
            yield f"shape {actual.shape}, expected {expected.shape}"
            continue
        is_close = np.isclose(actual, expected, tolerance, tolerance, equal_nan=True)
        if quantity != "value":
            is_close |= np.isnan(expected)  # Theano multiplied 0 by infinity
        if not is_close.all():
            yield f"{actual[~is_close]}, expected {expected[~is_close]}"
        may_differ = (quantity == "Rop" and has_cast) or (is_log_derivative and dtype == "float32")
        if dtype != expected_dtype and not may_differ:
            yield f"{dtype}, expected {expected_dtype}"


def compare_results(expression, expected_results, actual_results):
    """Yield each difference for the dtypes and quantities that Theano could compute."""
    keys = [key for key, outputs in expected_results.items() if isinstance(outputs, list)]
    assert keys, f"Theano evaluated {expression} for no dtype."
    for key in keys:
        input_dtype, quantity = key.split()
        actual = actual_results.get(key, "no value")
        if quantity != "value" and "int" in expected_results[f"{input_dtype} value"][0][0]:
            # An integer expression has a zero derivative, but a few Ops raise TypeError instead.
            values = [] if actual == "TypeError" else [value for _, value in actual]
            assert not np.nan_to_num(values).any(), expression
            continue
        for difference in find_differences(expression, key, expected_results[key], actual):
            yield f"{expression}, {key}: {difference}"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from folding constants such as 1/0
@pytest.mark.parametrize("shard", range(SHARD_COUNT))
def test_value_dtype_gradient_and_rop(run, fast_graph_building, shard):
    script = (DATA / "recorder/expressions.py").read_text()
    result = run("theano", script, str(shard), str(SHARD_COUNT))
    assert result.exit_code == 0, result.stderr
    differences = []
    records = RECORDS[shard::SHARD_COUNT]
    for (expression, expected), line in zip(records, result.stdout.splitlines(), strict=True):
        actual_expression, actual = json.loads(line)
        assert actual_expression == expression, "The expressions have changed: record them again."
        differences += compare_results(expression, expected, actual)
    assert not differences, "\n".join(differences)


def test_records_cover_every_name():
    texts = [expression for expression, _ in RECORDS]
    for path in DATA.glob("theano_scripts/*.txt"):
        texts += [path.read_text(), path.with_suffix(".py").read_text()]
    identifiers = set(re.findall(r"\w+", " ".join(texts)))
    assert {name.rpartition(".")[2] for name in THEANO} - identifiers == set()
