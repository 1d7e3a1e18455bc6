import itertools

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.special import softmax

from reproductions.chain import batch as batch_module
from reproductions.chain.batch import RunBatch, start_batch
from reproductions.chain.programs import load_program
from reproductions.chain.run_graph import Task, sample_instance
from reproductions.common.errors import InputError
from reproductions.methods.specs import parse_methods
from symbolic import CHF, Noise, fast_mode


def parse_method(spec):
    return parse_methods([spec], is_boolean=True)[0]


def start(spec, k, seeds, program="chain", **options):
    return start_batch(parse_method(spec), Task(load_program(program), k, **options), seeds)


def run_reference_bop(x, ys, max_epochs):
    """Run the post's Bop in NumPy float64, and return [epochs, wrong, flips, rises]."""
    x = x.astype(int)
    m = np.zeros(len(x))
    flip_count = 0
    wrong_counts = []
    for epoch in range(max_epochs + 1):
        is_wrong = (x ^ np.roll(x, -1)) != ys
        wrong_counts.append(is_wrong.sum())
        if not is_wrong.any() or epoch == max_epochs:
            break
        # Each output's contribution to the gradient, signed toward flipping its two variables.
        gradient = np.where(is_wrong, 1e7, -1 / (1 + 1e-7))
        m = (1 - 1e-5) * m + 1e-5 * (gradient + np.roll(gradient, 1)) * (2 * x - 1)
        is_flipped = (abs(m) > 0.1) & (np.sign(m) == 2 * x - 1)
        is_flipped[0] = False
        x = x ^ is_flipped
        flip_count += is_flipped.sum()
    return [epoch, wrong_counts[-1], flip_count, (np.diff(wrong_counts) > 0).sum()]


def LiteralBop(cost, x, gamma=1 - 1e-5, tau=0.1):
    m = pytensor.shared(x.get_value() * 0, name="m")
    m_ = gamma * m + (1 - gamma) * pytensor.grad(cost, x)
    flip = (abs(m_) > tau) & ((pt.eq(x, 1) & (m_ > 0)) | (pt.eq(x, 0) & (m_ < 0)))
    return [(x, pt.switch(flip, 1 - x, x)), (m, m_)]


@pytest.mark.parametrize(
    ("rule", "target"), [("bop", "zeros"), ("bop", "random"), (LiteralBop, "zeros")]
)
def test_bop_matches_reference(rule, target, monkeypatch):
    monkeypatch.setattr(batch_module, "MAX_UPDATES_PER_CALL", 5000)
    for k, max_epochs in [(2, 99), (3, 99), (100, 30), (100, 999)]:
        batch = start(rule, k, range(8), target=target)
        assert batch.loop.is_fused
        initial_states = zip(batch.observe().bits, batch.targets, strict=True)
        expected = [run_reference_bop(x, ys, max_epochs) for x, ys in initial_states]
        batch.advance(max_epochs)
        assert (
            batch.get_results()[["epochs", "wrong", "flips", "rises"]].values.tolist() == expected
        )


def test_reused_batch_takes_new_options():
    mean_epochs = []
    for spec, epsilon in [("bop[tau=150]", None), ("bop", 1e-4), ("bop", None)]:
        batch = start(spec, 128, range(100), epsilon=epsilon)
        batch.advance(5000)
        mean_epochs.append(batch.get_results()["epochs"].mean())
    assert mean_epochs == pytest.approx([315, 377, 106], rel=0.1)  # from a NumPy implementation


def test_vectorized_chf_equals_single_run():
    batch = start("relaxed+chf", 12, range(3))
    initial_logits = batch.observe().parameters
    batch.advance(8)
    for initial, actual in zip(initial_logits, batch.observe().parameters, strict=True):
        logits = pytensor.shared(initial.astype("float64"))
        p = pt.concatenate([[1], pt.sigmoid(logits[0] - logits[1])[1:]])
        q = pt.roll(p, -1)
        cost = -pt.log(p * q + (1 - p) * (1 - q)).sum()
        step = pytensor.function([], updates=CHF(cost, [logits]), mode=fast_mode())
        for _ in range(8):
            step()
        np.testing.assert_allclose(actual, logits.get_value(), atol=1e-3)


