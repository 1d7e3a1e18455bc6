"""A definition's digest covers the parts of its module that it uses, and no others."""

from pathlib import Path

import pytest

from reproductions import experiments
from reproductions.storage.python_code import dump_module_trees

SOURCE = """
from math import floor
from operator import neg

SCALE = 2
TABLE = {}
TABLE["offset"] = 3

def scale(x):
    return floor(SCALE * x)

@register
def hook():
    return 4

def measure():
    return lambda: scale(5)

def draw():
    return neg(6)

LABEL = "seven"
"""


@pytest.mark.parametrize(
    ("old", "new", "is_covered"),
    [
        ("scale(5)", "scale(50)", True),
        ("SCALE * x", "SCALE + x", True),
        ("SCALE = 2", "SCALE = 20", True),
        ("from math", "from numpy", True),
        ("] = 3", "] = 30", True),
        ("return 4", "return 40", True),
        ("neg(6)", "neg(60)", False),
        ("from operator", "from toolz", False),
        ("seven", "eight", False),
    ],
)
def test_entry_point_selects_statements(tmp_path, old, new, is_covered):
    path = tmp_path / "experiment.py"
    path.write_text(SOURCE)
    measure_before = dump_module_trees(str(path), "measure")
    module_before = dump_module_trees(str(path))
    path.write_text(SOURCE.replace(old, new))
    assert (dump_module_trees(str(path), "measure") != measure_before) == is_covered
    assert dump_module_trees(str(path)) != module_before


def test_measurement_code_excludes_claims():
    directory = Path(experiments.__file__).parent
    paths = [path for path in directory.glob("*.py") if "def run_measurement(" in path.read_text()]
    assert len(paths) >= 12
    for path in paths:
        trees = dump_module_trees(str(path), "run_measurement")
        assert not any("id='Claim'" in tree for tree in trees), path.name
