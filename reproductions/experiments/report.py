"""The evaluated claims as a Markdown page and as terminal tables."""

import re
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real

import pandas as pd
from rich import box
from rich.table import Table

from plots.caption import format_seed_count
from reproductions.analysis.formats import format_markdown_table
from reproductions.experiments.claim import Claim, Origin, format_number

type ClaimsByPost = Mapping[str, Sequence[Claim]]

LEGEND = (
    "Each claim's test has one or more cases. The claim holds if all of them pass, and holds in "
    "part if some do. A decade is a factor of 10 in a hyperparameter, such as the learning rate, "
    "lr. Chance level is the cost of a uniform prediction. The parity chain has k variables, τ is "
    "Bop's threshold, and a relaxed variable is undecided if its probability is near 0.5."
)
_DETAILS_LEGEND = (
    "A cost of ∞ means that the run diverged, and ∞ steps or epochs means that it never reached "
    "the target. On the banana function, the noise level is the standard deviation of the noise "
    "added to the gradient. A narrow network's initial weights are scaled to its width, so that a "
    "hidden layer has the same gain as in the post's network."
)
_HEADER = "Claim", "Verdict", "Finding"
_ORIGINS_BY_SECTION = {
    "What the post says": (Origin.STATEMENT, Origin.CONJECTURE),
    "Questions that the post asks": (Origin.OPEN_QUESTION,),
    "Questions that we added": (Origin.ADDED,),
}


def build_terminal_tables(claims_by_post: ClaimsByPost) -> Iterator[Table]:
    """Yield a table of verdicts for each section of each post."""
    for post, claims in claims_by_post.items():
        for title, section in _split_into_sections(claims):
            table = Table(
                title=f"{post}\n{title}",
                title_justify="left",
                title_style="bold",
                box=box.HORIZONTALS,
                show_lines=True,
                expand=True,
            )
            table.add_column(_HEADER[0], ratio=2)
            table.add_column(_HEADER[1], width=len("holds in part"))
            table.add_column(_HEADER[2], ratio=3)
            for claim in section:
                table.add_row(*_build_row(claim, claim.statement))
            yield table


def format_markdown(claims_by_post: ClaimsByPost, note: str, figure_urls: Mapping[str, str]) -> str:
    """Return claims.md, which starts with `note` and links to the figures in `figure_urls`."""
    blocks = ["# The claims", f"{note} `descent claims` writes this page.", LEGEND]
    listed_claims = []
    for post, claims in claims_by_post.items():
        blocks.append(f"## {post}")
        for title, section in _split_into_sections(claims):
            rows = [_build_row(claim, f"[{claim.statement}]") for claim in section]
            blocks += [f"### {title}", format_markdown_table(_HEADER, rows)]
            listed_claims += section
    blocks += ["## Tests and results", _DETAILS_LEGEND]
    for claim in listed_claims:
        blocks += _format_details(claim, figure_urls)
    links = [f"[{claim.statement}]: #{_format_anchor(claim.statement)}" for claim in listed_claims]
    blocks.append("\n".join(links))
    return "\n\n".join(block.rstrip() for block in blocks) + "\n"


def _split_into_sections(claims: Sequence[Claim]) -> Iterator[tuple[str, list[Claim]]]:
    """Yield the title and the claims of each section that is not empty."""
    for title, origins in _ORIGINS_BY_SECTION.items():
        if section := [claim for claim in claims if claim.origin in origins]:
            yield title, section


def _build_row(claim: Claim, statement: str) -> tuple[str, str, str]:
    suffix = " (conjecture)" if claim.origin is Origin.CONJECTURE else ""
    return statement + suffix, claim.verdict, claim.finding


def _format_details(claim: Claim, figure_urls: Mapping[str, str]) -> list[str]:
    """Return the Markdown blocks with a claim's test, table and verdict."""
    verdict = f"**Verdict:** {claim.verdict}, with {format_seed_count(claim.seed_count)}."
    if claim.figure_name and claim.figure_name in figure_urls:
        verdict += f" See [the figure]({figure_urls[claim.figure_name]})."
    return [
        f"### {claim.statement}",
        f"**Test:** {claim.test}",
        _format_table(claim.table),
        verdict,
    ]


def _format_table(table: pd.DataFrame) -> str:
    header = [*(name or "" for name in table.index.names), *map(_format_label, table.columns)]
    index_rows = table.index.to_frame().itertuples(index=False)
    rows = [
        [*map(_format_label, labels), *map(_format_cell, values)]
        for labels, values in zip(index_rows, table.itertuples(index=False), strict=True)
    ]
    return format_markdown_table(header, rows)


def _format_label(value: object) -> str:
    """Format a row or column label. Unlike a cell, a number is not rounded to two digits."""
    return f"{float(value):,g}" if isinstance(value, Real) else str(value)


def _format_cell(value: object) -> str:
    if isinstance(value, Integral):
        return f"{int(value):,}"
    return format_number(float(value)) if isinstance(value, Real) else str(value)


def _format_anchor(heading: str) -> str:
    """Return the anchor that GitHub generates for `heading`."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
