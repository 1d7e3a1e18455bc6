"""The post's training step in JAX, in PyTorch and as a direct PyTensor port.

Each function takes (rule, dropout, weights, X, Y), with X and Y cut into batches, and returns a
function that trains for one epoch and returns its mean cost. Data stays in each library's own
arrays, and nothing waits on a result before the epoch's end.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from hessian_free_peer import build_hessian_free_epoch

Epoch = Callable[[], float]
KEEP_PROBABILITIES = (0.8, 0.5, 0.5)
LR, RHO, EPSILON, CHF_LR = 0.001, 0.9, 1e-6, 0.1


def rmsprop(xp: Any, w: Any, state: Any, g: Any) -> tuple[Any, Any]:
    """Return the new weights and state. `xp` is `jax.numpy` or `torch`."""
    acc = [RHO * a + (1 - RHO) * d * d for a, d in zip(state, g, strict=True)]
    return [p - LR * d / xp.sqrt(a + EPSILON) for p, d, a in zip(w, g, acc, strict=True)], acc


def adam(xp: Any, w: Any, state: Any, g: Any) -> tuple[Any, Any]:
    m, v, _, t = state
    m = [0.9 * a + 0.1 * d for a, d in zip(m, g, strict=True)]
    v = [0.999 * a + 0.001 * d * d for a, d in zip(v, g, strict=True)]
    rate = LR * xp.sqrt(1 - 0.999 ** (t + 1)) / (1 - 0.9 ** (t + 1))
    w = [p - rate * a / (xp.sqrt(b) + 1e-8) for p, a, b in zip(w, m, v, strict=True)]
    return w, [m, v, [], t + 1]


def smorms3(xp: Any, w: Any, state: Any, g: Any) -> tuple[Any, Any]:
    def update_parameter(p: Any, d: Any, mG: Any, mG2: Any, mem: Any) -> Any:
        r = 1 / (mem + 1)
        mG, mG2 = (1 - r) * mG + r * d, (1 - r) * mG2 + r * d * d
        x = mG * mG / (mG2 + 1e-16)
        return p - xp.minimum(LR, x) * d / (xp.sqrt(mG2) + 1e-16), mG, mG2, 1 + mem * (1 - x)

    w, *means = map(list, zip(*map(update_parameter, w, g, *state[:3], strict=True), strict=True))
    return w, [*means, state[3]]


def lion(xp: Any, w: Any, m: Any, g: Any) -> tuple[Any, Any]:
    w = [p - 1e-4 * xp.sign(0.9 * a + 0.1 * d) for p, a, d in zip(w, m, g, strict=True)]
    return w, [0.99 * a + 0.01 * d for a, d in zip(m, g, strict=True)]


def accumulate_gradient(xp: Any, w: Any, total: Any, g: Any) -> tuple[Any, Any]:
    """Sum the gradients, which is the minimum work of an evaluation of minimize."""
    return w, [a + d for a, d in zip(total, g, strict=True)]


FIRST_ORDER = {
    "rmsprop": rmsprop,
    "adam": adam,
    "smorms3": smorms3,
    "lion": lion,
    "minimize": accumulate_gradient,
}


def chf(w: Any, state: Any, g: Any, hessian_product: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Update each matrix separately, which avoids copying them into one flat vector."""
    mG, mG2, mHg, mem = state
    r = 1 / mem
    rn = 1 - r
    mG = [rn * m + r * d for m, d in zip(mG, g, strict=True)]
    mG2 = [rn * m + r * d * d for m, d in zip(mG2, g, strict=True)]
    mHg = [rn * m + r * h for m, h in zip(mHg, hessian_product(mG), strict=True)]
    gg = sum((m * m).sum() for m in mG)
    step = r * gg / (abs(sum((m * h).sum() for m, h in zip(mG, mHg, strict=True))) + 1e-8)
    mem = 1 + mem * (1 - CHF_LR * gg / sum(m.sum() for m in mG2))
    decayed = [[m * rn for m in means] for means in (mG, mG2, mHg)]
    return [p - step * m for p, m in zip(w, mG, strict=True)], [*decayed, mem]


