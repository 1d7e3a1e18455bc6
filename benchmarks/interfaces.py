"""The project's three interfaces for training the post's network, each wrapped as a timer.

A timer takes an epoch count, and returns the seconds for each epoch and the first epoch's cost.
"""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

from pytensor.compile import Mode
from user_rules import CHF_LISTING, LION, prepare_spec

from reproductions.analysis import report
from reproductions.methods.specs import parse_methods
from reproductions.methods.step_builder import build_step
from reproductions.problems.network import Network
from reproductions.scripts.script import make_load_module
from reproductions.sweep import driver
from reproductions.sweep.progress import TerminalProgress
from reproductions.sweep.runner import SweepPlan
from reproductions.sweep.trainer import Trainer
from reproductions.theano07.interpreter import Interpreter
from reproductions.theano07.python2.syntax import Dialect
from symbolic import fast_mode

Timer = Callable[[int], tuple[float, float]]
SCRIPT = """
import numpy as np, pytensor, pytensor.tensor as pt, symbolic, theano, theano.tensor as T
from load import mnist
{rules}
images, _, labels, _ = [theano._asarray(a, theano.config.floatX) for a in mnist()]
trained = layers = [theano.shared(w) for w in initial_weights]
if rule == "listing":
    trained = theano.shared(np.concatenate(initial_weights, axis=None))
    ends = np.cumsum([w.size for w in initial_weights]).tolist()
    layers = [trained[end - w.size:end].reshape(w.shape) for w, end in zip(initial_weights, ends)]
X, Y = T.matrices(2)
h = T.dot(X, layers[0])
for w in layers[1:]:
    h = T.dot(T.maximum(h, 0.), w)
cost = T.nnet.categorical_crossentropy(T.nnet.softmax(h), Y).mean()
batches = [(images[i:i + size], labels[i:i + size]) for i in range(0, len(images), size)]
if rule == "minimize":
    method = symbolic.Minimize(cost, trained, [X, Y], symbolic.fast_mode())
    epoch = lambda: method.epoch(batches)
else:
    chosen = dict(symbolic.BUILT_IN, lion=Lion, listing=CHF)[rule]
    step = theano.function([X, Y], cost, updates=chosen(cost, trained))
    epoch = lambda: np.mean([step(*batch) for batch in batches])
"""


def make_timer(epoch: Callable[[], float]) -> Timer:
    """Return a timer of `epoch`. The first call may compile, so it is not timed."""

    def time_epochs(epoch_count: int) -> tuple[float, float]:
        cost = epoch()
        started = time.perf_counter()
        for _ in range(epoch_count):
            epoch()
        return (time.perf_counter() - started) / max(1, epoch_count), float(cost)

    return time_epochs


def make_command_timer(network: Network, rule: str, dropout: bool, backend: str = "numba") -> Timer:
    """Return a timer of `descent mnist`, including its evaluation, checkpoints and table."""

    def time_epochs(epoch_count: int) -> tuple[float, float]:
        end_times: list[float] = []
        with (
            tempfile.TemporaryDirectory() as directory,
            patch.object(
                TerminalProgress, "finish_epoch", lambda *_: end_times.append(time.perf_counter())
            ),
            patch.object(report, "draw_curves", return_value=[]),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            plan = SweepPlan(["on" if dropout else "off"], 1 + epoch_count, backend=backend)
            methods = parse_methods([prepare_spec(rule, Path(directory))])
            table = driver.run_sweep(network, methods, Path(directory), plan)
        return (end_times[-1] - end_times[0]) / max(1, epoch_count), table["cost"][0]

    return time_epochs


def make_library_timer(
    network: Network, rule: str, dropout: bool, mode: Callable[[], Mode] = fast_mode
) -> Timer:
    """Return a timer of the compiled step, in a loop over the batches."""
    with tempfile.TemporaryDirectory() as directory:
        (method,) = parse_methods([prepare_spec(rule, Path(directory))])
        trainer = Trainer(build_step(method, network.build_problem(0, dropout)))
    splits = network.get_splits(0)
    trainer.compile_functions(mode(), splits, network.iterate_minibatches(0, 1))
    return make_timer(
        lambda: trainer.train_epoch(network.iterate_minibatches(0, 1), splits.batches)
    )


def make_theano_timer(network: Network, rule: str, dropout: bool) -> Timer:
    """Return a timer of a script under `descent theano`. The script has no dropout."""
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "script.py")
        listing = CHF_LISTING.replace("100.0", "np.asarray(100, theano.config.floatX)")
        script.write_text(SCRIPT.format(rules=LION + listing))
        interpreter = Interpreter(script.parent, [make_load_module(network.data)], network.dtype)
        with interpreter.run_context():
            module = interpreter.create_module("script", str(script), Dialect.PYTHON2)
            initial_weights = [w.get_value() for w in network.build_problem(0, False).params]
            size = 1000 if rule == "minimize" else network.batch_size
            vars(module).update(initial_weights=initial_weights, rule=rule, size=size)
            tree = interpreter.parse_file(script, Dialect.PYTHON2)[0]
            interpreter.execute_tree(tree, module, Dialect.PYTHON2)
    return make_timer(module.epoch)
