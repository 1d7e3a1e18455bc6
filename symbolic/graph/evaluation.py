"""Evaluation of a graph in NumPy, for results that are needed too rarely to justify compilation."""

from collections.abc import Mapping, Sequence

import numpy as np
import pytensor
from pytensor.compile import Mode
from pytensor.graph import Variable, graph_inputs

# FAST_COMPILE would merge additions into one ternary node, which PyTensor evaluates per element.
INTERPRETED_MODE = Mode(linker="py", optimizer="merge")


def evaluate_variables(
    variables: Sequence[Variable], input_values: Mapping[Variable, np.ndarray] = frozendict()
) -> dict[Variable, np.ndarray]:
    """Return the value of each of `variables`, without applying any default update."""
    unchanged = [
        (v, v) for v in graph_inputs(variables) if getattr(v, "default_update", None) is not None
    ]
    function = pytensor.function(
        list(input_values), list(variables), INTERPRETED_MODE, unchanged, on_unused_input="ignore"
    )
    with np.errstate(all="ignore"):
        return dict(zip(variables, function(*input_values.values()), strict=True))
