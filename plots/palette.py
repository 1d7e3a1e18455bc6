"""Line styles that distinguish the curves of one figure, in color and in grayscale.

Matplotlib's color cycles can't be used here: the built-in rules have fixed colors, and a cycle
would give a user's rule a color close to one of those.
"""

import colorsys
import itertools
import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex, to_rgb
from matplotlib.typing import LineStyleType

from plots.aggregation import CurveId
from plots.names import get_rule_name
from plots.style import LINE_STYLES, BaseStyle, LineStyle, build_line_style

# For rules that aren't in LINE_STYLES, in order of preference. All are dark enough for thin lines.
_FALLBACK_COLORS = [
    *("#0072B2", "#D55E00", "#009E73", "#AA3377", "#332288", "#E69F00"),
    *("#8C510A", "#56B4E9", "#666600", "#B2182B", "#555555"),
    *(to_hex(colormaps["tab20b"](index)) for index in range(20)),
]
_FALLBACK_DASHES: list[LineStyleType] = [
    "-",
    (0, (5, 1.5)),
    (0, (1, 1)),
    (0, (4, 1.2, 1, 1.2)),
    (0, (2.5, 1)),
]
_FALLBACK_MARKERS = "pD^Xv*h><"
_SUFFICIENT_RGB_DISTANCE = 0.35


def assign_base_styles(rules: Sequence[CurveId]) -> dict[CurveId, BaseStyle]:
    """Return a distinct style for each combination of rule, source and data."""
    base_styles: dict[CurveId, BaseStyle] = {}
    for rule in rules:
        builtin_style = LINE_STYLES.get(rule[0])
        if builtin_style and builtin_style not in base_styles.values():
            base_styles[rule] = builtin_style
    for index, rule in enumerate([rule for rule in rules if rule not in base_styles]):
        color = _choose_distinct_color([color for color, _, _ in base_styles.values()])
        dashes = _FALLBACK_DASHES[len(base_styles) % len(_FALLBACK_DASHES)]
        base_styles[rule] = color, dashes, _FALLBACK_MARKERS[index % len(_FALLBACK_MARKERS)]
    return base_styles


def assign_line_styles(
    curve_ids: Sequence[CurveId], rules: Sequence[CurveId] = ()
) -> list[LineStyle]:
    """Return a distinct style for each curve: a shade of the color of its rule.

    Colors are assigned to `rules` first, so that a rule keeps its color in any subset of them.
    """
    curves_by_rule: dict[CurveId, list[CurveId]] = {}
    for label, source, data in curve_ids:
        rule = get_rule_name(label), source, data
        curves_by_rule.setdefault(rule, []).append((label, source, data))

    base_styles = assign_base_styles(list(dict.fromkeys([*rules, *curves_by_rule])))
    styles = {}
    variants = itertools.count(1)  # shared by all rules, whose shades coincide in grayscale
    for rule, members in curves_by_rule.items():
        color, dashes, marker = base_styles[rule]
        for index, shade in enumerate(_create_shades(color, len(members))):
            variant = next(variants) if index else 0
            styles[members[index]] = build_line_style((shade, dashes, marker), variant)
    return [styles[curve_id] for curve_id in curve_ids]


def _choose_distinct_color(used_colors: list[str]) -> str:
    """Return the first fallback color that is far from all `used_colors`, or else the farthest."""

    def compute_distance(color: str) -> float:
        """Return the distance to the nearest used color, as given or at equal lightness."""
        distances = [math.dist(to_rgb(color), to_rgb(used)) for used in used_colors]
        shade = _set_lightness(color, 0.4)
        distances += [math.dist(shade, _set_lightness(used, 0.4)) for used in used_colors]
        return min([*distances, _SUFFICIENT_RGB_DISTANCE])

    return max(_FALLBACK_COLORS, key=compute_distance)


def _create_shades(color: str, count: int) -> list[str]:
    """Return `count` shades of `color`, dark to light. One or two shades start with `color`."""
    if count == 1:
        return [color]
    _, lightness, _ = colorsys.rgb_to_hls(*to_rgb(color))
    if count == 2:
        levels = [lightness, lightness + 0.25 if lightness < 0.4 else lightness - 0.2]
    else:
        levels = np.linspace(min(lightness, 0.2), 0.66, count).tolist()
    return [to_hex(_set_lightness(color, level)) for level in levels]


def _set_lightness(color: str, lightness: float) -> tuple[float, float, float]:
    hue, _, saturation = colorsys.rgb_to_hls(*to_rgb(color))
    return colorsys.hls_to_rgb(hue, lightness, saturation)
