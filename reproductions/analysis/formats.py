"""Tables as terminal text, Markdown and LaTeX. A cell's text is never interpreted as markup.

The escaping is done here because tabulate and pandas escape nothing in Markdown, and in LaTeX they
leave a leading `[` or `*` to be parsed as part of the previous row's line break.
"""

import io
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text


class Number(NamedTuple):
    """A cell that LaTeX typesets in math mode."""

    text: str
    latex: str


type Cell = str | Number
type Rows = Iterable[Sequence[Cell]]

_MARKDOWN_SYNTAX = re.compile(r"[\\|*`<&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(")
_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "#$%&_{}"}
    | {char: f"{{{char}}}" for char in "[]*-'`"}  # these could join a command or form a ligature
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"±": r"$\pm$"}
)


def format_terminal_table(header: Sequence[str], rows: Rows, caption: str = "") -> str:
    """Return aligned columns. Only the header and `caption` are wrapped, never a cell."""
    body = [list(map(_format_plain_text, row)) for row in rows]
    table = Table(box=None, pad_edge=False)
    for title, *cells in zip(header, *body, strict=True):
        width = max([10, *map(cell_len, [*cells, *title.split()])])
        table.add_column(Text(textwrap.fill(title, width)))
    for cells in body:
        table.add_row(*map(Text, cells))
    output = io.StringIO()
    Console(file=output, width=10**6, force_terminal=False, force_jupyter=False).print(table)
    lines = textwrap.wrap(caption, 100, break_on_hyphens=False) + output.getvalue().splitlines()
    return "".join(f"{line.rstrip()}\n" for line in lines)


def format_markdown_table(header: Sequence[str], rows: Rows, caption: str = "") -> str:
    """Return a pipe table, preceded by `caption` as a paragraph."""
    lines = [header, ["---"] * len(header), *rows]
    table = "".join(f"| {' | '.join(map(_escape_markdown, cells))} |\n" for cells in lines)
    return f"{_escape_markdown(caption)}\n\n{table}" if caption else table


def format_latex_table(header: Sequence[str], rows: Rows, caption: str = "") -> str:
    """Return a `table` environment that needs no package."""

    def format_title(title: str) -> str:
        return r"\shortstack{" + r"\\".join(map(_escape_latex, textwrap.wrap(title, 13))) + "}"

    lines = [
        r"\begin{table}",
        rf"\caption{{{_escape_latex(caption)}}}",
        r"\medskip\footnotesize\setlength{\tabcolsep}{4pt}\centerline{%",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\hline",
        " & ".join(map(format_title, header)) + r" \\",
        r"\hline",
        *(" & ".join(map(_escape_latex, cells)) + r" \\" for cells in rows),
        r"\hline",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _format_plain_text(cell: Cell) -> str:
    """Return the text of `cell` on one line, without control characters."""
    text = cell.text if isinstance(cell, Number) else cell
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip()


def _escape_markdown(cell: Cell) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _format_plain_text(cell))


def _escape_latex(cell: Cell) -> str:
    if isinstance(cell, Number):
        return f"${cell.latex}$"
    return _format_plain_text(cell).translate(_LATEX_ESCAPES)


TABLE_FORMATTERS: dict[str, Callable[[Sequence[str], Rows, str], str]] = {
    "text": format_terminal_table,
    "markdown": format_markdown_table,
    "latex": format_latex_table,
}
