"""`descent theano --out` and `--method`, on scripts whose costs NumPy can compute."""

import html
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

from reproductions.cli import descent
from reproductions.common.errors import InputError
from reproductions.storage.runs import Run, open_sweep, read_records
from reproductions.table import read_table
from reproductions.trained import trained

HEADER = """
import numpy as np
import theano
import theano.tensor as T
x = T.vector()
w = theano.shared(np.array([1., 2.]))
cost = T.sum((w - x) ** 2)
"""
# With x = 0, each step halves w, so the costs are 5, 5/4, 5/16 and so on.
TRAIN = "train = theano.function([x], cost, updates=[(w, w - 0.25 * T.grad(cost, w))])\n"
LOOP = """
evaluate = theano.function([], w)
for epoch in range(3):
    for step in range(2):
        train(np.zeros(2))
    print 'epoch', epoch, evaluate()[0]
"""
QUADRATIC = HEADER + TRAIN + LOOP
STEP_COSTS = 5 / 4.0 ** np.arange(6)

NETWORK = """
import numpy as np
import theano
import theano.tensor as T
from theano.sandbox.rng_mrg import MRG_RandomStreams
{rule}
a = theano.shared(np.random.randn(3, 4))
b = theano.shared(np.random.RandomState().randn(4, 1))
X = T.matrix()
h = T.tanh(T.dot(X, a))
cost = T.mean((T.dot(h * MRG_RandomStreams().binomial(h.shape, p=0.8), b) - 1) ** 2)
train = theano.function([X], cost, updates=RMSprop(cost, [a, b]))
evaluate = theano.function([X], T.dot(h, b).sum())
for epoch in range(2):
    for step in range(3):
        train(np.random.randn(5, 3))
    print evaluate(np.ones((1, 3)))
    b.set_value(b.get_value() / 2)
"""

STATEFUL = """
import numpy as np
import theano
import theano.tensor as T
data = theano.shared(np.array([1., 2., 3.]))
w, velocity, average, hidden, running_mean = [theano.shared(1.) for _ in range(5)]
rate = theano.shared(0.5)
x, index = T.scalar(), T.lscalar()
target = 0.5 * w
new_hidden = w * x + 0.1 * hidden
loss = (new_hidden - target) ** 2
gradient = T.grad(loss + 3 * w ** 2, w, consider_constant=[target])
new_velocity = 0.9 * velocity - rate * gradient
new_w = w + new_velocity
updates = {w: new_w, velocity: new_velocity, average: (average + new_w) / 2, rate: rate / 2,
           hidden: new_hidden, running_mean: (running_mean + x) / 2}
train = theano.function([index], [abs(x), loss], updates=updates, givens={x: data[index]})
for i in range(3):
    train(i)
print ' '.join(repr(float(v.get_value())) for v in [w, average, hidden, running_mean, rate])
"""


@pytest.fixture
def record(run, no_report):
    """A function that saves a script, and records it in the directory `out`."""
    return lambda source, *options: run("theano", source, "--out", "out", *options)


def read_step_costs(method="script", seed=0):
    store = open_sweep(Path("out"))
    records = read_records(store, store.get_current_entry(Run(method, "off", seed)))
    return [record.steps[:, 0].tolist() for record in records]


def test_directory_works_with_other_commands(run):
    result = run("theano", QUADRATIC, "--method", "script", "--method", "chf")
    assert result.exit_code == 0, result.output
    assert "2 call(s) of train (script.py, line 8), followed by evaluate" in result.stderr
    table = read_table(Path("results/script/results.csv")).query("method == 'script'")
    assert_allclose(table["cost"], STEP_COSTS.reshape(3, 2).mean(axis=1))
    assert ">CHF<" in Path("results/script/cost-vs-epoch.svg").read_text(encoding="utf-8")
    assert "dropout" not in result.stdout
    with pytest.raises(InputError, match="has the costs of a script, but no weights"):
        trained("results/script", "chf")
    for command, *options in ["plot", "--watch", "mem", "--watch", "step"], ["summary"]:
        result = CliRunner().invoke(descent, [command, "results/script", *options])
        assert result.exit_code == 0, result.output


