import numpy as np
import pytensor
import pytest
from numpy.testing import assert_array_equal

from reproductions.experiments import layer_rescaling


@pytest.fixture
def runs(product_table):
    return product_table(rule=["rmsprop", "sgd"], lr=[0, 0.1], c=[1 / 64, 1, 64], seed=[0])


def test_rescaling_preserves_logits(network):
    problem = network.build_problem(0, False)
    mode = pytensor.compile.Mode("py", None)
    compute_logits = pytensor.function(problem.inputs[:1], problem.outputs, mode=mode)
    images = network.data.train_images[:8]
    expected_logits = compute_logits(images)
    weights = [param.get_value() for param in problem.params]
    layer_rescaling.rescale_layers(problem, 64)
    for param, weight, factor in zip(problem.params, weights, [64, 1 / 64, 1], strict=True):
        assert_array_equal(param.get_value(), factor * weight)
    assert_array_equal(compute_logits(images), expected_logits)


def test_quick_measurement(tmp_path, monkeypatch, network, saved_figures):
    monkeypatch.setattr(layer_rescaling, "load", lambda *_, **__: network.data)
    layer_rescaling.run_measurement(tmp_path, quick=True)
    (path,) = layer_rescaling.draw_figures(tmp_path, tmp_path)
    assert path.exists()
    for claim in layer_rescaling.evaluate_rescaling(layer_rescaling.read_table(tmp_path)):
        assert claim.figure_name == path.stem
        assert claim.table.notna().all(axis=None)


@pytest.mark.parametrize(
    ("rescaled_costs", "verdicts"),
    [
        ({"rmsprop": 3, "sgd": 9}, ["holds", "holds", "doesn't hold"]),
        ({"rmsprop": 1.5, "sgd": 1}, ["doesn't hold", "doesn't hold", "holds"]),
    ],
)
def test_verdicts(rescaled_costs, verdicts, runs):
    runs["cost"] = runs["rule"].map(rescaled_costs).where(runs["c"] != 1, 1)
    assert [claim.verdict for claim in layer_rescaling.evaluate_rescaling(runs)] == verdicts


def test_partial_verdict_if_retuning_compensates(runs):
    runs["cost"] = np.where(runs.eval("lr == 0 and c != 1"), 5, 1)
    assert next(layer_rescaling.evaluate_rescaling(runs)).verdict == "holds in part"
