"""`roll_back_files` leaves a directory as it found it, whatever a script does within it."""

import os
import random
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from reproductions.common.errors import InputError
from reproductions.scripts.file_rollback import roll_back_files

PATHS = "model", "hard_link", "link", "tree", "tree/leaf", "tree_link/leaf", "empty", "new", "new/a"


def append_text(path):
    with open(path, "a") as file:
        file.write("appended")


UNARY_OPERATIONS = [
    append_text,
    lambda path: Path(path).write_text("overwritten"),
    lambda path: os.truncate(path, 1),
    *(os.remove, os.mkdir, os.removedirs, shutil.rmtree),
]
BINARY_OPERATIONS = [os.rename, os.link, os.symlink, shutil.copy, shutil.move]


def describe_tree():
    """Return the inode of each path, and its contents if it is a file."""
    return {p: (p.lstat().st_ino, p.is_file() and p.read_text()) for p in Path().rglob("*")}


@pytest.fixture(autouse=True)
def create_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("tree")
    os.mkdir("empty")
    Path("model").write_text("trained")
    Path("tree/leaf").write_text("leaf")
    os.link("model", "hard_link")
    os.symlink("model", "link")
    os.symlink("tree", "tree_link")


def test_random_operations_are_undone():
    expected = describe_tree()
    generator = random.Random(0)
    for _ in range(200):
        with roll_back_files():
            for operation in generator.choices(UNARY_OPERATIONS + BINARY_OPERATIONS, k=10):
                with suppress(OSError):
                    operation(*generator.sample(PATHS, 1 + (operation in BINARY_OPERATIONS)))
        assert describe_tree() == expected


def test_script_reads_its_own_changes():
    with roll_back_files():
        append_text("link")
        os.rename("tree", "moved")
        assert Path("model").read_text() == "trainedappended"
        assert Path("moved/leaf").read_text() == "leaf"


def test_interrupt_with_unflushed_file():
    expected = describe_tree()
    with suppress(KeyboardInterrupt), roll_back_files():
        log = open("model", "a")  # noqa: SIM115
        log.write("unflushed")
        raise KeyboardInterrupt
    log.close()
    assert describe_tree() == expected


def test_other_writer_loses_nothing():
    with open("model", "a", buffering=1) as other_writer:
        with roll_back_files():
            Path("model").write_text("overwritten")
            with tempfile.NamedTemporaryFile(dir="."):  # this passes the directory to `open`
                other_writer.write(" during\n")
        other_writer.write("after\n")
    assert Path("model").read_text() == "trained during\nafter\n"


def test_backups_of_another_command_are_kept():
    os.mkdir("descent-backup")
    expected = describe_tree()
    with pytest.raises(InputError, match="running or was killed"), roll_back_files():
        append_text("model")
    assert describe_tree() == expected


def test_redirected_stdout_is_kept():
    saved_descriptor = os.dup(1)
    with open("report", "a") as report:
        os.dup2(report.fileno(), 1)
    try:
        with roll_back_files():
            append_text("/dev/stdout")
            os.write(1, b" during")
        os.write(1, b" after")
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)
    assert Path("report").read_text() == "appended during after"
