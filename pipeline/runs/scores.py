"""An evaluation on disk: its record, its scores, and each item's part in them."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.tables import read_csv, write_csv

FORMAT_VERSION = 1
RECORD, SCORES, CURVES = "evaluation.json", "scores.csv", "curves.png"
ITEMS, SEQUENCES = "items.parquet", "validation.parquet"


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


def read_record(folder: str | Path) -> dict[str, Any]:
    """evaluation.json: what the scores were made from. It is written last, so it vouches for the other files."""
    return read_json(Path(folder, RECORD), FORMAT_VERSION)


def write_scores(folder: Path, scores: Iterable[Score]) -> None:
    write_csv(folder / SCORES, [asdict(score) for score in scores], floats="")


def read_scores(folder: str | Path) -> list[Score]:
    return read_csv(Path(folder, SCORES), Score, written_by="looped eval")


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
