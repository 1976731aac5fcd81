"""Scores against what they cost: executed depth, FLOPs or measured time. And how each run trained."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from looped_common.plots import HORIZON, as_text, mark_horizon
from looped_common.progress import format_count
from pipeline.generate.latency import Latency
from pipeline.report.arms import PARENT, Arm, Caveats, commonest, having, item_counts, parent_score, with_parent
from pipeline.report.figures import PARENT_LINE, arm_legend, arm_style, grid
from pipeline.report.measures import LOSS, Measure
from pipeline.report.published import departures, published_scores

_FEW_ARMS = 7
_CHANCE: dict[str, Any] = {"color": "0.5", "linestyle": "-.", "linewidth": 0.8}
_LEVEL: dict[str, Any] = {"linestyle": ":", "linewidth": 0.8}
_REMARK: dict[str, Any] = {"loc": "right", "size": 9, "color": "0.35", "pad": 12}
_RING: dict[str, Any] = {"marker": "o", "markersize": 8, "markerfacecolor": "none", "linestyle": "none"}
_STAR: dict[str, Any] = {"marker": "*", "markersize": 11, "markeredgecolor": "white", "mew": 0.5, "linestyle": "none"}
_SAME_HORIZON = 0.02  # adapters add a few FLOPs


@dataclass(frozen=True)
class Cost:
    label: str
    of: Callable[[Arm, int], float]  # at a loop count; NaN if it was not measured


DEPTH = Cost("Executed depth (blocks)", lambda arm, loops: arm.layout.executed_depth(loops))


def flops(arms: Sequence[Arm]) -> Cost:
    unit, size = ("GFLOPs", 1e9) if max(arm.flops(arm.loops[-1]) for arm in arms) >= 1e9 else ("MFLOPs", 1e6)
    return Cost(f"Inference {unit} per token", lambda arm, loops: arm.flops(loops) / size)


def time_taken(timings: dict[Arm, list[Latency]], column: str, label: str) -> Cost:
    times = {(arm, row.loops): getattr(row, column) for arm, rows in timings.items() for row in rows}
    return Cost(label, lambda arm, loops: times.get((arm, loops), math.nan))


def draw_curves(arms: Sequence[Arm], measures: Sequence[Measure], cost: Cost, notes: Sequence[str] = ()) -> Figure:
    """A panel for each measure. A single measure gets a close-up beside it, if its extremes hide the differences."""
    arms = [arm for arm in arms if any(map(arm.has, measures))]
    close_up = _close_up(arms, measures[0]) if len(measures) == 1 else None
    shown = [*measures, *measures] if close_up else measures
    size = (5.4, 3.9) if len(shown) == 1 else (4.5, 3.6) if len(shown) <= 4 else (3.3, 2.6)
    figure, panels = grid(len(shown), 2 if len(shown) <= 4 else 3, size)
    keys: dict[str, Artist] = {}
    for panel, measure in zip(panels, shown, strict=True):
        keys |= _draw_panel(panel, having(arms, measure), measure, cost)
        is_close_up = close_up and panel is panels[1]
        if not measure.is_share and not is_close_up and 0 < 10 * panel.dataLim.y0 < panel.dataLim.y1:
            panel.set_yscale("log")  # an arm has blown up
    if close_up:
        panels[1].set_ylim(close_up)
        panels[1].set_title("Close-up of the left panel", **_REMARK)
    for panel, measure in zip(panels, shown, strict=True):
        _bound(panel, measure)
    for text, key in keys.items():
        key.set_label(text)
    caveats = Caveats.of(arms, measures)
    caveats.general += notes
    arm_legend(figure, arms, caveats, [Patch(visible=False, label=" "), *keys.values()])
    return figure


def _draw_panel(panel: Axes, arms: Sequence[Arm], measure: Measure, cost: Cost) -> dict[str, Artist]:
    """Returns the legend's key to what it drew."""
    keys: dict[str, Artist] = {}
    horizons = [cost.of(arm, arm.layout.loops) for arm in arms if arm.layout.loops > 1]
    horizons = [horizon for horizon in horizons if math.isfinite(horizon)]
    share_horizon = not horizons or min(horizons) >= (1 - _SAME_HORIZON) * max(horizons)
    is_crowded = len(arms) > _FEW_ARMS
    for arm in arms:
        keys |= _draw_arm(panel, arm, measure, cost, is_crowded, ring_horizon=not share_horizon)
        if cost is DEPTH and not is_crowded:  # once colours repeat, a star would not show its arm
            keys |= _draw_published(panel, arm, measure)
    keys |= _draw_chance(panel, arms, measure) | _draw_parent(panel, parent_score(arms, measure))
    panel.set_title(item_counts(arms, measure), **_REMARK)
    panel.set(xlabel=cost.label, ylabel=as_text(measure.label))
    panel.ticklabel_format(useOffset=False)
    if cost is DEPTH:
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 4, 5, 10]))
    if horizons:
        mark_horizon(panel, max(horizons), "K" if share_horizon else "last K")
        keys["K, as trained" if share_horizon else "the costliest K"] = Line2D([], [], **HORIZON)
        keys["beyond K" if share_horizon else "beyond every K"] = Patch(color="0.5", alpha=0.15, linewidth=0)
    return keys


