"""The generator of fused elementwise kernels, which also perform copies, gathers and reductions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from symbolic.compiler.codegen.ir_builder import ITEMSIZE, StackVariable, Value
from symbolic.compiler.codegen.jit import VECTOR_BYTES
from symbolic.compiler.codegen.kernels import KernelBuilder, compile_kernel
from symbolic.compiler.codegen.scalars import ARITHMETIC_OPS, ScalarFunction

VECTOR_WIDTH = max(8, VECTOR_BYTES // 4)  # elements
_ROW_BLOCK_SIZE = 8
_PREFETCH_DISTANCE = 4096  # bytes

type _Addresses = dict[int, Value]  # by operand index


class Operand(NamedTuple):
    """The properties of an array argument on which an elementwise kernel is specialised."""

    dtype: str
    inner_stride: int | None  # along the last axis, in elements: 0, 1, or None for any other
    offsets_operand: int | None = None  # the index of the operand that holds its gather offsets
    is_scalar: bool = False  # one element is broadcast over the whole iteration space
    is_prefetched: bool = False  # it is too large for the cache
    reduction: str = ""  # for an output, the name of the scalar Op that reduces into it
    row_accumulator_dtype: str = ""  # set if each row is one complete reduction
    has_task_partials: bool = False  # each task reduces into a separate copy of it


class InnerLoop(NamedTuple):
    """The loop over the last axis: full vectors of `width` elements, then a masked remainder."""

    width: int
    has_full_vectors: bool
    has_remainder: bool
    # For reductions along the previous axis, as in a vector times a matrix. Each vector then covers
    # `_ROW_BLOCK_SIZE` rows, in order, with its partial results in registers.
    has_row_blocks: bool
    avoids_masked_stores: bool  # without AVX-512, one can take longer than a short row


def get_reduction_identity(reduction: str, dtype: str) -> np.ndarray:
    """Return the identity element of the scalar Op named `reduction`."""
    if reduction not in ("Maximum", "Minimum"):
        return np.array({"Mul": 1, "AND": -1}.get(reduction, 0)).astype(dtype)
    limits: tuple[float, float] = -np.inf, np.inf
    if dtype == "bool":
        limits = 0, 1
    elif "int" in dtype:
        limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array(max(limits) if reduction == "Minimum" else min(limits), dtype)


@compile_kernel
def build_elementwise_kernel(
    function: ScalarFunction,
    operands: tuple[Operand, ...],
    input_count: int,
    ndim: int,
    inner_loop: InnerLoop,
) -> KernelBuilder:
    """Build a kernel that applies `function` at each element of an `ndim`-dimensional space.

    The operands, named x0, x1 and so on, are the inputs, then the outputs, and then the arrays of
    gather offsets. Each task covers `chunk_size` indices of axis 0. Strides are in bytes.
    """
    emitter = _ElementwiseEmitter(function, operands, input_count, inner_loop)
    emitter.emit_kernel(ndim)
    return emitter.builder


class _ElementwiseEmitter:
    def __init__(
        self,
        function: ScalarFunction,
        operands: tuple[Operand, ...],
        input_count: int,
        inner_loop: InnerLoop,
    ) -> None:
        self.builder = KernelBuilder("elemwise")
        self.function = function
        self.operands = operands
        self.input_count = input_count
        self.inner_loop = inner_loop
        self.bounds: list[tuple[Value, Value]] = []  # (start, stop) for each axis
        self.scalars: dict[int, Value] = {}
        self.strides: dict[int, list[Value | int]] = {}

    def emit_kernel(self, ndim: int) -> None:
        """Declare the arguments, and emit the loop nest of one task."""
        builder = self.builder
        chunk_size = builder.declare_integer("chunk_size")
        lengths = [builder.declare_integer(f"length{axis}") for axis in range(ndim)]
        start = builder.task_index * chunk_size
        self.bounds.append((start, builder.minimum(start + chunk_size, lengths[0])))
        self.bounds += [(builder.constant(0), length) for length in lengths[1:]]

        addresses: _Addresses = {}
        for index, operand in enumerate(self.operands):
            name = f"x{index}"
            address = builder.declare_array(name)
            if operand.is_scalar:
                scalar = builder.load(address, operand.dtype)
                self.scalars[index] = scalar.splat(self.inner_loop.width)
                continue
            if operand.has_task_partials:
                address += builder.task_index * builder.declare_integer(f"{name}_task_stride")
            addresses[index] = address
            inner_stride = (
                builder.declare_integer(f"{name}_inner_stride")
                if operand.inner_stride is None
                else operand.inner_stride * ITEMSIZE[operand.dtype]
            )
            strides = [builder.declare_integer(f"{name}_stride{axis}") for axis in range(ndim - 1)]
            self.strides[index] = [*strides, inner_stride]
        self.emit_loop_nest(0, addresses)

    def advance_addresses(self, addresses: _Addresses, axis: int, count: Value) -> _Addresses:
        """Return `addresses`, moved by `count` elements along `axis`."""
        return {
            index: address + count * self.strides[index][axis]
            for index, address in addresses.items()
        }

    def emit_loop_nest(self, axis: int, addresses: _Addresses) -> None:
        """Emit the loops over `axis` and all later axes."""
        if axis == len(self.bounds) - 1:
            self.emit_inner_loop(addresses)
            return
        if self.inner_loop.has_row_blocks and axis == len(self.bounds) - 2:
            self.emit_row_blocks(addresses)
            return
        with self.builder.for_range(*self.bounds[axis]) as i:
            self.emit_loop_nest(axis + 1, self.advance_addresses(addresses, axis, i))

    def iterate_vectors(self, addresses: _Addresses) -> Iterator[tuple[_Addresses, Value | None]]:
        """Emit the loop over the last axis, and yield the addresses and the mask of each body."""
        builder = self.builder
        width = self.inner_loop.width
        axis = len(self.bounds) - 1
        start, stop = self.bounds[axis]
        if self.inner_loop.has_full_vectors:
            remainder_start = stop - ((stop - start) & (width - 1))
            with builder.for_range(start, remainder_start, width) as i:
                yield self.advance_addresses(addresses, axis, i), None
            start = remainder_start
        if self.inner_loop.has_remainder:
            with builder.if_then(start < stop):
                mask = builder.get_element_indices(width) < (stop - start).astype("int32")
                yield self.advance_addresses(addresses, axis, start), mask

    def load_row_invariants(self, addresses: _Addresses) -> dict[int, Value]:
        """Return the inputs that are broadcast along the last axis, by operand index."""
        invariants = dict(self.scalars)
        for index, operand in enumerate(self.operands[: self.input_count]):
            if operand.inner_stride == 0 and not operand.is_scalar:
                scalar = self.builder.load(self.resolve_address(index, addresses), operand.dtype)
                invariants[index] = scalar.splat(self.inner_loop.width)
        return invariants

    def emit_row_blocks(self, addresses: _Addresses) -> None:
        """Emit the loops over the last two axes, with the rows of a block as the innermost loop."""
        builder = self.builder
        axis = len(self.bounds) - 2
        start, stop = self.bounds[axis]
        reductions = [index for index, operand in enumerate(self.operands) if operand.reduction]
        with builder.for_range(start, stop, _ROW_BLOCK_SIZE) as block_start:
            block_stop = builder.minimum(block_start + _ROW_BLOCK_SIZE, stop)
            for columns, mask in self.iterate_vectors(addresses):
                accumulators = {
                    index: builder.create_variable(self.load_vector(index, columns, mask))
                    for index in reductions
                }
                with builder.for_range(block_start, block_stop) as row:
                    current = self.advance_addresses(columns, axis, row)
                    self.emit_vector(current, self.load_row_invariants(current), accumulators, mask)
                for index, accumulator in accumulators.items():
                    self.store_vector(index, columns, accumulator.get(), mask)

    def emit_inner_loop(self, addresses: _Addresses) -> None:
        """Emit the loop over the last axis, with invariants and accumulators in registers."""
        builder = self.builder
        invariants = self.load_row_invariants(addresses)
        accumulators: dict[int, StackVariable] = {}
        for index, operand in enumerate(self.operands):
            if operand.reduction and operand.inner_stride == 0:
                dtype = operand.row_accumulator_dtype or operand.dtype
                identity = builder.constant(get_reduction_identity(operand.reduction, dtype), dtype)
                accumulators[index] = builder.create_variable(identity.splat(self.inner_loop.width))

        for current, mask in self.iterate_vectors(addresses):
            self.emit_vector(current, invariants, accumulators, mask)

        for index, accumulator in accumulators.items():
            output = self.operands[index]
            combine = ARITHMETIC_OPS[output.reduction]
            total = accumulator.get().reduce_elements(combine)
            if not output.row_accumulator_dtype:
                total = combine(builder.load(addresses[index], output.dtype), total)
            builder.store(addresses[index], total.astype(output.dtype))

    def resolve_address(self, index: int, addresses: _Addresses) -> Value:
        """Return the address of operand `index`, plus its gather offset if it has one."""
        offsets_operand = self.operands[index].offsets_operand
        if offsets_operand is None:
            return addresses[index]
        return addresses[index] + self.builder.load(addresses[offsets_operand])

    def emit_vector(
        self,
        addresses: _Addresses,
        invariants: dict[int, Value],
        accumulators: dict[int, StackVariable],
        mask: Value | None,
    ) -> None:
        """Emit the loop body for one vector of elements.

        All inputs are loaded before any store, so that an output may alias an input.
        """
        builder = self.builder
        width = self.inner_loop.width
        inputs = [
            invariants.get(index) or self.load_vector(index, addresses, mask)
            for index in range(self.input_count)
        ]
        for index, result in enumerate(self.function(*inputs), self.input_count):
            output = self.operands[index]
            result = result.astype(output.row_accumulator_dtype or output.dtype).splat(width)
            if index in accumulators:
                previous = accumulators[index].get()
                total = ARITHMETIC_OPS[output.reduction](previous, result)
                accumulators[index].set(builder.select(mask, total, previous) if mask else total)
                continue
            if output.reduction:
                previous = self.load_vector(index, addresses, mask)
                result = ARITHMETIC_OPS[output.reduction](previous, result)
            self.store_vector(index, addresses, result, mask)

    def load_vector(self, index: int, addresses: _Addresses, mask: Value | None) -> Value:
        """Load the current vector of operand `index`, and prefetch a later one if it is large."""
        builder = self.builder
        address = self.resolve_address(index, addresses)
        dtype = self.operands[index].dtype
        if self.operands[index].is_prefetched:
            for line_offset in range(0, self.inner_loop.width * ITEMSIZE[dtype], 64):
                builder.prefetch(address + (_PREFETCH_DISTANCE + line_offset))
        if mask:
            return builder.masked_load(address, dtype, mask)
        return builder.load(address, dtype, self.inner_loop.width)

    def store_vector(
        self, index: int, addresses: _Addresses, value: Value, mask: Value | None
    ) -> None:
        address = self.resolve_address(index, addresses)
        if mask and self.inner_loop.avoids_masked_stores:
            _, row_length = self.bounds[-1]
            self.builder.store_prefix(address, value, row_length)
        elif mask:
            self.builder.masked_store(address, value, mask)
        else:
            self.builder.store(address, value)
