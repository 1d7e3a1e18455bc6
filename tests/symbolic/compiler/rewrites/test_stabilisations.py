"""Each stabilisation's value, gradient and Hessian product at extreme inputs, against mpmath.

A case is a formula that is written once, for a module `m` that is either PyTensor or mpmath.
"""

import functools
from types import SimpleNamespace

import mpmath
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile import Mode

from symbolic import Rop, fast_mode, jax_mode
from symbolic.compiler.rewrites import pipeline

pytestmark = pytest.mark.usefixtures(
    "fast_graph_construction", "python_default_mode", "unoptimized_jax"
)

REFERENCE_MODE = Mode(linker="py", optimizer=None)
EXTREME = [-800, -95, -50, -1e-20, 1e-20, 50, 95, 800]
TINY = [-1e-20, 1e-20]
LOGITS = [[50, 50, -50], [800, 0, 799], [-800, -801, -900]]
ROWS, LABELS = [0, 1, 2], [2, 1, 0]
TARGETS = np.float32([[1, 0, 0], [0, 0.5, 0.5], [0, 0, 1]])
DIGITS = 450  # 1 − sigmoid(800) needs 348, and a second difference needs twice the step's
STEP = "1e-30"


def wrap_mpmath(function):
    """Vectorise and memoise `function`. A finite difference changes only one of its elements."""
    return np.vectorize(functools.cache(function), otypes=[object])


def compute_exact_softmax(x, axis=-1):
    return EXACT.exp(x) / EXACT.exp(x).sum(axis, keepdims=True)


EXACT = SimpleNamespace(
    **{
        name: wrap_mpmath(getattr(mpmath, name))
        for name in ["exp", "expm1", "log", "log1p", "sqrt", "erf", "erfc", "sigmoid", "sign"]
    },
    iv=wrap_mpmath(mpmath.besseli),
    kv=wrap_mpmath(mpmath.besselk),
    softmax=compute_exact_softmax,
    det=lambda A: mpmath.det(mpmath.matrix(A.tolist())),
    switch=np.where,
)
SYMBOLIC = SimpleNamespace(
    **{name: getattr(pt, name) for name in vars(EXACT) if hasattr(pt, name)}
    | {"softmax": lambda x, axis=-1: pt.special.softmax(x, axis), "det": pt.linalg.det}
)


def compute_binary_cost(m, p):
    return -0.25 * m.log(p) - 0.75 * m.log(1 - p)


def compute_naive_softmax(m, x, axis=-1):
    return m.exp(x) / m.exp(x).sum(axis, keepdims=True)


def get_large_value(dtype):
    """Return a number whose square overflows the dtype."""
    return float(np.finfo(dtype).max) ** 0.6


def make_matrix(dtype):
    return get_large_value(dtype) * np.array([[2, 1], [1, -1]])


