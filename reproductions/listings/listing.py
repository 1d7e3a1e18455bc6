"""Extraction of listings from a saved post or a Python file, without executing it."""

import ast
import contextlib
import functools
import importlib.util
import io
import re
import textwrap
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from html.parser import HTMLParser
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Literal

from fissix.pgen2 import token, tokenize

from reproductions.common.errors import InputError
from reproductions.common.files import decode_text
from reproductions.listings.pseudocode import parse_pseudocode
from reproductions.theano07.python2 import syntax
from reproductions.theano07.python2.syntax import Dialect

POST_RULE_NAMES = ("CHF", "RMSprop")
# The ported functions that are not update rules, each with its file in `symbolic`.
OTHER_FUNCTION_FILES = {"parity_problem": "boolean_programs.py", "binarize": "binary.py"}
MAX_FILE_BYTES = 10_000_000
MAX_LISTINGS = 20
MAX_LISTING_CHARACTERS = 10_000
MAX_SCRIPT_LINES = 10_000
MAX_SCRIPT_CHARACTERS = 500_000

# The post's listing uses these names without importing them.
IMPLICIT_IMPORTS = """
import theano, theano.tensor as T, numpy, numpy as np
from collections import OrderedDict
"""
_KNOWN_NAMES = {*POST_RULE_NAMES, *OTHER_FUNCTION_FILES}
_DEFINITION = re.compile(r"^(?: *@.*\n){0,8} *def +(?P<name>\w+) *\(", re.MULTILINE)
_GRADIENT_CALL = re.compile(r"grad(ient)?s?\(")  # also matches get_or_compute_grads(
_HTML_START = re.compile(r"\s*<(!doctype|!--|\?xml|html|head|body|pre|div|p\b)", re.IGNORECASE)
_UNICODE_SPACES = str.maketrans(
    dict.fromkeys("\xa0\u2002\u2003\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u200b\ufeff\f", "")
)
_BLOCK_TAGS = {"p", "div", "pre", "li", "tr", "table", "blockquote", "h1", "h2", "h3", "h4", "hr"}


@dataclass(frozen=True)
class Listing:
    """A function definition or a whole script. The positions in `tree` are relative to `text`."""

    filename: str
    first_line: int
    text: str  # in the syntax of Python 3
    tree: ast.FunctionDef | ast.Module
    module_statements: list[ast.stmt]  # IMPLICIT_IMPORTS, then the file's top-level statements
    dialect: Dialect
    line_numbers: Sequence[int] = ()  # of each line of a script, which translation may have shifted

    @property
    def function(self) -> ast.FunctionDef:
        assert isinstance(self.tree, ast.FunctionDef)
        return self.tree

    @property
    def is_script(self) -> bool:
        return isinstance(self.tree, ast.Module)

    @property
    def is_builtin(self) -> bool:
        return any(self is listing for listing in get_builtin_listings().values())

    @property
    def is_rule(self) -> bool:
        return not self.is_script and self.name not in OTHER_FUNCTION_FILES

    @property
    def name(self) -> str:
        return self.filename if self.is_script else self.function.name

    @functools.cached_property
    def _line_offsets(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self.text.split("\n"))]

    def get_offset(self, node: ast.AST, prefix: Literal["", "end_"] = "") -> int:
        """Return the character offset in `text` of the start of `node`, or of its end."""
        line_index = getattr(node, f"{prefix}lineno") - 1
        start, end = self._line_offsets[line_index : line_index + 2]
        byte_count = getattr(node, f"{prefix}col_offset")
        return start + len(self.text[start:end].encode()[:byte_count].decode())

    def get_line_number(self, offset: int) -> int:
        """Return the number in the file of the line that contains `text[offset]`."""
        line_index = bisect_right(self._line_offsets, offset) - 1
        return self.line_numbers[line_index] if self.line_numbers else self.first_line + line_index


