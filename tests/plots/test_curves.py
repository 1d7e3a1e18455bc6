import itertools
import math
from colorsys import rgb_to_hls
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D

from plots.aggregation import build_curves
from plots.curves import build_curves_figure, draw_curves
from plots.labels import resolve_overlaps
from plots.scale import fit_cost_scale
from plots.style import get_line_style

NAN, INF = np.nan, np.inf
EPOCHS = np.arange(1, 101)


def make_run(method, costs, status="ok", **columns):
    """Return the rows of one run, whose last row has `status`."""
    epochs = np.arange(1, len(costs) + 1)
    defaults = {
        "method": method,
        "dropout": "off",
        "seed": 0,
        "epoch": epochs,
        "cost": costs,
        "test_accuracy": 0.9,
        "seconds": 2.0 * epochs,
        "data": "MNIST",
        "status": ["ok"] * (len(costs) - 1) + [status],
    }
    return pd.DataFrame(defaults | columns)


def make_mixed_runs():
    """Return runs that converge, reach 0, overlap, explode, stop, diverge and fail."""
    return [
        make_run("rmsprop", np.geomspace(0.4, 1e-9, 100)),
        make_run("smorms3", np.geomspace(0.3, 1e-9, 100) * (EPOCHS < 80)),
        *(make_run(f"chf[lr={lr}]", 0.3 + lr / EPOCHS) for lr in (0.1, 0.3, 1.0)),
        make_run("adam[lr=0.001,epsilon=0.001]", 0.31 + 1 / EPOCHS),
        make_run("23mem", [1450, *[2.1] * 99]),
        make_run("minimize", [2.3, NAN, 1.5, 1], "stopped"),
        make_run("sgd", [1, 1e30, NAN], "diverged"),
        make_run("my_rules.py:Lion[lr=0.0001]", [NAN], "failed"),
    ]


def make_curves(*runs, y="cost", x="epoch"):
    return build_curves(pd.concat(runs), y, x)


def make_figure(*runs, **options):
    return build_curves_figure(pd.concat(runs), **options)


def list_texts(figure):
    return figure.texts + [text for axes in figure.axes for text in axes.texts]


def join_texts(figure):
    return " ".join(text.get_text() for text in list_texts(figure))


def get_axes_positions(axes, values):
    """Return the y positions of `values`, from 0 at the bottom of `axes` to 1 at the top."""
    axes.get_ylim()  # applies any pending autoscaling
    data_to_axes = axes.transData - axes.transAxes
    return data_to_axes.transform([(1, value) for value in values])[:, 1]


def assert_legible(figure):
    """Assert that each y-axis has two tick labels, and that no text is cut off or overlaps."""
    figure.draw_without_rendering()
    texts = list_texts(figure)
    for axes in figure.axes:
        low, high = axes.get_ylim()
        labels = [text for text in axes.get_yticklabels(which="both") if text.get_text()]
        visible_labels = [text for text in labels if low <= text.get_position()[1] <= high]
        assert len(visible_labels) >= 2
        texts += [axes.yaxis.label, *visible_labels]
    boxes = {text: text.get_window_extent().padded(-1) for text in texts}
    for text, box in boxes.items():
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), text
    for first, second in itertools.combinations(boxes, 2):
        assert not boxes[first].overlaps(boxes[second]), (first, second)


class TestAggregation:
    def test_median_and_range_of_shuffled_rows(self):
        costs_by_seed = enumerate([[1, 4], [2, 9], [7, 5]])
        table = pd.concat(make_run("a", costs, seed=seed) for seed, costs in costs_by_seed)
        (curve,) = make_curves(table.sample(frac=1, random_state=0), x="seconds")
        actual = [array.tolist() for array in (curve.x, curve.low, curve.median, curve.high)]
        assert actual == [[2, 4], [1, 4], [2, 5], [7, 9]]

    @pytest.mark.parametrize("status", ["diverged", "failed"])
    def test_failed_seed_counts_as_worst(self, status):
        good = make_run("a", [1, 1, 1], test_accuracy=0.9)
        bad = make_run("a", [3, 3, 3], seed=1, test_accuracy=0.7)
        failed = make_run("a", [2, NAN], status, seed=2, test_accuracy=[0.8, NAN])
        (curve,) = make_curves(good, bad, failed)
        assert curve.median.tolist() == [2, 3, 3]
        (curve,) = make_curves(good, bad, failed, y="test_accuracy")
        assert curve.median.tolist() == [0.8, 0.7, 0.7]
        (curve,) = make_curves(good, failed, failed.assign(seed=3))
        assert curve.median.tolist() == [2, INF, INF]
        assert curve.low.tolist() == [1, 1, 1]

    def test_stopped_and_unfinished_seeds(self):
        stopped = make_run("a", [4], "stopped", seed=1)
        unfinished = make_run("a", [9], seed=2)
        (curve,) = make_curves(make_run("a", [8, 6, 2]), stopped, unfinished)
        assert curve.median.tolist() == [8, 5, 3]
        assert curve.unfinished_count == 1


