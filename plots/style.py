"""Line styles, Matplotlib settings and file output shared by all figures."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.typing import LineStyleType

from plots.names import get_rule_name

type LineStyle = dict[str, Any]  # keyword arguments of `Axes.plot`
type BaseStyle = tuple[str, LineStyleType, str]  # color, dash pattern and marker

# The colors are from Okabe and Ito and from Paul Tol, and are safe for color-blind readers.
# The dash patterns and markers distinguish the methods in grayscale.
LINE_STYLES: dict[str, BaseStyle] = {
    "rmsprop": ("#0072B2", "-", "o"),
    "chf": ("#D55E00", "-", "s"),
    "chf2": ("#B2182B", (0, (2.5, 1)), "d"),
    "23mem": ("#009E73", (0, (5, 1.5)), "^"),
    "minimize": ("#000000", (0, (1, 1)), "D"),
    "adam": ("#CC79A7", (0, (4, 1.2, 1, 1.2)), "v"),
    "adamw": ("#AA3377", (0, (7, 2)), "o"),
    "smorms3": ("#E69F00", (0, (2.5, 1)), "P"),
    "sgd": ("#777777", (0, (7, 2)), "<"),
    "hf": ("#882255", (0, (4, 1, 1, 1, 1, 1)), "*"),
    "vsgd": ("#56B4E9", (0, (7, 1.2, 1, 1.2)), "h"),
    "nofuss": ("#117733", "-", "X"),
    "muon": ("#8C510A", (0, (5, 1.5)), "p"),
    "schedulefree": ("#6A3D9A", (0, (2.5, 1)), ">"),
    "prodigy": ("#666600", (0, (1, 1)), "d"),
    "relaxed": ("#999933", (0, (1, 1)), "o"),
    "gumbel": ("#AA4499", (0, (4, 1.2, 1, 1.2)), "^"),
    "ste": ("#44AA99", (0, (5, 1.5)), "s"),
    "bop": ("#332288", "-", "D"),
}
_VARIANT_MARKERS = "os^Dv*P<>"
_VARIANT_DASHES = [(3, 1.5), (1, 1.2), (6, 1.5, 1, 1.5), (8, 2)]

_RC_PARAMS: Any = {
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.6,
    "axes.axisbelow": True,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "symbolic-descent",
    "pdf.fonttype": 42,
}
_is_pdf_enabled = ContextVar("is_pdf_enabled", default=False)


def get_line_style(method: str, variant: int = 0) -> LineStyle:
    """Return the style of a built-in `method`, ignoring its `[hyperparameters]`."""
    return build_line_style(LINE_STYLES.get(get_rule_name(method), LINE_STYLES["sgd"]), variant)


def build_line_style(base: BaseStyle, variant: int) -> LineStyle:
    """Return `base` as keyword arguments. A positive `variant` changes its dashes and marker."""
    color, dashes, marker = base
    if not variant:
        return {"color": color, "linestyle": dashes, "marker": marker}
    return {
        "color": color,
        "linestyle": (0, _VARIANT_DASHES[(variant - 1) % len(_VARIANT_DASHES)]),
        "marker": _VARIANT_MARKERS[(variant - 1) % len(_VARIANT_MARKERS)],
        "markerfacecolor": "white",
    }


def escape_text(text: str) -> str:
    """Escape mathtext delimiters, and replace the control characters that would corrupt an SVG."""
    printable = "".join(char if char.isprintable() or char == "\n" else " " for char in text)
    return printable.replace("$", r"\$")


class _NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot has not been initialized."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=100)
        return image.getvalue()


@contextmanager
def create_figure(size: tuple[float, float], layout: str = "constrained") -> Iterator[Figure]:
    """Yield a new figure of `size` inches, with the project's rcParams in effect."""
    with matplotlib.rc_context(_RC_PARAMS):
        # Matplotlib accepts the layout "none", which its type stubs omit.
        yield _NotebookFigure(figsize=size, layout=layout)  # type: ignore[arg-type]


@contextmanager
def figure(stem: Path, size: tuple[float, float] = (8.0, 4.8)) -> Iterator[Figure]:
    """Yield a new figure of `size` inches, and pass it to `save_figure` on exit."""
    with create_figure(size) as new_figure:
        yield new_figure
    save_figure(new_figure, stem)


@contextmanager
def enable_pdf_output(is_enabled: bool) -> Iterator[None]:
    """Set whether `save_figure` also writes a PDF within this context."""
    with _is_pdf_enabled.set(is_enabled):
        yield


def save_figure(figure: Figure, stem: Path) -> None:
    """Write `stem`.png, `stem`.svg and, if enabled, `stem`.pdf. This freezes the layout."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(_RC_PARAMS):
        _save_atomically(figure, Path(f"{stem}.png"), {}, dpi=150)
        figure.set_layout_engine(None)  # reuse the PNG's layout, which is slow to compute
        _save_atomically(figure, Path(f"{stem}.svg"), {"Date": None})
        if _is_pdf_enabled.get():
            _save_atomically(figure, Path(f"{stem}.pdf"), {"CreationDate": None})


def _save_atomically(
    figure: Figure, path: Path, metadata: dict[str, None], dpi: int | None = None
) -> None:
    """Save through a temporary file, so that a full disk or Ctrl-C leaves `path` intact."""
    temporary_path = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        figure.savefig(temporary_path, metadata=metadata | {"Creator": "symbolic-descent"}, dpi=dpi)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
