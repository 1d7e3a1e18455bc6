"""`descent claims`: test each claim of the two posts against a measurement."""

import os
from pathlib import Path
from urllib.parse import quote

import click
from rich.console import Console

from reproductions.common.console import Command, log_message, out_option
from reproductions.common.files import write_atomically
from reproductions.data import data_options
from reproductions.experiments import registry, report
from reproductions.experiments.sweeps import Results
from reproductions.storage.migration import read_manifest


def describe_results(directory: Path, has_missing_inputs: bool) -> str:
    """Return the note that names the data set and says whether the results are partial."""
    all_settings = [read_manifest(path).settings or {} for path in sorted(directory.glob("*/"))]
    data = next((settings["data"] for settings in all_settings if "data" in settings), "no images")
    if "--quick" in data:
        note = f"QUICK RUN, on {data}: too few seeds and epochs for reliable verdicts."
    else:
        note = f"Measured on {data}. Costs are training costs, and medians over seeds."
    if has_missing_inputs:
        note += " Some claims are omitted because their results are missing."
    return note


def list_figure_urls(figure_directory: Path, page_directory: Path) -> dict[str, str]:
    """Return the URL of each PNG file relative to `page_directory`, by its stem."""
    return {
        path.stem: quote(Path(os.path.relpath(path, page_directory)).as_posix())
        for path in figure_directory.glob("*.png")
    }


@click.command(cls=Command)
@data_options
@click.option("--stored", is_flag=True, help="Train nothing: evaluate and draw the stored results.")
@click.option("--jobs", default=1, show_default=True, help="Processes for the MNIST runs.")
@out_option("Results directory.  [default: results/claims, or results/claims-quick]")
@click.option(
    "--figures",
    "figure_directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Directory for the figures.  [default: figures, in the results directory]",
)
def main(
    data: Path | None,
    label: str | None,
    quick: bool,
    stored: bool,
    jobs: int,
    out: Path | None,
    figure_directory: Path | None,
) -> None:
    """Test each claim of the two posts, running the experiments whose results are missing."""
    out = out or Path("results", "claims-quick" if quick else "claims")
    figure_directory = figure_directory or out / "figures"
    if not stored:
        registry.run_experiments(out, data, quick, label, jobs)

    results = Results(out)
    claims_by_post, missing_inputs = registry.evaluate_claims(results)
    note = describe_results(out, bool(missing_inputs))
    registry.draw_figures(results, figure_directory)
    page = report.format_markdown(claims_by_post, note, list_figure_urls(figure_directory, out))
    with write_atomically(out / "claims.md") as file:
        file.write(page.encode())

    console = Console(markup=False, highlight=False)
    for table in report.build_terminal_tables(claims_by_post):
        console.print(table)
    console.print(note, report.LEGEND)
    for message in missing_inputs:
        log_message(f"Claims omitted: {message}")
    click.echo(
        f"The tests and their results are in {out / 'claims.md'}, and the figures in "
        f"{figure_directory}"
    )


if __name__ == "__main__":
    main()
