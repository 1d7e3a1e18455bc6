"""A builder of functions in LLVM's intermediate representation (IR).

A `Value` is a scalar or a SIMD vector, and its Python operators emit instructions. Addresses are
int64 values. Numba could compile the same loops, but its type inference takes twenty times as long.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

_LLVM_TYPES = {
    "bool": "i1",
    "float32": "float",
    "float64": "double",
    **{f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
ITEMSIZE = {dtype: np.dtype(dtype).itemsize for dtype in _LLVM_TYPES}
_DTYPE_KINDS = {dtype: np.dtype(dtype).kind for dtype in _LLVM_TYPES}

type ValueLike = Value | float | np.number | np.ndarray  # a number becomes an IR constant


def get_llvm_type(dtype: str, width: int = 1) -> str:
    """Return the LLVM type of a scalar, or of a vector of `width` elements."""
    return _LLVM_TYPES[dtype] if width == 1 else f"<{width} x {_LLVM_TYPES[dtype]}>"


def _mangle_intrinsic(name: str, dtype: str, width: int) -> str:
    """Return the full name of the overload of an LLVM intrinsic for `dtype` and `width`."""
    element = f"f{8 * ITEMSIZE[dtype]}" if _DTYPE_KINDS[dtype] == "f" else _LLVM_TYPES[dtype]
    return f"llvm.{name}.{element}" if width == 1 else f"llvm.{name}.v{width}{element}"


def _define_operator(
    signed: str = "", unsigned: str = "", floating: str = "", reflected: bool = False
) -> Callable[[Value, ValueLike], Value]:
    """Return a binary operator method, given its LLVM instruction for each kind of dtype."""

    def apply(value: Value, other: ValueLike) -> Value:
        builder = value.builder
        left, right = builder.coerce_operands(value, other)
        if reflected:
            left, right = right, left
        instruction = {"f": floating, "i": signed}.get(left.kind, unsigned or signed)
        dtype = "bool" if "cmp" in instruction else left.dtype
        return builder.emit(f"{instruction} {left}, {right.name}", dtype, left.width)

    return apply


class Value:
    """An SSA value: a scalar if `width` is 1, and otherwise a vector of `width` elements.

    `//` and `%` apply to integers only, and round towards zero.
    """

    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    def __init__(self, builder: IRBuilder, name: str, dtype: str, width: int) -> None:
        self.builder = builder
        self.name = name
        self.dtype = dtype
        self.width = width
        self.kind = _DTYPE_KINDS[dtype]
        self.llvm_type = get_llvm_type(dtype, width)

    def __str__(self) -> str:
        return f"{self.llvm_type} {self.name}"

    __add__ = __radd__ = _define_operator("add", floating="fadd")
    __mul__ = __rmul__ = _define_operator("mul", floating="fmul")
    __sub__ = _define_operator("sub", floating="fsub")
    __rsub__ = _define_operator("sub", floating="fsub", reflected=True)
    __truediv__ = _define_operator(floating="fdiv")
    __rtruediv__ = _define_operator(floating="fdiv", reflected=True)
    __floordiv__ = _define_operator("sdiv", "udiv")
    __mod__ = _define_operator("srem", "urem")
    __and__ = _define_operator("and")
    __or__ = _define_operator("or")
    __xor__ = _define_operator("xor")
    __lshift__ = _define_operator("shl")
    __rshift__ = _define_operator("ashr", "lshr")
    __lt__ = _define_operator("icmp slt", "icmp ult", "fcmp olt")
    __le__ = _define_operator("icmp sle", "icmp ule", "fcmp ole")
    __gt__ = _define_operator("icmp sgt", "icmp ugt", "fcmp ogt")
    __ge__ = _define_operator("icmp sge", "icmp uge", "fcmp oge")
    equals = _define_operator("icmp eq", floating="fcmp oeq")
    not_equals = _define_operator("icmp ne", floating="fcmp une")

    def __neg__(self) -> Value:
        if self.kind == "f":
            return self.builder.emit(f"fneg {self}", self.dtype, self.width)
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def astype(self, dtype: str) -> Value:
        """Cast to `dtype`, with NumPy's semantics."""
        kind = _DTYPE_KINDS[dtype]
        if dtype == self.dtype:
            return self
        if kind == "b":
            return self.not_equals(0)
        if self.kind == "f" and kind != "f":  # through 64 bits, so that it wraps as in NumPy
            instruction = "fptoui" if dtype == "uint64" else "fptosi"
            return self.convert(instruction, "int64").freeze().astype(dtype)
        is_widening = self.kind == "b" or ITEMSIZE[dtype] > ITEMSIZE[self.dtype]
        if kind == "f":
            from_float = "fpext" if is_widening else "fptrunc"
            return self.convert({"f": from_float, "i": "sitofp"}.get(self.kind, "uitofp"), dtype)
        if _LLVM_TYPES[dtype] == _LLVM_TYPES[self.dtype]:
            return Value(self.builder, self.name, dtype, self.width)
        extension = "sext" if self.kind == "i" else "zext"
        return self.convert(extension if is_widening else "trunc", dtype)

    def convert(self, instruction: str, dtype: str) -> Value:
        """Apply an LLVM conversion `instruction`, such as "bitcast" or "fptosi"."""
        target_type = get_llvm_type(dtype, self.width)
        return self.builder.emit(f"{instruction} {self} to {target_type}", dtype, self.width)

    def freeze(self) -> Value:
        """Replace poison, which an out-of-range conversion yields, by an arbitrary fixed value."""
        return self.builder.emit(f"freeze {self}", self.dtype, self.width)

    def to_bitmask(self) -> Value:
        """Pack a boolean vector into an int64, with element 0 in the least significant bit."""
        packed = self.builder.emit(f"bitcast {self} to i{self.width}")
        return self.builder.emit(f"zext i{self.width} {packed.name} to i64")

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Return the elements at `indices` of this vector concatenated with `other`."""
        if len(indices) == 1:
            return self.builder.emit(f"extractelement {self}, i32 {indices[0]}", self.dtype)
        mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {index}' for index in indices)}>"
        instruction = f"shufflevector {self}, {other or self}, {mask}"
        return self.builder.emit(instruction, self.dtype, len(indices))

    def splat(self, width: int) -> Value:
        """Broadcast a scalar to a vector of `width` elements. Return a vector unchanged."""
        if width <= self.width:
            return self
        instruction = f"insertelement {get_llvm_type(self.dtype, width)} poison, {self}, i32 0"
        return self.builder.emit(instruction, self.dtype, width).shuffle([0] * width)

    def reduce_elements(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce a vector to a scalar, by repeatedly combining its two halves."""
        if self.width == 1:
            return self
        half = self.width // 2
        low = self.shuffle(range(half))
        high = self.shuffle(range(half, 2 * half))
        return combine(low, high).reduce_elements(combine)


