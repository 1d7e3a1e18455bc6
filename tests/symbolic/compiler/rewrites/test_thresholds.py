import itertools

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.graph import ancestors

from symbolic.compiler.rewrites.thresholds import merge_thresholds
from symbolic.graph.evaluation import INTERPRETED_MODE
from symbolic.graph.op_classes import get_owner_class

VALUES = [np.nan, -np.inf, -2, -1, -0.0, 0, 1, 2, np.inf]


@pytest.mark.parametrize(
    ("build_condition", "is_merged"),
    [
        (lambda x, t, y: (abs(x) > t) & (((y > 1) & (x > 0)) | ((y < 1) & (x < 0))), True),
        (lambda x, t, y: (x < 0) & (t < abs(x)), True),
        (lambda x, t, y: (abs(x) > t) & ((x > 0) | (y > 0)), False),
        (lambda x, t, y: (abs(x) > t) & (x > 1), False),
        (lambda x, t, y: (abs(x) > t) & (x > y), False),
        (lambda x, t, y: (abs(x) < t) & (x > 0), False),
        (lambda x, t, y: (abs(x) >= t) & (x > 0), False),
    ],
)
def test_merged_condition_matches_numpy(build_condition, is_merged):
    inputs = pt.dvectors("x", "t", "y")
    (condition,) = merge_thresholds([build_condition(*inputs)])
    assert (ps.Abs not in map(get_owner_class, ancestors([condition]))) == is_merged
    function = pytensor.function(inputs, condition, INTERPRETED_MODE, on_unused_input="ignore")
    values = np.array(list(itertools.product(VALUES, repeat=3))).T
    np.testing.assert_array_equal(function(*values), build_condition(*values))
