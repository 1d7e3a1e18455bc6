"""Statement-by-statement alignment of two listings, with each difference classified."""

import ast
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby, product
from typing import Literal

from reproductions.listings.listing import POST_RULE_NAMES, Listing
from reproductions.listings.sequence_matching import Item, match_sequences
from reproductions.listings.terms import BLOCK_FIELDS, GUARD, Normalizer, Term, get_guard_definition

DiffKind = Literal["same", "spelling", "guard", "substance", "equation"]
KINDS_BY_SEVERITY: tuple[DiffKind, ...] = ("same", "spelling", "guard", "substance")
MarkedLine = list[tuple[str, DiffKind]]  # runs of characters, each with its mark

MIN_SIMILARITY = 0.5
_TOKEN = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\w+|\S")
_BLANK_OR_COMMENT = re.compile(r"\s*(#.*)?")
_DOCSTRING_HEAD = re.compile(r"(?P<opening>\w*(?P<quote>\"{3}|'{3}))\s*(?P<line>.*)\n")
_MAX_MATCHED_TOKENS = 1000  # difflib takes quadratic time, or more


class Cell:
    """The text of one statement and its comments, with a DiffKind mark for each character.

    `term` is None for a statement that computes nothing: a docstring or an import. `start` and
    `end` are offsets into the listing's text.
    """

    def __init__(self, listing: Listing, term: Term | None, start: int, end: int) -> None:
        self.listing = listing
        self.term = term
        self.start = start
        self.end = end
        self.text = listing.text[start:end]
        self.marks: list[DiffKind] = ["same"] * len(self.text)
        self.is_docstring = False

    @property
    def first_line(self) -> int:
        return self.listing.get_line_number(self.start)

    @property
    def last_line(self) -> int:
        return self.listing.get_line_number(max(self.start, self.end - 1))

    def fold_docstring(self, offset: int) -> None:
        """Shorten the docstring at `offset` in the listing to its first line."""
        self.is_docstring = True
        head = _DOCSTRING_HEAD.match(self.text, offset - self.start)
        if head and head["quote"] not in head["line"]:
            folded = f"{head['opening']}{head['line']} …{head['quote']}\n"
            self.text = self.text[: head.start()] + folded
            self.marks = ["same"] * len(self.text)

    def mark_term(self, term: Term | None, kind: DiffKind, exclude: Sequence[Term] = ()) -> None:
        """Mark the characters of `term`, or of the whole cell if it is None, except `exclude`."""
        for index in self._find_indices(term).difference(*map(self._find_indices, exclude)):
            if 0 <= index < len(self.marks) and not self.text[index].isspace():
                self.marks[index] = kind

    def _find_indices(self, term: Term | None) -> set[int]:
        """Return the indices in `self.text` of the characters of `term`."""
        if term is None or term.node is None:
            return set(range(len(self.text)))
        if not hasattr(term.node, "lineno"):
            return set().union(*map(self._find_indices, term.children))
        start, end = self.listing.get_offset(term.node), self.listing.get_offset(term.node, "end_")
        if isinstance(term.node, ast.stmt | ast.ExceptHandler):  # it may span a whole block
            end = min(end, self.end)
        return set(range(start - self.start, end - self.start))

    def split_lines(self) -> list[tuple[int, MarkedLine]]:
        """Return the numbered lines, with control characters replaced to keep a terminal safe."""
        lines = []
        offset = 0
        for line in self.text.removesuffix("\n").split("\n"):
            characters = (c if c.isprintable() or c == "\t" else "\ufffd" for c in line)
            marked = zip(characters, self.marks[offset : offset + len(line)], strict=True)
            lines.append((self.listing.get_line_number(self.start + offset), _merge_runs(marked)))
            offset += len(line) + 1
        return lines


def _merge_runs(line: Iterable[tuple[str, DiffKind]]) -> MarkedLine:
    """Join adjacent characters that have the same mark, and expand tabs."""
    groups = groupby(line, key=lambda item: item[1])
    return [
        ("".join(text for text, _ in group).replace("\t", "    "), kind) for kind, group in groups
    ]


CellPair = tuple[Cell | None, Cell | None]


@dataclass(frozen=True)
class Row:
    """Two aligned statements. A side is None if its listing has no counterpart."""

    kind: DiffKind
    left: Cell | None
    right: Cell | None


@dataclass(frozen=True)
class Alignment:
    listing: Listing  # the left side
    reference: Listing  # the right side: a built-in rule, or a listing from a second file
    rows: list[Row]

    def count_rows(self, kind: DiffKind) -> int:
        return sum(row.kind == kind for row in self.rows)