# For each rewrite, formulas that need it, and their inputs or a function of the dtype for those.
CASES = {
    "lift_selection": [
        (lambda m, x: m.log(1 - m.sigmoid(x)[::-1]), EXTREME),
        (lambda m, x: compute_binary_cost(m, m.sigmoid(x)[ROWS, LABELS]), LOGITS),
        (lambda m, x: compute_binary_cost(m, m.sigmoid(x).flatten()), LOGITS),
        (lambda m, x: m.log(m.exp(x[-1]) + m.exp(x)), EXTREME),
    ],
    "merge_dimshuffles": [
        (lambda m, x: compute_binary_cost(m, m.sigmoid(x)[:, None]), EXTREME),
        (lambda m, x: compute_binary_cost(m, m.sigmoid(x).T), LOGITS),
        (lambda m, x: m.log(m.exp(x[0]) + m.exp(x.T)).T, LOGITS),
        (lambda m, x: m.log(m.exp(x).sum(1)), LOGITS),
    ],
    "stabilize_complement": [
        (lambda m, x: 1 - m.sigmoid(x), EXTREME),
        (lambda m, x: 1 - m.exp(x), TINY),
        (lambda m, x: 1 - m.erf(x), [-9, 8]),
        (lambda m, x: m.erf(x) + 1, [-8, 9]),
        (lambda m, x: 1 - m.erfc(x), TINY),
    ],
    "stabilize_minus_one": [
        (lambda m, x: m.exp(x) - 1, TINY),
        (lambda m, x: -1 + m.erf(x), [8]),
        (lambda m, x: m.erfc(x) - 1, TINY),
    ],
    "stabilize_log": [
        (lambda m, x: m.log(1 + x), TINY),
        (lambda m, x: m.log(1 - x), TINY),
        (lambda m, x: m.log(m.sigmoid(x)), EXTREME),
        (lambda m, x: m.log(1 - m.sigmoid(x)), EXTREME),
        (lambda m, x: m.log(m.exp(x)), EXTREME),
        (lambda m, x: m.log(-m.expm1(x)), [-800, -40, -1e-12]),
        (lambda m, x: m.log(1 - m.exp(x)), [-800, -40, -1e-12]),
    ],
    "stabilize_log_bessel": [
        (lambda m, x: m.log(m.iv(1.5, x)), [800]),
        (lambda m, x: m.log(m.kv(1.5, x)), [800]),
    ],
    "stabilize_log1p": [
        (lambda m, x: m.log(1 + m.exp(x)), EXTREME),
        (lambda m, x: m.log1p(-m.exp(x)), [-800, -40, -1e-12]),
        (lambda m, x: m.log1p(-m.sigmoid(x)), EXTREME),
    ],
    "lift_log": [
        (lambda m, x: m.log(m.softmax(x)[ROWS, LABELS]), LOGITS),
        (lambda m, x: m.log(m.softmax(x)[:, 1]), LOGITS),
        (lambda m, x: m.log(m.softmax(x).flatten()[[2, 4, 6]]), LOGITS),
        (lambda m, x: m.log(m.exp(x).sum(1, keepdims=True)), LOGITS),
        (lambda m, x: m.log(m.exp(x).sum(0)[[2, 0]]), LOGITS),
    ],
    "stabilize_log_softmax": [
        (lambda m, x: -(TARGETS * m.log(m.softmax(x))).sum(1), LOGITS),
        (lambda m, x: m.log(m.softmax(x, axis=0))[ROWS, [0, 1, 0]], LOGITS),
    ],
    "stabilize_log_sum_exp": [
        (lambda m, x: m.log(m.exp(x).sum()), LOGITS),
        (lambda m, x: m.log(m.exp(x) + m.exp(2 * x)), [-800, -50, 1, 50, 800]),
        (lambda m, x: m.log(m.exp(x) + m.exp(x[::-1]) + m.exp(x)), EXTREME),
    ],
    "stabilize_determinant": [
        (lambda m, x: m.log(abs(m.det(x))), make_matrix),
        (lambda m, x: m.log(m.det(x[::-1])), make_matrix),
        (lambda m, x: m.sign(m.det(x / 2**60 / 2**60)) * x, [[2, 1], [1, -1]]),
    ],
    "stabilize_log_prod": [
        (
            lambda m, x: m.log(abs(x.prod())),
            lambda dtype: [get_large_value(dtype), -get_large_value(dtype)],
        ),
        (lambda m, x: m.log(m.exp(x).prod(0)), LOGITS),
    ],
    "stabilize_sign_prod": [(lambda m, x: m.log(abs(x.prod())), [-1e-6, *[1e-6] * 59])],
    "move_factor_into_switch": [
        (lambda m, x: m.switch(x > 0, m.sqrt(x), 0), [-1, -1e-9, 4]),
        (lambda m, x: m.switch(x < 0, x, -m.log(x) * m.sqrt(x)), [-1, -1e-9, 4]),
        (lambda m, x: m.switch(x > -2, m.switch(x < 2, m.sqrt(4 - x * x), 0), 0), [-3, 1, 3]),
    ],
    "cancel_common_factors": [
        (lambda m, x: m.log(m.softmax(x))[0], EXTREME),
        (lambda m, x: m.log(m.sigmoid(x)), EXTREME),
    ],
    "introduce_softmax": [
        (compute_naive_softmax, LOGITS),
        (lambda m, x: 2 * m.exp(x) / m.exp(x).sum(), LOGITS),
        (lambda m, x: m.exp(x) / (m.exp(x) + m.exp(x[::-1])), EXTREME),
        (lambda m, x: m.log(m.exp(x[0]) / (m.exp(x[0]) + m.exp(x[1]) + m.exp(x[2]))), LOGITS),
    ],
    "introduce_sigmoid": [
        (lambda m, x: m.exp(x) / (1 + m.exp(x)), EXTREME),
        (lambda m, x: m.log(m.exp(x) / (1 + m.exp(x))), EXTREME),
        (lambda m, x: compute_binary_cost(m, 1 / (1 + m.exp(-x))), EXTREME),
        (lambda m, x: -m.log(1 / (1 + m.exp(x[0, 0]))), LOGITS),
    ],
    "introduce_erfcx": [(lambda m, x: m.log(m.erfc(x)), [-30, -10, 0.5, 2, 10, 30])],
    "distribute_factor": [
        (lambda m, x: compute_binary_cost(m, m.sigmoid(x)), EXTREME),
        (lambda m, x: m.switch(TARGETS > 0, m.log(m.sigmoid(x)), m.log(1 - m.sigmoid(x))), LOGITS),
        (lambda m, x: TARGETS * m.log(m.sigmoid(x[0, 0])), LOGITS),
    ],
    "extract_softmax": [
        (lambda m, x: -(TARGETS * m.log(compute_naive_softmax(m, x))).sum(), LOGITS),
        (lambda m, x: m.log(compute_naive_softmax(m, x)[ROWS, LABELS]), LOGITS),
        (lambda m, x: m.log(compute_naive_softmax(m, x, axis=0)).T[0], np.transpose(LOGITS)),
        (lambda m, x: x[:, 0] / 2 - m.log(m.exp(x).sum(1)), LOGITS),
    ],
    "introduce_sign": [
        (lambda m, x: 4 * x / abs(-x / 2), lambda dtype: [-np.finfo(dtype).max / 2, 3])
    ],
    "divide_terms": [
        (lambda m, x: (x * m.exp(x) + 3 * m.exp(x)) / m.exp(x), [-800, -95, 1, 95, 800])
    ],
}
# It only shortens the graph. `test_rewrites.py` has its test.
WITHOUT_EFFECT_ON_VALUES = {"merge_masks"}
# JAX has no Bessel functions of fractional order.
UNSUPPORTED_IN_JAX = {"stabilize_log_bessel"}
# Both back ends get the same rewritten graph, so JAX runs in float64 only enough cases to cover
# each function that the stabilisations introduce.
FLOAT64_IN_JAX = [
    "stabilize_complement",
    "stabilize_log1p",
    "stabilize_log_softmax",
    "stabilize_determinant",
    "introduce_erfcx",
]


