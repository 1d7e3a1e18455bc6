"""Vectorised error functions and gamma functions.

They match SciPy at poles, infinities and NaN. Error bounds are in units in the last place (ULP) of
the result. Each polynomial is a series, or is fitted at first use in decimal arithmetic, which
gives the same coefficients on every machine.
"""

import decimal
import functools
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

import numpy as np

from symbolic.compiler.codegen.elementary import (
    PI_DIGITS,
    SAME_SIZE_INTEGER,
    evaluate_polynomial,
    exp,
    fabs,
    is_any_true,
    log,
    multiply_add,
    select_slow_path,
)
from symbolic.compiler.codegen.ir_builder import Value

_ERFCX_MIDPOINT = 3  # the x that maps to the middle of the domain of erfcx's polynomial
_STIRLING_THRESHOLD = 8  # Stirling's series applies where x rounds to this or more
_MAX_FACTORIAL_ARGUMENT = 170  # 171! overflows float64


def _get_term_count(x: Value, for_float32: int, for_float64: int) -> int:
    return for_float32 if x.dtype == "float32" else for_float64


def _clip_above(x: Value, limit: float) -> Value:
    """Return min(x, limit), or NaN if `x` is NaN."""
    return x.builder.minimum(limit, x)


# Error functions


def erf(x: Value) -> Value:
    """Return the error function, to within 2 ULP."""
    magnitude = _clip_above(fabs(x), 6)  # above 6 the result rounds to 1
    square = magnitude * magnitude
    coefficients = _fit_polynomial(_decimal_erf_excess, _get_term_count(x, 7, 12), 0, 1)
    small_result = multiply_add(magnitude, evaluate_polynomial(square, coefficients), magnitude)
    large_result = 1 - exp(-square) * _erfcx_nonnegative(magnitude)
    result = x.builder.select(magnitude < 1, small_result, large_result)
    return x.builder.call_intrinsic("copysign", result, x)


def erfc(x: Value) -> Value:
    """Return 1 − erf(x), to within 6 ULP even far into the tail."""
    magnitude = _clip_above(fabs(x), 30)  # above 30 the result underflows
    square, rounding_error = _square_with_error(magnitude)
    scaled = _erfcx_nonnegative(magnitude)
    tail = exp(-square) * multiply_add(scaled, -rounding_error, scaled)
    return x.builder.select(x < 0, 2 - tail, tail)


def erfcx(x: Value) -> Value:
    """Return exp(x²) erfc(x), to within 5 ULP."""
    magnitude = fabs(x)
    result = _erfcx_nonnegative(magnitude)

    def emit_reflection() -> Value:
        square, rounding_error = _square_with_error(_clip_above(magnitude, 30))  # 30 overflows
        return exp(square) * multiply_add(rounding_error, 2, 2) - result

    return select_slow_path(result, x < 0, emit_reflection)


def _erfcx_nonnegative(x: Value) -> Value:
    """Return erfcx(x) for x ≥ 0, as (½ + uP)/(½ + x). P is a polynomial in u = x/(x + 3)."""
    finite = _clip_above(x, 1e30)
    u = finite / (finite + _ERFCX_MIDPOINT)
    coefficients = _fit_polynomial(_decimal_erfcx_factor, _get_term_count(x, 11, 25), -0.5, 0.5)
    return multiply_add(u, evaluate_polynomial(u - 0.5, coefficients), 0.5) / (x + 0.5)


def _square_with_error(x: Value) -> tuple[Value, Value]:
    """Return the rounded x² and its rounding error, which an exponential would magnify."""
    low_bit_count = np.finfo(x.dtype).nmant // 2 + 1
    bits = x.convert("bitcast", SAME_SIZE_INTEGER[x.dtype])
    high = (bits & -(1 << low_bit_count)).convert("bitcast", x.dtype)
    square = x * x
    return square, multiply_add(x - high, x + high, high * high - square)


# Gamma functions


def gammaln(x: Value) -> Value:
    """Return log |Γ(x)|, to within 8 ULP.

    For x < 0 it is a difference, and the bound is in ULP of the largest of the result, 1 and
    log Γ(1 − x). As in SciPy, the result is infinite where 1/x overflows float64.
    """
    select = x.builder.select
    unreflected = _gammaln_nonnegative(select(x < 0, 1 - x, x))

    def emit_reflection() -> Value:
        sine = _sinpi_over_pi(_subtract_nearest_integer(x))
        reflected = select(sine.equals(0), np.inf, -log(fabs(sine)) - unreflected)
        return select(x.equals(-np.inf), x, reflected)

    result = select_slow_path(unreflected, x < 0, emit_reflection)
    if x.dtype == "float32":
        return result
    return select(fabs(x) <= 1 / np.finfo(x.dtype).max, np.inf, result)


