"""The axis and caption of a figure of final training costs that are clipped at MAX_COST."""

from matplotlib.axes import Axes

from plots.caption import describe_seeds
from plots.style import escape_text

MAX_COST = 5.0  # costs are clipped here, at about twice chance level
_COST_TICKS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2)


def label_clipped_cost_axis(axes: Axes) -> None:
    """Set the ticks and label of a logarithmic y axis of costs clipped at `MAX_COST`."""
    ticks = [tick for tick in _COST_TICKS if tick > axes.get_ylim()[0]]
    axes.set_yticks([*ticks, MAX_COST], [*map(str, ticks), f"≥ {MAX_COST:g}, or\ndiverged"])
    axes.minorticks_off()
    axes.set_ylabel("Training cost")


def format_cost_caption(epoch: int, data_name: str, seed_count: int) -> str:
    """Return the caption of a figure of median final costs."""
    seeds = describe_seeds([seed_count], "Median")
    return escape_text(f"Cost in epoch {epoch} on {data_name}. {seeds}")
