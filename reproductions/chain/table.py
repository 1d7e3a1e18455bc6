"""The table of parity runs: running the missing ones, summarizing them and drawing them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from scipy.stats import binomtest

from plots.parity import draw_bop_studies, draw_success_rates, draw_tau_range
from reproductions.chain.plan import PUBLISHED_PERCENTAGES, PUBLISHED_SIZES, Job, build_plan
from reproductions.chain.settings import Settings, estimate_tau_range
from reproductions.chain.stored_runs import (
    COLUMNS,
    POINT_COLUMNS,
    RUNS_FILENAME,
    build_table,
    decode_point,
    encode_point,
    encode_runs,
    export_tables,
    get_rows_by_seed,
    open_table,
)
from reproductions.common.errors import InputError, MissingInputError
from reproductions.common.files import lock_directory
from reproductions.storage.cache_key import CacheKey, RunId
from reproductions.storage.history import Header
from reproductions.storage.manifest import Json
from reproductions.storage.migration import read_manifest
from reproductions.storage.store import ResultStore
lazy from reproductions.chain.batch import start_batch
lazy from reproductions.chain.programs import Program
lazy from reproductions.methods.specs import Method, parse_methods
lazy from reproductions.sweep.invalidation import Candidate, Invalidator

_VERIFICATION_SEED_COUNT = 2  # for each point that another release stored

type ProgressTracker = Callable[[Sequence], Iterable]  # yields the items, and may display progress


def complete(
    folder: Path,
    quick: bool = False,
    jobs: Sequence[Job] | None = None,
    progress: ProgressTracker = iter,
) -> pd.DataFrame:
    """Run the seeds of `jobs` that are missing from `folder`, and return all its runs.

    `jobs` defaults to `build_plan(quick)`. Each batch is stored when it finishes.
    """
    jobs = jobs or build_plan(quick)
    program = jobs[0].program
    directory_settings = {} if program.name == "chain" else {"program": program.name}
    builder = _PointBuilder(program)
    with lock_directory(folder):
        store = open_table(folder)
        store.manifest.check_experiment(folder, store.manifest.kind, directory_settings)
        _check_compatibility(store, quick, jobs)
        points = [encode_point(job.study, quick, job.settings) for job in jobs]
        for job, point in zip(jobs, points, strict=True):  # rejects an invalid rule or program
            builder.headers[point] = builder.build_header(job.method, point)
        store.manifest.settings = directory_settings
        store.save_manifest()  # also migrates a directory in an older format
        try:
            methods = [job.method for job in jobs]
            invalidator = Invalidator(store, builder, methods, POINT_COLUMNS.index("method"))
            invalidator.update_entries(points, builder.verify_entry)
            for job, point in progress(list(zip(jobs, points, strict=True))):
                entry = store.select_entry(builder.headers[point])
                seeds = sorted(set(range(job.seed_count)) - get_rows_by_seed(entry).keys())
                for records in _run_in_batches(job.method, program, job.settings, seeds):
                    store.append_records(entry, records)
                    store.flush()
        finally:
            store.save_manifest()
            export_tables(store)
        return build_table(store.list_current_entries())[COLUMNS]


class _PointBuilder:
    """Computes the cache keys of the points of `program`, and verifies their entries."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.headers: dict[RunId, Header] = {}  # of the requested points

    def build_header(self, method: Method, run: RunId, epochs: int | None = None) -> Header:
        """Return the header of the point `run`, whose settings include its length."""
        if run in self.headers:
            return self.headers[run]
        _, _, settings = decode_point(run)
        batch = start_batch(settings.apply_to(method), settings.build_task(self._program), [0])
        return Header(run, batch.compute_key().bind_to(run), spec=method.spec)

    def compute_shared_key(self, run: RunId) -> CacheKey:
        (any_method,) = parse_methods(["bop"], is_boolean=True)
        task = decode_point(run)[2].build_task(self._program)
        return replace(start_batch(any_method, task, [0]).compute_key(), name="", rule="")

    def verify_entry(self, candidate: Candidate) -> bool:
        """Return whether every seed reproduces or, with the same graphs, the first ones."""
        rows_by_seed = get_rows_by_seed(candidate.entry)
        seed_count = _VERIFICATION_SEED_COUNT if candidate.has_same_graphs else None
        seeds = list(rows_by_seed)[:seed_count]
        _, _, settings = decode_point(candidate.header.run)
        batches = _run_in_batches(candidate.method, self._program, settings, seeds)
        rows = (record["row"] for records in batches for record in records)
        return all(row == rows_by_seed[row["seed"]] for row in rows)


