"""Scores against what they cost: executed depth, FLOPs or measured time. And how each run trained."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from looped_common.plots import DASH_DOTTED, DOTTED, Axis, Figure, Panel, Point, Style
from pipeline.generate.latency import Latency
from pipeline.report.arms import Arm, Caveats, commonest, having, item_counts, parent_score, with_parent
from pipeline.report.figures import arm_style, draw_parent
from pipeline.report.measures import LOSS, Measure
from pipeline.report.published import departures, published_scores
from pipeline.report.tidy import mean_scores

_FEW_ARMS = 7
_SAME_HORIZON = 0.02  # adapters add a few FLOPs
CHANCE = Style("chance", "#808080", dash=DASH_DOTTED, width=1)
SEED_BAND = "lowest to highest seed"


@dataclass(frozen=True)
class Cost:
    name: str  # of its column in the figure's numbers
    label: str
    of: Callable[[Arm, int], float]  # at a loop count; NaN if it was not measured


DEPTH = Cost("depth", "Executed depth (blocks)", lambda arm, loops: arm.layout.executed_depth(loops))
FLOPS = Cost("flops_per_token", "Inference FLOPs per token", Arm.flops)


def time_taken(timings: dict[Arm, list[Latency]], column: str, label: str) -> Cost:
    times = {(arm, row.loops): getattr(row, column) for arm, rows in timings.items() for row in rows}
    return Cost(column, label, lambda arm, loops: times.get((arm, loops), math.nan))


def draw_curves(arms: Sequence[Arm], measures: Sequence[Measure], cost: Cost, notes: Sequence[str] = ()) -> Figure:
    """A panel for each measure. A single measure gets a close-up beside it, if its extremes hide the differences."""
    arms = [arm for arm in arms if any(map(arm.has, measures))]
    close_up = _close_up(arms, measures[0]) if len(measures) == 1 else None
    shown, caveats = [*measures, *measures] if close_up else measures, Caveats.of(arms, measures)
    size = (440, 290) if len(shown) == 1 else (350, 260) if len(shown) <= 4 else (250, 180)
    panels = [replace(_panel(having(arms, each), each, cost, caveats), size=size) for each in shown]
    for panel, measure in zip(panels, measures, strict=False):
        if not measure.is_share:
            panel.take_log_if_spread(10)  # an arm has blown up
    if close_up:
        panels[1].y.domain, panels[1].title = close_up, "A close-up of the same"
    return Figure(panels, 2 if len(shown) <= 4 else 3, notes=[*caveats.notes, *notes])


def _panel(arms: Sequence[Arm], measure: Measure, cost: Cost, caveats: Caveats) -> Panel:
    x = Axis(cost.label, is_integer=cost is DEPTH, format="~s" if cost is FLOPS else None)
    panel = Panel(x, Axis(measure.label), item_counts(arms, measure))
    horizons = [cost.of(arm, arm.layout.loops) for arm in arms if arm.layout.loops > 1]
    horizons = [horizon for horizon in horizons if math.isfinite(horizon)]
    share_horizon = not horizons or min(horizons) >= (1 - _SAME_HORIZON) * max(horizons)
    is_crowded = len(arms) > _FEW_ARMS
    for arm in arms:
        style, points = arm_style(arm, caveats), arm_points(arm, measure, cost)
        if len(points) == 1:  # a NonLoop: the level that the looped arms are to reach
            panel.level(style.key("the level of a lone point", dash=DOTTED, width=1), points[0].y)
        if is_crowded:
            style, points = replace(style, width=1.2, size=4), [Point(*point[:3]) for point in points]
        panel.line(style, points, SEED_BAND)
        if not share_horizon:
            rings = [Point(x, y) for x, y, facts, *_ in points if facts and facts["loops"] == arm.layout.loops]
            panel.line(style.key("at K, as trained", shape="circle", size=13, is_hollow=True, width=0), rings)
        if cost is DEPTH and not is_crowded:  # once colours repeat, a star would not show its arm
            _draw_published(panel, arm, measure)
    _draw_levels(panel, arms, measure)
    if horizons:
        panel.horizon(max(horizons), *(() if share_horizon else ("the costliest K", "beyond every K")))
    return panel


def arm_points(arm: Arm, measure: Measure, cost: Cost) -> list[Point]:
    rows = [(cost.of(arm, row["loops"]), row) for row in mean_scores(arm, measure)]
    return [
        Point(x, row["value"], row | {cost.name: x}, row.get("lowest_seed"), row.get("highest_seed"))
        for x, row in rows
        if math.isfinite(x)
    ]


def _chance(arms: Sequence[Arm], measure: Measure) -> float | None:
    chance = arms[0].evaluation.scores[measure.task][0].chance
    return 100 * chance if measure.is_share and chance is not None else None


def _draw_levels(panel: Panel, arms: Sequence[Arm], measure: Measure) -> None:
    if (chance := _chance(arms, measure)) is not None:
        panel.level(CHANCE, chance)
    draw_parent(panel, parent_score(arms, measure), measure)


def _draw_published(panel: Panel, arm: Arm, measure: Measure) -> None:
    scores = {depth: row[measure.task] for depth, row in published_scores(arm.training).items() if measure.task in row}
    if scores and not departures(arm.training):
        names = {"arm": arm.name, "measure": f"{measure.name}, as published"}
        points = [Point(depth, value, names | {"depth": depth, "value": value}) for depth, value in scores.items()]
        panel.line(arm_style(arm).key("published, not ours", shape="star", size=14, width=0), points)


def _close_up(arms: Sequence[Arm], measure: Measure) -> tuple[float, float] | None:
    """Limits that hold every arm's best score, its score at K, and the better half of all the points."""
    costs = [-measure.direction * arm.values(measure).mean(0) for arm in arms]
    everything = np.concatenate(costs)
    everything = everything[np.isfinite(everything)]
    if len(everything) < 4:
        return None
    at_horizon = [c[arm.loops.index(arm.layout.loops)] for arm, c in zip(arms, costs, strict=True) if _has_horizon(arm)]
    parent = [-measure.direction * score for score in [parent_score(arms, measure)] if score is not None]
    at_horizon = parent or at_horizon  # an arm that ends far from its parent would hide those that stay near
    best, worst = everything.min(), np.nanmax([np.median(everything), *at_horizon])
    if not 0 < 3 * (worst - best) < everything.max() - best:
        # The line of chance is always drawn, and may be the only thing that is far from the rest.
        chance, worst = _chance(arms, measure), everything.max()
        if chance is None or not 0 < 3 * (worst - best) < -chance - best:
            return None
    best = np.nanmin(np.concatenate([-measure.direction * arm.values(measure).ravel() for arm in arms]))  # of any seed
    best = min([best, *parent])
    margin = 0.15 * (worst - best)
    low, high = sorted(-measure.direction * float(end) for end in (best - margin, worst + 2 * margin))
    return low, high


