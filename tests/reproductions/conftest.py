import textwrap

import pytest
from click.testing import CliRunner

from reproductions.analysis import report
from reproductions.cli import descent
from reproductions.storage.cache_key import get_versions
from reproductions.sweep import runner
from reproductions.sweep.dispatcher import EpochDispatcher
from reproductions.sweep.epoch import PayloadRequest, train_epoch

# These two listings are written from the equations, and share no source with `symbolic.rules`.
# The equations and symbols are those of Simon Funk's "CHF loses to RMSprop" (2015).
CHF_LISTING = """\
def CHF(cost, x, lr=.1):
    g = T.grad(cost=cost, wrt=x)
    mem = theano.shared(100.)
    r = 1. / mem
    rn = 1. - r

    mG = theano.shared(x.get_value() * 0.)
    mG2 = theano.shared(x.get_value() * 0.)
    mHg = theano.shared(x.get_value() * 0.)
    mG_ = rn * mG + r * g
    mG2_ = rn * mG2 + r * g * g
    mHg_ = rn * mHg + r * T.Rop(g, x, mG_)

    gg = mG_.dot(mG_)
    l_ = gg / (abs(mG_.dot(mHg_)) + 1e-8)
    return [(x, x - r * l_ * mG_),
            (mG, mG_ * rn),
            (mHg, mHg_ * rn),
            (mG2, mG2_ * rn),
            (mem, 1. + mem * (1. - lr * gg / T.sum(mG2_)))]
"""
# Tieleman and Hinton's rule, with the symbols of example 4 of Alec Radford's Theano-Tutorials.
RMSPROP_LISTING = """\
def RMSprop(cost, params, lr=1e-3, rho=.9, epsilon=.000001):
    grads = T.grad(cost, params)
    updates = []
    for p, g in zip(params, grads):
        acc = theano.shared(0. * p.get_value())
        acc_new = rho * acc + (1 - rho) * g**2
        gradient_scaling = T.sqrt(acc_new + epsilon)
        g = g / gradient_scaling
        updates.append((acc, acc_new))
        updates.append((p, p - lr * g))
    return updates
"""


@pytest.fixture(scope="session")
def listings():
    """The source of CHF and RMSprop in Theano 0.7's spelling, by function name."""
    return {"CHF": CHF_LISTING, "RMSprop": RMSPROP_LISTING}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A function that saves `contents` in `tmp_path` and runs `descent COMMAND` on that file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("THEANO_FLAGS", raising=False)
    monkeypatch.setenv("THEANORC", str(tmp_path / ".theanorc"))

    def run_command(command, contents, *options, name="script.py"):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return CliRunner().invoke(descent, [command, name, *options], catch_exceptions=False)

    return run_command


@pytest.fixture
def write(tmp_path):
    """A function that writes dedented `text` to the file `name` in `tmp_path`."""
    return lambda name, text: (tmp_path / name).write_text(textwrap.dedent(text).lstrip())


@pytest.fixture
def set_release(monkeypatch):
    """A function that overrides the version of symbolic-descent that a run records."""
    return lambda version: monkeypatch.setitem(get_versions(), "symbolic-descent", version)


@pytest.fixture
def trained_epochs(monkeypatch):
    """The index of each epoch that is trained in this process, in order."""
    indices = []

    def record_and_train(task):
        result = train_epoch(task)
        if not isinstance(result, PayloadRequest):
            indices.append(task.epoch)
        return result

    def submit_recording(pool, *arguments):
        recording = pool._replace(submit=lambda _, task: pool.submit(record_and_train, task))
        return EpochDispatcher(recording, *arguments)

    monkeypatch.setattr(runner, EpochDispatcher.__name__, submit_recording)
    return indices


@pytest.fixture
def no_report(monkeypatch):
    """Disable a sweep's figures and summary, which take longer than a small sweep."""
    monkeypatch.setattr(report, report.export_report.__name__, lambda *_: None)