def get_input(point, dtype):
    return np.array(point(dtype) if callable(point) else point, dtype)


def make_direction(x):
    """Return a direction whose elements differ, and are small integers times a power of 2."""
    return (np.arange(x.size).reshape(x.shape) % 3 + 1).astype(x.dtype) * np.sign(x).clip(0.5)


def compute_weighted_sum(y):
    """Return a scalar cost that gives the elements of `y` unequal weights."""
    flat = y.flatten()
    return flat[::2].sum() + 2 * flat[1::2].sum()


@functools.cache
def compute_expected(name, index, dtype):
    """Return the exact value, and the gradient and Hessian product by central differences."""
    formula, point = CASES[name][index]
    x = get_input(point, dtype)
    with mpmath.workdps(DIGITS):
        h = mpmath.mpf(STEP)
        to_exact = wrap_mpmath(lambda number: mpmath.mpf(float(number)))
        x, v = to_exact(x), to_exact(make_direction(x))

        def compute_gradient(center):
            steps = h * np.eye(x.size, dtype=object).reshape(-1, *x.shape)
            differences = [
                compute_weighted_sum(
                    np.asarray(formula(EXACT, center + step) - formula(EXACT, center - step))
                )
                for step in steps
            ]
            return np.reshape(differences, x.shape) / (2 * h)

        after, before = compute_gradient(x + h * v), compute_gradient(x - h * v)
        results = formula(EXACT, x), (after + before) / 2, (after - before) / (2 * h)
        return [np.array(result, dtype=object).astype(float) for result in results]


def find_errors(name, dtype, compile_graph):
    """Return a description of each value, gradient or Hessian product that is wrong."""
    values = [get_input(point, dtype) for _, point in CASES[name]]
    inputs = [pt.tensor(dtype=dtype, shape=[None] * value.ndim) for value in values]
    outputs = []
    for (formula, _), x, value in zip(CASES[name], inputs, values, strict=True):
        y = formula(SYMBOLIC, x)
        gradient = pytensor.grad(compute_weighted_sum(y), x)
        outputs += [y, gradient, Rop(gradient, x, make_direction(value))]
    with np.errstate(all="ignore"):
        results = compile_graph(inputs, outputs)(*values)

    errors = []
    limits = np.finfo(dtype)
    for i, actual in enumerate(results):
        index, order = divmod(i, 3)
        expected = compute_expected(name, index, dtype)[order]
        # A derivative such as 1 − softmax(x) is a difference of terms of the order of 1.
        atol = 2 * limits.tiny if order == 0 else 30 * limits.eps
        rtol = limits.eps * (200 if order < 2 else 5000)
        if not np.allclose(actual, expected, rtol, atol):
            errors.append(f"case {index}, derivative {order}: {actual}, expected {expected}")
    return errors


def check_cases(name, dtype, mode):
    errors = find_errors(name, dtype, functools.partial(pytensor.function, mode=mode))
    assert not errors, "\n".join(errors)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_derivatives_in_fast_mode(name, dtype):
    check_cases(name, dtype, fast_mode())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float32") for name in CASES if name not in UNSUPPORTED_IN_JAX]
    + [(name, "float64") for name in FLOAT64_IN_JAX],
)
def test_derivatives_in_jax_mode(name, dtype):
    check_cases(name, dtype, jax_mode())


@pytest.mark.parametrize("name", CASES)
def test_cases_fail_without_their_rewrite(name, monkeypatch):
    def compile_graph(inputs, outputs):
        return pytensor.function(
            inputs, pipeline.rewrite_for_kernels(inputs, outputs), REFERENCE_MODE
        )

    error_count = len(find_errors(name, "float32", compile_graph))
    others = [rewrite for rewrite in pipeline.STABILIZE if rewrite.apply.__name__ != name]
    monkeypatch.setattr(pipeline, "STABILIZE", others)
    assert len(find_errors(name, "float32", compile_graph)) > error_count


def test_every_stabilisation_has_cases():
    names = {rewrite.apply.__name__ for rewrite in pipeline.STABILIZE}
    assert names == {*CASES, *WITHOUT_EFFECT_ON_VALUES}
