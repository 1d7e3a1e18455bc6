"""Hessian-free with the default hyperparameters, written for JAX: one `jit` call an iteration.

It takes an iteration's eight batches as one, and linearises the network once for all its products.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

GRADIENT_BATCHES, CG_ITERATIONS = 8, 3


def build_hessian_free_epoch(
    compute_logits: Callable[..., Any], draw_masks: Callable[..., Any], weights: Any, X: Any, Y: Any
) -> Callable[[], float]:
    """Return a function that trains an epoch, counted as in HessianFree, and returns its cost."""
    import jax
    import jax.numpy as jnp

    def add_scaled(a: Any, factor: Any, b: Any) -> Any:
        return [u + factor * v for u, v in zip(a, b, strict=True)]

    def dot(a: Any, b: Any) -> Any:
        return sum((u * v).sum() for u, v in zip(a, b, strict=True))

    def build_curvature(w: Any, x: Any, y: Any, masks: Any, damping: Any) -> Any:
        """Return the product with G + λI, and the preconditioner."""
        outputs, jvp = jax.linearize(lambda w: compute_logits(w, x, masks), w)
        vjp, q = jax.linear_transpose(jvp, w), jax.nn.softmax(outputs)

        def multiply(v: Any) -> Any:
            weighted = q * jvp(v)
            (Gv,) = vjp((weighted - q * weighted.sum(axis=1, keepdims=True)) / len(x))
            return add_scaled(Gv, damping, v)

        zeros = [jnp.zeros((len(x), matrix.shape[1]), x.dtype) for matrix in w]
        _, pullback, inputs = jax.vjp(lambda z: compute_logits(w, x, masks, z), zeros, has_aux=True)
        squares = [(h**2).T @ d**2 / len(x) for h, d in zip(inputs, *pullback(q - y), strict=True)]
        return multiply, [(F + damping) ** 0.75 for F in squares]

    def iterate(state: Any, iteration: Any, xs: Any, ys: Any) -> Any:
        w, p, damping = state
        batch_indices, size = (
            (GRADIENT_BATCHES * iteration + jnp.arange(GRADIENT_BATCHES)) % len(xs),
            xs.shape[1],
        )
        x, y = (array[batch_indices].reshape(GRADIENT_BATCHES * size, -1) for array in (xs, ys))
        masks = draw_masks(jax.random.key(iteration), len(x))

        def compute_cost(w: Any) -> Any:
            return -(jax.nn.log_softmax(compute_logits(w, x, masks)) * y).sum(axis=1).mean()

        def select_batch(rows: Any) -> Any:
            return jax.lax.dynamic_slice_in_dim(rows, iteration % GRADIENT_BATCHES * size, size)

        cost, g = jax.value_and_grad(compute_cost)(w)
        A, M = build_curvature(w, *jax.tree.map(select_batch, (x, y, masks)), damping)
        p = [0.95 * part for part in p]
        r = [-part for part in add_scaled(g, 1, A(p))]
        s = jax.tree.map(jnp.divide, r, M)
        ry = dot(r, s)
        for _ in range(CG_ITERATIONS):
            As = A(s)
            alpha = ry / dot(s, As)
            p, r = add_scaled(p, alpha, s), add_scaled(r, -alpha, As)
            scaled = jax.tree.map(jnp.divide, r, M)
            ry, previous_ry = dot(r, scaled), ry
            s = add_scaled(scaled, ry / previous_ry, s)

        new_cost, slope = compute_cost(add_scaled(w, 1, p)), dot(g, p)
        ratio = (cost - new_cost) / (damping * dot(p, p) - dot(p, add_scaled(g, -1, r))) * 2
        damping *= jnp.where(ratio > 0.75, 2 / 3, jnp.where(ratio >= 0.25, 1, 3 / 2))
        backtrack_count, _ = jax.lax.while_loop(
            lambda t: (t[1] - cost > 0.01 * 0.8 ** t[0] * slope) & (t[0] < 60) & (slope < 0),
            lambda t: (t[0] + 1, compute_cost(add_scaled(w, 0.8 ** (t[0] + 1), p))),
            (0, new_cost),
        )
        batch_count = GRADIENT_BATCHES * (2 + backtrack_count) + 1 + (iteration > 0) + CG_ITERATIONS
        return (add_scaled(w, 0.8**backtrack_count * (slope < 0), p), p, damping), cost, batch_count

    step = jax.jit(iterate, donate_argnums=0)
    data = jnp.array(X), jnp.array(Y)
    state = [*map(jnp.array, weights)], [*map(jnp.zeros_like, weights)], jnp.ones((), X.dtype)
    iteration, batch_surplus = 0, 0

    def train_epoch() -> float:
        nonlocal state, iteration, batch_surplus
        costs = []
        batch_surplus -= len(X)
        while batch_surplus <= 0:
            state, cost, batch_count = step(state, iteration, *data)
            costs.append(cost)
            iteration += 1
            batch_surplus += int(batch_count)
        return float(np.mean(costs))

    return train_epoch
