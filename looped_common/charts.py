"""Drawing a figure with Altair. Each panel has one spec, which the page runs and from which the files are made.

Users' names reach a spec only as data or as literal titles, never inside an expression.
"""

import math
import shutil
import subprocess
import textwrap
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, get_args

from looped_common.files import atomic_file
from looped_common.plots import GREY, SHAPES, Axis, Colours, Figure, Kind, Mark, Panel, Style
from looped_common.progress import warn_once
from looped_common.tables import one_line

PNG_SCALE = 1.5
_FONT = "Liberation Sans, Arial, Helvetica, sans-serif"  # vl-convert brings the first
_CONFIG = {
    "font": _FONT,
    "view": {"stroke": None},
    "axis": {"gridColor": "#ececec", "domainColor": GREY, "tickColor": GREY, "labelFontSize": 11, "labelLimit": 0},
    "title": {"fontSize": 12, "fontWeight": "normal", "anchor": "start", "frame": "group"},
    "legend": {"gradientThickness": 9, "titleOrient": "right", "titleAnchor": "middle", "titleLimit": 0, "offset": 8},
    "style": {"guide-title": {"fontSize": 11.5, "fontWeight": "normal"}},
    "scale": {"invalid": {"fill": {"value": "#f0f0f0"}}},
    "aria": False,
}
_SEEN = "(picked && styles[datum.s].series && styles[datum.s].series != picked ? 0.1 : 1)"
_UNSEEN = "unseen"
_ROW, _LEGEND_WIDTH, _LETTER = 14, 30, 6.3  # pixels, letters, and pixels again

Spec = dict[str, Any]


