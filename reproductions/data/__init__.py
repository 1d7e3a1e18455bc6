"""Load a data set: a download, the user's files, or the packaged sample of MNIST."""

from collections.abc import Callable
from pathlib import Path

import click

from reproductions.common.errors import InputError
from reproductions.data.dataset import DATASET_TITLES, Dataset
from reproductions.data.download import fetch_idx_files
from reproductions.data.formats import read_idx, read_npz
from reproductions.data.locate import load_from_path

__all__ = ["Dataset", "data_options", "load"]


def load(
    data: Path | str | None = None,
    quick: bool = False,
    dataset: str = "mnist",
    label: str | int | None = None,
) -> Dataset:
    """Load the file or directory `data`, the `quick` sample, or else the cached `dataset`.

    For a CSV, `label` is the label column's name, or its 1-based number if there is no header.
    """
    if dataset not in DATASET_TITLES:
        raise InputError(f"Unknown data set {dataset!r}. Choose {' or '.join(DATASET_TITLES)}.")
    if quick and (data is not None or dataset != "mnist"):
        conflict = "--data" if data is not None else f"--dataset {dataset}"
        raise InputError(f"--quick uses a sample of MNIST, so it conflicts with {conflict}.")
    if label is not None and data is None:
        raise InputError("--label names a column of a CSV. Give the file with --data.")
    if quick:
        return read_npz([Path(__file__).with_name("sample.npz")])
    if data is None:
        return read_idx(fetch_idx_files(dataset))
    loaded = load_from_path(Path(data).expanduser(), dataset, None if label is None else str(label))
    if dataset != "mnist" and loaded.name != DATASET_TITLES[dataset]:
        raise InputError(
            f"--data {data} holds {loaded.name}, not {DATASET_TITLES[dataset]}. "
            f"Drop --dataset {dataset} to train on it."
        )
    return loaded


def data_options[Function: Callable](command: Function) -> Function:
    """Add the options `--data`, `--label` and `--quick` to a click command, for `load`."""
    data = click.option(
        "--data",
        type=click.Path(path_type=Path),
        help="Your copy of the data, instead of a download: a file or directory of IDX, "
        "mnist.npz, mnist.pkl.gz or CSV.",
    )
    label = click.option(
        "--label",
        metavar="COLUMN",
        help="The label column of a CSV: its name or, if there is no header, its 1-based number.",
    )
    quick = click.option(
        "--quick", is_flag=True, help="Use the packaged 5,000-image sample of MNIST: no network."
    )
    return data(label(quick(command)))
