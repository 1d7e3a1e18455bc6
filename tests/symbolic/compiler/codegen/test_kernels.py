"""The matmul and elementwise kernels against NumPy, over shapes, layouts and CPU targets."""

import os
import subprocess
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from symbolic import describe_plan, fast_mode
from symbolic.compiler.codegen import jit

TOLERANCES = {"float32": 1e-4, "float64": 1e-12}
# Lengths at and beside the multiples of the vector widths, panel sizes and tile sizes.
LENGTHS = [0, 1, 2, 3, 7, 8, 10, 15, 16, 17, 39, 40, 41, 63, 64, 65, 79, 80, 81, 96]
LENGTHS += [127, 128, 129, 161, 300, 530]
DENSITIES = [0, 0.02, 0.2, 0.5, 0.7, 0.9, 1]

for_each_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


def make_strided(matrix):
    """Return a copy of `matrix` that has a negative row stride and is contiguous on no axis."""
    return np.repeat(np.repeat(matrix[::-1], 2, axis=0), 3, axis=1)[::-2, ::3]


LAYOUTS = [np.ascontiguousarray, np.asfortranarray, make_strided]


def sample_matrix(rng, shape, density, dtype):
    return (rng.normal(size=shape) * (rng.random(shape) < density)).astype(dtype)


def list_kernels(function, *arguments):
    return [row.split()[2] for row in describe_plan(function, *arguments).splitlines()[1:]]


def compile_matmul(dtype):
    A = pt.matrix(dtype=dtype)
    B = pt.matrix(dtype=dtype)
    return pytensor.function([A, B], A @ B, mode=fast_mode())


def check_matmul(dtype, repeat_count):
    """Test each n in `LENGTHS` `repeat_count` times, with random m, k, density and layouts."""
    matmul = compile_matmul(dtype)
    rng = np.random.default_rng(0)
    for n in LENGTHS * repeat_count:
        m, k = rng.choice(LENGTHS, 2)
        A = rng.choice(LAYOUTS)(sample_matrix(rng, (m, k), rng.choice(DENSITIES), dtype))
        B = rng.choice(LAYOUTS)(sample_matrix(rng, (k, n), 1, dtype))
        C = matmul(A, B)
        assert (C.shape, C.dtype) == ((m, n), dtype)
        assert_allclose(C, A.astype(float) @ B, rtol=0, atol=TOLERANCES[dtype])


@for_each_dtype
def test_matmul_shapes_layouts_and_densities(dtype):
    assert list_kernels(compile_matmul(dtype), *np.ones((2, 9, 9), dtype)) == ["matmul"]
    check_matmul(dtype, repeat_count=8)


@for_each_dtype
def test_sparse_matmul_propagates_nan_and_infinity(dtype):
    matmul = compile_matmul(dtype)
    rng = np.random.default_rng(1)
    for nonfinite_value in [np.nan, np.inf, -np.inf] * 20:
        A = sample_matrix(rng, (20, 140), rng.choice([0, 0.1]), dtype)
        B = sample_matrix(rng, (140, 90), 1, dtype)
        operand = (A, B)[rng.integers(2)]
        operand.flat[rng.integers(operand.size)] = nonfinite_value
        with np.errstate(invalid="ignore"):
            expected = (A[:, :, None] * B).sum(axis=1)
        assert not np.isfinite(expected).all()
        actual = matmul(rng.choice(LAYOUTS)(A), rng.choice(LAYOUTS)(B))
        assert_allclose(actual, expected, atol=1e-4)


def test_matmul_shape_mismatch():
    with pytest.raises(ValueError, match="Shape mismatch"):
        compile_matmul("float64")(np.ones((20, 5)), np.ones((6, 90)))


@for_each_dtype
def test_fused_elementwise_shapes_and_layouts(dtype):
    a = pt.matrix(dtype=dtype)
    b = pt.matrix(dtype=dtype)
    decay = pt.scalar(dtype=dtype)
    state = pytensor.shared(np.zeros((1, 1), dtype))
    new_state = decay * state + pt.maximum(a, 0) * b
    outputs = [(new_state * a).sum(), new_state > 0]
    function = pytensor.function([a, b, decay], outputs, fast_mode(), {state: new_state})
    assert list_kernels(function, *np.ones((2, 1, 1), dtype), 0.5) == ["elemwise"]

    rng = np.random.default_rng(2)
    for shape in [(0, 3), (1, 1), (3, 13), (9, 9), (64, 128), (3, 2731), (211, 197)]:
        for set_layout in LAYOUTS:
            x, y, old_state = (sample_matrix(rng, shape, 0.8, dtype) for _ in range(3))
            is_fortran = set_layout is np.asfortranarray
            state.set_value(np.asfortranarray(old_state) if is_fortran else old_state)
            arguments = [set_layout(x.copy()), set_layout(y.copy())]
            total, is_positive = function(*arguments, 0.5)
            expected = 0.5 * old_state + np.maximum(x, 0) * y
            assert_array_equal(state.get_value(), expected)
            assert_array_equal(is_positive, expected > 0)
            assert_array_equal(arguments, [x, y])
            assert_allclose(total, (expected * x).sum(dtype=float), atol=10 * TOLERANCES[dtype])
    x[5, 7] = np.nan
    assert np.isnan(function(x, y, 0.5)[0])
    with pytest.raises(ValueError, match=r"\(210, 197\)"):
        function(x, y[:-1], 0.5)


@pytest.mark.skipif("+avx2" not in jit.CPU_FEATURES, reason="The CPU lacks AVX2.")
@pytest.mark.parametrize(
    ("cpu_name", "features", "vector_bytes"),
    [("haswell", "+avx,+avx2,+fma", 32), ("generic", "", 16)],
)
def test_other_cpu_target(cpu_name, features, vector_bytes):
    """The target is fixed at import, so this runs the `__main__` block in a subprocess."""
    environment = os.environ | {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": features}
    output = subprocess.check_output([sys.executable, __file__], env=environment)
    assert int(output) == vector_bytes


if __name__ == "__main__":
    for dtype in TOLERANCES:
        check_matmul(dtype, repeat_count=5)
        test_sparse_matmul_propagates_nan_and_infinity(dtype)
        test_fused_elementwise_shapes_and_layouts(dtype)
    print(jit.VECTOR_BYTES)


@pytest.mark.parametrize("shape", [(257, 3), (256, 8), (263, 15), (700, 44), (300, 10)])
def test_many_short_rows(shape):
    rng = np.random.default_rng(0)
    matrix, vector = (rng.integers(-9, 9, size).astype("float32") for size in (shape, shape[0]))
    A, x = pt.fmatrix(), pt.fvector()
    outputs = [x @ A, (A + 1).max(axis=0), x[:, None] < A]
    function = pytensor.function([A, x], outputs, fast_mode())
    expected_results = vector @ matrix, matrix.max(axis=0) + 1, vector[:, None] < matrix
    for actual, expected in zip(function(matrix, vector), expected_results, strict=True):
        assert_array_equal(actual, expected, strict=True)

    padded = pytensor.shared(np.ones((shape[0], shape[1] + 1), "float32"))
    pytensor.function([A], updates={padded: padded[:, :-1].inc(A)}, mode=fast_mode())(matrix)
    assert_array_equal(padded.get_value(), np.pad(matrix, [(0, 0), (0, 1)]) + 1)