class Charts:
    """A figure's specs. A mark's row holds its place, and the numbers of its style (`s`) and of its facts (`i`)."""

    def __init__(self, figure: Figure) -> None:
        import altair

        self._alt: Any = altair
        self.figure, self._styles = figure, dict[Style, int]()
        self.facts: list[Any] = []
        self._ticks: list[list[list[str]]] = []  # each axis's labels, in lines
        with altair.utils.schemapi.debug_mode(False):  # validating each part takes longer than drawing it
            self.panels = [self._panel(panel) for panel in figure.panels]
            self._legend = self._draw_legend(figure.legend)

    @property
    def shared(self) -> Spec:
        """What goes at the top of a spec, be it one panel's or the whole figure's."""
        styles = [vars(style) | {"shape": SHAPES[style.shape or "circle"]} for style in self._styles]
        values = {"styles": styles, "ticks": self._ticks, "picked": ""}
        return {"config": _CONFIG, "params": [{"name": name, "value": value} for name, value in values.items()]}

    @cached_property
    def svg(self) -> str:
        import vl_convert

        return vl_convert.vegalite_to_svg(self.whole, allowed_base_urls=[])

    @property
    def whole(self) -> Spec:
        figure, rows = self.figure, math.ceil(len(self.panels) / self.figure.across)
        across = math.ceil(len(self.panels) / rows)
        letters = int(sum(panel.size[0] + 70 for panel in figure.panels[:across]) / _LETTER * 1.2)
        seen = [
            panel | {"layer": [each for each in panel["layer"] if each["mark"].get("description") != _UNSEEN]}
            for panel in self.panels
        ]
        grid: Spec = {"concat": seen, "columns": across, "spacing": 22}
        grid["resolve"] = {"scale": {"fill": "independent"}}
        if figure.title:
            grid["title"] = {"text": _wrap(figure.title, letters), "fontSize": 13, "offset": 12, "frame": "bounds"}
        spec = {"hconcat": [grid, *self._legend], "padding": 10, "background": "white", **self.shared}
        if notes := [line for note in figure.notes for line in _wrap(note, letters)]:
            look = {"orient": "bottom", "fontSize": 10.5, "color": GREY, "offset": 12, "frame": "bounds"}
            spec["title"] = {"text": notes, **look}
        return spec

    def _panel(self, panel: Panel) -> Spec:
        x, y = self._axis(panel.x, "x", panel), self._axis(panel.y, "y", panel)
        spec: Spec = {"layer": self._layers(panel, x, y) or [{"mark": {"type": "point"}, "data": {"values": []}}]}
        spec |= {"width": panel.size[0], "height": panel.size[1]}
        return spec | ({"title": _wrap(panel.title, int(panel.size[0] / _LETTER) + 6)} if panel.title else {})

    def _axis(self, axis: Axis, channel: str, panel: Panel) -> Any:
        scale: Spec = {"type": "log" if axis.is_log else "linear", "nice": False, "reverse": axis.is_reversed}
        scale |= {"domain": list(axis.domain)} if axis.domain else {"padding": 9}
        scale |= {} if axis.is_log else {"zero": False}
        look: Spec = {"grid": not panel.colours, "tickCount": 5, "labelFlush": False, "labelOverlap": True}
        if axis.is_integer:
            places = axis.domain or [mark.place[channel] for mark in panel.marks if channel in mark.place]
            known = [*filter(math.isfinite, places)] or [0]
            whole = range(math.ceil(min(known)), math.floor(max(known)) + 1)
            look |= {"format": "d"} | ({"values": list(whole)} if len(whole) < 8 else {})  # or halves would get ticks
        look |= {"format": axis.format or "~g"} if axis.format or axis.is_log else {}
        if axis.ticks is not None:
            values = list(map(float, axis.ticks))
            labels = [[one_line(line) for line in label.split("\n")] for label in axis.ticks.values()]
            look |= {"values": values, "labelOverlap": channel == "x", "tickCount": len(values)}
            look["labelExpr"] = f"ticks[{len(self._ticks)}][indexof({values}, datum.value)]"
            self._ticks.append(labels)
        title = _wrap(axis.title, int(panel.size[channel == "y"] / _LETTER) + 8) or None
        return getattr(self._alt, channel.upper())(f"{channel}:Q", scale=scale, axis=look | {"title": title})

    def _layers(self, panel: Panel, x: Any, y: Any) -> list[Spec]:
        by_kind = ([mark for mark in panel.marks if mark.kind == kind] for kind in get_args(Kind))
        return [self._layer(panel, marks, x, y) for marks in by_kind if marks]

    def _layer(self, panel: Panel, marks: list[Mark], x: Any, y: Any) -> Spec:
        alt, kind, clip = self._alt, marks[0].kind, bool(panel.y.domain and not panel.colours)

        def styled(**expressions: str) -> Spec:
            return {key: alt.ExprRef(text.replace("$", "styles[datum.s].")) for key, text in expressions.items()}

        chart, ends = alt.Chart(alt.NamedData("rows")), {"x2": "x2:Q", "y2": "y2:Q"}
        stroke = styled(stroke="$colour", strokeWidth="$width", strokeDash="$dash", opacity=f"{_SEEN} * ($fill || 1)")
        tint = styled(fill="$colour", opacity=f"{_SEEN} * $fill")
        match kind:
            case "area":
                chart = chart.mark_rect(**tint, clip=True).encode(x, x2=alt.value("width"))
            case "band":
                chart = chart.mark_area(**tint, clip=clip).encode(x, y, y2="y2:Q", detail="trace:N")
            case "cell":
                up = 0.3 if panel.y.is_reversed else -0.3  # cells overlap a little, or a hairline shows between them
                look = styled(opacity=_SEEN) | {"xOffset": -0.3, "x2Offset": 0.3, "yOffset": -up, "y2Offset": up}
                chart = chart.mark_rect(**look, invalid="show").encode(x, y, self._fill(panel.colours), **ends)
            case "across" | "upright":
                chart = chart.mark_rule(**stroke, clip=True).encode(y if kind == "across" else x)
            case "segment":
                chart = chart.mark_rule(**stroke, clip=clip).encode(x, y, **ends)
            case "line":
                chart = chart.mark_line(**stroke, clip=clip).encode(x, y, detail="trace:N")
            case "point":
                look = styled(shape="$shape", size="pow($size, 2)", stroke="$colour", opacity=_SEEN)
                look |= styled(fill="$is_hollow ? 'transparent' : $colour", strokeWidth="$is_hollow ? 1.2 : 0.5")
                chart = chart.mark_point(**look, clip=clip).encode(x, y)
            case "spot":
                chart = chart.mark_point(opacity=0, description=_UNSEEN).encode(x, y)
            case "text":
                look = styled(fill="$colour", fontSize="$size", dy="datum.dy", align="datum.align || 'center'")
                chart = chart.mark_text(**look).encode(x, y, text="text:N")
        spec = chart.to_dict(validate=False, context={"top_level": False})
        return spec | {"data": {"values": [self._row(mark) for mark in marks]}}

    def _fill(self, colours: Colours | None) -> Any:
        assert colours
        scale: Spec = {"domain": [colours.low, colours.high], "scheme": colours.scheme, "clamp": True, "nice": False}
        scale |= {"type": "log" if colours.is_log else "linear", "reverse": colours.low_is_bright}
        bar = {"title": colours.title, "format": ".3~g", "gradientOpacity": 1}
        bar["gradientLength"] = max(120, 6 * len(colours.title))
        return self._alt.Fill("value:Q", scale=scale, legend=bar)

    def _row(self, mark: Mark) -> Spec:
        row = {key: plain(value, 7) for key, value in mark.place.items()}
        row["s"] = self._styles.setdefault(mark.style, len(self._styles))
        if mark.facts:
            row["i"] = len(self.facts)
            self.facts.append({key: plain(value, 6) for key, value in mark.facts.items() if value is not None})
        return row

    def _draw_legend(self, styles: list[Style]) -> list[Spec]:
        """One for all panels, of which Vega's own could not show every kind of mark."""
        panel, top = Panel(Axis(), Axis()), _ROW / 2
        for style in styles:
            if style.width or style.fill:
                swatch = Style(colour=style.colour, width=10, fill=1.5 * style.fill) if style.fill else style
                panel.segment(swatch, (0, 26), (top, top))
            if style.shape:
                panel.marks.append(Mark("point", style, {"x": 13, "y": top}))
            for line in _wrap(style.label, _LEGEND_WIDTH):
                place = {"x": 32, "y": top, "text": line, "dy": 0, "align": "left"}
                panel.marks.append(Mark("text", Style(colour="black", size=11), place))
                top += _ROW
            top += 3
        x, y = (getattr(self._alt, name)(f"{name.lower()}:Q", scale=None, axis=None) for name in "XY")
        layers = self._layers(panel, x, y)
        return [{"layer": layers, "width": 30, "height": top}] if layers else []


