"""A sweep on the post's network: the implementation of `descent mnist`."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pandas as pd

from reproductions.common.console import log_message
from reproductions.common.errors import InputError, check_integers
from reproductions.data import Dataset, load
from reproductions.data.labels import is_grouped_by_class, split_held_out
from reproductions.methods.search import parse_search
from reproductions.methods.specs import Spec
from reproductions.problems.architecture import Architecture
from reproductions.problems.network import BATCH_SIZE, HIDDEN_SIZES, Network
from reproductions.storage.manifest import OTHER_DIRECTORY_ADVICE
from reproductions.storage.migration import read_manifest
from reproductions.sweep.driver import run_sweep
from reproductions.sweep.runner import SweepPlan
from symbolic.full_batch.base import Batch

DEFAULT_METHODS = ("rmsprop", "chf", "23mem", "minimize", "adam")
DEFAULT_EPOCHS = 100
QUICK_EPOCHS = 20
DROPOUT_CHOICES = {"off": ["off"], "on": ["on"], "both": ["off", "on"]}


def train(
    methods: Sequence[Spec] = DEFAULT_METHODS,
    out: Path | str | None = None,
    *,
    data: Path | str | None = None,
    label: str | int | None = None,
    quick: bool = False,
    dataset: str = "mnist",
    dropout: str = "both",
    epochs: int | None = None,
    hidden: Sequence[int] = HIDDEN_SIZES,
    batch_size: int = BATCH_SIZE,
    shuffle: bool | None = None,
    dtype: str = "float32",
    validation: int = 0,
    trials: int | None = None,
    tune: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Train the network with each of `methods`, store and plot the results, and return them.

    The arguments are the options of `descent mnist`. A method is a SPEC, a function of
    (cost, params), or a pair of either and a dict of hyperparameters, in which a list is a grid
    and "1e-5..0.1" a range. The `options` are `seeds`, `seed`, `jobs`, `scheduler`, `backend` and
    the fields of `Architecture`.
    """
    if dropout not in DROPOUT_CHOICES:
        raise InputError(f"dropout is {dropout!r}; expected one of {', '.join(DROPOUT_CHOICES)}.")
    parsed_methods = parse_search(methods, trials, tune)
    field_names = [field.name for field in fields(Architecture) if field.name in options]
    architecture = Architecture(**{name: options.pop(name) for name in field_names})
    directory = Path(out or get_default_directory(dataset, quick))

    all_data = load(data, quick, dataset, label)
    training_data, validation_batch = _split_validation(all_data, validation)
    _check_label_column(directory, training_data)
    if shuffle is None and is_grouped_by_class(training_data.train_labels):
        shuffle = True
        log_message("The training images are grouped by class, so each epoch shuffles them.")
    network = Network(
        training_data, hidden, batch_size, bool(shuffle), dtype, architecture, validation_batch
    )

    if epochs is None:
        epochs = QUICK_EPOCHS if quick else DEFAULT_EPOCHS
    plan = SweepPlan(DROPOUT_CHOICES[dropout], epochs, **options)
    return run_sweep(network, parsed_methods, directory, plan)


def get_default_directory(dataset: str, quick: bool) -> Path:
    """Return the output directory to use if `out` isn't given."""
    return Path("results", f"{dataset}-quick" if quick else dataset)


def _split_validation(data: Dataset, validation_count: int) -> tuple[Dataset, Batch]:
    """Hold out `validation_count` training images. Return the other data, and those as a batch."""
    check_integers(0, validation=validation_count)
    if not validation_count:
        return data, ()
    images, labels = data.train_images, data.train_labels
    if validation_count >= len(labels):
        raise InputError(f"There are only {len(labels):,} images. Give a smaller --validation.")
    training, held_out = split_held_out(labels, validation_count)
    name = f"{data.name}, less {validation_count:,} for validation"
    reduced = replace(data, name=name, train_images=images[training], train_labels=labels[training])
    return reduced, (images[held_out], labels[held_out])


def _check_label_column(directory: Path, data: Dataset) -> None:
    """Reject a directory whose labels came from another column than those of `data`.

    The check of the data's digest would also reject it, but couldn't name this cause.
    """
    manifest = read_manifest(directory)
    stored, requested = manifest.layout.get("label"), data.label_source
    is_same_data = (manifest.settings or {}).get("data_sha256") == data.digest
    if stored and requested and stored != requested and not is_same_data:
        raise InputError(
            f"{directory} holds another experiment: its labels were {stored}, not {requested}. "
            f"{OTHER_DIRECTORY_ADVICE}"
        )
