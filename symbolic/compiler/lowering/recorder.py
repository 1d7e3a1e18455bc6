"""Array arithmetic on views, which records `Operation`s instead of computing values.

The recorder applies algebraic simplification and common subexpression elimination as it goes.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from symbolic.compiler.codegen.control import NO_ERROR
from symbolic.compiler.codegen.elementwise import get_reduction_identity
from symbolic.compiler.codegen.scalars import (
    Primitive,
    ScalarFunction,
    casts_inputs_to_output_dtype,
    copy_values,
)
from symbolic.compiler.lowering.matmul import is_packable
from symbolic.compiler.lowering.operations import Check, Elementwise, Matmul, Operation
from symbolic.compiler.lowering.views import Shape, View, get_broadcast_shape

_SPARSE_OUTPUT_OPS = {"Maximum", "Minimum", "Switch", "Clip", "Sign", "Floor", "RoundHalfToEven"}
_DENSE_OUTPUT_OPS = {"Exp", "Sigmoid", "Softplus", "Log", "Erfc", "Cos"}
_MAX_INTERNED_SIZE = 64  # elements of a constant

_arange_cache: dict[str, np.ndarray] = {}  # by dtype


class SubtensorUpdate(NamedTuple):
    """Sets the region `select(array)` of an array to `values`, or increments it by them."""

    select: Callable[[View], View]
    values: View
    is_increment: bool


class Selection(NamedTuple):
    """The result of an `ifelse`. Each value is valid only if `condition` selects its branch."""

    condition: View
    then_value: View
    else_value: View


class Recorder:
    """Records `operations`. Each arithmetic method returns a view of its result.

    As in NumPy, those methods are named after their operations.
    """

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        # For each result of subtensor updates: the original array, and the updates in order.
        self.update_chains: dict[View, tuple[View, list[SubtensorUpdate]]] = {}
        self.selections: dict[View, Selection] = {}  # by the view that both branches write
        # For the operands of each batched matmul that a loop already computes, one matrix per
        # iteration: a function that makes the loop store those results, and returns them.
        self.loop_matmuls: dict[tuple[View, View], Callable[[], View]] = {}
        self._producers: dict[View, tuple[str, Sequence[View]]] = {}
        self._cache: dict[Hashable, View] = {}

    def get_producer(self, x: View) -> tuple[str, Sequence[View]]:
        """Return the name and inputs of the scalar Op or "Dot" that produced `x`, or ("", ())."""
        return self._producers.get(x, ("", ()))

    def get_update_chain(self, x: View) -> tuple[View, list[SubtensorUpdate]]:
        """Return an array and the subtensor updates, possibly none, that turn it into `x`."""
        return self.update_chains.get(x, (x, []))

    # Constants

    def constant(self, value: ArrayLike, dtype: str | None = None) -> View:
        """Return a constant view of `value`. Equal small constants get the same view."""
        array = np.asarray(value)
        if dtype is not None:
            array = array.astype(dtype)
        if array.size > _MAX_INTERNED_SIZE:
            return View.from_array(array)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._cache:
            self._cache[key] = View.from_array(array.copy())
        return self._cache[key]

    def full(self, shape: Shape, value: float, dtype: str) -> View:
        """Return the constant `value`, broadcast to `shape`."""
        return self.constant(value, dtype).broadcast(shape)

    # Elementwise operations

    def write(
        self,
        function: ScalarFunction,
        inputs: Sequence[View],
        outputs: Sequence[View],
        is_sequential: bool = False,
        is_disjoint: bool = False,
    ) -> None:
        """Record `outputs = function(*inputs)`, with `inputs` broadcast to the outputs' shape."""
        shape = outputs[0].shape
        if 0 in shape:
            return
        inputs = [x.broadcast(shape) for x in inputs]
        operation = Elementwise(
            inputs, list(outputs), function, is_sequential=is_sequential, is_disjoint=is_disjoint
        )
        axis_order = range(len(shape)) if is_sequential else outputs[0].axis_order
        self._append_elementwise(operation, axis_order)

    def _append_elementwise(self, operation: Elementwise, axis_order: Sequence[int]) -> None:
        """Record `operation` with its axes in `axis_order`, and without those of length 1.

        This normal form lets the fusion pass match equal iteration spaces.
        """
        shape = operation.outputs[0].shape
        axes = [axis for axis in axis_order if shape[axis] != 1]
        if axes != list(range(len(shape))):
            operation.inputs = [x.dimshuffle(axes) for x in operation.inputs]
            operation.outputs = [y.dimshuffle(axes) for y in operation.outputs]
        self.operations.append(operation)

    def map_elements(self, function: ScalarFunction, dtype: str, *inputs: View) -> View:
        """Apply a single-output `function`. An axis that all inputs broadcast is computed once."""
        shape = get_broadcast_shape(inputs)
        inputs = tuple([x.unbroadcast() for x in inputs])
        key = function, dtype, inputs
        if key not in self._cache:
            compact_shape = get_broadcast_shape(inputs)
            result = View.empty(compact_shape, dtype, _choose_axis_order(inputs, compact_shape))
            result.buffer.may_be_sparse = self._may_be_sparse(function, dtype, inputs)
            self.write(function, inputs, [result])
            self._cache[key] = result
        return self._cache[key].broadcast(shape)

    def _may_be_sparse(self, function: ScalarFunction, dtype: str, inputs: Sequence[View]) -> bool:
        """Guess whether a result has many zeros. Only the speed of a matmul depends on it."""
        op_name = function.name if isinstance(function, Primitive) else ""
        input_hints = [x.buffer.may_be_sparse for x in inputs if x.size > 1]
        if op_name in _SPARSE_OUTPUT_OPS or not dtype.startswith("float"):
            return True
        if op_name in ("Add", "Sub"):  # x + |x| is one way to write a ReLU
            return all(input_hints) or any(self.get_producer(x)[0] == "Abs" for x in inputs)
        return op_name not in _DENSE_OUTPUT_OPS and any(input_hints)

    def apply_op(self, op_name: str, dtype: str, *inputs: View | int) -> View:
        """Apply the scalar Op `op_name` elementwise. An `int` input becomes an int64 constant."""
        ndim = max(x.ndim for x in inputs if isinstance(x, View))
        views = [x if isinstance(x, View) else self.full((1,) * ndim, x, "int64") for x in inputs]
        if casts_inputs_to_output_dtype(op_name) and op_name != "Second":
            views = [x if x.scalar_value is None else self.cast(x, dtype) for x in views]
        if (simplified := self._simplify_op(op_name, dtype, views)) is not None:
            return self.cast(simplified, dtype).broadcast(get_broadcast_shape(views))
        result = self.map_elements(Primitive(op_name, dtype), dtype, *views)
        self._producers[result] = op_name, views
        return result

    def _simplify_op(self, op_name: str, dtype: str, inputs: list[View]) -> View | None:
        """Return the result if an algebraic identity applies. As in Theano, 0·NaN becomes 0."""
        constants = [x.scalar_value for x in inputs]
        match op_name, *constants:
            case ["Identity" | "Cast", _] | ["Sub", _, 0] | ["TrueDiv", _, 1]:
                return inputs[0]
            case ["Second", _, _]:
                return inputs[1]
            case ["TrueDiv", 0, None]:
                return inputs[0]
            case ["Switch", condition, _, _] if condition is not None:
                return inputs[1] if condition else inputs[2]
            case ["Switch", _, 0, 0]:
                return inputs[1]
            case ["Mul", *_] if 0 in constants:
                return inputs[constants.index(0)]
            case ["Add" | "Mul", _, _, *_] if (identity := int(op_name == "Mul")) in constants:
                index = constants.index(identity)
                others = inputs[:index] + inputs[index + 1 :]
                return self.apply_op(op_name, dtype, *others) if len(others) > 1 else others[0]
            case ["Pow", _, _] if constants[1] is not None:
                return self._expand_power(self.cast(inputs[0], dtype), constants[1])
        return None

    def _expand_power(self, x: View, exponent: float) -> View | None:
        """Return xⁿ by multiplication for a small integer n, or by Sqrt for ±½. Otherwise None."""
        dtype = x.dtype
        apply_op = self.apply_op
        if exponent in (0, 1):
            return x if exponent else self.full(x.shape, 1, dtype)
        if not -8 <= exponent <= 8 or (exponent % 1 and abs(exponent) != 0.5):
            return None
        if exponent < 0 and not dtype.startswith("float"):
            return None
        if exponent == 0.5:
            return apply_op("Sqrt", dtype, x)
        if exponent == -0.5:  # As in C's pow, the result is never negative, and is 0 at −∞.
            is_infinite = apply_op("IsInf", "bool", x)
            root = apply_op("Abs", dtype, apply_op("Sqrt", dtype, x))
            return apply_op("Switch", dtype, is_infinite, 0, apply_op("Reciprocal", dtype, root))
        if exponent < 0:
            return self._expand_power(apply_op("Reciprocal", dtype, x), -exponent)
        square = apply_op("Sqr", dtype, apply_op("Pow", dtype, x, int(exponent // 2)))
        return apply_op("Mul", dtype, square, x) if exponent % 2 else square

    def cast(self, x: View, dtype: str) -> View:
        if x.dtype == dtype:
            return x
        if x.scalar_value is not None:
            with np.errstate(all="ignore"):
                return self.constant(x.unbroadcast().value.reshape(()), dtype).broadcast(x.shape)
        return self.map_elements(Primitive("Cast", dtype), dtype, x)

    # Layout

    def copy(self, x: View, axis_order: Sequence[int] | None = None) -> View:
        """Copy `x` to a new buffer, in C order unless `axis_order` is given."""
        target = View.empty(x.shape, x.dtype, axis_order)
        target.buffer.may_be_sparse = x.buffer.may_be_sparse
        self.write(copy_values, [x], [target])
        return target

    def make_contiguous(self, x: View) -> View:
        """Return `x` if it is C-contiguous, and otherwise a C-contiguous copy."""
        contiguous_strides = View.empty(x.shape, x.dtype).strides
        if not x.gather_offsets and x.has_same_layout(x.as_strided(x.shape, contiguous_strides)):
            return x
        if ("contiguous", x) not in self._cache:
            self._cache["contiguous", x] = self.copy(x)
        return self._cache["contiguous", x]

    def reshape(self, x: View, shape: Sequence[int]) -> View:
        """Reshape `x`, copying it only if its strides require that."""

        def reshape_view(array: np.ndarray) -> np.ndarray:
            return array.reshape(shape, copy=False)

        try:
            return x.apply_view_function(reshape_view)
        except ValueError:
            return self.make_contiguous(x).apply_view_function(reshape_view)

    # Reductions and matmuls

    def reduce(
        self, op_name: str, x: View, axes: Sequence[int], dtype: str, accumulator_dtype: str
    ) -> View:
        """Reduce `x` along `axes` with the scalar Op `op_name`, keeping those axes at length 1."""
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
        if shape == x.shape:
            return self.cast(self.cast(x, "bool") if accumulator_dtype == "bool" else x, dtype)
        if not x.size or (op_name == "Add" and x.scalar_value == 0):
            return self.constant(get_reduction_identity(op_name, dtype)).broadcast(shape)
        if op_name == "Add":
            total = self._try_batch_sum_as_matmul(x, shape)
            if total and total.dtype == dtype:
                return total
        key = op_name, x, shape, dtype, accumulator_dtype
        if key not in self._cache:
            result = View.empty(shape, dtype, x.axis_order)
            result.buffer.may_be_sparse = False
            outputs = [result.broadcast(x.shape)]
            operation = Elementwise([x], outputs, copy_values, op_name, accumulator_dtype)
            self._append_elementwise(operation, x.axis_order)
            self._cache[key] = result
        return self._cache[key]

    def _try_batch_sum_as_matmul(self, x: View, shape: Shape) -> View | None:
        """If summing `x` to `shape` sums a batched matmul over its batch, return one matmul."""
        op_name, operands = self.get_producer(x)
        if op_name != "Dot" or shape[-2:] != x.shape[-2:] or math.prod(shape[:-2]) != 1:
            return None
        return self.sum_matmuls(*operands).broadcast(shape)

    def sum_matmuls(self, A: View, B: View) -> View:
        """Return A·B summed over the batch axes, as one matmul with a longer k axis."""
        *batch_shape, m, k = A.shape
        batch_ndim = len(batch_shape)
        total_k = math.prod(batch_shape) * k
        transposed = A.dimshuffle([*range(batch_ndim), batch_ndim + 1, batch_ndim])
        flat_A = self.reshape(transposed, (total_k, m)).dimshuffle((1, 0))
        return self.matmul(flat_A, self.reshape(B, (total_k, B.shape[-1])))

    def matmul(self, A: View, B: View) -> View:
        """Return A·B, for operands with the same batch shape and the same float dtype."""
        if ("Dot", A, B) not in self._cache:
            store_in_loop = self.loop_matmuls.get((A, B))
            C = store_in_loop() if store_in_loop else self._record_matmul(A, B)
            self._cache["Dot", A, B] = C
            self._producers[C] = "Dot", (A, B)
        return self._cache["Dot", A, B]

    def _record_matmul(self, A: View, B: View) -> View:
        """Record A·B, after reducing the degenerate cases to simpler operations."""
        *batch_shape, m, k = A.shape
        n = B.shape[-1]
        dtype = A.dtype
        shape = (*batch_shape, m, n)
        batch_size = math.prod(batch_shape)
        batch_ndim = len(batch_shape)
        if A.scalar_value == 0 or B.scalar_value == 0 or 0 in (batch_size, m, k, n):
            return self.full(shape, 0, dtype)
        if batch_shape and math.prod(B.unbroadcast().shape[:-2]) == 1:  # one B for the whole batch
            flat_A = self.reshape(A, (batch_size * m, k))
            return self.reshape(self.matmul(flat_A, B[(0,) * batch_ndim]), shape)
        if batch_ndim > 2:
            flat_A = self.reshape(A, (batch_size, m, k))
            flat_B = self.reshape(B, (batch_size, k, n))
            return self.reshape(self.matmul(flat_A, flat_B), shape)
        if 1 in (m, k, n):  # multiply over (m, k, n), and sum over k
            *batch_axes, i, j = range(A.ndim)
            expanded_A = A.dimshuffle([*batch_axes, i, j, "x"])
            expanded_B = B.dimshuffle([*batch_axes, "x", i, j])
            terms = self.apply_op("Mul", dtype, expanded_A, expanded_B)
            total = self.reduce("Add", terms, [j], dtype, "float64")
            return total.dimshuffle([*batch_axes, i, j + 1])
        C = View.empty(shape, dtype)
        C.buffer.may_be_sparse = False
        self.operations.append(Matmul([A, B if is_packable(B) else self.make_contiguous(B)], [C]))
        return C

    # Runtime checks

    def add_check(self, error_values: View, create_error: Callable[[int], Exception]) -> None:
        """Make the plan raise `create_error(max(error_values))` unless all are `NO_ERROR`."""
        maximum = self.reduce("Maximum", error_values, range(error_values.ndim), "int64", "int64")
        if maximum.scalar_value != NO_ERROR and ("check", maximum) not in self._cache:
            self._cache["check", maximum] = maximum
            self.operations.append(Check([maximum], [], create_error))


def get_arange(count: int, dtype: str) -> View:
    """Return the constant `arange(count)`. All plans share one array for each dtype."""
    if dtype not in _arange_cache or len(_arange_cache[dtype]) < count:
        _arange_cache[dtype] = np.arange(1 << count.bit_length(), dtype=dtype)
    return View.from_array(_arange_cache[dtype][:count])


def _choose_axis_order(views: Sequence[View], shape: Shape) -> Sequence[int] | None:
    """Return the most common axis order among the `views` that have the full `shape`, if any."""
    if len(shape) < 2:
        return None
    orders = [x.axis_order for x in views if x.shape == shape and not x.gather_offsets]
    squeezed_orders = [[axis for axis in order if shape[axis] > 1] for order in orders]
    most_common = max(squeezed_orders, key=squeezed_orders.count, default=None)
    return None if most_common is None else orders[squeezed_orders.index(most_common)]