def pair_listings(
    listings: list[Listing], references: Sequence[Listing]
) -> list[tuple[Listing, Listing]]:
    """Pair each listing with the reference of the same name, or else the most similar rule.

    Pairs under MIN_SIMILARITY are dropped, unless they share a post rule's name or none is left.
    A listing that is not a rule is paired only by name.
    """
    named_pairs = [
        (listing, reference)
        for listing, reference in product(listings, references)
        if not listing.is_rule and listing.name == reference.name
    ]
    references = [reference for reference in references if reference.is_rule]
    rules = [listing for listing in listings if listing.is_rule and references]
    all_pairs, close_pairs = [], []
    for listing in rules:
        scores = [
            (other.name.lower() == listing.name.lower(), _compute_similarity(listing, other))
            for other in references
        ]
        has_same_name, similarity = best_score = max(scores)
        pair = listing, references[scores.index(best_score)]
        all_pairs.append(pair)
        if (has_same_name and listing.name in POST_RULE_NAMES) or similarity >= MIN_SIMILARITY:
            close_pairs.append(pair)
    return named_pairs + (close_pairs or all_pairs)


def _compute_similarity(left: Listing, right: Listing) -> float:
    """Return the fraction of operations that two listings have in common (Dice coefficient)."""
    left_counts, right_counts = _count_operations(left), _count_operations(right)
    return 2 * (left_counts & right_counts).total() / (left_counts.total() + right_counts.total())


def _count_operations(listing: Listing) -> Counter[tuple[str, ...]]:
    """Count each combination of an operation's label and its operands' labels."""

    def get_label(term: Term) -> str:
        return "local" if term.is_local else term.label

    statements = map(Normalizer(listing).normalize, listing.function.body)
    terms = (term for statement in statements for term in statement.walk() if term.children)
    return Counter(tuple(map(get_label, (term, *term.children))) for term in terms)


def align_listings(listing: Listing, reference: Listing) -> Alignment:
    """Align the statements of `listing` with those of `reference`, and mark their differences."""
    guard_definition = get_guard_definition()
    left_normalizer = Normalizer(listing, guard_definition)
    right_normalizer = Normalizer(reference, guard_definition)
    left_cells = split_cells(listing, left_normalizer)
    right_cells = split_cells(reference, right_normalizer)
    comparer = _CellComparer(
        left_renaming=_infer_renaming(left_cells, right_cells, left_normalizer.locals),
        right_renaming={name: name for name in right_normalizer.locals},
    )
    rows = [comparer.build_row(*pair) for pair in comparer.pair_cells(left_cells, right_cells)]
    return Alignment(listing, reference, rows)


def _flatten_statements(
    node: ast.AST, normalizer: Normalizer, block_path: str = ""
) -> Iterator[tuple[ast.AST, Term | None]]:
    """Yield the header of the statement `node`, then each nested statement, with their terms.

    Each element of a returned list counts as a statement. `block_path` encodes the nesting.
    """
    match node:
        case ast.Module(statements):
            for statement in statements:
                if _is_resolved_import(statement):
                    yield statement, None
                else:
                    yield from _flatten_statements(statement, normalizer)
        case ast.Expr(ast.Constant(str())):
            yield node, None  # a docstring
        case ast.Return(ast.List(updates)):
            yield node, Term(f"{block_path} return a list")
            for update in updates:
                yield update, Term(f"{block_path} item", (normalizer.normalize(update),))
        case _:
            yield node, Term(block_path, (normalizer.normalize(node),))
            for name in BLOCK_FIELDS:
                for statement in getattr(node, name, ()):
                    yield from _flatten_statements(statement, normalizer, f"{block_path}/{name}")


def _is_resolved_import(statement: ast.stmt) -> bool:
    """Return whether `statement` only binds names, which are compared where they are used."""
    match statement:
        case ast.ImportFrom("__future__", aliases):
            return all(alias.name != "division" for alias in aliases)
        case ast.ImportFrom(_, [ast.alias("*")]):
            return False
    return isinstance(statement, ast.Import | ast.ImportFrom)


def split_cells(listing: Listing, normalizer: Normalizer) -> list[Cell]:
    """Return a cell for each statement, with its indentation and the comments above it."""
    statements = list(_flatten_statements(listing.tree, normalizer))
    starts = [0]
    for node, _ in statements[1:]:
        start = listing.get_offset(node)
        if decorators := getattr(node, "decorator_list", None):
            start = listing.text.rindex("@", 0, listing.get_offset(decorators[0]))
        lines = listing.text[starts[-1] : start].split("\n")
        first_index = len(lines)
        while first_index > 1 and _BLANK_OR_COMMENT.fullmatch(lines[first_index - 1]):
            first_index -= 1
        starts.append(start - len("\n".join(lines[first_index:])))
    ends = [*starts[1:], len(listing.text)]
    cells = []
    for (node, term), start, end in zip(statements, starts, ends, strict=False):
        cells.append(Cell(listing, term, start, end))
        if term is None and isinstance(node, ast.Expr):
            cells[-1].fold_docstring(listing.get_offset(node))
    return cells


