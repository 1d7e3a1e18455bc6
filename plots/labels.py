"""The labels beside a panel, each as close to the end of its curve as the others allow."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from plots.scale import MAX_MAGNITUDE
from plots.style import LineStyle, escape_text

GRAY = "#555555"
# Lengths in inches. From left to right, a label has a leader line, a legend handle and text.
_NAME_HEIGHT, _NOTE_HEIGHT, _LABEL_GAP = 0.155, 0.135, 0.045
_LEADER_WIDTH, _HANDLE_WIDTH, _TEXT_PADDING = 0.26, 0.36, 0.06


class _TextLine(NamedTuple):
    text: str
    font_size: int
    height: float
    color: str


@dataclass(frozen=True)
class Label:
    """A curve's name, the notes below it and its line style. Sizes are in inches."""

    name: str
    notes: list[str]
    style: LineStyle

    @property
    def lines(self) -> list[_TextLine]:
        lines = [_TextLine(text, 9, _NAME_HEIGHT, "black") for text in wrap_text(self.name, 30)]
        for note in self.notes:
            lines += [_TextLine(text, 8, _NOTE_HEIGHT, GRAY) for text in wrap_text(note, 36)]
        return lines

    @property
    def height(self) -> float:
        return _LABEL_GAP + sum(line.height for line in self.lines)

    @property
    def width(self) -> float:
        text_width = max(measure_text_width(line.text, line.font_size) for line in self.lines)
        return _LEADER_WIDTH + _HANDLE_WIDTH + _TEXT_PADDING + text_width


def measure_text_width(text: str, font_size: float) -> float:
    """Return the width of `text` in inches, with a margin of 3%."""
    font = FontProperties(size=font_size)
    points, _, _ = text_to_path.get_text_width_height_descent(text, font, ismath=False)
    return 1.03 * points / 72


def wrap_text(text: str, width: int) -> list[str]:
    """Split `text` into lines of `width` characters, eliding the middle of a very long text.

    Where possible, lines break after a space, comma or slash, or before a bracket.
    """
    text = re.sub(r"[\s\x00-\x1f]+", " ", text)
    if len(text) > 6 * width:
        text = f"{text[: 3 * width]}…{text[-2 * width :]}"
    lines = [""]
    for word in re.split(r"(?<=[ ,/])|(?=\[)", text):
        if len((lines[-1] + word).rstrip()) <= width:
            lines[-1] += word
        else:
            lines += textwrap.wrap(word, width, drop_whitespace=False)
    return [line.strip() for line in lines if line.strip()] or [" "]


def resolve_overlaps(centers: np.ndarray, heights: np.ndarray, limit: float) -> np.ndarray:
    """Move the ascending `centers` so that boxes of `heights` fit in [0, limit] without overlap."""
    stacked = np.cumsum(heights) - heights / 2
    offsets = centers - stacked
    pushed_up = np.maximum.accumulate(offsets)
    pushed_down = np.minimum.accumulate(offsets[::-1])[::-1]
    return stacked + np.clip((pushed_up + pushed_down) / 2, 0, limit - heights.sum())


def convert_to_axes_coordinates(
    axes: Axes, x: np.ndarray, y: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Map data coordinates to fractions of the current view limits.

    Unlike with `axes.transData`, a non-finite `y` does not affect the result for `x`.
    """
    fractions = []
    for axis, values in (axes.xaxis, x), (axes.yaxis, np.broadcast_to(y, np.shape(x))):
        transform = axis.get_transform().transform
        with np.errstate(all="ignore"):
            start, end = transform(np.array(axis.get_view_interval()))
            positions = transform(np.clip(values, -MAX_MAGNITUDE, MAX_MAGNITUDE))
            fractions.append((positions - start) / (end - start))
    return fractions[0], fractions[1]


class _CallbackArtist(Artist):
    """An invisible artist that is drawn first, and calls `callback`."""

    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callback = callback
        self.set(zorder=-np.inf, in_layout=False)

    def draw(self, renderer: RendererBase) -> None:
        self._callback()


def call_before_draw(axes: Axes, callback: Callable[[], None]) -> None:
    """Call `callback` before every draw, so that it can follow the user's limits and scale."""
    axes.figure.add_artist(_CallbackArtist(callback))


class LabelColumn:
    """The labels to the right of `axes`, each with a leader line to the end of its curve.

    `endpoints` are in data coordinates. A label whose x is NaN gets no leader line.
    """

    def __init__(
        self, axes: Axes, labels: list[Label], endpoints: list[tuple[float, float]]
    ) -> None:
        self._axes = axes
        self._labels = labels
        self._endpoints = np.reshape(endpoints, (-1, 2))
        self._leaders = [
            Line2D([], [], color=label.style["color"], linewidth=0.5, alpha=0.6) for label in labels
        ]
        self._handles = [Line2D([], [], **label.style) for label in labels]
        for handle in self._handles:
            handle.set_markevery([1])
        for line in *self._leaders, *self._handles:
            line.set(transform=axes.transAxes, clip_on=False)
            axes.figure.add_artist(line)
        self._texts = [
            [
                axes.text(1, 0, escape_text(text), size=size, color=color, transform=axes.transAxes)
                for text, size, _, color in label.lines
            ]
            for label in labels
        ]

    def update_positions(self) -> None:
        """Lay out the labels for the current size, limits and scale of the axes."""
        width, height = np.divide(self._axes.bbox.size, self._axes.figure.dpi)
        x, y = convert_to_axes_coordinates(self._axes, *self._endpoints.T)
        has_leader = (y >= 0) & (y <= 1) & (x > 0.9) & (x <= 1)
        y = np.clip(np.nan_to_num(y), 0, 1)
        order = sorted(range(len(y)), key=lambda index: (y[index], -index))
        heights = np.array([self._labels[index].height for index in order])
        # Align a label's first line with the curve, rather than its center.
        offsets = (heights - _LABEL_GAP - _NAME_HEIGHT) / 2
        anchors = resolve_overlaps(y[order] * height - offsets, heights, height + 0.1) + offsets
        handle_x = 1 + (_LEADER_WIDTH + _HANDLE_WIDTH * np.array([0, 0.5, 1])) / width
        text_x = handle_x[-1] + _TEXT_PADDING / width
        for index, anchor in zip(order, anchors, strict=True):
            self._leaders[index].set_data(
                [x[index], 1, handle_x[0] - 0.03 / width], [y[index], y[index], anchor / height]
            )
            self._leaders[index].set_visible(has_leader[index])
            self._handles[index].set_data(handle_x, [anchor / height] * 3)
            top = anchor + _NAME_HEIGHT / 2
            for text, line in zip(self._texts[index], self._labels[index].lines, strict=True):
                text.set_position((text_x, (top - 0.75 * line.height) / height))
                top -= line.height
