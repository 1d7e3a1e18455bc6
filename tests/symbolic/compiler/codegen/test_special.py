"""The error of the special functions in units in the last place (ULP), against SciPy."""

import functools

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from symbolic import fast_mode
from symbolic.compiler.codegen.scalars import has_kernel

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])

SCIPY_ULP_ERROR = {"float32": 0, "float64": 8}


def compute_erfc(x):
    """Return erfc(x). SciPy's rounds x², which costs hundreds of ULP in the tail."""
    tail = special.erfcx(x) * np.exp(-(x.astype(np.longdouble) ** 2))
    return np.where(x > 1, tail, special.erfc(x))


def compute_erfcx(x):
    """Return erfcx(x). SciPy's also rounds x², for a negative x."""
    reflected = 2 * np.exp(x.astype(np.longdouble) ** 2) - special.erfcx(-x)
    return np.where(x < 0, reflected, special.erfcx(x))


def compute_psi(x):
    """Return ψ(x). Just above a pole, SciPy's loses digits in its tangent."""
    distance_to_pole = x - np.rint(x)
    reflected = special.psi(1 - x) - np.pi / np.tan(np.pi * distance_to_pole)
    return np.where((x < 0) & (distance_to_pole != 0), reflected, special.psi(x))


# Each function's reference implementation, and its error bound in ULP.
FUNCTIONS = {
    "erf": (special.erf, 2),
    "erfc": (compute_erfc, 6),
    "erfcx": (compute_erfcx, 5),
    "gamma": (special.gamma, 10),
    "gammaln": (special.gammaln, 8),
    "psi": (compute_psi, 10),
    "tri_gamma": (functools.partial(special.polygamma, 1), 8),
}


@functools.cache
def compile_function(name, dtype):
    x = pt.vector(dtype=dtype)
    return pytensor.function([x], getattr(pt, name)(x), mode=fast_mode())


@functools.cache
def compile_polygamma(dtype):
    n = pt.lvector()
    x = pt.vector(dtype=dtype)
    return pytensor.function([n, x], pt.polygamma(n, x), mode=fast_mode())


def get_edge_cases(dtype):
    finfo = np.finfo(dtype)
    magnitudes = [0, finfo.smallest_subnormal, finfo.tiny, 0.5, 1, 1.5, 2, 3, 7.5, 1e20]
    magnitudes += [finfo.max, np.inf]
    return np.array([*magnitudes, *(-x for x in magnitudes), np.nan], dtype)


def sample_arguments(dtype):
    """Return test arguments. Negative ones are moderate, since SciPy's ζ takes O(|x|) steps."""
    rng = np.random.default_rng(0)
    finfo = np.finfo(dtype)
    log_uniform = 2.0 ** rng.uniform(finfo.minexp, finfo.maxexp - 1, 2000)
    uniform = [rng.uniform(0, high, 3000) for high in (1, 3, 10, 30)]
    breakpoints = np.arange(0.5, 9, 0.5, dtype=dtype)
    neighbours = [np.nextafter(breakpoints, target) for target in np.array([0, 9], dtype)]
    moderate = np.concatenate([*uniform, log_uniform[log_uniform < 1000], breakpoints, *neighbours])
    return np.concatenate([get_edge_cases(dtype), log_uniform, moderate, -moderate]).astype(dtype)


def assert_within_ulp(max_ulp, actual, exact, min_scale=0):
    """Assert an error of at most `max_ulp` ULP of the larger of |`exact`| and `min_scale`."""
    rounded = exact.astype(actual.dtype)
    is_finite = np.isfinite(rounded)
    assert_array_equal(actual[~is_finite], rounded[~is_finite])
    scale = np.fmax(abs(exact), min_scale).astype(actual.dtype)
    ulp = np.spacing(np.minimum(scale, np.finfo(actual.dtype).max / 2))
    ulp_errors = abs(actual - exact) / ulp
    assert ulp_errors[is_finite].max() <= max_ulp + SCIPY_ULP_ERROR[actual.dtype.name]


@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_accuracy_over_real_line(name, dtype):
    reference, max_ulp = FUNCTIONS[name]
    values = sample_arguments(dtype)
    x = values.astype("float64")
    min_scale = 0
    if name in ("gammaln", "psi"):
        min_scale = np.where(x < 0, np.fmax(reference(1 - x), 1), 1)
    assert_within_ulp(max_ulp, compile_function(name, dtype)(values), reference(x), min_scale)


@pytest.mark.parametrize("root", [1, 2])
def test_gammaln_relative_accuracy_near_root(root, dtype):
    distances = 2.0 ** np.random.default_rng(0).uniform(-20, -3, 200)
    values = (root + np.concatenate([[0], distances, -distances])).astype(dtype)
    z = values.astype("float64") - root
    series = sum((-z) ** k * special.zeta(k) / k for k in range(25, 1, -1))
    exact = series - np.euler_gamma * z + (np.log1p(z) if root == 2 else 0)
    assert_within_ulp(8, compile_function("gammaln", dtype)(values), exact)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 9, 20])
@np.errstate(all="ignore")
def test_polygamma_accuracy_over_real_line(n, dtype):
    values = sample_arguments(dtype)
    x = values.astype("float64")
    nearest_pole_term = special.factorial(n) / abs(x - np.rint(x)) ** (n + 1)
    underflow_threshold = special.factorial(n) * np.finfo("float64").tiny
    min_scale = np.where(x < 0, nearest_pole_term, underflow_threshold)
    actual = compile_polygamma(dtype)(np.full(len(x), n), values)
    assert_within_ulp(2 * n + 6, actual, special.polygamma(n, x), min_scale)


@np.errstate(all="ignore")
def test_polygamma_with_mixed_orders_in_one_vector(dtype):
    orders = [-1, 0, 1, 2, 5, 30, 170, 171, 1000]
    n, x = (grid.ravel() for grid in np.meshgrid(orders, [-3, -1.25, 0, 0.75, 4, np.inf, np.nan]))
    expected = special.polygamma(n, x).astype(dtype)
    actual = compile_polygamma(dtype)(n, x.astype(dtype))
    assert_allclose(actual, expected, rtol=200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", [*FUNCTIONS, "polygamma"])
def test_scalar_path_matches_vector_path(name, dtype):
    def evaluate_function(x):
        if name == "polygamma":
            return compile_polygamma(dtype)(np.full(len(x), 2), x)
        return compile_function(name, dtype)(x)

    values = np.concatenate([get_edge_cases(dtype), np.linspace(-9, 9, 39, dtype=dtype)])
    scalar_results = np.concatenate([evaluate_function(value) for value in values[:, None]])
    assert_array_equal(scalar_results, evaluate_function(values))


def test_gammaln_derivatives_have_kernels(dtype):
    x = pt.vector(dtype=dtype)
    values = np.linspace(0.1, 20, 37, dtype=dtype)
    derivative = pt.gammaln(x)
    for n in range(4):
        derivative = pytensor.grad(derivative.sum(), x)
        actual = pytensor.function([x], derivative, mode=fast_mode())(values)
        exact = special.polygamma(n, values.astype("float64"))
        assert_within_ulp(12, actual, exact, min_scale=int(n == 0))
    for op in (ps.gammaln, ps.psi, ps.tri_gamma):
        assert has_kernel(type(op).__name__, dtype)
    assert has_kernel("PolyGamma", dtype)