def test_methods_share_weights_data_and_masks(record, listings):
    prose = "A post.\n\n{}\nIt isn't Python.\n"
    Path("post.txt").write_text(prose.format(listings["CHF"]))
    Path("post.html").write_text(f"<p>It's a post.</p><pre>{html.escape(listings['CHF'])}</pre>")
    methods = ["script", "rmsprop", "chf", "post.txt:CHF", "post.html:CHF"]
    result = record(NETWORK.format(rule=listings["RMSprop"]), *(f"--method={m}" for m in methods))
    assert result.exit_code == 0, result.output
    own, rmsprop, chf, *pasted = map(read_step_costs, methods)
    assert_array_equal(rmsprop, own)
    assert_allclose(pasted, [chf, chf], rtol=1e-10)
    assert chf[0][0] == pytest.approx(own[0][0], rel=1e-12) != chf[0][1] != own[0][1]
    # The script's other function reads the weights that the vector rule has updated.
    evaluations = np.loadtxt(result.stdout.splitlines()[:10]).reshape(5, 2)
    assert_allclose(evaluations[3], evaluations[2], rtol=1e-9)


@pytest.mark.parametrize("method", ["sgd[lr=0.01]", "vector.py:Descend"])
def test_other_state_continues(record, method):
    source = "def Descend(cost, x): return [(x, x - 0.01 * T.grad(cost, x))]"
    Path("vector.py").write_text(source)
    result = record(STATEFUL, "--method", method)
    assert result.exit_code == 0, result.output
    w = average = hidden = running_mean = 1.0
    losses = []
    for x in 1, 2, 3:
        hidden = w * x + 0.1 * hidden
        losses.append((hidden - w / 2) ** 2)
        w -= 0.01 * (2 * (hidden - w / 2) * x + 6 * w)
        average, running_mean = (average + w) / 2, (running_mean + x) / 2
    assert_allclose(read_step_costs(method), [losses])
    state = np.loadtxt(result.stdout.splitlines()[:1])
    assert_allclose(state, [w, average, hidden, running_mean, 0.5 / 8])
    assert "--steps-per-epoch" in result.stderr


def test_gradient_applied_by_second_function(record):
    functions = """
stored = theano.shared(np.zeros(2))
store_gradient = theano.function([x], cost, updates=[(stored, T.grad(cost, w))])
apply_gradient = theano.function([], [], updates=[(w, w - 0.1 * stored)])
def train(x):
    store_gradient(x)
    apply_gradient()
"""
    record(HEADER + functions + LOOP, "--method", "script", "--method", "sgd[lr=0.25]")
    assert_allclose(read_step_costs(), 5 * 0.64 ** np.arange(6).reshape(3, 2))
    assert_allclose(read_step_costs("sgd[lr=0.25]"), STEP_COSTS.reshape(3, 2))


@pytest.mark.parametrize("step", ["rate * g", "rate * g / T.sqrt(g ** 2 + 1e-6)"])
def test_gradient_ascent(record, step):
    functions = f"""
rate = T.scalar()
likelihood = -cost
g = T.grad(likelihood, w)
ascend = theano.function([x, rate], likelihood, updates=[(w, w + {step})])
train = lambda x: ascend(x, 0.1)
"""
    record(HEADER + functions + LOOP, "--method", "sgd[lr=0.25]")
    assert_allclose(read_step_costs("sgd[lr=0.25]"), -STEP_COSTS.reshape(3, 2))


def test_checking_the_direction_draws_no_random_numbers(record):
    functions = """
from theano.tensor.shared_randomstreams import RandomStreams
noise = RandomStreams(1).uniform()
updates = [(w, w - 0.25 * T.grad(cost, w) + 0 * noise)]
step = theano.function([x], [cost, noise], updates=updates)
for _ in range(2):
    print step(np.zeros(2))[1]
"""
    result = record(HEADER + functions, "--method", "script", "--method", "sgd[lr=0.25]")
    draws = result.stdout.splitlines()
    assert draws[:2] == draws[2:4]
    assert draws[0] != draws[1]