def _chance(arms: Sequence[Arm], measure: Measure) -> float | None:
    chance = arms[0].evaluation.scores[measure.task][0].chance
    return 100 * chance if measure.is_share and chance is not None else None


def _draw_chance(panel: Axes, arms: Sequence[Arm], measure: Measure) -> dict[str, Artist]:
    if (chance := _chance(arms, measure)) is None:
        return {}
    panel.axhline(chance, zorder=1, **_CHANCE)
    panel.autoscale_view()
    return {"chance": Line2D([], [], label="chance", **_CHANCE)}


def _draw_parent(panel: Axes, score: float | None) -> dict[str, Artist]:
    if score is None:
        return {}
    panel.axhline(score, zorder=2, **PARENT_LINE)
    panel.autoscale_view()
    return {PARENT: Line2D([], [], label=PARENT, **PARENT_LINE)}


def _bound(panel: Axes, measure: Measure) -> None:
    if measure.is_share:
        panel.set_ylim(np.clip(panel.get_ylim(), 0, 100).tolist())


def _draw_arm(
    panel: Axes, arm: Arm, measure: Measure, cost: Cost, is_crowded: bool, ring_horizon: bool
) -> dict[str, Artist]:
    style, keys = arm_style(arm), dict[str, Artist]()
    colour, x = style["color"], np.array([cost.of(arm, loops) for loops in arm.loops], dtype=float)
    known = np.isfinite(x)
    x, loops, values = x[known], np.array(arm.loops)[known], arm.values(measure)[:, known]
    mean, at_horizon = values.mean(0), loops == arm.layout.loops
    if len(x) == 1:  # a NonLoop: the level that the looped arms are to reach
        style |= {"markersize": 6, "zorder": 3}
        panel.axhline(mean[0], color=colour, zorder=1, **_LEVEL)
        keys["level of a lone point"] = Line2D([], [], color="0.35", **_LEVEL)
    elif is_crowded:
        style |= {"linewidth": 1.1, "markersize": 2.5}
    panel.plot(x, mean, **style)
    if ring_horizon and at_horizon.any():
        panel.plot(x[at_horizon], mean[at_horizon], color=colour, zorder=3, **_RING)
        keys["at K, as trained"] = Line2D([], [], color="0.35", **_RING)
    if len(values) > 1 and not is_crowded:
        if len(x) == 1:
            panel.vlines(x, values.min(0), values.max(0), color=colour, alpha=0.3, linewidth=5)
        panel.fill_between(x, values.min(0), values.max(0), color=colour, alpha=0.18, linewidth=0)
        keys["lowest to highest seed"] = Patch(color="tab:blue", alpha=0.25, linewidth=0)
    return keys


def _draw_published(panel: Axes, arm: Arm, measure: Measure) -> dict[str, Artist]:
    points = {depth: row[measure.task] for depth, row in published_scores(arm.training).items() if measure.task in row}
    if not points or departures(arm.training):
        return {}
    panel.plot(list(points), list(points.values()), color=arm_style(arm)["color"], zorder=4, **_STAR)
    return {"published, not ours": Line2D([], [], color="0.35", **_STAR)}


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


_MOST_POINTS = 200

Curve = tuple[np.ndarray, np.ndarray]  # tokens, and a value
Curves = dict[str, list[tuple[Arm, Curve]]]  # by the label of their axis
_LOSS, _VALIDATION, _NORM = "Training loss (nats)", "Validation loss at K (nats)", "Gradient norm"


