"""The traversal that every graph transformation shares."""

import sys

import pytensor.tensor as pt
from pytensor.graph import ancestors
from pytensor.graph.basic import equal_computations

from symbolic.graph.rewriting import rebuild_graph, replace_inputs

x, y, z = pt.dscalars("x", "y", "z")


def test_copy_only_changed_nodes():
    unchanged = pt.sin(y)
    output = pt.exp(x) * unchanged
    [rebuilt] = rebuild_graph([output], replace_inputs, {x: z})
    assert equal_computations([rebuilt], [pt.exp(z) * unchanged])
    assert rebuilt.owner.inputs[1] is unchanged
    assert z not in ancestors([output])


def test_stop_at_memoized_variables():
    blocker = pt.exp(x)
    [rebuilt] = rebuild_graph([blocker + x], replace_inputs, {blocker: blocker, x: z})
    assert rebuilt.owner.inputs == [blocker, z]


def test_graph_deeper_than_recursion_limit():
    output = x
    for _ in range(sys.getrecursionlimit()):
        output = -output
    assert z in ancestors(rebuild_graph([output], replace_inputs, {x: z}))
