"""`descent mnist`: the two figures of Simon Funk's "CHF loses to RMSprop".

sweep/network_training.py defines `train`, problems/network.py the cost graph and the batches, and
sweep/trainer.py the compiled step and the loop over batches.
"""

from pathlib import Path
from typing import Any

import click

from reproductions.analysis.report import print_report
from reproductions.common.console import Command, out_option
from reproductions.common.errors import InputError
from reproductions.data import data_options
from reproductions.data.dataset import DATASET_TITLES
from reproductions.methods.search import DEFAULT_TRIAL_COUNT
from reproductions.problems.architecture import ACTIVATIONS
from reproductions.problems.network import BATCH_SIZE, DTYPES, HIDDEN_SIZES
from reproductions.sweep.epoch import BACKEND_MODES
from reproductions.sweep.network_training import (
    DEFAULT_EPOCHS,
    DEFAULT_METHODS,
    DROPOUT_CHOICES,
    QUICK_EPOCHS,
    get_default_directory,
    train,
)
from symbolic.methods import ALIASES, BUILT_IN
from symbolic.network import INIT_SCALES


def _parse_widths(text: str) -> list[int]:
    try:
        return [int(width) for width in text.split(",")]
    except ValueError as error:
        raise ValueError(f"{text!r} is not a list of widths, such as 625,625.") from error


def _parse_init_scale(text: str) -> float | str:
    return text if text in INIT_SCALES else float(text)


@click.command(cls=Command, context_settings={"show_default": True})
@click.option(
    "--method",
    "methods",
    metavar="SPEC",
    multiple=True,
    default=DEFAULT_METHODS,
    help=f"One of {', '.join([*BUILT_IN, *ALIASES])}; with a grid, "
    '"chf[lr=0.1,1.0]", or a range to search, "adam[lr=1e-5..0.1]"; or a rule in your file, '
    '"my_rules.py:Lion[lr=1e-4]". The prefix bits+ or ste+ makes the weights binary. Repeatable.',
)
@click.option("--tune", is_flag=True, help="Also search the ranges that each rule declares.")
@click.option(
    "--trials",
    type=int,
    help=f"The number of settings to try in each search.  [default: {DEFAULT_TRIAL_COUNT}]",
)
@click.option("--dropout", type=click.Choice(list(DROPOUT_CHOICES)), default="both")
@click.option(
    "--epochs", type=int, help=f"[default: {DEFAULT_EPOCHS}, or {QUICK_EPOCHS} with --quick]"
)
@click.option("--seeds", default=1, help="The number of seeds.")
@click.option("--seed", default=0, help="The first seed.")
@data_options
@click.option("--dataset", type=click.Choice(list(DATASET_TITLES)), default="mnist")
@click.option(
    "--hidden",
    type=_parse_widths,
    metavar="N,N...",
    default=",".join(map(str, HIDDEN_SIZES)),
    help="Layer widths.",
)
@click.option("--batch-size", default=BATCH_SIZE)
@click.option(
    "--shuffle/--no-shuffle",
    default=None,
    help="Shuffle the images in each epoch.  [default: if they are grouped by class]",
)
@click.option("--validation", default=0, metavar="N", help="Hold out the last N training images.")
@click.option("--activation", type=click.Choice(list(ACTIVATIONS)), default="relu")
@click.option("--biases", is_flag=True, help="Give each unit a bias.")
@click.option(
    "--init",
    type=_parse_init_scale,
    metavar="SCALE",
    help=f"The initial weights' standard deviation, {' or '.join(INIT_SCALES)}.  "
    "[default: 0.01 for the post's layers, and otherwise glorot]",
)
@click.option(
    "--conv", type=_parse_widths, metavar="N,N...", help="Channels of convolutional layers."
)
@click.option("--autoencoder", is_flag=True, help="Reconstruct the images, by squared error.")
@click.option("--dtype", type=click.Choice(DTYPES), default="float32")
@click.option("--backend", type=click.Choice(list(BACKEND_MODES)), default="numba")
@click.option("--jobs", default=1, help="The number of worker processes.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@out_option("The output directory.  [default: results/mnist, or results/mnist-quick]")
def main(out: Path | None, **options: Any) -> None:
    """Train the post's network with each method, and plot cost against epoch.

    Repeating the command skips finished runs and resumes the rest.
    """
    out = out or get_default_directory(options["dataset"], options["quick"])
    options["conv"] = options["conv"] or ()
    table = train(out=out, **options)
    print_report(table, out)
    click.echo(f"The figures, results.csv and summary.csv are in {out}")
    if failed_count := (table["status"] == "failed").sum():
        raise InputError(f"{failed_count} run(s) failed with the errors above. The rest are saved.")


if __name__ == "__main__":
    main()
