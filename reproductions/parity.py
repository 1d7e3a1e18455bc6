"""`descent parity`: learn the bits of a Boolean program, as in "Solving the TerpreT problem"."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from rich.console import Console
lazy import pandas as pd

from reproductions.chain.settings import (
    METHODS,
    RULE_HYPERPARAMETERS,
    TARGETS,
    Settings,
    check_range,
)
from reproductions.common.console import Command, log_message, out_option
from reproductions.common.errors import InputError
from reproductions.common.files import lock_directory
lazy from reproductions.analysis.report import print_summary
lazy from reproductions.analysis.summary import summarize_results
lazy from reproductions.chain import single_run
lazy from reproductions.chain.batch import start_batch
lazy from reproductions.chain.programs import Program, load_program
lazy from reproductions.chain.training import get_default_directory, train
lazy from reproductions.methods.arguments import list_arguments
lazy from reproductions.methods.specs import Method, Spec, get_built_in_rule, parse_methods
lazy from reproductions.storage.exports import export_figures
lazy from symbolic.binary import REPRESENTATIONS


class _DashTolerantCommand(Command):
    """Accepts an en or em dash for `--`, since the post prints `--k=128` as `–k=128`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        names = "|".join(flag.lstrip("-") for param in self.params for flag in param.opts)
        dashes = re.compile(f"^[–—]+(?=({names})(=|$))")
        return super().parse_args(ctx, [dashes.sub("--", arg) for arg in args])


@click.command(cls=_DashTolerantCommand)
@click.option(
    "--method",
    "specs",
    metavar="SPEC",
    multiple=True,
    help=f'{", ".join(METHODS)}, a representation with a rule as in "relaxed+chf[lr=0.1,1]", or '
    "FILE.py:NAME for your own rule on bits. Repeatable.  [default: bop]",
)
@click.option("--type", "method_index", type=click.IntRange(0, 3), help="The method, by index.")
@click.option(
    "--program", default="chain", show_default=True, help="chain, 3sat, automaton or FILE.py:NAME."
)
@click.option("--k", default=128, show_default=True, help="The number of bits.")
@click.option("--seeds", default=1, type=click.IntRange(1), help="The number of seeds.")
@click.option(
    "--seed",
    default=0,
    show_default=True,
    type=click.IntRange(0, 2**63 - 1),
    help="The first seed.",
)
@click.option(
    "--target",
    type=click.Choice(TARGETS),
    help="The hidden bits that give the target outputs.  [default: zeros for chain, else random]",
)
@click.option(
    "--n_epochs",
    "--epochs",
    "epochs",
    type=int,
    help="The maximum number of epochs.  [default: 20000, or 4k on bits if that is more]",
)
@click.option("--tau", type=float, help="bop: the threshold.  [default: 0.1]")
@click.option("--gamma", type=float, help="bop: the decay of m.  [default: 0.99999]")
@click.option(
    "--epsilon", type=float, help="Added inside the log.  [default: 1e-7 for ste and bop]"
)
@click.option(
    "--learning_rate",
    "--lr",
    "lr",
    type=float,
    help="The learning rate.  [default: 0.001 for Adam]",
)
@click.option("--alpha", type=float, help="relaxed, gumbel: initialize from a Dirichlet(ALPHA).")
@click.option(
    "--max_ent", type=click.IntRange(0, 1), help="relaxed, gumbel: 1 initializes to 50/50."
)
@click.option("--v", type=click.IntRange(1), help="Show only the first V variables.")
@click.option(
    "--every",
    type=click.IntRange(1),
    help="Epochs between rows.  [default: 1, and more once k or the epoch reaches 5000]",
)
@click.option("--json", "as_json", is_flag=True, help="Print only a summary.")
@out_option("The results directory.  [default: results/PROGRAM-kK, or none for a single run]")
def main(
    specs: Sequence[str],
    method_index: int | None,
    program: str,
    seeds: int,
    v: int | None,
    every: int | None,
    as_json: bool,
    out: Path | None,
    **options: Any,
) -> None:
    """Learn the bits of a Boolean program with each method, and plot cost against epoch.

    A single run prints its variables at each epoch. A full block is a variable that surely equals
    its hidden bit (in the post's problem, a 0), and a blank is one that surely differs.
    """
    if method_index is not None:
        name = METHODS[method_index]
        if specs and list(specs) != [name]:
            raise InputError(f"--type {method_index} is {name}, not {specs[-1]}: give only one.")
        specs = [name]
    for name, value in options.items():
        check_range(name, value)
    rule_options = {name: options.pop(name) for name in RULE_HYPERPARAMETERS}
    full_specs = _apply_rule_options(specs or ["bop"], rule_options)
    methods = parse_methods(full_specs, is_boolean=True)
    _drop_unused_initializations(methods, options)
    loaded_program = load_program(program)

    if len(methods) * seeds == 1:
        if out:
            _check_failures(train(full_specs, out, program=program, **options))
        _show_run(methods[0], loaded_program, v, every, as_json, out, **options)
        return
    if v or every or as_json:
        raise InputError("--v, --every and --json are for a single run: one method and one seed.")
    out = out or get_default_directory(loaded_program, options["k"], options["target"])
    table = train(full_specs, out, program=program, seeds=seeds, **options)
    hyperparameters = {method.label: method.json_hyperparameters for method in methods}
    print_summary(summarize_results(table, hyperparameters=hyperparameters))
    click.echo(f"The figures, results.csv and summary.csv are in {out}")
    _check_failures(table)


