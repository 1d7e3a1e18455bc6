"""The small models in JAX, trained by Adam from the same weights on the same batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import peers
from jax import Array
from jax.scipy.special import gammaln

from reproductions.problems.problem import Problem
from reproductions.problems.small_models.layers import EPSILON
from reproductions.problems.small_models.tabular import L2_PENALTY
from symbolic.ops.random.noise import compute_uniform_sample

Weights = Mapping[str, Array]
Carry = tuple[list[Array], list[list[Array] | Array]]  # the weights, and Adam's state


class Context(NamedTuple):
    """What a cost may need besides the weights and the batch."""

    sizes: Mapping[str, int]
    noise_states: Sequence[np.ndarray]  # the initial state of each draw of `symbolic.Noise`
    step_index: Array  # the number of steps so far

    def draw_uniform(self, draw: int, like: Array) -> Array:
        """Return the numbers that `symbolic.Noise` gives for this draw at this step."""
        key0, key1, _ = self.noise_states[draw]
        positions = jnp.arange(like.size, dtype="uint32").reshape(like.shape)
        return compute_uniform_sample(key0, key1, self.step_index, positions, jnp)


def apply_dense(w: Weights, name: str, x: Array) -> Array:
    return x @ w[f"{name}.w"] + w[f"{name}.b"]


def normalise(w: Weights, name: str, x: Array, axis: int) -> Array:
    centred = x - x.mean(axis, keepdims=True)
    variance = (centred**2).mean(axis, keepdims=True)
    return centred * jax.lax.rsqrt(variance + EPSILON) * w[f"{name}.gain"] + w[f"{name}.b"]


def cross_entropy(logits: Array, labels: Array) -> Array:
    chosen = jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    return (jax.nn.logsumexp(logits, axis=-1) - chosen).mean()


def transformer(w: Weights, context: Context, tokens: Array, targets: Array) -> Array:
    """Return the cost. Outside attention each position is a row, so that products are plain."""
    batch, length = tokens.shape
    by_head = batch, length, context.sizes["heads"], -1
    h = (w["tokens"][tokens] + w["positions"][:length]).reshape(batch * length, -1)
    is_visible = jnp.tri(length, dtype=bool)
    for i in range(context.sizes["depth"]):
        x = normalise(w, f"{i}.norm1", h, -1)
        q, k, v = ((x @ w[f"{i}.{role}.w"]).reshape(by_head) for role in ("query", "key", "value"))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        attention = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(h.shape)
        h = h + apply_dense(w, f"{i}.mix", mixed)
        x = apply_dense(w, f"{i}.up", normalise(w, f"{i}.norm2", h, -1))
        h = h + apply_dense(w, f"{i}.down", jax.nn.gelu(x, approximate=False))
    return cross_entropy(apply_dense(w, "out", normalise(w, "norm", h, -1)), targets.ravel())


def lstm(w: Weights, context: Context, tokens: Array, targets: Array) -> Array:
    """Return the cost. The products with the inputs are taken all at once, before the loop."""

    def step(state: tuple[Array, Array], from_input: Array) -> tuple[tuple[Array, Array], Array]:
        h, cell = state
        input_gate, forget_gate, candidate, output_gate = jnp.split(
            from_input + h @ w["recurrent"], 4, axis=1
        )
        cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
        h = jax.nn.sigmoid(output_gate) * jnp.tanh(cell)
        return (h, cell), h

    batch, length = tokens.shape
    zeros = jnp.zeros((batch, context.sizes["width"]))
    from_inputs = w["tokens"][tokens.T.ravel()] @ w["input"] + w["bias"]
    _, states = jax.lax.scan(step, (zeros, zeros), from_inputs.reshape(length, batch, -1))
    return cross_entropy(
        apply_dense(w, "out", states.reshape(length * batch, -1)), targets.T.ravel()
    )


def factorisation(w: Weights, context: Context, user: Array, item: Array, rating: Array) -> Array:
    user_factors, item_factors = w["users"][user], w["items"][item]
    biases = w["users.b"][user] + w["items.b"][item] + w["offset"]
    errors = (user_factors * item_factors).sum(axis=1) + biases - rating
    return (errors**2 + L2_PENALTY * (user_factors**2 + item_factors**2).sum(axis=1)).mean()


def counts(w: Weights, context: Context, x: Array, y: Array) -> Array:
    log_mean, log_r = x @ w["slopes"] + w["intercept"], w["log_dispersion"]
    r = jnp.exp(log_r)
    log_total = jnp.log(r + jnp.exp(log_mean))
    log_binomial = gammaln(y + r) - gammaln(r) - gammaln(y + 1)
    return -(log_binomial + r * (log_r - log_total) + y * (log_mean - log_total)).mean()


def residual(w: Weights, context: Context, images: Array, labels: Array) -> Array:
    def apply_normalised_layer(name: str, x: Array) -> Array:
        return normalise(w, name, x @ w[f"{name}.w"], 0)

    h = jax.nn.relu(apply_dense(w, "in", images))
    for i in range(context.sizes["depth"]):
        inner = jax.nn.relu(apply_normalised_layer(f"{i}.first", h))
        h = jax.nn.relu(h + apply_normalised_layer(f"{i}.second", inner))
    return cross_entropy(apply_dense(w, "out", h), labels)


def vae(w: Weights, context: Context, images: Array) -> Array:
    h = jax.nn.relu(apply_dense(w, "encoder", images))
    mean, log_variance = apply_dense(w, "mean", h), apply_dense(w, "log_variance", h)
    radius = jnp.sqrt(-2 * jnp.log(1 - context.draw_uniform(0, mean)))
    normal = radius * jnp.cos(2 * jnp.pi * context.draw_uniform(1, mean))
    code = mean + jnp.exp(log_variance / 2) * normal
    logits = apply_dense(w, "out", jax.nn.relu(apply_dense(w, "decoder", code)))
    reconstruction = (jax.nn.softplus(logits) - images * logits).sum(axis=1)
    divergence = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(axis=1) / 2
    return (reconstruction + divergence).mean()


COSTS: dict[str, Callable[..., Array]] = {
    cost.__name__: cost for cost in (transformer, lstm, factorisation, counts, residual, vae)
}


def initialize_backend() -> None:
    """Start JAX's back end, which is no part of any model's time or memory."""
    jnp.zeros(1).block_until_ready()


def build_epoch(
    model: str, sizes: Mapping[str, int], problem: Problem, use_scan: bool
) -> Callable[[], np.ndarray]:
    """Return a function that takes a step on each of the problem's batches, and returns the costs.

    The steps are one `scan` if `use_scan`, and else a call each. The batches stay in JAX's arrays,
    and nothing waits on a result before the last step.
    """
    names = [p.name for p in problem.params]
    initial_weights = [p.get_value() for p in problem.params]
    draws = sorted(problem.collect_updates(), key=lambda state: state.name)
    noise_states = [state.get_value() for state in draws]

    def step(carry: Carry, batch: Sequence[Array]) -> tuple[Carry, Array]:
        weights, state = carry
        context = Context(sizes, noise_states, step_index=state[-1].astype("uint32"))

        def cost(weights: list[Array]) -> Array:
            return COSTS[model](dict(zip(names, weights, strict=True)), context, *batch)

        value, gradients = jax.value_and_grad(cost)(weights)
        return peers.adam(jnp, weights, state, gradients), value

    carry = jax.device_put(
        (initial_weights, peers.make_initial_state("adam", initial_weights, np.array))
    )
    if use_scan:
        stacked = [np.stack(arrays) for arrays in zip(*problem.batches, strict=True)]
        arguments = jax.device_put([stacked])
        advance = jax.jit(lambda carry, data: jax.lax.scan(step, carry, data), donate_argnums=0)
    else:
        arguments = jax.device_put(list(problem.batches))
        advance = jax.jit(step, donate_argnums=0)

    def train_epoch() -> np.ndarray:
        nonlocal carry
        costs = []
        for argument in arguments:
            carry, cost = advance(carry, argument)
            costs.append(cost)
        jax.block_until_ready(carry)
        return np.ravel(costs)

    return train_epoch
