import numpy as np
import pytest

from reproductions.data import load
from reproductions.experiments import noise_floor
from reproductions.problems.network import Network


def test_alignment_of_independent_and_correlated_weights():
    rng = np.random.default_rng(0)
    independent = rng.normal(size=(800, 100))
    correlated = rng.normal(size=(800, 1)) * np.ones(100)
    assert noise_floor.compute_alignment(independent, np.sum, 0) == pytest.approx(1, rel=0.2)
    assert noise_floor.compute_alignment(correlated, np.sum, 0) == pytest.approx(100**0.5, rel=0.2)


def test_step_size_is_lr_unless_damped():
    config = noise_floor.NoiseFloorConfig(
        seeds=1,
        settling_epochs=1,
        branch_epochs=1,
        rates=(1e-3,),
        epsilons=(1e-20, 100.0),
        window=8,
    )
    (table,) = noise_floor.compute_tables(Network(load(quick=True), hidden=(90,)), config).values()
    undamped, damped = table.itertuples()
    assert 0.7 < undamped.step_50 < 1.3 and undamped.damped < 0.01
    assert damped.step_90 < 0.01 and damped.damped == 1
