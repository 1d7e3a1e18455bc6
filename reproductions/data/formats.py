"""Read data sets from IDX and NumPy files, and open files that may be gzipped."""

import gzip
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from itertools import chain
from pathlib import Path

import numpy as np

from reproductions.common.errors import InputError
from reproductions.data.dataset import Dataset, create_dataset, create_split, merge_splits

MAX_IDX_BYTES = 4 << 30
_CHUNK_BYTES = 1 << 20
# The array names of each split's images and labels: Keras's, then MedMNIST's with and without a
# validation split.
_NPZ_LAYOUTS = [
    [("x_train", "y_train"), ("x_test", "y_test")],
    [(f"{name}_images", f"{name}_labels") for name in ("train", "val", "test")],
    [(f"{name}_images", f"{name}_labels") for name in ("train", "test")],
]


@contextmanager
def open_decompressed(path: Path, source: str | None = None) -> Iterator[BufferedIOBase]:
    """Open `path`, and decompress it if it is gzipped. Messages name `source`, or else `path`.

    The suffix is ignored, since browsers decompress a .gz file and keep its name.
    """
    source = source or str(path)
    try:
        with path.open("rb") as raw_file:
            is_gzipped = _peek_prefix(raw_file).startswith(b"\x1f\x8b")
            with gzip.GzipFile(fileobj=raw_file) if is_gzipped else raw_file as file:
                _reject_failed_download(file, source)
                yield file
    except EOFError as error:
        raise InputError(f"{source} is truncated: it ends before its data does.") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{source} is a damaged gzip file: {error}.") from error


def _peek_prefix(file: BufferedIOBase) -> bytes:
    """Return the first bytes of `file`, and rewind it."""
    prefix = file.read(64)
    file.seek(0)
    return prefix


def _reject_failed_download(file: BufferedIOBase, source: Path | str) -> None:
    """Raise InputError if `file` is empty, an HTML page or a Git LFS pointer."""
    prefix = _peek_prefix(file)
    if not prefix:
        raise InputError(f"{source} is empty.")
    if prefix.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise InputError(f"{source} is a web page (HTML), probably an error page, and not data.")
    if prefix.startswith(b"version https://git-lfs"):
        raise InputError(f"{source} is a Git LFS pointer, and not data. Run `git lfs pull`.")


def read_idx(paths: list[Path]) -> Dataset:
    """Read four IDX files: training images, training labels, test images and test labels."""
    train, test = (
        create_split(
            _read_idx_array(images, "images"), _read_idx_array(labels, "labels"), images, labels
        )
        for images, labels in (paths[:2], paths[2:])
    )
    return create_dataset(train, test)


def _read_idx_array(path: Path, role: str) -> np.ndarray:
    """Return the uint8 array in an IDX file, whose `role` is "images" or "labels"."""
    with open_decompressed(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08" or not 1 <= magic[3] <= 4:
            raise InputError(f"{path} is not an IDX file of bytes: it starts with {magic!r}.")
        ndim = magic[3]
        if (ndim == 1) != (role == "labels"):
            raise InputError(f"{path} should contain {role}, but has {ndim} dimension(s).")
        if len(header := file.read(4 * ndim)) < 4 * ndim:
            raise EOFError
        shape = np.frombuffer(header, ">u4").tolist()
        declaration = f"its header declares {shape[0]:,} {role}"
        if (size := math.prod(shape)) > MAX_IDX_BYTES:
            raise InputError(f"{path}: {declaration} in {size:,} bytes; the limit is 4 GiB.")
        if size == 0:
            raise InputError(f"{path} has no {role}.")
        contents = bytearray()  # not preallocated, since the declared size may be wrong
        while len(contents) <= size and (chunk := file.read(_CHUNK_BYTES)):
            contents += chunk
    if len(contents) < size:
        actual_count = len(contents) * shape[0] // size
        raise InputError(f"{path} is truncated: {declaration}, but it has {actual_count:,}.")
    if len(contents) > size:
        raise InputError(f"{path}: {declaration}, but it has more.")
    return np.frombuffer(contents, np.uint8).reshape(shape)


def read_npz(paths: list[Path]) -> Dataset:
    """Read one .npz archive that has the arrays of one of `_NPZ_LAYOUTS`."""
    (path,) = paths
    with _open_npz(path) as archive:
        names = {name.lower(): name for name in archive.files}
        layouts = [layout for layout in _NPZ_LAYOUTS if names.keys() >= set(chain(*layout))]
        if not layouts:
            expected = " or ".join(", ".join(chain(*_NPZ_LAYOUTS[index])) for index in (0, -1))
            raise InputError(
                f"{path} should contain the arrays {expected}, "
                f"but has {', '.join(archive.files) or 'none'}."
            )
        arrays = {name: np.asarray(archive[names[name]]) for name in chain(*layouts[0])}
    splits = [
        create_split(arrays[images], arrays[labels], f"{path} ({images}, {labels})")
        for images, labels in layouts[0]
    ]
    return merge_splits(splits)


def read_npz_files(paths: list[Path]) -> Dataset:
    """Read four .npz archives of one array each, as KMNIST has, in the order of `read_idx`."""
    train, test = (
        create_split(_read_single_array(images), _read_single_array(labels), images, labels)
        for images, labels in (paths[:2], paths[2:])
    )
    return create_dataset(train, test)


def _read_single_array(path: Path) -> np.ndarray:
    with _open_npz(path) as archive:
        if len(archive.files) != 1:
            names = ", ".join(archive.files) or "none"
            raise InputError(f"{path} should contain one array, but has {names}.")
        return np.asarray(archive[archive.files[0]])


@contextmanager
def _open_npz(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    """Open an .npz archive without pickle support. A read error in the block becomes InputError."""
    with path.open("rb") as file:
        _reject_failed_download(file, path)
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                yield archive
        except InputError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
            raise InputError(f"{path} is truncated, or not an .npz of numbers: {error}") from error
