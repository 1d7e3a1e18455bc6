import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt

from symbolic.compiler.rewrites.tabulation import tabulate_bit_functions
from symbolic.graph.evaluation import evaluate_variables
from symbolic.graph.op_classes import get_owner_class
from symbolic.ops.roll import Roll


def test_table_equals_arithmetic():
    def compute(xp, roll, bits, scale):
        x = bits.astype("float64")
        y = xp.exp(scale * x - roll(x, 2)) / (3 + roll(x, -1))
        return y * y - xp.sqrt(y + x)

    rng = np.random.default_rng(0)
    bits, scale = rng.random((4, 30)) > 0.5, rng.random((4, 1))
    variables = pytensor.shared(bits), pytensor.shared(scale, shape=(None, 1))
    (table,) = tabulate_bit_functions([compute(pt, lambda x, n: Roll(n)(x), *variables)])
    assert get_owner_class(table) is ps.Switch
    expected = compute(np, lambda x, n: np.roll(x, n, axis=1), bits, scale)
    np.testing.assert_array_equal(evaluate_variables([table])[table], expected)
