"""`shared_randomstreams.RandomStreams`, in which each random variable has a NumPy RandomState."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import DTypeLike
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Constant
from pytensor.scalar import upcast
from pytensor.tensor import TensorLike, TensorVariable

from reproductions.theano07.errors import UnsupportedFeatureError
from reproductions.theano07.python2.rng import draw_multinomial
from symbolic.ops.random.draw import Draw, register_state_update

type Size = Sequence[TensorLike] | TensorVariable | None


def _pack_state(generator: np.random.RandomState) -> np.ndarray:
    """Return the state of `generator` as a float64 vector, exactly, so that a graph can hold it."""
    _, key, *scalars = generator.get_state()
    return np.concatenate([key, scalars], dtype="float64")


def _restore_state(state: np.ndarray, generator: np.random.RandomState) -> np.random.RandomState:
    """Load a `state` from `_pack_state` into `generator`, and return `generator`."""
    *key, position, has_gauss = state[:-1].astype("int64").tolist()
    generator.set_state(("MT19937", key, position, has_gauss, state[-1]))
    return generator


class _ThreadLocalGenerator(threading.local):
    """One reusable RandomState per thread, whose state each draw overwrites."""

    def __init__(self) -> None:
        self.generator = np.random.RandomState(0)


_thread_local = _ThreadLocalGenerator()


class NumpyDraw(Draw):
    """Calls a RandomState's `method`. Its inputs are the state, the shape and `count` arguments."""

    __props__ = ("method", "count", "dtype")
    returns_state = True

    def __init__(self, method: str, count: int, dtype: str) -> None:
        self.method = method
        self.count = count
        self.dtype = dtype

    def make_node(self, state: TensorVariable, *inputs: TensorLike) -> Apply:
        ndim = len(inputs) - self.count
        node = super().make_node(state, *inputs[:ndim])
        return Apply(self, [*node.inputs, *inputs[ndim:]], [v.type() for v in node.outputs])

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        sample_shape, state_shape = super().infer_shape(node, shapes)
        return [sample_shape[: len(sample_shape) - self.count], state_shape]

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list]) -> None:
        generator = _restore_state(inputs[0], _thread_local.generator)
        shape_end = len(inputs) - self.count
        shape = tuple(map(int, inputs[1:shape_end]))
        arguments = inputs[shape_end:]
        if self.method in _LOOPED_SAMPLERS:
            sample = _LOOPED_SAMPLERS[self.method](generator, shape, *arguments)
        else:
            sample = getattr(generator, self.method)(*arguments, size=shape)
        outputs[0][0] = np.asarray(sample, self.dtype).reshape(shape)
        outputs[1][0] = _pack_state(generator)


def _draw_integers(
    generator: np.random.RandomState, shape: tuple[int, ...], low: np.ndarray, high: np.ndarray
) -> list[int]:
    bounds = np.broadcast(np.broadcast_to(low, shape), high)
    return [generator.randint(int(a), int(b) + 1) for a, b in bounds]


def _draw_permutations(
    generator: np.random.RandomState, shape: tuple[int, ...]
) -> list[np.ndarray]:
    return [generator.permutation(shape[-1]) for _ in np.ndindex(shape[:-1])]


def _draw_multinomials(
    generator: np.random.RandomState, shape: tuple[int, ...], n: np.ndarray, pvals: np.ndarray
) -> list[np.ndarray]:
    """Draw each row. As in Theano, scale down a row whose sum could exceed 1 by rounding."""
    n = np.broadcast_to(n, shape[:-1])
    pvals = np.broadcast_to(pvals, shape)
    total = pvals.sum(-1, keepdims=True).astype("float64")
    may_exceed_one = ((total > 1) & (total < 1 + 1e-5)) | (pvals[..., -1:] < 5e-5)
    pvals = np.where(may_exceed_one, pvals * (1 - 5e-5), pvals).astype("float64")
    return [draw_multinomial(generator, int(n[i]), pvals[i]) for i in np.ndindex(n.shape)]


# Theano called these methods once per element or row.
_LOOPED_SAMPLERS: dict[str, Callable[..., object]] = {
    "random_integers": _draw_integers,
    "permutation": _draw_permutations,
    "multinomial": _draw_multinomials,
}


class _SharedRandomState:
    """A random variable's `rng` attribute, which presents its packed `state` as a RandomState."""

    def __init__(self, state: SharedVariable) -> None:
        self._state = state

    def get_value(self, borrow: bool = False) -> np.random.RandomState:
        generator = _BorrowedRandomState(self) if borrow else np.random.RandomState(0)
        return _restore_state(self._state.get_value(), generator)

    def set_value(self, generator: np.random.RandomState, borrow: bool = False) -> None:
        self._state.set_value(_pack_state(generator))


class _BorrowedRandomState(np.random.RandomState):
    """A RandomState whose `seed` also seeds its `owner`."""

    def __init__(self, owner: _SharedRandomState) -> None:
        super().__init__(0)
        self._owner = owner

    def seed(self, seed: Any = None) -> None:
        super().seed(seed)
        self._owner.set_value(self)