@pytest.mark.parametrize(
    ("spec", "program"), [("relaxed[lr=0.02]", "automaton"), ("gumbel[lr=0.02]", "3sat")]
)
def test_run_is_independent_of_batch_and_resumes(spec, program):
    batch = start(spec, 8, range(7), program)
    batch.advance(10)
    state = batch.get_state()
    batch.advance(190)
    expected = batch.get_results().iloc[[5, 2]].reset_index(drop=True)
    expected_parameters = batch.observe().parameters[[5, 2]]
    assert len(set(batch.observe().epochs)) > 2

    for epochs in 200, 190:
        batch.reset([5, 2])
        if epochs == 190:
            batch.set_state({name: value[[5, 2]] for name, value in state.items()})
        batch.advance(epochs)
        pd.testing.assert_frame_equal(batch.get_results(), expected)
        np.testing.assert_array_equal(batch.observe().parameters, expected_parameters)


def test_solved_3sat_satisfies_its_formula():
    batch = start("bop", 12, range(6), "3sat")
    batch.advance(300)
    observation = batch.observe()
    assert observation.is_solved.any()
    for seed, bits, wrong_count in zip(
        range(6), observation.bits, observation.wrong_counts, strict=True
    ):
        instance = sample_instance(batch.method, batch.task, seed)
        variables, is_negated = instance.data
        assert [len(set(clause)) for clause in variables.T] == [3] * 50
        assert (instance.solution[variables] != is_negated).any(axis=0).all()
        assert wrong_count == (bits[variables] == is_negated).all(axis=0).sum()


def test_automaton_targets():
    batch = start("relaxed", 8, range(7), "automaton")
    for table, targets in zip(batch.solutions, batch.targets, strict=True):
        tapes = [list(cells) for cells in itertools.product([0, 1], repeat=3)]
        for tape, _ in itertools.product(tapes, range(3)):
            tape.append(int(table[4 * tape[-3] + 2 * tape[-2] + tape[-1]]))
        assert targets.tolist() == [tape[-1] for tape in tapes]


def test_relaxation_initial_cost_and_ties():
    observation = start("relaxed", 12, [3]).observe()
    p = softmax(observation.parameters[0], axis=0)[0]
    p[0] = 1
    q = np.roll(p, -1)
    assert observation.costs[0] == pytest.approx(-np.log(p * q + (1 - p) * (1 - q)).sum(), rel=1e-6)
    assert not start("relaxed", 12, [3], max_ent=True).observe().is_solved.any()


def test_gumbel_anneals_and_stays_finite():
    batch = start("gumbel", 64, [0])
    batch.advance(100)
    assert batch.get_state()["temperature"] == pytest.approx([2.5 * 0.9999**100])
    batch.set_state(batch.get_state() | {"temperature": np.array([1e-6])})
    batch.advance(2000)
    assert np.isfinite(batch.observe().costs).all()


def test_diverged_run_stops_alone():
    batch = start("relaxed", 12, range(3))
    state = batch.get_state()
    batch.advance(50)
    expected = batch.observe().parameters
    state["logits"][1] = np.nan  # every comparison then gives the bit 0, as in the solution
    batch.set_state(state)
    batch.advance(50)
    observation = batch.observe()
    assert observation.is_diverged.tolist() == [False, True, False]
    assert observation.epochs.tolist() == [50, 0, 50]
    assert not observation.is_solved.any()
    np.testing.assert_array_equal(observation.parameters[::2], expected[::2])