def _infer_renaming(
    left_cells: list[Cell], right_cells: list[Cell], left_locals: Iterable[str]
) -> dict[str, str]:
    """Map each of `left_locals` to the right-hand variable that it is most often aligned with.

    The mapping is injective, so it cannot hide the substitution of one variable for another.
    """
    votes: Counter[tuple[str, str]] = Counter()
    for left, right in _CellComparer({}, {}).pair_cells(left_cells, right_cells):
        if left and left.term and right and right.term:
            left_names = [term.label for term in left.term.walk() if term.is_local]
            right_names = [term.label for term in right.term.walk() if term.is_local]
            if len(left_names) == len(right_names):
                votes.update(zip(left_names, right_names, strict=True))

    def compute_score(pair: tuple[str, str]) -> float:
        """Favor a name that both sides use, unless most of its occurrences disagree."""
        return votes[pair] + 1.5 * (pair[0].partition("@")[0] == pair[1].partition("@")[0])

    renaming: dict[str, str] = {}
    for left_name, right_name in sorted(votes, key=compute_score, reverse=True):
        if left_name not in renaming and right_name not in renaming.values():
            renaming[left_name] = right_name
    used_names = set(renaming.values())
    defaults = {name: f"unmatched {name}" if name in used_names else name for name in left_locals}
    return defaults | renaming


@dataclass(frozen=True)
class _CellComparer:
    """Compares statements after renaming each side's local variables."""

    left_renaming: dict[str, str]
    right_renaming: dict[str, str]

    def pair_cells(self, left: list[Cell], right: list[Cell]) -> Iterator[CellPair]:
        """Pair the statements in order, preferring equal ones and then similar ones."""
        left_items = [_describe_cell(cell, self.left_renaming) for cell in left]
        right_items = [_describe_cell(cell, self.right_renaming) for cell in right]
        for i, j in match_sequences(left_items, right_items):
            yield None if i is None else left[i], None if j is None else right[j]

    def build_row(self, left: Cell | None, right: Cell | None) -> Row:
        """Mark the differences between two cells, and return a row of the most severe kind."""
        kinds: set[DiffKind] = {"same"}
        if left and right:
            if left.term and right.term:
                kinds |= self._mark_terms(left, right, left.term, right.term)
            if _mark_spelling(left, right) or _differ_when_unfolded(left, right):
                kinds.add("spelling")
        elif unpaired := left or right:
            unpaired.mark_term(None, "spelling")
            kinds.add("spelling")
            if unpaired.term:
                for term in unpaired.term.children or [None]:  # the children exclude comments
                    unpaired.mark_term(term, "substance")
                kinds.add("substance")
        return Row(max(kinds, key=KINDS_BY_SEVERITY.index), left, right)

    def _mark_terms(
        self, left_cell: Cell, right_cell: Cell, left: Term, right: Term
    ) -> set[DiffKind]:
        """Mark the smallest subterms that differ in more than spelling, and return their kinds."""
        if left.serialize(self.left_renaming) == right.serialize(self.right_renaming):
            return set()
        if right.label == GUARD and left.label != GUARD:
            right_cell.mark_term(right, "guard", exclude=right.children)
            return {"guard", *self._mark_terms(left_cell, right_cell, left, right.children[0])}
        if not right.children or len(left.children) != len(right.children):
            left_cell.mark_term(left, "substance")
            right_cell.mark_term(right, "substance")
            return {"substance"}
        kinds: set[DiffKind] = set()
        if left.label != right.label:
            left_cell.mark_term(left, "substance", exclude=left.children)
            right_cell.mark_term(right, "substance", exclude=right.children)
            kinds.add("substance")
        for children in zip(left.children, right.children, strict=True):
            kinds |= self._mark_terms(left_cell, right_cell, *children)
        return kinds


def _describe_cell(cell: Cell, renaming: dict[str, str]) -> Item:
    """Return `cell` for matching. Docstrings, imports and other statements share no feature."""
    if cell.is_docstring:
        return Item("", ["a docstring"])
    words = re.findall(r"\w+", re.sub("#.*", "", cell.text))
    if cell.term is None:
        return Item("", [f"import {word}" for word in words if not keyword.iskeyword(word)])
    key = cell.term.serialize(renaming, keep_guards=False)
    return Item(key, [*re.findall(r"[\w@]+", key), *words, *words])


def _differ_when_unfolded(left: Cell, right: Cell) -> bool:
    left_text, right_text = (cell.listing.text[cell.start : cell.end] for cell in (left, right))
    return left.is_docstring and left_text.split() != right_text.split()


def _mark_spelling(left: Cell, right: Cell) -> bool:
    """Mark the unmarked tokens that differ as spelling, and return whether there are any."""
    left_tokens, right_tokens = _find_unmarked_tokens(left), _find_unmarked_tokens(right)
    left_words = [token[0] for token in left_tokens]
    right_words = [token[0] for token in right_tokens]
    if left_words == right_words or max(len(left_words), len(right_words)) > _MAX_MATCHED_TOKENS:
        return left_words != right_words
    matcher = SequenceMatcher(None, left_words, right_words, autojunk=False)
    for tag, i, i_end, j, j_end in matcher.get_opcodes():
        if tag == "equal":
            continue
        for cell, tokens in (left, left_tokens[i:i_end]), (right, right_tokens[j:j_end]):
            for token in tokens:
                cell.marks[token.start() : token.end()] = ["spelling"] * len(token[0])
    return True


def _find_unmarked_tokens(cell: Cell) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(cell.text) if cell.marks[token.start()] == "same"]
