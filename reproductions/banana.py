"""`descent banana`: each rule on Rosenbrock's function, with and without gradient noise.

experiments/banana.py has the experiment, and experiments/banana_paths.py defines the columns.
"""

from pathlib import Path

import click

from reproductions.common.console import Command, out_option
from reproductions.experiments.banana import (
    QUICK_SEED_COUNT,
    QUICK_STEP_COUNT,
    SEED_COUNT,
    STEP_COUNT,
    draw_figures,
    read_table,
    run_measurement,
)

_PRINTED_METRICS = ["overshoot", "arrival_step", "final_cost"]


@click.command(cls=Command)
@click.option("--steps", type=int, help=f"Updates in each run.  [default: {STEP_COUNT}]")
@click.option("--seeds", type=int, help=f"Noisy runs from each start.  [default: {SEED_COUNT}]")
@click.option(
    "--quick", is_flag=True, help=f"Only {QUICK_STEP_COUNT} steps and {QUICK_SEED_COUNT} seed."
)
@out_option(
    "Directory for the tables and figures.  [default: results/banana, or results/banana-quick]"
)
def main(steps: int | None, seeds: int | None, quick: bool, out: Path | None) -> None:
    """Minimise the banana function with CHF, RMSprop, momentum and Adam, with and without noise."""
    out = out or Path("results/banana-quick" if quick else "results/banana")
    run_measurement(out, quick, steps, seeds)
    medians = read_table(out).groupby(["noise", "method"], sort=False)[_PRINTED_METRICS].median()
    medians = medians.sort_index(level="noise", sort_remaining=False, kind="stable")
    click.echo("Medians over starts and seeds (inf: target not reached, or diverged)")
    click.echo(medians.to_string(float_format="{:.4g}".format))
    for path in draw_figures(out, out):
        click.echo(path)


if __name__ == "__main__":
    main()
