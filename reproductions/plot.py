"""`descent plot`: figures from stored results, without training."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import click
import pandas as pd
from click.core import ParameterSource
from matplotlib.figure import Figure

from plots.aggregation import set_rules
from plots.caption import describe_criterion, get_default_title
from plots.curves import X_AXIS_TITLES, build_curves_figure, draw_by_dropout, list_metrics
from plots.hyperparameters import build_hyperparameter_figure
from plots.names import get_display_names, get_rule_name
from plots.style import LineStyle, enable_pdf_output
from reproductions.analysis.figure_rows import select_curves, select_points
from reproductions.analysis.method_names import (
    filter_methods,
    find_labels,
    resolve_renames,
    sort_by_specificity,
)
from reproductions.analysis.options import by_option, epoch_option
from reproductions.analysis.pooling import (
    append_superseded_runs,
    get_results_path,
    read_directories,
    read_state_descriptions,
)
from reproductions.analysis.selection import Epoch, get_selection_metric
from reproductions.common.console import Command, log_message, out_option
from reproductions.common.errors import InputError
from reproductions.storage.exports import CHECKSUMS_NAME, export_figures
from reproductions.storage.manifest import Json
from reproductions.storage.migration import read_manifest
from reproductions.table import check_column_has_values
lazy from reproductions.chain import table as parity_table
lazy from reproductions.experiments.registry import FIGURES_BY_KIND
lazy from reproductions.scoring import folder as suite_directory

COMPARISON_DIRECTORY = Path("results/comparison")


@dataclass(frozen=True)
class _Results:
    """A results table, with what its directories record besides."""

    table: pd.DataFrame
    hyperparameters: Mapping[str, Json] = field(default_factory=dict)  # by label
    state_titles: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by name and label


@dataclass(frozen=True)
class _FigureOptions:
    """The options of `descent plot` that apply to each figure."""

    metrics: list[str]
    x: str
    watch: list[str]
    best: bool
    epoch: Epoch
    by: str | None
    title: str | None
    magnify: bool | None


def plot(
    results: pd.DataFrame | Path | str,
    y: str | Sequence[str] = "cost",
    x: str = "epoch",
    *,
    dropout: str | None = None,
    watch: Sequence[str] = (),
    only: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    looks: Mapping[str, LineStyle] | None = None,
    earlier: bool = False,
    best: bool = False,
    epoch: Epoch = None,
    by: str | None = None,
    title: str | None = None,
    magnify: bool | None = None,
) -> Figure:
    """Return an unsaved figure of a results directory or table. A notebook displays it.

    `dropout` is "off" or "on", and defaults to the first that the runs have. `looks` has keyword
    arguments of `Axes.plot` by method name. The other arguments are the options of `descent plot`.
    """
    watch = [watch] if isinstance(watch, str) else list(dict.fromkeys(watch))
    options = _FigureOptions(list_metrics(y), x, watch, best, epoch, by, title, magnify)
    if not isinstance(results, pd.DataFrame):
        source = _read_results([Path(results)], x, watch, earlier)
    elif watch or earlier:
        raise InputError("`watch` and `earlier` need a results directory, but got a table.")
    else:
        source = _Results(results.copy(deep=False))
    styles = _resolve_styles(source.table, looks or {}, rename or {})
    table = _select_methods(source.table, only, options)
    available = sorted(set(table["dropout"]))
    if dropout not in (None, *available):
        raise InputError(f"dropout is {dropout!r}, but these runs have {' and '.join(available)}.")
    runs = table[table["dropout"] == (dropout or available[0])]
    return _build_figure(runs, source, options, styles)


def _read_results(
    directories: Sequence[Path], x: str, watch: Sequence[str], earlier: bool
) -> _Results:
    table = read_directories(directories, x == "step", watch)
    if earlier:
        table = append_superseded_runs(table, directories, x == "step", watch)
    hyperparameters: dict[str, Json] = {}
    for directory in filter(Path.is_dir, directories):
        hyperparameters |= read_manifest(directory).methods
    if not watch:
        return _Results(table, hyperparameters)
    descriptions = read_state_descriptions(directories, with_superseded=earlier)
    if not descriptions:
        log_message("These runs have no record of their state, since an older release stored them.")
    elif unknown := [name for name in watch if name not in descriptions]:
        raise InputError(
            f"No run has a state variable named {unknown[0]}. Available: {', '.join(descriptions)}."
        )
    return _Results(table, hyperparameters, {name: descriptions.get(name, {}) for name in watch})


def _select_methods(
    table: pd.DataFrame, only: Sequence[str], options: _FigureOptions
) -> pd.DataFrame:
    """Return the rows of the methods in `only`. Raise InputError unless they fit `options`."""
    table = filter_methods(set_rules(table), only)
    metrics, x = options.metrics, options.x
    has_steps = "step_costs" in table and table["step_costs"].notna().any()
    if x == "step" and not (metrics == ["cost"] and has_steps):
        raise InputError(
            "Only the training cost is stored for each step, for update rules, in history/."
        )
    for column in [*metrics, x] if x == "seconds" else metrics:
        check_column_has_values(table, column)
    if x not in X_AXIS_TITLES and (options.best or options.watch or options.magnify):
        raise InputError(
            f"--best, --watch and --magnify need an --x of {', '.join(X_AXIS_TITLES)}."
        )
    if options.epoch == "best" and x in X_AXIS_TITLES and not options.best:
        raise InputError("--epoch best needs --best, or a hyperparameter as --x.")
    return table


def _build_figure(
    runs: pd.DataFrame, results: _Results, options: _FigureOptions, styles: dict[str, LineStyle]
) -> Figure:
    """Return the figure of `runs`, which are the selected rows of one dropout value."""
    metrics, x = options.metrics, options.x
    if x in X_AXIS_TITLES:
        rows = select_curves(runs, options.best, options.by, options.epoch)
        return build_curves_figure(
            rows, metrics, x, options.title, styles, options.magnify, results.state_titles
        )
    points = select_points(runs, metrics, x, results.hyperparameters, options.by, options.epoch)
    sentences = ["Each run is at its best epoch until then."] if options.epoch == "best" else []
    drawn_labels = set(points["method"])
    names = get_display_names(runs["method"].unique())
    if omitted := [name for label, name in names.items() if label not in drawn_labels]:
        sentences.append(f"No value of {x} for: {', '.join(omitted)}.")
    title = get_default_title(runs, metrics) if options.title is None else options.title
    series_styles = _convert_to_series_styles(styles, points)
    criterion = describe_criterion(get_selection_metric(runs, options.by))
    return build_hyperparameter_figure(
        points, metrics, x, title, f"best by\n{criterion}", sentences, series_styles
    )


def _convert_to_series_styles(
    styles: Mapping[str, LineStyle], points: pd.DataFrame
) -> dict[str, LineStyle]:
    """Return the style of each series of `points`, given the `styles` of their configurations."""
    series_styles: dict[str, LineStyle] = defaultdict(dict)
    for label, series in points[["method", "series"]].drop_duplicates().itertuples(index=False):
        style = dict(styles.get(label, {}))
        rule = get_rule_name(label)
        if "label" in style:
            new_name = style["label"].removesuffix(label.removeprefix(rule))
            style["label"] = new_name + series.removeprefix(rule)
        series_styles[series] |= style
    return series_styles


def _resolve_styles(
    table: pd.DataFrame, looks: Mapping[str, LineStyle], renames: Mapping[str, str]
) -> dict[str, LineStyle]:
    """Return the keyword arguments of `Axes.plot` by stored label, with any new name as `label`."""
    labels = table["method"].unique()
    styles: dict[str, LineStyle] = defaultdict(dict)
    for name in sort_by_specificity(looks):
        for label in find_labels(name, labels):
            styles[label] |= looks[name]
    style_renames = {name: style["label"] for name, style in looks.items() if "label" in style}
    for label, new_name in resolve_renames(labels, {**style_renames, **renames}).items():
        styles[label]["label"] = new_name
    return dict(styles)


@click.command(cls=Command)
@click.argument(
    "directories",
    metavar="DIR...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, path_type=Path),
)
@click.option(
    "--y",
    multiple=True,
    default=["cost"],
    show_default=True,
    help="The column on the y-axis, such as test_accuracy or validation_cost. Repeatable.",
)
@click.option(
    "--x",
    default="epoch",
    show_default=True,
    help=f"One of {', '.join(X_AXIS_TITLES)}, or a hyperparameter such as lr.",
)
@click.option("--best", is_flag=True, help="Draw only each method's best hyperparameters.")
@epoch_option
@by_option
@click.option(
    "--watch",
    metavar="NAME",
    multiple=True,
    help="Add a panel for a state variable, such as mem, or for step, the distance that the "
    "weights move in each epoch. Repeatable.",
)
@click.option("--only", metavar="LABEL", multiple=True, help="Draw only these curves. Repeatable.")
@click.option(
    "--rename", nargs=2, metavar="LABEL NEW", multiple=True, help="Show LABEL as NEW. Repeatable."
)
@click.option(
    "--magnify/--no-magnify",
    default=None,
    help="Add a magnified panel of the leading curves.  [default: if some of them overlap]",
)
@click.option("--earlier", is_flag=True, help="Also draw the superseded runs.")
@click.option("--title", help="Replace the default title.")
@click.option("--pdf", is_flag=True, help="Write a PDF beside each PNG and SVG.")
@out_option(f"Directory for the figures.  [default: DIR, or {COMPARISON_DIRECTORY} for several]")
def main(directories: tuple[Path, ...], pdf: bool, out: Path | None, **options: Any) -> None:
    """Draw the results in each DIR. A sweep's curves show the median and range over seeds.

    Directories are pooled only if they have the same experiment. Otherwise each curve is labeled
    with its directory.
    """
    is_single = len(directories) == 1
    out = out or (get_results_path(directories[0]).parent if is_single else COMPARISON_DIRECTORY)
    kinds = {read_manifest(path).kind for path in directories if path.is_dir()} - {"sweep"}
    with enable_pdf_output(pdf):
        if not kinds:
            paths = _draw_sweeps(directories, out, **options)
        elif is_single and not any(map(_is_option_given, options)):
            paths = _get_draw_function(kinds.pop())(directories[0], out)
        else:
            raise InputError(f"A {min(kinds)} directory is drawn alone, with only --pdf and --out.")
    for path in paths:
        click.echo(path)
        if pdf and path.suffix == ".png":
            click.echo(path.with_suffix(".pdf"))


def _is_option_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def _get_draw_function(kind: str) -> Callable[[Path, Path], list[Path]]:
    """Return `draw(directory, output_directory)` for a `kind` of directory other than a sweep."""
    match kind:
        case "parity-table":
            return parity_table.draw
        case "suite":
            return suite_directory.draw
    if kind not in FIGURES_BY_KIND:
        raise InputError(f"A {kind} directory has no figure. Its results are in its table.")
    return FIGURES_BY_KIND[kind]


def _draw_sweeps(
    directories: Sequence[Path],
    output_directory: Path,
    y: Sequence[str],
    x: str,
    best: bool,
    epoch: Epoch,
    by: str | None,
    watch: Sequence[str],
    only: Sequence[str],
    rename: Sequence[tuple[str, str]],
    magnify: bool | None,
    earlier: bool,
    title: str | None,
) -> list[Path]:
    """Write the figures of the sweeps in `directories`, and return their paths."""
    watch = list(dict.fromkeys(watch))
    options = _FigureOptions(list_metrics(y), x, watch, best, epoch, by, title, magnify)
    results = _read_results(directories, x, watch, earlier)
    styles = _resolve_styles(results.table, {}, dict(rename))
    table = _select_methods(results.table, only, options)
    tags = [re.sub(r"\W+", "-", name).strip("-") for name in watch]
    if earlier:
        tags.append("earlier")
    name_suffix = "".join(f"-with-{tag}" for tag in tags)
    build_figure = partial(_build_figure, results=results, options=options, styles=styles)
    draw = partial(draw_by_dropout, table, build_figure, y, x, name_suffix)
    if (output_directory / CHECKSUMS_NAME).exists():
        return export_figures(output_directory, draw)
    return draw(output_directory)


if __name__ == "__main__":
    main()
