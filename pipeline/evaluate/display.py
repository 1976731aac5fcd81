"""Scores as tables for the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from rich.console import Console
from rich.table import Table

from looped_common.errors import some_of
from looped_common.tables import Bold, terminal_table
from pipeline.evaluate.catalog import BBH_DEFAULT, GROUPS, SIZES, TASKS
from pipeline.runtime.scores import SOURCE, VALIDATION, ExitScore, Score, StepwiseScore

S = TypeVar("S", bound=Score)
Column = list[Score]  # one metric of one task, at each loop count

_LEFT_WIDTH = 33  # loops, depth and regime
_LOG_WIDTH = 120
_LOSSES = (VALIDATION, SOURCE)


def columns_of(scores: Sequence[S], *kinds: str) -> list[list[S]]:
    """Every metric, but for a multiple-choice task's second accuracy."""
    columns = defaultdict(list)
    for score in scores:
        if score.kind in kinds and (score.headline or score.chance is None):
            columns[score.task, score.metric].append(score)
    return list(columns.values())


def missing_tasks(scores: Sequence[Score]) -> dict[str, list[str]]:
    """What each of the study's groups without a score lacks."""
    present = {score.task for score in scores}
    return {
        group: [task for task in members if task not in present]
        for group, members in GROUPS.items()
        if group not in present
    }


def by_difficulty(scores: Sequence[Score]) -> dict[tuple[str, str], list[Column]]:
    """A column for each level, under its task and the unit of difficulty."""
    found = defaultdict(list)
    for column in columns_of(scores, "difficulty"):
        task, _, unit = column[0].task.rpartition("_")[0].rpartition("/")
        found[task, unit].append(column)
    return found


def print_scores(
    scores: Sequence[Score], exits: Sequence[ExitScore] = (), stepwise: Sequence[StepwiseScore] = ()
) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    sections = {f"{task} by {unit}": columns for (task, unit), columns in by_difficulty(scores).items()}
    # The summary comes last, to stay on the screen.
    sections |= {"Tasks": columns_of(scores, "task"), "Summary": columns_of(scores, *_LOSSES, "group")}
    for title, columns in sections.items():
        for block in _blocks(columns, console.width):
            console.print(_table(title, block))
    if exits:
        console.print(_exit_table(exits))
    for budget in dict.fromkeys(score.kv_budget for score in stepwise if score.kv_budget):
        own = columns_of([score for score in stepwise if score.kv_budget == budget], "task", *_LOSSES, "group")
        for block in _blocks(own, console.width):  # type: ignore[arg-type]
            console.print(_table(f"With a cache budget of {budget}", block))
    if kl_exits := [score for score in stepwise if score.threshold is not None]:
        console.print(_kl_exit_table(kl_exits))
    for line in _remarks(scores):
        console.print(line, soft_wrap=True)


def _heading(score: Score) -> list[str]:
    shots = [f"{score.shots}-shot"] if score.shots else []
    return [score.task.rpartition("/")[2] + ("*" if score.partial else ""), *shots, *score.metric.split("/")]


def _cell(score: Score) -> str:
    size = abs(score.value)
    form = ".1f" if score.scale == 100 else ".4f" if size < 100 else ".1f" if size < 1e6 else ".2e"
    value = format(score.scale * score.value, form)
    if score.ci_low is None or score.ci_high is None:
        return value
    return f"{value} ±{score.scale * (score.ci_high - score.ci_low) / 2:{form}}"


def _blocks(columns: Sequence[Column], width: int) -> Iterator[list[Column]]:
    """As many columns at a time as fit side by side."""
    block: list[Column] = []
    used = _LEFT_WIDTH
    for column in columns:
        needed = 3 + max(map(len, [*_heading(column[0]), *map(_cell, column)]))
        if block and used + needed > width:
            yield block
            block, used = [], _LEFT_WIDTH
        block.append(column)
        used += needed
    if block:
        yield block


