"""Digests of containers, and of the project's Ops.

Those Ops count by identifier in a graph's digest, and by source in the code's.
"""

import inspect
from collections import OrderedDict, defaultdict, deque

import pytensor.tensor as pt
import pytest

from reproductions.storage.digest import compute_digest
from reproductions.storage.python_code import dump_module_trees
from reproductions.sweep.epoch import train_epoch
from symbolic.ops.random.mrg31k3p import MRGUniform
from symbolic.ops.random.noise import Noise, Uniform
from symbolic.ops.roll import Roll


def test_refactoring_an_op_preserves_graph_digest(monkeypatch):
    sample = Noise(0).uniform((3,))
    expected = compute_digest(sample)
    monkeypatch.setattr(Uniform, "new_helper", lambda self: None, raising=False)
    assert compute_digest(sample) == expected


def test_user_subclass_of_an_op_is_digested_by_value(monkeypatch):
    class UserUniform(Uniform):
        scale = 1

    sample = UserUniform()(pt.vector(dtype="uint32"), 3)
    before = compute_digest(sample).text
    monkeypatch.setattr(UserUniform, "scale", 2)
    assert compute_digest(sample).text != before


@pytest.mark.parametrize("op_class", [MRGUniform, Roll, Uniform])
def test_code_digest_covers_op_source(op_class):
    training_trees = dump_module_trees(inspect.getfile(train_epoch))
    assert set(dump_module_trees(inspect.getfile(op_class))) <= set(training_trees)


@pytest.mark.parametrize(
    "create_container",
    [
        lambda value: deque([value]),
        lambda value: OrderedDict(rate=value),
        lambda value: defaultdict(lambda: value),
    ],
    ids=["deque item", "OrderedDict item", "default_factory"],
)
def test_container_digest_depends_on_contents(create_container):
    first, repeated, changed = (compute_digest(create_container(value)) for value in (1, 1, 2))
    assert first == repeated != changed
