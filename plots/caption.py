"""The text on a figure of curves: axis titles, the subtitle, and the notes under each label."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from plots.aggregation import Curve, SettingsBySource, get_settings
from plots.scale import Scale

# The experiment in the CHF post.
_POST_HIDDEN = [625, 625]
_POST_BATCH_SIZE = 128
_POST_INIT_SCALE = 0.01


def get_axis_title(column: str) -> str:
    return "Training cost" if column == "cost" else _capitalize(column)


def describe_criterion(column: str) -> str:
    """Return the metric of a selection in lowercase, with its direction unless that is evident."""
    title = get_axis_title(column).lower()
    return title if column.endswith(("cost", "_accuracy")) else f"lowest {title}"


def group_by_axis_title(metrics: Sequence[str]) -> dict[str, list[str]]:
    """Group the `metrics` that measure one quantity on different data, such as the costs."""
    groups: dict[str, list[str]] = {}
    for metric in metrics:
        groups.setdefault(re.sub("^(validation|test|answer)_", "", metric), []).append(metric)
    return {
        get_axis_title(group[0]) if len(group) == 1 else _capitalize(quantity): group
        for quantity, group in groups.items()
    }


def _capitalize(column: str) -> str:
    return column.replace("_", " ").capitalize()


def get_default_title(runs: pd.DataFrame, metrics: Sequence[str]) -> str:
    """Return the title of a figure of `metrics`, for `runs` of one dropout value."""
    first, *others = group_by_axis_title(metrics)
    title = " and ".join([first, *map(str.lower, others)])
    if runs["dropout"].iloc[0] == "on":
        return f"{title} with dropout"
    # A user's cost graph is always stored with dropout "off", though it may use dropout.
    settings = get_settings(runs).values()
    is_post_network = settings and all("hidden" in (options or {}) for options in settings)
    return f"{title} without dropout" if is_post_network else title


def format_seed_count(seed_count: int) -> str:
    return "1 seed" if seed_count == 1 else f"{seed_count} seeds"


def describe_seeds(seed_counts: Collection[int], statistic: str = "Median and range") -> str:
    """Return a sentence on the `statistic` over seeds, given the seed count of each curve."""
    low, high = min(seed_counts), max(seed_counts)
    if high == 1:
        return "1 seed."
    return f"{statistic} of {high if low == high else f'{low} to {high}'} seeds."


def describe_experiment(curves: list[Curve], settings: SettingsBySource) -> list[str]:
    """Return the subtitle's sentences: the data, the seeds, and any deviations from the post."""
    sentences = [
        f"Data: {'; '.join(dict.fromkeys(curve.data for curve in curves))}.",
        describe_seeds([curve.seed_count for curve in curves]),
        *describe_deviations([curve.source for curve in curves], settings),
    ]
    if any(curve.failure_count and curve.seed_count > 1 for curve in curves):
        sentences.append("A diverged or failed seed counts as the worst.")
    return sentences


def describe_deviations(sources: Iterable[str], settings: SettingsBySource) -> list[str]:
    """Return a sentence for each of `sources` whose settings differ from those of the post."""
    deviations = {source: _list_deviations(settings.get(source) or {}) for source in sources}
    if len(texts := set(deviations.values())) == 1:
        deviations = {"": texts.pop()}
    return [
        f"Unlike the post, in {source}: {text}." if source else f"Unlike the post: {text}."
        for source, text in deviations.items()
        if text
    ]


def _list_deviations(settings: Mapping[str, Any]) -> str:
    """Describe how the network and training `settings` differ from those of the post."""
    if "hidden" not in settings:  # a user-defined problem
        return ""
    hidden = list(settings["hidden"])
    batch_size = settings.get("batch_size", _POST_BATCH_SIZE)
    channels = settings.get("conv", [])
    init_scale = settings.get("init")
    widths = "-".join(map(str, hidden))
    layers = f"hidden layers of {widths}" if len(hidden) > 1 else f"one hidden layer of {widths}"
    conditions = {
        "an autoencoder": settings.get("autoencoder"),
        f"convolutions of {'-'.join(map(str, channels))} channels": channels,
        layers if hidden else "no hidden layer": hidden != _POST_HIDDEN,
        f"{settings.get('activation')} units": settings.get("activation"),
        "biases": settings.get("biases"),
        f"initial weights of scale {init_scale}": init_scale not in (None, _POST_INIT_SCALE),
        f"batches of {batch_size}": batch_size != _POST_BATCH_SIZE,
        "shuffled each epoch": settings.get("shuffle"),
        "float64": settings.get("dtype") == "float64",
    }
    return ", ".join(phrase for phrase, applies in conditions.items() if applies)


def describe_differences(curve: Curve, curves: list[Curve]) -> list[str]:
    """Return a note of the source, data and seed count of `curve`, if `curves` differ in them."""
    parts = [curve.source] if curve.source else []
    if any(other.data != curve.data for other in curves):
        parts.append(curve.data)
    if any(other.seed_count != curve.seed_count for other in curves):
        parts.append(format_seed_count(curve.seed_count))
    return [", ".join(parts)] if parts else []


def describe_anomalies(curve: Curve, scale: Scale) -> list[str]:
    """Return notes on the seeds of `curve` that ended early, and on its values outside `scale`."""
    notes = []
    for status in "solved", "diverged", "failed", "stopped":
        if epochs := sorted(end.epoch for end in curve.terminations if end.status == status):
            prefix = f"{len(epochs)} of {curve.seed_count} " if curve.seed_count > 1 else ""
            span = f"{epochs[0]}–{epochs[-1]}" if epochs[-1] > epochs[0] else f"{epochs[0]}"
            notes.append(f"{prefix}{status} at epoch {span}")
    if curve.is_solvable and all(end.status != "solved" for end in curve.terminations):
        notes.append(f"0 of {curve.seed_count} solved" if curve.seed_count > 1 else "not solved")
    if curve.unfinished_count:
        notes.append(f"{curve.unfinished_count} of {curve.seed_count} seeds unfinished")
    if np.isnan(curve.median).all():
        notes.append("not measured")
    elif not curve.failure_count:
        if scale.is_above(curve.high).any():
            notes.append(f"rises to {scale.format_value(np.nanmax(curve.high))}")
        if (is_below := scale.is_below(curve.low)).any():
            notes.append(f"falls to {scale.format_value(curve.low[is_below].min())}")
        if count := np.isinf(curve.median).sum():
            notes.append("not finite in 1 epoch" if count == 1 else f"not finite in {count} epochs")
    return notes
