"""Rendering of an alignment as a terminal table, a unified diff or an HTML page."""

from collections.abc import Iterable, Iterator
from html import escape
from itertools import zip_longest

from rich.console import Console
from rich.text import Text

from reproductions.listings.alignment import Alignment, Cell, DiffKind, MarkedLine

_NUMBER_WIDTH = 4
_TERMINAL_STYLES: dict[DiffKind, str] = {
    "same": "",
    "spelling": "cyan",
    "guard": "bold yellow",
    "substance": "bold reverse red",
    "equation": "",
}
_LEGEND: dict[DiffKind, str] = {
    "spelling": "the same computation, with different module or variable names, annotations, "
    "comments or number formats",
    "guard": "the port's nonzero(), which changes the value only where the listing divides by 0",
    "substance": "any other difference",
    "equation": "an equation beside the statements that have its symbols, not compared",
}
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; margin: 2em; }
h1 { font-size: 1.4em; overflow-wrap: anywhere; } h2 { font-size: 1.15em; margin: 1.5em 0 .3em; }
table { border-collapse: collapse; width: 100%; table-layout: fixed; }
th { text-align: left; overflow-wrap: anywhere; border-bottom: 2px solid #888; }
td { vertical-align: top; border-bottom: 1px solid #e6e6e6; padding: 2px 0; }
td:last-child, th:last-child { width: 6em; }
td div, pre { font: 13px/1.5 ui-monospace, monospace; white-space: pre-wrap; }
td div { padding: 0 1em 0 6ch; text-indent: -6ch; overflow-wrap: anywhere; }
td div::before { content: attr(data-line); display: inline-block; width: 4ch; margin-right: 2ch;
  text-align: right; text-indent: 0; color: #767676; }
.spelling { background: #d9ecfa; }
.guard { background: #ffe9a8; text-decoration: underline dotted; }
.substance { background: #b3261e; color: #fff; font-weight: bold; }
"""


def format_summary(alignment: Alignment) -> str:
    """Return one line with the number of statements of each kind."""
    name, reference = alignment.listing.name, alignment.reference
    if equation_count := alignment.count_rows("equation"):
        equations = f"{equation_count} equation{'s' * (equation_count > 1)}"
        return f"{name}: {equations}, paired with statements by their symbols, and not compared."
    if name != reference.name:
        name += f", compared with {'the built-in ' if reference.is_builtin else ''}{reference.name}"
    count = alignment.count_rows("substance")
    verdict = f"{count or 'no'} {'differences' if count > 1 else 'difference'} of substance"
    others = [
        f"{alignment.count_rows('same')} identical",
        f"{alignment.count_rows('spelling')} different in spelling",
    ]
    if guard_count := alignment.count_rows("guard"):
        others.append(f"{guard_count} with a guard against 0/0 in the port")
    return f"{name}: {verdict}. Other statements: {', '.join(others)}."


def _number_lines(cell: Cell | None) -> list[tuple[int, MarkedLine]]:
    """Return the non-blank lines of `cell` with their line numbers."""
    lines = cell.split_lines() if cell else ()
    return [(number, line) for number, line in lines if _strip_marks(line).strip()]


def _strip_marks(line: MarkedLine) -> str:
    return "".join(text for text, _ in line)


def _get_row_label(kind: DiffKind) -> str:
    return "" if kind == "same" else kind


def render_side_by_side(alignment: Alignment, console: Console) -> Iterator[Text]:
    """Yield the lines of a table that fills the width of `console`.

    Rich's Table takes many seconds to lay out a script of a few thousand lines.
    """
    label_width = len("substance")
    code_width = max(8, (console.width - label_width) // 2 - _NUMBER_WIDTH - 2)

    def wrap_line(number: object, line: Text) -> Iterator[Text]:
        is_short = line.cell_len <= code_width
        for part in [line] if is_short else line.wrap(console, code_width, overflow="fold"):
            part.truncate(code_width, pad=True)
            yield Text.assemble((f"{number:>{_NUMBER_WIDTH}} ", "dim"), part, " ")
            number = ""

    def render_cell(cell: Cell | None) -> Iterator[Text]:
        for number, line in _number_lines(cell):
            runs = [(text, _TERMINAL_STYLES[kind]) for text, kind in line]
            yield from wrap_line(number, Text.assemble(*runs))

    def join_columns(*columns: Iterable[Text]) -> Iterator[Text]:
        blank = Text(" " * (_NUMBER_WIDTH + code_width + 2))
        for parts in zip_longest(*columns, fillvalue=blank):
            line = Text.assemble(*parts)
            line.rstrip()
            yield line

    listings = alignment.listing, alignment.reference
    yield from join_columns(*(wrap_line("", Text(x.filename, "bold")) for x in listings))
    yield Text("─" * console.width)
    for row in alignment.rows:
        label = Text(_get_row_label(row.kind), _TERMINAL_STYLES[row.kind])
        yield from join_columns(render_cell(row.left), render_cell(row.right), [label])


def render_unified_diff(alignment: Alignment) -> Iterator[str]:
    """Yield the lines of a unified diff, with a hunk for each differing statement.

    Each hunk's header ends with its kind. As with `diff -w`, white space is ignored.
    """
    yield f"--- {alignment.listing.filename}"
    yield f"+++ {alignment.reference.filename}"
    hunks: list[tuple[DiffKind, int, int, list[str]]] = []
    old_end = alignment.listing.first_line - 1
    new_end = alignment.reference.first_line - 1
    follows_docstring = False  # a folded one interrupts the line numbers
    for row in alignment.rows:
        old_start, old_end, old_lines = _locate_lines(row.left, old_end)
        new_start, new_end, new_lines = _locate_lines(row.right, new_end)
        if row.kind == "same":
            lines = [f" {line}" for line in old_lines]
        else:
            lines = [f"-{line}" for line in old_lines] + [f"+{line}" for line in new_lines]
        if row.kind == "same" and hunks and not follows_docstring:
            hunks[-1][-1].extend(lines)
        else:
            hunks.append((row.kind, old_start, new_start, lines))
        follows_docstring = any(cell and cell.is_docstring for cell in (row.left, row.right))
    for kind, old_start, new_start, lines in hunks:
        old_count = sum(not line.startswith("+") for line in lines)
        new_count = sum(not line.startswith("-") for line in lines)
        yield f"@@ -{old_start},{old_count} +{new_start},{new_count} @@ {kind}"
        yield from lines


def _locate_lines(cell: Cell | None, previous_end: int) -> tuple[int, int, list[str]]:
    """Return the first and last line numbers of `cell`, or `previous_end` twice, and its lines."""
    if cell is None:
        return previous_end, previous_end, []
    return cell.first_line, cell.last_line, [_strip_marks(line) for _, line in cell.split_lines()]


def render_html(title: str, sections: list[tuple[Alignment, list[str]]], note: str = "") -> str:
    """Return a self-contained page. Each section is an alignment and its report from --run."""
    kinds = [kind for kind in _LEGEND if any(section[0].count_rows(kind) for section in sections)]
    parts = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_CSS}</style></head><body>",
        f"<h1>{escape(title)}</h1>{f'<p><strong>{escape(note)}</strong></p>' if note else ''}<ul>",
        *(f"<li>{_render_span(kind, kind)}: {_LEGEND[kind]}</li>" for kind in kinds),
        "</ul>",
    ]
    for alignment, report_lines in sections:
        left_name = escape(alignment.listing.filename)
        right_name = escape(alignment.reference.filename)
        parts.append(f"<h2>{escape(alignment.listing.name)}</h2>")
        parts.append(f"<p>{escape(format_summary(alignment))}</p>")
        if report_lines:
            parts += ["<pre>", *map(escape, report_lines), "</pre>"]
        parts += [
            f"<table><tr><th>{left_name}</th><th>{right_name}</th><th>Difference</th></tr>",
            *(
                f"<tr>{_render_html_cell(row.left)}{_render_html_cell(row.right)}"
                f"<td>{_render_span(_get_row_label(row.kind), row.kind)}</td></tr>"
                for row in alignment.rows
            ),
            "</table>",
        ]
    return "\n".join([*parts, "</body></html>\n"])


def _render_html_cell(cell: Cell | None) -> str:
    lines = (
        f'<div data-line="{number}">{"".join(_render_span(*run) for run in line)}</div>'
        for number, line in _number_lines(cell)
    )
    return f"<td>{''.join(lines)}</td>"


def _render_span(text: str, kind: DiffKind) -> str:
    return escape(text) if kind == "same" else f'<span class="{kind}">{escape(text)}</span>'
