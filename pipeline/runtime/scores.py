"""An evaluation on disk: its record, its scores, and each item's part in them."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from looped_common.errors import UserError
from looped_common.tables import read_csv, write_csv
from pipeline.runtime.results import Result

RECORD, SCORES, CURVES = "evaluation.json", "scores.csv", "curves.png"
ITEMS, SEQUENCES = "items.parquet", "validation.parquet"
CHECKPOINT_SCORES, CHECKPOINT_CURVES = "checkpoints.csv", "checkpoints.png"
EXIT_SCORES, EXIT_ITEMS, EXIT_CURVES = "exits.csv", "exits.parquet", "exits.png"
BUDGET_SCORES, BUDGET_ITEMS, BUDGET_CURVES = "kv_budgets.csv", "kv_budgets.parquet", "kv_budgets.png"
KL_SCORES, KL_ITEMS, KL_CURVES = "kl_exits.csv", "kl_exits.parquet", "kl_exits.png"
DIFFICULTY_CURVES = "difficulty.png"
VALIDATION = "validation"
SOURCE = "source"  # the kind of a score on one source of a mixture, whose task is validation/NAME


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
    kind: str  # validation, source, group, task, subtask or difficulty
    headline: bool  # the task's main metric
    partial: bool  # some of its items were left out
    chance: float | None = None
    majority: float | None = None
    truncated: int = 0
    malformed: int = 0
    non_finite: int = 0
    shots: int = 0
    lower_is_better: bool = False

    def __post_init__(self) -> None:
        if self.kind in (VALIDATION, SOURCE):
            object.__setattr__(self, "lower_is_better", True)

    @property
    def scale(self) -> int:
        """100 for what is shown in %, and otherwise 1."""
        return 100 if is_share(self.metric) else 1


@dataclass(frozen=True, kw_only=True)
class CheckpointScore(Score):
    step: int
    tokens: int  # of training


@dataclass(frozen=True, kw_only=True)
class ExitScore(Score):
    """A score with each token read out where the exit gate says. `loops` is K, the most that a token can take."""

    threshold: float
    mean_loops: float
    mean_depth: float  # in executed blocks


@dataclass(frozen=True, kw_only=True)
class StepwiseScore(Score):
    """A score under a cache budget or an early exit, and its cost. With an exit, `loops` is the most that may run."""

    kv_budget: int | None
    threshold: float | None
    mean_loops: float
    cached_depth: int  # the layers of keys and values that a token leaves
    flops_per_token: float  # with a read-out for each of an exit's checks
    # The plain model's score at the same mean loops, and at the same FLOPs, between the two nearest loop counts.
    plain_at_loops: float | None
    plain_at_flops: float | None


def is_share(metric: str) -> bool:
    """Whether the metric is a fraction of right answers. `score` is a mean of such fractions."""
    return re.fullmatch(r"(acc|exact_match|em|score)([_/].*)?", metric) is not None


def read_record(folder: str | Path) -> dict[str, Any]:
    """evaluation.json: what the scores were made from. It is written last, so it marks the other files as complete."""
    return Result(Path(folder), "evaluation").record


def write_scores(folder: Path, scores: Iterable[Score], name: str = SCORES) -> None:
    write_csv(folder / name, [asdict(score) for score in scores], floats="")


def read_scores(folder: str | Path) -> list[Score]:
    return read_csv(Path(folder, SCORES), Score, written_by="looped eval")


def read_checkpoint_scores(folder: str | Path) -> list[CheckpointScore]:
    """In rising order of step. Empty unless the evaluation was made with --checkpoints."""
    path = Path(folder, CHECKPOINT_SCORES)
    return read_csv(path, CheckpointScore, written_by="looped eval") if path.is_file() else []


def read_exit_scores(folder: str | Path) -> list[ExitScore]:
    """In rising order of threshold. Empty unless the model has an exit gate."""
    path = Path(folder, EXIT_SCORES)
    return read_csv(path, ExitScore, written_by="looped eval") if path.is_file() else []


def read_stepwise_scores(folder: str | Path) -> list[StepwiseScore]:
    """Those of --kv-budget, and then those of --exit-kl."""
    paths = filter(Path.is_file, (Path(folder, name) for name in (BUDGET_SCORES, KL_SCORES)))
    return [score for path in paths for score in read_csv(path, StepwiseScore, written_by="looped eval")]


def read_item_scores(folder: str | Path, loops: int, metric: str = "score") -> dict[str, np.ndarray]:
    """Each item's value, in the order of the split, by task. BBH comes as its subtasks, ready for `roll_up`.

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


def read_headline_items(folder: Path) -> dict[str, np.ndarray]:
    """[items, loop counts] for every task, the validation loss and its sources. A column's mean is the headline score.

    For a score that is no plain mean, such as bits per byte, these are the items' first-order parts in it. So the
    intervals and paired tests for means serve every metric.
    """
    import pyarrow.parquet as pq

    record, items = read_record(folder), {}
    counts = sorted(record["loops"])
    if record["tasks"]:
        columns = [read_item_scores(folder, count) for count in counts]
        items = {task: np.stack([column[task] for column in columns], 1) for task in record["tasks"]}
    if SEQUENCES in record["files"]:
        table = pq.read_table(folder / SEQUENCES)  # every sequence at the first loop count, then at the next
        values = table["score" if "score" in table.column_names else "loss"]
        items[VALIDATION] = values.to_numpy().reshape(len(counts), -1).T
        for name in record["sources"]:
            own = table["source_score"].to_numpy()[table["source"].to_numpy() == name]
            items[f"{VALIDATION}/{name}"] = own.reshape(len(counts), -1).T
    return items