def _check_failures(table: pd.DataFrame) -> None:
    if failed_count := (table["status"] == "failed").sum():
        raise InputError(f"{failed_count} run(s) failed with the errors above. The rest are saved.")


def _apply_rule_options(specs: Sequence[str], options: Mapping[str, float | None]) -> list[Spec]:
    """Pair each SPEC with the `options` that its rule takes. As in the post, others are ignored."""
    given = {name: value for name, value in options.items() if value is not None}
    unused = set(given)
    full_specs: list[Spec] = []
    for spec in specs:
        method = parse_methods([spec], is_boolean=True)[0]
        rule = method.user_rule.original if method.user_rule else get_built_in_rule(method.name)
        names = given.keys() & {argument.name for argument in list_arguments(rule)}
        if repeated := names & set(re.findall(r"(\w+)=", method.label)):
            raise InputError(
                f"Both --{min(repeated)} and {spec} set {min(repeated)}: give only one."
            )
        full_specs.append((spec, {name: given[name] for name in names}))
        unused -= names
    for name in sorted(unused):
        log_message(f"Note: --{name} has no effect on these runs.")
    return full_specs


def _drop_unused_initializations(methods: Sequence[Method], options: dict[str, Any]) -> None:
    """Remove `alpha` and `max_ent` from `options` if they have no effect on `methods`."""
    has_logits = any(REPRESENTATIONS[method.representation].has_logits for method in methods)
    for name, is_used in ("alpha", has_logits and not options["max_ent"]), ("max_ent", has_logits):
        if options[name] and not is_used:
            log_message(f"Note: --{name} has no effect on these runs.")
        if not (options[name] and is_used):
            del options[name]


def _show_run(
    method: Method,
    program: Program,
    v: int | None,
    every: int | None,
    as_json: bool,
    out: Path | None,
    k: int,
    seed: int,
    target: str | None,
    epochs: int | None,
    **options: float | None,
) -> None:
    """Train one run, print its rows and outcome, and draw its variables in `out`."""
    given = {name: value for name, value in options.items() if value is not None}
    settings = Settings.of(method.name, k, target or program.default_target, epochs, **given)
    rule_values = {name: method.json_hyperparameters.get(name) for name in RULE_HYPERPARAMETERS}
    settings = dataclasses.replace(settings, **rule_values)  # type: ignore[arg-type]
    batch = start_batch(method, settings.build_task(program), [seed])
    formatter = single_run.FrameFormatter(v, settings.max_epochs, Console())
    recorder = single_run.FrameRecorder()
    interval = settings.max_epochs if as_json and not out else every
    for frame in single_run.generate_frames(batch, settings, interval):
        if not as_json:
            click.echo(formatter.format_row(frame))
        if out:
            recorder.add_frame(frame)

    results = batch.get_results().to_dict("records")[0]
    advice = None if results["solved"] else single_run.suggest_options(settings, program.name)
    if results["solved"]:
        outcome = f"Solved at epoch {frame.epoch}."
    elif results["diverged"]:
        outcome = f"Diverged at epoch {frame.epoch}."
    else:
        wrong = f"{results['wrong']} of {batch.targets.shape[1]} outputs are wrong"
        outcome = f"Not solved after {frame.epoch} epochs: {wrong}."
    if out:
        title = f"{method.label}, seed {seed}. {outcome}"
        with lock_directory(out):
            export_figures(out, partial(recorder.draw_image, k, title))
    if as_json:
        summary = vars(settings) | {"program": program.name, "every": every} | results
        click.echo(json.dumps(summary | {"cost": frame.cost, "advice": advice}))
    else:
        click.echo(f"{outcome} {advice}" if advice else outcome)


if __name__ == "__main__":
    main()
