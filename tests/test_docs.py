"""Every Python block and `descent` command in the manual runs, and every link resolves.

A page's blocks run in order, in one namespace and one directory. A block with a title is a file
to save. A `console` block is too slow or needs the reader's files, so only its options are checked.
"""

import re
import shlex
import sys
from pathlib import Path

import pytensor
import pytest
from click.testing import CliRunner
from pytensor.compile import Mode
from pytensor.link.basic import PerformLinker

from reproductions.cli import descent

ROOT = Path(__file__).parents[1]
MANUAL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OTHER_PAGES = [ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/results/**/*.md"))]
CODE_BLOCK = re.compile(r'^```(python|sh|console)(?: title="(.+?)")?\n(.*?)^```', re.M | re.S)
# Appended to a command's arguments to reduce its size. The last value of an option takes effect.
SIZE_OPTIONS = {
    "mnist": ["--hidden", "8", "--epochs", "2"],
    "parity-table": ["--seeds", "2"],
}


def parse_commands(text):
    """Return the arguments of each `descent` command, including one that ends a set-up line."""
    lines = re.findall(r"^(?:\$ |.*/bin/)?descent (.*)", text, re.M)
    return [shlex.split(line, comments=True) for line in lines]


def run_command(arguments):
    arguments = arguments + SIZE_OPTIONS.get(arguments[0], [])
    result = CliRunner().invoke(descent, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def check_options(arguments):
    command = descent.get_command(None, arguments[0])
    known_options = {option for parameter in command.params for option in parameter.opts}
    assert {argument for argument in arguments if argument.startswith("--")} <= known_options


class ForbiddenLinker(PerformLinker):
    def make_all(self, *arguments, **options):
        raise AssertionError("An example compiles in PyTensor's default mode. Pass fast_mode().")


@pytest.fixture
def forbidden_default_mode():
    with pytensor.config.change_flags(mode=Mode(ForbiddenLinker(), optimizer=None)):
        yield


@pytest.mark.parametrize("page", MANUAL_PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("forbidden_default_mode")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {"__name__": "__main__"}
    output = ""
    for language, title, text in CODE_BLOCK.findall(page.read_text(encoding="utf-8")):
        if title:
            Path(title).write_text(text)
            monkeypatch.delitem(sys.modules, Path(title).stem, raising=False)
        elif language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        elif language == "sh":
            output += "".join(map(run_command, parse_commands(text)))
        else:
            for arguments in parse_commands(text):
                check_options(arguments)

    if page.name == "own-rule.md":
        assert "Lion[lr=0.0003]" in Path("lion/cost-vs-epoch.svg").read_text(encoding="utf-8")
    if page.name == "figures.md":
        lines = namespace["memory"].lines
        assert [line.get_label() for line in lines] == list(namespace["names"].values())
        assert lines[1].get_ydata().max() == 3
        assert ">As posted<" in Path("capped/cost-vs-epoch-with-mem.svg").read_text("utf-8")
        assert "As posted & 3 & $(" in output


def list_anchors(page):
    """Return the anchor of each heading, as GitHub forms it."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", MANUAL_PAGES + OTHER_PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r'(?:\]\(|src=")([^)"#:]*)#?([^)":]*)[)"]', text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
