"""Milliseconds for a convolutional gradient, and for a rule that periodically calls `eigh`.

    python benchmarks/other_ops.py

The network is that of the tutorial's example 5, without dropout, on a batch of 128. JAX has it in
both layouts, and the faster counts.
"""

import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt

from reproductions.data import load
from symbolic import conv2d, fast_mode, max_pool_2d
from symbolic.network import cross_entropy, rectify

SHAPES = [(32, 1, 3, 3), (64, 32, 3, 3), (128, 64, 3, 3), (1152, 625), (625, 10)]
BORDERS = ["full", "valid", "valid"]


def compile_fast_gradient(weights: list[np.ndarray]) -> Callable[..., Any]:
    X, Y = pt.ftensor4(), pt.fmatrix()
    w = list(map(pytensor.shared, weights))
    h = X
    for filters, border in zip(w, BORDERS, strict=False):
        h = max_pool_2d(rectify(conv2d(h, filters, border)), (2, 2))
    cost = cross_entropy(rectify(h.flatten(2) @ w[3]) @ w[4], Y)
    return pytensor.function([X, Y], [cost, *pytensor.grad(cost, w)], mode=fast_mode())


def compile_jax_gradient(weights: list[np.ndarray], layout: str) -> Callable[..., Any]:
    order = ["NCHW".index(axis) for axis in layout]

    def cost(w: Any, h: Any, y: Any) -> Any:
        h, window = h.transpose(order), [(1, 1, 2, 2)[axis] for axis in order]
        for filters, border in zip(w, BORDERS, strict=False):
            padding = [(2, 2) if border == "full" else (0, 0)] * 2
            h = jax.lax.conv_general_dilated(
                h,
                filters[..., ::-1, ::-1],
                (1, 1),
                padding,
                dimension_numbers=(layout, "OIHW", layout),
            )
            h = jax.lax.reduce_window(jax.nn.relu(h), -np.inf, jax.lax.max, window, window, "SAME")
        h = h.transpose(np.argsort(order)).reshape(len(y), -1)
        return -(jax.nn.log_softmax(jax.nn.relu(h @ w[3]) @ w[4]) * y).sum(axis=1).mean()

    gradient, w = jax.jit(jax.value_and_grad(cost)), jax.device_put(weights)
    return lambda x, y: jax.block_until_ready(gradient(w, x, y))


def compile_periodic_eigh(period: int) -> Callable[[], Any]:
    t, Q = pytensor.shared(0), pytensor.shared(np.eye(300))
    C = pytensor.shared(np.cov(np.random.default_rng(0).normal(size=(300, 400))))
    new_Q = pytensor.ifelse(pt.eq(t % period, 0), pt.linalg.eigh(C)[1], Q)
    return pytensor.function([], updates=[(t, t + 1), (Q, new_Q)], mode=fast_mode())


def time_in_milliseconds(function: Callable[[], Any], number: int) -> float:
    time.sleep(0.3)  # for the last contender's threads to stop spinning
    return timeit.timeit(function, number=number) * 1000 / number


if __name__ == "__main__":
    rng, data = np.random.default_rng(0), load(quick=True)
    weights = [(0.05 * rng.normal(size=shape)).astype("float32") for shape in SHAPES]
    x = data.train_images[:128].reshape(-1, 1, 28, 28) / np.float32(255)
    y = np.eye(10, dtype="float32")[data.train_labels[:128]]
    gradients = {"fast mode": compile_fast_gradient(weights)}
    gradients |= {
        f"JAX, {layout}": compile_jax_gradient(weights, layout) for layout in ("NCHW", "NHWC")
    }
    costs = [float(gradient(x, y)[0]) for gradient in gradients.values()]
    np.testing.assert_allclose(costs, costs[0], rtol=1e-5)
    rounds = [
        {n: time_in_milliseconds(lambda g=g: g(x, y), 10) for n, g in gradients.items()}
        for _ in range(5)
    ]
    for name in gradients:
        print(
            f"Convolutional gradient, {name}: {statistics.median(r[name] for r in rounds):.3g} ms"
        )
    for period in 1, 20:
        step = compile_periodic_eigh(period)
        step()
        milliseconds = time_in_milliseconds(step, 100)
        print(f"eigh of 300 × 300, every {period} steps: {milliseconds:.3g} ms a step")
