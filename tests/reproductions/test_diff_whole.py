"""`descent diff --whole`, with and without `--run`."""

import html
import random
import re
from pathlib import Path

import pytest

from reproductions.common.errors import InputError
from reproductions.listings import call_recording
from reproductions.listings.call_comparison import report_scripts
from reproductions.scripts.observer import Observer
from reproductions.scripts.script import Script

ORIGINAL = """\
import time
import numpy as np
import theano
import theano.tensor as T

data, test_data = np.random.randn(2, 14, 3)
x = T.matrix()
w = theano.shared(np.random.randn(3, 2))
b = theano.shared(np.ones(2))
lr = theano.shared(0.1)
y = T.tanh(T.dot(x, w) + b)
cost = T.sum(y ** 2)
updates = []
for p in w, b:
    g = T.clip(T.grad(cost, p), -50., 50.)
    updates.append((p, p - lr * g / (abs(g) + 1e-7)))
train = theano.function([x], cost, updates=updates)
predict = theano.function([x], y)
start = time.time()
for epoch in range(12):
    if epoch == 8:
        lr.set_value(0.05)
    for i in range(0, 14, 2):
        train(data[i:i + 2])
    print np.mean(predict(test_data) - 0.25)
print 'seconds:', time.time() - start
"""
# It has one vector with a transposed matrix, a counter, an argument for the rate, and other text.
PORT = """\
import numpy as np
import pytensor
import pytensor.tensor as pt

rows, held_out = np.random.randn(2, 14, 3)
theta = pytensor.shared(np.append([1.0, 1.0], np.random.randn(3, 2).T))
steps = pytensor.shared(0)
rate, batch = pt.scalar(), pt.matrix()
h = pt.tanh(batch @ theta[2:].reshape((2, 3)).T + theta[:2])
loss = (h * h).sum()
gradient = pytensor.grad(loss, theta)
changes = {steps: steps + 1, theta: theta - rate * gradient / (abs(gradient) + 1e-7)}
evaluate = pytensor.function([batch], h, mode="FAST_COMPILE")
step = pytensor.function([rate, batch], [h, loss], updates=changes, mode="FAST_COMPILE")
for epoch in range(1, 13):
    for pair in rows.reshape(7, 2, 3):
        step(0.1 if epoch < 9 else 0.05, pair)
    print(f"Epoch {epoch}: {evaluate(held_out).mean() - 0.25:.3%}")
"""
TOKEN = re.compile(r"\d+\.?\d*(?:e-\d+)?|==|\*\*|[-+*/]|\w+")
REPLACEMENTS = {
    **{"+": "-", "-": "+", "*": "/", "/": "*", "**": "*", "==": ">", "sum": "mean", "mean": "sum"},
    **{"data": "test_data", "test_data": "data", "i": "epoch", "epoch": "i", "g": "p", "p": "g"},
}


@pytest.fixture
def diff(run, write):
    """A function that runs `descent diff --whole` on two texts."""

    def run_diff(left, right, *options):
        write("b.py", right)
        return run("diff", left, "b.py", "--whole", *options, name="a.py")

    return run_diff


def list_added_lines(output, kind):
    hunks = re.findall(rf"^@@ .* @@ {kind}\n((?:[-+].*\n)*)", output, re.MULTILINE)
    return [line[1:].strip() for line in "".join(hunks).splitlines() if line.startswith("+")]


def test_spelling_is_set_apart(diff):
    renamed = re.sub(r"\bw\b", "weights", ORIGINAL).replace("T.", "pt.").replace("as T", "as pt")
    renamed = re.sub("print (.*)", r"print(\1)", renamed.replace("theano", "pytensor"))
    result = diff(ORIGINAL, '"""A port.\n\nDetails.\n"""\n' + renamed.replace("1e-7", "1e-8"))
    assert result.exit_code == 0
    assert list_added_lines(result.output, "substance") == [
        "updates.append((p, p - lr * g / (abs(g) + 1e-8)))"
    ]
    assert re.search(r"@@ -16,\d+ \+20,\d+ @@ substance", result.output)
    assert "Details" not in result.output


