"""A sweep's progress display, for a terminal and for a notebook."""

import time

from rich import progress
lazy from IPython.display import Pretty, display

from reproductions.common.console import create_console, log_message
from reproductions.storage.runs import Row, Run

NOTEBOOK_REFRESH_SECONDS = 0.2
LOG_INTERVAL_SECONDS = 20


class TerminalProgress(progress.Progress):
    """Shows a bar for the sweep and one for each active run, and logs each run that finishes.

    A redirected log has no bars, so an epoch gets a line if there was none for a while.
    """

    def __init__(self, total_epochs: int) -> None:
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[note]}"),
            console=create_console(stderr=True),
            speed_estimate_period=3600,
            transient=True,
        )
        self._sweep_bar = self.add_task("All epochs", total=total_epochs, note="left")
        self._run_bars: dict[Run, progress.TaskID] = {}
        self._last_log_time = time.monotonic()

    def start_run(self, run: Run, completed_epochs: int, total_epochs: int) -> None:
        self._run_bars[run] = self.add_task(
            str(run), total=total_epochs, completed=completed_epochs, note="compiling"
        )

    def finish_epoch(self, run: Run, row: Row) -> None:
        note = f"cost {row['cost']:.3g}"
        run_task = self._tasks[self._run_bars[run]]
        self.update(run_task.id, advance=1, note=note)
        self.advance(self._sweep_bar)
        is_due = time.monotonic() - self._last_log_time >= LOG_INTERVAL_SECONDS
        if is_due and run_task.remaining and not self.console.is_interactive:
            self._log_line(f"{run}: {note} at epoch {row['epoch']} of {run_task.total}")

    def finish_run(self, run: Run, outcome: str) -> None:
        """Print the `outcome`, and subtract any epochs that `run` skipped from the total."""
        sweep_task = self._tasks[self._sweep_bar]
        run_task = self._tasks[self._run_bars.pop(run)]
        self.remove_task(run_task.id)
        skipped_epochs = max(0, run_task.remaining or 0)
        self.update(sweep_task.id, total=(sweep_task.total or 0) - skipped_epochs)
        self._log_line(f"{run}: {outcome}")

    def _log_line(self, message: str) -> None:
        self._last_log_time = time.monotonic()
        seconds = self._tasks[self._sweep_bar].time_remaining
        if seconds and not self.console.is_interactive:
            message += f" (about {seconds:.0f} s left)"
        self.console.print(message, soft_wrap=True)


class NotebookProgress:
    """Redraws one line. A notebook would keep each line of `TerminalProgress` as an output."""

    def __init__(self, total_epochs: int) -> None:
        self._total_epochs = total_epochs
        self._completed_epochs = 0
        self._remaining_epochs: dict[Run, int] = {}
        self._next_refresh_time = 0.0
        self._display = display(Pretty("Compiling"), display_id=True)

    def __enter__(self) -> NotebookProgress:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._display.update(Pretty(f"Trained {self._format_count()}."))

    def start_run(self, run: Run, completed_epochs: int, total_epochs: int) -> None:
        self._remaining_epochs[run] = total_epochs - completed_epochs

    def finish_epoch(self, run: Run, row: Row) -> None:
        self._completed_epochs += 1
        self._remaining_epochs[run] -= 1
        if time.monotonic() > self._next_refresh_time:
            self._next_refresh_time = time.monotonic() + NOTEBOOK_REFRESH_SECONDS
            self._display.update(Pretty(f"{self._format_count()}. {run}: cost {row['cost']:.3g}"))

    def finish_run(self, run: Run, outcome: str) -> None:
        """Log a failure, and subtract any epochs that `run` skipped from the total."""
        self._total_epochs -= max(0, self._remaining_epochs.pop(run))
        if outcome.startswith("failed"):
            log_message(f"{run}: {outcome}")

    def _format_count(self) -> str:
        return f"{self._completed_epochs:,} of {self._total_epochs:,} epochs"


type Progress = TerminalProgress | NotebookProgress


def create_progress(total_epochs: int) -> Progress:
    """Return the progress display that suits the environment."""
    if create_console().is_jupyter:
        return NotebookProgress(total_epochs)
    return TerminalProgress(total_epochs)
