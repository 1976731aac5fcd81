"""What the report's figures share, and the figures that are not curves: differences, heat maps and diagnostics."""

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from looped_common.plots import as_text, line_style, new_figure
from looped_common.tables import one_line
from pipeline.analyze import overlay_figures
from pipeline.report.arms import LANDMARKS, PARENT, Arm, Caveats, parent_score
from pipeline.report.comparisons import Comparison, Difference, arms_in
from pipeline.report.measures import Measure

_COLOURS = 7
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.5, 1, 1.5)))
_NAME_WIDTH = 34
PARENT_LINE: dict[str, Any] = {"color": "black", "linestyle": (0, (6, 2)), "linewidth": 1.1}


@dataclass(frozen=True)
class Picture:
    name: str  # of its files
    caption: str
    draw: Callable[[], Figure]  # called as it is saved, so that one figure is in memory at a time


def arm_style(arm: Arm) -> dict[str, Any]:
    """An arm's line style, the same in every figure. Dashes tell arms apart once the colours repeat."""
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
    """Add a legend to the right of the panels, which keep their size."""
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


_OUTCOMES = {1: ("better", "#0072B2", "o"), -1: ("worse", "#D55E00", "s"), 0: ("within noise", "0.45", "o")}

_SEED_TICK: dict[str, Any] = {"marker": "|", "markersize": 11, "markeredgewidth": 0.8, "linestyle": "none"}


def draw_forest(comparisons: Sequence[Comparison], measure: Measure) -> Figure:
    shown = [comparison for comparison in comparisons if comparison.differences]
    landmarks = [name for name in LANDMARKS if any(comparison.at(name) for comparison in shown)]
    baselines = {str(comparison.arm.baseline) for comparison in shown}
    names = [label(c.arm.name) + (f"\nvs {label(str(c.arm.baseline))}" if len(baselines) > 1 else "") for c in shown]
    row_height = 0.12 + 0.16 * max(name.count("\n") + 1 for name in names)
    figure, panels = new_figure(len(landmarks), size=(1.7 + 4.6 / len(landmarks), 1.6 + row_height * len(shown)))
    figure.set_layout_engine("constrained", wspace=0.06)
    for panel, landmark in zip(panels, landmarks, strict=True):
        _draw_landmark(panel, shown, landmark)
        panel.set_yticks(range(len(shown)), names if panel is panels[0] else [""] * len(shown), size=9)
        panel.set_xlabel(f"Difference ({measure.difference_unit})", size=9)

    found = [difference for comparison in shown for name in landmarks if (difference := comparison.at(name))]
    keys = [Line2D([], [], linestyle="none", label=_OUTCOMES[key][0], **_point(key)) for key in _OUTCOMES]
    keys.append(Line2D([], [], color="0.45", linewidth=3, label=f"95% over {measure.items}"))
    if any(difference.over_seeds for difference in found):
        keys.append(Line2D([], [], color="0.45", linewidth=0.8, label="95% over seeds"))
    if any(len(difference.by_seed) > 1 for difference in found):
        keys.append(Line2D([], [], color="0.45", label="each seed", **_SEED_TICK))
    if parent_score(arms_in(shown), measure) is not None:
        keys.append(Line2D([], [], label=PARENT, **PARENT_LINE))
    against = label(baselines.pop(), 60) if len(baselines) == 1 else "its baseline"
    title = f"{measure.title} minus that of {against} ({measure.better} is better)"
    across = len(keys) if len(keys) <= 4 or len(landmarks) > 2 else 3
    figure.legend(handles=keys, title=title, loc="outside upper center", ncols=across, frameon=False, fontsize=9)

    notes = Caveats.of(arms_in(shown), [measure]).general
    if not all(difference.over_seeds for difference in found if math.isfinite(difference.value)):
        notes.append(measure.seed_note)
    notes += [f"{each.arm.name} trained with {each.budget} of {each.arm.baseline}." for each in shown if each.budget]
    if refused := [comparison.arm.name for comparison in comparisons if comparison.refusal]:
        notes.append(f"Could not be compared: {', '.join(refused)}.")
    footnote(figure, notes)
    return figure


def _point(outcome: int) -> dict[str, Any]:
    _, colour, marker = _OUTCOMES[outcome]
    return {"color": colour, "marker": marker, "markersize": 5.5, "markerfacecolor": colour if outcome else "white"}


