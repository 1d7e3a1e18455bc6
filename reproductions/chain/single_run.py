"""One run of `descent parity`: its terminal rows, the image of them, and suggested options."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console

from reproductions.chain.batch import RunBatch
from reproductions.chain.settings import DEFAULTS, Settings, estimate_tau_range
lazy from plots.parity import draw_variables

_MAX_IMAGE_SIZE = 1024  # rows and columns
_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = " .:-=+*%#"
_NON_TERMINAL_WIDTH = 128  # blocks in a row


class Frame(NamedTuple):
    """A run at one epoch."""

    epoch: int
    cost: float
    p_correct: np.ndarray  # each variable's probability of having its value in the solution


def generate_frames(batch: RunBatch, settings: Settings, interval: int | None) -> Iterator[Frame]:
    """Train a batch of one run, and yield its first and last epochs and one every `interval`."""
    while True:
        observation = batch.observe()
        epoch = int(observation.epochs[0])
        (probabilities,) = observation.probabilities
        p_correct = np.where(batch.solutions[0], probabilities, 1 - probabilities)
        yield Frame(epoch, float(observation.costs[0]), np.nan_to_num(p_correct))
        if observation.is_solved[0] or observation.is_diverged[0] or epoch == settings.max_epochs:
            return
        epoch_count = interval or _get_default_interval(epoch, settings.k)
        batch.advance(min(epoch_count, settings.max_epochs - epoch))


def _get_default_interval(epoch: int, k: int) -> int:
    """Return 1 until `epoch` or `k` reaches 5,000, then 10 until 50,000, and so on."""
    return 10 ** (len(str(max(epoch, k) // 500)) - 1)


def _downsample(values: np.ndarray, max_count: int) -> np.ndarray:
    """Average `values` over at most `max_count` contiguous bins."""
    if len(values) <= max_count:
        return values
    edges = np.arange(max_count + 1) * len(values) // max_count
    return np.add.reduceat(values, edges[:-1], dtype="float64") / np.diff(edges)


class FrameFormatter:
    """Formats a frame's first `variable_count` variables as blocks that fit `console`."""

    def __init__(self, variable_count: int | None, max_epochs: int, console: Console) -> None:
        self._variable_count = variable_count
        self._epoch_digits = len(str(max_epochs))
        self._blocks = np.array(list(_ASCII_BLOCKS if console.options.ascii_only else _BLOCKS))
        if console.is_terminal:
            self._width = max(1, console.width - 1 - len(self._format_status(0, 0.0)))
        else:
            self._width = variable_count or _NON_TERMINAL_WIDTH

    def format_row(self, frame: Frame) -> str:
        p_correct = _downsample(frame.p_correct[: self._variable_count], self._width)
        # The blank and the full block are reserved for probabilities of exactly 0 and 1.
        levels = np.ceil(7 * p_correct).astype(int) + (p_correct >= 1)
        row = "".join(self._blocks[levels]) + self._format_status(frame.epoch, frame.cost)
        return row.rstrip()

    def _format_status(self, epoch: int, cost: float) -> str:
        return f" epoch {epoch:>{self._epoch_digits}} loss {cost:<10.4g}"


class FrameRecorder:
    """Records an image of the variables that is downsampled as it grows."""

    def __init__(self) -> None:
        self.image_rows: dict[int, np.ndarray] = {}  # by epoch
        self._min_interval = 1

    def add_frame(self, frame: Frame) -> None:
        epochs = list(self.image_rows)
        if len(epochs) > 1 and epochs[-1] - epochs[-2] < self._min_interval:
            del self.image_rows[epochs[-1]]  # it was kept only in case it was the last frame
        elif len(epochs) == _MAX_IMAGE_SIZE:
            self.image_rows = {epoch: self.image_rows[epoch] for epoch in epochs[::2]}
            self._min_interval = 2 * frame.epoch // _MAX_IMAGE_SIZE
        row = _downsample(frame.p_correct, _MAX_IMAGE_SIZE)
        self.image_rows[frame.epoch] = row.astype("float32")

    def draw_image(self, k: int, title: str, directory: Path) -> list[Path]:
        """Write parity-variables.png and its SVG to `directory`, and return the former's path."""
        epochs, rows = np.array([*self.image_rows]), np.array([*self.image_rows.values()])
        draw_variables(epochs, rows, k, title, directory / "parity-variables")
        return [directory / "parity-variables.png"]


def suggest_options(settings: Settings, program_name: str) -> str:
    """Return advice on the command options to change after an unsolved run with `settings`."""
    if program_name != "chain" or settings.method not in DEFAULTS:
        return "Try other hyperparameters, another --seed or a larger --n_epochs."
    if settings.method != "bop":
        return (
            f"The method {settings.method} often fails to solve all but short chains: "
            "try --method bop, or else another --seed or a larger --n_epochs."
        )
    k, tau, gamma, epsilon = settings.k, settings.tau, settings.gamma, settings.epsilon
    assert tau is not None and gamma is not None and epsilon is not None
    options = []
    low, high = estimate_tau_range(k, gamma, epsilon)
    if low > high / 10 or epsilon > 1e-5:  # the range is narrow, or the estimate is invalid
        defaults = DEFAULTS["bop"]
        for name in "gamma", "epsilon":
            if getattr(settings, name) != defaults[name]:
                options.append(f"--{name} {defaults[name]}")
        gamma, epsilon = defaults["gamma"], defaults["epsilon"]
        low, high = estimate_tau_range(k, gamma, epsilon)
    if not low < tau < 0.99 * high:
        suggested_tau = float(f"{math.sqrt(low * high):.0e}")
        options.append(f"--tau {suggested_tau:g}")
    if settings.max_epochs < k + 100 or not options:
        options.append(f"--n_epochs {4 * max(k + 100, settings.max_epochs)}")
    return (
        f"Try {' '.join(options)}. With gamma {gamma} and epsilon {epsilon:g}, "
        f"this chain needs a tau from about {low:.2g} to below {high:.3g}, "
        f"and up to about {k:,} epochs."
    )