def read_normalized_text(path: Path, replace_spaces: bool = True) -> str:
    """Decode a file that may have been pasted from a web page, and normalize its white space."""
    with path.open("rb") as file:
        contents = file.read(MAX_FILE_BYTES + 1)
    if len(contents) > MAX_FILE_BYTES:
        raise InputError(f"{path} exceeds the size limit of {MAX_FILE_BYTES // 10**6} MB.")
    try:
        text, _ = decode_text(contents)
    except InputError:  # invalid bytes in the prose or the comments do not affect a listing
        text = contents.decode("cp1252", errors="replace")
    text = re.sub(r"\r\n?", "\n", text)
    return text.translate(_UNICODE_SPACES) if replace_spaces else text


def read_document(path: Path) -> tuple[str, str]:
    """Return the plain text of a text, HTML or Python file, and its name for line numbers."""
    text = read_normalized_text(path)
    if _HTML_START.match(text) or path.suffix.lower() in (".html", ".htm", ".xhtml"):
        return "".join(_HtmlTextExtractor(text).fragments), f"{path} (as text)"
    return text, str(path)


def read_listings(path: Path) -> list[Listing]:
    """Return the listings in a text, HTML or Python file."""
    return find_listings(*read_document(path))


def read_script(path: Path) -> Listing:
    """Return a whole Python 2 or 3 file as one listing, or raise InputError."""
    source = read_normalized_text(path, replace_spaces=False)
    if source.count("\n") > MAX_SCRIPT_LINES or len(source) > MAX_SCRIPT_CHARACTERS:
        raise InputError(
            f"{path} exceeds the limit of {MAX_SCRIPT_LINES:,} lines "
            f"or {MAX_SCRIPT_CHARACTERS:,} characters for a script."
        )
    dialect = syntax.detect_dialect(source)
    syntax_version = Dialect.PYTHON3 if dialect is Dialect.EITHER else dialect
    line_numbers: list[int] = []
    try:
        text, line_numbers = syntax.translate_source(source, str(path), syntax_version)
        tree = syntax.parse_python3(text, str(path))
    except SyntaxError as error:
        line = error.lineno or 1
        line = line_numbers[:line][-1] if line_numbers else line
        raise InputError(f"{path}, line {line}: cannot parse the script: {error.msg}.") from error
    return Listing(str(path), 1, text.rstrip() + "\n", tree, tree.body, dialect, line_numbers)


@functools.cache
def get_builtin_listings() -> dict[str, Listing]:
    """Return, by name, OTHER_FUNCTION_FILES and each rule that needs only a cost and parameters."""
    spec = importlib.util.find_spec("symbolic")  # importing it would load PyTensor
    assert spec is not None and spec.origin is not None
    listings = {}
    package = Path(spec.origin).parent
    other_paths = [package / filename for filename in OTHER_FUNCTION_FILES.values()]
    for path in [*sorted(package.glob("rules/*.py")), *other_paths]:
        source = path.read_text(encoding="utf-8")
        for listing in _extract_listings(source, path.relative_to(package.parent).as_posix()):
            arguments = listing.function.args
            required_count = len(arguments.args) - len(arguments.defaults)
            if not listing.is_rule or (listing.function.decorator_list and required_count == 2):
                listings[listing.name] = listing
    return listings


class _HtmlTextExtractor(HTMLParser):
    """Collects a page's text in `fragments`, with a newline wherever a browser breaks the line.

    Beautiful Soup takes quadratic time to build the tree of a page with many line breaks.
    """

    def __init__(self, markup: str) -> None:
        super().__init__()
        self.fragments: list[str] = []
        self._last_tag = ""
        self.feed(markup)
        self.close()

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._last_tag = tag
        if tag == "br" or tag in _BLOCK_TAGS:
            self.fragments.append("\n")

    def handle_endtag(self, tag: str) -> None:
        self._last_tag = tag if tag == "br" else ""
        if tag in _BLOCK_TAGS:
            self.fragments.append("\n")

    def handle_data(self, data: str) -> None:
        if self._last_tag not in ("script", "style"):
            self.fragments.append(re.sub(r"^ *\n", "", data) if self._last_tag == "br" else data)