def _table(title: str, columns: Sequence[Column]) -> Table:
    firsts = [column[0] for column in columns]
    headings = ["\n".join(_heading(score)) for score in firsts]
    rows: list[list[object]] = []
    for row in zip(*columns, strict=True):
        cells = [row[0].loops, row[0].depth, row[0].regime, *map(_cell, row)]
        rows.append([Bold(cell) for cell in cells] if row[0].regime == "horizon" else cells)
    for baseline in ("chance", "majority"):
        values = [getattr(score, baseline) for score in firsts]
        if any(value is not None for value in values):
            rows.append(["", "", baseline, *("" if value is None else f"{100 * value:.1f}" for value in values)])
    rows.append(["", "", "n", *(f"{score.n:,}" for score in firsts)])
    return terminal_table(["loops", "depth", "regime", *headings], rows, ["loops", "depth", *headings], title)


def _exit_table(scores: Sequence[ExitScore]) -> Table:
    columns = columns_of(scores, "task") + columns_of(scores, *_LOSSES, "group")
    thresholds = [f"{score.threshold:g}" for score in columns[0]]
    rows = [
        [column[0].task, column[0].metric, *(f"{_cell(s).partition(' ')[0]} ({s.mean_loops:.2f})" for s in column)]
        for column in columns
    ]
    return terminal_table(["task", "metric", *thresholds], rows, thresholds, "By exit threshold: score (mean loops)")


def _kl_exit_table(scores: Sequence[StepwiseScore]) -> Table:
    def shown(score: Score, value: float | None) -> str:
        return "" if value is None else _cell(replace(score, value=value, ci_low=None))

    numbers = ["threshold", "score", "mean loops", "fixed, at\nthose loops", "fixed, at\nits FLOPs"]
    rows = [
        [s.task, s.metric, f"{s.threshold:g}", _cell(s), f"{s.mean_loops:.2f}"]
        + [shown(s, value) for value in (s.plain_at_loops, s.plain_at_flops)]
        for column in columns_of(scores, "task", *_LOSSES, "group")
        for s in column
    ]
    return terminal_table(["task", "metric", *numbers], rows, numbers, f"Early exit, within {scores[0].loops} loops")


def _remarks(scores: Sequence[Score]) -> Iterator[str]:
    yield ("Accuracies are in %. " if any(s.scale == 100 for s in scores) else "") + "± is half the 95% interval."
    if lower := dict.fromkeys(score.metric for score in scores if score.lower_is_better and score.kind not in _LOSSES):
        yield f"Lower is better for {', '.join(lower)}."
    if any(score.partial for score in scores):
        yield "* Partial: items were left out, so this is not comparable with a full run."
    for group, missing in missing_tasks(scores).items() if any(score.task in TASKS for score in scores) else ():
        reason = f"missing {', '.join(missing)}" if missing else "its tasks differ in their shots or kind of metric"
        yield f"No {group} score: {reason}."
    subtasks = {score.task.removeprefix("bbh/") for score in scores if score.kind == "subtask"}
    if subtasks and subtasks != set(BBH_DEFAULT):
        yield f"bbh is not the default {len(BBH_DEFAULT)} subtasks, but the mean of {', '.join(sorted(subtasks))}."
    sizes = {score.task: score.n for score in scores if score.task in SIZES}
    if odd := [f"{task} {size:,} of {SIZES[task]:,}" for task, size in sizes.items() if size != SIZES[task]]:
        yield f"Not the published number of items: {some_of(odd)}."
    for problem in ("truncated", "malformed", "non_finite"):
        counts = {
            column[0].task: max(getattr(score, problem) for score in column)
            for column in columns_of(scores, VALIDATION, "task")
        }
        if found := [f"{task} {count:,}" for task, count in counts.items() if count]:
            yield f"{problem.replace('_', '-').capitalize()} items: {', '.join(found)}."
