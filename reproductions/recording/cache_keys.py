"""The cache keys of a script's runs."""

from pytensor.graph import Constant
from pytensor.graph.traversal import graph_inputs

from reproductions.methods.adapter import UpdateMap
from reproductions.recording.training_function import Training
from reproductions.storage.digest import Digest, compute_digest


def compute_problem_digest(training: Training) -> Digest:
    """Return the digest of the cost graph, its shared variables' values, and the first batch."""
    function = training.function
    cost = function.outputs[training.cost_index]
    return compute_digest(cost, function.givens, function.pending_values, slots=function.inputs)


def compute_rule_digest(training: Training, updates: UpdateMap) -> Digest:
    """Return the digest of `updates`, without the values that the problem's digest covers."""
    cost = training.function.outputs[training.cost_index]
    slots = [v for v in graph_inputs([cost]) if not isinstance(v, Constant)]
    return compute_digest(updates, slots=slots)
