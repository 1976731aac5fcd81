"""What a figure shows, as plain data. `charts` draws it, for the report's page and for a PNG or a PDF alike."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = BLUE, ORANGE, *_ = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#595959"
# SVG paths within ±1, so that a chart and the page's legend can both draw them.
SHAPES = {
    "circle": "M1,0A1,1 0 1,1 -1,0A1,1 0 1,1 1,0Z",
    "square": "M-.9,-.9H.9V.9H-.9Z",
    "diamond": "M0,-1.2L1.2,0L0,1.2L-1.2,0Z",
    "up": "M0,-1.2L1.1,.9H-1.1Z",
    "down": "M0,1.2L1.1,-.9H-1.1Z",
    "star": "M0,-1L.24,-.32L.95,-.31L.38,.12L.59,.81L0,.4L-.59,.81L-.38,.12L-.95,-.31L-.24,-.32Z",
    "tick": "M0,-1V1",
    "cross": "M-1,-1L1,1M-1,1L1,-1",
}
DASHED, DOTTED, DASH_DOTTED = (5, 3), (1.5, 2.5), (7, 2.5, 1.5, 2.5)

Facts = Mapping[str, Any]  # what a mark stands for. They are its tooltip, and its row in the figure's numbers


@dataclass(frozen=True)
class Style:
    label: str = ""  # in the legend
    colour: str = GREY
    shape: str | None = None  # of each point
    size: float = 6  # pixels across a point
    is_hollow: bool = False
    dash: tuple[float, ...] = ()
    width: float = 1.7  # of the line; 0 for none
    fill: float = 0  # the opacity of an area
    series: str = ""  # a click on this name in a legend picks out all its marks, in every figure
    is_key: bool = False  # the label names a kind of mark, which many series may have
    keeps_colour: bool = False  # in the legend, where such a key is otherwise grey

    def key(self, label: str, **changes: Any) -> "Style":
        """Another kind of mark of the same series."""
        return Style(label, self.colour, series=self.series, is_key=True, **changes)


def series_style(index: int, name: str) -> Style:
    """Dashes tell series apart once the colours repeat."""
    dash = ((), DASHED, DOTTED, DASH_DOTTED)[index // len(COLOURS) % 4]
    return Style(name, COLOURS[index % len(COLOURS)], [*SHAPES][index % 5], dash=dash, series=name)


class Point(NamedTuple):
    x: float
    y: float
    facts: Facts | None = None
    low: float | None = None  # of a band around the line
    high: float | None = None


class Cell(NamedTuple):
    across: tuple[float, float]
    up: tuple[float, float]
    value: float | None
    facts: Facts
    lines: Sequence[str] = ()  # written in it


@dataclass(frozen=True)
class Colours:
    title: str
    low: float
    high: float
    scheme: Literal["viridis", "blues"] = "viridis"
    is_log: bool = False
    low_is_bright: bool = False

    def is_dark(self, value: float | None) -> bool:
        if value is None or not math.isfinite(value):
            return False
        low, high, at = (
            math.log(max(each, self.low)) if self.is_log else each for each in (self.low, self.high, value)
        )
        share = (at - low) / (high - low or 1)
        return share > 0.55 if self.scheme == "blues" else abs(self.low_is_bright - min(share, 1)) < 0.6


@dataclass
class Axis:
    title: str = ""
    domain: tuple[float, float] | None = None  # by default, that of the marks
    is_log: bool = False
    is_integer: bool = False
    is_reversed: bool = False
    ticks: Mapping[float, str] | None = None
    format: str | None = None  # as in d3, such as ~s for 1.5M


# From the back to the front. A spot is unseen, and only answers the pointer.
Kind = Literal["area", "band", "cell", "across", "upright", "segment", "line", "point", "spot", "text"]


class Mark(NamedTuple):
    kind: Kind
    style: Style
    place: dict[str, Any]  # x, y, x2, y2, and what else its kind needs
    facts: Facts | None = None


@dataclass
class Panel:
    x: Axis
    y: Axis
    title: str = ""
    size: tuple[int, int] = (330, 240)  # in pixels, within the axes. The page fits the width to the window
    colours: Colours | None = None
    marks: list[Mark] = field(default_factory=list)

    def line(self, style: Style, points: Iterable[Point], band: str = "") -> None:
        """`band` is the legend's name for what lies between each point's `low` and `high`."""
        points, trace = list(points), len(self.marks)
        tint = style.key(band, width=0, fill=0.17)
        for x, y, facts, low, high in points:
            if low is not None and high is not None and len(points) > 1:
                self.marks.append(Mark("band", tint, {"x": x, "y": low, "y2": high, "trace": trace}))
            elif low is not None and high is not None:
                self.segment(style.key(band, width=6, fill=0.3), (x, x), (low, high))
            if style.width:
                self.marks.append(Mark("line", style, {"x": x, "y": y, "trace": trace}))
            if facts or style.shape:
                self.marks.append(Mark("point" if style.shape else "spot", style, {"x": x, "y": y}, facts))

    def segment(self, style: Style, x: tuple[float, float], y: tuple[float, float]) -> None:
        self.marks.append(Mark("segment", style, {"x": x[0], "x2": x[1], "y": y[0], "y2": y[1]}))

    def level(self, style: Style, y: float, facts: Facts | None = None) -> None:
        self.marks.append(Mark("across", style, {"y": y}, facts))

    def upright(self, style: Style, x: float) -> None:
        self.marks.append(Mark("upright", style, {"x": x}))

    def horizon(self, x: float, label: str = "K, as trained", beyond: str = "beyond K") -> None:
        """The training horizon, and a shade over the extrapolation beyond it."""
        self.upright(Style(label, dash=DASHED, width=1), x)
        self.marks.append(Mark("area", Style(beyond, width=0, fill=0.07), {"x": x}))

    def text(self, x: float, y: float, text: str, colour: str = "black", below: float = 0, size: int = 10) -> None:
        self.marks.append(Mark("text", Style(colour=colour, size=size), {"x": x, "y": y, "text": text, "dy": below}))

    def cells(self, cells: Iterable[Cell], colours: Colours) -> None:
        self.colours = colours
        for across, up, value, facts, lines in cells:
            place = {"x": across[0], "x2": across[1], "y": up[0], "y2": up[1], "value": value}
            self.marks.append(Mark("cell", Style(series=facts.get("arm", "")), place, facts))
            for row, line in enumerate(lines):
                colour, below = "white" if colours.is_dark(value) else "black", 11.5 * (row - (len(lines) - 1) / 2)
                self.text(sum(across) / 2, sum(up) / 2, line, colour, below, 9 if row else 10)

    def take_log_if_spread(self, ratio: float) -> None:
        """Make the upright axis logarithmic if its largest value is over `ratio` times its least."""
        values = [y for mark in self.marks if (y := mark.place.get("y")) is not None and math.isfinite(y)]
        self.y.is_log = 0 < ratio * min(values, default=0) < max(values, default=0)


def around(centre: float) -> tuple[float, float]:
    return centre - 0.5, centre + 0.5


@dataclass
class Figure:
    panels: list[Panel]
    across: int = 2
    title: str = ""
    notes: list[str] = field(default_factory=list)  # they go inside it, as it may be shared alone

    @property
    def legend(self) -> list[Style]:
        """The series, and then a key to the other marks. A key that several series share is grey."""
        styles = [mark.style for panel in self.panels for mark in panel.marks if mark.style.label]
        named = {each.label: each for each in styles if each.series and not each.is_key}
        keys = {each.label: each for each in styles if each.label not in named}
        plain = [
            replace(s, colour=GREY if s.series and not s.keeps_colour else s.colour, series="") for s in keys.values()
        ]
        return [*named.values(), *plain]

    @property
    def numbers(self) -> list[dict[str, Any]]:
        """A row for each mark, all with the same columns."""
        marks = (mark for panel in self.panels for mark in panel.marks)
        rows = list({repr(mark.facts): mark.facts for mark in marks if mark.facts}.values())
        columns = dict.fromkeys(key for row in rows for key in row)
        return [{key: row.get(key) for key in columns} for row in rows]
