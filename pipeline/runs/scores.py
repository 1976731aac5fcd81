"""The results on disk: scores.csv, and each item's part in them."""

import csv
import io
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from looped_common.errors import UserError
from looped_common.files import read_text, write_text

SCORES, ITEMS = "scores.csv", "items.parquet"


@dataclass(frozen=True)
class Score:
    """One row. Accuracies are fractions, and the loss is in nats."""

    task: str
    loops: int
    depth: int
    metric: str
    value: float
    n: int
    ci_low: float | None
    ci_high: float | None
    regime: str
    kind: str  # validation, group, task, subtask or difficulty
    headline: bool  # the one metric that stands for this task
    partial: bool  # some of its items were left out
    chance: float | None = None
    majority: float | None = None
    truncated: int = 0
    malformed: int = 0
    non_finite: int = 0


def write_scores(folder: Path, scores: Iterable[Score]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in fields(Score))
    writer.writerows(map(astuple, scores))
    write_text(folder / SCORES, text.getvalue())


def read_scores(folder: str | Path) -> list[Score]:
    path, adapter = Path(folder, SCORES), TypeAdapter(Score)
    rows = csv.DictReader(io.StringIO(read_text(path), newline=""))
    try:
        return [adapter.validate_python({key: value or None for key, value in row.items()}) for row in rows]
    except ValidationError as error:
        raise UserError(f"{path}, line {rows.line_num}: not as `looped eval` wrote it; run that again") from error


def read_item_scores(folder: str | Path, loops: int, metric: str = "score") -> dict[str, np.ndarray]:
    """Each item's 0 or 1, in the order of the split, by task. BBH comes as its subtasks, ready for `roll_up`.

    `metric` is acc, acc_norm, or score for each task's headline metric. Two evaluations' arrays pair up if
    their records' `prompt_hashes` are equal.
    """
    import pyarrow.parquet as pq

    path = Path(folder, ITEMS)
    if not path.is_file():
        raise UserError(f"{path}: no such file; run `looped eval` with tasks first")
    table = pq.read_table(path, columns=["task", metric], filters=[("loops", "=", loops)])
    if not len(table):
        raise UserError(f"{path}: has nothing at {loops} loops; add that count to --loops")
    tasks, values = table["task"].to_numpy(), table[metric].to_numpy().astype(float)
    return {task: values[tasks == task] for task in dict.fromkeys(tasks)}
