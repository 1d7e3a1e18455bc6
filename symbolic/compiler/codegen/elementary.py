"""Vectorised exp, log, sin and related functions. libm would process one element at a time.

Each is a Taylor series after range reduction, with an error of at most 3 units in the last place.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from symbolic.compiler.codegen.ir_builder import ITEMSIZE, Value
from symbolic.compiler.codegen.jit import VECTOR_BYTES

# log 2 = high + low. The high part has so few bits that its product with an exponent is exact.
_LOG2_HIGH = 0.693359375
_LOG2_LOW = -2.12194440054690582767878541823e-4
PI_DIGITS = "3.14159265358979323846264338327950288419716939937510582097494"
SAME_SIZE_INTEGER = {"float32": "int32", "float64": "int64"}


def get_libm_function(name: str) -> Callable[..., Value]:
    """Return a function that emits a call to libm's `name` for each element of its arguments."""

    def emit_calls(*arguments: Value) -> Value:
        builder = arguments[0].builder
        dtype = arguments[0].dtype
        symbol = f"{name}f" if dtype == "float32" else name
        values = builder.coerce_operands(*arguments)
        width = values[0].width
        if width == 1:
            return builder.call(symbol, *values)
        byte_count = width * ITEMSIZE[dtype]
        buffers = [builder.allocate_stack(byte_count) for _ in values]
        for buffer, value in zip(buffers, values, strict=True):
            builder.store(buffer, value)
        with builder.for_range(0, byte_count, ITEMSIZE[dtype]) as offset:
            result_address = buffers[0] + offset
            elements = [builder.load(buffer + offset, dtype) for buffer in buffers]
            builder.store(result_address, builder.call(symbol, *elements))
        return builder.load(buffers[0], dtype, width)

    return emit_calls


def fabs(x: Value) -> Value:
    return x.builder.call_intrinsic("fabs", x)


def multiply_add(a: Value, b: Value | float, c: Value | float) -> Value:
    """Return ab + c, as a fused multiply-add if the CPU has one."""
    return a.builder.call_intrinsic("fmuladd", *a.builder.coerce_operands(a, b, c))


