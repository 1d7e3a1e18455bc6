"""Find and load the data set at a `--data` path, in any of the common directory layouts."""

import os
import re
from collections.abc import Iterator
from enum import IntEnum, auto
from pathlib import Path
from typing import NamedTuple

from reproductions.common.errors import InputError
from reproductions.data.dataset import DATASET_TITLES, Dataset
from reproductions.data.formats import read_idx, read_npz, read_npz_files
from reproductions.data.pickle_files import read_pickle
lazy from reproductions.data.csv_dataset import read_csv  # pandas is slow to import


class _Format(IntEnum):
    """The file formats, from the most preferred to the least."""

    IDX = auto()
    NPZ_FILES = auto()
    NPZ = auto()
    PICKLE = auto()
    CSV = auto()


IDX_NAMES = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
]
# The usual file names of the formats that consist of four files.
_PART_NAMES = {
    _Format.IDX: IDX_NAMES,
    _Format.NPZ_FILES: ["train-imgs.npz", "train-labels.npz", "test-imgs.npz", "test-labels.npz"],
}
# For a format of four files, the groups are the prefix, the split, and images or labels.
_FILENAME_PATTERNS = {
    _Format.IDX: re.compile(
        r"(.*)(train|t10k|test)[-._](images|labels)[-._]idx[13][-._]ubyte(\.gz)?"
    ),
    _Format.NPZ_FILES: re.compile(r"(.*)(train|t10k|test)[-._](imgs|images|labels)\.npz"),
    _Format.NPZ: re.compile(r".*\.npz"),
    _Format.PICKLE: re.compile(r".*\.(pkl|pickle)(\.gz)?"),
    _Format.CSV: re.compile(r".*\.(csv|tsv)(\.gz)?"),
}
_MAX_SEARCH_DEPTH = 3  # torchvision's files are two directories below its root


class _Candidate(NamedTuple):
    """A possible data set, identified by any one of its files."""

    format: _Format
    file: Path

    def load(self, label: str | None) -> Dataset:
        match self.format:
            case _Format.IDX:
                return read_idx(_find_parts(self))
            case _Format.NPZ_FILES:
                return read_npz_files(_find_parts(self))
            case _Format.NPZ:
                return read_npz([self.file])
            case _Format.PICKLE:
                return read_pickle([self.file])
            case _Format.CSV:
                return read_csv(_find_csv_pair(self.file), label)


def load_from_path(path: Path, preferred: str, label: str | None = None) -> Dataset:
    """Load the data set at or under `path`. If there are several, load the `preferred` one."""
    if not path.exists():
        raise InputError(f"--data {path}: there is no such file or directory.")
    if path.is_dir():
        candidates = _search_directory(path, label)
    else:
        candidates = [candidate] if (candidate := _identify_file(path, label)) else []
    if not candidates and label is not None:
        raise InputError(f"--label names a column of a CSV, but there is none at {path}.")
    if not candidates:
        hint = " Extract the archive first." if path.suffix in (".zip", ".tar", ".tgz") else ""
        raise InputError(
            f"--data {path}: found no data; expected four IDX files such as {IDX_NAMES[0]}.gz, "
            f"mnist.npz, mnist.pkl.gz, or CSV.{hint}"
        )
    prefers_fashion = preferred == "fashion"
    candidates.sort(
        key=lambda candidate: ("fashion" in str(candidate.file).lower()) != prefers_fashion
    )
    digests, errors = set(), []
    for candidate in candidates:
        try:
            dataset = candidate.load(label)
        except InputError as error:
            errors.append(error)
            continue
        if dataset.name == DATASET_TITLES[preferred]:
            return dataset
        digests.add(dataset.digest)
    if errors:
        raise errors[0]
    if len(digests) > 1:
        files = ", ".join(str(candidate.file) for candidate in candidates)
        raise InputError(f"--data {path} contains different data sets. Name one of: {files}.")
    return dataset