def _gammaln_nonnegative(x: Value) -> Value:
    """Return log Γ(x) for x ≥ 0, from a polynomial around 2 or from Stirling's series."""
    select = x.builder.select
    is_large = x >= _STIRLING_THRESHOLD - 0.5
    z, product, _ = _reduce_gamma_range(x)
    logarithm = log(select(is_large, x, product))

    coefficients = _fit_polynomial(_decimal_gammaln_slope, _get_term_count(x, 9, 19), -0.5, 0.5)
    slope = evaluate_polynomial(z, coefficients)
    small_result = multiply_add(z, slope, select(x < 1.5, -logarithm, logarithm))

    w = 1 / x
    indices = _get_even_indices(_get_term_count(x, 2, 8))
    series = [float(_compute_bernoulli(k) / (k * (k - 1))) for k in indices]
    tail = multiply_add(w, evaluate_polynomial(w * w, series), (math.log(2 * math.pi) - 1) / 2)
    return select(is_large, multiply_add(x - 0.5, logarithm - 1, tail), small_result)


def psi(x: Value) -> Value:
    """Return the digamma function ψ(x), to within 5 ULP of the larger of 1 and the result.

    For x < 0 it is a difference, and the bound is 10 ULP of the largest of those and ψ(1 − x).
    """
    select = x.builder.select
    unreflected = _psi_nonnegative(select(x < 0, 1 - x, x))

    def emit_reflection() -> Value:
        r = _subtract_nearest_integer(x)
        cosine = _sinpi_over_pi(0.5 - fabs(r)) * math.pi
        return select(r.equals(0), np.nan, unreflected - cosine / _sinpi_over_pi(r))

    return select_slow_path(unreflected, x < 0, emit_reflection)


def _psi_nonnegative(x: Value) -> Value:
    """Return ψ(x) for x ≥ 0, from a polynomial around 2 or from Stirling's series."""
    select = x.builder.select
    is_large = x >= _STIRLING_THRESHOLD - 0.5
    z, product, derivative = _reduce_gamma_range(x)
    ratio = select(is_large, 1, derivative) / select(is_large, x, product)

    coefficients = _fit_polynomial(_decimal_psi_around_two, _get_term_count(x, 9, 19), -0.5, 0.5)
    small_result = evaluate_polynomial(z, coefficients) + select(x < 1.5, -ratio, ratio)

    series = [float(_compute_bernoulli(k) / k) for k in _get_even_indices(_get_term_count(x, 3, 9))]
    tail = multiply_add(ratio, evaluate_polynomial(ratio * ratio, series), 0.5)
    return select(is_large, multiply_add(-ratio, tail, log(x)), small_result)


def _reduce_gamma_range(x: Value) -> tuple[Value, Value, Value]:
    """Return (z, p, dp/dx), for an x ≥ 0 that is too small for Stirling's series.

    |z| ≤ ½, and Γ(x) is Γ(2 + z)/p for x < 1.5 and Γ(2 + z)p otherwise.
    """
    select = x.builder.select
    is_near_zero = x < 0.5
    z = select(is_near_zero, x, x - x.builder.call_intrinsic("floor", x + 0.5))
    product = select(is_near_zero, x * (x + 1), select(x < 1.5, x, 1))
    derivative = select(is_near_zero, x + x + 1, (x < 1.5).astype(x.dtype))
    for k in range(2, _STIRLING_THRESHOLD - 1):
        has_factor = x >= k + 0.5
        derivative = select(has_factor, multiply_add(derivative, z + k, product), derivative)
        product = select(has_factor, product * (z + k), product)
    return z, product, derivative


def trigamma(x: Value) -> Value:
    """Return the derivative of ψ, to within 8 ULP."""
    select = x.builder.select
    unreflected = _trigamma_nonnegative(select(x < 0, 1 - x, x))

    def emit_reflection() -> Value:
        inverse = 1 / _sinpi_over_pi(_subtract_nearest_integer(x))
        return select(x.equals(-np.inf), np.inf, inverse * inverse - unreflected)

    return select_slow_path(unreflected, x < 0, emit_reflection)


def _trigamma_nonnegative(x: Value) -> Value:
    """Return Σ 1/(x + k)² for x ≥ 0, as its leading terms plus an asymptotic series."""
    leading_term_count = _get_term_count(x, 3, 7)
    w = 1 / (x + leading_term_count)
    series = [float(_compute_bernoulli(k)) for k in _get_even_indices(_get_term_count(x, 4, 9))]
    total = multiply_add(w * w, multiply_add(w, evaluate_polynomial(w * w, series), 0.5), w)
    for k in reversed(range(leading_term_count)):
        total = total + 1 / ((x + k) * (x + k))
    return total


