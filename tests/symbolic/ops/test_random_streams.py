"""MRG_RandomStreams. tests/reproductions/test_modern_net.py compares it with Theano's output."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from symbolic import MRG_RandomStreams, Noise, fast_mode, jax_mode
from symbolic.ops.random import draw
from symbolic.ops.random.mrg31k3p import M1, M2, jump_ahead


def run_recurrence(seed, count):
    """Return `count` numbers and the final state, from the definition in Python integers."""
    x, y = list(seed[:3]), list(seed[3:])
    numbers = []
    for _ in range(count):
        x = [(2**22 * x[1] + 129 * x[2]) % M1, *x[:2]]
        y = [(2**15 * y[0] + 32769 * y[2]) % M2, *y[:2]]
        numbers.append(((x[0] - y[0]) % M1 or M1) / 2**31)
    return numbers, x + y


@pytest.mark.parametrize(
    "mode",
    [lambda: "FAST_COMPILE", lambda: "NUMBA", fast_mode, jax_mode],
    ids=["numpy", "numba", "fast", "jax"],
)
def test_backend_follows_recurrence_from_extreme_seeds(mode):
    streams = MRG_RandomStreams()
    rng = np.random.default_rng(0)
    sample = pytensor.function([], streams.uniform((5,), nstreams=2), mode=mode())
    for _ in range(200):
        seed = [int(rng.choice([1, m - 1, rng.integers(m)])) for m in [M1] * 3 + [M2] * 3]
        streams.seed(seed)
        first, second = sample(), sample()
        assert_array_equal([*first[::2], *second[::2]], run_recurrence(seed, 6)[0])


def test_jump_ahead_matches_recurrence():
    seed = [M1 - 1, 2, 3, M2 - 1, 5, 6]
    assert jump_ahead(np.array(seed), 10).tolist() == run_recurrence(seed, 1024)[1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_largest_sample_is_below_one(dtype):
    seed = [1, 0, 0, 0, 1, 0]
    assert run_recurrence(seed, 1)[0] == [M1 / 2**31]
    assert 0.999999 < MRG_RandomStreams(seed).uniform((), dtype=dtype).eval(mode="FAST_COMPILE") < 1


def test_reseed_and_reuse_mask_in_gradient():
    def compile_function(streams):
        w = pt.dvector()
        masked = w * streams.binomial(w.shape, p=0.5)
        outputs = [masked, pytensor.grad(masked.sum(), w), streams.normal(w.shape)]
        return pytensor.function([w], outputs, mode="FAST_COMPILE")

    reseeded_streams = MRG_RandomStreams(1)
    ones = np.ones(51)
    reseeded_function = compile_function(reseeded_streams)
    fresh_function = compile_function(MRG_RandomStreams(7))
    first = reseeded_function(ones)
    assert_array_equal(first[0], first[1])
    reseeded_streams.seed(7)
    assert_allclose(reseeded_function(ones), fresh_function(ones), rtol=0)
    reseeded_streams.seed()
    assert_array_equal(reseeded_function(ones), first)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda s: s.seed(0), "from 1 to"),
        (lambda s: s.seed(M2), "from 1 to"),
        (lambda s: s.seed(1.5), "an integer"),
        (lambda s: s.seed([1, 2, 3]), "six integers"),
        (lambda s: s.uniform((3, 0)), "positive lengths"),
        (lambda s: s.uniform(3), "expected a tuple"),
        (lambda s: s.uniform((3,), nstreams=0), "nstreams is 0"),
        (lambda s: s.uniform((3,), dtype="int8"), "float32 or float64"),
        (lambda s: s.binomial((3,), n=2), "only n=1"),
        (lambda s: s.multinomial(pvals=[0.5, 0.5]), "a matrix"),
    ],
)
def test_reject_invalid_arguments(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call(MRG_RandomStreams())


@pytest.mark.parametrize("generator", [Noise, MRG_RandomStreams])
def test_require_default_update_support(generator, monkeypatch):
    monkeypatch.setattr(draw, "set_default_update", lambda state, next_state: None)
    monkeypatch.setattr(
        draw, "_are_default_updates_supported", draw._are_default_updates_supported.__wrapped__
    )
    with pytest.raises(RuntimeError, match="ignores default_update"):
        generator().uniform((2,))
