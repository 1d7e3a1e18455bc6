"""Two models that predict the next token. A batch is the tokens and their successors.

Both arrays have a row for each sequence, and may be truncated to any length.
"""

from collections.abc import Callable

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from reproductions.problems.problem import Problem
from reproductions.problems.small_models.layers import (
    LayerBuilder,
    sample_problem,
    sparse_cross_entropy,
)
from symbolic.full_batch.base import Batch


def build_transformer(
    *,
    batch: int,
    length: int,
    width: int,
    heads: int,
    vocabulary: int,
    depth: int = 2,
    steps: int = 100,
    seed: int = 0,
) -> Problem:
    """Return a causal transformer with layer normalisation before each attention and MLP block."""
    if width % heads:
        raise ValueError(f"width is {width}; expected a multiple of the {heads} heads.")
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    tokens, targets = pt.imatrix("tokens"), pt.imatrix("targets")
    embeddings = layers.add_normal_parameter("tokens", (vocabulary, width), 0.1)
    positions = layers.add_normal_parameter("positions", (length, width), 0.1)
    h = embeddings[tokens] + positions[: tokens.shape[1]]
    for i in range(depth):
        x = layers.add_normalisation(f"{i}.norm1", h, width, axis=-1)
        h = h + _add_attention(layers, str(i), x, width, heads)
        x = layers.add_normalisation(f"{i}.norm2", h, width, axis=-1)
        x = _gelu(layers.add_dense(f"{i}.up", x, width, 4 * width))
        h = h + layers.add_dense(f"{i}.down", x, 4 * width, width)
    h = layers.add_normalisation("norm", h, width, axis=-1)
    cost = sparse_cross_entropy(layers.add_dense("out", h, width, vocabulary), targets)
    sample_batch = _create_token_sampler(rng, batch, length, vocabulary)
    return sample_problem(cost, layers, [tokens, targets], steps, sample_batch)


def _add_attention(
    layers: LayerBuilder, name: str, x: TensorVariable, width: int, heads: int
) -> TensorVariable:
    """Return the causal multi-head self-attention of `x`."""
    batch = x.shape[0]
    length = x.shape[1]
    head_width = width // heads

    def project_to_heads(role: str) -> TensorVariable:
        projected = layers.add_linear(f"{name}.{role}", x, width, width)
        return projected.reshape((batch, length, heads, head_width)).transpose(0, 2, 1, 3)

    queries = project_to_heads("query")
    keys = project_to_heads("key")
    values = project_to_heads("value")
    scores = queries @ keys.transpose(0, 1, 3, 2) / np.float32(head_width**0.5)
    is_visible = pt.arange(length)[:, None] >= pt.arange(length)
    attention_weights = pt.special.softmax(
        pt.where(is_visible, scores, np.float32(-np.inf)), axis=-1
    )
    attended = (attention_weights @ values).transpose(0, 2, 1, 3).reshape((batch, length, width))
    return layers.add_dense(f"{name}.mix", attended, width, width)


def _gelu(x: TensorVariable) -> TensorVariable:
    return 0.5 * x * (1 + pt.erf(x / np.float32(2**0.5)))


def build_lstm(
    *, batch: int, length: int, width: int, vocabulary: int, steps: int = 100, seed: int = 0
) -> Problem:
    """Return one LSTM layer between an embedding and a softmax."""
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    tokens, targets = pt.imatrix("tokens"), pt.imatrix("targets")
    embeddings = layers.add_normal_parameter("tokens", (vocabulary, width), 1)
    w_input = layers.add_normal_parameter("input", (width, 4 * width), width**-0.5)
    w_recurrent = layers.add_normal_parameter("recurrent", (width, 4 * width), width**-0.5)
    bias = layers.add_parameter("bias", np.repeat([0, 1, 0, 0], width))  # 1 for the forget gate

    def compute_step(
        x: TensorVariable, h: TensorVariable, cell: TensorVariable
    ) -> tuple[TensorVariable, TensorVariable]:
        gates = x @ w_input + h @ w_recurrent + bias
        input_gate = pt.sigmoid(gates[:, :width])
        forget_gate = pt.sigmoid(gates[:, width : 2 * width])
        candidate = pt.tanh(gates[:, 2 * width : 3 * width])
        output_gate = pt.sigmoid(gates[:, 3 * width :])
        cell = forget_gate * cell + input_gate * candidate
        return output_gate * pt.tanh(cell), cell

    zeros = pt.zeros((tokens.shape[0], width), "float32")
    states, _ = pytensor.scan(
        compute_step,
        sequences=[embeddings[tokens.T]],
        outputs_info=[zeros, zeros],
        return_updates=False,
    )
    cost = sparse_cross_entropy(layers.add_dense("out", states, width, vocabulary), targets.T)
    sample_batch = _create_token_sampler(rng, batch, length, vocabulary)
    return sample_problem(cost, layers, [tokens, targets], steps, sample_batch)


def _create_token_sampler(
    rng: np.random.Generator, batch: int, length: int, vocabulary: int
) -> Callable[[], Batch]:
    """Return a function that samples token sequences from a random Markov chain.

    A token is a function of the previous token with probability 0.5, a function of the one before
    that with probability 0.4, and otherwise uniform. A model therefore benefits from context.
    """
    successor_at_lag_1 = rng.permutation(vocabulary)
    successor_at_lag_2 = rng.permutation(vocabulary)

    def sample_batch() -> Batch:
        tokens = rng.integers(vocabulary, size=(batch, length + 2), dtype="int32")
        for i in range(2, length + 2):
            choices = (
                successor_at_lag_1[tokens[:, i - 1]],
                successor_at_lag_2[tokens[:, i - 2]],
                tokens[:, i],
            )
            tokens[:, i] = np.choose(rng.choice(3, batch, p=[0.5, 0.4, 0.1]), choices)
        return tokens[:, 1:-1].copy(), tokens[:, 2:].copy()

    return sample_batch
