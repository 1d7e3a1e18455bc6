"""`descent summary`: statistics over seeds for each method's best hyperparameters."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import click
import pandas as pd

from reproductions.analysis.formats import TABLE_FORMATTERS
from reproductions.analysis.method_names import filter_methods, resolve_renames
from reproductions.analysis.options import by_option, epoch_option
from reproductions.analysis.pooling import read_directories
from reproductions.analysis.report import export_summary, print_summary
from reproductions.analysis.selection import Epoch
from reproductions.analysis.summary import summarize_results
from reproductions.common.console import Command
from reproductions.storage.manifest import Json
from reproductions.storage.migration import read_manifest


def summary(
    results: pd.DataFrame | Path | str,
    y: str | Sequence[str] | None = None,
    baseline: str | None = None,
    target: float | None = None,
    methods: Mapping[str, Json] | None = None,
    *,
    epoch: Epoch = None,
    by: str | None = None,
    only: Sequence[str] = (),
) -> pd.DataFrame:
    """Return a row for each method, dropout value and metric of a results directory or table.

    docs/formats.md defines the columns. For a table, `methods` can give each
    label's hyperparameters. For a directory, they are read from its manifest. The other
    arguments are the options of `descent summary`.
    """
    if not isinstance(results, pd.DataFrame):
        methods = read_manifest(Path(results)).methods
        results = read_directories([Path(results)])
    return summarize_results(filter_methods(results, only), y, baseline, target, methods, epoch, by)


@click.command(cls=Command)
@click.argument(
    "directory", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--y",
    multiple=True,
    help="A metric to report. Repeatable.  [default: the test metric, or else the validation one]",
)
@click.option(
    "--baseline", help="A method, or one configuration of it.  [default: rmsprop, or the first]"
)
@click.option(
    "--target",
    type=float,
    help="The target value of the first --y.  [default: the baseline's worst final value]",
)
@epoch_option
@by_option
@click.option("--only", metavar="LABEL", multiple=True, help="Use only these methods. Repeatable.")
@click.option(
    "--rename", nargs=2, metavar="LABEL NEW", multiple=True, help="Show LABEL as NEW. Repeatable."
)
@click.option(
    "--format", "table_format", type=click.Choice([*TABLE_FORMATTERS, "csv"]), default="text"
)
def main(
    directory: Path,
    y: Sequence[str],
    baseline: str | None,
    target: float | None,
    epoch: Epoch,
    by: str | None,
    only: Sequence[str],
    rename: Sequence[tuple[str, str]],
    table_format: str,
) -> None:
    """Print and save each method's best hyperparameters, with a mean and interval over seeds."""
    results = read_directories([directory])
    methods = read_manifest(directory).methods
    table = summary(results, y, baseline, target, methods, epoch=epoch, by=by, only=only)
    print_summary(table, table_format, resolve_renames(results["method"].unique(), dict(rename)))
    click.echo(f"Saved {export_summary(table, directory)}", err=table_format != "text")


if __name__ == "__main__":
    main()
