"""The error of the elementary functions in units in the last place (ULP), against long double."""

import functools

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_array_equal

from symbolic import fast_mode

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])


def log1mexp(x):
    return np.where(x < -1, np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


REFERENCES = {
    function.__name__: function
    for function in [np.exp, np.expm1, np.tanh, np.log, np.log1p, np.sin, np.cos, log1mexp]
}


@functools.cache
def compile_function(name, dtype):
    x = pt.vector(dtype=dtype)
    return pytensor.function([x], getattr(pt, name)(x), mode=fast_mode())


def assert_within_3_ulp(name, values):
    actual = compile_function(name, values.dtype.name)(values)
    with np.errstate(all="ignore"):
        exact = REFERENCES[name](values.astype(np.longdouble))
        rounded = exact.astype(values.dtype)
        ulp_errors = abs(actual - exact) / np.spacing(abs(rounded))
    is_finite = np.isfinite(rounded)
    assert_array_equal(actual[~is_finite], rounded[~is_finite])
    assert ulp_errors[is_finite].max() <= 3


@pytest.mark.parametrize("name", REFERENCES)
def test_accuracy_over_real_line(name, dtype):
    rng = np.random.default_rng(0)
    finfo = np.finfo(dtype)
    edge_cases = [0, 1, np.inf, np.nan, finfo.max, finfo.tiny, finfo.smallest_subnormal]
    log_uniform = 2.0 ** rng.uniform(finfo.minexp - finfo.nmant, finfo.maxexp - 1, 15_000)
    uniform = [rng.uniform(0, high, 15_000) for high in (2, 25, 0.75 * finfo.maxexp)]
    values = np.concatenate([edge_cases, log_uniform, *uniform]).astype(dtype)
    assert_within_3_ulp(name, np.concatenate([values, -values]))


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_accuracy_near_multiples_of_half_pi(name, dtype):
    large_multiples = np.random.default_rng(0).integers(2**23, size=20_000)
    angles = np.concatenate([np.arange(10_000), large_multiples]) * (np.pi / 2)
    assert_within_3_ulp(name, angles.astype(dtype))


@pytest.mark.parametrize("name", ["expm1", "sin", "cos", "log1mexp"])
def test_accuracy_of_scalar_path(name, dtype):
    for value in [-1e20, -3, -0.1, -1e-30]:
        assert_within_3_ulp(name, np.array([value], dtype))


@pytest.mark.parametrize("name", ["expm1", "sin"])
def test_preserve_sign_of_zero(name, dtype):
    zeros = np.resize(np.array([0.0, -0.0], dtype), 35)
    assert_array_equal(np.signbit(compile_function(name, dtype)(zeros)), np.signbit(zeros))
