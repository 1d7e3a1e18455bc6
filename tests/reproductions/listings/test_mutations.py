"""Every mutation of one operator, constant or variable in a listing must be detected."""

import ast
import dataclasses
import random
import re

import numpy as np
import pytensor
import pytest

import symbolic
from reproductions.common.errors import InputError
from reproductions.listings import execution
from reproductions.listings.alignment import align_listings
from reproductions.listings.listing import find_listings, get_builtin_listings
from reproductions.listings.update_comparison import compare_updates
from reproductions.theano07.interpreter import Interpreter

OPERATORS = ["+", "-", "*", "/"]
TOKEN = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:e-\d+)?|\*\*|[-+*/]|\w+=?")


def generate_mutations(text):
    """Yield, for each operator, constant and variable, a list of texts with only that changed."""
    nodes = list(ast.walk(ast.parse(text)))
    variables = {node.arg for node in nodes if isinstance(node, ast.arg)}
    variables |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    body_start = text.index("\n")
    for token in TOKEN.finditer(text):
        if token[0] in [*OPERATORS, "**"]:
            replacements = [operator for operator in OPERATORS if operator != token[0]]
        elif token[0][0] in ".0123456789":
            x = float(token[0])
            replacements = [repr(x * (1 + 1e-15) or 1e-300), repr(x + 1), f"(-{x or 1})"]
        elif token[0] in variables and token.start() > body_start:
            replacements = sorted(variables - {token[0]})
        else:
            continue
        yield [text[: token.start()] + new + text[token.end() :] for new in replacements]


def replace_text(listing, text):
    """Return `listing` with another `text`, without the slow Python 2 parser."""
    return dataclasses.replace(listing, text=text, tree=ast.parse(text).body[0])


@pytest.mark.parametrize(("name", "min_site_count"), [("CHF", 90), ("RMSprop", 35)])
def test_alignment_detects_mutations(listings, name, min_site_count):
    (listing,) = find_listings(listings[name], "post.txt")
    port = get_builtin_listings()[name]
    assert not align_listings(listing, port).count_rows("substance")
    sites = list(generate_mutations(listing.text))
    assert len(sites) >= min_site_count
    rng = random.Random(0)
    for texts in sites:
        for text in rng.sample(texts, 3):
            assert align_listings(replace_text(listing, text), port).count_rows("substance"), text


@pytest.mark.parametrize("name", ["CHF", "RMSprop"])
def test_graph_comparison_detects_mutations(listings, name, tmp_path):
    (listing,) = find_listings(listings[name], "post.txt")
    x = pytensor.shared(np.array([-1.2, 1.0]), name="x")
    cost = x.dot(x)
    params = x if name == "CHF" else [x]
    interpreter = Interpreter(tmp_path)
    with interpreter.run_context():  # the dtypes of constants depend on its cast_policy
        port_updates = getattr(symbolic, name)(cost, params)

    def is_equivalent(text):
        rule = execution._load_rule(replace_text(listing, text), tmp_path)
        try:
            with interpreter.run_context():
                comparisons = compare_updates(rule(cost, params), port_updates, [cost, x])
        except InputError:  # many mutations raise an exception, which the command reports
            return False
        return all(comparison.is_equivalent for comparison in comparisons)

    assert is_equivalent(listing.text)
    for text, *_ in generate_mutations(listing.text):
        assert not is_equivalent(text), text


def test_relative_error(listings, tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "STEP_COUNT", 1)
    text = listings["RMSprop"].replace("(acc, acc_new)", "(acc, 1.5 * acc_new)")
    pair = find_listings(text, "post.txt")[0], get_builtin_listings()["RMSprop"]
    banana_trial = next(execution.run_trials(pair, [tmp_path] * 2))
    assert banana_trial.relative_errors == pytest.approx([0.5, 0])