class RandomStreams:
    """A factory of random variables, each with a RandomState that is seeded from `seed`."""

    def __init__(self, seed: int | None = None) -> None:
        self.state_updates: list[tuple[SharedVariable, TensorVariable]] = []
        self._default_seed = seed
        self._seed_generator = np.random.RandomState(seed)

    def __getattr__(self, name: str) -> NoReturn:
        message = (
            f"RandomStreams.{name} is not supported. The supported distributions are uniform, "
            "normal, binomial, multinomial, poisson, random_integers and permutation."
        )
        raise AttributeError(message) if name.startswith("_") else UnsupportedFeatureError(message)

    def updates(self) -> list[tuple[SharedVariable, TensorVariable]]:
        return list(self.state_updates)

    def seed(self, seed: int | None = None) -> None:
        """Reseed every random variable that has been created."""
        seed_generator = np.random.RandomState(self._default_seed if seed is None else seed)
        for state, _ in self.state_updates:
            state.set_value(_spawn_state(seed_generator))

    def _draw(
        self, method: str, shape: list[TensorLike], dtype: DTypeLike, *arguments: TensorLike
    ) -> TensorVariable:
        """Return a random variable that calls the RandomState's `method` with `arguments`."""
        name = f"rng{len(self.state_updates)}"
        state = pytensor.shared(_spawn_state(self._seed_generator), name=name)
        op = NumpyDraw(method, len(arguments), np.dtype(dtype).name)
        sample, next_state = op(state, *shape, *map(pt.as_tensor, arguments))
        register_state_update(state, next_state)
        self.state_updates.append((state, next_state))
        return self._attach_state(sample)

    def _attach_state(self, sample: TensorVariable) -> TensorVariable:
        """Set Theano's attributes `update` and `rng` on `sample`, from the latest draw."""
        sample.update = self.state_updates[-1]
        sample.rng = _SharedRandomState(sample.update[0])
        return sample

    def uniform(
        self,
        size: Size = None,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: str | None = None,
    ) -> TensorVariable:
        shape = _infer_shape(size, ndim, low, high)
        return self._draw("uniform", shape, dtype or _infer_dtype(low, high), low, high)

    def normal(
        self,
        size: Size = None,
        avg: TensorLike = 0.0,
        std: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: str | None = None,
    ) -> TensorVariable:
        shape = _infer_shape(size, ndim, avg, std)
        return self._draw("normal", shape, dtype or _infer_dtype(avg, std), avg, std)

    def binomial(
        self,
        size: Size = None,
        n: TensorLike = 1,
        p: TensorLike = 0.5,
        ndim: int | None = None,
        dtype: str = "int64",
        prob: TensorLike | None = None,
    ) -> TensorVariable:
        p = p if prob is None else prob
        shape = _infer_shape(size, ndim, n, p)
        n, p = pt.as_tensor(n), pt.as_tensor(p)
        if not (isinstance(n, Constant) and np.all(n.data == 1)):
            return self._draw("binomial", shape, dtype, n.astype("int64"), p)
        # For n = 1, NumPy draws one uniform number and tests for the less likely outcome.
        u = self._draw("random_sample", shape, "float64")
        p = p.astype("float64")
        return self._attach_state(pt.switch(p <= 0.5, u > 1 - p, u <= p).astype(dtype))

    def poisson(
        self,
        size: Size = None,
        lam: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: str = "int64",
    ) -> TensorVariable:
        return self._draw("poisson", _infer_shape(size, ndim, lam), dtype, lam)

    def random_integers(
        self,
        size: Size = None,
        low: TensorLike = 0,
        high: TensorLike = 1,
        ndim: int | None = None,
        dtype: str = "int64",
    ) -> TensorVariable:
        return self._draw("random_integers", _infer_shape(size, ndim, low, high), dtype, low, high)

    def permutation(
        self, size: Size = None, n: TensorLike = 1, ndim: int | None = None, dtype: str = "int64"
    ) -> TensorVariable:
        return self._draw("permutation", [*_infer_shape(size, ndim), n], dtype)

    def multinomial(
        self,
        size: Size = None,
        n: TensorLike = 1,
        pvals: TensorLike = (0.5, 0.5),
        ndim: int | None = None,
        dtype: str = "int64",
    ) -> TensorVariable:
        pvals = pt.as_tensor(pvals)
        shape = [*_infer_shape(size, ndim, n, pvals[..., 0]), pvals.shape[-1]]
        return self._draw("multinomial", shape, dtype, n, pvals)


def _spawn_state(seed_generator: np.random.RandomState) -> np.ndarray:
    """Return the packed state of a new RandomState, seeded from `seed_generator`."""
    return _pack_state(np.random.RandomState(seed_generator.randint(2**30)))


def _infer_shape(size: Size, ndim: int | None, *parameters: TensorLike) -> list[TensorLike]:
    """Return `size` as a list, or the broadcast shape of `parameters` if it is None."""
    if size is None:
        return list(pt.add(0, 0, *parameters).shape)
    return [size[axis] for axis in range(ndim)] if ndim else list(size)


def _infer_dtype(*parameters: TensorLike) -> str:
    """Return the common dtype of floatX and `parameters`."""
    return upcast(pytensor.config.floatX, *(pt.as_tensor(p).dtype for p in parameters))
