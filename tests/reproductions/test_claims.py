"""`descent claims --stored`, on copies of the committed results."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

from reproductions.claims import main

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def empty_figure_files(monkeypatch):
    """Lay out each figure and parse its mathtext, but save empty files, since encoding is slow."""

    def save_empty_file(figure, path, **_):
        if Path(path).suffix == ".png":
            figure.draw_without_rendering()
        Path(path).touch()

    monkeypatch.setattr(Figure, "savefig", save_empty_file)


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def read_page(directory):
    return (directory / "claims.md").read_text(encoding="utf-8")


def list_verdict_rows(directory):
    return {line for line in read_page(directory).splitlines() if line.startswith("| [")}


def test_regenerate_committed_page_and_figures(tmp_path):
    results = shutil.copytree(DOCS / "results", tmp_path / "results")
    (results / "claims.md").unlink()
    arguments = ["--stored", "--out", str(results), "--figures", str(tmp_path / "figures")]
    # cp1252 cannot encode the Greek letters in the printed tables.
    result = CliRunner(charset="cp1252").invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0 and "Verdict" in result.output
    assert read_page(results) == read_page(DOCS / "results")
    assert read_files(results) == read_files(DOCS / "results")
    drawn_names = {path.stem for path in (tmp_path / "figures").glob("*.png")}
    committed_names = {path.stem for path in (DOCS / "figures").glob("*.png")}
    # Other commands draw these figures.
    assert drawn_names == committed_names - {"capped", "cost-vs-epoch-binary", "parity-leaky"}


def test_omit_claims_without_results(tmp_path):
    for name in "tracking", "noiseless", "nofuss":  # nofuss also needs the main sweep
        shutil.copytree(DOCS / "results" / name, tmp_path / name)
    result = CliRunner().invoke(main, ["--stored", "--out", str(tmp_path)], catch_exceptions=False)
    assert result.exit_code == 0
    for name in "main", "stairs", "parity":
        assert str(tmp_path / name) in result.stderr
    rows = list_verdict_rows(tmp_path)
    assert len(rows) == 2 and rows < list_verdict_rows(DOCS / "results")
    assert "omitted" in read_page(tmp_path)
    assert [path.name for path in tmp_path.glob("figures/*.png")] == ["tracking.png"]


def test_reject_empty_directory(tmp_path):
    result = CliRunner().invoke(main, ["--stored", "--out", str(tmp_path)])
    assert result.exit_code == 1 and "results.csv does not exist" in result.stderr
