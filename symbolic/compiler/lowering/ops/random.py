"""Lowering rules for the two random number generators in `symbolic.ops.random`."""

import functools
import math

from pytensor.graph import Apply

from symbolic.compiler.codegen.ir_builder import Value
from symbolic.compiler.codegen.scalars import ScalarFunction
from symbolic.compiler.lowering.recorder import Recorder, get_arange
from symbolic.compiler.lowering.tracing import Lowering, StaticVariables, register_lowering
from symbolic.compiler.lowering.views import View
from symbolic.ops.random.mrg31k3p import MRGUniform, advance_substreams
from symbolic.ops.random.noise import Uniform, compute_uniform_sample


def _sample_uniform(*inputs: Value) -> list[Value]:
    key0, key1, call_count, index = inputs
    return [compute_uniform_sample(key0, key1, call_count, index, index.builder.array_namespace)]


@register_lowering(Uniform)
def _lower_uniform(op: Uniform, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, state: View, *lengths: int) -> list[View]:
        shape = View.empty(lengths, op.dtype).shape
        indices = recorder.reshape(get_arange(math.prod(shape), "uint32"), shape)
        leading_axes = [slice(None)] * (state.ndim - 1)
        state_words = [state[*leading_axes, i, *[None] * len(shape)] for i in range(3)]
        operands = [x.broadcast(state.shape[:-1] + shape) for x in (*state_words, indices)]
        return [recorder.map_elements(_sample_uniform, op.dtype, *operands)]

    return Lowering(lower, range(1, node.nin))


@functools.cache  # the function's identity is part of the kernel's cache key
def _get_mrg_function(dtype: str) -> ScalarFunction:
    def sample_mrg31k3p(*state: Value) -> list[Value]:
        return advance_substreams(state, dtype, state[0].builder.array_namespace)

    return sample_mrg31k3p


@register_lowering(MRGUniform)
def _lower_mrg_uniform(op: MRGUniform, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, state: View, *lengths: int) -> list[View]:
        sample = View.empty(lengths, op.dtype)
        new_state = recorder.copy(state)
        flat_sample = recorder.reshape(sample, [sample.size])
        substream_count = state.shape[1]
        for start in range(0, sample.size, substream_count):
            chunk = flat_sample[start : start + substream_count]
            rows = [new_state[i, : chunk.size] for i in range(6)]
            recorder.write(_get_mrg_function(op.dtype), rows, [chunk, *rows], is_sequential=True)
        return [sample, new_state]

    return Lowering(lower, range(1, node.nin))
