"""A counter-based random number generator.

Each number is a hash of (seed, draw, call count, element index). The state of a draw is therefore
three integers, a draw is vectorizable, and NumPy, Numba and JAX give the same numbers.
"""

import math
from collections.abc import Callable, Sequence

import numba
import numpy as np
import pytensor
from numba.extending import register_jitable
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Variable
from pytensor.link.numba.dispatch.basic import register_funcify_default_op_cache_key
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Length
from symbolic.ops.numba_cache import hash_module_sources
from symbolic.ops.random.draw import (
    Array,
    ArrayNamespace,
    Draw,
    build_numba_draw,
    register_state_update,
)


class Noise:
    """A seeded source of random tensors, which change at each call of a compiled function.

    As with Theano's RandomStreams, the states advance without being listed in the updates.
    """

    def __init__(self, seed: int = 0) -> None:
        self.states: list[SharedVariable] = []
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Reset every draw from `seed`. Compiled functions need no recompilation."""
        self._key_generator = np.random.default_rng(seed)
        for state in self.states:
            state.set_value(self._create_initial_state())

    def _create_initial_state(self) -> np.ndarray:
        """Return the state of a new draw: two random keys and a call count of 0."""
        return np.append(self._key_generator.integers(2**32, size=2), 0).astype("uint32")

    def uniform(self, shape: Sequence[Length] | TensorVariable) -> TensorVariable:
        """Return a float32 tensor of `shape`, uniform on the multiples of 2⁻²⁴ in [0, 1)."""
        name = f"noise{len(self.states)}"
        state = pytensor.shared(self._create_initial_state(), name=name, shape=(3,))
        register_state_update(state, state + np.array([0, 0, 1], "uint32"))
        self.states.append(state)
        return Uniform()(state, *shape)


@register_jitable
def _hash_uint32(h: Array, uint32: Callable) -> Array:
    """Return a 32-bit hash of `h`, with the constants of Chris Wellons's lowbias32."""
    h = uint32(uint32(h ^ (h >> uint32(16))) * uint32(0x7FEB352D))
    h = uint32(uint32(h ^ (h >> uint32(15))) * uint32(0x846CA68B))
    return uint32(h ^ (h >> uint32(16)))


@register_jitable
def _compute_random_bits(
    key0: Array, key1: Array, call_count: Array, index: Array, uint32: Callable
) -> Array:
    """Return 24 random bits for the element at `index`. `uint32` is the back end's cast."""
    inner = _hash_uint32(uint32(key0 + call_count), uint32)
    outer = _hash_uint32(uint32(key1 ^ inner), uint32)
    index_hash = _hash_uint32(uint32(index ^ inner), uint32)
    return _hash_uint32(uint32(index_hash + outer), uint32) >> uint32(8)


def compute_uniform_sample(
    key0: Array, key1: Array, call_count: Array, index: Array, xp: ArrayNamespace
) -> Array:
    """Return the float32 number in [0, 1) at the flat `index` of a draw with the given state."""
    bits = _compute_random_bits(key0, key1, call_count, index, xp.uint32)
    return xp.int32(bits).astype("float32") * 2.0**-24


class Uniform(Draw):
    """`Uniform()(state, *shape)` returns the uniform sample of `shape` for a `Noise` state.

    Any leading axes of `state` index independent states, and also lead the sample.
    """

    __props__ = ()

    def make_node(self, state: TensorVariable, *shape: Length) -> Apply:
        node = super().make_node(state, *shape)
        sample_type = node.out.type.clone(shape=state.type.shape[:-1] + node.out.type.shape)
        return Apply(self, node.inputs, [sample_type()])

    def infer_shape(
        self, node: Apply, shapes: list[Sequence[Variable]]
    ) -> list[Sequence[Variable]]:
        return [[*shapes[0][:-1], *node.inputs[1:]]]

    def draw(self, xp: ArrayNamespace, state: Array, shape: Sequence[int]) -> tuple[Array, ...]:
        indices = xp.arange(math.prod(shape), dtype="uint32")
        key0, key1, call_count = (state[..., i : i + 1] for i in range(3))
        sample = compute_uniform_sample(key0, key1, call_count, indices, xp)
        return (sample.reshape((*state.shape[:-1], *shape)),)


@numba.njit
def _fill_uniform(state: np.ndarray, sample: np.ndarray) -> None:
    key0, key1, call_count = state[0], state[1], state[2]
    for index in range(len(sample)):
        bits = _compute_random_bits(key0, key1, call_count, np.uint32(index), np.uint32)
        sample[index] = np.float32(np.int32(bits)) * np.float32(2.0**-24)


@register_funcify_default_op_cache_key(Uniform)
def _build_numba_uniform(op: Uniform, node: Apply, **kwargs: object) -> tuple[Callable, int]:
    """Return the Numba kernel of `node`, and its cache version."""
    if node.inputs[0].ndim > 1:
        raise NotImplementedError("The Numba kernel of Uniform takes a single state.")
    return build_numba_draw(node, _fill_uniform), hash_module_sources(__name__, Draw.__module__)
