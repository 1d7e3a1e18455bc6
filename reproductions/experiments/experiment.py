"""The interface between an experiment's module and `descent claims`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from reproductions.experiments.claim import Claim
from reproductions.experiments.sweeps import Results, Sweep, SweepSizes


@dataclass(frozen=True)
class Measurement:
    """A computation other than a sweep, whose tables are stored in one subdirectory."""

    name: str  # of the subdirectory
    # Called with the subdirectory, and the options --data, --quick and --label.
    run: Callable[[Path, Path | None, bool, str | None], object]
    # Called with the subdirectory and the output directory. It returns the PNG files.
    draw_figures: Callable[[Path, Path], list[Path]] | None = None


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """What to train, and how to turn the stored results into verdicts and figures.

    A function in `claims` or `sweep_figures` is skipped if the results that it reads are missing.
    """

    plan_sweeps: Callable[[SweepSizes], Mapping[str, Sweep]] = lambda _: {}  # by subdirectory
    measurement: Measurement | None = None
    claims: Sequence[Callable[[Results], Claim | Iterable[Claim]]]
    sweep_figures: Sequence[Callable[[Results, Path], object]] = ()
