"""Comparison of each function's signature with Theano 0.7.0's. See tests/data/README.md."""

import ast
import functools
from inspect import Parameter, signature
from pathlib import Path

import pytest
from pytensor.tensor import TensorVariable

from reproductions.theano07.theano.modules import resolve
from reproductions.theano07.theano.names import THEANO
from reproductions.theano07.theano.variables import THEANO_METHODS

RECORD = (Path(__file__).parents[2] / "data/theano07-signatures.txt").read_text()
SIGNATURES = {name: parameters for name, *parameters in map(str.split, RECORD.splitlines())}

# Calling one of these methods raises an error that names it.
UNSUPPORTED_METHODS = {
    *("get_substream_rstates", "inc_rstate", "n_streams", "pretty_return"),
    *("choice", "gen", "shuffle_row_elements", "get_scalar_constant_value"),
}
ALLOWED_DIFFERENCES = {
    "dot: no l",  # `theano.dot` forwards these two keywords to PyTensor's `dot`
    "dot: no r",
    "sort: kind=None, not 'quicksort'",  # equivalent
    "poisson: lam=1.0, not None",  # Theano failed with its default
    f"Variable: owner={Parameter.empty!r}, not None",  # scripts use this class only in isinstance
}
# Scripts use these classes in `isinstance`. They have Theano's keywords in a different order.
REORDERED_SIGNATURES = {"SharedVariable", "TensorSharedVariable"}


def get_parameters(name):
    """Return the parameters of the emulation of Theano's `name`, or None if there is none."""
    class_name, _, method = name.rpartition(".")
    if name in THEANO:
        function = resolve(THEANO[name])
        if isinstance(function, type) and issubclass(function, dict):
            return list(signature(lambda *args, **kwargs: None).parameters.values())
        return list(signature(function).parameters.values())
    if class_name.endswith("TensorVariable"):
        function = THEANO_METHODS.get(method) or getattr(TensorVariable, method, None)
        function = function.args[0] if isinstance(function, functools.partial) else function
    else:
        function = getattr(resolve(THEANO[class_name]), method, None)
    return function and list(signature(function).parameters.values())[1:]


def find_differences(name, expected_parameters):
    """Yield each way in which the signature of `name` differs from the recorded one."""
    basename = name.rpartition(".")[2]
    parameters = get_parameters(name)
    if (parameters is None) != (basename in UNSUPPORTED_METHODS):
        yield "missing" if parameters is None else "listed in UNSUPPORTED_METHODS"
    if parameters is None:
        return
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    defaults = {p.name: p.default for p in parameters}
    kinds = {p.kind for p in parameters}
    for index, expected in enumerate(expected_parameters):
        keyword, _, default = expected.partition("=")
        if keyword.startswith("*"):
            kind = Parameter.VAR_KEYWORD if keyword.startswith("**") else Parameter.VAR_POSITIONAL
            if kind not in kinds:
                yield f"no {keyword}"
        elif keyword not in defaults:
            yield f"no {keyword}"
        elif positional[index : index + 1] != [keyword] and basename not in REORDERED_SIGNATURES:
            yield f"{keyword} is not at index {index}"
        elif default not in ("", "...") and defaults[keyword] != ast.literal_eval(default):
            yield f"{keyword}={defaults[keyword]!r}, not {default}"


def test_signatures_match_theano():
    differences = {
        f"{name.rpartition('.')[2]}: {difference}"
        for name, parameters in SIGNATURES.items()
        if not name.endswith("TensorVariable.choose")  # it failed in Theano for any arguments
        for difference in find_differences(name, parameters)
    }
    assert differences - ALLOWED_DIFFERENCES == set()


@pytest.mark.parametrize(
    ("call", "keyword"),
    [
        ("theano.In(x, value=1., update=x + 1)", "update"),
        ("theano.In(x, shared=True)", "shared"),
        ("theano.Param(x, 1., implicit=True)", "implicit"),
        ("T.TensorType('float32', (), sparse_grad=True)", "sparse_grad"),
        ("T.nnet.conv2d(x, x, imshp_logical=(1, 4, 4))", "imshp_logical"),
    ],
)
def test_unsupported_keyword(run, call, keyword):
    result = run("theano", f"import theano, theano.tensor as T\nx = T.scalar()\n{call}")
    assert result.exit_code == 1
    assert f"does not support `{keyword}`" in result.stderr