@pytest.mark.parametrize(
    ("left", "right", "is_spelling"),
    [
        ("def f(a):\n return a\na = f(a=1)", "def g(b):\n return b\na = g(b=1)", True),
        ("class A: pass\nA()", "class B: pass\nB()", True),
        ("y = 2 * x + z", "y = z + x * 2", True),
        ("def f(a, b):\n return a\nf(a=1, b=2)", "def f(b, a):\n return b\nf(a=1, b=2)", False),
        ("a = 1\ndef f(b):\n return a", "a = 1\ndef f(a):\n return a", False),
        ("class A:\n n = 1\nA.n", "class A:\n m = 1\nA.n", False),
        ("class A:\n def f(s): pass", "class A:\n def g(s): pass", False),
        ("params = a + b", "params = b + a", False),
        ("print 7 / 2", "print 7 / 2.", False),
        ("x = 7 / 2", "from __future__ import division\nx = 7 / 2", False),
        ("from a import f\nf()", "from b import f\nf()", False),
        ("if a:\n f()\n g()", "if a:\n f()\ng()", False),
        ("x = 1\n@a\ndef f(): pass", "x = 1\n@b\ndef f(): pass", False),
        ("", "x = 1", False),
    ],
)
def test_kind_of_difference(diff, left, right, is_spelling):
    assert ("no difference of substance" in diff(left, right).output) == is_spelling


def test_long_scripts(diff):
    lines = [f"x{i} = f(x{i // 2}, {i % 7})" for i in range(1000)]
    edited = [line.replace("x", "y") for line in lines]
    edited[700] += " + 1"
    edited.insert(300, "g()")
    output = diff("\n".join(lines), "\n".join(edited)).output
    assert list_added_lines(output, "substance") == ["g()", "y700 = f(y350, 0) + 1"]


@pytest.mark.parametrize("width", [80, 160])
def test_text_stays_text(run, write, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    line = "s = '</td><script>&amp; [bold]漢字\x1b[2J'"
    write("<b>.py", f"{line} + '{'long ' * 40}'")
    options = "--whole", "--side-by-side", "--html", "page.html"
    output = run("diff", line, "<b>.py", *options, name="<i>.py").output
    assert "[bold]漢字\ufffd[2J" in output
    assert max(map(len, output.splitlines()[:-1])) == width
    page = Path("page.html").read_text(encoding="utf-8")
    assert not re.search(r"<(script|i|b)>", page)
    assert line.replace("\x1b", "\ufffd") in html.unescape(re.sub("<.*?>", "", page))


def test_regrouped_port_agrees(diff):
    result = diff(ORIGINAL, PORT, "--run")
    assert result.exit_code == 0
    assert re.search(r"e-1\d  w, b \| theta\n", result.output)
    assert "Not compared: steps of step, which only b.py has." in result.output
    assert "Not compared: the results of 87 skipped call(s)" in result.output
    assert "skipped" not in diff(ORIGINAL, PORT, "--run", "--calls", "84").output


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            "1e-7",
            "1.1e-7",
            r"call 1 of train \(a.py, line 24\).*\n  w, b \(a.py, line 16\) differs",
        ),
        ("(h * h).sum()", "(h * h).mean()", r"call 1 of train .*\n  cost = .* line 12\) differs"),
        ("0.05", "0.06", "first difference is in call 57 of train"),
        ("epoch < 9", "epoch < 6", r"call 36 of train .*\n  the input lr differs"),
        ("evaluate(held_out)", "evaluate(rows)", r"call 1 of predict \(a.py, line 25\)"),
        ("range(1, 13)", "range(1, 14)", "a.py ends after 96 calls"),
        ("(7, 2, 3)", "(7, 2, 3)[:6]", "call different functions: call 7 of train"),
        ("0.25:.3%", "7:.0f", "print different numbers after 8 calls"),
        ("0.25:", "0.26:", "print different numbers after 8 calls"),
    ],
)
def test_first_difference_in_port(diff, old, new, expected):
    result = diff(ORIGINAL, PORT.replace(old, new), "--run")
    assert result.exit_code == 1
    assert re.search(expected, result.output)


def test_threshold_that_is_not_reached(diff):
    result = diff(ORIGINAL, ORIGINAL.replace("-50.", "-60."), "--run")
    assert result.exit_code == 1
    assert "constant -50.0 (a.py, line 15) differs from -60.0 (b.py, line 15)" in result.output


class FullRun(Observer):
    """The oracle: it executes every call, and keeps every result."""

    def __init__(self):
        self.values = []

    def observe_function(self, function):
        function.after_call = lambda _, result: self.values.append(
            [result.tolist(), *(x.get_value().tolist() for x in function.updates)]
        )