def _draw_landmark(panel: Axes, comparisons: Sequence[Comparison], landmark: str) -> None:
    panel.axvline(0, color="0.2", linewidth=0.8)
    depths, is_nominal = set(), True
    for row, comparison in enumerate(comparisons):
        if difference := comparison.at(landmark):
            _draw_difference(panel, row, difference)
            arm, loops = comparison.arm, comparison.landmarks[landmark]
            if (parent := parent_score([arm], difference.measure)) is not None:
                panel.plot([parent - np.mean([*difference.theirs.values()])] * 2, [row - 0.5, row + 0.5], **PARENT_LINE)
            depths.add(arm.layout.executed_depth(loops))
            is_nominal &= loops == arm.nominal_loops(landmark)
    span = f"depth {min(depths)}" + (f"–{max(depths)}" if len(depths) > 1 else "")
    panel.set_title(f"{'At' if is_nominal else 'Near'} {landmark} ({span})", size=10)
    panel.set_ylim(len(comparisons) - 0.5, -0.5)
    panel.margins(x=0.1)
    panel.xaxis.set_major_locator(MaxNLocator(4))
    panel.spines["left"].set_visible(False)
    panel.tick_params(axis="y", length=0)
    panel.tick_params(axis="x", labelsize=8)


def _draw_difference(panel: Axes, row: int, difference: Difference) -> None:
    if not math.isfinite(difference.value):
        panel.text(0.5, row, "not finite", transform=panel.get_yaxis_transform(), ha="center", va="center", size=8)
        return
    point = _point(difference.outcome)
    for interval, width in ((difference.over_seeds, 0.8), (difference.over_items, 3)):
        if interval:
            panel.plot(interval, [row, row], color=point["color"], linewidth=width, solid_capstyle="butt")
    if len(difference.by_seed) > 1:
        panel.plot(difference.by_seed, [row] * len(difference.by_seed), color=point["color"], **_SEED_TICK)
    panel.plot(difference.value, row, **point)


_DIFFICULTIES = {"proofwriter": "Proof depth", "clutrr": "Chain length"}
_MOST_TICKS = 7
_MOST_WRITTEN = 9  # columns that leave room for their numbers


def levels(arm: Arm, task: Measure) -> dict[int, Measure]:
    """A task's parts by the difficulty of their items, from rows such as `chain/steps_12`."""
    scores = [each[0] for each in arm.evaluation.scores.values()] if arm.has(task) else []
    parts = [score for score in scores if score.kind == "difficulty" and score.task.startswith(f"{task.task}/")]
    return dict(sorted((int(score.task.rpartition("_")[2]), Measure.of(score)) for score in parts))


def draw_heat_maps(arms: Sequence[Arm], task: Measure) -> Figure:
    arms = [arm for arm in arms if levels(arm, task)]
    tables = [np.array([arm.values(level).mean(0) for level in levels(arm, task).values()]) for arm in arms]
    caveats = Caveats.of(arms, [task])
    # An arm scored on a handful of items would stretch the scale for all the rest.
    usual = np.concatenate([table.flat for arm, table in zip(arms, tables, strict=True) if not caveats.is_marked(arm)])
    scale = Normalize(usual.min(), max(usual.max(), usual.min() + 1))
    figure, panels = grid(len(arms), 3, (4.2 if len(arms) == 1 else 3.5, 2.5))
    for panel, arm, table in zip(panels, arms, tables, strict=True):
        image = panel.pcolormesh(table, norm=scale, cmap="viridis", edgecolors="face", linewidth=0.2)
        panel.grid(False)
        panel.set_title(label(caveats.label(arm)), size=10)
        unit = next(iter(levels(arm, task).values())).task.rpartition("/")[2].rpartition("_")[0]
        panel.set(xlabel="Executed depth", ylabel=_DIFFICULTIES.get(task.task, as_text(unit.capitalize())))
        step = math.ceil(len(arm.loops) / _MOST_TICKS)
        step = next((n for n in range(step, arm.layout.loops + 1) if arm.layout.loops % n == 0), step)  # hits 2K too
        anchor = arm.loops.index(arm.layout.loops) if arm.layout.loops in arm.loops else None
        ticks = range((anchor or 0) % step, len(arm.loops), step)
        panel.set_xticks([at + 0.5 for at in ticks], [str(arm.depths[at]) for at in ticks], size=8)
        panel.set_yticks(np.arange(len(table)) + 0.5, map(str, levels(arm, task)), size=8)
        if anchor is not None and len(arm.loops) > 1:
            panel.axvspan(anchor, anchor + 1, fill=False, edgecolor="#D55E00", linewidth=1.6, zorder=3)
        for (row, column), value in np.ndenumerate(table) if len(arm.loops) <= _MOST_WRITTEN else ():
            colour = "black" if scale(value) > 0.6 else "white"
            panel.text(column + 0.5, row + 0.5, f"{value:.0f}", ha="center", va="center", size=7, color=colour)
    rows = math.ceil(len(arms) / 3)
    extend = "both" if any(map(caveats.is_marked, arms)) else "neither"
    title = f"{task.title} accuracy (%)"
    figure.colorbar(image, ax=panels, label=title, shrink=min(1, 1.5 / rows), pad=0.02, extend=extend)
    footnote(figure, ["The outlined column is K.", *caveats.notes])
    return figure


