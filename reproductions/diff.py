"""`descent diff`: compare update rules with the port's or another file's, or two whole scripts."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import click
from click.core import ParameterSource
from rich.console import Console

from reproductions.common.console import Command
from reproductions.common.errors import InputError
from reproductions.common.files import write_atomically
from reproductions.data import data_options, load
from reproductions.listings import rendering
from reproductions.listings.alignment import Alignment, align_listings, pair_listings
from reproductions.listings.equations import align_equations
from reproductions.listings.listing import (
    find_listings,
    get_builtin_listings,
    read_document,
    read_listings,
    read_script,
)
from reproductions.listings.remainder import describe_remainder
lazy from reproductions.listings.call_comparison import report_scripts
lazy from reproductions.listings.execution import report_trials
lazy from reproductions.scripts.script import Script

_SCRIPT_OPTIONS = "data", "label", "quick", "arguments", "calls", "tolerance", "seed"


class DiffError(InputError):
    exit_code = 2  # as in diff(1), where status 1 means that the inputs differ


class DiffCommand(Command):
    """A command that reports invalid input as a DiffError."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except InputError as error:
            raise DiffError(error.message) from error
        except RecursionError as error:
            raise DiffError(f"{ctx.params['file']} has an expression nested too deeply.") from error


@click.command(cls=DiffCommand)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument(
    "other", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "--whole", is_flag=True, help="Compare FILE and OTHER as scripts, from top to bottom."
)
@click.option(
    "--run",
    is_flag=True,
    help="Execute both sides, and compare their results. "
    "The exit status is 0 if they agree, and 1 otherwise.",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="OUT",
    help="Also write the comparison to this HTML file.",
)
@click.option(
    "--unified/--side-by-side",
    default=None,
    help="Output format.  [default: side by side in a terminal, unified in a pipe]",
)
@data_options
@click.option(
    "--arguments",
    multiple=True,
    metavar='"A B"',
    help="The command-line arguments of both scripts. Given twice, those of FILE and of OTHER.",
)
@click.option(
    "--calls",
    type=click.IntRange(min=1),
    default=3,
    show_default=True,
    help="How many of the first calls from each line of a script to execute.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1, max_open=True),
    help="The relative tolerance for scripts.  [default: 1e-9, or 1e-4 for a float32 value]",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    show_default=True,
    help="The seed of each generator that a script doesn't seed.",
)
def main(
    file: Path,
    other: Path | None,
    whole: bool,
    run: bool,
    html: Path | None,
    unified: bool | None,
    data: Path | None,
    label: str | None,
    quick: bool,
    arguments: tuple[str, ...],
    calls: int,
    tolerance: float | None,
    seed: int,
) -> None:
    """Compare each update rule in FILE with the port, or with OTHER, statement by statement.

    FILE is Simon Funk's or Jialin Lu's post, saved as text or HTML, or a Python file. Rules are
    paired by name, or else by similarity. A post's pseudocode and equations are shown beside the
    port's. Nothing is executed without --run, which executes only update rules.

    With --whole, compare two Theano or PyTensor scripts. Then --run runs both, and compares the
    calls of their compiled functions. The options from --data onward apply only to that.
    """
    paths = [file, other or file]
    _check_options(paths, whole and run, html)
    if whole and not other:
        raise InputError("--whole compares two scripts. Pass OTHER too.")
    alignments = [align_listings(*map(read_script, paths))] if whole else _align_rules(file, other)
    if run and not whole and not alignments[0].listing.is_rule:
        raise InputError(f"{file} has no update rule to execute. Omit --run.")
    scripts = []
    if whole and run:
        dataset = load(data, quick, label=label) if data or quick or label else None
        for path, words in zip(paths, _split_arguments(arguments), strict=True):
            scripts.append(Script(path, words, dataset, seed=seed))
    sections = []
    all_agree = True
    for alignment in alignments:
        _print_alignment(alignment, not sys.stdout.isatty() if unified is None else unified)
        agrees, report_lines = True, list[str]()
        if scripts:
            agrees, report_lines = report_scripts(scripts, calls, tolerance)
        elif run and alignment.listing.is_rule and not alignment.count_rows("equation"):
            pair = alignment.listing, alignment.reference
            agrees, report_lines = report_trials(pair, [path.resolve().parent for path in paths])
        if report_lines:
            click.echo("\n".join(["", *report_lines]))
        all_agree &= agrees
        sections.append((alignment, report_lines))
    if note := "" if whole else describe_remainder(file, other, alignments):
        click.echo(note)
    if html:
        title = f"{file.name} compared with {other.name if other else 'symbolic-descent'}"
        html.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(html) as page:
            page.write(rendering.render_html(title, sections, note).encode(errors="replace"))
    if not all_agree:
        raise click.exceptions.Exit(1)


def _check_options(paths: Sequence[Path], runs_scripts: bool, html: Path | None) -> None:
    if html and html.exists() and any(map(html.samefile, paths)):
        raise InputError(f"--html {html} would overwrite an input file.")
    context = click.get_current_context()
    for name in _SCRIPT_OPTIONS:
        if not runs_scripts and context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise InputError(f"--{name} requires both --whole and --run.")


def _split_arguments(arguments: Sequence[str]) -> list[list[str]]:
    """Return the words of --arguments for each of the two scripts."""
    if len(arguments) > 2:
        raise InputError(f"--arguments is given {len(arguments)} times; expected at most 2.")
    texts = arguments or [""]
    try:
        return [shlex.split(texts[0]), shlex.split(texts[-1])]
    except ValueError as error:
        raise InputError(f"Cannot split --arguments into words: {error}.") from error


def _align_rules(file: Path, other: Path | None) -> list[Alignment]:
    """Return the alignments of the update rules, then of other functions, then of equations."""
    references = read_listings(other) if other else list(get_builtin_listings().values())
    text, filename = read_document(file)
    pairs = pair_listings(find_listings(text, filename), references)
    if not pairs:
        raise InputError(f"No function in {file} has a counterpart in {other}.")
    pairs.sort(key=lambda pair: not pair[0].is_rule)
    equations = [] if other else align_equations(text, filename)
    return [align_listings(*pair) for pair in pairs] + equations


def _print_alignment(alignment: Alignment, unified: bool) -> None:
    if unified:
        click.echo("\n".join(rendering.render_unified_diff(alignment)))
    else:
        console = Console()
        for line in rendering.render_side_by_side(alignment, console):
            console.print(line, soft_wrap=True)
    click.echo(rendering.format_summary(alignment))


if __name__ == "__main__":
    main()
