"""One look for every picture. Figures are made without pyplot, so no display or global state is involved."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from looped_common.files import atomic_file

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^v"


def new_figure(columns: int = 1, rows: int = 1, size: tuple[float, float] = (5.6, 3.8)) -> tuple[Figure, list[Axes]]:
    """A grid of panels, each `size` inches."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25, linewidth=0.6)
    return figure, panels


def line_style(index: int) -> dict[str, object]:
    """Keyword arguments that tell the `index`th line from 34 others."""
    colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 3.5, "linewidth": 1.5}


def as_text(name: str) -> str:
    """A user's name for something, safe from matplotlib's maths and its hiding of labels that start with `_`."""
    return ("\N{ZERO WIDTH SPACE}" if name.startswith("_") else "") + name.replace("$", r"\$")


def mark_horizon(panel: Axes, x: float, label: str = "K") -> None:
    """Draw the training horizon and shade the extrapolation beyond it. Call it after plotting."""
    left, right = panel.get_xlim()
    panel.axvline(x, color="0.35", linestyle="--", linewidth=0.9)
    panel.axvspan(x, max(right, x), color="0.5", alpha=0.08, linewidth=0)
    panel.annotate(label, (x, 1), xycoords=("data", "axes fraction"), ha="center", va="bottom", color="0.35", size=8)
    panel.set_xlim(left, max(right, x))


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_file(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:], dpi=150)
