"""Convert a problem to one whose weights are each ±1/√inputs."""

import math
from dataclasses import replace

import numpy as np
import pytensor
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from reproductions.problems.problem import Problem
from symbolic.binary import Representation
from symbolic.graph.variables import as_list
from symbolic.updates.hidden_layers import LayerAnalysis


def binarize_weights(
    problem: Problem, representation: Representation
) -> tuple[Problem, list[TensorVariable]]:
    """Return `problem` with its layers' weights in `representation`, and each old parameter.

    A weight becomes a graph of a new parameter, and starts with the sign of its old value. Any
    other parameter, such as a bias or an embedding, stays real.
    """
    params = as_list(problem.params)
    input_counts = _count_layer_inputs(problem.cost, params)
    if not input_counts:
        raise ValueError("Binary weights need a parameter that is an operand of a matrix product.")
    if representation.is_discrete and (real_params := [p for p in params if p not in input_counts]):
        raise ValueError(
            f"{real_params[0]} is not the weights of a layer, so it stays real, and a rule for "
            "bits can't train it. Remove it from the parameters, or use ste."
        )
    if any(variable in input_counts for variable, _ in problem.updates):
        raise ValueError("Problem.updates has a layer's weights, so they can't be binary.")

    new_params = {p: _create_parameter(p, representation) for p in input_counts}
    weights = {}
    for p, input_count in input_counts.items():
        signs = 2 * representation.decode(new_params[p]).one - 1
        weights[p] = signs * np.asarray(1 / math.sqrt(input_count), p.dtype)
    problem = problem.replace_variables(weights)
    problem = replace(problem, params=[new_params.get(p, p) for p in params])
    return problem, [weights.get(p, p) for p in params]


def _count_layer_inputs(
    cost: TensorVariable, params: list[SharedVariable]
) -> dict[SharedVariable, int]:
    """Return the number of inputs of one unit, for each of `params` that is a layer's weights."""
    layers = LayerAnalysis(cost, params)
    input_counts = {}
    for p in filter(layers.is_layer, params):
        shape = p.get_value(borrow=True).shape
        counts = {
            math.prod(length for length, role in zip(shape, layout, strict=True) if role == "i")
            for layout in layers.get_layouts(p)
            if layout
        }
        if not counts:
            raise ValueError(f"{p} can't be binary: its input axes can't be inferred.")
        input_counts[p] = max(counts)  # tied weights have a count for each use
    return input_counts


def _create_parameter(p: SharedVariable, representation: Representation) -> SharedVariable:
    """Return the parameter that represents `p`. The values of `p` are rescaled to [0, 1]."""
    values = p.get_value(borrow=True)
    fractions = 0.5 + 0.5 * values / (np.abs(values).max() or 1)
    initial_value = representation.initialize(fractions).astype(p.dtype)
    return pytensor.shared(initial_value, name=p.name, shape=p.type.shape)