def test_ascent_and_descent_in_one_function(record):
    functions = """
multiplier = theano.shared(1.)
cost *= multiplier
updates = [(w, w - T.grad(cost, w)), (multiplier, multiplier + T.grad(cost, multiplier))]
train = theano.function([x], cost, updates=updates)
"""
    result = record(HEADER + functions + LOOP, "--method", "sgd[lr=0.25]")
    assert "maximizes its cost over multiplier" in result.stderr
    result = record(HEADER + functions + LOOP, "--method", "sgd[lr=0.25]", "--params", "w")
    assert read_step_costs("sgd[lr=0.25]")[0] == [5, 6 * 1.25]


def test_log_opened_for_appending_is_no_input(record):
    Path("log.txt").touch()
    source = "with open('log.txt', 'a+') as log: log.write('started')" + QUADRATIC
    assert "epoch 0" in record(source).stdout
    assert "epoch 0" not in record(source).stdout


def test_steps_per_epoch_and_epochs(record):
    result = record(QUADRATIC, "--steps-per-epoch", "4", "--epochs", "1")
    assert read_step_costs() == [[*STEP_COSTS[:4]]]
    assert "epoch 1" in result.stdout
    assert "epoch 2" not in result.stdout
    record(QUADRATIC, "--steps-per-epoch", "4")
    assert read_step_costs() == [[*STEP_COSTS[:4]], [*STEP_COSTS[4:]]]
    assert "steps_per_epoch was 4, not None" in record(QUADRATIC).stderr


def test_state_that_another_function_updates(record):
    functions = """
lr = theano.shared(0.25)
train = theano.function([x], cost, updates=[(w, w - lr * T.grad(cost, w))])
decay = theano.function([], lr, updates=[(lr, lr / 2)])
for step in range(3):
    train(np.zeros(2))
    decay()
"""
    assert "Group the calls with --steps-per-epoch" in record(HEADER + functions).stderr
    store = open_sweep(Path("out"))
    records = read_records(store, store.get_current_entry(Run("script", "off", 0)))
    assert [record.scalars for record in records] == [[0.25], [0.125], [0.0625]]


def test_library_installed_beside_the_script(record):
    Path("library-1.0.dist-info").mkdir()
    Path("library-1.0.dist-info/RECORD").write_text("library.py,,")
    Path("library.py").touch()
    result = record("import library" + QUADRATIC)
    assert result.exit_code == 0, result.output


def test_cost_that_the_script_modifies_in_place(record):
    record(HEADER + TRAIN + "for _ in range(2):\n    total = train(np.zeros(2))\n    total *= 9")
    assert read_step_costs() == [[5, 1.25]]


@pytest.mark.parametrize(
    ("functions", "candidate", "answer"),
    [
        (TRAIN.replace("train", "warm_up") + TRAIN, "2  train (script.py, line 9)", "--function=2"),
        (TRAIN + TRAIN.replace("train", "tune"), "2  tune (script.py", "--function=train"),
        (
            "train = theano.function([x], [w.sum(), cost], updates=[(w, w / 2)])",
            "2  unnamed, at index 1",
            "--cost=2 --params=1",
        ),
        ("train = theano.function([x], cost, updates=[(w, w / 3)])", "1  w (2,)", "--params=w"),
    ],
)
def test_ambiguity_lists_candidates(record, functions, candidate, answer):
    result = record(HEADER + functions + LOOP, "--method", "sgd[lr=0.25]")
    assert result.exit_code == 1
    assert candidate in result.stderr
    assert answer.partition("=")[0] in result.stderr
    assert not Path("out/results.csv").exists()
    record(HEADER + functions + LOOP, "--method", "sgd[lr=0.25]", *answer.split())
    assert_allclose(read_step_costs("sgd[lr=0.25]"), STEP_COSTS.reshape(3, 2))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (HEADER + "evaluate = theano.function([], w)", [], "It compiled: evaluate"),
        (QUADRATIC, ["--function", "fit"], "no training function that matches --function fit"),
        (QUADRATIC, ["--method", "minimize"], "full-batch"),
        (QUADRATIC, ["--method", "bop"], "binary weights"),
        (QUADRATIC, ["--method", "adamw"], "Give --epochs and --steps-per-epoch"),
        (QUADRATIC, ["--epochs", "0"], "epochs is 0"),
        (
            HEADER + "import time\nw.set_value(np.ones(2) * time.time())\n" + TRAIN + LOOP,
            ["--method", "sgd[lr=0.1,0.2]"],
            "may seed from the clock",
        ),
    ],
)
def test_invalid_recording(record, source, options, message):
    result = record(source, *options)
    assert result.exit_code == 1
    assert message in result.stderr