def test_assignment_before_call_of_another_function(diff):
    """The assignment changes no result, since the gradients are within either threshold."""
    text = ORIGINAL.replace("-50., 50.", "-bound, bound")
    text = text.replace("y = T", "bound = theano.shared(50.)\ny = T")
    text = text.replace("    print np", "    bound.set_value(50.)\n    print np")
    result = diff(text, text.replace("set_value(50.)", "set_value(60.)"), "--run")
    assert result.exit_code == 1
    assert re.search("call 8 of train .*\n  the input bound differs", result.output)


def mutate_token(token):
    if token in REPLACEMENTS:
        return REPLACEMENTS[token]
    return int(token) + 1 if token.isdigit() else float(token) * 1.1


def test_one_token_changes(tmp_path, capsys):
    def run_fully(name, text):
        (tmp_path / name).write_text(text)
        script, observer = Script(tmp_path / name, seed=0), FullRun()
        script.run(observer)
        return script, (observer.values, capsys.readouterr().out)

    text = ORIGINAL.partition("print 'seconds")[0]
    original, expected = run_fully("a.py", text)
    tokens = [t for t in TOKEN.finditer(text) if t[0] in REPLACEMENTS or t[0][0].isdigit()]
    changed_count = 0
    for token in random.Random(0).sample(tokens, 16):
        new = mutate_token(token[0])
        try:
            mutant, actual = run_fully("b.py", f"{text[: token.start()]}{new}{text[token.end() :]}")
        except InputError:
            capsys.readouterr()
            continue
        if actual != expected:
            changed_count += 1
            assert not report_scripts([original, mutant], 3, None)[0], token
    assert changed_count >= 8


def test_unexercised_code_is_listed(diff, monkeypatch):
    monkeypatch.setattr(call_recording, "MAX_SKIPPED_CALLS", 20)
    text = ORIGINAL.replace("range(0, 14, 2)", "[0] * 1000")
    result = diff(text, text, "--run")
    assert result.exit_code == 0
    assert "Not compared: all that follows the limit" in result.output
    assert "Not compared: predict (a.py, line 18), which was never called." in result.output


def test_arguments_and_data(diff):
    text = (
        "import sys, pytensor, pytensor.tensor as pt\nfrom load import mnist\nx = pt.matrix()\n"
        "pytensor.function([x], x.sum(), mode='FAST_COMPILE')(mnist(int(sys.argv[-1]))[0])"
    )
    options = "--run", "--quick", "--arguments", "--size 5"
    assert diff(text, text, *options).exit_code == 0
    assert diff(text, text, *options, "--arguments", "6").exit_code == 1


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_files_are_restored(diff, tmp_path):
    for name in "model.txt", "log.txt", "old.txt", "tree/leaf.txt":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("trained")
    text = ORIGINAL + (
        "import os, shutil\nlog = open('log.txt', 'a')\nlog.write('unflushed')\n"
        "os.makedirs('new/deep')\nnp.savetxt('new/deep/w.txt', w.get_value())\n"
        "shutil.copy('new/deep/w.txt', 'temporary')\nos.rename('temporary', 'model.txt')\n"
        "os.remove('old.txt')\nshutil.rmtree('tree')\n"
    )
    assert diff(text, text, "--run").exit_code == 0
    assert {path.name for path in tmp_path.rglob("*")} == {
        *("a.py", "b.py", "model.txt", "log.txt", "old.txt", "tree", "leaf.txt")
    }
    assert {path.read_text() for path in tmp_path.rglob("*.txt")} == {"trained"}


@pytest.mark.parametrize(
    ("right", "options", "message"),
    [
        ("x = 1\ny = = 2", [], "b.py, line 2: cannot parse the script"),
        ("x = 1\n" * 10_001, [], "exceeds the limit of 10,000 lines"),
        ("", ["--quick"], "--quick requires both --whole and --run"),
        ("", ["--run"], "Neither script calls a compiled function"),
        ("x = 1\nf(x)", ["--run"], "b.py, line 2: NameError"),
        ("raise SystemExit(1)", ["--run"], "b.py called exit(1)"),
        ("", ["--run", "--arguments", "'"], "Cannot split --arguments"),
    ],
    ids=["syntax", "length", "option", "no calls", "exception", "exit", "quotes"],
)
def test_invalid_input(diff, right, options, message):
    result = diff("x = 1", right, *options)
    assert result.exit_code == 2
    assert message in result.output
