"""`descent parity-table`: each method's success rate against k, and studies of Bop."""

import re
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.table import Column, Table
lazy import pandas as pd

from plots.names import get_display_names
from reproductions.chain.plan import STUDIES, build_plan
from reproductions.common.console import Command, create_console, out_option, track_progress
lazy from reproductions.chain import table

# Each study's title and the settings that vary in it. The study "range" has only a figure.
_PRINTED_STUDIES = {
    "rates": ("Success rates", ["method", "k"]),
    "random": ("Random targets", ["method", "k"]),
    "tau": ("Bop against tau, k = 128", ["tau"]),
    "epsilon": ("Bop against epsilon, k = 128", ["epsilon"]),
    "size": ("Bop against k", ["tau", "k"]),
}


@click.command(cls=Command)
@click.option("--quick", is_flag=True, help="Use few seeds and sizes, and label the results so.")
@click.option(
    "--study", "studies", multiple=True, type=click.Choice(STUDIES), help="Run only this study."
)
@click.option(
    "--method", "methods", metavar="SPEC", multiple=True, help="A method, as in descent parity."
)
@click.option("--program", default="chain", help="A program, as in descent parity.")
@click.option("--k", "sizes", multiple=True, type=int, help="Measure the rates at this length.")
@click.option(
    "--seeds", type=click.IntRange(1, 10_000), help="Runs for each point.  [default: up to 100]"
)
@click.option(
    "--n_epochs", "--epochs", "max_epochs", type=int, help="The maximum number of epochs."
)
@out_option("[default: results/parity, with the suffixes -PROGRAM and -quick if they apply]")
def main(quick: bool, out: Path | None, **plan_options: Any) -> None:
    """Measure success rates against k, and how Bop's depends on its hyperparameters.

    Runs that are already stored are skipped. --study, --method and --k may be repeated; with
    --method or --k and no --study, only the rates are measured.
    """
    jobs = build_plan(quick, **plan_options)
    program = jobs[0].program
    suffix = "" if program.name == "chain" else "-" + re.sub(r"\W+", "-", program.name)
    out = out or Path("results", f"parity{suffix}-quick" if quick else f"parity{suffix}")
    points = table.summarize(table.complete(out, quick, jobs, track_progress))
    if quick:
        click.echo("Quick form: few seeds and sizes.")
    for study, (title, varied_columns) in _PRINTED_STUDIES.items():
        if len(rows := points[points["study"] == study]):
            create_console().print(_build_terminal_table(rows, title, varied_columns))
    paths = [out / table.RUNS_FILENAME, *table.draw(out, out)]
    click.echo(f"Saved {', '.join(map(str, paths))}")


def _build_terminal_table(points: pd.DataFrame, title: str, varied_columns: list[str]) -> Table:
    """Return one study's `points`, sorted by `varied_columns`, without any empty column."""
    points = points.replace({"method": get_display_names(points["method"])})
    points = points.sort_values(varied_columns)
    rows = list(points.itertuples())
    columns = {name: list(map(str, points[name])) for name in varied_columns} | {
        "solved": [f"{row.solved}/{row.runs}" for row in rows],
        "95% interval": [f"{row.rate_low:.0%}-{row.rate_high:.0%}" for row in rows],
        "published": [f"{rate:.0%}" if rate >= 0 else "" for rate in points["published_rate"]],
        "median epochs": [f"{row.median_epochs:,.0f}" if row.solved else "" for row in rows],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    header = [Column(name, justify="right", overflow="fold") for name in columns]
    terminal_table = Table(*header, title=title, box=box.SIMPLE_HEAD)
    for cells in zip(*columns.values(), strict=True):
        terminal_table.add_row(*cells)
    return terminal_table


if __name__ == "__main__":
    main()
