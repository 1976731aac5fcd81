"""An evaluation's pictures."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from looped_common.charts import save_figure
from looped_common.plots import DASH_DOTTED, DOTTED, ORANGE, Axis, Figure, Panel, Point, Style, series_style
from pipeline.evaluate.display import S, by_difficulty, columns_of
from pipeline.runtime.scores import SOURCE, VALIDATION, CheckpointScore, ExitScore, Score, StepwiseScore

_PANELS_ACROSS, _MOST_PANELS, _MOST_NAMED = 4, 32, 12
_CHANCE = Style("chance", dash=DOTTED, width=1)


def draw_curves(scores: Sequence[Score], horizon: int, path: Path) -> None:
    """Each score against the loop count."""
    panels = _panels(scores, Axis("loops", is_integer=True))
    for panel, column in panels:
        style = replace(series_style(0 if column[0].kind == "task" else 1, ""), series="score")
        points = [
            Point(s.loops, s.scale * s.value, None, *(_shown(s, e) for e in (s.ci_low, s.ci_high))) for s in column
        ]
        panel.line(style, points, "95% interval")
        panel.horizon(horizon)
    _save(panels, path)


def draw_checkpoints(scores: Sequence[CheckpointScore], horizon: int, path: Path) -> None:
    """Each score against the training tokens, with a line for each loop count."""
    panels = _panels(scores, Axis("training tokens", format="~s"))
    for panel, column in panels:
        _lines_by_loops(panel, column, horizon, lambda score: score.tokens)
    _save(panels, path)


def draw_difficulty(
    scores: Sequence[Score], horizon: int, path: Path, hardest_trained: Mapping[str, int | None]
) -> None:
    """Accuracy against difficulty, with a line for each loop count."""

    def level(score: Score) -> int:
        return int(score.task.rpartition("_")[2])

    panels = []
    for (task, unit), columns in by_difficulty(scores).items():
        firsts = [column[0] for column in columns]
        title = f"{task} (partial)" if firsts[0].partial else task
        panel = Panel(Axis(unit, is_integer=True), Axis(f"{firsts[0].metric} (%)"), title, (420, 290))
        _lines_by_loops(panel, [score for column in columns for score in column], horizon, level)
        panel.line(_CHANCE, [Point(level(s), s.scale * s.chance) for s in firsts if s.chance is not None])
        if hardest := hardest_trained.get(task):
            panel.horizon(hardest, "hardest in training", "beyond training")
        panels.append(panel)
    save_figure(Figure(panels), path)


def draw_budgets(budgeted: Sequence[StepwiseScore], scores: Sequence[Score], horizon: int, path: Path) -> None:
    """Each score against the loop count, with a line for each cache budget."""
    panels = _panels(budgeted, Axis("loops", is_integer=True))
    for panel, column in panels:
        lines = {"a slot for each loop": _like(column[0], scores)}
        for score in column:
            lines.setdefault(f"a budget of {score.kv_budget}", []).append(score)
        for index, (label, line) in enumerate(lines.items()):
            panel.line(series_style(index, label), [Point(s.loops, s.scale * s.value) for s in line])
        panel.horizon(horizon)
    _save(panels, path)


def draw_exits(exits: Sequence[ExitScore | StepwiseScore], scores: Sequence[Score], path: Path, kind: str) -> None:
    """Each score against the mean loops that its tokens chose, beside the same loops for every token."""
    panels = _panels(exits, Axis("mean loops", is_integer=True))
    for panel, column in panels:
        fixed = [score for score in _like(column[0], scores) if score.loops <= column[0].loops]
        panel.line(series_style(0, "fixed count"), [Point(s.loops, s.scale * s.value) for s in fixed])
        panel.line(series_style(1, kind), [Point(s.mean_loops, s.scale * s.value) for s in column])
    _save(panels, path)


def _like(first: Score, scores: Iterable[Score]) -> list[Score]:
    return [score for score in scores if (score.task, score.metric) == (first.task, first.metric)]


def _lines_by_loops(panel: Panel, scores: Sequence[S], horizon: int, x: Callable[[S], int]) -> None:
    """From light to dark. The legend names some of the counts, evenly spaced."""
    counts = sorted({score.loops for score in scores})
    for at, loops in enumerate(counts):
        is_named = at % math.ceil(len(counts) / _MOST_NAMED) == 0 or loops == counts[-1]
        share = at / max(len(counts) - 1, 1)
        colour = f"hsl({110 + 160 * share:.0f}, 60%, {62 - 36 * share:.0f}%)"
        style = Style(f"r = {loops}" if is_named else "", colour, "circle", 4, width=1.2)
        style = Style(f"r = K = {horizon}", ORANGE, "circle", width=2.4) if loops == horizon else style
        panel.line(style, [Point(x(s), s.scale * s.value) for s in scores if s.loops == loops])


def _panels(scores: Sequence[S], x: Axis) -> list[tuple[Panel, list[S]]]:
    """A panel for each column, with its title and baselines."""
    columns = (columns_of(scores, VALIDATION, SOURCE, "group") + columns_of(scores, "task"))[:_MOST_PANELS]
    panels = []
    for first, *_ in columns:
        title = f"{first.task}, {first.shots}-shot" if first.shots else first.task
        title += f" (partial, n = {first.n:,})" if first.partial else ""
        unit = " (nats)" if first.metric == "loss" else " (%)" if first.scale > 1 else ""
        y = Axis(first.metric + unit, is_log="perplexity" in first.metric)
        panels.append(panel := Panel(x, y, title, (420, 290) if len(columns) == 1 else (270, 190)))
        for style, level in ((_CHANCE, first.chance), (Style("majority", dash=DASH_DOTTED, width=1), first.majority)):
            if level is not None:
                panel.level(style, first.scale * level)
    return list(zip(panels, columns, strict=True))


def _shown(score: Score, value: float | None) -> float | None:
    return None if value is None else score.scale * value


def _save(panels: Sequence[tuple[Panel, object]], path: Path) -> None:
    save_figure(Figure([panel for panel, _ in panels], _PANELS_ACROSS), path)