def _identify_file(file: Path, label: str | None) -> _Candidate | None:
    """Return `file` with the format that its name implies. With a `label`, only CSV qualifies."""
    for file_format, pattern in _FILENAME_PATTERNS.items():
        if pattern.fullmatch(file.name.lower()) and (label is None or file_format is _Format.CSV):
            return _Candidate(file_format, file)
    return None


def _search_directory(directory: Path, label: str | None) -> list[_Candidate]:
    """Return the top candidates, ranked by having a typical name, then by depth, then by format."""
    candidates: dict[tuple, _Candidate] = {}
    for file in _walk_files(directory, _MAX_SEARCH_DEPTH):
        if not (candidate := _identify_file(file, label)):
            continue
        parent, name = file.parent, file.name.lower()
        is_atypical = not re.search("mnist|train|t10k|test", name)
        if candidate.format in _PART_NAMES:
            parent, name = _get_part_group(file, _FILENAME_PATTERNS[candidate.format])
        elif candidate.format is _Format.CSV:
            name = _find_csv_pair(file)[0].name
        rank = is_atypical, len(parent.parts), candidate.format
        candidates.setdefault((rank, parent, name), candidate)
    best_rank = min((rank for rank, _, _ in candidates), default=None)
    return [candidate for (rank, _, _), candidate in candidates.items() if rank == best_rank]


def _walk_files(directory: Path, max_depth: int) -> Iterator[Path]:
    """Yield files in sorted order, so X precedes X.gz. Skip hidden ones, such as macOS's `._X`."""
    for path in sorted(directory.glob("[!.]*")):
        if not os.path.isdir(path):  # unlike Path.is_dir, it returns False on a PermissionError
            yield path
        elif max_depth:
            yield from _walk_files(path, max_depth - 1)


def _get_part_group(file: Path, pattern: re.Pattern) -> tuple[Path, str]:
    """Return the directory and prefix that four files share. Kaggle wraps each in a directory."""
    is_wrapped = pattern.fullmatch(file.absolute().parent.name.lower())
    return file.absolute().parents[1 if is_wrapped else 0], pattern.sub(r"\1", file.name.lower())


def _find_parts(candidate: _Candidate) -> list[Path]:
    """Return the files of the training images and labels, then of the test images and labels."""
    pattern = _FILENAME_PATTERNS[candidate.format]
    directory, prefix = group = _get_part_group(candidate.file, pattern)
    files: dict[int, Path] = {}
    for file in candidate.file, *_walk_files(directory, 1):
        match = pattern.fullmatch(file.name.lower())
        if match and _get_part_group(file, pattern) == group:
            is_test = match[2] != "train"
            is_labels = match[3] == "labels"
            files.setdefault(2 * is_test + is_labels, file)
    names = _PART_NAMES[candidate.format]
    if missing := [prefix + name for index, name in enumerate(names) if index not in files]:
        note = " (gzipped or not)" if candidate.format is _Format.IDX else ""
        raise InputError(f"{directory} lacks {' and '.join(missing)}{note}.")
    return [files[index] for index in range(len(names))]


def _find_csv_pair(file: Path) -> list[Path]:
    """Return the training file and the test file, given either. Return `[file]` if it is alone."""
    match = re.fullmatch(r"(|.*[^a-z]|.*mnist)(train|test)(.*)", file.name.lower())
    if not match:
        return [file]
    prefix, split, suffix = match.groups()
    other_prefix = prefix + ("test" if split == "train" else "train")
    siblings = {sibling.name.lower(): sibling for sibling in _walk_files(file.parent, 0)}
    names = [
        name
        for name in siblings
        if name.startswith(other_prefix) and _FILENAME_PATTERNS[_Format.CSV].fullmatch(name)
    ]
    if other_prefix + suffix in names:
        names = [other_prefix + suffix]
    if len(names) != 1:
        return [file]
    other = siblings[names[0]]
    return [file, other] if split == "train" else [other, file]