def chf2(w: Any, z: Any, g: Any, hessian_product: Callable[[Any], Any]) -> tuple[Any, Any]:
    z = [0.9 * a - 0.1 * (h - d) for a, h, d in zip(z, hessian_product(z), g, strict=True)]
    return [p - a for p, a in zip(w, z, strict=True)], z


def make_initial_state(rule: str, weights: list[np.ndarray], convert: Callable[[Any], Any]) -> Any:
    def zeros() -> list[Any]:
        return [convert(np.zeros_like(w)) for w in weights]

    third_state = {"chf": zeros(), "adam": [], "smorms3": [z + 1 for z in zeros()]}.get(rule)
    number = convert(np.array(100 if rule == "chf" else 0, weights[0].dtype))
    return zeros() if third_state is None else [zeros(), zeros(), third_state, number]


def build_jax_epoch(rule: str, dropout: bool, weights: Any, X: np.ndarray, Y: np.ndarray) -> Epoch:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", X.dtype == "float64")

    def compute_logits(w: Any, h: Any, masks: Any, shifts: Any = None) -> Any:
        """With `shifts`, which are added to the layers' sums, it returns their inputs too."""
        inputs = []
        for layer, matrix in enumerate(w):
            h = jax.nn.relu(h) if layer else h
            inputs.append(
                jnp.where(masks[layer], h / KEEP_PROBABILITIES[layer], 0) if dropout else h
            )
            h = inputs[-1] @ matrix + shifts[layer] if shifts else inputs[-1] @ matrix
        return (h, inputs) if shifts else h

    def cost(w: Any, h: Any, y: Any, masks: Any) -> Any:
        return -(jax.nn.log_softmax(compute_logits(w, h, masks)) * y).sum(axis=1).mean()

    def draw_masks(key: Any, rows: int) -> Any:
        layers = zip(jax.random.split(key, 3), KEEP_PROBABILITIES, weights, strict=True)
        return [jax.random.bernoulli(k, keep, (rows, len(matrix))) for k, keep, matrix in layers]

    if rule == "hf":
        return build_hessian_free_epoch(compute_logits, draw_masks, weights, X, Y)

    def step(carry: Any, batch: Any) -> Any:
        (w, state), (x, y, key) = carry, batch
        masks = draw_masks(key, len(x))
        gradient = jax.value_and_grad(lambda w: cost(w, x, y, masks))
        if rule in FIRST_ORDER:
            value, g = gradient(w)
            return FIRST_ORDER[rule](jnp, w, state, g), value
        (value, g), linear = jax.linearize(gradient, w)
        return {"chf": chf, "chf2": chf2}[rule](w, state, g, lambda v: linear(v)[1]), value

    scan = jax.jit(lambda carry, batches: jax.lax.scan(step, carry, batches), donate_argnums=0)
    carry = [jnp.array(w) for w in weights], make_initial_state(rule, weights, jnp.array)
    xs, ys, key = jnp.array(X), jnp.array(Y), jax.random.key(0)

    def train_epoch() -> float:
        nonlocal carry, key
        key, subkey = jax.random.split(key)
        carry, costs = scan(carry, (xs, ys, jax.random.split(subkey, len(xs))))
        return float(costs.mean())

    return train_epoch


def _convert_to_torch(X: np.ndarray, Y: np.ndarray) -> list[Any]:
    import torch

    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    return list(zip(torch.from_numpy(X), torch.from_numpy(Y.argmax(axis=-1)), strict=True))


def _draw_torch_masks(x: Any, w: Any, dropout: bool) -> list[Any]:
    import torch

    pairs = zip(KEEP_PROBABILITIES, w, strict=True) if dropout else ()
    return [(torch.rand(len(x), len(matrix)) < keep) / keep for keep, matrix in pairs]


def _compute_torch_cost(w: Any, h: Any, y: Any, masks: Any) -> Any:
    import torch

    for layer, matrix in enumerate(w):
        h = torch.relu(h) if layer else h
        h = (h * masks[layer] if masks else h) @ matrix
    return torch.nn.functional.cross_entropy(h, y)


