"""The pictures of one analysis, or of several overlaid."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from looped_common.plots import as_text, line_style, mark_horizon, new_figure
from pipeline.analyze.analysis import Analysis, Estimate, ExecutedBlocks, describe_lags, differences, open_analyses

FIGURES = ("geometry", "interaction", "lags", "pairings")
_MOST_COLUMNS = 3
_MOST_LABELLED_LAYERS = 8
_DECADES_SHOWN = 4
_PLAIN_NUMBERS = "{x:g}"


def overlay_figures(folders: Mapping[str, Path], lags: Sequence[int] | None = None) -> dict[str, Figure]:
    """Overlay analysis folders under the given names. The first is the baseline of the relative differences.

    The keys are among `FIGURES`; a picture for which no model has any pair is left out.
    """
    return draw(open_analyses(folders, lags))


def draw(analyses: Mapping[str, Analysis]) -> dict[str, Figure]:
    figures = (_geometry(analyses), _interaction(analyses), _lags(analyses), _pairings(analyses))
    return {name: figure for name, figure in zip(FIGURES, figures, strict=True) if figure is not None}


def _geometry(analyses: Mapping[str, Analysis]) -> Figure:
    unit = "units of π" if next(iter(analyses.values())).settings.angle_unit == "pi" else "radians"
    titles = {
        "angular_distance": f"Angle from $h_{{t-1}}$ to $h_t$ ({unit})",
        "relative_update": r"Relative update $\|h_t - h_{t-1}\| \, / \, \|h_{t-1}\|$",
        "normalized_variance": r"Variance $V(h_t) \, / \, V(h_K)$",
        "val_loss": "Validation loss at $t$ loops (nats)",
    }
    figure, panels = new_figure(2, 2, size=(5.2, 3.3))
    for index, (name, analysis) in enumerate(analyses.items()):
        loops, draws = range(1, analysis.blocks.loops + 1), analysis.geometry()
        for panel, column in zip(panels, titles, strict=True):
            _curve(panel, loops, analysis.estimate(draws[column]), index, as_text(name))
    horizons = sorted({analysis.blocks.layout.loops for analysis in analyses.values()})
    for panel, (column, title) in zip(panels, titles.items(), strict=True):
        panel.set(xlabel="Loop $t$", ylabel=title)
        values = np.concatenate([np.asarray(line.get_ydata()) for line in panel.lines])
        if column != "val_loss" and 0 < 30 * values.min() < values.max():
            panel.set_yscale("log")
            panel.minorticks_off()
            panel.yaxis.set(major_locator=_log_ticks(values.min(), values.max()), major_formatter=_PLAIN_NUMBERS)
        for horizon in horizons:
            mark_horizon(panel, horizon, f"K={horizon}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def _log_ticks(low: float, high: float) -> LogLocator:
    return LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,))


def _lags(analyses: Mapping[str, Analysis]) -> Figure | None:
    if not any(analysis.blocks.lags for analysis in analyses.values()):
        return None
    found = {(difference.name, difference.measure): difference for difference in differences(analyses)}
    titles = {"c": "Interaction $C$", "response": "Raw response"}
    figure, panels = new_figure(2, size=(5.6, 3.8 + 0.2 * len(analyses)))
    for index, (name, analysis) in enumerate(analyses.items()):
        if lags := analysis.blocks.lags:
            means = analysis.pair_means([analysis.blocks.at_lags([lag]) for lag in lags])
            for panel, measure in zip(panels, titles, strict=True):
                label = f"{name}: {found[name, measure]}" if (name, measure) in found else name
                _curve(panel, lags, analysis.estimate(means[measure]), index, as_text(label))
    for panel, title in zip(panels, titles.values(), strict=True):
        panel.set(xlabel="Lag in loops, both blocks beyond K", ylabel=title, ylim=(0, 1.05 * panel.get_ylim()[1]))
        panel.legend(loc="upper left", bbox_to_anchor=(0, -0.17), frameon=False, fontsize=9)
    return figure


def _curve(panel: Axes, x: Sequence[int], estimate: Estimate, index: int, label: str) -> None:
    style: dict[str, Any] = line_style(index)
    panel.plot(x, estimate.value, label=label, **style)
    if estimate.low is not None and estimate.high is not None:
        panel.fill_between(x, estimate.low, estimate.high, color=style["color"], alpha=0.2, linewidth=0)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _interaction(analyses: Mapping[str, Analysis]) -> Figure | None:
    matrices = {name: analysis.interaction_matrix() for name, analysis in analyses.items() if len(analysis.blocks) > 1}
    if not matrices:
        return None
    positive = np.concatenate([matrix[matrix > 0] for matrix in matrices.values()])
    high = positive.max() if positive.size else 1.0
    low = np.clip(positive.min(initial=high), high / 10**_DECADES_SHOWN, high / 10)
    figure, panels = _grid(len(matrices), size=(5.6, 4.9))
    for panel, (name, matrix) in zip(panels, matrices.items(), strict=True):
        pairs = np.ma.masked_where(np.tri(len(matrix), dtype=bool), matrix.clip(min=low))
        image = panel.imshow(pairs, norm=LogNorm(low, high), cmap="viridis", interpolation="nearest")
        panel.set(title=as_text(name), xlabel="Responding block $j$", ylabel="Skipped block $i$")
        _mark_loops(panel, analyses[name].blocks)
    is_clipped = any((matrix[np.triu_indices_from(matrix, 1)] < low).any() for matrix in matrices.values())
    style: dict[str, Any] = {
        "shrink": 0.8,
        "ticks": _log_ticks(low, high),
        "format": _PLAIN_NUMBERS,
        "extend": "min" if is_clipped else "neither",
    }
    figure.colorbar(image, ax=panels, label=r"$C(i \to j)$", **style).minorticks_off()
    return figure


def _mark_loops(panel: Axes, blocks: ExecutedBlocks) -> None:
    layout, end = blocks.layout, len(blocks) - 0.5
    for loop in range(blocks.loops + 1):
        edge = layout.executed_depth(loop) - layout.coda - 0.5
        if not 0 < edge < end:
            continue
        style: dict[str, Any] = {"color": "white", "linewidth": 0.5, "alpha": 0.6}
        if loop == layout.loops:
            style = {"color": "#D55E00", "linewidth": 1.4, "linestyle": "--", "zorder": 3}
            panel.annotate(f"K={loop} ", (edge, edge), ha="right", va="top", color=style["color"], size=9)
        panel.plot([edge, edge, end], [-0.5, edge, edge], **style)
    panel.set(xlim=(-0.5, end), ylim=(end, -0.5))


def _pairings(analyses: Mapping[str, Analysis]) -> Figure | None:
    tables = {name: _pairing_table(analysis) for name, analysis in analyses.items() if analysis.summary_lags}
    if not tables:
        return None
    first = next(iter(tables.values()))
    scale = Normalize(0, max(table.max() for table in tables.values()) or 1)
    figure, panels = _grid(len(tables), size=(4.6, 3.9))
    for panel, (name, table) in zip(panels, tables.items(), strict=True):
        image = panel.imshow(table, norm=scale, cmap="Blues")
        panel.set(title=as_text(name), xlabel="Responding core layer", ylabel="Skipped core layer")
        if len(table) > _MOST_LABELLED_LAYERS:
            continue
        for cell, value in np.ma.ndenumerate(table):
            text = f"{value:.3g}"
            if table is not first and table.shape == first.shape and first[cell]:
                text += f"\n{value / first[cell] - 1:+.1%}"
            colour, size = "white" if scale(value) > 0.6 else "black", min(42 / len(table), 9)
            panel.text(cell[1], cell[0], text, ha="center", va="center", color=colour, size=size)
    lags = describe_lags(analyses[next(iter(tables))].summary_lags)
    figure.colorbar(image, ax=panels, label=f"Mean $C$ over {lags}", shrink=0.8)
    return figure


def _pairing_table(analysis: Analysis) -> np.ma.MaskedArray:
    pairings = analysis.blocks.pairings(analysis.summary_lags)
    table = np.ma.masked_all((analysis.blocks.layout.core,) * 2)
    for cell, value in zip(pairings, analysis.pair_means(list(pairings.values()))["c"][0], strict=True):
        table[cell] = value
    return table


def _grid(count: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """Panels for `count` matrices."""
    rows = math.ceil(count / _MOST_COLUMNS)
    figure, panels = new_figure(math.ceil(count / rows), rows, size)
    for panel in panels[count:]:
        panel.remove()
    for panel in panels[:count]:
        panel.grid(False)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure, panels[:count]
