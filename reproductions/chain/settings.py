"""The settings that define a run of a Boolean program, apart from its seed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from reproductions.common.errors import InputError, check_integers
lazy from reproductions.chain.programs import Program
lazy from reproductions.chain.run_graph import Task
lazy from reproductions.methods.specs import Method

METHODS = ("relaxed", "gumbel", "ste", "bop")  # indexed by --type, as in the post's repository
TARGETS = ("zeros", "random")
MAX_K = 2**22
MAX_BATCH_VARIABLES = 2**16  # k times the number of runs that are trained together

RULE_HYPERPARAMETERS = ("tau", "gamma", "lr")
HYPERPARAMETERS = ("tau", "gamma", "epsilon", "lr", "alpha", "max_ent")
# The post's values. `alpha` and `max_ent` select another initialization than the post's.
DEFAULTS: dict[str, dict[str, Any]] = {
    "relaxed": {"lr": 0.001},
    "gumbel": {"lr": 0.001},
    "ste": {"lr": 0.001, "epsilon": 1e-7},
    "bop": {"tau": 0.1, "gamma": 1 - 1e-5, "epsilon": 1e-7},
}

# The limits on ε and lr keep squared gradients and logits within float32.
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "k": (f"from 2 to {MAX_K:,}", lambda k: 2 <= k <= MAX_K),
    "max_epochs": ("from 1 to 1e12", lambda n: 1 <= n <= 10**12),
    "tau": ("from 0 to 1e30", lambda tau: 0 <= tau <= 1e30),
    "gamma": ("above 0 and below 1 (it is the decay: 0.99999 in the post)", lambda g: 0 < g < 1),
    "epsilon": ("from 1e-18 to 1", lambda epsilon: 1e-18 <= epsilon <= 1),
    "lr": ("above 0 and at most 1000", lambda lr: 0 < lr <= 1000),
    "alpha": ("above 0", lambda alpha: 0 < alpha < math.inf),
}


@dataclass(frozen=True)
class Settings:
    """A method's label and a program's size. A hyperparameter that is None isn't overridden."""

    method: str
    k: int
    target: str
    max_epochs: int
    tau: float | None = None
    gamma: float | None = None
    epsilon: float | None = None
    lr: float | None = None
    alpha: float | None = None
    max_ent: float | None = None

    @classmethod
    def of(
        cls,
        method: str,
        k: int,
        target: str = "zeros",
        max_epochs: int | None = None,
        **hyperparameters: float | None,
    ) -> Settings:
        """Return validated settings, with the post's value for any omitted hyperparameter."""
        if target not in TARGETS:
            raise InputError(f"There is no target {target!r}: choose from {', '.join(TARGETS)}.")
        if max_epochs is None:
            max_epochs = max(20_000, 4 * k if method.startswith(("bop", "bits+")) else 0)
        hyperparameters = DEFAULTS.get(method, {}) | hyperparameters
        for name, value in ({"k": k, "max_epochs": max_epochs} | hyperparameters).items():
            check_range(name, value)
        check_integers(k=k, max_epochs=max_epochs)
        return cls(method, int(k), target, int(max_epochs), **hyperparameters)

    def build_task(self, program: Program) -> Task:
        options = self.target, self.epsilon, self.alpha, bool(self.max_ent)
        return Task(program, self.k, self.max_epochs, *options)

    def apply_to(self, method: Method) -> Method:
        """Return `method` with those of RULE_HYPERPARAMETERS that these settings have."""
        values = {name: getattr(self, name) for name in RULE_HYPERPARAMETERS}
        overrides = {name: value for name, value in values.items() if value is not None}
        return replace(method, hyperparameters=method.hyperparameters | overrides)

    def split_seeds(self, seeds: list[int]) -> list[list[int]]:
        """Return `seeds` in groups that are small enough to train and store together."""
        size = max(1, MAX_BATCH_VARIABLES // self.k)
        return [seeds[start : start + size] for start in range(0, len(seeds), size)]


def check_range(name: str, value: float | None) -> None:
    """Raise InputError if `value` is outside the range of the setting `name`."""
    if name in _RANGES and value is not None:
        description, is_valid = _RANGES[name]
        if not is_valid(value):
            raise InputError(f"{name} is {value}, but must be {description}.")


def estimate_tau_range(k: int, gamma: float, epsilon: float) -> tuple[float, float]:
    """Return approximate bounds on the τ with which Bop solves a chain in under `k` epochs.

    A wrong output changes the momentum m by (1 − γ)/ε. One such increment must flip a bit, so it
    bounds τ from above. Two opposite increments must not, but decay leaves a residual of 1 − γ
    of an increment for each epoch between them. Over about k epochs the residuals accumulate as
    a random walk, which bounds τ from below.
    """
    increment = (1 - gamma) / epsilon
    return increment * (1 - gamma) * math.sqrt(k), increment
