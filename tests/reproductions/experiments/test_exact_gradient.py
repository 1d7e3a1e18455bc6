from dataclasses import replace

import numpy as np

from reproductions.experiments import exact_gradient


def test_single_batch_equals_exact_gradient(tmp_path, monkeypatch):
    config = replace(exact_gradient.QUICK_CONFIG, images=128)
    monkeypatch.setattr(exact_gradient, "QUICK_CONFIG", config)
    exact_gradient.run_measurement(tmp_path, quick=True)
    costs = exact_gradient.read_table(tmp_path)
    assert costs["batches"].item() == costs["exact"].item() < np.log(10)
    assert exact_gradient.evaluate_noise_as_cause(costs).table.shape == (1, 3)