def test_rule_state_and_noise_follow_seed():
    def Jitter(cost, params):
        (w,) = params
        start = pytensor.shared(2 * w.get_value())
        return [(w, start + Noise(0).uniform(w.shape) / 100)]

    batch = start(("relaxed", Jitter), 32, range(2))
    initial = batch.observe().parameters
    batch.advance(1)
    first, second = batch.observe().parameters - 2 * initial
    assert 0 <= first.min() <= first.max() < 0.0101 and 0 <= second.min() <= second.max() < 0.0101
    assert abs(first - second).mean() > 0.002


def Invert(cost, x):
    return [(x, 1 - x + 0 * x.sum())]


def Halve(cost, x):
    return [(x, x / x.size / 2 + 0 * x.sum())]


def Anchor(cost, x):
    return [(x, x - x.get_value())]


def test_rule_cannot_change_program_input():
    batch = start(Invert, 32, range(4), target="random")
    batch.advance(1)
    np.testing.assert_array_equal(batch.observe().bits[:, 0], batch.solutions[:, 0])


@pytest.mark.parametrize(
    ("spec", "program", "k", "message"),
    [
        (Halve, "chain", 8, "must be 0 or 1"),
        (("ste", Anchor), "chain", 8, "depends on the initial parameters"),
        ("bop", lambda xs: xs.cumsum() > 1, 8, "The Op CumOp can't be relaxed"),
        ("bop", lambda xs: xs[np.arange(9)], 8, "out of bounds"),
        ("bop", "automaton", 6, "k is 6.*power of 2"),
        ("bop", "3sat", 2, "at least 3"),
        ("bop", "sat", 8, "Choose from chain, 3sat, automaton"),
    ],
)
def test_invalid_input_errors(spec, program, k, message):
    with pytest.raises(InputError, match=message):
        start(spec, k, [0], program).advance(1)


def test_key_follows_program_and_rule(tmp_path):
    def compute_key(spec, operator):
        (tmp_path / "mine.py").write_text(f"def f(xs): return xs[1:] {operator} xs[:-1]")
        task = Task(load_program(f"{tmp_path}/mine.py:f"), 5)
        return RunBatch(parse_method(spec), task, [0]).compute_key()

    key = compute_key("bop", "^")
    assert compute_key("bop", "^") == key
    assert compute_key("bop", "&").problem != key.problem
    other = compute_key("relaxed", "^")
    assert other.problem == key.problem and other.rule != key.rule


def test_key_of_reused_batch_follows_options():
    options = [("bop", None), ("bop[tau=1]", None), ("bop", 1e-4)]
    keys = [start(spec, 5, [0], epsilon=epsilon).compute_key() for spec, epsilon in options]
    assert len(set(keys)) == 3
    new_batch = RunBatch(parse_method("bop[tau=1]"), Task(load_program("chain"), 5), [0])
    assert new_batch.compute_key() == keys[1]


@pytest.mark.parametrize("program", ["3sat", "automaton", lambda xs: ~xs])
def test_seed_gives_every_method_same_instance(program):
    def sample_problem(spec, seed, **options):
        task = Task(load_program(program), 32, **options)
        instance = sample_instance(parse_method(spec), task, seed)
        return [array.tolist() for array in (instance.solution, *instance.data)]

    expected = sample_problem("bop", 3)
    assert expected != sample_problem("bop", 4)
    for spec in "ste", "relaxed", "gumbel":
        assert sample_problem(spec, 3) == expected
    assert sample_problem("relaxed", 3, alpha=0.5) == expected
    assert sample_problem("relaxed", 3, max_ent=True) == expected


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda xs: xs ^ (pt.random.uniform(size=4) > 0.5), "draws random numbers"),
        (lambda xs: xs ^ (Noise().uniform((4,)) > 0.5), "draws random numbers"),
        (lambda xs: xs[1] if xs[0] else xs[2], "pt.switch for if"),
        (lambda xs: [xs[0] == xs[1], xs[2]], "pt.eq for =="),
    ],
)
def test_invalid_program_errors(program, message):
    with pytest.raises(InputError, match=message):
        start("bop", 4, [0], program)
