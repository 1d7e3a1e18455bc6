"""Validate images and labels from any file format, and convert them to a `Dataset`."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reproductions.common.errors import InputError
from reproductions.data.labels import check_spellings

MAX_CLASSES = 10_000
DATASET_TITLES = {"mnist": "MNIST", "fashion": "Fashion-MNIST"}
_NAMES_BY_DIGEST = {
    "c79b0328b8084023c0d91f3703a9aea4e4f8b25a73817c53fef769cd64a80de0": DATASET_TITLES["mnist"],
    "b9f9d55a498462ce930be75f8606dbb0c321ded936a2b920d67edd889c0ca660": DATASET_TITLES["fashion"],
    "212c1f54d5c80af0939faa21fea319068af8acf1b1b213f4cd4d52a8def72ee0": (
        "a 5,000-image sample of MNIST (--quick)"
    ),
}
_CHUNK_SIZE = 256  # images that are converted to float64 at a time


@dataclass(frozen=True, eq=False)
class Dataset:
    """C-contiguous images of shape (n, pixels), and their labels as they are in the file.

    Images are uint8 pixels from 0 to 255, or else float32 features, which are not scaled.
    Labels are integers or text. For a CSV, `label_source` names their column.
    `pixel_scale` is the factor from the file's values to the uint8 pixels: 1, 255 or 256.
    """

    name: str
    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray
    label_source: str | None = None
    pixel_scale: int = 1

    @staticmethod
    def features(images: np.ndarray) -> np.ndarray:
        """Return `images` as a network's inputs in float64, with uint8 pixels scaled to [0, 1]."""
        return images / (255.0 if images.dtype == np.uint8 else np.float64(1))

    @cached_property
    def classes(self) -> np.ndarray:
        """The distinct labels, sorted."""
        return np.union1d(self.train_labels, self.test_labels)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of each array in turn: its shape, as in `60000x784:`, then its bytes."""
        checksum = hashlib.sha256()
        for array in self.train_images, self.train_labels, self.test_images, self.test_labels:
            checksum.update("x".join(map(str, array.shape)).encode() + b":")
            checksum.update(array.data)
        return checksum.hexdigest()


class MissingLabelsError(InputError):
    """A file's examples have no class labels."""


class Split(NamedTuple):
    """Validated images and labels. `source` names their file in messages."""

    images: np.ndarray
    labels: np.ndarray
    source: Path | str
    scale: int = 1  # the factor by which the file's values were multiplied

    def select(self, rows: slice | np.ndarray) -> Split:
        """Return the examples with the indices `rows`."""
        return self._replace(images=self.images[rows], labels=self.labels[rows])


def create_split(
    images: np.ndarray, labels: np.ndarray, source: Path | str, label_source: Path | None = None
) -> Split:
    """Validate `images` and `labels`, and convert each to uint8 if that is lossless."""
    if images.ndim < 2 or images.size == 0 or images.dtype.kind not in "buif":
        raise InputError(
            f"{source} has no images: its array is {images.dtype}, of shape {images.shape}."
        )
    labels = _convert_labels(labels, label_source or source)
    if len(images) != len(labels):
        raise InputError(
            f"{source} has {len(images):,} images, "
            f"but {label_source or 'it'} has {len(labels):,} labels."
        )
    pixels, scale = _convert_images(images.reshape(len(images), -1), source)
    return Split(pixels, labels, source, scale)


def create_dataset(train: Split, test: Split, label_source: str | None = None) -> Dataset:
    """Validate two splits against each other, and return a data set named by its digest."""
    _check_pixel_counts(train, test)
    check_class_count(train)
    if len(np.union1d(train.labels, test.labels)) > MAX_CLASSES:
        raise InputError(f"With {test.source}, there are over {MAX_CLASSES:,} classes.")
    check_spellings(
        (f"{split.source}, image {index + 1:,}", str(split.labels[index]))
        for split in (train, test)
        if split.labels.dtype.kind == "U"
        for index in np.sort(np.unique(split.labels, return_index=True)[1])
    )
    train, test = _unify_scales([train, test])
    if train.scale == 256 and max(train.images.max(), test.images.max()) < 255:
        # Halves and quarters are also multiples of 1/256, so require 255/256 as evidence of pixels.
        train, test = _undo_scaling(train), _undo_scaling(test)
    label_dtype = np.result_type(train.labels, test.labels)
    dataset = Dataset(
        "",
        train.images,
        train.labels.astype(label_dtype, copy=False),
        test.images,
        test.labels.astype(label_dtype, copy=False),
        label_source,
        train.scale,
    )
    default_name = f"other data ({len(train.labels):,} images, hash {dataset.digest[:8]})"
    # `dataclasses.replace` would discard the cached digest.
    object.__setattr__(dataset, "name", _NAMES_BY_DIGEST.get(dataset.digest, default_name))
    return dataset


