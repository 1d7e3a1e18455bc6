"""Annotations that declare the valid range of a hyperparameter, as in `rho: Decay = 0.9`.

`Annotated[Decay, SearchRange(0.5, 0.98)]` also declares the values that `--tune` tries.
"""

from dataclasses import dataclass
from typing import Annotated

from symbolic.updates.hyperparameters import Hyperparameter, Range


@dataclass(frozen=True)
class SearchRange:
    """The interval from which a search draws a hyperparameter, written `low..high` in a SPEC."""

    low: float
    high: float


NotNegative = Annotated[Hyperparameter, Range("zero or more", lambda value: value >= 0)]
Positive = Annotated[Hyperparameter, Range("above zero", lambda value: value > 0)]
Decay = Annotated[Hyperparameter, Range("at least 0 and below 1", lambda value: 0 <= value < 1)]
StrictDecay = Annotated[Hyperparameter, Range("above 0 and below 1", lambda value: 0 < value < 1)]
PositiveFraction = Annotated[
    Hyperparameter, Range("above 0 and at most 1", lambda value: 0 < value <= 1)
]
AtLeastOne = Annotated[Hyperparameter, Range("1 or more", lambda value: value >= 1)]
PositiveInteger = Annotated[
    Hyperparameter, Range("a positive integer", lambda value: value >= 1 and value % 1 == 0)
]
