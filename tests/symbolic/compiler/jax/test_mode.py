"""The JAX back end's values, against NumPy and against PyTensor's Python with no rewrites."""

import pickle
import subprocess
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor import grad, ifelse
from pytensor.compile import Mode
from pytensor.compile.builders import OpFromGraph
from pytensor.link.vm import VMLinker
from pytensor.tensor.signal import convolve1d
from scipy import stats

from symbolic import fast_mode, jax_mode
from symbolic.ops.roll import Roll

pytestmark = pytest.mark.usefixtures(
    "fast_graph_construction", "python_default_mode", "unoptimized_jax"
)

REFERENCE_MODE = Mode(VMLinker(use_cloop=False, c_thunks=False), optimizer=None)
x, A, n = pt.dvector("x"), pt.dmatrix("A"), pt.lscalar("n")
u, x32 = pt.vector("u", dtype="uint8"), pt.fvector("x32")
ARGUMENTS = {
    x: np.array([0.5, -1, 2, 0.25]),
    A: np.cos(np.arange(16.0)).reshape(4, 4),
    n: 2,
    u: np.array([1, 2, 3, 200], "uint8"),
    x32: np.array([0.1, 0.2, 0.3, 0.4], "float32"),
}


def evaluate_outputs(outputs, mode):
    function = pytensor.function(list(ARGUMENTS), outputs, mode, on_unused_input="ignore")
    return function(*ARGUMENTS.values())


def scan(step, *arguments, **options):
    return pytensor.scan(step, *arguments, return_updates=False, **options)


def build_two_tap_scan(**options):
    initial = {"initial": x[:3], "taps": [-3, -1]}
    return scan(lambda row, old, new: pt.tanh(old * new + row.sum()), A, initial, **options)


