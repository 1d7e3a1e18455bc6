"""Download a data set, verify its checksums, and store it decompressed in the user's cache."""

import hashlib
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs
lazy import pooch
lazy from filelock import FileLock

from reproductions.common.errors import InputError
from reproductions.common.files import write_atomically
from reproductions.data.dataset import DATASET_TITLES
from reproductions.data.formats import open_decompressed
from reproductions.data.locate import IDX_NAMES

MIRRORS = {
    "mnist": [
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    ],
    "fashion": [
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
    ],
}
# SHA-256 of the decompressed files, in the order of IDX_NAMES. The mirrors' .gz files differ.
HASHES = {
    "mnist": [
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ],
    "fashion": [
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ],
}
# A mirror has stalled when it sends less than STALL_BYTES in STALL_SECONDS.
STALL_SECONDS = 10.0
STALL_BYTES = 10_000
RETRIES = 2  # for each mirror
_MAX_FILE_BYTES = 48_000_000  # no file of either data set is larger, compressed or not


def fetch_idx_files(dataset: str) -> list[Path]:
    """Return the four cached IDX files of `dataset`. Download any that is missing or corrupt."""
    cache = os.environ.get("DESCENT_DATA_CACHE") or platformdirs.user_cache_dir("symbolic-descent")
    directory = Path(cache).expanduser() / dataset
    checksums = dict(zip([directory / name for name in IDX_NAMES], HASHES[dataset], strict=True))
    if not all(_has_checksum(path, checksum) for path, checksum in checksums.items()):
        try:
            _fill_cache(directory, checksums, dataset)
        except (InputError, OSError) as error:
            raise InputError(
                f"Could not download {DATASET_TITLES[dataset]}:\n{error}\n"
                "Use --data PATH for a local copy, "
                "or --quick for the sample of MNIST that needs no network."
            ) from error
    return list(checksums)


def _has_checksum(path: Path, checksum: str) -> bool:
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == checksum


def _fill_cache(directory: Path, checksums: dict[Path, str], dataset: str) -> None:
    """Download each file that lacks its checksum, from the first mirror that has it."""
    mirrors = os.environ.get("DESCENT_MIRRORS", "").replace(",", " ").split() or MIRRORS[dataset]
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        for path, checksum in checksums.items():
            if _has_checksum(path, checksum):  # the lock's last holder may have downloaded it
                continue
            path.unlink(missing_ok=True)
            failures = []
            for mirror in mirrors:
                try:
                    contents = _download_file(mirror.rstrip("/") + "/", f"{path.name}.gz", checksum)
                    break
                except InputError as error:
                    failures.append(f"  {error}")
            else:
                raise InputError("\n".join(failures))
            mirrors = mirrors[len(failures) :] + mirrors[: len(failures)]  # the failed ones last
            with write_atomically(path) as file:
                file.write(contents)


def _download_file(mirror: str, name: str, checksum: str) -> bytes:
    """Return the decompressed contents of the file `name`, verified against `checksum`."""
    url = mirror + name
    with TemporaryDirectory() as directory:
        fetcher = pooch.create(directory, mirror, registry={name: None}, retry_if_failed=RETRIES)
        try:
            archive = Path(fetcher.fetch(name, downloader=_download_once))
        except (OSError, ValueError) as error:
            root_cause: BaseException = error
            while cause := root_cause.__cause__ or root_cause.__context__:
                root_cause = cause
            raise InputError(f"{url} failed: {root_cause}.") from error
        with open_decompressed(archive, url) as file:
            contents = file.read(_MAX_FILE_BYTES)
    if hashlib.sha256(contents).hexdigest() != checksum:
        raise InputError(f"{url} is not the published file: its SHA-256 differs.")
    return contents


def _download_once(url: str, path: str, fetcher: pooch.Pooch) -> None:
    """Make one of pooch's attempts, with a new `_DownloadMonitor`."""
    download = pooch.HTTPDownloader(_DownloadMonitor(), chunk_size=256, timeout=STALL_SECONDS)
    download(url, path, fetcher)


class _DownloadMonitor:
    """Aborts a download that is too slow or too large. pooch calls it as its progress bar."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._total_bytes = 0
        self._start_window()

    close = reset

    def update(self, byte_count: int) -> None:
        self._total_bytes += byte_count
        self._window_bytes += byte_count
        if self._total_bytes > _MAX_FILE_BYTES:
            raise OSError(f"it is larger than {_MAX_FILE_BYTES:,} bytes")
        if self._window_bytes >= STALL_BYTES:
            self._start_window()
        elif time.monotonic() - self._window_start > STALL_SECONDS:
            raise OSError(f"it stalled, with under {STALL_BYTES:,} bytes in {STALL_SECONDS:g} s")

    def _start_window(self) -> None:
        self._window_start = time.monotonic()
        self._window_bytes: int = 0