def build_torch_epoch(
    rule: str, dropout: bool, weights: Any, X: np.ndarray, Y: np.ndarray
) -> Epoch:
    import torch

    batches = _convert_to_torch(X, Y)
    w = [torch.tensor(matrix, requires_grad=True) for matrix in weights]
    state = make_initial_state(rule, weights, torch.tensor)

    def step(x: Any, y: Any) -> Any:
        nonlocal state
        value = _compute_torch_cost(w, x, y, _draw_torch_masks(x, w, dropout))
        g = torch.autograd.grad(value, w, create_graph=rule == "chf")
        with torch.no_grad():
            if rule == "rmsprop":
                for p, d, acc in zip(w, g, state, strict=True):
                    acc.mul_(RHO).addcmul_(d, d, value=1 - RHO)
                    p.addcdiv_(d, (acc + EPSILON).sqrt_(), value=-LR)
            else:
                new, state = chf(w, state, g, lambda v: torch.autograd.grad(g, w, v))
                torch._foreach_copy_(w, new)
        return value.detach()

    return lambda: float(torch.stack([step(x, y) for x, y in batches]).mean())


def build_compiled_torch_epoch(
    rule: str, dropout: bool, weights: Any, X: np.ndarray, Y: np.ndarray
) -> Epoch:
    """Return an epoch whose step is one compiled graph, which updates its state in place."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._pytree import tree_leaves

    def step(w: Any, state: Any, x: Any, y: Any) -> Any:
        leaves = [p.detach().requires_grad_() for p in w]
        value = _compute_torch_cost(leaves, x, y, _draw_torch_masks(x, w, dropout))
        g = torch.autograd.grad(value, leaves, create_graph=rule == "chf")
        with torch.no_grad():
            if rule == "rmsprop":
                new = rmsprop(torch, w, state, g)
            else:
                new = chf(w, state, g, lambda v: torch.autograd.grad(g, leaves, v))
            for old, updated in zip(tree_leaves((w, state)), tree_leaves(new), strict=True):
                old.copy_(updated)
        return value.detach()

    def make_state() -> tuple[Any, Any]:
        return [torch.tensor(w) for w in weights], make_initial_state(rule, weights, torch.tensor)

    batches = _convert_to_torch(X, Y)
    # Tracing first lets the compiler see through the double backward pass.
    compiled = torch.compile(make_fx(step)(*make_state(), *batches[0]), fullgraph=True)
    w, state = make_state()
    return lambda: float(torch.stack([compiled(w, state, x, y) for x, y in batches]).mean())


def build_direct_port_epoch(
    rule: str, dropout: bool, weights: Any, X: np.ndarray, Y: np.ndarray
) -> Epoch:
    """Return an epoch in PyTensor's default mode, with one flat vector for CHF."""
    import pytensor
    import pytensor.tensor as pt

    from symbolic import CHF, RMSprop

    if rule == "chf":
        params = [pytensor.shared(np.concatenate([matrix.ravel() for matrix in weights]))]
        ends = np.cumsum([matrix.size for matrix in weights]).tolist()
        pieces = zip(weights, ends, strict=True)
        w = [params[0][end - m.size : end].reshape(m.shape) for m, end in pieces]
    else:
        params = w = [pytensor.shared(matrix) for matrix in weights]
    x, y = pt.matrix(dtype=X.dtype), pt.matrix(dtype=X.dtype)
    h = x
    rng = initial_rng = pt.random.shared_rng(seed=0)
    for layer, matrix in enumerate(w):
        h = pt.maximum(h, 0) if layer else h
        if dropout:
            rng, mask = rng.bernoulli(KEEP_PROBABILITIES[layer], size=h.shape)
            h = h * mask.astype(X.dtype) / X.dtype.type(KEEP_PROBABILITIES[layer])
        h = h @ matrix
    cost = -(pt.special.log_softmax(h, axis=1) * y).sum(axis=1).mean()
    updates = {"rmsprop": RMSprop, "chf": CHF}[rule](cost, params)
    updates += [(initial_rng, rng)] if dropout else []
    step = pytensor.function([x, y], cost, updates=updates, trust_input=True)
    return lambda: float(np.mean([step(*batch) for batch in zip(X, Y, strict=True)]))


PEERS = {
    "JAX": build_jax_epoch,
    "PyTorch eager": build_torch_epoch,
    "torch.compile": build_compiled_torch_epoch,
    "direct port": build_direct_port_epoch,
}
