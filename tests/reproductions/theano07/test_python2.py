"""The expected output is what Python 2.7.18 printed, with NumPy 1.11.3."""

import sys
from pathlib import Path

import numpy as np
import pytensor
import pytest

SOURCES_AND_OUTPUTS = [
    ("print 7/2, -7/2, 7/2., 7L/2, True/2, 0777, 1/3.", "3 -4 3.5 3 0 511 0.333333333333"),
    ("from __future__ import division\nprint 7/2, eval('7/2')", "3.5 3.5"),
    ("from __future__ import print_function\nprint(7/2, 1, sep='-')", "3-1"),
    ("x = 7; x /= 2; print x, eval('x/2')", "3 1"),
    (
        "import numpy as np\na = b = np.array([7, -7]); a /= 2\n"
        "print b, 7/a, a/2., a/[2, 2], np.int32(7)/2, np.divide(7, 2)",
        "[ 3 -4] [ 2 -2] [ 1.5 -2. ] [ 1 -2] 3 3",
    ),
    ("a = [7, 9.]; i = iter([0, 1]); a[i.next()] /= 2; a[i.next()] /= 2; print a", "[3, 4.5]"),
    (
        "class C:\n def __init__(self): self.__p = 9; self.__p /= 2; print self.__p\nC()",
        "4",
    ),
    (
        "print zip([1], [2]) + range(2), map(None, [1, 2], [3]), filter(None, (0, 1))",
        "[(1, 2), 0, 1] [(1, 3), (2, None)] (1,)",
    ),
    ("d = {1: 2}; print d.keys() + d.values() + list(d.iteritems())", "[1, 2, (1, 2)]"),
    ("print round(2.5), round(-.5), round(2.675, 2), round(25, -1)", "3.0 -1.0 2.67 30.0"),
    ("import math\nprint math.floor(7.5)/2, round(7)/2, str(.1 + .2)", "3.5 3.5 0.3"),
    ("from numpy import *\nprint max(3, 0), min(3, 0)", "3 0"),
    ("i = 9; z = [i*j for i in xrange(3) for j in range(i)]; print i, j, z", "2 1 [0, 0, 2]"),
    ("def f():\n k = 5; [k for k in [k for q in (1,)] + [1]]; return k\nprint f()", "1"),
    ("for i in 1, 2: print i,\nprint [a for a in [i for i in 3, 4]]", "1 2 [3, 4]"),
    (
        "a = [[1], 7]; b = a[0]; a[0] += [2]; a[1] %= 4; a[1] **= 2; print a, b",
        "[[1, 2], 9] [1, 2]",
    ),
    ("import numpy as np\nprint np.ones(2) == None, np.ones(2) != None", "False True"),
    ("print [[a for a in r] for r in [[1], [2]]], a", "[[1], [2]] 2"),
    ("if 1:\n\tprint 'tab',\n        print 'spaces'\nprint 'a\\n',\nprint 'b'", "tab spaces\na\nb"),
    ("import sys\nprint >>sys.stdout, 7/2", "3"),
    ("try: raise ValueError, 'x'\nexcept ValueError, e: print e, `1`, 1 <> 2", "x 1 True"),
    ("#!/usr/bin/env python2\nprint(7/2)", "3"),
]


@pytest.mark.parametrize(
    ("source", "expected"), SOURCES_AND_OUTPUTS, ids=range(len(SOURCES_AND_OUTPUTS))
)
def test_python2_semantics(run, source, expected):
    assert run("theano", source).output == expected + "\n"


def test_python3_semantics(run):
    assert run("theano", "print(f'{7/2}', round(2.5), range(2))").output == "3.5 2 range(0, 2)\n"


