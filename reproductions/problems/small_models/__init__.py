"""Six small models of different types, written in ordinary PyTensor.

Each builder maps sizes to a `Problem` in float32. All of them take `batch`, the batch size;
`steps`, the number of training batches; and `seed`, which fixes the initial weights and the data.
"""

from collections.abc import Callable

from reproductions.problems.problem import Problem
from reproductions.problems.small_models.images import build_residual_network, build_vae
from reproductions.problems.small_models.sequences import build_lstm, build_transformer
from reproductions.problems.small_models.tabular import build_count_regression, build_factorisation

MODELS: dict[str, Callable[..., Problem]] = {
    "transformer": build_transformer,
    "lstm": build_lstm,
    "factorisation": build_factorisation,
    "counts": build_count_regression,
    "residual": build_residual_network,
    "vae": build_vae,
}
