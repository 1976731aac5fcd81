"""Quality against what a token costs in FLOPs and in cache, with cache budgets and early exits beside plain loops."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from looped_common import plots
from looped_common.plots import DOTTED, Axis, Figure, Panel
from looped_common.progress import format_bytes
from pipeline.report.arms import Arm, Caveats, having, parent_score, summary_measures
from pipeline.report.figures import Picture, arm_style, draw_parent
from pipeline.report.formats import ARM, LOOPS, Cell, Column, Table
from pipeline.report.measures import Measure

_PLAIN, _EXIT = "plain", "early exit"
_BUDGET_SHAPES = ("square", "diamond", "up", "down")
_COSTS = {"flops": "FLOPs per token", "cache_bytes": "Bytes of cache per token, in bf16"}
_BF16 = 2


class Point(NamedTuple):
    arm: Arm
    kind: str  # plain, early exit, or a budget
    threshold: float | None
    loops: float
    flops: float
    cache_bytes: int
    value: float


def points_of(arm: Arm, measure: Measure) -> Iterator[Point]:
    """Means over the seeds."""
    model = arm.training.config.model
    layer = 2 * model.num_key_value_heads * model.head_dim * _BF16
    for loops, value in zip(arm.loops, arm.values(measure).mean(0).tolist(), strict=True):
        yield Point(arm, _PLAIN, None, loops, arm.flops(loops), layer * arm.layout.cached_depth(loops), value)
    by_setting = defaultdict(list)
    for score in (score for each in arm.evaluations.values() for score in each.stepwise if score.task == measure.task):
        by_setting[score.kv_budget, score.threshold, score.loops].append(score)
    for (budget, threshold, most), scores in by_setting.items():
        if len(scores) == len(arm.evaluations):
            loops, value = np.mean([(each.mean_loops, measure.scale * each.value) for each in scores], 0).tolist()
            kind = f"cache budget {budget}" if budget else _EXIT
            flops = arm.flops(most) if budget else arm.training.cost.early_exit_flops(loops)
            yield Point(arm, kind, threshold, loops, flops, layer * scores[0].cached_depth, value)


def parts(arms: Sequence[Arm]) -> Iterator[Picture | Table]:
    if not any(each.stepwise for arm in arms for each in arm.evaluations.values()):
        return
    found = {
        measure: [point for arm in having(arms, measure) for point in points_of(arm, measure)]
        for measure in summary_measures(arms)
    }
    if found:
        caption = (
            "Scores against a token's FLOPs and the cache that it leaves, as means over seeds. At any height, the "
            "mark furthest to the left is the cheapest. An early exit pays for the coda and the head at every loop."
        )
        yield Picture("savings", caption, partial(_draw, found))
    for measure, points in found.items():
        yield _table(measure, points)


def _draw(found: dict[Measure, list[Point]]) -> Figure:
    everything, panels = [point for points in found.values() for point in points], []
    caveats = Caveats.of(list(dict.fromkeys(point.arm for point in everything)), list(found))
    budgets = dict.fromkeys(point.kind for point in everything if point.kind not in (_PLAIN, _EXIT))
    looks: dict[str, dict[str, Any]] = {_EXIT: {"shape": "star", "size": 13, "width": 0}}
    for kind, shape in zip(budgets, itertools.cycle(_BUDGET_SHAPES)):
        looks[kind] = {"shape": shape, "size": 8, "is_hollow": True, "dash": DOTTED, "width": 1}
    for (measure, points), cost in itertools.product(found.items(), _COSTS):
        panels.append(panel := Panel(Axis(_COSTS[cost], format="~s"), Axis(measure.label), size=(350, 250)))
        lines = defaultdict(list)
        for point in points:
            facts = point._asdict() | {"arm": point.arm.name, "measure": measure.name}
            lines[point.arm, point.kind].append(plots.Point(getattr(point, cost), point.value, facts))
        for (arm, kind), line in lines.items():
            style = arm_style(arm, caveats)
            panel.line(style if kind == _PLAIN else style.key(kind, **looks[kind]), line)
        draw_parent(panel, parent_score([point.arm for point in points], measure), measure)
    return Figure(panels, notes=caveats.notes)


def _table(measure: Measure, points: Sequence[Point]) -> Table:
    """The settings that nothing cheaper matches."""
    caveats = Caveats.of(list(dict.fromkeys(point.arm for point in points)), [measure])
    usable = [point for point in points if math.isfinite(point.value) and not caveats.is_marked(point.arm)]
    rows = []
    for name, costs in {"FLOPs": ("flops", "cache_bytes"), "cache": ("cache_bytes", "flops")}.items():
        best = -math.inf
        for point in sorted(
            usable, key=lambda each: (getattr(each, costs[0]), -measure.direction * each.value, getattr(each, costs[1]))
        ):
            if measure.direction * point.value > best:
                best = measure.direction * point.value
                setting = point.kind if point.threshold is None else f"{point.kind} at {point.threshold:g}"
                numbers = [(f"{point.loops:.3g}", point.loops), (f"{point.flops:.3g}", point.flops)]
                numbers += [
                    (format_bytes(point.cache_bytes), point.cache_bytes),
                    (measure.format(point.value), point.value),
                ]
                rows.append(
                    [*map(Cell.of, (name, point.arm.name, setting)), *(Cell(text, (x,)) for text, x in numbers)]
                )
    columns = [Column.of_text("Cheapest in"), ARM, Column.of_text("Setting"), LOOPS]
    columns += [Column("FLOPs per token", ("flops_per_token",)), Column("Cache per token", ("cache_bytes",))]
    columns.append(Column(measure.label, ("value",)))
    notes = ["Each row is the cheapest way to reach its score. Neighbouring rows may differ only by noise."]
    return Table(
        f"{measure.name}_cheapest",
        f"{measure.title}: the cheapest arm at each level",
        columns,
        rows,
        notes + caveats.notes,
    )