def _has_horizon(arm: Arm) -> bool:
    return arm.layout.loops in arm.loops


_MOST_POINTS = 60

Curve = tuple[np.ndarray, np.ndarray]  # tokens, and a value
Curves = dict[str, list[tuple[Arm, int, Curve]]]  # each seed's, by the label of their axis
_LOSS, _VALIDATION, _NORM = "Training loss (nats)", "Check in training, at K (nats)", "Gradient norm"


def read_curves(arms: Sequence[Arm]) -> Curves:
    curves: Curves = {}
    for arm in arms:
        for run in (run for run in arm.runs if run.training):
            rows = list(run.member.run.metrics())
            for name, key in ((_LOSS, "loss"), (_VALIDATION, f"val_loss/r{arm.layout.loops}"), (_NORM, "grad_norm")):
                if points := [(row["tokens"], row[key]) for row in rows if row.get(key) is not None]:
                    tokens, values = np.array(points, dtype=float).T
                    curves.setdefault(name, []).append((arm, run.member.seed, (tokens, values)))
    return curves


def _parent_in_training(arms: Sequence[Arm]) -> float | None:
    """The untouched parent's loss on the sequences that training validates on, if those are among the scored ones."""
    counts = {arm.training.config.train.validate_sequences for arm in arms}
    for arm, parent in with_parent(arms, LOSS) if len(counts) == 1 else ():
        record, (count,) = parent.evaluation.record, counts
        is_plain = not (record["sources"] or record["mask_documents"] or arm.training.has_labels)
        is_own = [record["data_fingerprint"]] == [*(arm.training.experiment.data or ())]
        if is_plain and is_own and count <= len(losses := parent.evaluation.items[LOSS.task]):
            return float(losses[:count].mean())
    return None