def test_ambiguous_dialect(run):
    source = "print(8/2, 1/4.)\ntry: print(7/2)\nexcept Exception: pass"
    result = run("theano", source)
    assert result.exit_code == 1
    assert result.stdout == "4 0.25\n"
    assert "script.py, line 2: This division" in result.stderr
    assert run("theano", source, "--python", "2").output == "(4, 0.25)\n3\n"
    assert run("theano", source, "--python", "3").output == "4.0 0.25\n3.5\n"


def test_user_modules_use_python2(run):
    Path("package").mkdir()
    Path("package/__init__.py").write_text("")
    Path("package/inner.py").write_text("import sibling\nv = sibling.w, 7/2")
    Path("package/sibling.py").write_text("from __future__ import division\nw = 7/2")
    Path("plots.py").write_text("import theano\nclass K(object): v = 9/2, theano.config.floatX")
    Path("load.py").write_text("import cPickle\nclass K(object): v = 11/2")
    source = (
        "import cPickle, package.inner, plots, load\n"
        "with open('k', 'w') as f: cPickle.dump(load.K(), f)\n"
        "with open('k') as f: print package.inner.v, plots.K.v, cPickle.load(f).v"
    )
    assert run("theano", source).output == "(3.5, 3) (4, 'float64') 5\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class A:\n  def __div__(a, b): pass\nprint 1", "line 2: __div__ is not supported"),
        ("\nexec 'x = 1/2'", "line 2: exec is not supported"),
        ("print 1\nx = = 2", "line 2: invalid syntax"),
        ("x = (\n1,\n", "line 1: '(' was never closed"),
        ("def f((a, b)):\n  return a\n\nprint 1/0", "line 4: ZeroDivisionError"),
        ("def f():\n  print y\nf()", "line 2: NameError: name 'y' is not defined\n  called from"),
        ("try: input('a')\nexcept: print 1", "line 1: input is not supported"),
        ("i = 1\nprint [a for a in [i for i in 2, 3]], i", "line 2: in Python 2 this list"),
        ("class A:\n b = [i for i in [1]]\n c = i\nprint 1", "line 2: in Python 2 this list"),
        ("import random\nprint random.randrange(2**60)", "only for ranges under 2**53"),
        ("from load import mnist\nmnist()", "Add --data PATH or --quick"),
        (b"print '\xe9'", "is not Python source in UTF-8"),
    ],
    ids=range(12),
)
def test_error_messages(run, source, message):
    result = run("theano", source)
    assert result.exit_code == 1
    assert message in result.stderr


def test_execfile_error_location(run, write):
    write("part.py", "print 7 / 2\nprint undefined")
    result = run("theano", "execfile('part.py')")
    assert (result.exit_code, result.stdout) == (1, "3\n")
    assert "part.py, line 2: NameError" in result.stderr


def test_skip_unused_missing_import(run):
    result = run("theano", "from not_installed.vis import grid\nprint 1")
    assert result.stdout == "1\n"
    assert "Skipped the unused import on line 1" in result.stderr
    assert run("theano", "import not_installed\nprint not_installed").exit_code == 1


def test_arguments_and_exit_status(run):
    source = "import sys\nif __name__ == '__main__': print sys.argv\nsys.exit(3)"
    result = run("theano", source, "--", "a", "--quick")
    assert (result.exit_code, result.output) == (3, "['script.py', 'a', '--quick']\n")


def test_floatx_and_global_state_restoration(run, monkeypatch):
    def get_global_state():
        return (
            sys.modules["__main__"],
            list(sys.path),
            pytensor.config.floatX,
            np.get_printoptions(),
        )

    initial_state = get_global_state()
    source = "import sys, theano\nsys.path.append('x')\nprint theano.tensor.matrix().dtype"
    assert run("theano", source).output == "float64\n"
    monkeypatch.setenv("THEANO_FLAGS", "device=gpu,floatX=float32")
    assert run("theano", source, "--dtype", "float64").output == "float64\n"
    assert run("theano", source).output == "float32\n"
    assert get_global_state() == initial_state
    assert "theano" not in sys.modules
