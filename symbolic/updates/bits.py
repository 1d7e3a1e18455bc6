"""The annotation and the validation of parameters whose elements are all 0 or 1."""

from collections.abc import Callable, Iterable
from typing import Annotated

import numpy as np
from pytensor.compile import SharedVariable

from symbolic.updates.hyperparameters import get_rule_signature

Bits = Annotated[list[SharedVariable], "every element is 0 or 1"]


def requires_bits(rule: Callable[..., object]) -> bool:
    """Return whether `rule` declares its parameters as `params: Bits`."""
    arguments = get_rule_signature(rule).parameters.values()
    return any(argument.annotation is Bits for argument in arguments)


def check_bits(params: Iterable[SharedVariable], advice: str) -> None:
    """Raise ValueError, ending in `advice`, unless every element of `params` is 0 or 1."""
    for p in params:
        values = np.ravel(p.get_value(borrow=True))
        invalid_values = values[(values != 0) & (values != 1)]
        if invalid_values.size:
            raise ValueError(
                f"The weights must be 0 or 1, but {p} contains {invalid_values[0]}: {advice}."
            )
