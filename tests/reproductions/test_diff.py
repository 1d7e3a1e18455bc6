import html
import re
import subprocess
import sys
from pathlib import Path

import pytest

from reproductions.listings import execution
from reproductions.listings.listing import get_builtin_listings

PROSE = "Isn't it odd (that a bracket opens here? “Quotes” don't close either: '''\n\n"
NO_DIFFERENCE = "no difference of substance"


def embed_in_prose(listing):
    return f"{PROSE}{listing}\n{PROSE}"


@pytest.fixture
def short_trials(monkeypatch):
    """Make --run take 2 steps, for tests whose verdict depends only on the graphs."""
    monkeypatch.setattr(execution, "STEP_COUNT", 2)


def test_run_agrees_with_port(run, listings):
    result = run("diff", "".join(map(embed_in_prose, listings.values())), "--run")
    assert result.exit_code == 0
    assert result.output.count(NO_DIFFERENCE) == 2
    assert result.output.count("@@ guard") == 1
    assert re.search(r"mem +0  same graph, except for the port's guard", result.output)
    assert result.output.count("agrees with the port: the largest relative error is 0.") == 2


def test_equivalent_spellings(run, listings, short_trials):
    text = listings["CHF"]
    for pattern, replacement in [
        (r"\bmG\b", "mG2x"),
        (r"\bmG2\b", "mG"),  # the port uses this name for another variable
        (r"\blr\b", "rate"),
        (r"T.grad\(cost=cost, wrt=x\)", "grad(cost, x)"),
        (r"T.sum\(mG2_\)", "mG2_.sum()"),
        (r"mG_.dot\(mG_\)", "TT.dot(mG_, mG_)"),
        (r"abs\(", "TT.abs_("),
        (r"1\. - r\b", "1 - r  # ¼ of a comment"),
        (r"mHg_ \* rn", "rn * mHg_"),
    ]:
        text, count = re.subn(pattern, replacement, text)
        assert count
    imports = "from theano import grad, tensor as TT\n"
    result = run("diff", imports + text + "print 'a Python 2 script'\n", "--run")
    assert NO_DIFFERENCE in result.output
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("1e-8", "1.0000000000000002e-8", "first update that differs is x (different graph)"),
        ("lr=.1", "lr=.2", "first update that differs is mem (different graph)"),
        ("lr * gg", ".1 * gg", "first update that differs is mem (different graph)"),
        ("shared(100.)", "shared(101.)", "differs is mem (different initial value)"),
        ("(mHg, mHg_ * rn),", "", "differs is mHg[x] (the listing updates it 0 times)"),
        ("T.sum", "T.total", "line 20: theano.tensor.total is not in the table"),
    ],
)
def test_run_reports_first_difference(run, listings, short_trials, old, new, verdict):
    result = run("diff", listings["CHF"].replace(old, new), "--run")
    assert result.exit_code == 1
    assert "1 difference of substance" in result.output
    assert verdict in result.output


def test_redefined_builtin(run, listings, short_trials):
    result = run("diff", "def abs(x):\n    return x\n\n" + listings["CHF"], "--run")
    assert "1 difference of substance" in result.output
    assert result.exit_code == 1


def test_run_accepts_reordered_statements(run, listings, short_trials):
    text = listings["RMSprop"].replace("g = g / gradient_scaling", "s = g / gradient_scaling")
    lines = text.replace("lr * g", "lr * s").splitlines()
    lines[-3:-1] = lines[-2], lines[-3]
    result = run("diff", "\n".join(lines), "--run")
    assert NO_DIFFERENCE not in result.output
    assert result.exit_code == 0


def test_port_is_identical_to_itself(run):
    path = Path(__file__).parents[2] / get_builtin_listings()["CHF"].filename
    result = run("diff", path.read_bytes())
    assert "@@ spelling" not in result.output
    assert "@@ guard" not in result.output
    assert NO_DIFFERENCE in result.output


def test_only_run_executes_the_listing(run, listings, short_trials):
    statement = "open('listing ran', 'w').close()"
    text = listings["RMSprop"].replace("grads = ", f"{statement}\n    grads = ")
    text = f"open('script ran', 'w').close()\n{text}"
    run("diff", text, "--html", "page.html")
    assert not list(Path().glob("* ran"))
    run("diff", text, "--run")
    assert list(Path().glob("* ran")) == [Path("listing ran")]


