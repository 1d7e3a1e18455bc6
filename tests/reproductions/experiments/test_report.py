"""Verdicts, number formats and the Markdown page."""

import numpy as np
import pandas as pd
import pytest

from reproductions.experiments import report
from reproductions.experiments.claim import Claim, Origin, format_number


def build_claim(**fields):
    defaults = {
        "statement": "It works",
        "test": "It is low.",
        "outcomes": [True],
        "finding": "It is 1.",
        "table": pd.DataFrame({"cost": [1]}),
        "seed_count": 3,
    }
    return Claim(**defaults | fields)


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [([1, 1], "holds"), ([0, 1], "holds in part"), ([0, 0], "doesn't hold")],
)
def test_verdict(outcomes, verdict):
    assert build_claim(outcomes=outcomes).verdict == verdict


def test_format_number():
    values = 9.31e-6, 0.0857, 33.4, 99.7, 2402.0, 3e8, np.inf
    expected = ["9.3e-06", "0.086", "33", "100", "2,402", "3e+08", "∞"]
    assert list(map(format_number, values)) == expected


def test_markdown_sections_and_links():
    table = pd.DataFrame({"cost": [0.1234, np.inf]}, pd.Index([0.0003, 1024], name="lr"))
    claims = [
        build_claim(
            statement="Added, at τ = 0.1",
            origin=Origin.ADDED,
            outcomes=[False],
            table=table,
            figure_name="a",
        ),
        build_claim(statement="Conjectured", origin=Origin.CONJECTURE, figure_name="missing"),
        build_claim(statement="Asked", origin=Origin.OPEN_QUESTION),
    ]
    lines = report.format_markdown({"A post": claims}, "Note.", {"a": "../a.png"}).splitlines()
    expected = [
        "### What the post says",
        "| [Conjectured] (conjecture) | holds | It is 1. |",
        "### Questions that the post asks",
        "| [Asked] | holds | It is 1. |",
        "### Questions that we added",
        "| [Added, at τ = 0.1] | doesn't hold | It is 1. |",
        "### Added, at τ = 0.1",
        "| lr | cost |",
        "| 0.0003 | 0.12 |",
        "| 1,024 | ∞ |",
        "**Verdict:** doesn't hold, with 3 seeds. See [the figure](../a.png).",
        "[Added, at τ = 0.1]: #added-at-τ--01",
    ]
    assert [line for line in lines if line in expected] == expected
    assert sum("the figure" in line for line in lines) == 1
