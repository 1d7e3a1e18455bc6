"""Rules against values from optax and Torch, and against scalar implementations."""

from functools import partial

import numpy as np
import pytensor
import pytest
from numpy.testing import assert_allclose

from symbolic import SGD, SMORMS3, Adam, AdamW, Muon, Prodigy, ScheduleFree, fast_mode, mem23

INITIAL = np.array([[1, -2, 0.5], [0.3, 0.8, -1]])
CURVATURES = np.arange(1, 7).reshape(2, 3) / 10

# The first row after 40 steps of optax 0.2.9. Its Prodigy always corrects the bias, so a schedule
# undid that. Its Muon does too, so the momentum came from `trace`, and it had no epsilon.
OPTAX_RESULTS = {
    "AdamW": (AdamW, [0.9597774008933702, -1.9592928084240562, 0.46015120711350876]),
    "AdamW, with a warm-up and a cosine": (
        partial(AdamW, lr=0.01, warm_up=0.1, total_steps=50),
        [0.749375808586329, -1.743111589135153, 0.25964980827783785],
    ),
    "Muon": (Muon, [0.5813490706163675, -1.329031618392279, 0.600978528589426]),
    "Muon, with a cosine": (
        partial(Muon, total_steps=50),
        [0.7345608464060952, -1.5535568234938573, 0.5830796079652498],
    ),
    "Muon's AdamW": (
        partial(Muon, hidden=[], total_steps=50),
        [0.9746486640645015, -1.9743849011226304, 0.4748000894531699],
    ),
    "Prodigy": (Prodigy, [-0.16232654476816316, -0.08599107989914959, -0.15246039412727008]),
    "Prodigy, with a cosine": (
        partial(Prodigy, total_steps=50),
        [0.004195712861801024, 0.11095195047764109, -0.03711730214617032],
    ),
    "Prodigy, with bias correction": (
        partial(Prodigy, bias_correction=True),
        [-0.14070745474270455, 0.9480930442748582, 0.10775247366161354],
    ),
}


def run_steps(rule, x, cost, step_count):
    updates = rule(cost, x)
    step = pytensor.function([], updates=updates, mode=fast_mode())
    for _ in range(step_count):
        step()
    return updates


def run_steps_from_ones(rule, step_count):
    x = pytensor.shared(np.ones(3))
    run_steps(rule, x, (CURVATURES[0] * x**2).sum(), step_count)
    return x.get_value()


@pytest.mark.parametrize(("rule", "expected"), OPTAX_RESULTS.values(), ids=OPTAX_RESULTS)
def test_match_optax(rule, expected):
    w = pytensor.shared(INITIAL)
    run_steps(rule, w, (CURVATURES * w**2).sum(), 40)
    assert_allclose(w.get_value()[0], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("warm_up_steps", "expected_p", "expected_x"),
    [
        (
            0,
            [0.9444324464597991, -1.9441521313017842, 0.4450026971266356],
            [0.9492180399549586, -1.9489827703085874, 0.44969612746627463],
        ),
        (
            10,
            [0.9488815292894671, -1.9485930468540025, 0.44946453247053664],
            [0.9529183762242475, -1.95267038247496, 0.4534191448278643],
        ),
    ],
)
def test_schedule_free_matches_optax(warm_up_steps, expected_p, expected_x):
    w = pytensor.shared(INITIAL)
    rule = partial(ScheduleFree, warm_up_steps=warm_up_steps)
    updates = run_steps(rule, w, (CURVATURES * w**2).sum(), 40)
    assert_allclose(w.get_value()[0], expected_p, rtol=1e-9)
    assert_allclose(updates.weights[w].eval(mode=fast_mode())[0], expected_x, rtol=1e-9)


def test_adamw_adds_epsilon_after_bias_correction():
    w = pytensor.shared(np.ones(3))
    g = CURVATURES[0]
    run_steps(partial(AdamW, lr=0.01, epsilon=0.1), w, (g * w).sum(), 1)
    assert_allclose(w.get_value(), 1 - 0.01 * g / (g + 0.1), rtol=1e-12)


@pytest.mark.parametrize("magnitude", [100, 1e6])
def test_prodigy_moves_large_float32_weights(magnitude):
    """The first steps are below the rounding error of the weights."""
    w = pytensor.shared(magnitude * np.array([1, 1.5], "float32"))
    run_steps(Prodigy, w, (w**2).sum(), 500)
    assert_allclose(w.get_value(), 0, atol=1e-4 * magnitude)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [  # from Torch, as listed in Lasagne's tests
        (partial(SGD, lr=0.1), [0.81707280688755, 0.6648326359915, 0.5386151140949]),
        (partial(SGD, lr=0.1, momentum=0.5), [0.6848486952183, 0.44803321781003, 0.27431190123502]),
        (partial(Adam, lr=0.01), [0.90034972009036, 0.90034967993061, 0.90034966654402]),
    ],
)
def test_match_torch(rule, expected):
    tolerance = 1e-7 if rule.func is Adam else 1e-12
    assert_allclose(run_steps_from_ones(rule, 10), expected, rtol=tolerance)


def test_adam_adds_epsilon_before_bias_correction():
    g = 2 * CURVATURES[0]
    expected = 1 - 0.01 * g / (g + 0.001 / 0.001**0.5)
    assert_allclose(
        run_steps_from_ones(partial(Adam, lr=0.01, epsilon=0.001), 1), expected, rtol=1e-12
    )


@pytest.mark.parametrize(
    ("rule", "compute_rate"), [(mem23, lambda x: 0.6 * x), (SMORMS3, lambda x: min(0.6, x))]
)
def test_adaptive_memory_matches_scalar_implementation(rule, compute_rate):
    expected = []
    for curvature in CURVATURES[0]:
        p, mem, mean, mean_square = 1.0, 1.0, 0.0, 0.0
        for _ in range(12):
            g = 2 * curvature * p
            mean += (g - mean) / (mem + 1)
            mean_square += (g * g - mean_square) / (mem + 1)
            x = mean * mean / (mean_square + 1e-3)
            p -= compute_rate(x) * g / (mean_square**0.5 + 1e-3)
            mem = 1 + mem * (1 - x)
        expected.append(p)
    assert_allclose(
        run_steps_from_ones(partial(rule, lr=0.6, epsilon=1e-3), 12), expected, rtol=1e-10
    )