def draw_training(curves: Curves) -> Figure:
    longest = max(tokens[-1] for of_panel in curves.values() for _, _, (tokens, _) in of_panel)
    arms = sorted({arm for of_panel in curves.values() for arm, *_ in of_panel}, key=lambda arm: arm.index)
    caveats, data = Caveats(), {arm.name: repr(arm.training.experiment.data) for arm in arms}
    for arm in (arm for arm in arms if data[arm.name] != data[commonest(data)]):
        caveats.mark(arm, f"trained on other data ({data[arm.name][:8]})")
    counts = " or ".join(map(str, sorted({arm.training.config.train.validate_sequences for arm in arms})))
    # The steep early fall hides how the runs end, so two panels leave out the first steps.
    shown = [(_LOSS, 0.0, ""), (_LOSS, longest / 2, "The second half")]
    shown += [(_VALIDATION, longest / 4, f"On the first {counts} validation sequences at most"), (_NORM, 0.0, "")]
    panels = []
    for name, start, title in (each for each in shown if each[0] in curves):
        panels.append(panel := Panel(Axis("Training tokens", format="~s"), Axis(name), title, (350, 210)))
        for arm, seed, (tokens, values) in curves[name]:
            if (late := tokens >= start).any():
                x, y = (_thin(each[late], _MOST_POINTS // (2 if start else 1)).tolist() for each in (tokens, values))
                style, names = (
                    replace(arm_style(arm, caveats), width=1.2),
                    {"arm": arm.name, "seed": seed, "measure": name},
                )
                style = style if name == _VALIDATION or len(x) == 1 else replace(style, shape=None)
                panel.line(
                    style, [Point(*at, names | {"tokens": at[0], "value": at[1]}) for at in zip(x, y, strict=True)]
                )
        if name == _NORM:
            panel.take_log_if_spread(30)
        draw_parent(panel, _parent_in_training(arms) if name == _VALIDATION else None, LOSS)
    notes = ["Training checks itself on its own choice of sequences, so that loss differs from the evaluation's."]
    return Figure(panels, 2, notes=(notes if _VALIDATION in curves else []) + caveats.notes)


def draw_checkpoints(arms: Sequence[Arm], measures: Sequence[Measure]) -> Figure:
    """Each seed's scores as it trained, at K and at the most loops that it was evaluated with."""
    panels, caveats = [], Caveats.of(arms, measures)
    for measure, at_horizon in itertools.product(measures, (True, False)):
        title = "At K" if at_horizon else "At the most loops"
        panels.append(panel := Panel(Axis("Training tokens", format="~s"), Axis(measure.label), title))
        for arm in arms:
            loops = arm.layout.loops if at_horizon else arm.loops[-1]
            for seed, evaluation in arm.evaluations.items():
                names, points = {"arm": arm.name, "seed": seed, "measure": measure.name, "loops": loops}, []
                for row in (row for row in evaluation.by_step if (row.task, row.loops) == (measure.task, loops)):
                    value, low, high = (each and row.scale * each for each in (row.value, row.ci_low, row.ci_high))
                    facts = names | {"tokens": row.tokens, "value": value, "low": low, "high": high, "n": row.n}
                    points.append(Point(row.tokens, row.scale * row.value, facts))
                panel.line(arm_style(arm, caveats), points)
        _draw_levels(panel, having(arms, measure), measure)
    return Figure(panels, 2, notes=caveats.notes)


def _thin(values: np.ndarray, most: int) -> np.ndarray:
    """Means over neighbouring steps."""
    return np.array([part.mean() for part in np.array_split(values, min(len(values), most))])