class TestScale:
    @pytest.mark.parametrize(
        "costs", [[1450, 2.1, 2], [1, 1e3, 1e30], [1e30, 1e29, 1e28], [1e3] * 3, [1, 1e308, NAN]]
    )
    def test_exclude_exploding_majority(self, costs):
        runs = make_run("a", [2.3, 0.3, 1e-3]), make_run("b", costs), make_run("c", costs)
        scale = fit_cost_scale(make_curves(*runs))
        assert (scale.is_log, scale.low, scale.high) == (True, 1e-3, 2.3)

    def test_include_large_decreasing_costs(self):
        scale = fit_cost_scale(make_curves(make_run("a", [50, 1]), make_run("b", [9000, 8000])))
        assert (scale.low, scale.high) == (1, 9000)

    def test_negative_costs_are_linear(self):
        runs = make_run("a", [2, -1, -3]), make_run("b", [1, -1e20, -INF], "diverged")
        scale = fit_cost_scale(make_curves(*runs))
        assert (scale.is_log, scale.low, scale.high) == (False, -3, 2)

    def test_zero_is_below_log_axis(self):
        (axes,) = make_figure(make_run("a", [1, 1e-9, 0])).axes
        zero, *positive = get_axes_positions(axes, [0, 1e-9, 1e-6, 1e-3, 1])
        assert 0 < zero < positive[0] - 0.05
        assert positive[-1] < 1
        np.testing.assert_allclose(np.diff(positive, 2), 0, atol=1e-12)
        assert 0 in axes.get_yticks()


@pytest.mark.parametrize("x", ["epoch", "seconds"])
@pytest.mark.parametrize("epoch_count", [1, 100])
def test_lines_hold_unmodified_costs(x, epoch_count):
    runs = [run[:epoch_count] for run in make_mixed_runs()]
    axes = make_figure(*runs, x=x).axes[0]
    for line, run in zip(axes.lines, runs, strict=True):
        np.testing.assert_array_equal(line.get_xydata(), run[[x, "cost"]])


def test_labels_follow_user_limits_and_scale():
    figure = make_figure(make_run("a", [2, 1, 0.1]), make_run("b", [2, 1, 0.5]))
    (axes,) = figure.axes

    def get_label_positions():
        figure.draw_without_rendering()
        return [text.get_position()[1] for text in axes.texts]

    line = axes.axhline(0.1)
    assert axes.get_yscale() == "log"
    assert line.get_transform().transform((0, 0.1))[1] == axes.transData.transform((3, 0.1))[1]
    axes.plot([1, 3], [1e-3, 1e-3])
    assert 0 < get_axes_positions(axes, [1e-3])[0] < 0.1
    expected = get_axes_positions(axes, [0.1, 0.5])
    np.testing.assert_allclose(get_label_positions(), expected, atol=0.03)
    axes.set_yscale("linear")
    axes.set_ylim(0, 1)
    np.testing.assert_allclose(get_axes_positions(axes, [0.1, 0.5]), [0.1, 0.5])
    np.testing.assert_allclose(get_label_positions(), [0.1, 0.5], atol=0.03)


def test_rules_and_sources_have_distinct_colors():
    labels = ["rmsprop", "chf", "post.py:CHF", *(f"mine.py:Rule{index}" for index in range(5))]
    runs = [make_run(label, [1, 0.5], source="") for label in labels]
    lines = make_figure(*runs, make_run("chf", [1, 0.4], source="earlier 1")).axes[0].lines
    colors = [to_rgb(line.get_color()) for line in lines]
    assert min(math.dist(*pair) for pair in itertools.combinations(colors, 2)) > 0.25
    assert lines[1].get_color() == get_line_style("chf")["color"]
    assert len({(line.get_marker(), line.get_linestyle()) for line in lines}) == 9


def test_configurations_differ_in_grayscale():
    runs = [make_run(f"{rule}[lr={lr}]", [1, 0.5]) for rule in ("chf", "mine") for lr in range(4)]
    lines = make_figure(*runs).axes[0].lines
    assert len({(line.get_marker(), line.get_markerfacecolor() == "white") for line in lines}) == 8


def test_resolve_overlaps():
    rng = np.random.default_rng(0)
    for count in range(1, 30):
        heights = rng.uniform(0.1, 0.3, count)
        centers = resolve_overlaps(np.sort(rng.beta(0.3, 0.3, count)) * 9, heights, 9)
        edges = np.stack([centers - heights / 2, centers + heights / 2], axis=1).ravel()
        assert (np.diff([0, *edges, 9]) > -1e-9).all()
    assert resolve_overlaps(np.array([1.0, 5.0]), np.ones(2), 9).tolist() == [1, 5]


