"""The command-line options of the selection, which `descent summary` and `descent plot` share."""

import click

from reproductions.analysis.selection import Epoch


def _parse_epoch(text: str) -> Epoch:
    if text == "best":
        return "best"
    if not text.isdecimal():
        raise ValueError(f"{text!r} is neither an epoch number nor best.")
    return int(text)


epoch_option = click.option(
    "--epoch",
    type=_parse_epoch,
    metavar="N|best",
    help="Compare at this epoch, or at each run's best validation epoch.  [default: the last]",
)
by_option = click.option(
    "--by",
    metavar="METRIC",
    help="The metric that selects the best hyperparameters and epoch. Lower is better, unless "
    "its name ends in _accuracy.  "
    "[default: validation_accuracy, or else validation_cost, or else cost]",
)
