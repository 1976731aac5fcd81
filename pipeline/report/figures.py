"""What the report's figures share, and the figures that are not curves: differences, heat maps and diagnostics."""

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from looped_common.plots import (
    BLUE,
    DASHED,
    GREY,
    ORANGE,
    Axis,
    Cell,
    Colours,
    Figure,
    Panel,
    Point,
    Style,
    around,
    series_style,
)
from looped_common.tables import one_line
from pipeline.analyze import overlay_figures
from pipeline.report.arms import LANDMARKS, PARENT, Arm, Caveats, parent_score
from pipeline.report.comparisons import Comparison, arms_in
from pipeline.report.measures import Measure
from pipeline.report.tidy import difference_rows, mean_scores

_NAME_WIDTH = 20


@dataclass(frozen=True)
class Picture:
    name: str  # of its files
    caption: str
    draw: Callable[[], Figure]


def arm_style(arm: Arm, caveats: Caveats | None = None) -> Style:
    """An arm's look, the same in every figure."""
    return replace(series_style(arm.index, arm.name), label=caveats.label(arm) if caveats else arm.name)


PARENT_LINE = Style(PARENT, "black", dash=(8, 3), width=1.2)


def draw_parent(panel: Panel, score: float | None, measure: Measure) -> None:
    if score is not None:
        panel.level(PARENT_LINE, score, {"arm": PARENT, "measure": measure.name, "value": score})


_OUTCOMES = {
    1: Style("better", BLUE, "circle", 9, width=0),
    -1: Style("worse", ORANGE, "square", 9, width=0),
    0: Style("within noise", GREY, "circle", 9, is_hollow=True, width=0),
}


def draw_forest(comparisons: Sequence[Comparison], measure: Measure) -> Figure:
    shown = [comparison for comparison in comparisons if comparison.differences]
    landmarks = [name for name in LANDMARKS if any(comparison.at(name) for comparison in shown)]
    baselines = {str(comparison.arm.baseline) for comparison in shown}
    names = [_wrapped(c.arm.name) + (f"\nvs {_wrapped(c.arm.baseline)}" if len(baselines) > 1 else "") for c in shown]
    height = (12 + 13 * max(name.count("\n") + 1 for name in names)) * len(shown)
    y = Axis("", (-0.5, len(shown) - 0.5), is_reversed=True, ticks=dict(enumerate(names)))
    panels = [Panel(Axis(f"Difference ({measure.difference_unit})"), y, size=(250, height)) for _ in landmarks]
    for panel, landmark in zip(panels, landmarks, strict=True):
        _draw_landmark(panel, shown, landmark)

    found = [difference for comparison in shown for name in landmarks if (difference := comparison.at(name))]
    notes = Caveats.of(arms_in(shown), [measure]).general
    if any(each.among > 1 for each in found):
        notes.append("A verdict that the summary rests on is corrected, so it takes more than these 95% intervals.")
    if not all(difference.over_seeds for difference in found if math.isfinite(difference.value)):
        notes.append(measure.seed_note)
    notes += [f"{each.arm.name} trained with {each.budget} of {each.arm.baseline}." for each in shown if each.budget]
    if refused := [comparison.arm.name for comparison in comparisons if comparison.refusal]:
        notes.append(f"Could not be compared: {', '.join(refused)}.")
    against = baselines.pop() if len(baselines) == 1 else "its baseline"
    return Figure(panels, 2, f"{measure.title} minus that of {against} ({measure.better} is better)", notes)


def _wrapped(name: object) -> str:
    return textwrap.fill(one_line(name), _NAME_WIDTH)


def _draw_landmark(panel: Panel, comparisons: Sequence[Comparison], landmark: str) -> None:
    panel.upright(Style(colour="black", width=0.8), 0)
    depths, is_nominal, is_corrected = set(), True, False
    for row, comparison in enumerate(comparisons):
        if difference := comparison.at(landmark):
            arm, loops = comparison.arm, comparison.landmarks[landmark]
            _draw_difference(panel, row, comparison, loops)
            if (parent := parent_score([arm], difference.measure)) is not None:
                level = parent - float(np.mean([*difference.theirs.values()]))
                panel.segment(PARENT_LINE, (level, level), around(row))
            depths.add(arm.layout.executed_depth(loops))
            is_nominal &= loops == arm.nominal_loops(landmark)
            is_corrected |= difference.among > 1
    span = f"depth {min(depths)}" + (f"–{max(depths)}" if len(depths) > 1 else "")
    panel.title = f"{'At' if is_nominal else 'Near'} {landmark} ({span})" + (
        ", corrected verdicts" if is_corrected else ""
    )


