"""Redrawing a sweep's figures during training, within a fixed fraction of the elapsed time."""

import time
from collections.abc import Callable
from timeit import timeit

import pandas as pd

from reproductions.analysis.figure_rows import select_curves
from reproductions.common.console import log_message

MAX_DRAWING_FRACTION = 0.015
INITIAL_ESTIMATE_SECONDS = 0.2  # for the calibration, which typically takes a tenth of that
FIGURE_COST_IN_CURVES = 4  # an empty figure takes as long to export as this many curves
CURVE_COST_IN_SELECTIONS = 3  # a curve takes at most this many calls of `select_curves` on one row


class LiveExport:
    """Exports figures whenever the time spent on them, including the next, fits the fraction.

    The next export's time is estimated from its number of curves and the slowest time per curve so
    far. Before the first, the time per curve is calibrated by timing a selection.
    """

    def __init__(
        self, read_table: Callable[[], pd.DataFrame], export: Callable[[pd.DataFrame], object]
    ) -> None:
        self._read_table = read_table
        self._export = export
        self._start_time = time.monotonic()
        self._spent_seconds = 0.0
        self._estimated_seconds = INITIAL_ESTIMATE_SECONDS
        self._seconds_per_curve = 0.0

    def export_if_due(self) -> None:
        start_time = time.monotonic()
        allowed_seconds = MAX_DRAWING_FRACTION * (start_time - self._start_time)
        available_seconds = allowed_seconds - self._spent_seconds
        if available_seconds < self._estimated_seconds:
            return
        try:
            self._export_within(available_seconds)
        except Exception as error:
            log_message(f"The figures were not updated, but training continues: {error!r}")
            self._estimated_seconds *= 2  # exponential backoff
        self._spent_seconds += time.monotonic() - start_time

    def _export_within(self, available_seconds: float) -> None:
        """Update the estimate, and export the figures if it is at most `available_seconds`."""
        start_time = time.monotonic()
        table = self._read_table()
        if not self._seconds_per_curve:
            self._seconds_per_curve = _estimate_seconds_per_curve(table)
        labels_by_figure = table.groupby("dropout")["method"]
        curve_count = (labels_by_figure.nunique() + FIGURE_COST_IN_CURVES).sum()
        self._estimated_seconds = curve_count * self._seconds_per_curve
        if self._estimated_seconds <= available_seconds:
            self._export(table)
            self._estimated_seconds = max(self._estimated_seconds, time.monotonic() - start_time)
            self._seconds_per_curve = self._estimated_seconds / curve_count


def _estimate_seconds_per_curve(table: pd.DataFrame) -> float:
    """Time a selection with `timeit`, which excludes garbage collection."""
    seconds = timeit(lambda: select_curves(table.head(1)), timer=time.monotonic, number=1)
    return CURVE_COST_IN_SELECTIONS * seconds
