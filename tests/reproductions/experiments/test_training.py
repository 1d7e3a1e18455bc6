import numpy as np
import pytest

from reproductions.experiments.training import (
    NetworkRunner,
    build_narrow_network,
    build_training_step,
    compile_trainer,
)


def test_narrow_layer_has_gain_of_full_width(network):
    problem = build_narrow_network(network.data, (100, 100)).build_problem(0, False)
    assert problem.params[1].get_value().var() * 100 == pytest.approx(0.01**2 * 625, rel=0.05)


def test_reused_trainer_matches_new_one(network):
    runner = NetworkRunner(network)
    assert runner.compute_final_cost("rmsprop[lr=1e30]", runner.build_problem(0), 3) == np.inf
    trainer = compile_trainer(build_training_step("rmsprop[lr=0.01]", network, 1), network)
    costs = [trainer.train_epoch(runner.batches) for _ in range(3)]
    assert runner.compute_final_cost("rmsprop[lr=0.01]", runner.build_problem(1), 3) == costs[-1]
