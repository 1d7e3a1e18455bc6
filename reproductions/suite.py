"""`descent suite`: score rules with fixed hyperparameters against AdamW tuned for each problem."""

from pathlib import Path
from typing import Any

import click

from reproductions.analysis.formats import TABLE_FORMATTERS
from reproductions.common.console import Command, out_option
from reproductions.data import data_options
from reproductions.problems.suite import get_suite_problems
from reproductions.scoring.driver import DEFAULT_METHODS, export_page_and_figure, suite
from reproductions.scoring.folder import read
from reproductions.scoring.page import PAGE_NAME, format_page
from reproductions.scoring.problem_selection import GROUPS_BY_NAME
from reproductions.storage.measurement import read_files


@click.command(cls=Command)
@click.option(
    "--method",
    "methods",
    metavar="SPEC",
    multiple=True,
    default=DEFAULT_METHODS,
    show_default=True,
    help='A built-in method, or a rule in your file, "my_rules.py:Lion". Of a grid, only the best '
    "point is scored. Repeatable.",
)
@click.option(
    "--problem",
    "problems",
    metavar="NAME",
    multiple=True,
    help=f"Run only these: {', '.join(get_suite_problems({}))}; one of the groups "
    f'{", ".join(GROUPS_BY_NAME)}; or a problem in your file, "my_model.py:problem". Repeatable.',
)
@data_options
@click.option("--fashion", type=click.Path(path_type=Path), help="Your copy of Fashion-MNIST.")
@click.option("--jobs", default=1, show_default=True, help="The number of worker processes.")
@click.option("--stored", is_flag=True, help="Train nothing, and print the stored scores.")
@click.option(
    "--format", "output_format", type=click.Choice([*TABLE_FORMATTERS, "csv"]), default="text"
)
@out_option("The output directory.  [default: results/suite, or results/suite-quick]")
def main(out: Path | None, stored: bool, output_format: str, **options: Any) -> None:
    """Score each method by the epochs and seconds that it takes to match tuned AdamW's 10 epochs.

    With --quick, it runs four of the problems with one seed, on the sample of MNIST.
    """
    out = out or Path("results", "suite-quick" if options["quick"] else "suite")
    if stored:
        export_page_and_figure(out)
    else:
        suite(out=out, **options)
    if output_format == "csv":
        click.echo(read_files(out)["scores.csv"], nl=False)
    else:
        click.echo(format_page(read(out), output_format), nl=False)
    click.echo(f"Saved {out / PAGE_NAME}, scores.csv and suite.png", err=output_format != "text")


if __name__ == "__main__":
    main()