def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial at `x` by Horner's rule. `coefficients` starts with the constant."""
    total = x.builder.constant(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(x, total, coefficient)
    return total


def is_any_true(mask: Value) -> Value:
    """Return whether any element of the boolean vector `mask` is true."""
    return mask.to_bitmask().not_equals(0)


def select_slow_path(fast_result: Value, mask: Value, emit_slow_path: Callable[[], Value]) -> Value:
    """Return the result of `emit_slow_path()` where `mask` is true, and `fast_result` elsewhere.

    The slow path runs only if some element of `mask` is true.
    """
    builder = fast_result.builder
    result = builder.create_variable(fast_result)
    with builder.if_then(is_any_true(mask)):
        result.set(builder.select(mask, emit_slow_path(), fast_result))
    return result.get()


def _compute_power_of_two(n: Value) -> Value:
    """Return 2ⁿ, for an integer-valued float `n` in the exponent range of normal numbers."""
    finfo = np.finfo(n.dtype)
    biased = (n + (finfo.maxexp - 1)).convert("fptosi", "int32").freeze()
    return (biased.astype(SAME_SIZE_INTEGER[n.dtype]) << finfo.nmant).convert("bitcast", n.dtype)


def _reduce_exp_range(x: Value, low: float, high: float) -> tuple[Value, Value]:
    """Clip `x` to [`low`, `high`], and return (n, m) such that exp(x) = 2ⁿ(1 + m)."""
    select = x.builder.select
    x = select(x < low, low, select(x > high, high, x))
    n = x.builder.call_intrinsic("rint", x * (1 / math.log(2)))
    r = multiply_add(n, -_LOG2_LOW, multiply_add(n, -_LOG2_HIGH, x))
    series = [1 / math.factorial(k) for k in range(2, 8 if x.dtype == "float32" else 14)]
    return n, multiply_add(r * r, evaluate_polynomial(r, series), r)


def _ldexp(y: Value, n: Value) -> Value:
    """Return y·2ⁿ, which may overflow or be denormal. The two paths are bitwise identical."""
    builder = y.builder
    if VECTOR_BYTES == 64 and (y.dtype, y.width) == ("float32", 16):
        full_mask = builder.constant(-1, "int16")
        current_rounding_mode = builder.constant(4, "int32")
        return builder.call(
            "llvm.x86.avx512.mask.scalef.ps.512", y, n, y, full_mask, current_rounding_mode
        )
    half = builder.call_intrinsic("floor", n * 0.5)
    return y * _compute_power_of_two(half) * _compute_power_of_two(n - half)


def exp(x: Value) -> Value:
    """Return eˣ. A result that would underflow is set to 0, since many CPUs underflow slowly."""
    select = x.builder.select
    finfo = np.finfo(x.dtype)
    low = 0.7 * (finfo.minexp - finfo.nmant - 2)
    n, m = _reduce_exp_range(select(x < low, 0, x), low, 0.7 * finfo.maxexp)
    return select(x < low, 0, _ldexp(m + 1, n))


def expm1(x: Value) -> Value:
    """Return exp(x) − 1. Half of the result is computed first, because 2ⁿ alone may overflow."""
    finfo = np.finfo(x.dtype)
    n, m = _reduce_exp_range(x, -40, math.log(finfo.max) + 0.1)
    scale = _compute_power_of_two(n - 1)
    half = multiply_add(scale, m, scale - 0.5)
    return x.builder.select(fabs(x) < finfo.eps / 2, x, half + half)


def tanh(x: Value) -> Value:
    """Return tanh(x), whose magnitude is |e/(e + 2)| for e = exp(−2|x|) − 1."""
    n, m = _reduce_exp_range(fabs(x) * -2, -40, 0)
    scale = _compute_power_of_two(n)
    e = multiply_add(scale, m, scale - 1)
    return x.builder.call_intrinsic("copysign", e / (e + 2), x)


def log(x: Value) -> Value:
    """Return log(x). With x = 2ⁿ(1 + f) and s = f/(2 + f), log(1 + f) = 2s + 2s³/3 + 2s⁵/5 + …"""
    select = x.builder.select
    finfo = np.finfo(x.dtype)
    integer_dtype = SAME_SIZE_INTEGER[x.dtype]
    is_denormal = x < finfo.tiny
    bits = select(is_denormal, x * 2.0**finfo.nmant, x).convert("bitcast", integer_dtype)
    exponent = (bits - int(np.array(0.5**0.5, x.dtype).view(integer_dtype))) >> finfo.nmant
    f = (bits - (exponent << finfo.nmant)).convert("bitcast", x.dtype) - 1
    n = select(is_denormal, exponent - finfo.nmant, exponent).astype("int32").astype(x.dtype)
    s = f / (f + 2)
    series = [2 / k for k in range(3, 12 if x.dtype == "float32" else 24, 2)]
    tail = s * s * evaluate_polynomial(s * s, series)
    result = multiply_add(n, _LOG2_HIGH, f - multiply_add(n, -_LOG2_LOW, s * (f - tail)))
    is_in_domain = (x > 0) & (x < np.inf)
    return select(is_in_domain, result, select(x.equals(0), -np.inf, select(x < 0, np.nan, x)))


def log1p(x: Value) -> Value:
    """Return log(1 + x), with a first-order correction for the rounding of 1 + x."""
    u = x + 1
    return log(u) + x.builder.select((u > 0) & (u < np.inf), (x - (u - 1)) / u, 0)


def log1mexp(x: Value) -> Value:
    """Return log(1 − exp(x)). Where exp(x) is small, rounding is corrected as in `log1p`."""
    select = x.builder.select
    exponential = exp(x)
    is_small = exponential < 0.5
    u = select(is_small, 1 - exponential, -expm1(x))
    return log(u) + select(is_small, ((1 - u) - exponential) / u, 0)


def sin(x: Value) -> Value:
    """Return sin(x). Angles too large for the range reduction fall back to libm."""
    is_zero = x.equals(0)  # −0 keeps its sign
    return x.builder.select(is_zero, x, _compute_sine(x, 0, get_libm_function("sin")))


def cos(x: Value) -> Value:
    """Return cos(x). Angles too large for the range reduction fall back to libm."""
    return _compute_sine(x, 1, get_libm_function("cos"))


def _compute_sine(x: Value, quadrant_shift: int, fallback: Callable[[Value], Value]) -> Value:
    """Return sin(x + `quadrant_shift`·π/2), from x = nπ/2 + r with |r| ≤ π/4.

    Where n is too large for an exact reduction, return `fallback(x)`.
    """
    builder = x.builder
    is_float32 = x.dtype == "float32"
    max_n_bits = 12 if is_float32 else 22
    n = builder.call_intrinsic("rint", x * (2 / math.pi))
    r = x
    for term in _split_half_pi(np.finfo(x.dtype).nmant + 1 - max_n_bits):
        r = multiply_add(n, -term, r)

    square = r * r
    series = [(-1) ** (k // 2) / math.factorial(k) for k in range(11 if is_float32 else 18)]
    sine = multiply_add(r * square, evaluate_polynomial(square, series[3::2]), r)
    cosine = evaluate_polynomial(square, series[0::2])

    quadrant = n.convert("fptosi", "int32").freeze() + quadrant_shift
    result = builder.select((quadrant & 1).equals(0), sine, cosine)
    result = builder.select((quadrant & 2).equals(0), result, -result)
    return select_slow_path(result, fabs(n) > 2**max_n_bits, lambda: fallback(x))


@functools.cache
def _split_half_pi(bit_count: int) -> tuple[float, ...]:
    """Return four floats that sum to π/2. The first three have `bit_count` significant bits."""
    remainder = Fraction(PI_DIGITS) / 2
    terms = []
    for _ in range(3):
        mantissa, exponent = math.frexp(remainder)
        terms.append(math.ldexp(round(mantissa * 2**bit_count), exponent - bit_count))
        remainder -= Fraction(terms[-1])
    return (*terms, float(remainder))