def polygamma(order: Value, x: Value) -> Value:
    """Return the derivative of ψ of integer order n, which is (−1)ⁿ⁺¹ n! ζ(n + 1, x) for n > 0.

    For n > 0 it is within 2n + 6 ULP. For x < 0 and an even n it is a difference, and the bound is
    in ULP of the nearest pole's term, n!/|x − round(x)|ⁿ⁺¹. It always computes in float64, so that
    n! overflows and ζ underflows where they do in SciPy.
    """
    select = x.builder.select
    order, x = x.builder.coerce_operands(order, x)
    n = order.astype("float64")
    zeta = _hurwitz_zeta(n, x.astype("float64"), term_count=_get_term_count(x, 4, 9))
    unsigned = (_factorial(n) * zeta).astype(x.dtype)
    result = select(order < 0, np.nan, select(_is_odd(order), unsigned, -unsigned))
    return select_slow_path(result, order.equals(0), lambda: psi(x))


def _hurwitz_zeta(n: Value, x: Value, term_count: int) -> Value:
    """Return ζ(n + 1, x) = Σ 1/(x + k)ⁿ⁺¹, for an integer n > 0.

    For x < 0 with the fractional part f, that is ζ(f) ± (ζ(1 − f) − ζ(1 − x)), with + for an odd n.
    A loop evaluates the three terms, so that the code of the sum is emitted only once.
    """
    builder = x.builder
    select = builder.select
    is_negative = x < 0
    floor = builder.call_intrinsic("floor", x)
    sign = select(_is_odd(n), builder.constant(1, x.dtype), -1)
    total = builder.create_variable(builder.constant(0, x.dtype).splat(x.width))
    with builder.for_range(0, select(is_any_true(is_negative), 3, 1)) as i:
        is_first = i.equals(0)
        is_second = i.equals(1)
        reflected = select(is_second, (floor + 1) - x, 1 - x)
        argument = select(is_negative, select(is_first, x - floor, reflected), x)
        term = _hurwitz_zeta_positive(n, argument, term_count)
        new_total = total.get() + select(is_second, sign, -sign) * term
        total.set(select(is_first, term, select(is_negative, new_total, total.get())))
    return select((x <= 0) & x.equals(floor), np.inf, total.get())


def _hurwitz_zeta_positive(n: Value, x: Value, term_count: int) -> Value:
    """Return ζ(n + 1, x) for x > 0, as `term_count` leading terms plus an Euler–Maclaurin tail."""
    builder = x.builder
    w = 1 / (x + term_count)
    series = builder.constant(0, x.dtype)
    for k in reversed(_get_even_indices(term_count)):
        coefficient = float(_compute_bernoulli(k) / math.factorial(k))
        series = multiply_add(series, ((n + k) * w) * ((n + (k + 1)) * w), coefficient)
    tail = multiply_add(w, multiply_add((n + 1) * w, series, 0.5), 1 / n)

    # The sum runs backwards, from the tail. Each term is a multiple of 1/(x + k)ⁿ.
    total = builder.create_variable(builder.constant(0, x.dtype).splat(x.width))
    with builder.for_range(0, term_count + 1) as i:
        inverse = 1 / (x + (term_count - i).astype(x.dtype))
        factor = builder.select(i.equals(0), tail, inverse)
        total.set(multiply_add(_raise_to_integer_power(inverse, n), factor, total.get()))
    return total.get()


def _raise_to_integer_power(x: Value, n: Value) -> Value:
    """Return xⁿ for an integer-valued float n ≥ 0, by repeated squaring."""
    builder = x.builder
    result = builder.create_variable(builder.select(_is_odd(n), x, 1))
    square = builder.create_variable(x)
    exponent = builder.create_variable(n)
    with builder.while_loop(lambda: is_any_true(exponent.get() > 1)):
        exponent.set(builder.call_intrinsic("floor", exponent.get() * 0.5))
        square.set(square.get() * square.get())
        is_odd = _is_odd(exponent.get())
        result.set(builder.select(is_odd, result.get() * square.get(), result.get()))
    return result.get()


def _factorial(n: Value) -> Value:
    """Return n! for an integer-valued float64 `n`."""
    builder = n.builder
    result = builder.create_variable(builder.constant(1, n.dtype).splat(n.width))
    factor = builder.create_variable(_clip_above(n, _MAX_FACTORIAL_ARGUMENT + 1))
    with builder.while_loop(lambda: is_any_true(factor.get() > 1)):
        result.set(result.get() * builder.maximum(factor.get(), 1))
        factor.set(factor.get() - 1)
    return result.get()


