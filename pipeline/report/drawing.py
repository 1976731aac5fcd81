"""What the report's figures share."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from looped_common.plots import as_text, line_style, new_figure
from pipeline.report.arms import Arm
from pipeline.report.caveats import Caveats
from pipeline.report.formats import one_line

_COLOURS = 7
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.5, 1, 1.5)))
_NAME_WIDTH = 34


@dataclass(frozen=True)
class Picture:
    name: str  # of its files
    caption: str
    draw: Callable[[], Figure]  # called as it is saved, so that one figure is in memory at a time


def arm_style(arm: Arm) -> dict[str, Any]:
    """The same in every figure. Dashes tell arms apart once the colours repeat."""
    return line_style(arm.index) | {"linestyle": _DASHES[arm.index // _COLOURS % len(_DASHES)]}


def label(name: str, width: int = _NAME_WIDTH) -> str:
    return as_text(textwrap.fill(one_line(name), width))


def grid(count: int, across: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / across)
    figure, panels = new_figure(math.ceil(count / rows), rows, size)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def arm_legend(
    figure: Figure, arms: Sequence[Arm], caveats: Caveats, extra: Sequence[Artist] = (), **style: Any
) -> None:
    """To the right of the panels, which keep their size."""
    handles = [Line2D([], [], label=label(caveats.label(arm)), **arm_style(arm) | style) for arm in arms]
    legend = figure.legend(
        handles=[*handles, *extra], loc="outside right upper", frameon=False, fontsize=9, handlelength=2.6
    )
    box, (width, height) = legend.get_window_extent(), figure.get_size_inches()
    figure.set_size_inches(width + box.width / figure.dpi, max(height, box.height / figure.dpi + 0.3))
    footnote(figure, caveats.notes)


def footnote(figure: Figure, notes: Sequence[str]) -> None:
    if notes:
        width, height = figure.get_size_inches()
        lines = [line for note in notes for line in textwrap.wrap(one_line(note), int(15 * width))]
        figure.set_size_inches(width, height + 0.16 * len(lines))
        figure.supxlabel(as_text("\n".join(lines)), x=0.01, ha="left", size=8, color="0.3")