_MOST_OVERLAID = 6
_BANDS = "A band is the interval from resampling the sequences."
_CAPTIONS = {
    "geometry": f"How the state h moves from one loop to the next; V is its variance across channels. {_BANDS} "
    "The dashed line is K, and the grey region lies beyond it.",
    "interaction": "How much each block's update changes when one earlier block is skipped. C is that change "
    "over the update's own size.",
    "lags": "That interaction by the number of loops between the two blocks, beyond K. " + _BANDS,
    "pairings": "That interaction for each pair of core layers, beyond K.",
}


def diagnostic_pictures(arms: Sequence[Arm]) -> Iterator[tuple[str, list[Picture]]]:
    """Each overlay's arms in words, and its pictures. Each arm is shown by its first analysed seed."""
    runs = {arm: run for arm in arms for run in reversed(arm.runs) if run.analysed_on}
    samples = {
        run.analysed_on: [arm for arm in runs if runs[arm].analysed_on == run.analysed_on] for run in runs.values()
    }
    groups = [(sample, group) for sample, alike in samples.items() for group in _groups(alike)]
    for number, (sample, group) in enumerate(groups, 1):
        assert sample is not None
        folders: dict[str, Path] = {one_line(arm.name): runs[arm].member.analysis for arm in group}
        figures, suffix = overlay_figures(folders), f"_{number}" if len(groups) > 1 else ""
        for key in figures.keys() & {"geometry", "lags"}:
            _restyle(figures[key], group)
        origin = f" One seed of each arm, on {sample[1]:,} sequences of data {sample[0][:8]}."
        yield (
            ", ".join(folders),
            [
                Picture(f"diagnostics_{key}{suffix}", _CAPTIONS[key] + origin, partial(figures.pop, key))
                for key in figures
            ],
        )


def _restyle(figure: Figure, arms: Sequence[Arm]) -> None:
    """An overlay colours its curves by their order. Give each arm the look it has in the rest of the report."""
    styles = {to_hex(str(line_style(place)["color"])): arm_style(arm) for place, arm in enumerate(arms)}
    for line in figure.findobj(Line2D):
        line.set(**styles.get(to_hex(line.get_color()), {}))
    for band in (band for panel in figure.axes for band in panel.collections):
        if style := styles.get(to_hex(band.get_facecolor()[0])):  # type: ignore[arg-type]
            band.set_color(style["color"])


def _groups(arms: Sequence[Arm]) -> list[list[Arm]]:
    """Groups of arms to overlay. Each starts with a baseline, as relative differences are from the first arm."""
    by_name, followers = {arm.name: arm for arm in arms}, Counter(arm.baseline for arm in arms)
    if len(arms) <= _MOST_OVERLAID:
        return [sorted(arms, key=lambda arm: -followers[arm.name])]
    families: dict[str | None, list[Arm]] = {}
    for arm in arms:
        if arm.baseline in by_name or not followers[arm.name]:
            families.setdefault(arm.baseline if arm.baseline in by_name else None, []).append(arm)
    return [
        ([] if name is None else [by_name[name]]) + family[start : start + _MOST_OVERLAID - 1]
        for name, family in families.items()
        for start in range(0, len(family), _MOST_OVERLAID - 1)
    ]
