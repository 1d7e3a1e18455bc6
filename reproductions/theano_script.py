"""`descent theano`: run an unmodified Theano 0.7 script on PyTensor, and record its costs."""

from pathlib import Path

import click

from reproductions.common.console import Command, out_option
from reproductions.common.errors import InputError
from reproductions.data import data_options, load
from reproductions.scripts.script import Script
lazy from reproductions.analysis.report import print_report
lazy from reproductions.recording.runner import RecordingPlan, record_script
lazy from reproductions.recording.training_function import Selection


@click.command(cls=Command)
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", nargs=-1)
@data_options
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float64"]),
    help="theano.config.floatX.  [default: from THEANO_FLAGS or .theanorc, or else float64]",
)
@click.option(
    "--python",
    type=click.Choice(["2", "3"]),
    help="The script's Python version.  [default: detected from the script]",
)
@out_option(
    "Record the training costs in this directory.  [default: results/SCRIPT, with --method]"
)
@click.option(
    "--method",
    "methods",
    metavar="SPEC",
    multiple=True,
    help="Train with this rule instead of the script's: any SPEC of descent mnist, or `script` for "
    "its own. Repeatable.",
)
@click.option("--epochs", type=int, help="Stop each run after this many epochs.")
@click.option(
    "--steps-per-epoch",
    type=int,
    help="The calls of the training function in an epoch.  "
    "[default: until the script calls another function]",
)
@click.option("--seeds", type=int, help="The number of seeds.  [default: 1]")
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    help="The seed of each generator that the script doesn't seed.  [default: 0 when recording]",
)
@click.option("--function", metavar="NAME", help="The training function, if that is ambiguous.")
@click.option("--cost", metavar="NAME", help="Its output that is the cost, if that is ambiguous.")
@click.option("--params", metavar="NAME,...", help="The parameters, if they are ambiguous.")
def main(
    script: Path,
    arguments: tuple[str, ...],
    data: Path | None,
    label: str | None,
    quick: bool,
    dtype: str | None,
    python: str | None,
    out: Path | None,
    methods: tuple[str, ...],
    epochs: int | None,
    steps_per_epoch: int | None,
    seeds: int | None,
    seed: int | None,
    function: str | None,
    cost: str | None,
    params: str | None,
) -> None:
    """Run an unmodified Theano 0.7 script on PyTensor.

    With --data or --quick, `from load import mnist` returns that data. Pass the script's
    ARGUMENTS after `--`. With --out or --method, store and plot the costs that its training
    function returns. Repeating that command skips the finished runs.
    """
    dataset = load(data, quick, label=label) if data or quick or label else None
    program = Script(script, arguments, dataset, dtype, python, seed)
    recording_options = out, epochs, steps_per_epoch, seeds, function, cost, params
    if not methods and all(option is None for option in recording_options):
        program.run()
        return

    out = out or Path("results", script.stem)
    selection = Selection(function, cost, params.replace(",", " ").split() if params else ())
    plan = RecordingPlan(
        epochs, steps_per_epoch, 1 if seeds is None else seeds, seed or 0, selection
    )
    table = record_script(program, methods, out, plan)
    print_report(table, out)
    click.echo(f"The figure, results.csv and summary.csv are in {out}")
    if failed_count := (table["status"] == "failed").sum():
        raise InputError(f"{failed_count} run(s) failed with the errors above. The rest are saved.")


if __name__ == "__main__":
    main()
