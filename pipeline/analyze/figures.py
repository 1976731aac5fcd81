"""The pictures of one analysis, or of several overlaid."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from looped_common.plots import DASHED, ORANGE, Axis, Cell, Colours, Figure, Panel, Point, Style, around, series_style
from pipeline.analyze.analysis import Analysis, Estimate, ExecutedBlocks, describe_lags, differences, open_analyses

FIGURES = ("geometry", "interaction", "lags", "pairings")
_MOST_LABELLED_LAYERS = 6
_DECADES_SHOWN = 4
_MATRIX = (280, 280)

Styles = Mapping[str, Style]


def overlay_figures(
    folders: Mapping[str, Path], lags: Sequence[int] | None = None, styles: Styles | None = None
) -> dict[str, Figure]:
    """Overlay analysis folders under the given names. The first is the baseline of the relative differences.

    The keys are among `FIGURES`; a picture for which no model has any pair is left out.
    """
    return draw(open_analyses(folders, lags), styles)


def draw(analyses: Mapping[str, Analysis], styles: Styles | None = None) -> dict[str, Figure]:
    styles = styles or {name: series_style(index, name) for index, name in enumerate(analyses)}
    figures = (_geometry(analyses, styles), _interaction(analyses), _lags(analyses, styles), _pairings(analyses))
    counts = " or ".join(map(str, sorted({analysis.record["sequences"] for analysis in analyses.values()})))
    found = {name: figure for name, figure in zip(FIGURES, figures, strict=True) if figure is not None}
    for figure in found.values():
        figure.notes.append(f"Measured on {counts} validation sequences.")
    return found


def _geometry(analyses: Mapping[str, Analysis], styles: Styles) -> Figure:
    unit = "units of π" if next(iter(analyses.values())).settings.angle_unit == "pi" else "radians"
    titles = {
        "angular_distance": f"Angle from the last state ({unit})",
        "relative_update": "Update, over the last state's norm",
        "normalized_variance": "Variance, over that at K",
        "val_loss": "Loss on these sequences (nats)",
    }
    panels = {
        column: Panel(Axis("Loop", is_integer=True), Axis(title), size=(330, 210)) for column, title in titles.items()
    }
    for name, analysis in analyses.items():
        for column, draws in analysis.geometry().items():
            loops = range(1, analysis.blocks.loops + 1)
            _curve(panels[column], styles[name], analysis, "loops", loops, analysis.estimate(draws))
    for column, panel in panels.items():
        if column != "val_loss":
            panel.take_log_if_spread(30)
        for horizon in sorted({analysis.blocks.layout.loops for analysis in analyses.values()}):
            panel.horizon(horizon)
    return Figure(list(panels.values()))


def _lags(analyses: Mapping[str, Analysis], styles: Styles) -> Figure | None:
    if not any(analysis.blocks.lags for analysis in analyses.values()):
        return None
    titles = {"c": "Interaction C", "response": "Raw response"}
    x = Axis("Lag in loops, both blocks beyond K", is_integer=True)
    panels = {measure: Panel(x, Axis(title)) for measure, title in titles.items()}
    for name, analysis in analyses.items():
        if lags := analysis.blocks.lags:
            for measure, draws in analysis.pair_means([analysis.blocks.at_lags([lag]) for lag in lags]).items():
                _curve(panels[measure], styles[name], analysis, "lag", lags, analysis.estimate(draws))
    for panel in panels.values():
        panel.level(Style(width=0), 0)  # so that the axis starts there
    notes = [
        f"{titles[each.measure]} of {each.name}, as a change from that of {each.baseline}: {each}."
        for each in differences(analyses)
    ]
    return Figure(list(panels.values()), notes=notes)


def _curve(panel: Panel, style: Style, analysis: Analysis, key: str, x: Sequence[int], estimate: Estimate) -> None:
    band = f"{analysis.settings.confidence:.0%} over sequences"
    about = {"interval": band if estimate.low is not None else None, "n": analysis.record["sequences"]}
    points = []
    for at, place in enumerate(x):
        value, low, high = (None if each is None else float(each[at]) for each in estimate)
        facts = {"arm": style.series, "measure": panel.y.title, key: place, "value": value, "low": low, "high": high}
        points.append(Point(place, float(estimate.value[at]), facts | about, low, high))
    panel.line(style, points, band)


def _interaction(analyses: Mapping[str, Analysis]) -> Figure | None:
    matrices = {name: analysis.interaction_matrix() for name, analysis in analyses.items() if len(analysis.blocks) > 1}
    if not matrices:
        return None
    positive = np.concatenate([matrix[matrix > 0] for matrix in matrices.values()])
    high = float(positive.max()) if positive.size else 1.0
    low = float(np.clip(positive.min(initial=high), high / 10**_DECADES_SHOWN, high / 10))
    panels = []
    for name, matrix in matrices.items():
        panels.append(panel := _matrix_panel(name, len(matrix), "block"))
        pairs = ((int(i), int(j), float(matrix[i, j])) for i, j in zip(*np.triu_indices_from(matrix, 1), strict=True))
        cells = (
            Cell(around(j), around(i), max(c, low), {"arm": name, "skipped_block": i, "responding_block": j, "c": c})
            for i, j, c in pairs
        )
        panel.cells(cells, Colours("Interaction C", low, high, is_log=True))
        _mark_loops(panel, analyses[name].blocks)
    return Figure(panels, 3, notes=["Blocks are counted as they are executed. White lines part the loops."])


def _matrix_panel(name: str, size: int, what: str) -> Panel:
    axis = Axis(f"Responding {what}", (-0.5, size - 0.5), is_integer=True)
    return Panel(axis, replace(axis, title=f"Skipped {what}", is_reversed=True), name, _MATRIX)


def _mark_loops(panel: Panel, blocks: ExecutedBlocks) -> None:
    layout, end = blocks.layout, len(blocks) - 0.5
    for loop in range(blocks.loops + 1):
        if 0 < (edge := layout.executed_depth(loop) - layout.coda - 0.5) < end:
            is_horizon = loop == layout.loops
            style = Style("the end of loop K", ORANGE, dash=DASHED) if is_horizon else Style(colour="white", width=0.5)
            panel.segment(style, (edge, edge), (-0.5, edge))
            panel.segment(style, (edge, end), (edge, edge))


def _pairings(analyses: Mapping[str, Analysis]) -> Figure | None:
    tables = {name: _pairing_table(analysis) for name, analysis in analyses.items() if analysis.summary_lags}
    if not tables:
        return None
    baseline, panels = next(iter(tables)), []
    colours = Colours("Mean C", 0, max(max(table.values()) for table in tables.values()) or 1, "blues")
    for name, table in tables.items():
        layers, cells = analyses[name].blocks.layout.core, []
        theirs = tables[baseline] if name != baseline and table.keys() == tables[baseline].keys() else {}
        for (i, j), c in table.items():
            change = c / theirs[i, j] - 1 if theirs.get((i, j)) else None
            facts = {"arm": name, "skipped_layer": i, "responding_layer": j, "c": c, "relative_change": change}
            lines = [f"{c:.3g}", *([] if change is None else [f"{change:+.1%}"])]
            cells.append(Cell(around(j), around(i), c, facts, lines if layers <= _MOST_LABELLED_LAYERS else ()))
        panels.append(panel := _matrix_panel(name, layers, "core layer"))
        panel.cells(cells, colours)
    notes = [f"C is the mean over {describe_lags(analyses[baseline].summary_lags)}."]
    notes += [f"A percentage is the change from the same cell of {baseline}."] if len(tables) > 1 else []
    return Figure(panels, 3, notes=notes)


def _pairing_table(analysis: Analysis) -> dict[tuple[int, int], float]:
    pairings = analysis.blocks.pairings(analysis.summary_lags)
    return dict(zip(pairings, analysis.pair_means(list(pairings.values()))["c"][0].tolist(), strict=True))