def _draw_difference(panel: Panel, row: int, comparison: Comparison, loops: int) -> None:
    difference = comparison.differences[loops]
    if not math.isfinite(difference.value):
        panel.text(0, row, "not finite")
        return
    style = replace(_OUTCOMES[difference.outcome], series=comparison.arm.name, is_key=True, keeps_colour=True)
    bars = {"seeds": (difference.over_seeds, 1), difference.measure.items: (difference.over_items, 4)}
    for over, (interval, width) in bars.items():
        if interval:
            panel.segment(style.key(f"95% over {over}", width=width), interval, (row, row))
    if len(difference.by_seed) > 1:
        ticks = style.key("each seed", shape="tick", size=13, is_hollow=True, width=0)
        panel.line(ticks, [Point(each, row) for each in difference.by_seed])
    (facts,) = (each for each in difference_rows(comparison) if each["loops"] == loops)
    panel.line(style, [Point(facts["difference"], row, facts)])


_DIFFICULTIES = {"proofwriter": "Proof depth", "clutrr": "Chain length"}
_MOST_TICKS = 7
_MOST_WRITTEN = 9  # columns that leave room for their numbers
FEW_ITEMS = 8  # a share of fewer says next to nothing


def levels(arm: Arm, task: Measure) -> dict[int, Measure]:
    """A task's parts by the difficulty of their items, from rows such as `chain/steps_12`."""
    scores = [each[0] for each in arm.evaluation.scores.values()] if arm.has(task) else []
    parts = [score for score in scores if score.kind == "difficulty" and score.task.startswith(f"{task.task}/")]
    return dict(sorted((int(score.task.rpartition("_")[2]), Measure.of(score)) for score in parts))


def draw_heat_maps(arms: Sequence[Arm], task: Measure) -> Figure:
    arms = [arm for arm in arms if levels(arm, task)]
    tables = {arm: {at: mean_scores(arm, level) for at, level in levels(arm, task).items()} for arm in arms}
    caveats = Caveats.of(arms, [task])
    # An arm or a row that was scored on a handful of items would stretch the scale for all the rest.
    scores = [each for arm in arms if not caveats.is_marked(arm) for row in tables[arm].values() for each in row]
    usual = [each["value"] for each in scores if each["n"] >= FEW_ITEMS] or [0, 100]
    colours = Colours(f"{task.title} accuracy (%)", min(usual), max(*usual, min(usual) + 1))
    panels = [_heat_map(arm, task, table, colours, caveats) for arm, table in tables.items()]
    notes = [f"n is a row's number of items. A row of fewer than {FEW_ITEMS} has no colour, and shows its counts."]
    return Figure(panels, 3, notes=notes + caveats.notes)


def _heat_map(arm: Arm, task: Measure, table: dict[int, list[dict]], colours: Colours, caveats: Caveats) -> Panel:
    unit = next(iter(levels(arm, task).values())).task.rpartition("/")[2].rpartition("_")[0]
    step, horizon = math.ceil(len(arm.loops) / _MOST_TICKS), arm.layout.loops
    step = next((n for n in range(step, horizon + 1) if horizon % n == 0), step)  # hits 2K too
    anchor = arm.loops.index(horizon) if horizon in arm.loops else None
    ticks: dict[float, str] = {at: str(arm.depths[at]) for at in range((anchor or 0) % step, len(arm.loops), step)}
    x = Axis("Executed depth", (-0.5, len(arm.loops) - 0.5), ticks=ticks)
    names: dict[float, str] = {at: f"{level} (n = {row[0]['n']:,})" for at, (level, row) in enumerate(table.items())}
    y = Axis(_DIFFICULTIES.get(task.task, unit.capitalize()), (-0.5, len(table) - 0.5), ticks=names)
    panel, cells = Panel(x, y, caveats.label(arm), (230, max(18 * len(table), 130))), []
    for up, (level, row) in enumerate(table.items()):
        for across, each in enumerate(row):
            value, is_few = each["value"], each["n"] < FEW_ITEMS
            text = f"{value * each['n'] / 100:.2g}/{each['n']}" if is_few else f"{value:.0f}"
            lines = [text] if len(row) <= _MOST_WRITTEN else []
            cells.append(
                Cell(around(across), around(up), None if is_few else value, each | {"difficulty": level}, lines)
            )
    panel.cells(cells, colours)
    for edge in around(anchor) if anchor is not None and len(arm.loops) > 1 else ():
        panel.upright(Style("around K, as trained", ORANGE, dash=DASHED), edge)
    return panel


_MOST_OVERLAID = 6
_CAPTIONS = {
    "geometry": "How the hidden state moves from one loop to the next. Its variance is across channels.",
    "interaction": "How much each block's update changes when one earlier block is skipped. C is that change "
    "over the update's own size, and the raw response is the change itself.",
    "lags": "The interaction C by the lag, which is the number of loops between the two blocks, beyond K.",
    "pairings": "The interaction C for each pair of core layers, beyond K.",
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
        folders = {arm.name: runs[arm].member.analysis for arm in group}
        figures = overlay_figures(folders, styles={arm.name: arm_style(arm) for arm in group})
        origin = f" One seed of each arm, on {sample[1]:,} sequences of data {sample[0][:8]}."
        suffix = f"_{number}" if len(groups) > 1 else ""
        pictures = [
            Picture(f"diagnostics_{key}{suffix}", _CAPTIONS[key] + origin, partial(figures.pop, key)) for key in figures
        ]
        yield ", ".join(map(one_line, folders)), pictures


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
