import pytest

from reproductions.experiments import optimizer_comparison

RUN = {"seed": [0], "status": ["ok"]}


@pytest.mark.parametrize(
    ("rmsprop_costs", "verdict"),
    [
        ({"off": 0.1, "on": 0.1}, "holds"),
        ({"off": 2, "on": 0.1}, "holds in part"),
        ({"off": 2, "on": 2}, "doesn't hold"),
    ],
)
def test_compare_with_best_method(rmsprop_costs, verdict, product_table):
    table = product_table(
        method=["rmsprop", "chf", "23mem"], dropout=["off", "on"], epoch=[1, 2], **RUN
    )
    other_costs = table["method"].map({"chf": 3, "23mem": 1})
    table["cost"] = other_costs.fillna(table["dropout"].map(rmsprop_costs))
    assert optimizer_comparison.evaluate_post_methods(table).verdict == verdict


@pytest.mark.parametrize(("min_cost", "verdict"), [(9e-5, "holds"), (2e-4, "doesn't hold")])
def test_long_run_uses_minimum_cost(min_cost, verdict, product_table):
    table = product_table(
        method=["rmsprop", "chf", "minimize"], dropout=["off"], epoch=[1, 2, 10], **RUN
    )
    table["cost"] = [1e-5, 1e-7, 1e-9] + [1, min_cost, 1] * 2
    assert optimizer_comparison.evaluate_long_runs(table).verdict == verdict


@pytest.mark.parametrize(
    ("hf_costs", "verdict"), [([0.6, 0.3], "holds"), ([0.4, 0.1], "doesn't hold")]
)
def test_wall_time_ends_with_faster_run(hf_costs, verdict, product_table):
    table = product_table(method=["rmsprop", "hf"], epoch=[1, 2, 3], **RUN)
    table["seconds"] = [1, 2, 4, 2, 4, 8]
    table["cost"] = [0.9, 0.5, 0.2, *hf_costs, 1e-9]
    assert optimizer_comparison.evaluate_wall_time(table).verdict == verdict
