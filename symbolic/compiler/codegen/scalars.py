"""PyTensor's scalar Ops as IR, with NumPy's results for NaN, infinities and division by zero."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from symbolic.compiler.codegen import elementary, special
from symbolic.compiler.codegen.elementary import exp, get_libm_function, log1p
from symbolic.compiler.codegen.ir_builder import ITEMSIZE, Value

type _Emitter = Callable[..., Value]


class ScalarFunction(Protocol):
    """Emits the IR that maps one element of each input to one element of each output.

    It must be hashable, because it is part of the kernel's cache key.
    """

    def __call__(self, *inputs: Value) -> Sequence[Value]: ...

    def __hash__(self) -> int: ...


def _round(intrinsic: str, x: Value) -> Value:
    return x.builder.call_intrinsic(intrinsic, x) if x.kind == "f" else x


def _abs(x: Value) -> Value:
    return elementary.fabs(x) if x.kind == "f" else x.builder.select(x < 0, -x, x)


def _sign(x: Value) -> Value:
    builder = x.builder
    return builder.select(x > 0, builder.constant(1, x.dtype), builder.select(x < 0, -1, x))


def _maximum(a: Value, b: Value) -> Value:
    return a.builder.select((a >= b) | a.not_equals(a), a, b)


def _minimum(a: Value, b: Value) -> Value:
    return a.builder.select((a <= b) | a.not_equals(a), a, b)


def _clip(x: Value, low: Value, high: Value) -> Value:
    select = x.builder.select
    return select(x < low, low, select(x > high, high, x))


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Return Python's `divmod(a, b)`, with NumPy's results where `b` is 0."""
    select = a.builder.select
    if a.kind == "f":
        remainder = get_libm_function("fmod")(a, b)
        quotient = select(b.equals(0), a / b, _round("rint", (a - remainder) / b))
    else:  # the CPU would trap on a divisor of 0, and on INT_MIN / −1
        is_negation = b.equals(-1) & (a.kind == "i")
        divisor = select(b.equals(0) | is_negation, 1, b)
        remainder = a % divisor
        quotient = select(b.equals(0), 0, select(is_negation, -a, a // divisor))
    has_wrong_sign = ((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0))
    quotient = select(has_wrong_sign, quotient - 1, quotient)
    return quotient, select(has_wrong_sign, remainder + b, remainder)


def _power(x: Value, n: Value) -> Value:
    """Return xⁿ. As in Theano, an integer to a negative power is rounded towards zero."""
    builder = x.builder
    x, n = builder.coerce_operands(x, n)
    if x.kind == "f":
        return get_libm_function("pow")(x, n)
    result = builder.create_variable(builder.constant(1, x.dtype).splat(x.width))
    square = builder.create_variable(x)
    with builder.for_range(0, 8 * ITEMSIZE[x.dtype]) as bit:
        is_set = ((_abs(n) >> bit.astype(n.dtype)) & 1).not_equals(0)
        result.set(builder.select(is_set, result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
    return builder.select((n < 0) & _abs(x).not_equals(1), 0, result.get())


def _sigmoid(x: Value) -> Value:
    exponential = exp(-_abs(x))
    return x.builder.select(x < 0, exponential, 1) / (1 + exponential)


def _softplus(x: Value) -> Value:
    return x.builder.select(x > 0, x, 0) + log1p(exp(-_abs(x)))


def _make_variadic(for_numbers: _Emitter, for_booleans: _Emitter) -> _Emitter:
    """Return an emitter that reduces any number of inputs with the operator for their dtype."""

    def emit(*inputs: Value) -> Value:
        return functools.reduce(for_booleans if inputs[0].kind == "b" else for_numbers, inputs)

    return emit


# Each table is keyed by the name of PyTensor's Op class.
# These Ops' inputs are first cast to the output dtype.
ARITHMETIC_OPS: dict[str, _Emitter] = {
    "Add": _make_variadic(operator.add, operator.or_),
    "Mul": _make_variadic(operator.mul, operator.and_),
    "Maximum": _make_variadic(_maximum, operator.or_),
    "Minimum": _make_variadic(_minimum, operator.and_),
    "Sub": operator.sub,
    "Neg": operator.neg,
    "AND": operator.and_,
    "OR": operator.or_,
    "XOR": operator.xor,
    "Invert": operator.invert,
    "Abs": _abs,
    "Sign": _sign,
    "Sqr": lambda x: x * x,
    "Pow": _power,
    "IntDiv": lambda a, b: _divmod(a, b)[0],
    "Mod": lambda a, b: _divmod(a, b)[1],
    "Clip": _clip,
    "Identity": lambda x: x,
    "Cast": lambda x: x,
    "Second": lambda _, x: x,
    "Floor": functools.partial(_round, "floor"),
    "Ceil": functools.partial(_round, "ceil"),
    "Trunc": functools.partial(_round, "trunc"),
    "RoundHalfToEven": functools.partial(_round, "rint"),
    "RoundHalfAwayFromZero": functools.partial(_round, "round"),
}
# These Ops' inputs are also cast to the output dtype, which must be a float.
_FLOAT_OPS: dict[str, _Emitter] = {
    "TrueDiv": operator.truediv,
    "Reciprocal": lambda x: 1 / x,
    "Sqrt": lambda x: x.builder.call_intrinsic("sqrt", x),
    "Exp": exp,
    "Expm1": elementary.expm1,
    "Sin": elementary.sin,
    "Cos": elementary.cos,
    "Tanh": elementary.tanh,
    "Log": elementary.log,
    "Log1p": log1p,
    "Log1mexp": elementary.log1mexp,
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "Erf": special.erf,
    "Erfc": special.erfc,
    "Erfcx": special.erfcx,
    "Gamma": get_libm_function("tgamma"),
    "GammaLn": special.gammaln,
    "Psi": special.psi,
    "TriGamma": special.trigamma,
    "PolyGamma": special.polygamma,
    **{
        name: get_libm_function(name.lower())
        for name in ("Exp2", "Log2", "Log10", "Tan", "Sinh", "Cosh")
    },
    **{
        f"Arc{name}": get_libm_function(f"a{name.lower()}")
        for name in ("Sin", "Cos", "Tan", "Tan2", "Sinh", "Cosh", "Tanh")
    },
}
# These Ops' inputs are promoted to a common dtype.
_PREDICATE_OPS: dict[str, _Emitter] = {
    "LT": operator.lt,
    "GT": operator.gt,
    "LE": operator.le,
    "GE": operator.ge,
    "EQ": Value.equals,
    "NEQ": Value.not_equals,
    "IsNan": lambda x: x.not_equals(x),
    "IsInf": lambda x: _abs(x.astype("float64")).equals(np.inf),
}
SUPPORTED_OP_NAMES = {*ARITHMETIC_OPS, *_FLOAT_OPS, *_PREDICATE_OPS, "Switch"}


def casts_inputs_to_output_dtype(op_name: str) -> bool:
    """Return whether the scalar Op first casts its inputs to its output dtype."""
    return op_name in ARITHMETIC_OPS or op_name in _FLOAT_OPS


def has_kernel(op_name: str, dtype: str) -> bool:
    """Return whether kernels support the scalar Op with the output dtype `dtype`."""
    if (op_name, dtype) == ("Pow", "bool"):
        return False
    return dtype.startswith("float") if op_name in _FLOAT_OPS else op_name in SUPPORTED_OP_NAMES


class Primitive(NamedTuple):
    """The `ScalarFunction` of one scalar Op, given by its class name and its output dtype."""

    name: str
    dtype: str

    def __call__(self, *inputs: Value) -> list[Value]:
        name, dtype = self
        if name == "Switch":
            condition, a, b = inputs
            return [a.builder.select(condition.astype("bool"), a.astype(dtype), b.astype(dtype))]
        if name in _PREDICATE_OPS:
            common_dtype = np.result_type(*(x.dtype for x in inputs)).name
            return [_PREDICATE_OPS[name](*(x.astype(common_dtype) for x in inputs)).astype(dtype)]
        emit = ARITHMETIC_OPS.get(name) or _FLOAT_OPS[name]
        return [emit(*(x.astype(dtype) for x in inputs))]


class FusedFunction(NamedTuple):
    """A composition of `ScalarFunction`s in SSA form.

    Values are numbered from the inputs onwards. Each instruction is a function and the indices of
    its arguments, and appends its results to the values.
    """

    instructions: tuple[tuple[ScalarFunction, tuple[int, ...]], ...]
    output_indices: tuple[int, ...]

    def __call__(self, *inputs: Value) -> list[Value]:
        values = list(inputs)
        for function, argument_indices in self.instructions:
            values += function(*(values[i] for i in argument_indices))
        return [values[i] for i in self.output_indices]


def copy_values(*inputs: Value) -> Sequence[Value]:
    """Return the inputs: the `ScalarFunction` of a copy."""
    return inputs


def flush_denormals(*inputs: Value) -> list[Value]:
    """Given a state's (new, old) values, return `new`, or 0 if it has decayed to a denormal.

    Many CPUs are far slower on denormal numbers.
    """
    new, old = inputs
    threshold = new.builder.minimum(_abs(old), np.finfo(new.dtype).tiny)
    return [new.builder.select(_abs(new) < threshold, 0, new)]