def test_annotations_of_mixed_runs():
    figure = make_figure(*make_mixed_runs())
    assert_legible(figure)
    for phrase in [
        "Data: MNIST. 1 seed.",
        "23mem rises to 1450",
        "minimize stopped at epoch 4",
        "SGD diverged at epoch 3",
        "Lion[lr=0.0001] failed at epoch 1",
    ]:
        assert phrase in join_texts(figure)
    (axes,) = figure.axes  # chf and adam overlap, but are too far from the best to be magnified
    markers = [artist for artist in figure.artists if isinstance(artist, Line2D)]
    assert sum(len(line.get_xdata()) for line in markers if line.get_marker() in ("x", "|")) == 3
    chf_lines = [line for line in axes.lines if line.get_label().startswith("CHF")]
    hues, lightnesses, _ = np.array([rgb_to_hls(*to_rgb(line.get_color())) for line in chf_lines]).T
    assert np.ptp(hues) < 0.01
    assert np.diff(lightnesses).min() > 0.15
    assert len({(line.get_marker(), line.get_markerfacecolor()) for line in chf_lines}) == 3


@pytest.mark.parametrize(("y", "leaders"), [("cost", "ab"), ("test_accuracy", "de")])
def test_magnify_overlapping_leaders(y, leaders):
    final_values = {"a": 0.01, "b": 0.0106, "c": 0.3, "d": 0.61, "e": 0.62}
    table = pd.concat(make_run(name, end + 0.3 / EPOCHS**2) for name, end in final_values.items())
    table = table.assign(test_accuracy=table["cost"])
    _, magnified = build_curves_figure(table, y).axes
    assert {text.get_text() for text in magnified.texts} == set(leaders)
    assert np.ptp(get_axes_positions(magnified, [final_values[name] for name in leaders])) > 0.05
    assert len(build_curves_figure(table, y, magnify=False).axes) == 1


@pytest.mark.parametrize("final_cost", [0.01, 0.015], ids=["identical", "separate"])
def test_magnify_only_if_forced(final_cost):
    runs = make_run("a", 0.01 + 0.6 / EPOCHS**2), make_run("b", final_cost + 0.6 / EPOCHS**2)
    assert len(make_figure(*runs).axes) == 1
    assert len(make_figure(*runs, magnify=True).axes) == 2


def test_single_epoch_is_legible():
    assert_legible(make_figure(*(run[:1] for run in make_mixed_runs())))


def test_forty_curves_are_legible():
    figure = make_figure(*(make_run(f"m{lr % 3}[lr={lr}]", 0.3 + lr / EPOCHS) for lr in range(40)))
    assert_legible(figure)
    assert all(f"[lr={lr}]" in join_texts(figure) for lr in range(40))


@pytest.mark.parametrize("seed", [*range(10), 25, 136])
def test_random_table_is_legible(seed):
    rng = np.random.default_rng(seed)
    values = [0, 1e-300, 1e-9, 0.3, 0.3, 2.3, 1e30, 1e308, NAN, INF, -INF, -5]
    values = rng.choice(values, rng.integers(1, 6))
    runs = [
        make_run(
            f"m{index}" + "W" * rng.choice([0, 0, 300]),
            rng.choice(values, rng.integers(1, 9)),
            rng.choice(["ok", "ok", "diverged", "stopped", "failed"]),
            test_accuracy=rng.choice([0.1, 1, NAN]),
        )
        for index in range(rng.integers(1, 4))
    ]
    runs += [run[:2].assign(seed=1) for run in runs[::2]]
    y = ["cost", "cost", "test_accuracy"][seed % 3]
    x = ["epoch", "seconds"][seed % 2]
    assert_legible(make_figure(*runs, y=y, x=x))


def test_file_names_and_escaped_text(tmp_path):
    names = ["=$x^$", "_hidden", r"a\$<b>&"]
    runs = [
        make_run(name, [1, 0.5], seed=seed, data="$my$\x07data")
        for name in names
        for seed in (0, 1)
    ]
    paths = draw_curves(pd.concat([*runs, runs[0].assign(dropout="on")]), tmp_path)
    assert [path.name for path in paths] == [
        "cost-vs-epoch.png",
        "cost-vs-epoch.svg",
        "cost-vs-epoch-dropout.png",
        "cost-vs-epoch-dropout.svg",
    ]
    assert set(tmp_path.iterdir()) == set(paths)
    expected = {*names, "Data: $my$ data. Median and range of 2 seeds."}
    assert expected <= set(ElementTree.parse(paths[1]).getroot().itertext())


def test_draw_curves_best(tmp_path):
    runs = [make_run("sgd[lr=0.125]", [2.0, 1.0]), make_run("sgd[lr=0.375]", [2.0, 0.5])]
    _, svg_path = draw_curves(pd.concat(runs), tmp_path, "cost", "epoch", True)
    assert svg_path.name == "cost-vs-epoch.svg"
    text = " ".join(ElementTree.parse(svg_path).getroot().itertext())
    assert "0.375" in text
    assert "0.125" not in text