def find_listings(text: str, filename: str) -> list[Listing]:
    """Return each function in `text` that has one of `_KNOWN_NAMES` or computes a gradient.

    Raise InputError if there is none.
    """
    listings = _extract_listings(text.translate(_UNICODE_SPACES).expandtabs(), filename)
    if not listings:
        raise InputError(
            f"{filename} has no line that starts with `def CHF(`, `def RMSprop(` or "
            "`def parity_problem(`, and no other function that calls `grad`. Pass either post, "
            "saved as text or HTML, or a Python file. To compare two scripts, add --whole."
        )
    return listings


def _extract_listings(text: str, filename: str) -> list[Listing]:
    candidates = _find_candidates(text)
    if len(candidates) > MAX_LISTINGS:
        raise InputError(f"{filename} has more than {MAX_LISTINGS} listings. Split the file.")
    if not candidates:
        return []
    dialect = syntax.detect_dialect(text)
    statements = ast.parse(IMPLICIT_IMPORTS).body
    with contextlib.suppress(SyntaxError):  # a post is prose, and has only the implicit imports
        statements += syntax.parse_source(text, filename, dialect).body
    has_post_rule = any(candidate["name"] in POST_RULE_NAMES for candidate in candidates)
    listings = []
    for candidate in candidates:
        name, start = candidate["name"], candidate.start()
        first_line = text.count("\n", 0, start) + 1
        try:
            source, function = _parse_definition(
                text[start : start + 2 * MAX_LISTING_CHARACTERS],
                allow_pseudocode=name in OTHER_FUNCTION_FILES,  # these are never executed
            )
        except SyntaxError as error:
            if has_post_rule and name not in _KNOWN_NAMES:
                continue
            raise InputError(
                f"{filename}, line {first_line + (error.lineno or 1) - 1}: "
                f"cannot parse the {name} listing: {error.msg}."
            ) from error
        if name in _KNOWN_NAMES or _GRADIENT_CALL.search(source.partition("(")[2]):
            listings.append(Listing(filename, first_line, source, function, statements, dialect))
    return listings


def _find_candidates(text: str) -> list[re.Match[str]]:
    """Return each `def` that has a known name, or a gradient call before the next `def`."""
    definitions = list(_DEFINITION.finditer(text))
    candidates = []
    for definition, following in zip_longest(definitions, definitions[1:]):
        end = following.start() if following else len(text)
        has_gradient = _GRADIENT_CALL.search(text, definition.end(), end)
        if definition["name"] in _KNOWN_NAMES or has_gradient:
            candidates.append(definition)
    return candidates


def _parse_definition(text: str, allow_pseudocode: bool) -> tuple[str, ast.FunctionDef]:
    """Return the Python 3 source and the syntax tree of the definition that starts `text`."""
    lines = io.StringIO(text + "\n").readlines()
    source = textwrap.dedent("".join(lines[: _count_definition_lines(lines)]))
    if len(source) > MAX_LISTING_CHARACTERS:
        raise SyntaxError(f"it has more than {MAX_LISTING_CHARACTERS:,} characters")
    if not allow_pseudocode and syntax.detect_dialect(source) is Dialect.PYTHON2:
        source, _ = syntax.translate_source(source, "", Dialect.PYTHON2)
    source = source.rstrip() + "\n"
    tree = parse_pseudocode(source) if allow_pseudocode else syntax.parse_python3(source, "")
    function = tree.body[0]
    assert isinstance(function, ast.FunctionDef)
    return source, function


def _count_definition_lines(lines: list[str]) -> int:
    """Return the number of `lines` before the first code or prose outside the definition."""
    indent = len(lines[0]) - len(lines[0].lstrip())
    has_seen_def = False
    try:
        for token_type, string, (end, _), _, _ in tokenize.generate_tokens(iter(lines).__next__):
            has_seen_def = has_seen_def or string == "def"
            if token_type != token.NEWLINE or not has_seen_def:
                continue
            following = (line for line in lines[end:] if line.strip() and line.lstrip()[0] != "#")
            if not next(following, "").startswith(" " * (indent + 1)):
                return end
    except tokenize.TokenError, IndentationError:
        pass  # the parser reports the error
    return len(lines)