def merge_splits(splits: Sequence[Split]) -> Dataset:
    """Return a data set from (train, test) or (train, validation, test).

    The validation examples are appended to the training examples.
    """
    if len(splits) == 2:
        return create_dataset(splits[0], splits[1])
    train, validation, test = splits
    _check_pixel_counts(train, validation)
    _check_pixel_counts(train, test)
    train, validation, test = _unify_scales(splits)
    images = np.concatenate([train.images, validation.images])
    labels = np.concatenate([train.labels, validation.labels])
    return create_dataset(train._replace(images=images, labels=labels), test)


def check_class_count(split: Split) -> None:
    """Reject labels that are nearly all distinct, as the targets of a regression are."""
    class_count = len(np.unique(split.labels))
    example_count = len(split.labels)
    if class_count > min(max(10, 0.9 * example_count), MAX_CLASSES):
        raise MissingLabelsError(
            f"{split.source} has {class_count:,} different labels for {example_count:,} images, "
            f"so they are probably not classes. The limit is {MAX_CLASSES:,}."
        )


def _check_pixel_counts(train: Split, other: Split) -> None:
    if train.images.shape[1] != other.images.shape[1]:
        raise InputError(
            f"{train.source} has {train.images.shape[1]} pixels per image, "
            f"but {other.source} has {other.images.shape[1]}."
        )


def _unify_scales(splits: Sequence[Split]) -> list[Split]:
    """Convert all `splits` to pixels of one scale if possible, or else to the files' values."""
    if len({(split.images.dtype, split.scale) for split in splits}) == 1:
        return list(splits)
    splits = [_undo_scaling(split) for split in splits]
    all_images = np.concatenate([split.images for split in splits])
    all_images, scale = _convert_images(all_images, splits[0].source)
    boundaries = np.cumsum([len(split.images) for split in splits[:-1]])
    return [
        split._replace(images=images, scale=scale)
        for split, images in zip(splits, np.split(all_images, boundaries), strict=True)
    ]


def _undo_scaling(split: Split) -> Split:
    return split._replace(images=split.images / np.float32(split.scale), scale=1)


def _convert_labels(labels: np.ndarray, source: Path | str) -> np.ndarray:
    """Return `labels`, which may be one-hot, as a vector of text or of narrow integers."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim == 1 and labels.dtype.kind == "U":
        return np.ascontiguousarray(labels)
    if labels.ndim != 1 or labels.dtype.kind not in "buif":
        raise InputError(
            f"{source} has labels of dtype {labels.dtype} and shape {labels.shape}; "
            "expected one number for each label, or one-hot rows."
        )
    with np.errstate(invalid="ignore"):
        integers = labels.astype("int64")
    if (invalid := np.flatnonzero(integers != labels)).size:
        raise InputError(
            f"{source}: image {invalid[0] + 1:,} has the label {labels[invalid[0]]:g}; "
            "expected an integer."
        )
    for dtype in "uint8", "int32":
        if np.array_equal(narrowed := integers.astype(dtype), integers):
            return narrowed
    return integers


def _convert_images(images: np.ndarray, source: Path | str) -> tuple[np.ndarray, int]:
    """Return `images` as uint8 pixels, and the scale that gives them: 1, 255 or Theano's 256.

    Values that are not exactly such pixels are returned unscaled, in float32.
    """
    low, high = float(images.min()), float(images.max())
    if images.dtype == np.uint8 and high > 1:
        return np.ascontiguousarray(images), 1
    for scale in [1] if high > 1 else [256, 255]:
        is_in_range = low >= 0 and high * scale <= 255
        if is_in_range and (pixels := _scale_to_uint8(images, scale)) is not None:
            return pixels, scale
    if not max(-low, high) <= float(np.finfo("float32").max):
        raise InputError(f"{source}: its numbers, from {low:g} to {high:g}, are not all finite.")
    return np.ascontiguousarray(images, "float32"), 1


def _scale_to_uint8(images: np.ndarray, scale: int) -> np.ndarray | None:
    """Return `images * scale` as uint8, or None if a product is not an integer."""
    # Only a division by 255 is inexact, and its last bit depends on how it was computed.
    dtype = np.float16 if images.dtype == np.float16 else np.float32
    relative_tolerance = np.finfo(dtype).eps if scale == 255 else 0
    pixels = np.empty(images.shape, np.uint8)
    for start in range(0, len(images), _CHUNK_SIZE):
        scaled = images[start : start + _CHUNK_SIZE] * np.float64(scale)
        rounded = np.rint(scaled)
        if (np.abs(scaled - rounded) > relative_tolerance * rounded).any():
            return None
        pixels[start : start + _CHUNK_SIZE] = rounded
    return pixels
