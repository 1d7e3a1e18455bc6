"""A note on the code outside the update rules, which `descent diff` compares only with --whole."""

import ast
from collections.abc import Sequence
from pathlib import Path

from reproductions.common.errors import InputError
from reproductions.listings.alignment import Alignment, Cell, align_listings
from reproductions.listings.listing import Listing, read_document, read_script


def describe_remainder(file: Path, other: Path | None, alignments: Sequence[Alignment]) -> str:
    """Return a sentence if the files differ outside `alignments`, or if `file` alone has code."""
    left_lines = _collect_line_numbers([alignment.listing for alignment in alignments])
    right_lines = _collect_line_numbers([alignment.reference for alignment in alignments])
    if other is None:
        statements = alignments[0].listing.module_statements
        if any(isinstance(x, ast.For | ast.While | ast.If | ast.Assign) for x in statements):
            return f"The rest of {file} was not compared. Pass a second script, and --whole."
        return ""
    try:
        rows = align_listings(read_script(file), read_script(other)).rows
    except InputError:  # one is a post, or is too long
        if _read_other_words(file, left_lines) == _read_other_words(other, right_lines):
            return ""
        return "The text of the files also differs outside the rules."

    def is_outside(cell: Cell | None, lines: set[int]) -> bool:
        return cell is not None and lines.isdisjoint(range(cell.first_line, cell.last_line + 1))

    count = sum(
        is_outside(row.left, left_lines) or is_outside(row.right, right_lines)
        for row in rows
        if row.kind == "substance"
    )
    if not count:
        return ""
    return (
        f"The files also differ outside the rules, in {count} statement{'s' * (count > 1)}. "
        "Add --whole to compare those."
    )


def _collect_line_numbers(listings: Sequence[Listing]) -> set[int]:
    return {x.first_line + index for x in listings for index in range(x.text.count("\n"))}


def _read_other_words(path: Path, excluded_lines: set[int]) -> list[str]:
    lines = enumerate(read_document(path)[0].split("\n"), 1)
    return [word for number, line in lines if number not in excluded_lines for word in line.split()]
