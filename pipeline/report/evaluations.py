"""One run's evaluation, and what must be equal before two are compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from looped_common.errors import some_of
from pipeline.evaluate import Score, read_item_scores, read_scores, roll_up
from pipeline.evaluate.catalog import VALIDATION
from pipeline.report.measures import Measure

_SEQUENCES = "validation.parquet"


class Sample(NamedTuple):
    """The first `count` items of a split."""

    task: str
    content: str  # a hash
    count: int  # type: ignore[assignment]
    metric: str
    prompts: str | None  # a hash


Basis = frozenset[Sample]  # all that a score was measured on


@dataclass(frozen=True)
class Evaluation:
    record: dict[str, Any]
    loops: list[int]
    scores: dict[str, list[Score]]  # each task's headline metric at each of `loops`
    bases: dict[str, Basis]
    items: dict[str, np.ndarray]  # [items, loops] by task, in the report's units; BBH comes as its subtasks

    @classmethod
    def read(cls, folder: Path, record: dict[str, Any], with_items: bool) -> "Evaluation":
        loops = sorted(record["loops"])
        rows = {(score.task, score.loops): score for score in read_scores(folder) if score.headline}
        scores = {task: [rows[task, count] for count in loops] for task, _ in rows}
        hashes = record["task_hashes"] | ({VALIDATION: record["data_fingerprint"]} if VALIDATION in scores else {})
        prompts = record["prompt_hashes"]
        samples = {
            task: frozenset([Sample(task, content, scores[task][0].n, scores[task][0].metric, prompts.get(task))])
            for task, content in hashes.items()
        }
        bases = roll_up(samples, lambda parts: frozenset().union(*parts))
        return cls(record, loops, scores, bases, _read_items(folder, record, loops) if with_items else {})


def _read_items(folder: Path, record: dict[str, Any], loops: Sequence[int]) -> dict[str, np.ndarray]:
    items = {}
    if record["tasks"]:
        columns = [read_item_scores(folder, count) for count in loops]
        for task in record["tasks"]:
            items[task] = Measure(task).scale * np.stack([each[task] for each in columns], 1, dtype=np.float32)
    if _SEQUENCES in record["files"]:
        table = pq.read_table(folder / _SEQUENCES).sort_by([("sequence", "ascending"), ("loops", "ascending")])
        items[VALIDATION] = table["loss"].to_numpy().reshape(record["sequences"], len(loops))
    return items


def mismatch(ours: Basis, theirs: Basis) -> str:
    """How `ours` differs, worded to follow "measured with". Empty if it does not."""
    mine, others = ({sample.task: sample for sample in basis} for basis in (ours, theirs))
    if odd := mine.keys() ^ others.keys():
        return f"another choice of tasks ({some_of(sorted(odd))})"
    if odd_data := sorted(task for task in mine if mine[task].content != others[task].content):
        return "other validation data" if odd_data == [VALIDATION] else f"other task data ({some_of(odd_data)})"
    for task in sorted(mine):
        if mine[task].count != others[task].count:
            counts = f"{mine[task].count:,} {Measure(task).items} against {others[task].count:,}"
            return f"another limit ({counts}{'' if task == VALIDATION else f' in {task}'})"
        if mine[task].metric != others[task].metric:
            return f"another metric ({mine[task].metric} against {others[task].metric} in {task})"
    if reworded := sorted(task for task in mine if mine[task].prompts != others[task].prompts):
        return f"other prompts ({some_of(reworded)})"
    return ""