def test_pytensor_is_not_imported_without_run(listings, tmp_path):
    (tmp_path / "post.txt").write_text(listings["CHF"])
    code = (
        "import sys; from reproductions.cli import descent\n"
        "descent(['diff', 'post.txt'], standalone_mode=False)\n"
        "assert 'pytensor' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_highlighting_and_escaping(run, listings):
    markup = "</td><script>alert(1)</script> &amp; [bold]x[/bold] \x1b[2J"
    text = listings["CHF"].replace("x - r", "x + r").replace("1. - r\n", f"1. - r  # {markup}\n")
    result = run("diff", text, "--html", "out/page.html", "--side-by-side", name="<i>.py")
    assert "[bold]x[/bold]" in result.output
    assert "\x1b[2J" not in result.output
    page = Path("out/page.html").read_text(encoding="utf-8")
    assert not re.search(r"<(script|i|link|img)\b", page)
    assert markup.replace("\x1b", "\ufffd") in html.unescape(re.sub("<.*?>", "", page))
    code = "".join(re.findall("<div .*?</div>", page))
    assert re.findall('class="substance">(.*?)<', code) == ["+", "-"]
    assert "".join(re.findall('class="guard">(.*?)<', code)) == "nonzero()"


def test_unified_diff_hunks(run, listings):
    output = run("diff", embed_in_prose(listings["RMSprop"])).output
    old_lines = []
    for hunk in re.finditer(r"^@@ -\d+,(\d+) \+\d+,(\d+) @@ \w+\n((?:[-+ ].*\n)*)", output, re.M):
        lines = hunk[3].splitlines()
        assert int(hunk[1]) == sum(line[0] in "- " for line in lines)
        assert int(hunk[2]) == sum(line[0] in "+ " for line in lines)
        old_lines += [line[1:] for line in lines if line[0] in "- "]
    assert old_lines == listings["RMSprop"].splitlines()


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ("", [], "has no line that starts with `def CHF(`"),
        (bytes(range(256)), [], "has no line that starts with `def CHF(`"),
        ("Hello\ndef CHF(cost, x):\n    g = = 1\n", [], "line 3: cannot parse the CHF listing"),
        ("def CHF(cost, x):\ng = 1\n", [], "cannot parse the CHF listing"),
        ("def CHF(cost, x):\n    return [\n", [], "line 2: cannot parse the CHF listing"),
        ("def CHF(cost, x):\n" + f"    x = {'1' * 500}\n" * 20, [], "than 10,000 characters"),
        ("def CHF(cost, x): pass", ["--html", "script.py"], "would overwrite"),
    ],
    ids=["empty", "binary", "syntax", "indentation", "bracket", "length", "overwrite"],
)
def test_invalid_input(run, contents, options, message):
    result = run("diff", contents, *options)
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.parametrize("name", ["CHF", "RMSprop"])
def test_renamed_rule_is_paired_by_similarity(run, listings, short_trials, name):
    helper = "def slope(cost, x):\n    return T.grad(cost, x)\n\n"
    text = helper + listings[name].replace(f"def {name}", "def Mine")
    result = run("diff", text, "--run")
    assert result.exit_code == 0
    assert f"Mine, compared with the built-in {name}: {NO_DIFFERENCE}" in result.output
    assert "slope" not in result.output
    result = run("diff", text.replace(" - ", " + "), "--run")
    assert result.exit_code == 1
    assert f"Mine, compared with the built-in {name}:" in result.output


@pytest.mark.parametrize(
    ("name", "old", "new", "summary", "verdict"),
    [
        ("CHF", "mHg", "curved", "no difference", "CHF agrees with Mine of b.py"),
        ("CHF", "100.", "3.", "1 difference", "differs is mem (different initial value)"),
        ("RMSprop", "(1 - rho)", "(2 - rho)", "1 difference", "differs is acc (different graph)"),
    ],
)
def test_two_files(listings, run, write, short_trials, name, old, new, summary, verdict):
    write("b.py", listings[name].replace(f"def {name}", "def Mine").replace(old, new))
    result = run("diff", listings[name], "b.py")
    assert result.exit_code == 0
    assert "+++ b.py" in result.stdout
    assert "symbolic" not in result.stdout
    assert f"{name}, compared with Mine: {summary} of substance" in result.stdout
    result = run("diff", listings[name], "b.py", "--run")
    assert result.exit_code == (1 if "differs" in verdict else 0)
    assert verdict in result.stdout


def test_rule_that_overflows_agrees_with_itself(run):
    """The rule combines comparisons with `|`, and diverges on the banana function."""
    text = (
        "import pytensor, pytensor.tensor as pt\n"
        "def Masked(cost, params):\n"
        "    pairs = zip(params, pytensor.grad(cost, params))\n"
        "    return [(p, p - g * (pt.eq(p, g) | (abs(g) > 1e-4))) for p, g in pairs]\n"
    )
    result = run("diff", text, "script.py", "--run")
    assert result.exit_code == 0
    assert "the largest relative error is 0." in result.output


def test_update_of_non_shared_variable(run, listings):
    result = run("diff", listings["RMSprop"].replace("(acc, acc_new)", "(g, acc_new)"), "--run")
    assert result.exit_code == 1
    assert "which is not a shared variable" in result.output


def test_docstring_is_folded(run, listings):
    output = run("diff", listings["RMSprop"]).output
    assert '+    """Return the updates of RMSprop (Tieleman and Hinton, 2012). …"""\n' in output
    assert "Args:" not in output


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (
            "p = 0.5\nf(lr=1)",
            "p = 0.9\nf(lr=100)",
            "also differ outside the rules, in 2 statements",
        ),
        (PROSE, PROSE + "More prose.", "text of the files also differs outside the rules"),
        ("p = 0.5\nf(p)", "q = .5  # renamed\nf(q)", None),
    ],
    ids=["scripts", "posts", "spelling"],
)
def test_difference_outside_rules(run, write, listings, left, right, expected):
    write("b.py", listings["RMSprop"] + right)
    output = run("diff", listings["RMSprop"] + left, "b.py", "--html", "page.html").output
    assert NO_DIFFERENCE in output
    for text in output, Path("page.html").read_text(encoding="utf-8"):
        assert expected in text if expected else "outside" not in text
