import errno
import gc
import gzip
import hashlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from reproductions.common.errors import InputError
from reproductions.data import download, load

# pooch leaves a failed response for the garbage collector to close.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
ERRORS_BY_BEHAVIOUR = {
    "forbidden": "403 .*Forbidden",
    "html": "web page",
    "wrong": "SHA-256 differs",
    "short": "truncated",
    "broken": "(truncated|IncompleteRead)",
    "silent": "timed out",
    "stalling": "timed out",
    "trickling": "stalled",
    "closed": "refused",
}


class MirrorHandler(BaseHTTPRequestHandler):
    """Serves /BEHAVIOUR/FILE.gz."""

    def do_GET(self):
        _, behaviour, name = self.path.split("/")
        self.server.requests.append(behaviour)
        archive = gzip.compress(self.server.files[name.removesuffix(".gz")])
        bodies = {
            "html": b"<html>Log in</html>",
            "wrong": gzip.compress(b"1"),
            "short": archive[:-20],
        }
        body = bodies.get(behaviour, archive)
        if behaviour == "flaky" and len(self.server.requests) == 1:
            behaviour = "forbidden"
        if behaviour == "silent":
            self.server.stop_event.wait()
            return
        self.send_response(403 if behaviour == "forbidden" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(ConnectionError):
            while behaviour == "trickling" and not self.server.stop_event.wait(0.02):
                self.wfile.write(b"x" * 32)
            self.wfile.write(body[:20] if behaviour in ("broken", "stalling") else body)
        if behaviour == "stalling":
            self.server.stop_event.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def set_mirrors(idx_files, monkeypatch):
    """A function that sets the mirrors' behaviours, and returns the server's log of requests."""
    gc.freeze()  # so that the collection below scans only the objects of this test
    monkeypatch.setattr(download, "RETRIES", 0)
    for name in download.HASHES:
        hashes = [hashlib.sha256(contents).hexdigest() for contents in idx_files.values()]
        monkeypatch.setitem(download.HASHES, name, hashes)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server,
        socket.socket() as closed_socket,
    ):
        closed_socket.bind(("127.0.0.1", 0))  # reserved, but not listening
        server.files = idx_files
        server.requests = []
        server.stop_event = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def set_behaviours(*behaviours):
            ports = [
                (closed_socket if b == "closed" else server.socket).getsockname()[1]
                for b in behaviours
            ]
            urls = [f"http://127.0.0.1:{p}/{b}" for p, b in zip(ports, behaviours, strict=True)]
            monkeypatch.setenv("DESCENT_MIRRORS", " ".join(urls))
            if any(
                ERRORS_BY_BEHAVIOUR.get(behaviour) in ("stalled", "timed out")
                for behaviour in behaviours
            ):
                monkeypatch.setattr(download, "STALL_SECONDS", 0.5)
            return server.requests

        yield set_behaviours
        server.stop_event.set()
        server.shutdown()
    gc.collect()
    gc.unfreeze()


def read_cache(tmp_path, dataset="mnist"):
    return {path.name: path.read_bytes() for path in (tmp_path / "cache" / dataset).iterdir()}


@pytest.mark.parametrize("dataset", ["mnist", "fashion"])
def test_concurrent_loads_download_once(set_mirrors, tmp_path, arrays, idx_files, dataset):
    requests = set_mirrors("good")
    with ThreadPoolExecutor(2) as pool:
        loaded = list(pool.map(lambda _: load(dataset=dataset), range(3)))
    for dataset_copy in loaded:
        np.testing.assert_array_equal(dataset_copy.train_images, arrays[0].reshape(30, 784))
    assert len(requests) == 4
    assert read_cache(tmp_path, dataset) == idx_files


@pytest.mark.parametrize(("behaviour", "cause"), ERRORS_BY_BEHAVIOUR.items())
def test_failure_lists_mirrors_and_alternatives(set_mirrors, tmp_path, behaviour, cause):
    set_mirrors(behaviour, "forbidden")
    message = rf"{behaviour}/train-images-idx3-ubyte\.gz .*{cause}.*\n.*403.*\n.*`data`.*`quick`"
    with pytest.raises(InputError, match=message):
        load()
    assert read_cache(tmp_path) == {}


def test_failover_skips_failed_mirrors(set_mirrors, tmp_path, idx_files):
    requests = set_mirrors("closed", "stalling", "html", "good")
    load()
    assert requests == ["stalling", "html", *["good"] * 4]
    assert read_cache(tmp_path) == idx_files


def test_retry(set_mirrors, tmp_path, idx_files, monkeypatch):
    requests = set_mirrors("flaky")
    monkeypatch.setattr(download, "RETRIES", 1)
    load()
    assert requests == ["flaky"] * 5 and read_cache(tmp_path) == idx_files


def test_corrupt_cache_file_is_replaced(set_mirrors, tmp_path, idx_files):
    requests = set_mirrors("good")
    load()
    name = "t10k-labels-idx1-ubyte"
    (tmp_path / "cache/mnist" / name).write_bytes(idx_files[name][:-1] + b"\0")
    set_mirrors("forbidden")
    with pytest.raises(InputError, match=name):
        load()
    assert set(read_cache(tmp_path)) == set(idx_files) - {name}
    set_mirrors("good")
    load()
    assert read_cache(tmp_path) == idx_files and len(requests) == 6


def test_full_disk_leaves_no_files(set_mirrors, tmp_path, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    set_mirrors("good")
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(InputError, match=r"No space left.*train-images"):
        load()
    assert read_cache(tmp_path) == {}
