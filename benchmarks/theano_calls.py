#!python2
# ruff: noqa: UP010, UP031
"""Times an old program's compiled functions, on real Theano and under `descent theano`.

In the program's directory, run both of these, and compare the last lines:

    python2 theano_calls.py mlp "test_mlp(n_epochs=2)"
    descent theano theano_calls.py mlp "test_mlp(n_epochs=2)"

The first argument is a module, and the second, if any, a call to make in it. NumPy is seeded.
Each function's first call counts as compiling, and its last result is printed to 7 digits.
"""

from __future__ import print_function

import os
import sys
from time import time

import numpy as np
import theano

function, records = theano.function, []


def timed_function(*args, **kwargs):
    if sys._getframe(1).f_globals["__name__"].startswith("theano"):
        return function(*args, **kwargs)
    starts, ends, last = [time()], [], [None]
    compiled = function(*args, **kwargs)
    ends.append(time())
    records.append((starts, ends, last))

    def call(*values, **keywords):
        start = time()
        last[0] = compiled(*values, **keywords)
        ends.append(time())
        starts.append(start)
        return last[0]

    return call


theano.function = timed_function
np.random.seed(0)
sys.path.insert(0, os.getcwd())
name, calls, sys.argv = sys.argv[1], sys.argv[2:], sys.argv[1:2]
module = __import__(name)
for call in calls:
    eval(call, vars(module))
for _, _, (result,) in records:
    results = result if isinstance(result, list) else [result]
    print(*["%.7g" % np.sum(value) for value in results if value is not None])
seconds = [np.subtract(ends, starts) for starts, ends, _ in records]
compiling, running = (
    sum(each[part].sum() for each in seconds) for part in (slice(2), slice(2, None))
)
print("Compiling took %.2f s, and the later calls %.4f s." % (compiling, running))
