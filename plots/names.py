"""Conversions between a method's stored label, such as `chf[lr=0.1]`, and its display name."""

import re
from collections import Counter
from collections.abc import Iterable

_BUILTIN_NAMES = {
    "rmsprop": "RMSprop",
    "chf": "CHF",
    "chf2": "CHF2",
    "adam": "Adam",
    "adamw": "AdamW",
    "smorms3": "SMORMS3",
    "sgd": "SGD",
    "hf": "Hessian-free",
    "vsgd": "vSGD",
    "nofuss": "NoFuss",
    "muon": "Muon",
    "schedulefree": "Schedule-Free",
    "prodigy": "Prodigy",
    "bop": "Bop",
    "ste": "STE",
    "relaxed": "Relaxation",
    "gumbel": "Gumbel-softmax",
}
# The group is a representation.
_FILE_PREFIX = re.compile(r"^((?:bits|ste|relaxed|gumbel)\+)?.*\.py:")


def get_rule_name(label: str) -> str:
    """Return `label` without its `[hyperparameters]`."""
    return label.partition("[")[0]


def get_display_names(labels: Iterable[str]) -> dict[str, str]:
    """Return each label's display name. A `FILE.py:` prefix is kept only to resolve a collision."""
    rules = {label: get_rule_name(label) for label in labels}
    names = {
        rule: _BUILTIN_NAMES.get(rule, _FILE_PREFIX.sub(r"\1", rule)) for rule in rules.values()
    }
    name_counts = Counter(names.values())
    for rule, name in names.items():
        if name_counts[name] > 1 and rule not in _BUILTIN_NAMES:
            # A function defined in a notebook, such as CHF, has no file prefix.
            names[rule] = f"your {rule}" if rule in _BUILTIN_NAMES.values() else rule
    return {label: names[rule] + label.removeprefix(rule) for label, rule in rules.items()}