def test_misspelled_rule_does_not_run_its_script(record):
    source = "def Rule(cost, params): pass" + QUADRATIC + "open('weights.txt', 'w').close()"
    result = record(source, "--method", "script.py:rule")
    assert "script.py has no function rule. It has: Rule." in result.stderr
    assert not Path("weights.txt").exists()


def test_edits_supersede_and_restore_runs(record):
    source = QUADRATIC.replace(
        "train(np.zeros(2))", "train(np.loadtxt('late.txt') if step else np.zeros(2))"
    )
    rule = "def Rule(cost, params): return [(p, p - {} * T.grad(cost, p)) for p in params]"
    options = "--method", "script", "--method", "mine.py:Rule"

    def count_runs(source=source, late="0 0", lr=0.25, options=options):
        """Return the number of runs that train, and the number of current runs afterwards."""
        Path("late.txt").write_text(late)
        Path("mine.py").write_text(rule.format(lr))
        result = record(source, *options)
        assert result.exit_code == 0, result.output
        methods = read_table(Path("out/results.csv"))["method"]
        return result.stdout.count("epoch 0"), methods.nunique()

    assert count_runs() == (2, 2)
    assert count_runs() == (0, 2)
    assert count_runs(lr=0.1) == (1, 2)
    assert count_runs(lr=0.2, options=()) == (0, 1)  # a run that isn't requested is checked too
    assert count_runs(source.replace("range(3)", "range(4)"), options=()) == (1, 1)
    assert count_runs(late="1 1") == (2, 2)
    assert count_runs() == (0, 2)
    assert_allclose(read_step_costs("mine.py:Rule"), STEP_COSTS.reshape(3, 2))


def test_interrupt_that_the_script_catches(record, monkeypatch):
    loop = """
import os, signal
evaluate = theano.function([], w)
for step in range(6):
    try:
        train(np.zeros(2))
        if step == 2 and 'INTERRUPT' in os.environ:
            signal.raise_signal(signal.SIGINT)
    except:
        pass
    if step % 2 or step == 2 and 'INTERRUPT' in os.environ:
        evaluate()
"""
    with monkeypatch.context() as environment:
        environment.setenv("INTERRUPT", "")
        assert "Aborted" in record(HEADER + TRAIN + loop).stderr
    assert read_step_costs() == [[5, 1.25]]
    record(HEADER + TRAIN + loop)
    assert_allclose(read_step_costs(), STEP_COSTS.reshape(3, 2))


def test_failed_and_diverged_runs(record):
    check = "        assert 0.2 < train(np.zeros(2)) < float('inf') or epoch > 1"
    source = QUADRATIC.replace("        train(np.zeros(2))", check)
    result = record(source, "--method", "sgd[lr=0.25,1e200,0.01]")
    assert result.exit_code == 1
    assert "script.py, line 13: AssertionError" in result.stderr
    last_rows = read_table(Path("out/results.csv")).groupby("method", sort=False).last()
    assert last_rows[["epoch", "status"]].values.tolist() == [
        [2, "failed"],
        [1, "diverged"],
        [3, "ok"],
    ]


def test_pytensor_script_with_seeds(record):
    source = QUADRATIC.replace("theano", "pytensor").replace("print 'epoch', epoch, ", "")
    source = source.replace("np.array([1., 2.])", "np.random.rand(2)")
    source = source.replace("function([x], cost", "function([x], cost, 'FAST_COMPILE'")
    source = source.replace("function([], w", "function([], w, 'FAST_COMPILE'")
    result = record(source, "--method", "sgd[lr=0.25]", "--seed", "3", "--seeds", "2")
    assert result.exit_code == 0, result.output
    for seed in 3, 4:
        initial_cost = np.sum(np.random.RandomState(seed).rand(2) ** 2)
        costs = read_step_costs("sgd[lr=0.25]", seed)
        assert_allclose(costs, initial_cost / 5 * STEP_COSTS.reshape(3, 2))
