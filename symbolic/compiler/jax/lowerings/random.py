"""The lowerings of `MRG_RandomStreams`, `Noise` and PyTensor's random variables."""

from collections.abc import Callable, Sequence

import numpy as np
from pytensor.graph import Apply
from pytensor.tensor.random import basic
from pytensor.tensor.random.op import RandomVariable
lazy import jax
lazy import jax.numpy as jnp
lazy from pytensor.link.jax.dispatch.random import jax_sample_fn

from symbolic.compiler.jax.faults import Array
from symbolic.compiler.jax.tracing import Trace, register_lowering, to_jax, to_jax_unless_shape
from symbolic.ops.random.draw import Draw


def _draw_normal(key: Array, template: Array) -> Array:
    return jax.random.normal(key, template.shape)


def _draw_beta_binomial(key: Array, n: Array, a: Array, b: Array) -> Array:
    beta_key, binomial_key = jax.random.split(key)
    return jax.random.binomial(binomial_key, n, jax.random.beta(beta_key, a, b))


def _draw_negative_binomial(key: Array, n: Array, p: Array) -> Array:
    gamma_key, poisson_key = jax.random.split(key)
    return jax.random.poisson(poisson_key, jax.random.gamma(gamma_key, n) * (1 - p) / p)


# Samplers that PyTensor's JAX conversion lacks. Each takes a key and parameters of the full shape.
_SAMPLERS: dict[type, Callable[..., Array]] = {
    basic.GenGammaRV: lambda key, a, p, scale: jax.random.gamma(key, a / p) ** (1 / p) * scale,
    basic.GeometricRV: lambda key, p: jax.random.geometric(key, p),
    basic.HalfNormalRV: lambda key, loc, scale: loc + scale * abs(_draw_normal(key, loc)),
    basic.InvGammaRV: lambda key, a, scale: scale / jax.random.gamma(key, a),
    basic.LogNormalRV: lambda key, mu, sigma: jnp.exp(mu + sigma * _draw_normal(key, mu)),
    basic.WaldRV: lambda key, mean, scale: jax.random.wald(key, mean / scale) * scale,
    basic.BetaBinomialRV: _draw_beta_binomial,
    basic.NegBinomialRV: _draw_negative_binomial,
}


@register_lowering(Draw, inherited=True)
def lower_draw(trace: Trace, node: Apply, state: Array, *lengths: Array) -> Sequence[Array]:
    return node.op.draw(jnp, to_jax(state), [int(length) for length in lengths])


@register_lowering(RandomVariable, inherited=True)
def lower_random_variable(
    trace: Trace, node: Apply, key: Array, size: Array | None, *parameters: Array
) -> list[Array]:
    """Return the next key and a sample. In compiled code, a generator is a JAX key."""
    next_key, sample_key = jax.random.split(key)
    shape = None if size is None else tuple(np.asarray(size).tolist())
    if type(node.op) is basic.CategoricalRV:  # PyTensor's sampler takes logit(p) in place of log(p)
        return [next_key, jax.random.categorical(sample_key, jnp.log(parameters[0]), shape=shape)]
    if sampler := _SAMPLERS.get(type(node.op)):
        shape = np.broadcast_shapes(*(x.shape for x in parameters)) if shape is None else shape
        arrays = [jnp.broadcast_to(x, shape).astype("float64") for x in parameters]
        return [next_key, sampler(sample_key, *arrays)]
    sample = jax_sample_fn(node.op, node=node)
    arrays = [to_jax_unless_shape(x) for x in parameters]
    return [next_key, sample(sample_key, shape, node.outputs[1].dtype, *arrays)]
