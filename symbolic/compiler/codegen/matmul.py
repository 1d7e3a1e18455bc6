"""The generators of the matmul kernels, C = A·B, for A of shape (m, k) and B of shape (k, n).

A task computes one tile of C: a chunk of rows by a few vector registers of columns. It packs 64
rows of B's columns at a time into a panel that stays in the L1 cache, and applies one of two
microkernels, whose results are bitwise identical:

- Sparse. Most pixels, ReLU activations and their gradients are zero, so a bitmask marks the
  nonzero elements of A. Each of those adds a multiple of one panel row to one row of C.
- Dense, where too few elements are zero. Several rows of A reuse each load from the panel.

A vector or a group of rows that would cross the edge of the matrix is moved back to end at the
edge. Where two then overlap, both write the same values.
"""

from typing import NamedTuple

from symbolic.compiler.codegen.ir_builder import ITEMSIZE, StackVariable, Value
from symbolic.compiler.codegen.jit import VECTOR_REGISTER_COUNT
from symbolic.compiler.codegen.kernels import KernelBuilder, compile_kernel

PANEL_DEPTH = 64  # the rows in a panel, and the bits in a mask
MAX_TILE_ROWS = 256  # limits the partial sums that a task keeps on the stack
TRANSPOSE_BLOCK_SIZE = 8  # a column-major B is transposed in square blocks of up to this size
MASK_VECTOR_WIDTH = 16

type _Accumulators = list[list[StackVariable]]  # by row of C, and then by vector


