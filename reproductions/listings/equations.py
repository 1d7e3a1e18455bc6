"""Pairing of a post's LaTeX equations with the statements of the port that use their symbols.

An equation is only displayed beside those statements. It is neither parsed nor compared.
"""

import functools
import re
from dataclasses import replace
from itertools import pairwise

from reproductions.listings.alignment import Alignment, Cell, Row, split_cells
from reproductions.listings.listing import get_builtin_listings
from reproductions.listings.terms import Normalizer

_EQUATION = re.compile(r"(?:\\\[|\$\$)\s*(?P<body>[^=$]{1,40}=[^$]{1,1000}?)\s*(?:\\\]|\$\$)")
_NON_SYMBOLS = re.compile(r"\\(?:text|begin|end)\{[^}]*\}|\\(?:nabla|cdot|times|left|right|frac)\b")
_ACCENT = re.compile(r"\\(hat|bar|tilde)\{(\w+)\}")  # \hat{w} is w_hat in the port
_SYMBOL = re.compile(r"[A-Za-z]\w*")


def align_equations(text: str, filename: str) -> list[Alignment]:
    """Return an alignment for each built-in function that has the statements of some equations."""
    alignments: dict[str, Alignment] = {}
    for equation in _EQUATION.finditer(text):
        body = equation["body"]
        symbols = _SYMBOL.findall(_ACCENT.sub(r"\2_\1", _NON_SYMBOLS.sub(" ", body)))
        if len(set(symbols)) < 2 or not (statements := _find_statements(symbols)):
            continue
        reference = statements.listing
        first_line = text.count("\n", 0, equation.start("body")) + 1
        listing = replace(reference, filename=filename, first_line=first_line, text=body)
        alignment = alignments.setdefault(reference.name, Alignment(listing, reference, []))
        alignment.rows.append(Row("equation", Cell(listing, None, 0, len(body)), statements))
    return list(alignments.values())


def _find_statements(symbols: list[str]) -> Cell | None:
    """Return the built-in statement that has all of `symbols`, and the fewest other variables.

    If it doesn't assign the first symbol, it is a subexpression, and the next one is included.
    """
    matches = [pair for pair in _list_statement_pairs() if _get_symbols(pair[0]) >= set(symbols)]
    if not matches:
        return None
    cell, next_cell = min(matches, key=lambda pair: len(_get_symbols(pair[0])))
    if re.search(rf"^ *{symbols[0]}_? = ", cell.text, re.MULTILINE):
        return cell
    return Cell(cell.listing, None, cell.start, next_cell.end)


@functools.cache
def _list_statement_pairs() -> list[tuple[Cell, Cell]]:
    """Return each statement in the body of a built-in function, with the one that follows it."""
    listings = get_builtin_listings().values()
    bodies = [split_cells(listing, Normalizer(listing))[1:] for listing in listings]
    return [pair for body in bodies for pair in pairwise(body)]


def _get_symbols(cell: Cell) -> set[str]:
    """Return the variables in `cell`, without the trailing underscore that marks a new value."""
    terms = cell.term.walk() if cell.term else ()
    return {term.label.partition("@")[0].removesuffix("_") for term in terms if term.is_local}
