"""Boolean programs, whose unknown bits are to be learned from their outputs.

`symbolic.relaxation` turns each of them into a differentiable cost.
"""

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from symbolic.binary import Probabilities
from symbolic.relaxation import compute_cost, relax_graph

AUTOMATON_STEP_COUNT = 3


def parity_problem(x_0: TensorVariable, xs: TensorVariable) -> TensorVariable:
    """Return the k outputs of one chain, as in the listing of Jialin Lu's post.

    `x_0` is the Boolean input, and `xs` is the vector of the other k − 1 Boolean variables.
    """
    xs = pt.concatenate([[x_0], xs])
    k = xs.shape[0]
    i = pt.arange(k)
    ys = xs[i] ^ xs[(i + 1) % k]
    return ys


def evaluate_clauses(
    xs: TensorVariable, variables: TensorVariable, is_negated: TensorVariable
) -> TensorVariable:
    """Return the value of each clause of a 3-SAT formula, for the assignment `xs`.

    Column j of `variables` and of `is_negated` has the three literals of clause j.
    """
    literals = xs[variables] ^ is_negated
    return literals[0] | literals[1] | literals[2]


def run_automaton(table: TensorVariable) -> TensorVariable:
    """Return the last cell that an automaton with the rule `table` writes, for each initial tape.

    A tape starts with n cells, where `table` has 2ⁿ entries. Each step appends the entry that the
    last n cells index, the oldest being the most significant bit. This is the tape model of
    TerpreT (Gaunt et al., 2016; `models/test1.py` in their repository), with a table as its rule.
    """
    (k,) = table.type.shape
    if k.bit_count() != 1:
        raise ValueError(f"k is {k}, but an automaton's table needs a power of 2.")
    n = k.bit_length() - 1
    tape = [pt.eq(pt.arange(k) // 2**bit % 2, 1) for bit in reversed(range(n))]
    tape.append(table)  # initial tape i indexes entry i
    for _ in range(AUTOMATON_STEP_COUNT - 1):
        entries = table[:, None]
        for cell in reversed(tape[-n:]):
            entries = pt.switch(cell, entries[1::2], entries[::2])
        tape.append(entries[0])
    return tape[-1]


def parity_program(xs: TensorVariable) -> TensorVariable:
    """Return `parity_problem` for each chain of k bits along the last axis of `xs`."""
    xs = pt.moveaxis(pt.as_tensor(xs).astype("bool"), -1, 0)
    return pt.moveaxis(parity_problem(xs[0], xs[1:]), 0, -1)


def parity_cost(
    zero: TensorVariable,
    one: TensorVariable,
    ys: TensorVariable | int = 0,
    epsilon: TensorVariable | float = 1e-7,
) -> TensorVariable:
    """Return the cost of the relaxed `parity_program`, summed over outputs and chains.

    Args:
        zero: The probability that each variable is 0. For bits x, this is 1 − x.
        one: The probability that each variable is 1.
        ys: The target outputs.
        epsilon: Added to the probability of each target, before its logarithm.
    """
    zero, one = pt.as_tensor(zero), pt.as_tensor(one)
    if one.ndim == 0 or one.type.shape[-1] in (0, 1):
        raise ValueError("A parity chain needs at least 2 variables along the last axis.")
    xs = pt.tensor(dtype="bool", shape=one.type.shape)
    return compute_cost(relax_graph(parity_program(xs), xs, Probabilities(zero, one)), ys, epsilon)