class PanelLayout(NamedTuple):
    """The layout of one row of a packed panel of B, and the dense microkernel's register tile."""

    dtype: str
    vector_width: int  # in elements
    vector_count: int
    dense_vector_count: int  # the vectors that the dense microkernel processes at once

    @property
    def dense_row_count(self) -> int:
        """The rows that the dense microkernel processes at once, as limited by the registers."""
        free_register_count = VECTOR_REGISTER_COUNT - self.dense_vector_count - 1
        return min(8, free_register_count // self.dense_vector_count)

    @property
    def column_count(self) -> int:
        return self.vector_count * self.vector_width

    @property
    def vector_bytes(self) -> int:
        return self.vector_width * ITEMSIZE[self.dtype]

    @property
    def row_bytes(self) -> int:
        return self.vector_count * self.vector_bytes


@compile_kernel
def build_mask_kernel(dtype: str, is_column_major: bool) -> KernelBuilder:
    """Build the kernel that sets bit b of masks[block, i] where A[i, 64·block + b] is nonzero.

    Each task covers `chunk_size` rows of A. `stride` is A's non-contiguous stride, in bytes.
    """
    builder = KernelBuilder("mask")
    itemsize = ITEMSIZE[dtype]
    width = MASK_VECTOR_WIDTH
    A, masks = map(builder.declare_array, ("A", "masks"))
    m, k, stride, chunk_size = map(builder.declare_integer, ("m", "k", "stride", "chunk_size"))
    row_start = builder.task_index * chunk_size
    with builder.for_range(0, k, PANEL_DEPTH) as block_start:
        block_masks = masks + block_start // PANEL_DEPTH * m * 8
        bit_count = builder.minimum(PANEL_DEPTH, k - block_start)
        row_stop = builder.minimum(row_start + chunk_size, m)
        with builder.for_range(row_start, row_stop, width if is_column_major else 1) as i:
            if is_column_major:
                i = builder.minimum(i, m - width)
                mask = builder.create_variable(builder.constant(0).splat(width))
                with builder.for_range(0, bit_count) as bit:
                    address = A + (block_start + bit) * stride + i * itemsize
                    column = builder.load(address, dtype, width)
                    with_bit = mask.get() | (builder.constant(1) << bit)
                    mask.set(builder.select(column.not_equals(0), with_bit, mask.get()))
            else:
                mask = builder.create_variable(0)
                with builder.for_range(0, bit_count, width) as bit:
                    start = builder.minimum(bit, bit_count - width)
                    address = A + i * stride + (block_start + start) * itemsize
                    row = builder.load(address, dtype, width)
                    mask.set(mask.get() | (row.not_equals(0).to_bitmask() >> (bit - start) << bit))
            builder.store(block_masks + i * 8, mask.get())
    return builder


@compile_kernel
def build_matmul_kernel(
    layout: PanelLayout, is_b_column_major: bool, has_masks: bool
) -> KernelBuilder:
    """Build the kernel of a batched matmul. Strides are in bytes.

    B is contiguous along one of its last two axes. With split-K, C holds one partial result for
    each chunk of the k axis. From fastest to slowest, the task index enumerates column panels, row
    chunks, k chunks, the inner batch axis and the outer batch axis.
    """
    emitter = _MatmulEmitter(layout)
    emitter.emit_kernel(is_b_column_major, has_masks)
    return emitter.builder


class _MatmulEmitter:
    # These describe the current block of the k axis, and are set by `emit_kernel`.
    block_start: Value
    block_depth: Value
    a_block: Value

    def __init__(self, layout: PanelLayout) -> None:
        """Declare the arguments, and compute the task's tile from its index."""
        self.builder = builder = KernelBuilder("matmul")
        self.layout = layout
        self.itemsize = ITEMSIZE[layout.dtype]
        A, B, C, masks = map(builder.declare_array, ("A", "B", "C", "masks"))
        self.m, k, self.n = map(builder.declare_integer, ("m", "k", "n"))
        self.a_row_stride = builder.declare_integer("A_row_stride")
        self.a_column_stride = builder.declare_integer("A_column_stride")
        self.b_stride = builder.declare_integer("B_stride")
        self.max_sparse_percent = builder.declare_integer("max_sparse_percent")
        row_chunk_size = builder.declare_integer("row_chunk_size")
        k_chunk_size = builder.declare_integer("k_chunk_size")

        quotient = builder.task_index
        coordinates = []
        for name in "panel_count", "row_chunk_count", "k_chunk_count", "inner_batch_size":
            count = builder.declare_integer(name)
            coordinates.append(quotient % count)
            quotient //= count
        panel_index, row_chunk, k_chunk, inner_index = coordinates
        outer_index = quotient

        def select_matrix(name: str, address: Value) -> Value:
            address += outer_index * builder.declare_integer(f"{name}_outer_stride")
            return address + inner_index * builder.declare_integer(f"{name}_inner_stride")

        A = select_matrix("A", A)
        self.B = select_matrix("B", B)
        C = select_matrix("C", C)

        row_start = row_chunk * row_chunk_size
        self.column_start = panel_index * layout.column_count
        self.row_count = builder.minimum(row_chunk_size, self.m - row_start)
        self.k_start = k_chunk * k_chunk_size
        self.k_stop = builder.minimum((k_chunk + 1) * k_chunk_size, k)
        self.A = A + row_start * self.a_row_stride
        self.masks = masks + row_start * 8
        self.C = C + (k_chunk * self.m + row_start) * self.n * self.itemsize

        padding = TRANSPOSE_BLOCK_SIZE * layout.row_bytes  # see `pack_column_major_panel`
        self.panel = builder.allocate_stack(padding + PANEL_DEPTH * layout.row_bytes) + padding
        self.partial_sums = builder.allocate_stack(MAX_TILE_ROWS * layout.row_bytes)
        self.zero = builder.constant(0, layout.dtype).splat(layout.vector_width)

    def emit_kernel(self, is_b_column_major: bool, has_masks: bool) -> None:
        """Emit the loop over blocks of the k axis: pack a panel, then run a microkernel."""
        builder = self.builder
        with builder.for_range(self.k_start, self.k_stop, PANEL_DEPTH) as block_start:
            self.block_start = block_start
            self.block_depth = builder.minimum(PANEL_DEPTH, self.k_stop - block_start)
            self.a_block = self.A + block_start * self.a_column_stride
            if is_b_column_major:
                self.pack_column_major_panel()
            else:
                self.pack_row_major_panel()
            if has_masks:
                self.emit_microkernel_dispatch()
            else:
                self.emit_dense_microkernel()

    def load_vector(self, address: Value) -> Value:
        return self.builder.load(address, self.layout.dtype, self.layout.vector_width)

    def get_column(self, vector_index: int | Value) -> Value:
        """Return the column of B and C at which the panel's vector `vector_index` starts."""
        width = self.layout.vector_width
        return self.builder.minimum(self.column_start + vector_index * width, self.n - width)

    def get_column_offsets(self) -> list[Value]:
        """Return the byte offset within a row of B or C of each of the panel's vectors."""
        return [self.get_column(j) * self.itemsize for j in range(self.layout.vector_count)]

    def create_accumulators(self, count: int) -> list[StackVariable]:
        return [self.builder.create_variable(self.zero) for _ in range(count)]

    def pack_row_major_panel(self) -> None:
        """Copy the current block of a row-major B into the panel."""
        builder, layout = self.builder, self.layout
        column_offsets = self.get_column_offsets()
        with builder.for_range(0, self.block_depth) as k:
            source = self.B + (self.block_start + k) * self.b_stride
            target = self.panel + k * layout.row_bytes
            for j, offset in enumerate(column_offsets):
                builder.store(target + j * layout.vector_bytes, self.load_vector(source + offset))

    def pack_column_major_panel(self) -> None:
        """Transpose the current block of a column-major B into the panel, square by square.

        The last square is moved back to end with the block, so it may start in the panel's padding.
        """
        builder, layout = self.builder, self.layout
        size = min(TRANSPOSE_BLOCK_SIZE, layout.vector_width)
        interleaved = [index for i in range(size) for index in (i, size + i)]
        with builder.for_range(0, layout.column_count, size) as j:
            column = self.get_column(j // layout.vector_width) + j % layout.vector_width
            column_address = self.B + column * self.b_stride
            with builder.for_range(0, self.block_depth, size) as k:
                k = builder.minimum(k, self.block_depth - size)
                source = column_address + (self.block_start + k) * self.itemsize
                vectors = [
                    builder.load(source + i * self.b_stride, layout.dtype, size)
                    for i in range(size)
                ]
                for _ in range(size.bit_length() - 1):  # log₂(size) perfect shuffles transpose
                    vectors = [
                        vectors[i].shuffle(half, vectors[size // 2 + i])
                        for i in range(size // 2)
                        for half in (interleaved[:size], interleaved[size:])
                    ]
                target = self.panel + k * layout.row_bytes + j * self.itemsize
                for i, row in enumerate(vectors):
                    builder.store(target + i * layout.row_bytes, row)

    def emit_microkernel_dispatch(self) -> None:
        """Choose the sparse or the dense microkernel at run time, by the density of A's block."""
        builder = self.builder
        masks = self.masks + self.block_start // PANEL_DEPTH * self.m * 8
        nonzero_count = builder.create_variable(0)
        with builder.for_range(0, self.row_count) as i:
            nonzero_count.set(
                nonzero_count.get() + builder.call_intrinsic("ctpop", builder.load(masks + i * 8))
            )
        use_sparse = builder.create_variable(
            nonzero_count.get() * 100 < self.row_count * self.block_depth * self.max_sparse_percent
        )
        with builder.if_then(use_sparse.get()):
            use_sparse.set(self.is_panel_finite())  # skipping 0·∞ would lose a NaN
        with builder.if_then(use_sparse.get()):
            self.emit_sparse_microkernel(masks)
        with builder.if_then(~use_sparse.get()):
            self.emit_dense_microkernel()

    def is_panel_finite(self) -> Value:
        """Return whether the panel's column sums, and hence all its elements, are finite."""
        layout = self.layout
        accumulators = self.create_accumulators(layout.vector_count)
        with self.builder.for_range(0, self.block_depth) as k:
            for j, accumulator in enumerate(accumulators):
                accumulator.set(
                    accumulator.get()
                    + self.load_vector(self.panel + k * layout.row_bytes + j * layout.vector_bytes)
                )
        total = sum((accumulator.get() for accumulator in accumulators), self.zero)
        return (total * 0).not_equals(0).to_bitmask().equals(0)

    def emit_sparse_microkernel(self, masks: Value) -> None:
        """Multiply the panel by one row of A at a time, visiting only the set bits of its mask."""
        builder, layout = self.builder, self.layout
        column_offsets = self.get_column_offsets()
        with builder.for_range(0, self.row_count) as i:
            accumulators = [self.create_accumulators(layout.vector_count)]
            a_row = self.a_block + i * self.a_row_stride
            mask = builder.create_variable(builder.load(masks + i * 8))
            with builder.while_loop(lambda: mask.get().not_equals(0)):
                k = builder.call_intrinsic("cttz", mask.get(), builder.constant(True, "bool"))
                mask.set(mask.get() & (mask.get() - 1))
                a_address = a_row + k * self.a_column_stride
                self.emit_rank1_update(accumulators, [a_address], self.panel + k * layout.row_bytes)
            self.store_accumulators(accumulators, [i], self.partial_sums, column_offsets)

    def emit_dense_microkernel(self) -> None:
        """Multiply the panel by A's block, one register tile at a time."""
        builder, layout = self.builder, self.layout
        with (
            builder.for_range(0, self.row_count, layout.dense_row_count) as first_row,
            builder.for_range(0, layout.vector_count, layout.dense_vector_count) as first_vector,
        ):
            rows = [
                builder.minimum(first_row + i, self.row_count - 1)
                for i in range(layout.dense_row_count)
            ]
            a_rows = [self.a_block + row * self.a_row_stride for row in rows]
            accumulators = [self.create_accumulators(layout.dense_vector_count) for _ in rows]
            offset = first_vector * layout.vector_bytes
            with builder.for_range(0, self.block_depth) as k:
                a_addresses = [a_row + k * self.a_column_stride for a_row in a_rows]
                if layout.vector_count <= 2:
                    # A narrow panel is bound by the short, scattered loads from A.
                    distance = (k & 7) * self.a_row_stride
                    distance += (PANEL_DEPTH + (k & -8)) * self.a_column_stride
                    builder.prefetch(a_rows[0] + distance)
                panel_row = self.panel + offset + k * layout.row_bytes
                self.emit_rank1_update(accumulators, a_addresses, panel_row)
            column_offsets = [
                self.get_column(first_vector + j) * self.itemsize
                for j in range(layout.dense_vector_count)
            ]
            self.store_accumulators(accumulators, rows, self.partial_sums + offset, column_offsets)

    def emit_rank1_update(
        self, accumulators: _Accumulators, a_addresses: list[Value], panel_row: Value
    ) -> None:
        """Add the outer product of A's elements at `a_addresses` and `panel_row`."""
        builder, layout = self.builder, self.layout
        b_vectors = [
            self.load_vector(panel_row + j * layout.vector_bytes)
            for j in range(len(accumulators[0]))
        ]
        for row_accumulators, a_address in zip(accumulators, a_addresses, strict=True):
            a = builder.load(a_address, layout.dtype).splat(layout.vector_width)
            for accumulator, b in zip(row_accumulators, b_vectors, strict=True):
                accumulator.set(builder.call_intrinsic("fmuladd", a, b, accumulator.get()))

    def store_accumulators(
        self,
        accumulators: _Accumulators,
        rows: list[Value],
        partial_sums: Value,
        column_offsets: list[Value],
    ) -> None:
        """Add the earlier blocks' `partial_sums`, and store back, or to C after the last block."""
        builder, layout = self.builder, self.layout
        row_addresses = [partial_sums + row * layout.row_bytes for row in rows]
        slots = [
            (accumulator, row_address + j * layout.vector_bytes)
            for row_address, row_accumulators in zip(row_addresses, accumulators, strict=True)
            for j, accumulator in enumerate(row_accumulators)
        ]
        with builder.if_then(self.block_start > self.k_start):
            for accumulator, address in slots:
                accumulator.set(accumulator.get() + self.load_vector(address))
        is_last_block = self.block_start + PANEL_DEPTH >= self.k_stop
        with builder.if_then(~is_last_block):
            for accumulator, address in slots:
                builder.store(address, accumulator.get())
        with builder.if_then(is_last_block):
            for row, row_accumulators in zip(rows, accumulators, strict=True):
                c_row = self.C + row * self.n * self.itemsize
                for accumulator, offset in zip(row_accumulators, column_offsets, strict=True):
                    builder.store(c_row + offset, accumulator.get())
