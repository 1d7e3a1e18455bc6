"""Successive halving (Jamieson and Talwalkar, 2016): which trials of a search train further.

Each decision depends only on the stored rows, so a search has no state besides its runs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import pandas as pd

from reproductions.methods.specs import Method
from reproductions.storage.runs import Run
lazy from reproductions.analysis import selection  # a worker imports this module, and ranks nothing

HALVING_FRACTIONS = 1 / 8, 1 / 4, 1 / 2  # of the run's length
MIN_FINALIST_COUNT = 2


def plan_rounds(
    runs: Sequence[Run],
    methods: Mapping[str, Method],
    epochs: int,
    read_rows: Callable[[Sequence[Run]], pd.DataFrame],
) -> Iterator[tuple[list[Run], int]]:
    """Yield the runs of each round, and the epoch up to which the caller must train them.

    The trials of one search and dropout value compete on the first seed. The final round has every
    seed of the remaining trials, and all the runs that belong to no search. If each finalist of a
    search diverges or fails, its dropped trials get a further round each, until one completes.
    """
    seeds = sorted({run.seed for run in runs})
    searches: dict[tuple[int, str], list[Run]] = defaultdict(list)
    for run in runs:
        search_index = methods[run.method].search_index
        if search_index is not None and run.seed == seeds[0]:
            searches[search_index, run.dropout].append(run)

    dropped: dict[tuple[int, str], list[Run]] = defaultdict(list)  # the best first
    halving_epochs = {math.ceil(fraction * epochs) for fraction in HALVING_FRACTIONS} - {epochs}
    for epoch in sorted(halving_epochs):
        yield [run for trials in searches.values() for run in trials], epoch
        for key, trials in searches.items():
            searches[key], worse_half = _split_trials(trials, read_rows(trials), epoch)
            dropped[key] = worse_half + dropped[key]

    excluded: set[Run] = set()
    reserves: dict[tuple[int, str], list[Run]] = defaultdict(list)
    for key, trials in dropped.items():
        for trial in trials:
            last_row = read_rows([trial]).iloc[-1]
            if last_row["epoch"] >= epochs:  # after an earlier search, so it can be selected
                searches[key].append(trial)
            else:
                excluded.add(trial)
                if last_row["status"] == "ok":
                    reserves[key].append(trial)
    yield [run for run in runs if run._replace(seed=seeds[0]) not in excluded], epochs

    for key, trials in reserves.items():
        finalists = [trial._replace(seed=seed) for trial in searches[key] for seed in seeds]
        for trial in trials:
            if selection.has_finite_result(read_rows(finalists), epochs):
                break
            finalists = [trial._replace(seed=seed) for seed in seeds]
            yield finalists, epochs


def _split_trials(
    trials: Sequence[Run], rows: pd.DataFrame, epoch: int
) -> tuple[list[Run], list[Run]]:
    """Return the `trials` to keep and those to drop, by their `rows` up to `epoch`.

    The former keep their order, which breaks ties. The latter are sorted with the best first.
    """
    ranks = {label: rank for rank, label in enumerate(selection.rank_labels(rows, epoch))}
    kept_count = max(math.ceil(len(trials) / 2), MIN_FINALIST_COUNT)
    ranked = sorted(trials, key=lambda run: ranks[run.method])
    return [run for run in trials if ranks[run.method] < kept_count], ranked[kept_count:]
