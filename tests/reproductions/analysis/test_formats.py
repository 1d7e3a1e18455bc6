import html
import math
import random
import re

import pytest
from markdown_it import MarkdownIt

from reproductions.analysis.formats import (
    format_latex_table,
    format_markdown_table,
    format_terminal_table,
)
from reproductions.analysis.report_table import format_interval


def test_markdown_escaping():
    rng = random.Random(0)
    tokens = [*"\\|*`<>&~_[]()!#a1", "__", "&amp;", "<b>", "my_rule"]
    labels = ["".join(rng.choices(tokens, k=8)) for _ in range(300)]
    markdown = format_markdown_table(["a"], [[label] for label in labels])
    rendered = MarkdownIt("js-default", {"html": True}).render(markdown)
    cells = re.findall("<td>([^<]*)</td>", rendered)  # a cell that contains a tag doesn't match
    assert list(map(html.unescape, cells)) == labels


def test_latex_escaping():
    row = format_latex_table(["a"], [["[x]\n\\input{$y_1$} ~--"]]).splitlines()[7]
    assert row == r"{[}x{]} \textbackslash{}input\{\$y\_1\$\} \textasciitilde{}{-}{-} \\"


def test_terminal_alignment():
    table = format_terminal_table(["Method", "Epochs to target"], [["[b]:x:", "1"], ["漢字", "2"]])
    assert table.splitlines() == ["        Epochs to", "Method  target", "[b]:x:  1", "漢字    2"]


@pytest.mark.parametrize(
    ("metric", "mean", "margin", "text", "latex"),
    [
        ("cost", 0.123456, 0.00678, "0.1235 ± 0.0068", r"0.1235 \pm 0.0068"),
        ("cost", 9.3456e-6, 1.23e-6, "(9.3 ± 1.2)e-6", r"(9.3 \pm 1.2) \times 10^{-6}"),
        ("cost", 1234.5, 321.0, "1234 ± 321", r"1234 \pm 321"),
        ("cost", 0.123456, math.nan, "0.123", "0.123"),
        ("cost", 0.0, 0.0, "0 ± 0", r"0 \pm 0"),
        ("cost", 1 / 3, 1e-15, "0.333333 ± 0.000000", r"0.333333 \pm 0.000000"),
        ("test_accuracy", 0.98412, 0.00123, "(98.41 ± 0.12)%", r"(98.41 \pm 0.12)\%"),
        ("test_accuracy", 0.9841, math.nan, "98.41%", r"98.41\%"),
    ],
)
def test_significant_digits(metric, mean, margin, text, latex):
    assert format_interval(metric, mean, mean - margin, mean + margin) == (text, latex)