def _run_in_batches(
    method: Method, program: Program, settings: Settings, seeds: list[int]
) -> Iterator[list[Json]]:
    """Run `seeds` to their end, and yield the history records of each batch."""
    for batch_seeds in settings.split_seeds(seeds):
        batch = start_batch(settings.apply_to(method), settings.build_task(program), batch_seeds)
        batch.advance(settings.max_epochs)
        yield encode_runs(batch.get_results())


def _check_compatibility(store: ResultStore, quick: bool, jobs: Sequence[Job]) -> None:
    """Raise InputError if `quick` or a job's `max_epochs` differs from that of the stored runs."""
    stored_limits = {}
    for entry in store.list_current_entries():
        if not entry.rows:
            continue
        study, is_quick, settings = decode_point(entry.header.run)
        if is_quick != quick:
            raise InputError(
                f"{store.directory} holds a {'quick' if is_quick else 'full'} table: "
                "choose another directory for this one."
            )
        stored_limits[study, replace(settings, max_epochs=0)] = settings.max_epochs
    for study, settings, *_ in jobs:
        limit = stored_limits.get((study, replace(settings, max_epochs=0)))
        if limit not in (None, settings.max_epochs):
            raise InputError(
                f"{store.directory} holds runs of {settings.method} at k = {settings.k} that end "
                f"at epoch {limit}, not {settings.max_epochs}: choose another directory."
            )


def read(folder: Path) -> pd.DataFrame:
    """Return a row for each run stored in `folder`, with the columns COLUMNS."""
    runs = build_table(open_table(folder).list_current_entries())
    path = folder / RUNS_FILENAME
    if runs.empty and not path.is_file():
        raise MissingInputError(
            f"There is no {path}: make it with descent parity-table --out {folder}."
        )
    if runs.empty:
        raise InputError(f"{path} has no rows.")
    return runs[COLUMNS]


def summarize(runs: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each point of each study, with these columns beside its settings:

    runs, solved, rate                            the counts of runs, and the fraction solved
    rate_low, rate_high, published_rate           the 95% Wilson interval, and Lu's published rate
    median_epochs, mean_epochs, fastest, slowest  statistics of the epochs of the solved runs
    flips_per_variable, rise_rate                 bit flips in a run, and the fraction of epochs in
                                                  which the count of wrong outputs rose
    """
    runs = runs.assign(
        solved_at=runs["epochs"].where(runs["solved"]), flips=runs["flips"] / (runs["k"] - 1)
    )
    points = runs.groupby(POINT_COLUMNS, dropna=False, sort=False).agg(
        runs=("seed", "size"),
        solved=("solved", "sum"),
        median_epochs=("solved_at", "median"),
        mean_epochs=("solved_at", "mean"),
        fastest=("solved_at", "min"),
        slowest=("solved_at", "max"),
        flips_per_variable=("flips", "mean"),
        rises=("rises", "sum"),
        total_epochs=("epochs", "sum"),
    )
    points = points.reset_index()
    points["rate"] = points["solved"] / points["runs"]
    points[["rate_low", "rate_high"]] = [
        tuple(binomtest(solved_count, run_count).proportion_ci(method="wilson"))
        for solved_count, run_count in zip(points["solved"], points["runs"], strict=True)
    ]
    points["rise_rate"] = points.pop("rises") / points.pop("total_epochs").clip(lower=1)
    published = pd.DataFrame(PUBLISHED_PERCENTAGES, index=PUBLISHED_SIZES).unstack() / 100
    points = points.join(published.rename("published_rate"), on=["method", "k"])
    # Only the chain has the target "zeros" in the study "rates".
    is_comparable = (points["study"] == "rates") & (points["target"] == "zeros")
    points["published_rate"] = points["published_rate"].where(is_comparable)
    return points


def draw(folder: Path, into: Path) -> list[Path]:
    """Draw the studies stored in `folder` to the directory `into`, and return the PNG paths."""
    points = summarize(read(folder))
    program_name = (read_manifest(folder).settings or {}).get("program", "")
    quick_note = "Quick form: few seeds and sizes" if points["quick"].any() else ""
    title = ". ".join(filter(None, [program_name, quick_note]))
    stems = []
    if len(rows := points[points["study"] == "rates"]):
        stems.append(into / "parity-rates")
        draw_success_rates(rows, title, stems[-1])
    if len(rows := points[points["study"].isin(["tau", "epsilon", "size"])]):
        stems.append(into / "parity-bop")
        draw_bop_studies(rows, title, stems[-1])
    if len(rows := points[points["study"] == "range"].copy()):
        stems.append(into / "parity-range")
        rows[["tau_low", "tau_high"]] = [
            estimate_tau_range(*row) for row in rows[["k", "gamma", "epsilon"]].to_numpy()
        ]
        draw_tau_range(rows, title, stems[-1])
    return [stem.with_suffix(".png") for stem in stems]