def _is_odd(n: Value) -> Value:
    """Return whether the integer-valued float `n` is odd."""
    half = n * 0.5
    return half.not_equals(n.builder.call_intrinsic("floor", half))


def _subtract_nearest_integer(x: Value) -> Value:
    """Return x − round(x), which is exact."""
    return x - x.builder.call_intrinsic("rint", x)


def _sinpi_over_pi(r: Value) -> Value:
    """Return sin(πr)/π for |r| ≤ ½."""
    indices = range(_get_term_count(r, 7, 11))
    series = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in indices]
    return r * evaluate_polynomial(r * r, series)


# Polynomial coefficients


def _get_even_indices(count: int) -> range:
    """Return 2, 4, ..., 2·`count`."""
    return range(2, 2 * count + 1, 2)


@functools.cache
def _compute_bernoulli(n: int) -> Fraction:
    """Return the Bernoulli number of an even index n > 0."""
    lower_terms = sum(math.comb(n + 1, k) * _compute_bernoulli(k) for k in range(2, n, 2))
    return Fraction(1, 2) - Fraction(1 + lower_terms, n + 1)


@functools.cache
def _fit_polynomial(
    function: Callable[[Decimal], Decimal], count: int, low: float, high: float
) -> tuple[float, ...]:
    """Interpolate `function` at `count` Chebyshev nodes in [`low`, `high`].

    Return the polynomial's coefficients, starting with the constant.
    """
    with decimal.localcontext(decimal.Context(prec=38)):
        # The extra 0.0001 keeps the nodes off the midpoint, where `function` may be 0/0.
        angles = [math.pi * (k + 0.5001) / count for k in range(count)]
        nodes = [Decimal(f"{low + (high - low) * math.sin(a / 2) ** 2:.9f}") for a in angles]
        coefficients = [function(node) for node in nodes]
        for order in range(1, count):  # Newton's divided differences
            for k in reversed(range(order, count)):
                difference = coefficients[k] - coefficients[k - 1]
                coefficients[k] = difference / (nodes[k] - nodes[k - order])
        for start in reversed(range(count - 1)):  # from the Newton basis to monomials
            for k in range(start, count - 1):
                coefficients[k] -= nodes[start] * coefficients[k + 1]
        return tuple(map(float, coefficients))


def _decimal_erf(x: Decimal) -> Decimal:
    """Return erf(x) for 0 ≤ x ≤ 2, from its Taylor series."""
    term = total = x
    for k in range(1, 45):
        term *= -x * x / k
        total += term / (2 * k + 1)
    return 2 * total / Decimal(PI_DIGITS).sqrt()


def _decimal_erf_excess(square: Decimal) -> Decimal:
    """Return erf(x)/x − 1, given x²."""
    x = square.sqrt()
    return _decimal_erf(x) / x - 1


def _decimal_erfcx_factor(centred_u: Decimal) -> Decimal:
    """Return the P of `_erfcx_nonnegative`, given u − ½. For x ≥ 2, use a continued fraction."""
    half = Decimal("0.5")
    u = centred_u + half
    x = _ERFCX_MIDPOINT * u / (1 - u)
    if x < 2:
        scaled = (x * x).exp() * (1 - _decimal_erf(x))
    else:
        denominator = x
        for k in range(100, 0, -1):
            denominator = x + half * k / denominator
        scaled = 1 / (denominator * Decimal(PI_DIGITS).sqrt())
    return (scaled * (x + half) - half) / u


def _decimal_gammaln_slope(z: Decimal) -> Decimal:
    """Return log Γ(2 + z)/z, from Stirling's series at 30 + z."""
    y = 30 + z
    total = (y - Decimal("0.5")) * y.ln() - y
    for k in _get_even_indices(10):
        bernoulli = _compute_bernoulli(k)
        total += bernoulli.numerator / (bernoulli.denominator * k * (k - 1) * y ** (k - 1))
    rising_factorial = math.prod(z + k for k in range(2, 30))
    return (total + (2 * Decimal(PI_DIGITS) / rising_factorial**2).ln() / 2) / z


def _decimal_psi_around_two(z: Decimal) -> Decimal:
    """Return ψ(2 + z), from Stirling's series at 30 + z."""
    y = 30 + z
    total = y.ln() - 1 / (2 * y)
    for k in _get_even_indices(10):
        bernoulli = _compute_bernoulli(k)
        total -= bernoulli.numerator / (bernoulli.denominator * k * y**k)
    return total - sum(1 / (z + k) for k in range(2, 30))