class StackVariable:
    """A mutable value in a stack slot, which LLVM promotes to a register."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = initial.builder.alloca(initial.llvm_type)
        self.set(initial)

    def get(self) -> Value:
        initial = self._initial
        instruction = f"load {initial.llvm_type}, ptr {self._slot}"
        return initial.builder.emit(instruction, initial.dtype, initial.width)

    def set(self, value: ValueLike) -> None:
        builder = self._initial.builder
        _, value = builder.coerce_operands(self._initial, value)
        builder.append_line(f"store {value}, ptr {self._slot}")


class IRBuilder:
    """Builds one function, named `kernel`, which takes int64 `arguments` and returns an int64.

    A method that emits one instruction is named after it, as in LLVM's own IRBuilder.
    """

    def __init__(self, argument_count: int) -> None:
        self.arguments = [Value(self, f"%a{i}", "int64", 1) for i in range(argument_count)]
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}  # an ordered set
        self._name_counter = itertools.count()

    def get_ir(self) -> str:
        """Return the text of the LLVM module."""
        signature = f"define i64 @kernel({', '.join(map(str, self.arguments))}) nounwind {{"
        body = [*self._allocas, *self._lines, "ret i64 0"]
        return "\n".join([*self._declarations, signature, *body, "}"])

    def append_line(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, instruction: str, dtype: str = "int64", width: int = 1) -> Value:
        """Append `instruction`, and return its result."""
        name = f"%v{next(self._name_counter)}"
        self.append_line(f"{name} = {instruction}")
        return Value(self, name, dtype, width)

    # Values

    def constant(self, value: ValueLike, dtype: str = "int64") -> Value:
        """Return a number as a scalar constant of `dtype`. Return a `Value` unchanged."""
        if isinstance(value, Value):
            return value
        if _DTYPE_KINDS[dtype] == "f":
            literal = "0x" + struct.pack(">d", np.dtype(dtype).type(value)).hex()
        elif dtype == "bool":
            literal = "true" if value else "false"
        else:
            literal = str(int(value))
        return Value(self, literal, dtype, 1)

    def coerce_operands(self, *operands: ValueLike) -> list[Value]:
        """Convert numbers to the dtype of the first `Value`, and splat all to the same width."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype = values[0].dtype if values else "int64"
        width = max((value.width for value in values), default=1)
        return [self.constant(operand, dtype).splat(width) for operand in operands]

    def get_element_indices(self, width: int) -> Value:
        """Return the constant int32 vector 0, 1, ..., `width` − 1."""
        return Value(self, f"<{', '.join(f'i32 {i}' for i in range(width))}>", "int32", width)

    def select(self, condition: Value, if_true: ValueLike, if_false: ValueLike) -> Value:
        a, b = (value.splat(condition.width) for value in self.coerce_operands(if_true, if_false))
        return self.emit(f"select {condition}, {a}, {b}", a.dtype, a.width)

    def minimum(self, a: ValueLike, b: ValueLike) -> Value:
        """Return the smaller operand, or `b` if either is NaN."""
        a, b = self.coerce_operands(a, b)
        return self.select(a < b, a, b)

    def maximum(self, a: ValueLike, b: ValueLike) -> Value:
        """Return the larger operand, or `b` if either is NaN."""
        a, b = self.coerce_operands(a, b)
        return self.select(a > b, a, b)

    @property
    def array_namespace(self) -> SimpleNamespace:
        """The subset of NumPy that the random generators' arithmetic uses, for `Value`s."""

        def create_cast(dtype: str) -> Callable[[ValueLike], Value]:
            return lambda value: self.constant(value, dtype).astype(dtype)

        return SimpleNamespace(
            uint32=create_cast("uint32"), int32=create_cast("int32"), minimum=self.minimum
        )

    # Calls

    def _declare(self, signature: str) -> None:
        self._declarations[f"declare {signature}"] = None

    def call(self, name: str, *arguments: Value) -> Value:
        """Call the external function `name`, whose return type is that of its first argument."""
        first = arguments[0]
        function = f"{first.llvm_type} @{name}"
        self._declare(f"{function}({', '.join(argument.llvm_type for argument in arguments)})")
        instruction = f"call {function}({', '.join(map(str, arguments))})"
        return self.emit(instruction, first.dtype, first.width)

    def call_intrinsic(self, name: str, *arguments: Value) -> Value:
        """Call the overload of the LLVM intrinsic `name` for the type of its first argument."""
        first = arguments[0]
        return self.call(_mangle_intrinsic(name, first.dtype, first.width), *arguments)

    def call_void(self, name: str) -> None:
        """Call the external function `name`, which has no arguments and no result."""
        self._declare(f"void @{name}()")
        self.append_line(f"call void @{name}()")

    def call_indirect(self, address: Value, *arguments: Value) -> Value:
        """Call the function at `address`, which returns an int64."""
        return self.emit(f"call i64 {self._to_pointer(address)}({', '.join(map(str, arguments))})")

    # Memory

    def alloca(self, llvm_type: str) -> str:
        """Allocate a stack slot in the entry block, and return the name of its pointer."""
        name = f"%s{len(self._allocas)}"
        alignment = ", align 64" if llvm_type.startswith("[") else ""
        self._allocas.append(f"{name} = alloca {llvm_type}{alignment}")
        return name

    def allocate_stack(self, byte_count: Value | int) -> Value:
        """Return the address of `byte_count` bytes on the stack, aligned to a cache line."""
        if isinstance(byte_count, Value):
            pointer = self.emit(f"alloca i8, {byte_count}, align 64").name
        else:
            pointer = self.alloca(f"[{byte_count} x i8]")
        return self.emit(f"ptrtoint ptr {pointer} to i64")

    def create_variable(self, initial: ValueLike) -> StackVariable:
        return StackVariable(self.constant(initial))

    def _to_pointer(self, address: Value) -> str:
        return self.emit(f"inttoptr {address} to ptr").name

    def load(
        self, address: Value, dtype: str = "int64", width: int = 1, atomic: bool = False
    ) -> Value:
        if dtype == "bool":
            return self.load(address, "uint8", width).astype("bool")
        operands = f"{get_llvm_type(dtype, width)}, ptr {self._to_pointer(address)}"
        instruction = f"load atomic {operands} acquire" if atomic else f"load {operands}"
        return self.emit(f"{instruction}, align {ITEMSIZE[dtype]}", dtype, width)

    def store(self, address: Value, value: ValueLike, atomic: bool = False) -> None:
        value = self.constant(value)
        if value.kind == "b":
            value = value.astype("uint8")
        operands = f"{value}, ptr {self._to_pointer(address)}"
        instruction = f"store atomic {operands} release" if atomic else f"store {operands}"
        self.append_line(f"{instruction}, align {ITEMSIZE[value.dtype]}")

    def masked_load(self, address: Value, dtype: str, mask: Value) -> Value:
        """Load the elements where `mask` is true. The others are 0, and access no memory."""
        if dtype == "bool":
            return self.masked_load(address, "uint8", mask).astype("bool")
        vector_type = get_llvm_type(dtype, mask.width)
        function = f"{vector_type} @{_mangle_intrinsic('masked.load', dtype, mask.width)}.p0"
        self._declare(f"{function}(ptr, i32, {mask.llvm_type}, {vector_type})")
        arguments = f"ptr {self._to_pointer(address)}, i32 1, {mask}, {vector_type} zeroinitializer"
        return self.emit(f"call {function}({arguments})", dtype, mask.width)

    def masked_store(self, address: Value, value: Value, mask: Value) -> None:
        """Store the elements of `value` where `mask` is true."""
        if value.kind == "b":
            value = value.astype("uint8")
        function = f"void @{_mangle_intrinsic('masked.store', value.dtype, mask.width)}.p0"
        self._declare(f"{function}({value.llvm_type}, ptr, i32, {mask.llvm_type})")
        arguments = f"{value}, ptr {self._to_pointer(address)}, i32 1, {mask}"
        self.append_line(f"call {function}({arguments})")

    def store_prefix(self, address: Value, value: Value, count: Value) -> None:
        """Store the first `count` modulo `value.width` elements of `value`, in powers of two."""
        while value.width > 1:
            half = value.width // 2
            low = value.shuffle(range(half))
            high = value.shuffle(range(half, 2 * half))
            is_stored = (count & half).not_equals(0)
            with self.if_then(is_stored):
                self.store(address, low)
            address += (count & half) * ITEMSIZE[value.dtype]
            value = self.select(is_stored, high, low)

    def atomic_rmw(self, operation: str, address: Value, value: Value) -> Value:
        """Atomically combine `value` into the int64 at `address`, and return the old value."""
        return self.emit(f"atomicrmw {operation} ptr {self._to_pointer(address)}, {value} acq_rel")

    def prefetch(self, address: Value) -> None:
        """Prefetch the cache line at `address`, which need not be valid."""
        self._declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        pointer = self._to_pointer(address)
        self.append_line(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)")

    # Control flow

    def _create_label(self) -> str:
        return f"b{next(self._name_counter)}"

    @contextmanager
    def if_then(self, condition: Value) -> Iterator[None]:
        """Emit the body of the `with` statement under `if condition`."""
        then_label = self._create_label()
        end_label = self._create_label()
        self.append_line(f"br {condition}, label %{then_label}, label %{end_label}\n{then_label}:")
        yield
        self.append_line(f"br label %{end_label}\n{end_label}:")

    @contextmanager
    def while_loop(self, emit_condition: Callable[[], Value]) -> Iterator[None]:
        """Emit the body of the `with` statement under `while emit_condition()`."""
        test_label = self._create_label()
        self.append_line(f"br label %{test_label}\n{test_label}:")
        with self.if_then(emit_condition()):
            yield
            self.append_line(f"br label %{test_label}\n{self._create_label()}:")

    @contextmanager
    def for_range(self, start: ValueLike, stop: ValueLike, step: ValueLike = 1) -> Iterator[Value]:
        """Emit `for index in range(start, stop, step)` for `step` > 0, and yield `index`."""
        counter = self.create_variable(start)
        with self.while_loop(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)

    def ret(self, result: ValueLike = 0) -> None:
        """Return `result` from the function, and start an unreachable block."""
        self.append_line(f"ret {self.constant(result)}\n{self._create_label()}:")
