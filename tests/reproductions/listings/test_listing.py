import html
import re

import pytest

from reproductions.listings.alignment import align_listings
from reproductions.listings.listing import get_builtin_listings, read_listings

PROSE = "Isn't it odd (that a bracket opens here? “Quotes” don't close either: '''\n\n"


def format_with_breaks(text):
    return html.escape(text).replace(" ", "&nbsp;").replace("\n", "<br>\n")


def format_with_divs(text):
    lines = (html.escape(line, quote=False) for line in text.split("\n"))
    return "".join(f"<div>{re.sub(r'\w+', r'<b>\g<0></b>', line)}</div>" for line in lines)


FORMATTERS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace("    ", "\t"),
    "non-breaking spaces": lambda text: text.replace(" ", "\xa0"),
    "windows-1252": lambda text: text.replace(" ", "\xa0").encode("cp1252"),
    "invalid bytes": lambda text: b"\x81\x9d\n" + text.encode("cp1252"),
    "utf-16": lambda text: text.encode("utf-16"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "indented": lambda text: "  " + text.replace("\n", "\n  "),
    "double spaced": lambda text: text.replace("\n", "  \n\n"),
    "html pre": lambda text: f"<!DOCTYPE html><p>x<pre><code>{html.escape(text)}</code></pre>Bye",
    "html breaks": lambda text: f"<html><script>\ndef CHF(</script>{format_with_breaks(text)}",
    "html divs": lambda text: f"<html>{format_with_divs(text)}",
}


def classify_statements(path, contents):
    """Save `contents` at `path`, and return the kind of each row of its diff with the port."""
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    (listing,) = read_listings(path)
    return [row.kind for row in align_listings(listing, get_builtin_listings()["CHF"]).rows]


@pytest.mark.parametrize("format_post", FORMATTERS.values(), ids=FORMATTERS)
def test_file_formats(listings, tmp_path, format_post):
    post = f"{PROSE}{listings['CHF']}\n{PROSE}"
    kinds = classify_statements(tmp_path / "post.txt", format_post(post))
    assert "substance" not in kinds
    assert kinds == classify_statements(tmp_path / "post.txt", post)