def read_curves(arms: Sequence[Arm]) -> Curves:
    curves: Curves = {}
    for arm in arms:
        for run in (run for run in arm.runs if run.training):
            rows = list(run.member.run.metrics())
            for name, key in ((_LOSS, "loss"), (_VALIDATION, f"val_loss/r{arm.layout.loops}"), (_NORM, "grad_norm")):
                if points := [(row["tokens"], row[key]) for row in rows if row.get(key) is not None]:
                    tokens, values = np.array(points, dtype=float).T
                    curves.setdefault(name, []).append((arm, (tokens, values)))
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
    longest = max(tokens[-1] for of_panel in curves.values() for _, (tokens, _) in of_panel)
    unit, size = next(
        each for each in (("billions", 1e9), ("millions", 1e6), ("thousands", 1e3), ("", 1)) if longest >= each[1]
    )
    # The steep early fall hides how the runs end, so two panels leave out the first steps.
    shown = [(_LOSS, 0.0), (_LOSS, longest / 2), (_VALIDATION, longest / 4), (_NORM, 0.0)]
    shown = [(name, start) for name, start in shown if name in curves]
    figure, panels = grid(len(shown), 3 if len(shown) == 3 else 2, (3.4 if len(shown) == 3 else 4.5, 3.0))
    for panel, (name, start) in zip(panels, shown, strict=True):
        for arm, (tokens, values) in curves[name]:
            late = tokens >= start
            if late.any():
                x, y = (_thin(each[late], _MOST_POINTS // (5 if start else 1)) for each in (tokens / size, values))
                marker: dict[str, Any] = {} if name == _VALIDATION or len(x) == 1 else {"marker": "none"}
                panel.plot(x, y, **{**arm_style(arm), "linewidth": 1.1, **marker})
        panel.set(xlabel=f"Training tokens ({unit})" if unit else "Training tokens", ylabel=name)
        if start and name == _LOSS:
            panel.set_title("Second half", loc="right", size=9, color="0.35")
        if name == _NORM and 0 < 30 * panel.dataLim.y0 < panel.dataLim.y1:
            panel.set_yscale("log")

    arms = sorted({arm for of_panel in curves.values() for arm, _ in of_panel}, key=lambda arm: arm.index)
    validation = (panel for panel, (name, _) in zip(panels, shown, strict=True) if name == _VALIDATION)
    keys = [key for panel in validation for key in _draw_parent(panel, _parent_in_training(arms)).values()]
    caveats, data = Caveats(), {arm.name: repr(arm.training.experiment.data) for arm in arms}
    for arm in (arm for arm in arms if data[arm.name] != data[commonest(data)]):
        caveats.mark(arm, f"trained on other data ({data[arm.name][:8]})")
    arm_legend(figure, arms, caveats, keys, marker="none")
    return figure


def draw_checkpoints(arms: Sequence[Arm], measures: Sequence[Measure]) -> Figure:
    """Each seed's scores as it trained, at K and at the most loops that it was evaluated with."""
    figure, panels = grid(2 * len(measures), 2, (4.5, 3.0))
    keys: dict[str, Artist] = {}
    for panel, (measure, at_horizon) in zip(panels, itertools.product(measures, (True, False)), strict=True):
        for arm in arms:
            wanted = (measure.task, arm.layout.loops if at_horizon else arm.loops[-1])
            for evaluation in arm.evaluations.values():
                rows = [row for row in evaluation.by_step if (row.task, row.loops) == wanted]
                panel.plot([row.tokens for row in rows], [row.scale * row.value for row in rows], **arm_style(arm))
        keys |= _draw_chance(panel, having(arms, measure), measure) | _draw_parent(panel, parent_score(arms, measure))
        _bound(panel, measure)
        panel.set(xlabel="Training tokens", ylabel=as_text(measure.label))
        panel.xaxis.set_major_formatter(lambda tokens, _: format_count(tokens))
        panel.set_title("At K" if at_horizon else "At the most loops", **_REMARK)
    arm_legend(figure, arms, Caveats.of(arms, measures), list(keys.values()))
    return figure


def _thin(values: np.ndarray, most: int) -> np.ndarray:
    """Means over neighbouring steps."""
    return np.array([part.mean() for part in np.array_split(values, min(len(values), most))])
