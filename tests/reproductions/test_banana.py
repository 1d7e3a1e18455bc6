"""`descent banana`. experiments/test_banana.py tests its measurement."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

from reproductions.banana import main


def test_print_medians_and_draw_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: Path(path).touch())
    result = CliRunner().invoke(main, ["--quick", "--steps", "3", "--out", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert "chf[lr=0.1]" in result.output
    assert {path.stem for path in tmp_path.glob("*.png")} == {"banana-paths", "banana-costs"}


@pytest.mark.parametrize("option", ["--steps", "--seeds"])
@pytest.mark.parametrize("count", ["0", "1000000000"])
def test_reject_count_out_of_range(option, count, tmp_path):
    result = CliRunner().invoke(main, [option, count, "--out", str(tmp_path)])
    assert result.exit_code == 1
    assert "1,000 seeds" in result.output
