"""Running a script under an observer."""

import tempfile

import pytest

from reproductions.common.errors import InputError
from reproductions.scripts.observer import Observer, StopScript
from reproductions.scripts.script import Script
from reproductions.scripts.seeding import seed_generators

SOURCE = """
import random
import numpy as np
import {library} as library
import {library}.tensor as T

print(np.random.rand(), np.random.RandomState().rand(), random.random(), random.Random().random())
x = T.dscalar("x")
w = library.shared(1.0)
cost = w * x
step = library.function([x], cost, updates=[(w, w - library.grad(cost, w))], mode="FAST_COMPILE")
while True:
    try:
        step(x=2.0)
    except:
        pass
"""


class CallLog(Observer):
    """Logs three calls, and then raises `error`."""

    def __init__(self, error=StopScript):
        self.error = error
        self.calls = []

    def observe_function(self, function):
        self.function = function
        function.after_call = self.log_call

    def log_call(self, arguments, result):
        (w,) = self.function.updates
        self.calls.append((*arguments, float(result), float(w.get_value())))
        if len(self.calls) == 3:
            raise self.error


@pytest.fixture(params=["theano", "pytensor"])
def script_path(request, tmp_path):
    path = tmp_path / "script.py"
    path.write_text(SOURCE.format(library=request.param))
    return path


def test_observer_sees_calls_and_stops_script_despite_bare_except(script_path):
    log = CallLog()
    Script(script_path).run(log)
    assert log.calls == [(2, 2, -1), (2, -2, -3), (2, -6, -5)]
    assert (log.function.name, log.function.location) == ("step", (str(script_path), 11))


def test_observer_error_ends_script(script_path):
    with pytest.raises(InputError, match=r"^ambiguous$"):
        Script(script_path).run(CallLog(InputError("ambiguous")))


def test_seed_determines_unseeded_generators(script_path, capsys):
    for seed in 0, 0, 1:
        Script(script_path, seed=seed).run(CallLog())
    first, repeated, other = map(str.split, capsys.readouterr().out.splitlines())
    assert first == repeated
    assert len({*first, *other}) == 8


def test_temporary_names_are_not_seeded(monkeypatch):
    names = set()
    for _ in range(2):
        monkeypatch.setattr(tempfile, "_name_sequence", None)  # as in a new process
        with seed_generators(0):
            names.add(tempfile.mktemp())
    assert len(names) == 2
