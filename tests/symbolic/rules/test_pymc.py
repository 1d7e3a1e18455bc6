"""Rules as the optimizer of PyMC's variational inference, on a posterior with a closed form.

Importing PyMC registers global rewrites in PyTensor, so the fits run in a subprocess.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

MANUAL = Path(__file__).parents[3] / "docs/library.md"
HEIGHTS = [171, 183, 176, 168]
FIT_WITH_EACH_RULE = f"""
from functools import partial

import pymc as pm

from symbolic import CHF, Adam, NoFuss, fast_mode

for rule, options in [
    (NoFuss, dict()),
    (NoFuss, dict(total_grad_norm_constraint=1.0)),
    (CHF, dict()),
    (partial(Adam, lr=0.1), dict(method="fullrank_advi")),
]:
    with pm.Model():
        pm.Normal("heights", pm.Normal("mean", 150, 100), 8, observed={HEIGHTS})
        approximation = pm.fit(
            n=3000,
            obj_optimizer=rule,
            obj_n_mc=10,
            random_seed=0,
            progressbar=False,
            compile_kwargs=dict(mode=fast_mode()),
            **options,
        )
    print(approximation.mean.eval(), approximation.std.eval())
"""


def test_fits_match_posterior():
    """Run the manual's example, and then pass four rules directly as `obj_optimizer`."""
    (example,) = re.findall(r'(?s)title="heights.py"\n(.*?)```', MANUAL.read_text(encoding="utf-8"))
    # PyMC compiles its initial points in the default mode, where Numba would take most of the time.
    flags = f"{os.environ['PYTENSOR_FLAGS']},mode=FAST_COMPILE"
    result = subprocess.run(
        [sys.executable, "-c", example + FIT_WITH_EACH_RULE],
        env=os.environ | {"PYTENSOR_FLAGS": flags},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    means, stds = np.array(re.findall(r"\[(.+?)\] \[(.+?)\]", result.stdout), float).T

    # The prior is normal(150, 100), and each height has a standard deviation of 8.
    precision = 1 / 100**2 + len(HEIGHTS) / 8**2
    expected_mean = (150 / 100**2 + sum(HEIGHTS) / 8**2) / precision
    expected_std = precision**-0.5
    assert len(means) == 5
    assert_allclose(means, expected_mean, atol=expected_std / 4)
    assert_allclose(stds, expected_std, rtol=0.2)