GRAPHS = {
    "near miss of softmax": lambda: pt.exp(A) / pt.exp(A).sum(1),
    "int32 times float32": lambda: u.astype("int32") * x32,
    "uint8 minus int8": lambda: u - np.int8(4),
    "uint8 sum": lambda: u.sum(),
    "float32 sum": lambda: x32.sum(),
    "powers": lambda: x**0 + x**3 + abs(x) ** 0.5 + x**-2.0 + u**2,
    "lengths from shapes": lambda: A.reshape((x.size // 2, -1)) + pt.arange(A.size // 2),
    "length from a branch": lambda: x[: ifelse(x.size > 3, x.size - 1, x.size)],
    "length from an argument": lambda: A.reshape((n, -1))[:, n:],
    "gradient of join": lambda: grad((pt.concatenate([x, x[1:]]) ** 3).sum(), x),
    "reshape in a branch": lambda: ifelse(n > 1, A.reshape((x.size * 4,)), A.T.flatten()),
    "masked sum": lambda: A[x > 0].sum() + A[A > 0].sum(),
    "masked write": lambda: A[x > 0].set(7) + A[A > 0].inc(1),
    "constant mask": lambda: A[:, np.array([True, False, True, False])],
    "inc with duplicates": lambda: x[u % 2].inc(x),
    "inc ignoring duplicates": lambda: x[u % 2].inc(1, ignore_duplicates=True),
    "empty index into empty axis": lambda: x[:0][u[:0]],
    "maximum with initial": lambda: pt.math.Max(axis=[0], initial=True)(x[:0]),
    "scan with taps": build_two_tap_scan,
    "last step of scan": lambda: build_two_tap_scan()[-1],
    "gradient of scan": lambda: grad(build_two_tap_scan().sum(), x),
    "gradient of truncated scan": lambda: grad(build_two_tap_scan(truncate_gradient=2)[-1], A),
    "second gradient of scan": lambda: grad((grad(build_two_tap_scan()[-1], x) ** 2).sum(), A),
    "scan of no steps": lambda: scan(lambda row, s: s + row, A[:0], x),
    "scan with n_steps argument": lambda: scan(lambda s: s @ A, None, x, n_steps=n),
    "reshape in a scan": lambda: scan(lambda row, k: row.reshape((k, -1)), A, None, x.size // 2),
    "batched solve": lambda: pt.linalg.solve(pt.stack([A, A.T]) + 3 * pt.eye(4), x, b_ndim=1),
    "batched convolution": lambda: convolve1d(A, x[:2], mode="valid"),
    "einsum": lambda: pt.einsum("ij,j,ki->k", A, x, A),
    "pad": lambda: pt.pad(A, 2, mode="reflect") + pt.pad(A, 2),
    "roll": lambda: Roll(1)(A),
    "sort": lambda: pt.sort(x) * pt.argsort(x),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_value_matches_reference(name):
    output = GRAPHS[name]()
    actual, expected = (
        evaluate_outputs(output, jax_mode()),
        evaluate_outputs(output, REFERENCE_MODE),
    )
    rtol = 1e-6 if output.dtype == "float32" else 1e-11
    assert_allclose(actual, expected, rtol=rtol, strict=True)


def test_sigmoid_of_unsigned_integers():
    actual = evaluate_outputs(1 / (1 + pt.exp(u[:3])), jax_mode())
    assert_allclose(actual, 1 / (1 + np.exp([1.0, 2, 3])), rtol=1e-6)


def log_sigmoid(z):
    return pt.log(pt.sigmoid(z))


INNER_GRAPHS = {
    "scan": lambda z: scan(log_sigmoid, z),
    "ifelse": lambda z: ifelse(n > 0, log_sigmoid(z), z),
    "OpFromGraph": lambda z: OpFromGraph([x], [log_sigmoid(x)])(z),
    "Blockwise": lambda z: pt.vectorize(OpFromGraph([x], [log_sigmoid(x)]), "(n)->(n)")(z[None])[0],
}


@pytest.mark.parametrize("name", INNER_GRAPHS)
def test_inner_graph_is_stabilized(name):
    actual = evaluate_outputs(INNER_GRAPHS[name](-4000 * abs(x)), jax_mode())
    assert_allclose(actual, [-2000, -4000, -8000, -1000])


ZERO_GRAPHS = {
    "product": lambda nan: 0 * nan,
    "product with zeros_like": lambda nan: -nan.zeros_like()[::-1] * nan,
    "quotient": lambda nan: nan.zeros_like() / nan,
    "matmul": lambda nan: pt.outer(nan, nan) @ x.zeros_like(),
    "switch": lambda nan: pt.switch(x > 0, 0, x.zeros_like()) * nan,
    "gradient of a disabled term": lambda nan: grad(0 * pt.sqrt(x * nan).sum(), x),
    "inc of zeros": lambda nan: x.zeros_like()[u % 4].inc(0) * nan,
}


@pytest.mark.parametrize("name", ZERO_GRAPHS)
@pytest.mark.parametrize("create_mode", [fast_mode, jax_mode], ids=["fast", "jax"])
def test_constant_zero_absorbs_nan(create_mode, name):
    nan = pt.sqrt(-1 - x**2)
    assert_array_equal(evaluate_outputs(ZERO_GRAPHS[name](nan), create_mode()), np.zeros(4))


def test_random_variable_advances_and_restores_its_generator():
    generator = pytensor.shared(np.random.default_rng(0))
    next_generator, sample = pt.random.normal(3, 2, x.shape, rng=generator, return_next_rng=True)
    draw = pytensor.function([x], sample, jax_mode(), [(generator, next_generator)])
    first = draw(np.zeros(10_000))
    checkpoint = generator.get_value()
    second = draw(np.zeros(10_000))
    generator.set_value(checkpoint)
    assert_array_equal(draw(np.zeros(10_000)), second)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    assert_allclose([first.mean(), first.std()], [3, 2], atol=0.1)


def test_categorical_frequencies():
    generator, probabilities = pytensor.shared(np.random.default_rng(0)), [0.1, 0.2, 0.7]
    _, sample = pt.random.categorical(probabilities, 10_000, rng=generator, return_next_rng=True)
    counts = np.bincount(evaluate_outputs(sample, jax_mode()))
    assert_allclose(counts / 10_000, probabilities, atol=0.02)


@pytest.mark.parametrize(
    ("name", "parameters", "distribution"),
    [
        ("lognormal", (0.5, 0.3), stats.lognorm(0.3, scale=np.exp(0.5))),
        ("halfnormal", (1, 2), stats.halfnorm(1, 2)),
        ("geometric", (0.3,), stats.geom(0.3)),
        ("negative_binomial", (4, 0.3), stats.nbinom(4, 0.3)),
        ("invgamma", (6, 2), stats.invgamma(6, scale=2)),
        ("gengamma", (3, 1.5, 2), stats.gengamma(2, 1.5, scale=2)),
        ("wald", (2, 5), stats.invgauss(2 / 5, scale=5)),
        ("betabinom", (9, 2, 3), stats.betabinom(9, 2, 3)),
    ],
)
def test_sample_follows_its_distribution(name, parameters, distribution):
    generator = pytensor.shared(np.random.default_rng(0))
    draw = getattr(pt.random, name)
    _, sample = draw(*parameters, size=20_000, rng=generator, return_next_rng=True)
    quartiles = distribution.ppf([0.25, 0.5, 0.75])
    frequencies = (np.asarray(evaluate_outputs(sample, jax_mode()))[:, None] <= quartiles).mean(
        axis=0
    )
    assert_allclose(frequencies, distribution.cdf(quartiles), atol=0.015)


def test_choice_without_replacement():
    generator = pytensor.shared(np.random.default_rng(0))
    _, sample = pt.random.choice(5, size=5, replace=False, rng=generator, return_next_rng=True)
    assert sorted(evaluate_outputs(sample, jax_mode()).tolist()) == [0, 1, 2, 3, 4]


def test_function_can_be_pickled():
    function = pickle.loads(pickle.dumps(pytensor.function([x, n], x[n], jax_mode())))
    assert function([1.0, 2], 1) == 2


def test_importing_symbolic_does_not_import_jax():
    script = "import sys, symbolic, symbolic.compiler.epochs; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "symbolic.compiler.epochs" in modules and "jax" not in modules
