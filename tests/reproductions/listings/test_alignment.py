import ast
import hashlib

import pytest

from reproductions.listings.alignment import align_listings
from reproductions.listings.listing import find_listings, get_builtin_listings
from reproductions.listings.terms import Normalizer, get_guard_definition


def hash_terms(listing):
    """Return a hash of the statements of `listing`, ignoring spelling and the port's guard."""
    normalizer = Normalizer(listing, get_guard_definition())
    body = listing.function.body
    if ast.get_docstring(listing.function):
        body = body[1:]
    renaming = {name: name for name in normalizer.locals}
    terms = map(normalizer.normalize, [listing.function, *body])
    text = "\n".join(term.serialize(renaming, keep_guards=False) for term in terms)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("name", "expected"), [("CHF", "b31fcb035911a350"), ("RMSprop", "f4c06b9e995d3863")]
)
def test_terms_match_the_originals(listings, name, expected):
    """The hashes are those of the post's CHF, and of RMSprop in the tutorial's 4_modern_net.py."""
    assert hash_terms(get_builtin_listings()[name]) == expected
    assert hash_terms(find_listings(listings[name], "post.txt")[0]) == expected


def test_insertion_before_changed_statement(listings):
    text = listings["CHF"].replace("    l_ = gg / (", "    print gg\n    l_ = gg * (")
    (listing,) = find_listings(text, "post.txt")
    alignment = align_listings(listing, get_builtin_listings()["CHF"])
    inserted, changed = (row for row in alignment.rows if row.kind == "substance")
    assert inserted.right is None
    assert changed.right.text.split()[0] == "l_"
