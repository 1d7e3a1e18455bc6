"""Matching the method names that a user gives against the labels of a results table."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import pandas as pd

from plots.names import get_display_names, get_rule_name
from reproductions.common.errors import InputError


def find_labels(name: str, labels: Collection[str]) -> list[str]:
    """Return the `labels` that match `name` as stored, as displayed, or else ignoring case.

    A rule's name matches all its configurations, and `NAME[]` the one without hyperparameters.
    """
    displayed = get_display_names(labels)
    stored = {label: label for label in displayed}
    lowercase = {label: text.lower() for label, text in displayed.items()}
    for spellings, query in (stored, name), (displayed, name), (lowercase, name.lower()):
        matches = [
            label
            for label, text in spellings.items()
            if query in (text, get_rule_name(text), f"{text}[]")
        ]
        if matches:
            return matches
    raise InputError(f"No method is named {name}. Available: {', '.join(displayed.values())}.")


def sort_by_specificity(names: Iterable[str]) -> list[str]:
    """Return the names of rules, followed by those of configurations, which override them."""
    return sorted(names, key=lambda name: name.endswith("]"))


def resolve_renames(labels: Collection[str], renames: Mapping[str, str]) -> dict[str, str]:
    """Return the new name of each label that `renames` matches.

    If a name matches several configurations, each keeps its `[hyperparameters]`.
    """
    new_names = {}
    for name in sort_by_specificity(renames):
        matches = find_labels(name, labels)
        for label in matches:
            suffix = label.removeprefix(get_rule_name(label)) if len(matches) > 1 else ""
            new_names[label] = renames[name] + suffix
    return new_names


def filter_methods(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Return the rows whose method matches one of `names`, or all rows if there are no names."""
    if not names:
        return table
    labels = table["method"].unique()
    names = [names] if isinstance(names, str) else names
    matches = [label for name in names for label in find_labels(name, labels)]
    return table[table["method"].isin(matches)]
