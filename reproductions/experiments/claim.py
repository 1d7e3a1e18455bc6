"""A claim with its test results, and the number formats that findings use."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

import pandas as pd


class Origin(Enum):
    """Where a claim comes from."""

    STATEMENT = auto()  # the post asserts it
    CONJECTURE = auto()  # the post offers it as a possible explanation
    OPEN_QUESTION = auto()  # the post asks it without answering
    ADDED = auto()  # it is not in the post


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A claim, the test that decides it, and the results of that test."""

    statement: str
    origin: Origin = Origin.STATEMENT
    test: str  # the cases that are tested, and the criterion for passing
    outcomes: Iterable[object]  # for each case, whether it passed
    finding: str  # one sentence with a few numbers, which is true whatever the verdict
    table: pd.DataFrame  # the report takes its header from the index names and the columns
    seed_count: int
    figure_name: str | None = None  # the stem of a PNG file

    @property
    def verdict(self) -> str:
        """Whether the claim holds in all, some or none of its cases."""
        passed = [bool(outcome) for outcome in self.outcomes]
        if not passed:
            raise ValueError(f"The stored results have no case for the claim: {self.statement}")
        if all(passed):
            return "holds"
        return "holds in part" if any(passed) else "doesn't hold"


def format_number(value: float) -> str:
    """Format `value` to two significant digits, or as an integer from 100 to a million."""
    if math.isinf(value):
        return "∞"
    if math.isnan(value):
        return "none"
    return f"{value:,.0f}" if 99.5 <= abs(value) < 1e6 else f"{value:.2g}"


def format_percent(fraction: float) -> str:
    return f"{fraction:.0%}"


def format_count(flags: Iterable[object], noun: str = "cases") -> str:
    """Format the number of true `flags`, as in "3 of 4 cases"."""
    values = [bool(flag) for flag in flags]
    return f"{sum(values)} of {len(values)} {noun}"