def plain(value: Any, digits: int) -> Any:
    """`value` as JSON can hold it."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if math.isfinite(value) else None
    return one_line(value) if isinstance(value, str) else value


def _wrap(text: str, letters: int) -> list[str]:
    return textwrap.wrap(one_line(text), letters)


def save_figure(figure: Figure, *paths: Path) -> Charts:
    """Each path ends in .png or .pdf."""
    import vl_convert

    svg = (charts := Charts(figure)).svg
    if caution := font_warning(svg):
        warn_once(caution)
    for path in paths:
        with atomic_file(path) as temporary:
            is_png = path.suffix == ".png"
            temporary.write_bytes(vl_convert.svg_to_png(svg, PNG_SCALE) if is_png else vl_convert.svg_to_pdf(svg))
    return charts


def font_warning(text: Iterable[str]) -> str:
    """A warning of the characters that no font has. Empty if figure files can show all of `text`."""
    rare = (char for char in dict.fromkeys(text) if ord(char) > 0x52F and (char.isalpha() or ord(char) >= 0x2600))
    if not (missing := "".join(char for char in rare if not _has_font(char))):
        return ""
    return f"No font here has '{missing}', so figure files show boxes instead; install one, such as fonts-noto-cjk."


@cache
def _has_font(char: str) -> bool:
    command = ["fc-list", f":charset={ord(char):x}"]
    return bool(shutil.which("fc-list") and subprocess.run(command, capture_output=True, check=False).stdout)
